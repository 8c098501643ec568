"""A transport in a process of its own, which takes one command a line and needs no torch."""

import contextlib
import os
import resource
import signal
import subprocess
import sys

import msgspec
import numpy as np
import psutil

from kvspan.core.process import block_torch_import
from kvspan.transfer.transport.base import ReadRange, StagingEndpoint
from kvspan.transfer.transport.nixl import NixlTransport
from kvspan.transfer.transport.ucx import UcxTransport

TRANSPORTS = {"nixl": NixlTransport, "ucx": UcxTransport}
SIZE = 1 << 22


def contents(seed):
    return np.random.default_rng(seed).integers(1, 256, SIZE, np.uint8)


class FakeTensor:
    """As much of a host tensor as a transport uses."""

    is_cuda = False

    def __init__(self, array):
        self.numpy = lambda: array
        self.data_ptr = lambda: array.ctypes.data

    def __len__(self):
        return SIZE


class PeerProcess:
    """A test's handle on the process."""

    def __init__(self, process):
        self.process = process
        self.endpoint = msgspec.json.decode(self._reply(), type=StagingEndpoint)

    def send(self, *command):
        self.process.stdin.write(msgspec.json.encode(command) + b"\n")
        self.process.stdin.flush()

    def ask(self, *command):
        self.send(*command)
        return self._reply()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def sockets(self):
        return psutil.Process(self.process.pid).net_connections("inet")

    def _reply(self):
        reply = next(line for line in self.process.stdout if line.startswith(b"reply "))
        return reply.removeprefix(b"reply ").strip()


@contextlib.contextmanager
def start_peer(backend, seed=0):
    command = [sys.executable, __file__, backend, str(seed)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield PeerProcess(process)
        finally:
            process.kill()


def _abort_on_unpickling(event, _arguments):
    if event == "pickle.find_class":
        os.abort()


def _serve(backend, seed):
    block_torch_import()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    array = contents(int(seed))
    transport = TRANSPORTS[backend](FakeTensor(array))
    sys.addaudithook(_abort_on_unpickling)
    print("reply", msgspec.json.encode(transport.endpoint).decode(), flush=True)
    for line in sys.stdin:
        match msgspec.json.decode(line):
            case ["fill", seed]:
                array[:] = contents(seed)
                reply = "filled"
            case ["read", peer, seed]:
                transport.read(
                    msgspec.convert(peer, StagingEndpoint), [ReadRange(0, 0, SIZE)]
                ).result(60)
                reply = np.array_equal(array, contents(seed))
        print("reply", reply, flush=True)
    transport.close()


if __name__ == "__main__":
    _serve(*sys.argv[1:])

"""A transport in a process of its own, which obeys one command a line. It starts without torch."""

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


class Memory:
    """As much of a host tensor as a transport uses."""

    is_cuda = False

    def __init__(self, array):
        self.numpy, self.data_ptr = lambda: array, lambda: array.ctypes.data

    def __len__(self):
        return SIZE


class Holder:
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
        return next(line for line in self.process.stdout if line.startswith(b"reply "))[6:].strip()


@contextlib.contextmanager
def holder(backend, seed=0):
    command, pipe = [sys.executable, __file__, backend, str(seed)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        try:
            yield Holder(process)
        finally:
            process.kill()


def _serve(backend, seed):
    block_torch_import()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    array = contents(int(seed))
    transport = TRANSPORTS[backend](Memory(array))
    sys.addaudithook(lambda event, _: event == "pickle.find_class" and os.abort())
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

"""The transport alone, between two processes: by shared memory, and by TCP with faults."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys

import msgspec
import pytest
import torch

from kvspan.transfer.manifest import SpanError
from kvspan.transfer.nixl import NixlTransport
from kvspan.transfer.transport import Endpoint, Read

SIZE = 1 << 20
CONTENTS = (torch.arange(SIZE) % 251).to(torch.uint8)
HOLDER = f"""
import sys, msgspec, torch
from kvspan.transfer.nixl import NixlTransport
transport = NixlTransport((torch.arange({SIZE}) % 251).to(torch.uint8))
print("endpoint", msgspec.json.encode(transport.endpoint).decode(), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def connected():
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=pipe, stdout=pipe) as holder:
        memory = torch.zeros(SIZE, dtype=torch.uint8)
        transport = NixlTransport(memory)
        try:
            line = next(line for line in holder.stdout if line.startswith(b"endpoint "))
            yield holder, msgspec.json.decode(line[9:], type=Endpoint), transport, memory
        finally:
            holder.kill()
            transport.close()


def test_reads_land_where_asked_and_nowhere_else():
    with connected() as (holder, peer, transport, memory):
        transport.read(peer, [Read(7, 1000, 500), Read(SIZE - 300, 0, 300)]).result(60)
        expected = torch.zeros_like(memory)
        expected[1000:1500], expected[:300] = CONTENTS[7:507], CONTENTS[-300:]
        for wrong in (Read(SIZE - 1, 0, 2), Read(-1, 0, 2), Read(0, SIZE - 1, 2)):
            with pytest.raises(SpanError, match="outside staging"):
                transport.read(peer, [wrong]).result(60)
        assert torch.equal(memory, expected)
        holder.stdin.close()
        assert holder.wait(60) == 0


def test_over_tcp_a_frozen_peer_holds_reads_and_a_killed_one_ends_them_all(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    quarters = [[Read(at, at, SIZE // 4)] for at in range(0, SIZE, SIZE // 4)]
    with connected() as (holder, peer, transport, memory):
        transport.read(peer, [Read(0, 0, 8)]).result(60)

        def while_frozen():
            holder.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
            reads = [transport.read(peer, ranges) for ranges in quarters]
            assert not concurrent.futures.wait(reads, 0.3).done
            assert not any(read.cancel() for read in reads)
            return reads

        reads = while_frozen()
        holder.send_signal(signal.SIGCONT)
        assert [read.result(60) for read in reads] == [None] * 4
        assert torch.equal(memory, CONTENTS)

        reads = while_frozen()
        holder.kill()
        assert all(isinstance(read.exception(60), SpanError) for read in reads)
        assert isinstance(transport.read(peer, quarters[0]).exception(60), SpanError)

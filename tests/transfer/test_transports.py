"""The contract that every transport keeps, between real processes."""

import concurrent.futures
import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from msgspec.structs import replace

from kvspan.core.errors import ConfigError
from kvspan.core.settings import TransferSettings
from kvspan.transfer.span.manifest import SpanError
from kvspan.transfer.transport import nixl, ucx
from kvspan.transfer.transport.base import ReadRange
from kvspan.transfer.transport.fabric import NetworkConfig
from kvspan.transfer.transport.select import select_transport
from support import TESTS
from support.transport_process import SIZE, TRANSPORTS, contents, start_peer

WHOLE = [ReadRange(0, 0, SIZE)]
QUARTERS = [[ReadRange(at, at, SIZE // 4)] for at in range(0, SIZE, SIZE // 4)]


needs_ucx = pytest.mark.skipif(not importlib.util.find_spec("ucxx"), reason="no ucx extra")
both_backends = pytest.mark.parametrize("backend", ["nixl", pytest.param("ucx", marks=needs_ucx)])
every_path = pytest.mark.parametrize(
    ("backend", "fabric"),
    [("nixl", "shared memory"), ("nixl", "tcp"), pytest.param("ucx", "tcp", marks=needs_ucx)],
    indirect=["fabric"],
)


@pytest.fixture
def fabric(request, monkeypatch):
    if request.param == "tcp" and request.getfixturevalue("backend") == "nixl":
        monkeypatch.setenv("UCX_TLS", "tcp")
    return request.param


@pytest.fixture
def over_tcp(monkeypatch):
    """Force TCP, where a read needs the sender to take part and so can be stalled halfway."""
    monkeypatch.setenv("UCX_TLS", "tcp")


@contextlib.contextmanager
def start_reader(backend):
    memory = torch.zeros(SIZE, dtype=torch.uint8)
    factory = select_transport(TransferSettings(backend=backend), memory.device, "127.0.0.1")
    with contextlib.closing(factory(memory)) as transport:
        yield transport, memory.numpy()


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def agent_knows(transport, name):
    nothing = transport._nixl.nixlXferDList(transport._nixl.DRAM_SEG, [])
    return transport._agent.checkRemoteMD(name, nothing) == transport._nixl.NIXL_SUCCESS


def start_stalled_reads(transport, peer):
    transport.read(peer.endpoint, [ReadRange(0, 0, 8)]).result(60)
    peer.freeze()
    reads = [transport.read(peer.endpoint, ranges) for ranges in QUARTERS]
    assert not concurrent.futures.wait(reads, 0.2).done
    assert not any(read.cancel() for read in reads)
    return reads


@every_path
def test_reads_land_where_asked_and_nowhere_else(backend, fabric):
    random = np.random.default_rng(0)
    source = contents(0)
    with start_peer(backend) as peer, start_reader(backend) as (transport, memory):
        assert transport.fabric == fabric
        expected = np.zeros_like(memory)
        slot = SIZE // 64
        ranges = []
        for local in range(0, SIZE, slot):
            size = int(random.choice([0, 1, 300, 5000, slot - 1, slot]))
            remote = int(random.choice([0, random.integers(SIZE - size), SIZE - size]))
            expected[local : local + size] = source[remote : remote + size]
            ranges.append(ReadRange(remote, local, size))
        reads = [transport.read(peer.endpoint, ranges[at::5]) for at in range(5)]
        for read in [*reads, transport.read(peer.endpoint, [])]:
            read.result(60)
        for wrong in (
            ReadRange(SIZE - 1, 0, 2),
            ReadRange(-1, 0, 2),
            ReadRange(0, SIZE - 1, 2),
            ReadRange(9, 9, -1),
        ):
            with pytest.raises(SpanError, match="outside staging"):
                transport.read(peer.endpoint, [ReadRange(1, 0, 9), wrong]).result(60)
        oversized = replace(peer.endpoint, size=2 * SIZE)
        with pytest.raises(SpanError):  # the sender's real size is what counts
            transport.read(oversized, [ReadRange(SIZE, 0, 8)]).result(60)
        assert np.array_equal(memory, expected)

        transport.read(peer.endpoint, WHOLE).result(60)
        assert (transport.name, transport.fabric) == (backend, fabric)
        memory[:] = contents(5)
        assert peer.ask("read", transport.endpoint, 5) == b"True"
        peer.process.stdin.close()
        assert peer.process.wait(60) == 0


def test_a_fall_back_to_tcp_is_noticed(monkeypatch):
    with start_reader("nixl") as (transport, _):
        assert transport.fabric == "shared memory"
        monkeypatch.setenv("UCX_TLS", "tcp")
        with start_peer("nixl") as peer:
            transport.read(peer.endpoint, WHOLE).result(60)
            assert transport.fabric == "tcp"


@both_backends
def test_a_frozen_peer_holds_only_its_own_reads_and_a_killed_one_ends_them(backend, over_tcp):
    with (
        start_peer(backend) as peer,
        start_peer(backend, 1) as other,
        start_reader(backend) as (transport, memory),
    ):
        reads = start_stalled_reads(transport, peer)
        transport.read(other.endpoint, WHOLE).result(60)
        assert np.array_equal(memory, contents(1))
        peer.thaw()
        assert [read.result(60) for read in reads] == [None] * 4
        assert np.array_equal(memory, contents(0))  # late bytes land before their future ends

        reads = start_stalled_reads(transport, peer)
        peer.kill()
        assert all(isinstance(read.exception(60), SpanError) for read in reads)
        assert isinstance(transport.read(peer.endpoint, WHOLE).exception(60), SpanError)
        transport.read(other.endpoint, WHOLE).result(60)


@needs_ucx
def test_ucx_gives_up_a_stalled_read_and_its_late_bytes_never_land(monkeypatch):
    monkeypatch.setattr(ucx, "_STALL_SECONDS", 1.5)
    with start_peer("ucx") as peer, start_reader("ucx") as (transport, memory):
        reads = start_stalled_reads(transport, peer)
        assert all(isinstance(read.exception(60), SpanError) for read in reads)
        monkeypatch.undo()
        memory[:] = 0
        peer.thaw()  # it now answers the old requests, and then this one
        transport.read(peer.endpoint, [ReadRange(0, 0, 5000)]).result(60)
        assert np.array_equal(memory[:5000], contents(0)[:5000]) and not memory[5000:].any()


@both_backends
def test_closing_ends_every_read_and_no_byte_lands_afterwards(backend, over_tcp):
    with start_peer(backend) as peer, start_reader(backend) as (transport, memory):
        reads = start_stalled_reads(transport, peer)
        transport.close()
        reads.append(transport.read(peer.endpoint, WHOLE))
        assert all("closed" in str(read.exception(0)) for read in reads)
        memory[:] = 0
        peer.thaw()
        time.sleep(0.2)
        assert not memory.any()


@pytest.mark.parametrize(
    ("backend", "fabric"),
    [
        ("nixl", "shared memory"),
        pytest.param("nixl", "tcp", marks=pytest.mark.xfail(reason="UCX aborts the sender")),
        pytest.param("ucx", "tcp", marks=needs_ucx),
    ],
    indirect=["fabric"],
)
def test_a_sender_outlives_a_reader_that_dies_amid_a_read(backend, fabric):
    with (
        start_peer(backend) as peer,
        start_peer(backend) as doomed,
        start_reader(backend) as (transport, memory),
    ):
        assert doomed.ask("read", peer.endpoint, 0) == b"True"
        peer.freeze()
        doomed.send("read", peer.endpoint, 0)
        time.sleep(0.2)
        doomed.kill()
        peer.thaw()
        eventually(lambda: not any(s.status == "CLOSE_WAIT" for s in peer.sockets()))
        transport.read(peer.endpoint, WHOLE).result(60)
        assert np.array_equal(memory, contents(0))


@every_path
def test_a_peer_killed_amid_reads_ends_them_all(backend, fabric):
    with start_peer(backend) as peer, start_reader(backend) as (transport, memory):
        reads = [transport.read(peer.endpoint, ranges) for ranges in QUARTERS * 50]
        reads[3].result(60)
        peer.kill()
        assert not concurrent.futures.wait(reads, 60).not_done
        assert all(isinstance(read.exception(), SpanError | None) for read in reads)
        assert np.array_equal(memory, contents(0))
        assert isinstance(transport.read(peer.endpoint, WHOLE).exception(60), SpanError)


@every_path
def test_restarted_peers_are_reached_and_leave_nothing_behind(backend, fabric, monkeypatch):
    monkeypatch.setattr(nixl, "_IDLE_SECONDS", 0.2)
    process = psutil.Process()
    with start_reader(backend) as (transport, memory):
        max_files = process.num_fds() + 1  # UCX opens a timer with its first connection
        gone = []
        for seed in range(3):
            with start_peer(backend, seed) as peer:
                transport.read(peer.endpoint, WHOLE).result(60)
                assert np.array_equal(memory, contents(seed))
                assert peer.ask("read", transport.endpoint, seed) == b"True"
                gone.append(peer.endpoint.name)
        eventually(lambda: process.num_fds() <= max_files and not transport._monitor._measurements)
        if backend == "nixl":
            eventually(lambda: not any(agent_knows(transport, name) for name in gone))


def test_a_peer_that_was_forgotten_while_idle_is_reached_again(over_tcp, monkeypatch):
    monkeypatch.setattr(nixl, "_IDLE_SECONDS", 0.05)
    with start_peer("nixl") as peer, start_reader("nixl") as (transport, memory):
        for seed in range(3):
            peer.ask("fill", seed)
            transport.read(peer.endpoint, WHOLE).result(60)
            assert np.array_equal(memory, contents(seed))
            assert peer.ask("read", transport.endpoint, seed) == b"True"
            eventually(lambda: not agent_knows(transport, peer.endpoint.name))


CUT_LINK = """
import subprocess, sys, numpy as np
from support.transport_process import *
from kvspan.transfer.span.manifest import SpanError
sys.modules[UcxTransport.__module__]._STALL_SECONDS = 2
link = lambda state: subprocess.run(["ip", "link", "set", "lo", state], check=True)
link("up")
block_torch_import()
memory = np.zeros(SIZE, np.uint8)
transport = TRANSPORTS[sys.argv[1]](FakeTensor(memory))
with start_peer(sys.argv[1]) as peer:
    read = lambda: transport.read(peer.endpoint, [ReadRange(0, 0, SIZE)]).exception(60)
    assert read() is None
    link("down")
    assert isinstance(read(), SpanError)
    link("up")
    peer.ask("fill", 1)
    assert read() is None and np.array_equal(memory, contents(1))
    memory[:] = contents(2)
    assert peer.ask("read", transport.endpoint, 2) == b"True"
transport.close()
"""


@both_backends
def test_a_cut_link_ends_a_read_and_a_mended_one_is_used_again(backend, over_tcp, monkeypatch):
    private = ["unshare", "--map-root-user", "--net"]
    if subprocess.run(["env", *private, "ip", "link"], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    monkeypatch.setenv("UCX_TCP_USER_TIMEOUT", "1s")
    command = [*private, sys.executable, "-c", CUT_LINK, backend]
    subprocess.run(command, cwd=TESTS, check=True, timeout=200)


@both_backends
def test_nothing_is_unpickled_and_a_foreign_endpoint_is_refused(backend, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with start_peer(backend) as peer, start_reader(backend) as (transport, memory):
        forged = replace(peer.endpoint, metadata=pickle.dumps(Trap()))
        assert isinstance(transport.read(forged, WHOLE).exception(60), SpanError)
        with pytest.raises(SpanError, match=r"another transfer\.backend"):
            transport.read(replace(peer.endpoint, name="other-1"), WHOLE).result(60)
        assert not memory.any() and not list(tmp_path.iterdir())
        transport.read(peer.endpoint, WHOLE).result(60)  # a sender aborts if it ever unpickles


@both_backends
def test_by_default_only_loopback_listens(backend, monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    with start_peer(backend) as peer:
        assert {s.laddr.ip for s in peer.sockets()} == {"127.0.0.1"}
        listening = tuple(s.laddr.port for s in peer.sockets() if s.status == "LISTEN")
        assert len(listening) == 1 and listening == peer.endpoint.ports


@both_backends
def test_the_environment_is_left_as_it_was(backend):
    before = dict(os.environ)
    with start_reader(backend):
        assert dict(os.environ) == before


@both_backends
def test_rdma_that_is_required_and_cannot_be_had_is_an_error(backend, monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    memory = torch.zeros(SIZE, dtype=torch.uint8)
    start = TRANSPORTS[backend]
    with pytest.raises(ConfigError, match="require_rdma: this node has no active RDMA port"):
        start(memory, NetworkConfig(require_rdma=True))
    # As when the kernel knows a NIC and UCX does not.
    with pytest.raises(ConfigError, match=r"require_rdma: UCX could not use absent_0:1\."):
        start(memory, NetworkConfig("lo", ("absent_0:1",), require_rdma=True))
    with contextlib.closing(start(memory, NetworkConfig("lo", ("absent_0:1",)))) as transport:
        assert transport.fabric != "rdma"
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with pytest.raises(ConfigError, match="require_rdma"):
        start(memory, NetworkConfig("lo", ("absent_0:1",), require_rdma=True))

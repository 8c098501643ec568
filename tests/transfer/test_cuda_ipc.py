"""What kvspan does for CUDA IPC, with real NIXL on host memory and a stand-in for CUDA's driver."""

import contextlib
import ctypes
import os
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from kvspan.core.errors import ConfigError
from kvspan.kernels import cuda_driver
from kvspan.kernels.cuda_driver import CudaDriverError, DeviceMemory
from kvspan.kernels.device import measure_spare_memory
from kvspan.transfer.transport import local_peers, nixl
from kvspan.transfer.transport.base import ReadRange
from kvspan.transfer.transport.fabric import FabricMonitor
from support import TESTS
from support.transport_process import SIZE, TRANSPORTS, start_peer

WHOLE = [ReadRange(0, 0, SIZE)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    source = TESTS / "support" / "cuda_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def count(library, monkeypatch):
    """Install the stand-in, and return a function that reads one of its counters."""
    monkeypatch.setattr(cuda_driver, "_load_driver", lambda: library)
    yield lambda name: ctypes.c_int.in_dll(library, f"num_{name}").value
    cuda_driver._primary_context.cache_clear()


@pytest.fixture
def reader(count, monkeypatch):
    """A transport that maps its peers as if its staging were on a GPU."""
    monkeypatch.setattr(nixl, "_WATCH_SECONDS", 0.02)
    monkeypatch.setattr(
        nixl,
        "LocalPeer",
        lambda local, peer, may_map: local_peers.LocalPeer(replace(local, gpu=0), peer, may_map),
    )
    with contextlib.closing(nixl.NixlTransport(torch.zeros(SIZE, dtype=torch.uint8))) as transport:
        yield transport


def with_handle(endpoint, **fields):
    return replace(endpoint, ipc_handle=local_peers.export_staging(1, gpu=0), **fields)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("reaped", [True, False])
def test_a_peers_memory_is_mapped_once_and_released_at_its_death(reader, count, reaped):
    with start_peer("nixl") as peer:
        for _ in range(3):
            reader.read(with_handle(peer.endpoint), WHOLE).result(60)
            time.sleep(0.05)
            assert count("mappings") == 1
        peer.process.kill()
        if reaped:
            peer.process.wait()
        eventually(lambda: count("mappings") == 0)
        assert not reader._last_read  # NIXL has let go of the peer too


def test_a_peer_whose_death_cannot_be_seen_is_released_when_idle(reader, count, monkeypatch):
    with start_peer("nixl") as peer:
        endpoint = with_handle(peer.endpoint, pid_namespace=1)
        with monkeypatch.context() as patch:
            patch.setattr(local_peers, "_UNSEEN_IDLE_SECONDS", 0.05)
            reader.read(endpoint, WHOLE).result(60)
            eventually(lambda: not reader._last_read)
        assert count("mappings") == 0
        reader.read(endpoint, WHOLE).result(60)
        assert count("mappings") == 1
        reader.close()
        assert count("mappings") == 0


@pytest.mark.parametrize("handle", [bytes(64), b"short"])
def test_a_peer_that_cannot_be_mapped_is_still_read(reader, count, handle):
    with contextlib.closing(nixl.NixlTransport(torch.ones(SIZE, dtype=torch.uint8))) as peer:
        reader.read(replace(peer.endpoint, ipc_handle=handle), WHOLE).result(60)
        assert reader._memory.all() and count("mappings") == 0


@pytest.mark.parametrize(
    ("backend", "is_cuda", "users", "expected"),
    [
        ("nixl", False, {}, {}),
        ("nixl", True, {}, {"ENABLE_GET_ZCOPY": "on", "CACHE": "n"}),
        ("nixl", True, {"ENABLE_GET_ZCOPY": "off"}, {"ENABLE_GET_ZCOPY": "off", "CACHE": "n"}),
        ("nixl", True, {"CACHE": "y"}, {"ENABLE_GET_ZCOPY": "on", "CACHE": "y"}),
        ("ucx", True, {}, {"ENABLE_GET_ZCOPY": "on"}),
    ],
)
def test_ucx_starts_with_cuda_ipc_unless_the_user_says_otherwise(
    backend, is_cuda, users, expected, monkeypatch
):
    prefix = "UCX_CUDA_IPC_"
    for name, value in users.items():
        monkeypatch.setenv(prefix + name, value)
    starting = FabricMonitor.starting
    seen = {}

    def record_and_stop(*arguments, **settings):
        with starting(*arguments, **settings):
            for name in filter(lambda name: name.startswith(prefix), os.environ):
                seen[name.removeprefix(prefix)] = os.environ[name]
            raise ConfigError("far enough")

    class Memory(bytes):
        device = torch.device("cuda", 0)

    memory = Memory()
    memory.is_cuda = is_cuda
    memory.data_ptr = lambda: 0
    monkeypatch.setattr(FabricMonitor, "starting", record_and_stop)
    with pytest.raises(ConfigError, match="far enough"):
        TRANSPORTS[backend](memory)
    assert seen == expected


def test_memory_from_the_driver_counts_against_a_ranks_share_until_it_is_freed(count, monkeypatch):
    for name, value in {
        "synchronize": lambda _: None,
        "mem_get_info": lambda _: (80 << 30, 80 << 30),
        "memory_reserved": lambda _: 0,
        "get_device_properties": lambda _: SimpleNamespace(is_integrated=False),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    device = torch.device("cuda", 0)
    spare = measure_spare_memory(device, tenants=2)
    memory = DeviceMemory(1 << 20, gpu=0)
    assert (count("allocations"), measure_spare_memory(device, 2)) == (1, spare - (1 << 20))
    del memory
    assert (count("allocations"), measure_spare_memory(device, 2)) == (0, spare)
    with pytest.raises(CudaDriverError, match="cuMemAlloc_v2: out of memory"):
        DeviceMemory(1 << 32, gpu=0)

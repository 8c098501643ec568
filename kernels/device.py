"""Memory, streams, events and graphs: all that differs between a CPU and a GPU outside the ops."""

from __future__ import annotations

import contextlib
import functools
import gc
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from ..core.gpu_memory import CONTEXT_BYTES, HOST_FRACTION, working_margin
from .cuda_driver import DeviceMemory, count_allocated_bytes

_HOST_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable
# While one thread captures a graph, no other may begin a capture or synchronise the whole device.
_CAPTURE_LOCK = threading.Lock()

# An estimate of what the driver keeps for one layer's launches in one graph.
_GRAPH_BYTES_PER_LAYER = 128 << 10


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without waiting. Do not change the array afterwards."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. Read it only once the current `DeviceQueue` job has finished."""
    if tensor.is_meta:
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    return tensor.to("cpu", non_blocking=True, copy=True)


def allocate_bytes(size: int, device: torch.device | str = "cpu") -> Tensor:
    """Allocate uninitialised bytes. On the host they lie in huge pages, if the system allows."""
    if torch.device(device).type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    return _as_huge_page_tensor(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def allocate_pinned(size: int, device: torch.device) -> Tensor:
    """Allocate host bytes that the device can copy to and from asynchronously."""
    if device.type != "cuda":
        return allocate_bytes(size)
    # torch's own pinned memory comes in powers of two, so 33 GiB would take 64.
    mapping = _PinnedMapping(-1, size, flags=mmap.MAP_PRIVATE)
    memory = _as_huge_page_tensor(mapping)
    with torch.cuda.device(device):
        status = _cudart().cudaHostRegister(memory.data_ptr(), size, _HOST_REGISTER_PORTABLE)
        torch.cuda.check_error(status)
    mapping.address = memory.data_ptr()
    return memory


def allocate_staging(size: int, device: torch.device) -> Tensor:
    """Allocate bytes that the kernels, a NIC and other processes on this machine can all reach."""
    if device.type != "cuda":
        return allocate_bytes(size, device)
    # torch reuses freed memory in stream order, which neither a NIC nor a side stream follows.
    # Its cached memory would also be missing from what the driver can give.
    release_cached_memory(device)
    # A GPU that shares the host's memory (DGX Spark) has no GPUDirect RDMA.
    if torch.cuda.get_device_properties(device).is_integrated:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    with torch.cuda.device(device):
        memory = DeviceMemory(size, torch.cuda.current_device())
        staging = torch.as_tensor(memory, device=device)
    assert staging.data_ptr() == memory.address, "torch has copied the bytes"
    return staging


def measure_spare_memory(device: torch.device, tenants: int) -> int:
    """Return the bytes that this process may still keep on a GPU that `tenants` processes share.

    Each process gets an equal share. Free memory alone is no guide, because the other processes
    may not have loaded their weights yet.
    """
    release_cached_memory(device)
    free, total = torch.cuda.mem_get_info(device)
    if torch.cuda.get_device_properties(device).is_integrated:
        # CUDA counts the page cache as used, and loading the weights has just filled it.
        free = psutil.virtual_memory().available
        total *= 1 - HOST_FRACTION
    budget = total / tenants
    held = torch.cuda.memory_reserved(device) + count_allocated_bytes(device.index)
    remaining = min(free, budget - held - CONTEXT_BYTES)
    return int(remaining - working_margin(budget))


def estimate_graph_bytes(num_graphs: int, num_layers: int) -> int:
    """Return the GPU memory that graphs take in the driver, where torch cannot measure it."""
    return num_graphs * num_layers * _GRAPH_BYTES_PER_LAYER


def release_cached_memory(device: torch.device) -> None:
    """Wait for the device, and give the driver what torch has freed, a dead graph pool included."""
    if device.type == "cuda":
        with _CAPTURE_LOCK:
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()


def _as_huge_page_tensor(mapping: mmap.mmap) -> Tensor:
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)


def _cudart() -> Any:
    return torch.cuda.cudart()


class _PinnedMapping(mmap.mmap):
    """A mapping that is unpinned before it is unmapped.

    Otherwise CUDA would mistake a later mapping at the same address for this one.
    """

    address = 0

    def __del__(self) -> None:
        if self.address:
            _cudart().cudaHostUnregister(self.address)


def capture_graph(
    launches: Sequence[Callable[[], Any]], device: torch.device
) -> Callable[[], None]:
    """Return a callable that replays the launches: a CUDA graph, or a plain loop on the CPU.

    No launch runs now. Each must have run before, and keep its memory alive. What one allocates
    comes from a pool that all graphs share, and is valid only until that launch returns.
    """
    if device.type == "cuda":
        return _CudaGraph(launches, device)

    def replay() -> None:
        for launch in launches:
            launch()

    return replay


class _CudaGraph:
    def __init__(self, launches: Sequence[Callable[[], Any]], device: torch.device) -> None:
        self._launches = launches  # they own the memory that the graph uses
        self._graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would first synchronise the device and empty the allocators' caches.
        with (
            _CAPTURE_LOCK,
            _pause_garbage_collection(),
            torch.cuda.device(device),
            torch.cuda.stream(_capture_stream(device)),
        ):
            # torch fails on a pool whose graphs have all died, so the pool is that of a living one.
            sibling = next(iter(_living_graphs(device)), None)
            pool = None if sibling is None else sibling._graph.pool()
            # Other threads keep running meanwhile: they wait for events, verify spans and allocate.
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                for launch in launches:
                    launch()
            finally:
                self._graph.capture_end()
                # This holds even if a launch has raised. Later graphs may use a cuBLAS workspace
                # in this pool, which torch frees with any graph (PyTorch issue 193402).
                _living_graphs(device).add(self)

    def __call__(self) -> None:
        self._graph.replay()


@functools.cache
def _living_graphs(device: torch.device) -> weakref.WeakSet[_CudaGraph]:
    return weakref.WeakSet()


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Keep the collector from destroying an old graph, which would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream to capture on, since the default stream cannot be captured.

    A graph is still replayed on its caller's stream.
    """
    return torch.cuda.Stream(device)


class DeviceQueue:
    """A queue that runs jobs on the device in order. A job's future cannot be cancelled.

    On a GPU, the next job is launched while the device still works on this one, and a second thread
    completes the futures. Once a job has failed, every later job fails too, because it might
    otherwise treat half-written memory as valid.

    With `side_stream`, jobs must not depend on earlier ones, and they keep running after a failure.
    On a GPU they get a high-priority stream of their own, so their kernels go ahead of a step's.
    """

    def __init__(self, device: torch.device, name: str, side_stream: bool = False) -> None:
        self._side_stream = side_stream
        self._stream = None
        if device.type == "cuda" and side_stream:
            self._stream = torch.cuda.Stream(device, priority=-1)
        elif device.type == "cuda":
            self._stream = torch.cuda.default_stream(device)
        self._launcher = ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)
        self._finisher = ThreadPoolExecutor(max_workers=1, thread_name_prefix=f"{name}-wait")
        self._failure: BaseException | None = None

    def submit(
        self, job: Callable[..., Any], *arguments: Any, then: Callable[[Any], Any] = lambda x: x
    ) -> Future[Any]:
        """Queue `job(*arguments)`. The future gets `then(result)` once the device has finished."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._launcher.submit(self._launch, future, lambda: job(*arguments), then)
        return future

    def submit_after(
        self, condition: Future[Any], job: Callable[..., Any], *arguments: Any
    ) -> Future[Any]:
        """Queue `job(*arguments)` once `condition` has ended. If that fails, so does the job."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> Any:
            condition.result()
            return job(*arguments)

        condition.add_done_callback(
            lambda _: self._launcher.submit(self._launch, future, run, lambda result: result)
        )
        return future

    def when_reached(self, callback: Callable[[], None]) -> None:
        """From within a job: call back once the device has done all that was launched so far.

        The job does not wait, and the callback comes before the end of the job's future.
        """
        if self._stream is None:
            callback()
            return
        event = torch.cuda.Event(blocking=True)
        event.record()
        self._finisher.submit(self._finish, Future(), event, callback)

    def close(self) -> None:
        """Wait for the queued jobs, and stop the threads."""
        self._launcher.shutdown()
        self._finisher.shutdown()

    def _launch(
        self, future: Future[Any], job: Callable[[], Any], then: Callable[[Any], Any]
    ) -> None:
        try:
            if self._failure and not self._side_stream:
                raise RuntimeError(f"an earlier job failed: {self._failure!r}")
            if self._stream is None:
                future.set_result(then(job()))
                return
            with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                result = job()
                event = torch.cuda.Event(blocking=True)
                event.record()
            self._finisher.submit(self._finish, future, event, lambda: then(result))
        except Exception as error:
            self._fail(future, error)

    def _finish(self, future: Future[Any], event: Any, get_result: Callable[[], Any]) -> None:
        try:
            event.synchronize()
            future.set_result(get_result())
        except Exception as error:
            self._fail(future, error)

    def _fail(self, future: Future[Any], error: Exception) -> None:
        if self._failure is None:
            self._failure = error
        future.set_exception(error)

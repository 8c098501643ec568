"""All that differs between a CPU and a GPU outside the ops: memory, streams, events and graphs."""

from __future__ import annotations

import contextlib
import functools
import mmap
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

_PORTABLE = 1  # cudaHostRegisterPortable
# While one thread captures a graph, no other may begin to, nor wait for the whole device.
_CAPTURING = threading.Lock()
# Estimates, not measurements.
_CONTEXT_BYTES = 512 << 20  # what a process takes of a GPU outside torch's allocator
_WORKING_BYTES, _WORKING_SHARE = 1 << 30, 0.05  # for scratch memory, sampling, graphs and kernels
_HOST_SHARE = 0.25  # of memory that the GPU and the host have in common


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Send an array to the device without waiting. Do not change the array afterwards."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """A host copy, which may be read once the lane's job that asked for it has finished."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def allocate_bytes(size: int, device: torch.device | str = "cpu") -> Tensor:
    """Bytes with no set value. On the host they lie in huge pages, if the system allows."""
    if torch.device(device).type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    return _in_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def allocate_pinned(size: int, device: torch.device) -> Tensor:
    """Bytes that the device can copy to and from without the host waiting."""
    if device.type != "cuda":
        return allocate_bytes(size)
    # torch's own pinned memory comes in powers of two, so 33 GiB would take 64.
    mapping = _Pinned(-1, size, flags=mmap.MAP_PRIVATE)
    memory = _in_huge_pages(mapping)
    with torch.cuda.device(device):
        torch.cuda.check_error(_runtime().cudaHostRegister(memory.data_ptr(), size, _PORTABLE))
    mapping.address = memory.data_ptr()
    return memory


def allocate_staging(size: int, device: torch.device) -> Tensor:
    """Bytes that both the kernels and a NIC can reach."""
    if device.type != "cuda":
        return allocate_bytes(size, device)
    # torch reuses freed memory in one stream's order, which a NIC and a side lane do not follow.
    with _CAPTURING:
        torch.cuda.synchronize(device)
    # A GPU that shares the host's memory (DGX Spark) has no GPUDirect RDMA.
    if torch.cuda.get_device_properties(device).is_integrated:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return allocate_bytes(size, device)


def measure_spare_memory(device: torch.device, tenants: int) -> int:
    """The bytes that this process may still take for good, of a GPU that so many share evenly.

    Those others may not have loaded yet, so what is free is not enough to go by.
    """
    with _CAPTURING:
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if torch.cuda.get_device_properties(device).is_integrated:
        # CUDA counts the page cache as taken, and loading the weights has just filled that.
        free, total = psutil.virtual_memory().available, total * (1 - _HOST_SHARE)
    share = total / tenants
    left = min(free, share - torch.cuda.memory_reserved(device) - _CONTEXT_BYTES)
    return int(left - _WORKING_BYTES - _WORKING_SHARE * share)


def _in_huge_pages(mapping: mmap.mmap) -> Tensor:
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)


def _runtime() -> Any:
    return torch.cuda.cudart()


class _Pinned(mmap.mmap):
    """Unpinned before it is unmapped, or a later mapping at its address would pass for it."""

    address = 0

    def __del__(self) -> None:
        if self.address:
            _runtime().cudaHostUnregister(self.address)


def capture_graph(
    launches: Sequence[Callable[[], Any]], device: torch.device
) -> Callable[[], None]:
    """One call that repeats the launches, none of which is run now.

    Each must have run before, allocate nothing, and keep alive the memory that it uses.
    """
    if device.type == "cuda":
        return _Graph(launches, device)

    def repeat() -> None:
        for launch in launches:
            launch()

    return repeat


class _Graph:
    def __init__(self, launches: Sequence[Callable[[], Any]], device: torch.device) -> None:
        self._launches, self._graph = launches, torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would first wait for the device, and empty the allocators' caches.
        with _CAPTURING, torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
            # Other threads go on meanwhile: they wait for events, verify spans and allocate.
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                for launch in launches:
                    launch()
            finally:
                self._graph.capture_end()

    def __call__(self) -> None:
        self._graph.replay()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. A graph is replayed on its caller's stream."""
    return torch.cuda.Stream(device)


class DeviceQueue:
    """Runs jobs on the device in the order given. A job's future cannot be cancelled.

    On a GPU the next job is launched while the device still works on this one, and a second
    thread completes the futures. Once a job has failed, so does every later one: it might
    otherwise read, and vouch for, memory that was left half written.

    Jobs on a `side` lane build on no earlier job. They go on after a failure, and on a GPU they
    have a stream of their own, whose programs go ahead of a step's.
    """

    def __init__(self, device: torch.device, name: str, side_stream: bool = False) -> None:
        self._side, self._stream = side_stream, None
        if device.type == "cuda" and side_stream:
            self._stream = torch.cuda.Stream(device, priority=-1)
        elif device.type == "cuda":
            self._stream = torch.cuda.default_stream(device)
        self._launcher = ThreadPoolExecutor(1, name)
        self._finisher = ThreadPoolExecutor(1, f"{name}-wait")
        self._failure: BaseException | None = None

    def submit(
        self, job: Callable[..., Any], *arguments: Any, then: Callable[[Any], Any] = lambda x: x
    ) -> Future[Any]:
        """`then` turns the job's result into the future's, once the device has caught up."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._launcher.submit(self._launch, future, lambda: job(*arguments), then)
        return future

    def close(self) -> None:
        self._launcher.shutdown()
        self._finisher.shutdown()

    def _launch(self, future: Future[Any], job: Callable[[], Any], then: Any) -> None:
        try:
            if self._failure and not self._side:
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

    def _finish(self, future: Future[Any], event: Any, result: Callable[[], Any]) -> None:
        try:
            event.synchronize()
            future.set_result(result())
        except Exception as error:
            self._fail(future, error)

    def _fail(self, future: Future[Any], error: Exception) -> None:
        self._failure = self._failure or error
        future.set_exception(error)

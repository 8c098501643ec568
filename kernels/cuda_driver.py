"""The calls to CUDA's driver that torch does not offer: plain allocations, and IPC handles."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import Any

_LIBRARY = "libcuda.so.1"
_LAZY_ENABLE_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS


class CudaDriverError(RuntimeError):
    """A call to the driver has failed."""


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class DeviceMemory:
    """Bytes on a GPU that do not come from torch's allocator. `torch.as_tensor` wraps them.

    CUDA IPC cannot share what torch allocates under `expandable_segments` or `cudaMallocAsync`.
    The bytes are freed with this object, which a tensor keeps alive.
    """

    def __init__(self, size: int, gpu: int) -> None:
        pointer = ctypes.c_uint64()
        with _on_gpu(gpu):
            _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
        self.gpu = gpu
        self.size = size
        self.address = pointer.value
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),  # not read-only
        }
        _allocations.add(self)
        weakref.finalize(self, _release, "cuMemFree_v2", pointer, gpu).atexit = False


_allocations: weakref.WeakSet[DeviceMemory] = weakref.WeakSet()


class IpcMapping:
    """Another process's GPU memory, mapped into this one. It cannot be freed until `close`."""

    def __init__(self, handle: bytes, gpu: int) -> None:
        self._gpu = gpu
        self._pointer = ctypes.c_uint64()
        if len(handle) != ctypes.sizeof(_IpcHandle):
            raise CudaDriverError(f"{len(handle)} bytes are not an IPC handle")
        with _on_gpu(gpu):
            _call(
                "cuIpcOpenMemHandle_v2",
                ctypes.byref(self._pointer),
                _IpcHandle.from_buffer_copy(handle),
                ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS),
            )

    def close(self) -> None:
        _release("cuIpcCloseMemHandle", self._pointer, self._gpu)


def count_allocated_bytes(gpu: int) -> int:
    """Return the bytes of `DeviceMemory` on a GPU, which torch's statistics leave out."""
    return sum(memory.size for memory in _allocations if memory.gpu == gpu)


def get_ipc_handle(address: int, gpu: int) -> bytes:
    """Return the handle with which another process can map the allocation at `address`."""
    handle = _IpcHandle()
    with _on_gpu(gpu):
        _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(address))
    return bytes(handle)


def _release(function: str, pointer: ctypes.c_uint64, gpu: int) -> None:
    # After a kernel's fault every call fails, and the worker is about to end anyway.
    with contextlib.suppress(CudaDriverError), _on_gpu(gpu):
        _call(function, pointer)


@contextlib.contextmanager
def _on_gpu(gpu: int) -> Iterator[None]:
    """Make torch's context on a GPU current, since a new thread has none."""
    _call("cuCtxPushCurrent_v2", _primary_context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _primary_context(gpu: int) -> ctypes.c_void_p:
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call(function: str, *arguments: Any) -> None:
    status = getattr(_load_driver(), function)(*arguments)
    if status:
        text = ctypes.c_char_p()
        _load_driver().cuGetErrorString(status, ctypes.byref(text))
        raise CudaDriverError(f"{function}: {(text.value or b'error').decode()} ({status})")


@functools.cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)

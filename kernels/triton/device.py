"""The device that Triton kernels run on, and the helpers that every launch uses."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

import triton.language as tl
from triton import knobs
from triton.runtime import driver

from ...core.errors import ConfigError
from ..interface import LaunchCounts

# For `maxnreg`. By default, ptxas may spill registers to fit more programs on an SM.
MAX_REGISTERS = 255
TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
# Triton's interpreter keeps the running program's index in a global.
_INTERPRETER_LOCK = threading.Lock()


@dataclass(frozen=True)
class KernelLaunch:
    """A kernel with its arguments. Calling it queues the kernel on this thread's stream."""

    device: torch.device
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def launches(self) -> int:
        return int(all(self.grid))

    def __call__(self) -> None:
        # Triton uses the thread's current device, and every new thread starts on device 0.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else _INTERPRETER_LOCK:
            # The compiler may fuse multiply-adds in only part of a tile, which would make a
            # token's result depend on its place in the batch.
            self.kernel[self.grid](**self.arguments, enable_fp_fusion=False)


@dataclass(frozen=True)
class LibraryCall:
    """Torch code that a graph can hold, such as a cuBLAS product or a collective."""

    name: str
    code: Callable[[], Any]
    launches: int

    def __call__(self) -> None:
        self.code()


# What a graph is made of. Anything else in a recording is eager code.
Launch = KernelLaunch | LibraryCall


@dataclass(frozen=True)
class Graph:
    """Captured launches. Calling it queues all of them at once."""

    launches: list[Launch]
    replay: Callable[[], None]

    def __call__(self) -> None:
        self.replay()


class _ThreadState(threading.local):
    recorded: list[Callable[[], Any]] | None = None
    counts: LaunchCounts | None = None


@dataclass(frozen=True)
class TritonDevice:
    """A GPU, or Triton's interpreter standing in for one. All kernels are launched through it."""

    torch_device: torch.device
    max_shared_memory: int  # bytes, for one program
    num_sms: int
    interpreted: bool = False
    is_hopper: bool = False  # if so, it takes the tiles that were timed on an H100
    batch_invariant: bool = True  # if not, a launch may order its sums to suit the batch
    _used_keys: set[Hashable] = field(default_factory=set)
    _scratch: dict[Hashable, Tensor] = field(default_factory=dict)
    _thread: _ThreadState = field(default_factory=_ThreadState)

    @property
    def has_large_shared_memory(self) -> bool:
        """Whether it has as much as Hopper, whose tensor cores read their operands from there."""
        return self.max_shared_memory >= 227 * 1024

    def launch(self, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
        """Queue `kernel` on this thread's stream. An empty grid only compiles it."""
        if self.interpreted:
            for tensor in _find_tensors(arguments.values()):
                self.check_dtype(tensor.dtype)
        self.eager(KernelLaunch(self.torch_device, kernel, grid, arguments))

    def call(self, name: str, code: Callable[[], Any], launches: int = 1) -> None:
        """Queue a library's kernels, as `Ops.call` does. Take any `scratch` outside `code`."""
        self.eager(LibraryCall(name, code, launches))

    def eager(self, code: Callable[[], Any]) -> None:
        """Run `code` now, or add it to this thread's recording. The meta device runs nothing."""
        if self._thread.recorded is not None:
            self._thread.recorded.append(code)
            return
        if self._thread.counts is not None:
            _count(code, self._thread.counts)
        if self.torch_device.type != "meta":
            code()

    def count_launches(self, counts: LaunchCounts | None) -> None:
        self._thread.counts = counts

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Callable[[], Any]]]:
        """Collect this thread's launches and eager code in a list, instead of running them."""
        recorded: list[Callable[[], Any]] = []
        self._thread.recorded = recorded
        try:
            yield recorded
        finally:
            self._thread.recorded = None

    def scratch(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """Return memory that is valid during one model op. All layers and graphs share it."""
        size = math.prod(shape)
        key = (name, dtype)
        if key not in self._scratch or len(self._scratch[key]) < size:
            # Recordings keep the older buffers alive. With powers of two, all of those together
            # are smaller than the new one.
            capacity = next_power_of_2(size)
            self._scratch[key] = torch.empty(capacity, dtype=dtype, device=self.torch_device)
        return self._scratch[key][:size].view(shape)

    def check_dtype(self, dtype: torch.dtype) -> None:
        """Refuse a dtype that would give wrong numbers with no error."""
        if self.interpreted and dtype == torch.bfloat16:
            raise ConfigError(
                "dtype: Triton's interpreter computes bfloat16 wrongly; use float32 or float16"
            )

    def is_first_use(self, *key: Hashable) -> bool:
        """Return True once per key, when an op should compile the variants that it needs later."""
        is_first = key not in self._used_keys
        self._used_keys.add(key)
        return is_first


def find_device(meta: bool) -> TritonDevice:
    """Return the current CUDA device, or the interpreter under TRITON_INTERPRET=1."""
    if meta:
        # These are an H100's limits, so that ops choose the launches that they would choose there.
        return TritonDevice(
            torch.device("meta"), max_shared_memory=227 * 1024, num_sms=132, is_hopper=True
        )
    if knobs.runtime.interpret:
        # With few SMs, even small tests reach the large tiles.
        return TritonDevice(
            torch.device("cpu"), max_shared_memory=99 * 1024, num_sms=2, interpreted=True
        )
    if not torch.cuda.is_available():
        raise ConfigError(
            "The triton kernels need a CUDA device, and torch finds none. "
            "To run them slowly on the CPU, set TRITON_INTERPRET=1."
        )
    device = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise ConfigError(
            f"The triton kernels need compute capability 8.0 or later, "
            f"and {gpu.name} has {gpu.major}.{gpu.minor}"
        )
    limits = cast(Any, driver.active).utils.get_device_properties(device.index)
    return TritonDevice(
        device,
        max_shared_memory=limits["max_shared_mem"],
        num_sms=gpu.multi_processor_count,
        is_hopper=gpu.major == 9,
    )


def outer_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return every stride but the last, which kernels assume to be 1."""
    *outer, last = tensor.stride()
    assert last == 1 or tensor.shape[-1] == 1, "the last dimension must be contiguous"
    return tuple(outer)


def with_strides(tensor: Tensor) -> tuple[Any, ...]:
    """Pack a tensor as one kernel argument: `x[0]` is its pointer, `x[1:]` its outer strides."""
    return tensor, *outer_strides(tensor)


def require_contiguous(tensor: Tensor) -> Tensor:
    """Check a step's input. It cannot be copied, since a graph would go on reading the old copy."""
    assert tensor.is_contiguous(), "expected a contiguous tensor"
    return tensor


def next_power_of_2(size: int, minimum: int = 1) -> int:
    return max(minimum, 1 << (size - 1).bit_length())


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _count(code: Callable[[], Any], counts: LaunchCounts) -> None:
    if isinstance(code, Graph):
        counts.graphs += 1
        for launch in code.launches:
            _count(launch, counts)
    elif isinstance(code, Launch):
        counts.kernels[code.name] += code.launches


def _find_tensors(arguments: Iterable[object]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from _find_tensors(argument)

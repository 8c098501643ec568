"""Where kernels run, and the one way to launch them."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

import triton.language as tl
from triton import knobs
from triton.runtime import driver

from ...core.errors import ConfigError

# For `maxnreg`. Left to itself, ptxas may spill a little to fit more programs on a processor.
ALL_REGISTERS = 255
ELEMENTS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
# The interpreter keeps the running program's index in a global.
_INTERPRETER = threading.Lock()


@dataclass(frozen=True)
class Launch:
    """A kernel with its arguments. Calling it queues it on this thread's stream."""

    where: torch.device
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]

    def __call__(self) -> None:
        # Triton uses the thread's current device, and every new thread starts on device 0.
        with torch.cuda.device(self.where) if self.where.type == "cuda" else _INTERPRETER:
            # Unfused, since the compiler need not fuse alike in every part of a tile.
            self.kernel[self.grid](*self.args, **self.constants, enable_fp_fusion=False)


class _PerThread(threading.local):
    recorded: list[Callable[[], Any]] | None = None


@dataclass(frozen=True)
class Device:
    """A GPU, or the interpreter standing in for one."""

    where: torch.device
    shared_memory: int  # the most bytes that one program may use
    processors: int
    interpreted: bool = False
    _used: set[Hashable] = field(default_factory=set)
    _scratch: dict[Hashable, Tensor] = field(default_factory=dict)
    _thread: _PerThread = field(default_factory=_PerThread)

    @property
    def roomy(self) -> bool:
        """As much shared memory as Hopper, whose tensor cores read their factors from there."""
        return self.shared_memory >= 227 * 1024

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """Queue `kernel` on this thread's stream. An empty grid only compiles it."""
        if self.interpreted:
            for tensor in _tensors(args):
                self.check(tensor.dtype)
        self.eager(Launch(self.where, kernel, grid, args, constants))

    def eager(self, code: Callable[[], Any]) -> None:
        """Run `code`, unless this thread is recording."""
        if self._thread.recorded is None:
            code()
        else:
            self._thread.recorded.append(code)

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Callable[[], Any]]]:
        """Within the block, this thread's launches and eager code are listed instead of run."""
        self._thread.recorded = recorded = []
        try:
            yield recorded
        finally:
            self._thread.recorded = None

    def scratch(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """Memory for the length of one op of a model. All layers and graphs share it."""
        size, key = math.prod(shape), (name, dtype)
        if key not in self._scratch or len(self._scratch[key]) < size:
            # Recordings keep the smaller ones, which together are less than this.
            self._scratch[key] = torch.empty(padded(size), dtype=dtype, device=self.where)
        return self._scratch[key][:size].view(shape)

    def check(self, dtype: torch.dtype) -> None:
        """Refuse a dtype that would give wrong numbers with no error."""
        if self.interpreted and dtype == torch.bfloat16:
            raise ConfigError(
                "dtype: Triton's interpreter computes bfloat16 wrongly; use float32 or float16"
            )

    def first_use(self, *key: Hashable) -> bool:
        """True once per key: an op's cue to compile the variants that other batches will need."""
        first = key not in self._used
        self._used.add(key)
        return first


def find_device(meta: bool) -> Device:
    """The current CUDA device, or the CPU under TRITON_INTERPRET=1."""
    if meta:
        return Device(torch.device("meta"), 0, 0)
    if knobs.runtime.interpret:
        # Few processors, so that small tests reach the large tiles.
        return Device(torch.device("cpu"), 99 * 1024, 2, interpreted=True)
    if not torch.cuda.is_available():
        raise ConfigError(
            "The triton kernels need a CUDA device, and torch finds none. "
            "To run them slowly on the CPU, set TRITON_INTERPRET=1."
        )
    where = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_properties(where)
    if gpu.major < 8:
        raise ConfigError(
            f"The triton kernels need compute capability 8.0 or later, "
            f"and {gpu.name} has {gpu.major}.{gpu.minor}"
        )
    limits = cast(Any, driver.active).utils.get_device_properties(where.index)
    return Device(where, limits["max_shared_mem"], gpu.multi_processor_count)


def outer_strides(tensor: Tensor) -> tuple[int, ...]:
    """Every stride but the last, which kernels take to be 1."""
    *outer, last = tensor.stride()
    assert last == 1 or tensor.shape[-1] == 1, "the last dimension must be contiguous"
    return tuple(outer)


def dense(tensor: Tensor) -> Tensor:
    """For a step's inputs. A contiguous copy would not do: a replay would go on reading it."""
    assert tensor.is_contiguous(), "expected a contiguous tensor"
    return tensor


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """One argument for a kernel: the pointer, then the outer strides."""
    return tensor, *outer_strides(tensor)


def padded(size: int, least: int = 1) -> int:
    """The power of two that a kernel needs to hold `size` elements."""
    return max(least, 1 << (size - 1).bit_length())


def _tensors(argument: object) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _tensors(item)

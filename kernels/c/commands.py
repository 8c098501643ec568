"""Calls into C, encoded as bytes so that a whole step can be replayed with one call.

A command is the address of a C function, the size of its argument struct, and that struct. op.h
describes the structs, and `run` in pool.c executes the commands.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# The values of `Type` in op.h.
FLOAT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
TYPES = FLOAT_TYPES | {torch.float8_e4m3fn: 3}

_MAX_DIMS = 5


def _view_packer(ndim: int) -> Callable[..., bytes]:
    """Return a function that packs the `TensorView` (op.h) of a tensor with `ndim` dimensions."""
    padded_array = f"{ndim}q{8 * (_MAX_DIMS - ndim)}x"
    # The address, the type and the item size come first, and then the sizes and the strides.
    return struct.Struct(f"3q{padded_array}{padded_array}").pack


_VIEW_PACKERS = [_view_packer(ndim) for ndim in range(_MAX_DIMS + 1)]
_pack_header = struct.Struct("2q").pack
_pack_int = struct.Struct("q").pack
_pack_float = struct.Struct("d").pack


@dataclass
class _Recording:
    """A captured step: runs of commands, with eager code between them."""

    segments: list[bytes | Callable[[], Any]] = field(default_factory=list)
    pending: list[bytes] = field(default_factory=list)  # the commands since the last segment
    owners: list[object] = field(default_factory=list)  # keep the commands' memory alive

    def flush(self) -> None:
        if self.pending:
            self.segments.append(b"".join(self.pending))
            self.pending.clear()


class _ThreadState(threading.local):
    recording: _Recording | None = None


class Commands:
    """The caller of C ops. It runs each op at once, unless the calling thread is capturing."""

    def __init__(
        self, library: ctypes.CDLL, use_threads: Callable[[], AbstractContextManager[int]]
    ) -> None:
        """`use_threads()` is entered around each call into C, and gives the number of threads."""

        def address_of(op: str) -> int | None:
            return ctypes.cast(library[op], ctypes.c_void_p).value

        self._use_threads = use_threads
        self._thread_state = _ThreadState()
        self._address_of = functools.cache(address_of)
        # ctypes releases the GIL for the length of the call.
        self._run = library["run"]
        self._run.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int)
        self._run.restype = ctypes.c_char_p

    def call(self, op: str, *arguments: Tensor | float) -> None:
        """Run or record the C function `op`. Its struct has one field for each argument."""
        recording = self._thread_state.recording
        if recording is None:
            self.call_now(op, *arguments)
            return
        recording.pending.append(self._encode(op, arguments))
        for argument in arguments:
            if isinstance(argument, Tensor):
                recording.owners.append(argument.untyped_storage())

    def keep_alive(self, owner: object) -> None:
        """Make the current recording own memory that its arguments reach only through pointers."""
        if self._thread_state.recording is not None:
            self._thread_state.recording.owners.append(owner)

    def call_now(self, op: str, *arguments: Tensor | float) -> None:
        """Run the C function `op`, even during a capture."""
        self._execute(self._encode(op, arguments))

    def eager(self, code: Callable[[], Any]) -> None:
        """Run or record Python code, as `Ops.eager` does."""
        recording = self._thread_state.recording
        if recording is None:
            code()
        else:
            recording.flush()
            recording.segments.append(code)

    def capture(self, run_ops: Callable[[], Any]) -> Callable[[], None]:
        """Record the ops that `run_ops` calls, and return a callable that replays them."""
        recording = _Recording()
        outer_recording = self._thread_state.recording
        self._thread_state.recording = recording
        try:
            run_ops()
        finally:
            self._thread_state.recording = outer_recording
        recording.flush()
        replay = functools.partial(self._replay, recording)
        # Going through `eager` lets another capture record this replay.
        return functools.partial(self.eager, replay)

    def _replay(self, recording: _Recording) -> None:
        for segment in recording.segments:
            if isinstance(segment, bytes):
                self._execute(segment)
            else:
                segment()

    def _execute(self, commands: bytes) -> None:
        with self._use_threads() as num_threads:
            error = self._run(commands, len(commands), num_threads)
        if error:
            raise RuntimeError(error.decode())

    def _encode(self, op: str, arguments: tuple[Tensor | float, ...]) -> bytes:
        fields = pack_struct(arguments)
        return _pack_header(self._address_of(op), len(fields)) + fields


def pack_struct(fields: Iterable[Tensor | float]) -> bytes:
    """Encode a C struct: a tensor becomes a `TensorView`, an int an int64, and a float a double."""
    return b"".join(map(_pack_field, fields))


def _pack_field(argument: Tensor | float) -> bytes:
    if isinstance(argument, int):
        return _pack_int(argument)
    if isinstance(argument, float):
        return _pack_float(argument)
    assert argument.is_cpu, f"a tensor on {argument.device}"
    strides = argument.stride()
    dtype = argument.dtype
    pack_view = _VIEW_PACKERS[len(strides)]
    return pack_view(
        argument.data_ptr(), TYPES.get(dtype, -1), dtype.itemsize, *argument.shape, *strides
    )

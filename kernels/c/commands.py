"""Calls into C, written as bytes so that a list of them can be run again in one call.

op.h describes the other side.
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

FLOATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
TYPES = FLOATS | {torch.float8_e4m3fn: 3}

_RANKS = 5
_VIEWS = [struct.Struct("3q" + f"{n}q{8 * (_RANKS - n)}x" * 2).pack for n in range(_RANKS + 1)]
_HEADER, _INT, _FLOAT = (struct.Struct(form).pack for form in ("2q", "q", "d"))


@dataclass
class Recording:
    """Runs of commands with eager code between them, and the memory that they point to."""

    steps: list[bytes | Callable[[], Any]] = field(default_factory=list)
    pending: list[bytes] = field(default_factory=list)
    owners: list[object] = field(default_factory=list)

    def end_run(self) -> None:
        if self.pending:
            self.steps.append(b"".join(self.pending))
            self.pending.clear()


class _PerThread(threading.local):
    recording: Recording | None = None


class Commands:
    """Runs each op at once, unless the calling thread is recording."""

    def __init__(
        self, library: ctypes.CDLL, threads: Callable[[], AbstractContextManager[int]]
    ) -> None:
        self._threads, self._local = threads, _PerThread()
        self._address = functools.cache(lambda op: ctypes.cast(library[op], ctypes.c_void_p).value)
        # ctypes releases the GIL for the length of the call.
        self._run = library["run"]
        self._run.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int)
        self._run.restype = ctypes.c_char_p

    def call(self, op: str, *arguments: Tensor | float) -> None:
        """Run or record the C function `op`. Its struct has one field for each argument."""
        recording = self._local.recording
        if recording is None:
            return self.call_now(op, *arguments)
        recording.pending.append(self._encode(op, arguments))
        recording.owners += (a.untyped_storage() for a in arguments if isinstance(a, Tensor))

    def keep(self, owner: object) -> None:
        """Have a recording hold on to memory that its arguments reach only through pointers."""
        if self._local.recording is not None:
            self._local.recording.owners.append(owner)

    def call_now(self, op: str, *arguments: Tensor | float) -> None:
        self._execute(self._encode(op, arguments))

    def eager(self, code: Callable[[], Any]) -> None:
        recording = self._local.recording
        if recording is None:
            code()
        else:
            recording.end_run()
            recording.steps.append(code)

    def capture(self, ops: Callable[[], Any]) -> Callable[[], None]:
        recording, outer = Recording(), self._local.recording
        self._local.recording = recording
        try:
            ops()
        finally:
            self._local.recording = outer
        recording.end_run()
        return functools.partial(self.eager, functools.partial(self._replay, recording))

    def _replay(self, recording: Recording) -> None:
        for step in recording.steps:
            if isinstance(step, bytes):
                self._execute(step)
            else:
                step()

    def _execute(self, commands: bytes) -> None:
        with self._threads() as threads:
            fault = self._run(commands, len(commands), threads)
        if fault:
            raise RuntimeError(fault.decode())

    def _encode(self, op: str, arguments: tuple[Tensor | float, ...]) -> bytes:
        fields = as_struct(arguments)
        return _HEADER(self._address(op), len(fields)) + fields


def as_struct(fields: Iterable[Tensor | float]) -> bytes:
    return b"".join(map(_field, fields))


def _field(argument: Tensor | float) -> bytes:
    if isinstance(argument, int):
        return _INT(argument)
    if isinstance(argument, float):
        return _FLOAT(argument)
    assert argument.is_cpu, f"a tensor on {argument.device}"
    strides, dtype = argument.stride(), argument.dtype
    return _VIEWS[len(strides)](
        argument.data_ptr(), TYPES.get(dtype, -1), dtype.itemsize, *argument.shape, *strides
    )

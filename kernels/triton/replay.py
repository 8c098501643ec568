"""`Ops.capture`: a step's launches, written down once and replayed as CUDA graphs.

Eager code, which is how ranks talk, stays out of the graphs and runs between them. So a graph holds
nothing but launches on memory that the recording keeps, and the interpreter, which repeats those
launches one by one, sees what a GPU would.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ..device import capture_graph
from .device import Device, Launch


def bucket(rows: int) -> int:
    """1, 2, 4, multiples of 8 up to 64, and from there four sizes to each doubling."""
    power = 1 << (rows - 1).bit_length()
    step = power if rows <= 8 else max(8, power // 8)
    return -(-rows // step) * step


class Replay:
    """The first call runs `ops`, so that no kernel is compiled or loaded within a capture."""

    def __init__(self, device: Device, ops: Callable[[], Any]) -> None:
        self._device, self._ops = device, ops
        self._pieces: list[Callable[[], Any]] | None = None

    def __call__(self) -> None:
        self._device.eager(self._run)

    def _run(self) -> None:
        if self._pieces is None:
            self._ops()
            self._pieces = self._record()
        else:
            for piece in self._pieces:
                piece()

    def _record(self) -> list[Callable[[], Any]]:
        with self._device.recording() as calls:
            self._ops()
        pieces = []
        for launches, group in itertools.groupby(calls, lambda call: isinstance(call, Launch)):
            run = list(group)
            pieces += [capture_graph(run, self._device.where)] if launches else run
        return pieces

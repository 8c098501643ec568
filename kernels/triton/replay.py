"""`Ops.capture`: a step's launches are recorded once, and then replayed as CUDA graphs.

A graph holds kernel launches and library calls, on memory that the recording keeps alive. Eager
code stays out of the graphs and runs between them. The interpreter repeats the launches one by one,
so it sees what a GPU would.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ..device import capture_graph
from .device import Launch, TritonDevice, ceil_div, next_power_of_2


def padded_batch_size(num_seqs: int) -> int:
    """Round up to 1, 2, 4, a multiple of 8 up to 64, and then one of four sizes per doubling."""
    power = next_power_of_2(num_seqs)
    step = power if num_seqs <= 8 else max(8, power // 8)
    return ceil_div(num_seqs, step) * step


class GraphReplay:
    """A callable with the effect of `run_ops`, which replays graphs from its second call on.

    The first call runs `run_ops` directly, so that no kernel is compiled or loaded in a capture.
    """

    def __init__(self, device: TritonDevice, run_ops: Callable[[], Any]) -> None:
        self._device = device
        self._run_ops = run_ops
        self._pieces: list[Callable[[], Any]] | None = None  # graphs and eager code, in order

    def __call__(self) -> None:
        self._device.eager(self._run)

    def _run(self) -> None:
        if self._pieces is None:
            self._run_ops()
            self._pieces = self._record()
        else:
            for piece in self._pieces:
                piece()

    def _record(self) -> list[Callable[[], Any]]:
        with self._device.recording() as calls:
            self._run_ops()
        pieces = []
        for is_launch, group in itertools.groupby(calls, lambda c: isinstance(c, Launch)):
            if is_launch:
                pieces.append(capture_graph(list(group), self._device.torch_device))
            else:
                pieces.extend(group)
        return pieces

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
from .device import Graph, Launch, TritonDevice


class GraphReplay:
    """A callable with the effect of `run_ops`, which replays graphs from its second call on.

    The first call runs `run_ops` directly, so that nothing is compiled, loaded or tuned in a
    capture.
    """

    def __init__(self, device: TritonDevice, run_ops: Callable[[], Any]) -> None:
        self._device = device
        self._run_ops = run_ops
        self._pieces: list[Callable[[], Any]] | None = None  # graphs and eager code, in order

    def __call__(self) -> None:
        if self._pieces is None:
            self._run_ops()
            self._pieces = self._record()
        else:
            for piece in self._pieces:
                self._device.eager(piece)

    def _record(self) -> list[Callable[[], Any]]:
        with self._device.recording() as calls:
            self._run_ops()
        pieces: list[Callable[[], Any]] = []
        for is_launch, group in itertools.groupby(calls, lambda call: isinstance(call, Launch)):
            if is_launch:
                launches = [call for call in group if isinstance(call, Launch)]
                pieces.append(Graph(launches, capture_graph(launches, self._device.torch_device)))
            else:
                pieces.extend(group)
        return pieces

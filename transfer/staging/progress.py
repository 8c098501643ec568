"""Tracks how far a rank's steps have got, so that a gather can start in the middle of one."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field


@dataclass
class _Step:
    stop_layer: int = 0  # the layers before this one have written their cache
    error: BaseException | None = None
    waiters: list[tuple[int, Future[None]]] = field(default_factory=list)  # with their stop layers


class StepProgress:
    """The layers that each queued step has finished on the device. Any thread may call it.

    A step that it does not know has ended well. So a step must begin before it is asked about, and
    one that has failed is never forgotten.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps: dict[int, _Step] = {}
        self.latest_step: int | None = None

    def begin(self, step_id: int) -> None:
        with self._lock:
            self._steps[step_id] = _Step()
            self.latest_step = step_id

    def advance(self, step_id: int, stop_layer: int) -> None:
        """Record that a step has written the cache of this rank's layers before `stop_layer`."""
        with self._lock:
            step = self._steps.get(step_id)
            if step is None:  # it was run without being queued, as benchmarks do
                return
            step.stop_layer = stop_layer
            ready = [future for layer, future in step.waiters if layer <= stop_layer]
            step.waiters = [waiter for waiter in step.waiters if waiter[0] > stop_layer]
        for future in ready:
            future.set_result(None)

    def end(self, step_id: int, error: BaseException | None) -> None:
        with self._lock:
            step = self._steps[step_id] if error else self._steps.pop(step_id)
            step.error = error
            waiters = step.waiters
            step.waiters = []
        for _, future in waiters:
            if error:
                future.set_exception(error)
            else:
                future.set_result(None)

    def when_cached(self, step_id: int, stop_layer: int) -> Future[None]:
        """Return a future that ends once a step has reached `stop_layer`, or has ended."""
        future: Future[None] = Future()
        with self._lock:
            step = self._steps.get(step_id)
            if step and step.error:
                future.set_exception(step.error)
            elif step and step.stop_layer < stop_layer:
                step.waiters.append((stop_layer, future))
            else:
                future.set_result(None)
        return future

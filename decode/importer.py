"""The decode role: reserve a request's pages, fill them from a span, and only then run it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from ..core.messages import Failure, Sampling, Token, Trace
from ..engine.sequence import Sequence, Stage
from ..engine.worker import Worker
from ..transfer.manifest import SpanError
from ..transfer.span import Span

log = logging.getLogger(__name__)


class Origin(Protocol):
    """Where a request's span comes from."""

    limit: int  # the most tokens that it can supply

    async def fill(self, sequence: Sequence, span: Span) -> Trace:
        """Receive the span into the sequence's pages, or raise."""
        ...


def submit(
    worker: Worker,
    id: int,
    prompt: list[int],
    sampling: Sampling,
    emit: Callable[[Token | Failure], None],
    origin: Origin | None,
) -> Sequence:
    """Start a request. `Worker.remove` ends it, along with any hand-over in progress."""
    sequence = Sequence(id, list(prompt), sampling, emit)
    if origin:
        # A span carries no logits, so the prompt's last token is computed here. After a preemption
        # so are the drawn ones: another worker's dtype or layout would round them differently.
        sequence.import_length = min(origin.limit, len(prompt) - 1)
        sequence.watch = _Import(worker, sequence, origin).follow
    worker.add(sequence)
    return sequence


class _Import:
    """Runs a hand-over whenever the sequence is admitted: at first, and after a preemption."""

    def __init__(self, worker: Worker, sequence: Sequence, origin: Origin) -> None:
        self._worker, self._sequence, self._origin = worker, sequence, origin
        self._task: asyncio.Task[None] | None = None

    def follow(self) -> None:
        if self._task:
            self._task.cancel()
        importing = self._sequence.stage is Stage.IMPORTING
        self._task = asyncio.create_task(self._run()) if importing else None

    async def _run(self) -> None:
        worker, sequence = self._worker, self._sequence
        try:
            span = worker.span(sequence.tokens[: sequence.import_length])
            trace = await self._origin.fill(sequence, span)
        except Exception as error:
            if self._task is asyncio.current_task():
                expected = isinstance(error, SpanError)
                log.warning("Computing a prompt here: %s", error, exc_info=not expected)
                worker.counters.transfer_failures += 1
                worker.recompute(sequence)
            return
        if self._task is asyncio.current_task():  # else it was cancelled, too late to notice
            worker.counters.transfers += 1
            worker.counters.transfer_bytes += sum(trace.group_bytes.values())
            sequence.trace = trace
            worker.imported(sequence)

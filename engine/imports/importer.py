"""The decode role: reserve a request's pages, fill them from a span, and only then run it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from ...core.messages import Trace
from ...transfer.span.manifest import SpanError
from ...transfer.span.span import Span
from ..scheduler.request import Request, RequestStatus
from ..worker import Worker

log = logging.getLogger(__name__)


class KVSource(Protocol):
    """Where a request's span comes from."""

    limit: int  # how many tokens it is to supply
    trusted: bool  # whether other requests may reuse them

    async def fill(self, sequence: Request, span: Span) -> Trace:
        """Receive the span into the sequence's pages, or raise."""
        ...


class SpanImport:
    """Runs a hand-over whenever a sequence is admitted without it: at first, or after a preemption.

    An origin that fails is not asked again. After the last, the tokens are computed here.
    """

    def __init__(
        self,
        worker: Worker,
        sequence: Request,
        origins: list[KVSource],
        then: Callable[[], None] = lambda: None,
    ) -> None:
        self._worker, self._sequence, self._origins, self._then = worker, sequence, origins, then
        self._task: asyncio.Task[None] | None = None
        # A span carries no logits, so the last token before a draw is computed here.
        self._most = len(sequence.tokens) - (sequence.sampling is not None)
        # At most. After a preemption, an origin finds cached what it computed for this request.
        self._cached = len(sequence.tokens)
        sequence.import_length = self._length()

    def follow(self) -> None:
        if self._task:
            self._task.cancel()
        importing = self._sequence.status is RequestStatus.IMPORTING
        self._task = asyncio.create_task(self._run()) if importing else None

    def _length(self) -> int:
        return min(self._origins[0].limit, self._most) if self._origins else 0

    async def _run(self) -> None:
        worker, sequence = self._worker, self._sequence
        reuse, resumed = sequence.prefix, sequence.prefix.stored_until
        try:
            span = worker.describe_span(
                reuse.cache_handle.chain, sequence.import_length, reuse.import_starts
            )
            trace = await self._origins[0].fill(sequence, span)
        except asyncio.CancelledError:
            self._cached = min(self._cached, resumed)
            raise
        except Exception as error:
            if self._task is asyncio.current_task():
                del self._origins[0]
                plan = "Trying another worker" if self._origins else "Computing a prompt here"
                log.warning("%s: %s", plan, error, exc_info=not isinstance(error, SpanError))
                worker.counters.transfer_failures += 1
                worker.restart(sequence, self._length())
            return
        if self._task is asyncio.current_task():  # else it was cancelled, too late to notice
            worker.counters.transfers += 1
            worker.counters.transfer_bytes += sum(trace.group_bytes.values())
            self._cached = min(self._cached, trace.cached_tokens)
            sequence.output.trace = replace(trace, cached_tokens=self._cached)
            worker.imported(sequence)
            self._then()

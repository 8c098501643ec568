"""Fills a request's reserved pages from a span, before the request may run."""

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
from .store import MIN_STORE_TOKENS, StoreSource, find_in_store

log = logging.getLogger(__name__)


class KVSource(Protocol):
    """A place from which a request's span can come."""

    limit: int  # The number of tokens that it is to supply.
    trusted: bool  # Whether other requests may reuse those tokens.

    async def fill(self, request: Request, span: Span, /) -> Trace:
        """Receive the span into the request's pages, or raise."""
        ...


class SpanImport:
    """Runs a request's KV import whenever it is admitted: at first, and after a preemption.

    A source that fails is not asked again. After the last one, this worker computes the tokens.
    If the given sources leave much to compute, the store is asked before the request is admitted.
    """

    def __init__(
        self,
        worker: Worker,
        request: Request,
        sources: list[KVSource],
        on_imported: Callable[[], None] = lambda: None,
    ) -> None:
        self._worker = worker
        self._request = request
        self._sources = sources
        self._on_imported = on_imported
        self._task: asyncio.Task[None] | None = None
        self._max_length = request.reusable_length
        # An upper bound on the cache hit to report. After a preemption, a source finds cached what
        # it computed for this very request, and that is no hit.
        self._num_cached = len(request.tokens)
        request.import_length = self._next_import_length()
        self._lookup: asyncio.Task[None] | None = None
        self._store_hit_counted = False
        if worker.store and request.prefix.enabled and request.output.prompt_logprobs is None:
            request.prefix.awaits_store = self._lacks_much(request.import_length)
        if request.prefix.awaits_store:
            self._lookup = asyncio.create_task(self._ask_store())

    def follow_status(self) -> None:
        """Start or cancel the import, to match the request's status."""
        if self._lookup and self._request.status is RequestStatus.FINISHED:
            self._lookup.cancel()
        if self._task:
            self._task.cancel()
        self._task = None
        if self._request.status is RequestStatus.IMPORTING:
            self._task = asyncio.create_task(self._run())

    def _lacks_much(self, num_available: int) -> bool:
        return self._max_length - num_available >= MIN_STORE_TOKENS

    async def _ask_store(self) -> None:
        """Make the store the first source, if it has the most. Then let the request start."""
        worker = self._worker
        request = self._request
        assert worker.store
        try:
            if self._lacks_much(request.prefix.hit_on_arrival) and not worker.store.reader.is_hung:
                source = await find_in_store(worker, request, num_on_peer=request.import_length)
                if source:
                    self._sources.insert(0, source)
                    request.import_length = source.limit
        except Exception as error:
            unexpected = not isinstance(error, SpanError)
            log.warning("A prompt goes without the store: %s", error, exc_info=unexpected)
            worker.counters.store_failures += 1
        request.prefix.awaits_store = False
        worker.wake()

    def _next_import_length(self) -> int:
        if not self._sources:
            return 0
        return min(self._sources[0].limit, self._max_length)

    async def _run(self) -> None:
        request = self._request
        num_resumed = request.prefix.stored_until
        try:
            chain = request.prefix.cache_handle.chain
            starts = request.prefix.import_starts
            span = self._worker.describe_span(chain, request.import_length, starts)
            trace = await self._sources[0].fill(request, span)
        except Exception as error:
            if self._is_current():
                self._try_next_source(error)
            return
        finally:
            # A cancelled transfer may also end in an error of its own, or run to its end.
            if not self._is_current():
                self._num_cached = min(self._num_cached, num_resumed)
        if self._is_current():
            self._finish(trace, num_resumed)

    def _is_current(self) -> bool:
        """Return False in a task that was cancelled too late to notice."""
        return self._task is asyncio.current_task()

    def _try_next_source(self, error: Exception) -> None:
        source = self._sources.pop(0)
        action = "Trying another worker" if self._sources else "Computing a prompt here"
        log.warning("%s: %s", action, error, exc_info=not isinstance(error, SpanError))
        if isinstance(source, StoreSource):
            self._worker.counters.store_failures += 1
        else:
            self._worker.counters.transfer_failures += 1
        self._worker.restart(self._request, self._next_import_length())

    def _finish(self, trace: Trace, num_resumed: int) -> None:
        counters = self._worker.counters
        if not isinstance(self._sources[0], StoreSource):
            counters.transfers += 1
            counters.transfer_bytes += sum(trace.group_bytes.values())
        elif not self._store_hit_counted:
            self._store_hit_counted = True
            counters.store_hit_tokens += trace.cached_tokens - num_resumed
        self._num_cached = min(self._num_cached, trace.cached_tokens)
        self._request.output.trace = replace(trace, cached_tokens=self._num_cached)
        self._worker.imported(self._request)
        self._on_imported()

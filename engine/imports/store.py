"""The store, as a source of spans."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ...cache.keys import TokenChain
from ...cache.span_size import describe_group, span_bytes
from ...core.messages import Trace
from ...transfer.span.manifest import SpanError
from ...transfer.span.span import Span
from ...transfer.store.folder import StoreMatch
from ..scheduler.request import Request
from ..store import WorkerStore
from ..worker import Worker

MIN_STORE_TOKENS = 32  # Fewer are not worth looking for.
# A read leaves the device to other requests, so it may take a little longer than computing would.
_ALLOWED_DELAY_SECONDS = 0.25


@dataclass
class StoreSource:
    """A prefix in the store as a KVSource."""

    worker: Worker
    store: WorkerStore
    chain: TokenChain
    match: StoreMatch
    limit: int
    trusted: bool = True

    async def fill(self, request: Request, span: Span) -> Trace:
        began = time.monotonic()
        match = self.match
        if span.start < match.start:  # The worker's own hit has been evicted since the lookup.
            chain = self.chain.frozen_prefix(span.stop)  # The store may have grown meanwhile.
            match = await self.store.reader.match(chain, after=span.window_start)
            if match.position != span.stop:
                raise SpanError("the store has changed since the prompt was looked up")
        num_bytes = await self.store.reader.read(match, span, request.req_blocks)
        seconds = time.monotonic() - began
        self.store.record_read(num_bytes, seconds)
        return Trace(
            queue_seconds=began - request.times.arrived,
            prefill_seconds=0.0,
            transfer_seconds=seconds,
            transport="store",
            cached_tokens=span.stop,
        )


async def find_in_store(worker: Worker, request: Request, num_on_peer: int) -> StoreSource | None:
    """Look a waiting request up, and return a source if reading pays. Raises SpanError.

    `num_on_peer` is the length of the prefix that it would pull from another worker instead.
    """
    store = worker.store
    assert store
    num_cached = request.prefix.hit_on_arrival
    chain = request.prefix.cache_handle.chain
    assert isinstance(chain, TokenChain)
    frozen_chain = chain.frozen_prefix(request.reusable_length)
    match = await store.reader.match(frozen_chain, after=num_cached)
    if match.full_length >= max(match.position, num_cached) + MIN_STORE_TOKENS:
        # An earlier prompt shared this much, but it left no state there.
        worker.scheduler.prefix_policy.save_at_fork(request, match.full_length)
    if match.position < max(num_cached, num_on_peer) + MIN_STORE_TOKENS:
        return None
    if not _is_worth_reading(worker, store, num_cached, num_on_peer, match.position):
        return None
    return StoreSource(worker, store, frozen_chain, match, limit=match.position)


def _is_worth_reading(
    worker: Worker, store: WorkerStore, num_cached: int, num_on_peer: int, num_stored: int
) -> bool:
    """Compare a read with the other way to reach `num_stored`, at the speeds measured here."""
    read_speed = store.bytes_per_second
    compute_speed = worker.prompt_rate.per_second
    if not (read_speed and compute_speed):
        return True
    groups = [describe_group(group) for group in worker.config.groups]
    read_seconds = float(span_bytes(groups, num_cached, num_stored)) / read_speed
    pull_speed = worker.import_rate.per_second or read_speed
    pull_seconds = float(span_bytes(groups, num_cached, num_on_peer)) / pull_speed
    compute_seconds = (num_stored - max(num_cached, num_on_peer)) / compute_speed
    return read_seconds <= pull_seconds + compute_seconds + _ALLOWED_DELAY_SECONDS

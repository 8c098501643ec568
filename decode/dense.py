"""Imports a KV cache that another program computed, and handed over in this process."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.messages import Trace
from ..engine.scheduler.request import Request
from ..engine.worker import Worker
from ..transfer.dense.cache import DenseCache
from ..transfer.dense.forms import CacheForm, GivenCache
from ..transfer.dense.receiver import DenseReceiver
from ..transfer.protocol import Deadlines
from ..transfer.span.dense import EntrySlice, check_dense_entries
from ..transfer.span.manifest import SpanEntry, SpanError
from ..transfer.span.span import Span
from ..transfer.transport.base import StagingEndpoint


class _LocalReader:
    """A DenseReader of tensors in this process."""

    peer = "dense"
    endpoint: StagingEndpoint | None = None

    def __init__(self, cache: DenseCache) -> None:
        self.entries: Sequence[SpanEntry] = cache.entries
        self._cache = cache

    async def read(self, slices: list[EntrySlice]) -> bytes:
        return await asyncio.to_thread(self._cache.to_bytes, slices)

    async def release(self, offset: int) -> None:
        raise AssertionError("no read is staged")


@dataclass
class DenseSource:
    """A KVSource for a cache in this process.

    Nothing shows that the cache belongs to the request's tokens, so no other request may reuse it.
    """

    worker: Worker
    cache: DenseCache
    limit: int
    trusted: bool = False

    @classmethod
    def of(cls, worker: Worker, kv: CacheForm, prompt_length: int) -> DenseSource:
        """Raise SpanError unless `kv` can be the cache of some of a prompt's first tokens."""
        given = GivenCache(kv, worker.config.source.spec)
        num_tokens = given.count_tokens(prompt_length)
        if not 0 < num_tokens <= prompt_length:
            raise SpanError(f"every layer: has {num_tokens} tokens, expected 1 to {prompt_length}")
        stop = min(num_tokens, prompt_length - 1)
        cache = given.to_dense(num_tokens, stop)
        check_dense_entries(cache.entries, Span(worker.config.groups, "", "", stop))
        # The ranks check this too, but by then a failure only makes them compute the prompt.
        for entry, tensor in zip(cache.entries, cache.tensors, strict=True):
            if not tensor.isfinite().all():
                raise SpanError(f"layer {entry.layer}: not all of its values are finite")
        return cls(worker, cache, limit=stop)

    async def fill(self, request: Request, span: Span) -> Trace:
        began = time.monotonic()
        reader = _LocalReader(self.cache)
        receiver = DenseReceiver(
            reader,
            request.req_blocks,
            self.worker.staging_allocator,
            executor=self.worker,
            deadlines=Deadlines(),
        )
        group_bytes = await receiver.receive(span)
        return Trace(
            queue_seconds=began - request.times.arrived,
            prefill_seconds=0.0,
            transfer_seconds=receiver.seconds,
            transport=reader.peer,
            group_bytes=group_bytes,
        )

"""Receive one span, from wherever it comes: plan, then fetch, verify and scatter each chunk."""

from __future__ import annotations

from typing import Protocol

from ..cache.request_blocks import Holding
from ..core.aio import together
from .span.import_plan import plan_import
from .span.manifest import Manifest, SpanError
from .span.span import Span
from .span.work import Load
from .staging.allocator import Arena, Buffer
from .staging.commands import Ranks, Scatter


class Feed(Protocol):
    """A source of one span. Each method raises SpanError if the span is not going to arrive."""

    peer: str

    async def offer(self) -> tuple[Manifest, int]:
        """The manifest, and how many ranks send the span."""
        ...

    async def available(self, chunk: int) -> None:
        """Wait until the chunk can be fetched."""
        ...

    async def fetch(self, chunk: int, loads: list[Load], buffer: Buffer, ranks: Ranks) -> None:
        """Return once every rank has its load in the buffer, verified and known to be current."""
        ...


async def receive(
    feed: Feed, span: Span, holding: Holding, arena: Arena, ranks: Ranks
) -> dict[str, int]:
    """Returns the bytes of each group, once all are verified and queued for their pages.

    On an error or a cancellation, sound chunks may have been written: drop the pages.
    """
    # Cancellation takes a turn of the loop to reach each chunk's task. By then the pages may have
    # a new owner, so ownership is checked again at the moment that a scatter is queued.
    tenure = holding.tenure
    plan = plan_import(*await feed.offer(), span, holding, arena.quota)

    async def take(chunk: int, loads: list[Load]) -> None:
        buffer = await arena.acquire(plan.buffer_sizes[chunk], feed.peer)
        try:
            await feed.fetch(chunk, loads, buffer, ranks)
            if holding.tenure != tenure:
                raise SpanError("the request gave up its pages during the transfer")
            buffer.lend(ranks.order([Scatter(buffer.offset)] * len(loads)))
        finally:
            arena.release(buffer)

    async with together() as tasks:
        for chunk, loads in enumerate(plan.loads):
            await feed.available(chunk)
            tasks.create_task(take(chunk, loads))
    return plan.group_bytes

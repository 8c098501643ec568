"""Receive one span, from wherever it comes: plan, then fetch, verify and scatter each chunk."""

from __future__ import annotations

from typing import Protocol

from ..cache.holding import Holding
from .arena import Arena, Buffer
from .manifest import Manifest, SpanError
from .plan import Load, plan_import
from .protocol import together
from .span import SpanLayout
from .staging import Staging


class Feed(Protocol):
    """A source of one span. Each method raises SpanError if the span is not going to arrive."""

    peer: str

    async def manifest(self) -> Manifest: ...

    async def available(self, chunk: int) -> None:
        """Wait until the chunk can be fetched."""
        ...

    async def fetch(self, chunk: int, buffer: Buffer, size: int) -> None:
        """Put the chunk in the buffer."""
        ...

    async def confirm(self, chunk: int) -> None:
        """Wait for the source's word that it held the chunk throughout the fetch."""
        ...


async def receive(
    feed: Feed, layout: SpanLayout, holding: Holding, arena: Arena, staging: Staging
) -> None:
    """On return, the whole span is verified and queued for its pages, ahead of any later step.

    On an error or a cancellation, sound chunks may have been written: drop the pages.
    """
    # Cancellation takes a turn of the loop to reach each chunk's task. By then the pages may have
    # a new owner, so ownership is checked again at the moment that a scatter is queued.
    tenure = holding.tenure
    loads = plan_import(await feed.manifest(), layout, holding, arena.quota)

    async def take(chunk: int, load: Load) -> None:
        buffer = await arena.acquire(load.size, feed.peer)
        try:
            await feed.fetch(chunk, buffer, load.size)
            damage = buffer.lend(staging.verify(load.copies, buffer.offset))
            await feed.confirm(chunk)
            staging.require_sound(load.copies, await damage)
            if holding.tenure != tenure:
                raise SpanError("the request gave up its pages during the transfer")
            buffer.lend(staging.scatter(load.copies, buffer.offset))
        finally:
            arena.release(buffer)

    async with together() as tasks:
        for chunk, load in enumerate(loads):
            await feed.available(chunk)
            tasks.create_task(take(chunk, load))

"""Receive one span, from wherever it comes: plan, then fetch, verify and scatter each chunk."""

from __future__ import annotations

from typing import Protocol

from ..cache.request_blocks import RequestBlocks
from ..core.aio import together
from .span.import_plan import plan_import
from .span.manifest import Manifest, SpanError
from .span.span import Span
from .span.work import RankChunk
from .staging.allocator import StagingAllocator, StagingBuffer
from .staging.commands import Scatter, TransferExecutor


class ChunkReader(Protocol):
    """A source of one span. Each method raises SpanError if the span is not going to arrive."""

    peer: str

    async def offer(self) -> tuple[Manifest, int]:
        """The manifest, and how many ranks send the span."""
        ...

    async def wait_for_chunk(self, chunk: int) -> None:
        """Wait until the chunk can be fetched."""
        ...

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        """Return once every rank has its load in the buffer, verified and known to be current."""
        ...


async def receive_span(
    reader: ChunkReader,
    span: Span,
    req_blocks: RequestBlocks,
    staging_allocator: StagingAllocator,
    executor: TransferExecutor,
) -> dict[str, int]:
    """Returns the bytes of each group, once all are verified and queued for their pages.

    On an error or a cancellation, sound chunks may have been written: drop the pages.
    """
    # Cancellation takes a turn of the loop to reach each chunk's task. By then the pages may have
    # a new owner, so ownership is checked again at the moment that a scatter is queued.
    epoch = req_blocks.epoch
    plan = plan_import(*await reader.offer(), span, req_blocks, staging_allocator.quota)

    async def take(chunk: int, loads: list[RankChunk]) -> None:
        buffer = await staging_allocator.acquire(plan.buffer_sizes[chunk], reader.peer)
        try:
            await reader.fetch(chunk, loads, buffer, executor)
            if req_blocks.epoch != epoch:
                raise SpanError("the request gave up its pages during the transfer")
            buffer.attach_job(executor.execute_transfer([Scatter(buffer.offset)] * len(loads)))
        finally:
            staging_allocator.release(buffer)

    async with together() as tasks:
        for chunk, loads in enumerate(plan.rank_chunks):
            await reader.wait_for_chunk(chunk)
            tasks.create_task(take(chunk, loads))
    return plan.group_bytes

"""Receives one span from any source: plans it, then fetches, verifies and scatters each chunk."""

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
    """Reads the chunks of one span from another worker, a snapshot or a dense tensor.

    Each method raises SpanError if the span is not going to arrive.
    """

    peer: str  # whose staging quota the span uses

    async def offer(self) -> tuple[Manifest, int]:
        """Return the manifest, and the number of ranks that send the span."""
        ...

    async def wait_for_chunk(self, chunk: int) -> None:
        """Wait until the chunk can be fetched. Chunks may become ready in any order."""
        ...

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        """Return once every rank has its share in the buffer, verified and known to be current."""
        ...


async def receive_span(
    reader: ChunkReader,
    span: Span,
    req_blocks: RequestBlocks,
    staging_allocator: StagingAllocator,
    executor: TransferExecutor,
) -> dict[str, int]:
    """Receive a span into a request's pages, and return its bytes by group.

    On return, every chunk is verified and its scatter is queued. After an error or a cancellation
    some chunks may have been written, so the caller must drop the pages.
    """
    # Cancellation takes a turn of the event loop to reach each chunk's task. By then the pages may
    # have a new owner, so ownership is checked again at the moment that a scatter is queued.
    epoch = req_blocks.epoch
    manifest, num_senders = await reader.offer()
    plan = plan_import(
        manifest,
        num_senders,
        span,
        req_blocks,
        max_chunk_bytes=staging_allocator.max_incoming_bytes,
    )

    async def receive_chunk(chunk: int, rank_chunks: list[RankChunk]) -> None:
        await reader.wait_for_chunk(chunk)
        buffer = await staging_allocator.acquire(plan.buffer_sizes[chunk], reader.peer)
        try:
            await reader.fetch(chunk, rank_chunks, buffer, executor)
            if req_blocks.epoch != epoch:
                raise SpanError("the request gave up its pages during the transfer")
            scatters = [Scatter(buffer.offset)] * len(rank_chunks)
            buffer.attach_job(executor.execute_transfer(scatters))
        finally:
            staging_allocator.release(buffer)

    async with together() as tasks:
        for chunk, rank_chunks in enumerate(plan.rank_chunks):
            tasks.create_task(receive_chunk(chunk, rank_chunks))
    return plan.group_bytes

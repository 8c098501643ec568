"""Send one span: stage each chunk as soon as it is computed, and hold it under a lease."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Protocol

from ..cache.request_blocks import RequestBlocks
from ..core.aio import together
from ..transfer.protocol import (
    Deadlines,
    Fetched,
    Heartbeat,
    Held,
    Offer,
    Pull,
    Refusal,
    SenderMessage,
    Staged,
    TransferStream,
)
from ..transfer.span.export_plan import ExportPlan
from ..transfer.span.manifest import SpanError
from ..transfer.span.span import Span
from ..transfer.staging.allocator import StagingAllocator, StagingBuffer
from ..transfer.staging.commands import Gather, TransferExecutor


class ExportSource(Protocol):
    """The pages that a span is gathered from."""

    req_blocks: RequestBlocks
    breaks: Sequence[int] = ()  # positions at which a chunk should end

    def is_computed(self, num_tokens: int) -> bool:
        """Whether a gather queued now would find the first `tokens` computed."""
        ...

    async def wait_for_progress(self) -> None:
        """Wait until `covers` may have a new answer. Raises SpanError if it never will."""
        ...

    def compute_stats(self) -> tuple[float, float, int]:
        """Seconds spent computing, seconds since, and how many tokens needed none."""
        ...

    def release(self) -> None:
        """The pages are no longer needed."""
        ...


class Sender:
    def __init__(
        self,
        stream: TransferStream,
        pull: Pull,
        staging_allocator: StagingAllocator,
        executor: TransferExecutor,
        deadlines: Deadlines,
    ) -> None:
        self._link, self._pull, self._deadlines = stream, pull, deadlines
        self._arena, self._ranks = staging_allocator, executor
        self._outbox: asyncio.Queue[SenderMessage | None] = asyncio.Queue()
        self._buffers: dict[int, StagingBuffer] = {}
        self._leases: dict[int, asyncio.Event] = {}  # set when the chunk has been fetched

    async def send(self, span: Span, source: ExportSource) -> None:
        """Returns when the receiver has fetched it all, or has been told why it cannot."""
        chunk_bytes = min(self._pull.chunk_bytes, self._arena.chunk_bytes)
        offering = ExportPlan(span, self._pull.parallel, chunk_bytes, breaks=source.breaks)
        self._outbox.put_nowait(Offer(offering.manifest, self._ranks.endpoints))
        async with together() as tasks:
            tasks.create_task(self._speak())
            try:
                await self._stage_all(offering, source)
            except SpanError as error:
                self._outbox.put_nowait(Refusal(str(error)))
            finally:
                source.release()
                for buffer in self._buffers.values():
                    self._arena.release(buffer)
            self._outbox.put_nowait(None)

    async def _stage_all(self, offering: ExportPlan, supply: ExportSource) -> None:
        chunks = offering.manifest.chunks
        async with together() as tasks:
            tasks.create_task(self._listen(len(chunks)))
            for index, (chunk, size) in enumerate(zip(chunks, offering.buffer_sizes, strict=True)):
                buffer = self._buffers[index] = await self._room_for(chunk.cut.stop, size, supply)
                loads = offering.rank_chunks(index, supply.req_blocks)
                buffer.attach_job(
                    self._ranks.execute_transfer([Gather(load, buffer.offset) for load in loads])
                )
                tasks.create_task(self._lease(index, buffer, supply))
            supply.release()

    async def _room_for(self, tokens: int, size: int, supply: ExportSource) -> StagingBuffer:
        """A buffer, at a moment when so many tokens are computed.

        It is never held while waiting for compute, which may itself be waiting for pages that
        another span can give up only through staging.
        """
        while True:
            while not supply.is_computed(tokens):
                await supply.wait_for_progress()
            buffer = await self._arena.acquire(size, self._pull.receiver, outgoing=True)
            if supply.is_computed(tokens):
                return buffer
            self._arena.release(buffer)  # preempted meanwhile

    async def _lease(self, index: int, buffer: StagingBuffer, supply: ExportSource) -> None:
        await buffer.wait_for_job()
        fetched = self._leases[index] = asyncio.Event()
        self._outbox.put_nowait(Staged(index, buffer.offset, *supply.compute_stats()))
        try:
            async with asyncio.timeout(self._deadlines.lease):
                await fetched.wait()
        except TimeoutError:
            raise SpanError(f"the lease on chunk {index} expired") from None
        self._outbox.put_nowait(Held(index))
        self._arena.release(self._buffers.pop(index))

    async def _listen(self, chunks: int) -> None:
        for _ in range(chunks):
            message = await self._link.read()
            if not isinstance(message, Fetched) or message.chunk not in self._leases:
                raise SpanError("the receiver hung up, or fetched a chunk that was not staged")
            self._leases.pop(message.chunk).set()

    async def _speak(self) -> None:
        while True:
            try:
                async with asyncio.timeout(self._deadlines.heartbeat):
                    message = await self._outbox.get()
            except TimeoutError:
                await self._ranks.ping()  # a worker is only as alive as its ranks
                message = Heartbeat()
            if message is None:
                return
            await self._link.write(message)

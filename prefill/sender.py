"""Sends one span. This is the sender's half of transfer/protocol.py.

Each chunk is staged as soon as its layers have computed its tokens, and is then held under a lease.
"""

from __future__ import annotations

import asyncio
from collections import deque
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
from ..transfer.span.manifest import Chunk, SpanError
from ..transfer.span.span import Span
from ..transfer.staging.allocator import StagingAllocator, StagingBuffer
from ..transfer.staging.commands import Gather, TransferExecutor


class ExportSource(Protocol):
    """The pages from which a span is gathered. They are cached already, or are being computed."""

    req_blocks: RequestBlocks
    breaks: Sequence[int] = ()  # positions at which a chunk should end
    by_layer: bool = False  # whether to cut the span by layers first, and not by tokens

    def is_computed(self, num_tokens: int) -> bool:
        """Return whether a gather that is queued now would find the first `num_tokens` computed."""
        ...

    def computing_step(self, num_tokens: int) -> int | None:
        """Return the step after which no job writes the first `num_tokens`, if there is one."""
        ...

    async def wait_for_progress(self) -> None:
        """Wait until `is_computed` may have a new answer. Raise SpanError if it never will."""
        ...

    def compute_stats(self) -> tuple[float, float, int]:
        """Return the seconds spent computing, the seconds since, and the tokens found cached."""
        ...

    def release(self) -> None:
        """Release the pages. This may be called more than once."""
        ...


class Sender:
    """Answers one Pull."""

    def __init__(
        self,
        stream: TransferStream,
        pull: Pull,
        staging_allocator: StagingAllocator,
        executor: TransferExecutor,
        deadlines: Deadlines,
    ) -> None:
        self._stream = stream
        self._pull = pull
        self._allocator = staging_allocator
        self._executor = executor
        self._deadlines = deadlines
        self._outbox: asyncio.Queue[SenderMessage | None] = asyncio.Queue()  # None ends it
        self._buffers: dict[int, StagingBuffer] = {}  # by chunk
        self._fetched: dict[int, asyncio.Event] = {}  # by chunk that is under a lease

    async def send(self, span: Span, source: ExportSource) -> None:
        """Return when the receiver has fetched the whole span, or has been told why it cannot."""
        chunk_bytes = min(self._pull.chunk_bytes, self._allocator.chunk_bytes)
        plan = ExportPlan(
            span, self._pull.parallel, chunk_bytes, breaks=source.breaks, by_layer=source.by_layer
        )
        self._outbox.put_nowait(Offer(plan.manifest, self._executor.endpoints))
        async with together() as tasks:
            tasks.create_task(self._write_messages())
            try:
                await self._stage_chunks(plan, source)
            except SpanError as error:
                self._outbox.put_nowait(Refusal(str(error)))
            finally:
                source.release()
                for buffer in self._buffers.values():
                    self._allocator.release(buffer)
            self._outbox.put_nowait(None)

    async def _stage_chunks(self, plan: ExportPlan, source: ExportSource) -> None:
        chunks = plan.manifest.chunks
        async with together() as tasks:
            tasks.create_task(self._read_messages(len(chunks)))
            unstaged = deque(range(len(chunks)))
            while unstaged:
                for index in await _take_computed(unstaged, chunks, source):
                    buffer = await self._gather(plan, index, source)
                    tasks.create_task(self._hold_lease(index, buffer, source))
            source.release()

    async def _gather(self, plan: ExportPlan, index: int, source: ExportSource) -> StagingBuffer:
        """Queue a chunk's gather, and return its buffer."""
        num_tokens = plan.manifest.chunks[index].cut.stop
        buffer = await self._acquire_when_computed(num_tokens, plan.buffer_sizes[index], source)
        self._buffers[index] = buffer
        after_step = source.computing_step(num_tokens)
        rank_chunks = plan.rank_chunks(index, source.req_blocks)
        gathers = [Gather(rank_chunk, buffer.offset, after_step) for rank_chunk in rank_chunks]
        buffer.attach_job(self._executor.execute_transfer(gathers))
        return buffer

    async def _acquire_when_computed(
        self, num_tokens: int, size: int, source: ExportSource
    ) -> StagingBuffer:
        """Return a buffer, at a moment when the first `num_tokens` are computed.

        No buffer is held while waiting for compute. That compute may itself be waiting for pages
        which another span can release only once it has been staged.
        """
        while True:
            while not source.is_computed(num_tokens):
                await source.wait_for_progress()
            buffer = await self._allocator.acquire(size, self._pull.receiver, outgoing=True)
            if source.is_computed(num_tokens):
                return buffer
            self._allocator.release(buffer)  # the request was preempted meanwhile

    async def _hold_lease(self, index: int, buffer: StagingBuffer, source: ExportSource) -> None:
        """Announce a chunk once it is gathered, and hold its buffer until it has been fetched."""
        await buffer.wait_for_job()
        fetched = asyncio.Event()
        self._fetched[index] = fetched
        compute_seconds, seconds_since_compute, cached_tokens = source.compute_stats()
        staged = Staged(
            chunk=index,
            offset=buffer.offset,
            compute_seconds=compute_seconds,
            seconds_since_compute=seconds_since_compute,
            cached_tokens=cached_tokens,
        )
        self._outbox.put_nowait(staged)
        try:
            async with asyncio.timeout(self._deadlines.lease):
                await fetched.wait()
        except TimeoutError:
            raise SpanError(f"the lease on chunk {index} expired") from None
        self._outbox.put_nowait(Held(index))
        self._allocator.release(self._buffers.pop(index))

    async def _read_messages(self, num_chunks: int) -> None:
        for _ in range(num_chunks):
            message = await self._stream.read()
            if not isinstance(message, Fetched) or message.chunk not in self._fetched:
                raise SpanError("the receiver hung up, or fetched a chunk that was not staged")
            self._fetched.pop(message.chunk).set()

    async def _write_messages(self) -> None:
        """Send what is put in the outbox, and heartbeats while it is empty."""
        while True:
            try:
                async with asyncio.timeout(self._deadlines.heartbeat):
                    message = await self._outbox.get()
            except TimeoutError:
                await self._executor.ping()  # a frozen rank must stop the heartbeats too
                message = Heartbeat()
            if message is None:
                return
            await self._stream.write(message)


async def _take_computed(
    unstaged: deque[int], chunks: Sequence[Chunk], source: ExportSource
) -> list[int]:
    """Wait until the first unstaged chunk is computed, and take all those that are.

    They are returned in the order in which the device finishes them: by step, and then by layer.
    """
    while not source.is_computed(chunks[unstaged[0]].cut.stop):
        await source.wait_for_progress()
    computed = []
    while unstaged and source.is_computed(chunks[unstaged[0]].cut.stop):
        computed.append(unstaged.popleft())

    def when_finished(index: int) -> tuple[int, int]:
        cut = chunks[index].cut
        step_id = source.computing_step(cut.stop)
        return (0, 0) if step_id is None else (step_id, cut.stop_layer)

    return sorted(computed, key=when_finished)

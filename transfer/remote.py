"""Receives a span from another worker. This is the receiver's half of protocol.py."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from typing import Any

import grpc

from ..cache.request_blocks import RequestBlocks
from ..core.aio import together
from ..core.wire import WorkerChannel
from .protocol import (
    Deadlines,
    Fetched,
    Heartbeat,
    Held,
    Offer,
    Pull,
    Refusal,
    SenderMessage,
    Staged,
)
from .receiver import receive_span
from .span.manifest import Manifest, SpanError
from .span.span import Span
from .span.work import RankChunk
from .staging.allocator import StagingAllocator, StagingBuffer
from .staging.commands import Fetch, TransferExecutor
from .transport.base import ReadRange


class RemoteReader:
    """A ChunkReader for one transfer from another worker, which also records its timings."""

    def __init__(self, peer: str, channel: WorkerChannel, pull: Pull, deadlines: Deadlines) -> None:
        self.peer = peer
        self.compute_seconds = 0.0
        self.compute_ended = 0.0  # on this host's monotonic clock
        self.cached_tokens = 0
        self.read_seconds = 0.0  # summed over chunks
        self._stream: Any = channel.stream("Export", SenderMessage)
        self._pull = pull
        self._deadlines = deadlines
        create_future = asyncio.get_running_loop().create_future
        self._offer: asyncio.Future[Offer] = create_future()
        # By chunk: its offset in the sender's staging.
        self._staged: dict[int, asyncio.Future[int]] = defaultdict(create_future)
        # By chunk that has been read: set when the sender confirms the lease.
        self._held: dict[int, asyncio.Event] = {}
        self._write_lock = asyncio.Lock()

    async def receive_into(
        self,
        span: Span,
        req_blocks: RequestBlocks,
        staging_allocator: StagingAllocator,
        executor: TransferExecutor,
    ) -> dict[str, int]:
        """Run the whole transfer, with the contract of `receive_span`."""
        try:
            async with together() as tasks:
                tasks.create_task(self._listen())
                return await receive_span(self, span, req_blocks, staging_allocator, executor)
        except grpc.aio.AioRpcError as error:
            raise SpanError(f"KV transfer from {self.peer}: {error.details()}") from None
        except (SpanError, asyncio.InvalidStateError) as error:  # the latter: the call had ended
            raise SpanError(f"KV transfer from {self.peer}: {error}") from None
        finally:
            self._stream.cancel()

    async def offer(self) -> tuple[Manifest, int]:
        offer = await self._offer
        return offer.manifest, len(offer.endpoints)

    async def wait_for_chunk(self, chunk: int) -> None:
        await asyncio.shield(self._staged[chunk])  # or a Staged that follows would be out of turn

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        remote_offset = self._staged[chunk].result()
        began = time.monotonic()
        commands = [
            self._build_fetch(rank_chunk, remote_offset, buffer.offset)
            for rank_chunk in rank_chunks
        ]
        buffer.attach_job(executor.execute_transfer(commands))
        try:
            async with asyncio.timeout(self._deadlines.read):
                await buffer.wait_for_job()
        except TimeoutError:
            raise SpanError(f"chunk {chunk} was not read in {self._deadlines.read:g} s") from None
        self.read_seconds += time.monotonic() - began
        self._held[chunk] = asyncio.Event()
        await self._write(Fetched(chunk))
        await self._held[chunk].wait()

    def _build_fetch(self, rank_chunk: RankChunk, remote_offset: int, local_offset: int) -> Fetch:
        """Build one rank's command. The offsets are those of the chunk's buffer on each side."""
        ranges_by_sender: dict[int, list[ReadRange]] = defaultdict(list)
        for segment in rank_chunk.segments:
            read_range = ReadRange(
                remote_offset=remote_offset + segment.remote_offset,
                local_offset=local_offset + segment.local_offset,
                size=segment.size,
            )
            ranges_by_sender[segment.sender_rank].append(read_range)
        endpoints = self._offer.result().endpoints
        reads = [(endpoints[rank], ranges) for rank, ranges in ranges_by_sender.items()]
        return Fetch(rank_chunk, local_offset, reads)

    async def _listen(self) -> None:
        """Send the Pull, and handle the sender's messages until it has confirmed every chunk."""
        await self._write(self._pull)
        offer = await self._next_message()
        if not isinstance(offer, Offer):
            raise SpanError(f"expected an offer, got {type(offer).__name__}")
        self._offer.set_result(offer)
        unconfirmed = set(range(len(offer.manifest.chunks)))
        while unconfirmed:
            message = await self._next_message()
            if isinstance(message, Staged) and not self._staged[message.chunk].done():
                self._staged[message.chunk].set_result(message.offset)
                self.compute_seconds = message.compute_seconds
                self.compute_ended = time.monotonic() - message.seconds_since_compute
                self.cached_tokens = message.cached_tokens
            elif isinstance(message, Held) and message.chunk in self._held:
                self._held[message.chunk].set()
                unconfirmed.discard(message.chunk)
            else:
                raise SpanError(f"{type(message).__name__} came out of turn")

    async def _write(self, message: Pull | Fetched) -> None:
        try:
            async with self._write_lock, asyncio.timeout(self._deadlines.silence):
                await self._stream.write(message)
        except TimeoutError:
            raise SpanError(f"no connection in {self._deadlines.silence:g} s") from None

    async def _next_message(self) -> Offer | Staged | Held:
        """Return the next message but for heartbeats. Raise SpanError if none will come."""
        timeout = self._deadlines.silence
        while True:
            try:
                async with asyncio.timeout(timeout):
                    message = await self._stream.read()
            except TimeoutError:
                raise SpanError(f"the sender was silent for {timeout:g} s") from None
            if isinstance(message, Offer | Staged | Held):
                return message
            if isinstance(message, Refusal):
                raise SpanError(message.reason)
            if not isinstance(message, Heartbeat):
                raise SpanError("the sender hung up")

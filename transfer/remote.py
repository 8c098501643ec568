"""A span that another worker sends: the receiver's half of protocol.py."""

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
    def __init__(self, peer: str, channel: WorkerChannel, pull: Pull, deadlines: Deadlines) -> None:
        self.peer = peer
        self.compute_seconds = 0.0
        self.compute_ended = 0.0  # on this host's monotonic clock
        self.cached_tokens = 0
        self.read_seconds = 0.0  # summed over chunks
        self._link: Any = channel.stream("Export", SenderMessage)
        self._pull, self._deadlines = pull, deadlines
        future = asyncio.get_running_loop().create_future
        self._offer: asyncio.Future[Offer] = future()
        self._staged: dict[int, asyncio.Future[int]] = defaultdict(future)
        self._held: dict[int, asyncio.Event] = {}  # only of chunks that have been read
        self._writing = asyncio.Lock()

    async def receive_into(
        self,
        span: Span,
        req_blocks: RequestBlocks,
        staging_allocator: StagingAllocator,
        executor: TransferExecutor,
    ) -> dict[str, int]:
        """Run the whole hand-over, as `receive` describes."""
        try:
            async with together() as tasks:
                tasks.create_task(self._listen())
                return await receive_span(self, span, req_blocks, staging_allocator, executor)
        except grpc.aio.AioRpcError as error:
            raise SpanError(f"hand-over from {self.peer}: {error.details()}") from None
        except (SpanError, asyncio.InvalidStateError) as error:  # the latter: the call had ended
            raise SpanError(f"hand-over from {self.peer}: {error}") from None
        finally:
            self._link.cancel()

    async def _listen(self) -> None:
        """Returns once the sender has confirmed every chunk."""
        await self._write(self._pull)
        offer = await self._next()
        if not isinstance(offer, Offer):
            raise SpanError(f"expected an offer, got {type(offer).__name__}")
        self._offer.set_result(offer)
        unconfirmed = set(range(len(offer.manifest.chunks)))
        while unconfirmed:
            match await self._next():
                case Staged(chunk, offset, spent, since, cached) if not self._staged[chunk].done():
                    self._staged[chunk].set_result(offset)
                    self.compute_seconds, self.compute_ended = spent, time.monotonic() - since
                    self.cached_tokens = cached
                case Held(chunk) if chunk in self._held:
                    self._held[chunk].set()
                    unconfirmed.discard(chunk)
                case message:
                    raise SpanError(f"{type(message).__name__} came out of turn")

    async def offer(self) -> tuple[Manifest, int]:
        offer = await self._offer
        return offer.manifest, len(offer.endpoints)

    async def wait_for_chunk(self, chunk: int) -> None:
        await self._staged[chunk]

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        remote, began = self._staged[chunk].result(), time.monotonic()
        buffer.attach_job(
            executor.execute_transfer(
                [self._order(load, remote, buffer.offset) for load in rank_chunks]
            )
        )
        try:
            async with asyncio.timeout(self._deadlines.read):
                await buffer.wait_for_job()
        except TimeoutError:
            raise SpanError(f"chunk {chunk} was not read in {self._deadlines.read:g} s") from None
        self.read_seconds += time.monotonic() - began
        self._held[chunk] = asyncio.Event()
        await self._write(Fetched(chunk))
        await self._held[chunk].wait()

    def _order(self, load: RankChunk, remote: int, local: int) -> Fetch:
        reads: dict[int, list[ReadRange]] = defaultdict(list)
        for parcel in load.segments:
            read = ReadRange(
                remote + parcel.remote_offset, local + parcel.local_offset, parcel.size
            )
            reads[parcel.sender_rank].append(read)
        endpoints = self._offer.result().endpoints
        return Fetch(load, local, [(endpoints[holder], own) for holder, own in reads.items()])

    async def _write(self, message: Pull | Fetched) -> None:
        try:
            async with self._writing, asyncio.timeout(self._deadlines.silence):
                await self._link.write(message)
        except TimeoutError:
            raise SpanError(f"no connection in {self._deadlines.silence:g} s") from None

    async def _next(self) -> Offer | Staged | Held:
        while True:
            try:
                async with asyncio.timeout(self._deadlines.silence):
                    message = await self._link.read()
            except TimeoutError:
                raise SpanError(
                    f"the sender was silent for {self._deadlines.silence:g} s"
                ) from None
            if isinstance(message, Offer | Staged | Held):
                return message
            if isinstance(message, Refusal):
                raise SpanError(message.reason)
            if not isinstance(message, Heartbeat):
                raise SpanError("the sender hung up")

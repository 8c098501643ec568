"""Receives a dense span: plans it, then fetches, checks and scatters each chunk."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Protocol

from ...cache.request_blocks import RequestBlocks
from ...core.aio import together
from ..protocol import Deadlines
from ..span.dense import DensePlan, EntrySlice, RankShare, Tile
from ..span.import_plan import check_pages
from ..span.manifest import SpanEntry, SpanError
from ..span.span import Span
from ..staging.allocator import StagingAllocator, StagingBuffer
from ..staging.commands import ReceiveTiles, ScatterTiles, TransferExecutor
from ..transport.base import ReadRange, StagingEndpoint

_MAX_CHUNKS_IN_FLIGHT = 3  # one each to be staged, read and checked


class DenseReader(Protocol):
    """Reads a dense span from a producer, or from tensors in this process."""

    peer: str  # whose staging quota the span uses
    entries: Sequence[SpanEntry]
    endpoint: StagingEndpoint | None

    async def read(self, slices: list[EntrySlice]) -> bytes | int:
        """Return the slices' bytes, or their offset in the memory of `endpoint`."""
        ...

    async def release(self, offset: int) -> None:
        """Return once the sender has confirmed that it held the bytes at an offset until now."""
        ...


class DenseReceiver:
    """Receives one dense span into a request's pages."""

    def __init__(
        self,
        reader: DenseReader,
        req_blocks: RequestBlocks,
        staging_allocator: StagingAllocator,
        executor: TransferExecutor,
        deadlines: Deadlines,
    ) -> None:
        self.seconds = 0.0
        self.used_transport = False
        self._reader = reader
        self._req_blocks = req_blocks
        # The pages may get a new owner before a cancellation reaches each chunk's task.
        self._epoch = req_blocks.epoch
        self._allocator = staging_allocator
        self._executor = executor
        self._deadlines = deadlines

    async def receive(self, span: Span) -> dict[str, int]:
        """Receive the span, and return its bytes by group, with the contract of `receive_span`."""
        began = time.monotonic()
        plan = DensePlan(self._reader.entries, span, self._allocator.chunk_bytes)
        self._check_owner()
        check_pages(span, self._req_blocks)
        rank_infos = span.groups[0].parallel.rank_infos()
        in_flight = asyncio.Semaphore(_MAX_CHUNKS_IN_FLIGHT)
        async with together() as tasks:
            for tiles in plan.chunks:
                await in_flight.acquire()
                self._check_owner()
                shares = [
                    plan.share(tiles, rank_info, self._req_blocks) for rank_info in rank_infos
                ]
                task = tasks.create_task(self._receive_chunk(plan, tiles, shares))
                task.add_done_callback(lambda _: in_flight.release())
        self.seconds = time.monotonic() - began
        return plan.group_bytes

    async def _receive_chunk(
        self, plan: DensePlan, tiles: list[Tile], shares: list[RankShare]
    ) -> None:
        size = max(share.size for share in shares)
        if size > self._allocator.max_incoming_bytes:
            raise SpanError(
                f"layer {tiles[0].layers[0]}: one row has {size} bytes, but staging takes "
                f"{self._allocator.max_incoming_bytes} at once"
            )
        buffer = await self._acquire(size)
        try:
            answer = await self._reader.read(plan.slices(tiles))
            if isinstance(answer, bytes) and len(answer) != plan.num_bytes(tiles):
                raise SpanError(
                    f"layer {tiles[0].layers[0]}: a read gave {len(answer)} bytes, "
                    f"expected {plan.num_bytes(tiles)}"
                )
            await self._fetch(answer, shares, buffer)
            self._check_owner()
            scatters = [ScatterTiles(share.tiles, buffer.offset) for share in shares]
            buffer.attach_job(self._executor.execute_transfer(scatters))
        finally:
            self._allocator.release(buffer)

    async def _acquire(self, size: int) -> StagingBuffer:
        """Wait for staging, which reads from a frozen producer may hold for good."""
        seconds = self._deadlines.lease
        try:
            async with asyncio.timeout(seconds):
                return await self._allocator.acquire(size, self._reader.peer)
        except TimeoutError:
            raise SpanError(f"no staging came free in {seconds:g} s") from None

    async def _fetch(
        self, answer: bytes | int, shares: list[RankShare], buffer: StagingBuffer
    ) -> None:
        """Return once every rank has its share in the buffer, checked and known to be current."""
        if isinstance(answer, bytes):
            commands = [_copy_command(answer, share, buffer.offset) for share in shares]
        else:
            commands = [self._read_command(answer, share, buffer.offset) for share in shares]
        buffer.attach_job(self._executor.execute_transfer(commands))
        try:
            async with asyncio.timeout(self._deadlines.read):
                await buffer.wait_for_job()
        except TimeoutError:
            raise SpanError(f"a chunk was not read in {self._deadlines.read:g} s") from None
        if isinstance(answer, int):
            self.used_transport = True
            await self._reader.release(answer)

    def _read_command(self, remote_offset: int, share: RankShare, offset: int) -> ReceiveTiles:
        if not (self._reader.endpoint and self._executor.endpoints):
            raise SpanError("a read was staged in memory that this worker cannot read")
        reads = [
            ReadRange(remote_offset + source, offset + target, size)
            for source, target, size in share.ranges
        ]
        return ReceiveTiles(share.tiles, offset, reads, peer=self._reader.endpoint)

    def _check_owner(self) -> None:
        if self._req_blocks.epoch != self._epoch:
            raise SpanError("the request gave up its pages during the transfer")


def _copy_command(data: bytes, share: RankShare, offset: int) -> ReceiveTiles:
    """Build a command that carries only the bytes that its rank needs."""
    reads = []
    position = 0
    for _, target, size in share.ranges:
        reads.append(ReadRange(position, offset + target, size))
        position += size
    if position < len(data):
        view = memoryview(data)
        data = b"".join(view[source : source + size] for source, _, size in share.ranges)
    return ReceiveTiles(share.tiles, offset, reads, data=data)

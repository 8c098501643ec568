"""Fill a cache from checkpoint files of any layout. Each record enters as any span does."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from ...cache.keys import UNIT
from ...cache.prefix import CacheHandle, CacheMatch
from ...cache.request_blocks import RequestBlocks
from ...core.dtypes import FP8
from ...core.messages import Key
from ...core.parallel import ParallelConfig
from ..receiver import receive_span
from ..span.export_plan import ExportPlan
from ..span.file_format import KEY_BYTES, SnapshotRecord
from ..span.import_plan import check_entries
from ..span.manifest import Cut, Manifest, SpanError
from ..span.routes import Routes, get_routes
from ..span.span import Span
from ..span.work import RankChunk, Segment
from ..staging.allocator import StagingBuffer
from ..staging.commands import ReadChunk, TransferExecutor
from .directory import Snapshot
from .save import PEER, SnapshotContext

log = logging.getLogger(__name__)


async def restore_snapshots(
    context: SnapshotContext, snapshots: Iterable[Snapshot], max_model_len: int
) -> int:
    """Returns how many tokens were read. No request is longer than `longest`.

    The best records that the tiers can hold are restored, the worst of them first. Ordinary
    eviction then leaves the best on the device, and ranks them all as they were ranked.
    """
    pools = [tree.pool for tree in context.cache.trees]
    room, chosen = float(sum(pool.num_slabs * pool.slab_bytes for pool in pools)), []
    for generation in snapshots:
        try:
            reader = _Reader(context, generation, max_model_len)
        except SpanError as error:
            log.warning("A checkpoint is not restored: %s: %s", generation.paths[0], error)
            continue
        numbers = []
        for number, record in enumerate(generation.index.records):
            if room > 0 and (size := reader.size(record)) is not None:
                room -= size
                numbers.append(number)
        chosen.append((reader, numbers))
    return sum([await reader.restore(numbers[::-1]) for reader, numbers in reversed(chosen)])


@dataclass(frozen=True)
class _SavedChain:
    """A prefix that is known by its keys alone."""

    keys: list[Key]
    length: int
    last: Key
    unit: int = UNIT

    def __len__(self) -> int:
        return self.length

    def key(self, position: int) -> Key:
        """Inside any other unit than its last, a key that names nothing."""
        if position % UNIT:
            return self.last if position == self.length else b""
        return self.keys[position // UNIT]


class _Reader:
    """One generation."""

    def __init__(self, site: SnapshotContext, generation: Snapshot, longest: int) -> None:
        self._site, self._paths, self._longest = site, generation.paths, longest
        index, groups = generation.index, site.cache.pool.groups
        for dtype in index.roundings:
            if dtype not in site.roundings and FP8 not in site.roundings:
                raise SpanError(f"it was rounded to {dtype}, which this deployment would not do")
        dtypes = check_entries(index.tensors, site.span(b"", 0))
        whole = ParallelConfig(groups[0].parallel.num_layers)
        self._routes = get_routes(groups, dtypes, index.parts, len(self._paths), whole)
        self._records = index.records
        self._failures: dict[int, SpanError] = {}
        self._tokens = 0

    def size(self, record: SnapshotRecord) -> float | None:
        """About how much of a pool it takes. None if no request could use it."""
        if (stop := self._stop(record)) > self._longest or stop < max(1, record.start):
            return None
        span = self._site.span(record.key, stop, record.start, record.window_start)
        return sum(
            group.page_bytes * len(rows) / (group.page_rows * group.dcp_size)
            for group, rows in zip(span.groups, span.rows, strict=True)
        )

    async def restore(self, numbers: list[int]) -> int:
        """Returns how many tokens were read."""
        lost = sum([not await self._ensure(number) for number in numbers])
        if self._failures:
            cause = self._failures[min(self._failures)]
            counts = f"{lost} of {len(numbers)} prefixes"
            log.warning("%s of %s are not restored: %s", counts, self._paths[0], cause)
        return self._tokens

    def _stop(self, record: SnapshotRecord) -> int:
        """Without windows or state, the first part of a record is of use on its own."""
        if self._site.cache.has_stateful_groups or record.stop <= self._longest:
            return record.stop
        return self._longest // UNIT * UNIT

    async def _ensure(self, number: int) -> bool:
        """Restore a record, after those that it builds on, as far as the cache lacks them."""
        waiting, tried = [number], {number}
        while waiting:
            record = self._records[waiting[-1]]
            chain = self._chain(record)
            match = self._site.cache.match(chain, self._stop(record))
            if match.full_length < record.start or match.position < record.window_start:
                first = record.parent if match.full_length < record.start else record.base
                if first is None or first in tried:
                    return False
                waiting.append(first)
                tried.add(first)
                continue
            if (number := waiting.pop()) in self._failures:
                return False
            try:
                await self._take(record, chain, match)
            except SpanError as error:
                self._failures[number] = error
                return False
        return True

    def _chain(self, record: SnapshotRecord) -> _SavedChain:
        """A record's keys go back to its `start`, and its parent's from there."""
        runs, link, end = [], record, record.stop
        while True:
            count = end // UNIT - link.start // UNIT + 1
            runs.append(link.keys[KEY_BYTES * (link.parent is not None) : KEY_BYTES * count])
            if link.parent is None:
                break
            link, end = self._records[link.parent], link.start
        data = b"".join(reversed(runs))
        keys = [data[at : at + KEY_BYTES] for at in range(0, len(data), KEY_BYTES)]
        return _SavedChain(keys, record.stop, record.key)

    async def _take(self, record: SnapshotRecord, chain: _SavedChain, match: CacheMatch) -> None:
        """As a request would that imports these tokens, and ends. Without room, nothing."""
        site, cache, stop = self._site, self._site.cache, self._stop(record)
        claim = CacheHandle(chain, RequestBlocks(cache.pool))
        present = match.position == stop and not match.on_host
        if not cache.resume(claim, match, stop, stop + (not present)):
            return
        try:
            if match.position < stop:
                span = site.span(record.key, stop, min(match.full_length, stop), match.position)
                saved = site.span(record.key, record.stop, record.start, record.window_start)
                stowed = _stowed(record, saved, self._routes)
                feed = _FileFeed(
                    span, self._routes, stowed, self._paths, site.staging_allocator.chunk_bytes
                )
                await receive_span(
                    feed, span, claim.req_blocks, site.staging_allocator, site.executor
                )
                self._tokens += stop - span.start
            cache.store(claim, stop, last=True)
        finally:
            cache.release(claim)
            claim.req_blocks.release()
            site.on_release()


def _stowed(record: SnapshotRecord, span: Span, routes: Routes) -> list[RankChunk]:
    """A record's chunks, with every holder's parcel and its place in that holder's file."""
    loads, firsts = [], [rows.start for rows in span.rows]
    sizes = routes.sizes(span, [chunk.cut for chunk in record.chunks]).tolist()
    if sizes != [list(chunk.sizes) for chunk in record.chunks]:
        raise SpanError(f"tokens [{span.start}, {span.stop}) have other rows than this model's")
    for chunk in record.chunks:
        ranges = zip(routes.strips, routes.parts, chunk.offsets, chunk.sizes, strict=True)
        segments = [
            Segment(own, part.sender_rank, at, 0, size) for own, part, at, size in ranges if size
        ]
        loads.append(RankChunk(span.checksum_seed, firsts, chunk.cut, segments, []))
    return loads


class _FileFeed:
    """Plays a sender of one rank. Each receiving rank pieces its own share together."""

    peer = PEER

    def __init__(
        self,
        span: Span,
        routes: Routes,
        stowed: list[RankChunk],
        paths: list[str],
        chunk_bytes: int,
    ) -> None:
        layout = span.groups[0].parallel
        self._offering = ExportPlan(
            span, layout, chunk_bytes, ParallelConfig(layout.num_layers), routes.dtypes
        )
        self._stowed, self._paths = stowed, paths

    async def offer(self) -> tuple[Manifest, int]:
        return self._offering.manifest, 1

    async def wait_for_chunk(self, chunk: int) -> None:
        """Every chunk is at hand."""

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        stowed = [own for own in self._stowed if _overlap(own.cut, rank_chunks[0].cut)]
        orders = [ReadChunk(load, buffer.offset, stowed, self._paths) for load in rank_chunks]
        buffer.attach_job(executor.execute_transfer(orders))
        await buffer.wait_for_job()


def _overlap(one: Cut, other: Cut) -> bool:
    tokens = one.start < other.stop and other.start < one.stop
    return tokens and one.first_layer < other.stop_layer and other.first_layer < one.stop_layer

"""Fills a prefix cache from snapshots of any layout. Each record is received like any span."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ...cache.keys import UNIT
from ...cache.prefix import CacheHandle, CacheMatch
from ...cache.request_blocks import RequestBlocks
from ...core.dtypes import FP8
from ...core.messages import Key
from ...core.parallel import STRIPE, ParallelConfig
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
from .save import DISK_PEER, SnapshotContext

log = logging.getLogger(__name__)


async def restore_snapshots(
    context: SnapshotContext,
    snapshots: Iterable[Snapshot],
    max_model_len: int,
    on_restored: Callable[[Snapshot], None] = lambda snapshot: None,
) -> int:
    """Restore snapshots, which come most important first. Return how many tokens were read.

    This chooses the most valuable records that the cache's tiers can hold, and restores them in
    reverse order. Ordinary eviction then leaves the best on the device, and orders them all as
    they were ordered when they were saved. `on_restored` is called for each snapshot from which
    some records were chosen, if all of those were restored.
    """
    pools = [tree.pool for tree in context.cache.trees]
    free_bytes = float(sum(pool.num_slabs * pool.slab_bytes for pool in pools))
    chosen = []
    for snapshot in snapshots:
        try:
            restorer = _Restorer(context, snapshot, max_model_len)
        except SpanError as error:
            log.warning("A snapshot is not restored: %s: %s", snapshot.paths[0], error)
            continue
        record_ids = []
        for record_id, record in enumerate(snapshot.index.records):
            if free_bytes > 0 and restorer.is_usable(record):
                free_bytes -= restorer.estimate_bytes(record)
                record_ids.append(record_id)
        chosen.append((snapshot, restorer, record_ids))
    num_tokens = 0
    for snapshot, restorer, record_ids in reversed(chosen):
        num_tokens += await restorer.restore(record_ids[::-1])
        if record_ids and not restorer.num_lost:
            on_restored(snapshot)
    return num_tokens


@dataclass(frozen=True)
class _SavedChain:
    """The key chain of a prefix whose tokens are unknown, since a snapshot stores only keys."""

    keys: list[Key]  # of position 0 and of each whole unit
    length: int
    last: Key  # of position `length`
    unit: int = UNIT

    def __len__(self) -> int:
        return self.length

    def key(self, position: int) -> Key:
        """Return a position's key, or one that matches nothing if that key was not saved."""
        if position % UNIT == 0:
            return self.keys[position // UNIT]
        return self.last if position == self.length else b""


class _Restorer:
    """Restores the records of one snapshot. Construction raises SpanError if none can be used."""

    def __init__(self, context: SnapshotContext, snapshot: Snapshot, max_model_len: int) -> None:
        # Checksums are seeded with the identity that the snapshot was saved under.
        context = replace(context, model=snapshot.header.model)
        index = snapshot.index
        groups = context.cache.pool.groups
        for dtype in index.roundings:
            if dtype not in context.roundings and FP8 not in context.roundings:
                raise SpanError(f"it was rounded to {dtype}, which this deployment would not do")
        dtypes = check_entries(index.tensors, context.span(b"", 0))
        single_rank = ParallelConfig(groups[0].parallel.num_layers)
        self._routes = get_routes(groups, dtypes, index.parts, len(snapshot.paths), single_rank)
        self._context = context
        self._paths = snapshot.paths
        self._max_model_len = max_model_len
        self._records = index.records
        self._failures: dict[int, SpanError] = {}  # by record
        self._num_tokens_read = 0
        self.num_lost = 0  # records that could not be restored

    def is_usable(self, record: SnapshotRecord) -> bool:
        """Return whether a request of at most `max_model_len` tokens could use a record."""
        return max(1, record.start) <= self._usable_stop(record) <= self._max_model_len

    def estimate_bytes(self, record: SnapshotRecord) -> float:
        """Return about how much of a rank's page pool a record takes."""
        stop = self._usable_stop(record)
        span = self._context.span(record.key, stop, record.start, record.window_start)
        return sum(
            group.page_bytes * len(rows) / (group.page_rows * group.dcp_size)
            for group, rows in zip(span.groups, span.rows, strict=True)
        )

    async def restore(self, record_ids: list[int]) -> int:
        """Restore these records in order, and return how many tokens were read."""
        for record_id in record_ids:
            if not await self._restore_with_ancestors(record_id):
                self.num_lost += 1
        if self._failures:
            cause = self._failures[min(self._failures)]
            counts = f"{self.num_lost} of {len(record_ids)} prefixes"
            log.warning("%s of %s are not restored: %s", counts, self._paths[0], cause)
        return self._num_tokens_read

    def _usable_stop(self, record: SnapshotRecord) -> int:
        """Return where to stop restoring a record.

        A record that is too long can be cut short, but only if the model needs no saved state.
        """
        if self._context.cache.has_stateful_groups or record.stop <= self._max_model_len:
            return record.stop
        return self._max_model_len // UNIT * UNIT

    async def _restore_with_ancestors(self, record_id: int) -> bool:
        """Restore a record, after any that it builds on and the cache lacks. Return success."""
        stack = [record_id]
        tried = {record_id}
        while stack:
            record = self._records[stack[-1]]
            chain = self._build_chain(record)
            match = self._context.cache.match(chain, self._usable_stop(record))
            lacks_parent = match.full_length < record.start
            if lacks_parent or match.position < record.window_start:
                ancestor = record.parent if lacks_parent else record.base
                if ancestor is None or ancestor in tried:
                    return False
                stack.append(ancestor)
                tried.add(ancestor)
                continue
            record_id = stack.pop()
            if record_id in self._failures:
                return False
            try:
                await self._restore_record(record, chain, match)
            except SpanError as error:
                self._failures[record_id] = error
                return False
        return True

    def _build_chain(self, record: SnapshotRecord) -> _SavedChain:
        """Join a record's keys, which begin at its `start`, with those of its parents."""
        runs = []
        ancestor = record
        stop = record.stop
        while True:
            num_keys = stop // UNIT - ancestor.start // UNIT + 1
            run = ancestor.keys[: KEY_BYTES * num_keys]
            if ancestor.parent is None:
                runs.append(run)
                break
            runs.append(run[KEY_BYTES:])  # the parent has the key of `start` too
            stop = ancestor.start
            ancestor = self._records[ancestor.parent]
        data = b"".join(reversed(runs))
        keys = [data[start : start + KEY_BYTES] for start in range(0, len(data), KEY_BYTES)]
        return _SavedChain(keys, record.stop, record.key)

    async def _restore_record(
        self, record: SnapshotRecord, chain: _SavedChain, match: CacheMatch
    ) -> None:
        """Act as a request that imports a record's tokens and ends. Without room, do nothing."""
        context = self._context
        cache = context.cache
        stop = self._usable_stop(record)
        cache_handle = CacheHandle(chain, RequestBlocks(cache.pool), restores=True)
        on_device = match.position == stop and not match.on_host
        if not cache.resume(cache_handle, match, stop, stop if on_device else stop + 1):
            return
        try:
            if match.position < stop:
                start = min(match.full_length, stop)
                span = context.span(record.key, stop, start, window_start=match.position)
                await self._read_span(record, span, cache_handle.req_blocks)
                self._num_tokens_read += stop - start
            cache.store(cache_handle, stop, last=True)
        finally:
            cache.release(cache_handle)
            cache_handle.req_blocks.release()
            context.on_release()

    async def _read_span(
        self, record: SnapshotRecord, span: Span, req_blocks: RequestBlocks
    ) -> None:
        """Read `span`, which is what the cache lacks of a record, into `req_blocks`."""
        context = self._context
        await receive_span(
            reader=FileReader(context, self._routes, record, span, self._paths),
            span=span,
            req_blocks=req_blocks,
            staging_allocator=context.staging_allocator,
            executor=context.executor,
        )


def _locate_saved_chunks(record: SnapshotRecord, span: Span, routes: Routes) -> list[RankChunk]:
    """Return a record's chunks, each with the segments of all files and their offsets in them."""
    sizes = routes.sizes(span, [chunk.cut for chunk in record.chunks]).tolist()
    if sizes != [list(chunk.sizes) for chunk in record.chunks]:
        raise SpanError(f"tokens [{span.start}, {span.stop}) have other rows than this model's")
    first_rows = [rows.start for rows in span.rows]
    saved_chunks = []
    for chunk in record.chunks:
        by_part = zip(routes.slices, routes.parts, chunk.offsets, chunk.sizes, strict=True)
        segments = [
            Segment(slices, part.sender_rank, remote_offset=offset, local_offset=0, size=size)
            for slices, part, offset, size in by_part
            if size
        ]
        saved_chunks.append(
            RankChunk(span.checksum_seed, first_rows, chunk.cut, segments=segments, pages=[])
        )
    return saved_chunks


class FileReader:
    """A ChunkReader that presents one record of some files as a sender with one rank.

    It supplies `span`, which is any part of the record. Each receiving rank assembles its own share
    from the `paths`, which are by the rank that saved them.
    """

    peer = DISK_PEER

    def __init__(
        self,
        context: SnapshotContext,
        routes: Routes,
        record: SnapshotRecord,
        span: Span,
        paths: list[str],
    ) -> None:
        saved_span = replace(
            span, stop=record.stop, start=record.start, window_start=record.window_start
        )
        parallel = span.groups[0].parallel
        plan = ExportPlan(
            span,
            receiver=parallel,
            chunk_bytes=context.staging_allocator.chunk_bytes,
            sender=ParallelConfig(parallel.num_layers),
            dtypes=routes.dtypes,
            # A chunk that is cut as it was saved takes a single read.
            breaks=[chunk.cut.start for chunk in record.chunks if chunk.cut.start % STRIPE == 0],
        )
        self._manifest = plan.manifest
        self._saved_chunks = _locate_saved_chunks(record, saved_span, routes)
        self._paths = paths

    async def offer(self) -> tuple[Manifest, int]:
        return self._manifest, 1

    async def wait_for_chunk(self, chunk: int) -> None:
        """Every chunk is available from the start."""

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        cut = rank_chunks[0].cut
        overlapping = [saved for saved in self._saved_chunks if _overlap(saved.cut, cut)]
        commands = [
            ReadChunk(rank_chunk, buffer.offset, overlapping, self._paths)
            for rank_chunk in rank_chunks
        ]
        buffer.attach_job(executor.execute_transfer(commands))
        await self.wait_for_read(buffer)

    async def wait_for_read(self, buffer: StagingBuffer) -> None:
        await buffer.wait_for_job()


def _overlap(a: Cut, b: Cut) -> bool:
    tokens_overlap = a.start < b.stop and b.start < a.stop
    layers_overlap = a.first_layer < b.stop_layer and b.first_layer < a.stop_layer
    return tokens_overlap and layers_overlap

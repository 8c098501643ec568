"""Writes the most valuable prefixes of a cache to a new snapshot, while the cache is in use.

Only the span that is being written is pinned. Any other prefix may be evicted before it has been
written, and is then left out.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...cache.prefix import PrefixCache
from ...cache.request_blocks import RequestBlocks
from ...cache.tree import PrefixNode, PrefixTree
from ...core.messages import Key, SaveResult, Tier
from ...core.parallel import ParallelConfig
from ..span.export_plan import ExportPlan
from ..span.file_format import (
    HEADER_BYTES,
    SnapshotHeader,
    SnapshotIndex,
    SnapshotRecord,
    sha256_hex,
)
from ..span.manifest import Chunk, SpanError
from ..span.reshard import reshard
from ..span.span import Span, cache_dtypes
from ..span.work import RankChunk
from ..staging.allocator import StagingAllocator
from ..staging.commands import FileAction, FileOp, TransferExecutor, WriteChunk

log = logging.getLogger(__name__)

DISK_PEER = "disk"  # the peer whose staging quota snapshots use
# Damage costs whole records, so they are kept short in models that can resume at any unit.
_MAX_RECORD_TOKENS = 4096
_MAX_MISFITS = 32  # once this many prefixes have not fitted, the files count as full


@dataclass(frozen=True)
class SnapshotContext:
    """The parts of a worker that saving and restoring its cache need."""

    cache: PrefixCache
    staging_allocator: StagingAllocator
    executor: TransferExecutor
    model: str  # the model's identity
    roundings: tuple[str, ...]  # the dtypes that its deployment rounds keys and values to
    on_release: Callable[[], None] = lambda: None  # called when pages have been released

    def span(self, key: Key, stop: int, start: int = 0, window_start: int = 0) -> Span:
        """Return the span that resumes the prefix `key`, which ends at `stop`."""
        return Span(
            groups=self.cache.pool.groups,
            fingerprint=self.model,
            token_hash=key.hex(),
            stop=stop,
            start=start,
            window_start=window_start,
        )


class SnapshotWriter:
    """Saves one snapshot to `paths`, which are new files by rank of `max_file_bytes` at most."""

    def __init__(self, context: SnapshotContext, paths: list[Path], max_file_bytes: int) -> None:
        groups = context.cache.pool.groups
        parallel = groups[0].parallel
        self._context = context
        self._paths = [str(path) for path in paths]
        self._max_file_bytes = max_file_bytes
        self._save_id = secrets.token_hex(16)
        self._max_window = max(group.spec.extent for group in groups)
        self._single_rank = ParallelConfig(parallel.num_layers)
        self._index = describe_layout(context)
        self._index_bytes = len(msgspec.json.encode(self._index))  # including the records so far
        self._rows_ends = [HEADER_BYTES] * parallel.world_size  # in each rank's file, so far
        self._records: list[SnapshotRecord] = []
        self._record_holding: dict[Key, int] = {}  # by node: the record that has its rows
        self._record_ending_at: dict[Key, int] = {}  # by node: the record that stops there

    async def save(self) -> SaveResult:
        """Write the files. After a SpanError, or with an empty cache, the folder is unchanged."""
        keys = list(_keys_by_value(self._context.cache))
        if not keys:
            return SaveResult(files=[], tokens=0, bytes=0)
        try:
            await self._run_file_op("begin")
            await self._write_prefixes(keys)
            index = msgspec.json.encode(replace(self._index, records=tuple(self._records)))
            await self._run_file_op("finish", index)
        except BaseException:
            with contextlib.suppress(Exception):  # the first error says more
                await self._run_file_op("discard")
            raise
        try:
            await self._run_file_op("prune")
        except SpanError as error:
            log.warning("An earlier snapshot was not removed: %s", error)
        return SaveResult(
            files=self._paths,
            tokens=sum(record.stop - record.start for record in self._records),
            bytes=sum(rows_end + len(index) for rows_end in self._rows_ends),
        )

    async def _run_file_op(self, action: FileAction, index: bytes = b"") -> None:
        index_sha256 = sha256_hex(index)
        commands = []
        for rank, (path, rows_end) in enumerate(zip(self._paths, self._rows_ends, strict=True)):
            header = SnapshotHeader(
                model=self._context.model,
                save=self._save_id,
                rank=rank,
                rows_bytes=rows_end - HEADER_BYTES,
                index_bytes=len(index),
                index_sha256=index_sha256,
            )
            commands.append(FileOp(action, path, header, index))
        await self._context.executor.execute_transfer(commands)

    async def _write_prefixes(self, keys: list[Key]) -> None:
        cache = self._context.cache
        # With window or recurrent groups, a prefix resumes only where a record stops.
        saved = self._record_ending_at if cache.has_stateful_groups else self._record_holding
        num_misfits = 0
        for key in keys:
            await asyncio.sleep(0)
            if key in saved:
                continue
            for tree in cache.trees:
                node = tree.nodes.get(key)
                if node and tree.can_resume_at(node):
                    if not await self._write_prefix(tree, node):
                        num_misfits += 1
                    break
            if num_misfits == _MAX_MISFITS:
                break
        if self._records:
            return
        if num_misfits:
            raise SpanError(
                f"no prefix fits in a checkpoint_size of {self._max_file_bytes:,} bytes"
            )
        raise SpanError("every prefix was evicted before it could be written")

    async def _write_prefix(self, tree: PrefixTree, node: PrefixNode) -> bool:
        """Write as much as fits of the prefix that ends at `node`. Return whether all of it did."""
        unsaved = itertools.takewhile(
            lambda ancestor: ancestor.key not in self._record_holding, node.path_to_root()
        )
        new_nodes = list(unsaved)[::-1]
        last = node
        while True:
            record, span, plan = self._plan_record(last, new_nodes)
            rows_ends = self._rows_ends_after(record)
            record_bytes = len(msgspec.json.encode(record)) + len(",")
            if max(rows_ends) + self._index_bytes + record_bytes <= self._max_file_bytes:
                break
            # Try the first half, which is of use only if the model needs no saved state.
            new_nodes = new_nodes[: len(new_nodes) // 2]
            if tree.stateful_groups or not new_nodes:
                return False
            last = new_nodes[-1]

        req_blocks = pin_pages(tree, last, span)
        try:
            for index, chunk in enumerate(record.chunks):
                await self._write_chunk(plan, index, chunk, req_blocks, tier=tree.tier)
        finally:
            req_blocks.release()
            self._context.on_release()

        record_id = len(self._records)
        self._records.append(record)
        self._record_holding.update({new_node.key: record_id for new_node in new_nodes})
        self._record_ending_at[last.key] = record_id
        self._rows_ends = rows_ends
        self._index_bytes += record_bytes
        return last is node

    def _plan_record(
        self, node: PrefixNode, new_nodes: list[PrefixNode]
    ) -> tuple[SnapshotRecord, Span, ExportPlan]:
        """Plan the record that stops at `node`. `new_nodes` is the unsaved end of its path."""
        last_saved = new_nodes[0].parent if new_nodes else node
        assert last_saved
        in_window = node.path_to_root(node.stop - self._max_window)
        base = next((other for other in in_window if other.key in self._record_ending_at), None)
        span = self._context.span(
            node.key, stop=node.stop, start=last_saved.stop, window_start=base.stop if base else 0
        )
        plan = ExportPlan(span, self._single_rank, self._context.staging_allocator.chunk_bytes)

        # Each part's bytes are appended to its rank's file.
        chunks = []
        offsets = [self._rows_ends[part.sender_rank] for part in self._index.parts]
        for chunk in plan.manifest.chunks:
            chunks.append(replace(chunk, offsets=tuple(offsets)))
            offsets = [offset + size for offset, size in zip(offsets, chunk.sizes, strict=True)]
        record = SnapshotRecord(
            start=span.start,
            window_start=span.window_start,
            stop=span.stop,
            keys=last_saved.key + b"".join(new_node.key for new_node in new_nodes),
            parent=self._record_holding.get(last_saved.key),
            base=self._record_ending_at[base.key] if base else None,
            chunks=tuple(chunks),
        )
        return record, span, plan

    def _rows_ends_after(self, record: SnapshotRecord) -> list[int]:
        """Return where the rows in each rank's file would end if this record were written."""
        rows_ends = list(self._rows_ends)
        last = record.chunks[-1]
        for part, offset, size in zip(self._index.parts, last.offsets, last.sizes, strict=True):
            rows_ends[part.sender_rank] = offset + size
        return rows_ends

    async def _write_chunk(
        self, plan: ExportPlan, index: int, chunk: Chunk, req_blocks: RequestBlocks, tier: Tier
    ) -> None:
        """Write chunk `index` of a plan. `chunk` is the record's, with offsets in the files."""
        allocator = self._context.staging_allocator
        file_offsets = {
            part.sender_rank: offset
            for part, offset in zip(self._index.parts, chunk.offsets, strict=True)
        }
        buffer = await allocator.acquire(max(chunk.sizes), DISK_PEER)
        try:
            rank_chunks = plan.rank_chunks(index, req_blocks)
            commands = [
                WriteChunk(with_file_offsets(rank_chunk, file_offsets), buffer.offset, tier, path)
                for rank_chunk, path in zip(rank_chunks, self._paths, strict=True)
            ]
            buffer.attach_job(self._context.executor.execute_transfer(commands))
            await buffer.wait_for_job()
        finally:
            allocator.release(buffer)


def describe_layout(context: SnapshotContext) -> SnapshotIndex:
    """Return the index of a file that this worker writes, without any records.

    Spans are resharded as if for a receiver of one rank. Each rank then has one part, and heads
    that several ranks hold are saved once.
    """
    groups = context.cache.pool.groups
    parallel = groups[0].parallel
    return SnapshotIndex(
        tp=parallel.tp,
        pp=parallel.pp,
        dcp=parallel.dcp,
        roundings=context.roundings,
        tensors=context.span(b"", 0).entries(cache_dtypes(groups)),
        parts=reshard(groups, parallel, ParallelConfig(parallel.num_layers)),
        records=(),
    )


def with_file_offsets(rank_chunk: RankChunk, file_offsets: dict[int, int]) -> RankChunk:
    """Point a chunk's segments at their places in the files, which are given by sending rank."""
    segments = [
        replace(segment, remote_offset=file_offsets[segment.sender_rank])
        for segment in rank_chunk.segments
    ]
    return replace(rank_chunk, segments=segments)


def pin_pages(tree: PrefixTree, node: PrefixNode, span: Span) -> RequestBlocks:
    """Take a reference to the cached pages of a span that stops at `node`."""
    req_blocks = RequestBlocks(tree.pool)
    for g, (group, rows) in enumerate(zip(span.groups, span.rows, strict=True)):
        if rows:
            blocks = group.blocks_of_rows(rows)
            req_blocks.share(g, blocks.start, tree.pages(node, g, blocks))
    return req_blocks


def _keys_by_value(cache: PrefixCache) -> Iterator[Key]:
    """Yield the keys of the prefixes to save, the most valuable first.

    If the model can resume at any unit, a node is skipped when the next one continues it, because
    that one's record holds both.
    """
    for tree in cache.trees:
        nodes = [tree.nodes[key] for key in tree.eviction_queue.most_valuable_first()]
        for node, next_node in itertools.pairwise([*nodes, None]):
            assert node
            continued = next_node is not None and next_node.parent is node
            if tree.stateful_groups or not continued or node.stop % _MAX_RECORD_TOKENS == 0:
                yield node.key

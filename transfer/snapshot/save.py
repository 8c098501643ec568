"""Write the most valuable prefixes of a cache to a new generation of files, while it is in use.

Only the span that is being written is pinned. Any other may be evicted before its turn, and is
then left out.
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
from typing import Literal

import msgspec
from msgspec.structs import replace

from ...cache.prefix import PrefixCache
from ...cache.request_blocks import RequestBlocks
from ...cache.tree import PrefixNode, PrefixTree
from ...core.messages import Key, SaveResult
from ...core.parallel import ParallelConfig
from ..span.export_plan import ExportPlan
from ..span.file_format import HEADER_BYTES, SnapshotHeader, SnapshotIndex, SnapshotRecord, digest
from ..span.manifest import Chunk, SpanError
from ..span.reshard import reshard
from ..span.span import Span, cache_dtypes
from ..staging.allocator import StagingAllocator
from ..staging.commands import FileOp, TransferExecutor, WriteChunk

log = logging.getLogger(__name__)

PEER = "disk"  # as the arena knows it
_LONGEST_RUN = 4096  # tokens in a record, where any unit can end one: damage costs whole records
_MOST_MISFITS = 32  # after which the budget counts as spent


@dataclass(frozen=True)
class SnapshotContext:
    """A worker's cache, and the way to its bytes."""

    cache: PrefixCache
    staging_allocator: StagingAllocator
    executor: TransferExecutor
    model: str
    roundings: tuple[str, ...]  # the dtypes that its deployment rounds keys and values to
    on_release: Callable[[], None] = lambda: None  # called when pages have been given back

    def span(self, key: Key, stop: int, start: int = 0, window_start: int = 0) -> Span:
        return Span(self.cache.pool.groups, self.model, key.hex(), stop, start, window_start)


class SnapshotWriter:
    """One save. `paths` are the new files by rank, and each may have `budget` bytes."""

    def __init__(self, context: SnapshotContext, paths: list[Path], max_file_bytes: int) -> None:
        self._site, self._paths, self._budget = context, list(map(str, paths)), max_file_bytes
        groups = context.cache.pool.groups
        own = groups[0].parallel
        # Dealt as if to one rank, so that each rank has one part, and shared heads are saved once.
        self._reader = ParallelConfig(own.num_layers)
        tensors = context.span(b"", 0).entries(cache_dtypes(groups))
        parts = reshard(groups, own, self._reader)
        self._index = SnapshotIndex(own.tp, own.pp, own.dcp, context.roundings, tensors, parts, ())
        self._index_bytes = len(msgspec.json.encode(self._index))
        self._window = max(group.spec.extent for group in groups)
        self._save = secrets.token_hex(16)
        self._ends = [HEADER_BYTES] * own.world_size  # of the rows so far
        self._records: list[SnapshotRecord] = []
        self._units: dict[Key, int] = {}  # the record that has each node's rows
        self._points: dict[Key, int] = {}  # the record that stops at a node

    async def save(self) -> SaveResult:
        """On a SpanError, the folder is left as it was. So it is if there is nothing to save."""
        if not (wanted := list(_best_first(self._site.cache))):
            return SaveResult([], 0, 0)
        try:
            await self._file("begin")
            await self._write_all(wanted)
            index = msgspec.json.encode(replace(self._index, records=tuple(self._records)))
            await self._file("finish", index)
        except BaseException:
            with contextlib.suppress(Exception):  # the first error says more
                await self._file("discard")
            raise
        try:
            await self._file("prune")
        except SpanError as error:
            log.warning("An earlier checkpoint was not removed: %s", error)
        tokens = sum(record.stop - record.start for record in self._records)
        return SaveResult(self._paths, tokens, sum(end + len(index) for end in self._ends))

    async def _file(
        self, action: Literal["begin", "finish", "discard", "prune"], index: bytes = b""
    ) -> None:
        orders, model, sha256 = [], self._site.model, digest(index)
        for rank, (path, end) in enumerate(zip(self._paths, self._ends, strict=True)):
            label = SnapshotHeader(model, self._save, rank, end - HEADER_BYTES, len(index), sha256)
            orders.append(FileOp(action, path, label, index))
        await self._site.executor.execute_transfer(orders)

    async def _write_all(self, wanted: list[Key]) -> None:
        misfits, cache = 0, self._site.cache
        for key in wanted:
            await asyncio.sleep(0)
            if key in (self._points if cache.has_stateful_groups else self._units):
                continue
            for tree in cache.trees:
                if (node := tree.nodes.get(key)) and tree.can_resume_at(node):
                    misfits += not await self._write(tree, node)
                    break
            if misfits == _MOST_MISFITS:
                break
        if not self._records:
            cause = f"no prefix fits in a checkpoint_size of {self._budget:,} bytes"
            raise SpanError(cause if misfits else "every prefix was evicted before its turn")

    async def _write(self, tree: PrefixTree, node: PrefixNode) -> bool:
        """Whether all of the node fitted."""
        run = list(itertools.takewhile(lambda n: n.key not in self._units, node.path_to_root()))[
            ::-1
        ]
        last = node
        while True:
            record, span, offering = self._describe(last, run)
            ends, size = self._ends_after(record), len(msgspec.json.encode(record)) + 1
            if max(ends) + self._index_bytes + size <= self._budget:
                break
            if tree.stateful_groups or not (run := run[: len(run) // 2]):
                return False
            last = run[-1]
        req_blocks = RequestBlocks(tree.pool)
        for g, (group, rows) in enumerate(zip(span.groups, span.rows, strict=True)):
            if rows:
                blocks = group.blocks_of_rows(rows)
                req_blocks.share(g, blocks.start, tree.pages(last, g, blocks))
        try:
            for index, chunk in enumerate(record.chunks):
                await self._stow(offering, index, chunk, req_blocks, tree)
        finally:
            req_blocks.release()
            self._site.on_release()
        self._units.update(dict.fromkeys((n.key for n in run), len(self._records)))
        self._points[last.key] = len(self._records)
        self._records.append(record)
        self._ends, self._index_bytes = ends, self._index_bytes + size
        return last is node

    def _describe(
        self, node: PrefixNode, run: list[PrefixNode]
    ) -> tuple[SnapshotRecord, Span, ExportPlan]:
        """`run` leads to the node from the last one whose rows are saved."""
        joint = run[0].parent if run else node
        assert joint
        within = node.path_to_root(node.stop - self._window)
        base = next((n for n in within if n.key in self._points), None)
        span = self._site.span(node.key, node.stop, joint.stop, base.stop if base else 0)
        offering = ExportPlan(span, self._reader, self._site.staging_allocator.chunk_bytes)
        chunks, ends = [], [self._ends[part.sender_rank] for part in self._index.parts]
        for chunk in offering.manifest.chunks:
            chunks.append(replace(chunk, offsets=tuple(ends)))
            ends = [end + size for end, size in zip(ends, chunk.sizes, strict=True)]
        keys = b"".join(n.key for n in (joint, *run))
        links = self._units.get(joint.key), self._points[base.key] if base else None
        record = SnapshotRecord(
            span.start, span.window_start, span.stop, keys, *links, tuple(chunks)
        )
        return record, span, offering

    def _ends_after(self, record: SnapshotRecord) -> list[int]:
        ends, last = list(self._ends), record.chunks[-1]
        for part, offset, size in zip(self._index.parts, last.offsets, last.sizes, strict=True):
            ends[part.sender_rank] = offset + size
        return ends

    async def _stow(
        self,
        offering: ExportPlan,
        index: int,
        chunk: Chunk,
        req_blocks: RequestBlocks,
        tree: PrefixTree,
    ) -> None:
        staging_allocator, orders = self._site.staging_allocator, []
        places = {p.sender_rank: at for p, at in zip(self._index.parts, chunk.offsets, strict=True)}
        buffer = await staging_allocator.acquire(max(chunk.sizes), PEER)
        try:
            for load, path in zip(
                offering.rank_chunks(index, req_blocks), self._paths, strict=True
            ):
                segments = [
                    replace(own, remote_offset=places[own.sender_rank]) for own in load.segments
                ]
                orders.append(
                    WriteChunk(replace(load, segments=segments), buffer.offset, tree.tier, path)
                )
            buffer.attach_job(self._site.executor.execute_transfer(orders))
            await buffer.wait_for_job()
        finally:
            staging_allocator.release(buffer)


def _best_first(cache: PrefixCache) -> Iterator[Key]:
    """The points to save. Where every unit is one, the last of a run stands for the others."""
    for tree in cache.trees:
        nodes = [tree.nodes[key] for key in tree.eviction_queue.most_valuable_first()]
        for node, after in itertools.pairwise([*nodes, None]):
            assert node
            runs_on = after and after.parent is node and node.stop % _LONGEST_RUN
            if tree.stateful_groups or not runs_on:
                yield node.key

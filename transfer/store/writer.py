"""Writes the prefixes of finished requests to the store, one chunk at a time, behind serving.

No page is ever pinned. A chunk's pages are looked up at the moment that its gather is queued, and
the device queue's order protects them from then on. So a slow disk cannot take cache from requests.
A prefix that is evicted before its turn is not written.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ...cache.groups import round_up
from ...cache.keys import UNIT, KeyChain, describe_stored_prefix
from ...cache.retention import min_stored_state_gap
from ...cache.tree import PrefixNode, PrefixTree
from ...core.aio import in_daemon_thread
from ...core.messages import Counters, StoredPrefix
from ...core.names import TEMPORARY
from ...core.parallel import ParallelConfig
from ..snapshot.save import SnapshotContext, describe_layout, pin_pages, with_file_offsets
from ..span.export_plan import ExportPlan
from ..span.file_format import HEADER_BYTES, SnapshotHeader, SnapshotRecord, sha256_hex
from ..span.manifest import Chunk, SpanError
from ..span.span import Span
from ..staging.commands import WriteChunk
from .folder import MAX_RUN_TOKENS, BeingWritten, Run, StoreFolder, is_abandoned, touch
from .reader import STORE_PEER

log = logging.getLogger(__name__)

_MAX_BACKLOG = 256  # Prefixes. Beyond it, the oldest are dropped.
_RETRY_SECONDS = 0.05
_SLOW_SECONDS = 30.0  # For one prefix, before a warning.
_WARNING_INTERVAL_SECONDS = 60.0
# Ranks on different hosts must not write to the same page of a file on a shared file system.
_RANK_ALIGNMENT = 4096
# A file counts as used this much earlier for each token before it. So a prefix is evicted from its
# end, and no file outlives one that it needs.
_NANOSECONDS_PER_TOKEN = 1000


class _Skipped(Exception):
    """The rest of a prefix has left the cache, or does not fit in the store."""


@dataclass
class _Prefix:
    """A prefix to write. Its chain does not change, so other threads may read it."""

    chain: KeyChain
    states: Sequence[int]  # The positions of its saved states, in order.
    began: int = 0  # When its writing began, in nanoseconds.

    def used_at(self, position: int) -> int:
        return self.began - position * _NANOSECONDS_PER_TOKEN


class StoreWriter:
    """One worker's writes to a store."""

    def __init__(self, folder: StoreFolder, context: SnapshotContext, counters: Counters) -> None:
        self.listeners: list[Callable[[StoredPrefix], None]] = []
        self.idle = asyncio.Event()
        self._folder = folder
        self._context = context
        self._counters = counters
        self._layout = describe_layout(context)
        self._state_gap = min_stored_state_gap(context.cache.pool.groups, UNIT)
        self._backlog: deque[_Prefix] = deque()
        self._has_work = asyncio.Event()
        self._warned_at = -math.inf

    def add(self, chain: KeyChain, states: Sequence[int]) -> None:
        """Queue a prefix that is in the cache. If the store has it, it only counts as used."""
        if len(self._backlog) == _MAX_BACKLOG:
            self._backlog.popleft()
            self._counters.store_skipped += 1
        self._backlog.append(_Prefix(chain, states))
        self.idle.clear()
        self._has_work.set()

    async def run(self) -> None:
        """Write until cancelled."""
        try:
            await in_daemon_thread(self._folder.budget.refresh)
        except OSError as error:
            self._fail(error)
        while True:
            while self._backlog:
                await self._try_to_write(self._backlog.popleft())
            self.idle.set()
            self._has_work.clear()
            await self._has_work.wait()

    async def _try_to_write(self, prefix: _Prefix) -> None:
        problem = f"one prefix has taken {_SLOW_SECONDS:g} s so far"
        timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._warn, problem)
        try:
            await self._write_prefix(prefix)
        except BeingWritten:
            self.add(prefix.chain, prefix.states)
            await asyncio.sleep(_RETRY_SECONDS)
        except Exception as error:
            self._fail(error)
        finally:
            timer.cancel()

    async def _write_prefix(self, prefix: _Prefix) -> None:
        chain = prefix.chain
        prefix.began = time.time_ns()
        runs: list[Run] = []
        states: list[int] = []
        try:
            await self._write_runs(prefix, runs)
            for stop in prefix.states:
                states += await self._write_state(prefix, runs, stop)
        except _Skipped:
            self._counters.store_skipped += 1
        if not runs:
            return
        stored = describe_stored_prefix(
            chain,
            length=runs[-1].stop,
            ends=states if self._context.cache.has_stateful_groups else [runs[-1].stop],
            used_at=prefix.began,
            evicted_until=self._folder.budget.evicted_until,
        )
        for listener in self.listeners:
            listener(stored)

    async def _write_runs(self, prefix: _Prefix, runs: list[Run]) -> None:
        """Write the full groups' rows that the store lacks, and add each run to `runs`."""
        chain = prefix.chain
        length = len(chain) // UNIT * UNIT
        written_until = 0
        while True:
            start = runs[-1].stop if runs else 0
            runs += await in_daemon_thread(self._walk_and_touch, prefix, start)
            start = runs[-1].stop if runs else 0
            if start == length:
                return
            if start < written_until:  # The file is gone already.
                raise _Skipped
            stop = min(length, round_up(start + 1, MAX_RUN_TOKENS))
            keys = chain.keys[start // UNIT : stop // UNIT + 1]
            span = replace(self._context.span(keys[-1], stop, start), has_state=False)
            await self._write_file(prefix, self._folder.run_path(keys[1]), span, b"".join(keys))
            written_until = start + UNIT

    async def _write_state(self, prefix: _Prefix, runs: list[Run], stop: int) -> list[int]:
        """Write a state unless one shortly before it is stored. Return the one that now serves."""
        if stop < max(UNIT, self._state_gap):
            return []
        nearby = await in_daemon_thread(self._touch_nearby_state, prefix, runs, stop)
        if nearby:
            return [nearby]
        chain = prefix.chain
        start = stop // UNIT * UNIT
        run = next(run for run in runs if run.stop >= start)
        path = self._folder.state_path(run, stop, chain.key(stop))
        keys = b"".join(chain.key(position) for position in sorted({start, stop}))
        span = self._context.span(chain.key(stop), stop, start)
        try:
            await self._write_file(prefix, path, span, keys)
        except _Skipped:
            if stop == prefix.states[-1]:
                raise
            return []  # The cache evicts earlier states first, and may still have the last.
        return [stop]

    def _walk_and_touch(self, prefix: _Prefix, start: int) -> list[Run]:
        runs = list(self._folder.walk(prefix.chain, start))
        for run in runs:
            touch(run.file.path, prefix.used_at(run.file.record.start))
        return runs

    def _touch_nearby_state(self, prefix: _Prefix, runs: list[Run], stop: int) -> int | None:
        earliest = stop - self._state_gap
        for run in reversed(runs):
            if run.file.record.start >= stop or run.stop + UNIT <= earliest:
                continue
            for position, path in self._folder.list_states(run, prefix.chain):
                if not earliest <= position <= stop:
                    continue
                if not path.name.endswith(TEMPORARY):
                    touch(path, prefix.used_at(position))
                    return position
                if not is_abandoned(path):
                    raise BeingWritten
        return None

    async def _write_file(self, prefix: _Prefix, path: Path, span: Span, keys: bytes) -> None:
        folder = self._folder
        self._find_cached(span)
        single_rank = ParallelConfig(span.groups[0].parallel.num_layers)
        plan = ExportPlan(span, single_rank, self._context.staging_allocator.chunk_bytes)
        chunks, rows_end = _place_chunks(plan.manifest.chunks)
        record = SnapshotRecord(
            start=span.start,
            window_start=0,
            stop=span.stop,
            keys=keys,
            parent=None,
            base=None,
            chunks=chunks,
        )
        index = msgspec.json.encode(msgspec.structs.replace(self._layout, records=(record,)))
        header = SnapshotHeader(
            model=folder.namespace,
            save=secrets.token_hex(16),
            rank=0,
            rows_bytes=rows_end - HEADER_BYTES,
            index_bytes=len(index),
            index_sha256=sha256_hex(index),
        )
        size = rows_end + len(index)
        own_path = await in_daemon_thread(folder.begin, path, size, prefix.used_at(span.stop))
        if own_path is None:
            raise _Skipped
        try:
            for number, chunk in enumerate(chunks):
                await self._write_chunk(own_path, span, plan, number, chunk)
            used_at = prefix.used_at(span.stop if span.has_state else span.start)
            await in_daemon_thread(folder.finish, own_path, header, index, used_at)
        except Exception:
            with contextlib.suppress(OSError):  # The first error says more.
                await in_daemon_thread(folder.discard, own_path)
            raise
        self._counters.store_written_bytes += size

    async def _write_chunk(
        self, path: Path, span: Span, plan: ExportPlan, number: int, chunk: Chunk
    ) -> None:
        """Write chunk `number` of a plan. `chunk` is the record's, with offsets in the file."""
        allocator = self._context.staging_allocator
        parts = zip(self._layout.parts, chunk.offsets, strict=True)
        file_offsets = {part.sender_rank: offset for part, offset in parts}
        buffer = await allocator.acquire(max(chunk.sizes), STORE_PEER, outgoing=True)
        try:
            tree, node = self._find_cached(span)
            req_blocks = pin_pages(tree, node, span)
            rank_chunks = plan.rank_chunks(number, req_blocks)
            req_blocks.release()
            placed = [with_file_offsets(rank_chunk, file_offsets) for rank_chunk in rank_chunks]
            commands = [WriteChunk(share, buffer.offset, tree.tier, str(path)) for share in placed]
            buffer.attach_job(self._context.executor.execute_transfer(commands))
            await buffer.wait_for_job()
        finally:
            allocator.release(buffer)

    def _find_cached(self, span: Span) -> tuple[PrefixTree, PrefixNode]:
        """Return the tier and the node from which a span can be gathered now."""
        key = bytes.fromhex(span.token_hash)
        for tree in self._context.cache.trees:
            node = tree.nodes.get(key)
            if node and (tree.can_resume_at(node) or not span.has_state):
                return tree, node
        raise _Skipped

    def _fail(self, error: Exception) -> None:
        self._counters.store_failures += 1
        self._warn(str(error), unexpected=not isinstance(error, OSError | SpanError))

    def _warn(self, problem: str, unexpected: bool = False) -> None:
        """Log a problem, but seldom, since a full disk fails every write."""
        now = time.monotonic()
        if now - self._warned_at >= _WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            log.warning("Prefixes are not written to the store: %s", problem, exc_info=unexpected)


def _place_chunks(chunks: Sequence[Chunk]) -> tuple[tuple[Chunk, ...], int]:
    """Give chunks their offsets in a file, part after part. Also return where the rows end."""
    offsets: list[list[int]] = [[] for _ in chunks]
    end = HEADER_BYTES
    for part in range(len(chunks[0].sizes)):
        if part:
            end = round_up(end, _RANK_ALIGNMENT)
        for chunk, chunk_offsets in zip(chunks, offsets, strict=True):
            chunk_offsets.append(end)
            end += chunk.sizes[part]
    placed = zip(chunks, offsets, strict=True)
    return tuple(Chunk(chunk.cut, tuple(starts), chunk.sizes) for chunk, starts in placed), end

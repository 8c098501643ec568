"""Finds a prompt in the store, and reads it into a request's pages."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, TypeVar

from ...cache.keys import KeyChain
from ...cache.request_blocks import RequestBlocks
from ...core.aio import first_of, in_daemon_thread, together
from ...core.parallel import ParallelConfig
from ..receiver import receive_span
from ..snapshot.restore import FileReader
from ..snapshot.save import SnapshotContext
from ..span.import_plan import check_entries
from ..span.manifest import SpanError
from ..span.routes import get_routes
from ..span.span import Span
from ..staging.allocator import StagingBuffer
from .folder import StoreFile, StoreFolder, StoreMatch

log = logging.getLogger(__name__)
Value = TypeVar("Value")

STORE_PEER = "store"  # The peer whose staging quota the store uses.
LOOKUP_SECONDS = 2.0
READ_SECONDS = 10.0  # For one chunk.
_MAX_LOOKUPS = 16  # Each has a thread.
_MAX_OPEN_FILES = 4  # Of one request.


class StoreUnavailable(SpanError):
    """The store's disk has not answered in time."""


class _DiskWatch:
    """Sets deadlines on disk jobs. While one of them is overdue, the store counts as hung."""

    def __init__(self) -> None:
        self.hung = asyncio.Event()
        self._overdue: set[asyncio.Future[Any]] = set()

    def watch(self, job: asyncio.Future[Any], seconds: float) -> None:
        """Watch a job to its end, even if whoever started it stops waiting."""
        timer = asyncio.get_running_loop().call_later(seconds, self._on_overdue, job, seconds)
        job.add_done_callback(lambda _: self._on_done(job, timer))

    async def unless_hung(self, work: Awaitable[Value]) -> Value:
        """Do some work, or raise StoreUnavailable as soon as any job is overdue."""

        async def fail_when_hung() -> Any:
            await self.hung.wait()
            raise StoreUnavailable("the store's disk does not answer")

        return await first_of([work, fail_when_hung()])

    def _on_overdue(self, job: asyncio.Future[Any], seconds: float) -> None:
        if job.done():
            return
        if not self._overdue:
            log.warning("The store is not used until it answers, after %g s without", seconds)
        self._overdue.add(job)
        self.hung.set()

    def _on_done(self, job: asyncio.Future[Any], timer: asyncio.TimerHandle) -> None:
        timer.cancel()
        if not job.cancelled():
            job.exception()  # Nobody may be waiting for it any more.
        self._overdue.discard(job)
        if not self._overdue:
            self.hung.clear()


class _WatchedFileReader(FileReader):
    """A ChunkReader of one store file, whose reads have deadlines."""

    peer = STORE_PEER
    disk_watch: _DiskWatch

    async def wait_for_read(self, buffer: StagingBuffer) -> None:
        assert buffer.job
        self.disk_watch.watch(buffer.job, READ_SECONDS)
        await buffer.wait_for_job()


class StoreReader:
    """One worker's reads from a store. Its methods raise SpanError if the store fails."""

    def __init__(self, folder: StoreFolder, context: SnapshotContext) -> None:
        self._folder = folder
        self._context = context
        self._disk_watch = _DiskWatch()
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)

    @property
    def is_hung(self) -> bool:
        return self._disk_watch.hung.is_set()

    async def match(self, chain: KeyChain, after: int) -> StoreMatch:
        """Look a chain up, for a worker that can resume at `after`. The chain must not change."""
        return await self._disk_watch.unless_hung(self._match(chain, after))

    async def read(self, match: StoreMatch, span: Span, req_blocks: RequestBlocks) -> int:
        """Read a span that ends at the match's position, and return its bytes.

        The contract is that of `receive_span`.
        """
        assert span.stop == match.position and match.start <= span.start
        context = self._context
        reads: list[tuple[StoreFile, Span]] = []
        rows_stop = match.state.record.start if match.state else span.stop
        for file, run_stop in match.runs:
            start = max(span.start, file.record.start)
            stop = min(run_stop, rows_stop)
            if start < stop and context.cache.device.full_groups:
                rows = context.span(file.record.key, stop, start)
                reads.append((file, replace(rows, has_state=False)))
        if match.state:
            start = max(span.start, rows_stop)
            state = context.span(match.state.record.key, span.stop, start, span.window_start)
            reads.append((match.state, state))
        return await self._disk_watch.unless_hung(self._read_files(reads, req_blocks))

    async def _match(self, chain: KeyChain, after: int) -> StoreMatch:
        needs_state = self._context.cache.has_stateful_groups
        await self._lookups.acquire()
        job = in_daemon_thread(self._folder.match, chain, after, needs_state)
        job.add_done_callback(lambda _: self._lookups.release())
        self._disk_watch.watch(job, LOOKUP_SECONDS)
        try:
            return await asyncio.shield(job)
        except OSError as error:
            raise SpanError(f"the store cannot be read: {error}") from None

    async def _read_files(
        self, reads: list[tuple[StoreFile, Span]], req_blocks: RequestBlocks
    ) -> int:
        epoch = req_blocks.epoch
        open_files = asyncio.Semaphore(_MAX_OPEN_FILES)

        async def read_file(file: StoreFile, span: Span) -> int:
            async with open_files:
                if req_blocks.epoch != epoch:
                    raise SpanError("the request gave up its pages during the read")
                try:
                    return await self._read_file(file, span, req_blocks)
                except SpanError as error:
                    if req_blocks.epoch == epoch and not self.is_hung:
                        problem = str(error).removeprefix(f"{file.path}: ")
                        await self._remove(file, f"{file.path}: {problem}")
                    raise SpanError(f"reading from the store: {error}") from None

        async with together() as tasks:
            jobs = [tasks.create_task(read_file(file, span)) for file, span in reads]
        return sum(job.result() for job in jobs)

    async def _read_file(self, file: StoreFile, span: Span, req_blocks: RequestBlocks) -> int:
        context = self._context
        layout = file.layout
        num_ranks = layout.tp * layout.pp
        dtypes = check_entries(layout.tensors, context.span(b"", 0))
        single_rank = ParallelConfig(span.groups[0].parallel.num_layers)
        routes = get_routes(span.groups, dtypes, layout.parts, num_ranks, single_rank)
        reader = _WatchedFileReader(
            context, routes, file.record, span, paths=[str(file.path)] * num_ranks
        )
        reader.disk_watch = self._disk_watch
        group_bytes = await receive_span(
            reader=reader,
            span=span,
            req_blocks=req_blocks,
            staging_allocator=context.staging_allocator,
            executor=context.executor,
        )
        return sum(group_bytes.values())

    async def _remove(self, file: StoreFile, problem: str) -> None:
        job = in_daemon_thread(self._folder.remove_unreadable, file, problem)
        self._disk_watch.watch(job, LOOKUP_SECONDS)
        with contextlib.suppress(OSError):
            await asyncio.shield(job)

"""A worker's cache checkpoints on disk. Whatever goes wrong with them, the worker goes on."""

from __future__ import annotations

import asyncio
import logging
import time
from pathlib import Path

from ..core.messages import SaveResult
from ..engine.worker import Worker
from ..transfer.snapshot.directory import WorkerName, find_snapshots, next_generation
from ..transfer.snapshot.restore import restore_snapshots
from ..transfer.snapshot.save import SnapshotContext, SnapshotWriter
from ..transfer.span.manifest import SpanError

log = logging.getLogger(__name__)


class SnapshotManager:
    def __init__(self, name: str, worker: Worker) -> None:
        self._name, self._worker, config = name, worker, worker.config
        self._policy, computed = config.options, config.source.dtype
        # Of all roles, since rows pass between them.
        used = {config.settings.kv_dtype, *self._policy.kv_dtypes}
        roundings = tuple(sorted(used - {"auto", "float32", computed}))
        parts = worker.cache, worker.staging_allocator, worker, config.identity
        self._site = SnapshotContext(*parts, roundings, worker.wake)
        self._turn = asyncio.Lock()
        self._saves: set[asyncio.Task[SaveResult]] = set()

    async def restore(self) -> None:
        if not (folder := self._policy.snapshot_dir):
            return
        began, worker = time.monotonic(), self._worker
        name, workers = (
            WorkerName.parse(self._name),
            set(map(WorkerName.parse, self._policy.worker_names)),
        )
        try:
            found = await asyncio.to_thread(find_snapshots, folder, self._site.model, name, workers)
            tokens = await restore_snapshots(self._site, found, worker.config.max_model_len)
        except Exception as error:
            unforeseen = not isinstance(error, SpanError)
            log.warning("%s: not restored: %s", self._name, error, exc_info=unforeseen)
            return
        if announcing := worker.flush_copies():
            await announcing
        if tokens:
            seconds = time.monotonic() - began
            log.info("%s: restored %d tokens in %.1f s", self._name, tokens, seconds)

    async def save(self) -> SaveResult:
        """Saves take turns. Each goes on to its end, even if its caller goes away."""
        if not (folder := self._policy.snapshot_dir):
            return SaveResult([], 0, 0, "no checkpoint_dir is set")
        self._saves.add(task := asyncio.create_task(self._save(folder)))
        task.add_done_callback(self._saves.discard)
        return await asyncio.shield(task)

    async def close(self) -> None:
        """Give up the saves that are under way."""
        for task in self._saves:
            task.cancel()
        await asyncio.gather(*self._saves, return_exceptions=True)

    async def _save(self, folder: Path) -> SaveResult:
        name, layout = WorkerName.parse(self._name), self._worker.config.parallel
        async with self._turn:
            try:
                generation = await asyncio.to_thread(next_generation, folder, name)
                paths = [folder / file for file in name.file_names(layout, generation)]
                return await SnapshotWriter(self._site, paths, self._policy.snapshot_size).save()
            except Exception as error:
                unforeseen = not isinstance(error, SpanError)
                log.warning("%s: not saved: %s", self._name, error, exc_info=unforeseen)
                return SaveResult([], 0, 0, str(error))

"""Saves a worker's prefix cache to disk as a snapshot, and restores it at start-up."""

from __future__ import annotations

import asyncio
import logging
import time
from pathlib import Path

from ..core.aio import cancel_and_wait
from ..core.messages import SaveResult
from ..engine.worker import Worker
from ..transfer.snapshot.directory import (
    Snapshot,
    WorkerName,
    find_snapshots,
    next_generation,
    remove_snapshot,
)
from ..transfer.snapshot.restore import restore_snapshots
from ..transfer.snapshot.save import SnapshotWriter
from ..transfer.span.manifest import SpanError

log = logging.getLogger(__name__)


class SnapshotManager:
    """One worker's cache snapshots. A failed save or restore is logged, and the worker goes on."""

    def __init__(self, name: str, worker: Worker) -> None:
        config = worker.config
        self._name = name
        self._worker = worker
        self._options = config.options
        self._context = worker.snapshot_context()
        # Restored snapshots of workers that the deployment lacks. The next save replaces them.
        self._inherited: list[Snapshot] = []
        self._save_lock = asyncio.Lock()
        self._save_tasks: set[asyncio.Task[SaveResult]] = set()

    async def restore(self) -> None:
        """Load the snapshots that are assigned to this worker into its prefix cache."""
        folder = self._options.snapshot_dir
        if not folder:
            return
        start_time = time.monotonic()
        name = WorkerName.parse(self._name)
        all_names = {WorkerName.parse(other) for other in self._options.worker_names}
        restored: list[Snapshot] = []
        try:
            snapshots = await asyncio.to_thread(
                find_snapshots, folder, self._context.model, name, all_names
            )
            max_model_len = self._worker.config.max_model_len
            num_tokens = await restore_snapshots(
                self._context, snapshots, max_model_len, on_restored=restored.append
            )
        except Exception as error:
            unexpected = not isinstance(error, SpanError)
            log.warning("%s: not restored: %s", self._name, error, exc_info=unexpected)
            return
        self._inherited = [old for old in restored if old.owner not in {name, *all_names}]
        pending_copies = self._worker.flush_copies()
        if pending_copies:
            await pending_copies
        if num_tokens:
            seconds = time.monotonic() - start_time
            log.info("%s: restored %d tokens in %.1f s", self._name, num_tokens, seconds)

    async def save(self) -> SaveResult:
        """Write a snapshot. Saves run one at a time, and finish even if the caller is cancelled."""
        folder = self._options.snapshot_dir
        if not folder:
            return _failed_save("no checkpoint_dir is set")
        task = asyncio.create_task(self._save(folder))
        self._save_tasks.add(task)
        task.add_done_callback(self._save_tasks.discard)
        return await asyncio.shield(task)

    async def close(self) -> None:
        """Cancel the saves that are in progress."""
        await cancel_and_wait(self._save_tasks)

    async def _save(self, folder: Path) -> SaveResult:
        name = WorkerName.parse(self._name)
        parallel = self._worker.config.parallel
        async with self._save_lock:
            try:
                generation = await asyncio.to_thread(next_generation, folder, name)
                paths = [folder / file for file in name.file_names(parallel, generation)]
                writer = SnapshotWriter(self._context, paths, self._options.snapshot_size)
                result = await writer.save()
            except Exception as error:
                unexpected = not isinstance(error, SpanError)
                log.warning("%s: not saved: %s", self._name, error, exc_info=unexpected)
                return _failed_save(str(error))
            if result.files:
                await asyncio.to_thread(self._remove_inherited)
            return result

    def _remove_inherited(self) -> None:
        while self._inherited:
            try:
                remove_snapshot(self._inherited.pop())
            except SpanError as error:
                log.warning("An earlier snapshot was not removed: %s", error)


def _failed_save(problem: str) -> SaveResult:
    return SaveResult(files=[], tokens=0, bytes=0, problem=problem)

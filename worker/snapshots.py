"""A worker's cache checkpoints on disk. Whatever goes wrong with them, the worker goes on."""

from __future__ import annotations

import asyncio
import logging
import time
from pathlib import Path

from ..core.messages import Saved
from ..engine.worker import Worker
from ..transfer.snapshot.directory import Name, find, next_generation
from ..transfer.snapshot.restore import restore
from ..transfer.snapshot.save import Saver, Site
from ..transfer.span.manifest import SpanError

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, name: str, worker: Worker) -> None:
        self._name, self._worker, blueprint = name, worker, worker.blueprint
        self._policy, computed = blueprint.policy, blueprint.source.dtype
        # Of all roles, since rows pass between them.
        used = {blueprint.settings.kv_dtype, *self._policy.kv_dtypes}
        roundings = tuple(sorted(used - {"auto", "float32", computed}))
        parts = worker.cache, worker.arena, worker, blueprint.identity
        self._site = Site(*parts, roundings, worker.stir)
        self._turn = asyncio.Lock()
        self._saves: set[asyncio.Task[Saved]] = set()

    async def restore(self) -> None:
        if not (folder := self._policy.checkpoint_dir):
            return
        began, worker = time.monotonic(), self._worker
        name, workers = Name.parse(self._name), set(map(Name.parse, self._policy.workers))
        try:
            found = await asyncio.to_thread(find, folder, self._site.model, name, workers)
            tokens = await restore(self._site, found, worker.blueprint.max_model_len)
        except Exception as error:
            unforeseen = not isinstance(error, SpanError)
            log.warning("%s: not restored: %s", self._name, error, exc_info=unforeseen)
            return
        if announcing := worker.flush():
            await announcing
        if tokens:
            seconds = time.monotonic() - began
            log.info("%s: restored %d tokens in %.1f s", self._name, tokens, seconds)

    async def save(self) -> Saved:
        """Saves take turns. Each goes on to its end, even if its caller goes away."""
        if not (folder := self._policy.checkpoint_dir):
            return Saved([], 0, 0, "no checkpoint_dir is set")
        self._saves.add(task := asyncio.create_task(self._save(folder)))
        task.add_done_callback(self._saves.discard)
        return await asyncio.shield(task)

    async def close(self) -> None:
        """Give up the saves that are under way."""
        for task in self._saves:
            task.cancel()
        await asyncio.gather(*self._saves, return_exceptions=True)

    async def _save(self, folder: Path) -> Saved:
        name, layout = Name.parse(self._name), self._worker.blueprint.layout
        async with self._turn:
            try:
                generation = await asyncio.to_thread(next_generation, folder, name)
                paths = [folder / file for file in name.files(layout, generation)]
                return await Saver(self._site, paths, self._policy.checkpoint_size).save()
            except Exception as error:
                unforeseen = not isinstance(error, SpanError)
                log.warning("%s: not saved: %s", self._name, error, exc_info=unforeseen)
                return Saved([], 0, 0, str(error))

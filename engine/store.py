"""A worker's use of the store, which is the tier of its prefix cache below the host."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace

from ..cache.keys import UNIT, KeyChain, TokenChain
from ..core.messages import Counters
from ..transfer.snapshot.save import SnapshotContext
from ..transfer.store.folder import StoreFolder, name_namespace
from ..transfer.store.reader import StoreReader
from ..transfer.store.writer import StoreWriter
from .config import WorkerConfig
from .rate import RateMeter

_FLUSH_SECONDS = 3.0
# A speed that keeps the worker from reading would never be measured again, so it is forgotten.
_RATE_SECONDS = 60.0


class WorkerStore:
    """One worker's reader and writer of a store, and the speed that it has measured."""

    def __init__(self, config: WorkerConfig, context: SnapshotContext, counters: Counters) -> None:
        options = config.options
        assert options.store.dir
        # Prefix keys name only a sample of the weights. And rows that were rounded, or that came
        # from a producer, must reach only deployments that have accepted the same.
        namespace = name_namespace(
            [config.identity, context.roundings, options.batch_invariant, options.producer_token]
        )
        self.folder = StoreFolder(options.store.dir, options.store.size, namespace)
        context = replace(context, model=namespace)
        self.reader = StoreReader(self.folder, context)
        self.writer = StoreWriter(self.folder, context, counters)
        self._counters = counters
        self._needs_state = context.cache.has_stateful_groups
        self._read_rate = RateMeter()
        self._measured_at = 0.0

    @property
    def bytes_per_second(self) -> float | None:
        """The speed of recent reads, or None if there were none."""
        if time.monotonic() - self._measured_at > _RATE_SECONDS:
            self._read_rate = RateMeter()
        return self._read_rate.per_second

    def record_read(self, num_bytes: int, seconds: float) -> None:
        self._counters.store_read_bytes += num_bytes
        self._read_rate.add(num_bytes, seconds)
        self._measured_at = time.monotonic()

    def write_behind(self, chain: KeyChain, stops: Sequence[int]) -> None:
        """Queue the prefix of a request that is ending. The cache can resume it at `stops`."""
        assert isinstance(chain, TokenChain)
        if stops and stops[-1] >= UNIT:
            self.writer.add(chain.frozen_prefix(stops[-1]), stops if self._needs_state else [])

    async def flush(self) -> None:
        """Give the queued writes a few seconds to finish, before the worker stops."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self.writer.idle.wait()

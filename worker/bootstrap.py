"""How a worker's ranks, each in its own process, find one another. Nothing here needs Ray."""

from __future__ import annotations

import asyncio

from torch import distributed

from ..engine.config import WorkerConfig
from ..engine.executor.executor import Executor, run_follower
from ..engine.executor.rank import Rank
from ..engine.worker import Worker

_CREW = "crew address"


async def start_driver(
    config: WorkerConfig, rank: Rank, store: distributed.Store, secret: str, host: str = "127.0.0.1"
) -> Worker:
    """On rank 0: wait for the other ranks, and return the worker that commands them all."""
    executor = Executor(rank)
    if config.parallel.world_size > 1:
        store.set(_CREW, f"{host} {await executor.listen(host, secret)}")
        await executor.assembled.wait()
    return Worker(config, executor)


async def start_follower(rank: Rank, store: distributed.Store, secret: str) -> None:
    """On any other rank: obey rank 0 until it goes away."""
    while not store.check([_CREW]):  # rank 0 may still be loading
        await asyncio.sleep(0.05)
    host, port = store.get(_CREW).decode().split()
    await run_follower(rank, host, int(port), secret)

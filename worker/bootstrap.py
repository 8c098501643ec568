"""Connects a worker's ranks, each in its own process, through a torch distributed store."""

from __future__ import annotations

import asyncio

from torch import distributed

from ..engine.config import WorkerConfig
from ..engine.executor.executor import Executor, run_follower
from ..engine.executor.rank import Rank
from ..engine.worker import Worker

_DRIVER_ADDRESS_KEY = "driver address"


async def start_driver(
    config: WorkerConfig, rank: Rank, store: distributed.Store, secret: str, host: str = "127.0.0.1"
) -> Worker:
    """On rank 0, wait for the other ranks to connect, and return the worker that drives them."""
    executor = Executor(rank)
    if config.parallel.world_size > 1:
        port = await executor.listen(host, secret)
        store.set(_DRIVER_ADDRESS_KEY, f"{host} {port}")
        await executor.assembled.wait()
    return Worker(config, executor)


async def start_follower(rank: Rank, store: distributed.Store, secret: str) -> None:
    """On any other rank, connect to rank 0 and execute its commands until it goes away."""
    while not store.check([_DRIVER_ADDRESS_KEY]):  # rank 0 may still be loading
        await asyncio.sleep(0.05)
    host, port = store.get(_DRIVER_ADDRESS_KEY).decode().split()
    await run_follower(rank, host, int(port), secret)

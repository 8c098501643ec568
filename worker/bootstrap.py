"""How a worker's ranks, each in its own process, find one another. Nothing here needs Ray."""

from __future__ import annotations

import asyncio

from torch import distributed

from ..engine.config import Blueprint
from ..engine.executor.executor import Crew, follow
from ..engine.executor.rank import Rank
from ..engine.worker import Worker

_CREW = "crew address"


async def lead(
    blueprint: Blueprint, rank: Rank, store: distributed.Store, secret: str, host: str = "127.0.0.1"
) -> Worker:
    """On rank 0: wait for the other ranks, and return the worker that commands them all."""
    crew = Crew(rank)
    if blueprint.layout.ranks > 1:
        store.set(_CREW, f"{host} {await crew.listen(host, secret)}")
        await crew.assembled.wait()
    return Worker(blueprint, crew)


async def obey(rank: Rank, store: distributed.Store, secret: str) -> None:
    """On any other rank: obey rank 0 until it goes away."""
    while not store.check([_CREW]):  # rank 0 may still be loading
        await asyncio.sleep(0.05)
    host, port = store.get(_CREW).decode().split()
    await follow(rank, host, int(port), secret)

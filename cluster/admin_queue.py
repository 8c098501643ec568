"""How an operator's orders get from the router to the supervisor, which comes to fetch them."""

from __future__ import annotations

import asyncio
import itertools
from typing import Any, NamedTuple

from ..core.messages import Role


class AdminCall(NamedTuple):
    number: int
    method: str  # of ClusterAdmin
    arguments: tuple[Any, ...]


class AdminQueue:
    """The router's ClusterAdmin. Use it on one event loop."""

    def __init__(self) -> None:
        self._orders: asyncio.Queue[AdminCall] = asyncio.Queue()
        self._outcomes: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    async def scale(self, role: Role, replicas: int) -> None:
        await self._order("scale", role, replicas)

    async def switch(self, name: str, role: Role) -> str:
        return await self._order("switch", name, role)

    async def stop_worker(self, name: str) -> None:
        await self._order("stop_worker", name)

    async def next(self, seconds: float) -> AdminCall | None:
        try:
            async with asyncio.timeout(seconds):
                return await self._orders.get()
        except TimeoutError:
            return None

    async def answer(self, number: int, outcome: Any) -> None:
        """`outcome` is what the order returns, or the exception that it raises."""
        if not (future := self._outcomes.pop(number)).done():
            future.set_result(outcome)

    async def _order(self, method: str, *arguments: Any) -> Any:
        order = AdminCall(next(self._numbers), method, arguments)
        self._outcomes[order.number] = future = asyncio.get_running_loop().create_future()
        self._orders.put_nowait(order)
        if isinstance(outcome := await future, Exception):
            raise outcome
        return outcome

"""Carries admin calls from the router to the supervisor.

The supervisor is not an actor, so the router cannot call it. The supervisor polls this queue
instead, and sends back each call's result.
"""

from __future__ import annotations

import asyncio
import itertools
from typing import Any, NamedTuple

from ..core.messages import Role


class AdminCall(NamedTuple):
    """A call to one of the `ClusterAdmin` methods, which the supervisor implements."""

    id: int
    method: str
    arguments: tuple[Any, ...]


class AdminQueue:
    """The `ClusterAdmin` that the router calls. Use it from a single event loop."""

    def __init__(self) -> None:
        self._calls: asyncio.Queue[AdminCall] = asyncio.Queue()
        self._results: dict[int, asyncio.Future[Any]] = {}
        self._call_ids = itertools.count()

    async def drain(self, name: str, seconds: float) -> int:
        return await self._call("drain", name, seconds)

    async def restore(self, name: str) -> None:
        await self._call("restore", name)

    async def scale(self, role: Role, replicas: int) -> list[str]:
        return await self._call("scale", role, replicas)

    async def switch(self, name: str, role: Role) -> str:
        return await self._call("switch", name, role)

    async def stop_worker(self, name: str) -> None:
        await self._call("stop_worker", name)

    async def next_call(self, timeout: float) -> AdminCall | None:
        try:
            async with asyncio.timeout(timeout):
                return await self._calls.get()
        except TimeoutError:
            return None

    async def complete(self, call_id: int, result: Any) -> None:
        """Finish a call. If `result` is an exception, the call raises it."""
        future = self._results.pop(call_id)
        if not future.done():
            future.set_result(result)

    async def _call(self, method: str, *arguments: Any) -> Any:
        call = AdminCall(next(self._call_ids), method, arguments)
        future = asyncio.get_running_loop().create_future()
        self._results[call.id] = future
        self._calls.put_nowait(call)
        result = await future
        if isinstance(result, Exception):
            raise result
        return result

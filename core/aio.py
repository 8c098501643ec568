"""Waiting: for several jobs, and before starting a process again."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")

_FIRST_SECONDS, _LONGEST_SECONDS = 0.5, 60.0
_SETTLED_SECONDS = 60  # a process that has served this long starts afresh


class Backoff:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._next = clock, _FIRST_SECONDS
        self._serving_since: float | None = None

    def record_serving(self) -> None:
        self._serving_since = self._clock()

    def record_failure(self) -> float:
        """The seconds to wait now."""
        since, self._serving_since = self._serving_since, None
        if since is not None and self._clock() - since >= _SETTLED_SECONDS:
            self._next = _FIRST_SECONDS
        seconds, self._next = self._next, min(2 * self._next, _LONGEST_SECONDS)
        return seconds


async def first_of(jobs: Iterable[Awaitable[Value]]) -> Value:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_and_wait(tasks)


async def all_of(jobs: Iterable[Awaitable[Value]]) -> list[Value]:
    """Every result. The first failure is raised at once, and the other jobs are cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def when_all(jobs: Sequence[asyncio.Future[Any]]) -> asyncio.Future[None]:
    """Ends with the first error, if any, but only when no job can touch its buffer any more."""

    async def wait() -> None:
        for result in await asyncio.gather(*jobs, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    return asyncio.ensure_future(wait())


@contextlib.asynccontextmanager
async def together() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first error as it is."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None

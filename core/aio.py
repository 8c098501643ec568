"""Helpers for waiting on several asyncio jobs, and the back-off between restarts."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")

_MIN_DELAY_SECONDS = 0.5
_MAX_DELAY_SECONDS = 60.0
_RESET_AFTER_SECONDS = 60


class Backoff:
    """The delay before restarting a process, which doubles with each failure.

    The delay goes back to its minimum once the process has served for a minute.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._next_delay = _MIN_DELAY_SECONDS
        self._serving_since: float | None = None

    def record_serving(self) -> None:
        self._serving_since = self._clock()

    def record_failure(self) -> float:
        """Return how many seconds to wait before the restart."""
        serving_since = self._serving_since
        self._serving_since = None
        if serving_since is not None and self._clock() - serving_since >= _RESET_AFTER_SECONDS:
            self._next_delay = _MIN_DELAY_SECONDS
        delay = self._next_delay
        self._next_delay = min(2 * delay, _MAX_DELAY_SECONDS)
        return delay


async def first_of(jobs: Iterable[Awaitable[Value]]) -> Value:
    """Return the result of the first job to end, or raise its error. The others are cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_and_wait(tasks)


async def all_of(jobs: Iterable[Awaitable[Value]]) -> list[Value]:
    """Return every job's result. The first error is raised at once, and cancels the other jobs."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel the tasks and wait until they have ended, ignoring their errors."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def when_all(jobs: Sequence[asyncio.Future[Any]]) -> asyncio.Future[list[Any]]:
    """Return a future that ends once every job has ended, with the results or the first error.

    Unlike `all_of`, it waits out the other jobs after an error, since they may still be using a
    buffer that the caller will free.
    """

    async def wait() -> list[Any]:
        results = await asyncio.gather(*jobs, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    return asyncio.ensure_future(wait())


def in_daemon_thread(job: Callable[..., Value], *arguments: Any) -> asyncio.Future[Value]:
    """Run a job that may never return, such as a read from a hung disk, on a thread of its own.

    With `asyncio.to_thread`, it would use up a pool that others share, and keep the process from
    exiting. The caller must bound the number of such jobs.
    """
    future: concurrent.futures.Future[Value] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(job(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="kvspan-disk", daemon=True).start()
    return asyncio.wrap_future(future)


@contextlib.asynccontextmanager
async def together() -> AsyncIterator[asyncio.TaskGroup]:
    """Open a task group that raises its first error directly, not in an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None

"""The supervisor's background tasks."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..core.aio import cancel_and_wait
from ..core.errors import ConfigError, DeploymentError

EXPECTED_ERRORS = (ConfigError, DeploymentError)  # any other exception is a bug in kvspan

_Value = TypeVar("_Value")


class BackgroundTasks:
    """Tasks from which no exception may escape. One that does ends the deployment."""

    def __init__(self) -> None:
        self.fatal_error: asyncio.Future[None] = asyncio.Future()
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, _Value]) -> asyncio.Task[_Value]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def cancel_all(self) -> None:
        while self._tasks:
            await cancel_and_wait(self._tasks)
            self._tasks = {task for task in self._tasks if not task.done()}

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            return
        error = task.exception()
        if error and not self.fatal_error.done():
            self.fatal_error.set_exception(error)

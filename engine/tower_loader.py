"""Loads a worker's vision tower on a thread, while the worker goes on with other requests."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from ..core.errors import ConfigError
from ..models.vision_tower import VisionTower
from .scheduler.request import Request, RequestStatus

log = logging.getLogger(__name__)


class TowerLoader:
    """Holds back the requests that need the tower until it is loaded.

    If it cannot be loaded, those requests fail, and the next one tries again.
    """

    def __init__(
        self,
        tower: VisionTower,
        wake: Callable[[], None],
        fail: Callable[[Request, str], None],
    ) -> None:
        self._tower = tower
        self._wake = wake
        self._fail = fail
        self._waiting: set[Request] = set()
        self._task: asyncio.Task[None] | None = None

    def require(self, request: Request) -> bool:
        """Return whether the tower is loaded. If not, the worker is woken once it is."""
        if self._tower.is_loaded:
            return True
        self._waiting.add(request)
        self.load()
        return False

    def load(self) -> asyncio.Task[None]:
        """Start to load the tower, unless that has begun."""
        if self._task is None:
            self._task = asyncio.create_task(self._load())
        return self._task

    async def _load(self) -> None:
        try:
            await asyncio.to_thread(self._tower.load)
        except Exception as error:
            message = f"the vision tower cannot be loaded: {error}"
            log.warning("%s", message, exc_info=not isinstance(error, ConfigError))
            self._task = None
            for request in self._waiting:
                if request.status is RequestStatus.WAITING:
                    self._fail(request, message)
        self._waiting.clear()
        self._wake()

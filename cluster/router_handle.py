"""The router as the supervisor sees it: an actor that is started again, on the same ports."""

from __future__ import annotations

import asyncio
from typing import Any

from ..core.errors import DeploymentError
from ..router.intake.defaults import ServedModel
from .actors import RouterActor
from .admin_queue import AdminCall
from .replica import DeploymentContext
from .runtime.nodes import await_actor, kill_actor, start_actor_on_node

_CALLS_AT_ONCE = 1000
_START_SECONDS = 300
_NEWS_SECONDS = 1


class RouterHandle:
    """It runs on this process's own node, so that its address is known beforehand."""

    def __init__(self, site: DeploymentContext, model: ServedModel) -> None:
        self.settings = site.settings.router  # with the ports that it got, once it has started
        self._site, self._model = site, model
        self._actor: Any = None
        self.listening = asyncio.Event()

    async def start(self) -> None:
        self._actor = start_actor_on_node(self._site.home.id, RouterActor, calls=_CALLS_AT_ONCE)
        call = self._actor.start.remote(self._model, self.settings, self._site.secret)
        http, grpc = await await_actor(call, "the router", _START_SECONDS)
        self.settings = self.settings.model_copy(update={"http_port": http, "grpc_port": grpc})
        self.listening.set()

    async def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """One of RouterServer's methods."""
        if not self.listening.is_set():
            raise DeploymentError("the router is starting again")
        return await await_actor(self._actor.call.remote(method, *arguments), "the router", seconds)

    async def news(self) -> tuple[AdminCall | None, dict[str, float]]:
        """Raises if the router is dead or frozen."""
        seconds = _NEWS_SECONDS + self._site.settings.cluster.restart_seconds
        return await await_actor(self._actor.news.remote(_NEWS_SECONDS), "the router", seconds)

    def answerer(self, order: AdminCall) -> Any:
        """Takes the order's outcome to the router that gave it, and to no later one."""
        actor = self._actor
        return lambda outcome: actor.answer.remote(order.number, outcome)

    def end(self) -> None:
        self.listening.clear()
        if self._actor is not None:
            kill_actor(self._actor)
            self._actor = None

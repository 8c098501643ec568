"""The supervisor's handle on the router's actor."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from typing import Any

from ..core.errors import DeploymentError
from ..router.intake.defaults import ServedModel
from .actors import RouterActor
from .admin_queue import AdminCall
from .context import DeploymentContext
from .runtime.nodes import await_actor, kill_actor, start_actor_on_node

_ACTOR_NAME = "the router"
_MAX_CONCURRENCY = 1000
_START_SECONDS = 300
_POLL_SECONDS = 1


class RouterHandle:
    """Starts, calls and kills the router. A restarted router listens on the same ports.

    The router runs on the supervisor's node, so that its address is known in advance.
    """

    def __init__(self, context: DeploymentContext, model: ServedModel) -> None:
        self.settings = context.settings.router  # holds the actual ports after the first start
        self.listening = asyncio.Event()
        self._context = context
        self._model = model
        self._actor: Any = None

    async def start(self) -> None:
        self._actor = start_actor_on_node(
            self._context.local_node.id, RouterActor, max_concurrency=_MAX_CONCURRENCY
        )
        call = self._actor.start.remote(self._model, self.settings, self._context.secret)
        http_port, grpc_port = await await_actor(call, _ACTOR_NAME, _START_SECONDS)
        ports = {"http_port": http_port, "grpc_port": grpc_port}
        self.settings = self.settings.model_copy(update=ports)
        self.listening.set()

    async def set_max_model_len(self, length: int) -> None:
        """Replace a router that has no workers yet, unless it has this limit already."""
        if length == self._model.max_model_len:
            return
        self._model = dataclasses.replace(self._model, max_model_len=length)
        await self.call("stop", timeout=_START_SECONDS)  # which frees its ports
        self.kill()
        await self.start()

    async def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Call one of `RouterServer`'s async methods."""
        if not self.listening.is_set():
            raise DeploymentError("the router is starting again")
        return await await_actor(self._actor.call.remote(method, *arguments), _ACTOR_NAME, timeout)

    async def poll(self) -> tuple[AdminCall | None, dict[str, float]]:
        """Call `RouterActor.poll`. Raises a DeploymentError if the router is dead or frozen."""
        timeout = _POLL_SECONDS + self._context.settings.cluster.restart_seconds
        return await await_actor(self._actor.poll.remote(_POLL_SECONDS), _ACTOR_NAME, timeout)

    def make_reply_callback(self, call: AdminCall) -> Callable[[Any], object]:
        """Return a function that sends a call's result to this router, and never to a later one."""
        actor = self._actor
        return lambda result: actor.complete_admin_call.remote(call.id, result)

    def kill(self) -> None:
        self.listening.clear()
        if self._actor is not None:
            kill_actor(self._actor)
            self._actor = None

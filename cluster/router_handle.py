"""The supervisor's handle on one life of a router's actor."""

from __future__ import annotations

from typing import Any

from ..core.addresses import bracket_host
from ..core.errors import DeploymentError
from ..router.intake.defaults import ServedModel
from .actors import RouterActor
from .admin_queue import AdminCall
from .context import DeploymentContext
from .runtime.nodes import await_actor, kill_actor, start_actor_on_node
from .runtime.placement import ClusterNode

START_SECONDS = 300

_MAX_CONCURRENCY = 1000
_POLL_SECONDS = 1


class RouterLost(DeploymentError):
    """A call has failed because of the router, and not because of what it was asked to do."""


class RouterHandle:
    """Starts, calls and kills a router. A restart makes a new handle."""

    def __init__(self, context: DeploymentContext, replica: int, node: ClusterNode) -> None:
        self.replica = replica
        self.node = node
        self.name = f"router {replica}" if context.settings.router.replicas > 1 else "the router"
        self.address = ""  # at which the other routers reach it
        self.is_listening = False
        # The workers that it has lost, with the seconds for which each has been silent.
        self.silent_workers: dict[str, float] = {}
        self._context = context
        self._actor = start_actor_on_node(node.id, RouterActor, max_concurrency=_MAX_CONCURRENCY)

    async def load(self, model: ServedModel) -> None:
        """Build the router, which then takes calls, but does not listen for clients yet."""
        context = self._context
        settings = context.settings.router
        call = self._actor.load.remote(
            model, settings, context.secret, self.replica, self.node.name
        )
        await await_actor(call, self.name, START_SECONDS)
        if settings.replicas > 1:
            host = bracket_host(self.node.address)
            self.address = await self.call("open_to_siblings", host, timeout=START_SECONDS)

    async def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Call one of `RouterServer`'s async methods.

        Raises ConfigError if the router refuses, and DeploymentError if it cannot reach a worker.
        """
        call = self._actor.call.remote(method, *arguments)
        try:
            result = await await_actor(call, self.name, timeout)
        except DeploymentError as error:
            raise RouterLost(str(error)) from None
        if isinstance(result, ConnectionError):
            raise DeploymentError(f"{self.name}: {result}")
        return result

    async def poll(self) -> AdminCall | None:
        """Wait briefly for an admin call. Raises DeploymentError if it is dead or frozen."""
        timeout = _POLL_SECONDS + self._context.settings.cluster.restart_seconds
        call = self._actor.poll.remote(_POLL_SECONDS)
        admin_call, self.silent_workers = await await_actor(call, self.name, timeout)
        return admin_call

    def reply(self, call: AdminCall, result: Any) -> None:
        self._actor.complete_admin_call.remote(call.id, result)

    def kill(self) -> None:
        self.is_listening = False
        kill_actor(self._actor)

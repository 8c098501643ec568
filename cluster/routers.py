"""A deployment's routers: starting them, telling all of them of a change, and restarting them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from ..core.aio import Backoff, all_of
from ..core.errors import ConfigError, DeploymentError
from ..router.intake.defaults import ServedModel
from .admin_queue import AdminCall
from .context import DeploymentContext
from .replica import Replica
from .router_handle import START_SECONDS, RouterHandle, RouterLost
from .runtime.nodes import list_nodes, split_by_reachability
from .runtime.placement import ClusterNode, matches_labels
from .tasks import EXPECTED_ERRORS, BackgroundTasks

log = logging.getLogger(__name__)

_CALL_SECONDS = 10
_ATTACH_SECONDS = 10  # for which a new router waits for its workers, while others serve


class Members(Protocol):
    """The workers that every router must know."""

    @property
    def replicas(self) -> list[Replica]: ...


class RouterPool:
    """The routers of a deployment. The first runs on the supervisor's node, whose address is known.

    A restarted router listens on the same ports, and is given the workers and their drain state.
    """

    def __init__(self, context: DeploymentContext, tasks: BackgroundTasks) -> None:
        settings = context.settings.router
        self.ports = (settings.http_port, settings.grpc_port)  # the actual ones, after `start`
        self._context = context
        self._tasks = tasks
        self._model: ServedModel
        self._handles: list[RouterHandle] = []  # every live actor
        self._loaded: list[RouterHandle] = []  # those that take calls, the oldest first
        self._listen_lock = asyncio.Lock()
        self._drained_producers: set[str] = set()  # their addresses

    async def start(self, model: ServedModel) -> None:
        """Start the routers. Only the first listens, so that /health answers for all."""
        self._model = model
        replicas = range(self._context.settings.router.replicas)
        routers = [await self._create(replica) for replica in replicas]
        await all_of(router.load(model) for router in routers)
        self._loaded = routers
        await self._introduce()
        await self._listen(routers[0])

    async def set_max_model_len(self, length: int) -> None:
        """Replace the routers, which have no workers yet, unless they have this limit already."""
        if length != self._model.max_model_len:
            await self.call_all("stop", timeout=START_SECONDS)  # which frees the ports
            self.kill()
            await self.start(dataclasses.replace(self._model, max_model_len=length))

    async def serve(
        self, members: Members, on_admin_call: Callable[[RouterHandle, AdminCall], object]
    ) -> None:
        """Give the routers their first workers, and keep them running from now on."""
        first, *others = self._loaded
        peers = [replica.peer for replica in members.replicas]
        await all_of(router.call("attach", peers) for router in others)
        await first.call("attach", peers)
        await all_of(self._listen(router) for router in others)
        for router in self._loaded:
            self._tasks.spawn(self._keep_running(router, members, on_admin_call))

    async def attach(self, replica: Replica) -> None:
        """Give a worker to every router. Raises DeploymentError if one cannot reach it."""
        # A router goes on attaching if this is cancelled, and must then be told of any change.
        await all_of(asyncio.shield(self._attach_to(router, replica)) for router in self._loaded)

    async def call_one(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Call the oldest router that answers."""
        for router in [router for router in self._loaded if router.is_listening]:
            with contextlib.suppress(RouterLost):
                return await router.call(method, *arguments, timeout=timeout)
        raise RouterLost("no router is running")

    async def call_all(
        self, method: str, *arguments: Any, timeout: float | None = None
    ) -> list[Any]:
        """Call every router, and return each one's result, or its error if it was lost or refused.

        A router refuses a call about a worker that it has yet to attach, and learns the worker's
        state when it does.
        """

        async def call(router: RouterHandle) -> Any:
            try:
                return await router.call(method, *arguments, timeout=timeout)
            except (RouterLost, ConfigError) as error:
                return error

        return await all_of(call(router) for router in self._loaded)

    async def record_drained_producers(self) -> None:
        """Note which producers are drained now, for the routers that start later."""
        with contextlib.suppress(RouterLost):
            self._drained_producers = await self.call_one("list_drained_producers")

    def silent_seconds(self, name: str) -> float:
        """Return for how long no router has heard from a worker, or 0 if one still does."""
        routers = [router for router in self._loaded if router.is_listening]
        return min((router.silent_workers.get(name, 0) for router in routers), default=0)

    def kill(self) -> None:
        for router in list(self._handles):
            self._kill(router)

    async def _create(self, replica: int) -> RouterHandle:
        router = RouterHandle(self._context, replica, await self._choose_node(replica))
        self._handles.append(router)
        return router

    async def _choose_node(self, replica: int) -> ClusterNode:
        labels = self._context.settings.router.node_labels
        if replica == 0 or not labels:
            return self._context.local_node
        nodes, _ = await split_by_reachability(await asyncio.to_thread(list_nodes))
        nodes = [node for node in nodes if matches_labels(node, labels)]
        if not nodes:
            raise ConfigError("router.node_labels: no node that is within reach has these labels")
        num_routers = Counter(router.node.id for router in self._handles)
        return min(nodes, key=lambda node: num_routers[node.id])

    async def _listen(self, router: RouterHandle) -> None:
        async with self._listen_lock:
            joins_others = any(
                other.is_listening and other.node.id == router.node.id for other in self._loaded
            )
            self.ports = await router.call("start", self.ports, joins_others, timeout=START_SECONDS)
            router.is_listening = True

    async def _introduce(self) -> None:
        """Tell each router where the others are."""
        if self._context.settings.router.replicas > 1:
            addresses = {router.replica: router.address for router in self._loaded}
            await self.call_all("set_siblings", addresses, timeout=_CALL_SECONDS)

    def _kill(self, router: RouterHandle) -> None:
        router.kill()
        self._handles.remove(router)
        if router in self._loaded:
            self._loaded.remove(router)

    async def _keep_running(
        self,
        first_life: RouterHandle,
        members: Members,
        on_admin_call: Callable[[RouterHandle, AdminCall], object],
    ) -> NoReturn:
        """Poll a router, and restart it whenever it fails."""
        router: RouterHandle | None = first_life
        backoff = Backoff()
        while True:
            try:
                if router is None:
                    router = await self._create(first_life.replica)
                    await self._rejoin(router, members)
                backoff.record_serving()
                while True:
                    admin_call = await router.poll()
                    if admin_call:
                        on_admin_call(router, admin_call)
                    for replica in members.replicas:
                        replica.report_silence(self.silent_seconds(replica.name))
            except EXPECTED_ERRORS as error:
                if router:
                    self._kill(router)
                    router = None
                delay = backoff.record_failure()
                log.error("%s. Starting %s again in %g s", error, first_life.name, delay)
                await self._introduce()
                await asyncio.sleep(delay)

    async def _rejoin(self, router: RouterHandle, members: Members) -> None:
        await router.load(self._model)
        self._loaded.append(router)
        # One task for each worker, so that an unreachable one delays no other.
        attaching = [self._tasks.spawn(self._reattach(router, each)) for each in members.replicas]
        if attaching and any(other.is_listening for other in self._loaded):
            await asyncio.wait(attaching, timeout=_ATTACH_SECONDS)
        await self._introduce()
        await router.call("set_drained_producers", self._drained_producers, timeout=_CALL_SECONDS)
        await self._listen(router)
        log.info("%s listens again", router.name.capitalize())

    async def _reattach(self, router: RouterHandle, replica: Replica) -> None:
        """Attach a worker to a restarted router, and restart the worker if that fails."""
        peer = replica.peer
        try:
            if replica.serving:
                await self._attach_to(router, replica)
        except DeploymentError as error:
            if replica.peer == peer:
                replica.mark_failed(str(error))

    async def _attach_to(self, router: RouterHandle, replica: Replica) -> None:
        peer = replica.peer
        was_drained = replica.drained
        with contextlib.suppress(RouterLost, ConfigError):
            await router.call("attach", [peer], [peer.name] if was_drained else [])
            # While it was connecting, the router ignored whatever it was told of this worker.
            if replica.is_removed:
                await router.call("detach", peer.name)
            elif not replica.serving or replica.peer != peer:
                await router.call("abandon", peer)
            elif replica.drained and not was_drained:
                await router.call("drain", peer.name, _CALL_SECONDS, True)
            elif was_drained and not replica.drained:
                await router.call("restore", peer.name)

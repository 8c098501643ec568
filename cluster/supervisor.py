"""Starts the router and the workers, restarts whatever fails, and carries out admin calls.

The supervisor holds no request state. However its process ends, Ray kills all of its actors.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from ..core.aio import Backoff, all_of, cancel_and_wait
from ..core.errors import ConfigError, DeploymentError
from ..core.messages import Role, SaveResult
from ..core.settings import Settings
from .admin_queue import AdminCall
from .configs import RoleConfigs
from .context import DeploymentContext
from .replica import Replica
from .router_handle import RouterHandle
from .runtime.connection import stop_grace_seconds
from .runtime.placement import placement_order

log = logging.getLogger(__name__)

_EXPECTED_ERRORS = (ConfigError, DeploymentError)  # any other exception is a bug in kvspan
_CLOSE_SECONDS = 10
_SAVE_SECONDS = 600
_ABORT_SECONDS = 2  # the part of a Ray job's grace period that is kept for ending requests cleanly


class Supervisor:
    """The owner of a deployment's router and workers. Create and use it on one event loop.

    `scale`, `switch`, `stop_worker` and `set_drained` implement the router's `ClusterAdmin`.
    """

    def __init__(self, settings: Settings, configs: RoleConfigs) -> None:
        self._settings = settings
        self._configs = configs
        self._context = DeploymentContext(settings, secret=secrets.token_hex(32))
        self.router = RouterHandle(self._context, configs.served_model())
        self._replicas: dict[str, Replica] = {}
        self._restart_tasks: dict[str, asyncio.Task[None]] = {}  # for each worker that has started
        self._tasks: set[asyncio.Task[None]] = set()
        self._admin_lock = asyncio.Lock()
        self._fatal_error: asyncio.Future[None] = asyncio.Future()  # set when any task raises
        self._serving = False

    async def start(self) -> None:
        """Start everything. A failure here is final, since these settings have never worked."""
        self._spawn(self._start_all())
        await asyncio.wait([*self._tasks])
        if self._fatal_error.done():
            await self._fatal_error

    async def watch(self) -> None:
        """Wait until the supervisor itself fails, and raise that error."""
        await asyncio.shield(self._fatal_error)

    async def stop(self) -> None:
        """Finish or abort the requests in flight, save cache snapshots, and kill the actors."""
        await cancel_and_wait(self._tasks)
        try:
            if self._serving:
                await self._shut_down_router()
        finally:
            self.router.kill()
            await all_of(replica.kill() for replica in self._replicas.values())
            await self._context.close()

    async def scale(self, role: Role, replicas: int) -> None:
        min_replicas = 1 if role == "decode" else 0
        if replicas < min_replicas:
            raise ConfigError(f"{role} needs at least {min_replicas} replicas, not {replicas}")
        current = self._replicas_of(role)
        if replicas > len(current):
            await self._add_replicas({role: replicas - len(current)})
            return
        # Stop workers that are down first, and then those with the highest numbers.
        current.sort(key=lambda replica: (replica.serving, -replica.peer.replica))
        for replica in current[: len(current) - replicas]:
            await self.stop_worker(replica.name)

    async def switch(self, name: str, role: Role) -> str:
        """Give a worker another role, and return its new name.

        Its ranks are restarted, because the roles may have different parallel layouts.
        """
        old_role = self._get_replica(name).peer.role
        if old_role == role:
            return name
        await self._configs.add_role(role)  # fail now if the new role cannot work
        await self.stop_worker(name)
        try:
            (replica,) = await self._add_replicas({role: 1})
        except _EXPECTED_ERRORS as error:
            (fallback,) = await self._create_replicas({old_role: 1})
            self._restart_tasks[fallback.name] = self._spawn(self._keep_running(fallback))
            raise type(error)(f"{error}; it is starting again as {fallback.name}") from None
        return replica.name

    async def stop_worker(self, name: str) -> None:
        replica = self._get_replica(name)
        if self._replicas_of("decode") == [replica]:
            raise ConfigError(f"{name} is the last decode worker; add another first")
        if replica.serving:
            await self.router.call("drain", name)
        await self._remove_replicas([replica])
        log.info("%s has been stopped", name)

    async def set_drained(self, name: str, drained: bool) -> None:
        self._get_replica(name).drained = drained

    async def _start_all(self) -> None:
        counts: dict[Role, int] = {
            role: role_settings.replicas for role, role_settings in self._settings.roles.items()
        }
        replicas = await self._create_replicas(counts)
        await all_of([self.router.start(), self._start_replicas(replicas)])
        self._configs.agree_on_length(
            (replica.peer.role, replica.cache_tokens) for replica in replicas
        )
        await self.router.set_max_model_len(self._configs.max_model_len)
        await self._put_in_service(replicas)
        self._serving = True
        self._spawn(self._keep_router_running())

    async def _add_replicas(self, counts: dict[Role, int]) -> list[Replica]:
        """Start new workers and attach them to the router. If one fails, all are removed."""
        replicas = await self._create_replicas(counts)
        try:
            await self._start_replicas(replicas)
            await self._put_in_service(replicas)
        except _EXPECTED_ERRORS:
            await self._remove_replicas(replicas)
            raise
        return replicas

    async def _start_replicas(self, replicas: list[Replica]) -> None:
        # Reserve for all before any starts, so that each knows how many share its GPUs.
        for replica in sorted(replicas, key=lambda replica: placement_order(replica.settings)):
            await replica.reserve()
        if not self._serving:  # nodes with GPUs may have joined only while we waited
            await self._configs.set_device(self._context.reservations.uses_gpus)
        await all_of(replica.start(self._configs[replica.peer.role]) for replica in replicas)

    async def _put_in_service(self, replicas: list[Replica]) -> None:
        await self._attach(replicas)
        for replica in replicas:
            self._restart_tasks[replica.name] = self._spawn(self._keep_running(replica))

    async def _create_replicas(self, counts: dict[Role, int]) -> list[Replica]:
        """Register new workers under their role's lowest free numbers, without starting them."""
        replicas = []
        for role, count in counts.items():
            await self._configs.add_role(role)
            used_indices = {replica.peer.replica for replica in self._replicas_of(role)}
            free_indices = (index for index in itertools.count() if index not in used_indices)
            for index in itertools.islice(free_indices, count):
                replicas.append(Replica(self._context, role, index))
        self._replicas |= {replica.name: replica for replica in replicas}
        return replicas

    async def _remove_replicas(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            replica.serving = False  # so that it is not attached to a restarted router
            if replica.name in self._restart_tasks:
                await cancel_and_wait([self._restart_tasks.pop(replica.name)])
            with contextlib.suppress(DeploymentError):
                await self.router.call("detach", replica.name, timeout=_CLOSE_SECONDS)
            await replica.kill()
            del self._replicas[replica.name]

    async def _attach(self, replicas: list[Replica]) -> None:
        await self.router.listening.wait()
        drained = [replica.name for replica in replicas if replica.drained]
        await self.router.call("attach", [replica.peer for replica in replicas], drained)

    async def _keep_running(self, replica: Replica) -> NoReturn:
        """Restart a worker whenever it fails."""
        backoff = Backoff()
        while True:
            try:
                if not replica.serving:
                    await self._start_replicas([replica])
                    await self._attach([replica])
                backoff.record_serving()
                await replica.watch()
            except _EXPECTED_ERRORS as error:
                delay = backoff.record_failure()
                log.error("%s. Starting %s again in %g s", error, replica.name, delay)
                # Ray's kill may take long to reach a node that was cut off. Until then, the router
                # must not reconnect to the old ranks, and give them work.
                replica.serving = False
                with contextlib.suppress(DeploymentError):
                    await self.router.call("abandon", replica.peer, timeout=_CLOSE_SECONDS)
                await replica.kill()
                await asyncio.sleep(delay)

    async def _keep_router_running(self) -> NoReturn:
        """Poll the router, and restart it whenever it fails."""
        backoff = Backoff()
        while True:
            try:
                if not self.router.listening.is_set():
                    await self.router.start()
                    log.info("The router listens again")
                    # One task for each worker, so that an unreachable one delays no other.
                    for name in self._restart_tasks:
                        self._spawn(self._reattach(self._replicas[name]))
                backoff.record_serving()
                await self._poll_router()
            except _EXPECTED_ERRORS as error:
                self.router.kill()
                delay = backoff.record_failure()
                log.error("%s. Starting the router again in %g s", error, delay)
                await asyncio.sleep(delay)

    async def _poll_router(self) -> NoReturn:
        while True:
            admin_call, silent_workers = await self.router.poll()
            if admin_call:
                reply = self.router.make_reply_callback(admin_call)
                self._spawn(self._run_admin_call(admin_call, reply))
            for name, seconds in silent_workers.items():
                if name in self._replicas:
                    self._replicas[name].report_silence(seconds)

    async def _reattach(self, replica: Replica) -> None:
        """Attach a worker to a restarted router, and restart the worker if that fails."""
        peer = replica.peer
        try:
            if replica.serving:
                await self.router.call("attach", [peer], [peer.name] if replica.drained else [])
        except DeploymentError as error:
            # The worker is not to blame if the router failed, or if it has restarted meanwhile.
            if self.router.listening.is_set() and replica.peer == peer:
                replica.mark_failed(str(error))

    async def _run_admin_call(self, call: AdminCall, reply: Callable[[Any], object]) -> None:
        async with self._admin_lock:
            try:
                result = await getattr(self, call.method)(*call.arguments)
            except _EXPECTED_ERRORS as error:
                result = error
            reply(result)

    async def _shut_down_router(self) -> None:
        seconds = self._settings.cluster.stop_seconds
        grace_seconds = stop_grace_seconds()
        if grace_seconds is not None:
            seconds = min(seconds, max(0, grace_seconds - _ABORT_SECONDS))
        log.info("Stopping: requests in flight get %g s to finish", seconds)
        try:
            await self.router.call("finish", seconds, timeout=seconds + _CLOSE_SECONDS)
            if self._settings.checkpoint_dir:
                _log_save_results(await self.router.call("save", timeout=_SAVE_SECONDS))
            await self.router.call("stop", timeout=_CLOSE_SECONDS)
        except DeploymentError as error:
            log.error("The stop was not a clean one: %s", error)

    def _replicas_of(self, role: Role) -> list[Replica]:
        return [replica for replica in self._replicas.values() if replica.peer.role == role]

    def _get_replica(self, name: str) -> Replica:
        if name not in self._replicas:
            raise ConfigError(f"no worker is named {name}; there are {', '.join(self._replicas)}")
        return self._replicas[name]

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a background task. An exception that escapes from it ends the deployment."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            return
        error = task.exception()
        if error and not self._fatal_error.done():
            self._fatal_error.set_exception(error)


def _log_save_results(results: dict[str, SaveResult]) -> None:
    for name, result in results.items():
        if result.problem:
            log.error("%s: its cache was not saved: %s", name, result.problem)
        else:
            log.info("%s: saved %d tokens in %s bytes", name, result.tokens, f"{result.bytes:,}")

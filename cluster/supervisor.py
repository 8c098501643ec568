"""Starts the routers and the workers, passes admin calls on, and stops everything.

The supervisor holds no request state. However its process ends, Ray kills all of its actors.
"""

from __future__ import annotations

import asyncio
import logging
import secrets

from ..core.aio import all_of
from ..core.errors import ConfigError, DeploymentError
from ..core.messages import SaveResult
from ..core.settings import Settings
from .admin_queue import AdminCall
from .autoscale.controller import Autoscaler
from .configs import RoleConfigs
from .context import DeploymentContext
from .router_handle import RouterHandle
from .routers import RouterPool
from .runtime.connection import stop_grace_seconds
from .tasks import EXPECTED_ERRORS, BackgroundTasks
from .workers import WorkerPool

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 10
_SAVE_SECONDS = 600
_ABORT_SECONDS = 2  # the part of a Ray job's grace period that is kept for ending requests cleanly


class Supervisor:
    """The owner of a deployment's routers and workers. Create and use it on one event loop."""

    def __init__(self, settings: Settings, configs: RoleConfigs) -> None:
        self._settings = settings
        self._configs = configs
        self._context = DeploymentContext(settings, secret=secrets.token_hex(32))
        self._tasks = BackgroundTasks()
        self.routers = RouterPool(self._context, self._tasks)
        self._workers = WorkerPool(self._context, configs, self.routers, self._tasks)
        self._serving = False

    async def start(self) -> None:
        """Start everything. A failure here is final, since these settings have never worked."""
        await asyncio.wait([self._tasks.spawn(self._start_all())])
        if self._tasks.fatal_error.done():
            await self._tasks.fatal_error

    async def watch(self) -> None:
        """Wait until the supervisor itself fails, and raise that error."""
        await asyncio.shield(self._tasks.fatal_error)

    async def stop(self) -> None:
        """Finish or abort the requests in flight, save cache snapshots, and kill the actors."""
        await self._tasks.cancel_all()
        try:
            if self._serving:
                await self._shut_down_routers()
        finally:
            self.routers.kill()
            await self._workers.kill()
            await self._context.close()

    async def _start_all(self) -> None:
        configs = self._configs
        workers = self._workers
        await all_of([self.routers.start(configs.served_model()), workers.start()])
        configs.agree_on_length((each.peer.role, each.cache_tokens) for each in workers.replicas)
        await self.routers.set_max_model_len(configs.max_model_len)
        for role in self._settings.autoscale.ranges:
            await configs.add_role(role)
        await self.routers.serve(workers, self._on_admin_call)
        workers.keep_running()
        self._serving = True
        if self._settings.autoscale.ranges:
            autoscaler = Autoscaler(self._context, configs, self.routers, workers, self._tasks)
            self._tasks.spawn(autoscaler.run())

    def _on_admin_call(self, router: RouterHandle, call: AdminCall) -> None:
        async def run() -> None:
            try:
                result = await getattr(self._workers, call.method)(*call.arguments)
            except EXPECTED_ERRORS as error:
                # A subclass would make the router import the supervisor's modules.
                is_refusal = isinstance(error, ConfigError)
                result = error if is_refusal else DeploymentError(str(error))
            router.reply(call, result)

        self._tasks.spawn(run())

    async def _shut_down_routers(self) -> None:
        seconds = self._settings.cluster.stop_seconds
        grace_seconds = stop_grace_seconds()
        if grace_seconds is not None:
            seconds = min(seconds, max(0, grace_seconds - _ABORT_SECONDS))
        log.info("Stopping: requests in flight get %g s to finish", seconds)
        results = await self.routers.call_all("finish", seconds, timeout=seconds + _CLOSE_SECONDS)
        try:
            if self._settings.checkpoint_dir and None in results:
                _log_save_results(await self.routers.call_one("save", timeout=_SAVE_SECONDS))
        except DeploymentError as error:
            results.append(error)
        if None in results:
            results += await self.routers.call_all("stop", timeout=_CLOSE_SECONDS)
        for error in filter(None, results or ["no router was running"]):
            log.error("The stop was not a clean one: %s", error)


def _log_save_results(results: dict[str, SaveResult]) -> None:
    for name, result in results.items():
        if result.problem:
            log.error("%s: its cache was not saved: %s", name, result.problem)
        else:
            log.info("%s: saved %d tokens in %s bytes", name, result.tokens, f"{result.bytes:,}")

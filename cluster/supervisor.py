"""Start the router and the workers, start again whatever fails, and carry out operators' orders.

It holds no state of any request. If it ends, however it does, Ray ends all of its actors.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import Coroutine
from typing import Any, NoReturn

from ..core.aio import Backoff, all_of, cancel_and_wait
from ..core.errors import ConfigError, DeploymentError
from ..core.messages import Role, SaveResult
from ..core.settings import Settings
from ..engine.config import WorkerConfig, build_worker_configs
from ..router.intake.defaults import ServedModel
from .admin_queue import AdminCall
from .replica import DeploymentContext, Replica
from .router_handle import RouterHandle
from .runtime.connection import stop_limit
from .runtime.nodes import count_usable_gpus

log = logging.getLogger(__name__)

_FAILURES = (ConfigError, DeploymentError)
_CLOSE_SECONDS = 10
_SAVE_SECONDS = 600
_LAST_SECONDS = 2  # of a limit that is set from outside, kept for ending the requests cleanly


class Supervisor:
    """Create and use it on one event loop."""

    def __init__(self, settings: Settings, configs: dict[Role, WorkerConfig]) -> None:
        self._settings, self._blueprints = settings, dict(configs)
        self._site = DeploymentContext(settings, secrets.token_hex(32))
        source, length = configs["decode"].source, configs["decode"].max_model_len
        model = ServedModel(source.name, source.folder, source.spec.vocab_size, length)
        self.front = RouterHandle(self._site, model)
        self._replicas: dict[str, Replica] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}  # one for each worker that has started
        self._tasks: set[asyncio.Task[None]] = set()
        self._one_order = asyncio.Lock()
        self._broken: asyncio.Future[None] = asyncio.Future()  # by a fault of our own
        self._serving = False

    async def start(self) -> None:
        """Any failure here is final: settings that have never worked are not tried again."""
        self._spawn(self._start())
        await asyncio.wait([*self._tasks])
        if self._broken.done():
            await self._broken

    async def watch(self) -> None:
        await asyncio.shield(self._broken)

    async def stop(self) -> None:
        """Let the requests in flight finish or end them with an error, save, and end the actors."""
        await cancel_and_wait(self._tasks)
        try:
            if self._serving:
                await self._close_router()
        finally:
            self.front.end()
            for replica in self._replicas.values():
                replica.end()
            await self._site.close()

    async def scale(self, role: Role, replicas: int) -> None:
        if replicas < (least := int(role == "decode")):
            raise ConfigError(f"{role} needs at least {least} replicas, not {replicas}")
        own = self._of(role)
        own.sort(key=lambda replica: (replica.serving, -replica.peer.replica))
        for replica in own[: max(0, len(own) - replicas)]:
            await self.stop_worker(replica.name)
        if replicas > len(own):
            await self._add({role: replicas - len(own)})

    async def switch(self, name: str, role: Role) -> str:
        """The roles may differ in layout, so its ranks are started anew."""
        before = self._find(name).peer.role
        if before == role:
            return name
        await self._blueprint(role)
        await self.stop_worker(name)
        try:
            return (await self._add({role: 1}))[0].name
        except _FAILURES as error:
            (back,) = await self._enrol({before: 1})
            self._keepers[back.name] = self._spawn(self._keep(back))
            raise type(error)(f"{error}; it is starting again as {back.name}") from None

    async def stop_worker(self, name: str) -> None:
        replica = self._find(name)
        if self._of("decode") == [replica]:
            raise ConfigError(f"{name} is the last decode worker; add another first")
        if replica.serving:
            await self.front.call("drain", name)
        await self._remove([replica])
        log.info("%s has been stopped", name)

    async def _start(self) -> None:
        counts: dict[Role, int] = {r: own.replicas for r, own in self._settings.roles.items()}
        await all_of([self.front.start(), self._add(counts)])
        self._serving = True
        self._spawn(self._keep_router())

    async def _add(self, counts: dict[Role, int]) -> list[Replica]:
        """All of them or none."""
        new = await self._enrol(counts)
        try:
            # Those with the least choice of nodes go first.
            for replica in sorted(new, key=_choice):
                await replica.reserve()
            await all_of(replica.start() for replica in new)
            await self._attach(new)
        except _FAILURES:
            await self._remove(new)
            raise
        for replica in new:
            self._keepers[replica.name] = self._spawn(self._keep(replica))
        return new

    async def _enrol(self, counts: dict[Role, int]) -> list[Replica]:
        new = []
        for role, count in counts.items():
            config, taken = await self._blueprint(role), {r.peer.replica for r in self._of(role)}
            numbers = itertools.islice((n for n in itertools.count() if n not in taken), count)
            new += [Replica(self._site, role, number, config) for number in numbers]
        self._replicas |= {replica.name: replica for replica in new}
        return new

    async def _remove(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            replica.serving = False  # so that a new router is not told of it
            await cancel_and_wait(
                [self._keepers.pop(replica.name)] if replica.name in self._keepers else []
            )
            with contextlib.suppress(DeploymentError):
                await self.front.call("detach", replica.name, seconds=_CLOSE_SECONDS)
            self._replicas.pop(replica.name).end()

    async def _attach(self, replicas: list[Replica]) -> None:
        await self.front.listening.wait()
        await self.front.call("attach", [replica.peer for replica in replicas])

    async def _keep(self, replica: Replica) -> NoReturn:
        backoff = Backoff()
        while True:
            try:
                if not replica.serving:
                    await replica.reserve()
                    await replica.start()
                    await self._attach([replica])
                backoff.record_serving()
                await replica.watch()
            except _FAILURES as error:
                replica.end()
                seconds = backoff.record_failure()
                log.error("%s. Starting %s again in %g s", error, replica.name, seconds)
                await asyncio.sleep(seconds)

    async def _keep_router(self) -> NoReturn:
        backoff = Backoff()
        while True:
            try:
                if not self.front.listening.is_set():
                    await self.front.start()
                    log.info("The router listens again")
                    for name in self._keepers:
                        self._spawn(self._introduce(self._replicas[name]))
                backoff.record_serving()
                await self._hear_router()
            except _FAILURES as error:
                self.front.end()
                seconds = backoff.record_failure()
                log.error("%s. Starting the router again in %g s", error, seconds)
                await asyncio.sleep(seconds)

    async def _hear_router(self) -> NoReturn:
        while True:
            order, silent = await self.front.news()
            if order:
                self._spawn(self._obey(order, self.front.answerer(order)))
            for name, seconds in silent.items():
                if name in self._replicas:
                    self._replicas[name].silent_for(seconds)

    async def _introduce(self, replica: Replica) -> None:
        """To a new router. Each worker by itself, so that one which is cut off delays no other."""
        peer = replica.peer
        try:
            if replica.serving:
                await self.front.call("attach", [peer])
        except DeploymentError as error:
            if self.front.listening.is_set() and replica.peer == peer:
                replica.condemn(str(error))

    async def _obey(self, order: AdminCall, answer: Any) -> None:
        async with self._one_order:
            try:
                answer(await getattr(self, order.method)(*order.arguments))
            except _FAILURES as error:
                answer(error)

    async def _close_router(self) -> None:
        seconds = self._settings.cluster.stop_seconds
        if (limit := stop_limit()) is not None:
            seconds = min(seconds, max(0, limit - _LAST_SECONDS))
        log.info("Stopping: requests in flight get %g s to finish", seconds)
        try:
            await self.front.call("finish", seconds, seconds=seconds + _CLOSE_SECONDS)
            if self._settings.checkpoint_dir:
                _log_saved(await self.front.call("save", seconds=_SAVE_SECONDS))
            await self.front.call("stop", seconds=_CLOSE_SECONDS)
        except DeploymentError as error:
            log.error("The stop was not a clean one: %s", error)

    async def _blueprint(self, role: Role) -> WorkerConfig:
        """A deployment that began without prefill workers has none for them yet."""
        if role not in self._blueprints:
            settings, decode = self._settings, self._blueprints["decode"]
            if settings.router.disaggregate == "never":
                raise ConfigError("router.disaggregate is never, so prefill workers would be idle")
            prefill = settings.prefill.model_copy(update={"replicas": 1})
            wanted = {"prefill": prefill, "max_model_len": decode.max_model_len}
            settings = settings.model_copy(update=wanted)
            gpus = await asyncio.to_thread(count_usable_gpus)
            drawn = await asyncio.to_thread(build_worker_configs, settings, decode.source, gpus)
            self._blueprints[role] = drawn[role]
        return self._blueprints[role]

    def _of(self, role: Role) -> list[Replica]:
        return [replica for replica in self._replicas.values() if replica.peer.role == role]

    def _find(self, name: str) -> Replica:
        if name not in self._replicas:
            raise ConfigError(f"no worker is named {name}; there are {', '.join(self._replicas)}")
        return self._replicas[name]

    def _spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self._broken.done():
                self._broken.set_exception(error)

        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(ended)
        return task


def _choice(replica: Replica) -> tuple[bool, int]:
    return not replica.config.settings.node_labels, -replica.config.parallel.world_size


def _log_saved(outcomes: dict[str, SaveResult]) -> None:
    for name, saved in outcomes.items():
        if saved.problem:
            log.error("%s: its cache was not saved: %s", name, saved.problem)
        else:
            log.info("%s: saved %d tokens in %s bytes", name, saved.tokens, f"{saved.bytes:,}")

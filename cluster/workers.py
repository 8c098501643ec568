"""A deployment's workers: which of them there should be, and the tasks that make it so.

An operation changes what is wanted at once, and then waits for its own part of the outcome. Each
worker has a task of its own, so no operation waits behind another's loading of a model.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..core.aio import Backoff, all_of, cancel_and_wait
from ..core.defaults import DRAIN_SECONDS
from ..core.errors import ConfigError, DeploymentError
from ..core.messages import Role
from .configs import RoleConfigs
from .context import DeploymentContext
from .replica import Replica
from .router_handle import RouterLost
from .routers import RouterPool
from .runtime.placement import placement_order
from .tasks import EXPECTED_ERRORS, BackgroundTasks

log = logging.getLogger(__name__)

_CALL_SECONDS = 10

_Outcome = asyncio.Future[Exception | None]


class StartCancelled(DeploymentError):
    """A later operation has removed a worker before it was ready."""


@dataclass(eq=False)
class _Member:
    """A worker, from when it is wanted until it is gone."""

    replica: Replica
    task: asyncio.Task[Any] | None = None  # starts it, and restarts it
    is_placed: asyncio.Event = field(default_factory=asyncio.Event)  # or never will be
    started: _Outcome = field(default_factory=asyncio.Future)  # of its first start
    removal: asyncio.Task[Exception | None] | None = None  # set once it is no longer wanted


class WorkerPool:
    """The owner of the workers and their drain state. It implements the router's `ClusterAdmin`."""

    def __init__(
        self,
        context: DeploymentContext,
        configs: RoleConfigs,
        routers: RouterPool,
        tasks: BackgroundTasks,
    ) -> None:
        self._context = context
        self._configs = configs
        self._routers = routers
        self._tasks = tasks
        self._members: dict[str, _Member] = {}

    @property
    def replicas(self) -> list[Replica]:
        return [member.replica for member in self._members.values()]

    def wanted(self, role: Role) -> list[Replica]:
        """Return the workers that a role is to have, those that are still starting included."""
        members = [member for member in self._members.values() if not member.removal]
        replicas = [member.replica for member in members if member.replica.peer.role == role]
        return sorted(replicas, key=lambda replica: replica.peer.replica)

    async def start(self) -> None:
        """Start the workers that the settings ask for. Any failure is raised."""
        for role, role_settings in self._context.settings.roles.items():
            self._register(role, role_settings.replicas)
        # Reserve for all before any starts, so that each knows how many share its GPUs.
        for replica in sorted(self.replicas, key=lambda each: placement_order(each.settings)):
            await replica.reserve()
        # Nodes with GPUs may have joined only while we waited.
        await self._configs.set_device(self._context.reservations.uses_gpus)
        await all_of(replica.start(self._configs[replica.peer.role]) for replica in self.replicas)

    def keep_running(self) -> None:
        """From now on, restart any of the first workers that fails."""
        for member in self._members.values():
            member.started.set_result(None)
            member.task = self._tasks.spawn(self._keep_running(member.replica))

    async def drain(self, name: str, seconds: float) -> int:
        await self._routers.call_one("retire", name)  # which refuses the last worker in rotation
        if name in self._members:
            self._members[name].replica.drained = True
        else:
            await self._routers.record_drained_producers()
        results = await self._routers.call_all("drain", name, seconds, True)
        return sum(result for result in results if isinstance(result, int))

    async def restore(self, name: str) -> None:
        if name in self._members:
            self._get_wanted(name).replica.drained = False
        await self._routers.call_all("restore", name)
        if name not in self._members:
            await self._routers.record_drained_producers()

    async def scale(self, role: Role, replicas: int) -> list[str]:
        """Set a role's number of workers, and wait until it has them."""
        min_replicas = 1 if role == "decode" else 0
        if replicas < min_replicas:
            raise ConfigError(f"{role} needs at least {min_replicas} replicas, not {replicas}")
        if replicas:
            await self._configs.add_role(role)
        await wait_for_outcomes(self.resize(role, replicas, self.is_in_rotation))
        return [replica.name for replica in self.wanted(role)]

    def resize(self, role: Role, count: int, worth: Callable[[Replica], Any]) -> list[_Outcome]:
        """Set a role's number of workers, and return the starts and stops that are still to end.

        Those of least `worth` are stopped first, and among equals those with the highest numbers.
        """
        wanted = self.wanted(role)
        self._launch(self._register(role, max(0, count - len(wanted))))
        wanted.sort(key=lambda replica: (worth(replica), -replica.peer.replica))
        surplus = [self._members[each.name] for each in wanted[: max(0, len(wanted) - count)]]
        removals = [self._remove(member) for member in surplus]
        return [*removals, *(self._members[each.name].started for each in self.wanted(role))]

    def is_in_rotation(self, replica: Replica) -> bool:
        is_heard = not self._routers.silent_seconds(replica.name)
        return replica.serving and is_heard and not replica.drained

    async def switch(self, name: str, role: Role) -> str:
        """Give a worker another role, and return its new name.

        Its ranks are restarted, because the roles may have different parallel layouts.
        """
        await self._configs.add_role(role)  # fail now if the new role cannot work
        # Nothing may be awaited from here to the stop, or two switches could take the same worker.
        old_role = self._get_wanted(name).replica.peer.role
        if old_role == role:
            return name
        await self.stop_worker(name)
        (member,) = self._register(role, 1)
        self._launch([member])
        error = await asyncio.shield(member.started)
        if member.removal:
            await asyncio.wait([member.removal])
        if error and not isinstance(error, StartCancelled):
            fallback = self._add_fallback(old_role)
            raise type(error)(f"{error}; it is starting again as {fallback.name}")
        if error:
            raise error
        return member.replica.name

    async def stop_worker(self, name: str) -> None:
        if name not in self._members:
            await self._routers.call_all("dismiss", name)
            await self._routers.record_drained_producers()
            return
        member = self._members[name]
        if self.wanted("decode") == [member.replica]:
            raise ConfigError(f"{name} is the last decode worker; add another first")
        await wait_for_outcomes([self._remove(member)])

    async def kill(self) -> None:
        await all_of(replica.kill() for replica in self.replicas)

    def _register(self, role: Role, count: int) -> list[_Member]:
        """Enter new workers under their role's lowest free numbers, without starting them."""
        used = {replica.peer.replica for replica in self.replicas if replica.peer.role == role}
        free = (index for index in itertools.count() if index not in used)
        members = [
            _Member(Replica(self._context, role, index)) for index in itertools.islice(free, count)
        ]
        self._members |= {member.replica.name: member for member in members}
        return members

    def _add_fallback(self, role: Role) -> Replica:
        """Add a worker that is started again and again until it works, like one that has failed."""
        (member,) = self._register(role, 1)
        member.started.set_result(None)
        member.task = self._tasks.spawn(self._keep_running(member.replica))
        return member.replica

    def _launch(self, batch: list[_Member]) -> None:
        for member in batch:
            member.task = self._tasks.spawn(self._run(member, batch))

    async def _run(self, member: _Member, batch: list[_Member]) -> None:
        """Start a new worker and keep it running. If it cannot start, its batch is given up."""
        replica = member.replica
        try:
            await self._place(member, batch)
            await replica.start(self._configs[replica.peer.role])
            await self._routers.attach(replica)
        except EXPECTED_ERRORS as error:
            for other in batch:
                if not other.started.done():
                    other.started.set_result(error)
                    other.replica.serving = False
                    self._remove(other)
            if not self.wanted("decode"):  # the others were stopped while this batch was loading
                self._add_fallback("decode")
            return
        if not member.started.done():
            member.started.set_result(None)
        await self._keep_running(replica)

    async def _place(self, member: _Member, batch: list[_Member]) -> None:
        """Reserve a worker's devices, and wait for its batch, which may come to share them."""
        if self._context.reservations.uses_gpus:  # it may need those of workers that leave
            leaving = [other.removal for other in self._members.values() if other.removal]
            if leaving:
                await asyncio.wait(leaving)
        index = batch.index(member)
        if index:
            await batch[index - 1].is_placed.wait()
        await member.replica.reserve()
        member.is_placed.set()
        for other in batch:
            await other.is_placed.wait()

    def _remove(self, member: _Member) -> asyncio.Task[Exception | None]:
        if member.removal is None:
            member.removal = self._tasks.spawn(self._drain_and_stop(member))
        return member.removal

    async def _drain_and_stop(self, member: _Member) -> Exception | None:
        replica = member.replica
        has_started = member.started.done() and member.started.result() is None
        if replica.serving and has_started:
            try:
                with contextlib.suppress(RouterLost):  # without a router, it has no answers
                    await self.drain(replica.name, DRAIN_SECONDS)
            except ConfigError as error:
                if self.is_in_rotation(replica):
                    member.removal = None
                    return error
        replica.serving = False  # so that it is not attached to a restarted router
        replica.is_removed = True
        if member.task:
            await cancel_and_wait([member.task])
        member.is_placed.set()
        if not member.started.done():
            member.started.set_result(StartCancelled(f"{replica.name} was stopped as it started"))
        await self._routers.call_all("detach", replica.name, timeout=_CALL_SECONDS)
        await replica.kill()
        del self._members[replica.name]
        log.info("%s has been stopped", replica.name)
        return None

    async def _keep_running(self, replica: Replica) -> NoReturn:
        """Restart a worker whenever it fails."""
        backoff = Backoff()
        while True:
            try:
                if not replica.serving:
                    await replica.reserve()
                    await replica.start(self._configs[replica.peer.role])
                    await self._routers.attach(replica)
                backoff.record_serving()
                await replica.watch()
            except EXPECTED_ERRORS as error:
                delay = backoff.record_failure()
                log.error("%s. Starting %s again in %g s", error, replica.name, delay)
                # Ray's kill may take long to reach a node that was cut off. Until then, no router
                # must reconnect to the old ranks, and give them work.
                replica.serving = False
                await self._routers.call_all("abandon", replica.peer, timeout=_CALL_SECONDS)
                await replica.kill()
                await asyncio.sleep(delay)

    def _get_wanted(self, name: str) -> _Member:
        member = self._members.get(name)
        if member is None:
            raise ConfigError(f"no worker is named {name}; there are {', '.join(self._members)}")
        if member.removal:
            raise ConfigError(f"{name} is being stopped")
        return member


async def wait_for_outcomes(outcomes: list[Any]) -> None:
    """Wait for starts and stops, and raise the first error. Cancelling this cancels none."""
    if outcomes:
        await asyncio.wait(outcomes)
    for outcome in outcomes:
        if outcome.result():
            raise outcome.result()

"""The supervisor's handle on one worker, whose rank actors start and stop together."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from typing import Any, NoReturn

from ..core.aio import all_of, first_of
from ..core.errors import DeploymentError
from ..core.messages import Peer, Report, Role
from ..core.settings import RoleSettings
from ..engine.config import WorkerConfig
from ..worker.rendezvous import Rendezvous
from .actors import RankActor, RankPlacement, WorkerSpec
from .context import DeploymentContext
from .runtime.nodes import ActorTimeout, await_actor, kill_actor
from .runtime.placement import ClusterNode
from .runtime.reservations import ReservedDevice
from .startup import POLL_SECONDS, ProcessActivity, monitor_startup

log = logging.getLogger(__name__)


class _RankHandle:
    """One rank's actor, on its reserved device. It is the start-up monitor's `StartingRank`."""

    def __init__(self, context: DeploymentContext, name: str, device: ReservedDevice) -> None:
        self.name = name
        self.node = device.node
        self.actor = device.start_actor(RankActor)
        self.pid: int | None = None  # known before the rank begins to load
        self._context = context

    async def phase(self) -> str | None:
        with contextlib.suppress(ActorTimeout):
            return await await_actor(self.actor.startup_phase.remote(), self.name, POLL_SECONDS)
        return None

    async def activity(self) -> ProcessActivity | None:
        if self.pid is None:
            return None
        return await self._context.measure_activity(self.node, self.pid)


class Replica:
    """One worker of a role. Call `reserve`, `start` and `kill`, and repeat to restart it."""

    def __init__(self, context: DeploymentContext, role: Role, index: int) -> None:
        self.peer = Peer(role, index, address="")
        self.name = self.peer.name
        self.settings: RoleSettings = getattr(context.settings, role)
        self.serving = False
        self.drained = False  # whether it is to stay out of rotation
        self.is_removed = False  # whether it has been stopped for good
        self.cache_tokens = 0  # the longest request that its cache holds, once it has started
        self._context = context
        self._serving_since = 0.0
        self._devices: list[ReservedDevice] = []
        self._ranks: list[_RankHandle] = []
        # For each rank, the most ranks that have shared its GPU. A restarted rank must leave room
        # for a neighbour that is down at that moment.
        self._ranks_per_gpu = [0] * (self.settings.tp * self.settings.pp)
        self._failure_reason: asyncio.Future[str] = asyncio.Future()

    async def reserve(self) -> None:
        self._devices = await self._context.reservations.acquire(self.name, self.settings)

    async def start(self, config: WorkerConfig) -> None:
        """Start the ranks on the reserved devices, and wait until the worker listens at `peer`."""
        node_names = dict.fromkeys(device.node.name for device in self._devices)
        log.info("%s: starting on %s", self.name, ", ".join(node_names))
        self._failure_reason = asyncio.Future()
        for index, device in enumerate(self._devices):
            self._ranks.append(_RankHandle(self._context, f"{self.name} rank {index}", device))
            if device.is_gpu:
                self._ranks_per_gpu[index] = max(self._ranks_per_gpu[index], device.num_ranks)
        monitor = monitor_startup(self.name, self._ranks, self._context.startup_progress)
        address, report = await first_of([self._start_ranks(config), monitor])
        self.peer = Peer(self.peer.role, self.peer.replica, address)
        self.cache_tokens = report.cache_tokens
        self.serving = True
        self._serving_since = time.monotonic()
        self._log_ready(report)

    async def watch(self) -> NoReturn:
        """Raise a DeploymentError as soon as a rank stops or `mark_failed` is called."""

        async def wait_for_rank(rank: _RankHandle) -> str:
            await await_actor(rank.actor.wait_until_stopped.remote(), rank.name)
            # A rank stops without an error only when its connection to rank 0 closes.
            return f"{rank.name} has lost rank 0"

        ranks = [wait_for_rank(rank) for rank in self._ranks]
        raise DeploymentError(await first_of([*ranks, self._failure_reason]))

    def report_silence(self, seconds: float) -> None:
        """Fail the worker if no router has heard from it for `cluster.restart_seconds`."""
        # The router's figure may include silence from before the latest restart.
        seconds = min(seconds, time.monotonic() - self._serving_since)
        if seconds >= self._context.settings.cluster.restart_seconds:
            self.mark_failed(f"{self.name} has been silent for {seconds:.0f} s")

    def mark_failed(self, reason: str) -> None:
        """Make `watch` raise, so that the supervisor restarts the worker."""
        if self.serving and not self._failure_reason.done():
            self._failure_reason.set_result(reason)

    async def kill(self) -> None:
        """Kill the ranks and release their devices. If this is cancelled, call it again."""
        self.serving = False
        pids_by_node: dict[ClusterNode, list[int]] = {}
        for rank in self._ranks:
            if rank.pid is not None:
                pids_by_node.setdefault(rank.node, []).append(rank.pid)
        await all_of(
            self._context.terminate_mps_clients(node, pids) for node, pids in pids_by_node.items()
        )
        for rank in self._ranks:
            kill_actor(rank.actor)
        self._context.reservations.release(self._devices)
        self._ranks = []
        self._devices = []

    async def _start_ranks(self, config: WorkerConfig) -> tuple[str, Report]:
        """Start every rank, and return the worker's address and first report."""
        first = self._ranks[0]
        multi_node = len({rank.node.id for rank in self._ranks}) > 1
        call = first.actor.open_rendezvous.remote(first.node.address if multi_node else None)
        rendezvous = await await_actor(call, first.name)
        spec = WorkerSpec(
            name=self.name,
            config=replace(config, tokenizer_json=await self._context.tokenizer_json(config)),
            transfer=self._context.settings.transfer,
            secret=self._context.secret,
            nodes=tuple(rank.node.name for rank in self._ranks),
        )
        indices = range(len(self._ranks))
        results = await all_of(self._start_rank(index, spec, rendezvous) for index in indices)
        return results[0]

    async def _start_rank(self, index: int, spec: WorkerSpec, rendezvous: Rendezvous) -> Any:
        context = self._context
        rank = self._ranks[index]
        rank.pid = await await_actor(rank.actor.pid.remote(), rank.name)
        on_remote_node = rank.node.id != context.local_node.id
        placement = RankPlacement(
            rank=index,
            host=rank.node.address,
            num_ranks_on_node=context.reservations.count_ranks_on(rank.node),
            on_remote_node=on_remote_node,
            mps_folder=await context.ensure_mps(rank.node),
            ranks_per_gpu=self._ranks_per_gpu[index],
            core_board=None if on_remote_node else context.core_board,
        )
        return await await_actor(rank.actor.start.remote(spec, placement, rendezvous), rank.name)

    def _log_ready(self, report: Report) -> None:
        where = report.device
        if any(device.num_ranks > 1 for device in self._devices):
            mps = self._context.settings.cluster.mps
            where += " (shared through MPS)" if mps else " (shared without MPS)"
        transport = " over ".join(filter(None, [report.transport, report.fabric]))
        log.info(
            "%s: ready, %s kernels on %s, spans by %s", self.name, report.kernels, where, transport
        )

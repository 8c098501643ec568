"""The supervisor's handle on one worker, whose rank actors start and stop together."""

from __future__ import annotations

import asyncio
import logging
import time
from typing import Any, NoReturn

from ..core.aio import all_of, first_of
from ..core.errors import DeploymentError
from ..core.messages import Peer, Report, Role
from ..engine.config import WorkerConfig
from ..worker.rendezvous import Rendezvous
from .actors import CONNECTING_PHASE, RankActor, RankPlacement, WorkerSpec
from .context import DeploymentContext
from .runtime.nodes import await_actor, kill_actor
from .runtime.reservations import ReservedDevice

log = logging.getLogger(__name__)

_PROGRESS_POLL_SECONDS = 2
_PROGRESS_REPEAT_SECONDS = 20  # how often a start-up phase that has not changed is logged again
_CONNECT_TIMEOUT_SECONDS = 300
_LOADING_SILENCE_SECONDS = 120  # an import or a compiler may hold the GIL for a long time


class Replica:
    """One worker of a role. Call `reserve`, `start` and `kill`, and repeat to restart it."""

    def __init__(
        self, context: DeploymentContext, role: Role, index: int, config: WorkerConfig
    ) -> None:
        self.peer = Peer(role, index, address="")
        self.name = self.peer.name
        self.config = config
        self.serving = False
        self._context = context
        self._serving_since = 0.0
        self._devices: list[ReservedDevice] = []
        self._actors: list[Any] = []  # by rank
        self._failure_reason: asyncio.Future[str] = asyncio.Future()

    async def reserve(self) -> None:
        self._devices = await self._context.reservations.acquire(self.name, self.config.settings)

    async def start(self) -> None:
        """Start the ranks on the reserved devices, and wait until the worker listens at `peer`."""
        node_names = dict.fromkeys(device.node.name for device in self._devices)
        log.info("%s: starting on %s", self.name, ", ".join(node_names))
        self._failure_reason = asyncio.Future()
        self._actors = [device.start_actor(RankActor) for device in self._devices]
        address, report = await first_of([self._start_ranks(), self._monitor_startup()])
        self.peer = Peer(self.peer.role, self.peer.replica, address)
        self.serving = True
        self._serving_since = time.monotonic()
        self._log_ready(report)

    async def watch(self) -> NoReturn:
        """Raise a DeploymentError as soon as a rank stops or `mark_failed` is called."""

        async def wait_for_rank(rank: int, actor: Any) -> str:
            await await_actor(actor.wait_until_stopped.remote(), self._rank_name(rank))
            # A rank stops without an error only when its connection to rank 0 closes.
            return f"{self._rank_name(rank)} has lost rank 0"

        ranks = [wait_for_rank(rank, actor) for rank, actor in enumerate(self._actors)]
        raise DeploymentError(await first_of([*ranks, self._failure_reason]))

    def report_silence(self, seconds: float) -> None:
        """Fail the worker if the router has not heard from it for `cluster.restart_seconds`."""
        # The router's figure may include silence from before the latest restart.
        seconds = min(seconds, time.monotonic() - self._serving_since)
        if seconds >= self._context.settings.cluster.restart_seconds:
            self.mark_failed(f"{self.name} has been silent for {seconds:.0f} s")

    def mark_failed(self, reason: str) -> None:
        """Make `watch` raise, so that the supervisor restarts the worker."""
        if self.serving and not self._failure_reason.done():
            self._failure_reason.set_result(reason)

    def kill(self) -> None:
        """Kill the ranks and release their devices."""
        for actor in self._actors:
            kill_actor(actor)
        self._context.reservations.release(self._devices)
        self._actors = []
        self._devices = []
        self.serving = False

    def _rank_name(self, rank: int) -> str:
        return f"{self.name} rank {rank}"

    async def _start_ranks(self) -> tuple[str, Report]:
        """Start every rank, and return the worker's address and first report."""
        nodes = [device.node for device in self._devices]
        multi_node = len({node.id for node in nodes}) > 1
        call = self._actors[0].open_rendezvous.remote(nodes[0].address if multi_node else None)
        rendezvous = await await_actor(call, self._rank_name(0))
        results = await all_of(self._start_rank(rank, rendezvous) for rank in range(len(nodes)))
        return results[0]

    async def _start_rank(self, rank: int, rendezvous: Rendezvous) -> Any:
        context = self._context
        actor = self._actors[rank]
        node = self._devices[rank].node
        on_remote_node = node.id != context.local_node.id
        spec = WorkerSpec(
            name=self.name,
            config=self.config,
            transfer=context.settings.transfer,
            secret=context.secret,
        )
        placement = RankPlacement(
            rank=rank,
            host=node.address,
            num_ranks_on_node=context.reservations.count_ranks_on(node),
            on_remote_node=on_remote_node,
            mps_folder=await context.ensure_mps(node),
            core_board=None if on_remote_node else context.core_board,
        )
        call = actor.start.remote(spec, placement, rendezvous)
        return await await_actor(call, self._rank_name(rank))

    async def _monitor_startup(self) -> NoReturn:
        """Log the start-up's progress. Raises if a rank freezes or the ranks cannot connect."""
        last_phase = "starting"
        seconds_in_phase = 0
        while True:
            await asyncio.sleep(_PROGRESS_POLL_SECONDS)
            phase = await self._startup_phase()
            unchanged = phase == last_phase
            seconds_in_phase = seconds_in_phase + _PROGRESS_POLL_SECONDS if unchanged else 0
            if phase == CONNECTING_PHASE and seconds_in_phase >= _CONNECT_TIMEOUT_SECONDS:
                raise DeploymentError(
                    f"the ranks of {self.name} have not connected in {seconds_in_phase} s. "
                    "Can their nodes reach one another, on any port?"
                )
            if seconds_in_phase % _PROGRESS_REPEAT_SECONDS == 0:
                log.info("%s: %s", self.name, f"still {phase}" if unchanged else phase)
            last_phase = phase

    async def _startup_phase(self) -> str:
        """Return the phase of the first rank that is not just waiting for the others."""
        phases = await all_of(
            await_actor(
                actor.startup_phase.remote(), self._rank_name(rank), _LOADING_SILENCE_SECONDS
            )
            for rank, actor in enumerate(self._actors)
        )
        return next((phase for phase in phases if phase != CONNECTING_PHASE), CONNECTING_PHASE)

    def _log_ready(self, report: Report) -> None:
        where = report.device
        if any(device.num_ranks > 1 for device in self._devices):
            mps = self._context.settings.cluster.mps
            where += " (shared through MPS)" if mps else " (shared without MPS)"
        transport = " over ".join(filter(None, [report.transport, report.fabric]))
        log.info(
            "%s: ready, %s kernels on %s, spans by %s", self.name, report.kernels, where, transport
        )

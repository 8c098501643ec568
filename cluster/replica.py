"""One worker as the supervisor sees it: a set of rank actors that live and die together."""

from __future__ import annotations

import asyncio
import logging
import time
from typing import Any, NoReturn

from ..core.aio import all_of, first_of
from ..core.cores import create_core_board
from ..core.errors import DeploymentError
from ..core.messages import Peer, Report, Role
from ..core.settings import Settings
from ..engine.config import WorkerConfig
from .actors import MEETING, MpsActor, RankActor, RankPlacement, WorkerSpec
from .runtime.nodes import (
    await_actor,
    kernels_use_gpus,
    kill_actor,
    list_nodes,
    start_actor_on_node,
)
from .runtime.placement import ClusterNode
from .runtime.reservations import Reservations, ReservedDevice

log = logging.getLogger(__name__)

_PROGRESS_SECONDS, _REMINDER_SECONDS = 2, 20
_MEETING_SECONDS = 300
_LOADING_SILENCE_SECONDS = 120  # an import or a compiler may hold Python's lock for long
_MPS_SECONDS = 60
_MPS_QUIT_SECONDS = 5


class DeploymentContext:
    """What a deployment's workers share: settings, devices, and an MPS daemon on each node."""

    def __init__(self, settings: Settings, secret: str) -> None:
        self.settings, self.secret = settings, secret
        self.home = list_nodes()[0]
        self.reservations = Reservations(settings.cluster, kernels_use_gpus())
        self.cores = create_core_board()  # for the ranks on this node
        self._daemons: dict[str, Any] = {}  # by node

    async def mps_folder(self, node: ClusterNode) -> str | None:
        if not self.settings.cluster.mps:
            return None
        if node.id not in self._daemons:
            self._daemons[node.id] = start_actor_on_node(node.id, MpsActor, calls=1)
        actor = self._daemons[node.id]
        try:
            return await await_actor(actor.ensure.remote(), f"MPS on {node.name}", _MPS_SECONDS)
        except DeploymentError:
            if self._daemons.get(node.id) is actor:
                kill_actor(self._daemons.pop(node.id))
            raise

    async def close(self) -> None:
        """A daemon that takes longer to quit does so without being waited for."""
        calls = [
            await_actor(a.close.remote(), "MPS", _MPS_QUIT_SECONDS) for a in self._daemons.values()
        ]
        await asyncio.gather(*calls, return_exceptions=True)
        while self._daemons:
            kill_actor(self._daemons.popitem()[1])


class Replica:
    """`reserve`, `start` and `end`, any number of times."""

    def __init__(
        self, site: DeploymentContext, role: Role, number: int, config: WorkerConfig
    ) -> None:
        self.peer = Peer(role, number, address="")
        self.name, self.config = self.peer.name, config
        self.serving = False
        self._site, self._started = site, 0.0
        self._devices: list[ReservedDevice] = []
        self._actors: dict[str, Any] = {}  # in the ranks' order, by what to call them
        self._verdict: asyncio.Future[str] = asyncio.Future()

    async def reserve(self) -> None:
        self._devices = await self._site.reservations.take(self.name, self.config.settings)

    async def start(self) -> None:
        """Returns when the worker listens at `peer`."""
        nodes = ", ".join(dict.fromkeys(device.node.name for device in self._devices))
        log.info("%s: starting on %s", self.name, nodes)
        self._verdict = asyncio.Future()
        self._actors = {
            f"{self.name} rank {rank}": device.start(RankActor)
            for rank, device in enumerate(self._devices)
        }
        address, report = await first_of([self._load(), self._show_progress()])
        self.peer, self.serving = Peer(self.peer.role, self.peer.replica, address), True
        self._started = time.monotonic()
        device = report.device
        if any(own.ranks > 1 for own in self._devices):
            device += f" (shared {'through' if self._site.settings.cluster.mps else 'without'} MPS)"
        spans = " over ".join(filter(None, [report.transport, report.fabric]))
        log.info(
            "%s: ready, %s kernels on %s, spans by %s", self.name, report.kernels, device, spans
        )

    async def watch(self) -> NoReturn:
        """Raises as soon as a rank fails, or `condemn` is called."""

        async def rank_ends(name: str, actor: Any) -> str:
            await await_actor(actor.wait.remote(), name)
            return f"{name} has lost rank 0"

        ends = [rank_ends(name, actor) for name, actor in self._actors.items()]
        raise DeploymentError(await first_of([*ends, self._verdict]))

    def silent_for(self, seconds: float) -> None:
        """What the router says of this name, which may still be about an earlier start."""
        seconds = min(seconds, time.monotonic() - self._started)
        if seconds >= self._site.settings.cluster.restart_seconds:
            self.condemn(f"{self.name} has been silent for {seconds:.0f} s")

    def condemn(self, why: str) -> None:
        if self.serving and not self._verdict.done():
            self._verdict.set_result(why)

    def end(self) -> None:
        for actor in self._actors.values():
            kill_actor(actor)
        self._site.reservations.give_back(self._devices)
        self._actors, self._devices, self.serving = {}, [], False

    async def _load(self) -> tuple[str, Report]:
        site, nodes = self._site, [device.node for device in self._devices]
        job = WorkerSpec(self.name, self.config, site.settings.transfer, site.secret)
        host = nodes[0].address if len({node.id for node in nodes}) > 1 else None
        name, leader = next(iter(self._actors.items()))
        meeting = await await_actor(leader.convene.remote(host), name)

        async def load(rank: int, name: str, actor: Any) -> Any:
            node = nodes[rank]
            neighbours, elsewhere = site.reservations.ranks_on(node), node.id != site.home.id
            post = RankPlacement(
                rank,
                node.address,
                neighbours,
                elsewhere,
                await site.mps_folder(node),
                None if elsewhere else site.cores,
            )
            return await await_actor(actor.start.remote(job, post, meeting), name)

        return (await all_of(load(n, *item) for n, item in enumerate(self._actors.items())))[0]

    async def _show_progress(self) -> NoReturn:
        """Also notices a rank that freezes, and ranks that cannot reach one another."""
        shown, unchanged = "starting", 0
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            each = await all_of(
                await_actor(actor.doing.remote(), name, _LOADING_SILENCE_SECONDS)
                for name, actor in self._actors.items()
            )
            doing = next((doing for doing in each if doing != MEETING), MEETING)
            unchanged = unchanged + _PROGRESS_SECONDS if doing == shown else 0
            if doing == MEETING and unchanged >= _MEETING_SECONDS:
                raise DeploymentError(
                    f"the ranks of {self.name} have not met in {unchanged} s. "
                    "Can their nodes reach one another, on any port?"
                )
            if unchanged % _REMINDER_SECONDS == 0:
                log.info("%s: %s%s", self.name, "still " * (doing == shown), doing)
            shown = doing

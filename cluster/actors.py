"""What runs inside Ray's actors. Ray starts and stops them; no request or token goes through it.

Each imports its heavy modules itself, so that the process which starts them needs none.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..core.cores import CoreSharing
from ..core.errors import ConfigError
from ..core.messages import Report
from ..core.process import (
    LoopThread,
    block_torch_import,
    count_usable_cores,
    freeze_gc_heap,
    start_logging,
)
from ..core.settings import RouterSettings, TransferSettings
from ..engine.config import WorkerConfig
from ..models.loading.source import ModelSource, open_model
from ..router.intake.defaults import ServedModel
from ..worker.rendezvous import LOOPBACK, Rendezvous
from . import mps
from .admin_queue import AdminCall, AdminQueue
from .runtime.offline import restore_home

if TYPE_CHECKING:
    from ..engine.worker import Worker
    from ..router.server import RouterServer

MEETING = "connecting its ranks"


class Actor:
    def __init__(self) -> None:
        restore_home()
        start_logging()


@dataclass(frozen=True)
class WorkerSpec:
    """One worker's part in a deployment."""

    name: str
    config: WorkerConfig
    transfer: TransferSettings
    secret: str


@dataclass(frozen=True)
class RankPlacement:
    """Where one rank finds itself."""

    rank: int
    host: str  # its node's address
    neighbours: int  # ranks on that node, this one included
    elsewhere: bool  # whether that is another node than the one which checked the model
    mps_folder: str | None
    cores: str | None = None  # the board on which its node's ranks share them


class RankActor(Actor):
    _running: Future[None]

    def __init__(self) -> None:
        super().__init__()
        self._loop = LoopThread("kvspan-loop")
        self._doing = "starting"

    def convene(self, host: str | None) -> Rendezvous:
        return Rendezvous.open(host)

    def start(
        self, job: WorkerSpec, post: RankPlacement, meeting: Rendezvous
    ) -> tuple[str, Report] | None:
        """Load this rank's share of the model. Rank 0 then listens, and returns its address."""
        if post.mps_folder:
            os.environ[mps.PIPE_VARIABLE] = post.mps_folder  # before CUDA starts
        import torch

        from ..engine.executor.rank import Rank
        from ..kernels.select import select_ops
        from ..transfer.transport.select import select_transport
        from ..worker.bootstrap import start_driver, start_follower

        config = job.config
        if post.elsewhere:
            self._doing = "fetching the model"
            config = with_local_models(config, post.host)
        self._doing = "preparing its kernels"
        ops = select_ops(config.source.dtype)
        ops.num_threads = threads = max(1, count_usable_cores() // post.neighbours)
        if post.cores and ops.name == "c":
            with contextlib.suppress(OSError):  # in another container, it keeps its even share
                ops.cores = CoreSharing(post.cores, count_usable_cores())
        # Beside our own kernels torch has only small jobs, and its idle threads spin.
        torch.set_num_threads(threads if ops.name == "torch" else 1)
        connect = select_transport(job.transfer, ops.device, post.host)
        inner = post.host if meeting.host else LOOPBACK  # where the worker's ranks reach this one
        self._doing = MEETING if config.parallel.world_size > 1 else "loading"
        store = meeting.join(post.rank)
        rank = Rank(config, ops, connect, post.rank, store, inner, self._loaded)
        freeze_gc_heap()
        if post.rank:
            self._running = self._loop.start(start_follower(rank, store, job.secret))
            return None
        worker = self._loop.run(start_driver(config, rank, store, job.secret, inner))
        self._doing = "warming up"
        return self._loop.run(self._serve(job, worker, post.host))

    def doing(self) -> str:
        return self._doing

    def wait(self) -> None:
        """Ends only when the rank can no longer work."""
        self._running.result()

    def _loaded(self, share: float) -> None:
        self._doing = f"loading, {share:.0%} of its layers"

    async def _serve(self, job: WorkerSpec, worker: Worker, host: str) -> tuple[str, Report]:
        from ..worker.server import WorkerService

        service = WorkerService(job.name, worker, job.secret)
        address = await service.start(f"[{host}]" if ":" in host else host)
        await service.warm_up()
        self._running = self._loop.start(asyncio.wait_for(service.run_task, None))
        return address, service.report()


def with_local_models(config: WorkerConfig, host: str) -> WorkerConfig:
    """The blueprint with this node's own copy of each model, which must be the same model."""
    found = {}
    for field in dataclasses.fields(config):
        if isinstance(source := getattr(config, field.name), ModelSource):
            name = str(source.folder) if os.path.isdir(source.folder) else source.name
            try:
                own = open_model(name, source.dtype)
            except ConfigError as error:
                raise ConfigError(f"on {host}: {error}") from None
            if own.fingerprint != source.fingerprint:
                raise ConfigError(
                    f"on {host}: {own.folder} holds other weights or another config than "
                    f"{source.folder} does where kvspan was started"
                )
            found[field.name] = dataclasses.replace(source, folder=own.folder, sharded=own.sharded)
    return dataclasses.replace(config, **found)


class RouterActor(Actor):
    """The router has a loop of its own, so Ray's only passes calls on."""

    _server: RouterServer

    def __init__(self) -> None:
        super().__init__()
        self._loop = LoopThread("kvspan-loop")
        self._desk = AdminQueue()

    async def start(
        self, model: ServedModel, settings: RouterSettings, secret: str
    ) -> tuple[int, int]:
        """Listen, not yet healthy. Returns the HTTP port and the gRPC port."""
        block_torch_import()
        from ..router.server import RouterServer

        async def listen() -> tuple[int, int]:
            self._server = RouterServer(model, settings, secret, self._desk)
            freeze_gc_heap()
            return await self._server.start()

        return await self._pass_on(listen())

    async def call(self, method: str, *arguments: Any) -> Any:
        """One of RouterServer's methods."""
        return await self._pass_on(getattr(self._server, method)(*arguments))

    async def news(self, seconds: float) -> tuple[AdminCall | None, dict[str, float]]:
        """An operator's order, if one comes in time, and which workers are silent for how long."""

        async def gather() -> tuple[AdminCall | None, dict[str, float]]:
            return await self._desk.next(seconds), self._server.unresponsive()

        return await self._pass_on(gather())

    async def answer(self, number: int, outcome: Any) -> None:
        await self._pass_on(self._desk.answer(number, outcome))

    async def _pass_on(self, coroutine: Any) -> Any:
        return await asyncio.wrap_future(self._loop.start(coroutine))


class MpsActor(Actor):
    """Owns its node's daemon."""

    _daemon: mps.MpsDaemon | None = None

    def ensure(self) -> str:
        self._daemon = self._daemon or mps.MpsDaemon()
        return self._daemon.ensure()

    def close(self) -> None:
        if self._daemon:
            self._daemon.close()

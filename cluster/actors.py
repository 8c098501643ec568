"""The Ray actors: a worker's rank, the router, and the supervisor's agent on a node.

Ray only starts and stops them. No request or token goes through Ray. Each actor imports its heavy
modules itself, so that the supervisor's process does not have to.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..core.addresses import bracket_host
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
from ..models.loading.source import ModelSource, find_local_copy
from ..router.intake.defaults import ServedModel
from ..worker.rendezvous import LOOPBACK, Rendezvous
from . import mps
from .admin_queue import AdminCall, AdminQueue
from .runtime.offline import restore_home
from .startup import CONNECTING_PHASE, ProcessActivity, measure_activity

if TYPE_CHECKING:
    from ..engine.worker import Worker
    from ..kernels.interface import Ops
    from ..router.server import RouterServer


class Actor:
    """The base class of every actor, which sets up the actor's process."""

    def __init__(self) -> None:
        restore_home()
        start_logging()


@dataclass(frozen=True)
class WorkerSpec:
    """The launch data that all ranks of one worker share."""

    name: str
    config: WorkerConfig
    transfer: TransferSettings
    secret: str
    nodes: tuple[str, ...] = ()  # the name of each rank's node


@dataclass(frozen=True)
class RankPlacement:
    """The launch data of one rank, which describes where it runs."""

    rank: int
    host: str  # the address of the rank's node
    num_ranks_on_node: int  # of the whole deployment, including this rank
    on_remote_node: bool  # whether this is not the supervisor's node, which checked the model
    mps_folder: str | None
    ranks_per_gpu: int = 0  # how many ranks share its GPU, including this one; 0 if it has no GPU
    core_board: str | None = None  # through which the node's ranks share cores (core/cores.py)


class RankActor(Actor):
    """One rank of a worker. Rank 0 also runs the worker's scheduler and gRPC server."""

    _run_future: Future[None]

    def __init__(self) -> None:
        super().__init__()
        self._loop = LoopThread("kvspan-loop")
        self._phase = "starting"

    def pid(self) -> int:
        return os.getpid()

    def open_rendezvous(self, host: str | None) -> Rendezvous:
        return Rendezvous.open(host)

    def start(
        self, spec: WorkerSpec, placement: RankPlacement, rendezvous: Rendezvous
    ) -> tuple[str, Report] | None:
        """Load this rank's share of the model.

        Rank 0 then starts the worker, and returns its address and first report. Other ranks
        return None.
        """
        if placement.mps_folder:
            os.environ[mps.PIPE_VARIABLE] = placement.mps_folder  # must precede CUDA's start
        from ..engine.executor.rank import Rank
        from ..transfer.transport.select import select_transport
        from ..worker.bootstrap import start_driver, start_follower

        config = dataclasses.replace(spec.config, ranks_per_gpu=max(placement.ranks_per_gpu, 1))
        if placement.on_remote_node:
            self._phase = "checking its copy of the model"  # a download logs its own progress
            config = with_local_models(config, placement.host)
        self._phase = "preparing its kernels"
        ops = _set_up_kernels(config, placement)
        transport_factory = select_transport(spec.transfer, ops.device, placement.host)
        # The address at which the worker's other ranks reach this one.
        rank_host = placement.host if rendezvous.host else LOOPBACK

        self._phase = CONNECTING_PHASE if config.parallel.world_size > 1 else "loading"
        store = rendezvous.join(placement.rank)
        rank = Rank(
            config,
            ops,
            transport_factory=transport_factory,
            index=placement.rank,
            store=store,
            host=rank_host,
            progress=self._on_load_progress,
            capture_progress=self._on_capture_progress,
        )
        freeze_gc_heap()
        if placement.rank != 0:
            self._run_future = self._loop.start(start_follower(rank, store, spec.secret))
            return None
        worker = self._loop.run(start_driver(config, rank, store, spec.secret, host=rank_host))
        self._phase = "warming up"
        return self._loop.run(self._start_service(spec, worker, placement.host))

    def startup_phase(self) -> str:
        """Return what `start` is doing now, in words for the log."""
        return self._phase

    def wait_until_stopped(self) -> None:
        """Block until the rank can no longer work."""
        self._run_future.result()

    def _on_load_progress(self, fraction: float) -> None:
        self._phase = f"loading, {fraction:.0%} of its layers"

    def _on_capture_progress(self, fraction: float) -> None:
        self._phase = f"capturing, {fraction:.0%} of its CUDA graphs"

    async def _start_service(
        self, spec: WorkerSpec, worker: Worker, host: str
    ) -> tuple[str, Report]:
        from ..worker.server import WorkerService

        service = WorkerService(spec.name, worker, spec.secret, nodes=spec.nodes)
        address = await service.start(bracket_host(host))
        await service.warm_up()
        self._run_future = self._loop.start(asyncio.wait_for(service.run_task, timeout=None))
        return address, service.report()


def _set_up_kernels(config: WorkerConfig, placement: RankPlacement) -> Ops:
    """Select the kernel back end, and give it this rank's share of the node's cores."""
    import torch

    from ..kernels.select import select_ops

    try:
        ops = select_ops(config.source.dtype, has_gpu=placement.ranks_per_gpu > 0)
    except ConfigError as error:
        raise ConfigError(f"on {placement.host}: {error}") from None
    num_threads = max(1, count_usable_cores() // placement.num_ranks_on_node)
    ops.num_threads = num_threads
    if placement.core_board and ops.name == "c":
        # A rank in another container cannot open the board, and keeps its even share.
        with contextlib.suppress(OSError):
            ops.cores = CoreSharing(placement.core_board, count_usable_cores())
    # With any other back end torch runs only small jobs, and its idle threads would spin.
    torch.set_num_threads(num_threads if ops.name == "torch" else 1)
    return ops


def with_local_models(config: WorkerConfig, host: str) -> WorkerConfig:
    """Return the config with each of its models pointing at this node's own copy."""
    local_sources = {}
    for field in dataclasses.fields(config):
        source = getattr(config, field.name)
        if isinstance(source, ModelSource):
            try:
                local_sources[field.name] = find_local_copy(source)
            except ConfigError as error:
                raise ConfigError(f"on {host}: {error}") from None
    return dataclasses.replace(config, **local_sources)


class RouterActor(Actor):
    """The router's process. The router has its own event loop, and Ray's only forwards calls."""

    _server: RouterServer

    def __init__(self) -> None:
        super().__init__()
        self._loop = LoopThread("kvspan-loop")
        self._admin_queue = AdminQueue()

    async def load(
        self, model: ServedModel, settings: RouterSettings, secret: str, replica: int, node: str
    ) -> None:
        """Build the router, which listens once its `start` is called."""
        block_torch_import()
        from ..router.server import RouterServer
        from ..router.service import RouterIdentity

        async def build() -> None:
            identity = RouterIdentity(replica, node)
            self._server = RouterServer(model, settings, secret, self._admin_queue, identity)
            freeze_gc_heap()

        await self._run_on_router_loop(build())

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call one of `RouterServer`'s async methods.

        A failure to reach a worker is returned, so that it is not taken for the router's own.
        """
        try:
            return await self._run_on_router_loop(getattr(self._server, method)(*arguments))
        except ConnectionError as error:
            return error

    async def poll(self, timeout: float) -> tuple[AdminCall | None, dict[str, float]]:
        """Wait for the next admin call.

        Returns the call, or None after the timeout, and for each unresponsive worker the seconds
        for which it has been silent.
        """

        async def collect() -> tuple[AdminCall | None, dict[str, float]]:
            admin_call = await self._admin_queue.next_call(timeout)
            return admin_call, self._server.unresponsive()

        return await self._run_on_router_loop(collect())

    async def complete_admin_call(self, call_id: int, result: Any) -> None:
        await self._run_on_router_loop(self._admin_queue.complete(call_id, result))

    async def _run_on_router_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return await asyncio.wrap_future(self._loop.start(coroutine))


class NodeActor(Actor):
    """The supervisor's agent on one node. It owns the MPS daemon, and looks at ranks' processes."""

    def __init__(self) -> None:
        super().__init__()
        self._daemon: mps.MpsDaemon | None = None
        self._daemon_lock = threading.Lock()

    def ensure_mps(self) -> str:
        """Start the MPS daemon if it is not running, and return its pipe directory."""
        with self._daemon_lock:
            if self._daemon is None:
                self._daemon = mps.MpsDaemon()
            return self._daemon.ensure_running()

    def terminate_mps_clients(self, pids: list[int]) -> None:
        if self._daemon:
            self._daemon.terminate_clients(pids)

    def measure_activity(self, pid: int) -> ProcessActivity:
        return measure_activity(pid)

    def close(self) -> None:
        if self._daemon:
            self._daemon.close()

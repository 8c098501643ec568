"""What runs inside Ray's actors. Ray starts and stops them; no request or token goes through it.

Each imports its heavy modules itself, so that the process which starts them needs none.
"""

from __future__ import annotations

import asyncio
import os
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.messages import Peer, Report
from ..core.process import LoopThread, do_without_torch, start_logging
from ..core.settings import RouterSettings
from ..engine.blueprint import Blueprint
from ..router.model import ServedModel

if TYPE_CHECKING:
    from ..router.server import RouterServer


class _Actor:
    def __init__(self, home: str) -> None:
        os.environ["HOME"] = home  # an embedded Ray runs under a stand-in
        start_logging()
        self._loop = LoopThread("kvspan-loop")


@dataclass(frozen=True)
class Assignment:
    """One worker's part in a deployment."""

    name: str
    blueprint: Blueprint
    meeting: Path  # a file that does not exist yet, through which its ranks find one another
    transfers: bool
    threads: int  # per rank
    secret: str


class RankActor(_Actor):
    _running: Future[None]

    def start(self, job: Assignment, index: int) -> tuple[str, Report] | None:
        """Load this rank's share of the model. Rank 0 then listens, and returns its address."""
        import torch

        from ..engine.rank import Rank
        from ..kernels.select import select_ops
        from ..transfer.nixl import NixlTransport
        from .assembly import HOST, lead, obey
        from .service import WorkerService

        ops = select_ops(job.blueprint.source.dtype)
        ops.threads = job.threads
        # Beside our own kernels torch has only small jobs, and its idle threads spin.
        torch.set_num_threads(job.threads if ops.name == "torch" else 1)
        store = torch.distributed.FileStore(str(job.meeting))
        rank = Rank(job.blueprint, ops, NixlTransport if job.transfers else None, index, store)
        if index:
            self._running = self._loop.start(obey(rank, store, job.secret))
            return None
        worker = self._loop.run(lead(job.blueprint, rank, store, job.secret))

        async def listen() -> tuple[WorkerService, str]:
            service = WorkerService(job.name, worker, job.secret)
            address = await service.start(HOST)
            await service.warm_up()
            return service, address

        service, address = self._loop.run(listen())
        self._running = self._loop.start(asyncio.wait_for(service.running, None))
        return address, service.report()

    def wait(self) -> None:
        """Ends only when the rank can no longer work."""
        self._running.result()


class RouterActor(_Actor):
    _server: RouterServer

    def start(self, model: ServedModel, settings: RouterSettings, secret: str) -> tuple[int, int]:
        """Listen, not yet healthy. Returns the HTTP port and the gRPC port."""
        do_without_torch()
        from ..router.server import RouterServer

        async def listen() -> tuple[int, int]:
            self._server = RouterServer(model, settings, secret)
            return await self._server.start()

        return self._loop.run(listen())

    def attach(self, peers: list[Peer]) -> None:
        self._loop.run(self._server.attach(peers))

    def wait(self) -> None:
        """Never returns, so the call ends only if the actor dies."""
        self._loop.run(asyncio.Event().wait())

    def stop(self) -> None:
        self._loop.run(self._server.stop())

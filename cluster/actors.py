"""What runs inside Ray's actors. Ray starts and stops them; no request or token goes through it.

Each imports its heavy modules itself, so that the process which starts them needs none.
"""

from __future__ import annotations

import asyncio
import os
from typing import TYPE_CHECKING

from ..core.messages import Peer, Report
from ..core.process import LoopThread, do_without_torch, start_logging
from ..core.settings import RouterSettings
from ..engine.blueprint import Blueprint
from ..router.model import ServedModel

if TYPE_CHECKING:
    from ..router.server import RouterServer
    from .service import WorkerService


class _Actor:
    def __init__(self, home: str) -> None:
        os.environ["HOME"] = home  # an embedded Ray runs under a stand-in
        start_logging()
        self._loop = LoopThread("kvspan-loop")


class WorkerActor(_Actor):
    _service: WorkerService

    def start(
        self, name: str, blueprint: Blueprint, transfers: bool, threads: int, secret: str
    ) -> tuple[str, Report]:
        """Load the model and listen. Returns the worker's address."""
        import torch

        from ..engine.crew import Crew
        from ..engine.rank import Rank
        from ..engine.worker import Worker
        from ..kernels.select import select_ops
        from ..transfer.nixl import NixlTransport
        from .service import WorkerService

        ops = select_ops(blueprint.source.dtype)
        ops.threads = threads
        # Beside our own kernels torch has only small jobs, and its idle threads spin.
        torch.set_num_threads(threads if ops.name == "torch" else 1)
        worker = Worker(blueprint, Crew(Rank(blueprint, ops, NixlTransport if transfers else None)))

        async def listen() -> tuple[str, Report]:
            self._service = WorkerService(name, worker, secret)
            return await self._service.start("127.0.0.1"), self._service.report()

        return self._loop.run(listen())

    def wait(self) -> None:
        """Raises when the worker fails, and does not return before."""

        async def failure() -> None:
            await self._service.running

        self._loop.run(failure())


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

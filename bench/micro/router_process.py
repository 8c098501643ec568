"""Runs a router in a process of its own, so that its CPU time can be measured alone."""

from __future__ import annotations

import asyncio
import multiprocessing
import time
from multiprocessing.connection import Connection
from typing import Any

import uvloop
from pydantic import SecretStr

from ...core.messages import Peer
from ...core.process import block_torch_import
from ...core.settings import RouterSettings
from ...engine.config import WorkerConfig
from ...router.intake.defaults import ServedModel

SECRET = "benchmark"


class RouterProcess:
    """A router whose `RouterServer` methods can be called from this process."""

    def __init__(self, config: WorkerConfig, replica: int = 0, num_routers: int = 1) -> None:
        source = config.source
        vocab_size = source.spec.vocab_size
        model = ServedModel(source.name, source.folder, vocab_size, config.max_model_len)
        context = multiprocessing.get_context("spawn")
        self._pipe, child_end = context.Pipe()
        arguments = (model, replica, num_routers, child_end)
        self.process = context.Process(target=_run_router, args=arguments, daemon=True)
        self.process.start()
        self.port = 0

    async def start(self, worker: str) -> None:
        """Begin to serve, in front of the decode worker at an address."""
        self.port, _ = await self.call("start")
        await self.call("attach", [Peer("decode", 0, worker)])

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the server. The name `cpu_seconds` returns the process's CPU time."""
        self._pipe.send((method, arguments))
        return await asyncio.to_thread(self._pipe.recv)


def _run_router(model: ServedModel, replica: int, num_routers: int, parent: Connection) -> None:
    block_torch_import()
    from ...router.server import RouterServer
    from ...router.service import RouterIdentity

    async def serve() -> None:
        settings = RouterSettings(
            replicas=num_routers, http_port=0, grpc_port=0, admin_token=SecretStr(SECRET)
        )
        server = RouterServer(model, settings, SECRET, identity=RouterIdentity(replica))
        while True:
            method, arguments = await asyncio.to_thread(parent.recv)
            if method == "cpu_seconds":
                parent.send(time.process_time())
            else:
                parent.send(await getattr(server, method)(*arguments))

    uvloop.run(serve())

"""A worker behind its private gRPC service (core/wire.py). Nothing here needs Ray."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc

from ..core import wire
from ..core.messages import (
    Abort,
    Failure,
    GroupReport,
    Peer,
    Report,
    Sampling,
    Submit,
    Token,
    Update,
)
from ..decode.importer import submit
from ..decode.origins import PeerOrigin
from ..engine.sequence import Sequence
from ..engine.worker import Worker
from ..prefill.exporter import Exporter
from ..transfer.protocol import Deadlines, FromReceiver, together


class WorkerService:
    """Every worker offers both roles; the router decides which it is asked to play.

    Without a transport, a worker can only compute prompts itself.
    """

    def __init__(
        self,
        name: str,
        worker: Worker,
        secret: str,
        deadlines: Deadlines | None = None,
    ) -> None:
        self.name, self.worker = name, worker
        self.transport = worker.crew.rank.staging.transport
        self._secret, self._deadlines = secret, deadlines or Deadlines()
        self._channels: dict[str, wire.Channel] = {}
        self._server = grpc.aio.server(options=wire.OPTIONS)
        self.running: asyncio.Task[None]  # ends only if the worker fails or is stopped

    async def start(self, host: str) -> str:
        """Returns the address that it listens on."""
        stream, unary = grpc.stream_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
        methods = {
            "Exchange": stream(self._exchange, wire.decoder(wire.Commands), wire.encode),
            "Export": stream(self._export, wire.decoder(FromReceiver), wire.encode),
            "Report": unary(self._report, wire.decoder(None), wire.encode),
        }
        handler = grpc.method_handlers_generic_handler(wire.SERVICE, methods)
        self._server.add_generic_rpc_handlers([handler])
        port = self._server.add_insecure_port(f"{host}:0")
        await self._server.start()
        self.running = asyncio.create_task(self._run())
        return f"{host}:{port}"

    async def warm_up(self) -> None:
        """Answer one request, so that kernels are compiled, or found wanting, before real ones."""
        worker, answered = self.worker, asyncio.Event()
        prompt = [0] * min(2, worker.blueprint.max_model_len - 1)
        submit(worker, 0, prompt, Sampling(max_tokens=1), lambda _: answered.set(), None)
        await answered.wait()
        worker.counters.prefill_tokens = 0
        if worker.stopped:
            await self.running

    async def stop(self) -> None:
        self.running.cancel()
        await asyncio.wait([self.running])
        await self._server.stop(None)
        for channel in self._channels.values():
            await channel.close()
        self.worker.crew.close()

    def report(self) -> Report:
        worker = self.worker
        pool, ops = worker.pool, worker.crew.rank.ops
        places = worker.blueprint.layout.places()
        return Report(
            pids=worker.crew.pids,
            device=str(ops.device),
            kernels=ops.name,
            transport=self.transport.name if self.transport else None,
            running=len(worker.scheduler.seated),
            waiting=len(worker.scheduler.waiting),
            pages_in_use=sum(pool.in_use) + worker.arena.buffers,
            cache_usage=pool.usage,
            bytes_per_token=[
                sum(g.bytes_per_token(place) for g in pool.groups) for place in places
            ],
            groups=[
                GroupReport(group.name, len(group.layers), group.block_size, group.page_bytes, held)
                for group, held in zip(pool.groups, pool.in_use, strict=True)
            ],
            counters=worker.counters,
        )

    def origin(self, peer: Peer) -> PeerOrigin:
        assert self.transport, "a worker that is given peers has a transport"
        if peer.address not in self._channels:
            self._channels[peer.address] = wire.Channel(peer.address, self._secret)
        channel = self._channels[peer.address]
        return PeerOrigin(
            self.worker, self.name, peer.name, channel, self.transport.name, self._deadlines
        )

    async def _run(self) -> None:
        try:
            await self.worker.run()
        except Exception:
            await self._server.stop(grace=0.2)  # the router and the peers see their calls end
            raise

    async def _report(self, _: None, context: Any) -> Report:
        await wire.require_secret(context, self._secret)
        return self.report()

    async def _export(self, _: Any, context: Any) -> None:
        await wire.require_secret(context, self._secret)
        if not self.transport:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this worker has no transport")
        await Exporter(self.worker, self._deadlines).export(context)

    async def _exchange(self, _: Any, context: Any) -> None:
        await wire.require_secret(context, self._secret)
        await _Exchange(self, context).run()


class _Exchange:
    """One router's stream: its requests, and their results batched into one message per step."""

    def __init__(self, service: WorkerService, context: Any) -> None:
        self._service, self._context = service, context
        self._sequences: dict[int, Sequence] = {}
        self._update = Update()
        self._due = asyncio.Event()

    async def run(self) -> None:
        try:
            async with together() as tasks:
                speaking = tasks.create_task(self._speak())
                while isinstance(commands := await self._context.read(), list):
                    for command in commands:
                        self._obey(command)
                speaking.cancel()
        finally:
            for sequence in self._sequences.values():
                self._service.worker.remove(sequence)

    def _obey(self, command: Submit | Abort) -> None:
        worker = self._service.worker
        if sequence := self._sequences.pop(command.id, None):
            worker.remove(sequence)
        if isinstance(command, Submit):
            origin = self._service.origin(command.prefill) if command.prefill else None
            self._sequences[command.id] = submit(
                worker, command.id, command.prompt, command.sampling, self._emit, origin
            )

    def _emit(self, message: Token | Failure) -> None:
        if isinstance(message, Token):
            self._update.tokens.append(message)
        else:
            self._update.failures.append(message)
        if isinstance(message, Failure) or message.finish:
            self._sequences.pop(message.id, None)
        self._due.set()

    async def _speak(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            update, self._update = self._update, Update()
            await self._context.write(update)

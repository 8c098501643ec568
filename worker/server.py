"""A worker's private gRPC server, which the router and other workers call (see core/wire.py)."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

import grpc
from msgspec.structs import replace

from ..cache.span_size import describe_group
from ..core import wire
from ..core.grammar import GrammarError
from ..core.messages import (
    CheckResult,
    GroupReport,
    Peer,
    Report,
    SamplingParams,
    SaveResult,
    WorkerLayout,
)
from ..decode.policy import DecodePolicy
from ..decode.router_stream import RouterStream
from ..engine.imports.peers import Peers
from ..engine.scheduler.request import PrefixState, Request
from ..engine.worker import Worker
from ..prefill.dense_export import DenseExporter
from ..prefill.exporter import Exporter
from ..prefill.producer_check import check_producer
from ..proto.producer_pb2_grpc import add_SpanSourceServicer_to_server
from ..transfer.dense.client import ExportInterrupted
from ..transfer.dense.server import SpanServer
from ..transfer.protocol import Deadlines, ReceiverMessage
from .snapshots import SnapshotManager
from .tiers import report_tiers, update_tier_counters


class WorkerService:
    """Runs a worker's step loop, and serves the worker over gRPC.

    Every worker can do both prefill and decode, and the router decides which to ask of it. A worker
    without a transport cannot transfer KV, so it computes every prompt itself.
    """

    def __init__(
        self,
        name: str,
        worker: Worker,
        secret: str,
        deadlines: Deadlines | None = None,
        nodes: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.worker = worker
        self.peers = Peers(worker, name, secret, deadlines or Deadlines())
        self.transport = self.peers.transport
        self.snapshots = SnapshotManager(name, worker)
        self._secret = secret
        self._nodes = nodes
        self._server = grpc.aio.server(options=wire.OPTIONS)
        self.run_task: asyncio.Task[None]  # ends only if the worker fails or is stopped

    async def start(self, host: str) -> str:
        """Start the worker and listen on a free port. Returns the HOST:PORT."""
        stream = grpc.stream_stream_rpc_method_handler
        unary = grpc.unary_unary_rpc_method_handler
        methods = {
            "Exchange": stream(self._exchange, wire.decoder(wire.Commands), wire.encode),
            "Export": stream(self._export, wire.decoder(ReceiverMessage), wire.encode),
            "Report": unary(self._report, wire.decoder(None), wire.encode),
            "Save": unary(self._save, wire.decoder(None), wire.encode),
            "Check": unary(self._check, wire.decoder(Peer), wire.encode),
        }
        handler = grpc.method_handlers_generic_handler(wire.SERVICE, methods)
        self._server.add_generic_rpc_handlers([handler])
        token = self.worker.config.options.producer_token
        if token:
            span_server = SpanServer(DenseExporter(self.peers), token, self.peers.deadlines)
            add_SpanSourceServicer_to_server(span_server, self._server)
        port = self._server.add_insecure_port(f"{host}:0")
        await self._server.start()
        self.run_task = asyncio.create_task(self._run())
        self.peers.address = f"{host}:{port}"
        return self.peers.address

    async def warm_up(self) -> None:
        """Run one dummy request, and then restore the cache snapshot if there is one.

        The request makes kernels compile, or fail to, before any real request arrives.
        """
        worker = self.worker
        answered = asyncio.Event()
        prompt = [0] * min(2, worker.config.max_model_len - 1)
        request = Request(
            id=0,
            tokens=prompt,
            sampling=SamplingParams(max_tokens=1),
            policy=DecodePolicy(),
            emit=lambda _: answered.set(),
            prefix=PrefixState(enabled=False),
        )
        worker.add(request)
        if worker.config.tokenizer_json:
            # Loading it holds the GIL, which would stall every stream at the first grammar.
            with contextlib.suppress(GrammarError):  # Each grammar then gets this error.
                await asyncio.to_thread(worker.grammar_masks.compiler.load)
        await answered.wait()
        if worker.tower_loader and worker.config.preloads_tower:
            await worker.tower_loader.load()
        worker.counters.prefill_tokens = 0
        if not worker.stop_reason:
            await self.snapshots.restore()
        if worker.stop_reason:
            await self.run_task  # raises the error that stopped the worker

    async def stop(self) -> None:
        await self.snapshots.close()
        if self.worker.store and not self.run_task.done():
            await self.worker.store.flush()
        self.run_task.cancel()
        await asyncio.wait([self.run_task])
        await self._server.stop(None)
        await self.peers.close()
        self.worker.executor.close()

    def report(self) -> Report:
        """Return the worker's current state, for the router's status page and metrics."""
        worker = self.worker
        pool = worker.pool
        ops = worker.executor.rank.ops
        host_tier = worker.cache.host
        update_tier_counters(worker)
        bytes_per_token = [
            sum(group.bytes_per_token(rank_info) for group in pool.groups)
            for rank_info in worker.config.parallel.rank_infos()
        ]
        return Report(
            pids=worker.executor.pids,
            device=str(ops.device),
            kernels=ops.name,
            transport=self.transport.name if self.transport else None,
            running=len(worker.scheduler.running),
            waiting=len(worker.scheduler.waiting),
            pages_in_use=sum(pool.num_in_use) + worker.staging_allocator.num_buffers,
            cache_usage=pool.usage,
            bytes_per_token=bytes_per_token,
            groups=[self._group_report(group_id) for group_id in range(len(pool.groups))],
            counters=worker.counters,
            identity=worker.config.identity,
            fabric=self.transport.fabric if self.transport else None,
            cache_tokens=worker.executor.rank.cache_tokens,
            cache_bytes=pool.num_slabs * pool.slab_bytes,
            host_usage=host_tier.tree.pool.occupancy if host_tier else 0.0,
            libraries=worker.executor.rank.libraries,
            nodes=self._nodes,
            layout=self._layout(),
            tiers=report_tiers(worker),
        )

    def _layout(self) -> WorkerLayout:
        config = self.worker.config
        settings = config.settings
        return WorkerLayout(
            tp=settings.tp,
            pp=settings.pp,
            dcp=settings.dcp,
            expert_parallel=settings.expert_parallel,
            block_size=settings.block_size,
            kv_dtype=config.source.dtype if settings.kv_dtype == "auto" else settings.kv_dtype,
        )

    def _group_report(self, group_id: int) -> GroupReport:
        pool = self.worker.pool
        host_tier = self.worker.cache.host
        return replace(
            describe_group(pool.groups[group_id]),
            pages_in_use=pool.num_in_use[group_id],
            pages_cached=pool.num_allocated[group_id] - pool.num_in_use[group_id],
            host_pages=host_tier.tree.pool.num_allocated[group_id] if host_tier else 0,
        )

    async def _run(self) -> None:
        try:
            await self.worker.run()
        except Exception:
            # End all open calls, so that the router and other workers notice the failure.
            await self._server.stop(grace=0.2)
            raise

    async def _report(self, _: None, context: Any) -> Report:
        await wire.require_secret(context, self._secret)
        return self.report()

    async def _save(self, _: None, context: Any) -> SaveResult:
        await wire.require_secret(context, self._secret)
        return await self.snapshots.save()

    async def _check(self, producer: Peer, context: Any) -> CheckResult:
        await wire.require_secret(context, self._secret)
        try:
            return CheckResult(await check_producer(self.peers, producer))
        except ExportInterrupted as error:
            return await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    async def _export(self, _: Any, context: Any) -> None:
        await wire.require_secret(context, self._secret)
        if not self.transport:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this worker has no transport")
        await Exporter(self.peers).export(context)

    async def _exchange(self, _: Any, context: Any) -> None:
        await wire.require_secret(context, self._secret)
        await RouterStream(self.peers, context).run()

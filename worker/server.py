"""A worker behind its private gRPC service (core/wire.py). Nothing here needs Ray."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc

from ..cache.pool import max_sequence_length
from ..core import wire
from ..core.messages import GroupReport, Report, SamplingParams, SaveResult
from ..decode.router_stream import RouterStream
from ..engine.imports.peers import Peers
from ..engine.scheduler.request import PrefixState, Request
from ..engine.worker import Worker
from ..prefill.exporter import Exporter
from ..transfer.protocol import Deadlines, ReceiverMessage
from .snapshots import SnapshotManager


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
        self.peers = Peers(worker, name, secret, deadlines or Deadlines())
        self.transport = self.peers.transport
        self.snapshots = SnapshotManager(name, worker)
        self._secret = secret
        config = worker.config
        size, step = worker.executor.rank.cache_size, config.max_batch_tokens
        self._cache_tokens = max_sequence_length(config.groups, size, step, 2**31)
        self._server = grpc.aio.server(options=wire.OPTIONS)
        self.run_task: asyncio.Task[None]  # ends only if the worker fails or is stopped

    async def start(self, host: str) -> str:
        """Returns the address that it listens on."""
        stream, unary = grpc.stream_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
        methods = {
            "Exchange": stream(self._exchange, wire.decoder(wire.Commands), wire.encode),
            "Export": stream(self._export, wire.decoder(ReceiverMessage), wire.encode),
            "Report": unary(self._report, wire.decoder(None), wire.encode),
            "Save": unary(self._save, wire.decoder(None), wire.encode),
        }
        handler = grpc.method_handlers_generic_handler(wire.SERVICE, methods)
        self._server.add_generic_rpc_handlers([handler])
        port = self._server.add_insecure_port(f"{host}:0")
        await self._server.start()
        self.run_task = asyncio.create_task(self._run())
        self.peers.address = f"{host}:{port}"
        return self.peers.address

    async def warm_up(self) -> None:
        """Answer one request, so that kernels are compiled, or found wanting, before real ones.

        Then restore the cache, if one was saved.
        """
        worker, answered = self.worker, asyncio.Event()
        prompt = [0] * min(2, worker.config.max_model_len - 1)
        sampling, reuse = SamplingParams(max_tokens=1), PrefixState(enabled=False)
        worker.add(Request(0, prompt, sampling, lambda _: answered.set(), prefix=reuse))
        await answered.wait()
        worker.counters.prefill_tokens = 0
        if not worker.stop_reason:
            await self.snapshots.restore()
        if worker.stop_reason:
            await self.run_task

    async def stop(self) -> None:
        await self.snapshots.close()
        self.run_task.cancel()
        await asyncio.wait([self.run_task])
        await self._server.stop(None)
        await self.peers.close()
        self.worker.executor.close()

    def report(self) -> Report:
        worker = self.worker
        pool, ops = worker.pool, worker.executor.rank.ops
        places, host = worker.config.parallel.rank_infos(), worker.cache.host
        worker.counters.offloaded_bytes = host.offloaded_bytes if host else 0
        return Report(
            pids=worker.executor.pids,
            device=str(ops.device),
            kernels=ops.name,
            transport=self.transport.name if self.transport else None,
            running=len(worker.scheduler.running),
            waiting=len(worker.scheduler.waiting),
            pages_in_use=sum(pool.num_in_use) + worker.staging_allocator.num_buffers,
            cache_usage=pool.usage,
            bytes_per_token=[
                sum(g.bytes_per_token(place) for g in pool.groups) for place in places
            ],
            groups=[self._group_report(g) for g in range(len(pool.groups))],
            counters=worker.counters,
            identity=worker.config.identity,
            fabric=self.transport.fabric if self.transport else None,
            cache_tokens=self._cache_tokens,
            cache_bytes=pool.num_slabs * pool.slab_bytes,
            host_usage=host.tree.pool.occupancy if host else 0.0,
        )

    def _group_report(self, g: int) -> GroupReport:
        pool, host = self.worker.pool, self.worker.cache.host
        group = pool.groups[g]
        geometry, size = group.spec, len(group.layers) * group.spec.row_bytes
        return GroupReport(
            group.name,
            len(group.layers),
            group.block_size,
            group.page_bytes,
            pages_in_use=pool.num_in_use[g],
            reach=geometry.reach,
            extent=geometry.extent,
            span_bytes_per_token=0 if group.is_recurrent else size // geometry.stride,
            span_fixed_bytes=size if group.is_recurrent else 0,
            pages_cached=pool.num_allocated[g] - pool.num_in_use[g],
            host_pages=host.tree.pool.num_allocated[g] if host else 0,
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

    async def _save(self, _: None, context: Any) -> SaveResult:
        await wire.require_secret(context, self._secret)
        return await self.snapshots.save()

    async def _export(self, _: Any, context: Any) -> None:
        await wire.require_secret(context, self._secret)
        if not self.transport:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this worker has no transport")
        await Exporter(self.peers).export(context)

    async def _exchange(self, _: Any, context: Any) -> None:
        await wire.require_secret(context, self._secret)
        await RouterStream(self.peers, context).run()

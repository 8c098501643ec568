"""Times a 64 MiB span from a producer on this host, against one from our own worker."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection

import grpc
import torch
import uvloop

from ...core import wire
from ...core.parallel import ParallelConfig
from ...proto import producer_pb2 as pb
from ...proto.producer_pb2_grpc import add_SpanSourceServicer_to_server
from ...transfer.dense.cache import DenseCache
from ...transfer.dense.client import request_span
from ...transfer.dense.receiver import DenseReceiver
from ...transfer.dense.server import ExportArena, SpanServer
from ...transfer.protocol import Deadlines
from ...transfer.transport.nixl import NixlTransport
from ..harness import interleaved_medians
from .kv_transfer import LAYER_SPEC, LAYERS, TOKENS, TransferHarness, transfer_harness
from .suite import Figure

_TOKEN = "benchmark"


class _FixedProvider:
    """A DenseProvider whose span is always ready, as the worker's is in kv_transfer.py."""

    def __init__(self) -> None:
        self._cache = DenseCache()
        for layer in range(LAYERS):
            for spec in LAYER_SPEC.tensors:
                values = torch.randn(spec.num_heads, len(TOKENS), *spec.shape)
                self._cache.add(layer, spec.name, spec.axes, values.bfloat16(), first_row=0)

    @contextlib.asynccontextmanager
    async def compute(self, prompt: pb.SpanRequest) -> AsyncIterator[DenseCache]:
        yield self._cache

    def load(self) -> pb.Load:
        return pb.Load()


def _run_producer(_: ParallelConfig, parent: Connection) -> None:
    """Run the producer's process. It answers each message from its parent with its CPU time."""
    torch.set_num_threads(1)
    arenas = {NixlTransport.name: ExportArena(NixlTransport)}

    async def serve() -> None:
        server = grpc.aio.server(options=wire.OPTIONS)
        span_server = SpanServer(_FixedProvider(), _TOKEN, Deadlines(), arenas.get)
        add_SpanSourceServicer_to_server(span_server, server)
        parent.send_bytes(b"127.0.0.1:%d" % server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        while await asyncio.to_thread(parent.recv_bytes):
            parent.send_bytes(repr(time.process_time()).encode())

    uvloop.run(serve())


class _ProducerHarness(TransferHarness):
    run_sender = staticmethod(_run_producer)
    transport = NixlTransport.name

    async def receive(self) -> tuple[str, dict[str, int]]:
        side = self.side
        prompt = pb.SpanRequest(token_ids=TOKENS, transport=self.transport)
        async with request_span("producer", self.address, _TOKEN, prompt, Deadlines()) as call:
            allocator = side.staging_allocator
            receiver = DenseReceiver(call, side.req_blocks, allocator, side, Deadlines())
            return call.peer, await receiver.receive(side.span())


def measure(_: str) -> list[Figure]:
    layout = ParallelConfig(LAYERS)
    with (
        transfer_harness(layout, layout, block_size=32) as worker,
        transfer_harness(layout, layout, block_size=32, harness=_ProducerHarness) as producer,
    ):

        def time_in_stream() -> float:
            producer.transport = ""
            elapsed = producer.wall_time()
            producer.transport = NixlTransport.name
            return elapsed

        worker_ms, producer_ms, worker_cpu_ms, producer_cpu_ms, stream_ms = interleaved_medians(
            21,
            worker.wall_time,
            producer.wall_time,
            worker.cpu_time,
            producer.cpu_time,
            time_in_stream,
        )
    baseline = "from a worker"
    return [
        Figure("64 MiB from a producer", producer_ms, baseline, worker_ms, at_most=1.5),
        Figure("its CPU time, on both sides", producer_cpu_ms, baseline, worker_cpu_ms),
        Figure("the same span inside gRPC", stream_ms, baseline, worker_ms),
    ]

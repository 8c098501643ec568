"""A hand-over between two processes, by the workers' own code over gRPC and NIXL, with no model."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import grpc
import torch
import uvloop

from ...cache.groups import build_groups
from ...cache.pool import PagePool
from ...cache.request_blocks import RequestBlocks
from ...cache.spec import KVCacheSpec, TensorSpec
from ...cache.storage import KVStorage
from ...core import wire
from ...core.aio import when_all
from ...core.parallel import ParallelConfig
from ...core.process import LoopThread
from ...core.settings import TransferSettings
from ...kernels.c.ops import COps
from ...kernels.device import DeviceQueue
from ...prefill.sender import Sender
from ...transfer.protocol import Deadlines, Pull, ReceiverMessage
from ...transfer.remote import RemoteReader
from ...transfer.span.span import Span
from ...transfer.staging.allocator import StagingAllocator
from ...transfer.staging.commands import TransferCommand
from ...transfer.staging.executor import Staging
from ...transfer.transport.nixl import NixlTransport

# Llama 3.1 8B's cache, of which 512 tokens are 64 MiB.
LAYERS, SPAN_BYTES = 32, 64 << 20
_TOKENS = list(range(512))
_LAYER = KVCacheSpec(
    "full", tuple(TensorSpec(n, 8, ("dim",), (128,), "bfloat16") for n in ("key", "value"))
)


class _Side:
    """All ranks of one worker, holding pages for the span. As a supply, it is always ready."""

    def __init__(self, layout: ParallelConfig, block_size: int) -> None:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        torch.set_num_threads(1)
        groups = build_groups(((_LAYER,),) * LAYERS, block_size, layout)
        ops, staging_size = COps(torch.bfloat16), TransferSettings().staging_size
        size = groups[0].page_bytes * len(groups[0].blocks(0, len(_TOKENS)))
        self.stagings = []
        for rank in range(layout.world_size):
            storage = KVStorage(groups, size, 1, 1, ops, rank)
            storage.pool.view(torch.int64).random_()
            lane = DeviceQueue(ops.device, "kvspan-rank")
            self.stagings.append(Staging(staging_size, storage, ops, lane, NixlTransport))
        self.endpoints = [s.transport.endpoint for s in self.stagings if s.transport]
        self.layout, self.staging_allocator = layout, StagingAllocator(staging_size)
        self.req_blocks = RequestBlocks(PagePool(groups, size))
        self.req_blocks.allocate(0, len(_TOKENS))

    def span(self) -> Span:
        return Span(self.req_blocks.pool.groups, "benchmark", "tokens", len(_TOKENS))

    def execute_transfer(self, commands: Sequence[TransferCommand]) -> asyncio.Future[Any]:
        return when_all([s.obey(order) for s, order in zip(self.stagings, commands, strict=True)])

    breaks: Sequence[int] = ()

    def is_computed(self, num_tokens: int) -> bool:
        return True

    async def wait_for_progress(self) -> None: ...

    async def ping(self) -> None: ...

    def compute_stats(self) -> tuple[float, float, int]:
        return 0.0, 0.0, 0

    def release(self) -> None: ...


def _send(layout: ParallelConfig, parent: Connection) -> None:
    """The sending process. It answers each message from its parent with its own CPU time."""
    side = _Side(layout, 16)

    async def export(_: Any, link: Any) -> None:
        await Sender(link, await link.read(), side.staging_allocator, side, Deadlines()).send(
            side.span(), side
        )

    async def serve() -> None:
        server = grpc.aio.server(options=wire.OPTIONS)
        method = grpc.stream_stream_rpc_method_handler(
            export, wire.decoder(ReceiverMessage), wire.encode
        )
        handler = grpc.method_handlers_generic_handler(wire.SERVICE, {"Export": method})
        server.add_generic_rpc_handlers([handler])
        parent.send_bytes(b"127.0.0.1:%d" % server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        while await asyncio.to_thread(parent.recv_bytes):
            parent.send_bytes(repr(time.process_time()).encode())

    uvloop.run(serve())


class TransferHarness:
    def __init__(self, side: _Side, sender: Connection) -> None:
        self._side, self._sender = side, sender
        self._address = sender.recv_bytes().decode()
        self._loop = LoopThread("kvspan-loop")
        self._channel: wire.WorkerChannel | None = None
        for _ in range(3):  # to connect, and to touch the staging memory
            self.wall_time()

    def wall_time(self) -> float:
        """Milliseconds from asking for the span until its last page is written."""
        return self._loop.run(self._pull())

    def cpu_time(self) -> float:
        """Milliseconds of CPU that both processes spend on it."""
        before = self._cpu_seconds()
        self.wall_time()
        return (self._cpu_seconds() - before) * 1000

    def _cpu_seconds(self) -> float:
        self._sender.send_bytes(b"?")
        return float(self._sender.recv_bytes()) + time.process_time()

    async def _pull(self) -> float:
        self._channel = self._channel or wire.WorkerChannel(self._address, "")
        side, began = self._side, time.perf_counter()
        pull = Pull("benchmark", _TOKENS, side.layout, side.staging_allocator.chunk_bytes)
        feed = RemoteReader("sender", self._channel, pull, Deadlines())
        sizes = await feed.receive_into(side.span(), side.req_blocks, side.staging_allocator, side)
        written = await side.staging_allocator.acquire(
            side.staging_allocator.quota, feed.peer
        )  # once all else is back
        elapsed = time.perf_counter() - began
        side.staging_allocator.release(written)
        assert sum(sizes.values()) == SPAN_BYTES
        return elapsed * 1000


@contextlib.contextmanager
def transfer_harness(
    sender: ParallelConfig, receiver: ParallelConfig, block_size: int
) -> Iterator[TransferHarness]:
    """From pages of 16 tokens to pages of `block_size`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_send, args=(sender, theirs))
    process.start()
    theirs.close()
    side = _Side(receiver, block_size)
    try:
        yield TransferHarness(side, ours)
    finally:
        for staging in side.stagings:
            staging.close()
        process.kill()
        process.join()

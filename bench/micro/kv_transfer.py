"""Runs the workers' KV transfer between two processes, over gRPC and NIXL, with no model."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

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
from ...core.defaults import MIN_STAGING_SIZE
from ...core.parallel import ParallelConfig
from ...core.process import LoopThread
from ...core.prompt import Prompt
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
LAYERS = 32
SPAN_BYTES = 64 << 20
TOKENS = list(range(512))
LAYER_SPEC = KVCacheSpec(
    "full", tuple(TensorSpec(name, 8, ("dim",), (128,), "bfloat16") for name in ("key", "value"))
)


class _Side:
    """All ranks of one worker, with pages for the span. It is also an always-ready ExportSource."""

    breaks: Sequence[int] = ()
    by_layer = False

    def __init__(self, parallel: ParallelConfig, block_size: int) -> None:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        torch.set_num_threads(1)
        groups = build_groups(((LAYER_SPEC,),) * LAYERS, block_size, parallel)
        ops = COps(torch.bfloat16)
        staging_size = MIN_STAGING_SIZE
        size = groups[0].page_bytes * len(groups[0].blocks(0, len(TOKENS)))
        self.stagings = []
        for rank in range(parallel.world_size):
            storage = KVStorage(groups, size, max_running=1, max_length=1, ops=ops, rank=rank)
            storage.pool.view(torch.int64).random_()
            device_queue = DeviceQueue(ops.device, "kvspan-rank")
            self.stagings.append(Staging(staging_size, storage, ops, device_queue, NixlTransport))
        self.endpoints = [
            staging.transport.endpoint for staging in self.stagings if staging.transport
        ]
        self.parallel = parallel
        self.staging_allocator = StagingAllocator(staging_size)
        self.req_blocks = RequestBlocks(PagePool(groups, size))
        self.req_blocks.allocate(0, len(TOKENS))

    def span(self) -> Span:
        return Span(self.req_blocks.pool.groups, "benchmark", "tokens", len(TOKENS))

    def execute_transfer(self, commands: Sequence[TransferCommand]) -> asyncio.Future[Any]:
        by_rank = zip(self.stagings, commands, strict=True)
        return when_all([staging.execute(command) for staging, command in by_rank])

    def is_computed(self, num_tokens: int) -> bool:
        return True

    def computing_step(self, num_tokens: int) -> None: ...

    async def wait_for_progress(self) -> None: ...

    async def ping(self) -> None: ...

    def compute_stats(self) -> tuple[float, float, int]:
        return 0.0, 0.0, 0

    def release(self) -> None: ...


def _run_sender(parallel: ParallelConfig, parent: Connection) -> None:
    """Run the sending process. It answers each message from its parent with its CPU time."""
    side = _Side(parallel, block_size=16)

    async def export(_: Any, stream: Any) -> None:
        pull = await stream.read()
        sender = Sender(stream, pull, side.staging_allocator, side, Deadlines())
        await sender.send(side.span(), side)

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
    """The receiving side, which pulls the span and times it."""

    run_sender = staticmethod(_run_sender)

    def __init__(self, side: _Side, sender: Connection) -> None:
        self.side = side
        self._sender = sender
        self.address = sender.recv_bytes().decode()
        self._loop = LoopThread("kvspan-loop")
        self._channel: wire.WorkerChannel | None = None
        for _ in range(3):  # to connect, and to touch the staging memory
            self.wall_time()

    def wall_time(self) -> float:
        """Return the milliseconds from asking for the span until its last page is written."""
        return self._loop.run(self._pull())

    def cpu_time(self) -> float:
        """Return the milliseconds of CPU that both processes spend on one transfer."""
        before = self._cpu_seconds()
        self.wall_time()
        return (self._cpu_seconds() - before) * 1000

    def _cpu_seconds(self) -> float:
        self._sender.send_bytes(b"?")
        return float(self._sender.recv_bytes()) + time.process_time()

    async def receive(self) -> tuple[str, dict[str, int]]:
        """Receive the span. Return the peer whose quota it used, and its bytes by group."""
        self._channel = self._channel or wire.WorkerChannel(self.address, "")
        side = self.side
        allocator = side.staging_allocator
        pull = Pull("benchmark", Prompt(TOKENS), side.parallel, allocator.chunk_bytes)
        reader = RemoteReader("sender", self._channel, pull, Deadlines())
        return reader.peer, await reader.receive_into(side.span(), side.req_blocks, allocator, side)

    async def _pull(self) -> float:
        start = time.perf_counter()
        peer, sizes = await self.receive()
        # Acquiring the whole quota waits until every buffer has been written to its pages.
        allocator = self.side.staging_allocator
        lease = await allocator.acquire(allocator.quota, peer)
        elapsed = time.perf_counter() - start
        allocator.release(lease)
        assert sum(sizes.values()) == SPAN_BYTES
        return elapsed * 1000


_Harness = TypeVar("_Harness", bound=TransferHarness)


@contextlib.contextmanager
def transfer_harness(
    sender: ParallelConfig,
    receiver: ParallelConfig,
    block_size: int,
    harness: type[_Harness] = TransferHarness,
) -> Iterator[_Harness]:
    """Start a sender with block size 16, and yield a receiver with `block_size`."""
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=harness.run_sender, args=(sender, child_end))
    process.start()
    child_end.close()
    side = _Side(receiver, block_size)
    try:
        yield harness(side, parent_end)
    finally:
        for staging in side.stagings:
            staging.close()
        process.kill()
        process.join()

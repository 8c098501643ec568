"""The receiver's half of the published Export call."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import Any, NoReturn

import grpc
import numpy as np
import torch

from ...core import wire
from ...core.aio import first_of
from ...core.channels import bearer_metadata
from ...core.dtypes import ITEM_SIZE
from ...proto import producer_pb2 as pb
from ...proto.producer_pb2_grpc import SpanSourceStub
from ..protocol import Deadlines
from ..span.dense import EntrySlice
from ..span.manifest import SpanEntry, SpanError
from ..transport.base import StagingEndpoint
from .cache import DenseCache

_MAX_DETAILS_LENGTH = 500
_DOWNLOAD_BYTES = 16 << 20  # in one read


class ExportInterrupted(SpanError):
    """The sender was lost or silent, which says nothing against its spans."""


class ExportCall:
    """A DenseReader for one call of a SpanSource's Export."""

    def __init__(self, peer: str, stub: Any, token: str, deadlines: Deadlines) -> None:
        self.peer = peer
        self.entries: Sequence[SpanEntry] = ()
        self.endpoint: StagingEndpoint | None = None
        self.manifest = pb.Manifest()
        self._stub = stub
        self._metadata = bearer_metadata(token)
        self._deadlines = deadlines
        self._call = stub.Export(metadata=self._metadata)
        # Replies come in the order of the requests, and both locks serve their waiters in order.
        self._write_lock = asyncio.Lock()
        self._read_lock = asyncio.Lock()

    async def start(self, prompt: pb.SpanRequest) -> None:
        """Send the prompt, and wait for its manifest for as long as the sender is alive."""
        asking = self._ask(pb.ExportRequest(prompt=prompt), self._deadlines.produce, "manifest")
        jobs: list[Awaitable[Any]] = [asking, self._watch_sender()]
        self.manifest = await first_of(jobs)
        self.entries = [
            SpanEntry(
                layer=entry.layer,
                name=entry.name,
                axes=tuple(entry.axes),
                shape=tuple(entry.shape),
                dtype=entry.dtype,
                first_row=entry.first_row,
            )
            for entry in self.manifest.entries
        ]
        if self.manifest.HasField("memory"):
            memory = self.manifest.memory
            self.endpoint = StagingEndpoint(
                name=memory.agent,
                metadata=memory.metadata,
                address=memory.address,
                size=memory.size,
                gpu=memory.gpu if memory.HasField("gpu") else None,
                machine=memory.machine,
                ports=tuple(memory.ports),
            )

    async def read(self, slices: list[EntrySlice]) -> bytes | int:
        request = pb.ExportRequest()
        for entry, start, stop in slices:
            request.read.slices.add(entry=entry, start=start, stop=stop)
        return await self._ask(request, self._deadlines.read, "data", "staged")

    async def release(self, offset: int) -> None:
        request = pb.ExportRequest(release=offset)
        if await self._ask(request, self._deadlines.read, "released") != offset:
            raise SpanError("the sender confirmed another read than the one that was released")

    async def download(self) -> DenseCache:
        """Read the whole span through the call itself. The entries must be trusted or checked."""
        cache = DenseCache(cached_tokens=self.manifest.cached_tokens)
        for index, entry in enumerate(self.entries):
            num_heads, num_rows, *row_shape = entry.shape
            row_bytes = math.prod(row_shape) * ITEM_SIZE[entry.dtype]
            values = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype))
            step = max(1, _DOWNLOAD_BYTES // (num_heads * row_bytes))
            for start, stop in itertools.pairwise([*range(0, num_rows, step), num_rows]):
                data = await self.read([EntrySlice(index, start, stop)])
                if not isinstance(data, bytes) or len(data) != values[:, start:stop].nbytes:
                    raise SpanError(f"layer {entry.layer} {entry.name}: a read gave other bytes")
                target = values.flatten(2).view(torch.uint8).numpy()[:, start:stop]
                target[:] = np.frombuffer(data, np.uint8).reshape(target.shape)
            cache.add(entry.layer, entry.name, entry.axes[2:], values, entry.first_row)
        return cache

    def cancel(self) -> None:
        self._call.cancel()

    async def _ask(self, request: pb.ExportRequest, seconds: float, *kinds: str) -> Any:
        """Send a request, and return the value of its reply, which must be of one of `kinds`."""
        try:
            async with asyncio.timeout(seconds):
                async with self._write_lock:
                    # A write fails only once the call has, and reading then gives the cause.
                    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                        await self._call.write(request)
                async with self._read_lock:
                    reply = await self._call.read()
        except TimeoutError:
            raise ExportInterrupted(f"no {kinds[0]} came in {seconds:g} s") from None
        except grpc.aio.AioRpcError as error:
            raise _describe_failure(error) from None
        kind = reply.WhichOneof("kind") if isinstance(reply, pb.ExportReply) else None
        if kind not in kinds:
            raise SpanError(f"expected {' or '.join(kinds)}, got {kind or 'nothing'}")
        return getattr(reply, kind)

    async def _watch_sender(self) -> NoReturn:
        """Raise once the sender no longer answers."""
        while True:
            await asyncio.sleep(self._deadlines.heartbeat)
            try:
                await self._stub.GetLoad(
                    pb.LoadRequest(), metadata=self._metadata, timeout=self._deadlines.silence
                )
            except grpc.aio.AioRpcError as error:
                raise _describe_failure(error) from None


def _describe_failure(error: grpc.aio.AioRpcError) -> SpanError:
    lost = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
    details = " ".join((error.details() or error.code().name).split())[:_MAX_DETAILS_LENGTH]
    return ExportInterrupted(details) if lost else SpanError(details)


@contextlib.asynccontextmanager
async def request_span(
    peer: str,
    address: str,
    token: str,
    prompt: pb.SpanRequest,
    deadlines: Deadlines,
    instance: str = "",
) -> AsyncIterator[ExportCall]:
    """Ask a SpanSource for a span, and yield the call once it has the manifest.

    `instance` is that with which a producer joined. A request may ask it long after it has left,
    when a program with other weights has its address.

    Any SpanError, even one from the block, is made to name the peer.
    """
    async with wire.open_dns_channel(address) as channel:
        call = ExportCall(peer, SpanSourceStub(channel), token, deadlines)
        try:
            await call.start(prompt)
            if call.manifest.instance != instance:
                raise SpanError("the manifest's instance is not that of the producer that joined")
            yield call
        except SpanError as error:
            raise type(error)(f"KV transfer from {peer}: {error}") from None
        finally:
            call.cancel()

"""The sender's half of the published Export call, for producers and for workers alike."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol

import grpc
from msgspec.structs import asdict

from ...core.channels import has_bearer_secret
from ...core.errors import RequestError
from ...kernels.device import allocate_bytes
from ...proto import producer_pb2 as pb
from ...proto.producer_pb2_grpc import SpanSourceServicer
from ..protocol import Deadlines
from ..span.dense import MAX_CHUNK_BYTES, EntrySlice
from ..span.manifest import SpanError
from ..transport.base import TransportFactory
from .cache import DenseCache

_SLOT_BYTES = MAX_CHUNK_BYTES
_NUM_SLOTS = 8
_MAX_READ_BYTES = 128 << 20
_MAX_DETAILS_LENGTH = 500
_Context = grpc.aio.ServicerContext


class DenseProvider(Protocol):
    """Computes the spans that a SpanServer hands over."""

    def compute(self, prompt: pb.SpanRequest) -> AbstractAsyncContextManager[DenseCache]:
        """Yield a prompt's span, which stays valid in the block. Raise SpanError to refuse."""
        ...

    def load(self) -> pb.Load: ...


class ExportArena:
    """Host memory that is registered with a transport, in slots that each hold one read."""

    def __init__(self, transport_factory: TransportFactory) -> None:
        self.memory = allocate_bytes(_NUM_SLOTS * _SLOT_BYTES)
        self.transport = transport_factory(self.memory)
        # A stack, so that slots which are never needed stay untouched.
        self.free_offsets = list(reversed(range(0, len(self.memory), _SLOT_BYTES)))

    def describe(self) -> pb.Memory:
        endpoint = self.transport.endpoint
        return pb.Memory(
            agent=endpoint.name,
            metadata=endpoint.metadata,
            address=endpoint.address,
            size=endpoint.size,
            machine=endpoint.machine,
            ports=endpoint.ports,
        )


class SpanServer(SpanSourceServicer):
    """Implements SpanSource.

    `find_arena` is given a transport's name, and runs on a thread. `instance` is a producer's.
    """

    def __init__(
        self,
        provider: DenseProvider,
        token: str,
        deadlines: Deadlines,
        find_arena: Callable[[str], ExportArena | None] = lambda _: None,
        instance: str = "",
    ) -> None:
        self._provider = provider
        self._token = token
        self._deadlines = deadlines
        self._find_arena = find_arena
        self._instance = instance

    async def GetLoad(self, request: pb.LoadRequest, context: _Context) -> pb.Load:
        await self._require_token(context)
        return self._provider.load()

    async def Export(self, request_iterator: object, context: _Context) -> None:
        await self._require_token(context)
        try:
            return await self._export(context)
        except (RequestError, SpanError) as error:
            codes = grpc.StatusCode
            code = codes.INVALID_ARGUMENT if isinstance(error, RequestError) else codes.ABORTED
            details = str(error)[:_MAX_DETAILS_LENGTH]
        # The status may wait for good behind an unread reply, and the error refers to the span.
        await context.abort(code, details)

    async def _export(self, context: _Context) -> None:
        request = await self._next_request(context)
        if request is None or not request.HasField("prompt"):
            raise RequestError("prompt", "must be the call's first message")
        arena = None
        if request.prompt.transport:
            arena = await asyncio.to_thread(self._find_arena, request.prompt.transport)
        async with self._provider.compute(request.prompt) as cache:
            manifest = _build_manifest(cache, arena, self._instance)
            async with _time_limit(self._deadlines.download, "did not read the whole span"):
                await self._reply(context, pb.ExportReply(manifest=manifest))
                await self._serve_reads(context, cache, arena)

    async def _serve_reads(
        self, context: _Context, cache: DenseCache, arena: ExportArena | None
    ) -> None:
        """Answer reads until the receiver is done. Without a free slot, bytes go in the reply."""
        # By offset: the copy into each slot that this call holds.
        held: dict[int, asyncio.Future[None]] = {}
        try:
            while request := await self._next_request(context):
                if request.HasField("release") and arena and request.release in held:
                    del held[request.release]
                    arena.free_offsets.append(request.release)
                    await self._reply(context, pb.ExportReply(released=request.release))
                    continue
                if not request.HasField("read"):
                    raise RequestError("request", "expected a read, or the release of a staged one")
                slices = [EntrySlice(s.entry, s.start, s.stop) for s in request.read.slices]
                size = cache.num_bytes(slices)
                if size > _MAX_READ_BYTES:
                    raise RequestError("read", f"must have at most {_MAX_READ_BYTES} bytes")
                if arena and arena.free_offsets and size <= _SLOT_BYTES:
                    offset = arena.free_offsets.pop()
                    copy = asyncio.to_thread(cache.copy_into, arena.memory[offset:], slices)
                    held[offset] = asyncio.ensure_future(copy)
                    await asyncio.shield(held[offset])
                    await self._reply(context, pb.ExportReply(staged=offset))
                else:
                    data = await asyncio.to_thread(cache.to_bytes, slices)
                    await self._reply(context, pb.ExportReply(data=data))
        finally:
            # A copy outlives a cancelled call, and would write into the slot's next read.
            for offset, job in held.items():
                assert arena
                job.add_done_callback(lambda _, offset=offset: arena.free_offsets.append(offset))

    async def _next_request(self, context: _Context) -> pb.ExportRequest | None:
        async with _time_limit(self._deadlines.lease, "sent nothing"):
            request: Any = await context.read()
        return request if isinstance(request, pb.ExportRequest) else None

    async def _reply(self, context: _Context, reply: pb.ExportReply) -> None:
        async with _time_limit(self._deadlines.lease, "did not take a reply"):
            await context.write(reply)

    async def _require_token(self, context: _Context) -> None:
        metadata = context.invocation_metadata() or ()
        authorization = next((value for key, value in metadata if key == "authorization"), "")
        if not has_bearer_secret(str(authorization).encode(), self._token.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing producer token")


@asynccontextmanager
async def _time_limit(seconds: float, fault: str) -> AsyncIterator[None]:
    """End a block that waits for the receiver, so that none can hold a span for good."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise SpanError(f"the receiver {fault} in {seconds:g} s") from None


def _build_manifest(cache: DenseCache, arena: ExportArena | None, instance: str) -> pb.Manifest:
    return pb.Manifest(
        entries=[pb.Entry(**asdict(entry)) for entry in cache.entries],
        memory=arena.describe() if arena else None,
        compute_seconds=cache.compute_seconds,
        cached_tokens=cache.cached_tokens,
        instance=instance,
    )

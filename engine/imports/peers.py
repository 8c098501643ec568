"""The other workers of a deployment, as sources of spans."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ...core.messages import Peer, RoutingHints, Submit, Trace
from ...core.wire import WorkerChannel
from ...transfer.protocol import Deadlines, Pull
from ...transfer.remote import RemoteReader
from ...transfer.span.span import Span
from ..scheduler.request import Request
from ..worker import Worker
from .importer import KVSource
from .producers import ProducerSource


@dataclass
class _Connection:
    peer_name: str
    channel: WorkerChannel
    num_transfers: int = 0


class Peers:
    """One worker's connections to the others. A worker without a transport uses none."""

    def __init__(self, worker: Worker, name: str, secret: str, deadlines: Deadlines) -> None:
        self.worker = worker
        self.name = name
        self.deadlines = deadlines
        self.transport = worker.executor.rank.staging.transport
        self.address = ""  # This worker's own address, once it listens.
        self._secret = secret
        self._connections: dict[str, _Connection] = {}  # By address.

    def sources_for(self, request: Submit) -> list[KVSource]:
        """List the sources of a request's span, in the order in which to try them."""
        # A prefill worker computes only the prompt. Its dtype or layout could round the output
        # tokens differently from the worker that generated them.
        length = len(request.prompt.tokens) - 1
        computing: list[KVSource] = []
        for peer in (request.prefill, *request.fallback_prefills) if request.prefill else ():
            if peer.is_producer and not request.prompt.images:  # It would get only the tokens.
                computing.append(ProducerSource(self.worker, peer, self.deadlines, limit=length))
            elif not peer.is_producer and self.transport:
                computing.append(PeerSource(self, peer, limit=length, compute=True))
        cached = self.cached_sources(request.hints, length + len(request.output_tokens))
        if cached and cached[0].limit >= length:
            return cached + computing
        return computing + cached

    def cached_sources(self, hints: RoutingHints, max_length: int) -> list[KVSource]:
        """List the other worker, if there is one, that the router believes to hold a prefix."""
        source = hints.source
        if not (self.transport and source and 0 < source.position <= max_length):
            return []
        if source.peer.address == self.address:
            return []
        return [PeerSource(self, source.peer, limit=source.position, compute=False)]

    @contextlib.asynccontextmanager
    async def channel(self, peer: Peer) -> AsyncIterator[WorkerChannel]:
        """Lend the channel to a peer for one transfer.

        A restarted peer has a new address, so its other channels are closed, unless they are in
        use. Closing one cancels its calls, and their transfers would wait for good. A request that
        has queued for long may name an old address, so the newest channel may be the dead one.
        """
        if peer.address not in self._connections:
            channel = WorkerChannel(peer.address, self._secret)
            self._connections[peer.address] = _Connection(peer.name, channel)
        connection = self._connections[peer.address]
        connection.num_transfers += 1
        try:
            while address := self._find_idle_address(peer.name):
                await self._connections.pop(address).channel.close()
            yield connection.channel
        finally:
            connection.num_transfers -= 1

    async def close(self) -> None:
        while self._connections:
            _, connection = self._connections.popitem()
            await connection.channel.close()

    def _find_idle_address(self, peer_name: str) -> str | None:
        for address, connection in self._connections.items():
            if connection.peer_name == peer_name and not connection.num_transfers:
                return address
        return None


@dataclass
class PeerSource:
    """Another worker as a KVSource. Unless it is to `compute`, it gives only what it has cached."""

    peers: Peers
    peer: Peer
    limit: int
    compute: bool
    trusted: bool = True

    async def fill(self, request: Request, span: Span) -> Trace:
        peers = self.peers
        worker = peers.worker
        assert peers.transport
        prompt = request.as_prompt().prefix(span.stop)
        pull = Pull(
            receiver=peers.name,
            prompt=prompt if self.compute else prompt.without_pixels(),
            parallel=worker.config.parallel,
            chunk_bytes=worker.staging_allocator.chunk_bytes,
            starts=(span.start, span.window_start),
            compute=self.compute,
            hints=request.prefix.hints,
            request_id=request.id,
        )
        async with peers.channel(self.peer) as channel:
            reader = RemoteReader(self.peer.name, channel, pull, peers.deadlines)
            group_bytes = await reader.receive_into(
                span, request.req_blocks, worker.staging_allocator, executor=worker
            )
        worker.import_rate.add(sum(group_bytes.values()), reader.read_seconds)
        if not self.compute:
            worker.counters.prefix_pulls += 1
        compute_began = reader.compute_ended - reader.compute_seconds
        return Trace(
            queue_seconds=max(0.0, compute_began - request.times.arrived),
            prefill_seconds=reader.compute_seconds,
            transfer_seconds=time.monotonic() - reader.compute_ended,
            transport=peers.transport.name,
            group_bytes=group_bytes,
            cached_tokens=reader.cached_tokens,
            prefill=self.peer.name,
        )

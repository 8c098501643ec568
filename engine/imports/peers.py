"""The other workers of a deployment, as sources of spans."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import NamedTuple

from ...core.messages import Peer, RoutingHints, Submit, Trace
from ...core.wire import WorkerChannel
from ...transfer.protocol import Deadlines, Pull
from ...transfer.remote import RemoteReader
from ...transfer.span.span import Span
from ..scheduler.request import Request
from ..worker import Worker
from .importer import KVSource


class _Connection(NamedTuple):
    peer_name: str
    channel: WorkerChannel


class Peers:
    """One worker's connections to the others. A worker without a transport uses none."""

    def __init__(self, worker: Worker, name: str, secret: str, deadlines: Deadlines) -> None:
        self.worker = worker
        self.name = name
        self.deadlines = deadlines
        self.transport = worker.executor.rank.staging.transport
        self.address = ""  # This worker's own address, once it listens.
        self._secret = secret
        self._connections: dict[str, _Connection] = {}  # By address, oldest first.

    def sources_for(self, request: Submit) -> list[KVSource]:
        """List the sources of a request's span, in the order in which to try them."""
        # A prefill worker computes only the prompt. Its dtype or layout could round the output
        # tokens differently from the worker that generated them.
        length = len(request.prompt) - 1
        computing: list[KVSource] = []
        if request.prefill and self.transport:
            for peer in (request.prefill, *request.fallback_prefills):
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

    async def channel(self, peer: Peer) -> WorkerChannel:
        """Return the channel to a peer. A restarted peer has a new address and a new channel."""
        if peer.address in self._connections:
            return self._connections[peer.address].channel
        old_addresses = [
            address for address, old in self._connections.items() if old.peer_name == peer.name
        ]
        channel = WorkerChannel(peer.address, self._secret)
        self._connections[peer.address] = _Connection(peer.name, channel)
        for address in old_addresses[:-1]:  # The latest may still be finishing a transfer.
            await self._connections.pop(address).channel.close()
        return channel

    async def close(self) -> None:
        while self._connections:
            _, connection = self._connections.popitem()
            await connection.channel.close()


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
        pull = Pull(
            receiver=peers.name,
            tokens=request.tokens[: span.stop],
            parallel=worker.config.parallel,
            chunk_bytes=worker.staging_allocator.chunk_bytes,
            salt=request.prefix.salt,
            starts=(span.start, span.window_start),
            compute=self.compute,
            hints=request.prefix.hints,
            request_id=request.id,
        )
        channel = await peers.channel(self.peer)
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

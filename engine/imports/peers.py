"""The places that a span can come from."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ...core.messages import Peer, RoutingHints, Submit, Trace
from ...core.wire import WorkerChannel
from ...transfer.protocol import Deadlines, Pull
from ...transfer.remote import RemoteReader
from ...transfer.span.span import Span
from ..scheduler.request import Request
from ..worker import Worker
from .importer import KVSource


class Peers:
    """The other workers, as origins. A worker without a transport has none."""

    def __init__(self, worker: Worker, name: str, secret: str, deadlines: Deadlines) -> None:
        self.worker, self.name, self.deadlines = worker, name, deadlines
        self.transport = worker.executor.rank.staging.transport
        self.address = ""  # our own
        self._secret = secret
        self._channels: dict[str, tuple[str, WorkerChannel]] = {}  # by address, with the name

    def sources_for(self, request: Submit) -> list[KVSource]:
        """In the order in which to try them."""
        length = len(request.prompt) - 1
        # Only the prompt: another worker's dtype or layout would round drawn tokens otherwise.
        computing = (
            [request.prefill, *request.fallback_prefills]
            if request.prefill and self.transport
            else []
        )
        found: list[KVSource] = [PeerSource(self, peer, length, compute=True) for peer in computing]
        cached = self.cached(request.hints, length + len(request.output_tokens))
        return cached + found if cached and cached[0].limit >= length else found + cached

    def cached(self, hints: RoutingHints, most: int) -> list[KVSource]:
        """The worker that the router believes to have a prefix, if that is another."""
        source = hints.source
        if not (self.transport and source and 0 < source.position <= most):
            return []
        if source.peer.address == self.address:
            return []
        return [PeerSource(self, source.peer, source.position, compute=False)]

    async def channel(self, peer: Peer) -> WorkerChannel:
        """A worker that comes back has a new address, and its old channel is closed."""
        if (known := self._channels.get(peer.address)) is None:
            stale = [at for at, (name, _) in self._channels.items() if name == peer.name]
            known = self._channels[peer.address] = (
                peer.name,
                WorkerChannel(peer.address, self._secret),
            )
            for address in stale[:-1]:  # the latest may still be finishing a transfer
                await self._channels.pop(address)[1].close()
        return known[1]

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1][1].close()


@dataclass
class PeerSource:
    """Another worker. Unless it is to `compute`, it gives only what it has cached."""

    peers: Peers
    peer: Peer
    limit: int
    compute: bool
    trusted: bool = True

    async def fill(self, sequence: Request, span: Span) -> Trace:
        peers, worker, reuse = self.peers, self.peers.worker, sequence.prefix
        assert peers.transport
        tokens, layout = sequence.tokens[: span.stop], worker.config.parallel
        wish = reuse.salt, (span.start, span.window_start), self.compute, reuse.hints
        pull = Pull(peers.name, tokens, layout, worker.staging_allocator.chunk_bytes, *wish)
        feed = RemoteReader(self.peer.name, await peers.channel(self.peer), pull, peers.deadlines)
        sizes = await feed.receive_into(span, sequence.req_blocks, worker.staging_allocator, worker)
        worker.import_rate.add(sum(sizes.values()), feed.read_seconds)
        worker.counters.prefix_pulls += not self.compute
        transfer = time.monotonic() - feed.compute_ended
        queue = max(0.0, feed.compute_ended - feed.compute_seconds - sequence.times.arrived)
        times = queue, feed.compute_seconds, transfer
        return Trace(*times, peers.transport.name, sizes, feed.cached_tokens, self.peer.name)

"""The places that a span can come from."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ...core.messages import Hints, Peer, Submit, Trace
from ...core.wire import Channel
from ...transfer.protocol import Deadlines, Pull
from ...transfer.remote import RemoteFeed
from ...transfer.span.span import Span
from ..scheduler.request import Sequence
from ..worker import Worker
from .importer import Origin


class Peers:
    """The other workers, as origins. A worker without a transport has none."""

    def __init__(self, worker: Worker, name: str, secret: str, deadlines: Deadlines) -> None:
        self.worker, self.name, self.deadlines = worker, name, deadlines
        self.transport = worker.crew.rank.staging.transport
        self.address = ""  # our own
        self._secret = secret
        self._channels: dict[str, tuple[str, Channel]] = {}  # by address, with the name

    def origins(self, request: Submit) -> list[Origin]:
        """In the order in which to try them."""
        length = len(request.prompt) - 1
        # Only the prompt: another worker's dtype or layout would round drawn tokens otherwise.
        computing = [request.prefill, *request.spares] if request.prefill and self.transport else []
        found: list[Origin] = [PeerOrigin(self, peer, length, compute=True) for peer in computing]
        cached = self.cached(request.hints, length + len(request.answered))
        return cached + found if cached and cached[0].limit >= length else found + cached

    def cached(self, hints: Hints, most: int) -> list[Origin]:
        """The worker that the router believes to have a prefix, if that is another."""
        source = hints.source
        if not (self.transport and source and 0 < source.position <= most):
            return []
        if source.peer.address == self.address:
            return []
        return [PeerOrigin(self, source.peer, source.position, compute=False)]

    async def channel(self, peer: Peer) -> Channel:
        """A worker that comes back has a new address, and its old channel is closed."""
        if (known := self._channels.get(peer.address)) is None:
            stale = [at for at, (name, _) in self._channels.items() if name == peer.name]
            known = self._channels[peer.address] = peer.name, Channel(peer.address, self._secret)
            for address in stale[:-1]:  # the latest may still be finishing a transfer
                await self._channels.pop(address)[1].close()
        return known[1]

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1][1].close()


@dataclass
class PeerOrigin:
    """Another worker. Unless it is to `compute`, it gives only what it has cached."""

    peers: Peers
    peer: Peer
    limit: int
    compute: bool
    trusted: bool = True

    async def fill(self, sequence: Sequence, span: Span) -> Trace:
        peers, worker, reuse = self.peers, self.peers.worker, sequence.reuse
        assert peers.transport
        tokens, layout = sequence.tokens[: span.stop], worker.blueprint.layout
        wish = reuse.salt, (span.start, span.window_start), self.compute, reuse.hints
        pull = Pull(peers.name, tokens, layout, worker.arena.chunk_bytes, *wish)
        feed = RemoteFeed(self.peer.name, await peers.channel(self.peer), pull, peers.deadlines)
        sizes = await feed.into(span, sequence.holding, worker.arena, worker)
        worker.import_rate.add(sum(sizes.values()), feed.read_seconds)
        worker.counters.prefix_pulls += not self.compute
        transfer = time.monotonic() - feed.compute_ended
        queue = max(0.0, feed.compute_ended - feed.compute_seconds - sequence.clock.arrived)
        times = queue, feed.compute_seconds, transfer
        return Trace(*times, peers.transport.name, sizes, feed.cached_tokens, self.peer.name)

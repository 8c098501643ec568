"""The places that a span can come from."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass

from torch import Tensor

from ..core.messages import Trace
from ..core.wire import Channel
from ..engine.sequence import Sequence
from ..engine.worker import Worker
from ..transfer.dense import DenseFeed
from ..transfer.protocol import Deadlines, Pull
from ..transfer.receiver import receive
from ..transfer.remote import RemoteFeed
from ..transfer.span import Span


@dataclass
class PeerOrigin:
    """Another worker, which computes whatever it is asked for."""

    worker: Worker
    name: str  # our own
    peer: str
    channel: Channel
    transport: str
    deadlines: Deadlines
    limit: int = sys.maxsize

    async def fill(self, sequence: Sequence, span: Span) -> Trace:
        arena, layout = self.worker.arena, self.worker.blueprint.layout
        pull = Pull(self.name, sequence.tokens[: span.stop], layout, arena.chunk_bytes)
        feed = RemoteFeed(self.peer, self.channel, pull, self.deadlines)
        sizes = await feed.into(span, sequence.holding, arena, self.worker.crew)
        transfer = time.monotonic() - feed.compute_ended
        queue = max(0.0, feed.compute_ended - feed.compute_seconds - sequence.clock.arrived)
        return Trace(queue, feed.compute_seconds, transfer, self.transport, sizes)


@dataclass
class DenseOrigin:
    """A tensor that `check_dense` has passed."""

    worker: Worker
    kv: Tensor
    limit: int

    async def fill(self, sequence: Sequence, span: Span) -> Trace:
        arena, began = self.worker.arena, time.monotonic()
        feed = DenseFeed(self.kv, span, arena.chunk_bytes)
        sizes = await receive(feed, span, sequence.holding, arena, self.worker.crew)
        queue, transfer = began - sequence.clock.arrived, time.monotonic() - began
        return Trace(queue, 0.0, transfer, feed.peer, sizes)

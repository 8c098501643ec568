"""A span that another worker sends: the receiver's half of protocol.py."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict

from .arena import Buffer
from .manifest import Manifest, SpanError
from .orders import Fetch, Load, Ranks
from .protocol import Deadlines, Fetched, Heartbeat, Held, Link, Offer, Pull, Refusal, Staged
from .transport import Read


class RemoteFeed:
    """Run `listen` beside `receive`; it is where a refusal, a hang-up or silence is raised."""

    def __init__(self, peer: str, link: Link, pull: Pull, deadlines: Deadlines) -> None:
        self.peer = peer
        self.compute_seconds = 0.0
        self.compute_ended = 0.0  # on this host's monotonic clock
        self._link, self._pull, self._deadlines = link, pull, deadlines
        future = asyncio.get_running_loop().create_future
        self._offer: asyncio.Future[Offer] = future()
        self._staged: dict[int, asyncio.Future[int]] = defaultdict(future)
        self._held: dict[int, asyncio.Event] = {}  # only of chunks that have been read
        self._writing = asyncio.Lock()

    async def listen(self) -> None:
        """Returns once the sender has confirmed every chunk."""
        await self._write(self._pull)
        offer = await self._next()
        if not isinstance(offer, Offer):
            raise SpanError(f"expected an offer, got {type(offer).__name__}")
        if len(offer.endpoints) != offer.manifest.holders:
            raise SpanError(
                f"{len(offer.endpoints)} endpoints for {offer.manifest.holders} holders"
            )
        self._offer.set_result(offer)
        unconfirmed = set(range(len(offer.manifest.chunks)))
        while unconfirmed:
            match await self._next():
                case Staged(chunk, offset, spent, since) if not self._staged[chunk].done():
                    self._staged[chunk].set_result(offset)
                    self.compute_seconds, self.compute_ended = spent, time.monotonic() - since
                case Held(chunk) if chunk in self._held:
                    self._held[chunk].set()
                    unconfirmed.discard(chunk)
                case message:
                    raise SpanError(f"{type(message).__name__} came out of turn")

    async def manifest(self) -> Manifest:
        return (await self._offer).manifest

    async def available(self, chunk: int) -> None:
        await self._staged[chunk]

    async def fetch(self, chunk: int, loads: list[Load], buffer: Buffer, ranks: Ranks) -> None:
        remote = self._staged[chunk].result()
        buffer.lend(ranks.order([self._order(load, remote, buffer.offset) for load in loads]))
        try:
            async with asyncio.timeout(self._deadlines.read):
                await buffer.returned()
        except TimeoutError:
            raise SpanError(f"chunk {chunk} was not read in {self._deadlines.read:g} s") from None
        self._held[chunk] = asyncio.Event()
        await self._write(Fetched(chunk))
        await self._held[chunk].wait()

    def _order(self, load: Load, remote: int, local: int) -> Fetch:
        reads: dict[int, list[Read]] = defaultdict(list)
        for parcel in load.parcels:
            read = Read(remote + parcel.remote, local + parcel.local, parcel.size)
            reads[parcel.holder].append(read)
        endpoints = self._offer.result().endpoints
        return Fetch(load, local, [(endpoints[holder], own) for holder, own in reads.items()])

    async def _write(self, message: Pull | Fetched) -> None:
        try:
            async with self._writing, asyncio.timeout(self._deadlines.silence):
                await self._link.write(message)
        except TimeoutError:
            raise SpanError(f"no connection in {self._deadlines.silence:g} s") from None

    async def _next(self) -> Offer | Staged | Held:
        while True:
            try:
                async with asyncio.timeout(self._deadlines.silence):
                    message = await self._link.read()
            except TimeoutError:
                raise SpanError(
                    f"the sender was silent for {self._deadlines.silence:g} s"
                ) from None
            if isinstance(message, Offer | Staged | Held):
                return message
            if isinstance(message, Refusal):
                raise SpanError(message.reason)
            if not isinstance(message, Heartbeat):
                raise SpanError("the sender hung up")

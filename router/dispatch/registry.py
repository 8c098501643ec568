"""The workers: which are in rotation, and what they have cached."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from ...core.errors import ConfigError
from ...core.messages import AllBlocksCleared, CacheEvent, Peer, Resync, SaveResult, Update
from ..placement.policy import PlacementPolicy
from .connection import WorkerConnection

log = logging.getLogger(__name__)


class WorkerRegistry:
    def __init__(
        self,
        placement: PlacementPolicy,
        on_update: Callable[[Update], None],
        on_loss: Callable[[WorkerConnection, bool], None],
        on_change: Callable[[], Awaitable[None]],
    ) -> None:
        """`on_loss` is told whether the worker failed, as opposed to being detached."""
        self.connections: dict[Peer, WorkerConnection] = {}
        self.started = False
        self.counts = {"worker_lost": 0, "worker_reconnected": 0, "cache_resync": 0}
        # Each worker's events come without a gap, and end in Cleared when it goes.
        self.on_events: list[Callable[[Peer, list[CacheEvent]], None]] = []
        self._placement = placement
        self._on_update, self._on_loss, self._on_change = on_update, on_loss, on_change
        self._followers: dict[Peer, asyncio.Task[None]] = {}

    @property
    def ready(self) -> list[Peer]:
        return [peer for peer, link in self.connections.items() if link.state == "ready"]

    def get(self, name: str) -> WorkerConnection:
        if link := self._find(name):
            return link
        known = ", ".join(peer.name for peer in self.connections) or "none yet"
        raise ConfigError(f"no worker is named {name[:64]!r}; there are {known}")

    def unresponsive(self) -> dict[str, float]:
        now = time.monotonic()
        return {
            peer.name: now - link.heard_at for peer, link in self.connections.items() if link.fault
        }

    async def attach(self, peers: list[Peer], secret: str) -> None:
        """Raises ConnectionError, having attached none of them."""
        connecting = (WorkerConnection.connect(peer, secret) for peer in peers)
        results = await asyncio.gather(*connecting, return_exceptions=True)
        links = [result for result in results if isinstance(result, WorkerConnection)]
        for result in results:
            if isinstance(result, BaseException):
                await _close(links)
                raise result
        replaced = []
        for link in links:
            if old := self._find(link.peer.name):
                self._drop(old)
                replaced.append(old)
            self.connections[link.peer] = link
            self._placement.add(link.peer, link.report)
            self._followers[link.peer] = asyncio.create_task(self._follow(link))
        self.started = True
        await self._on_change()
        await _close(replaced)

    async def detach(self, name: str) -> None:
        if link := self._find(name):
            await link.refresh()  # its last counts
            if self.connections.get(link.peer) is link:
                self._drop(link)
                await self._on_change()
                await link.close()

    async def retire(self, link: WorkerConnection) -> None:
        """Give it no new work."""
        if self.ready == [link.peer]:
            raise ConfigError(f"{link.peer.name} is the last worker in rotation")
        if link.state == "ready":
            self._placement.retire(link.peer)
        link.admin_state = "draining"
        await self._on_change()

    async def restore(self, link: WorkerConnection) -> None:
        if link.admin_state != "ready" and not link.fault:
            self._placement.restore(link.peer)
        link.admin_state = "ready"
        await self._on_change()

    async def save(self) -> dict[str, SaveResult]:
        links = list(self.connections.values())
        results = await asyncio.gather(*(link.save() for link in links))
        return {link.peer.name: saved for link, saved in zip(links, results, strict=True)}

    async def close(self) -> None:
        for follower in self._followers.values():
            follower.cancel()
        await asyncio.gather(*self._followers.values(), return_exceptions=True)
        await _close(self.connections.values())

    def _find(self, name: str) -> WorkerConnection | None:
        return next((link for peer, link in self.connections.items() if peer.name == name), None)

    def _drop(self, link: WorkerConnection) -> None:
        self._followers.pop(link.peer).cancel()
        if not link.fault:
            link.fault = "dead"
            self._leave(link, failed=False)
        del self.connections[link.peer]

    def _leave(self, link: WorkerConnection, failed: bool) -> None:
        self._on_loss(link, failed)
        self._placement.remove(link.peer)
        notify(self.on_events, link.peer, [AllBlocksCleared()])

    async def _follow(self, link: WorkerConnection) -> None:
        while True:
            cause = await self._listen(link)
            log.warning("lost worker %s: %s", link.peer.name, cause)
            self.counts["worker_lost"] += 1
            self._leave(link, failed=True)
            await self._on_change()
            await link.reconnect()
            log.info("%s is back", link.peer.name)
            self.counts["worker_reconnected"] += 1
            self._placement.add(link.peer, link.report)
            if link.admin_state != "ready":
                self._placement.retire(link.peer)
            await self._on_change()

    async def _listen(self, link: WorkerConnection) -> str:
        """Apply the updates of one Exchange, and return why it ended."""
        feed = _Feed(link, self.counts)

        def apply(update: Update) -> None:
            # Events first: a reply that ends here is followed by a turn that must find its prefix.
            if events := feed.accept(update):
                self._placement.apply_events(link.peer, events)
                notify(self.on_events, link.peer, events)
            if update.rates:
                self._placement.set_rates(link.peer, update.rates)
            self._on_update(update)

        try:
            return await link.exchange(apply)
        except Exception as error:  # no request may be left waiting, whatever went wrong
            log.exception("cannot follow %s", link.peer.name)
            return f"its update could not be applied ({type(error).__name__})"


class _Feed:
    """The cache events of one Exchange. After a gap, none counts until the worker starts afresh."""

    def __init__(self, link: WorkerConnection, counts: dict[str, int]) -> None:
        self._link, self._counts = link, counts
        self._carried = 0
        self._whole = True

    def accept(self, update: Update) -> list[CacheEvent]:
        events = update.events
        if not events and not update.num_earlier_events:
            return []
        gap = update.num_earlier_events != self._carried
        self._carried = update.num_earlier_events + len(events)
        if self._whole and not gap:
            return events
        fresh = next(
            (at for at, event in enumerate(events) if isinstance(event, AllBlocksCleared)), None
        )
        self._whole = fresh is not None
        if fresh is not None:
            return events[fresh:]
        if not gap:
            return []
        log.warning("missed cache events of %s; asking for all of them", self._link.peer.name)
        self._counts["cache_resync"] += 1
        self._link.send(Resync())
        return [AllBlocksCleared()]


def notify(observers: Iterable[Callable[..., None]], *news: Any) -> None:
    """An observer's fault must cost neither a request nor a worker."""
    for observer in observers:
        try:
            observer(*news)
        except Exception:
            log.exception("an observer failed")


async def _close(links: Iterable[WorkerConnection]) -> None:
    await asyncio.gather(*(link.close() for link in links))

"""The router's set of workers: attaching them, following their updates, and noticing their loss."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable

from ...core.errors import ConfigError
from ...core.messages import AllBlocksCleared, CacheEvent, Peer, Resync, SaveResult, Update
from ..placement.policy import PlacementPolicy
from .connection import WorkerConnection

log = logging.getLogger(__name__)


class WorkerRegistry:
    """Holds a connection to each worker, and keeps the placement policy informed of them.

    `on_loss` is told whether the worker failed, rather than being detached. `on_change` is awaited
    whenever the workers in rotation may have changed.
    """

    def __init__(
        self,
        placement: PlacementPolicy,
        on_update: Callable[[Peer, Update], None],
        on_loss: Callable[[WorkerConnection, bool], None],
        on_change: Callable[[], Awaitable[None]],
    ) -> None:
        self.connections: dict[Peer, WorkerConnection] = {}
        # Their addresses, since a producer that joins again may be given another name.
        self.drained_producers: set[str] = set()
        self.started = False  # whether workers have ever been attached
        self.recoveries = {"worker_lost": 0, "worker_reconnected": 0, "cache_resync": 0}
        # Listeners get each worker's cache events without gaps, and AllBlocksCleared when it goes.
        self.event_listeners: list[Callable[[Peer, list[CacheEvent]], None]] = []
        self._placement = placement
        self._on_update = on_update
        self._on_loss = on_loss
        self._on_change = on_change
        self._tasks: dict[Peer, asyncio.Task[None]] = {}  # each runs `_follow`

    @property
    def ready(self) -> list[Peer]:
        """The workers in rotation."""
        return [
            peer for peer, connection in self.connections.items() if connection.state == "ready"
        ]

    def get(self, name: str) -> WorkerConnection:
        """Return the worker with this name. Raises ConfigError if there is none."""
        connection = self._find(name)
        if connection is None:
            known = ", ".join(peer.name for peer in self.connections) or "none yet"
            raise ConfigError(f"no worker is named {name[:64]!r}; there are {known}")
        return connection

    def unresponsive(self) -> dict[str, float]:
        """Return the names of the lost workers, with the seconds since each was heard from."""
        now = time.monotonic()
        return {
            peer.name: now - connection.heard_at
            for peer, connection in self.connections.items()
            if connection.fault
        }

    async def attach(self, peers: list[Peer], secret: str, drained: Collection[str] = ()) -> None:
        """Connect to all these workers, or raise ConnectionError and attach none.

        Each replaces any attached worker of the same name, and stays out of rotation if that one
        was. Otherwise `drained` says so. It may be older than what this registry knows.
        """
        connecting = (WorkerConnection.connect(peer, secret) for peer in peers)
        results = await asyncio.gather(*connecting, return_exceptions=True)
        connections = [result for result in results if isinstance(result, WorkerConnection)]
        for result in results:
            if isinstance(result, BaseException):
                await _close_all(connections)
                raise result
        await self.adopt(connections, drained)

    async def adopt(
        self, connections: list[WorkerConnection], drained: Collection[str] = ()
    ) -> None:
        """Attach workers that are connected already, by the rules of `attach`."""
        replaced = []
        for connection in connections:
            peer = connection.peer
            previous = self._find(peer.name)
            if previous:
                self._remove(previous)
                replaced.append(previous)
            self.connections[peer] = connection
            self._placement.add(peer, connection.report)
            is_drained = previous.admin_state != "ready" if previous else peer.name in drained
            if is_drained:
                connection.admin_state = "drained"
                self._placement.retire(peer)
            self._tasks[peer] = asyncio.create_task(self._follow(connection))
        self.started = True
        await self._on_change()
        await _close_all(replaced)

    async def detach(self, name: str) -> None:
        """Forget a worker, if it is known."""
        connection = self._find(name)
        if connection is None:
            return
        await connection.refresh_report()  # so that its final counters reach the metrics
        if self.connections.get(connection.peer) is connection:
            self._remove(connection)
            await self._on_change()
            await connection.close()

    async def abandon(self, peer: Peer) -> None:
        """Give up on a worker, and never reconnect to it. It stays listed as dead."""
        connection = self.connections.get(peer)
        if connection is None:
            return
        self._tasks[peer].cancel()
        was_alive = not connection.fault
        connection.fault = "dead"
        if was_alive:
            self.recoveries["worker_lost"] += 1
            self._handle_loss(connection, failed=True)
        await self._on_change()

    async def retire(self, connection: WorkerConnection, even_if_last: bool = False) -> None:
        """Take a worker out of rotation, so that it gets no new work."""
        is_last = [peer for peer in self.ready if not peer.is_producer] == [connection.peer]
        if is_last and not even_if_last:
            raise ConfigError(f"{connection.peer.name} is the last worker in rotation")
        if connection.state == "ready":
            self._placement.retire(connection.peer)
        connection.admin_state = "draining"
        if connection.peer.is_producer:
            self.drained_producers.add(connection.peer.address)
        await self._on_change()

    async def restore(self, connection: WorkerConnection) -> None:
        """Put a draining or drained worker back in rotation."""
        if connection.admin_state != "ready" and not connection.fault:
            self._placement.restore(connection.peer)
        connection.admin_state = "ready"
        self.drained_producers.discard(connection.peer.address)
        await self._on_change()

    async def save(self) -> dict[str, SaveResult]:
        """Have every worker write a cache snapshot. Returns the results by worker name."""
        connections = [each for each in self.connections.values() if not each.peer.is_producer]
        results = await asyncio.gather(*(connection.save() for connection in connections))
        names = [connection.peer.name for connection in connections]
        return dict(zip(names, results, strict=True))

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        await _close_all(self.connections.values())

    def _find(self, name: str) -> WorkerConnection | None:
        for peer, connection in self.connections.items():
            if peer.name == name:
                return connection
        return None

    def _remove(self, connection: WorkerConnection) -> None:
        self._tasks.pop(connection.peer).cancel()
        if not connection.fault:
            connection.fault = "dead"
            self._handle_loss(connection, failed=False)
        del self.connections[connection.peer]

    def _handle_loss(self, connection: WorkerConnection, failed: bool) -> None:
        self._on_loss(connection, failed)
        self._placement.remove(connection.peer)
        self._notify_listeners(connection.peer, [AllBlocksCleared()])

    async def _follow(self, connection: WorkerConnection) -> None:
        """Apply a worker's updates until cancelled, and reconnect whenever its stream ends."""
        peer = connection.peer
        while True:
            cause = await self._apply_updates(connection)
            log.warning("lost worker %s: %s", peer.name, cause)
            self.recoveries["worker_lost"] += 1
            self._handle_loss(connection, failed=True)
            await self._on_change()

            await connection.reconnect()
            log.info("%s is back", peer.name)
            self.recoveries["worker_reconnected"] += 1
            self._placement.add(peer, connection.report)
            if connection.admin_state != "ready":
                self._placement.retire(peer)
            await self._on_change()

    async def _apply_updates(self, connection: WorkerConnection) -> str:
        """Apply the updates of one Exchange stream, and return why it ended."""
        peer = connection.peer
        sequencer = _EventSequencer(connection, self.recoveries)

        def apply(update: Update) -> None:
            # Events go before tokens. If this update ends a reply, the conversation's next turn
            # must find the reply's prefix in the index.
            events = sequencer.accept(update)
            if events:
                self._placement.apply_events(peer, events)
                self._notify_listeners(peer, events)
            for prefix in update.stored:
                self._placement.add_stored(prefix)
            if update.rates:
                self._placement.set_rates(peer, update.rates)
            if update.queue:
                self._placement.set_queue(peer, update.queue)
            self._on_update(peer, update)

        try:
            return await connection.exchange(apply)
        except Exception as error:  # no request may be left waiting, whatever went wrong
            log.exception("cannot follow %s", peer.name)
            return f"its update could not be applied ({type(error).__name__})"

    def _notify_listeners(self, peer: Peer, events: list[CacheEvent]) -> None:
        for listener in self.event_listeners:
            try:
                listener(peer, events)
            except Exception:  # a listener's fault must cost neither a request nor a worker
                log.exception("an observer failed")


class _EventSequencer:
    """Checks the cache events of one Exchange stream for gaps.

    After a gap it asks for a Resync, and drops all events until the next AllBlocksCleared.
    """

    def __init__(self, connection: WorkerConnection, recoveries: dict[str, int]) -> None:
        self._connection = connection
        self._recoveries = recoveries
        self._num_events = 0
        self._in_sync = True

    def accept(self, update: Update) -> list[CacheEvent]:
        """Return the events to apply for this update."""
        events = update.events
        if not events and not update.num_earlier_events:
            return []
        has_gap = update.num_earlier_events != self._num_events
        self._num_events = update.num_earlier_events + len(events)
        if self._in_sync and not has_gap:
            return events

        for index, event in enumerate(events):
            if isinstance(event, AllBlocksCleared):
                self._in_sync = True
                return events[index:]
        self._in_sync = False
        if not has_gap:  # a Resync is already under way
            return []
        log.warning("missed cache events of %s; asking for all of them", self._connection.peer.name)
        self._recoveries["cache_resync"] += 1
        self._connection.send(Resync())
        return [AllBlocksCleared()]


async def _close_all(connections: Iterable[WorkerConnection]) -> None:
    await asyncio.gather(*(connection.close() for connection in connections))

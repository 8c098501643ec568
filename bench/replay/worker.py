"""A worker in simulated time: the real prefix cache, and a constant speed in place of a model."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeVar

from ...cache.groups import KVCacheGroup
from ...cache.keys import KeyChain
from ...cache.pool import PagePool
from ...cache.prefix import CacheHandle, CacheMatch, PrefixCache
from ...cache.request_blocks import RequestBlocks
from ...cache.save_points import StateSavePoints
from ...core.messages import CacheEvent, RoutingHints

Result = TypeVar("Result")
# It yields the seconds to sleep for, or a queue to wait in until it is woken.
Process = Generator["float | deque[Process[None]]", None, Result]

MAX_STEP_TOKENS = (
    8192  # the most tokens that are computed at once, which bounds what a window holds
)


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Process[None]]] = []
        self._order = itertools.count()

    def start(self, process: Process[None], delay: float = 0.0) -> None:
        heapq.heappush(self._due, (self.now + delay, next(self._order), process))

    def run(self) -> None:
        while self._due:
            self.now, _, process = heapq.heappop(self._due)
            wish = next(process, None)
            if isinstance(wish, deque):
                wish.append(process)
            elif wish is not None:
                self.start(process, wish)


class _Line:
    """Lets one process through at a time, in order of arrival."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._taken = timeline, False
        self._waiting: deque[Process[None]] = deque()

    def enter(self) -> Process[None]:
        if self._taken:
            yield self._waiting
        self._taken = True

    def leave(self) -> None:
        self._taken = bool(self._waiting)
        if self._waiting:
            self._timeline.start(self._waiting.popleft())


@dataclass(frozen=True)
class SimulatedWorkerConfig:
    """What all the workers are like."""

    groups: tuple[KVCacheGroup, ...]
    unit: int
    cache_size: int
    host_size: int
    checkpoint_interval: int
    tokens_per_second: float
    bytes_per_second: float

    def span_bytes(self, start: int, stop: int) -> int:
        """What a worker that can resume at `start` lacks of `stop`."""
        size = 0
        for group in self.groups if start < stop else ():
            geometry = group.spec
            rows = geometry.rows_needed(stop)
            first = max(rows.start, start // geometry.stride)
            size += (rows.stop - first) * geometry.row_bytes * len(group.layers)
        return size


class SimulatedWorker:
    """It takes in one prompt at a time, and owes any number of answers."""

    def __init__(
        self,
        machine: SimulatedWorkerConfig,
        timeline: Timeline,
        tell: Callable[[list[CacheEvent]], None],
    ) -> None:
        self._machine, self._timeline, self._tell = machine, timeline, tell
        pool = PagePool(machine.groups, machine.cache_size)
        self.cache = PrefixCache(pool, machine.host_size, unit=machine.unit)
        self.computed_tokens = self.received_bytes = 0
        self._answers = 0  # the claims that `take` has returned, until they are released
        self._line = _Line(timeline)
        self._short_of_room: deque[Process[None]] = deque()

    def cached_length(self, chain: KeyChain, limit: int) -> int:
        return self.cache.match(chain, limit).position

    def export_prefix(self, chain: KeyChain, position: int, retention_priority: float) -> int:
        """Have a prefix read, which counts as a use. Returns its length: 0 if it is gone."""
        claim, match = (
            CacheHandle(chain, RequestBlocks(self.cache.pool), retention_priority),
            self.cache.match(chain, position),
        )
        if match.position < position or not self.cache.resume(claim, match, position, position):
            return 0
        self._give_up(claim)
        return position

    def process_prompt(
        self,
        chain: KeyChain,
        hints: RoutingHints,
        source: SimulatedWorker | None,
        offered: int,
        stop: int,
    ) -> Process[tuple[CacheHandle, int]]:
        """Get a prompt's first `stop` tokens: its own, what is `offered`, and then by computing.

        Returns the claim, which is the caller's to release, and where computing began.
        """
        machine, cache = self._machine, self.cache
        claim = CacheHandle(chain, RequestBlocks(cache.pool), hints.retention_priority)
        yield from self._line.enter()
        if source and self.cached_length(chain, len(chain) - 1) < offered:
            offered = source.export_prefix(chain, offered, hints.retention_priority)
        match, start = yield from self._admit(claim, offered)
        if size := machine.span_bytes(match.position, start):
            self.received_bytes += size
            self._publish()
            yield size / machine.bytes_per_second
            cache.store(claim, start)
        marks = StateSavePoints.for_prompt(len(chain), machine.unit, 0, stop)
        if cache.has_stateful_groups:
            marks.interval = machine.checkpoint_interval
            marks.add(hints.fork)
            marks.add(match.full_length - match.full_length % machine.unit)
        if not (yield from self._compute(claim, start, stop, marks)):
            # As in the scheduler: alone and short of room, it starts over in an empty cache.
            self._give_up(claim)
            cache.clear()
            yield from self._compute(claim, start := 0, stop, StateSavePoints())
        self._line.leave()
        self._answers += 1
        return claim, start

    def release(self, claim: CacheHandle) -> None:
        self._answers -= 1
        self._give_up(claim)

    def _compute(
        self, claim: CacheHandle, position: int, stop: int, marks: StateSavePoints
    ) -> Process[bool]:
        while position < stop:
            mark = marks.next_after(position)
            end = min(mark, stop, position + MAX_STEP_TOKENS)
            while not claim.req_blocks.allocate(position, end):
                if not self._answers:
                    return False
                yield self._short_of_room
            self._publish()
            yield (end - position) / self._machine.tokens_per_second
            self.computed_tokens += end - position
            if end == mark:
                self.cache.store(claim, end)
            claim.req_blocks.trim_windows(position := end)
        self._publish()
        return True

    def _give_up(self, claim: CacheHandle) -> None:
        claim.req_blocks.release()
        self.cache.release(claim)
        self._publish()
        while self._short_of_room:
            self._timeline.start(self._short_of_room.popleft())

    def _admit(self, claim: CacheHandle, offered: int) -> Process[tuple[CacheMatch, int]]:
        match = self.cache.match(claim.chain, len(claim.chain) - 1)
        while not self.cache.resume(claim, match, start := max(match.position, offered), start + 1):
            if self._answers:
                yield self._short_of_room
                match = self.cache.match(claim.chain, len(claim.chain) - 1)
            else:  # there is no room for both the prefix and its copy
                assert match.position, "a prompt that cannot fit is refused"
                match = CacheMatch()
        return match, start

    def _publish(self) -> None:
        self.cache.take_copies()
        self.cache.announce(self.cache.take_unannounced())
        if events := self.cache.take_events():
            self._tell(events)

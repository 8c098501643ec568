"""A worker in simulated time: the real prefix cache, and a constant speed in place of a model."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ...cache.groups import KVCacheGroup
from ...cache.keys import KeyChain
from ...cache.pool import PagePool
from ...cache.prefix import CacheHandle, CacheMatch, PrefixCache
from ...cache.request_blocks import RequestBlocks
from ...cache.save_points import StateSavePoints
from ...cache.span_size import describe_group, span_bytes
from ...core.messages import CacheEvent, GroupReport, RoutingHints

Result = TypeVar("Result")
# A simulated process is a generator. It yields the seconds to sleep, or a queue to wait in until
# another process wakes it.
Process = Generator["float | deque[Process[None]]", None, Result]

# The most tokens computed in one step, which bounds the pages that a window holds.
MAX_STEP_TOKENS = 8192


class Timeline:
    """The event loop that runs simulated processes."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Process[None]]] = []
        self._serials = itertools.count()

    def start(self, process: Process[None], delay: float = 0.0) -> None:
        heapq.heappush(self._due, (self.now + delay, next(self._serials), process))

    def run(self) -> None:
        while self._due:
            self.now, _, process = heapq.heappop(self._due)
            awaited = next(process, None)
            if isinstance(awaited, deque):
                awaited.append(process)
            elif awaited is not None:
                self.start(process, delay=awaited)


class _FifoLock:
    """A lock for simulated processes, which acquire it in order of arrival."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._locked = False
        self._waiting: deque[Process[None]] = deque()

    def acquire(self) -> Process[None]:
        if self._locked:
            yield self._waiting
        self._locked = True

    def release(self) -> None:
        self._locked = bool(self._waiting)
        if self._waiting:
            self._timeline.start(self._waiting.popleft())


@dataclass(frozen=True)
class SimulatedWorkerConfig:
    """The cache and the speeds that every simulated worker has."""

    groups: tuple[KVCacheGroup, ...]
    unit: int
    cache_size: int
    host_size: int
    checkpoint_interval: int
    tokens_per_second: float
    bytes_per_second: float

    @cached_property
    def group_reports(self) -> list[GroupReport]:
        return [describe_group(group) for group in self.groups]


class SimulatedWorker:
    """A worker that processes one prompt at a time, while any number of requests decode."""

    def __init__(
        self,
        config: SimulatedWorkerConfig,
        timeline: Timeline,
        on_events: Callable[[list[CacheEvent]], None],
    ) -> None:
        self._config = config
        self._timeline = timeline
        self._on_events = on_events
        pool = PagePool(config.groups, config.cache_size)
        self.cache = PrefixCache(pool, config.host_size, unit=config.unit)
        self.computed_tokens = 0
        self.received_bytes = 0
        self._num_running = 0  # handles that `process_prompt` has returned, until their release
        self._prompt_lock = _FifoLock(timeline)
        self._waiting_for_pages: deque[Process[None]] = deque()

    def cached_length(self, chain: KeyChain, limit: int) -> int:
        return self.cache.match(chain, limit).position

    def export_prefix(self, chain: KeyChain, position: int, hints: RoutingHints) -> int:
        """Let a peer read a prefix, which counts as a use. Return its length, or 0 if evicted."""
        cache_handle = CacheHandle(chain, RequestBlocks(self.cache.pool), hints.retention_priority)
        cache_handle.moves_away = bool(hints.source and hints.source.moves)
        match = self.cache.match(chain, position)
        if match.position < position:
            return 0
        if not self.cache.resume(cache_handle, match, position, position):
            return 0
        self._free(cache_handle)
        return position

    def process_prompt(
        self,
        chain: KeyChain,
        hints: RoutingHints,
        source: SimulatedWorker | None,
        offered: int,
        stop: int,
    ) -> Process[tuple[CacheHandle, int]]:
        """Build the cache of a prompt's first `stop` tokens.

        The worker uses what it has cached, receives what it lacks of the first `offered` tokens,
        and computes the rest. If `source` is given, it must still have those tokens cached.

        Returns a handle, which the caller must release, and the first position that was computed.
        """
        cache = self.cache
        unit = self._config.unit
        save_points = StateSavePoints.for_prompt(len(chain), unit, interval=0)
        cache_handle = CacheHandle(
            chain, RequestBlocks(cache.pool), hints.retention_priority, save_points
        )
        cache.touch(cache.match(chain, len(chain) - 1), hints.retention_priority)
        yield from self._prompt_lock.acquire()
        if source and self.cached_length(chain, len(chain) - 1) < offered:
            offered = source.export_prefix(chain, offered, hints)
        match, start = yield from self._admit(cache_handle, offered)

        num_bytes = int(span_bytes(self._config.group_reports, match.position, start))
        if num_bytes:
            self.received_bytes += num_bytes
            self._publish_events()
            yield num_bytes / self._config.bytes_per_second
            cache.store(cache_handle, start)

        if cache.has_stateful_groups:
            save_points.interval = self._config.checkpoint_interval
            for fork in (hints.fork, match.full_length - match.full_length % unit):
                if fork > start:
                    save_points.add_fork(fork)
        completed = yield from self._compute(cache_handle, start, stop, save_points)
        if not completed:
            # As in the scheduler, a lone request that runs out of pages restarts in an empty cache.
            self._free(cache_handle)
            cache.clear()
            start = 0
            yield from self._compute(cache_handle, start, stop, StateSavePoints())
        self._prompt_lock.release()
        self._num_running += 1
        return cache_handle, start

    def release(self, cache_handle: CacheHandle) -> None:
        self._num_running -= 1
        self._free(cache_handle)

    def _admit(self, cache_handle: CacheHandle, offered: int) -> Process[tuple[CacheMatch, int]]:
        """Wait for pages. Return the match, and the position at which computing will start."""
        chain = cache_handle.chain
        match = self.cache.match(chain, len(chain) - 1)
        while True:
            start = max(match.position, offered)
            if self.cache.resume(cache_handle, match, start, start + 1):
                return match, start
            if self._num_running:
                yield self._waiting_for_pages
                match = self.cache.match(chain, len(chain) - 1)
            else:  # there is no room for both the prefix and its copy
                assert match.position, "a prompt that cannot fit is refused"
                match = CacheMatch()

    def _compute(
        self, cache_handle: CacheHandle, position: int, stop: int, save_points: StateSavePoints
    ) -> Process[bool]:
        """Compute tokens [position, stop). Return False if pages run out and none will be freed."""
        while position < stop:
            save_point = save_points.next_after(position)
            end = min(save_point, stop, position + MAX_STEP_TOKENS)
            while not cache_handle.req_blocks.allocate(position, end):
                if not self._num_running:
                    return False
                yield self._waiting_for_pages
            self._publish_events()
            yield (end - position) / self._config.tokens_per_second
            self.computed_tokens += end - position
            if end in (save_point, stop):
                self.cache.store(cache_handle, end)
            position = end
            cache_handle.req_blocks.trim_windows(position)
        self._publish_events()
        return True

    def _free(self, cache_handle: CacheHandle) -> None:
        cache_handle.req_blocks.release()
        self.cache.release(cache_handle)
        self._publish_events()
        while self._waiting_for_pages:
            self._timeline.start(self._waiting_for_pages.popleft())

    def _publish_events(self) -> None:
        self.cache.take_copies()  # page copies take no simulated time
        self.cache.announce(self.cache.take_unannounced())
        events = self.cache.take_events()
        if events:
            self._on_events(events)

"""A simulated store, which follows transfer/store/writer.py and engine/imports/store.py."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...cache.keys import UNIT, KeyChain, describe_stored_prefix
from ...cache.retention import min_stored_state_gap
from ...cache.span_size import span_bytes
from ...core.messages import Key, StoredPrefix
from .requests import SimulatedRequest
from .worker import SimulatedWorker


class _Entry(NamedTuple):
    """The rows of the unit that ends at a key, or the saved state there."""

    key: Key
    is_state: bool = False


class _Use(NamedTuple):
    size: int
    used_at: int


class SimulatedStore:
    """One LRU of `size` bytes that all workers share. A write takes no simulated time."""

    def __init__(
        self, size: int, bytes_per_second: float, on_stored: Callable[[StoredPrefix], None]
    ) -> None:
        self.bytes_per_second = bytes_per_second  # of each worker's reads
        self._size = size
        self._on_stored = on_stored
        self._entries: OrderedDict[_Entry, _Use] = OrderedDict()  # The oldest first.
        self._states: dict[Key, set[int]] = {}  # By last whole unit: positions that had a state.
        self._used_bytes = 0
        self._now = 0  # Counts writes.
        self._evicted_until = 0

    def write(self, worker: SimulatedWorker, chain: KeyChain, stops: Sequence[int]) -> None:
        """Store the prefix of a request that ends, with the states that are worth their size."""
        num_units = stops[-1] // chain.unit if stops else 0
        if not num_units:
            return
        self._now += 1
        groups = worker.config.group_reports
        full_groups = [group for group in groups if group.reach == "full"]
        ends = [num_units * chain.unit]
        if worker.cache.has_stateful_groups:
            ends = self._write_states(worker, chain, stops)
        unit_bytes = int(span_bytes(full_groups, 0, chain.unit))
        for key in chain.keys[num_units:0:-1]:
            self._use(_Entry(key), unit_bytes)
        while self._used_bytes > self._size:
            entry, use = self._entries.popitem(last=False)
            if not entry.is_state:
                self._states.pop(entry.key, None)
            self._used_bytes -= use.size
            self._evicted_until = use.used_at
        length = num_units * chain.unit
        self._on_stored(describe_stored_prefix(chain, length, ends, self._now, self._evicted_until))

    def look_up(
        self, worker: SimulatedWorker, request: SimulatedRequest, num_on_peer: int
    ) -> SimulatedRead | None:
        """Return a source for a request that has just been added, if the store has the most."""
        chain = request.chain
        limit = request.reusable_length
        num_units = 0
        while (num_units + 1) * chain.unit <= limit:
            if _Entry(chain.keys[num_units + 1]) not in self._entries:
                break
            num_units += 1
        position = num_units * chain.unit
        if worker.cache.has_stateful_groups:
            worker.scheduler.prefix_policy.save_at_fork(request, position)
            position = self._find_state(chain, 0, min(limit, position + chain.unit - 1))
        num_cached = request.prefix.hit_on_arrival
        if position <= max(num_cached, num_on_peer):
            return None
        read_seconds = self.read_seconds(worker, num_cached, position)
        speed = worker.prompt_speed
        if speed and read_seconds > (position - num_cached) / speed:
            return None
        return SimulatedRead(self, position)

    def read_seconds(self, worker: SimulatedWorker, start: int, stop: int) -> float:
        return int(span_bytes(worker.config.group_reports, start, stop)) / self.bytes_per_second

    def _write_states(
        self, worker: SimulatedWorker, chain: KeyChain, stops: Sequence[int]
    ) -> list[int]:
        """Store states, or use stored ones shortly before them. Return the positions of those."""
        gap = min_stored_state_gap(worker.config.groups, UNIT)
        groups = [group for group in worker.config.group_reports if group.reach != "full"]
        positions = []
        for stop in stops:
            position = self._find_state(chain, stop - gap, stop)
            if not position:
                if stop < max(gap, chain.unit) or worker.cache.match(chain, stop).position < stop:
                    continue
                position = stop
                self._states.setdefault(chain.keys[stop // chain.unit], set()).add(stop)
            size = int(span_bytes(groups, 0, position))
            self._use(_Entry(chain.key(position), is_state=True), size)
            positions.append(position)
        return positions

    def _find_state(self, chain: KeyChain, earliest: int, latest: int) -> int:
        """Return the last position within some bounds at which a chain has a state, or 0."""
        keys = chain.keys
        for depth in range(latest // chain.unit, max(0, earliest // chain.unit - 1), -1):
            for position in sorted(self._states.get(keys[depth], ()), reverse=True):
                is_within = earliest <= position <= latest
                if is_within and _Entry(chain.key(position), is_state=True) in self._entries:
                    return position
        return 0

    def _use(self, entry: _Entry, size: int) -> None:
        if self._entries.pop(entry, None) is None:
            self._used_bytes += size
        self._entries[entry] = _Use(size, self._now)


@dataclass(frozen=True)
class SimulatedRead:
    """A prefix in the store as a SimulatedSource."""

    store: SimulatedStore
    limit: int

    def fill(
        self,
        receiver: SimulatedWorker,
        request: SimulatedRequest,
        on_done: Callable[[int], None],
    ) -> Callable[[], None]:
        timeline = receiver.timeline
        seconds = self.store.read_seconds(receiver, request.prefix.stored_until, self.limit)
        receiver.store_free_at = max(receiver.store_free_at, timeline.now) + seconds
        return timeline.call_at(receiver.store_free_at, lambda: on_done(self.limit)).cancel

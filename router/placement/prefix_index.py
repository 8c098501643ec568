"""Which workers can resume which prefixes, as told by their cache events.

Workers are numbered, and a set of them is the bits of an int. Whoever has a key has every unit
before it, so the sets only shrink along a prompt, and a binary search finds where.
"""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

from ...cache.keys import KeyChain
from ...core.messages import BlockRemoved, BlockStored, CacheEvent, GroupReport, Key, Tier

# A lookup ends after so many units at which someone may resume. Whoever has less has nothing.
_MOST_STOPS = 10

_Lookup = Callable[[Key], int]
Levels = list[tuple[int, int]]  # (position, the workers that get exactly so far), longest first


@dataclass(frozen=True, slots=True)
class IndexMatch:
    resumable: Levels
    on_device: Levels  # what is resumable without the host tier
    shared: int  # the longest prefix of which anyone has the growing groups, resumable or not


class _Holders:
    """Sets of workers by key, in each tier."""

    def __init__(self) -> None:
        self._tiers: dict[Tier, dict[Key, int]] = {"device": {}, "host": {}}
        # Not sets, which the garbage collector would walk through, key by key.
        self._held: defaultdict[tuple[int, Tier], dict[Key, None]] = defaultdict(dict)

    def __len__(self) -> int:
        return sum(map(len, self._held.values()))

    @property
    def uses_host(self) -> bool:
        return bool(self._tiers["host"])

    def on_device(self, key: Key) -> int:
        return self._tiers["device"].get(key, 0)

    def anywhere(self, key: Key) -> int:
        return self._tiers["device"].get(key, 0) | self._tiers["host"].get(key, 0)

    def held(self, worker: int, tier: Tier) -> list[Key]:
        return list(self._held[worker, tier])

    def add(self, worker: int, tier: Tier, keys: Sequence[Key]) -> None:
        holders, bit = self._tiers[tier], 1 << worker
        self._held[worker, tier].update(dict.fromkeys(keys))
        for key in keys:
            # Most keys have one holder. They share one int, which is 160 bytes for worker 1,000.
            holders[key] = holders[key] | bit if key in holders else bit

    def remove(self, worker: int, tier: Tier, keys: Iterable[Key]) -> None:
        holders, held, bit = self._tiers[tier], self._held[worker, tier], 1 << worker
        for key in held.keys() & keys:
            del held[key]
            if holders[key] == bit:
                del holders[key]
            else:
                holders[key] ^= bit


class PrefixIndex:
    """Holds one entry for each key that a worker has now, so the caches bound its size."""

    def __init__(self, unit: int) -> None:
        self._unit = unit
        self._units = _Holders()  # whole units of the groups that grow
        # An end is a place to resume that units do not imply: a checkpoint or, where every group
        # grows, a short last unit. It is found by way of the whole unit that it hangs from.
        self._ends = _Holders()
        self._places: dict[Key, tuple[Key, int]] = {}  # by end: that unit, and its own position
        self._positions: dict[Key, Counter[int]] = {}  # by unit: where its ends are
        self._checkpointed: dict[int, frozenset[int]] = {}  # by worker: groups that do not grow
        self._dense = 0  # the workers that have no such groups

    def __len__(self) -> int:
        return len(self._units) + len(self._ends)

    def add(self, worker: int, groups: Sequence[GroupReport]) -> None:
        bounded = frozenset(place for place, group in enumerate(groups) if group.reach != "full")
        self._checkpointed[worker] = bounded
        if not bounded:
            self._dense |= 1 << worker

    def remove(self, worker: int) -> None:
        self._clear(worker)
        del self._checkpointed[worker]
        self._dense &= ~(1 << worker)

    def apply(self, worker: int, event: CacheEvent) -> None:
        if isinstance(event, BlockStored):
            self._store(worker, event)
        elif isinstance(event, BlockRemoved):
            checkpoint = self._is_checkpoint(worker, event)
            if not checkpoint:
                self._units.remove(worker, event.tier, event.keys)
            if checkpoint or not self._checkpointed[worker]:
                self._remove_ends(worker, event.tier, event.keys)
        else:
            self._clear(worker)

    def match(self, chain: KeyChain, among: int) -> IndexMatch:
        """How far each of some workers can resume a prompt, short of its last token."""
        units, ends = self._units, self._ends
        near, shared = self._levels(chain, among, units.on_device, ends.on_device)
        if not (units.uses_host or ends.uses_host):
            return IndexMatch(near, near, shared)
        resumable, shared = self._levels(chain, among, units.anywhere, ends.anywhere)
        return IndexMatch(resumable, near, shared)

    def _levels(
        self, chain: KeyChain, left: int, units: _Lookup, ends: _Lookup
    ) -> tuple[Levels, int]:
        """Walks down from the deepest unit that anyone has, and settles workers on the way."""
        keys, length, unit = chain.keys, len(chain), self._unit
        levels: Levels = []
        depth, shared = (length - 1) // unit, 0
        for _ in range(_MOST_STOPS):
            depth = _deepest(keys, depth, units, left)
            holders, shared = units(keys[depth]) if depth else left, shared or depth * unit
            positions = sorted(self._positions.get(keys[depth], ()), reverse=True)
            found = [(end, ends(chain.key(end))) for end in positions if end < length]
            for position, workers in (*found, (depth * unit, self._dense)):
                if position and (workers := workers & holders & left):
                    levels.append((position, workers))
                    left ^= workers
            if not (left and depth):
                break
            depth -= 1
            if holders & left:  # some have this unit but no checkpoint: try the next that has any
                down = range(depth, _deepest(keys, depth, units, left & self._dense), -1)
                marked = map(self._positions.__contains__, map(keys.__getitem__, down))
                depth = next(compress(down, marked), down.stop)
        return levels, shared

    def _is_checkpoint(self, worker: int, event: BlockStored | BlockRemoved) -> bool:
        return not self._checkpointed[worker].isdisjoint(event.groups)

    def _store(self, worker: int, event: BlockStored) -> None:
        checkpoint, short = self._is_checkpoint(worker, event), event.stop % self._unit
        if not checkpoint:
            self._units.add(worker, event.tier, event.keys[:-1] if short else event.keys)
        if checkpoint or (short and not self._checkpointed[worker]):
            *_, before, end = event.parent, *event.keys
            self._ends.add(worker, event.tier, [end])
            if end not in self._places:
                unit = before if short else end
                self._places[end] = unit, event.stop
                self._positions.setdefault(unit, Counter())[event.stop] += 1

    def _remove_ends(self, worker: int, tier: Tier, keys: list[Key]) -> None:
        ends = self._places.keys() & keys
        self._ends.remove(worker, tier, ends)
        for end in ends:
            if not self._ends.anywhere(end):
                unit, position = self._places.pop(end)
                self._positions[unit] -= Counter([position])
                if not self._positions[unit]:
                    del self._positions[unit]

    def _clear(self, worker: int) -> None:
        for tier in ("device", "host"):
            self._units.remove(worker, tier, self._units.held(worker, tier))
            self._remove_ends(worker, tier, self._ends.held(worker, tier))


def _deepest(keys: Sequence[Key], limit: int, holders: _Lookup, workers: int) -> int:
    """The most units, up to a limit, that one of these workers has."""
    if not workers or holders(keys[limit]) & workers:
        return limit if workers else 0
    return bisect.bisect(keys, False, 1, max(limit, 1), key=lambda k: not holders(k) & workers) - 1

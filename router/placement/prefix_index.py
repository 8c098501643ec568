"""The router's index of which workers can resume which prefixes, built from their cache events.

Prefixes are keyed in units of a fixed number of tokens. A prefix's depth is its number of units.
Workers are numbered, and a set of workers is a bit mask in an int. A worker that has a key also has
every unit before it. So the sets only shrink along a prompt, and a binary search finds where.
"""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress

from msgspec import Struct

from ...cache.keys import KeyChain
from ...core.messages import BlockRemoved, BlockStored, CacheEvent, GroupReport, Key, Tier

# A lookup visits at most this many depths. A worker with a shorter hit counts as having none.
_MAX_LOOKUP_DEPTHS = 10

# (length, the mask of the workers whose cache hit has exactly that length), longest first
Hits = list[tuple[int, int]]


class IndexMatch(Struct, frozen=True):
    """The cache hits of one prompt on all workers."""

    resumable: Hits
    on_device: Hits  # the hits without the host tier
    # The longest prefix whose full groups some worker has, even with no saved state to resume from.
    num_shared: int


class _KeyHolders:
    """The workers that hold each key, in each tier."""

    def __init__(self) -> None:
        self.masks: dict[Tier, dict[Key, int]] = {"device": {}, "host": {}}
        # By worker and tier. The values are dicts because the garbage collector would walk through
        # sets key by key.
        self._keys: defaultdict[tuple[int, Tier], dict[Key, None]] = defaultdict(dict)

    def __len__(self) -> int:
        return sum(map(len, self._keys.values()))

    def in_any_tier(self, key: Key) -> bool:
        return key in self.masks["device"] or key in self.masks["host"]

    def keys_of(self, worker: int, tier: Tier) -> list[Key]:
        return list(self._keys[worker, tier])

    def add(self, worker: int, tier: Tier, keys: Sequence[Key]) -> None:
        masks = self.masks[tier]
        bit = 1 << worker
        self._keys[worker, tier].update(dict.fromkeys(keys))
        for key in keys:
            # Most keys have one holder. They share one int object: 160 bytes for worker 1,000.
            masks[key] = masks[key] | bit if key in masks else bit

    def remove(self, worker: int, tier: Tier, keys: Iterable[Key]) -> None:
        masks = self.masks[tier]
        held = self._keys[worker, tier]
        bit = 1 << worker
        for key in held.keys() & keys:
            del held[key]
            if masks[key] == bit:
                del masks[key]
            else:
                masks[key] ^= bit


class PrefixIndex:
    """Maps cache keys to workers. It holds only keys that are cached now, which bounds its size.

    A worker with only full groups can resume after any whole unit. Every other resume point is
    indexed as an "end": a saved state or, with only full groups, a short last unit. An end is
    found through its anchor, which is the last whole unit at or before it.
    """

    def __init__(self, unit: int) -> None:
        self._unit = unit
        self._units = _KeyHolders()  # whole units of the full groups
        self._ends = _KeyHolders()
        self._anchors: dict[Key, tuple[Key, int]] = {}  # by end: its anchor and its own position
        self._end_positions: dict[Key, Counter[int]] = {}  # by anchor
        self._stateful_groups: dict[int, frozenset[int]] = {}  # by worker
        self._stateless_workers = 0  # the mask of the workers that have only full groups

    def __len__(self) -> int:
        return len(self._units) + len(self._ends)

    def add(self, worker: int, groups: Sequence[GroupReport]) -> None:
        stateful = frozenset(index for index, group in enumerate(groups) if group.reach != "full")
        self._stateful_groups[worker] = stateful
        if not stateful:
            self._stateless_workers |= 1 << worker

    def remove(self, worker: int) -> None:
        self._clear(worker)
        del self._stateful_groups[worker]
        self._stateless_workers &= ~(1 << worker)

    def apply(self, worker: int, event: CacheEvent) -> None:
        if isinstance(event, BlockStored):
            self._apply_stored(worker, event)
        elif isinstance(event, BlockRemoved):
            self._apply_removed(worker, event)
        else:
            self._clear(worker)

    def match(self, chain: KeyChain, workers: int) -> IndexMatch:
        """Find a prompt's cache hit on each worker in a mask. No hit includes the last token."""
        on_device, num_shared = self._find_hits(chain, workers, "device")
        if not (self._units.masks["host"] or self._ends.masks["host"]):
            return IndexMatch(on_device, on_device, num_shared)
        # Each tier holds a prefix from its first token on, so a hit never needs both.
        on_host, num_shared_on_host = self._find_hits(chain, workers, "host")
        resumable = _keep_longest(on_device, on_host)
        return IndexMatch(resumable, on_device, max(num_shared, num_shared_on_host))

    def _find_hits(self, chain: KeyChain, workers: int, tier: Tier) -> tuple[Hits, int]:
        """Return the hits and the longest shared prefix in one tier.

        This walks back from the deepest unit that any worker has. Each worker gets the first resume
        point that it holds.
        """
        unit_holders = self._units.masks[tier]
        end_holders = self._ends.masks[tier]
        keys = chain.keys
        length = len(chain)
        hits: Hits = []
        num_shared = 0
        unmatched = workers
        depth = (length - 1) // self._unit
        for _ in range(_MAX_LOOKUP_DEPTHS):
            depth = _find_deepest(keys, depth, unit_holders, unmatched)
            holders = unit_holders[keys[depth]] if depth else unmatched
            if not num_shared:
                num_shared = depth * self._unit

            resume_points = []
            for end in sorted(self._end_positions.get(keys[depth], ()), reverse=True):
                if end < length:
                    resume_points.append((end, end_holders.get(chain.key(end), 0)))
            resume_points.append((depth * self._unit, self._stateless_workers))
            for position, can_resume in resume_points:
                matched = can_resume & holders & unmatched
                if position and matched:
                    hits.append((position, matched))
                    unmatched ^= matched

            if not unmatched or not depth:
                break
            depth -= 1
            if holders & unmatched:
                # Some workers have this unit but no saved state. Skip back to the next anchor, but
                # not past the hit of a worker that needs no saved state.
                stateless = unmatched & self._stateless_workers
                min_depth = _find_deepest(keys, depth, unit_holders, stateless)
                depth = self._find_anchor(keys, depth, min_depth)
        return hits, num_shared

    def _find_anchor(self, keys: Sequence[Key], max_depth: int, min_depth: int) -> int:
        """Return the greatest depth in a range whose unit anchors an end, or else `min_depth`."""
        depths = range(max_depth, min_depth, -1)
        # map() and compress() keep this scan of a long prompt out of the interpreter.
        is_anchor = map(self._end_positions.__contains__, map(keys.__getitem__, depths))
        return next(compress(depths, is_anchor), min_depth)

    def _is_saved_state(self, worker: int, event: BlockStored | BlockRemoved) -> bool:
        return not self._stateful_groups[worker].isdisjoint(event.groups)

    def _apply_stored(self, worker: int, event: BlockStored) -> None:
        is_saved_state = self._is_saved_state(worker, event)
        last_is_short = event.stop % self._unit != 0
        if not is_saved_state:
            self._units.add(worker, event.tier, event.keys[:-1] if last_is_short else event.keys)
        if is_saved_state or (last_is_short and not self._stateful_groups[worker]):
            *_, previous, end = event.parent, *event.keys
            self._ends.add(worker, event.tier, [end])
            if end not in self._anchors:
                anchor = previous if last_is_short else end
                self._anchors[end] = (anchor, event.stop)
                self._end_positions.setdefault(anchor, Counter())[event.stop] += 1

    def _apply_removed(self, worker: int, event: BlockRemoved) -> None:
        is_saved_state = self._is_saved_state(worker, event)
        if not is_saved_state:
            self._units.remove(worker, event.tier, event.keys)
        if is_saved_state or not self._stateful_groups[worker]:
            self._remove_ends(worker, event.tier, event.keys)

    def _remove_ends(self, worker: int, tier: Tier, keys: list[Key]) -> None:
        ends = self._anchors.keys() & keys
        self._ends.remove(worker, tier, ends)
        for end in ends:
            if not self._ends.in_any_tier(end):
                anchor, position = self._anchors.pop(end)
                self._end_positions[anchor] -= Counter([position])
                if not self._end_positions[anchor]:
                    del self._end_positions[anchor]

    def _clear(self, worker: int) -> None:
        for tier in ("device", "host"):
            self._units.remove(worker, tier, self._units.keys_of(worker, tier))
            self._remove_ends(worker, tier, self._ends.keys_of(worker, tier))


def _keep_longest(on_device: Hits, on_host: Hits) -> Hits:
    """Give each worker the longer of its two hits. Returns `on_device` if none is longer."""
    holders_by_length: dict[int, int] = {}
    matched = 0
    for length, workers in sorted([*on_device, *on_host], reverse=True):
        if workers & ~matched:
            holders_by_length[length] = holders_by_length.get(length, 0) | workers & ~matched
            matched |= workers
    hits = list(holders_by_length.items())
    return on_device if hits == on_device else hits


def _find_deepest(
    keys: Sequence[Key], max_depth: int, holders: dict[Key, int], workers: int
) -> int:
    """Return the greatest depth, up to `max_depth`, that any of these workers has cached."""
    if not workers:
        return 0
    if holders.get(keys[max_depth], 0) & workers:
        return max_depth
    first_miss = bisect.bisect(
        keys, False, lo=1, hi=max(max_depth, 1), key=lambda key: not holders.get(key, 0) & workers
    )
    return first_miss - 1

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

    def get(self, key: Key) -> tuple[int, int]:
        """Return the masks of a key's holders on the device and on the host."""
        return self.masks["device"].get(key, 0), self.masks["host"].get(key, 0)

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
        """Find a prompt's cache hit on each worker in a mask. No hit includes the last token.

        This walks back from the deepest unit that any worker has. Each worker gets the first resume
        point that it holds in either tier, and the first that it holds on the device. Each tier
        holds a prefix from its first token on, so a hit never needs both.
        """
        keys = chain.keys
        resumable: Hits = []
        on_device: Hits = []
        num_shared = 0
        unmatched = workers
        unmatched_on_device = workers  # includes those whose hit so far is on the host
        depth = (len(chain) - 1) // self._unit
        for _ in range(_MAX_LOOKUP_DEPTHS):
            depth = self._find_deepest(keys, depth, unmatched_on_device, unmatched)
            if depth:
                device_holders, host_holders = self._units.get(keys[depth])
            else:
                device_holders = host_holders = workers
            if not num_shared:
                num_shared = depth * self._unit

            for position, device_ends, host_ends in self._list_resume_points(chain, depth):
                matched_on_device = device_ends & device_holders & unmatched_on_device
                if matched_on_device:
                    on_device.append((position, matched_on_device))
                    unmatched_on_device ^= matched_on_device
                matched = (matched_on_device | host_ends & host_holders) & unmatched
                if matched:
                    resumable.append((position, matched))
                    unmatched ^= matched

            if not unmatched_on_device or not depth:
                break
            depth -= 1
            if device_holders & unmatched_on_device or host_holders & unmatched:
                # Some workers have this unit but no saved state. Skip back to the next anchor, but
                # not past the hit of a worker that needs no saved state.
                stateless = self._stateless_workers
                min_depth = self._find_deepest(
                    keys, depth, unmatched_on_device & stateless, unmatched & stateless
                )
                depth = self._find_anchor(keys, depth, min_depth)
        return IndexMatch(on_device if resumable == on_device else resumable, on_device, num_shared)

    def _list_resume_points(self, chain: KeyChain, depth: int) -> list[tuple[int, int, int]]:
        """Return the resume points in the unit after a depth, the last first.

        With each position come the masks of the workers that have its end on the device and on the
        host. They can resume there if the same tier has the units before it.
        """
        points = []
        for position in sorted(self._end_positions.get(chain.keys[depth], ()), reverse=True):
            if position < len(chain):
                points.append((position, *self._ends.get(chain.key(position))))
        if depth and self._stateless_workers:
            points.append((depth * self._unit, self._stateless_workers, self._stateless_workers))
        return points

    def _find_deepest(
        self, keys: Sequence[Key], max_depth: int, device_workers: int, host_workers: int
    ) -> int:
        """Return the greatest depth, up to `max_depth`, that a tier's given workers have cached."""
        device = self._units.masks["device"]
        host = self._units.masks["host"]

        def is_missing(key: Key) -> bool:
            return not (device.get(key, 0) & device_workers or host.get(key, 0) & host_workers)

        if not (device_workers or host_workers):
            return 0
        if not is_missing(keys[max_depth]):
            return max_depth
        return bisect.bisect(keys, False, lo=1, hi=max(max_depth, 1), key=is_missing) - 1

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
            if not any(self._ends.get(end)):
                anchor, position = self._anchors.pop(end)
                self._end_positions[anchor] -= Counter([position])
                if not self._end_positions[anchor]:
                    del self._end_positions[anchor]

    def _clear(self, worker: int) -> None:
        for tier in ("device", "host"):
            self._units.remove(worker, tier, self._units.keys_of(worker, tier))
            self._remove_ends(worker, tier, self._ends.keys_of(worker, tier))

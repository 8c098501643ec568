"""The order in which one tier of the prefix cache evicts its entries."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry", bound=Hashable)

# A spare entry stays for this share of a turnover. An entry that is worth even less goes first.
SPARE_WORTH = 0.05


class EvictionQueue(Generic[Entry]):
    """An LRU queue in which a retention priority moves the time of a use later or earlier.

    The clock counts new entries. One turnover of the cache therefore advances it by the number of
    entries in the queue, or until the first eviction by the number that would fill the cache. An
    entry with a `worth` below 1 stays for that share of its usual time.

    Spares have a queue of their own. In a cache of a few large prefixes, they all go before any
    prefix does.
    """

    def __init__(self, occupancy: Callable[[], float] = lambda: 1.0) -> None:
        """`occupancy` returns the share of the cache that is taken."""
        self._now = 0
        self._occupancy = occupancy
        self._has_evicted = False
        # The queue of the tier that feeds this one. If there is one, its clock is used.
        self._upper_tier: EvictionQueue[Entry] | None = None
        self._serials = itertools.count()
        # An item is (time of use, serial number, entry). The heap also holds outdated items.
        self._items: dict[Entry, tuple[float, int, Entry]] = {}
        self._heap: list[tuple[float, int, Entry]] = []
        self._spares: OrderedDict[Entry, float] = OrderedDict()  # each with its time of use

    def use(self, entries: Iterable[Entry], retention_priority: float, worth: float = 1.0) -> None:
        """Record one use of a prefix's entries, which come deepest first and may be new.

        An entry depends on those after it in `entries`, so it is always evicted before them.
        `retention_priority` is how many turnovers longer than usual to keep them.
        """
        entries = list(entries)
        if worth < SPARE_WORTH:
            self.move_to_front([entry for entry in entries if entry not in self._items])
            return
        num_new = sum(entry not in self._items for entry in entries)
        self._now += num_new
        clock = self._clock
        num_per_turnover = len(clock._items)
        if retention_priority > 0 and not clock._has_evicted:
            num_per_turnover = (num_per_turnover + num_new) / (clock._occupancy() or 1.0)
        time = clock._now + retention_priority * num_per_turnover
        self._push(entries, self._discount(time, worth))

    def demote(self, entry: Entry) -> None:
        """Make a spare of an entry, which may be new."""
        self.discard(entry)
        self._spares[entry] = self._clock._now

    def move_to_front(self, entries: list[Entry]) -> None:
        """Make entries the next victims, in this order. They may be new."""
        for entry in reversed(entries):
            self.discard(entry)
            self._spares[entry] = -math.inf
            self._spares.move_to_end(entry, last=False)

    def inherit(self, entry: Entry, other: EvictionQueue[Entry], worth: float = 1.0) -> None:
        """Add an entry from another tier's queue, with the time of use that it has there."""
        if self._upper_tier is None:
            # Move the existing entries from this queue's clock to the other's.
            self._upper_tier = other
            shift = other._now - self._now
            self._items = {
                queued: (time + shift, serial, queued)
                for time, serial, queued in self._items.values()
            }
            self._heap = sorted(self._items.values())
        if entry in other._spares:
            self.use([entry], retention_priority=0, worth=0)
        else:
            item = other._items.get(entry)
            self._push([entry], self._discount(item[0] if item else other._now, worth))

    def discard(self, entry: Entry) -> None:
        self._items.pop(entry, None)
        self._spares.pop(entry, None)

    def next_victim(self, is_in_use: Callable[[Entry], bool] = lambda _: False) -> Entry | None:
        """Return the entry to evict next, without removing it.

        An entry that is in use counts as used now, and goes only if all the others are in use too.
        """
        self._has_evicted = True
        oldest = self._oldest_item()
        for spare, time in itertools.islice(self._spares.items(), 1):
            now = self._clock._now
            if oldest is None or now - time + 1 >= SPARE_WORTH * (now - oldest[0]):
                return spare
        if oldest is None or not is_in_use(oldest[2]):
            return oldest[2] if oldest else None
        in_use = []
        while oldest and is_in_use(oldest[2]):
            in_use.append(heapq.heappop(self._heap))
            oldest = self._oldest_item()
        for time, _, entry in in_use:
            self._push([entry], max(time, self._clock._now))
        if self._spares:
            return next(iter(self._spares))
        return (oldest or in_use[0])[2]

    @property
    def has_only_large_entries(self) -> bool:
        """Whether there is no spare, and so few entries that a spare would go before any."""
        return not self._spares and len(self._items) * SPARE_WORTH < 1

    def __len__(self) -> int:
        return len(self._items) + len(self._spares)

    def most_valuable_first(self) -> Iterator[Entry]:
        ordinary = (entry for _, _, entry in sorted(self._items.values(), reverse=True))
        return itertools.chain(ordinary, reversed(list(self._spares)))

    @property
    def _clock(self) -> EvictionQueue[Entry]:
        return self if self._upper_tier is None else self._upper_tier

    def _oldest_item(self) -> tuple[float, int, Entry] | None:
        heap = self._heap
        while heap:
            if self._items.get(heap[0][2]) is heap[0]:
                return heap[0]
            heapq.heappop(heap)
        return None

    def _discount(self, time: float, worth: float) -> float:
        """Move a time of use toward the oldest one, so that `worth` of the gap is left."""
        oldest = self._oldest_item() if worth < 1 else None
        return time - (1 - worth) * max(0.0, time - oldest[0]) if oldest else time

    def _push(self, entries: list[Entry], time: float) -> None:
        items = self._items
        spares = self._spares
        for entry in entries:
            if entry in items:
                time = max(time, items[entry][0])  # a use never brings eviction closer
            elif spares:
                spares.pop(entry, None)
            item = (time, next(self._serials), entry)
            items[entry] = item
            heapq.heappush(self._heap, item)
        if len(self._heap) > 2 * len(items) + 64:
            self._heap = sorted(items.values())  # drop the outdated items

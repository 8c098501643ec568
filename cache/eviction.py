"""The order in which one tier of the prefix cache evicts its entries."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry", bound=Hashable)


class EvictionQueue(Generic[Entry]):
    """An LRU queue in which a retention priority moves the time of a use later or earlier.

    The clock counts new entries. One turnover of the cache therefore advances it by the number of
    entries in the queue.
    """

    def __init__(self) -> None:
        self._now = 0
        # The queue of the tier that feeds this one. If there is one, its clock is used.
        self._upper_tier: EvictionQueue[Entry] | None = None
        self._serials = itertools.count()
        # An item is (time of use, serial number, entry). The heap also holds outdated items.
        self._items: dict[Entry, tuple[float, int, Entry]] = {}
        self._heap: list[tuple[float, int, Entry]] = []

    def use(self, entries: Iterable[Entry], retention_priority: float) -> None:
        """Record one use of a prefix's entries, which come deepest first and may be new.

        An entry depends on those after it in `entries`, so it is always evicted before them.
        `retention_priority` is how many turnovers longer than usual to keep them.
        """
        entries = list(entries)
        self._now += sum(entry not in self._items for entry in entries)
        clock = self if self._upper_tier is None else self._upper_tier
        self._push(entries, clock._now + retention_priority * len(clock))

    def inherit(self, entry: Entry, other: EvictionQueue[Entry]) -> None:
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
        item = other._items.get(entry)
        self._push([entry], item[0] if item else other._now)

    def discard(self, entry: Entry) -> None:
        self._items.pop(entry, None)

    def next_victim(self) -> Entry | None:
        """Return the entry to evict next, without removing it."""
        heap = self._heap
        while heap:
            entry = heap[0][2]
            if self._items.get(entry) is heap[0]:
                return entry
            heapq.heappop(heap)
        return None

    def __len__(self) -> int:
        return len(self._items)

    def most_valuable_first(self) -> Iterator[Entry]:
        return (entry for _, _, entry in sorted(self._items.values(), reverse=True))

    def _push(self, entries: list[Entry], time: float) -> None:
        items = self._items
        for entry in entries:
            if entry in items:
                time = max(time, items[entry][0])  # a use never brings eviction closer
            item = (time, next(self._serials), entry)
            items[entry] = item
            heapq.heappush(self._heap, item)
        if len(self._heap) > 2 * len(items) + 64:
            self._heap = sorted(items.values())  # drop the outdated items

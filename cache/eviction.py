"""The order in which one tier of the prefix cache gives up its entries."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry", bound=Hashable)


class EvictionQueue(Generic[Entry]):
    """Least recently used first, but a use is dated later or earlier by its worth.

    The clock counts new entries, so in one turnover it advances by the number that are held.
    """

    def __init__(self) -> None:
        self._now = 0
        self._upper: EvictionQueue[Entry] | None = (
            None  # the tier that feeds this one, and keeps time
        )
        self._serials = itertools.count()
        self._ranks: dict[Entry, tuple[float, int, Entry]] = {}
        self._heap: list[tuple[float, int, Entry]] = []  # outdated ranks included

    def use(self, entries: Iterable[Entry], retention_priority: float) -> None:
        """Note one use of a prefix, new entries included. They come deepest first.

        An entry is never ranked behind one that comes after it here, which it depends on.
        `worth` is how many turnovers longer than usual the router would have them kept.
        """
        entries = list(entries)
        self._now += sum(entry not in self._ranks for entry in entries)
        clock = self if self._upper is None else self._upper
        self._rank(entries, clock._now + retention_priority * len(clock))

    def inherit(self, entry: Entry, other: EvictionQueue[Entry]) -> None:
        """Take in an entry that another tier ranks, as valuable as it is there."""
        if self._upper is None:  # what is here already was dated by another clock
            self._upper, shift = other, other._now - self._now
            self._ranks = {e: (time + shift, n, e) for time, n, e in self._ranks.values()}
            self._heap = sorted(self._ranks.values())
        self._rank([entry], other._ranks.get(entry, (other._now,))[0])

    def discard(self, entry: Entry) -> None:
        self._ranks.pop(entry, None)

    def next_victim(self) -> Entry | None:
        """The entry to give up next."""
        heap = self._heap
        while heap and self._ranks.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def __len__(self) -> int:
        return len(self._ranks)

    def most_valuable_first(self) -> Iterator[Entry]:
        return (entry for _, _, entry in sorted(self._ranks.values(), reverse=True))

    def _rank(self, entries: list[Entry], time: float) -> None:
        """No use makes an entry less valuable than it was."""
        ranks = self._ranks
        for entry in entries:
            if entry in ranks:
                time = max(time, ranks[entry][0])
            ranks[entry] = rank = time, next(self._serials), entry
            heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * len(ranks) + 64:
            self._heap = sorted(ranks.values())

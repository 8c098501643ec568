"""The order in which one tier of the prefix cache gives up its entries."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry", bound=Hashable)


class Ranking(Generic[Entry]):
    """Least recently used first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Entry, None] = OrderedDict()

    def use(self, entries: Iterable[Entry], worth: float) -> None:
        """Note one use of a prefix, new entries included. They come deepest first.

        An entry must never be ranked behind one that comes after it here, which it depends on.
        `worth` is the router's guess that the prefix will be asked for again.
        """
        for entry in entries:
            self._entries[entry] = None
            self._entries.move_to_end(entry)

    def inherit(self, entry: Entry, other: Ranking[Entry]) -> None:
        """Take in an entry that another tier ranks, as valuable as it is there."""
        self._entries[entry] = None

    def discard(self, entry: Entry) -> None:
        self._entries.pop(entry, None)

    def first(self) -> Entry | None:
        """The entry to give up next."""
        return next(iter(self._entries), None)

    def __len__(self) -> int:
        return len(self._entries)

    def best_first(self) -> Iterator[Entry]:
        return reversed(self._entries)

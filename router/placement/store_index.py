"""What the router believes the store to hold. A wrong belief costs only time.

Workers look prompts up in the store for themselves, so this serves only to price a route. It keeps
one entry for every STORE_MARK_TOKENS tokens of the prefixes that workers have lately reported.
"""

from __future__ import annotations

import bisect
from collections import OrderedDict
from typing import NamedTuple

from ...cache.keys import UNIT, KeyChain, units_per_mark
from ...core.messages import Key, StoredPrefix

MAX_MARKS = 1 << 18
_MAX_ENDS = 4  # For each mark.


class _End(NamedTuple):
    """A position at which a stored prefix can resume."""

    position: int
    key: Key
    used_at: int


class StoreIndex:
    """A bounded index of the store, which forgets the least recently used prefixes first."""

    def __init__(self, unit: int = UNIT, max_marks: int = MAX_MARKS) -> None:
        self._mark_tokens = unit * units_per_mark(unit)
        self._max_marks = max_marks
        self._used_at: OrderedDict[Key, int] = OrderedDict()  # By mark, the oldest first.
        self._ends: dict[Key, list[_End]] = {}  # By the last mark up to them, the oldest first.
        self._evicted_until = 0

    def __len__(self) -> int:
        return len(self._used_at)

    def add(self, prefix: StoredPrefix) -> None:
        self._evicted_until = max(self._evicted_until, prefix.evicted_until)
        for mark in reversed(prefix.marks):
            self._used_at[mark] = prefix.used_at
            self._used_at.move_to_end(mark)
        for position, key in prefix.ends:
            mark = prefix.marks[position // self._mark_tokens]
            others = [end for end in self._ends.get(mark, ()) if end.key != key]
            self._ends[mark] = [*others, _End(position, key, prefix.used_at)][-_MAX_ENDS:]
        while len(self._used_at) > self._max_marks:
            mark, _ = self._used_at.popitem(last=False)
            self._ends.pop(mark, None)

    def match(self, chain: KeyChain, needs_state: bool) -> int:
        """Return the last position, before a chain's last token, at which the store can resume."""
        if not self._used_at:
            return 0
        limit = len(chain) - 1
        marks = chain.keys[: limit // chain.unit + 1 : units_per_mark(chain.unit)]
        num_stored = bisect.bisect(marks, False, key=self._is_missing)
        for depth in reversed(range(num_stored)):
            positions = [
                end.position
                for end in self._ends.get(marks[depth], ())
                if end.position <= limit
                and end.used_at > self._evicted_until
                and end.key == chain.key(end.position)
            ]
            if positions or not needs_state:
                return max(positions, default=depth * self._mark_tokens)
        return 0

    def _is_missing(self, mark: Key) -> bool:
        return self._used_at.get(mark, 0) <= self._evicted_until

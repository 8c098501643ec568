"""The positions at which a request saves its window or recurrent state in the prefix cache."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

# The most states that one request saves in the middle of one step.
MAX_STEP_SAVES = 8


@dataclass
class StateSavePoints:
    """Every multiple of `interval`, and `positions`. None depends on how prefill is chunked."""

    interval: int = 0  # 0 for none
    positions: list[int] = field(default_factory=list)  # sorted
    forks: set[int] = field(default_factory=set)  # the `positions` at which prompts diverge

    @classmethod
    def for_prompt(cls, length: int, unit: int, interval: int) -> StateSavePoints:
        """Return the save points of a prompt.

        State is saved at `length - 1`, for the same prompt sent again, and at the unit boundaries
        near the end, for a later prompt that extends this one or changes its last tokens.
        """
        ends = ((length - 1) // unit * unit, length - 1, length // unit * unit)
        return cls(interval, sorted(set(ends)))

    def add_fork(self, position: int) -> None:
        if position not in self.positions:
            self.forks.add(position)
            bisect.insort(self.positions, position)

    def is_only_periodic(self, position: int) -> bool:
        is_periodic = self.interval > 0 and position % self.interval == 0
        return is_periodic and position not in self.positions

    def is_minor(self, position: int, unit: int) -> bool:
        """Whether a state here is only periodic, or saves at most a unit over the one before."""
        index = bisect.bisect_left(self.positions, position)
        previous = self.positions[index - 1] if index else 0
        return self.is_only_periodic(position) or 0 < position - unit <= previous

    def next_after(self, position: int) -> int:
        """Return the first save point after `position`, or `sys.maxsize` if there is none."""
        periodic = (position // self.interval + 1) * self.interval if self.interval else sys.maxsize
        index = bisect.bisect(self.positions, position)
        return min(periodic, self.positions[index]) if index < len(self.positions) else periodic

    def between(self, start: int, stop: int) -> Iterator[int]:
        """Yield the save points after `start` and before `stop`."""
        position = self.next_after(start)
        while position < stop:
            yield position
            position = self.next_after(position)

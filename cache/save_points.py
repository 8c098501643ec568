"""The positions at which a sequence leaves a checkpoint. None depends on where chunks are cut."""

from __future__ import annotations

import bisect
import sys
from dataclasses import dataclass, field


@dataclass
class StateSavePoints:
    interval: int = 0
    positions: list[int] = field(default_factory=list)  # in order

    @classmethod
    def for_prompt(cls, length: int, unit: int, interval: int, *forks: int) -> StateSavePoints:
        """A replay computes the last token again. A sequel may alter the last few, or none."""
        ends = (length - 1) // unit * unit, length - 1, length // unit * unit
        return cls(interval, sorted({*ends, *forks}))

    def add(self, position: int) -> None:
        self.positions = sorted({*self.positions, position})

    def next_after(self, position: int) -> int:
        """The next one."""
        regular = (position // self.interval + 1) * self.interval if self.interval else sys.maxsize
        later = bisect.bisect(self.positions, position)
        return min(regular, self.positions[later]) if later < len(self.positions) else regular

"""The speeds that the workers have measured, which turn tokens and bytes into seconds."""

from __future__ import annotations

import numpy as np

# A rate beyond these bounds counts as not measured. It could make a cost infinite, and an infinite
# cost is what marks the workers that must not be chosen.
_MIN_RATE = 1e-6
_MAX_RATE = 1e18


class MeasuredRate:
    """One kind of speed, by slot. A worker that has not measured it gets the others' median.

    Both attributes are kept up to date as reports arrive, so a placement only reads them.
    """

    def __init__(self, default: float) -> None:
        """`default` is assumed until some worker has measured the rate."""
        self.by_slot = np.zeros(0)
        self.median = default
        self._default = default
        self._measured = np.zeros(0)  # 0 where a worker has not measured it

    def append_slot(self) -> None:
        self._measured = np.append(self._measured, 0)
        self.by_slot = np.append(self.by_slot, self.median)

    def set(self, slot: int, rate: float | None) -> None:
        if rate is None or not _MIN_RATE <= rate <= _MAX_RATE:
            rate = 0.0
        if rate == self._measured.item(slot):
            return
        self._measured[slot] = rate
        is_measured = self._measured > 0
        # A mean would let one odd worker, such as a producer with a cache, change every price.
        measured = self._measured[is_measured]
        self.median = float(np.median(measured)) if measured.size else self._default
        self.by_slot = np.where(is_measured, self._measured, self.median)

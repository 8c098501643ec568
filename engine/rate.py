"""Measures a worker's recent speed."""

from __future__ import annotations

_DECAY = 0.8  # The weight of the past, at each new measurement.


class RateMeter:
    """A moving average of work per second.

    A large job counts for more than a small one, whose time is mostly overhead.
    """

    def __init__(self) -> None:
        self._amount = 0.0
        self._seconds = 0.0

    def add(self, amount: float, seconds: float) -> None:
        self._amount = self._amount * _DECAY + amount
        self._seconds = self._seconds * _DECAY + seconds

    @property
    def per_second(self) -> float | None:
        """The rate, or None before the first measurement."""
        if self._amount and self._seconds > 0:
            return self._amount / self._seconds
        return None

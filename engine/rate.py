"""How fast a worker has been lately."""

from __future__ import annotations

_MEMORY = 0.8  # the weight of the past, at each new measurement


class RateMeter:
    """A large job counts for more than a small one, whose time is mostly overhead."""

    def __init__(self) -> None:
        self._amount = self._seconds = 0.0

    def add(self, amount: float, seconds: float) -> None:
        self._amount = self._amount * _MEMORY + amount
        self._seconds = self._seconds * _MEMORY + seconds

    @property
    def per_second(self) -> float | None:
        return self._amount / self._seconds if self._amount and self._seconds > 0 else None

"""Decides how much longer the caches keep a prompt whose client has asked for that.

Some clients give the hint with every request. If each hint got its full time, their prompts would
fill the caches and nobody else would get a hit. So hints share a part of the caches, and the time
that they add shrinks as that part fills.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

_MAX_EXTRA_TURNOVERS = 3.0
_MAX_CACHE_SHARE = 0.5
_PERIOD = 0.125  # in turnovers. The hints that run out within one period are released together.


@dataclass(slots=True)
class _Expiring:
    """The hinted prompts whose extra time runs out in one period."""

    num_tokens: int = 0
    by_route: dict[int, int] = field(default_factory=dict)  # those tokens, by the prompt's route id


class HintBudget:
    """Counts the tokens that are in the extra time of a hint."""

    def __init__(self) -> None:
        self._periods: dict[int, _Expiring] = {}  # by the number of the period

    def pass_on(self, earlier_id: int, route_id: int, num_tokens: int) -> None:
        """Count some tokens of an earlier prompt under a later one, which shares them."""
        for period in self._periods.values():
            num_held = period.by_route.pop(earlier_id, 0)
            num_passed = min(num_held, num_tokens)
            num_tokens -= num_passed
            if num_passed:
                period.by_route[route_id] = num_passed
            if num_held > num_passed:
                period.by_route[earlier_id] = num_held - num_passed

    def grant(self, route_id: int, num_tokens: int, now: float, capacity: float) -> float:
        """Count a hinted prompt, in place of what was passed on to it. Return its extra time.

        Times are in turnovers.
        """
        for period in self._periods.values():
            period.num_tokens -= period.by_route.pop(route_id, 0)
        self._periods = {
            number: period for number, period in self._periods.items() if number * _PERIOD > now
        }
        num_held = sum(period.num_tokens for period in self._periods.values())
        free_share = 1 - num_held / (_MAX_CACHE_SHARE * capacity)
        extra_turnovers = _MAX_EXTRA_TURNOVERS * max(0.0, free_share)
        if extra_turnovers and num_tokens > 0:
            number = math.ceil((now + extra_turnovers) / _PERIOD)
            period = self._periods.setdefault(number, _Expiring())
            period.num_tokens += num_tokens
            period.by_route[route_id] = num_tokens
        return extra_turnovers

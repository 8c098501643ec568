"""Learns which kinds of prompt are asked for again, so that caches can keep those longer.

A prompt's kind is how often its longest known prefix has been asked for, and how much it adds.
Nothing is assumed of any kind: until their records differ, all are worth 0, which is plain LRU.
Time is counted in turnovers: in one, as many new tokens arrive as all the caches hold.
"""

from __future__ import annotations

import bisect
import itertools
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...cache.keys import KeyChain
from ...core.messages import Key
from .load import Column

_MEMORY = 3.0  # turnovers, after which a prefix counts as never asked for again
_PERIOD = 0.125  # in turnovers. What returns sooner is found anyway, and teaches nothing
_FADING = 0.98  # of old evidence, with each period
_PRIOR = 8.0  # every kind starts with so many returns, at the average rate
# The units whose keys are remembered: each of the first sixteen, then eight per doubling.
_DEPTHS = [*range(1, 8), *(eighths << power for power in range(24) for eighths in range(8, 16))]
_HOT_COUNT = 16  # before which a share of the requests means little
_COUNTS = (2, 5, 32)  # where one kind ends and the next begins
_SIZES = (1024, 4096, 16384)
_KINDS = (len(_COUNTS) + 1) * (len(_SIZES) + 1)
_BOLDNESS = 1.5  # returns that come after `_MEMORY` are not seen, so their mean age is too low


@dataclass(slots=True)
class _Cohort:
    """The prompts of one period, by kind. One whose tokens half came back counts as a half."""

    began: float
    away: Column = field(default_factory=lambda: np.zeros(_KINDS))
    returned: Column = field(default_factory=lambda: np.zeros(_KINDS))  # in the current period


class _Visit(NamedTuple):
    """One prompt. The lists have an item for each of the first `_DEPTHS`."""

    ticket: int
    time: float
    kind: int
    cohort: _Cohort
    keys: list[Key]
    counts: list[int]  # how often each has been asked for
    firsts: list[int]  # the ticket of the first time


class ReusePrediction(NamedTuple):
    """What is remembered of a prompt."""

    retention_priority: float  # see Ranking.use
    kind: int
    hot: int  # the longest prefix that is asked for too often for one worker to keep it alone
    ticket: int  # of the last request that shared the longest known prefix, or 0


class ReusePredictor:
    """Remembers a few keys of each prompt for `_MEMORY` turnovers, so the caches bound its size."""

    def __init__(self) -> None:
        self._now = 0.0
        self._seen: dict[Key, _Visit] = {}  # the last
        self._visits: OrderedDict[int, _Visit] = OrderedDict()  # by ticket: those in `_seen`
        self._ticket = 0
        self._cohorts = deque([_Cohort(0.0)])
        # Returns by kind: those that came, and those that would have at the rate of their cohort.
        self._observed, self._expected, self._worth = np.zeros((3, _KINDS))
        self._ages = 0.0  # summed over all returns
        self._claimed = self._proved = 0.0  # how bold past forecasts were, and how right

    def __len__(self) -> int:
        return len(self._seen)

    def recall(self, chain: KeyChain, shared: int, workers: int) -> ReusePrediction:
        """`shared` is how many of its tokens some cache has."""
        count, ticket, known, hot = 0, 0, 0, 0
        for i, visit in enumerate(self._earlier(_sample(chain))):
            count, ticket, known = visit.counts[i], visit.ticket, _DEPTHS[i] * chain.unit
            if count >= _HOT_COUNT and count * workers > self._ticket - visit.firsts[i]:
                hot = known
        if hot and hot == known:  # and so is the rest, up to the next key that would be remembered
            hot = max(hot, shared)
        size = bisect.bisect(_SIZES, len(chain) - max(known, shared))
        kind = bisect.bisect(_COUNTS, count) * (len(_SIZES) + 1) + size
        return ReusePrediction(float(self._worth[kind]), kind, hot, ticket)

    def note(self, chain: KeyChain, kind: int, ticket: int, turnovers: float) -> None:
        """Remember a prompt, whose new tokens amount to so many turnovers."""
        keys, cohort = _sample(chain), self._cohorts[-1]
        counts, firsts, known = [1] * len(keys), [ticket] * len(keys), 0
        for _, run in itertools.groupby(self._earlier(keys), id):
            before, *rest = run
            start, known = known, known + 1 + len(rest)
            counts[start:known] = [count + 1 for count in before.counts[start:known]]
            firsts[start:known] = before.firsts[start:known]
            units = _DEPTHS[known - 1] - (_DEPTHS[start - 1] if start else 0)
            share = units / _DEPTHS[len(before.keys) - 1]
            before.cohort.away[before.kind] -= share
            before.cohort.returned[before.kind] += share
            if known == len(before.keys):
                del self._visits[before.ticket]
        if keys:
            cohort.away[kind] += 1
            self._visits[ticket] = _Visit(ticket, self._now, kind, cohort, keys, counts, firsts)
            self._seen.update(dict.fromkeys(keys, self._visits[ticket]))
        self._ticket, self._now = ticket, self._now + turnovers
        self._forget()
        if self._now - cohort.began >= _PERIOD:
            self._learn()

    def _earlier(self, keys: list[Key]) -> list[_Visit]:
        """The last visit to each key, as far as there is one."""
        return list(filter(None, map(self._seen.get, keys)))

    def _forget(self) -> None:
        while self._visits and next(iter(self._visits.values())).time < self._now - _MEMORY:
            _, visit = self._visits.popitem(last=False)
            for key in visit.keys:
                if self._seen[key] is visit:
                    del self._seen[key]

    def _learn(self) -> None:
        """Compare each kind's rate of return with that of other prompts of the same age.

        If returns die away with a mean age of t, a kind with e times the rate is as promising as
        the average when it is t older. So worth is t times the log of the ratio, scaled down by
        as much as earlier ratios have proved too bold.
        """
        cohorts, (observed, expected), ages = self._cohorts, np.zeros((2, _KINDS)), 0.0
        for cohort in cohorts:
            age = cohorts[-1].began - cohort.began
            if (returns := cohort.returned.sum()) and age:
                exposed = cohort.away + cohort.returned
                observed += cohort.returned
                expected += exposed * returns / exposed.sum()
                ages += returns * age
            cohort.returned[:] = 0
        cohorts.append(_Cohort(self._now))
        while cohorts[0].began < self._now - _MEMORY:
            cohorts.popleft()

        forecast = self._ratios() - 1
        self._claimed = _FADING * self._claimed + forecast**2 @ expected
        self._proved = _FADING * self._proved + forecast @ (observed - expected)
        self._observed = _FADING * self._observed + observed
        self._expected = _FADING * self._expected + expected
        self._ages = _FADING * self._ages + ages
        trust = np.clip((self._proved + _PRIOR) / (self._claimed + _PRIOR), 0, 1)
        age = self._ages / (self._observed.sum() + _PRIOR)
        self._worth = np.clip(_BOLDNESS * trust * age * np.log(self._ratios()), -1, _MEMORY)

    def _ratios(self) -> Column:
        return (self._observed + _PRIOR) / (self._expected + _PRIOR)


def _sample(chain: KeyChain) -> list[Key]:
    keys = chain.keys
    return [keys[depth] for depth in _DEPTHS[: bisect.bisect_left(_DEPTHS, len(keys))]]

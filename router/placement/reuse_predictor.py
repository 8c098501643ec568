"""Learns which classes of prompt are reused, so that the caches can keep those longer.

A prompt's class is set by how often its longest known prefix has been requested, and by how many
tokens it adds. No class is favoured in advance: until their records differ, all have a retention
priority of 0, which is plain LRU.

Time is counted in turnovers. In one turnover, as many new tokens arrive as all the caches hold.
"""

from __future__ import annotations

import bisect
import itertools
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from ...cache.keys import KeyChain
from ...core.messages import Key
from .load import Column

_HORIZON = 3.0  # in turnovers. A prefix that is not reused by then counts as never reused
_PERIOD = 0.125  # in turnovers. A sooner reuse hits under any policy, so it teaches nothing
_DECAY = 0.98  # of old evidence, in each period
_PRIOR_REUSES = 8.0  # every class starts with this many reuses, at the average rate
_AGE_CORRECTION = 1.5  # reuses beyond the horizon are not seen, so the measured mean age is too low
_MIN_HOT_REQUESTS = 16  # with fewer, a prefix's share of the requests means little
_REWRITTEN_TOKENS = 8  # a chat template may change this many of a prompt's last tokens next turn

# The depths, in units, at which a prompt's keys are sampled: 1 to 16, then eight per doubling.
_DEPTHS = [*range(1, 8), *(eighths << power for power in range(24) for eighths in range(8, 16))]

# The boundaries between classes.
_REQUEST_COUNT_BOUNDS = (2, 5, 32)
_NEW_TOKEN_BOUNDS = (1024, 4096, 16384)
_NUM_SIZE_BINS = len(_NEW_TOKEN_BOUNDS) + 1
_NUM_CLASSES = (len(_REQUEST_COUNT_BOUNDS) + 1) * _NUM_SIZE_BINS


def _zeros_by_class() -> Column:
    return np.zeros(_NUM_CLASSES)


def _counts_by_class() -> list[float]:
    return [0.0] * _NUM_CLASSES


@dataclass(slots=True)
class _Cohort:
    """The prompts of one period, counted by class. Reuse of half a prompt counts as a half."""

    started_at: float
    not_reused: list[float] = field(default_factory=_counts_by_class)
    reused: list[float] = field(default_factory=_counts_by_class)  # in the current period


class _PromptRecord(Struct):
    """One placed prompt. Each list has an item for each of the `_DEPTHS` that it reaches."""

    id: int  # of its first route
    route_id: int  # of its latest route, if it was moved from a queue
    slots: tuple[int, ...]  # of the workers that cache it
    time: float
    prompt_class: int
    cohort: _Cohort
    keys: Sequence[Key]
    request_counts: list[int]  # how often each key has been requested
    first_route_ids: list[int]  # the first request for each key
    length: int
    end_key: Key  # of the last unit that the conversation's next turn is sure to repeat

    def is_continued_by(self, chain: KeyChain) -> bool:
        return len(chain) > self.length and _end_key(chain, self.length) == self.end_key


class ReusePrediction(Struct, frozen=True):
    """What earlier prompts suggest about a new one."""

    retention_priority: float = 0.0  # see EvictionQueue.use
    prompt_class: int = 0
    hot_length: int = 0  # the longest prefix that gets more than one worker's share of all requests
    last_route_id: int = 0  # of the latest request with the longest known prefix, or 0
    last_slots: tuple[int, ...] = ()  # of the workers on which that request was placed
    is_next_turn: bool = False  # whether the prompt extends that request's
    # What the prediction was made from: the prompt's sampled keys, and the known ones' records.
    keys: Sequence[Key] = ()
    records: Sequence[_PromptRecord] = ()


class ReusePredictor:
    """Predicts reuse from a sample of each recent prompt's keys.

    A prompt is forgotten after `_HORIZON` turnovers, so the caches' size bounds the memory used.
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._latest: dict[Key, _PromptRecord] = {}  # the latest prompt with each key
        self._records: OrderedDict[int, _PromptRecord] = OrderedDict()  # the same, by id
        self._last_route_id = 0
        self._cohorts = deque([_Cohort(0.0)])
        self._priorities = _zeros_by_class()
        # The sums below decay with each period.
        self._observed = _zeros_by_class()  # reuses
        self._expected = _zeros_by_class()  # reuses, had each class had its cohort's rate
        self._total_age = 0.0  # of all reuses
        # The two sums of a least-squares fit of outcomes to past forecasts.
        self._forecast_variance = 0.0
        self._forecast_covariance = 0.0

    def __len__(self) -> int:
        return len(self._latest)

    def predict(self, chain: KeyChain, num_shared: int, num_workers: int) -> ReusePrediction:
        """Classify a prompt, of which some cache has the first `num_shared` tokens."""
        keys = _sample_keys(chain)
        # A key is known only if all those before it are.
        num_known = bisect.bisect(keys, False, key=lambda key: key not in self._latest)
        records = list(map(self._latest.__getitem__, keys[:num_known]))
        last = records[-1] if records else None
        num_requests = last.request_counts[len(records) - 1] if last else 0
        known_length = _DEPTHS[len(records) - 1] * chain.unit if last else 0
        is_next_turn = last is not None and last.is_continued_by(chain)

        hot_length = 0
        for index in reversed(range(len(records))):
            record = records[index]
            count = record.request_counts[index]
            # A conversation's turns come one at a time, so one copy serves them, however many.
            if count < _MIN_HOT_REQUESTS or (is_next_turn and record is last):
                continue
            if count * num_workers > self._last_route_id - record.first_route_ids[index]:
                hot_length = _DEPTHS[index] * chain.unit
                break
        if hot_length and hot_length == known_length:
            # The cached tokens between this sampled key and the next are hot too.
            hot_length = max(hot_length, num_shared)

        num_new_tokens = len(chain) - max(known_length, num_shared)
        size_bin = bisect.bisect(_NEW_TOKEN_BOUNDS, num_new_tokens)
        count_bin = bisect.bisect(_REQUEST_COUNT_BOUNDS, num_requests)
        prompt_class = count_bin * _NUM_SIZE_BINS + size_bin
        return ReusePrediction(
            retention_priority=self._priorities.item(prompt_class),
            prompt_class=prompt_class,
            hot_length=hot_length,
            last_route_id=last.route_id if last else 0,
            last_slots=last.slots if last else (),
            is_next_turn=is_next_turn,
            keys=keys,
            records=records,
        )

    def record(
        self,
        chain: KeyChain,
        prediction: ReusePrediction,
        route_id: int,
        slots: tuple[int, ...],
        turnovers: float,
    ) -> None:
        """Remember a placed prompt, and advance time by the `turnovers` of its new tokens.

        No other prompt may have been recorded since the prediction was made.
        """
        keys = prediction.keys
        prompt_class = prediction.prompt_class
        cohort = self._cohorts[-1]
        if keys:
            record = _PromptRecord(
                id=route_id,
                route_id=route_id,
                slots=slots,
                time=self._now,
                prompt_class=prompt_class,
                cohort=cohort,
                keys=keys,
                request_counts=[1] * len(keys),
                first_route_ids=[route_id] * len(keys),
                length=len(chain),
                end_key=_end_key(chain, len(chain)),
            )
            self._count_reuse(record, prediction.records)
            cohort.not_reused[prompt_class] += 1
            self._records[route_id] = record
            self._latest.update(dict.fromkeys(keys, record))
        self._last_route_id = route_id
        self._now += turnovers
        self._forget_old_records()
        if self._now - cohort.started_at >= _PERIOD:
            self._update_priorities(*self._end_period())

    def record_move(self, chain: KeyChain, route_id: int, slots: tuple[int, ...]) -> int:
        """Give a recorded prompt a new route. Returns the id of its old one, or 0 without one."""
        keys = _sample_keys(chain)
        record = self._latest.get(keys[-1]) if keys else None
        if record is None or record.length != len(chain):
            return 0
        old_id = record.route_id
        record.route_id = route_id
        record.slots = slots
        return old_id

    def _count_reuse(self, record: _PromptRecord, earlier_records: Sequence[_PromptRecord]) -> None:
        """Credit the earlier prompts that a new one reuses, and carry their counts over to it."""
        start = 0
        for _, run in itertools.groupby(earlier_records, id):
            earlier, *others = run  # consecutive keys with the same latest prompt
            stop = start + 1 + len(others)
            counts = earlier.request_counts[start:stop]
            record.request_counts[start:stop] = [count + 1 for count in counts]
            record.first_route_ids[start:stop] = earlier.first_route_ids[start:stop]

            start_depth = _DEPTHS[start - 1] if start else 0
            reused_share = (_DEPTHS[stop - 1] - start_depth) / _DEPTHS[len(earlier.keys) - 1]
            earlier.cohort.not_reused[earlier.prompt_class] -= reused_share
            earlier.cohort.reused[earlier.prompt_class] += reused_share
            if stop == len(earlier.keys):  # the new record takes over all its keys
                del self._records[earlier.id]
            start = stop

    def _forget_old_records(self) -> None:
        cutoff = self._now - _HORIZON
        while self._records and next(iter(self._records.values())).time < cutoff:
            _, record = self._records.popitem(last=False)
            for key in record.keys:
                if self._latest[key] is record:
                    del self._latest[key]

    def _end_period(self) -> tuple[Column, Column, float]:
        """Start a new cohort, and return the evidence of the period that has ended.

        That is each class's reuses, the reuses expected of it at the rate of all prompts of the
        same age, and the sum of the reuses' ages.
        """
        cohorts = self._cohorts
        observed = _zeros_by_class()
        expected = _zeros_by_class()
        total_age = 0.0
        for cohort in cohorts:
            age = cohorts[-1].started_at - cohort.started_at
            reused = np.array(cohort.reused)
            num_reuses = reused.sum()
            if num_reuses and age:
                candidates = np.array(cohort.not_reused) + reused
                observed += reused
                expected += candidates * num_reuses / candidates.sum()
                total_age += num_reuses * age
            cohort.reused = _counts_by_class()
        cohorts.append(_Cohort(self._now))
        while cohorts[0].started_at < self._now - _HORIZON:
            cohorts.popleft()
        return observed, expected, total_age

    def _update_priorities(self, observed: Column, expected: Column, total_age: float) -> None:
        """Add one period's evidence, and recompute each class's retention priority.

        If reuse dies away exponentially with a mean age of t, a class with e times the average rate
        is as likely to be reused as an average prompt that is t younger. So the priority is t times
        the log of the rate ratio, scaled down by as much as earlier ratios have overshot.
        """
        forecast = self._rate_ratios() - 1
        surplus = observed - expected
        self._forecast_variance = _DECAY * self._forecast_variance + forecast**2 @ expected
        self._forecast_covariance = _DECAY * self._forecast_covariance + forecast @ surplus
        self._observed = _DECAY * self._observed + observed
        self._expected = _DECAY * self._expected + expected
        self._total_age = _DECAY * self._total_age + total_age

        covariance = self._forecast_covariance + _PRIOR_REUSES
        variance = self._forecast_variance + _PRIOR_REUSES
        trust = np.clip(covariance / variance, 0, 1)
        mean_age = self._total_age / (self._observed.sum() + _PRIOR_REUSES)
        priorities = _AGE_CORRECTION * trust * mean_age * np.log(self._rate_ratios())
        self._priorities = np.clip(priorities, -1, _HORIZON)

    def _rate_ratios(self) -> Column:
        """Return each class's rate of reuse over the average rate."""
        return (self._observed + _PRIOR_REUSES) / (self._expected + _PRIOR_REUSES)


def _end_key(chain: KeyChain, length: int) -> Key:
    return chain.keys[max(0, length - _REWRITTEN_TOKENS) // chain.unit]


def _sample_keys(chain: KeyChain) -> list[Key]:
    keys = chain.keys
    num_depths = bisect.bisect_left(_DEPTHS, len(keys))
    return list(map(keys.__getitem__, _DEPTHS[:num_depths]))

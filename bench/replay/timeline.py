"""Simulated time, and the CPU cores that simulated workers share."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial


@dataclass(slots=True)
class Timer:
    """A call that is due at some simulated time."""

    callback: Callable[[], None] | None

    def cancel(self) -> None:
        self.callback = None


class Timeline:
    """An event loop in simulated seconds. Calls that are due together keep their order."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Timer]] = []
        self._serials = itertools.count()

    @property
    def num_calls(self) -> int:
        """The calls that are still due, and some that were cancelled."""
        return len(self._due)

    def call_at(self, time: float, callback: Callable[[], None]) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._due, (max(time, self.now), next(self._serials), timer))
        return timer

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Timer:
        return self.call_at(self.now + seconds, callback)

    def run(self) -> None:
        while self._due:
            time, _, timer = heapq.heappop(self._due)
            if timer.callback:
                self.now = time
                timer.callback()


@dataclass(eq=False)
class _HostJob:
    num_ranks: int
    callback: Callable[[], None]
    seconds_among: Callable[[int], float]
    min_seconds: float  # A step keeps the threads that it began with.
    seconds: float  # That the whole of it would take at its present speed.
    remaining: float = 1.0  # The share of it that is left.
    timer: Timer | None = None


class SharedHost:
    """A host whose busy ranks divide its cores, as they do through core/cores.py."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._jobs: list[_HostJob] = []
        self._updated = 0.0

    def compute(
        self, seconds_among: Callable[[int], float], num_ranks: int, callback: Callable[[], None]
    ) -> None:
        """Call back after a step. `seconds_among` gives its time while so many ranks are busy."""
        seconds = seconds_among(num_ranks + sum(job.num_ranks for job in self._jobs))
        self._record_progress()
        self._jobs.append(_HostJob(num_ranks, callback, seconds_among, seconds, seconds))
        self._set_timers()

    def _record_progress(self) -> None:
        for job in self._jobs:
            job.remaining -= (self._timeline.now - self._updated) / job.seconds
        self._updated = self._timeline.now

    def _set_timers(self) -> None:
        num_busy = sum(job.num_ranks for job in self._jobs)
        for job in self._jobs:
            if job.timer:
                job.timer.cancel()
            job.seconds = max(job.min_seconds, job.seconds_among(num_busy))
            finish = partial(self._finish, job)
            job.timer = self._timeline.call_later(job.remaining * job.seconds, finish)

    def _finish(self, job: _HostJob) -> None:
        self._record_progress()
        self._jobs.remove(job)
        self._set_timers()
        job.callback()

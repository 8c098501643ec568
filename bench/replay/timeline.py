"""Simulated time, and the CPU cores that simulated workers share."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass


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
    remaining: float  # The seconds that the rest would take on all the cores.
    min_slowdown: float  # A step keeps the threads that it began with.
    slowdown: float = 1.0
    timer: Timer | None = None


class SharedHost:
    """A host whose busy ranks divide its cores, as they do through core/cores.py."""

    def __init__(self, timeline: Timeline, slowdown: Callable[[int], float]) -> None:
        """`slowdown` says how much longer a step takes while so many ranks compute."""
        self._timeline = timeline
        self._slowdown = slowdown
        self._jobs: list[_HostJob] = []
        self._updated = 0.0

    def compute(self, seconds: float, num_ranks: int, callback: Callable[[], None]) -> None:
        """Call back after work that would take each rank `seconds` if it had all the cores."""
        num_busy = num_ranks + sum(job.num_ranks for job in self._jobs)
        self._record_progress()
        self._jobs.append(_HostJob(num_ranks, callback, seconds, self._slowdown(num_busy)))
        self._set_timers()

    def _record_progress(self) -> None:
        for job in self._jobs:
            job.remaining -= (self._timeline.now - self._updated) / job.slowdown
        self._updated = self._timeline.now

    def _set_timers(self) -> None:
        num_busy = sum(job.num_ranks for job in self._jobs)
        for job in self._jobs:
            if job.timer:
                job.timer.cancel()
            job.slowdown = max(job.min_slowdown, self._slowdown(num_busy))
            seconds = job.remaining * job.slowdown
            job.timer = self._timeline.call_later(seconds, lambda job=job: self._finish(job))

    def _finish(self, job: _HostJob) -> None:
        self._record_progress()
        self._jobs.remove(job)
        self._set_timers()
        job.callback()

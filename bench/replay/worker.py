"""A worker in simulated time: the real scheduler and prefix cache, with timers for its ranks."""

from __future__ import annotations

import bisect
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, cast

from ...cache.groups import KVCacheGroup
from ...cache.keys import UNIT
from ...cache.pool import PagePool, max_sequence_length
from ...cache.prefix import PrefixCache
from ...cache.span_size import describe_group
from ...core.defaults import BatchLimits
from ...core.messages import CacheEvent, GroupReport
from ...engine.rate import RateMeter
from ...engine.scheduler.batch import ScheduledBatch
from ...engine.scheduler.scheduler import Scheduler
from .requests import SimulatedRequest, TracePrefixPolicy
from .timeline import SharedHost, Timeline, Timer
from .timing import StepTiming

_GAP_DIGITS = 5  # Gaps between tokens are counted to 10 µs.


@dataclass(frozen=True)
class SimulatedWorkerConfig:
    """The cache, the limits and the speeds of one role's workers."""

    groups: tuple[KVCacheGroup, ...]
    unit: int
    cache_size: int
    timing: StepTiming
    limits: BatchLimits
    host_size: int = 0
    checkpoint_interval: int = 0
    bytes_per_second: float = 12.5e9  # of its link
    transfer_seconds: float = 0.0  # of a KV transfer, beside its bytes
    skips_ahead: bool = True  # If not, every decode step goes through the scheduler.

    @cached_property
    def group_reports(self) -> list[GroupReport]:
        return [describe_group(group) for group in self.groups]

    @cached_property
    def cache_tokens(self) -> int:
        """The longest request that the cache holds."""
        step_tokens = self.limits.max_batch_tokens
        return max_sequence_length(self.groups, self.cache_size, step_tokens, limit=1 << 30)

    @property
    def num_ranks(self) -> int:
        return self.groups[0].parallel.world_size


@dataclass
class WorkerTotals:
    """What a simulated worker has done so far, beside what its scheduler counts."""

    busy_seconds: float = 0.0  # of its average stage
    output_tokens: int = 0
    received_bytes: int = 0


@dataclass(eq=False)
class _QueuedStep:
    batch: ScheduledBatch
    stage: int = 0
    is_running: bool = False
    began: float = 0.0  # on its present stage
    shift: int = 0  # The decode steps that were skipped since it was scheduled.
    stage_seconds: list[float] | None = None

    @property
    def requests(self) -> list[SimulatedRequest]:
        return cast(list[SimulatedRequest], self.batch.requests)

    @property
    def only_decodes(self) -> bool:
        step = self.batch.step
        return not self.batch.progressed and len(step.token_ids) == len(step.sampling_indices)


class _DecodeRun(NamedTuple):
    """Decode steps of one batch that are skipped ahead. Each is `growth` longer than the last."""

    num_steps: int
    began: float
    first_seconds: float
    growth: float

    def end_of(self, num_steps: int) -> float:
        mean_seconds = self.first_seconds + self.growth * (num_steps - 1) / 2
        return self.began + num_steps * mean_seconds


class SimulatedWorker:
    """The loop of engine/worker.py: one step runs on each stage, and one more is queued."""

    def __init__(
        self,
        config: SimulatedWorkerConfig,
        timeline: Timeline,
        on_events: Callable[[list[CacheEvent]], None],
        host: SharedHost | None = None,
    ) -> None:
        self.config = config
        self.timeline = timeline
        pool = PagePool(config.groups, config.cache_size)
        self.cache = PrefixCache(pool, config.host_size, unit=config.unit)
        self.scheduler = Scheduler(
            TracePrefixPolicy(self.cache, interval=config.checkpoint_interval),
            max_running=config.limits.max_running,
            max_batch_tokens=config.limits.max_batch_tokens,
            num_stages=config.groups[0].parallel.pp,
        )
        self.totals = WorkerTotals()
        self.token_gaps: Counter[float] = Counter()  # By their seconds.
        self.link_free_at = 0.0  # When it will have received all that it has asked for.
        self.store_free_at = 0.0  # The same, for its reads from the store.
        self._on_events = on_events
        self._host = host
        self._prompt_rate = RateMeter()
        self._in_flight: deque[_QueuedStep] = deque()
        self._run: tuple[_DecodeRun, Timer] | None = None
        self._is_woken = False

    @property
    def prompt_speed(self) -> float:
        return self.config.timing.estimate_prompt_speed(self._prompt_rate.per_second)

    def add(self, request: SimulatedRequest) -> None:
        self.wake()
        self.scheduler.add(request)

    def remove(self, request: SimulatedRequest) -> None:
        self.wake()
        self.scheduler.remove(request)
        self.publish_events()
        if request.on_progress:
            request.on_progress()

    def wake(self) -> None:
        """Run the loop again. Call this before changing the scheduler."""
        self.catch_up()
        if not self._is_woken:
            self._is_woken = True
            self.timeline.call_later(0, self._advance)

    def catch_up(self) -> None:
        """Apply the skipped steps that have ended, and go on with the two that are in flight."""
        if self._run is None:
            return
        run, timer = self._run
        self._run = None
        timer.cancel()
        counts = range(1, run.num_steps + 1)
        num_steps = bisect.bisect_right(counts, self.timeline.now, key=run.end_of)
        first = self._in_flight[0]
        if num_steps:
            ended = run.end_of(num_steps)
            for request in first.requests:
                request.tokens += bytes(num_steps)
                request.num_scheduled += num_steps
                request.last_token_time = ended
            for step in self._in_flight:
                step.shift += num_steps
            num_tokens = num_steps * len(first.requests)
            self.token_gaps[round((ended - run.began) / num_steps, _GAP_DIGITS)] += num_tokens
            self.totals.output_tokens += num_tokens
            self.totals.busy_seconds += ended - run.began
            first.began = ended
        self.timeline.call_at(run.end_of(num_steps + 1), partial(self._finish_stage, first))

    def publish_events(self) -> None:
        self.cache.take_copies()  # Page copies take no simulated time.
        if not self._in_flight:
            self.cache.announce(self.cache.take_unannounced())
        events = self.cache.take_events()
        if events:
            self._on_events(events)

    def _advance(self) -> None:
        self._is_woken = False
        while len(self._in_flight) <= self.scheduler.num_stages and self._schedule_step():
            pass
        self.publish_events()
        busy_stages = {step.stage for step in self._in_flight if step.is_running}
        for step in self._in_flight:
            if step.stage not in busy_stages:
                busy_stages.add(step.stage)
                self._start_stage(step)

    def _schedule_step(self) -> bool:
        batch = self.scheduler.schedule(self.prompt_speed)
        if batch.requests:
            self.scheduler.queued(batch)
            self._in_flight.append(_QueuedStep(batch))
        for request in batch.progressed:
            if request.on_progress:
                request.on_progress()
        return bool(batch.requests or batch.progressed)

    def _start_stage(self, step: _QueuedStep) -> None:
        step.is_running = True
        step.began = self.timeline.now
        if step.stage_seconds is None:
            step.stage_seconds = self.config.timing.stage_seconds(step.batch, step.shift)
        seconds = step.stage_seconds[step.stage]
        finish = partial(self._finish_stage, step)
        if self._host:
            seconds_among = partial(self._time_on_shared_cores, step)
            self._host.compute(seconds_among, self.config.groups[0].parallel.tp, finish)
        elif num_steps := self._count_skippable_steps():
            (last_seconds,) = self.config.timing.stage_seconds(step.batch, step.shift + num_steps)
            growth = (last_seconds - seconds) / num_steps
            run = _DecodeRun(num_steps, step.began, seconds, growth)
            self._run = run, self.timeline.call_at(run.end_of(num_steps), self.catch_up)
        else:
            self.timeline.call_later(seconds, finish)

    def _time_on_shared_cores(self, step: _QueuedStep, num_busy: int) -> float:
        return self.config.timing.stage_seconds(step.batch, num_busy=num_busy)[step.stage]

    def _count_skippable_steps(self) -> int:
        """Count the coming steps that can only repeat the two in flight, on the fast path."""
        if not self.config.skips_ahead or self.scheduler.num_stages > 1 or len(self._in_flight) < 2:
            return 0
        first, second = self._in_flight
        if not (first.only_decodes and second.only_decodes and first.requests == second.requests):
            return 0
        counts = []
        for request in first.requests:
            num_generated = request.num_generated
            num_left = request.sampling.max_tokens - num_generated - request.num_pending_tokens
            count = min(num_left, request.fast_until - request.num_scheduled)
            if count <= 0 or not num_generated:
                return 0
            counts.append(count)
        return min(counts)

    def _finish_stage(self, step: _QueuedStep) -> None:
        num_stages = self.scheduler.num_stages
        seconds = self.timeline.now - step.began
        self.totals.busy_seconds += seconds / num_stages
        step.is_running = False
        step.stage += 1
        if step.stage == num_stages:
            assert step is self._in_flight[0]
            self._in_flight.popleft()
            self.cache.announce(self.cache.take_unannounced())
            self._apply_step(step, seconds)
        if not self._is_woken:
            self._advance()

    def _apply_step(self, queued: _QueuedStep, seconds: float) -> None:
        step = queued.batch.step
        now = self.timeline.now
        requests = queued.requests
        if max(step.num_scheduled) >= UNIT:
            self._prompt_rate.add(len(step.token_ids), seconds)
        self.publish_events()
        if len(step.sampling_indices) < len(requests):
            chunks = zip(requests, step.num_computed, step.num_scheduled, strict=True)
            for request, start, num_tokens in chunks:
                if not request.policy.samples and start + num_tokens == len(request.tokens):
                    request.last_chunk_start = start
                    request.on_prefilled()

        self.totals.output_tokens += len(step.sampling_indices)
        for index in step.sampling_indices:
            request = requests[index]
            request.num_pending_tokens -= 1
            request.tokens.append(0)
            num_generated = request.num_generated
            if num_generated == 1:
                request.on_prefilled()
            else:
                self.token_gaps[round(now - request.last_token_time, _GAP_DIGITS)] += 1
            request.last_token_time = now
            if num_generated == request.sampling.max_tokens:
                self.remove(request)
                request.on_finish()

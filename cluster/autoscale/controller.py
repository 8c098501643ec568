"""Runs the autoscaling policy on a live deployment."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from dataclasses import replace
from typing import Any, NoReturn

from ...core.aio import Backoff
from ...core.messages import Role
from ...router.placement.meter import LoadSample
from ..configs import RoleConfigs
from ..context import DeploymentContext
from ..replica import Replica
from ..routers import RouterPool
from ..runtime.demand import GpuDemand
from ..tasks import EXPECTED_ERRORS, BackgroundTasks
from ..workers import StartCancelled, WorkerPool, wait_for_outcomes
from .policy import HISTORY_SAMPLES, SAMPLES_PER_WINDOW, RoleState, decide, measure_cache_worth

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 10  # the time limit of a router's answer


class Autoscaler:
    """Samples the load, sets each role's number of workers, and asks Ray for the GPUs it lacks."""

    def __init__(
        self,
        context: DeploymentContext,
        configs: RoleConfigs,
        routers: RouterPool,
        workers: WorkerPool,
        tasks: BackgroundTasks,
    ) -> None:
        self._context = context
        self._settings = context.settings.autoscale
        self._configs = configs
        self._routers = routers
        self._workers = workers
        self._tasks = tasks
        self._history: deque[LoadSample] = deque(maxlen=HISTORY_SAMPLES)
        self._demand = GpuDemand()
        self._backoff = Backoff()
        self._paused_until = 0.0  # after a change has failed

    async def run(self) -> NoReturn:
        await self._sample()  # The first sample covers the time in which the workers started.
        try:
            while True:
                await asyncio.sleep(self._settings.window_seconds / SAMPLES_PER_WINDOW)
                sample = await self._sample()
                if sample:
                    self._history.append(sample)
                    if time.monotonic() >= self._paused_until:
                        await self._adjust()
        finally:
            self._demand.withdraw()

    async def _sample(self) -> LoadSample | None:
        """Return the load, or None if a router has failed, whose tokens would be missing."""
        samples = await self._routers.call_all("sample_load", timeout=_SAMPLE_SECONDS)
        if not samples or not all(isinstance(sample, LoadSample) for sample in samples):
            return None
        num_tokens = sum(sample.completion_tokens for sample in samples)
        return replace(samples[0], completion_tokens=num_tokens)

    async def _adjust(self) -> None:
        max_gpus = await self._count_gpus()
        roles: dict[Role, RoleState] = {}
        num_drained: dict[Role, int] = {}  # by an operator. They serve nobody, and are left alone
        for role in self._configs.roles:
            config = self._configs[role]
            replicas = self._workers.wanted(role)
            num_drained[role] = sum(replica.drained for replica in replicas)
            num_active = len(replicas) - num_drained[role]
            roles[role] = RoleState(num_active, config.parallel.world_size, config.max_running)
            if max_gpus is not None:
                max_gpus -= num_drained[role] * config.parallel.world_size
        history = list(self._history)
        decision = decide(self._settings, roles, history, max_gpus)

        worth = measure_cache_worth(history)

        def rank_worth(replica: Replica) -> float:
            if replica.drained:
                return math.inf
            return worth[replica.name] if self._workers.is_in_rotation(replica) else -1

        lacking = []
        for role, limits in self._settings.ranges.items():
            max_count = max(limits.max - num_drained[role], roles[role].count)
            count = min(decision.counts[role], max_count)
            if count != roles[role].count:
                log.info("Scaling %s from %d to %d workers", role, roles[role].count, count)
                outcomes = self._workers.resize(role, count + num_drained[role], rank_worth)
                self._tasks.spawn(self._watch(role, outcomes))
            num_lacking = min(decision.wanted[role], max_count) - count
            lacking += [self._configs[role].settings] * num_lacking
        if self._context.reservations.may_gain_nodes:
            await self._demand.update(lacking)

    async def _count_gpus(self) -> int | None:
        """Count the GPUs that workers have or could have now. None if workers need no whole GPU."""
        reservations = self._context.reservations
        if not reservations.uses_gpus or self._context.settings.cluster.mps:
            return None
        return await reservations.count_available_gpus(
            [self._configs[role].settings for role in self._configs.roles]
        )

    async def _watch(self, role: Role, outcomes: list[Any]) -> None:
        try:
            await wait_for_outcomes(outcomes)
            self._backoff.record_serving()
        except StartCancelled:
            pass
        except EXPECTED_ERRORS as error:
            delay = self._settings.window_seconds + self._backoff.record_failure()
            log.warning("Scaling %s has not worked: %s. Waiting %g s", role, error, delay)
            self._paused_until = time.monotonic() + delay

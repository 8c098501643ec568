"""Runs the autoscaler's policy in a replay."""

from __future__ import annotations

from collections import deque

from ...cluster.autoscale.policy import (
    HISTORY_SAMPLES,
    SAMPLES_PER_WINDOW,
    RoleState,
    decide,
    measure_cache_worth,
)
from ...core.messages import Peer, Role, WorkerQueue
from ...core.settings import AutoscaleSettings
from ...router.placement.meter import LoadSample
from .simulator import ReplaySimulator, ReplayWindow


class SimulatedAutoscaler:
    """Adds and removes a simulator's workers. A new one holds its GPUs while it starts."""

    def __init__(
        self, simulator: ReplaySimulator, settings: AutoscaleSettings, start_seconds: float
    ) -> None:
        self._simulator = simulator
        self._settings = settings
        self._start_seconds = start_seconds
        self._history: deque[LoadSample] = deque(maxlen=HISTORY_SAMPLES)
        simulator.every(settings.window_seconds / SAMPLES_PER_WINDOW, self._adjust)

    def _adjust(self, window: ReplayWindow) -> None:
        simulator = self._simulator
        self._history.append(self._sample(window))
        history = list(self._history)
        roles: dict[Role, RoleState] = {}
        names: list[Role] = ["decode", *self._settings.ranges]
        for role in names:
            config = simulator.config_of(role)
            count = len(self._wanted(role))
            roles[role] = RoleState(count, config.num_ranks, config.limits.max_running)
        counts = decide(self._settings, roles, history).counts

        for role, state in roles.items():
            for _ in range(counts[role] - state.count):
                simulator.add_worker(role, self._start_seconds)
            if counts[role] < state.count:
                self._remove(role, state.count - counts[role], history)

    def _remove(self, role: Role, count: int, history: list[LoadSample]) -> None:
        worth = measure_cache_worth(history)
        states = self._simulator.states
        peers = self._wanted(role)
        peers.sort(key=lambda peer: (states[peer] == "ready", worth[peer.name], -peer.replica))
        for peer in peers[:count]:
            self._simulator.remove(peer)

    def _sample(self, window: ReplayWindow) -> LoadSample:
        routers = self._simulator.routers
        for peer, load in window.workers.items():
            # Admission keeps a page free for each answer. A trace's blocks make these pages so
            # large that a full worker would otherwise seem to have room.
            config = self._simulator.config_of(peer.role)
            usage = load.cache_usage + load.running * config.unit / config.cache_tokens
            queue = WorkerQueue([0] * load.waiting, free_req_slots=0, cache_usage=min(usage, 1.0))
            routers.set_queue(peer, queue)
        num_tokens = sum(load.output_tokens for load in window.workers.values())
        return routers.sample_load(window.seconds, num_tokens)

    def _wanted(self, role: Role) -> list[Peer]:
        states = self._simulator.states.items()
        return [
            peer for peer, state in states if peer.role == role and state in ("starting", "ready")
        ]

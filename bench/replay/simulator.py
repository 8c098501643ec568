"""Replays a trace through the real placement, schedulers and prefix caches, in simulated time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ...core.errors import ConfigError
from ...core.messages import (
    AllBlocksCleared,
    CacheEvent,
    Counters,
    GroupReport,
    Peer,
    Report,
    Role,
    WorkerRates,
)
from ...core.settings import RouterSettings
from ...decode.policy import DecodePolicy
from ...router.placement.route import Route
from .requests import SimulatedRequest
from .routers import SimulatedRouters
from .scenario import Scenario
from .store import SimulatedStore
from .summary import ReplayRecord, ReplayResult, ReplaySummary, summarise_replay
from .timeline import SharedHost, Timeline
from .trace import TraceRequest, WorkloadTrace
from .transfers import SimulatedImport, SimulatedPeer, SimulatedSource
from .worker import SimulatedWorker, SimulatedWorkerConfig

SimulatedState = Literal["starting", "ready", "draining", "leaving", "gone"]


class SimulatedLoad(NamedTuple):
    """One worker, as a periodic hook sees it."""

    state: SimulatedState
    running: int
    waiting: int
    cache_usage: float  # the fraction of its cache that requests hold
    utilisation: float  # the fraction of the window for which it computed
    prompt_tokens: int  # that it computed in the window
    output_tokens: int


@dataclass
class ReplayWindow:
    """What has happened since a periodic hook was last called."""

    seconds: float
    arrivals: list[TraceRequest] = field(default_factory=list)
    first_token_seconds: list[float] = field(default_factory=list)
    finished: list[ReplayResult] = field(default_factory=list)
    workers: dict[Peer, SimulatedLoad] = field(default_factory=dict)  # but for those that are gone


class ReplaySimulator:
    """Runs one trace through the real placement policy and simulated workers.

    Before or during a run, `add_worker`, `drain`, `restore` and `remove` change the deployment.
    """

    def __init__(self, trace: WorkloadTrace, scenario: Scenario) -> None:
        self.outcomes: list[ReplayResult] = []
        self.workers: dict[Peer, SimulatedWorker] = {}  # with those that are gone
        self.states: dict[Peer, SimulatedState] = {}
        self.timeline = Timeline()
        self._trace = trace
        self._scenario = scenario
        self._configs: dict[Role, SimulatedWorkerConfig] = {}
        self._windows: list[ReplayWindow] = []  # one for each periodic hook
        self._num_routes: Counter[Peer] = Counter()  # that still need each worker
        self._lifetimes: dict[Peer, list[float]] = {}  # when it was asked for, and when it left
        self._last_finish = 0.0
        device = scenario.device
        on_cpu = device and not device.is_gpu
        self._host = SharedHost(self.timeline) if on_cpu else None
        settings = RouterSettings(
            replicas=scenario.routers,
            policy="prefix" if scenario.policy == "attention_only" else scenario.policy,
            disaggregate=scenario.disaggregate,
            local_prefill_ms=scenario.local_prefill_ms,
        )
        self.routers = SimulatedRouters(settings, trace.unit, self.timeline)
        self._store = None
        if scenario.store_size:
            on_stored = self.routers.add_stored
            self._store = SimulatedStore(scenario.store_size, scenario.store_speed, on_stored)
        counts: dict[Role, int] = {"prefill": scenario.prefill_workers, "decode": scenario.workers}
        for role, count in counts.items():
            for _ in range(count):
                self.add_worker(role)
        self._max_length = min(worker.config.cache_tokens for worker in self.workers.values())
        if scenario.hardware:
            max_model_len = scenario.hardware.settings.max_model_len
            model_limit = scenario.hardware.estimator.model.max_positions
            self._max_length = min(self._max_length, max_model_len or model_limit)

    def run(self, on_finish: Callable[[], None] = lambda: None) -> ReplaySummary:
        """Replay the whole trace. `on_finish` is called once for each request."""
        device = self._scenario.device
        delay = device.router_request_seconds if device else 0.0
        request_ids = itertools.count()
        for request in self._trace.requests:
            if len(request.chain) > self._max_length:
                on_finish()
                continue
            serve = partial(self._serve, next(request_ids), request, on_finish)
            self.timeline.call_at(request.arrival + delay, serve)
        self.timeline.run()
        assert len(self.outcomes) == next(request_ids), "some requests wait for ever"
        if not self.outcomes:
            raise ConfigError(f"no prompt fits a cache, which holds {self._max_length:,} tokens")

        end = self._last_finish
        device_seconds = 0.0
        for peer, (began, *left) in self._lifetimes.items():
            device_seconds += self.workers[peer].config.num_ranks * max(
                0, min([end, *left]) - began
            )
        record = ReplayRecord(self.outcomes, self.workers, self._max_length, end, device_seconds)
        return summarise_replay(self._trace, self._scenario, record)

    def every(self, seconds: float, hook: Callable[[ReplayWindow], None]) -> None:
        """Call a hook periodically, for as long as anything else is left to happen."""
        index = len(self._windows)
        self._windows.append(ReplayWindow(seconds))
        previous: dict[Peer, tuple[float, int, int]] = {}

        def tick() -> None:
            if self.timeline.num_calls < len(self._windows):  # Only the other hooks are left.
                return
            window = self._windows[index]
            self._windows[index] = ReplayWindow(seconds)
            for peer, state in self.states.items():
                if state != "gone":
                    window.workers[peer] = self._measure_load(peer, seconds, previous)
            hook(window)
            self.timeline.call_later(seconds, tick)

        self.timeline.call_later(seconds, tick)

    def config_of(self, role: Role) -> SimulatedWorkerConfig:
        if role not in self._configs:
            self._configs[role] = self._scenario.build_config(role, self._trace.unit)
        return self._configs[role]

    def add_worker(self, role: Role, start_seconds: float = 0.0) -> Peer:
        """Add a worker with an empty cache. Its devices count from now, while it starts."""
        peer = Peer(role, sum(other.role == role for other in self.workers), address="")
        on_events = partial(self._apply_events, peer)
        config = self.config_of(role)
        self.workers[peer] = SimulatedWorker(config, self.timeline, on_events, self._host)
        if self._store:
            worker = self.workers[peer]
            worker.scheduler.prefix_policy.write_behind = partial(self._store.write, worker)
        self.states[peer] = "starting"
        self._lifetimes[peer] = [self.timeline.now]
        if start_seconds:
            self.timeline.call_later(start_seconds, partial(self._join, peer))
        else:
            self._join(peer)
        return peer

    def drain(self, peer: Peer) -> None:
        """Give a ready worker no new requests. It finishes its own, and still lends its cache."""
        assert self.states[peer] == "ready"
        self.states[peer] = "draining"
        self.routers.retire(peer)

    def restore(self, peer: Peer) -> None:
        """Undo `drain`, or a `remove` that has not taken effect yet."""
        assert self.states[peer] in ("draining", "leaving")
        self.states[peer] = "ready"
        self.routers.restore(peer)

    def remove(self, peer: Peer) -> None:
        """Drain a worker, and free its devices once no request needs it."""
        assert self.states[peer] != "gone"
        self.states[peer] = "leaving"
        self.routers.retire(peer)
        self._leave_if_idle(peer)

    def _join(self, peer: Peer) -> None:
        if self.states[peer] != "starting":
            return
        worker = self.workers[peer]
        report = build_report(
            worker.config, worker.config.cache_tokens, linked=self._scenario.pulls
        )
        if self._scenario.policy == "attention_only":
            full_groups = [group for group in report.groups if group.reach == "full"]
            report = replace(report, groups=full_groups)
        self.states[peer] = "ready"
        self.routers.add(peer, report)
        self._report_rates(peer)

    def _leave_if_idle(self, peer: Peer) -> None:
        if self.states[peer] == "leaving" and not self._num_routes[peer]:
            self.states[peer] = "gone"
            self._lifetimes[peer].append(self.timeline.now)
            self.routers.remove(peer)

    def _measure_load(
        self, peer: Peer, seconds: float, previous: dict[Peer, tuple[float, int, int]]
    ) -> SimulatedLoad:
        """Describe a worker, and note its totals in `previous` for the next window."""
        worker = self.workers[peer]
        worker.catch_up()
        scheduler = worker.scheduler
        busy_seconds, prompt_tokens, output_tokens = previous.get(peer, (0.0, 0, 0))
        totals = worker.totals
        previous[peer] = (
            totals.busy_seconds,
            scheduler.counters.prefill_tokens,
            totals.output_tokens,
        )
        return SimulatedLoad(
            state=self.states[peer],
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_usage=worker.cache.pool.usage,
            utilisation=min(1.0, (totals.busy_seconds - busy_seconds) / seconds),
            prompt_tokens=scheduler.counters.prefill_tokens - prompt_tokens,
            output_tokens=totals.output_tokens - output_tokens,
        )

    def _report_rates(self, peer: Peer) -> None:
        worker = self.workers[peer]
        rates = WorkerRates(
            prompt_tokens_per_second=worker.prompt_speed,
            bytes_per_second=worker.config.bytes_per_second,
            store_bytes_per_second=self._scenario.store_speed,
        )
        self.routers.set_rates(peer, rates)

    def _apply_events(self, peer: Peer, events: list[CacheEvent]) -> None:
        if self._scenario.policy == "attention_only":
            full_groups = self.workers[peer].cache.device.full_groups
            events = [
                event
                for event in events
                if isinstance(event, AllBlocksCleared) or event.groups == full_groups
            ]
        self.routers.apply_events(peer, events)

    def _serve(self, request_id: int, arrived: TraceRequest, on_finish: Callable[[], None]) -> None:
        """Place a request and submit it, as the router does."""
        for window in self._windows:
            window.arrivals.append(arrived)
        route = self.routers.place(arrived.chain)
        request = self._build_request(request_id, arrived, route)
        # These are needed until the first token. They may be asked again after a preemption.
        source = route.hints.source
        helpers = [peer for peer in (route.prefill, source and source.peer) if peer]
        self._num_routes.update([route.decode, *helpers])
        first_token = 0.0
        num_cached = 0

        def on_first_token() -> None:
            nonlocal first_token, num_cached
            first_token = self.timeline.now - arrived.arrival
            num_cached = request.cached_tokens
            self.routers.mark_prefilled(route)
            if self._scenario.hardware:
                self._report_rates(route.prefill or route.decode)
            for window in self._windows:
                window.first_token_seconds.append(first_token)
            self._release(helpers)

        def on_last_token() -> None:
            self.routers.mark_finished(route)
            self._last_finish = self.timeline.now
            streaming_seconds = self.timeline.now - arrived.arrival - first_token
            outcome = ReplayResult(
                arrival=arrived.arrival,
                tokens=len(arrived.chain),
                cached=num_cached,
                first_token=first_token,
                output_tokens=request.num_generated,
                per_token=streaming_seconds / max(1, request.num_generated - 1),
            )
            self.outcomes.append(outcome)
            for window in self._windows:
                window.finished.append(outcome)
            self._release([route.decode])
            on_finish()

        request.on_prefilled = on_first_token
        request.on_finish = on_last_token
        worker = self.workers[route.decode]
        sources = self._list_sources(route, len(arrived.chain) - 1)
        span_import = SimulatedImport(worker, request, sources)
        worker.add(request)
        span_import.ask_store(self._store)

    def _release(self, peers: list[Peer]) -> None:
        self._num_routes.subtract(peers)
        for peer in peers:
            self._leave_if_idle(peer)

    def _build_request(
        self, request_id: int, arrived: TraceRequest, route: Route
    ) -> SimulatedRequest:
        scenario = self._scenario
        # As in engine/config.py, prompts are throttled only where prefill workers could take them.
        is_throttled = "prefill" in self._configs and scenario.disaggregate == "auto"
        policy = DecodePolicy(scenario.local_prefill_ms / 1000 if is_throttled else None)
        room = self._max_length - len(arrived.chain) + 1
        max_tokens = min(max(1, arrived.output_tokens), room) if scenario.caches else 1
        return SimulatedRequest.create(request_id, arrived.chain, route.hints, policy, max_tokens)

    def _list_sources(self, route: Route, length: int) -> list[SimulatedSource]:
        """List the sources of a span of `length` tokens, in the order of `Peers.sources_for`."""
        hinted = route.hints.source
        cached: list[SimulatedSource] = []
        if hinted and 0 < hinted.position <= length:
            cached.append(SimulatedPeer(self.workers[hinted.peer], hinted.position))
        if not (route.prefill and length):
            return cached
        prefill = self.workers[route.prefill]
        own = () if hinted and hinted.peer == route.prefill else tuple(cached)
        computing = SimulatedPeer(prefill, length, compute=True, sources=own, store=self._store)
        if hinted and hinted.peer == route.decode:
            return [computing]
        if cached and cached[0].limit >= length:
            return [*cached, computing]
        return [computing, *cached]


def build_report(config: SimulatedWorkerConfig, cache_tokens: int, linked: bool) -> Report:
    """Return an idle simulated worker's Report. `linked` says whether it has a transport."""
    transport = "simulated" if linked else None
    return idle_report(config.group_reports, cache_tokens, transport)


def idle_report(groups: list[GroupReport], cache_tokens: int, transport: str | None) -> Report:
    """Return a Report with only the fields that placement reads."""
    return Report(
        pids=[],
        device="",
        kernels="",
        transport=transport,
        running=0,
        waiting=0,
        pages_in_use=0,
        cache_usage=0,
        bytes_per_token=[],
        groups=groups,
        counters=Counters(),
        cache_tokens=cache_tokens,
    )

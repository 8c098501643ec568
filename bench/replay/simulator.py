"""Replays a trace through the real placement and prefix caches, in simulated time."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ...cache.groups import KVCacheGroup, build_groups
from ...cache.pool import max_sequence_length
from ...cache.spec import KVCacheSpec, LayerCaches, TensorSpec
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
from ...router.placement.policy import PlacementPolicy
from .trace import TraceRequest, WorkloadTrace
from .worker import MAX_STEP_TOKENS, Process, SimulatedWorker, SimulatedWorkerConfig, Timeline

ReplayPolicy = Literal["prefix", "least_loaded", "round_robin", "attention_only"]

_ANY_ATTENTION = ((KVCacheSpec("full", (TensorSpec("kv", 1, ("d",), (64,), "float32"),)),),)


@dataclass(frozen=True)
class Scenario:
    """With no `caches`: full attention, prompts only, and no spans between workers."""

    workers: int = 16
    cache_tokens: int = 320_000
    cache_size: int | None = None  # in bytes, in place of cache_tokens
    host_cache_size: int = 0
    caches: LayerCaches | None = None
    policy: ReplayPolicy = "prefix"
    prefill_workers: int = 0  # on top of `workers`
    disaggregate: Literal["auto", "always", "never"] = "auto"
    pulls: bool = True
    checkpoint_interval: int = 4096
    prompt_speed: float = 10_000  # tokens a second, of a worker
    answer_speed: float = 50  # tokens a second, of an answer
    link: float = 12.5e9  # bytes a second


class ReplayResult(NamedTuple):
    arrival: float
    tokens: int
    cached: int
    first_token: float  # seconds after arrival


class ReplaySummary(Struct, frozen=True, kw_only=True):
    """The fields are those of `kvspan replay --json`; docs/placement.md describes them."""

    simulated: bool = True
    policy: str
    workers: int
    prefill_workers: int
    cache_tokens: int | None
    block_tokens: int
    requests: int
    refused: int
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float
    pooled_lru_hit_rate: float | None
    infinite_hit_rate: float
    imbalance: float
    computed_tokens: dict[str, int]
    transfer_bytes: int
    seconds: float
    first_token_seconds: dict[str, float]
    notes: list[str]


class ReplaySimulator:
    def __init__(self, trace: WorkloadTrace, scenario: Scenario) -> None:
        self.outcomes: list[ReplayResult] = []
        self._trace, self._scenario, self._timeline = trace, scenario, Timeline()
        self._machine = machine = _machine(scenario, trace.unit)
        self._longest = max_sequence_length(
            machine.groups, machine.cache_size, MAX_STEP_TOKENS, 1 << 30
        )
        policy = "prefix" if scenario.policy == "attention_only" else scenario.policy
        settings = RouterSettings(policy=policy, disaggregate=scenario.disaggregate)
        self._placement = PlacementPolicy(settings, trace.unit)
        self.workers: dict[Peer, SimulatedWorker] = {}
        report = build_report(machine, self._longest, bool(scenario.caches and scenario.pulls))
        if scenario.policy == "attention_only":
            report = replace(report, groups=[g for g in report.groups if g.reach == "full"])
        counts: dict[Role, int] = {"prefill": scenario.prefill_workers, "decode": scenario.workers}
        for peer in (Peer(role, n, "") for role, count in counts.items() for n in range(count)):
            self.workers[peer] = SimulatedWorker(
                machine, self._timeline, partial(self._observe, peer)
            )
            self._placement.add(peer, report)
            self._placement.set_rates(peer, WorkerRates(scenario.prompt_speed, scenario.link))

    def run(self, on_finish: Callable[[], None] = lambda: None) -> ReplaySummary:
        """`advance` is called once for each request."""
        for request in self._trace.requests:
            self._timeline.start(self._serve(request, on_finish), request.arrival)
        self._timeline.run()
        fitting = sum(len(request.chain) <= self._longest for request in self._trace.requests)
        assert len(self.outcomes) == fitting, "some requests wait for ever"
        if not self.outcomes:
            raise ConfigError(f"no prompt fits a cache, which holds {self._longest:,} tokens")
        return self._summary()

    def _observe(self, peer: Peer, events: list[CacheEvent]) -> None:
        if self._scenario.policy == "attention_only":
            growing = self.workers[peer].cache.device.full_groups
            events = [e for e in events if isinstance(e, AllBlocksCleared) or e.groups == growing]
        self._placement.apply_events(peer, events)

    def _serve(self, request: TraceRequest, advance: Callable[[], None]) -> Process[None]:
        chain, length = request.chain, len(request.chain)
        if length > self._longest:
            return advance()
        route = self._placement.place(chain)
        decode, hints = self.workers[route.decode], route.hints
        source = self.workers[hints.source.peer] if hints.source else None
        offered = hints.source.position if hints.source else 0
        if route.prefill and decode.cached_length(chain, length - 1) < length - 1:
            prefill = self.workers[route.prefill]
            export, cached = yield from prefill.process_prompt(
                chain, hints, source, offered, length - 1
            )
            prefill.release(export)
            claim, _ = yield from decode.process_prompt(chain, hints, None, length - 1, length)
        else:
            claim, cached = yield from decode.process_prompt(chain, hints, source, offered, length)
        self._placement.mark_prefilled(route)
        waited = self._timeline.now - request.arrival
        self.outcomes.append(ReplayResult(request.arrival, length, cached, waited))
        if self._scenario.caches:
            yield request.output_tokens / self._scenario.answer_speed
        decode.release(claim)
        self._placement.mark_finished(route)
        advance()

    def _summary(self) -> ReplaySummary:
        trace, scenario, workers = self._trace, self._scenario, self.workers
        tokens = sum(len(request.chain) for request in trace.requests)
        cached = sum(outcome.cached for outcome in self.outcomes)
        role = "prefill" if scenario.prefill_workers else "decode"
        loads = [worker.computed_tokens for peer, worker in workers.items() if peer.role == role]
        waits = [outcome.first_token for outcome in self.outcomes]
        latency = {f"p{p}": float(np.percentile(waits, p)) for p in (50, 90, 99)}
        blocks = len(workers) * (self._longest // trace.unit)
        grows = [group.spec.reach == "full" for group in self._machine.groups]
        comparable = all(grows) and not scenario.host_cache_size
        return ReplaySummary(
            policy=scenario.policy,
            workers=scenario.workers,
            prefill_workers=scenario.prefill_workers,
            cache_tokens=self._longest if any(grows) else None,
            block_tokens=trace.unit,
            requests=len(trace.requests),
            refused=len(trace.requests) - len(self.outcomes),
            prompt_tokens=tokens,
            cached_tokens=cached,
            hit_rate=cached / tokens,
            pooled_lru_hit_rate=pooled_lru(trace, blocks) / tokens if comparable else None,
            infinite_hit_rate=pooled_lru(trace, tokens) / tokens,
            imbalance=max(loads) * len(loads) / sum(loads) if any(loads) else 1.0,
            computed_tokens={peer.name: worker.computed_tokens for peer, worker in workers.items()},
            transfer_bytes=sum(worker.received_bytes for worker in workers.values()),
            seconds=self._timeline.now,
            first_token_seconds={"mean": float(np.mean(waits)), **latency},
            notes=self._notes(),
        )

    def _notes(self) -> list[str]:
        notes, requests = [], self._trace.requests
        if not self._trace.has_prefixes:
            notes.append("The trace has no hash_ids, so it shows load alone: nothing can hit.")
        if refused := len(requests) - len(self.outcomes):
            notes.append(f"{refused:,} prompts do not fit a cache. They count as misses.")
        if max(outcome.first_token for outcome in self.outcomes) > 60 + requests[-1].arrival / 10:
            notes.append("The workers cannot keep up with the trace, so latency only grows.")
        return notes


def pooled_lru(trace: WorkloadTrace, blocks: int) -> int:
    """The tokens that one cache of so many blocks would find, with no delays."""
    cache: OrderedDict[bytes, None] = OrderedDict()
    found = 0
    for _, chain, _ in trace.requests:
        keys = chain.keys[1:] + [chain.key(len(chain))] * bool(len(chain) % trace.unit)
        found += min(len(chain), trace.unit * sum(key in cache for key in keys))
        for key in reversed(keys):
            cache[key] = None
            cache.move_to_end(key)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return found


def _machine(scenario: Scenario, unit: int) -> SimulatedWorkerConfig:
    """A page is one of the trace's blocks."""
    groups = build_groups(scenario.caches or _ANY_ATTENTION, unit)
    per_block = sum(group.page_bytes for group in groups if group.spec.reach == "full")
    if not (scenario.cache_size or per_block):
        raise ConfigError("this model's cache does not grow by the token, so give --cache-size")
    size = scenario.cache_size or scenario.cache_tokens // unit * per_block
    interval = -(-scenario.checkpoint_interval // unit) * unit
    host, speed = scenario.host_cache_size, scenario.prompt_speed
    return SimulatedWorkerConfig(groups, unit, size, host, interval, speed, scenario.link)


def build_report(machine: SimulatedWorkerConfig, cache_tokens: int, linked: bool) -> Report:
    groups, transport = (
        [_report(group) for group in machine.groups],
        "simulated" if linked else None,
    )
    return Report(
        [], "", "", transport, 0, 0, 0, 0, [], groups, Counters(), cache_tokens=cache_tokens
    )


def _report(group: KVCacheGroup) -> GroupReport:
    geometry, layers = group.spec, len(group.layers)
    size = layers * geometry.row_bytes
    return GroupReport(
        *(group.name, layers, group.block_size, group.page_bytes, 0),
        reach=geometry.reach,
        extent=geometry.extent,
        span_bytes_per_token=0 if group.is_recurrent else size // geometry.stride,
        span_fixed_bytes=size if group.is_recurrent else 0,
    )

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

from ...cache.groups import build_groups, round_up
from ...cache.pool import max_sequence_length
from ...cache.retention import default_state_interval
from ...cache.span_size import describe_group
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

# attention_only is the prefix policy with a router that does not know about saved states.
ReplayPolicy = Literal["prefix", "least_loaded", "round_robin", "attention_only"]

# Without a model, a token takes 128 KiB of cache, as it does in Llama-3.1-8B.
_ANY_ATTENTION = ((KVCacheSpec("full", (TensorSpec("kv", 1, ("d",), (1 << 15,), "float32"),)),),)


@dataclass(frozen=True)
class Scenario:
    """The deployment to simulate.

    Without `caches`, the model has full attention, and answers take no time.
    """

    workers: int = 16
    cache_tokens: int = 320_000
    cache_size: int | None = None  # in bytes, in place of cache_tokens
    host_cache_size: int = 0
    caches: LayerCaches | None = None
    policy: ReplayPolicy = "prefix"
    prefill_workers: int = 0  # in addition to `workers`
    disaggregate: Literal["auto", "always", "never"] = "auto"
    pulls: bool = True  # whether workers pull each other's prefixes
    checkpoint_interval: int | None = None  # None chooses it from the model's sizes
    prompt_speed: float = 10_000  # each worker's prompt tokens a second
    answer_speed: float = 50  # each answer's tokens a second
    link: float = 12.5e9  # bytes a second


class ReplayResult(NamedTuple):
    """What happened to one request."""

    arrival: float
    tokens: int
    cached: int
    first_token: float  # seconds after arrival


class ReplaySummary(Struct, frozen=True, kw_only=True):
    """The output of `kvspan replay --json`. docs/placement.md describes the fields."""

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
    """Runs one trace through the real placement policy and simulated workers."""

    def __init__(self, trace: WorkloadTrace, scenario: Scenario) -> None:
        self.outcomes: list[ReplayResult] = []
        self.workers: dict[Peer, SimulatedWorker] = {}
        self._trace = trace
        self._scenario = scenario
        self._timeline = Timeline()
        self._config = _build_worker_config(scenario, trace.unit)
        self._max_length = max_sequence_length(
            self._config.groups, self._config.cache_size, MAX_STEP_TOKENS, limit=1 << 30
        )
        policy = "prefix" if scenario.policy == "attention_only" else scenario.policy
        settings = RouterSettings(policy=policy, disaggregate=scenario.disaggregate)
        self._placement = PlacementPolicy(settings, trace.unit)
        self._add_workers()

    def run(self, on_finish: Callable[[], None] = lambda: None) -> ReplaySummary:
        """Replay the whole trace. `on_finish` is called once for each request."""
        requests = self._trace.requests
        for request in requests:
            self._timeline.start(self._serve(request, on_finish), delay=request.arrival)
        self._timeline.run()
        num_fitting = sum(len(request.chain) <= self._max_length for request in requests)
        assert len(self.outcomes) == num_fitting, "some requests wait for ever"
        if not self.outcomes:
            raise ConfigError(f"no prompt fits a cache, which holds {self._max_length:,} tokens")
        return self._summarise()

    def _add_workers(self) -> None:
        scenario = self._scenario
        report = build_report(self._config, self._max_length, linked=scenario.pulls)
        if scenario.policy == "attention_only":
            full_groups = [group for group in report.groups if group.reach == "full"]
            report = replace(report, groups=full_groups)
        counts: dict[Role, int] = {"prefill": scenario.prefill_workers, "decode": scenario.workers}
        for role, count in counts.items():
            for replica in range(count):
                peer = Peer(role, replica, address="")
                on_events = partial(self._apply_events, peer)
                self.workers[peer] = SimulatedWorker(self._config, self._timeline, on_events)
                self._placement.add(peer, report)
                self._placement.set_rates(peer, WorkerRates(scenario.prompt_speed, scenario.link))

    def _apply_events(self, peer: Peer, events: list[CacheEvent]) -> None:
        if self._scenario.policy == "attention_only":
            full_groups = self.workers[peer].cache.device.full_groups
            events = [
                event
                for event in events
                if isinstance(event, AllBlocksCleared) or event.groups == full_groups
            ]
        self._placement.apply_events(peer, events)

    def _serve(self, request: TraceRequest, on_finish: Callable[[], None]) -> Process[None]:
        chain = request.chain
        length = len(chain)
        if length > self._max_length:
            on_finish()
            return
        route = self._placement.place(chain)
        decode = self.workers[route.decode]
        hints = route.hints
        source = self.workers[hints.source.peer] if hints.source else None
        offered = hints.source.position if hints.source else 0
        if route.prefill and decode.cached_length(chain, length - 1) < length - 1:
            prefill = self.workers[route.prefill]
            prefill_handle, num_cached = yield from prefill.process_prompt(
                chain, hints, source=source, offered=offered, stop=length - 1
            )
            prefill.release(prefill_handle)
            decode_handle, _ = yield from decode.process_prompt(
                chain, hints, source=None, offered=length - 1, stop=length
            )
        else:
            decode_handle, num_cached = yield from decode.process_prompt(
                chain, hints, source=source, offered=offered, stop=length
            )
        self._placement.mark_prefilled(route)
        first_token = self._timeline.now - request.arrival
        self.outcomes.append(ReplayResult(request.arrival, length, num_cached, first_token))
        if self._scenario.caches:
            yield request.output_tokens / self._scenario.answer_speed
        decode.release(decode_handle)
        self._placement.mark_finished(route)
        on_finish()

    def _summarise(self) -> ReplaySummary:
        trace = self._trace
        scenario = self._scenario
        workers = self.workers
        prompt_tokens = sum(len(request.chain) for request in trace.requests)
        cached_tokens = sum(outcome.cached for outcome in self.outcomes)
        role = "prefill" if scenario.prefill_workers else "decode"
        loads = [worker.computed_tokens for peer, worker in workers.items() if peer.role == role]
        latencies = [outcome.first_token for outcome in self.outcomes]
        percentiles = {f"p{p}": float(np.percentile(latencies, p)) for p in (50, 90, 99)}

        # A pooled LRU is a fair baseline only for full attention with no host tier.
        is_full = [group.spec.reach == "full" for group in self._config.groups]
        pooled_lru_hit_rate = None
        if all(is_full) and not scenario.host_cache_size:
            total_blocks = len(workers) * (self._max_length // trace.unit)
            pooled_lru_hit_rate = count_lru_hits(trace, total_blocks) / prompt_tokens

        return ReplaySummary(
            policy=scenario.policy,
            workers=scenario.workers,
            prefill_workers=scenario.prefill_workers,
            cache_tokens=self._max_length if any(is_full) else None,
            block_tokens=trace.unit,
            requests=len(trace.requests),
            refused=len(trace.requests) - len(self.outcomes),
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            hit_rate=cached_tokens / prompt_tokens,
            pooled_lru_hit_rate=pooled_lru_hit_rate,
            infinite_hit_rate=count_lru_hits(trace, max_blocks=prompt_tokens) / prompt_tokens,
            imbalance=max(loads) * len(loads) / sum(loads) if any(loads) else 1.0,
            computed_tokens={peer.name: worker.computed_tokens for peer, worker in workers.items()},
            transfer_bytes=sum(worker.received_bytes for worker in workers.values()),
            seconds=self._timeline.now,
            first_token_seconds={"mean": float(np.mean(latencies)), **percentiles},
            notes=self._build_notes(),
        )

    def _build_notes(self) -> list[str]:
        notes = list(self._trace.notes)
        requests = self._trace.requests
        if not self._trace.has_prefixes:
            notes.append("The trace has no hash_ids, so it shows load alone: nothing can hit.")
        num_refused = len(requests) - len(self.outcomes)
        if num_refused:
            notes.append(f"{num_refused:,} prompts do not fit a cache. They count as misses.")
        if max(outcome.first_token for outcome in self.outcomes) > 60 + requests[-1].arrival / 10:
            notes.append("The workers cannot keep up with the trace, so latency only grows.")
        return notes


def count_lru_hits(trace: WorkloadTrace, max_blocks: int) -> int:
    """Count the prompt tokens that would hit in one LRU cache which stores each prompt at once."""
    cache: OrderedDict[bytes, None] = OrderedDict()
    hit_tokens = 0
    for _, chain, _ in trace.requests:
        keys = chain.keys[1:]
        if len(chain) % trace.unit:
            keys.append(chain.key(len(chain)))
        hit_tokens += min(len(chain), trace.unit * sum(key in cache for key in keys))
        for key in reversed(keys):
            cache[key] = None
            cache.move_to_end(key)
        while len(cache) > max_blocks:
            cache.popitem(last=False)
    return hit_tokens


def _build_worker_config(scenario: Scenario, unit: int) -> SimulatedWorkerConfig:
    """Configure the workers, with the trace's block size as both block size and prefix unit."""
    groups = build_groups(scenario.caches or _ANY_ATTENTION, block_size=unit)
    block_bytes = sum(group.page_bytes for group in groups if group.spec.reach == "full")
    if not (scenario.cache_size or block_bytes):
        raise ConfigError("this model's cache does not grow by the token, so give --cache-size")
    interval = scenario.checkpoint_interval
    if interval is None:
        interval = default_state_interval(groups)
    return SimulatedWorkerConfig(
        groups=groups,
        unit=unit,
        cache_size=scenario.cache_size or scenario.cache_tokens // unit * block_bytes,
        host_size=scenario.host_cache_size,
        checkpoint_interval=round_up(interval, unit),
        tokens_per_second=scenario.prompt_speed,
        bytes_per_second=scenario.link,
    )


def build_report(config: SimulatedWorkerConfig, cache_tokens: int, linked: bool) -> Report:
    """Return an idle simulated worker's Report. `linked` says whether it has a transport."""
    groups = [describe_group(group) for group in config.groups]
    return idle_report(groups, cache_tokens, transport="simulated" if linked else None)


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

"""What a replay found: each request's outcome, and the summary of them all."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ...core.messages import Peer
from .scenario import Scenario
from .trace import WorkloadTrace
from .worker import SimulatedWorker

_PERCENTILES = (50, 90, 99)


class ReplayResult(NamedTuple):
    """What happened to one request."""

    arrival: float
    tokens: int
    cached: int
    first_token: float  # seconds after arrival
    output_tokens: int
    per_token: float  # the mean seconds between its tokens, or 0 if it has only one

    def is_good(self, scenario: Scenario) -> bool:
        """Return whether the request met the scenario's objectives."""
        limits = (
            (self.first_token, scenario.first_token_ms),
            (self.per_token, scenario.per_token_ms),
        )
        return all(limit is None or 1000 * seconds <= limit for seconds, limit in limits)


class ReplaySummary(Struct, frozen=True, kw_only=True):
    """The output of `kvspan replay --json`. docs/replay.md describes the fields."""

    simulated: bool = True
    policy: str
    device: str | None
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
    preemptions: int
    seconds: float
    device_seconds: float
    output_tokens: int
    output_tokens_per_second: float
    first_token_seconds: dict[str, float]
    inter_token_seconds: dict[str, float]
    per_token_seconds: dict[str, float]
    good_requests: int
    goodput: float
    notes: list[str]


class ReplayRecord(NamedTuple):
    """All that a finished replay leaves."""

    outcomes: Sequence[ReplayResult]
    workers: Mapping[Peer, SimulatedWorker]  # those that have left too
    max_length: int  # of a request, answer included
    seconds: float
    device_seconds: float


def summarise_replay(
    trace: WorkloadTrace, scenario: Scenario, record: ReplayRecord
) -> ReplaySummary:
    outcomes, workers, _, seconds, device_seconds = record
    prompt_tokens = sum(len(request.chain) for request in trace.requests)
    cached_tokens = sum(outcome.cached for outcome in outcomes)
    output_tokens = sum(outcome.output_tokens for outcome in outcomes)
    counters = {peer: worker.scheduler.counters for peer, worker in workers.items()}
    role = "prefill" if any(peer.role == "prefill" for peer in workers) else "decode"
    loads = [counts.prefill_tokens for peer, counts in counters.items() if peer.role == role]
    gaps = sum((worker.token_gaps for worker in workers.values()), Counter[float]())
    num_good = sum(outcome.is_good(scenario) for outcome in outcomes)

    # A pooled LRU is a fair baseline only for full attention with no lower tier.
    configs = [worker.config for worker in workers.values()]
    is_full = [group.spec.reach == "full" for group in configs[0].groups]
    pooled_lru_hit_rate = None
    if all(is_full) and not (scenario.store_size or any(config.host_size for config in configs)):
        total_blocks = sum(config.cache_tokens // trace.unit for config in configs)
        pooled_lru_hit_rate = count_lru_hits(trace, total_blocks) / prompt_tokens
    cache_tokens = min(config.cache_tokens for config in configs)

    return ReplaySummary(
        policy=scenario.policy,
        device=scenario.device.name if scenario.device else None,
        workers=scenario.workers,
        prefill_workers=scenario.prefill_workers,
        cache_tokens=cache_tokens if any(is_full) else None,
        block_tokens=trace.unit,
        requests=len(trace.requests),
        refused=len(trace.requests) - len(outcomes),
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens,
        hit_rate=cached_tokens / prompt_tokens,
        pooled_lru_hit_rate=pooled_lru_hit_rate,
        infinite_hit_rate=count_lru_hits(trace, max_blocks=prompt_tokens) / prompt_tokens,
        imbalance=max(loads) * len(loads) / sum(loads) if any(loads) else 1.0,
        computed_tokens={peer.name: counts.prefill_tokens for peer, counts in counters.items()},
        transfer_bytes=sum(worker.totals.received_bytes for worker in workers.values()),
        preemptions=sum(counts.preemptions for counts in counters.values()),
        seconds=seconds,
        device_seconds=device_seconds,
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        first_token_seconds=_describe([outcome.first_token for outcome in outcomes]),
        inter_token_seconds=_describe_counts(gaps),
        per_token_seconds=_describe([o.per_token for o in outcomes if o.output_tokens > 1]),
        good_requests=num_good,
        goodput=num_good / seconds,
        notes=_build_notes(trace, scenario, record),
    )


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


def _describe(values: Sequence[float]) -> dict[str, float]:
    if not values:
        return {}
    percentiles = {f"p{p}": float(np.percentile(values, p)) for p in _PERCENTILES}
    return {"mean": float(np.mean(values)), **percentiles}


def _describe_counts(counts: Counter[float]) -> dict[str, float]:
    if not counts:
        return {}
    values = np.array(sorted(counts))
    weights = np.array([counts[value] for value in values])
    shares = weights.cumsum() / weights.sum()
    percentiles = {f"p{p}": float(values[shares.searchsorted(p / 100)]) for p in _PERCENTILES}
    return {"mean": float(np.average(values, weights=weights)), **percentiles}


def _build_notes(trace: WorkloadTrace, scenario: Scenario, record: ReplayRecord) -> list[str]:
    notes = list(trace.notes)
    requests = trace.requests
    if not trace.has_prefixes:
        notes.append("The trace has no hash_ids, so it shows load alone: nothing can hit.")
    num_refused = len(requests) - len(record.outcomes)
    if num_refused:
        notes.append(
            f"{num_refused:,} prompts do not fit a cache, or the model. They count as misses."
        )
    num_cut = sum(
        len(chain) <= record.max_length < len(chain) + output_tokens - 1
        for _, chain, output_tokens in requests
    )
    if num_cut and scenario.caches:
        notes.append(f"{num_cut:,} answers end early, at {record.max_length:,} tokens in all.")
    if max(outcome.first_token for outcome in record.outcomes) > 60 + requests[-1].arrival / 10:
        notes.append("The workers cannot keep up with the trace, so latency only grows.")
    if scenario.device:
        notes += scenario.device.list_caveats()
    return notes

"""Prometheus metrics that are recorded as requests run. Those that vLLM has keep its names."""

from __future__ import annotations

import time

from prometheus_client import CollectorRegistry, Counter, Histogram

from ...core.messages import Trace
from .activity import Activity
from .generation import ActiveGeneration, Choice

_SECONDS_BUCKETS = [
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)
]
_TOKEN_BUCKETS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
_REQUEST_OUTCOMES = ("completed", "aborted", "failed", "refused")
_FINISH_REASONS = ("stop", "length", "abort", "error")
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From submission to an answer's first token",
    "inter_token_latency_seconds": "Between two tokens of an answer",
    "request_time_per_output_token_seconds": "An answer's mean gap between tokens",
    "e2e_request_latency_seconds": "From submission to an answer's end",
    "request_queue_time_seconds": "Waiting before prefill",
    "request_prefill_time_seconds": "Computing the prompt",
    "request_decode_time_seconds": "From an answer's first token to its last",
    "request_inference_time_seconds": "From the end of the queue to an answer's end",
    "request_prompt_tokens": "Length of an answer's prompt",
    "request_generation_tokens": "Length of an answer",
}


def vllm_labels(model: str) -> dict[str, str]:
    """Return the labels of every `vllm:` metric. To a gateway, the deployment is one engine."""
    return {"model_name": model, "engine": "0"}


class RequestMetrics:
    """Records the dispatcher's events in Prometheus metrics and in the status page's `Activity`."""

    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        labels = vllm_labels(model)
        self.activity = Activity()
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                description,
                labels,
                buckets=_SECONDS_BUCKETS if name.endswith("seconds") else _TOKEN_BUCKETS,
                registry=registry,
            ).labels(**labels)
            for name, description in _HISTOGRAMS.items()
        }
        self._observe_token_gap = self._histograms["inter_token_latency_seconds"].observe
        self._transfer_seconds = Histogram(
            "kvspan_transfer_seconds",
            "From the end of prefill until the last chunk is verified",
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        requests = Counter("kvspan_requests", "Requests ended", ["outcome"], registry=registry)
        self._requests = {outcome: requests.labels(outcome) for outcome in _REQUEST_OUTCOMES}
        choices = Counter(
            "vllm:request_success", "Answers ended", [*labels, "finished_reason"], registry=registry
        )
        self._choices = {
            reason: choices.labels(**labels, finished_reason=reason) for reason in _FINISH_REASONS
        }

    def request_refused(self) -> None:
        self._requests["refused"].inc()

    def request_started(self, generation: ActiveGeneration) -> None:
        self.activity.begin(generation)

    def request_ended(self, generation: ActiveGeneration, outcome: str) -> None:
        self._requests[outcome].inc()
        self.activity.end(generation, outcome)

    def later_token_added(self, now: float, gap: float) -> None:
        """Record a token that came `gap` seconds after its choice's previous one."""
        self.activity.count("completion_tokens", 1, now)
        self._observe_token_gap(gap)

    def first_token_added(self, choice: Choice) -> None:
        now = choice.last_token_at
        self.activity.count("completion_tokens", 1, now)
        if choice.num_resumed_tokens:
            return  # another router has counted its prompt and its first token
        self._observe("time_to_first_token_seconds", now - choice.generation.started_at)
        self.activity.count("prompt_tokens", len(choice.prompt.token_ids), now)
        self.activity.count("cached_tokens", choice.cached_tokens, now)
        if choice.trace:
            self._record_trace(choice.trace, now)

    def choice_ended(self, choice: Choice) -> None:
        self._choices[choice.finish_reason or "error"].inc()
        if choice.finish_reason not in ("stop", "length") or choice.num_resumed_tokens:
            return  # a part of a choice would flatter the latencies
        num_tokens = len(choice.token_ids)
        seconds = time.monotonic() - choice.generation.started_at
        queue_seconds = choice.trace.queue_seconds if choice.trace else 0
        self._observe("e2e_request_latency_seconds", seconds)
        self._observe("request_inference_time_seconds", max(0, seconds - queue_seconds))
        self._observe("request_decode_time_seconds", choice.decode_seconds)
        self._observe("request_prompt_tokens", len(choice.prompt.token_ids))
        self._observe("request_generation_tokens", num_tokens)
        if num_tokens > 1:
            mean_gap = choice.decode_seconds / (num_tokens - 1)
            self._observe("request_time_per_output_token_seconds", mean_gap)

    def _record_trace(self, trace: Trace, now: float) -> None:
        self.activity.count("transfer_bytes", sum(trace.group_bytes.values()), now)
        self._observe("request_queue_time_seconds", trace.queue_seconds)
        self._observe("request_prefill_time_seconds", trace.prefill_seconds)
        if trace.transport:
            self._transfer_seconds.observe(trace.transfer_seconds)

    def _observe(self, name: str, value: float) -> None:
        self._histograms[name].observe(value)

"""Prometheus metrics of requests, recorded as things happen. What vLLM has too has vLLM's name."""

from __future__ import annotations

import time

from prometheus_client import CollectorRegistry, Counter, Histogram

from ...core.messages import Trace
from .activity import Activity
from .generation import ActiveGeneration, Choice

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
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
    """To a gateway, the whole deployment is one engine."""
    return {"model_name": model, "engine": "0"}


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        labels = vllm_labels(model)
        self.activity = Activity()
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                text,
                labels,
                buckets=_SECONDS if name.endswith("seconds") else _TOKENS,
                registry=registry,
            ).labels(**labels)
            for name, text in _HISTOGRAMS.items()
        }
        self._transfer = Histogram(
            "kvspan_transfer_seconds",
            "From the end of prefill until the last chunk is verified",
            buckets=_SECONDS,
            registry=registry,
        )
        ended = Counter("kvspan_requests", "Requests ended", ["outcome"], registry=registry)
        outcomes = ("completed", "aborted", "failed", "refused")
        self._requests = {outcome: ended.labels(outcome) for outcome in outcomes}
        ended = Counter(
            "vllm:request_success", "Answers ended", [*labels, "finished_reason"], registry=registry
        )
        reasons = ("stop", "length", "abort", "error")
        self._answers = {reason: ended.labels(*labels.values(), reason) for reason in reasons}

    def request_refused(self) -> None:
        self._requests["refused"].inc()

    def request_started(self, generation: ActiveGeneration) -> None:
        self.activity.begin(generation)

    def request_ended(self, generation: ActiveGeneration, outcome: str) -> None:
        self._requests[outcome].inc()
        self.activity.end(generation, outcome)

    def token_added(self, choice: Choice, gap: float) -> None:
        """`gap` is the time since its previous token, if it had one."""
        now = choice.last_token_at
        self.activity.count("completion_tokens", 1, now)
        if len(choice.token_ids) > 1:
            self._observe("inter_token_latency_seconds", gap)
            return
        self._observe("time_to_first_token_seconds", now - choice.generation.started_at)
        self.activity.count("prompt_tokens", len(choice.prompt.token_ids), now)
        self.activity.count("cached_tokens", choice.cached_tokens, now)
        if choice.trace:
            self._prompt_ready(choice.trace, now)

    def choice_ended(self, choice: Choice) -> None:
        self._answers[choice.finish_reason or "error"].inc()
        if choice.finish_reason not in ("stop", "length"):  # it would flatter the latencies
            return
        count, seconds = len(choice.token_ids), time.monotonic() - choice.generation.started_at
        queued = choice.trace.queue_seconds if choice.trace else 0
        self._observe("e2e_request_latency_seconds", seconds)
        self._observe("request_inference_time_seconds", max(0, seconds - queued))
        self._observe("request_decode_time_seconds", choice.decode_seconds)
        self._observe("request_prompt_tokens", len(choice.prompt.token_ids))
        self._observe("request_generation_tokens", count)
        if count > 1:
            mean_gap = choice.decode_seconds / (count - 1)
            self._observe("request_time_per_output_token_seconds", mean_gap)

    def _prompt_ready(self, trace: Trace, now: float) -> None:
        self.activity.count("transfer_bytes", sum(trace.group_bytes.values()), now)
        self._observe("request_queue_time_seconds", trace.queue_seconds)
        self._observe("request_prefill_time_seconds", trace.prefill_seconds)
        if trace.transport:
            self._transfer.observe(trace.transfer_seconds)

    def _observe(self, name: str, value: float) -> None:
        self._histograms[name].observe(value)

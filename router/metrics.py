"""Prometheus metrics: the router's own, and those taken from workers' reports."""

from __future__ import annotations

import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..core.messages import Counters, Peer, Role, Token
from .generation import Choice, Generation
from .link import Link

_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]
_COUNTER_HELP = {
    "prefill_tokens": "Prompt tokens computed",
    "transfer_bytes": "Cache bytes received from other workers",
    "transfers": "Hand-overs received",
    "transfer_failures": "Hand-overs that failed",
    "preemptions": "Requests that gave up their pages to others",
}
_GAUGE_HELP = {
    "running": "Requests running",
    "waiting": "Requests queued",
    "pages_in_use": "Pages and staging buffers held by requests",
    "cache_usage": "Share of the cache that requests hold",
}


class RequestMetrics:
    """Recorded when a choice or a request ends, so that a token costs nothing here."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvspan_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"kvspan_{name}_seconds", text, buckets=_BUCKETS, registry=registry)

        self._requests = counter("requests", "Requests that have ended", "outcome")
        for outcome in ("completed", "aborted", "failed", "refused"):
            self._requests.labels(outcome)
        self._in_flight = Gauge("kvspan_requests_in_flight", "Requests now", registry=registry)
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of ended requests")
        self._completion_tokens = counter("completion_tokens", "Tokens of ended answers")
        self._request = histogram("request", "From submission to a completed request's end")
        self._first_token = histogram("first_token", "From submission to an answer's first token")
        self._per_token = histogram("per_token", "An answer's mean gap between tokens")
        self._gap = histogram("gap", "Between two tokens")
        self._queue = histogram("queue", "Waiting before prefill")
        self._prefill = histogram("prefill", "Computing the prompt")
        self._transfer = histogram("transfer", "From the end of prefill to the last page written")

    def request_refused(self) -> None:
        self._requests.labels("refused").inc()

    def request_started(self, generation: Generation | None = None) -> None:
        self._in_flight.inc()

    def token_arrived(self, choice: Choice, token: Token, now: float) -> None:
        """Call it before the choice takes the token."""
        if choice.token_ids:
            self._gap.observe(now - choice.last_token_at)

    def request_ended(self, generation: Generation, outcome: str) -> None:
        self._in_flight.dec()
        self._requests.labels(outcome).inc()
        self._prompt_tokens.inc(generation.prompt_tokens)
        if outcome == "completed":
            self._request.observe(time.monotonic() - generation.started_at)

    def choice_ended(self, choice: Choice) -> None:
        count = len(choice.token_ids)
        self._completion_tokens.inc(count)
        if count:
            self._first_token.observe(choice.first_token_at - choice.generation.started_at)
        if count > 1:
            self._per_token.observe(choice.decode_seconds / (count - 1))
        if trace := choice.trace:
            self._queue.observe(trace.queue_seconds)
            self._prefill.observe(trace.prefill_seconds)
            if trace.transport:
                self._transfer.observe(trace.transfer_seconds)


class WorkerMetrics(Collector):
    def __init__(self, links: Mapping[Peer, Link]) -> None:
        self._links = links

    def collect(self) -> Iterator[Metric]:
        yield from self._by_role()
        yield from self._by_worker()

    def _by_role(self) -> Iterator[Metric]:
        """Every role has a sample, even one with no workers."""
        links = self._links.values()
        states = Tally((link.peer.role, link.state) for link in links)
        workers = GaugeMetricFamily("kvspan_workers", "Workers", labels=["role", "state"])
        for role in get_args(Role):
            for state in ("ready", "dead"):
                workers.add_metric([role, state], states[role, state])
        yield workers
        for name in Counters.__struct_fields__:
            text = _COUNTER_HELP.get(name, name)
            family = CounterMetricFamily(f"kvspan_{name}", text, labels=["role"])
            for role in get_args(Role):
                of_role = [link.report.counters for link in links if link.peer.role == role]
                family.add_metric([role], sum(getattr(counters, name) for counters in of_role))
            yield family

    def _by_worker(self) -> Iterator[Metric]:
        labels = ["role", "replica"]
        reports = [([p.role, str(p.replica)], link.report) for p, link in self._links.items()]
        for name, text in _GAUGE_HELP.items():
            family = GaugeMetricFamily(f"kvspan_{name}", text, labels=labels)
            for worker, report in reports:
                family.add_metric(worker, getattr(report, name))
            yield family
        pages = GaugeMetricFamily(
            "kvspan_group_pages_in_use", "Pages held by requests", labels=[*labels, "group"]
        )
        growth = GaugeMetricFamily(
            "kvspan_bytes_per_token", "Growth of a rank's cache", labels=[*labels, "rank"]
        )
        for worker, report in reports:
            for group in report.groups:
                pages.add_metric([*worker, group.name], group.pages_in_use)
            for rank, size in enumerate(report.bytes_per_token):
                growth.add_metric([*worker, str(rank)], size)
        yield from (pages, growth)

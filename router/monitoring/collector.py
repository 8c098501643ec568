"""Prometheus metrics that are read off the router and its workers' reports at each scrape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from msgspec.structs import asdict
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ...cache.keys import UNIT
from ...core.messages import Counters, Report, Role
from ..dispatch.activity import Activity
from ..dispatch.connection import STATES, WorkerConnection
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.metrics import vllm_labels

_ROLES: tuple[Role, ...] = get_args(Role)
_COUNTERS = {
    "prefill_tokens": "Prompt tokens computed",
    "transfer_bytes": "Cache bytes received from other workers",
    "transfers": "Spans received",
    "transfer_failures": "Spans that did not arrive",
    "preemptions": "Requests that gave up their pages to others",
    "prefix_pulls": "Cached prefixes received from peers",
    "device_hit_tokens": "Tokens found in a worker's own pages",
    "host_hit_tokens": "Tokens found in a worker's host tier",
    "offloaded_bytes": "Bytes of each rank copied to the host tier",
    "draft_tokens": "Tokens proposed by speculation",
    "accepted_tokens": "Proposed tokens that were kept",
}
_GAUGES = {
    "running": "Requests running",
    "waiting": "Requests queued",
    "pages_in_use": "Pages and staging buffers held by requests",
    "cache_usage": "Share of the cache that requests hold",
    "host_usage": "Share of the host tier that is filled",
}
_GROUP_GAUGES = {
    "pages_in_use": "Pages held by requests",
    "pages_cached": "Pages that only the prefix cache keeps",
    "host_pages": "Pages in the host tier",
}


class CounterTotals:
    """Totals over every worker there has been, so that a restart takes nothing back."""

    def __init__(self) -> None:
        self._totals: dict[Role, Counter[str]] = {role: Counter() for role in _ROLES}
        self._last: dict[str, tuple[object, Counter[str]]] = {}  # by name: whose counts, and those

    def note(self, links: Iterable[WorkerConnection]) -> None:
        for link in links:
            # A worker that is only reconnected keeps its address, its processes and its counts.
            peer, worker = link.peer, (link.peer.address, link.report.pids)
            known, seen = self._last.get(peer.name, (None, Counter[str]()))
            seen = seen if known == worker else Counter[str]()
            gained = Counter(asdict(link.report.counters)) - seen
            self._totals[peer.role] += gained
            self._last[peer.name] = worker, seen + gained

    def totals(self, *roles: Role) -> Counter[str]:
        return sum((self._totals[role] for role in roles), Counter())


def answering(dispatcher: Dispatcher) -> list[Report]:
    """Of the workers that new requests are decoded on."""
    ready = [link for link in dispatcher.connections.values() if link.state == "ready"]
    return [link.report for link in [k for k in ready if k.peer.role == "decode"] or ready]


def cache_usage(reports: Sequence[Report]) -> float:
    return sum(report.cache_usage for report in reports) / len(reports) if reports else 0.0


class StateCollector(Collector):
    def __init__(self, model: str, dispatcher: Dispatcher, activity: Activity) -> None:
        self._labels = vllm_labels(model)
        self._dispatcher = dispatcher
        self._activity = activity
        self.ledger = CounterTotals()

    def collect(self) -> Iterator[Metric]:
        self.ledger.note(self._dispatcher.connections.values())
        yield from self._as_vllm()
        yield from self._of_router()
        yield from self._by_role()
        yield from self._by_worker()

    def _as_vllm(self) -> Iterator[Metric]:
        tokens, workers = self._activity.totals, self.ledger.totals(*_ROLES)
        running, waiting = self._activity.load()
        reports = answering(self._dispatcher)
        gauges = [
            ("num_requests_running", "Answers that have their first token", running),
            ("num_requests_waiting", "Answers that await their first token", waiting),
            ("kv_cache_usage_perc", "Share of decode's caches held", cache_usage(reports)),
        ]
        counters = [
            ("prompt_tokens", "Prompt tokens of begun answers", tokens["prompt_tokens"]),
            ("prompt_tokens_cached", "Those that no worker computed", tokens["cached_tokens"]),
            ("prefix_cache_queries", "Prompt tokens looked up", tokens["prompt_tokens"]),
            ("prefix_cache_hits", "Prompt tokens found", tokens["cached_tokens"]),
            ("generation_tokens", "Tokens of answers", tokens["completion_tokens"]),
            ("num_preemptions", _COUNTERS["preemptions"], workers["preemptions"]),
            ("spec_decode_num_draft_tokens", "Tokens proposed", workers["draft_tokens"]),
            ("spec_decode_num_accepted_tokens", "Those kept", workers["accepted_tokens"]),
        ]
        for kind, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, text, value in rows:
                family = kind(f"vllm:{name}", text, labels=list(self._labels))
                family.add_metric(list(self._labels.values()), value)
                yield family
        blocks = sum(report.cache_tokens // UNIT for report in reports)
        config = {"engine": "0", "block_size": str(UNIT), "num_gpu_blocks": str(blocks)}
        family = GaugeMetricFamily("vllm:cache_config_info", "Decode's caches", labels=list(config))
        family.add_metric(list(config.values()), 1)
        yield family

    def _of_router(self) -> Iterator[Metric]:
        in_flight = len(self._activity.live)
        yield GaugeMetricFamily("kvspan_requests_in_flight", "Requests now", in_flight)
        family = CounterMetricFamily("kvspan_recoveries", "Recoveries", labels=["kind"])
        for kind, count in self._dispatcher.recoveries.items():
            family.add_metric([kind], count)
        yield family

    def _by_role(self) -> Iterator[Metric]:
        """Every role has a sample, even one with no workers."""
        states = Counter(
            (link.peer.role, link.state) for link in self._dispatcher.connections.values()
        )
        workers = GaugeMetricFamily("kvspan_workers", "Workers", labels=["role", "state"])
        for role in _ROLES:
            for state in STATES:
                workers.add_metric([role, state], states[role, state])
        yield workers
        totals = {role: self.ledger.totals(role) for role in _ROLES}
        for name in Counters.__struct_fields__:
            text = _COUNTERS.get(name, name)
            family = CounterMetricFamily(f"kvspan_{name}", text, labels=["role"])
            for role in _ROLES:
                family.add_metric([role], totals[role][name])
            yield family

    def _by_worker(self) -> Iterator[Metric]:
        labels = ["role", "replica"]
        links = self._dispatcher.connections.items()
        reports = [([peer.role, str(peer.replica)], link.report) for peer, link in links]
        for name, text in _GAUGES.items():
            family = GaugeMetricFamily(f"kvspan_{name}", text, labels=labels)
            for worker, report in reports:
                family.add_metric(worker, getattr(report, name))
            yield family
        for name, text in _GROUP_GAUGES.items():
            family = GaugeMetricFamily(f"kvspan_group_{name}", text, labels=[*labels, "group"])
            for worker, report in reports:
                for group in report.groups:
                    family.add_metric([*worker, group.name], getattr(group, name))
            yield family
        family = GaugeMetricFamily(
            "kvspan_bytes_per_token", "Growth of a rank's cache", labels=[*labels, "rank"]
        )
        for worker, report in reports:
            for rank, size in enumerate(report.bytes_per_token):
                family.add_metric([*worker, str(rank)], size)
        yield family

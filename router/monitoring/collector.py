"""Prometheus metrics that each scrape reads from the router's state and its workers' reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from ...cache.keys import UNIT
from ...core.messages import Counters, Report, Role
from ..dispatch.connection import STATES, WorkerConnection
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.metrics import vllm_labels
from .ledger import Ledger
from .overview import Overview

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
    "store_hit_tokens": "Tokens read from the store",
    "device_evicted_bytes": "Bytes evicted from workers' own pages",
    "host_evicted_bytes": "Bytes evicted from the host tier",
    "store_evicted_bytes": "Bytes evicted from the store",
    "store_read_bytes": "Cache bytes read from the store",
    "store_written_bytes": "Bytes written to the store",
    "store_skipped": "Prefixes not written whole, for lack of time or room",
    "store_failures": "Failed lookups, reads and writes of the store",
    "store_damaged_files": "Files dropped from the store as damaged",
}
_GAUGES = {
    "running": "Requests running",
    "waiting": "Requests queued",
    "pages_in_use": "Pages and staging buffers held by requests",
    "cache_usage": "Share of the cache that requests hold",
    "host_usage": "Share of the host tier that is filled",
}
_TIER_GAUGES = {
    "used_bytes": "Bytes that a tier of the prefix cache holds",
    "capacity_bytes": "Size of a tier of the prefix cache",
}
_GROUP_GAUGES = {
    "pages_in_use": "Pages held by requests",
    "pages_cached": "Pages that only the prefix cache keeps",
    "host_pages": "Pages in the host tier",
}


def record_worker_counters(ledger: Ledger, connections: Iterable[WorkerConnection]) -> None:
    """Enter what these workers have counted, each under its role."""
    for connection in connections:
        peer = connection.peer
        # Unlike a restarted worker, a reconnected one keeps its address, pids and counters.
        source = f"{peer.address} {connection.report.pids}"
        counters = asdict(connection.report.counters)
        ledger.record(source, {f"{peer.role} {name}": value for name, value in counters.items()})


def read_request_counters(registry: CollectorRegistry) -> dict[str, float]:
    """Return the samples of `RequestMetrics`, all of which only grow, by their ledger names."""
    return {
        _ledger_name(sample): sample.value
        for family in registry.collect()
        for sample in family.samples
        if not sample.name.endswith("_created")
    }


def _ledger_name(sample: Sample) -> str:
    return " ".join([sample.name, *sample.labels.values()])


def decode_reports(dispatcher: Dispatcher) -> list[Report]:
    """Return the reports of the ready decode workers, or of all ready workers if there are none."""
    connections = dispatcher.connections.values()
    ready = [connection for connection in connections if connection.state == "ready"]
    decodes = [connection for connection in ready if connection.peer.role == "decode"]
    return [connection.report for connection in decodes or ready]


def mean_cache_usage(reports: Sequence[Report]) -> float:
    return sum(report.cache_usage for report in reports) / len(reports) if reports else 0.0


class DeploymentCollector(Collector):
    """The Prometheus collector of one scrape, for the whole deployment."""

    def __init__(
        self, model: str, dispatcher: Dispatcher, requests: CollectorRegistry, overview: Overview
    ) -> None:
        self._labels = vllm_labels(model)
        self._dispatcher = dispatcher
        self._requests = requests
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_requests()
        yield from self._collect_vllm()
        yield from self._collect_router()
        yield from self._collect_roles()
        yield from self._collect_workers()

    def _collect_requests(self) -> Iterator[Metric]:
        """Yield this router's request metrics, with the totals of all routers as their values."""
        counters = self._overview.counters
        for family in self._requests.collect():
            for index, sample in enumerate(family.samples):
                if not sample.name.endswith("_created"):
                    family.samples[index] = sample._replace(value=counters[_ledger_name(sample)])
            yield family

    def _collect_vllm(self) -> Iterator[Metric]:
        overview = self._overview
        tokens = overview.totals
        workers = {
            name: sum(overview.counters[f"{role} {name}"] for role in _ROLES)
            for name in Counters.__struct_fields__
        }
        running = overview.running
        waiting = overview.waiting
        reports = decode_reports(self._dispatcher)
        gauges = [
            ("num_requests_running", "Answers that have their first token", running),
            ("num_requests_waiting", "Answers that await their first token", waiting),
            ("kv_cache_usage_perc", "Share of decode caches in use", mean_cache_usage(reports)),
        ]
        counters = [
            ("prompt_tokens", "Prompt tokens of begun answers", tokens["prompt_tokens"]),
            ("prompt_tokens_cached", "Prompt tokens not computed", tokens["cached_tokens"]),
            ("prefix_cache_queries", "Prompt tokens looked up", tokens["prompt_tokens"]),
            ("prefix_cache_hits", "Prompt tokens found", tokens["cached_tokens"]),
            ("generation_tokens", "Tokens of answers", tokens["completion_tokens"]),
            ("num_preemptions", _COUNTERS["preemptions"], workers["preemptions"]),
            ("spec_decode_num_draft_tokens", "Tokens proposed", workers["draft_tokens"]),
            ("spec_decode_num_accepted_tokens", "Tokens accepted", workers["accepted_tokens"]),
        ]
        for family_type, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, description, value in rows:
                family = family_type(f"vllm:{name}", description, labels=list(self._labels))
                family.add_metric(list(self._labels.values()), value)
                yield family

        num_blocks = sum(report.cache_tokens // UNIT for report in reports)
        config = {"engine": "0", "block_size": str(UNIT), "num_gpu_blocks": str(num_blocks)}
        family = GaugeMetricFamily("vllm:cache_config_info", "Decode's caches", labels=list(config))
        family.add_metric(list(config.values()), 1)
        yield family

    def _collect_router(self) -> Iterator[Metric]:
        in_flight = self._overview.requests_in_flight
        yield GaugeMetricFamily("kvspan_requests_in_flight", "Requests now", in_flight)
        family = CounterMetricFamily("kvspan_recoveries", "Recoveries", labels=["kind"])
        for kind in self._dispatcher.recoveries:
            family.add_metric([kind], self._overview.counters[kind])
        yield family
        yield GaugeMetricFamily("kvspan_routers", "Routers", len(self._overview.routers))

    def _collect_roles(self) -> Iterator[Metric]:
        """Every role has a sample, even one with no workers."""
        connections = self._dispatcher.connections.values()
        states = Counter((connection.peer.role, connection.state) for connection in connections)
        workers = GaugeMetricFamily("kvspan_workers", "Workers", labels=["role", "state"])
        for role in _ROLES:
            for state in STATES:
                workers.add_metric([role, state], states[role, state])
        yield workers
        for name in Counters.__struct_fields__:
            description = _COUNTERS.get(name, name)
            family = CounterMetricFamily(f"kvspan_{name}", description, labels=["role"])
            for role in _ROLES:
                family.add_metric([role], self._overview.counters[f"{role} {name}"])
            yield family

    def _collect_workers(self) -> Iterator[Metric]:
        labels = ["role", "replica"]
        reports = [
            ([peer.role, str(peer.replica)], connection.report)
            for peer, connection in self._dispatcher.connections.items()
        ]
        for name, description in _GAUGES.items():
            family = GaugeMetricFamily(f"kvspan_{name}", description, labels=labels)
            for worker_labels, report in reports:
                family.add_metric(worker_labels, getattr(report, name))
            yield family
        for name, description in _TIER_GAUGES.items():
            family = GaugeMetricFamily(f"kvspan_tier_{name}", description, labels=[*labels, "tier"])
            for worker_labels, report in reports:
                for tier in report.tiers:
                    family.add_metric([*worker_labels, tier.name], getattr(tier, name))
            yield family
        for name, description in _GROUP_GAUGES.items():
            family = GaugeMetricFamily(
                f"kvspan_group_{name}", description, labels=[*labels, "group"]
            )
            for worker_labels, report in reports:
                for group in report.groups:
                    family.add_metric([*worker_labels, group.name], getattr(group, name))
            yield family
        family = GaugeMetricFamily(
            "kvspan_bytes_per_token", "Growth of a rank's cache", labels=[*labels, "rank"]
        )
        for worker_labels, report in reports:
            for rank, size in enumerate(report.bytes_per_token):
                family.add_metric([*worker_labels, str(rank)], size)
        yield family

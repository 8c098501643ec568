"""The parts of the router that the HTTP and gRPC handlers share."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, generate_latest

from ..core.messages import AllBlocksCleared, CacheEvent, Peer
from ..core.settings import RouterSettings
from .dispatch.connection import WorkerConnection
from .dispatch.dispatcher import Dispatcher
from .dispatch.metrics import RequestMetrics
from .intake.defaults import ServedModel
from .intake.processor import InputProcessor
from .memory import RequestMemory
from .monitoring.collector import StateCollector
from .monitoring.kv_events import KVEventPublisher
from .placement.policy import PlacementPolicy


class RouterService:
    """Builds and connects the input processor, the dispatcher and the metrics."""

    def __init__(
        self,
        model: ServedModel,
        settings: RouterSettings,
        on_health_change: Callable[[], Awaitable[None]],
    ) -> None:
        self._prometheus = CollectorRegistry()
        self.model = model
        self.processor = InputProcessor(model)
        self.tokenizer = self.processor.tokenizer
        self.memory = RequestMemory(settings.request_memory)
        self.metrics = RequestMetrics(self._prometheus, model.name)
        self.dispatcher = Dispatcher(
            placement=PlacementPolicy(settings),
            tokenizer=self.tokenizer,
            metrics=self.metrics,
            on_health_change=on_health_change,
            settings=settings,
        )
        self._collector = StateCollector(model.name, self.dispatcher, self.metrics.activity)
        self._prometheus.register(self._collector)
        self._publisher = None
        if settings.cache_events:
            self._publisher = KVEventPublisher(settings, model.name)
        self.dispatcher.registry.event_listeners.append(self._on_cache_events)
        self._tracer = None
        if settings.traces_endpoint:
            from .monitoring.tracing import RequestTracer  # the SDK is slow to import

            self._tracer = RequestTracer(settings.traces_endpoint, model.name)
            self.dispatcher.end_listeners.append(self._tracer.record)

    async def status(self) -> dict[str, Any]:
        """Return the body of /status, from fresh worker reports."""
        await self.refresh_reports()
        connections = sorted(self.dispatcher.connections.values(), key=_prefill_first)
        activity = self.metrics.activity
        problem = self.dispatcher.problem
        running, waiting = activity.count_running_and_waiting()
        return {
            "model": self.model.name,
            "max_model_len": self.model.max_model_len,
            "healthy": problem is None,
            "problem": problem,
            "uptime_seconds": time.monotonic() - activity.started_at,
            "workers": [_describe_worker(connection) for connection in connections],
            "totals": {**activity.totals, "running": running, "waiting": waiting},
            "rates": activity.rates(),
            "history": activity.history(),
            "requests": activity.recent_requests(),
        }

    async def render_metrics(self) -> bytes:
        """Return the body of /metrics, from fresh worker reports."""
        await self.refresh_reports()
        return generate_latest(self._prometheus)

    async def refresh_reports(self) -> None:
        """Ask every worker for a new report."""
        connections = self.dispatcher.connections.values()
        await asyncio.gather(*(connection.refresh_report() for connection in connections))

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()
        if self._tracer:
            self._tracer.close()
            self._tracer = None

    def _on_cache_events(self, peer: Peer, events: list[CacheEvent]) -> None:
        connection = self.dispatcher.connections[peer]
        if isinstance(events[0], AllBlocksCleared):
            # The worker may be leaving, so take its counters now and not at the next scrape.
            self._collector.counter_totals.update([connection])
        if self._publisher:
            self._publisher.publish(peer, connection.report.groups, events)


def _prefill_first(connection: WorkerConnection) -> tuple[bool, int]:
    return connection.peer.role != "prefill", connection.peer.replica


def _describe_worker(connection: WorkerConnection) -> dict[str, Any]:
    peer = connection.peer
    fields = {
        "name": peer.name,
        "role": peer.role,
        "replica": peer.replica,
        "state": connection.state,
        "producer": peer.is_producer,
    }
    return fields | msgspec.to_builtins(connection.report)

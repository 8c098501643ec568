"""The parts of the router that the HTTP and gRPC handlers share."""

from __future__ import annotations

import asyncio
import os
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, generate_latest

from ..core.messages import AllBlocksCleared, CacheEvent, Peer
from ..core.settings import RouterSettings
from .dispatch.connection import WorkerConnection
from .dispatch.dispatcher import Dispatcher
from .dispatch.metrics import RequestMetrics
from .group.messages import Tally
from .group.producers import SharedProducers
from .group.siblings import RouterGroup
from .intake.defaults import ServedModel
from .intake.processor import InputProcessor
from .memory import RequestMemory
from .monitoring.collector import DeploymentCollector, read_request_counters, record_worker_counters
from .monitoring.kv_events import KVEventPublisher
from .monitoring.ledger import Ledger
from .monitoring.overview import Overview, RouterState
from .placement.policy import PlacementPolicy
from .placement.sharing import SharedPlacement


@dataclass(frozen=True)
class RouterIdentity:
    """Which of a deployment's routers this is."""

    replica: int = 0
    node: str = ""


class RouterService:
    """Builds and connects the input processor, the dispatcher, the metrics and the group."""

    def __init__(
        self,
        model: ServedModel,
        settings: RouterSettings,
        secret: str,
        identity: RouterIdentity,
        on_health_change: Callable[[], Awaitable[None]],
    ) -> None:
        self._prometheus = CollectorRegistry()
        self.model = model
        self.identity = identity
        self.processor = InputProcessor(model)
        self.tokenizer = self.processor.tokenizer
        self.memory = RequestMemory(settings.request_memory // settings.replicas)
        self.metrics = RequestMetrics(self._prometheus, model.name)
        placement_class = SharedPlacement if settings.replicas > 1 else PlacementPolicy
        self.placement = placement_class(settings)
        self.dispatcher = Dispatcher(
            placement=self.placement,
            tokenizer=self.tokenizer,
            metrics=self.metrics,
            on_health_change=on_health_change,
            settings=settings,
            replica=identity.replica,
        )
        self._ledger = Ledger()
        self._ledger_source = uuid.uuid4().hex
        self.group = None
        if isinstance(self.placement, SharedPlacement):
            producers = SharedProducers(self.dispatcher.registry, settings, identity.replica)
            self.group = RouterGroup(
                self.dispatcher, self.placement, producers, self._tally, secret
            )
        self._publisher = None
        # Every router gets every worker's events, so the first can publish for all.
        if settings.cache_events and identity.replica == 0:
            self._publisher = KVEventPublisher(settings, model.name)
        self.dispatcher.registry.event_listeners.append(self._on_cache_events)
        self._tracer = None
        if settings.traces_endpoint:
            from .monitoring.tracing import RequestTracer  # the SDK is slow to import

            self._tracer = RequestTracer(settings.traces_endpoint, model.name)
            self.dispatcher.end_listeners.append(self._tracer.record)

    async def abort(self, request_id: str) -> bool:
        """Abort a request, whichever router runs it. Returns whether one did."""
        found = self.dispatcher.abort(request_id)
        if self.group:
            found |= await self.group.abort(request_id)
        return found

    async def status(self) -> dict[str, Any]:
        """Return the body of /status, from fresh reports."""
        overview = await self.overview()
        connections = sorted(self.dispatcher.connections.values(), key=_prefill_first)
        problem = self.dispatcher.problem
        return {
            "model": self.model.name,
            "max_model_len": self.model.max_model_len,
            "healthy": problem is None,
            "problem": problem,
            "uptime_seconds": overview.uptime_seconds,
            "workers": [_describe_worker(connection) for connection in connections],
            "routers": [_describe_router(router) for router in overview.routers],
            "totals": {**overview.totals, "running": overview.running, "waiting": overview.waiting},
            "rates": overview.rates(),
            "history": overview.history(),
            "requests": overview.recent_requests(),
        }

    async def render_metrics(self) -> bytes:
        """Return the body of /metrics, from fresh reports."""
        overview = await self.overview()
        collector = DeploymentCollector(
            self.model.name, self.dispatcher, self._prometheus, overview
        )
        return generate_latest(collector)  # pyright: ignore[reportArgumentType]

    async def overview(self) -> Overview:
        """Ask every worker for a new report, and every other router for its figures."""
        connections = self.dispatcher.connections.values()
        await asyncio.gather(*(connection.refresh_report() for connection in connections))
        routers = [self._tally(Ledger()).state]
        if self.group:
            for tally in await self.group.exchange_ledgers(self._ledger):
                routers.append(tally.state)
                self._ledger.merge(tally.ledger)
        routers.sort(key=lambda router: router.replica)
        return Overview(routers, self._ledger.totals())

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()
        if self._tracer:
            self._tracer.close()
            self._tracer = None

    def _tally(self, other_ledger: Ledger) -> Tally:
        """Bring the ledger up to date, and return it with this router's state."""
        dispatcher = self.dispatcher
        activity = self.metrics.activity
        recoveries = dispatcher.recoveries
        if self.identity.replica:  # every router notices a worker's loss, and the first counts it
            recoveries |= {"worker_lost": 0, "worker_reconnected": 0}
        counters = {**read_request_counters(self._prometheus), **activity.totals, **recoveries}
        self._ledger.record(self._ledger_source, counters)
        self._ledger.merge(other_ledger)
        record_worker_counters(self._ledger, dispatcher.connections.values())
        running, waiting = activity.count_running_and_waiting()
        state = RouterState(
            replica=self.identity.replica,
            pid=os.getpid(),
            node=self.identity.node,
            running=running,
            waiting=waiting,
            requests_in_flight=len(activity.live),
            uptime_seconds=time.monotonic() - activity.started_at,
            history=activity.history(),
            requests=activity.recent_requests(),
        )
        return Tally(state, self._ledger)

    def _on_cache_events(self, peer: Peer, events: list[CacheEvent]) -> None:
        connection = self.dispatcher.connections[peer]
        if isinstance(events[0], AllBlocksCleared):
            # The worker may be leaving, so take its counters now and not at the next scrape.
            record_worker_counters(self._ledger, [connection])
        if self._publisher:
            self._publisher.publish(peer, connection.report.groups, events)


def _prefill_first(connection: WorkerConnection) -> tuple[bool, int]:
    return connection.peer.role != "prefill", connection.peer.replica


def _describe_router(router: RouterState) -> dict[str, Any]:
    return {key: getattr(router, key) for key in ("replica", "pid", "node", "running", "waiting")}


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

"""All that a front needs of the router."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, generate_latest

from ..core.messages import AllBlocksCleared, CacheEvent, Peer
from ..core.settings import RouterSettings
from .dispatch.dispatcher import Dispatcher
from .dispatch.metrics import RequestMetrics
from .intake.defaults import ServedModel
from .intake.processor import InputProcessor
from .monitoring.collector import StateCollector
from .monitoring.kv_events import KVEventPublisher
from .placement.policy import PlacementPolicy


class RouterService:
    def __init__(
        self,
        model: ServedModel,
        settings: RouterSettings,
        on_health_change: Callable[[], Awaitable[None]],
    ) -> None:
        self._registry = CollectorRegistry()
        self.model = model
        self.processor = InputProcessor(model)
        self.tokenizer = self.processor.tokenizer
        self.metrics = RequestMetrics(self._registry, model.name)
        self.dispatcher = Dispatcher(
            PlacementPolicy(settings), self.tokenizer, self.metrics, on_health_change, settings
        )
        self._state = StateCollector(model.name, self.dispatcher, self.metrics.activity)
        self._registry.register(self._state)
        self._publisher = None
        if endpoint := settings.cache_events:
            self._publisher = KVEventPublisher(endpoint, model.name, settings.allow_no_key)
        self.dispatcher.registry.on_events.append(self._observe)

    async def status(self) -> dict[str, Any]:
        await self.refresh()
        links = sorted(
            self.dispatcher.connections.items(),
            key=lambda item: (item[0].role != "prefill", item[0].replica),
        )
        activity, problem = self.metrics.activity, self.dispatcher.problem
        running, waiting = activity.load()
        return {
            "model": self.model.name,
            "max_model_len": self.model.max_model_len,
            "healthy": problem is None,
            "problem": problem,
            "uptime_seconds": time.monotonic() - activity.started_at,
            "workers": [
                {"name": peer.name, "role": peer.role, "replica": peer.replica, "state": link.state}
                | msgspec.to_builtins(link.report)
                for peer, link in links
            ],
            "totals": {**activity.totals, "running": running, "waiting": waiting},
            "rates": activity.rates(),
            "history": activity.history(),
            "requests": activity.requests(),
        }

    async def render_metrics(self) -> bytes:
        await self.refresh()
        return generate_latest(self._registry)

    async def refresh(self) -> None:
        """Ask every worker for a new report."""
        await asyncio.gather(*(link.refresh() for link in self.dispatcher.connections.values()))

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()

    def _observe(self, peer: Peer, events: list[CacheEvent]) -> None:
        link = self.dispatcher.connections[peer]
        if isinstance(events[0], AllBlocksCleared):  # as when it goes, maybe before the next scrape
            self._state.ledger.note([link])
        if self._publisher:
            self._publisher.publish(peer, link.report.groups, events)

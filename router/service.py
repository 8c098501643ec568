"""All that a front needs of the router."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, generate_latest

from ..core.messages import CacheEvent, Cleared, Peer
from ..core.settings import RouterSettings
from .dispatch.dispatcher import Dispatcher
from .dispatch.metrics import RequestMetrics
from .intake.defaults import ServedModel
from .intake.processor import Intake
from .monitoring.collector import StateMetrics
from .monitoring.kv_events import EventPublisher
from .placement.policy import Placement


class Service:
    def __init__(
        self,
        model: ServedModel,
        settings: RouterSettings,
        on_health_change: Callable[[], Awaitable[None]],
    ) -> None:
        self._registry = CollectorRegistry()
        self.model = model
        self.intake = Intake(model)
        self.tokenizer = self.intake.tokenizer
        self.metrics = RequestMetrics(self._registry, model.name)
        self.dispatcher = Dispatcher(
            Placement(settings), self.tokenizer, self.metrics, on_health_change, settings
        )
        self._state = StateMetrics(model.name, self.dispatcher, self.metrics.activity)
        self._registry.register(self._state)
        self._publisher = None
        if endpoint := settings.cache_events:
            self._publisher = EventPublisher(endpoint, model.name, settings.allow_no_key)
        self.dispatcher.roster.on_events.append(self._observe)

    async def status(self) -> dict[str, Any]:
        await self.refresh()
        links = sorted(
            self.dispatcher.links.items(),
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

    async def metrics_page(self) -> bytes:
        await self.refresh()
        return generate_latest(self._registry)

    async def refresh(self) -> None:
        """Ask every worker for a new report."""
        await asyncio.gather(*(link.refresh() for link in self.dispatcher.links.values()))

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()

    def _observe(self, peer: Peer, events: list[CacheEvent]) -> None:
        link = self.dispatcher.links[peer]
        if isinstance(events[0], Cleared):  # as when it goes, maybe before the next scrape
            self._state.ledger.note([link])
        if self._publisher:
            self._publisher.publish(peer, link.report.groups, events)

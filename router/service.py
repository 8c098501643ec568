"""All that a front needs of the router."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, generate_latest

from ..core.settings import RouterSettings
from .dispatcher import Dispatcher
from .intake import Intake
from .metrics import RequestMetrics, WorkerMetrics
from .model import ServedModel
from .placement import Placement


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
        self.metrics = RequestMetrics(self._registry)
        self.dispatcher = Dispatcher(
            Placement(settings), self.tokenizer, self.metrics, on_health_change, settings
        )
        self._registry.register(WorkerMetrics(self.dispatcher.links))

    async def status(self) -> dict[str, Any]:
        await self._refresh()
        workers = [
            {"name": peer.name, "role": peer.role, "replica": peer.replica, "state": link.state}
            | msgspec.to_builtins(link.report)
            for peer, link in self.dispatcher.links.items()
        ]
        return {
            "model": self.model.name,
            "max_model_len": self.model.max_model_len,
            "healthy": self.dispatcher.problem is None,
            "workers": workers,
        }

    async def metrics_page(self) -> bytes:
        await self._refresh()
        return generate_latest(self._registry)

    def close(self) -> None:
        """Let go of what the dispatcher does not own."""

    async def _refresh(self) -> None:
        await asyncio.gather(*(link.refresh() for link in self.dispatcher.links.values()))

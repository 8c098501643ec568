"""The figures of all routers together, from which /status and /metrics are written."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from ..dispatch.activity import QUANTITIES, RATE_SECONDS, RECENT_REQUESTS


class RouterState(Struct, frozen=True):
    """One router's part of /status."""

    replica: int
    pid: int
    node: str
    running: int  # answers that have their first token
    waiting: int
    requests_in_flight: int
    uptime_seconds: float
    history: dict[str, list[int]]
    requests: list[dict[str, Any]]


@dataclass(frozen=True)
class Overview:
    """The routers that answered, and the counters of every router and worker so far."""

    routers: list[RouterState]
    counters: Counter[str]

    @property
    def running(self) -> int:
        return sum(router.running for router in self.routers)

    @property
    def waiting(self) -> int:
        return sum(router.waiting for router in self.routers)

    @property
    def requests_in_flight(self) -> int:
        return sum(router.requests_in_flight for router in self.routers)

    @property
    def uptime_seconds(self) -> float:
        return max(router.uptime_seconds for router in self.routers)

    @property
    def totals(self) -> dict[str, int]:
        return {quantity: int(self.counters[quantity]) for quantity in QUANTITIES}

    def history(self) -> dict[str, list[int]]:
        """Return each quantity's amount in each of the last whole seconds, oldest first."""
        history = {}
        for quantity in QUANTITIES:
            rows = [router.history[quantity] for router in self.routers]
            history[quantity] = [sum(amounts) for amounts in zip(*rows, strict=True)]
        return history

    def rates(self) -> dict[str, float]:
        """Return each quantity's mean per second, over the last `RATE_SECONDS`."""
        return {
            quantity: sum(amounts[-RATE_SECONDS:]) / RATE_SECONDS
            for quantity, amounts in self.history().items()
        }

    def recent_requests(self) -> list[dict[str, Any]]:
        requests = [request for router in self.routers for request in router.requests]
        return sorted(requests, key=lambda request: -request["started"])[:RECENT_REQUESTS]

"""The deployment's counters, kept by the process that counted them.

No source's counter ever decreases, so two ledgers merge by taking the larger of each figure.
Routers exchange their ledgers at every scrape. The totals therefore never fall, whichever router
answers, and whichever router or worker has ended since.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct


class Ledger(Struct):
    """Counters by source and name. A source is one life of a router or a worker."""

    sources: dict[str, dict[str, float]] = {}

    def record(self, source: str, counters: Mapping[str, float]) -> None:
        known = self.sources.setdefault(source, {})
        for name, value in counters.items():
            if value > known.get(name, 0):
                known[name] = value

    def merge(self, other: Ledger) -> None:
        for source, counters in other.sources.items():
            self.record(source, counters)

    def totals(self) -> Counter[str]:
        """Sum each counter over all sources. One that nobody has counted is 0."""
        totals: Counter[str] = Counter()
        for counters in self.sources.values():
            totals.update(counters)  # pyright: ignore[reportArgumentType, reportCallIssue]
        return totals

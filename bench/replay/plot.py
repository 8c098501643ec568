"""Draws a replay: hit rate over time, each worker's share of the work, and latency."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ...core.errors import ConfigError
from .simulator import ReplayResult, ReplaySummary


def check_plot_path(file: Path) -> None:
    """Before the replay, so that a slip does not waste it."""
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot: expected a .png, .svg or .pdf file, got {file}")
    if not file.parent.is_dir():
        raise ConfigError(f"--plot: there is no folder {file.parent}")


def plot_replay(file: Path, summary: ReplaySummary, outcomes: list[ReplayResult]) -> None:
    from matplotlib.figure import Figure  # slow to import

    arrivals, tokens, cached, waits = np.array(sorted(outcomes)).T
    figure = Figure((13, 4), layout="constrained")
    figure.suptitle(f"Simulated: {summary.requests:,} requests, policy {summary.policy}")
    hits, work, latency = (figure.add_subplot(1, 3, place) for place in (1, 2, 3))

    hits.plot(arrivals / 60, cached.cumsum() / tokens.cumsum(), label="so far")
    for rate, label, style in (
        (summary.pooled_lru_hit_rate, "one pooled LRU, overall", "--"),
        (summary.infinite_hit_rate, "infinite cache, overall", ":"),
    ):
        if rate is not None:
            hits.axhline(rate, color="grey", linestyle=style, label=label)
    hits.set(title=f"Hit rate {summary.hit_rate:.3f}", xlabel="minutes", ylim=(0, None))
    hits.legend(loc="lower right", frameon=False)

    first = 0
    for role in ("prefill", "decode"):
        loads = [n / 1e6 for name, n in summary.computed_tokens.items() if name.startswith(role)]
        if loads:
            width = 0.8 if len(summary.computed_tokens) < 100 else 1
            work.bar(range(first, first := first + len(loads)), loads, width, label=role)
    work.set(title=f"Imbalance {summary.imbalance:.2f}", xlabel="worker")
    work.set_ylabel("million prompt tokens computed")
    work.locator_params("x", integer=True)
    if summary.prefill_workers:
        work.legend(frameon=False)

    latency.ecdf(waits)
    latency.set(title="Modelled time to first token", xlabel="seconds", xscale="log")
    latency.set_ylabel("share of requests")
    try:
        figure.savefig(file)
    except OSError as error:
        raise ConfigError(f"--plot: {file}: {error.strerror}") from None

"""Plots a replay: hit rate over time, each worker's share of the work, and latency."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...core.plot_file import save_plot
from .summary import ReplayResult, ReplaySummary

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_replay(file: Path, summary: ReplaySummary, outcomes: list[ReplayResult]) -> None:
    from matplotlib.figure import Figure  # slow to import

    arrivals, prompt_tokens, cached_tokens, latencies, *_ = np.array(sorted(outcomes)).T
    figure = Figure((13, 4), layout="constrained")
    figure.suptitle(f"Simulated: {summary.requests:,} requests, policy {summary.policy}")
    hit_rates = cached_tokens.cumsum() / prompt_tokens.cumsum()
    _plot_hit_rate(figure.add_subplot(1, 3, 1), summary, arrivals / 60, hit_rates)
    _plot_work(figure.add_subplot(1, 3, 2), summary)
    axes = figure.add_subplot(1, 3, 3)
    axes.ecdf(latencies)
    axes.set(title="Modelled time to first token", xlabel="seconds", xscale="log")
    axes.set_ylabel("share of requests")
    save_plot(figure, file)


def _plot_hit_rate(
    axes: Axes, summary: ReplaySummary, minutes: np.ndarray, hit_rates: np.ndarray
) -> None:
    axes.plot(minutes, hit_rates, label="so far")
    for rate, label, style in (
        (summary.pooled_lru_hit_rate, "one pooled LRU, overall", "--"),
        (summary.infinite_hit_rate, "infinite cache, overall", ":"),
    ):
        if rate is not None:
            axes.axhline(rate, color="grey", linestyle=style, label=label)
    axes.set(title=f"Hit rate {summary.hit_rate:.3f}", xlabel="minutes", ylim=(0, None))
    axes.legend(loc="lower right", frameon=False)


def _plot_work(axes: Axes, summary: ReplaySummary) -> None:
    width = 0.8 if len(summary.computed_tokens) < 100 else 1
    first_bar = 0
    for role in ("prefill", "decode"):
        loads = [n / 1e6 for name, n in summary.computed_tokens.items() if name.startswith(role)]
        if loads:
            axes.bar(range(first_bar, first_bar + len(loads)), loads, width, label=role)
            first_bar += len(loads)
    axes.set(title=f"Imbalance {summary.imbalance:.2f}", xlabel="worker")
    axes.set_ylabel("million prompt tokens computed")
    axes.locator_params("x", integer=True)
    if summary.prefill_workers:
        axes.legend(frameon=False)

"""Plots each planned deployment's throughput against its latencies."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from ...core.plot_file import save_plot
from .capacity import CandidateDeployment, find_max_rate
from .search import RatedCandidate

_NUM_POINTS = 200
_MARGIN = 3  # The latency axes end at this multiple of the objective, or of the best's latency.


def plot_plan(file: Path, deployments: list[RatedCandidate]) -> None:
    from matplotlib.figure import Figure  # slow to import

    best = deployments[0].candidate
    figure = Figure((12, 4.5), layout="constrained")
    figure.suptitle(f"Modelled: {best.decode.estimate.cost.device.name}, 90th percentiles")
    panels = figure.subplots(1, 2, sharey=True)
    for entry in deployments:
        report = entry.report()
        label = f"prefill {report.prefill.describe()}, decode {report.decode.describe()}"
        rates, curves = _trace_curves(entry.candidate)
        chosen = (report.first_token_ms, report.per_token_ms)
        for axes, curve, milliseconds in zip(panels, curves, chosen, strict=True):
            (line,) = axes.plot(curve, rates, "-" if report.prefill.replicas else ":", label=label)
            axes.plot(milliseconds, entry.rate, "o", color=line.get_color())

    titles = ("ms to the first token", "ms per token")
    objectives = (best.traffic.first_token, best.traffic.per_token)
    reached = best.latencies(deployments[0].rate)
    for axes, title, objective, seconds in zip(panels, titles, objectives, reached, strict=True):
        axes.set(xlabel=title, xlim=(0, 1000 * _MARGIN * (objective or seconds)), ylim=(0, None))
        if objective:
            axes.axvline(1000 * objective, color="grey", linestyle="--")
    panels[0].set_ylabel("requests a second")
    panels[1].legend(frameon=False, fontsize="small", loc="lower right")
    save_plot(figure, file)


def _trace_curves(candidate: CandidateDeployment) -> tuple[np.ndarray, np.ndarray]:
    """Return rates up to a deployment's capacity, and both latencies at each, in milliseconds."""
    capacity = find_max_rate(lambda rate: max(candidate.latencies(rate)) < math.inf)
    rates = np.linspace(capacity / _NUM_POINTS, capacity, _NUM_POINTS)
    return rates, 1000 * np.array([candidate.latencies(float(rate)) for rate in rates]).T

"""Summarises the results of a load run, as numbers and as a plot."""

from __future__ import annotations

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
from msgspec import Struct

from ...core.plot_file import save_plot
from .generator import LoadResult

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


class Objectives(Struct, frozen=True):
    """Latency objectives, in milliseconds. A good request succeeds and meets all that are set."""

    first_token: float | None = None
    per_token: float | None = None  # a request's mean, over the tokens after the first

    def met_by(self, outcome: LoadResult) -> bool:
        if self.first_token is not None and _first_token_ms(outcome) > self.first_token:
            return False
        per_token = _per_token_ms(outcome)
        return self.per_token is None or per_token is None or per_token <= self.per_token


class LoadSummary(Struct):
    """The output of `kvspan bench serve --json`."""

    requests: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    tokens_per_piece: float  # if above 1, pieces hold several tokens, so gaps overstate latency
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]  # the gaps between pieces
    per_token_ms: dict[str, float]
    objectives: Objectives
    good_requests: int
    goodput: float  # good requests a second


def summarise(outcomes: list[LoadResult], objectives: Objectives) -> LoadSummary:
    succeeded = [outcome for outcome in outcomes if outcome.error is None]
    seconds = max((outcome.arrivals[-1] for outcome in succeeded), default=0.0)
    output_tokens = sum(outcome.output_tokens for outcome in succeeded)
    num_good = sum(map(objectives.met_by, succeeded))
    return LoadSummary(
        requests=len(outcomes),
        errors=dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
        seconds=seconds,
        prompt_tokens=sum(outcome.prompt_tokens for outcome in succeeded),
        cached_tokens=sum(outcome.cached_tokens for outcome in succeeded),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds if seconds else 0.0,
        tokens_per_piece=output_tokens
        / max(1, sum(len(outcome.arrivals) for outcome in succeeded)),
        first_token_ms=_percentiles([_first_token_ms(outcome) for outcome in succeeded]),
        inter_token_ms=_percentiles(_gaps_ms(succeeded)),
        per_token_ms=_percentiles([ms for ms in map(_per_token_ms, succeeded) if ms is not None]),
        objectives=objectives,
        good_requests=num_good,
        goodput=num_good / seconds if seconds else 0.0,
    )


def plot_load(file: Path, summary: LoadSummary, outcomes: list[LoadResult]) -> None:
    from matplotlib.figure import Figure  # slow to import

    succeeded = [outcome for outcome in outcomes if outcome.error is None]
    figure = Figure((13, 4), layout="constrained")
    rate = summary.output_tokens_per_second
    num_good = summary.good_requests
    figure.suptitle(f"{rate:,.0f} tokens/s; {num_good:,} of {summary.requests:,} requests good")
    series = (
        (
            "First token",
            [_first_token_ms(outcome) for outcome in succeeded],
            summary.objectives.first_token,
        ),
        ("Between tokens", _gaps_ms(succeeded), None),
    )
    for column, (title, values, limit) in enumerate(series, 1):
        axes = figure.add_subplot(1, 3, column, title=title, xlabel="ms", ylabel="share below")
        if values:
            axes.ecdf(values)
        if limit is not None:
            axes.axvline(limit, color="grey", linestyle="--")
    axes = figure.add_subplot(1, 3, 3, title="Requests", xlabel="seconds")
    rows = range(len(succeeded))
    sent = [outcome.sent for outcome in succeeded]
    first_piece = [outcome.arrivals[0] for outcome in succeeded]
    last_piece = [outcome.arrivals[-1] for outcome in succeeded]
    axes.hlines(rows, sent, first_piece, "C0", label="waiting")
    axes.hlines(rows, first_piece, last_piece, "C1", label="streaming")
    axes.legend(frameon=False, loc="lower right")
    save_plot(figure, file)


def _first_token_ms(outcome: LoadResult) -> float:
    return 1000 * (outcome.arrivals[0] - outcome.sent)


def _per_token_ms(outcome: LoadResult) -> float | None:
    if outcome.output_tokens <= 1:
        return None
    return 1000 * (outcome.arrivals[-1] - outcome.arrivals[0]) / (outcome.output_tokens - 1)


def _gaps_ms(outcomes: list[LoadResult]) -> list[float]:
    return [1000 * (b - a) for outcome in outcomes for a, b in itertools.pairwise(outcome.arrivals)]


def _percentiles(values: list[float]) -> dict[str, float]:
    """Return percentiles by nearest rank, so that each is a value that occurred."""
    if not values:
        return {}
    percentiles = np.percentile(values, list(_PERCENTILES.values()), method="inverted_cdf")
    return dict(zip(_PERCENTILES, percentiles.tolist(), strict=True))

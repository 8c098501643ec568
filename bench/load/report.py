"""What a load's outcomes add up to, as numbers and as a picture."""

from __future__ import annotations

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
from msgspec import Struct

from .generator import LoadResult

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


class Objectives(Struct, frozen=True):
    """In milliseconds. A request is good if it succeeded and met all that are set."""

    first_token: float | None = None
    per_token: float | None = None  # its mean, after the first

    def met_by(self, outcome: LoadResult) -> bool:
        limits = (self.first_token, _first_token(outcome)), (self.per_token, _per_token(outcome))
        return all(limit is None or value is None or value <= limit for limit, value in limits)


class LoadSummary(Struct):
    requests: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    tokens_per_piece: float  # above 1, the server merged tokens, and gaps overstate their times
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]  # the gaps between pieces
    per_token_ms: dict[str, float]
    objectives: Objectives
    good_requests: int
    goodput: float  # good requests a second


def summarise(outcomes: list[LoadResult], objectives: Objectives) -> LoadSummary:
    whole = [outcome for outcome in outcomes if outcome.error is None]
    seconds = max((outcome.arrivals[-1] for outcome in whole), default=0.0)
    tokens, good = sum(o.output_tokens for o in whole), sum(map(objectives.met_by, whole))
    return LoadSummary(
        requests=len(outcomes),
        errors=dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
        seconds=seconds,
        prompt_tokens=sum(outcome.prompt_tokens for outcome in whole),
        cached_tokens=sum(outcome.cached_tokens for outcome in whole),
        output_tokens=tokens,
        output_tokens_per_second=tokens / seconds if seconds else 0.0,
        tokens_per_piece=tokens / max(1, sum(len(outcome.arrivals) for outcome in whole)),
        first_token_ms=_percentiles([_first_token(outcome) for outcome in whole]),
        inter_token_ms=_percentiles(_gaps(whole)),
        per_token_ms=_percentiles([ms for ms in map(_per_token, whole) if ms is not None]),
        objectives=objectives,
        good_requests=good,
        goodput=good / seconds if seconds else 0.0,
    )


def plot_load(file: Path, summary: LoadSummary, outcomes: list[LoadResult]) -> None:
    from matplotlib.figure import Figure  # slow to import

    whole = [outcome for outcome in outcomes if outcome.error is None]
    figure = Figure((13, 4), layout="constrained")
    rate, good = summary.output_tokens_per_second, summary.good_requests
    figure.suptitle(f"{rate:,.0f} tokens/s; {good:,} of {summary.requests:,} requests good")
    series = (
        ("First token", [_first_token(o) for o in whole], summary.objectives.first_token),
        ("Between tokens", _gaps(whole), None),
    )
    for place, (title, values, limit) in enumerate(series, 1):
        axes = figure.add_subplot(1, 3, place, title=title, xlabel="ms", ylabel="share below")
        if values:
            axes.ecdf(values)
        if limit is not None:
            axes.axvline(limit, color="grey", linestyle="--")
    lives = figure.add_subplot(1, 3, 3, title="Requests", xlabel="seconds")
    times = [(o.sent, o.arrivals[0], o.arrivals[-1]) for o in whole]
    for part, label in enumerate(("waiting", "streaming")):
        starts, stops = ([own[part + end] for own in times] for end in (0, 1))
        lives.hlines(range(len(times)), starts, stops, f"C{part}", label=label)
    lives.legend(frameon=False, loc="lower right")
    figure.savefig(file)


def _first_token(outcome: LoadResult) -> float:
    return 1000 * (outcome.arrivals[0] - outcome.sent)


def _per_token(outcome: LoadResult) -> float | None:
    later = outcome.output_tokens - 1
    return 1000 * (outcome.arrivals[-1] - outcome.arrivals[0]) / later if later > 0 else None


def _gaps(outcomes: list[LoadResult]) -> list[float]:
    return [1000 * (b - a) for o in outcomes for a, b in itertools.pairwise(o.arrivals)]


def _percentiles(values: list[float]) -> dict[str, float]:
    """By nearest rank, so each is a value that occurred."""
    if not values:
        return {}
    found = np.percentile(values, list(_PERCENTILES.values()), method="inverted_cdf")
    return dict(zip(_PERCENTILES, found.tolist(), strict=True))

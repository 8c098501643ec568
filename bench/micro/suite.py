"""Runs the micro-benchmarks, each in a fresh process, and print their figures."""

from __future__ import annotations

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table

from ...core.errors import ConfigError

# Each is a module in this package, with `measure(model) -> list[Figure]`.
BENCHMARKS = (
    "decode",
    "hybrid",
    "scale",
    "speculation",
    "host",
    "routers",
    "span",
    "producer",
    "layouts",
    "reuse",
    "store",
    "placement",
    "service",
    "prediction",
)
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Figure:
    """A measurement and its baseline. Lower is better for both, unless it is a prediction."""

    what: str
    value: float
    baseline: str
    baseline_value: float
    unit: str = "ms"
    at_most: float | None = None  # the target for value / baseline
    within: float | None = None  # for a prediction: the most by which that ratio may differ from 1

    def row(self) -> tuple[str, ...]:
        ratio = self.value / self.baseline_value
        target = ""
        if self.at_most:
            target = f"{self.at_most:.3g}x {'met' if ratio <= self.at_most else 'MISSED'}"
        if self.within:
            target = f"±{self.within:.0%} {'met' if abs(ratio - 1) <= self.within else 'MISSED'}"
        value = self._format(self.value)
        baseline_value = self._format(self.baseline_value)
        return self.what, value, self.baseline, baseline_value, f"{ratio:.3g}x", target

    def _format(self, number: float) -> str:
        digits = f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
        return f"{digits} {self.unit}"


def run_suite(names: list[str], questions: Path | None = None) -> None:
    for name in names:
        if name not in BENCHMARKS:
            raise ConfigError(f"--only: expected one of {', '.join(BENCHMARKS)}, got {name!r}")
    console = Console(highlight=False)
    for name in names or BENCHMARKS:
        with (
            console.status(name),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            figures = pool.submit(_measure, name, questions).result()
        table = Table(name, "kvspan", "baseline", "", "ratio", "at most", box=None, pad_edge=False)
        for figure in figures:
            table.add_row(*figure.row())
        console.print(table, "")


def _measure(name: str, questions: Path | None) -> list[Figure]:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    extra_arguments = [questions] if name == "speculation" else []
    return importlib.import_module(f".{name}", __package__).measure(SMALL_MODEL, *extra_arguments)

"""Compares what `kvspan replay` predicts, from a measured profile, with a real deployment.

The profile is fitted to one engine's steps and to lone requests. It never sees the three loads.
Its timings take turns with the loads, so that a machine whose speed drifts affects both alike.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import statistics
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from msgspec import structs

from ...core.errors import DeploymentError
from ...core.process import count_usable_cores
from ...core.settings import parse_settings
from ...engine.cost.fit import TimedStep, fit_core_scaling
from ...engine.cost.profiles import DeviceProfile
from ...engine.cost.work import ModelWork
from ...engine.cost.worker import WorkerEstimator
from ...kernels.c.ops import COps
from ...models.loading.source import open_model
from ...models.loading.survey import survey_model
from ..gpu.cases import CaseSizes
from ..gpu.kernels import Roofline
from ..gpu.profile import build_profile
from ..harness import EngineHarness
from ..load import generator, report
from ..replay.scenario import Scenario
from ..replay.simulator import ReplaySimulator
from ..replay.summary import ReplaySummary
from ..replay.trace import RawRecord, make_trace
from .served import served_over_http
from .suite import Figure

_PROMPT_TOKENS = 128
_OUTPUT_TOKENS = 48
_SHARES_OF_CAPACITY = (0.2, 0.4, 0.6)
_LOAD_SECONDS = 25
_TOLERANCE = 0.25
_LONE_PROMPT_TOKENS = 8
_TIMED_STEPS = 12
# The steps to time, as (work, size, context).
_ON_ALL_CORES = (
    ("decode", 1, 32),
    ("decode", 2, 160),
    ("decode", 4, 512),
    ("decode", 8, 160),
    ("prompt", _LONE_PROMPT_TOKENS, 0),
    ("prompt", 64, 0),
    ("prompt", 256, 0),
)
_ON_HALF_THE_CORES = (("decode", 1, 160), ("decode", 4, 160), ("prompt", 96, 0))


def measure(model: str) -> list[Figure]:
    profiler = _Profiler(model)
    with served_over_http(model) as url:
        endpoint = generator.OpenAIEndpoint(url)
        # Each worker compiles its kernels, and measures its speed for the router.
        _send(endpoint, generator.synthetic_requests(6, _PROMPT_TOKENS, 8, rate=None, seed=0))
        profiler.time_round(endpoint)
        burst = [(0.0, _PROMPT_TOKENS, _OUTPUT_TOKENS)] * 32
        capacity = len(burst) / _replay(model, profiler.build(), burst).seconds
        loads = {}
        for seed, share in enumerate(_SHARES_OF_CAPACITY, 1):
            rate = share * capacity
            count = max(8, round(rate * _LOAD_SECONDS))
            requests = generator.synthetic_requests(
                count, _PROMPT_TOKENS, _OUTPUT_TOKENS, rate, seed
            )
            # A few random arrivals can have quite another mean rate, so stretch them to this one.
            stretch = count / rate / (requests[-1].due or 1)
            stretched = [replace(each, due=stretch * (each.due or 0)) for each in requests]
            loads[rate] = _send(endpoint, stretched)
            profiler.time_round(endpoint)

    device = profiler.build()
    figures = []
    for rate, results in loads.items():
        rows = [(result.sent, result.prompt_tokens, result.output_tokens) for result in results]
        real = report.summarise(results, report.Objectives())
        figures += _compare(f"{rate:.2f} requests/s", _replay(model, device, rows), real)
    return figures


class _Profiler:
    """Times an engine's steps, and lone requests through a deployment, round by round."""

    def __init__(self, model: str) -> None:
        source = open_model(model)
        self._cores = count_usable_cores()
        self._ops = COps(getattr(torch, source.dtype))
        self._roofline = Roofline.measure(self._ops, CaseSizes(hidden_size=512), repeats=1)
        self._engine = EngineHarness(source, self._ops)
        self._work = ModelWork(source.spec, source.raw_config, source.dtype)
        self._seeds = itertools.count(100)
        self._timings: dict[tuple[bool, TimedStep], list[float]] = defaultdict(list)
        self._request_overheads: list[float] = []
        self._step_overheads: list[float] = []

    def time_round(self, endpoint: generator.OpenAIEndpoint) -> None:
        with _occupy_cores(self._cores // 2):
            self._ops.num_threads = max(1, self._cores // 2)
            for step in _ON_HALF_THE_CORES:
                self._time(*step, is_shared=True)
        self._ops.num_threads = self._cores
        for step in _ON_ALL_CORES:
            self._time(*step)
        for _ in range(2):
            self._time_router(endpoint)

    def build(self) -> DeviceProfile:
        """Fit a profile to the medians of the rounds so far."""
        steps: dict[bool, list[TimedStep]] = {False: [], True: []}
        for (is_shared, step), times in self._timings.items():
            steps[is_shared].append(step._replace(seconds=statistics.median(times)))
        roofline = self._roofline
        device = build_profile(
            self._ops, roofline.bytes_per_second, roofline.flops_per_second, steps[False]
        )
        return structs.replace(
            fit_core_scaling(device, steps[True], num_busy=2),
            router_request_seconds=max(0.0, statistics.median(self._request_overheads)),
            router_step_seconds=max(0.0, statistics.median(self._step_overheads)),
        )

    def _time(self, work: str, size: int, context: int, is_shared: bool = False) -> float:
        if work == "decode":
            step = TimedStep(self._work, "decode", size, seconds=0, context=context)
            milliseconds = self._engine.time_step(size, context, _TIMED_STEPS + size)
        else:
            step = TimedStep(self._work, "prompt", size, seconds=0)
            milliseconds = self._engine.time_prefill(size)
        self._timings[is_shared, step].append(milliseconds / 1000)
        return milliseconds / 1000

    def _time_router(self, endpoint: generator.OpenAIEndpoint) -> None:
        """Record how much longer a lone request takes through the router than in the engine."""
        requests = generator.synthetic_requests(
            1, _LONE_PROMPT_TOKENS, 2 * _TIMED_STEPS, rate=None, seed=next(self._seeds)
        )
        lone = report.summarise(_send(endpoint, requests), report.Objectives())
        prompt_seconds = self._time("prompt", _LONE_PROMPT_TOKENS, 0)
        self._request_overheads.append(lone.first_token_ms["p50"] / 1000 - prompt_seconds)
        self._step_overheads.append(lone.per_token_ms["p50"] / 1000 - self._time("decode", 1, 32))


@contextlib.contextmanager
def _occupy_cores(num_cores: int) -> Iterator[None]:
    """Keep some cores busy with matmuls, as the other role's worker would."""
    is_over = threading.Event()
    matrix = torch.randn(768, 768)

    def multiply() -> None:
        torch.set_num_threads(max(1, num_cores))
        while not is_over.is_set():
            torch.mm(matrix, matrix)

    thread = threading.Thread(target=multiply)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _send(
    endpoint: generator.OpenAIEndpoint, requests: list[generator.LoadRequest]
) -> list[generator.LoadResult]:
    results = asyncio.run(generator.run_load(endpoint, requests, None, on_finish=lambda: None))
    for result in results:
        if result.error:
            raise DeploymentError(f"a request failed: {result.error}")
    return results


def _replay(
    model: str, device: DeviceProfile, rows: Sequence[tuple[float, int, int]]
) -> ReplaySummary:
    """Replay requests, each (arrival, prompt tokens, output tokens), on the default deployment."""
    names = ("timestamp", "input_length", "output_length")
    records: list[RawRecord] = [("", list(zip(names, row, strict=True))) for row in rows]
    settings = parse_settings({"model": model})
    scenario = Scenario.of(settings, WorkerEstimator(survey_model(model, "auto"), device))
    return ReplaySimulator(make_trace(records, settings.decode.block_size, "s"), scenario).run()


def _compare(load: str, predicted: ReplaySummary, real: report.LoadSummary) -> list[Figure]:
    medians = {
        "first token": (predicted.first_token_seconds, real.first_token_ms),
        "per token": (predicted.per_token_seconds, real.per_token_ms),
    }
    throughput = Figure(
        what=f"{load}: predicted output",
        value=predicted.output_tokens_per_second,
        baseline="measured",
        baseline_value=real.output_tokens_per_second,
        unit="tokens/s",
        within=_TOLERANCE,
    )
    return [throughput] + [
        Figure(f"  {name}, median", 1000 * ours["p50"], "measured", ms["p50"], within=_TOLERANCE)
        for name, (ours, ms) in medians.items()
    ]

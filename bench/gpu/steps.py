"""`kvspan bench engine`: the real engine's steps on random weights, timed or only counted."""

from __future__ import annotations

import asyncio
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import psutil
import torch
from msgspec import Struct
from torch.profiler import ProfilerActivity, profile

from ...core.errors import ConfigError
from ...core.setting_types import MAX_CACHE_SIZE, MiB
from ...engine.cost.fit import TimedStep
from ...engine.cost.profiles import DeviceProfile
from ...engine.cost.work import ModelWork
from ...engine.executor.executor import Executor
from ...engine.executor.rank import Rank
from ...engine.sizing import requests_that_fit
from ...engine.step import CopyPages, SamplerOutput, SchedulerOutput
from ...kernels.interface import LaunchCounts, Ops
from ...models.loading.source import ModelSource, open_model
from ...models.spec.blocks import Experts
from ...models.spec.model import LayerSpec
from ..harness import EngineHarness
from .cases import CaseSizes
from .floors import StepFloors
from .kernels import Roofline
from .profile import build_profile

_NUM_SLOWEST = 6
_COUNTED_STEPS = 8  # Enough for the whole batch to be decoding, in a graph that exists already.
_TIMED_STEPS = 48
_TIMED_PROMPTS = 3


@dataclass(frozen=True)
class Workloads:
    """The steps to measure. Those that do not fit the model or its cache are left out."""

    batch_sizes: Sequence[int] = (1, 16, 64, 256)
    context: int = 1024  # of each request in a decode step
    prompt_lens: Sequence[int] = (256, 4096, 8192)


class StepResult(Struct, omit_defaults=True, kw_only=True):
    """One decode step, or all the passes of one prompt. docs/cuda.md describes the fields."""

    work: Literal["decode", "prompt"]
    size: int
    ms: float | None = None
    floor_ms: float | None = None
    launches: int
    graphs: int
    passes: int
    kernel_launches: dict[str, int]
    slowest_kernels_ms: dict[str, float] | None = None


class EngineReport(Struct, omit_defaults=True, kw_only=True):
    """The output of `kvspan bench engine --json`."""

    model: str
    device: str
    dtype: str
    layers: int
    tp: int
    start_seconds: float | None = None
    bytes_per_second: float | None = None
    flops_per_second: float | None = None
    steps: list[StepResult]
    profile: DeviceProfile | None = None  # for `kvspan plan` and `kvspan replay`


def open_random_model(name: str, num_layers: int | None = None) -> ModelSource:
    """Open a config with random weights, cut to its first `num_layers` layers."""
    source = open_model(name, weights="random")
    return replace(source, spec=replace(source.spec, layers=source.spec.layers[:num_layers]))


def measure_engine(
    source: ModelSource, ops: Ops, workloads: Workloads, tp: int = 1
) -> EngineReport:
    """Run each workload through one worker. On the meta device, only rank 0's launches count."""
    is_timed = ops.device.type != "meta"
    on_gpu = ops.device.type == "cuda"
    assert tp == 1 or not is_timed
    report = EngineReport(
        model=source.name,
        device=torch.cuda.get_device_name(ops.device) if on_gpu else ops.device.type,
        dtype=source.dtype,
        layers=len(source.spec.layers),
        tp=tp,
        steps=[],
    )
    floors = None
    if is_timed:
        sizes = CaseSizes() if on_gpu else CaseSizes(hidden_size=512)
        roofline = Roofline.measure(ops, sizes, repeats=10 if on_gpu else 1)
        report.bytes_per_second = roofline.bytes_per_second
        report.flops_per_second = roofline.flops_per_second
        floors = StepFloors(source, roofline)
        # A GPU raises an error when it is full, but the host would swap, or kill the process.
        if not on_gpu and floors.total_weight_bytes > psutil.virtual_memory().available:
            raise _too_large(source)
    began = time.perf_counter()
    engine = _start_engine(source, ops, workloads, tp)
    if is_timed:
        report.start_seconds = time.perf_counter() - began
    try:
        report.steps += _measure_decode(engine, workloads, floors)
        report.steps += _measure_prompts(engine, workloads, floors)
    finally:
        engine.close()
        engine.worker.executor.rank.close()
    if report.bytes_per_second and report.flops_per_second and report.steps:
        model = ModelWork(source.spec, source.raw_config, source.dtype)
        step_tokens = engine.worker.config.max_batch_tokens
        timed = [
            TimedStep(model, step.work, step.size, step.ms / 1000, workloads.context, step_tokens)
            for step in report.steps
            if step.ms
        ]
        report.profile = build_profile(ops, report.bytes_per_second, report.flops_per_second, timed)
    return report


class _CountingExecutor(Executor):
    """Drives rank 0 alone, and counts the launches of each pass while `passes` is a list."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._world_size = 1
        self.passes: list[tuple[SchedulerOutput, LaunchCounts]] | None = None

    def execute(
        self, step: SchedulerOutput | CopyPages
    ) -> asyncio.Future[list[SamplerOutput | None]]:
        if self.passes is None or not isinstance(step, SchedulerOutput):
            return super().execute(step)
        counts = LaunchCounts()
        self.passes.append((step, counts))
        self.rank.device_queue.submit(self.rank.ops.count_launches, counts)
        job = super().execute(step)
        self.rank.device_queue.submit(self.rank.ops.count_launches, None)
        return job


class _CountingHarness(EngineHarness):
    executor_type = _CountingExecutor
    temperature = 1.0  # Greedy requests would soon repeat one token, and choose the same experts.

    def count(self, job: Callable[[], Any]) -> list[tuple[SchedulerOutput, LaunchCounts]]:
        """Run a job, and return each of its passes with what it launched."""
        executor = self.worker.executor
        assert isinstance(executor, _CountingExecutor)
        passes = executor.passes = []
        job()
        executor.passes = None
        return passes

    def fits(self, num_requests: int, length: int) -> bool:
        config = self.worker.config
        cache_size = self.worker.executor.rank.cache_size
        room = requests_that_fit(config.groups, cache_size, length, config.max_batch_tokens)
        return length < config.max_model_len and num_requests <= min(room, config.max_running)


def _start_engine(source: ModelSource, ops: Ops, workloads: Workloads, tp: int) -> _CountingHarness:
    """Start a worker with the default settings, but for no longer requests than it will get."""
    longest = 1 + max([workloads.context + _TIMED_STEPS, *workloads.prompt_lens])
    spec = replace(source.spec, max_positions=min(source.spec.max_positions, longest))
    cache_size = "auto"
    if ops.device.type == "meta":
        cache_size = _size_ample_cache(source, workloads)
        spec = replace(spec, layers=tuple(map(_repeat_first_expert, spec.layers)))
    try:
        return _CountingHarness(
            replace(source, spec=spec),
            ops,
            max_model_len=None,
            decode={"tp": tp, "cache_size": cache_size},
        )
    except torch.OutOfMemoryError:
        raise _too_large(source) from None


def _too_large(source: ModelSource) -> ConfigError:
    return ConfigError(
        f"{source.name}: its {len(source.spec.layers)} layers do not fit this device's memory; "
        "measure some of them with --layers, or count their launches with --count"
    )


def _size_ample_cache(source: ModelSource, workloads: Workloads) -> int:
    """Return twice the cache that the workloads need. A larger pool would only be slower."""
    num_requests = max(workloads.batch_sizes)
    num_tokens = max(num_requests * (workloads.context + _TIMED_STEPS), *workloads.prompt_lens)
    needed = sum(
        spec.row_bytes * (num_requests if spec.reach == "recurrent" else num_tokens)
        for layer in source.caches
        for spec in layer
    )
    return min(2 * needed + 64 * MiB, MAX_CACHE_SIZE)


def _repeat_first_expert(layer: LayerSpec) -> LayerSpec:
    """Make a layer's experts all the same, which is faster to load and launches the same."""
    block = layer.feed_forward.block
    if not isinstance(block, Experts):
        return layer
    block = replace(block, experts=block.experts[:1] * len(block.experts))
    return replace(layer, feed_forward=replace(layer.feed_forward, block=block))


def _measure_decode(
    engine: _CountingHarness, workloads: Workloads, floors: StepFloors | None
) -> Iterator[StepResult]:
    context = workloads.context

    def measure(batch_size: int) -> StepResult:
        def run() -> None:
            engine.run_batch(batch_size, context, max_tokens=_COUNTED_STEPS, prefill=False)

        engine.fill_cache()
        passes = engine.count(run)
        _, counts = max(reversed(passes), key=lambda entry: len(entry[0].req_slots))
        result = _summarise("decode", batch_size, [counts])
        if floors:
            result.floor_ms = floors.decode_ms(batch_size, context)
            engine.fill_cache()
            result.ms = engine.time_step(batch_size, context, _TIMED_STEPS)
            engine.fill_cache()
            result.slowest_kernels_ms = _find_slowest_kernels(run, num_steps=len(passes))
        return result

    for batch_size in workloads.batch_sizes:
        if engine.fits(batch_size, context + _TIMED_STEPS):
            yield measure(batch_size)


def _measure_prompts(
    engine: _CountingHarness, workloads: Workloads, floors: StepFloors | None
) -> Iterator[StepResult]:
    def measure(num_tokens: int) -> StepResult:
        def run() -> float:
            return engine.time_prefill(num_tokens)

        run()  # Libraries plan and tune at a shape's first use.
        result = _summarise("prompt", num_tokens, [counts for _, counts in engine.count(run)])
        if floors:
            result.floor_ms = floors.prompt_ms(num_tokens)
            result.ms = statistics.median(run() for _ in range(_TIMED_PROMPTS))
            result.slowest_kernels_ms = _find_slowest_kernels(run, num_steps=1)
        return result

    for num_tokens in workloads.prompt_lens:
        if engine.fits(1, num_tokens):
            yield measure(num_tokens)


def _summarise(
    work: Literal["decode", "prompt"], size: int, passes: list[LaunchCounts]
) -> StepResult:
    kernels = sum((counts.kernels for counts in passes), Counter[str]())
    return StepResult(
        work=work,
        size=size,
        launches=kernels.total(),
        graphs=sum(counts.graphs for counts in passes),
        passes=len(passes),
        kernel_launches=dict(kernels.most_common()),
    )


def _find_slowest_kernels(job: Callable[[], Any], num_steps: int) -> dict[str, float] | None:
    """Profile a job on the GPU, and return the kernels with the most milliseconds in a step."""
    if ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return None
    with (
        warnings.catch_warnings(action="ignore"),
        profile(activities=[ProfilerActivity.CUDA]) as run,
    ):
        job()
    times = {row.key: row.self_device_time_total / 1000 / num_steps for row in run.key_averages()}
    slowest = sorted(times, key=times.__getitem__, reverse=True)[:_NUM_SLOWEST]
    return {name: times[name] for name in slowest if times[name]}


def format_report(report: EngineReport) -> str:
    """Lay out a report as a table. Under each row are its slowest or its most frequent kernels."""
    lines = [
        f"{report.model}: {report.layers} layers, {report.dtype}, tp {report.tp}, {report.device}"
    ]
    if report.bytes_per_second and report.flops_per_second:
        lines.append(
            f"Started in {report.start_seconds:.0f} s. torch copies at "
            f"{report.bytes_per_second / 1e9:,.0f} GB/s, and multiplies at "
            f"{report.flops_per_second / 1e12:,.2f} TFLOPS."
        )
    time_headers = f"{'ms':>10}{'floor':>10}" if report.bytes_per_second else ""
    lines.append(f"\n{'Work':<18}{time_headers}{'launches':>10}{'graphs':>8}{'passes':>8}")
    for step in report.steps:
        work = f"decode, batch {step.size}" if step.work == "decode" else f"prompt of {step.size:,}"
        times = "" if step.ms is None else f"{step.ms:10.2f}{step.floor_ms:10.2f}"
        lines.append(f"{work:<18}{times}{step.launches:10}{step.graphs:8}{step.passes:8}")
        if step.slowest_kernels_ms:
            kernels = [f"{name[:40]} {ms:.2f} ms" for name, ms in step.slowest_kernels_ms.items()]
        else:
            kernels = [f"{name} {count}" for name, count in step.kernel_launches.items()]
        if kernels:
            lines.append("    " + ", ".join(kernels[:_NUM_SLOWEST]))
    return "\n".join(lines)

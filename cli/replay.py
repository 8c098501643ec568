"""`kvspan replay`, which simulates placement, scheduling and prefix caching on a trace."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from ..bench.replay.time_units import TimeUnit
from ..core.errors import ConfigError
from ..core.plot_file import check_plot_path
from ..core.process import block_torch_import
from ..core.setting_types import GiB, parse_size
from .cost_options import (
    FirstTokenMs,
    Gpu,
    PerTokenMs,
    ProfileFile,
    check_positive,
    cost_option,
    read_settings,
)
from .output import format_size, key_value_table, plain_console, print_json, progress_bar

if TYPE_CHECKING:
    from ..bench.replay.summary import ReplaySummary

_MAX_WORKERS = 1000

TraceTimeUnit = Annotated[
    TimeUnit | None,
    Option(help="The unit of the trace's timestamps. Default: ms, or s for BurstGPT."),
]


def _model_option(help: str, **limits: Any) -> Any:
    """Return an option that --help lists among those that go with --model."""
    return Option(help=help, rich_help_panel="With a model", **limits)


def replay(
    trace: Annotated[
        Path, typer.Argument(help="A trace: Mooncake's JSON lines, or Azure's or BurstGPT's CSV.")
    ],
    workers: Annotated[
        int | None,
        Option(min=1, max=_MAX_WORKERS, help="The number of decode workers.", show_default="16"),
    ] = None,
    cache_tokens: Annotated[
        int | None,
        Option(min=1, max=1 << 28, help="Each worker's cache, in tokens.", show_default="320000"),
    ] = None,
    policy: Annotated[
        Literal["prefix", "least_loaded", "round_robin", "attention_only"] | None,
        Option(
            help="The placement policy. attention_only is prefix, but ignores saved states.",
            show_default="prefix",
        ),
    ] = None,
    prompt_speed: Annotated[
        float, Option(help="Each worker's prefill speed, in tokens per second.")
    ] = 10_000,
    block_tokens: Annotated[
        int | None,
        Option(min=1, max=1 << 20, help="Tokens per hash id in the trace. Default: inferred."),
    ] = None,
    time_unit: TraceTimeUnit = None,
    speed: Annotated[float, Option(help="Play the trace this many times faster.")] = 1,
    swing: Annotated[
        float | None,
        Option(help="Play the trace as one day, whose highest rate is this many times its lowest."),
    ] = None,
    routers: Annotated[
        int | None, Option(min=1, max=64, help="The number of routers.", show_default="1")
    ] = None,
    first_token_ms: FirstTokenMs = None,
    per_token_ms: PerTokenMs = None,
    plot: Annotated[Path | None, Option(help="Write a plot to this .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    model: Annotated[
        str | None, _model_option("A config.json, a model folder or a hub name.")
    ] = None,
    cache_size: Annotated[
        str | None, _model_option("Each worker's cache, in bytes, instead of --cache-tokens.")
    ] = None,
    host_cache_size: Annotated[
        str | None, _model_option("Each worker's cache in host memory, in bytes.")
    ] = None,
    prefill_workers: Annotated[
        int | None,
        _model_option("Prefill workers, in addition to --workers.", min=0, max=_MAX_WORKERS),
    ] = None,
    disaggregate: Annotated[
        Literal["auto", "always"] | None,
        _model_option("The value of router.disaggregate.", show_default="auto"),
    ] = None,
    checkpoint_interval: Annotated[
        int | None, _model_option("Tokens between saved states, or 0 for no periodic ones.", min=0)
    ] = None,
    link: Annotated[
        str | None,
        Option(
            help="The network bandwidth, in bits (100Gb/s) or bytes (12.5GB/s).",
            show_default="100Gb/s, or the device's",
        ),
    ] = None,
    store_size: Annotated[
        str | None, Option(help="The size of a store that all workers share, in bytes.")
    ] = None,
    store_speed: Annotated[
        str | None, Option(help="Each worker's speed of reading the store.", show_default="2GB/s")
    ] = None,
    pulls: Annotated[
        bool, Option(help="Whether workers pull cached prefixes from each other.")
    ] = True,
    answer_speed: Annotated[
        float, _model_option("Each request's decode speed, in tokens per second.")
    ] = 50,
    gpu: Gpu = None,
    profile: ProfileFile = None,
    deployment: Annotated[
        Path | None, cost_option("A deployment's YAML, for its model, replicas and layouts.")
    ] = None,
    tp: Annotated[int | None, cost_option("Every worker's tensor-parallel size.", min=1)] = None,
    pp: Annotated[int | None, cost_option("Every worker's pipeline-parallel size.", min=1)] = None,
    load_seconds: Annotated[
        float, cost_option("How long a worker that the autoscaler adds takes to start.")
    ] = 60,
) -> None:
    """Simulate a trace on the real placement, scheduler and cache: hit rate, latency, goodput."""
    block_torch_import()
    from ..bench.replay.autoscale import SimulatedAutoscaler
    from ..bench.replay.plot import plot_replay
    from ..bench.replay.scenario import Scenario
    from ..bench.replay.simulator import ReplaySimulator
    from ..bench.replay.trace import read_trace
    from ..engine.cost.profiles import choose_profile
    from ..engine.cost.worker import WorkerEstimator
    from ..engine.sizing import parse_link
    from ..models.loading.survey import survey_model

    device = choose_profile(gpu, profile)
    if cache_size and cache_tokens:
        raise ConfigError("give --cache-size or --cache-tokens, not both")
    if not device and (deployment or tp or pp):
        raise ConfigError("--deployment, --tp and --pp need a --gpu or a --profile")
    if not (model or deployment) and (cache_size or host_cache_size or prefill_workers or device):
        raise ConfigError(
            "--cache-size, --host-cache-size, --prefill-workers, --gpu and --profile need a --model"
        )
    check_positive("--speed", speed)
    check_positive("--load-seconds", load_seconds)
    if swing is not None and not 1 <= swing <= 1000:
        raise ConfigError(f"--swing: expected from 1 to 1000, got {swing:g}")
    check_positive("--first-token-ms", first_token_ms)
    check_positive("--per-token-ms", per_token_ms)
    if plot:
        plot = plot.expanduser()
        check_plot_path(plot)
    given = {
        "cache_tokens": cache_tokens,
        "cache_size": _parse_size_option("--cache-size", cache_size) if cache_size else None,
        "host_cache_size": _parse_size_option("--host-cache-size", host_cache_size or "0"),
        "store_size": _parse_store_size(store_size),
        "store_speed": None if store_speed is None else parse_link(store_speed, "--store-speed"),
        "workers": workers,
        "routers": routers,
        "prefill_workers": prefill_workers,
        "policy": policy,
        "disaggregate": disaggregate,
        "pulls": pulls,
        "checkpoint_interval": checkpoint_interval,
        "prompt_speed": _validate_speed("--prompt-speed", prompt_speed),
        "answer_speed": _validate_speed("--answer-speed", answer_speed),
        "link": None if link is None else parse_link(link),
        "first_token_ms": first_token_ms,
        "per_token_ms": per_token_ms,
    }
    if device:
        options = {
            "model": model,
            "prefill": {"replicas": prefill_workers, "tp": tp, "pp": pp},
            "decode": {"replicas": workers, "tp": tp, "pp": pp},
        }
        if not deployment:
            options["dtype"] = "bfloat16"
            options["prefill"]["replicas"] = prefill_workers or 0
            options["decode"]["replicas"] = workers or Scenario.workers
        settings = read_settings(deployment, options)
        estimator = WorkerEstimator(survey_model(settings.model, settings.dtype), device)
        scenario = Scenario.of(settings, estimator)
    else:
        scenario = Scenario(caches=survey_model(model).caches if model else None)
    scenario = replace(scenario, **{name: v for name, v in given.items() if v is not None})

    workload = read_trace(trace, block_tokens, time_unit).at_speed(speed)
    simulator = ReplaySimulator(workload.with_swing(swing) if swing else workload, scenario)
    if scenario.hardware and scenario.hardware.settings.autoscale.ranges:
        SimulatedAutoscaler(simulator, scenario.hardware.settings.autoscale, load_seconds)
    with progress_bar("Replaying", total=len(workload.requests)) as advance:
        summary = simulator.run(on_finish=advance)
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary)
    if plot:
        plot_replay(plot, summary, simulator.outcomes)


def _parse_store_size(text: str | None) -> int | None:
    return None if text is None else _parse_size_option("--store-size", text, max_tib=1 << 20)


def _parse_size_option(option: str, text: str, max_tib: int = 4) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise ConfigError(f"{option}: {error}, got {text!r}") from None
    if size > max_tib * 1024 * GiB:
        raise ConfigError(f"{option}: expected at most {max_tib}TiB, got {text!r}")
    return size


def _validate_speed(option: str, value: float) -> float:
    if not 1e-3 <= value < math.inf:
        raise ConfigError(f"{option}: expected at least 0.001 tokens a second, got {value:g}")
    return value


def _print_summary(summary: ReplaySummary) -> None:
    workers = f"{summary.workers:,}"
    if summary.prefill_workers:
        workers = f"{summary.prefill_workers:,} prefill and {workers} decode"
    if summary.cache_tokens:
        workers += f", of {summary.cache_tokens:,} tokens each"
    bounds = f"an infinite cache gets {summary.infinite_hit_rate:.4f}"
    if summary.pooled_lru_hit_rate is not None:
        bounds = f"one pooled LRU gets {summary.pooled_lru_hit_rate:.4f}, and {bounds}"
    rows = [
        ("simulated", f"{summary.requests:,} requests in {summary.seconds:,.0f} s; no model ran"),
        ("workers", f"{workers}; policy {summary.policy}"),
        ("hit rate", f"{summary.hit_rate:.4f} of {summary.prompt_tokens:,} tokens ({bounds})"),
        ("imbalance", f"{summary.imbalance:.3f} (the busiest one's computed tokens over the mean)"),
        ("first token", f"{_format_latencies(summary.first_token_seconds, 's')} (modelled)"),
    ]
    if summary.inter_token_seconds:
        rows += [
            ("inter-token", _format_latencies(summary.inter_token_seconds, "ms")),
            ("per token", _format_latencies(summary.per_token_seconds, "ms")),
            ("output", f"{summary.output_tokens_per_second:,.1f} tokens/s"),
        ]
    good = f"from the {summary.good_requests:,} that met the objectives"
    rows += [
        ("goodput", f"{summary.goodput:,.2f} requests/s, {good}"),
        ("moved", format_size(summary.transfer_bytes)),
    ]
    console = plain_console()
    console.print(key_value_table(rows))
    for note in summary.notes:
        console.print(f"\n{note}")


def _format_latencies(statistics: dict[str, float], unit: Literal["s", "ms"]) -> str:
    if unit == "s":
        return ", ".join(f"{name} {seconds:,.3f} s" for name, seconds in statistics.items())
    return ", ".join(f"{name} {1000 * seconds:,.1f} ms" for name, seconds in statistics.items())

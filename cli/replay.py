"""`kvspan replay`: what placement and the caches would make of a trace."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import typer
from rich.console import Console
from rich.progress import Progress
from typer import Option

from ..core.errors import ConfigError
from ..core.process import block_torch_import
from ..core.settings import GiB, parse_size
from .plan import facts_table, size_text

if TYPE_CHECKING:
    from ..bench.replay.simulator import ReplaySummary

_MOST_WORKERS = 1000
_WITH_MODEL = "With a model"


def _with_model(help: str, **limits: Any) -> Any:
    return Option(help=help, rich_help_panel=_WITH_MODEL, **limits)


def replay(
    trace: Annotated[Path, typer.Argument(help="Mooncake's JSON lines, or Azure's CSV.")],
    workers: Annotated[int, Option(min=1, max=_MOST_WORKERS, help="Workers that answer.")] = 16,
    cache_tokens: Annotated[
        int | None, Option(min=1, max=1 << 28, help="Each one's cache.", show_default="320000")
    ] = None,
    policy: Annotated[
        Literal["prefix", "least_loaded", "round_robin", "attention_only"],
        Option(help="attention_only is prefix, blind to checkpoints."),
    ] = "prefix",
    prompt_speed: Annotated[float, Option(help="A worker's prompt tokens a second.")] = 10_000,
    block_tokens: Annotated[
        int | None, Option(min=1, max=1 << 20, help="Tokens per hash id, if it cannot be told.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw to this .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    model: Annotated[str | None, _with_model("A config.json, a folder or a hub name.")] = None,
    cache_size: Annotated[str | None, _with_model("In bytes, not --cache-tokens.")] = None,
    host_cache_size: Annotated[str | None, _with_model("Each worker's host tier.")] = None,
    prefill_workers: Annotated[int, _with_model("On top of --workers.", min=0, max=1000)] = 0,
    disaggregate: Annotated[Literal["auto", "always"], _with_model("As the router's.")] = "auto",
    checkpoint_interval: Annotated[int, _with_model("In tokens; 0 for none.", min=0)] = 4096,
    link: Annotated[str, _with_model("In bits (100Gb/s) or bytes (12.5GB/s).")] = "100Gb/s",
    pulls: Annotated[bool, _with_model("Whether workers pull each other's prefixes.")] = True,
    answer_speed: Annotated[float, _with_model("An answer's tokens a second.")] = 50,
) -> None:
    """Simulate a trace on the real placement and cache code: hit rate, imbalance and latency."""
    block_torch_import()
    from ..bench.replay import plot as replay_plot
    from ..bench.replay.simulator import ReplaySimulator, Scenario
    from ..bench.replay.trace import read_trace
    from ..engine.sizing import parse_link
    from ..models.loading.survey import survey_model

    if cache_size and cache_tokens:
        raise ConfigError("give --cache-size or --cache-tokens, not both")
    if not model and (cache_size or host_cache_size or prefill_workers):
        raise ConfigError("--cache-size, --host-cache-size and --prefill-workers need a --model")
    if plot:
        replay_plot.check_plot_path(plot := plot.expanduser())
    scenario = Scenario(
        workers=workers,
        cache_tokens=cache_tokens or Scenario.cache_tokens,
        cache_size=_bytes("--cache-size", cache_size) if cache_size else None,
        host_cache_size=_bytes("--host-cache-size", host_cache_size or "0"),
        caches=survey_model(model).caches if model else None,
        policy=policy,
        prefill_workers=prefill_workers,
        disaggregate=disaggregate,
        pulls=pulls,
        checkpoint_interval=checkpoint_interval,
        prompt_speed=_speed("--prompt-speed", prompt_speed),
        answer_speed=_speed("--answer-speed", answer_speed),
        link=parse_link(link),
    )
    requests = read_trace(trace, block_tokens)
    simulation, errors = ReplaySimulator(requests, scenario), Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Replaying", total=len(requests.requests))
        summary = simulation.run(lambda: progress.advance(task))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(summary)).decode())
    else:
        _show(summary)
    if plot:
        replay_plot.plot_replay(plot, summary, simulation.outcomes)


def _bytes(option: str, text: str) -> int:
    try:
        if (size := parse_size(text)) > 4096 * GiB:
            raise ValueError("expected at most 4TiB")
    except ValueError as error:
        raise ConfigError(f"{option}: {error}, got {text!r}") from None
    return size


def _speed(option: str, value: float) -> float:
    if not 1e-3 <= value < math.inf:
        raise ConfigError(f"{option}: expected at least 0.001 tokens a second, got {value:g}")
    return value


def _show(summary: ReplaySummary) -> None:
    workers = f"{summary.workers:,}"
    if summary.prefill_workers:
        workers = f"{summary.prefill_workers:,} prefill and {workers} decode"
    if summary.cache_tokens:
        workers += f", of {summary.cache_tokens:,} tokens each"
    bounds = f"an infinite cache gets {summary.infinite_hit_rate:.4f}"
    if summary.pooled_lru_hit_rate is not None:
        bounds = f"one pooled LRU gets {summary.pooled_lru_hit_rate:.4f}, and {bounds}"
    waits = ", ".join(f"{name} {s:,.3f} s" for name, s in summary.first_token_seconds.items())
    facts = facts_table(
        ("simulated", f"{summary.requests:,} requests in {summary.seconds:,.0f} s; no model ran"),
        ("workers", f"{workers}; policy {summary.policy}"),
        ("hit rate", f"{summary.hit_rate:.4f} of {summary.prompt_tokens:,} tokens ({bounds})"),
        ("imbalance", f"{summary.imbalance:.3f} (the busiest one's computed tokens over the mean)"),
        ("first token", f"{waits} (modelled)"),
        ("moved", size_text(summary.transfer_bytes)),
    )
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(facts)
    for note in summary.notes:
        console.print(f"\n{note}")

"""`kvspan bench`: this machine's figures. `kvspan bench serve`: any OpenAI endpoint's."""

from __future__ import annotations

import asyncio
import math
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from typer import Option

from ..bench.micro.suite import BENCHMARKS, run_suite
from ..core.errors import ConfigError
from .remote import ApiKey

if TYPE_CHECKING:
    from ..bench.load.report import LoadSummary

bench = typer.Typer(invoke_without_command=True)


@bench.callback()
def suite(
    context: typer.Context,
    only: Annotated[list[str] | None, Option(help=f"{', '.join(BENCHMARKS)}. Repeatable.")] = None,
    questions: Annotated[
        Path | None, Option(help="MT-bench's JSON lines, as the chat turns of `speculation`.")
    ] = None,
) -> None:
    """Measure this machine's CPU path, each figure beside its baseline from the same run."""
    if context.invoked_subcommand is None:
        run_suite(only or [], questions)


@bench.command()
def serve(
    url: Annotated[str, typer.Argument(help="The endpoint.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="By default, the first that it lists.")] = None,
    requests: Annotated[int | None, Option(min=1, help="32, or all of a trace.")] = None,
    concurrency: Annotated[
        int | None, Option(min=1, help="Clients in a closed loop (8), or else the most at once.")
    ] = None,
    rate: Annotated[float | None, Option(help="Poisson arrivals a second.")] = None,
    trace: Annotated[Path | None, Option(help="Arrivals and prompts, as `replay` takes.")] = None,
    speed: Annotated[float, Option(help="How much faster than recorded a trace runs.")] = 1,
    prompt_tokens: Annotated[int, Option(min=1)] = 256,
    output_tokens: Annotated[int, Option(min=1)] = 64,
    first_token_ms: Annotated[float | None, Option(help="An objective, for goodput.")] = None,
    per_token_ms: Annotated[float | None, Option(help="Another: a request's mean.")] = None,
    seed: Annotated[int | None, Option(help="Of the prompts. Repeating one hits caches.")] = None,
    api_key: ApiKey = None,
    plot: Annotated[Path | None, Option(help="Draw to this .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Put an OpenAI endpoint under load: latency percentiles, throughput and goodput."""
    from ..bench.load import generator as load
    from ..bench.load import report as load_report
    from ..bench.replay import plot as replay_plot
    from ..bench.replay.trace import read_trace

    numbers = {"rate": rate, "speed": speed}
    numbers |= {"first-token-ms": first_token_ms, "per-token-ms": per_token_ms}
    for name, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise ConfigError(f"--{name}: expected a number above 0, got {value:g}")
    if rate and trace:
        raise ConfigError("give --rate or --trace, not both")
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"expected a URL such as http://127.0.0.1:8000, got {url!r}")
    if plot:
        replay_plot.check_plot_path(plot := plot.expanduser())
    seed = secrets.randbits(32) if seed is None else seed
    if trace:
        shots = load.requests_from_trace(read_trace(trace), requests, speed, seed)
    else:
        shots = load.synthetic_requests(requests or 32, prompt_tokens, output_tokens, rate, seed)
    clients, errors = concurrency or (None if rate or trace else 8), Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task, endpoint = progress.add_task("Requests", total=len(shots)), (url, model, api_key)
        run = load.run_load(
            load.OpenAIEndpoint(*endpoint), shots, clients, lambda: progress.advance(task)
        )
        outcomes = asyncio.run(run)
    summary = load_report.summarise(outcomes, load_report.Objectives(first_token_ms, per_token_ms))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(summary)).decode())
    else:
        _show(summary)
    if plot:
        load_report.plot_load(plot, summary, outcomes)
    if summary.errors:
        raise typer.Exit(1)


def _show(summary: LoadSummary) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    table = Table("ms", *summary.first_token_ms, box=None, pad_edge=False)
    for name, values in (
        ("first token", summary.first_token_ms),
        ("between tokens", summary.inter_token_ms),
        ("per token", summary.per_token_ms),
    ):
        table.add_row(name, *(f"{value:,.1f}" for value in values.values()))
    console.print(table)
    console.print(
        f"\n{summary.requests:,} requests in {summary.seconds:,.1f} s: "
        f"{summary.output_tokens_per_second:,.1f} output tokens/s, "
        f"{summary.cached_tokens:,} of {summary.prompt_tokens:,} prompt tokens cached\n"
        f"goodput: {summary.goodput:,.2f} requests/s, from the {summary.good_requests:,} that "
        "succeeded within the objectives"
    )
    if summary.tokens_per_piece > 1.05:
        console.print(f"{summary.tokens_per_piece:.1f} tokens came in a piece: go by `per token`")
    for error, count in summary.errors.items():
        console.print(f"{count:,} failed: {error}")

"""`kvspan bench` and `bench engine`, which measure this machine, and the load of `bench serve`."""

from __future__ import annotations

import asyncio
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from ..bench.micro.suite import BENCHMARKS, run_suite
from ..core.errors import ConfigError
from .cost_options import check_positive
from .output import plain_console, plain_table, print_json, progress_bar
from .remote import ApiKey
from .replay import TraceTimeUnit

if TYPE_CHECKING:
    from ..bench.load.report import LoadSummary

_DEFAULT_REQUESTS = 32
_DEFAULT_CLIENTS = 8

bench = typer.Typer(invoke_without_command=True)


@bench.callback()
def suite(
    context: typer.Context,
    only: Annotated[
        list[str] | None, Option(help=f"Run only one of {', '.join(BENCHMARKS)}. Repeatable.")
    ] = None,
    questions: Annotated[
        Path | None, Option(help="MT-bench questions (JSON lines) for the speculation benchmark.")
    ] = None,
) -> None:
    """Benchmark the CPU path on this machine, with a baseline from the same run for each figure."""
    if context.invoked_subcommand is None:
        run_suite(only or [], questions)


@bench.command()
def engine(
    config: Annotated[str, typer.Argument(help="A config.json, a model folder or a hub name.")],
    count: Annotated[
        bool, Option("--count", help="Count a GPU's launches without one, and time nothing.")
    ] = False,
    tp: Annotated[int, Option(min=1, help="With --count, count one of so many TP ranks.")] = 1,
    layers: Annotated[int | None, Option(min=1, help="Keep only the first layers.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time a model's decode steps and prompts on random weights, beside their floors."""
    if tp > 1 and not count:
        raise ConfigError("--tp: needs --count, since the benchmark runs on one device")
    import torch

    from ..bench.gpu import steps
    from ..kernels.select import create_gpu_ops, select_ops

    source = steps.open_random_model(config, layers)
    dtype = getattr(torch, source.dtype)
    ops = create_gpu_ops(dtype, meta=True) if count else select_ops(source.dtype)
    ops.num_threads = torch.get_num_threads()
    report = steps.measure_engine(source, ops, steps.Workloads(), tp)
    if as_json:
        print_json(report)
    else:
        print(steps.format_report(report))


@bench.command()
def serve(
    url: Annotated[str, typer.Argument(help="The endpoint's URL.")] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None, Option(help="The model to request. Default: the first that the endpoint lists.")
    ] = None,
    requests: Annotated[
        int | None, Option(min=1, help="The number of requests. Default: 32, or the whole trace.")
    ] = None,
    concurrency: Annotated[
        int | None,
        Option(
            min=1,
            help="The maximum number of requests in flight. "
            "Default: 8, or no limit with --rate or --trace.",
        ),
    ] = None,
    rate: Annotated[float | None, Option(help="Requests per second, as a Poisson process.")] = None,
    trace: Annotated[
        Path | None, Option(help="A trace of arrivals and prompts, as for `kvspan replay`.")
    ] = None,
    time_unit: TraceTimeUnit = None,
    speed: Annotated[float, Option(help="Play the trace this many times faster.")] = 1,
    prompt_tokens: Annotated[int, Option(min=1, help="The prompt length, without a trace.")] = 256,
    output_tokens: Annotated[int, Option(min=1, help="The output length, without a trace.")] = 64,
    first_token_ms: Annotated[
        float | None, Option(help="The goodput objective for the time to first token.")
    ] = None,
    per_token_ms: Annotated[
        float | None, Option(help="The goodput objective for a request's mean time per token.")
    ] = None,
    seed: Annotated[
        int | None, Option(help="The seed of the prompts. Reusing a seed hits the server's cache.")
    ] = None,
    api_key: ApiKey = None,
    plot: Annotated[Path | None, Option(help="Write a plot to this .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Put an OpenAI endpoint under load, and report latency, throughput and goodput."""
    from ..bench.load import generator, report
    from ..bench.replay.trace import read_trace
    from ..core.plot_file import check_plot_path

    check_positive("--rate", rate)
    check_positive("--speed", speed)
    check_positive("--first-token-ms", first_token_ms)
    check_positive("--per-token-ms", per_token_ms)
    if rate and trace:
        raise ConfigError("give --rate or --trace, not both")
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"expected a URL such as http://127.0.0.1:8000, got {url!r}")
    if plot:
        plot = plot.expanduser()
        check_plot_path(plot)
    if seed is None:
        seed = secrets.randbits(32)
    if concurrency is None and not (rate or trace):
        concurrency = _DEFAULT_CLIENTS

    if trace:
        recorded = read_trace(trace, time_unit=time_unit)
        for note in recorded.notes:
            typer.echo(note, err=True)
        workload = generator.requests_from_trace(
            recorded, max_requests=requests, speed=speed, seed=seed
        )
    else:
        workload = generator.synthetic_requests(
            num_requests=requests or _DEFAULT_REQUESTS,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            rate=rate,
            seed=seed,
        )
    endpoint = generator.OpenAIEndpoint(url, model, api_key)
    with progress_bar("Requests", total=len(workload)) as advance:
        results = asyncio.run(generator.run_load(endpoint, workload, concurrency, advance))

    summary = report.summarise(results, report.Objectives(first_token_ms, per_token_ms))
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary)
    if plot:
        report.plot_load(plot, summary, results)
    if summary.errors:
        raise typer.Exit(1)


def _print_summary(summary: LoadSummary) -> None:
    console = plain_console()
    latencies = {
        "first token": summary.first_token_ms,
        "between tokens": summary.inter_token_ms,
        "per token": summary.per_token_ms,
    }
    table = plain_table("ms", *summary.first_token_ms.keys())
    for name, statistics in latencies.items():
        cells = [f"{value:,.1f}" for value in statistics.values()]
        table.add_row(name, *cells)
    console.print(table)
    console.print(
        f"\n{summary.requests:,} requests in {summary.seconds:,.1f} s: "
        f"{summary.output_tokens_per_second:,.1f} output tokens/s, "
        f"{summary.cached_tokens:,} of {summary.prompt_tokens:,} prompt tokens cached\n"
        f"goodput: {summary.goodput:,.2f} requests/s, from the {summary.good_requests:,} that "
        "succeeded within the objectives"
    )
    if summary.tokens_per_piece > 1.05:
        console.print(
            f"The server sent {summary.tokens_per_piece:.1f} tokens per chunk, so compare "
            "`per token` rather than `between tokens`"
        )
    for error, count in summary.errors.items():
        console.print(f"{count:,} failed: {error}")

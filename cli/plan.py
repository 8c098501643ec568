"""`kvspan plan`, which sizes a model's memory and chooses a deployment, from its config alone."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from rich.table import Table
from typer import Option

from ..core.errors import ConfigError
from ..core.plot_file import check_plot_path
from ..core.process import block_torch_import
from .cost_options import (
    FirstTokenMs,
    Gpu,
    PerTokenMs,
    ProfileFile,
    check_positive,
    cost_option,
    drop_unset,
    read_settings,
)
from .output import format_size, key_value_table, plain_console, plain_table, print_json

if TYPE_CHECKING:
    from ..engine.planning.search import PlannedDeployment
    from ..engine.sizing import SizingPlan

_DEFAULT_PROMPT_TOKENS = 4096
_DEFAULT_OUTPUT_TOKENS = 256
_DEFAULT_LINK = 12.5e9


def _default(value: object, help: str, **limits: Any) -> Any:
    """Return an option that is None unless it is given, so that a YAML file's value can stand."""
    return Option(help=help, show_default=str(value), **limits)


def plan(
    model: Annotated[
        str,
        typer.Argument(help="A config.json, a model folder, a hub name or a deployment's YAML."),
    ],
    prompt_tokens: Annotated[
        int | None, _default(_DEFAULT_PROMPT_TOKENS, "The prompt length.", min=1, max=1 << 30)
    ] = None,
    link: Annotated[
        str | None,
        _default("100Gb/s", "The network bandwidth, in bits (100Gb/s) or bytes (12.5GB/s)."),
    ] = None,
    cache_size: Annotated[
        str | None, _default("1GiB, or auto on a device", "The cache size of each rank.")
    ] = None,
    dtype: Annotated[
        str | None, _default("bfloat16", "The model's dtype: float32, bfloat16, float16 or auto.")
    ] = None,
    kv_dtype: Annotated[
        str | None, _default("auto", "The KV cache's dtype: any value of --dtype, or fp8.")
    ] = None,
    block_size: Annotated[int | None, _default(16, "The tokens in a cache block.")] = None,
    tp: Annotated[int | None, _default(1, "The tensor-parallel size.")] = None,
    pp: Annotated[int | None, _default(1, "The pipeline-parallel size.")] = None,
    dcp: Annotated[int | None, _default(1, "The decode-context-parallel size.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with exact sizes.")] = False,
    gpu: Gpu = None,
    profile: ProfileFile = None,
    gpus: Annotated[
        int | None, cost_option("Search the deployments of so many GPUs.", min=1, max=1 << 16)
    ] = None,
    output_tokens: Annotated[
        int | None, cost_option("The answer length. Default: 256.", min=1, max=1 << 30)
    ] = None,
    trace: Annotated[Path | None, cost_option("Take the lengths from this trace.")] = None,
    hit_rate: Annotated[float, cost_option("The share of each prompt that is cached.")] = 0,
    first_token_ms: FirstTokenMs = None,
    per_token_ms: PerTokenMs = None,
    plot: Annotated[
        Path | None, cost_option("Draw throughput against latency in this .png, .svg or .pdf.")
    ] = None,
    output: Annotated[Path | None, cost_option("Write the best deployment's YAML here.")] = None,
) -> None:
    """Show a model's memory and transfer sizes, and choose a deployment for some GPUs."""
    block_torch_import()
    from ..engine.cost.profiles import choose_profile
    from ..engine.cost.worker import WorkerEstimator
    from ..engine.planning.plot import plot_plan
    from ..engine.planning.search import DeploymentSearch, advise, shortlist
    from ..engine.sizing import make_plan, parse_link
    from ..models.loading.survey import survey_model
    from .plan_search import check_output_path, describe_traffic, write_deployment

    device = choose_profile(gpu, profile)
    file = Path(model).expanduser() if model.lower().endswith((".yaml", ".yml")) else None
    rates_deployments = bool(device and device.is_gpu and (gpus or file))
    traffic_options = (output_tokens, trace, hit_rate or None, first_token_ms, per_token_ms, plot)
    if not rates_deployments and any(o is not None for o in (gpus, *traffic_options)):
        raise ConfigError(
            "to rate deployments, give a --gpu or a GPU's --profile, with --gpus or a YAML file"
        )
    if trace and (prompt_tokens or output_tokens):
        raise ConfigError("give --trace, or --prompt-tokens and --output-tokens, not both")
    if gpus and (cache_size or dcp):
        raise ConfigError("--gpus chooses the cache size and dcp, so leave those options out")
    if not 0 <= hit_rate < 1:
        raise ConfigError(f"--hit-rate: expected a share from 0 to below 1, got {hit_rate:g}")
    check_positive("--first-token-ms", first_token_ms)
    check_positive("--per-token-ms", per_token_ms)
    if plot:
        check_plot_path(plot.expanduser())
    if output and not gpus:
        raise ConfigError("--output: needs --gpus")
    if output:
        check_output_path(output.expanduser(), file)

    cache = {"kv_dtype": kv_dtype, "block_size": block_size}
    role = cache | {"cache_size": cache_size, "tp": tp, "pp": pp, "dcp": dcp}
    options: dict[str, Any] = {"dtype": dtype, "decode": role}
    if not file:
        options |= {"model": model, "dtype": "bfloat16" if dtype is None else dtype}
        if cache_size is None and not device:
            role["cache_size"] = "1GiB"
    settings = read_settings(file, options)
    if gpus:  # The roles get the same cache options. Any error in them was named just above.
        options["prefill"] = cache
        settings = read_settings(file, options)
    survey = survey_model(settings.model, settings.dtype)
    estimator = WorkerEstimator(survey, device) if device else None
    default_link = device.network_bytes_per_second if device else _DEFAULT_LINK
    link_speed = default_link if link is None else parse_link(link)
    prompt_tokens = prompt_tokens or _DEFAULT_PROMPT_TOKENS
    sizing = make_plan(survey, settings, prompt_tokens, link_speed, estimator)
    if not (estimator and rates_deployments):
        _print_plan(sizing, None, as_json, shows_sizes=True)
        return

    max_length = survey.limit_length(settings.max_model_len)
    output_tokens = output_tokens or _DEFAULT_OUTPUT_TOKENS
    traffic, notes = describe_traffic(trace, prompt_tokens, output_tokens, max_length)
    traffic = replace(
        traffic,
        hit_rate=hit_rate,
        first_token=first_token_ms and first_token_ms / 1000,
        per_token=per_token_ms and per_token_ms / 1000,
    )
    search = DeploymentSearch(estimator, settings, traffic, link_speed)
    rated = search.search(gpus, tp, pp) if gpus else search.rate_as_configured()
    listed = shortlist(rated)
    deployments = [entry.report() for entry in listed]
    notes = [*advise(rated), *notes, *estimator.device.list_caveats()]
    sizing = msgspec.structs.replace(sizing, notes=notes if gpus else [*sizing.notes, *notes])
    _print_plan(sizing, deployments, as_json, shows_sizes=not gpus)
    if (plot or output) and not listed:
        raise ConfigError("no deployment meets the objectives, so no file was written")
    if plot:
        plot_plan(plot.expanduser(), listed)
    if output:
        write_deployment(output.expanduser(), file, drop_unset(options), deployments[0])


def _print_plan(
    sizing: SizingPlan,
    deployments: list[PlannedDeployment] | None,
    as_json: bool,
    shows_sizes: bool,
) -> None:
    from .plan_search import deployments_table

    if as_json:
        added = {} if deployments is None else {"deployments": deployments}
        print_json(msgspec.structs.asdict(sizing) | added)
        return
    tables = []
    if shows_sizes:
        tables += [_model_table(sizing), _groups_table(sizing), _totals_table(sizing)]
    if deployments:
        tables.append(deployments_table(deployments))
    console = plain_console()
    for index, part in enumerate([*tables, *sizing.notes]):
        if index:
            console.print()
        console.print(part)


def _model_table(sizing: SizingPlan) -> Table:
    rows = [
        ("model", f"{sizing.model} ({sizing.model_type})"),
        ("servable", "yes" if sizing.servable else f"no: {sizing.reason}"),
        ("dtype", f"{sizing.dtype}, with keys and values in {sizing.kv_dtype}"),
        ("layout", f"tp {sizing.tp}, pp {sizing.pp}, dcp {sizing.dcp}"),
    ]
    return key_value_table(rows)


def _groups_table(sizing: SizingPlan) -> Table:
    table = plain_table("group")
    for title in ("layers", "block", "page", "per token", "fixed", "span"):
        table.add_column(title, justify="right", overflow="fold")
    for group in sizing.groups:
        table.add_row(
            group.name,
            str(len(group.layers)),
            str(group.block_size or "slot"),
            format_size(group.page_bytes),
            format_size(group.bytes_per_token),
            format_size(group.fixed_bytes),
            format_size(group.span_bytes),
        )
    return table


def _totals_table(sizing: SizingPlan) -> Table:
    rows = [("cache", _format_growth(sizing.kv_bytes_per_token, sizing.fixed_bytes_per_request))]
    if sizing.index_bytes_per_token:
        index = _format_growth(sizing.index_bytes_per_token, sizing.index_fixed_bytes_per_request)
        rows.append(("index", f"{index}, on top of that"))
    num_ranks = len(sizing.rank_bytes_per_token)
    if num_ranks > 1:
        fullest = format_size(max(sizing.rank_bytes_per_token))
        rows.append(("ranks", f"{num_ranks}, the fullest with {fullest} per token"))

    gigabytes_per_second = sizing.link_bytes_per_second / 1e9
    bandwidth = f"{8 * gigabytes_per_second:g} Gb/s = {gigabytes_per_second:g} GB/s"
    milliseconds = sizing.min_transfer_seconds * 1e3
    transfer_ms = f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"
    noun = "request" if sizing.requests_that_fit == 1 else "requests"
    capacity = f"{sizing.requests_that_fit:,} such {noun}"
    rows += _list_memory_rows(sizing)
    rows += [
        ("span", f"{format_size(sizing.span_bytes)} for a {sizing.prompt_tokens:,}-token prompt"),
        ("transfer", f"{transfer_ms} ms at {bandwidth} (the link's arithmetic limit)"),
        ("capacity", f"{capacity} in a cache of {format_size(sizing.cache_size)} per rank"),
        ("longest", f"{sizing.max_model_len:,} tokens in one request"),
    ]
    return key_value_table(rows)


def _list_memory_rows(sizing: SizingPlan) -> list[tuple[str, str]]:
    if sizing.weight_bytes_per_rank is None:
        return []
    weights = f"{format_size(sizing.weight_bytes_per_rank)} per rank"
    if sizing.working_bytes_per_rank is None:
        return [("weights", f"{weights}, beside the cache; --gpu says whether both fit")]
    return [
        ("weights", weights),
        ("working", f"{format_size(sizing.working_bytes_per_rank)} per rank"),
        ("fits", f"{'yes' if sizing.fits else 'no'}, on the {sizing.device}"),
    ]


def _format_growth(bytes_per_token: int, fixed_bytes: int) -> str:
    return f"{format_size(bytes_per_token)} per token + {format_size(fixed_bytes)} per request"

"""`kvspan plan`, which works out a model's cache and transfer sizes from its config alone."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from typer import Option

from ..core.errors import ConfigError
from ..core.process import block_torch_import
from ..core.settings import parse_settings
from .output import format_size, key_value_table, plain_console, plain_table, print_json

if TYPE_CHECKING:
    from ..engine.sizing import SizingPlan


def plan(
    model: Annotated[str, typer.Argument(help="A config.json, a model folder or a hub name.")],
    prompt_tokens: Annotated[int, Option(min=1, max=1 << 30, help="The prompt length.")] = 4096,
    link: Annotated[
        str, Option(help="The network bandwidth, in bits (100Gb/s) or bytes (12.5GB/s).")
    ] = "100Gb/s",
    cache_size: Annotated[str, Option(help="The cache size of each rank.")] = "1GiB",
    dtype: Annotated[
        str, Option(help="The model's dtype: float32, bfloat16, float16 or auto.")
    ] = "bfloat16",
    kv_dtype: Annotated[
        str, Option(help="The KV cache's dtype: any value of --dtype, or fp8.")
    ] = "auto",
    block_size: Annotated[int, Option(help="The number of tokens in a cache block.")] = 16,
    tp: Annotated[int, Option(help="The tensor-parallel size.")] = 1,
    pp: Annotated[int, Option(help="The pipeline-parallel size.")] = 1,
    dcp: Annotated[int, Option(help="The decode-context-parallel size.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with exact sizes.")] = False,
) -> None:
    """Show what a model caches, how much a KV transfer moves, and how many requests fit."""
    block_torch_import()
    from ..engine.sizing import make_plan, parse_link

    role = {
        "cache_size": cache_size,
        "kv_dtype": kv_dtype,
        "block_size": block_size,
        "tp": tp,
        "pp": pp,
        "dcp": dcp,
    }
    try:
        settings = parse_settings({"model": model, "dtype": dtype, "decode": role}, "options")
    except ConfigError as error:
        raise ConfigError(_keys_to_flags(str(error))) from None
    sizing = make_plan(settings, prompt_tokens, parse_link(link))
    if as_json:
        print_json(sizing)
        return
    console = plain_console()
    console.print(_model_table(sizing))
    console.print()
    console.print(_groups_table(sizing))
    console.print()
    console.print(_totals_table(sizing))
    for note in sizing.notes:
        console.print(f"\n{note}")


def _keys_to_flags(message: str) -> str:
    """Replace the settings keys in an error, such as decode.block_size, by this command's flags."""

    def to_flag(match: re.Match[str]) -> str:
        return "--" + match[1].removeprefix("decode.").replace("_", "-")

    return re.sub(r"\boptions: (decode\.\w+|dtype)(?=: )", to_flag, message)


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
    rows += [
        ("span", f"{format_size(sizing.span_bytes)} for a {sizing.prompt_tokens:,}-token prompt"),
        ("transfer", f"{transfer_ms} ms at {bandwidth} (the link's arithmetic limit)"),
        ("capacity", f"{capacity} in a cache of {format_size(sizing.cache_size)} per rank"),
        ("longest", f"{sizing.max_model_len:,} tokens in one request"),
    ]
    return key_value_table(rows)


def _format_growth(bytes_per_token: int, fixed_bytes: int) -> str:
    return f"{format_size(bytes_per_token)} per token + {format_size(fixed_bytes)} per request"

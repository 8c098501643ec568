"""`kvspan plan`: a model's cache and transfer sizes, from its config alone."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from typer import Option

from ..core.errors import ConfigError
from ..core.process import block_torch_import
from ..core.settings import parse_settings

if TYPE_CHECKING:
    from ..engine.sizing import SizingPlan


def plan(
    model: Annotated[str, typer.Argument(help="A config.json, a folder or a hub name.")],
    prompt_tokens: Annotated[int, Option(min=1, max=1 << 30, help="A prompt's length.")] = 4096,
    link: Annotated[str, Option(help="In bits (100Gb/s) or bytes (12.5GB/s).")] = "100Gb/s",
    cache_size: Annotated[str, Option(help="Each rank's cache.")] = "1GiB",
    dtype: Annotated[str, Option(help="float32, bfloat16, float16 or auto.")] = "bfloat16",
    kv_dtype: Annotated[str, Option(help="The same, or fp8.")] = "auto",
    block_size: Annotated[int, Option(help="Tokens per page.")] = 16,
    tp: Annotated[int, Option(help="Tensor-parallel ranks.")] = 1,
    pp: Annotated[int, Option(help="Pipeline stages.")] = 1,
    dcp: Annotated[int, Option(help="TP ranks that share out the tokens.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with exact sizes.")] = False,
) -> None:
    """Show what a model caches, what a hand-over moves, and how many requests fit."""
    block_torch_import()
    from ..engine.sizing import make_plan, parse_link

    role = {"cache_size": cache_size, "kv_dtype": kv_dtype, "block_size": block_size}
    role |= {"tp": tp, "pp": pp, "dcp": dcp}
    try:
        settings = parse_settings({"model": model, "dtype": dtype, "decode": role}, "options")
    except ConfigError as error:
        raise ConfigError(_with_option_names(str(error))) from None
    result = make_plan(settings, prompt_tokens, parse_link(link))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
        return
    console = Console(highlight=False, markup=False, emoji=False)
    for part in (_model(result), "", _groups(result), "", _totals(result)):
        console.print(part)
    for note in result.notes:
        console.print(f"\n{note}")


def _with_option_names(problems: str) -> str:
    def option(key: re.Match[str]) -> str:
        return "--" + key[1].removeprefix("decode.").replace("_", "-")

    return re.sub(r"\boptions: (decode\.\w+|dtype)(?=: )", option, problems)


def _model(plan: SizingPlan) -> Table:
    return facts_table(
        ("model", f"{plan.model} ({plan.model_type})"),
        ("servable", "yes" if plan.servable else f"no: {plan.reason}"),
        ("dtype", f"{plan.dtype}, with keys and values in {plan.kv_dtype}"),
        ("layout", f"tp {plan.tp}, pp {plan.pp}, dcp {plan.dcp}"),
    )


def _groups(plan: SizingPlan) -> Table:
    table = Table("group", box=None, pad_edge=False)
    for title in ("layers", "block", "page", "per token", "fixed", "span"):
        table.add_column(title, justify="right", overflow="fold")
    for group in plan.groups:
        sizes = group.page_bytes, group.bytes_per_token, group.fixed_bytes, group.span_bytes
        block = str(group.block_size or "slot")
        table.add_row(group.name, str(len(group.layers)), block, *map(size_text, sizes))
    return table


def _totals(plan: SizingPlan) -> Table:
    def growth(per_token: int, fixed: int) -> str:
        return f"{size_text(per_token)} per token + {size_text(fixed)} per request"

    rows = [("cache", growth(plan.kv_bytes_per_token, plan.fixed_bytes_per_request))]
    if plan.index_bytes_per_token:
        index = growth(plan.index_bytes_per_token, plan.index_fixed_bytes_per_request)
        rows.append(("index", f"{index}, on top of that"))
    if len(ranks := plan.rank_bytes_per_token) > 1:
        rows.append(("ranks", f"{len(ranks)}, the fullest with {size_text(max(ranks))} per token"))
    gigabytes, milliseconds = plan.link_bytes_per_second / 1e9, plan.min_transfer_seconds * 1e3
    link = f"{8 * gigabytes:g} Gb/s = {gigabytes:g} GB/s"
    time = f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"
    requests = f"{plan.requests_that_fit:,} such request{'s' * (plan.requests_that_fit != 1)}"
    return facts_table(
        *rows,
        ("span", f"{size_text(plan.span_bytes)} for a {plan.prompt_tokens:,}-token prompt"),
        ("transfer", f"{time} ms at {link} (the link's arithmetic limit)"),
        ("capacity", f"{requests} in a cache of {size_text(plan.cache_size)} per rank"),
        ("longest", f"{plan.max_model_len:,} tokens in one request"),
    )


def facts_table(*rows: tuple[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def size_text(size: int) -> str:
    power = min(4, max(0, size.bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"

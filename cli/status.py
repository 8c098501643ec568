"""`kvspan status`, which shows the router's status page in a terminal."""

from __future__ import annotations

import contextlib
import json
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .output import (
    format_duration,
    plain_console,
    plain_table,
    print_json,
    replace_control_characters,
    scale_bytes,
)
from .remote import DEFAULT_ADDRESS, Address, ApiKey, Ca, Tls, translate_rpc_errors

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from ..proto.router_pb2 import RequestStatus, StatusReply, WorkerStatus

_TIMEOUT_SECONDS = 10
_MAX_REQUESTS = 10
_REQUEST_ID_WIDTH = 13
_TIMELINE_WIDTH = 20
_STAGE_COLOURS = {
    "queue": "bright_black",
    "prefill": "yellow",
    "transfer": "magenta",
    "decode": "blue",
}


def status(
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca: Ca = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, one line each second.")
    ] = False,
) -> None:
    """Show a running deployment's workers and requests. Exits with 1 if it cannot serve."""
    from ..router.client import Client

    console = plain_console()
    with translate_rpc_errors(address), Client(address, api_key=api_key, tls=ca or tls) as client:
        reply = client.status(_TIMEOUT_SECONDS)
        if not watch:
            if as_json:
                print_json(_to_json(reply))
            else:
                console.print(_render(reply))
            raise typer.Exit(0 if reply.healthy else 1)
        if as_json:
            with contextlib.suppress(KeyboardInterrupt):
                while True:
                    print(json.dumps(_to_json(reply)), flush=True)
                    time.sleep(1)
                    reply = client.status(_TIMEOUT_SECONDS)
            return
        live = Live(_render(reply), console=console, auto_refresh=False)
        with contextlib.suppress(KeyboardInterrupt), live:
            while True:
                time.sleep(1)
                live.update(_render(client.status(_TIMEOUT_SECONDS)), refresh=True)


def _to_json(message: Message) -> dict[str, Any]:
    """Convert a message to a dict. Protobuf's own conversion writes 64-bit integers as strings."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is None:
            value = list(value) if field.is_repeated else value
        elif field.message_type.GetOptions().map_entry:
            value = dict(sorted(value.items()))
        elif field.is_repeated:
            value = [_to_json(item) for item in value]
        else:
            value = _to_json(value) if message.HasField(field.name) else None
        fields[field.name] = value
    return fields


def _render(reply: StatusReply) -> Group:
    totals = reply.totals
    rates = reply.rates
    model = replace_control_characters(reply.model)
    health = ("serving", "green") if reply.healthy else (reply.problem, "red")
    hit_rate = totals["cached_tokens"] / max(1, totals["prompt_tokens"])
    transferred = _format_bytes(totals["transfer_bytes"])
    transfer_rate = _format_bytes(rates["transfer_bytes"])
    parts: list[RenderableType] = [
        Text.assemble((model, "bold"), "  ", health),
        f"{totals['running']} running, {totals['waiting']} waiting, "
        f"{rates['completion_tokens']:,.0f} tokens/s",
        f"hit rate {hit_rate:.0%} of {totals['prompt_tokens']:,} prompt tokens; "
        f"transferred {transferred}, now {transfer_rate}/s",
        "",
        _workers_table(list(reply.workers)),
    ]
    if reply.requests:
        parts += ["", _requests_table(list(reply.requests[:_MAX_REQUESTS]))]
    return Group(*parts)


def _workers_table(workers: list[WorkerStatus]) -> Table:
    table = plain_table("worker", "state", "pids", "link", "run/wait", "cache: in use + cached")
    for worker in workers:
        cache_lines = []
        for group in worker.groups:
            in_use = _format_bytes(group.pages_in_use * group.page_bytes)
            cached = _format_bytes(group.pages_cached * group.page_bytes)
            cache_lines.append(f"{group.name} {in_use} + {cached}")
        table.add_row(
            worker.name,
            Text(worker.state, "green" if worker.state == "ready" else "red"),
            "\n".join(map(str, worker.pids)),
            ", ".join(filter(None, [worker.transport, worker.fabric])),
            f"{worker.running}/{worker.waiting}",
            "\n".join(cache_lines),
        )
    return table


def _requests_table(requests: list[RequestStatus]) -> Table:
    table = plain_table("request", "state", "prompt", "cached", "answer", "time", "timeline")
    for column in table.columns[2:6]:
        column.justify = "right"
    legend = [Text(f"{stage[0]} {stage}", colour) for stage, colour in _STAGE_COLOURS.items()]
    table.caption = Text("  ").join(legend)
    table.caption_justify = "right"
    max_seconds = max(request.seconds for request in requests)
    for request in requests:
        request_id = replace_control_characters(request.id).replace("\n", " ")
        table.add_row(
            request_id[:_REQUEST_ID_WIDTH],
            request.state,
            f"{request.usage.prompt_tokens:,}",
            f"{request.usage.cached_tokens:,}",
            f"{request.usage.completion_tokens:,}",
            format_duration(request.seconds),
            _render_timeline(request, max_seconds),
        )
    return table


def _render_timeline(request: RequestStatus, max_seconds: float) -> Text:
    """Draw a request's stages as a bar of their initials, so that it is readable without colour.

    Every stage that took any time gets at least one cell.
    """
    if request.first_token_seconds:
        times = {stage: getattr(request.trace, f"{stage}_seconds") for stage in _STAGE_COLOURS}
    else:
        times = {"queue": request.seconds}
    width = _TIMELINE_WIDTH - len(times)  # leave room for each stage to round up
    timeline = Text()
    for stage, seconds in times.items():
        if seconds:
            fraction = seconds / max(max_seconds, seconds)
            num_cells = max(1, round(fraction * width))
            timeline.append(stage[0] * num_cells, _STAGE_COLOURS[stage])
    return timeline


def _format_bytes(num_bytes: float) -> str:
    value, unit = scale_bytes(num_bytes)
    return f"{value:.0f} B" if unit == "B" else f"{value:.1f} {unit}"

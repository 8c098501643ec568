"""`kvspan status`: the status page, in a terminal."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .remote import LOCAL, Address, ApiKey, Ca, Tls, duration, printable, rpc_errors

if TYPE_CHECKING:
    from ..proto.router_pb2 import RequestStatus, StatusReply, WorkerStatus

_TIMEOUT_SECONDS = 10
_REQUESTS = 10
_TIMELINE_WIDTH = 20
_STAGES = {"queue": "bright_black", "prefill": "yellow", "transfer": "magenta", "decode": "blue"}


def status(
    address: Address = LOCAL,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca: Ca = None,
    watch: Annotated[bool, typer.Option("--watch", help="Redraw every second.")] = False,
) -> None:
    """Show a running deployment's workers and requests. Exits with 1 if it cannot serve."""
    from ..router.client import Client

    console = Console(highlight=False, markup=False, emoji=False)
    with rpc_errors(address), Client(address, api_key=api_key, tls=ca or tls) as client:
        reply = client.status(_TIMEOUT_SECONDS)
        if not watch:
            console.print(_render(reply))
            raise typer.Exit(0 if reply.healthy else 1)
        live = Live(_render(reply), console=console, auto_refresh=False)
        with contextlib.suppress(KeyboardInterrupt), live:
            while True:
                time.sleep(1)
                live.update(_render(client.status(_TIMEOUT_SECONDS)), refresh=True)


def _render(reply: StatusReply) -> Group:
    totals, rates = reply.totals, reply.rates
    health = ("serving", "green") if reply.healthy else (reply.problem, "red")
    hit_rate = totals["cached_tokens"] / max(1, totals["prompt_tokens"])
    lines = [
        Text.assemble((printable(reply.model), "bold"), "  ", health),
        f"{totals['running']} running, {totals['waiting']} waiting, "
        f"{rates['completion_tokens']:,.0f} tokens/s",
        f"hit rate {hit_rate:.0%} of {totals['prompt_tokens']:,} prompt tokens; "
        f"handed over {_size(totals['transfer_bytes'])}, now {_size(rates['transfer_bytes'])}/s",
    ]
    requests = ["", _requests(list(reply.requests[:_REQUESTS]))] if reply.requests else []
    return Group(*lines, "", _workers(list(reply.workers)), *requests)


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False)


def _workers(workers: list[WorkerStatus]) -> Table:
    table = _table("worker", "state", "pids", "link", "run/wait", "cache: in use + cached")
    for worker in workers:
        groups = (
            f"{group.name} {_size(group.pages_in_use * group.page_bytes)}"
            f" + {_size(group.pages_cached * group.page_bytes)}"
            for group in worker.groups
        )
        table.add_row(
            worker.name,
            Text(worker.state, "green" if worker.state == "ready" else "red"),
            "\n".join(map(str, worker.pids)),
            ", ".join(filter(None, [worker.transport, worker.fabric])),
            f"{worker.running}/{worker.waiting}",
            "\n".join(groups),
        )
    return table


def _requests(requests: list[RequestStatus]) -> Table:
    table = _table("request", "state", "prompt", "cached", "answer", "time", "timeline")
    for column in table.columns[2:6]:
        column.justify = "right"
    table.caption = Text("  ").join(Text(f"{s[0]} {s}", style) for s, style in _STAGES.items())
    table.caption_justify = "right"
    longest = max(request.seconds for request in requests)
    for request in requests:
        usage = request.usage
        table.add_row(
            printable(request.id).replace("\n", " ")[:13],
            request.state,
            *(
                f"{n:,}"
                for n in (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
            ),
            duration(request.seconds),
            _timeline(request, longest),
        )
    return table


def _timeline(request: RequestStatus, longest: float) -> Text:
    """In letters, so that it reads without colour too. No stage that happened is left out."""
    times = {stage: getattr(request.trace, f"{stage}_seconds") for stage in _STAGES}
    if not request.first_token_seconds:
        times = {"queue": request.seconds}
    line = Text()
    for stage, seconds in times.items():
        if seconds:
            cells = max(1, round(seconds / max(longest, seconds) * (_TIMELINE_WIDTH - len(times))))
            line.append(stage[0] * cells, _STAGES[stage])
    return line


def _size(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size:.0f} B"

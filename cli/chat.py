"""`kvspan chat`: talk to a running deployment, and see each answer's way through it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from .remote import LOCAL, Address, ApiKey, Ca, Tls, duration, printable, rpc_errors

if TYPE_CHECKING:
    from ..proto.router_pb2 import GenerateReply
    from ..router.client import Stream

_TIMEOUT_SECONDS = 10


def chat(
    prompt: Annotated[str | None, typer.Argument(help="Ask only this, and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(max=2**31 - 1, help="Of each answer.")] = None,
    address: Address = LOCAL,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca: Ca = None,
) -> None:
    """Chat with a running deployment, a line at a time. /new starts again; Ctrl-D ends."""
    import grpc

    from ..router.client import Client

    notes = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    interactive = prompt is None and sys.stdin.isatty()
    opening = [_message("system", system)] if system else []
    messages = opening
    with rpc_errors(address), Client(address, api_key=api_key, tls=ca or tls) as client:
        if interactive:
            model = printable(client.status(_TIMEOUT_SECONDS).model)
            notes.print(f"{model}. /new starts again, Ctrl-C stops an answer, Ctrl-D ends.")
        for line in _lines(interactive) if prompt is None else [prompt]:
            if line == "/new":
                messages = opening
                continue
            asked = [*messages, _message("user", line)]
            options = {"temperature": temperature, "max_tokens": max_tokens}
            try:
                with client.generate(messages=asked, **options) as stream:
                    messages = [*asked, _message("assistant", _show(stream, notes))]
            except (KeyboardInterrupt, grpc.RpcError) as error:
                if not interactive:
                    raise
                cause = error.details() if isinstance(error, grpc.RpcError) else "stopped"
                notes.print(f"{printable(cause or '')}; that turn is forgotten", style="yellow")


def _message(role: str, text: str) -> dict[str, str]:
    # Python keeps input that is not UTF-8 as lone surrogates, which cannot be sent.
    return {"role": role, "content": text.encode(errors="replace").decode()}


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives input() its editing keys
    with contextlib.suppress(EOFError):
        while True:
            if line := input("\n> " if interactive else "").strip():
                yield line
    if interactive:
        print()


def _show(stream: Stream, notes: Console) -> str:
    """Print an answer as it comes, and return it."""
    replies = []
    try:
        for reply in stream:
            replies.append(reply)
            print(printable(reply.text) if sys.stdout.isatty() else reply.text, end="", flush=True)
    finally:
        if replies:
            print(flush=True)
    notes.print(_summary(replies[-1]), style="dim")
    return "".join(reply.text for reply in replies)


def _summary(last: GenerateReply) -> str:
    trace, usage = last.trace, last.usage
    parts = [
        " -> ".join(filter(None, [trace.prefill_worker, trace.decode_worker])),
        f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached",
        f"queue {duration(trace.queue_seconds)}",
        f"prefill {duration(trace.prefill_seconds)}",
        trace.transport and f"transfer {duration(trace.transfer_seconds)}",
        f"{usage.completion_tokens} tokens in {duration(trace.decode_seconds)}",
        last.finish_reason != "stop" and f"cut short ({last.finish_reason})",
    ]
    return f"[{', '.join(part for part in parts if part)}]"

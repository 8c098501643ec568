"""`kvspan chat`, a terminal chat client that shows each answer's workers and timings."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from .output import format_duration, replace_control_characters
from .remote import DEFAULT_ADDRESS, Address, ApiKey, Ca, Tls, translate_rpc_errors

if TYPE_CHECKING:
    from ..proto.router_pb2 import GenerateReply
    from ..router.client import Stream

_TIMEOUT_SECONDS = 10


def chat(
    prompt: Annotated[str | None, typer.Argument(help="Send this one message, and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="The sampling temperature. Default: the model's.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(max=2**31 - 1, help="The maximum length of each answer.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca: Ca = None,
) -> None:
    """Chat with a running deployment. /new starts a new conversation, and Ctrl-D exits."""
    import grpc

    from ..router.client import Client

    stderr = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    interactive = prompt is None and sys.stdin.isatty()
    initial_history = [_make_message("system", system)] if system else []
    history = initial_history
    with translate_rpc_errors(address), Client(address, api_key=api_key, tls=ca or tls) as client:
        if interactive:
            model = replace_control_characters(client.status(_TIMEOUT_SECONDS).model)
            stderr.print(f"{model}. /new starts again, Ctrl-C stops an answer, Ctrl-D ends.")
        lines = _read_lines(interactive) if prompt is None else [prompt]
        for line in lines:
            if line == "/new":
                history = initial_history
                continue
            messages = [*history, _make_message("user", line)]
            try:
                with client.generate(
                    messages=messages, temperature=temperature, max_tokens=max_tokens
                ) as stream:
                    answer = _print_answer(stream, stderr)
                    history = [*messages, _make_message("assistant", answer)]
            except (KeyboardInterrupt, grpc.RpcError) as error:
                if not interactive:
                    raise
                cause = error.details() if isinstance(error, grpc.RpcError) else "stopped"
                cause = replace_control_characters(cause or "")
                stderr.print(f"{cause}; that turn is forgotten", style="yellow")


def _make_message(role: str, text: str) -> dict[str, str]:
    # Python keeps input that is not UTF-8 as lone surrogates, which cannot be sent.
    return {"role": role, "content": text.encode(errors="replace").decode()}


def _read_lines(interactive: bool) -> Iterator[str]:
    """Yield the non-empty lines of standard input."""
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives input() its editing keys
    with contextlib.suppress(EOFError):
        while True:
            line = input("\n> " if interactive else "").strip()
            if line:
                yield line
    if interactive:
        print()


def _print_answer(stream: Stream, stderr: Console) -> str:
    """Print an answer as it streams in, followed by its summary. Returns the answer's text."""
    replies = []
    try:
        for reply in stream:
            replies.append(reply)
            text = replace_control_characters(reply.text) if sys.stdout.isatty() else reply.text
            print(text, end="", flush=True)
    finally:
        if replies:
            print(flush=True)
    stderr.print(_format_summary(replies[-1]), style="dim")
    return "".join(reply.text for reply in replies)


def _format_summary(last_reply: GenerateReply) -> str:
    trace = last_reply.trace
    usage = last_reply.usage
    parts = []
    workers = [name for name in (trace.prefill_worker, trace.decode_worker) if name]
    if workers:
        parts.append(" -> ".join(workers))
    parts.append(f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached")
    parts.append(f"queue {format_duration(trace.queue_seconds)}")
    parts.append(f"prefill {format_duration(trace.prefill_seconds)}")
    if trace.transport:
        parts.append(f"transfer {format_duration(trace.transfer_seconds)}")
    parts.append(f"{usage.completion_tokens} tokens in {format_duration(trace.decode_seconds)}")
    if last_reply.finish_reason != "stop":
        parts.append(f"cut short ({last_reply.finish_reason})")
    return f"[{', '.join(parts)}]"

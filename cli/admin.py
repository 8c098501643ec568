"""The commands that operate a running deployment, through the router's Admin service."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import ConfigError, DeploymentError
from .remote import LOCAL, Address, Ca, Tls, rpc_errors

Worker = Annotated[str, typer.Argument(help="Its name, such as decode-0.")]
Token = Annotated[
    str | None,
    typer.Option(envvar="KVSPAN_ADMIN_TOKEN", help="Default: the one that a local router made."),
]


def drain(
    worker: Worker,
    stop: Annotated[bool, typer.Option("--stop", help="End the worker afterwards.")] = False,
    seconds: Annotated[
        float | None, typer.Option(help="Recompute what has not moved by then. Default: 60.")
    ] = None,
    address: Address = LOCAL,
    token: Token = None,
    tls: Tls = False,
    ca: Ca = None,
) -> None:
    """Take a worker out of rotation, and move its running requests elsewhere."""
    reply = _call(address, token, ca or tls, "Drain", worker=worker, seconds=seconds, stop=stop)
    print(f"{worker} is {'stopped' if stop else 'drained'}; answers moved: {reply.answers}")


def restore(
    worker: Worker, address: Address = LOCAL, token: Token = None, tls: Tls = False, ca: Ca = None
) -> None:
    """Put a drained worker back in rotation."""
    _call(address, token, ca or tls, "Restore", worker=worker)
    print(f"{worker} is restored")


def scale(
    role: Annotated[str, typer.Argument(help="prefill or decode.")],
    replicas: Annotated[int, typer.Argument(min=0, max=2**31 - 1, help="How many to have.")],
    address: Address = LOCAL,
    token: Token = None,
    tls: Tls = False,
    ca: Ca = None,
) -> None:
    """Start workers, or drain and stop them, while serving."""
    reply = _call(address, token, ca or tls, "Scale", role=role, replicas=replicas)
    print(f"{role} workers: {', '.join(reply.workers) or 'none'}")


def switch(
    worker: Worker, address: Address = LOCAL, token: Token = None, tls: Tls = False, ca: Ca = None
) -> None:
    """Drain a worker, and give it the other role."""
    reply = _call(address, token, ca or tls, "Switch", worker=worker)
    print(f"{worker} is now {reply.worker}")


def checkpoint(
    address: Address = LOCAL, token: Token = None, tls: Tls = False, ca: Ca = None
) -> None:
    """Save every worker's prefix cache to checkpoint_dir."""
    workers = _call(address, token, ca or tls, "Checkpoint").workers
    for saved in workers:
        if not saved.problem:
            print(f"{saved.worker}: {saved.tokens:,} tokens, {saved.bytes / 2**20:,.1f} MiB")
    if problems := [f"{saved.worker}: {saved.problem}" for saved in workers if saved.problem]:
        raise DeploymentError(f"not saved: {'; '.join(problems)}")


COMMANDS = (drain, restore, scale, switch, checkpoint)


def _call(address: str, token: str | None, tls: bool | Path, method: str, **fields: Any) -> Any:
    from ..proto import admin_pb2, admin_pb2_grpc
    from ..router.admin_token import find_token
    from ..router.client import bearer_metadata, open_channel

    token = token or find_token(address)
    if not token:
        raise ConfigError(
            f"no router of yours on this machine has left a token for {address}: "
            "check --address, or put router.admin_token in KVSPAN_ADMIN_TOKEN"
        )
    if not (token.isascii() and token.isprintable()):
        raise ConfigError("--token: must be printable ASCII")
    request = getattr(admin_pb2, f"{method}Request")(**fields)
    with open_channel(address, tls) as channel, rpc_errors(address):
        return getattr(admin_pb2_grpc.AdminStub(channel), method)(
            request, metadata=bearer_metadata(token)
        )

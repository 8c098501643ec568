"""The commands that operate a running deployment, through the router's Admin service."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import ConfigError, DeploymentError
from .remote import DEFAULT_ADDRESS, Address, Ca, Tls, translate_rpc_errors

WorkerArgument = Annotated[str, typer.Argument(help="The worker's name, such as decode-0.")]
AdminToken = Annotated[
    str | None,
    typer.Option(
        envvar="KVSPAN_ADMIN_TOKEN",
        help="The admin token. Default: the one that your router on this machine generated.",
    ),
]


def drain(
    worker: WorkerArgument,
    stop: Annotated[bool, typer.Option("--stop", help="Stop the worker afterwards.")] = False,
    seconds: Annotated[
        float | None,
        typer.Option(help="Recompute requests that have not moved in this time. Default: 60."),
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    token: AdminToken = None,
    tls: Tls = False,
    ca: Ca = None,
) -> None:
    """Take a worker out of rotation, and move its running requests to other workers."""
    admin = _AdminClient(address, token, tls=ca or tls)
    reply = admin.call("Drain", worker=worker, seconds=seconds, stop=stop)
    print(f"{worker} is {'stopped' if stop else 'drained'}; answers moved: {reply.answers}")


def restore(
    worker: WorkerArgument,
    address: Address = DEFAULT_ADDRESS,
    token: AdminToken = None,
    tls: Tls = False,
    ca: Ca = None,
) -> None:
    """Put a drained worker back in rotation."""
    admin = _AdminClient(address, token, tls=ca or tls)
    admin.call("Restore", worker=worker)
    print(f"{worker} is restored")


def scale(
    role: Annotated[str, typer.Argument(help="The role to scale: prefill or decode.")],
    replicas: Annotated[
        int, typer.Argument(min=0, max=2**31 - 1, help="The new number of workers.")
    ],
    address: Address = DEFAULT_ADDRESS,
    token: AdminToken = None,
    tls: Tls = False,
    ca: Ca = None,
) -> None:
    """Change the number of workers in a role, without interrupting service."""
    admin = _AdminClient(address, token, tls=ca or tls)
    reply = admin.call("Scale", role=role, replicas=replicas)
    print(f"{role} workers: {', '.join(reply.workers) or 'none'}")


def switch(
    worker: WorkerArgument,
    address: Address = DEFAULT_ADDRESS,
    token: AdminToken = None,
    tls: Tls = False,
    ca: Ca = None,
) -> None:
    """Drain a worker, and restart it in the other role."""
    admin = _AdminClient(address, token, tls=ca or tls)
    reply = admin.call("Switch", worker=worker)
    print(f"{worker} is now {reply.worker}")


def checkpoint(
    address: Address = DEFAULT_ADDRESS, token: AdminToken = None, tls: Tls = False, ca: Ca = None
) -> None:
    """Save a snapshot of every worker's prefix cache to checkpoint_dir."""
    admin = _AdminClient(address, token, tls=ca or tls)
    problems = []
    for result in admin.call("Checkpoint").workers:
        if result.problem:
            problems.append(f"{result.worker}: {result.problem}")
        else:
            print(f"{result.worker}: {result.tokens:,} tokens, {result.bytes / 2**20:,.1f} MiB")
    if problems:
        raise DeploymentError(f"not saved: {'; '.join(problems)}")


COMMANDS = (drain, restore, scale, switch, checkpoint)


@dataclass(frozen=True)
class _AdminClient:
    address: str
    token: str | None
    tls: bool | Path

    def call(self, method: str, **fields: Any) -> Any:
        """Call a method of proto/admin.proto, with `fields` as its request message."""
        from ..core.channels import bearer_metadata, open_channel
        from ..proto import admin_pb2, admin_pb2_grpc
        from ..router.admin_token import find_token

        token = self.token or find_token(self.address)
        if not token:
            raise ConfigError(
                f"no router of yours on this machine has left a token for {self.address}: "
                "check --address, or put router.admin_token in KVSPAN_ADMIN_TOKEN"
            )
        if not (token.isascii() and token.isprintable()):
            raise ConfigError("--token: must be printable ASCII")
        request = getattr(admin_pb2, f"{method}Request")(**fields)
        with open_channel(self.address, self.tls) as channel, translate_rpc_errors(self.address):
            rpc = getattr(admin_pb2_grpc.AdminStub(channel), method)
            return rpc(request, metadata=bearer_metadata(token))

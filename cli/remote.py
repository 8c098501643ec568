"""What the commands that call a running router have in common."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import DeploymentError

LOCAL = "127.0.0.1:50051"


def _checked_address(address: str) -> str:
    if address.lower().startswith(("http://", "https://")):
        raise typer.BadParameter(f"expected the HOST:PORT of gRPC, such as {LOCAL}, not a URL")
    return address


def _checked_key(key: str | None) -> str | None:
    if key and not (key.isascii() and key.isprintable()):
        raise typer.BadParameter("must be printable ASCII")
    return key


Address = Annotated[
    str,
    typer.Option(
        envvar="KVSPAN_ADDRESS", help="The router's gRPC HOST:PORT.", callback=_checked_address
    ),
]
ApiKey = Annotated[
    str | None,
    typer.Option(envvar="KVSPAN_API_KEY", help="If the router has one.", callback=_checked_key),
]
Tls = Annotated[bool, typer.Option("--tls", help="Use TLS, trusting the public authorities.")]
Ca = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="Use TLS, trusting this PEM certificate."),
]


@contextlib.contextmanager
def rpc_errors(address: str) -> Iterator[None]:
    """Turns a failed call into an error of one line."""
    import grpc

    try:
        yield
    except grpc.RpcError as error:
        problem = printable(error.details() or error.code().name)
        if problem.startswith("wrong or missing API key"):
            problem = "wrong or missing API key: give --api-key, or set KVSPAN_API_KEY"
        raise DeploymentError(f"{address}: {problem}") from None


def printable(text: str) -> str:
    """Without the control characters by which others' text could command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"

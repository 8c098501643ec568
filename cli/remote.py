"""Options and error handling that the commands which call a running router share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import DeploymentError
from .output import replace_control_characters

DEFAULT_ADDRESS = "127.0.0.1:50051"


def _validate_address(address: str) -> str:
    if address.lower().startswith(("http://", "https://")):
        raise typer.BadParameter(
            f"expected the HOST:PORT of gRPC, such as {DEFAULT_ADDRESS}, not a URL"
        )
    return address


def _validate_api_key(key: str | None) -> str | None:
    if key and not (key.isascii() and key.isprintable()):
        raise typer.BadParameter("must be printable ASCII")
    return key


Address = Annotated[
    str,
    typer.Option(
        envvar="KVSPAN_ADDRESS", help="The router's gRPC HOST:PORT.", callback=_validate_address
    ),
]
ApiKey = Annotated[
    str | None,
    typer.Option(
        envvar="KVSPAN_API_KEY",
        help="The API key, if the server requires one.",
        callback=_validate_api_key,
    ),
]
Tls = Annotated[bool, typer.Option("--tls", help="Use TLS, trusting the public CAs.")]
Ca = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="Use TLS, trusting this PEM certificate."),
]


@contextlib.contextmanager
def translate_rpc_errors(address: str) -> Iterator[None]:
    """Raise a failed gRPC call as a DeploymentError with a one-line message."""
    import grpc

    try:
        yield
    except grpc.RpcError as error:
        problem = replace_control_characters(error.details() or error.code().name)
        if problem.startswith("wrong or missing API key"):
            problem = "wrong or missing API key: give --api-key, or set KVSPAN_API_KEY"
        raise DeploymentError(f"{address}: {problem}") from None

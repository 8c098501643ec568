"""Channels to a router's gRPC port, and the bearer tokens that public calls carry."""

from __future__ import annotations

import hmac
from pathlib import Path
from typing import Any

import grpc

# A slow reader gets its backlog of tokens as one message, which logprobs can make large.
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Find the next router soon, when one has died.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
]

# The header of a Generate call whose request runs, and the trailer of an error that a router sends
# itself. By these a client tells a lost router from one that has refused or failed its request.
ACCEPTED_METADATA = ("kvspan-accepted", "true")
FINAL_METADATA = ("kvspan-final", "true")

# True trusts the public certificate authorities. A PEM file's path trusts only those in the file.
Tls = bool | str | Path


def open_channel(address: str, tls: Tls = False, api: Any = grpc) -> Any:
    """Open a channel to a router. `api` is `grpc` or `grpc.aio`."""
    if tls is False:
        return api.insecure_channel(address, options=_OPTIONS)
    roots = None if tls is True else Path(tls).expanduser().read_bytes()
    return api.secure_channel(address, grpc.ssl_channel_credentials(roots), options=_OPTIONS)


def bearer_metadata(key: str | None) -> tuple[tuple[str, str], ...]:
    """Return the call metadata that presents an API key or a token."""
    return (("authorization", f"Bearer {key}"),) if key else ()


def has_bearer_secret(authorization: bytes, secret: bytes) -> bool:
    scheme, _, credentials = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(credentials.strip(), secret)

"""The private gRPC service of a worker, and how to call it.

Messages are msgpack, decoded against their declared types, so nothing is ever unpickled.
Every call carries the deployment's secret.

    Exchange  stream of list[Command] -> stream of Update    router to worker
    Report    None -> Report                                 router to worker
    Save      None -> SaveResult                             router to worker
    Check     Peer -> CheckResult                            router to worker
    Export    see transfer/protocol.py                       worker to worker

When an Exchange call ends, the worker drops the requests that came in on it.
"""

from __future__ import annotations

import hmac
from collections.abc import Callable
from typing import Any

import grpc
import msgspec

from .messages import CheckResult, Command, Peer, Report, SaveResult, Update

SERVICE = "kvspan.internal.Worker"
OPTIONS = [
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
]
Commands = list[Command]

_SECRET_KEY = "kvspan-secret"
encode: Callable[[Any], bytes] = msgspec.msgpack.encode


def decoder(message_type: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(message_type).decode


def open_dns_channel(address: str) -> grpc.aio.Channel:
    """Open a channel to a HOST:PORT that came from outside the deployment.

    Without a scheme, gRPC would take a host such as `unix` or `xds` for the name of a resolver.
    """
    return grpc.aio.insecure_channel(f"dns:///{address}", options=OPTIONS)


def secret_metadata(secret: str) -> grpc.aio.Metadata:
    return grpc.aio.Metadata((_SECRET_KEY, secret))


async def require_secret(context: grpc.aio.ServicerContext, secret: str) -> None:
    """End the call unless it carries the secret."""
    metadata = context.invocation_metadata() or ()
    given = next((value for key, value in metadata if key == _SECRET_KEY), "")
    if not hmac.compare_digest(str(given).encode(), secret.encode()):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing secret")


class WorkerChannel:
    """A connection to one worker. Create and use it on one event loop."""

    def __init__(self, address: str, secret: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, options=OPTIONS)
        self._metadata = secret_metadata(secret)

    def stream(self, method: str, reply_type: Any) -> grpc.aio.StreamStreamCall:
        call = self._channel.stream_stream(f"/{SERVICE}/{method}", encode, decoder(reply_type))
        return call(metadata=self._metadata)

    def exchange(self) -> grpc.aio.StreamStreamCall:
        return self.stream("Exchange", Update)

    async def report(self, timeout: float) -> Report:
        call = self._channel.unary_unary(f"/{SERVICE}/Report", encode, decoder(Report))
        return await call(None, metadata=self._metadata, timeout=timeout)

    async def save(self, timeout: float) -> SaveResult:
        call = self._channel.unary_unary(f"/{SERVICE}/Save", encode, decoder(SaveResult))
        return await call(None, metadata=self._metadata, timeout=timeout)

    async def check(self, producer: Peer, timeout: float) -> CheckResult:
        call = self._channel.unary_unary(f"/{SERVICE}/Check", encode, decoder(CheckResult))
        return await call(producer, metadata=self._metadata, timeout=timeout)

    async def close(self) -> None:
        await self._channel.close()

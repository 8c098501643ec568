"""What a transport does: read bytes from a peer's staging into our own."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from msgspec import Struct


class Endpoint(Struct, frozen=True):
    """How to read one rank's staging."""

    name: str  # new with every start of the process
    metadata: bytes
    address: int
    size: int
    gpu: int | None  # None for host memory


class Read(NamedTuple):
    remote: int  # offset in the peer's staging
    local: int
    size: int


class Transport(Protocol):
    name: str
    fabric: str  # what it really runs on: "rdma", "tcp" or "shared memory"
    endpoint: Endpoint

    def read(self, peer: Endpoint, reads: Sequence[Read]) -> Future[None]:
        """The future ends, with or without a SpanError, only when no more bytes can land.

        It cannot be cancelled, and it never ends if the peer is frozen: bring your own deadline.
        Success does not show that the source still held the span, only a lease does.
        """
        ...

    def close(self) -> None: ...


def when_all(jobs: Sequence[asyncio.Future[Any]]) -> asyncio.Future[None]:
    """Ends with the first error, if any, but only when no job can touch its buffer any more."""

    async def wait() -> None:
        for result in await asyncio.gather(*jobs, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    return asyncio.ensure_future(wait())

"""What a transport does: read bytes from a peer's staging into our own."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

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
    endpoint: Endpoint

    def read(self, peer: Endpoint, reads: Sequence[Read]) -> Future[None]:
        """The future ends, with or without a SpanError, only when no more bytes can land.

        It cannot be cancelled, and it never ends if the peer is frozen: bring your own deadline.
        Success does not show that the source still held the span, only a lease does.
        """
        ...

    def close(self) -> None: ...

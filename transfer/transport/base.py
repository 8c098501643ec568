"""What a transport does: read bytes from a peer's staging into our own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import Struct

from ..span.manifest import SpanError

if TYPE_CHECKING:
    from torch import Tensor


class StagingEndpoint(Struct, frozen=True):
    """How to read one rank's staging."""

    name: str  # the transport's, a dash, and something new with every start of the process
    metadata: bytes
    address: int
    size: int
    gpu: int | None  # None for host memory
    machine: str = ""  # the same for all ranks under one kernel
    ports: tuple[int, ...] = ()  # on which the transport listens for TCP


class ReadRange(NamedTuple):
    remote_offset: int  # offset in the peer's staging
    local_offset: int
    size: int


class Transport(Protocol):
    name: str
    endpoint: StagingEndpoint

    @property
    def fabric(self) -> str:
        """What it really runs on: "rdma", "tcp" or "shared memory". A read can change it."""
        ...

    def read(self, peer: StagingEndpoint, reads: Sequence[ReadRange]) -> Future[None]:
        """The future ends, with or without a SpanError, only when no more bytes can land.

        It cannot be cancelled, and it never ends if the peer is frozen: bring your own deadline.
        Success does not show that the source still held the span, only a lease does.
        """
        ...

    def close(self) -> None:
        """Let go of the memory. Reads that are still under way then end with a SpanError."""
        ...


@dataclass(eq=False)
class ReadJob:
    """One call of `read`, on its way through a transport's thread."""

    peer: StagingEndpoint
    reads: Sequence[ReadRange]
    future: Future[None] = field(default_factory=Future)
    succeeded: Callable[[], None] = lambda: None
    handle: Any = None  # whatever the transport has posted for it
    retried: bool = False

    def __post_init__(self) -> None:
        self.future.set_running_or_notify_cancel()

    def begin(
        self, own: StagingEndpoint, watch: Callable[[StagingEndpoint, int], Callable[[], None]]
    ) -> None:
        """Check the read, and have its fabric watched. Nothing may be posted before this."""
        if own.name.partition("-")[0] != self.peer.name.partition("-")[0]:
            raise ValueError(f"{self.peer.name} uses another transfer.backend")
        check_ranges([(read.local_offset, read.size) for read in self.reads], own.size)
        check_ranges([(read.remote_offset, read.size) for read in self.reads], self.peer.size)
        self.reads = [read for read in self.reads if read.size]
        self.succeeded = watch(self.peer, sum(read.size for read in self.reads))

    def end(self, error: object = None) -> None:
        self.handle = None
        if error:
            self.future.set_exception(SpanError(f"the read failed: {error}"))
        else:
            self.succeeded()
            self.future.set_result(None)


def check_ranges(ranges: Sequence[tuple[int, int]], staging_size: int) -> None:
    for offset, size in ranges:
        if not 0 <= offset <= offset + size <= staging_size:
            raise ValueError(f"bytes [{offset}, {offset + size}) lie outside staging")


TransportFactory = Callable[["Tensor"], Transport]

"""The interface of a transport, which reads bytes from a peer's staging into this rank's."""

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
    """What a peer needs in order to read one rank's staging."""

    name: str  # the transport's name, a dash, and an id that is new with every start of the process
    metadata: bytes  # opaque to all but the transport
    address: int
    size: int
    gpu: int | None  # None for host memory
    machine: str = ""  # the same for all ranks under one Linux kernel
    ports: tuple[int, ...] = ()  # on which the transport listens for TCP
    pid: int = 0
    pid_namespace: int = 0  # its inode, without which `pid` means nothing to a peer
    ipc_handle: bytes = b""  # CUDA's, if the staging is GPU memory


class ReadRange(NamedTuple):
    """One contiguous read, from an offset in the peer's staging to an offset in this rank's."""

    remote_offset: int
    local_offset: int
    size: int


class Transport(Protocol):
    """Reads from peers into one rank's staging, and lets peers read that staging."""

    name: str
    endpoint: StagingEndpoint

    @property
    def fabric(self) -> str:
        """What really carries the bytes: "rdma", "tcp" or "shared memory". A read can change it."""
        ...

    def read(self, peer: StagingEndpoint, reads: Sequence[ReadRange]) -> Future[None]:
        """Start a read. The future ends, perhaps with a SpanError, only when no byte can land.

        A read cannot be cancelled, and may never end if the peer is frozen, so the caller needs a
        deadline of its own. Success does not show that the peer still held the span. Only a lease
        shows that.
        """
        ...

    def close(self) -> None:
        """Stop using the staging memory. Reads that are still under way end with a SpanError."""
        ...


TransportFactory = Callable[["Tensor"], Transport]  # takes the staging memory


@dataclass(eq=False)
class ReadJob:
    """One call of `Transport.read`, as the transport's thread tracks it."""

    peer: StagingEndpoint
    reads: Sequence[ReadRange]
    future: Future[None] = field(default_factory=Future)
    on_success: Callable[[], None] = lambda: None
    handle: Any = None  # whatever the transport has posted for this read
    retried: bool = False

    def __post_init__(self) -> None:
        self.future.set_running_or_notify_cancel()  # so that it cannot be cancelled

    def begin(
        self, local: StagingEndpoint, watch: Callable[[StagingEndpoint, int], Callable[[], None]]
    ) -> None:
        """Validate the read, and pass it to `FabricMonitor.watch`. Call this before posting it."""
        if local.name.partition("-")[0] != self.peer.name.partition("-")[0]:
            raise ValueError(f"{self.peer.name} uses another transfer.backend")
        check_ranges(self.local_ranges(), local.size)
        check_ranges(self.remote_ranges(), self.peer.size)
        self.reads = [read for read in self.reads if read.size]
        self.on_success = watch(self.peer, sum(read.size for read in self.reads))

    def local_ranges(self) -> list[tuple[int, int]]:
        """Return each (offset, size) in this rank's staging."""
        return [(read.local_offset, read.size) for read in self.reads]

    def remote_ranges(self) -> list[tuple[int, int]]:
        """Return each (offset, size) in the peer's staging."""
        return [(read.remote_offset, read.size) for read in self.reads]

    def end(self, error: object = None) -> None:
        """End the future. Call this only when no more bytes can land."""
        self.handle = None
        if error:
            self.future.set_exception(SpanError(f"the read failed: {error}"))
        else:
            self.on_success()
            self.future.set_result(None)


def check_ranges(ranges: Sequence[tuple[int, int]], staging_size: int) -> None:
    """Raise ValueError unless every (offset, size) lies inside staging."""
    for offset, size in ranges:
        if not 0 <= offset <= offset + size <= staging_size:
            raise ValueError(f"bytes [{offset}, {offset + size}) lie outside staging")

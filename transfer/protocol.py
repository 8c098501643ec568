"""The messages of one hand-over, on a worker's Export call. The payload itself goes by transport.

    receiver                          sender
    Pull ---------------------------> starts computing
         <--------------------------- Offer
    plans; for each chunk:
         <--------------------------- Staged     the chunk's lease begins
    reads it, verifies it
    Fetched ------------------------>
         <--------------------------- Held       the lease ends
    scatters it

A transport cannot revoke a read: a late one succeeds, with whatever the source holds by then.
So a chunk counts only once the sender confirms that it held the bytes until after the read.
Either side ends the hand-over by ending the call.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct

from ..core.messages import RoutingHints
from ..core.parallel import ParallelConfig
from .span.manifest import Manifest
from .transport.base import StagingEndpoint


@dataclass(frozen=True)
class Deadlines:
    """In seconds. Waiting in a sender's queue has no deadline, as long as the sender is alive."""

    heartbeat: float = 1.0  # the longest that a sender stays silent
    silence: float = 8.0  # the longest that a receiver puts up with that
    read: float = 20.0  # for one chunk
    lease: float = 60.0  # for the receiver to fetch a staged chunk


class Pull(Struct, frozen=True, tag=True):
    receiver: str
    tokens: list[int]
    parallel: ParallelConfig
    chunk_bytes: int
    salt: str = ""
    starts: tuple[int, int] = (0, 0)  # as `Span.start` and `Span.window_start`
    compute: bool = True  # if not, the sender refuses what it has not cached
    hints: RoutingHints = RoutingHints()


class Fetched(Struct, frozen=True, tag=True):
    chunk: int


class Offer(Struct, frozen=True, tag=True):
    manifest: Manifest
    endpoints: list[StagingEndpoint]  # by holder


class Staged(Struct, frozen=True, tag=True):
    chunk: int
    offset: int  # in every holder's staging
    compute_seconds: float  # spent on the span so far
    seconds_since_compute: float
    cached_tokens: int = 0  # that the sender did not compute for this span


class Held(Struct, frozen=True, tag=True):
    chunk: int


class Heartbeat(Struct, frozen=True, tag=True):
    pass


class Refusal(Struct, frozen=True, tag=True):
    reason: str


ReceiverMessage = Pull | Fetched
SenderMessage = Offer | Staged | Held | Heartbeat | Refusal


class TransferStream(Protocol):
    """One end of the call. `read` gives something that is no message once the call has ended."""

    async def read(self) -> Any: ...

    async def write(self, message: Any, /) -> None: ...

"""The messages of one KV transfer, on a worker's Export call. A transport carries the payload.

    receiver                          sender
    Pull ---------------------------> starts computing
         <--------------------------- Offer
    plans; for each chunk, in the order that the sender chooses:
         <--------------------------- Staged     the chunk's lease begins
    reads it, verifies it
    Fetched ------------------------>
         <--------------------------- Held       the lease ends
    scatters it

A transport cannot revoke a read: a late one succeeds, with whatever the source holds by then.
So a chunk counts only once the sender confirms that it held the bytes until after the read.
Either side ends the transfer by ending the call.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct

from ..core.messages import RoutingHints
from ..core.parallel import ParallelConfig
from ..core.prompt import Prompt
from .span.manifest import Manifest
from .transport.base import StagingEndpoint


@dataclass(frozen=True)
class Deadlines:
    """The time limits of a transfer, in seconds.

    Waiting in a sender's queue has no limit, as long as the sender is alive.
    """

    heartbeat: float = 1.0  # the longest time for which a sender sends no message
    silence: float = 8.0  # the longest time for which a receiver waits for a message
    read: float = 20.0  # to read one chunk
    lease: float = 60.0  # for the receiver to fetch a staged chunk
    # For a dense span's manifest. Unlike a worker's, a producer's heartbeats outlive a hung step.
    produce: float = 300.0
    download: float = 600.0  # for a receiver to read all of a dense span, however steadily it does


class Pull(Struct, frozen=True, tag=True):
    """The receiver's request for the KV cache of all of `prompt`, sharded for its own layout."""

    receiver: str
    prompt: Prompt
    parallel: ParallelConfig
    chunk_bytes: int
    starts: tuple[int, int] = (0, 0)  # `Span.start` and `Span.window_start`
    compute: bool = True  # if false, the sender refuses unless it has all the tokens cached
    hints: RoutingHints = RoutingHints()
    request_id: int = 0  # the router's, under which the sender reports the prompt as queued


class Fetched(Struct, frozen=True, tag=True):
    """The receiver has read and verified a chunk."""

    chunk: int


class Offer(Struct, frozen=True, tag=True):
    """The sender's description of the span, and of where to read it."""

    manifest: Manifest
    endpoints: list[StagingEndpoint]  # by sending rank


class Staged(Struct, frozen=True, tag=True):
    """A chunk is ready in the sender's staging, and its lease begins."""

    chunk: int
    offset: int  # in the staging of every sending rank
    compute_seconds: float  # spent on the span so far
    seconds_since_compute: float
    cached_tokens: int = 0  # that the sender did not have to compute for this span


class Held(Struct, frozen=True, tag=True):
    """The sender confirms that it held a chunk's bytes until the receiver had fetched them."""

    chunk: int


class Heartbeat(Struct, frozen=True, tag=True):
    """The sender and all its ranks are alive."""


class Refusal(Struct, frozen=True, tag=True):
    """The sender will not send the span, or the rest of it."""

    reason: str


ReceiverMessage = Pull | Fetched
SenderMessage = Offer | Staged | Held | Heartbeat | Refusal


class TransferStream(Protocol):
    """One end of the Export call."""

    async def read(self) -> Any:
        """Return the next message, or a value of some other type once the call has ended."""
        ...

    async def write(self, message: Any, /) -> None: ...

"""What a worker tells its ranks to do with one chunk. Plain values, which can cross processes."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from ...core.messages import Tier
from ..span.file_format import SnapshotHeader
from ..span.work import RankChunk
from ..transport.base import ReadRange, StagingEndpoint


class Gather(Struct, frozen=True, tag=True):
    """Copy a load from the pages to the buffer at `offset`, with checksums."""

    rank_chunk: RankChunk
    offset: int


class Fetch(Struct, frozen=True, tag=True):
    """Read a load from its holders into the buffer, and verify it."""

    rank_chunk: RankChunk
    offset: int
    reads: list[tuple[StagingEndpoint, list[ReadRange]]]


class CopyIn(Struct, frozen=True, tag=True):
    """Put a load's parcels, which are at hand, into the buffer, and verify them."""

    rank_chunk: RankChunk
    offset: int
    segments: list[bytes]


class Scatter(Struct, frozen=True, tag=True):
    """Copy the load that was last verified in the buffer to the pages."""

    offset: int


class WriteChunk(Struct, frozen=True, tag=True):
    """Gather a load from one tier, and write each parcel at its `remote` place in a draft."""

    rank_chunk: RankChunk
    offset: int
    tier: Tier
    path: str


class ReadChunk(Struct, frozen=True, tag=True):
    """Piece a load together in the buffer, out of loads that were stowed, and verify it."""

    rank_chunk: RankChunk
    offset: int
    saved_chunks: list[RankChunk]
    paths: list[str]  # by holder


class FileOp(Struct, frozen=True, tag=True):
    """One step in the life of a rank's checkpoint file: see archive.py."""

    action: Literal["begin", "finish", "discard", "prune"]
    path: str
    header: SnapshotHeader
    index: bytes = b""


TransferCommand = Gather | Fetch | CopyIn | Scatter | WriteChunk | ReadChunk | FileOp


class TransferExecutor(Protocol):
    """The ranks of one worker."""

    @property
    def endpoints(self) -> list[StagingEndpoint]: ...

    def execute_transfer(self, commands: Sequence[TransferCommand]) -> asyncio.Future[Any]:
        """Give each rank its order, at once. The future ends, well or not, when all have."""
        ...

    async def ping(self) -> None:
        """Returns once every rank has answered."""
        ...

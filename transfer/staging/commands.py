"""The transfer commands that a worker gives its ranks. They are plain values that cross processes.

In every command, `offset` is the position of the chunk's buffer in the rank's staging.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from ...core.messages import Tier
from ..span.dense import RankTile
from ..span.file_format import SnapshotHeader
from ..span.work import RankChunk
from ..transport.base import ReadRange, StagingEndpoint

FileAction = Literal["begin", "finish", "discard", "prune"]


class Gather(Struct, frozen=True, tag=True):
    """Copy this rank's share of a chunk from the pages into staging, and add checksums.

    With `after_step`, the sender promises that no later job writes the chunk's rows. The copy then
    starts as soon as that step has passed the chunk's layers.
    """

    rank_chunk: RankChunk
    offset: int
    after_step: int | None = None


class Fetch(Struct, frozen=True, tag=True):
    """Read this rank's share of a chunk from the sending ranks into staging, and verify it."""

    rank_chunk: RankChunk
    offset: int
    reads: list[tuple[StagingEndpoint, list[ReadRange]]]


class CopyIn(Struct, frozen=True, tag=True):
    """Copy the given bytes of this rank's share of a chunk into staging, and verify them."""

    rank_chunk: RankChunk
    offset: int
    segments: list[bytes]


class Scatter(Struct, frozen=True, tag=True):
    """Copy the chunk that was last verified in this buffer to the pages."""

    offset: int


class WriteChunk(Struct, frozen=True, tag=True):
    """Gather this rank's share of a chunk from one tier, and write it to its snapshot file.

    Each segment goes to its `remote_offset` in the file.
    """

    rank_chunk: RankChunk
    offset: int
    tier: Tier
    path: str


class ReadChunk(Struct, frozen=True, tag=True):
    """Read this rank's share of a chunk from snapshot files into staging, and verify it.

    The rows are resharded if the files have another layout.
    """

    rank_chunk: RankChunk
    offset: int
    saved_chunks: list[RankChunk]  # the chunks of the files that overlap this one
    paths: list[str]  # by the rank that saved them


class FileOp(Struct, frozen=True, tag=True):
    """Run the function of span/file_format.py that `action` names on this rank's snapshot file."""

    action: FileAction
    path: str
    header: SnapshotHeader
    index: bytes = b""


class ReceiveTiles(Struct, frozen=True, tag=True):
    """Read this rank's tiles of a dense span into staging, and check that they are finite.

    The reads are from the memory of `peer` or, without one, from `data`.
    """

    tiles: list[RankTile]
    offset: int
    reads: list[ReadRange]
    peer: StagingEndpoint | None = None
    data: bytes = b""


class ScatterTiles(Struct, frozen=True, tag=True):
    """Copy tiles that every rank has received from staging to the pages."""

    tiles: list[RankTile]
    offset: int


class GatherTiles(Struct, frozen=True, tag=True):
    """Return the bytes of this rank's rows of some tiles, straight from the pages."""

    tiles: list[RankTile]


DenseCommand = ReceiveTiles | ScatterTiles | GatherTiles
TransferCommand = Gather | Fetch | CopyIn | Scatter | WriteChunk | ReadChunk | FileOp | DenseCommand


class TransferExecutor(Protocol):
    """Runs transfer commands on the ranks of one worker."""

    @property
    def endpoints(self) -> list[StagingEndpoint]:
        """Each rank's staging, as peers address it."""
        ...

    def execute_transfer(self, commands: Sequence[TransferCommand]) -> asyncio.Future[Any]:
        """Give each rank its command before returning.

        The future ends only when every rank has finished, even if one of them fails. It gives
        the ranks' results.
        """
        ...

    async def ping(self) -> None:
        """Return once every rank has answered."""
        ...

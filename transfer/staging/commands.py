"""What a worker tells its ranks to do with one chunk. Plain values, which can cross processes."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from ...core.messages import Tier
from ..span.file_format import Label
from ..span.work import Load
from ..transport.base import Endpoint, Read


class Gather(Struct, frozen=True, tag=True):
    """Copy a load from the pages to the buffer at `offset`, with checksums."""

    load: Load
    offset: int


class Fetch(Struct, frozen=True, tag=True):
    """Read a load from its holders into the buffer, and verify it."""

    load: Load
    offset: int
    reads: list[tuple[Endpoint, list[Read]]]


class Fill(Struct, frozen=True, tag=True):
    """Put a load's parcels, which are at hand, into the buffer, and verify them."""

    load: Load
    offset: int
    parcels: list[bytes]


class Scatter(Struct, frozen=True, tag=True):
    """Copy the load that was last verified in the buffer to the pages."""

    offset: int


class Stow(Struct, frozen=True, tag=True):
    """Gather a load from one tier, and write each parcel at its `remote` place in a draft."""

    load: Load
    offset: int
    tier: Tier
    path: str


class Recall(Struct, frozen=True, tag=True):
    """Piece a load together in the buffer, out of loads that were stowed, and verify it."""

    load: Load
    offset: int
    stowed: list[Load]
    paths: list[str]  # by holder


class Filing(Struct, frozen=True, tag=True):
    """One step in the life of a rank's checkpoint file: see archive.py."""

    action: Literal["begin", "finish", "discard", "prune"]
    path: str
    label: Label
    index: bytes = b""


Order = Gather | Fetch | Fill | Scatter | Stow | Recall | Filing


class Ranks(Protocol):
    """The ranks of one worker."""

    @property
    def endpoints(self) -> list[Endpoint]: ...

    def order(self, orders: Sequence[Order]) -> asyncio.Future[Any]:
        """Give each rank its order, at once. The future ends, well or not, when all have."""
        ...

    async def ping(self) -> None:
        """Returns once every rank has answered."""
        ...

"""One rank's work for one chunk of a span."""

from __future__ import annotations

from msgspec import Struct

from .manifest import Cut, Piece


class Strip(Struct, frozen=True, array_like=True):
    """A piece, and the tensor of this worker's groups that it belongs to."""

    group: int
    tensor: int
    dtype: str  # in staging. Where the pages have another, the scatter converts
    piece: Piece


class Parcel(Struct, frozen=True, array_like=True):
    """One part of a chunk, and its bytes in the holder's buffer and in this rank's."""

    strips: tuple[Strip, ...]
    holder: int
    remote: int
    local: int
    size: int


class Load(Struct, frozen=True, array_like=True):
    """One rank's share of one chunk."""

    seal: int
    first_rows: list[int]  # of the span, by group
    cut: Cut
    parcels: list[Parcel]
    pages: list[list[int]]  # by group, of the blocks that the cut touches

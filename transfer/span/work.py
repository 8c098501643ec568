"""The description of one rank's work for one chunk of a span, which a worker sends to that rank."""

from __future__ import annotations

from msgspec import Struct

from .manifest import Cut, Piece


class TensorSlice(Struct, frozen=True, array_like=True):
    """A piece of a manifest, resolved to a tensor of one of this worker's cache groups."""

    group: int
    tensor: int
    dtype: str  # the dtype in staging. If the pages have another, the scatter converts to it
    piece: Piece


class Segment(Struct, frozen=True, array_like=True):
    """One contiguous read: the bytes of one part in one chunk."""

    slices: tuple[TensorSlice, ...]
    sender_rank: int
    remote_offset: int  # in the sending rank's buffer, or in its snapshot file
    local_offset: int  # in this rank's buffer
    size: int


class RankChunk(Struct, frozen=True, array_like=True):
    """One rank's share of one chunk."""

    checksum_seed: int
    first_rows: list[int]  # by group: the span's first row
    cut: Cut
    segments: list[Segment]
    pages: list[list[int]]  # by group: the pages of the blocks that the cut touches

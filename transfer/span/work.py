"""One rank's work for one chunk of a span."""

from __future__ import annotations

from msgspec import Struct

from .manifest import Cut, Piece


class TensorSlice(Struct, frozen=True, array_like=True):
    """A piece, and the tensor of this worker's groups that it belongs to."""

    group: int
    tensor: int
    dtype: str  # in staging. Where the pages have another, the scatter converts
    piece: Piece


class Segment(Struct, frozen=True, array_like=True):
    """One part of a chunk, and its bytes in the holder's buffer and in this rank's."""

    slices: tuple[TensorSlice, ...]
    sender_rank: int
    remote_offset: int
    local_offset: int
    size: int


class RankChunk(Struct, frozen=True, array_like=True):
    """One rank's share of one chunk."""

    checksum_seed: int
    first_rows: list[int]  # of the span, by group
    cut: Cut
    segments: list[Segment]
    pages: list[list[int]]  # by group, of the blocks that the cut touches

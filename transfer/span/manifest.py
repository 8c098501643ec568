"""The description of a span. docs/internals/spans.md explains the format.

Entry, Piece, Part, Cut and Chunk are also in checkpoint files, which later releases must open.
"""

from __future__ import annotations

from msgspec import Struct

VERSION = 1
CHECKSUM_BYTES = 4


class SpanError(ValueError):
    """A span cannot be trusted, or did not arrive. None of it may be used."""


class SpanEntry(Struct, frozen=True, array_like=True):
    """One whole tensor of one layer, with axes ("head", "token", ...). No layout enters it."""

    layer: int
    name: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    first_row: int  # the place in the sequence of row 0 on the token axis


class Piece(Struct, frozen=True, array_like=True):
    """Some heads of one tensor in some layers, for the tokens of every `hands`-th stripe."""

    name: str
    layers: tuple[int, ...]
    first_head: int
    num_heads: int
    dcp_rank: int = 0
    dcp_size: int = 1


class SpanPart(Struct, frozen=True, array_like=True):
    """What one sending rank has for one set of receiving ranks, who read it in one go.

    Its bytes are dense: layer after layer, within a layer piece after piece, each as
    [head][token][row]. Then come the checksums, one for each row, in the same order.
    """

    sender_rank: int
    pieces: tuple[Piece, ...]


class Cut(Struct, frozen=True, array_like=True):
    """Tokens [start, stop) of layers [first_layer, stop_layer)."""

    start: int
    stop: int
    first_layer: int
    stop_layer: int


class Chunk(Struct, frozen=True, array_like=True):
    """A cut of every part that travels together, with each part's bytes in its holder's buffer."""

    cut: Cut
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class Manifest(Struct, frozen=True):
    """What a sequence needs of tokens [start, stop) in order to resume at `stop`."""

    version: int
    fingerprint: str  # the model's identity
    token_hash: str  # the key of tokens [0, stop), in hex
    start: int
    stop: int
    entries: tuple[SpanEntry, ...]  # in model-layer order
    parts: tuple[SpanPart, ...]
    chunks: tuple[Chunk, ...]  # in token order, then in layer order

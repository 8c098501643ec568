"""The manifest, which describes a span. docs/internals/spans.md explains the format.

A span is the KV cache that a request needs in order to resume at some token. A row is what one
head of one tensor holds for one token.

The array-like structs here are also stored in snapshot files, which later releases must open. The
order of their fields must therefore not change.
"""

from __future__ import annotations

from msgspec import Struct

VERSION = 1
CHECKSUM_BYTES = 4


class SpanError(ValueError):
    """A span cannot be trusted, or did not arrive. None of it may be used."""


class SpanEntry(Struct, frozen=True, array_like=True):
    """One whole tensor of one layer, with axes ("head", "token", ...), before any sharding."""

    layer: int
    name: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    first_row: int  # the position in the sequence of row 0 on the token axis


class Piece(Struct, frozen=True, array_like=True):
    """A range of heads of one tensor, in some layers, for a share of the tokens.

    The tokens are those for which `position // STRIPE % dcp_size == dcp_rank`. Here `dcp_size` is
    a common multiple of the sender's and the receiver's DCP sizes.
    """

    name: str
    layers: tuple[int, ...]
    first_head: int
    num_heads: int
    dcp_rank: int = 0
    dcp_size: int = 1


class SpanPart(Struct, frozen=True, array_like=True):
    """The pieces that one sending rank has for one set of receiving ranks.

    Within a chunk, a part is contiguous, so a receiving rank needs only one read for it. Its bytes
    go layer after layer, and within a layer piece after piece, each as [head][token][row]. Then
    come the checksums, one for each row, in the same order.
    """

    sender_rank: int
    pieces: tuple[Piece, ...]


class Cut(Struct, frozen=True, array_like=True):
    """The extent of a chunk: tokens [start, stop) of layers [first_layer, stop_layer)."""

    start: int
    stop: int
    first_layer: int
    stop_layer: int


class Chunk(Struct, frozen=True, array_like=True):
    """The unit of transfer: what every part has within one cut."""

    cut: Cut
    offsets: tuple[int, ...]  # by part: where its bytes begin in the sending rank's buffer
    sizes: tuple[int, ...]  # by part


class Manifest(Struct, frozen=True):
    """The description of a span of tokens [start, stop), which resumes a request at `stop`."""

    version: int
    fingerprint: str  # the model's identity
    token_hash: str  # the prefix key of tokens [0, stop), in hex
    start: int
    stop: int
    entries: tuple[SpanEntry, ...]  # in model-layer order
    parts: tuple[SpanPart, ...]
    chunks: tuple[Chunk, ...]  # in token order, then in layer order

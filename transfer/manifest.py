"""The description of a span. It depends on no worker's block size or page layout."""

from __future__ import annotations

import hashlib

import numpy as np
from msgspec import Struct

VERSION = 1


class SpanError(ValueError):
    """A span cannot be trusted, or did not arrive. None of it may be used."""


class Entry(Struct, frozen=True, array_like=True):
    """One tensor of one layer: dense, head-major, with axes ("head", "token", ...)."""

    layer: int
    name: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    first_row: int  # the place in the sequence of row 0 on the token axis


class Chunk(Struct, frozen=True, array_like=True):
    """A part of the payload that travels alone: some consecutive entries, cut to some tokens.

    Entry `first_entry + i` takes bytes [offsets[i], offsets[i + 1]). After the last come the
    checksums, four bytes for each row, in the same order.
    """

    start: int
    stop: int
    first_entry: int
    offsets: tuple[int, ...]

    @property
    def entries(self) -> slice:
        return slice(self.first_entry, self.first_entry + len(self.offsets) - 1)


class Manifest(Struct, frozen=True):
    """What a sequence needs of tokens [start, stop) in order to resume at `stop`."""

    version: int
    fingerprint: str  # of the model
    token_hash: str  # of tokens [0, stop)
    start: int
    stop: int
    entries: tuple[Entry, ...]  # in model-layer order
    chunks: tuple[Chunk, ...]  # in token order, then in entry order


def hash_tokens(tokens: list[int]) -> str:
    return hashlib.sha256(np.array(tokens, "<u4").tobytes()).hexdigest()

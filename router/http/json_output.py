"""Encoding a reply piece by piece, so that a large one is never in memory whole."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import msgspec

from ..intake.threads import in_thread_if_long

_ITEMS_PER_PIECE = 64
_CHUNK_BYTES = 1 << 18


class LazyList:
    """A JSON array whose items are built only when they are encoded. It can be encoded once."""

    __slots__ = ("has_large_items", "items")

    def __init__(self, items: Iterable[Any], has_large_items: bool = False) -> None:
        self.items = items
        self.has_large_items = has_large_items


encode: Callable[[Any], bytes] = msgspec.json.Encoder(enc_hook=lambda lazy: list(lazy.items)).encode


def encode_pieces(value: Any) -> Iterator[bytes]:
    """Yield the bytes that `encode` would return, in pieces. Only a `LazyList` is divided."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"", encode(key))
            yield from encode_pieces(item)
        yield b"}"
    elif isinstance(value, LazyList):
        yield b"["
        items = iter(value.items)
        for index, item in enumerate(items):
            if index:
                yield b","
            if value.has_large_items:
                yield from encode_pieces(item)
            else:
                yield encode([item, *itertools.islice(items, _ITEMS_PER_PIECE - 1)])[1:-1]
        yield b"]"
    else:
        yield encode(value)


async def in_chunks(size: int, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Join pieces into chunks to send. `size` is as for `in_thread_if_long`."""

    def next_chunk() -> bytes:
        chunk = []
        num_bytes = 0
        for piece in pieces:
            chunk.append(piece)
            num_bytes += len(piece)
            if num_bytes >= _CHUNK_BYTES:
                break
        return b"".join(chunk)

    while chunk := await in_thread_if_long(size, next_chunk):
        yield chunk

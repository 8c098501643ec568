"""Checks the entries of a dense span, and cuts it into chunks. It copies nothing.

A dense span is the form in which spans enter and leave a deployment. Each entry is one whole
tensor, with no checksums, and no sharding on either side is visible in it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from ...cache.groups import KVCacheGroup, round_up
from ...cache.request_blocks import RequestBlocks
from ...core.dtypes import ITEM_SIZE
from ...core.parallel import RankInfo
from .manifest import SpanEntry, SpanError
from .span import Span, layer_order

MAX_CHUNK_BYTES = 34 << 20  # Producers size their memory by it, so it is part of the protocol.
_ALIGNMENT = 64


class EntrySlice(NamedTuple):
    """The part `[:, start:stop]` of the tensor of one of a dense span's entries."""

    entry: int
    start: int
    stop: int


class Tile(Struct, frozen=True, array_like=True):
    """Rows [start, stop) of one of a group's tensors, in consecutive layers of that group."""

    group: int
    tensor: int
    dtype: str  # in which it travels
    layers: tuple[int, ...]
    start: int
    stop: int


class RankTile(Struct, frozen=True, array_like=True):
    """A rank's layers of a tile, which lie in its buffer as [layer][head][row], for its heads.

    Under DCP a rank gets every token and picks its own, since stripes are too short to read fast.
    """

    tile: Tile
    offset: int  # in the buffer
    pages: list[int]  # of the blocks that the rows touch


@dataclass(frozen=True)
class RankShare:
    """One rank's share of a chunk."""

    tiles: list[RankTile]
    ranges: list[tuple[int, int, int]]  # (offset in the chunk's bytes, offset in the buffer, size)
    size: int


def check_dense_entries(entries: Sequence[SpanEntry], span: Span) -> dict[tuple[int, str], int]:
    """Check that the entries hold the span, and return their indices by layer and name.

    An entry may begin earlier than the span does, and may have any float dtype that the other
    layers of its group share.
    """
    indices: dict[tuple[int, str], int] = {}
    for index, entry in enumerate(entries):
        if indices.setdefault((entry.layer, entry.name), index) != index:
            raise SpanError(f"{_describe(entry)}: appears twice")
    num_layers = span.groups[0].parallel.num_layers
    given_layers = {entry.layer for entry in entries}
    wrong_layers = given_layers ^ set(range(num_layers))
    if wrong_layers:
        layer = min(wrong_layers)
        fault = "extra" if layer in given_layers else "missing"
        raise SpanError(f"layer {layer}: {fault}; the model has {num_layers} layers")

    unexpected = dict(indices)
    for layer, g, t in layer_order(span.groups):
        group = span.groups[g]
        name = group.spec.tensors[t].name
        if unexpected.pop((layer, name), None) is None:
            raise SpanError(f"layer {layer} {name}: missing from this {group.spec.kind} layer")
        entry = entries[indices[layer, name]]
        _check_entry(entry, group, t, span.rows[g])
        first = entries[indices[group.layers[0], name]]
        if entry.dtype != first.dtype:
            raise SpanError(
                f"{_describe(entry)}: dtype is {entry.dtype}, but {first.dtype} in layer "
                f"{first.layer}"
            )
    if unexpected:
        index = min(unexpected.values())
        raise SpanError(f"{_describe(entries[index])}: the layer has no such tensor")
    return indices


def _check_entry(entry: SpanEntry, group: KVCacheGroup, tensor_index: int, rows: range) -> None:
    tensor = group.spec.tensors[tensor_index]
    where = _describe(entry)
    axes = ("head", "token", *tensor.axes)
    if entry.dtype not in ITEM_SIZE:
        raise SpanError(f"{where}: dtype is {entry.dtype[:32]}, expected {', '.join(ITEM_SIZE)}")
    if entry.axes != axes or len(entry.shape) != len(axes):
        given = f"axes {list(entry.axes)} of sizes {list(entry.shape)}"
        raise SpanError(f"{where}: has {given[:200]}, expected axes {list(axes)}")
    num_heads, num_rows, *row_shape = entry.shape
    if (num_heads, *row_shape) != (tensor.num_heads, *tensor.shape):
        raise SpanError(
            f"{where}: {num_heads} heads of size {' x '.join(map(str, row_shape))}, "
            f"expected {tensor.num_heads} of size {' x '.join(map(str, tensor.shape))}"
        )
    stop = entry.first_row + num_rows
    if not 0 <= entry.first_row <= rows.start or stop != rows.stop:
        raise SpanError(
            f"{where}: has rows [{entry.first_row}, {stop}), expected them to begin by "
            f"{rows.start} and to end at {rows.stop}"
        )


def _describe(entry: SpanEntry) -> str:
    return f"layer {entry.layer} {entry.name[:32]}"


class DensePlan:
    """The chunks in which a worker reads a dense span. Construction checks the entries.

    A chunk has at most `chunk_bytes` and MAX_CHUNK_BYTES, unless one row of one layer is larger.
    """

    def __init__(self, entries: Sequence[SpanEntry], span: Span, chunk_bytes: int) -> None:
        self._indices = check_dense_entries(entries, span)
        self._entries = entries
        self._span = span
        self.group_bytes = {group.name: 0 for group in span.groups}
        self.chunks: list[list[Tile]] = []
        chunk_bytes = min(chunk_bytes, MAX_CHUNK_BYTES)
        room = 0
        for tile in self._cut_tiles(chunk_bytes - _ALIGNMENT):
            size = self.num_bytes([tile])
            self.group_bytes[span.groups[tile.group].name] += size
            if size + _ALIGNMENT > room:
                self.chunks.append([])
                room = chunk_bytes
            self.chunks[-1].append(tile)
            room -= size + _ALIGNMENT

    def num_bytes(self, tiles: list[Tile]) -> int:
        """Return the size of some tiles as they travel."""
        return sum(
            len(tile.layers) * self._num_heads(tile) * self._head_bytes(tile) for tile in tiles
        )

    def slices(self, tiles: list[Tile]) -> list[EntrySlice]:
        """Return the slices whose bytes, one after another, make up some tiles."""
        slices = []
        for tile in tiles:
            name = self._span.groups[tile.group].spec.tensors[tile.tensor].name
            for layer in tile.layers:
                index = self._indices[layer, name]
                first_row = self._entries[index].first_row
                slices.append(EntrySlice(index, tile.start - first_row, tile.stop - first_row))
        return slices

    def share(self, tiles: list[Tile], rank_info: RankInfo, req_blocks: RequestBlocks) -> RankShare:
        """Return what one rank needs of a chunk, and where that goes."""
        rank_tiles = []
        ranges = []
        tile_offset = 0
        size = 0
        for tile in tiles:
            head_bytes = self._head_bytes(tile)
            layer_bytes = self._num_heads(tile) * head_bytes
            heads = rank_info.heads(self._num_heads(tile))
            stage_layers = rank_info.layers
            layers = tuple(layer for layer in tile.layers if layer in stage_layers)
            if layers:
                size = round_up(size, _ALIGNMENT)
                blocks = self._span.groups[tile.group].blocks_of_rows(range(tile.start, tile.stop))
                own = Tile(tile.group, tile.tensor, tile.dtype, layers, tile.start, tile.stop)
                rank_tiles.append(RankTile(own, size, req_blocks.pages(tile.group, blocks)))
                first = tile_offset + tile.layers.index(layers[0]) * layer_bytes
                for index in range(len(layers)):
                    start = first + index * layer_bytes + heads.start * head_bytes
                    _append_range(ranges, start, size, len(heads) * head_bytes)
                    size += len(heads) * head_bytes
            tile_offset += len(tile.layers) * layer_bytes
        return RankShare(rank_tiles, ranges, size)

    def _cut_tiles(self, max_bytes: int) -> Iterator[Tile]:
        """Yield tiles of as many whole layers as fit, or else of as many rows of one layer."""
        for g, (group, rows) in enumerate(zip(self._span.groups, self._span.rows, strict=True)):
            for t, tensor in enumerate(group.spec.tensors if rows else ()):
                dtype = self._entries[self._indices[group.layers[0], tensor.name]].dtype
                max_rows = max(1, max_bytes // (tensor.num_heads * tensor.width * ITEM_SIZE[dtype]))
                max_layers = max(1, max_rows // len(rows))
                # Make the tiles about equally large.
                num_tiles = math.ceil(len(group.layers) / max_layers)
                num_layers = math.ceil(len(group.layers) / num_tiles)
                for first in range(0, len(group.layers), num_layers):
                    layers = group.layers[first : first + num_layers]
                    for start in range(rows.start, rows.stop, max_rows):
                        yield Tile(g, t, dtype, layers, start, min(start + max_rows, rows.stop))

    def _num_heads(self, tile: Tile) -> int:
        return self._span.groups[tile.group].spec.tensors[tile.tensor].num_heads

    def _head_bytes(self, tile: Tile) -> int:
        width = self._span.groups[tile.group].spec.tensors[tile.tensor].width
        return (tile.stop - tile.start) * width * ITEM_SIZE[tile.dtype]


def _append_range(ranges: list[tuple[int, int, int]], source: int, target: int, size: int) -> None:
    """Add a range, or extend the last one if the new one follows it on both sides."""
    if ranges:
        last_source, last_target, last_size = ranges[-1]
        if (last_source + last_size, last_target + last_size) == (source, target):
            ranges[-1] = (last_source, last_target, last_size + size)
            return
    ranges.append((source, target, size))

"""Paged attention.

A program takes one KV head of one sequence, and a tile of its (token, query head) pairs, so any
number of query heads share each key that is read. Key tiles begin at fixed rows, and a tile that
a token cannot see changes none of its bits, so the order of a token's sums depends neither on its
neighbours nor on the size of a page. Decode splits a long sequence, as softmax.py describes.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false, reportReturnType=false

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ...core.errors import ConfigError
from ..interface import AttentionMask, ForwardBatch, PagedCache
from .batches import (
    SEQUENCE_ARGUMENTS,
    decoded_sequence,
    find_tile,
    forms,
    sequence_arguments,
    tile_count,
)
from .device import ALL_REGISTERS, ELEMENTS, Device, padded, strided
from .pages import Cache, held_before, load_rows, locate, read_rows
from .softmax import (
    Stretches,
    begin_softmax,
    cut,
    extend_softmax,
    finish_softmax,
    leave_stretch,
    note_count,
)

_WIDEST_HEAD = 256
_UNLIMITED = 2**30  # a window or chunk that no sequence outgrows
_STAGES = 5  # split between the table's load and the pages' loads: two key tiles are in flight


class Tile(NamedTuple):
    pairs: int
    keys: int
    warps: int

    def halved(self) -> Tile:
        if self.keys > 16:
            return self._replace(keys=self.keys // 2)
        return self._replace(pairs=self.pairs // 2)


# By the widest head that they serve. They were chosen to compile without spills, not by timing.
_DECODE_TILES = {64: Tile(16, 128, 4), 128: Tile(16, 64, 4), 256: Tile(16, 32, 4)}
_PREFILL_TILES = {64: Tile(128, 64, 8), 128: Tile(128, 64, 8), 256: Tile(64, 32, 8)}
# GPUs with less shared memory than Hopper also pass both factors of a product through registers.
_SMALL_PREFILL_TILES = {64: Tile(128, 32, 8), 128: Tile(128, 16, 8), 256: Tile(64, 16, 8)}
_FLOAT32_TILES = {64: Tile(16, 32, 8), 128: Tile(16, 16, 8), 256: Tile(16, 16, 8)}


def attend(
    device: Device,
    dtype: torch.dtype,
    out: Tensor,
    queries: Tensor,
    keys: PagedCache,
    values: PagedCache,
    batch: ForwardBatch,
    scale: float,
    sight: AttentionMask,
    sinks: Tensor | None,
    totals: Tensor | None,
) -> None:
    """As `Ops.attend`. The factors of both products are rounded to `dtype`."""
    (_, heads, _, key_width), value_width = keys.data.shape, values.data.shape[3]
    sharing = queries.shape[1] // heads
    tiles = _tiles(device, dtype, keys.data.dtype, max(key_width, value_width))
    sinks = None if sinks is None else sinks.contiguous()
    for decode in forms(device, batch, attend, out, queries, keys.data, sinks, totals):
        tile = tiles[0 if decode else 1]
        count = tile_count(batch, sharing, tile.pairs, decode)
        stretches = Stretches.of(device, batch, out) if decode else None
        device.launch(
            _attend,
            (count, heads, stretches.lanes(device, count * heads) if stretches else 1),
            *(strided(out), totals, strided(queries), Cache.of(keys), Cache.of(values)),
            *(sinks, stretches, *sequence_arguments(batch)),
            *(float(scale), sight.window or _UNLIMITED, sight.chunk or _UNLIMITED),
            WIDTHS=(key_width, value_width),
            PADDED=(padded(key_width, 16), padded(value_width, 16)),
            SHARING=sharing,
            ELEMENT=ELEMENTS[dtype],
            PAIRS=tile.pairs,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=_STAGES,
            maxnreg=ALL_REGISTERS,
        )
        if stretches:
            stretches.merge(device, out, totals, sinks, batch)


def _tiles(
    device: Device, dtype: torch.dtype, cached: torch.dtype, width: int
) -> tuple[Tile, Tile]:
    """For decode and for prefill. No property of a batch may enter into this."""
    if width > _WIDEST_HEAD:
        raise ConfigError(f"head size: the triton kernels go up to {_WIDEST_HEAD}, got {width}")
    size = padded(width, 64)
    if dtype == torch.float32:
        return _FLOAT32_TILES[size], _FLOAT32_TILES[size]
    decode = _DECODE_TILES[size]
    prefill = (_PREFILL_TILES if device.roomy else _SMALL_PREFILL_TILES)[size]
    if cached.itemsize != dtype.itemsize:  # rows pass through registers as float32
        return decode.halved(), prefill.halved()
    return decode, prefill


@triton.jit
def _first_seen(position: tl.tensor, window: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    return tl.maximum(position - window + 1, position - position % chunk)


@triton.jit
def _read_keys(
    query: tl.tensor,
    keys: Cache,
    values: Cache,
    owner: tl.tuple,  # the seat and the head
    sight: tl.tuple,  # the tile's lowest row, and each pair's first and stop
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    WIDTHS: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The running softmax over rows [begin, end)."""
    seat, head = owner
    lowest, first, stop = sight
    so_far = begin_softmax(query.shape[0], PADDED[1])
    for base in range(begin, end, KEYS):
        at = base + tl.arange(0, KEYS)
        held = (at >= lowest) & (at < end)
        place = locate(keys, seat, at, held)
        key = read_rows(keys, place, head, held, 0, WIDTHS[0], PADDED[0])
        products = tl.dot(query, tl.trans(key.to(query.dtype)), input_precision="ieee")
        seen = (at[None, :] >= first[:, None]) & (at[None, :] < stop[:, None])
        value = read_rows(values, place, head, held, 0, WIDTHS[1], PADDED[1])
        so_far = extend_softmax(so_far, products, scale, seen, value.to(query.dtype))
    return so_far


@triton.jit(do_not_specialize=[*SEQUENCE_ARGUMENTS, "sinks", "window", "chunk"])
def _attend(
    out: tl.tuple,
    totals: tl.tensor | None,
    queries: tl.tuple,
    keys: Cache,
    values: Cache,
    sinks: tl.tensor | None,
    stretches: Stretches | None,  # in decode
    positions: tl.tensor,
    starts: tl.tensor,
    seats: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    WIDTHS: tl.constexpr,  # of a key and of a value
    PADDED: tl.constexpr,
    SHARING: tl.constexpr,
    ELEMENT: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    start, length, seat, first_pair, idle = find_tile(
        starts, seats, sequences, SHARING, PAIRS, stretches is not None
    )
    if idle:
        return

    head = tl.program_id(1).to(tl.int64)
    pairs = first_pair + tl.arange(0, PAIRS)
    is_pair, steps = pairs < length * SHARING, pairs // SHARING
    tokens, heads = start + steps, head * SHARING + pairs % SHARING
    query_rows = queries[0] + tokens * queries[1] + heads * queries[2]
    query = load_rows(query_rows, is_pair, WIDTHS[0], PADDED[0]).to(ELEMENT)

    # Each pair sees rows [first, stop); the tile as a whole sees [lowest, end).
    origin = tl.load(positions + start)
    first, stop = _first_seen(origin + steps, window, chunk), held_before(keys, origin + steps + 1)
    lowest = _first_seen(origin + first_pair // SHARING, window, chunk)
    end = held_before(keys, origin + tl.minimum((first_pair + PAIRS - 1) // SHARING + 1, length))

    owner, sight, begin = (seat, head), (lowest, first, stop), lowest // KEYS * KEYS
    if stretches is None:
        so_far = _read_keys(
            query, keys, values, owner, sight, begin, end, scale, WIDTHS, PADDED, KEYS
        )
        head_count = tl.num_programs(1) * SHARING
        finish_softmax(so_far, out, totals, sinks, (tokens, heads, is_pair), head_count, WIDTHS[1])
    else:
        sequence = decoded_sequence(SHARING, PAIRS)
        size, count = cut(stretches, end - begin, KEYS)
        note_count(stretches, sequence, count, first_pair == 0)
        for stretch in range(tl.program_id(2), count, tl.num_programs(2)):
            low = begin + stretch * size
            high = tl.minimum(low + size, end)
            so_far = _read_keys(
                query, keys, values, owner, sight, low, high, scale, WIDTHS, PADDED, KEYS
            )
            leave_stretch(stretches, sequence, stretch, so_far, heads, is_pair)

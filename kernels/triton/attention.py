"""Paged attention, and the write that fills its pages.

A program takes one KV head of one sequence, and a tile of its (token, query head) pairs, so any
number of query heads share each key that is read. A sequence's own length picks the kernel's
variant: decode for one token, prefill for more. Key tiles begin at fixed positions, and a tile
that a token cannot see changes none of its bits, so the order of a token's sums depends neither
on its neighbours nor on the size of a page.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ...core.errors import ConfigError
from ..interface import Batch, Paged, Sight
from .device import ALL_REGISTERS, Device, outer_strides
from .rowwise import HeadTiles, head_tile

_WIDEST_HEAD = 256
_HOPPER_SHARED_MEMORY = 227 * 1024
_UNLIMITED = 2**30  # a window or chunk that no sequence outgrows
_STAGES = 5  # split between the table's load and the pages' loads: two key tiles are in flight
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept as powers of two
_ELEMENTS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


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
    keys: Paged,
    values: Paged,
    batch: Batch,
    scale: float,
    sight: Sight,
    sinks: Tensor | None,
) -> None:
    """As `Ops.attend`. The factors of both products are rounded to `dtype`."""
    _, heads, page_rows, key_width = keys.data.shape
    value_width, sequences = values.data.shape[3], len(batch.seats)
    sharing = queries.shape[1] // heads
    decode, prefill = _tiles(device, dtype, keys.data.dtype, max(key_width, value_width))
    variants = [(True, decode, sequences * -(-sharing // decode.pairs))]
    kinds = (out.dtype, queries.dtype, keys.data.dtype, keys.data.shape, keys.data.stride())
    if device.first_use(attend, sharing, sinks is None, *kinds) or batch.longest > 1:
        variants.append((False, prefill, len(queries) * sharing // prefill.pairs + sequences))

    for is_decode, tile, programs in variants:
        device.launch(
            _attend,
            (programs, heads),
            *(out, queries, keys.data, values.data, keys.table),
            None if sinks is None else sinks.contiguous(),
            *(batch.positions.contiguous(), batch.starts.contiguous(), batch.seats.contiguous()),
            *(outer_strides(out), outer_strides(queries), *outer_strides(keys.table)),
            *(sequences, float(scale), sight.window or _UNLIMITED, sight.chunk or _UNLIMITED),
            KEY_STRIDES=outer_strides(keys.data),
            VALUE_STRIDES=outer_strides(values.data),
            PAGE_ROWS=page_rows,
            WIDTHS=(key_width, value_width),
            PADDED=(_padded(key_width), _padded(value_width)),
            SHARING=sharing,
            ELEMENT=_ELEMENTS[dtype],
            DECODE=is_decode,
            PAIRS=tile.pairs,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=_STAGES,
            maxnreg=ALL_REGISTERS,
        )


def store(device: Device, cache: Paged, x: Tensor, batch: Batch) -> None:
    tiles = HeadTiles.cover(*x.shape)
    device.launch(
        _store,
        tiles.grid,
        *(cache.data, x, cache.table),
        *(batch.positions.contiguous(), batch.token_seats.contiguous()),
        *(outer_strides(cache.data), outer_strides(x), *outer_strides(cache.table)),
        PAGE_ROWS=cache.data.shape[2],
        **tiles.constants,
    )


def _tiles(
    device: Device, dtype: torch.dtype, cached: torch.dtype, width: int
) -> tuple[Tile, Tile]:
    """For decode and for prefill. No property of a batch may enter into this."""
    if width > _WIDEST_HEAD:
        raise ConfigError(f"head size: the triton kernels go up to {_WIDEST_HEAD}, got {width}")
    size = max(64, _padded(width))
    if dtype == torch.float32:
        return _FLOAT32_TILES[size], _FLOAT32_TILES[size]
    small = device.shared_memory < _HOPPER_SHARED_MEMORY
    decode, prefill = _DECODE_TILES[size], (_SMALL_PREFILL_TILES if small else _PREFILL_TILES)[size]
    if cached.itemsize > dtype.itemsize:
        return decode.halved(), prefill.halved()
    return decode, prefill


def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit(do_not_specialize=["table", "positions", "seats", "table_stride"])
def _store(
    cache: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    cache_strides: tl.tuple,
    x_strides: tl.tuple,
    table_stride: tl.tensor,
    PAGE_ROWS: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, heads, columns, inside = head_tile(SHAPE, TILE)
    seat = tl.load(seats + token).to(tl.int64)
    if seat >= 0:
        position = tl.load(positions + token)
        page = tl.load(table + seat * table_stride + position // PAGE_ROWS).to(tl.int64)
        row = cache + page * cache_strides[0] + position % PAGE_ROWS * cache_strides[2]
        values = tl.load(x + token * x_strides[0] + heads * x_strides[1] + columns, inside)
        tl.store(row + heads * cache_strides[1] + columns, values.to(tl.float32), inside)


@triton.jit
def _find_tile(
    starts: tl.tensor,
    sequences: tl.tensor,
    SHARING: tl.constexpr,
    PAIRS: tl.constexpr,
    DECODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This program's sequence, and the first of its pairs within that sequence."""
    if DECODE:
        each = (SHARING + PAIRS - 1) // PAIRS
        sequence, tile = tl.program_id(0) // each, tl.program_id(0) % each
    else:
        # Sequence s has the programs from starts[s] * SHARING // PAIRS + s on, of which at most
        # one is spare. Late tiles read the most keys, so they start first.
        program = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence, beyond = 0, sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(starts + middle) * SHARING // PAIRS + middle <= program
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
        tile = program - tl.load(starts + sequence) * SHARING // PAIRS - sequence
    return sequence, tile * PAIRS  # pyright: ignore[reportReturnType]


@triton.jit
def _first_seen(position: tl.tensor, window: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    return tl.maximum(position - window + 1, position - position % chunk)


@triton.jit
def _load_rows(
    rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """[n, PADDED] from n pointers. What is not wanted is never read, and comes back as zero."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + columns, wanted[:, None] & (columns < WIDTH), 0.0)


@triton.jit(
    do_not_specialize=[
        *("table", "sinks", "positions", "starts", "seats"),
        *("table_stride", "sequences", "window", "chunk"),
    ]
)
def _attend(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor | None,
    positions: tl.tensor,
    starts: tl.tensor,
    seats: tl.tensor,
    out_strides: tl.tuple,
    query_strides: tl.tuple,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    WIDTHS: tl.constexpr,  # of a key and of a value
    PADDED: tl.constexpr,
    SHARING: tl.constexpr,
    ELEMENT: tl.constexpr,
    DECODE: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    sequence, first_pair = _find_tile(starts, sequences, SHARING, PAIRS, DECODE)
    start, seat = tl.load(starts + sequence), tl.load(seats + sequence)
    length = tl.load(starts + sequence + 1) - start
    if (seat < 0) | ((length == 1) != DECODE) | (first_pair >= length * SHARING):
        return

    head = tl.program_id(1).to(tl.int64)
    pairs = first_pair + tl.arange(0, PAIRS)
    is_pair = pairs < length * SHARING
    # Spare pairs stand at the last token, so that they too see some key.
    steps = tl.minimum(pairs // SHARING, length - 1)
    tokens, heads = (start + steps).to(tl.int64), head * SHARING + pairs % SHARING
    query_rows = queries + tokens * query_strides[0] + heads * query_strides[1]
    query = _load_rows(query_rows, is_pair, WIDTHS[0], PADDED[0]).to(ELEMENT)

    # Each pair sees [first, last]; the tile as a whole sees [lowest, highest].
    origin = tl.load(positions + start)
    last = origin + steps
    first = _first_seen(last, window, chunk)
    lowest = _first_seen(origin + first_pair // SHARING, window, chunk)
    highest = origin + tl.minimum((first_pair + PAIRS - 1) // SHARING, length - 1)

    table += seat.to(tl.int64) * table_stride
    keys += head * KEY_STRIDES[1]
    values += head * VALUE_STRIDES[1]
    # Finite, or a pair that has seen nothing yet would take -inf from -inf.
    peak = tl.full((PAIRS,), -1e30, tl.float32)
    mass = tl.zeros((PAIRS,), tl.float32)
    sums = tl.zeros((PAIRS, PADDED[1]), tl.float32)
    for base in range(lowest // KEYS * KEYS, highest + 1, KEYS):
        at = base + tl.arange(0, KEYS)
        held = (at >= lowest) & (at <= highest)
        pages, rows = tl.load(table + at // PAGE_ROWS, held, 0).to(tl.int64), at % PAGE_ROWS
        key_rows = keys + pages * KEY_STRIDES[0] + rows * KEY_STRIDES[2]
        key = _load_rows(key_rows, held, WIDTHS[0], PADDED[0]).to(ELEMENT)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (scale * _LOG2_E)
        seen = (at[None, :] >= first[:, None]) & (at[None, :] <= last[:, None])
        scores = tl.where(seen, scores, -float("inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        value_rows = values + pages * VALUE_STRIDES[0] + rows * VALUE_STRIDES[2]
        value = _load_rows(value_rows, held, WIDTHS[1], PADDED[1]).to(ELEMENT)
        sums = tl.dot(weights.to(ELEMENT), value, sums * fade[:, None], input_precision="ieee")

    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    columns = tl.arange(0, PADDED[1])[None, :]
    out_rows = out + tokens * out_strides[0] + heads * out_strides[1]
    inside = is_pair[:, None] & (columns < WIDTHS[1])
    tl.store(out_rows[:, None] + columns, sums / mass[:, None], inside)

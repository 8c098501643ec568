"""Paged attention.

A program takes one KV head of one sequence, and a tile of its (token, query head) pairs, so any
number of query heads share each key that is read. Key tiles begin at fixed rows, and a tile that
a token cannot see changes none of its bits, so the order of a token's sums depends neither on its
neighbours nor on the size of a page.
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
from .batches import SEQUENCE_ARGUMENTS, find_tile, forms, sequence_arguments, tile_count
from .device import ALL_REGISTERS, ELEMENTS, Device, padded, strided
from .pages import Cache, held_before, load_rows, locate, read_rows

_WIDEST_HEAD = 256
_UNLIMITED = 2**30  # a window or chunk that no sequence outgrows
_STAGES = 5  # split between the table's load and the pages' loads: two key tiles are in flight
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept as powers of two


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
    totals: Tensor | None,
) -> None:
    """As `Ops.attend`. The factors of both products are rounded to `dtype`."""
    (_, heads, _, key_width), value_width = keys.data.shape, values.data.shape[3]
    sharing = queries.shape[1] // heads
    tiles = _tiles(device, dtype, keys.data.dtype, max(key_width, value_width))
    for decode in forms(device, batch, attend, out, queries, keys.data, sinks, totals):
        tile = tiles[0 if decode else 1]
        device.launch(
            _attend,
            (tile_count(batch, sharing, tile.pairs, decode), heads),
            *(strided(out), totals, strided(queries), Cache.of(keys), Cache.of(values)),
            *(None if sinks is None else sinks.contiguous(), *sequence_arguments(batch)),
            *(float(scale), sight.window or _UNLIMITED, sight.chunk or _UNLIMITED),
            WIDTHS=(key_width, value_width),
            PADDED=(padded(key_width, 16), padded(value_width, 16)),
            SHARING=sharing,
            ELEMENT=ELEMENTS[dtype],
            DECODE=decode,
            PAIRS=tile.pairs,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=_STAGES,
            maxnreg=ALL_REGISTERS,
        )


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
def begin_softmax(PAIRS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each pair's highest score so far, and relative to that, its mass and its sums of values."""
    # Finite, or a pair that has seen nothing yet would take -inf from -inf.
    peak = tl.full((PAIRS,), -1e30, tl.float32)
    return peak, tl.zeros((PAIRS,), tl.float32), tl.zeros((PAIRS, WIDTH), tl.float32)


@triton.jit
def extend_softmax(
    so_far: tl.tuple, products: tl.tensor, scale: tl.tensor, seen: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    peak, mass, sums = so_far
    scores = tl.where(seen, products * (scale * _LOG2_E), -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
    return higher, mass * fade + tl.sum(weights, 1), sums


@triton.jit
def finish_softmax(
    so_far: tl.tuple,
    out: tl.tuple,
    totals: tl.tensor | None,
    sinks: tl.tensor | None,
    pairs: tl.tuple,  # their tokens and heads, and which exist
    head_count: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    peak, mass, sums = so_far
    tokens, heads, is_pair = pairs
    if sinks is not None:
        sink = tl.load(sinks + heads) * _LOG2_E
        higher = tl.maximum(peak, sink)
        fade = tl.exp2(peak - higher)
        peak, mass, sums = higher, mass * fade + tl.exp2(sink - higher), sums * fade[:, None]
    if totals is not None:
        tl.store(totals + tokens * head_count + heads, (peak + tl.log2(mass)) / _LOG2_E, is_pair)
    columns = tl.arange(0, sums.shape[1])[None, :]
    rows = out[0] + tokens * out[1] + heads * out[2]
    result = sums / tl.where(mass == 0.0, 1.0, mass)[:, None]
    tl.store(rows[:, None] + columns, result, is_pair[:, None] & (columns < WIDTH))


@triton.jit
def _first_seen(position: tl.tensor, window: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    return tl.maximum(position - window + 1, position - position % chunk)


@triton.jit(do_not_specialize=[*SEQUENCE_ARGUMENTS, "sinks", "window", "chunk"])
def _attend(
    out: tl.tuple,
    totals: tl.tensor | None,
    queries: tl.tuple,
    keys: Cache,
    values: Cache,
    sinks: tl.tensor | None,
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
    DECODE: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    start, length, seat, first_pair, idle = find_tile(  # pyright: ignore[reportGeneralTypeIssues]
        starts, seats, sequences, SHARING, PAIRS, DECODE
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

    so_far = begin_softmax(PAIRS, PADDED[1])
    for base in range(lowest // KEYS * KEYS, end, KEYS):
        at = base + tl.arange(0, KEYS)
        held = (at >= lowest) & (at < end)
        place = locate(keys, seat, at, held)
        key = read_rows(keys, place, head, held, 0, WIDTHS[0], PADDED[0]).to(ELEMENT)
        products = tl.dot(query, tl.trans(key), input_precision="ieee")
        seen = (at[None, :] >= first[:, None]) & (at[None, :] < stop[:, None])
        value = read_rows(values, place, head, held, 0, WIDTHS[1], PADDED[1]).to(ELEMENT)
        so_far = extend_softmax(so_far, products, scale, seen, value)
    head_count = tl.num_programs(1) * SHARING
    finish_softmax(so_far, out, totals, sinks, (tokens, heads, is_pair), head_count, WIDTHS[1])

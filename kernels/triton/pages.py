"""A paged cache as kernels see it, and the write that fills it."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportReturnType=false

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ...core.parallel import STRIPE
from ..interface import ForwardBatch, PagedCache
from .device import Device, dense, outer_strides
from .formats import from_e4m3, quantise
from .rowwise import HeadTiles, head_tile

_STRIPE = tl.constexpr(STRIPE)


class Cache(NamedTuple):
    """A `Paged`, as one argument. A kernel is compiled for the layout of a page."""

    data: Any  # bytes, if there are scales
    scales: Any
    table: Any
    table_stride: Any
    hand: Any
    HANDS: Any
    PAGE_ROWS: Any
    STRIDES: Any  # of a page, a head and a row
    SCALE_STRIDES: Any

    @staticmethod
    def of(paged: PagedCache) -> Cache:
        data, scales = paged.data, paged.scales
        return Cache(
            data if scales is None else data.view(torch.uint8),
            scales,
            paged.block_table,
            outer_strides(paged.block_table)[0],
            paged.dcp_rank,
            tl.constexpr(paged.dcp_size),
            tl.constexpr(data.shape[2]),
            tuple(map(tl.constexpr, outer_strides(data))),
            None if scales is None else tuple(map(tl.constexpr, outer_strides(scales))),
        )


@triton.jit
def holds(cache: Cache, position: tl.tensor) -> tl.tensor:
    return position // _STRIPE % cache.HANDS == cache.hand


@triton.jit
def held_before(cache: Cache, position: tl.tensor) -> tl.tensor:
    """As `dealt_before` in core/parallel.py: for a token that is held here, its row."""
    if cache.HANDS > 1:
        rest = position % (_STRIPE * cache.HANDS) - _STRIPE * cache.hand
        whole = position // (_STRIPE * cache.HANDS) * _STRIPE
        position = whole + tl.minimum(tl.maximum(rest, 0), _STRIPE)
    return position


@triton.jit
def locate(cache: Cache, seat: tl.tensor, rows: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """The page of each of a seat's rows, and its place there. `seat` has 64 bits."""
    entries = cache.table + seat * cache.table_stride + rows // cache.PAGE_ROWS
    return tl.load(entries, wanted, 0).to(tl.int64), rows % cache.PAGE_ROWS


@triton.jit
def offset(STRIDES: tl.tuple, place: tl.tuple, head: tl.tensor) -> tl.tensor:
    return place[0] * STRIDES[0] + head * STRIDES[1] + place[1] * STRIDES[2]


@triton.jit
def state_row(cache: Cache, seat: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A pointer to a sequence's one row of a recurrent cache."""
    page = tl.load(cache.table + seat * cache.table_stride).to(tl.int64)
    return cache.data + page * cache.STRIDES[0] + head * cache.STRIDES[1]


@triton.jit
def load_rows(
    rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """[n, PADDED] from n pointers. What is not wanted is never read, and comes back as zero."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + columns, wanted[:, None] & (columns < WIDTH), 0)


@triton.jit
def read_rows(
    cache: Cache,
    place: tl.tuple,
    head: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """`load_rows` of the columns from `first` on, of rows from `locate`. It widens fp8."""
    rows = load_rows(cache.data + offset(cache.STRIDES, place, head) + first, wanted, WIDTH, PADDED)
    if cache.scales is not None:
        scales = tl.load(cache.scales + offset(cache.SCALE_STRIDES, place, head), wanted, 0.0)
        rows = from_e4m3(rows) * scales[:, None]
    return rows


@triton.jit
def write_heads(
    cache: Cache,
    seat: tl.tensor,
    position: tl.tensor,
    heads: tl.tensor,
    values: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Store a token's heads [n, 1] from float32 values, which are zero beyond SHAPE."""
    if holds(cache, position):
        place = locate(cache, seat, held_before(cache, position), True)
        columns, exists = tl.arange(0, values.shape[1])[None, :], heads < SHAPE[0]
        target = cache.data + offset(cache.STRIDES, place, heads) + columns
        if cache.scales is not None:
            codes, scales = quantise(values)
            tl.store(cache.scales + offset(cache.SCALE_STRIDES, place, heads), scales, exists)
            tl.store(target, codes, exists & (columns < SHAPE[1]))
        else:
            tl.store(target, values, exists & (columns < SHAPE[1]))


def store(device: Device, cache: PagedCache, x: Tensor, batch: ForwardBatch) -> None:
    tiles = HeadTiles.cover(*x.shape)
    device.launch(
        _store,
        tiles.grid,
        *(Cache.of(cache), x, outer_strides(x)),
        *(dense(batch.positions), dense(batch.token_req_slots)),
        **tiles.constants,
    )


@triton.jit(do_not_specialize=["positions", "seats"])
def _store(
    cache: Cache,
    x: tl.tensor,
    x_strides: tl.tuple,
    positions: tl.tensor,
    seats: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, heads, columns, inside = head_tile(SHAPE, TILE)  # pyright: ignore[reportGeneralTypeIssues]
    seat, position = tl.load(seats + token).to(tl.int64), tl.load(positions + token)
    if seat >= 0:
        source = x + token * x_strides[0] + heads * x_strides[1] + columns
        write_heads(
            cache, seat, position, heads, tl.load(source, inside, 0.0).to(tl.float32), SHAPE
        )

"""How kernels address a paged cache, and the `store` op that writes to one."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportReturnType=false, reportGeneralTypeIssues=false

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ...core.parallel import STRIPE
from ..interface import ForwardBatch, PagedCache
from .device import TritonDevice, outer_strides, require_contiguous
from .formats import from_e4m3, quantise
from .rowwise import HeadTiles, head_tile

_STRIPE = tl.constexpr(STRIPE)


class CacheArgs(NamedTuple):
    """A `PagedCache` as one kernel argument. A kernel is compiled for one layout of a page."""

    data: Any  # viewed as bytes, if it is fp8
    scales: Any
    block_table: Any
    block_table_stride: Any
    dcp_rank: Any
    DCP_SIZE: Any
    PAGE_ROWS: Any
    STRIDES: Any  # of a page, a head and a row
    SCALE_STRIDES: Any

    @staticmethod
    def of(cache: PagedCache) -> CacheArgs:
        return CacheArgs(
            data=cache.data if cache.scales is None else cache.data.view(torch.uint8),
            scales=cache.scales,
            block_table=cache.block_table,
            block_table_stride=outer_strides(cache.block_table)[0],
            dcp_rank=cache.dcp_rank,
            DCP_SIZE=tl.constexpr(cache.dcp_size),
            PAGE_ROWS=tl.constexpr(cache.data.shape[2]),
            STRIDES=_constant_strides(cache.data),
            SCALE_STRIDES=None if cache.scales is None else _constant_strides(cache.scales),
        )


def _constant_strides(tensor: Tensor) -> tuple[tl.constexpr, ...]:
    return tuple(map(tl.constexpr, outer_strides(tensor)))


@triton.jit
def is_local(cache: CacheArgs, position: tl.tensor) -> tl.tensor:
    """Return whether this DCP rank holds the token at `position`."""
    return position // _STRIPE % cache.DCP_SIZE == cache.dcp_rank


@triton.jit
def local_seq_len(cache: CacheArgs, position: tl.tensor) -> tl.tensor:
    """Count this DCP rank's tokens before `position`. For a local token, that is its cache row."""
    if cache.DCP_SIZE > 1:
        in_last_round = position % (_STRIPE * cache.DCP_SIZE) - _STRIPE * cache.dcp_rank
        in_full_rounds = position // (_STRIPE * cache.DCP_SIZE) * _STRIPE
        position = in_full_rounds + tl.minimum(tl.maximum(in_last_round, 0), _STRIPE)
    return position


@triton.jit
def locate(cache: CacheArgs, req_slot: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the location of a request's rows: (page, row in the page). `req_slot` is int64."""
    entries = cache.block_table + req_slot * cache.block_table_stride + rows // cache.PAGE_ROWS
    return tl.load(entries, mask, 0).to(tl.int64), rows % cache.PAGE_ROWS


@triton.jit
def row_offset(STRIDES: tl.tuple, location: tl.tuple, head: tl.tensor) -> tl.tensor:
    page, row = location
    return page * STRIDES[0] + head * STRIDES[1] + row * STRIDES[2]


@triton.jit
def state_row(
    cache: CacheArgs, req_slot: tl.tensor, head: tl.tensor, block: tl.tensor
) -> tl.tensor:
    """Return a pointer to a recurrent state: the request's own in block 0, or one that it saves."""
    page = tl.load(cache.block_table + req_slot * cache.block_table_stride + block).to(tl.int64)
    return cache.data + page * cache.STRIDES[0] + head * cache.STRIDES[1]


@triton.jit
def load_rows(
    row_ptrs: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Load [n, BLOCK] from n pointers. Masked rows and padding are never read, and are zero."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(row_ptrs[:, None] + columns, mask[:, None] & (columns < WIDTH), 0)


@triton.jit
def load_cache_rows(
    cache: CacheArgs,
    location: tl.tuple,
    head: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FIRST_COLUMN: tl.constexpr = 0,
) -> tl.tensor:
    """Load WIDTH columns of the rows at `location`, and dequantise them if the cache is fp8."""
    row_ptrs = cache.data + row_offset(cache.STRIDES, location, head) + FIRST_COLUMN
    rows = load_rows(row_ptrs, mask, WIDTH, BLOCK)
    if cache.scales is not None:
        scales = tl.load(cache.scales + row_offset(cache.SCALE_STRIDES, location, head), mask, 0.0)
        rows = from_e4m3(rows) * scales[:, None]
    return rows


@triton.jit
def store_heads(
    cache: CacheArgs,
    req_slot: tl.tensor,
    position: tl.tensor,
    heads: tl.tensor,
    values: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Store a token's heads [n, 1] if it is local. `values` is float32, and padded with zeros."""
    if is_local(cache, position):
        location = locate(cache, req_slot, local_seq_len(cache, position), mask=True)
        columns = tl.arange(0, values.shape[1])[None, :]
        head_mask = heads < NUM_HEADS
        target = cache.data + row_offset(cache.STRIDES, location, heads) + columns
        if cache.scales is not None:
            codes, scales = quantise(values)
            scale_ptrs = cache.scales + row_offset(cache.SCALE_STRIDES, location, heads)
            tl.store(scale_ptrs, scales, head_mask)
            tl.store(target, codes, head_mask & (columns < HEAD_DIM))
        else:
            tl.store(target, values, head_mask & (columns < HEAD_DIM))


def store(device: TritonDevice, cache: PagedCache, x: Tensor, batch: ForwardBatch) -> None:
    tiles = HeadTiles.cover(*x.shape)
    device.launch(
        _store,
        tiles.grid,
        cache=CacheArgs.of(cache),
        x=x,
        x_strides=outer_strides(x),
        positions=require_contiguous(batch.positions),
        token_req_slots=require_contiguous(batch.token_req_slots),
        **tiles.constants,
    )


@triton.jit(do_not_specialize=["positions", "token_req_slots"])
def _store(
    cache: CacheArgs,
    x: tl.tensor,
    x_strides: tl.tuple,
    positions: tl.tensor,
    token_req_slots: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    token, heads, columns, mask = head_tile(NUM_HEADS, HEAD_DIM, BLOCK_HEADS, BLOCK_DIM)
    req_slot = tl.load(token_req_slots + token).to(tl.int64)
    position = tl.load(positions + token)
    if req_slot >= 0:
        source = x + token * x_strides[0] + heads * x_strides[1] + columns
        values = tl.load(source, mask, 0.0).to(tl.float32)
        store_heads(cache, req_slot, position, heads, values, NUM_HEADS, HEAD_DIM)

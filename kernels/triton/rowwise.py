"""Ops that treat each token alone. They compute in float32 and round once, when they store.

An op that may run in place has a barrier between its loads and its stores, because the compiler
may have one thread load an element and another thread store it.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl

from ..interface import Activation
from .device import TritonDevice, ceil_div, next_power_of_2, outer_strides, require_contiguous

_BLOCK = 1024  # elements for one program, unless it needs a whole row that is longer


class HeadTiles(NamedTuple):
    """A launch that gives each program some whole heads of one token. See `head_tile`."""

    grid: tuple[int, int]
    constants: dict[str, int]

    @staticmethod
    def cover(num_tokens: int, num_heads: int, head_dim: int) -> HeadTiles:
        block_dim = next_power_of_2(head_dim)
        block_heads = min(next_power_of_2(num_heads), max(1, _BLOCK // block_dim))
        constants = {
            "NUM_HEADS": num_heads,
            "HEAD_DIM": head_dim,
            "BLOCK_HEADS": block_heads,
            "BLOCK_DIM": block_dim,
            "num_warps": min(16, max(1, block_heads * block_dim // 256)),
        }
        return HeadTiles((num_tokens, ceil_div(num_heads, block_heads)), constants)


@triton.jit
def head_tile(
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return this program's token, its heads [n, 1] and columns [1, m], and their mask."""
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    mask = (heads < NUM_HEADS) & (columns < HEAD_DIM)
    return tl.program_id(0).to(tl.int64), heads.to(tl.int64), columns, mask


def _row_grid(out: Tensor) -> tuple[int, int]:
    return len(out), ceil_div(out.shape[1], _BLOCK)


@triton.jit
def _row_tile(width: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's row and columns in a `_row_grid`, and the columns' mask."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64), columns, columns < width


def index_select(
    device: TritonDevice, out: Tensor, x: Tensor, index: Tensor, scale: float | None
) -> None:
    """Write x[index] to `out`, times `scale` if there is one."""
    num_rows, width = x.shape
    device.launch(
        _index_select,
        _row_grid(out),
        out=out,
        x=x,
        index=require_contiguous(index),
        out_stride=outer_strides(out)[0],
        x_stride=outer_strides(x)[0],
        num_rows=num_rows,
        width=width,
        scale=scale,
        BLOCK=_BLOCK,
    )


@triton.jit(do_not_specialize=["index", "num_rows"])
def _index_select(
    out: tl.tensor,
    x: tl.tensor,
    index: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor | None,
    BLOCK: tl.constexpr,
) -> None:
    row, columns, mask = _row_tile(width, BLOCK)
    source_row = tl.load(index + row).to(tl.int64)
    # Failed sampling gives token -1, which may be fed back before the host has seen it.
    is_valid = (source_row >= 0) & (source_row < num_rows)
    source = x + source_row * x_stride + columns
    values = tl.load(source, columns < tl.where(is_valid, width, 0), 0)
    if scale is not None:
        values = values.to(tl.float32) * scale
    tl.store(out + row * out_stride + columns, values, mask)


def act_and_mul(
    device: TritonDevice,
    out: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: Activation,
    limit: float,
    slope: float,
    shift: float,
) -> None:
    device.launch(
        _act_and_mul,
        _row_grid(out),
        out=out,
        gate=gate,
        up=up,
        out_stride=outer_strides(out)[0],
        gate_stride=outer_strides(gate)[0],
        up_stride=outer_strides(up)[0],
        width=out.shape[1],
        limit=float(limit),
        slope=float(slope),
        shift=float(shift),
        ACTIVATION=activation,
        BLOCK=_BLOCK,
    )


@triton.jit
def activate(x: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        activated = x * tl.sigmoid(slope * x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2 * y), and the constant is 2 * sqrt(2 / pi).
        activated = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(ACTIVATION == "sigmoid", "unknown activation")
        activated = tl.sigmoid(x)
    return activated


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero a series is used, because the sigmoid's form cancels there."""
    square = x * x
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return tl.where(square < 0.01, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _act_and_mul(
    out: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    out_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    slope: tl.tensor,
    shift: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns, mask = _row_tile(width, BLOCK)
    x = tl.load(gate + row * gate_stride + columns, mask, 0.0).to(tl.float32)
    factor = tl.load(up + row * up_stride + columns, mask, 0.0).to(tl.float32)
    if ACTIVATION == "situ":
        factor = limit * _tanh(factor / limit)
        activated = _tanh(slope * x) / slope * tl.sigmoid(x)
    else:
        # tl.minimum and tl.clamp would turn NaN into the limit.
        x = tl.where(x > limit, limit, x)
        factor = tl.where(factor > limit, limit, tl.where(factor < -limit, -limit, factor)) + shift
        activated = activate(x, slope, ACTIVATION)
    tl.debug_barrier()
    tl.store(out + row * out_stride + columns, activated * factor, mask)


def rope(
    device: TritonDevice, x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool
) -> None:
    tiles = HeadTiles.cover(num_tokens=len(x), num_heads=x.shape[1], head_dim=cos_sin.shape[2])
    device.launch(
        _rope,
        tiles.grid,
        x=x,
        cos_sin=cos_sin,
        positions=require_contiguous(positions),
        x_strides=outer_strides(x),
        cos_sin_strides=outer_strides(cos_sin),
        INTERLEAVED=interleaved,
        **tiles.constants,
    )


@triton.jit(do_not_specialize=["positions"])
def _rope(
    x: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    x_strides: tl.tuple,
    cos_sin_strides: tl.tuple,
    INTERLEAVED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,  # counts rotated pairs, not values
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    token, heads, pairs, mask = head_tile(NUM_HEADS, HEAD_DIM, BLOCK_HEADS, BLOCK_DIM)
    cos_sin += tl.load(positions + token).to(tl.int64) * cos_sin_strides[0]
    cos = tl.load(cos_sin + pairs, pairs < HEAD_DIM, 0.0)
    sin = tl.load(cos_sin + cos_sin_strides[1] + pairs, pairs < HEAD_DIM, 0.0)
    rows = x + token * x_strides[0] + heads * x_strides[1]
    if INTERLEAVED:
        x1_ptrs = rows + 2 * pairs
        x2_ptrs = rows + 2 * pairs + 1
    else:
        x1_ptrs = rows + pairs
        x2_ptrs = rows + pairs + HEAD_DIM
    x1 = tl.load(x1_ptrs, mask, 0.0).to(tl.float32)
    x2 = tl.load(x2_ptrs, mask, 0.0).to(tl.float32)
    tl.debug_barrier()
    tl.store(x1_ptrs, x1 * cos - x2 * sin, mask)
    tl.store(x2_ptrs, x2 * cos + x1 * sin, mask)

"""Ops in which each token stands alone. They compute in float32 and round once, when they store.

An op that may run in place has a barrier between its loads and its stores: the compiler is free
to give one element to different threads for the two.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl

from ..interface import Activation
from .device import Device, dense, outer_strides, padded

_SPAN = 1024  # elements for one program, unless it must have a whole row that is longer


class HeadTiles(NamedTuple):
    """A launch that gives each program some whole heads of one token. See `head_tile`."""

    grid: tuple[int, int]
    constants: dict[str, Any]

    @staticmethod
    def cover(tokens: int, heads: int, width: int) -> HeadTiles:
        columns = padded(width)
        rows = min(padded(heads), max(1, _SPAN // columns))
        warps = min(16, max(1, rows * columns // 256))
        constants = {"SHAPE": (heads, width), "TILE": (rows, columns), "num_warps": warps}
        return HeadTiles((tokens, -(-heads // rows)), constants)


@triton.jit
def head_tile(SHAPE: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's token, heads [n, 1] and columns [1, m], and which of those exist."""
    heads = (tl.program_id(1) * TILE[0] + tl.arange(0, TILE[0]))[:, None]
    columns = tl.arange(0, TILE[1])[None, :]
    inside = (heads < SHAPE[0]) & (columns < SHAPE[1])
    return tl.program_id(0).to(tl.int64), heads.to(tl.int64), columns, inside


def _spans(out: Tensor) -> tuple[int, int]:
    return len(out), -(-out.shape[1] // _SPAN)


@triton.jit
def _span(width: tl.tensor, SPAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's row and columns in a grid from `_spans`, and which of those exist."""
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    return tl.program_id(0).to(tl.int64), columns, columns < width


def pick(device: Device, out: Tensor, x: Tensor, index: Tensor, scale: float | None) -> None:
    """out = x[index], times `scale` if there is one."""
    device.launch(
        _pick,
        _spans(out),
        *(out, x, dense(index), *outer_strides(out), *outer_strides(x), *x.shape, scale),
        SPAN=_SPAN,
    )


@triton.jit(do_not_specialize=["index", "count"])
def _pick(
    out: tl.tensor,
    x: tl.tensor,
    index: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor | None,
    SPAN: tl.constexpr,
) -> None:
    row, columns, inside = _span(width, SPAN)  # pyright: ignore[reportGeneralTypeIssues]
    source = tl.load(index + row).to(tl.int64)
    # A failed draw gives -1, which may be fed back before the host has seen it.
    exists = (source >= 0) & (source < count)
    values = tl.load(x + source * x_stride + columns, columns < tl.where(exists, width, 0), 0)
    if scale is not None:
        values = values.to(tl.float32) * scale
    tl.store(out + row * out_stride + columns, values, inside)


def gate(
    device: Device,
    out: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: Activation,
    limit: float,
    slope: float,
    shift: float,
) -> None:
    device.launch(
        _gate,
        _spans(out),
        *(out, gate, up, *outer_strides(out), *outer_strides(gate), *outer_strides(up)),
        *(out.shape[1], float(limit), float(slope), float(shift)),
        ACTIVATION=activation,
        SPAN=_SPAN,
    )


@triton.jit
def _gate(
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
    SPAN: tl.constexpr,
) -> None:
    row, columns, inside = _span(width, SPAN)  # pyright: ignore[reportGeneralTypeIssues]
    x = tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    factor = tl.load(up + row * up_stride + columns, inside, 0.0).to(tl.float32)
    # tl.minimum and tl.clamp would turn NaN into the limit.
    x = tl.where(x > limit, limit, x)
    factor = tl.where(factor > limit, limit, tl.where(factor < -limit, -limit, factor)) + shift
    if ACTIVATION == "silu":
        opened = x * tl.sigmoid(slope * x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2 * y), and the factor is 2 * sqrt(2 / pi).
        opened = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(ACTIVATION == "sigmoid", "unknown activation")
        opened = tl.sigmoid(x)
    tl.debug_barrier()
    tl.store(out + row * out_stride + columns, opened * factor, inside)


def rms_norm(
    device: Device, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool
) -> None:
    if x.dim() == 2:
        out, x = out[:, None], x[:, None]
    tiles = HeadTiles.cover(*x.shape)
    device.launch(
        _rms_norm,
        tiles.grid,
        *(out, x, gain.contiguous(), outer_strides(out), outer_strides(x), float(epsilon)),
        ADD=add,
        **tiles.constants,
    )


@triton.jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    out_strides: tl.tuple,
    x_strides: tl.tuple,
    epsilon: tl.tensor,
    ADD: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, heads, columns, inside = head_tile(SHAPE, TILE)  # pyright: ignore[reportGeneralTypeIssues]
    source = x + token * x_strides[0] + heads * x_strides[1] + columns
    target = out + token * out_strides[0] + heads * out_strides[1] + columns
    values = tl.load(source, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SHAPE[1] + epsilon)[:, None]
    values *= tl.load(gain + columns, columns < SHAPE[1], 0.0)
    if ADD:
        values += tl.load(target, inside, 0.0).to(tl.float32)
    tl.debug_barrier()
    tl.store(target, values, inside)


def rope(device: Device, x: Tensor, angles: Tensor, positions: Tensor, interleaved: bool) -> None:
    tiles = HeadTiles.cover(len(x), x.shape[1], angles.shape[2])
    device.launch(
        _rope,
        tiles.grid,
        *(x, angles, dense(positions), outer_strides(x), outer_strides(angles)),
        INTERLEAVED=interleaved,
        **tiles.constants,
    )


@triton.jit(do_not_specialize=["positions"])
def _rope(
    x: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    x_strides: tl.tuple,
    angle_strides: tl.tuple,
    INTERLEAVED: tl.constexpr,
    SHAPE: tl.constexpr,  # heads, and pairs in each
    TILE: tl.constexpr,
) -> None:
    token, heads, pairs, inside = head_tile(SHAPE, TILE)  # pyright: ignore[reportGeneralTypeIssues]
    angles += tl.load(positions + token).to(tl.int64) * angle_strides[0]
    cos = tl.load(angles + pairs, pairs < SHAPE[1], 0.0)
    sin = tl.load(angles + angle_strides[1] + pairs, pairs < SHAPE[1], 0.0)
    rows = x + token * x_strides[0] + heads * x_strides[1]
    if INTERLEAVED:
        first, second = rows + 2 * pairs, rows + 2 * pairs + 1
    else:
        first, second = rows + pairs, rows + pairs + SHAPE[1]
    a = tl.load(first, inside, 0.0).to(tl.float32)
    b = tl.load(second, inside, 0.0).to(tl.float32)
    tl.debug_barrier()
    tl.store(first, a * cos - b * sin, inside)
    tl.store(second, b * cos + a * sin, inside)

"""The RMS norm: alone, before a gate, after an addition to the residual, or to score residuals.

As in rowwise.py, a barrier separates the loads from the stores that may overwrite them.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ..interface import Activation
from .device import TritonDevice, outer_strides, with_strides
from .rowwise import HeadTiles, activate, head_tile


@triton.jit
def _normalise(
    values: tl.tensor, gain: tl.tensor, epsilon: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Normalise each row of float32 [n, m], whose columns from HEAD_DIM on are zero."""
    columns = tl.arange(0, values.shape[1])[None, :]
    values *= tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + epsilon)[:, None]
    return values * tl.load(gain + columns, columns < HEAD_DIM, 0.0)


def rms_norm(
    device: TritonDevice, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool
) -> None:
    if x.dim() == 2:
        out = out[:, None]
        x = x[:, None]
    tiles = HeadTiles.cover(*x.shape)
    device.launch(
        _rms_norm,
        tiles.grid,
        out=out,
        x=x,
        gain=gain.contiguous(),
        out_strides=outer_strides(out),
        x_strides=outer_strides(x),
        epsilon=float(epsilon),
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
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    token, heads, columns, mask = head_tile(NUM_HEADS, HEAD_DIM, BLOCK_HEADS, BLOCK_DIM)
    source = x + token * x_strides[0] + heads * x_strides[1] + columns
    target = out + token * out_strides[0] + heads * out_strides[1] + columns
    values = _normalise(tl.load(source, mask, 0.0).to(tl.float32), gain, epsilon, HEAD_DIM)
    if ADD:
        values += tl.load(target, mask, 0.0).to(tl.float32)
    tl.debug_barrier()
    tl.store(target, values, mask)


def gated_rms_norm(
    device: TritonDevice,
    x: Tensor,
    gates: Tensor,
    gain: Tensor,
    epsilon: float,
    activation: Activation,
) -> None:
    tiles = HeadTiles.cover(*x.shape)
    device.launch(
        _gated_rms_norm,
        tiles.grid,
        x=with_strides(x),
        gates=with_strides(gates),
        gain=gain.contiguous(),
        epsilon=float(epsilon),
        ACTIVATION=activation,
        **tiles.constants,
    )


@triton.jit
def _gated_rms_norm(
    x: tl.tuple,
    gates: tl.tuple,
    gain: tl.tensor,
    epsilon: tl.tensor,
    ACTIVATION: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    token, heads, columns, mask = head_tile(NUM_HEADS, HEAD_DIM, BLOCK_HEADS, BLOCK_DIM)
    x_ptrs = x[0] + token * x[1] + heads * x[2] + columns
    gate = tl.load(gates[0] + token * gates[1] + heads * gates[2] + columns, mask, 0.0)
    values = _normalise(tl.load(x_ptrs, mask, 0.0).to(tl.float32), gain, epsilon, HEAD_DIM)
    tl.debug_barrier()
    tl.store(x_ptrs, activate(gate.to(tl.float32), 1.0, ACTIVATION) * values, mask)


def add_rms_norm(
    device: TritonDevice,
    out: Tensor,
    residual: Tensor,
    terms: Tensor,
    weights: Tensor,
    gain: Tensor,
    epsilon: float,
) -> None:
    num_tokens, num_terms, width = terms.shape
    tiles = HeadTiles.cover(num_tokens, num_heads=1, head_dim=width)
    device.launch(
        _add_rms_norm,
        tiles.grid,
        out=with_strides(out),
        residual=with_strides(residual),
        terms=with_strides(terms),
        weights=with_strides(weights),
        gain=gain.contiguous(),
        epsilon=float(epsilon),
        NUM_TERMS=num_terms,
        **tiles.constants,
    )


@triton.jit
def _add_rms_norm(
    out: tl.tuple,
    residual: tl.tuple,
    terms: tl.tuple,
    weights: tl.tuple,
    gain: tl.tensor,
    epsilon: tl.tensor,
    NUM_TERMS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    token, _, columns, mask = head_tile(NUM_HEADS, HEAD_DIM, BLOCK_HEADS, BLOCK_DIM)
    total = tl.zeros((1, BLOCK_DIM), tl.float32)
    for term in tl.static_range(NUM_TERMS):
        weight = tl.load(weights[0] + token * weights[1] + term)
        values = tl.load(terms[0] + token * terms[1] + term * terms[2] + columns, mask, 0.0)
        total += weight * tl.where(weight == 0, 0.0, values.to(tl.float32))
    residual_ptrs = residual[0] + token * residual[1] + columns
    total += tl.load(residual_ptrs, mask, 0.0)
    tl.debug_barrier()
    tl.store(residual_ptrs, total, mask)
    tl.store(out[0] + token * out[1] + columns, _normalise(total, gain, epsilon, HEAD_DIM), mask)


def attend_residuals(
    device: TritonDevice, out: Tensor, sums: Tensor, query: Tensor, epsilon: float
) -> None:
    num_tokens, num_sums, width = sums.shape
    tiles = HeadTiles.cover(num_tokens, num_heads=1, head_dim=width)
    device.launch(
        _attend_residuals,
        tiles.grid,
        out=with_strides(out),
        sums=with_strides(sums),
        query=query.contiguous(),
        num_sums=num_sums,
        epsilon=float(epsilon),
        **tiles.constants,
    )


@triton.jit(do_not_specialize=["num_sums"])
def _attend_residuals(
    out: tl.tuple,
    sums: tl.tuple,
    query: tl.tensor,
    num_sums: tl.tensor,
    epsilon: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """The softmax is computed online, so each sum is read once."""
    token, _, columns, mask = head_tile(NUM_HEADS, HEAD_DIM, BLOCK_HEADS, BLOCK_DIM)
    queries = tl.load(query + columns, mask, 0.0)
    mixed = tl.zeros((1, BLOCK_DIM), tl.float32)
    total = tl.zeros((1, 1), tl.float32)
    best = tl.full((1, 1), float("-inf"), tl.float32)
    for index in range(0, num_sums):
        values = tl.load(sums[0] + token * sums[1] + index * sums[2] + columns, mask, 0.0)
        scale = tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + epsilon)
        score = (tl.sum(values * queries, 1) * scale)[:, None]
        new_best = tl.maximum(best, score)
        kept = tl.exp(best - new_best)
        weight = tl.exp(score - new_best)
        mixed = mixed * kept + values * weight
        total = total * kept + weight
        best = new_best
    tl.store(out[0] + token * out[1] + columns, mixed / total, mask)

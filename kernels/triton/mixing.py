"""Shares of experts and of residual streams: choosing them, and summing by them."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportCallIssue=false, reportGeneralTypeIssues=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ..parameters import HyperConnectionArgs, RoutingArgs
from .device import Device, outer_strides, padded, strided

_MIX_TILE = 2048  # elements
_INFINITY = tl.constexpr(float("inf"))


def route(
    device: Device, choices: Tensor, shares: Tensor, logits: Tensor, routing: RoutingArgs
) -> None:
    groups = routing.num_groups if routing.topk_groups < routing.num_groups else 1
    size = logits.shape[1] // groups
    device.launch(
        _route,
        (len(logits),),
        *(choices, shares, logits, *outer_strides(logits)),
        *(None if routing.bias is None else routing.bias.contiguous(), float(routing.scale)),
        SCORE=routing.score,
        NORMALISE=routing.renormalise,
        SHAPE=(groups, size, choices.shape[1]),
        TILE=(padded(groups), padded(size), padded(choices.shape[1])),
        KEPT_GROUPS=routing.topk_groups,
        num_warps=1,
    )


@triton.jit
def _ordered(ranks: tl.tensor) -> tl.tensor:
    """NaN ranks first, so that there is always a best."""
    return tl.where(ranks != ranks, _INFINITY, ranks)


@triton.jit
def _group_places(ranks: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """[groups, 1]: how many groups beat each one, by the sum of their two best ranks."""
    best = tl.max(ranks, 1)[:, None]
    tied = tl.sum((ranks == best).to(tl.int32), 1)[:, None] > 1
    second = tl.where(tied, best, tl.max(tl.where(ranks < best, ranks, -_INFINITY), 1)[:, None])
    own, groups = _ordered(best + second), tl.arange(0, ranks.shape[0])
    other, first = tl.trans(own), groups[None, :] < groups[:, None]
    beats = ((other > own) | ((other == own) & first)) & (groups[None, :] < GROUPS)
    return tl.sum(beats.to(tl.int32), 1)[:, None]


@triton.jit
def _route(
    choices: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    SCORE: tl.constexpr,
    NORMALISE: tl.constexpr,
    SHAPE: tl.constexpr,  # groups, experts in each, and choices
    TILE: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, TILE[0])[:, None], tl.arange(0, TILE[1])[None, :]
    exists = (groups < SHAPE[0]) & (members < SHAPE[1])
    NOBODY: tl.constexpr = SHAPE[0] * SHAPE[1]
    experts = groups * SHAPE[1] + members
    ranks = tl.load(logits + token * stride + experts, exists, -_INFINITY)
    if SCORE == "softmax":
        scores = tl.exp(ranks - tl.max(ranks))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(ranks)
    if bias is not None:
        ranks = scores + tl.load(bias + experts, exists, 0.0)
    ranks = tl.where(exists, _ordered(ranks), -_INFINITY)
    if SHAPE[0] > 1:
        ranks = tl.where(_group_places(ranks, SHAPE[0]) < KEPT_GROUPS, ranks, -_INFINITY)

    free, turns = tl.where(exists, experts, NOBODY), tl.arange(0, TILE[2])
    chosen, weights = tl.zeros(turns.shape, tl.int32), tl.zeros(turns.shape, tl.float32)
    for turn in range(SHAPE[2]):
        winner = tl.min(tl.where(ranks == tl.max(ranks), free, NOBODY))
        won = free == winner
        chosen = tl.where(turns == turn, winner, chosen)
        weights = tl.where(turns == turn, tl.sum(tl.where(won, scores, 0.0)), weights)
        free, ranks = tl.where(won, NOBODY, free), tl.where(won, -_INFINITY, ranks)
    if NORMALISE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(choices + token * SHAPE[2] + turns, chosen, turns < SHAPE[2])
    tl.store(shares + token * SHAPE[2] + turns, weights * scale, turns < SHAPE[2])


def mix(device: Device, out: Tensor, x: Tensor, shares: Tensor, add: bool) -> None:
    tokens, results, width = out.shape
    columns = max(16, _MIX_TILE // padded(results, 2))
    device.launch(
        _mix,
        (tokens, -(-width // columns)),
        *(strided(out), strided(x), shares, shares.stride(), width),
        ADD=add,
        SHAPE=tuple(shares.shape[1:]),
        TILE=(padded(results), columns),
    )


@triton.jit
def _mix(
    out: tl.tuple,
    x: tl.tuple,
    shares: tl.tensor,
    share_strides: tl.tuple,
    width: tl.tensor,
    ADD: tl.constexpr,
    SHAPE: tl.constexpr,  # of a token's shares
    TILE: tl.constexpr,
) -> None:
    token, rows = tl.program_id(0).to(tl.int64), tl.arange(0, TILE[0])[:, None].to(tl.int64)
    columns = (tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1]))[None, :]
    is_row, is_column = rows < SHAPE[0], columns < width
    share = shares + token * share_strides[0] + rows * share_strides[1]
    source = x[0] + token * x[1] + columns
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    TERMS: tl.constexpr = SHAPE[1]  # Triton 3.7 takes a tuple's item for a plain int
    for _ in tl.static_range(TERMS):
        total += tl.load(share, is_row, 0.0) * tl.load(source, is_column, 0.0).to(tl.float32)
        share += share_strides[2]
        source += x[2]
    target = out[0] + token * out[1] + rows * out[2] + columns
    if ADD:
        total += tl.load(target, is_row & is_column, 0.0).to(tl.float32)
        tl.debug_barrier()
    tl.store(target, total, is_row & is_column)


def weigh_streams(
    device: Device, read: Tensor, carry: Tensor, logits: Tensor, balance: HyperConnectionArgs
) -> None:
    device.launch(
        _weigh_streams,
        (len(read),),
        *(read, carry, logits, balance.scale.contiguous(), balance.bias.contiguous()),
        *(*outer_strides(logits), float(balance.epsilon)),
        ITERATIONS=balance.iterations,
        STREAMS=read.shape[1],
        PADDED=padded(read.shape[1]),
        num_warps=1,
    )


@triton.jit
def _scaled(sources: tl.tuple, at: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    logits, scale, bias = sources
    scaled = tl.load(logits + at, wanted, 0.0) * tl.load(scale + at, wanted, 0.0)
    return scaled + tl.load(bias + at, wanted, 0.0)


@triton.jit
def _weigh_streams(
    read: tl.tensor,
    carry: tl.tensor,
    logits: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    stride: tl.tensor,
    epsilon: tl.tensor,
    ITERATIONS: tl.constexpr,
    STREAMS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, streams = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    sources, exists = (logits + token * stride, scale, bias), streams < STREAMS
    reading = tl.sigmoid(_scaled(sources, streams, exists)) + epsilon
    tl.store(read + token * STREAMS + streams, reading, exists)
    carried = carry + (token * STREAMS + streams) * (STREAMS + 1)
    tl.store(carried + STREAMS, 2 * tl.sigmoid(_scaled(sources, STREAMS + streams, exists)), exists)

    rows, inside = streams[:, None], exists[:, None] & exists[None, :]
    square = _scaled(sources, (2 + rows) * STREAMS + streams[None, :], inside)
    square = tl.where(exists[None, :], square, -_INFINITY)
    square = tl.exp(square - tl.max(square, 1)[:, None])
    square = tl.where(inside, square / tl.sum(square, 1)[:, None] + epsilon, 0.0)
    square = tl.where(inside, square / (tl.sum(square, 0)[None, :] + epsilon), 0.0)
    for _ in range(ITERATIONS - 1):
        square = tl.where(inside, square / (tl.sum(square, 1)[:, None] + epsilon), 0.0)
        square = tl.where(inside, square / (tl.sum(square, 0)[None, :] + epsilon), 0.0)
    tl.store(carried[None, :] + rows, square, inside)

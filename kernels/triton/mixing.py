"""MoE routing, hyper-connection weights, and the weighted sum that applies either."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportCallIssue=false, reportGeneralTypeIssues=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ..parameters import HyperConnectionArgs, RoutingArgs
from .device import TritonDevice, ceil_div, next_power_of_2, outer_strides, with_strides

_SUM_TILE_ELEMENTS = 2048
_INFINITY = tl.constexpr(float("inf"))


def route(
    device: TritonDevice,
    topk_ids: Tensor,
    topk_weights: Tensor,
    logits: Tensor,
    routing: RoutingArgs,
) -> None:
    num_groups = routing.num_groups if routing.topk_groups < routing.num_groups else 1
    top_k, num_experts = routing.count_routed(topk_weights, logits)
    group_size = num_experts // num_groups
    local = routing.local_range(num_experts)
    device.launch(
        _route,
        (len(logits),),
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        logits=logits,
        logits_stride=outer_strides(logits)[0],
        bias=None if routing.bias is None else routing.bias.contiguous(),
        scale=float(routing.scale),
        FIRST_LOCAL=local.start,
        NUM_LOCAL=len(local),
        SCORE=routing.score,
        RENORMALISE=routing.renormalise,
        NUM_GROUPS=num_groups,
        GROUP_SIZE=group_size,
        TOPK_GROUPS=routing.topk_groups,
        TOP_K=top_k,
        SHARED_EXPERT=routing.shared_expert,
        NUM_IDS=topk_ids.shape[1],
        NUM_WEIGHTS=topk_weights.shape[1],
        BLOCK_GROUPS=next_power_of_2(num_groups),
        BLOCK_GROUP_SIZE=next_power_of_2(group_size),
        BLOCK_TOP_K=next_power_of_2(topk_weights.shape[1]),
        num_warps=1,
    )


@triton.jit
def _nan_to_inf(priorities: tl.tensor) -> tl.tensor:
    """Make NaN rank first, so that there is always a best."""
    return tl.where(priorities != priorities, _INFINITY, priorities)


@triton.jit
def _rank_groups(priorities: tl.tensor, NUM_GROUPS: tl.constexpr) -> tl.tensor:
    """Return [groups, 1]: how many groups beat each one, by the sum of their two best experts."""
    best = tl.max(priorities, 1)[:, None]
    is_tied = tl.sum((priorities == best).to(tl.int32), 1)[:, None] > 1
    next_lower = tl.max(tl.where(priorities < best, priorities, -_INFINITY), 1)[:, None]
    second_best = tl.where(is_tied, best, next_lower)
    score = _nan_to_inf(best + second_best)
    groups = tl.arange(0, priorities.shape[0])
    rival_score = tl.trans(score)
    rival_is_earlier = groups[None, :] < groups[:, None]
    rival_wins = (rival_score > score) | ((rival_score == score) & rival_is_earlier)
    return tl.sum((rival_wins & (groups[None, :] < NUM_GROUPS)).to(tl.int32), 1)[:, None]


@triton.jit
def _route(
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    FIRST_LOCAL: tl.constexpr,
    NUM_LOCAL: tl.constexpr,
    SCORE: tl.constexpr,
    RENORMALISE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED_EXPERT: tl.constexpr,
    NUM_IDS: tl.constexpr,
    NUM_WEIGHTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_GROUP_SIZE: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
) -> None:
    """Route one token. Its experts are chosen by `priorities`, and weighted by `scores`."""
    NO_EXPERT: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_GROUPS)[:, None]
    members = tl.arange(0, BLOCK_GROUP_SIZE)[None, :]
    mask = (groups < NUM_GROUPS) & (members < GROUP_SIZE)
    experts = groups * GROUP_SIZE + members
    priorities = tl.load(logits + token * logits_stride + experts, mask, -_INFINITY)
    if SCORE == "softmax":
        scores = tl.exp(priorities - tl.max(priorities))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(priorities)
    if bias is not None:
        priorities = scores + tl.load(bias + experts, mask, 0.0)
    priorities = tl.where(mask, _nan_to_inf(priorities), -_INFINITY)
    if NUM_GROUPS > 1:
        in_top_group = _rank_groups(priorities, NUM_GROUPS) < TOPK_GROUPS
        priorities = tl.where(in_top_group, priorities, -_INFINITY)

    candidates = tl.where(mask, experts, NO_EXPERT)
    slots = tl.arange(0, BLOCK_TOP_K)
    ids = tl.zeros(slots.shape, tl.int32)
    weights = tl.zeros(slots.shape, tl.float32)
    for slot in range(TOP_K):
        winner = tl.min(tl.where(priorities == tl.max(priorities), candidates, NO_EXPERT))
        is_winner = candidates == winner
        ids = tl.where(slots == slot, winner, ids)
        weights = tl.where(slots == slot, tl.sum(tl.where(is_winner, scores, 0.0)), weights)
        candidates = tl.where(is_winner, NO_EXPERT, candidates)
        priorities = tl.where(is_winner, -_INFINITY, priorities)
    if RENORMALISE:
        weights /= tl.sum(weights) + 1e-20
    is_local = (ids >= FIRST_LOCAL) & (ids < FIRST_LOCAL + NUM_LOCAL)
    ids = tl.where(is_local, ids - FIRST_LOCAL, -1)
    weights = tl.where(is_local, weights, 0.0) * scale
    shared_weight = 1.0
    if SHARED_EXPERT == "gated":
        shared_weight = tl.sigmoid(tl.load(logits + token * logits_stride + NO_EXPERT))
    ids = tl.where(slots < TOP_K, ids, NUM_LOCAL)
    weights = tl.where(slots < TOP_K, weights, shared_weight)
    tl.store(topk_ids + token * NUM_IDS + slots, ids, slots < NUM_IDS)
    tl.store(topk_weights + token * NUM_WEIGHTS + slots, weights, slots < NUM_WEIGHTS)


def weighted_sum(device: TritonDevice, out: Tensor, x: Tensor, weights: Tensor, add: bool) -> None:
    num_tokens, num_rows, width = out.shape
    block_columns = max(16, _SUM_TILE_ELEMENTS // next_power_of_2(num_rows, minimum=2))
    device.launch(
        _weighted_sum,
        (num_tokens, ceil_div(width, block_columns)),
        out=with_strides(out),
        x=with_strides(x),
        weights=weights,
        weight_strides=weights.stride(),
        width=width,
        ADD=add,
        NUM_ROWS=weights.shape[1],
        NUM_TERMS=weights.shape[2],
        BLOCK_ROWS=next_power_of_2(num_rows),
        BLOCK_COLUMNS=block_columns,
    )


@triton.jit
def _weighted_sum(
    out: tl.tuple,
    x: tl.tuple,
    weights: tl.tensor,
    weight_strides: tl.tuple,
    width: tl.tensor,
    ADD: tl.constexpr,
    NUM_ROWS: tl.constexpr,  # of one token's output
    NUM_TERMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    rows = tl.arange(0, BLOCK_ROWS)[:, None].to(tl.int64)
    columns = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    row_mask = rows < NUM_ROWS
    column_mask = columns < width
    weight_ptrs = weights + token * weight_strides[0] + rows * weight_strides[1]
    source = x[0] + token * x[1] + columns
    acc = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for _ in tl.static_range(NUM_TERMS):
        weight = tl.load(weight_ptrs, row_mask, 0.0)
        values = tl.load(source, column_mask, 0.0).to(tl.float32)
        acc += weight * tl.where(weight == 0, 0.0, values)
        weight_ptrs += weight_strides[2]
        source += x[2]
    target = out[0] + token * out[1] + rows * out[2] + columns
    if ADD:
        acc += tl.load(target, row_mask & column_mask, 0.0).to(tl.float32)
        tl.debug_barrier()
    tl.store(target, acc, row_mask & column_mask)


def hyper_connection_weights(
    device: TritonDevice, read: Tensor, carry: Tensor, logits: Tensor, params: HyperConnectionArgs
) -> None:
    num_tokens, num_streams = read.shape
    device.launch(
        _hyper_connection_weights,
        (num_tokens,),
        read=read,
        carry=carry,
        logits=logits,
        scale=params.scale.contiguous(),
        bias=params.bias.contiguous(),
        logits_stride=outer_strides(logits)[0],
        epsilon=float(params.epsilon),
        ITERATIONS=params.iterations,
        NUM_STREAMS=num_streams,
        BLOCK_STREAMS=next_power_of_2(num_streams),
        num_warps=1,
    )


@triton.jit
def _load_affine(sources: tl.tuple, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load logits * scale + bias."""
    logits, scale, bias = sources
    scaled = tl.load(logits + offsets, mask, 0.0) * tl.load(scale + offsets, mask, 0.0)
    return scaled + tl.load(bias + offsets, mask, 0.0)


@triton.jit
def _hyper_connection_weights(
    read: tl.tensor,
    carry: tl.tensor,
    logits: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    logits_stride: tl.tensor,
    epsilon: tl.tensor,
    ITERATIONS: tl.constexpr,
    NUM_STREAMS: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    streams = tl.arange(0, BLOCK_STREAMS)
    sources = (logits + token * logits_stride, scale, bias)
    stream_mask = streams < NUM_STREAMS
    read_weights = tl.sigmoid(_load_affine(sources, streams, stream_mask)) + epsilon
    tl.store(read + token * NUM_STREAMS + streams, read_weights, stream_mask)
    carry_rows = carry + (token * NUM_STREAMS + streams) * (NUM_STREAMS + 1)
    last_column = carry_rows + NUM_STREAMS
    write_weights = 2 * tl.sigmoid(_load_affine(sources, NUM_STREAMS + streams, stream_mask))
    tl.store(last_column, write_weights, stream_mask)

    # The matrix between streams: a softmax over each row, and then Sinkhorn iterations.
    rows = streams[:, None]
    mask = stream_mask[:, None] & stream_mask[None, :]
    matrix = _load_affine(sources, (2 + rows) * NUM_STREAMS + streams[None, :], mask)
    matrix = tl.where(stream_mask[None, :], matrix, -_INFINITY)
    matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
    matrix = tl.where(mask, matrix / tl.sum(matrix, 1)[:, None] + epsilon, 0.0)
    matrix = tl.where(mask, matrix / (tl.sum(matrix, 0)[None, :] + epsilon), 0.0)
    for _ in range(ITERATIONS - 1):
        matrix = tl.where(mask, matrix / (tl.sum(matrix, 1)[:, None] + epsilon), 0.0)
        matrix = tl.where(mask, matrix / (tl.sum(matrix, 0)[None, :] + epsilon), 0.0)
    tl.store(carry_rows[None, :] + rows, matrix, mask)

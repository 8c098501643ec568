"""The indexer of sparse attention: one key for each pool of tokens, and each token's best pools."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportCallIssue=false, reportOperatorIssue=false
# pyright: reportReturnType=false, reportGeneralTypeIssues=false

from __future__ import annotations

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch, PagedCache
from ..parameters import PoolingArgs
from .device import (
    MAX_REGISTERS,
    TRITON_DTYPES,
    TritonDevice,
    next_power_of_2,
    outer_strides,
    require_contiguous,
    with_strides,
)
from .formats import to_sort_key
from .pages import CacheArgs, load_cache_rows, load_rows, locate, row_offset

_KEY_TILE_BYTES = 16384  # of pooled keys, for one matrix product
_BLOCK_SCORES = tl.constexpr(512)  # scores that are compared at a time


def pool_keys(
    device: TritonDevice,
    pooled: PagedCache,
    keys: PagedCache,
    gates: PagedCache,
    pooling: PoolingArgs,
    batch: ForwardBatch,
) -> None:
    pool_size, key_dim = pooling.offsets.shape
    device.launch(
        _pool_keys,
        (len(batch.positions),),
        pooled=CacheArgs.of(pooled),
        keys=CacheArgs.of(keys),
        gates=CacheArgs.of(gates),
        gain=pooling.gain.contiguous(),
        bias=pooling.bias.contiguous(),
        gate_offsets=pooling.offsets.contiguous(),
        epsilon=float(pooling.epsilon),
        positions=require_contiguous(batch.positions),
        token_req_slots=require_contiguous(batch.token_req_slots),
        POOL_SIZE=pool_size,
        KEY_DIM=key_dim,
        BLOCK_POOL=next_power_of_2(pool_size),
        BLOCK_DIM=next_power_of_2(key_dim),
    )


@triton.jit(do_not_specialize=["positions", "token_req_slots"])
def _pool_keys(
    pooled: CacheArgs,
    keys: CacheArgs,
    gates: CacheArgs,
    gain: tl.tensor,
    bias: tl.tensor,
    gate_offsets: tl.tensor,
    epsilon: tl.tensor,
    positions: tl.tensor,
    token_req_slots: tl.tensor,
    POOL_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_POOL: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    req_slot = tl.load(token_req_slots + tl.program_id(0)).to(tl.int64)
    end = tl.load(positions + tl.program_id(0)) + 1
    if (req_slot < 0) | (end % POOL_SIZE != 0):
        return
    members = tl.arange(0, BLOCK_POOL)
    columns = tl.arange(0, BLOCK_DIM)
    member_mask = members < POOL_SIZE
    column_mask = columns < KEY_DIM
    location = locate(keys, req_slot, end - POOL_SIZE + members, member_mask)

    # The layer norm of each key.
    key = load_cache_rows(keys, location, 0, member_mask, KEY_DIM, BLOCK_DIM).to(tl.float32)
    key = tl.where(column_mask[None, :], key - tl.sum(key, 1)[:, None] / KEY_DIM, 0.0)
    key *= tl.rsqrt(tl.sum(key * key, 1) / KEY_DIM + epsilon)[:, None]
    key *= tl.load(gain + columns, column_mask, 0.0)[None, :]
    key += tl.load(bias + columns, column_mask, 0.0)[None, :]

    # Their mean, weighted by the softmax of the gates.
    gate = load_cache_rows(gates, location, 0, member_mask, KEY_DIM, BLOCK_DIM).to(tl.float32)
    gate += load_rows(gate_offsets + members * KEY_DIM, member_mask, KEY_DIM, BLOCK_DIM)
    gate = tl.where(member_mask[:, None], gate, -float("inf"))
    weights = tl.exp(gate - tl.max(gate, 0)[None, :])
    pool_location = locate(pooled, req_slot, end // POOL_SIZE - 1, mask=True)
    target = pooled.data + row_offset(pooled.STRIDES, pool_location, head=0)
    tl.store(target + columns, tl.sum(weights * key, 0) / tl.sum(weights, 0), column_mask)


def select_pools(
    device: TritonDevice,
    dtype: torch.dtype,
    out: Tensor,
    queries: Tensor,
    weights: Tensor,
    pooled: PagedCache,
    pool_size: int,
    batch: ForwardBatch,
) -> None:
    """Launch a few programs that loop over the tokens, so only those need room for scores."""
    num_tokens, num_heads, head_dim = queries.shape
    num_programs = min(num_tokens, 2 * device.num_sms)
    max_pools = pooled.block_table.shape[1] * pooled.data.shape[2]
    element_size = max(dtype.itemsize, pooled.data.element_size())
    row_bytes = next_power_of_2(head_dim, minimum=64) * element_size
    device.launch(
        _select_pools,
        (num_programs,),
        out=out,
        scratch=device.scratch("sort_keys", torch.int32, num_programs, max_pools),
        scratch_stride=max_pools,
        queries=with_strides(queries),
        weights=weights,
        weight_stride=outer_strides(weights)[0],
        pooled=CacheArgs.of(pooled),
        positions=require_contiguous(batch.positions),
        token_req_slots=require_contiguous(batch.token_req_slots),
        num_tokens=num_tokens,
        POOL_SIZE=pool_size,
        TOP_K=out.shape[1],
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        DTYPE=TRITON_DTYPES[dtype],
        BLOCK_HEADS=next_power_of_2(num_heads, minimum=16),
        BLOCK_DIM=next_power_of_2(head_dim, minimum=16),
        BLOCK_POOLS=max(16, _KEY_TILE_BYTES // row_bytes),
        num_warps=8,
        maxnreg=MAX_REGISTERS,
    )


@triton.jit
def _radix_select(
    sort_keys: tl.tensor, num_pools: tl.tensor, TOP_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the k-th largest sort key, found four bits at a time, and how many keys exceed it."""
    digits = tl.arange(0, 16).to(tl.uint32)
    threshold = tl.zeros((), tl.uint32)
    num_above = 0
    for digit_index in range(8):
        candidates = threshold | (digits << tl.cast(28 - 4 * digit_index, tl.uint32))
        partial_counts = tl.zeros((_BLOCK_SCORES, 16), tl.int32)
        for first_pool in range(0, num_pools, _BLOCK_SCORES):
            pools = first_pool + tl.arange(0, _BLOCK_SCORES)
            sort_key = tl.load(sort_keys + pools, pools < num_pools, 0)[:, None]
            reaches = (sort_key >= candidates[None, :]) & (pools < num_pools)[:, None]
            partial_counts += reaches.to(tl.int32)
        counts = tl.sum(partial_counts, 0)
        threshold = tl.max(tl.where(counts >= TOP_K, candidates, 0))
        num_above = tl.maximum(num_above, tl.max(tl.where(counts < TOP_K, counts, 0)))
    return threshold, num_above


@triton.jit
def _store_top_k(
    out: tl.tensor, sort_keys: tl.tensor, num_pools: tl.tensor, TOP_K: tl.constexpr
) -> None:
    """Write the TOP_K best pools in ascending order. Among equal scores, the first pools win."""
    threshold, num_above = _radix_select(sort_keys, num_pools, TOP_K)
    num_written = 0
    ties_left = TOP_K - num_above
    for first_pool in range(0, num_pools, _BLOCK_SCORES):
        pools = first_pool + tl.arange(0, _BLOCK_SCORES)
        sort_key = tl.load(sort_keys + pools, pools < num_pools, 0)
        is_tied = (sort_key == threshold) & (pools < num_pools)
        is_above = sort_key > threshold
        is_taken = is_above | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= ties_left))
        tl.store(out + num_written + tl.cumsum(is_taken.to(tl.int32), 0) - 1, pools, is_taken)
        num_written += tl.sum(is_taken.to(tl.int32))
        ties_left -= tl.sum(is_tied.to(tl.int32))


@triton.jit(do_not_specialize=["positions", "token_req_slots", "num_tokens"])
def _select_pools(
    out: tl.tensor,
    scratch: tl.tensor,
    scratch_stride: tl.tensor,
    queries: tl.tuple,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    pooled: CacheArgs,
    positions: tl.tensor,
    token_req_slots: tl.tensor,
    num_tokens: tl.tensor,
    POOL_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_POOLS: tl.constexpr,
) -> None:
    scratch_row = scratch + tl.program_id(0).to(tl.int64) * scratch_stride
    sort_keys = scratch_row.to(tl.pointer_type(tl.uint32))
    heads = tl.arange(0, BLOCK_HEADS).to(tl.int64)
    for index in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        req_slot = tl.load(token_req_slots + token).to(tl.int64)
        num_pools = tl.where(req_slot < 0, 0, (tl.load(positions + token) + 1) // POOL_SIZE)
        if num_pools <= TOP_K:
            for first_slot in range(0, TOP_K, _BLOCK_SCORES):
                slots = first_slot + tl.arange(0, _BLOCK_SCORES)
                all_pools = tl.where(slots < num_pools, slots, -1)
                tl.store(out + token * TOP_K + slots, all_pools, slots < TOP_K)
        else:
            query_ptrs = queries[0] + token * queries[1] + heads * queries[2]
            query = load_rows(query_ptrs, heads < NUM_HEADS, HEAD_DIM, BLOCK_DIM).to(DTYPE)
            weight = tl.load(weights + token * weight_stride + heads, heads < NUM_HEADS, 0.0)
            for first_pool in range(0, num_pools, BLOCK_POOLS):
                pools = first_pool + tl.arange(0, BLOCK_POOLS)
                mask = pools < num_pools
                location = locate(pooled, req_slot, pools, mask)
                key = load_cache_rows(pooled, location, 0, mask, HEAD_DIM, BLOCK_DIM).to(DTYPE)
                qk = tl.dot(key, tl.trans(query), input_precision="ieee")
                scores = tl.sum(tl.where(qk < 0.0, 0.0, qk) * weight[None, :], 1)
                tl.store(sort_keys + pools, to_sort_key(scores), mask)
            # Threads read the sort keys that others wrote, and the next token overwrites them.
            tl.debug_barrier()
            _store_top_k(out + token * TOP_K, sort_keys, num_pools, TOP_K)
            tl.debug_barrier()

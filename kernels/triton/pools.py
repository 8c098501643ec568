"""The index of sparse attention: one key for each pool of tokens, and each token's best pools."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportCallIssue=false, reportOperatorIssue=false
# pyright: reportReturnType=false

from __future__ import annotations

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch, PagedCache
from ..parameters import PoolingArgs
from .device import ALL_REGISTERS, ELEMENTS, Device, dense, outer_strides, padded, strided
from .formats import rank_of
from .pages import Cache, load_rows, locate, offset, read_rows

_SCORED_BYTES = 16384  # of pooled keys, for one product
_RANKED = tl.constexpr(512)  # scores that are compared at a time


def pool_keys(
    device: Device,
    pooled: PagedCache,
    keys: PagedCache,
    gates: PagedCache,
    pooling: PoolingArgs,
    batch: ForwardBatch,
) -> None:
    size, width = pooling.offsets.shape
    device.launch(
        _pool_keys,
        (len(batch.positions),),
        *map(Cache.of, (pooled, keys, gates)),
        *(x.contiguous() for x in (pooling.gain, pooling.bias, pooling.offsets)),
        *(float(pooling.epsilon), dense(batch.positions), dense(batch.token_req_slots)),
        SHAPE=(size, width),
        TILE=(padded(size), padded(width)),
    )


@triton.jit(do_not_specialize=["positions", "seats"])
def _pool_keys(
    pooled: Cache,
    keys: Cache,
    gates: Cache,
    gain: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    epsilon: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    SHAPE: tl.constexpr,  # tokens in a pool, and their width
    TILE: tl.constexpr,
) -> None:
    seat = tl.load(seats + tl.program_id(0)).to(tl.int64)
    end = tl.load(positions + tl.program_id(0)) + 1
    if (seat < 0) | (end % SHAPE[0] != 0):
        return
    members, columns = tl.arange(0, TILE[0]), tl.arange(0, TILE[1])
    is_member, is_column = members < SHAPE[0], columns < SHAPE[1]
    place = locate(keys, seat, end - SHAPE[0] + members, is_member)

    key = read_rows(keys, place, 0, is_member, 0, SHAPE[1], TILE[1]).to(tl.float32)
    key = tl.where(is_column[None, :], key - tl.sum(key, 1)[:, None] / SHAPE[1], 0.0)
    key *= tl.rsqrt(tl.sum(key * key, 1) / SHAPE[1] + epsilon)[:, None]
    key *= tl.load(gain + columns, is_column, 0.0)[None, :]
    key += tl.load(bias + columns, is_column, 0.0)[None, :]

    gate = read_rows(gates, place, 0, is_member, 0, SHAPE[1], TILE[1]).to(tl.float32)
    gate += load_rows(offsets + members * SHAPE[1], is_member, SHAPE[1], TILE[1])
    gate = tl.where(is_member[:, None], gate, -float("inf"))
    weights = tl.exp(gate - tl.max(gate, 0)[None, :])
    row = pooled.data + offset(pooled.STRIDES, locate(pooled, seat, end // SHAPE[0] - 1, True), 0)
    tl.store(row + columns, tl.sum(weights * key, 0) / tl.sum(weights, 0), is_column)


def select_pools(
    device: Device,
    dtype: torch.dtype,
    out: Tensor,
    queries: Tensor,
    weights: Tensor,
    pooled: PagedCache,
    size: int,
    batch: ForwardBatch,
) -> None:
    """A program takes token after token, so room for scores is needed only for each program."""
    tokens, heads, width = queries.shape
    programs = min(tokens, 2 * device.processors)
    most = pooled.block_table.shape[1] * pooled.data.shape[2]
    ranks = device.scratch("ranks", torch.int32, programs, most)
    row_bytes = padded(width, 64) * max(dtype.itemsize, pooled.data.element_size())
    device.launch(
        _select_pools,
        (programs,),
        *(out, ranks, most, strided(queries), weights, *outer_strides(weights), Cache.of(pooled)),
        *(dense(batch.positions), dense(batch.token_req_slots), tokens),
        SIZE=size,
        WANTED=out.shape[1],
        SHAPE=(heads, width),
        TILE=(padded(heads, 16), padded(width, 16)),
        POOLS=max(16, _SCORED_BYTES // row_bytes),
        ELEMENT=ELEMENTS[dtype],
        num_warps=8,
        maxnreg=ALL_REGISTERS,
    )


@triton.jit
def _cut(ranks: tl.tensor, count: tl.tensor, WANTED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The WANTED-th largest of `count` ranks, found four bits at a time, and how many exceed it."""
    digits = tl.arange(0, 16).to(tl.uint32)
    cut, above = tl.zeros((), tl.uint32), 0
    for turn in range(8):
        candidates = cut | (digits << tl.cast(28 - 4 * turn, tl.uint32))
        reached = tl.zeros((_RANKED, 16), tl.int32)
        for base in range(0, count, _RANKED):
            pools = base + tl.arange(0, _RANKED)
            rank = tl.load(ranks + pools, pools < count, 0)[:, None]
            reached += ((rank >= candidates[None, :]) & (pools < count)[:, None]).to(tl.int32)
        counts = tl.sum(reached, 0)
        cut = tl.max(tl.where(counts >= WANTED, candidates, 0))
        above = tl.maximum(above, tl.max(tl.where(counts < WANTED, counts, 0)))
    return cut, above


@triton.jit
def _write_best(out: tl.tensor, ranks: tl.tensor, count: tl.tensor, WANTED: tl.constexpr) -> None:
    """Every pool above the cut, and the first of those at the cut, in ascending order."""
    cut, above = _cut(ranks, count, WANTED)  # pyright: ignore[reportGeneralTypeIssues]
    written, ties_left = 0, WANTED - above
    for base in range(0, count, _RANKED):
        pools = base + tl.arange(0, _RANKED)
        rank = tl.load(ranks + pools, pools < count, 0)
        tied = (rank == cut) & (pools < count)
        taken = (rank > cut) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties_left))
        tl.store(out + written + tl.cumsum(taken.to(tl.int32), 0) - 1, pools, taken)
        written += tl.sum(taken.to(tl.int32))
        ties_left -= tl.sum(tied.to(tl.int32))


@triton.jit(do_not_specialize=["positions", "seats", "tokens"])
def _select_pools(
    out: tl.tensor,
    ranks: tl.tensor,
    rank_stride: tl.tensor,
    queries: tl.tuple,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    pooled: Cache,
    positions: tl.tensor,
    seats: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    WANTED: tl.constexpr,
    SHAPE: tl.constexpr,  # of a token's queries
    TILE: tl.constexpr,
    POOLS: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    own = (ranks + tl.program_id(0).to(tl.int64) * rank_stride).to(tl.pointer_type(tl.uint32))
    heads = tl.arange(0, TILE[0]).to(tl.int64)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        seat = tl.load(seats + token).to(tl.int64)
        count = tl.where(seat < 0, 0, (tl.load(positions + token) + 1) // SIZE)
        if count <= WANTED:
            for base in range(0, WANTED, _RANKED):
                slots = base + tl.arange(0, _RANKED)
                every = tl.where(slots < count, slots, -1)
                tl.store(out + token * WANTED + slots, every, slots < WANTED)
        else:
            rows = queries[0] + token * queries[1] + heads * queries[2]
            query = load_rows(rows, heads < SHAPE[0], SHAPE[1], TILE[1]).to(ELEMENT)
            weight = tl.load(weights + token * weight_stride + heads, heads < SHAPE[0], 0.0)
            for base in range(0, count, POOLS):
                pools = base + tl.arange(0, POOLS)
                place = locate(pooled, seat, pools, pools < count)
                key = read_rows(pooled, place, 0, pools < count, 0, SHAPE[1], TILE[1]).to(ELEMENT)
                matches = tl.dot(key, tl.trans(query), input_precision="ieee")
                scores = tl.sum(tl.where(matches < 0.0, 0.0, matches) * weight[None, :], 1)
                tl.store(own + pools, rank_of(scores), pools < count)
            # Threads read the ranks that others wrote, and the next token's overwrite them.
            tl.debug_barrier()
            _write_best(out + token * WANTED, own, count, WANTED)
            tl.debug_barrier()

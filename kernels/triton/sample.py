"""`Ops.draw` in one launch, with no sort and no scratch memory. A program takes one row.

top_k's cut is found by bisection on the logits' bits. top_p needs no cut: if the winner among too
many tokens is one that top_p keeps, it is the winner among those kept. If not, it and all below it
are dropped and the race is run again, which happens with a chance of at most 1 - top_p.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false, reportReturnType=false
# pyright: reportOperatorIssue=false, reportCallIssue=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ..interface import SamplingMetadata
from .device import Device, dense, padded, strided
from .formats import rank_of
from .spans import mix_bits

_BLOCK = 4096  # logits at a time
_INFINITY = tl.constexpr(float("inf"))


def draw(device: Device, out: Tensor, logits: Tensor, draws: SamplingMetadata) -> None:
    block = min(_BLOCK, padded(logits.shape[1], 32))
    device.launch(
        _draw,
        (len(logits),),
        *(dense(out), strided(logits), logits.shape[1]),
        *map(dense, (draws.temperature, draws.top_k, draws.top_p, draws.noise_keys)),
        BLOCK=block,
        num_warps=max(1, block // 256),
    )


@triton.jit
def _logits(row: tl.tuple, base: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Some tokens and their logits, which are -inf beyond the vocabulary."""
    tokens = base + tl.arange(0, BLOCK)
    return tokens, tl.load(row[0] + tokens, tokens < row[1], -_INFINITY)


@triton.jit
def _first_best(best: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    highest = tl.max(best)
    return highest, tl.min(tl.where(best == highest, tokens, 2**31 - 1))


@triton.jit
def _largest(row: tl.tuple, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit, with NaN as +inf, and its first token."""
    best, winners = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for base in range(0, row[1], BLOCK):
        tokens, logits = _logits(row, base, BLOCK)
        logits = tl.where(logits != logits, _INFINITY, logits)
        best, winners = tl.maximum(best, logits), tl.where(logits > best, tokens, winners)
    return _first_best(best, winners)


@triton.jit
def _top_k_floor(row: tl.tuple, wanted: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A rank that just those logits reach which reach the `wanted`-th largest."""
    floor, bit = tl.zeros((), tl.uint32), tl.full((), 1 << 31, tl.uint32)
    kept = row[1]
    while (bit != 0) & (kept > wanted):
        reached = tl.zeros((BLOCK,), tl.int32)
        for base in range(0, row[1], BLOCK):
            tokens, logits = _logits(row, base, BLOCK)
            reached += ((rank_of(logits) >= (floor | bit)) & (tokens < row[1])).to(tl.int32)
        count = tl.sum(reached)
        floor = tl.where(count >= wanted, floor | bit, floor)
        kept, bit = tl.where(count >= wanted, count, kept), bit >> 1
    return floor


@triton.jit
def _scaled(logits: tl.tensor, heat: tl.tuple) -> tl.tensor:
    """With the largest logit at 0, no temperature is small enough to overflow."""
    largest, temperature = heat
    return tl.div_rn(logits - largest, tl.broadcast_to(temperature, logits.shape))


@triton.jit
def _race(
    row: tl.tuple, heat: tl.tuple, keys: tl.tensor, floor: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The winner among the tokens whose rank reaches `floor`."""
    first, second = tl.load(keys).to(tl.uint32), tl.load(keys + 1).to(tl.uint32)
    best, winners = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for base in range(0, row[1], BLOCK):
        tokens, logits = _logits(row, base, BLOCK)
        bits = mix_bits(mix_bits(tokens.to(tl.uint32) + first) + second)
        uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
        noisy = _scaled(logits, heat) - tl.log(-tl.log(uniform))
        noisy = tl.where(rank_of(logits) >= floor, noisy, -_INFINITY)
        best, winners = tl.maximum(best, noisy), tl.where(noisy > best, tokens, winners)
    return _first_best(best, winners)[1]


@triton.jit
def _mass(row: tl.tuple, heat: tl.tuple, floor: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Of the tokens whose rank reaches `floor`, relative to the likeliest."""
    mass = tl.zeros((BLOCK,), tl.float32)
    for base in range(0, row[1], BLOCK):
        logits = _logits(row, base, BLOCK)[1]
        mass += tl.where(rank_of(logits) >= floor, tl.exp(_scaled(logits, heat)), 0.0)
    return tl.sum(mass)


@triton.jit(do_not_specialize=["out", "temperatures", "top_ks", "top_ps", "keys"])
def _draw(
    out: tl.tensor,
    logits: tl.tuple,
    vocabulary: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    keys: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits[0] + index * logits[1], tl.cast(vocabulary, tl.int32)
    largest, winner = _largest(row, BLOCK)
    temperature = tl.load(temperatures + index)
    if tl.abs(largest) == _INFINITY:
        winner = tl.full((), -1, tl.int32)
    elif temperature != 0.0:
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        heat, own_keys = (largest, temperature), keys + 2 * index
        floor = _top_k_floor(row, tl.where(top_k > 0, top_k, row[1]), BLOCK)
        winner = _race(row, heat, own_keys, floor, BLOCK)
        if top_p < 1.0:
            share = top_p * _mass(row, heat, floor, BLOCK)
            floor = rank_of(tl.load(row[0] + winner)) + 1
            # The floor rises with every turn, so this ends at the latest with the largest logit.
            while (floor <= rank_of(largest)) & (_mass(row, heat, floor, BLOCK) >= share):
                winner = _race(row, heat, own_keys, floor, BLOCK)
                floor = tl.maximum(floor, rank_of(tl.load(row[0] + winner))) + 1
    tl.store(out + index, winner)

"""How the sequences of a mixed batch are assigned to programs, without a read by the host.

An op has two variants, and a sequence's query length picks one: decode for one token, and prefill
for more. Each variant is launched over the whole batch, and skips the sequences of the other.

A sequence's work is counted in pairs of a token and a query head, PAIRS_PER_TOKEN for each token.
A program takes a tile of BLOCK_PAIRS consecutive pairs of one sequence. An op that does not tile
over heads has one pair per token.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportReturnType=false, reportGeneralTypeIssues=false

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch
from .device import TritonDevice, ceil_div, require_contiguous

# For `do_not_specialize`. The tensors are slices, so their alignment changes from step to step.
BATCH_ARGUMENTS = ("positions", "query_start_loc", "req_slots", "num_seqs")


def batch_arguments(batch: ForwardBatch) -> dict[str, Tensor | int]:
    """Return the kernel arguments that BATCH_ARGUMENTS names."""
    return {
        "positions": require_contiguous(batch.positions),
        "query_start_loc": require_contiguous(batch.query_start_loc),
        "req_slots": require_contiguous(batch.req_slots),
        "num_seqs": len(batch.req_slots),
    }


def save_arguments(batch: ForwardBatch, is_decode: bool) -> dict[str, Tensor | int | None]:
    """Return a recurrent kernel's arguments for saving states, which one token never does."""
    if is_decode or batch.save_offsets is None:
        return {"save_offsets": None, "MAX_SAVES": 0}
    save_offsets = require_contiguous(batch.save_offsets)
    return {"save_offsets": save_offsets, "MAX_SAVES": save_offsets.shape[1]}


def variants_to_launch(
    device: TritonDevice, batch: ForwardBatch, layer_key: tuple[Hashable, ...]
) -> tuple[bool, ...]:
    """Return `is_decode` for each launch that the batch needs.

    `layer_key` holds whatever the compiled kernel depends on. The first call with a new key
    launches both variants, so that both are compiled.
    """
    key = ((x.dtype, x.shape[1:], x.stride()) if isinstance(x, Tensor) else x for x in layer_key)
    if device.is_first_use(*key) or batch.max_query_len > 1:
        return True, False
    return (True,)


def count_tiles(
    batch: ForwardBatch, pairs_per_token: int, block_pairs: int, is_decode: bool
) -> int:
    """Return the first dimension of a grid whose programs call `find_tile`."""
    num_seqs = len(batch.req_slots)
    if is_decode:
        return num_seqs * ceil_div(pairs_per_token, block_pairs)
    return len(batch.positions) * pairs_per_token // block_pairs + num_seqs


@triton.jit
def decode_seq_index(PAIRS_PER_TOKEN: tl.constexpr, BLOCK_PAIRS: tl.constexpr) -> tl.tensor:
    """Return the index of this program's sequence, in the decode variant."""
    return tl.program_id(0) // ((PAIRS_PER_TOKEN + BLOCK_PAIRS - 1) // BLOCK_PAIRS)


@triton.jit
def find_prefill_seq(
    query_start_loc: tl.tensor,
    num_seqs: tl.tensor,
    PAIRS_PER_TOKEN: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the index of this program's sequence in the prefill variant, and of its tile there."""
    # Late tiles of attention read the most keys, so the order is reversed to start them first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    # Sequence s owns the programs from query_start_loc[s] * PAIRS_PER_TOKEN // BLOCK_PAIRS + s
    # on, of which at most one is spare. Bisection finds this program's sequence.
    seq = 0
    upper = num_seqs
    while upper - seq > 1:
        middle = (seq + upper) // 2
        earlier_tiles = tl.load(query_start_loc + middle) * PAIRS_PER_TOKEN // BLOCK_PAIRS
        is_reached = earlier_tiles + middle <= program
        seq = tl.where(is_reached, middle, seq)
        upper = tl.where(is_reached, upper, middle)
    return seq, program - tl.load(query_start_loc + seq) * PAIRS_PER_TOKEN // BLOCK_PAIRS - seq


@triton.jit
def count_saves(
    save_offsets: tl.tensor, seq: tl.tensor, stop: tl.tensor, MAX_SAVES: tl.constexpr
) -> tl.tensor:
    """Count the states that a sequence saves after fewer than `stop` tokens."""
    offsets = tl.load(save_offsets + seq * MAX_SAVES + tl.arange(0, MAX_SAVES))
    return tl.sum(((offsets > 0) & (offsets < stop)).to(tl.int32))


@triton.jit
def find_tile(
    query_start_loc: tl.tensor,
    req_slots: tl.tensor,
    num_seqs: tl.tensor,
    PAIRS_PER_TOKEN: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    IS_DECODE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Find this program's tile.

    Returns its sequence's first token, query length and request slot, the tile's first pair within
    that sequence, and whether the program has nothing to do.
    """
    if IS_DECODE:
        seq = decode_seq_index(PAIRS_PER_TOKEN, BLOCK_PAIRS)
        tile = tl.program_id(0) % ((PAIRS_PER_TOKEN + BLOCK_PAIRS - 1) // BLOCK_PAIRS)
    else:
        seq, tile = find_prefill_seq(query_start_loc, num_seqs, PAIRS_PER_TOKEN, BLOCK_PAIRS)
    query_start = tl.load(query_start_loc + seq)
    req_slot = tl.load(req_slots + seq)
    query_len = tl.load(query_start_loc + seq + 1) - query_start
    is_skipped = (req_slot < 0) | ((query_len == 1) != IS_DECODE)
    is_idle = is_skipped | (tile * BLOCK_PAIRS >= query_len * PAIRS_PER_TOKEN)
    return query_start.to(tl.int64), query_len, req_slot.to(tl.int64), tile * BLOCK_PAIRS, is_idle

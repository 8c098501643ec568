"""The first pass of a recurrent prefill: each chunk's terms that do not depend on the state.

recurrence.py gives the formulas that use them. Every decay is the exponential of a sum over just
its own range of tokens. None is a quotient or a difference, so strong decays neither overflow nor
swallow weak ones.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false
# pyright: reportAssignmentType=false, reportReturnType=false, reportCallIssue=false

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch
from .batches import count_tiles, find_prefill_seq, find_tile
from .device import MAX_REGISTERS, TritonDevice, with_strides
from .recurrence_inputs import (
    L2_NORM_EPSILON,
    ScanInputs,
    decay_columns,
    load_log_decay,
    load_qk_columns,
    load_strength,
    store_tile,
)

_NUM_LEVELS = tl.constexpr(4)
CHUNK = tl.constexpr(16)  # tokens: 2 ** _NUM_LEVELS
KEY_SLICE = tl.constexpr(16)  # columns of a key, for one warp


class ChunkTerms(NamedTuple):
    """The terms of a chunk that do not depend on the state. Each has a row per token and head."""

    qk: Any
    solve: Any
    decay_from_start: Any
    decay_to_end: Any


def compute_chunk_terms(
    device: TritonDevice,
    inputs: ScanInputs,
    out: Tensor,
    batch: ForwardBatch,
    num_done: Tensor | None,
) -> ChunkTerms:
    num_tokens, num_heads, _ = out.shape

    def allocate(name: str, width: int) -> tuple[Any, ...]:
        return with_strides(device.scratch(name, torch.float32, num_tokens, num_heads, width))

    terms = ChunkTerms(
        qk=allocate("qk", CHUNK.value),
        solve=allocate("solve", 1 if inputs.beta is None else CHUNK.value),
        decay_from_start=allocate("decay_from_start", inputs.NUM_DECAYS.value),
        decay_to_end=allocate("decay_to_end", inputs.NUM_DECAYS.value),
    )
    device.launch(
        _prepare_chunks,
        (count_tiles(batch, 1, CHUNK.value, is_decode=False), num_heads),
        terms=terms,
        inputs=inputs,
        query_start_loc=batch.query_start_loc,
        req_slots=batch.req_slots,
        num_seqs=len(batch.req_slots),
        num_done=num_done,
        num_warps=1,
        num_stages=1,
        maxnreg=MAX_REGISTERS,
    )
    return terms


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiply with three TF32 products, whose sum is nearly as exact as float32."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def decay_over(ranges: tl.tensor, g: tl.tensor) -> tl.tensor:
    """Return, in row i, the decay over the tokens m for which ranges[i, m] is true."""
    if g.shape[1] == 1:
        sums = tl.sum(tl.where(ranges, tl.trans(g), 0.0), 1)[:, None]
    else:
        sums = dot(ranges.to(tl.float32), g)
    return tl.exp(sums)


@triton.jit
def _store_decays(
    terms: ChunkTerms, inputs: ScanInputs, tile: tl.tuple, columns: tl.tensor
) -> tl.tensor:
    """Write some columns of `decay_from_start` and `decay_to_end`, and return their g."""
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    g = load_log_decay(inputs, tile, columns)
    store_tile(terms.decay_from_start, tile, columns, inputs.NUM_DECAYS, decay_over(j <= i, g))
    store_tile(terms.decay_to_end, tile, columns, inputs.NUM_DECAYS, decay_over(j > i, g))
    return g


@triton.jit
def _meet_at_level(i: tl.tensor, j: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Return whether tokens i and j lie in the later and the earlier half of a block of `level`.

    Each level merges neighbouring blocks of the level below, so every i > j meet at exactly one.
    """
    return (i > j) & ((i ^ j) >> level == 1)


@triton.jit
def _decayed_products(
    terms: ChunkTerms, inputs: ScanInputs, tile: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Return q[i] @ k[j] for j <= i, and k[i] @ k[j] for j < i, decayed from token j to token i.

    This also stores the chunk's decays.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    qk = tl.zeros((CHUNK, CHUNK), tl.float32)
    kk = tl.zeros((CHUNK, CHUNK), tl.float32)
    query_squares = tl.zeros((CHUNK,), tl.float32)
    key_squares = tl.zeros((CHUNK,), tl.float32)
    for first_column in range(0, inputs.KEY_DIM, KEY_SLICE):
        columns = first_column + tl.arange(0, KEY_SLICE)[None, :]
        queries = load_qk_columns(inputs, inputs.query, tile, columns)
        keys = load_qk_columns(inputs, inputs.key, tile, columns)
        query_squares += tl.sum(queries * queries, 1)
        key_squares += tl.sum(keys * keys, 1)
        if inputs.NUM_DECAYS > 1:
            g = _store_decays(terms, inputs, tile, columns)
            qk += tl.where(i == j, tl.sum(queries * keys, 1)[:, None], 0.0)
            for level in range(_NUM_LEVELS):
                # The decay from j to i is that from j to the block's middle, times that from there.
                same_half = (i ^ j) >> level == 0
                in_later_half = (i >> level) % 2 == 1
                to_middle = decay_over(same_half & (in_later_half == (j <= i)), g)
                decayed_keys = keys * to_middle
                meet = _meet_at_level(i, j, level)
                qk += tl.where(meet, dot(queries * to_middle, tl.trans(decayed_keys)), 0.0)
                kk += tl.where(meet, dot(decayed_keys, tl.trans(decayed_keys)), 0.0)
        else:
            qk += dot(queries, tl.trans(keys))
            kk += dot(keys, tl.trans(keys))
    if inputs.NUM_DECAYS == 1:
        g = _store_decays(terms, inputs, tile, decay_columns(inputs))
        decay_between = tl.exp(tl.cumsum(tl.where(i > j, g, 0.0), 0))
        qk = tl.where(i >= j, qk * decay_between, 0.0)
        kk = kk * decay_between
    if inputs.beta is not None:
        key_scales = tl.rsqrt(key_squares + L2_NORM_EPSILON)
        qk *= tl.rsqrt(query_squares + L2_NORM_EPSILON)[:, None] * key_scales[None, :]
        kk *= key_scales[:, None] * key_scales[None, :]
    return qk, kk


@triton.jit(do_not_specialize=["query_start_loc", "req_slots", "num_seqs", "num_done"])
def _prepare_chunks(
    terms: ChunkTerms,
    inputs: ScanInputs,
    query_start_loc: tl.tensor,
    req_slots: tl.tensor,
    num_seqs: tl.tensor,
    num_done: tl.tensor | None,
) -> None:
    """Write the terms of one chunk and head. `solve` is inverse(1 + strength * kk) * strength.T."""
    query_start, query_len, _, first_offset, is_idle = find_tile(
        query_start_loc, req_slots, num_seqs, PAIRS_PER_TOKEN=1, BLOCK_PAIRS=CHUNK, IS_DECODE=False
    )
    if num_done is not None:
        seq, _ = find_prefill_seq(query_start_loc, num_seqs, PAIRS_PER_TOKEN=1, BLOCK_PAIRS=CHUNK)
        first_offset += tl.load(num_done + seq)
    if is_idle | (first_offset >= query_len):
        return
    head = tl.program_id(1).to(tl.int64)
    lanes = tl.arange(0, CHUNK)
    tokens = query_start + first_offset + lanes
    tile = (tokens, head, first_offset + lanes < query_len)
    i = lanes[:, None]
    j = lanes[None, :]
    qk, kk = _decayed_products(terms, inputs, tile)
    store_tile(terms.qk, tile, j, CHUNK, qk)
    if inputs.beta is not None:
        # Each level inverts a block from the inverses of its two halves. A power series would be
        # shorter, but cancels badly when keys repeat.
        strength = load_strength(inputs, tile)
        inverse = (i == j).to(tl.float32)
        for level in range(_NUM_LEVELS):
            corners = tl.where(_meet_at_level(i, j, level), strength * kk, 0.0)
            inverse -= dot(dot(inverse, corners), inverse)
        store_tile(terms.solve, tile, j, CHUNK, inverse * tl.trans(strength))

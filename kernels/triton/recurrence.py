"""The gated delta rule, and Mamba2, which is the same recurrence without the correction `k @ S`.

The columns of a state S are independent, so a program owns some columns of one head of one
sequence, and holds them in registers. Decode advances them by one token. Prefill advances them a
chunk at a time:

    U = solve @ (V - (K * decay_from_start) @ S)       Mamba2: U = strength * V
    out = (Q * decay_from_start) @ S + qk @ U
    S = S * chunk_decay + (K * decay_to_end).T @ U

The decays and the square matrices `solve` and `qk` do not depend on S, so recurrence_chunks.py
makes them for all chunks in parallel.

A state is saved in the middle of a chunk by advancing a copy of S over only the chunk's first
tokens. `solve` is triangular, so it serves for those too.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false
# pyright: reportAssignmentType=false, reportReturnType=false, reportCallIssue=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ...core.errors import ConfigError
from ..interface import ForwardBatch, PagedCache
from ..parameters import DecayArgs
from .batches import count_saves, save_arguments, variants_to_launch
from .device import (
    MAX_REGISTERS,
    TritonDevice,
    ceil_div,
    next_power_of_2,
    require_contiguous,
    with_strides,
)
from .pages import CacheArgs, state_row
from .recurrence_chunks import CHUNK, KEY_SLICE, ChunkTerms, compute_chunk_terms, decay_over, dot
from .recurrence_inputs import (
    ScanInputs,
    decay_columns,
    load_log_decay,
    load_qk,
    load_strength,
    load_tile,
    store_tile,
)

_MAX_KEY_DIM = 256
_MAX_STATE_TILE = 4096  # elements


def scan(
    device: TritonDevice,
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    forget: Tensor,
    decay: DecayArgs,
    state: PagedCache,
    batch: ForwardBatch,
    beta: Tensor | None = None,
    skip: Tensor | None = None,
    num_done: Tensor | None = None,
) -> None:
    """Launch the gated delta rule if there is a `beta`, or else Mamba2, which takes `skip`.

    int32 num_done[S] counts the first tokens of each sequence that a library has already advanced
    its state over. Saves before those are skipped too. It must be 0 for a sequence of one token.
    """
    _, num_heads, value_dim = out.shape
    _, num_key_heads, key_dim = keys.shape
    if key_dim > _MAX_KEY_DIM:
        raise ConfigError(f"state size: the triton kernels go up to {_MAX_KEY_DIM}, got {key_dim}")
    block_key_dim = next_power_of_2(key_dim, minimum=KEY_SLICE.value)
    max_block_value_dim = min(_MAX_STATE_TILE // block_key_dim, 64)
    block_value_dim = min(next_power_of_2(value_dim, minimum=16), max_block_value_dim)
    inputs = ScanInputs(
        query=with_strides(queries),
        key=with_strides(keys),
        value=with_strides(values),
        forget=with_strides(forget),
        beta=None if beta is None else with_strides(beta[..., None]),
        skip=None if skip is None else skip.contiguous(),
        rate=decay.rate.contiguous(),
        bias=decay.bias.contiguous(),
        floor=float(decay.floor) or None,
        HEADS_PER_KEY=tl.constexpr(num_heads // num_key_heads),
        KEY_DIM=tl.constexpr(key_dim),
        BLOCK_KEY_DIM=tl.constexpr(block_key_dim),
        NUM_DECAYS=tl.constexpr(decay.bias.shape[1]),
        VALUE_DIM=tl.constexpr(value_dim),
        BLOCK_VALUE_DIM=tl.constexpr(block_value_dim),
    )
    layer_key = (scan, out, queries, keys, values, forget, beta, decay.floor, state.data)
    for is_decode in variants_to_launch(device, batch, layer_key):
        terms = None if is_decode else compute_chunk_terms(device, inputs, out, batch, num_done)
        device.launch(
            _advance_state,
            (len(batch.req_slots), num_heads, ceil_div(value_dim, block_value_dim)),
            out=with_strides(out),
            terms=terms,
            inputs=inputs,
            cache=CacheArgs.of(state),
            positions=require_contiguous(batch.positions),
            query_start_loc=require_contiguous(batch.query_start_loc),
            req_slots=require_contiguous(batch.req_slots),
            num_done=None if is_decode else num_done,
            **save_arguments(batch, is_decode),
            IS_DECODE=is_decode,
            num_warps=8,
            num_stages=1,
            maxnreg=MAX_REGISTERS,
        )


@triton.jit
def _dot_state(vectors: tl.tensor, state: tl.tensor) -> tl.tensor:
    """Return vectors @ state. Each warp takes a slice of K, so that none holds whole vectors."""
    NUM_SLICES: tl.constexpr = state.shape[0] // KEY_SLICE
    left = tl.permute(tl.reshape(vectors, (CHUNK, NUM_SLICES, KEY_SLICE)), (1, 0, 2))
    right = tl.reshape(state, (NUM_SLICES, KEY_SLICE, state.shape[1]))
    return tl.sum(dot(left, right), 0)


@triton.jit
def _advance_token(
    inputs: ScanInputs, tile: tl.tuple, state: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the state after one token, and the token's query @ that state."""
    key = tl.trans(load_qk(inputs, inputs.key, tile))
    state *= tl.trans(tl.exp(load_log_decay(inputs, tile, decay_columns(inputs))))
    if inputs.beta is not None:
        values -= tl.sum(key * state, 0)[None, :]
    state += key * (load_strength(inputs, tile) * values)
    query = tl.trans(load_qk(inputs, inputs.query, tile))
    return state, tl.sum(query * state, 0)[None, :]


@triton.jit
def _load_decay_to_end(
    inputs: ScanInputs, tile: tl.tuple, terms: ChunkTerms, is_save: tl.tensor
) -> tl.tensor:
    """Return `decay_to_end`. For a save, the chunk ends where the tile's mask does."""
    if is_save:
        lanes = tl.arange(0, CHUNK)
        g = load_log_decay(inputs, tile, decay_columns(inputs))
        decay_to_end = decay_over(lanes[None, :] > lanes[:, None], g)
    else:
        decay_to_end = load_tile(terms.decay_to_end, tile, decay_columns(inputs), inputs.NUM_DECAYS)
    return decay_to_end


@triton.jit
def _advance_chunk(
    inputs: ScanInputs,
    tile: tl.tuple,
    state: tl.tensor,
    values: tl.tensor,
    terms: ChunkTerms,
    is_save: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the state after a chunk, and each token's query @ the state at that token."""
    token_mask = tile[2]
    lanes = tl.arange(0, CHUNK)[None, :]
    decays = decay_columns(inputs)
    keys = load_qk(inputs, inputs.key, tile)
    decay_from_start = load_tile(terms.decay_from_start, tile, decays, inputs.NUM_DECAYS)
    if inputs.beta is None:
        updates = load_strength(inputs, tile) * values
    else:
        solve = load_tile(terms.solve, tile, lanes, CHUNK)
        updates = dot(solve, values - _dot_state(keys * decay_from_start, state))
    result = _dot_state(load_qk(inputs, inputs.query, tile) * decay_from_start, state)
    result += dot(load_tile(terms.qk, tile, lanes, CHUNK), updates)
    # `decay_from_start` only falls, so its minimum is the decay over the whole chunk.
    state *= tl.min(tl.where(token_mask[:, None], decay_from_start, 1.0), 0)[:, None]
    decay_to_end = _load_decay_to_end(inputs, tile, terms, is_save)
    return state + dot(tl.trans(keys * decay_to_end), updates), result


@triton.jit
def _store_result(
    out: tl.tuple,
    inputs: ScanInputs,
    tile: tl.tuple,
    columns: tl.tensor,
    result: tl.tensor,
    values: tl.tensor,
) -> None:
    if inputs.beta is None:
        result += tl.load(inputs.skip + tile[1]) * values
    else:
        result *= inputs.KEY_DIM**-0.5
    store_tile(out, tile, columns, inputs.VALUE_DIM, result)


@triton.jit(
    do_not_specialize=["positions", "query_start_loc", "req_slots", "num_done", "save_offsets"]
)
def _advance_state(
    out: tl.tuple,
    terms: ChunkTerms,  # None in the decode variant
    inputs: ScanInputs,
    cache: CacheArgs,
    positions: tl.tensor,
    query_start_loc: tl.tensor,
    req_slots: tl.tensor,
    num_done: tl.tensor | None,
    save_offsets: tl.tensor | None,
    MAX_SAVES: tl.constexpr,
    IS_DECODE: tl.constexpr,
) -> None:
    seq = tl.program_id(0)
    query_start = tl.load(query_start_loc + seq)
    req_slot = tl.load(req_slots + seq).to(tl.int64)
    query_len = tl.load(query_start_loc + seq + 1) - query_start
    start = 0 if num_done is None else tl.load(num_done + seq)
    if (req_slot < 0) | ((query_len == 1) != IS_DECODE) | (query_len == start):
        return
    head = tl.program_id(1).to(tl.int64)
    rows = tl.arange(0, inputs.BLOCK_KEY_DIM)[:, None]
    first_column = tl.program_id(2) * inputs.BLOCK_VALUE_DIM
    columns = (first_column + tl.arange(0, inputs.BLOCK_VALUE_DIM))[None, :]
    column_mask = columns < inputs.VALUE_DIM
    state_ptrs = state_row(cache, req_slot, head, 0) + rows * inputs.VALUE_DIM + columns
    # At position 0 the state is stale, and must read as zeros.
    num_valid_rows = tl.where(tl.load(positions + query_start + start) == 0, 0, inputs.KEY_DIM)
    state = tl.load(state_ptrs, (rows < num_valid_rows) & column_mask, 0.0)

    if IS_DECODE:
        lanes = tl.arange(0, 1)
        tile = ((query_start + lanes).to(tl.int64), head, lanes == 0)
        values = load_tile(inputs.value, tile, columns, inputs.VALUE_DIM)
        state, result = _advance_token(inputs, tile, state, values)
        _store_result(out, inputs, tile, columns, result, values)
    else:
        # Each turn either saves a state or advances by a chunk. With a loop for each, the kernel
        # would hold two copies of the chunk's products, and run out of registers.
        first_offset = tl.cast(start, tl.int32)
        save = 0 if save_offsets is None else count_saves(save_offsets, seq, start, MAX_SAVES)
        while first_offset < query_len:
            end = 0
            if save_offsets is not None:
                end = tl.load(save_offsets + seq * MAX_SAVES + save, save < MAX_SAVES, 0)
            is_save = (end > 0) & (end < tl.minimum(first_offset + CHUNK, query_len))
            offsets = first_offset + tl.arange(0, CHUNK)
            is_before_end = offsets < tl.where(is_save, end, query_len)
            tile = ((query_start + offsets).to(tl.int64), head, is_before_end)
            values = load_tile(inputs.value, tile, columns, inputs.VALUE_DIM)
            advanced, result = _advance_chunk(inputs, tile, state, values, terms, is_save)
            if is_save:
                target = state_row(cache, req_slot, head, 1 + save) + rows * inputs.VALUE_DIM
                tl.store(target + columns, advanced, (rows < inputs.KEY_DIM) & column_mask)
                save += 1
            else:
                _store_result(out, inputs, tile, columns, result, values)
                state = advanced
                first_offset += CHUNK
    tl.debug_barrier()  # one thread may load an element of the state, and another store it
    tl.store(state_ptrs, state, (rows < inputs.KEY_DIM) & column_mask)

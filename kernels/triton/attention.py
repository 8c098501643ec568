"""Paged attention.

A program takes one KV head of one sequence, and a tile of its (token, query head) pairs, so any
number of query heads share each key that is read. Key tiles begin at fixed rows, and a tile that
a token cannot see changes none of its bits. So the order of a token's sums depends neither on the
rest of the batch nor on the page size. Decode splits a long sequence, as softmax.py describes.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false, reportReturnType=false

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ...core.errors import ConfigError
from ..interface import AttentionMask, ForwardBatch, PagedCache
from .batches import (
    BATCH_ARGUMENTS,
    batch_arguments,
    count_tiles,
    decode_seq_index,
    find_tile,
    variants_to_launch,
)
from .device import MAX_REGISTERS, TRITON_DTYPES, TritonDevice, next_power_of_2, with_strides
from .pages import CacheArgs, load_cache_rows, load_rows, local_seq_len, locate
from .softmax import (
    KVSplits,
    init_softmax,
    plan_splits,
    store_num_splits,
    store_output,
    store_split,
    update_softmax,
)

_MAX_HEAD_DIM = 256
_UNLIMITED = 2**30  # a window or chunk that no sequence outgrows


class AttentionTile(NamedTuple):
    """How many (token, query head) pairs a program has, and how many keys it reads at a time."""

    pairs: int
    keys: int
    warps: int
    # The block table's load and the pages' loads share these, so 5 keep two key tiles in flight.
    stages: int = 5

    def halved(self) -> AttentionTile:
        if self.keys > 16:
            return self._replace(keys=self.keys // 2)
        return self._replace(pairs=self.pairs // 2)


# Tiles by the largest head size that they serve. They were chosen not to spill, not by timing.
_DECODE_TILES = {
    64: AttentionTile(pairs=16, keys=128, warps=4),
    128: AttentionTile(pairs=16, keys=64, warps=4),
    256: AttentionTile(pairs=16, keys=32, warps=4),
}
_PREFILL_TILES = {
    64: AttentionTile(pairs=128, keys=64, warps=8),
    128: AttentionTile(pairs=128, keys=64, warps=8),
    256: AttentionTile(pairs=64, keys=32, warps=8),
}
# These were faster on an H100, with a cache of the model's dtype. The last spills a few registers.
_TIMED_PREFILL_TILES = {
    64: AttentionTile(pairs=128, keys=64, warps=4),
    256: AttentionTile(pairs=128, keys=64, warps=8, stages=3),
}
# GPUs with less shared memory than Hopper also pass both operands of a product through registers.
_SMALL_PREFILL_TILES = {
    64: AttentionTile(pairs=128, keys=32, warps=8),
    128: AttentionTile(pairs=128, keys=16, warps=8),
    256: AttentionTile(pairs=64, keys=16, warps=8),
}
_FLOAT32_TILES = {
    64: AttentionTile(pairs=16, keys=32, warps=8),
    128: AttentionTile(pairs=16, keys=16, warps=8),
    256: AttentionTile(pairs=16, keys=16, warps=8),
}


def attend(
    device: TritonDevice,
    dtype: torch.dtype,
    out: Tensor,
    queries: Tensor,
    keys: PagedCache,
    values: PagedCache,
    batch: ForwardBatch,
    scale: float,
    mask: AttentionMask,
    sinks: Tensor | None,
    lse: Tensor | None,
) -> None:
    """Launch `Ops.attend`. The operands of both matrix products are rounded to `dtype`."""
    _, num_kv_heads, _, key_dim = keys.data.shape
    value_dim = values.data.shape[3]
    queries_per_kv = queries.shape[1] // num_kv_heads
    head_dim = max(key_dim, value_dim)
    decode_tile, prefill_tile = _choose_tiles(device, dtype, keys.data.dtype, head_dim)
    sinks = None if sinks is None else sinks.contiguous()
    layer_key = (attend, out, queries, keys.data, sinks, lse)
    for is_decode in variants_to_launch(device, batch, layer_key):
        tile = decode_tile if is_decode else prefill_tile
        num_tiles = count_tiles(batch, queries_per_kv, tile.pairs, is_decode)
        splits = KVSplits.of(device, batch, out, num_tiles * num_kv_heads) if is_decode else None
        per_tile = splits.programs_per_tile(device, num_tiles * num_kv_heads) if splits else 1
        device.launch(
            _attend,
            (num_tiles, num_kv_heads, per_tile),
            out=with_strides(out),
            lse=lse,
            queries=with_strides(queries),
            keys=CacheArgs.of(keys),
            values=CacheArgs.of(values),
            sinks=sinks,
            splits=splits,
            **batch_arguments(batch),
            visible_ends=None if is_decode else batch.visible_ends,
            scale=float(scale),
            window=mask.window or _UNLIMITED,
            chunk=mask.chunk or _UNLIMITED,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            QUERIES_PER_KV=queries_per_kv,
            DTYPE=TRITON_DTYPES[dtype],
            BLOCK_KEY_DIM=next_power_of_2(key_dim, minimum=16),
            BLOCK_VALUE_DIM=next_power_of_2(value_dim, minimum=16),
            BLOCK_PAIRS=tile.pairs,
            BLOCK_KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=MAX_REGISTERS,
        )
        if splits:
            splits.merge(device, out, lse=lse, sinks=sinks, batch=batch)


def _choose_tiles(
    device: TritonDevice, dtype: torch.dtype, cache_dtype: torch.dtype, head_dim: int
) -> tuple[AttentionTile, AttentionTile]:
    """Return the tiles for decode and for prefill. They must not depend on the batch."""
    if head_dim > _MAX_HEAD_DIM:
        raise ConfigError(f"head size: the triton kernels go up to {_MAX_HEAD_DIM}, got {head_dim}")
    size = next_power_of_2(head_dim, minimum=64)
    if dtype == torch.float32:
        return _FLOAT32_TILES[size], _FLOAT32_TILES[size]
    decode = _DECODE_TILES[size]
    prefill = _PREFILL_TILES[size] if device.has_large_shared_memory else _SMALL_PREFILL_TILES[size]
    if cache_dtype.itemsize != dtype.itemsize:  # rows pass through registers as float32
        return decode.halved(), prefill.halved()
    if device.is_hopper:
        prefill = _TIMED_PREFILL_TILES.get(size, prefill)
    return decode, prefill


@triton.jit
def _first_visible(position: tl.tensor, window: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    return tl.maximum(position - window + 1, position - position % chunk)


@triton.jit
def _attend_range(
    query: tl.tensor,
    keys: CacheArgs,
    values: CacheArgs,
    req_slot: tl.tensor,
    kv_head: tl.tensor,
    bounds: tl.tuple,  # the tile's first visible row, and each pair's range of visible rows
    scale: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Return the softmax state over cache rows [begin, end)."""
    tile_first, pair_first, pair_end = bounds
    state = init_softmax(query.shape[0], BLOCK_VALUE_DIM)
    for first_row in range(begin, end, BLOCK_KEYS):
        rows = first_row + tl.arange(0, BLOCK_KEYS)
        row_mask = (rows >= tile_first) & (rows < end)
        location = locate(keys, req_slot, rows, row_mask)
        key = load_cache_rows(keys, location, kv_head, row_mask, KEY_DIM, query.shape[1])
        qk = tl.dot(query, tl.trans(key.to(query.dtype)), input_precision="ieee")
        visible = (rows[None, :] >= pair_first[:, None]) & (rows[None, :] < pair_end[:, None])
        value = load_cache_rows(values, location, kv_head, row_mask, VALUE_DIM, BLOCK_VALUE_DIM)
        state = update_softmax(state, qk, scale, visible, value.to(query.dtype))
    return state


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "sinks", "visible_ends", "window", "chunk"])
def _attend(
    out: tl.tuple,
    lse: tl.tensor | None,
    queries: tl.tuple,
    keys: CacheArgs,
    values: CacheArgs,
    sinks: tl.tensor | None,
    splits: KVSplits | None,  # None in the prefill variant
    positions: tl.tensor,
    query_start_loc: tl.tensor,
    req_slots: tl.tensor,
    num_seqs: tl.tensor,
    visible_ends: tl.tensor | None,  # None if attention is causal
    scale: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    query_start, query_len, req_slot, first_pair, is_idle = find_tile(
        query_start_loc, req_slots, num_seqs, QUERIES_PER_KV, BLOCK_PAIRS, splits is not None
    )
    if is_idle:
        return

    kv_head = tl.program_id(1).to(tl.int64)
    pairs = first_pair + tl.arange(0, BLOCK_PAIRS)
    pair_mask = pairs < query_len * QUERIES_PER_KV
    token_offsets = pairs // QUERIES_PER_KV
    tokens = query_start + token_offsets
    heads = kv_head * QUERIES_PER_KV + pairs % QUERIES_PER_KV
    query_ptrs = queries[0] + tokens * queries[1] + heads * queries[2]
    query = load_rows(query_ptrs, pair_mask, KEY_DIM, BLOCK_KEY_DIM).to(DTYPE)

    # Each pair sees rows [pair_first, pair_end), and the whole tile sees [tile_first, end).
    first_position = tl.load(positions + query_start)
    pair_first = _first_visible(first_position + token_offsets, window, chunk)
    tile_first = _first_visible(first_position + first_pair // QUERIES_PER_KV, window, chunk)
    end_offset = tl.minimum((first_pair + BLOCK_PAIRS - 1) // QUERIES_PER_KV + 1, query_len)
    if visible_ends is None:
        pair_end = local_seq_len(keys, first_position + token_offsets + 1)
        end = local_seq_len(keys, first_position + end_offset)
    else:
        last_token = query_start + end_offset - 1
        pair_end = local_seq_len(keys, tl.load(visible_ends + tl.minimum(tokens, last_token)))
        end = local_seq_len(keys, tl.load(visible_ends + last_token))
    begin = tile_first // BLOCK_KEYS * BLOCK_KEYS
    bounds = (tile_first, pair_first, pair_end)

    if splits is None:
        state = _attend_range(
            query,
            keys,
            values,
            req_slot,
            kv_head,
            bounds,
            scale,
            begin=begin,
            end=end,
            KEY_DIM=KEY_DIM,
            VALUE_DIM=VALUE_DIM,
            BLOCK_VALUE_DIM=BLOCK_VALUE_DIM,
            BLOCK_KEYS=BLOCK_KEYS,
        )
        num_heads = tl.num_programs(1) * QUERIES_PER_KV
        store_output(state, out, lse, sinks, (tokens, heads, pair_mask), num_heads, VALUE_DIM)
    else:
        seq = decode_seq_index(QUERIES_PER_KV, BLOCK_PAIRS)
        split_len, num_splits = plan_splits(splits, end - begin, BLOCK_KEYS)
        store_num_splits(splits, seq, num_splits, is_first_tile=first_pair == 0)
        for split in range(tl.program_id(2), num_splits, tl.num_programs(2)):
            split_begin = begin + split * split_len
            split_end = tl.minimum(split_begin + split_len, end)
            state = _attend_range(
                query,
                keys,
                values,
                req_slot,
                kv_head,
                bounds,
                scale,
                begin=split_begin,
                end=split_end,
                KEY_DIM=KEY_DIM,
                VALUE_DIM=VALUE_DIM,
                BLOCK_VALUE_DIM=BLOCK_VALUE_DIM,
                BLOCK_KEYS=BLOCK_KEYS,
            )
            store_split(splits, seq, split, state, heads, pair_mask)

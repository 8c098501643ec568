"""QK norm, RoPE and the KV cache write, fused in one launch that reads each head once."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch, PagedCache
from ..parameters import QKNorms, RopeArgs
from .device import TritonDevice, ceil_div, require_contiguous, with_strides
from .pages import CacheArgs, store_heads
from .rowwise import HeadTiles


def qk_norm_rope_store(
    device: TritonDevice,
    x: Tensor,
    keys: PagedCache,
    values: PagedCache,
    batch: ForwardBatch,
    norms: QKNorms | None,
    rope: RopeArgs | None,
) -> None:
    """Launch one program for each tile of a token's query heads, key heads and value heads."""
    num_tokens, num_heads, head_dim = x.shape
    num_kv_heads = keys.data.shape[1]
    num_query_heads = num_heads - 2 * num_kv_heads
    kv_tiles = HeadTiles.cover(num_tokens, num_kv_heads, head_dim)
    num_query_tiles = 0
    if norms or rope:
        num_query_tiles = ceil_div(num_query_heads, kv_tiles.constants["BLOCK_HEADS"])
    query_norm = None
    key_norm = None
    if norms:
        query_norm = (require_contiguous(norms.query_gain), float(norms.epsilon))
        key_norm = (require_contiguous(norms.key_gain), float(norms.epsilon))
    device.launch(
        _qk_norm_rope_store,
        (num_tokens, num_query_tiles + 2 * kv_tiles.grid[1]),
        x=with_strides(x),
        keys=CacheArgs.of(keys),
        values=CacheArgs.of(values),
        query_norm=query_norm,
        key_norm=key_norm,
        cos_sin=with_strides(rope.cos_sin) if rope else None,
        positions=require_contiguous(batch.positions),
        rope_positions=batch.rope_positions if rope else None,
        token_req_slots=require_contiguous(batch.token_req_slots),
        NUM_QUERY_HEADS=num_query_heads,
        NUM_QUERY_TILES=num_query_tiles,
        ROPE_PAIRS=rope.cos_sin.shape[2] if rope else 0,
        INTERLEAVED=rope.interleaved if rope else False,
        ROTATE_KEYS=rope.rotate_keys if rope else False,
        **kv_tiles.constants,
    )


@triton.jit
def _load_heads(
    head_ptrs: tl.tensor,
    head_mask: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    norm: tl.tuple | None = None,
    cos_sin: tl.tuple | None = None,
    position: tl.tensor | None = None,
    ROPE_PAIRS: tl.constexpr = 0,
    INTERLEAVED: tl.constexpr = False,
) -> tl.tensor:
    """Load float32 [n, BLOCK_DIM] from pointers [n, 1], with the norm and RoPE that are given."""
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    values = tl.load(head_ptrs + columns, head_mask & (columns < HEAD_DIM), 0.0).to(tl.float32)
    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + norm[1])[:, None]
        values = values * scale * tl.load(norm[0] + columns, columns < HEAD_DIM, 0.0)
    if cos_sin is not None and position is not None:
        # Each value's partner in the rotation is loaded a second time, beside it.
        is_rotated = columns < 2 * ROPE_PAIRS
        if INTERLEAVED:
            pairs = columns // 2
            is_second = columns % 2 == 1
            partner_columns = columns ^ 1
        else:
            pairs = columns % ROPE_PAIRS
            is_second = columns >= ROPE_PAIRS
            partner_columns = tl.where(is_second, pairs, pairs + ROPE_PAIRS)
        partners = tl.load(head_ptrs + partner_columns, head_mask & is_rotated, 0.0).to(tl.float32)
        if norm is not None:
            partners = partners * scale * tl.load(norm[0] + partner_columns, is_rotated, 0.0)
        cos_ptrs = cos_sin[0] + position.to(tl.int64) * cos_sin[1] + pairs
        cos = tl.load(cos_ptrs, is_rotated, 1.0)
        sin = tl.load(cos_ptrs + cos_sin[2], is_rotated, 0.0)
        values = values * cos + partners * tl.where(is_second, sin, -sin)
    return values


@triton.jit(do_not_specialize=["positions", "rope_positions", "token_req_slots"])
def _qk_norm_rope_store(
    x: tl.tuple,
    keys: CacheArgs,
    values: CacheArgs,
    query_norm: tl.tuple | None,  # gain and epsilon
    key_norm: tl.tuple | None,
    cos_sin: tl.tuple | None,
    positions: tl.tensor,
    rope_positions: tl.tensor | None,
    token_req_slots: tl.tensor,
    NUM_QUERY_HEADS: tl.constexpr,
    NUM_QUERY_TILES: tl.constexpr,
    ROPE_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROTATE_KEYS: tl.constexpr,
    NUM_HEADS: tl.constexpr,  # KV heads
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    kv_tile = tl.program_id(1) - NUM_QUERY_TILES  # negative for a tile of queries
    req_slot = tl.load(token_req_slots + token).to(tl.int64)
    position = tl.load(positions + token)
    rope_row = position
    if rope_positions is not None:
        rope_row = tl.load(rope_positions + token)
    if req_slot < 0:
        return
    NUM_KEY_TILES: tl.constexpr = (NUM_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token_ptr = x[0] + token * x[1]
    tile_heads = tl.arange(0, BLOCK_HEADS)[:, None].to(tl.int64)
    if kv_tile < 0:
        heads = tl.program_id(1) * BLOCK_HEADS + tile_heads
        ptrs = token_ptr + heads * x[2]
        mask = heads < NUM_QUERY_HEADS
        result = _load_heads(
            ptrs, mask, HEAD_DIM, BLOCK_DIM, query_norm, cos_sin, rope_row, ROPE_PAIRS, INTERLEAVED
        )
        columns = tl.arange(0, BLOCK_DIM)[None, :]
        tl.debug_barrier()  # queries are written in place
        tl.store(ptrs + columns, result, mask & (columns < HEAD_DIM))
    elif kv_tile < NUM_KEY_TILES:
        heads = kv_tile * BLOCK_HEADS + tile_heads
        ptrs = token_ptr + (NUM_QUERY_HEADS + heads) * x[2]
        mask = heads < NUM_HEADS
        if ROTATE_KEYS:
            result = _load_heads(
                ptrs,
                mask,
                HEAD_DIM,
                BLOCK_DIM,
                key_norm,
                cos_sin,
                rope_row,
                ROPE_PAIRS,
                INTERLEAVED,
            )
        else:
            result = _load_heads(ptrs, mask, HEAD_DIM, BLOCK_DIM, key_norm)
        store_heads(keys, req_slot, position, heads, result, NUM_HEADS, HEAD_DIM)
    else:
        heads = (kv_tile - NUM_KEY_TILES) * BLOCK_HEADS + tile_heads
        ptrs = token_ptr + (NUM_QUERY_HEADS + NUM_HEADS + heads) * x[2]
        mask = heads < NUM_HEADS
        result = _load_heads(ptrs, mask, HEAD_DIM, BLOCK_DIM)
        store_heads(values, req_slot, position, heads, result, NUM_HEADS, HEAD_DIM)

"""Multi-head latent attention (MLA). A tile of heads reads a row once, as key and as value.

In sparse attention, each token has selected its own pools of rows. A tile then holds the heads of
only one token, and walks that token's pools instead of the whole cache.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false, reportReturnType=false

from __future__ import annotations

import torch
from torch import Tensor

import triton
import triton.language as tl

from ...core.errors import ConfigError
from ..interface import ForwardBatch, PagedCache
from ..parameters import SparseSelection
from .attention import AttentionTile
from .batches import (
    BATCH_ARGUMENTS,
    batch_arguments,
    count_tiles,
    decode_seq_index,
    find_tile,
    variants_to_launch,
)
from .device import (
    MAX_REGISTERS,
    TRITON_DTYPES,
    TritonDevice,
    ceil_div,
    next_power_of_2,
    with_strides,
)
from .pages import CacheArgs, is_local, load_cache_rows, load_rows, local_seq_len, locate
from .softmax import (
    KVSplits,
    init_softmax,
    plan_splits,
    store_num_splits,
    store_output,
    store_split,
    update_softmax,
)

_MAX_LATENT_DIM = 512
_MAX_ROPE_DIM = 64
# These were chosen to fit the smallest shared memory and not to spill, not by timing.
_DECODE_TILE = AttentionTile(pairs=16, keys=32, warps=8, stages=3)
_PREFILL_TILE = AttentionTile(pairs=32, keys=16, warps=8, stages=3)
_SMALL_TILE = AttentionTile(pairs=16, keys=16, warps=8, stages=3)
# These were the fastest for decode on an H100, at 16 and at 128 heads. On a B200 they spill.
_FEW_HEADS_TILE = AttentionTile(pairs=16, keys=64, warps=4, stages=3)
_MANY_HEADS_TILE = AttentionTile(pairs=64, keys=32, warps=8, stages=3)


def attend_latent(
    device: TritonDevice,
    dtype: torch.dtype,
    out: Tensor,
    queries: Tensor,
    rope_queries: Tensor | None,
    latents: PagedCache,
    batch: ForwardBatch,
    scale: float,
    selection: SparseSelection | None,
    lse: Tensor | None,
) -> None:
    """Launch `Ops.attend_latent`. The operands of both matrix products are rounded to `dtype`."""
    _, num_heads, latent_dim = queries.shape
    rope_dim = 0 if rope_queries is None else rope_queries.shape[2]
    if latent_dim > _MAX_LATENT_DIM or rope_dim > _MAX_ROPE_DIM:
        raise ConfigError(
            f"latent size: the triton kernels go up to {_MAX_LATENT_DIM} + {_MAX_ROPE_DIM}, "
            f"got {latent_dim} + {rope_dim}"
        )
    pools = selection.pools if selection else None
    layer_key = (attend_latent, out, queries, rope_queries, latents.data, pools, lse)
    for is_decode in variants_to_launch(device, batch, layer_key):
        if dtype.itemsize != 2 or latents.data.element_size() != 2:
            tile = _SMALL_TILE  # rows pass through registers as float32
        elif is_decode and device.is_hopper:
            tile = _FEW_HEADS_TILE if num_heads <= _FEW_HEADS_TILE.pairs else _MANY_HEADS_TILE
        elif is_decode or (selection and num_heads <= 16):
            tile = _DECODE_TILE
        else:
            tile = _PREFILL_TILE
        pairs_per_token = ceil_div(num_heads, tile.pairs) * tile.pairs if selection else num_heads
        num_tiles = count_tiles(batch, pairs_per_token, tile.pairs, is_decode)
        splits = KVSplits.of(device, batch, out, num_tiles) if is_decode else None
        device.launch(
            _attend_latent,
            (num_tiles, 1, splits.programs_per_tile(device, num_tiles) if splits else 1),
            out=with_strides(out),
            lse=lse,
            queries=with_strides(queries),
            rope_queries=None if rope_queries is None else with_strides(rope_queries),
            latents=CacheArgs.of(latents),
            pools=None if pools is None else with_strides(pools),
            splits=splits,
            **batch_arguments(batch),
            scale=float(scale),
            LATENT_DIM=latent_dim,
            ROPE_DIM=rope_dim,
            NUM_HEADS=num_heads,
            PAIRS_PER_TOKEN=pairs_per_token,
            NUM_POOLS=selection.pools.shape[1] if selection else 0,
            POOL_SIZE=selection.pool_size if selection else 0,
            DTYPE=TRITON_DTYPES[dtype],
            BLOCK_LATENT_DIM=next_power_of_2(latent_dim, minimum=16),
            BLOCK_ROPE_DIM=next_power_of_2(rope_dim, minimum=16),
            BLOCK_PAIRS=tile.pairs,
            BLOCK_KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=1 if dtype == torch.float32 else tile.stages,
            maxnreg=MAX_REGISTERS,
        )
        if splits:
            splits.merge(device, out, lse=lse, sinks=None, batch=batch)


@triton.jit
def _find_selected_rows(
    latents: CacheArgs,
    token_pools: tl.tensor,
    position: tl.tensor,
    key_ids: tl.tensor,
    NUM_POOLS: tl.constexpr,
    POOL_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the cache rows of some keys of the token at `position`, and their mask.

    A token's keys are numbered from its unfinished pool on, which its selected pools follow.
    """
    choice = key_ids // POOL_SIZE - 1
    selected_pool = tl.load(token_pools + choice, (choice >= 0) & (choice < NUM_POOLS), -1)
    pool = tl.where(choice < 0, (position + 1) // POOL_SIZE, selected_pool)
    key_positions = pool * POOL_SIZE + key_ids % POOL_SIZE
    mask = (key_positions >= 0) & (key_positions <= position) & is_local(latents, key_positions)
    return local_seq_len(latents, key_positions), mask


@triton.jit
def _attend_latent_range(
    query: tl.tensor,
    rope_query: tl.tensor | None,
    latents: CacheArgs,
    token_pools: tl.tensor | None,
    context: tl.tuple,  # the request slot, the tile's last position, and each pair's end row
    scale: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    NUM_POOLS: tl.constexpr,
    POOL_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Return the softmax state over keys [begin, end)."""
    req_slot, position, pair_end = context
    state = init_softmax(query.shape[0], query.shape[1])
    for first_key in range(begin, end, BLOCK_KEYS):
        key_ids = first_key + tl.arange(0, BLOCK_KEYS)
        if token_pools is None:
            rows = key_ids
            mask = rows < end
            visible = rows[None, :] < pair_end[:, None]
        else:
            rows, mask = _find_selected_rows(
                latents, token_pools, position, key_ids, NUM_POOLS, POOL_SIZE
            )
            visible = mask[None, :]
        location = locate(latents, req_slot, rows, mask)
        latent = load_cache_rows(latents, location, 0, mask, LATENT_DIM, query.shape[1])
        latent = latent.to(query.dtype)
        qk = tl.dot(query, tl.trans(latent), input_precision="ieee")
        if rope_query is not None:
            rope_key = load_cache_rows(
                latents, location, 0, mask, ROPE_DIM, rope_query.shape[1], FIRST_COLUMN=LATENT_DIM
            )
            qk = tl.dot(rope_query, tl.trans(rope_key.to(query.dtype)), qk, input_precision="ieee")
        state = update_softmax(state, qk, scale, visible, latent)
    return state


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _attend_latent(
    out: tl.tuple,
    lse: tl.tensor | None,
    queries: tl.tuple,
    rope_queries: tl.tuple | None,
    latents: CacheArgs,
    pools: tl.tuple | None,
    splits: KVSplits | None,  # None in the prefill variant
    positions: tl.tensor,
    query_start_loc: tl.tensor,
    req_slots: tl.tensor,
    num_seqs: tl.tensor,
    scale: tl.tensor,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    PAIRS_PER_TOKEN: tl.constexpr,  # NUM_HEADS, rounded up to whole tiles if there are pools
    NUM_POOLS: tl.constexpr,  # that each token has selected
    POOL_SIZE: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_LATENT_DIM: tl.constexpr,
    BLOCK_ROPE_DIM: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    query_start, query_len, req_slot, first_pair, is_idle = find_tile(
        query_start_loc, req_slots, num_seqs, PAIRS_PER_TOKEN, BLOCK_PAIRS, splits is not None
    )
    if is_idle:
        return
    pairs = first_pair + tl.arange(0, BLOCK_PAIRS)
    token_offsets = pairs // PAIRS_PER_TOKEN
    heads = (pairs % PAIRS_PER_TOKEN).to(tl.int64)
    tokens = query_start + token_offsets
    pair_mask = (token_offsets < query_len) & (heads < NUM_HEADS)
    query_ptrs = queries[0] + tokens * queries[1] + heads * queries[2]
    query = load_rows(query_ptrs, pair_mask, LATENT_DIM, BLOCK_LATENT_DIM).to(DTYPE)
    rope_query = None
    if rope_queries is not None:
        rope_ptrs = rope_queries[0] + tokens * rope_queries[1] + heads * rope_queries[2]
        rope_query = load_rows(rope_ptrs, pair_mask, ROPE_DIM, BLOCK_ROPE_DIM).to(DTYPE)

    first_position = tl.load(positions + query_start)
    last_offset = tl.minimum((first_pair + BLOCK_PAIRS - 1) // PAIRS_PER_TOKEN, query_len - 1)
    token_pools = None
    if pools is None:
        num_keys = local_seq_len(latents, first_position + last_offset + 1)
    else:
        token_pools = pools[0] + (query_start + last_offset) * pools[1]
        num_selected = tl.minimum((first_position + last_offset + 1) // POOL_SIZE, NUM_POOLS)
        num_keys = (num_selected + 1) * POOL_SIZE
    last_position = first_position + last_offset
    pair_end = local_seq_len(latents, first_position + token_offsets + 1)
    context = (req_slot, last_position, pair_end)

    if splits is None:
        state = _attend_latent_range(
            query,
            rope_query,
            latents,
            token_pools,
            context,
            scale,
            begin=0,
            end=num_keys,
            LATENT_DIM=LATENT_DIM,
            ROPE_DIM=ROPE_DIM,
            NUM_POOLS=NUM_POOLS,
            POOL_SIZE=POOL_SIZE,
            BLOCK_KEYS=BLOCK_KEYS,
        )
        store_output(state, out, lse, None, (tokens, heads, pair_mask), NUM_HEADS, LATENT_DIM)
    else:
        seq = decode_seq_index(PAIRS_PER_TOKEN, BLOCK_PAIRS)
        split_len, num_splits = plan_splits(splits, num_keys, BLOCK_KEYS)
        store_num_splits(splits, seq, num_splits, is_first_tile=first_pair == 0)
        for split in range(tl.program_id(2), num_splits, tl.num_programs(2)):
            state = _attend_latent_range(
                query,
                rope_query,
                latents,
                token_pools,
                context,
                scale,
                begin=split * split_len,
                end=tl.minimum((split + 1) * split_len, num_keys),
                LATENT_DIM=LATENT_DIM,
                ROPE_DIM=ROPE_DIM,
                NUM_POOLS=NUM_POOLS,
                POOL_SIZE=POOL_SIZE,
                BLOCK_KEYS=BLOCK_KEYS,
            )
            store_split(splits, seq, split, state, heads, pair_mask)

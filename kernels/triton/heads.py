"""Norm, RoPE and the write to the cache in one launch, which reads each head once."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch, PagedCache
from ..parameters import QKNorms, RopeArgs
from .device import Device, dense, strided
from .pages import Cache, write_heads
from .rowwise import HeadTiles


def qk_norm_rope_store(
    device: Device,
    x: Tensor,
    keys: PagedCache,
    values: PagedCache,
    batch: ForwardBatch,
    norms: QKNorms | None,
    turn: RopeArgs | None,
) -> None:
    """A program takes some of one token's queries, or of its keys, or of its values."""
    (tokens, heads, width), kv_heads = x.shape, keys.data.shape[1]
    tiles = HeadTiles.cover(tokens, kv_heads, width)
    rows = tiles.constants["TILE"][0]
    queries = heads - 2 * kv_heads
    query_tiles = -(-queries // rows) if norms or turn else 0
    device.launch(
        _enter_heads,
        (tokens, query_tiles + 2 * tiles.grid[1]),
        *(strided(x), Cache.of(keys), Cache.of(values)),
        norms and (dense(norms.query_gain), float(norms.epsilon)),
        norms and (dense(norms.key_gain), float(norms.epsilon)),
        *(turn and strided(turn.cos_sin), dense(batch.positions), dense(batch.token_req_slots)),
        QUERIES=(queries, query_tiles),
        TURN=turn and (turn.cos_sin.shape[2], turn.interleaved, turn.rotate_keys),
        **tiles.constants,
    )


@triton.jit
def _prepared(
    rows: tl.tensor,
    exists: tl.tensor,
    norm: tl.tuple | None,
    angles: tl.tuple | None,
    position: tl.tensor,
    TURN: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """float32 [n, PADDED] from pointers [n, 1]. A value's partner in RoPE is loaded beside it."""
    columns = tl.arange(0, PADDED)[None, :]
    values = tl.load(rows + columns, exists & (columns < WIDTH), 0.0).to(tl.float32)
    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + norm[1])[:, None]
        values = values * scale * tl.load(norm[0] + columns, columns < WIDTH, 0.0)
    if angles is not None:
        turns = columns < 2 * TURN[0]
        if TURN[1]:
            pairs, second, partners = columns // 2, columns % 2 == 1, columns ^ 1
        else:
            pairs, second = columns % TURN[0], columns >= TURN[0]
            partners = tl.where(second, pairs, pairs + TURN[0])
        others = tl.load(rows + partners, exists & turns, 0.0).to(tl.float32)
        if norm is not None:
            others = others * scale * tl.load(norm[0] + partners, turns, 0.0)
        own = angles[0] + position.to(tl.int64) * angles[1] + pairs
        cos, sin = tl.load(own, turns, 1.0), tl.load(own + angles[2], turns, 0.0)
        values = values * cos + others * tl.where(second, sin, -sin)
    return values


@triton.jit(do_not_specialize=["positions", "seats"])
def _enter_heads(
    x: tl.tuple,
    keys: Cache,
    values: Cache,
    query_norm: tl.tuple | None,  # gain and epsilon
    key_norm: tl.tuple | None,
    angles: tl.tuple | None,
    positions: tl.tensor,
    seats: tl.tensor,
    QUERIES: tl.constexpr,  # their heads, and their tiles
    TURN: tl.constexpr,  # pairs, whether they are interleaved, and whether keys turn
    SHAPE: tl.constexpr,  # of a token's keys
    TILE: tl.constexpr,
) -> None:
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1) - QUERIES[1]
    seat, position = tl.load(seats + token).to(tl.int64), tl.load(positions + token)
    if seat < 0:
        return
    KEY_TILES: tl.constexpr = (SHAPE[0] + TILE[0] - 1) // TILE[0]
    own, lanes = x[0] + token * x[1], tl.arange(0, TILE[0])[:, None].to(tl.int64)
    if tile < 0:
        heads = tl.program_id(1) * TILE[0] + lanes
        rows, exists = own + heads * x[2], heads < QUERIES[0]
        result = _prepared(rows, exists, query_norm, angles, position, TURN, SHAPE[1], TILE[1])
        columns = tl.arange(0, TILE[1])[None, :]
        tl.debug_barrier()
        tl.store(rows + columns, result, exists & (columns < SHAPE[1]))
    elif tile < KEY_TILES:
        heads = tile * TILE[0] + lanes
        rows, exists = own + (QUERIES[0] + heads) * x[2], heads < SHAPE[0]
        if TURN is not None and TURN[2]:
            result = _prepared(rows, exists, key_norm, angles, position, TURN, SHAPE[1], TILE[1])
        else:
            result = _prepared(rows, exists, key_norm, None, position, None, SHAPE[1], TILE[1])
        write_heads(keys, seat, position, heads, result, SHAPE)
    else:
        heads = (tile - KEY_TILES) * TILE[0] + lanes
        rows, exists = own + (QUERIES[0] + SHAPE[0] + heads) * x[2], heads < SHAPE[0]
        result = _prepared(rows, exists, None, None, position, None, SHAPE[1], TILE[1])
        write_heads(values, seat, position, heads, result, SHAPE)

"""Latent attention. A row is read once for a tile of heads, and serves as key and as value.

With a selection each token has rows of its own, so a tile then holds the heads of only one token,
and walks that token's pools instead of the whole cache.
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
from .attention import Tile
from .batches import (
    SEQUENCE_ARGUMENTS,
    decoded_sequence,
    find_tile,
    forms,
    sequence_arguments,
    tile_count,
)
from .device import ALL_REGISTERS, ELEMENTS, Device, padded, strided
from .pages import Cache, held_before, holds, load_rows, locate, read_rows
from .softmax import (
    Stretches,
    begin_softmax,
    cut,
    extend_softmax,
    finish_softmax,
    leave_stretch,
    note_count,
)

_WIDEST = (512, 64)
# They were chosen to fit the smallest shared memory and not to spill, not by timing.
_DECODE_TILE, _PREFILL_TILE, _SMALL_TILE = Tile(16, 32, 8), Tile(32, 16, 8), Tile(16, 16, 8)


def attend_latent(
    device: Device,
    dtype: torch.dtype,
    out: Tensor,
    queries: Tensor,
    extra: Tensor | None,
    latents: PagedCache,
    batch: ForwardBatch,
    scale: float,
    selection: SparseSelection | None,
    totals: Tensor | None,
) -> None:
    """As `Ops.attend_latent`. The factors of both products are rounded to `dtype`."""
    _, heads, width = queries.shape
    widths = width, 0 if extra is None else extra.shape[2]
    if widths[0] > _WIDEST[0] or widths[1] > _WIDEST[1]:
        raise ConfigError(
            f"latent size: the triton kernels go up to {_WIDEST[0]} + {_WIDEST[1]}, "
            f"got {widths[0]} + {widths[1]}"
        )
    pools = None if selection is None else selection.pools
    layer = out, queries, extra, latents.data, pools, totals
    for decode in forms(device, batch, attend_latent, *layer):
        if dtype.itemsize != 2 or latents.data.element_size() != 2:
            tile = _SMALL_TILE  # rows pass through registers as float32
        else:
            tile = _DECODE_TILE if decode or (selection and heads <= 16) else _PREFILL_TILE
        sharing = heads if pools is None else -(-heads // tile.pairs) * tile.pairs
        count = tile_count(batch, sharing, tile.pairs, decode)
        stretches = Stretches.of(device, batch, out) if decode else None
        device.launch(
            _attend_latent,
            (count, 1, stretches.lanes(device, count) if stretches else 1),
            *(strided(out), totals, strided(queries), None if extra is None else strided(extra)),
            *(Cache.of(latents), None if pools is None else strided(pools)),
            *(stretches, *sequence_arguments(batch), float(scale)),
            WIDTHS=widths,
            PADDED=(padded(widths[0], 16), padded(widths[1], 16)),
            POOLS=selection and (selection.pools.shape[1], selection.pool_size),
            HEADS=heads,
            SHARING=sharing,
            ELEMENT=ELEMENTS[dtype],
            PAIRS=tile.pairs,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=1 if dtype == torch.float32 else 3,
            maxnreg=ALL_REGISTERS,
        )
        if stretches:
            stretches.merge(device, out, totals, None, batch)


@triton.jit
def _selected(
    latents: Cache, pools: tl.tensor, position: tl.tensor, at: tl.tensor, POOLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of a token's `at`-th keys, which begin with its unfinished pool, and which exist."""
    choice = at // POOLS[1] - 1
    pool = tl.load(pools + choice, (choice >= 0) & (choice < POOLS[0]), -1)
    tokens = tl.where(choice < 0, (position + 1) // POOLS[1], pool) * POOLS[1] + at % POOLS[1]
    held = (tokens >= 0) & (tokens <= position) & holds(latents, tokens)
    return held_before(latents, tokens), held


@triton.jit
def _read_latents(
    query: tl.tensor,
    extra_query: tl.tensor | None,
    latents: Cache,
    own_pools: tl.tensor | None,
    sight: tl.tuple,  # the seat, the tile's last position, and the row at which each pair stops
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    WIDTHS: tl.constexpr,
    PADDED: tl.constexpr,
    POOLS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The running softmax over keys [begin, end)."""
    seat, position, stop = sight
    so_far = begin_softmax(query.shape[0], PADDED[0])
    for base in range(begin, end, KEYS):
        at = base + tl.arange(0, KEYS)
        if own_pools is None:
            held, seen = at < end, at[None, :] < stop[:, None]
        else:
            at, held = _selected(latents, own_pools, position, at, POOLS)
            seen = held[None, :]
        place = locate(latents, seat, at, held)
        latent = read_rows(latents, place, 0, held, 0, WIDTHS[0], PADDED[0]).to(query.dtype)
        products = tl.dot(query, tl.trans(latent), input_precision="ieee")
        if extra_query is not None:
            key = read_rows(latents, place, 0, held, WIDTHS[0], WIDTHS[1], PADDED[1])
            key = tl.trans(key.to(query.dtype))
            products = tl.dot(extra_query, key, products, input_precision="ieee")
        so_far = extend_softmax(so_far, products, scale, seen, latent)
    return so_far


@triton.jit(do_not_specialize=SEQUENCE_ARGUMENTS)
def _attend_latent(
    out: tl.tuple,
    totals: tl.tensor | None,
    queries: tl.tuple,
    extra: tl.tuple | None,
    latents: Cache,
    pools: tl.tuple | None,
    stretches: Stretches | None,  # in decode
    positions: tl.tensor,
    starts: tl.tensor,
    seats: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    WIDTHS: tl.constexpr,  # of the latent and of the extra key
    PADDED: tl.constexpr,
    POOLS: tl.constexpr,  # how many a token chooses, and their size
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,  # HEADS, or with pools, rounded up to whole tiles
    ELEMENT: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    start, length, seat, first_pair, idle = find_tile(
        starts, seats, sequences, SHARING, PAIRS, stretches is not None
    )
    if idle:
        return
    pairs = first_pair + tl.arange(0, PAIRS)
    steps, heads = pairs // SHARING, (pairs % SHARING).to(tl.int64)
    tokens, is_pair = start + steps, (steps < length) & (heads < HEADS)
    query_rows = queries[0] + tokens * queries[1] + heads * queries[2]
    query = load_rows(query_rows, is_pair, WIDTHS[0], PADDED[0]).to(ELEMENT)
    extra_query = None
    if extra is not None:
        extra_rows = extra[0] + tokens * extra[1] + heads * extra[2]
        extra_query = load_rows(extra_rows, is_pair, WIDTHS[1], PADDED[1]).to(ELEMENT)

    origin = tl.load(positions + start)
    last = tl.minimum((first_pair + PAIRS - 1) // SHARING, length - 1)
    own_pools = None
    if pools is None:
        end = held_before(latents, origin + last + 1)
    else:
        own_pools = pools[0] + (start + last) * pools[1]
        end = (tl.minimum((origin + last + 1) // POOLS[1], POOLS[0]) + 1) * POOLS[1]

    sight = seat, origin + last, held_before(latents, origin + steps + 1)
    if stretches is None:
        so_far = _read_latents(
            query,
            extra_query,
            latents,
            own_pools,
            sight,
            0,
            end,
            scale,
            WIDTHS,
            PADDED,
            POOLS,
            KEYS,
        )
        finish_softmax(so_far, out, totals, None, (tokens, heads, is_pair), HEADS, WIDTHS[0])
    else:
        sequence = decoded_sequence(SHARING, PAIRS)
        size, count = cut(stretches, end, KEYS)
        note_count(stretches, sequence, count, first_pair == 0)
        for stretch in range(tl.program_id(2), count, tl.num_programs(2)):
            low, high = stretch * size, tl.minimum((stretch + 1) * size, end)
            so_far = _read_latents(
                query,
                extra_query,
                latents,
                own_pools,
                sight,
                low,
                high,
                scale,
                WIDTHS,
                PADDED,
                POOLS,
                KEYS,
            )
            leave_stretch(stretches, sequence, stretch, so_far, heads, is_pair)

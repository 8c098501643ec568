"""The gated delta rule and Mamba2, which is the same recurrence without the correction `k @ S`.

The columns of a state never meet, so a program owns some columns of one head of one sequence, and
holds them in registers. Decode advances them by one token. Prefill advances them a chunk at a time:

    U = solve @ (V - (K * since) @ S)       Mamba2: U = strength * V
    out = (Q * since) @ S + overlap @ U
    S = S * whole + (K * until).T @ U

`since`, `until` and `whole` are the decays from the chunk's start, to its end, and over all of it.
These and the square matrices `solve` and `overlap` need no state, so `_prepare` makes them for all
chunks at once. Every decay is the exponential of a sum over just its own stretch of tokens. None is
a quotient or a difference, so strong decays neither overflow nor swallow weak ones.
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

from ...core.errors import ConfigError
from ..interface import ForwardBatch, PagedCache
from ..parameters import DecayArgs
from .batches import SEQUENCE_ARGUMENTS, find_tile, forms, sequence_arguments, tile_count
from .device import ALL_REGISTERS, Device, padded, strided
from .pages import Cache, state_row

_LEVELS = tl.constexpr(4)
_CHUNK = tl.constexpr(16)  # 2 ** _LEVELS
_SLICE = tl.constexpr(16)  # of a key, for one warp
_EPSILON = tl.constexpr(1e-6)
_WIDEST_KEY = 256
_STATE_TILE = 4096  # elements


class Layer(NamedTuple):
    """A call's inputs, as one argument. Activations are `strided`."""

    query: Any
    key: Any
    value: Any  # a tuple in a kernel has `values` of its own
    forget: Any
    write: Any  # None for Mamba2
    skip: Any  # None for the delta rule
    rate: Any
    bias: Any
    floor: Any  # or None
    SHARING: Any  # heads for each key head
    KEY_SIZE: Any
    ROWS: Any  # the key size, padded
    RATES: Any  # how many decays a head has: 1, or KEY_SIZE
    VALUE_SIZE: Any
    COLUMNS: Any  # of the state, for one program


class Prepared(NamedTuple):
    """What a chunk needs that does not depend on the state: a row for each token and head."""

    overlap: Any
    solve: Any
    since: Any
    until: Any


def scan(
    device: Device,
    out: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor],
    write: Tensor | None,
    skip: Tensor | None,
    decay: DecayArgs,
    state: PagedCache,
    batch: ForwardBatch,
) -> None:
    """`inputs` are queries, keys, values and forget. With `write` it is the delta rule."""
    (tokens, heads, value_size), (_, key_heads, key_size) = out.shape, inputs[1].shape
    if key_size > _WIDEST_KEY:
        raise ConfigError(f"state size: the triton kernels go up to {_WIDEST_KEY}, got {key_size}")
    rows = padded(key_size, _SLICE.value)
    columns = min(padded(value_size, 16), _STATE_TILE // rows, 64)
    rates = decay.bias.shape[1]
    tensors = (*map(strided, inputs), None if write is None else strided(write[..., None]))
    vectors = (None if x is None else x.contiguous() for x in (skip, decay.rate, decay.bias))
    sizes = map(tl.constexpr, (heads // key_heads, key_size, rows, rates, value_size, columns))
    layer = Layer._make((*tensors, *vectors, float(decay.floor) or None, *sizes))
    sequences, options = sequence_arguments(batch), {"maxnreg": ALL_REGISTERS, "num_stages": 1}
    grid = (len(batch.req_slots), heads, -(-value_size // columns))
    for decode in forms(device, batch, scan, out, *inputs, write, decay.floor, state.data):
        prepared = None
        if not decode:
            widths = (_CHUNK.value, 1 if write is None else _CHUNK.value, rates, rates)
            scratch = (
                device.scratch(name, torch.float32, tokens, heads, width)
                for name, width in zip(Prepared._fields, widths, strict=True)
            )
            prepared = Prepared._make(map(strided, scratch))
            chunks = tile_count(batch, 1, _CHUNK.value, decode)
            arguments = prepared, layer, *sequences[1:]
            device.launch(_prepare, (chunks, heads), *arguments, num_warps=1, **options)
        arguments = strided(out), prepared, layer, Cache.of(state), *sequences[:3]
        device.launch(_advance, grid, *arguments, DECODE=decode, num_warps=8, **options)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Three TF32 products, whose sum is nearly as exact as float32."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _recall(vectors: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """vectors @ matrix, a slice of K for each warp. Otherwise every warp would hold all vectors."""
    SLICES: tl.constexpr = matrix.shape[0] // _SLICE
    left = tl.permute(tl.reshape(vectors, (_CHUNK, SLICES, _SLICE)), (1, 0, 2))
    return tl.sum(_product(left, tl.reshape(matrix, (SLICES, _SLICE, matrix.shape[1]))), 0)


@triton.jit
def _read(x: tl.tuple, place: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """float32 [n, m], for columns [1, m]. Tokens and columns that do not exist are zeros."""
    tokens, head, present = place
    rows = x[0] + tokens[:, None] * x[1] + head * x[2]
    return tl.load(rows + columns, present[:, None] & (columns < WIDTH), 0.0).to(tl.float32)


@triton.jit
def _write(
    x: tl.tuple, place: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    tokens, head, present = place
    rows = x[0] + tokens[:, None] * x[1] + head * x[2]
    tl.store(rows + columns, values, present[:, None] & (columns < WIDTH))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # The quotient undoes the rounding of the sum, which loses most of a small term.
    total = 1.0 + small
    return tl.maximum(x, 0.0) + tl.where(total == 1.0, small, tl.log(total) * small / (total - 1.0))


@triton.jit
def _vectors(layer: Layer, x: tl.tuple, place: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """Some columns of the queries or keys."""
    return _read(x, (place[0], place[1] // layer.SHARING, place[2]), columns, layer.KEY_SIZE)


@triton.jit
def _normalised(layer: Layer, x: tl.tuple, place: tl.tuple) -> tl.tensor:
    """Whole queries or keys, as the recurrence uses them."""
    vectors = _vectors(layer, x, place, tl.arange(0, layer.ROWS)[None, :])
    if layer.write is not None:
        vectors *= tl.rsqrt(tl.sum(vectors * vectors, 1) + _EPSILON)[:, None]
    return vectors


@triton.jit
def _shifted(layer: Layer, place: tl.tuple, columns: tl.tensor) -> tl.tensor:
    bias = tl.load(layer.bias + place[1] * layer.RATES + columns, columns < layer.RATES, 0.0)
    return _read(layer.forget, place, columns, layer.RATES) + bias


@triton.jit
def _all_rates(layer: Layer) -> tl.tensor:
    return tl.arange(0, layer.ROWS if layer.RATES > 1 else 1)[None, :]


@triton.jit
def _log_decay(layer: Layer, place: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """g, which is 0 for a token that does not exist."""
    shifted, rate = _shifted(layer, place, columns), tl.load(layer.rate + place[1])
    if layer.floor is None:
        g = -rate * _softplus(shifted)
    else:
        g = layer.floor * tl.sigmoid(rate * shifted)
    # exp(-200) is 0 already, and a finite g can be multiplied by a mask.
    return tl.where(place[2][:, None], tl.where(g < -200.0, -200.0, g), 0.0)


@triton.jit
def _strength(layer: Layer, place: tl.tuple) -> tl.tensor:
    """[n, 1]: how strongly each token writes."""
    column = tl.zeros((1, 1), tl.int32)
    if layer.write is None:
        strength = _softplus(_shifted(layer, place, column))
    else:
        strength = tl.sigmoid(_read(layer.write, place, column, 1))
    return strength


@triton.jit
def _decays(stretches: tl.tensor, g: tl.tensor) -> tl.tensor:
    """Row i is the decay over the tokens m for which stretches[i, m] is true."""
    if g.shape[1] == 1:
        sums = tl.sum(tl.where(stretches, tl.trans(g), 0.0), 1)[:, None]
    else:
        sums = _product(stretches.to(tl.float32), g)
    return tl.exp(sums)


@triton.jit
def _prepare_decays(
    prepared: Prepared, layer: Layer, place: tl.tuple, columns: tl.tensor
) -> tl.tensor:
    """Write those columns of `since` and `until`, and return their g."""
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    g = _log_decay(layer, place, columns)
    _write(prepared.since, place, columns, layer.RATES, _decays(j <= i, g))
    _write(prepared.until, place, columns, layer.RATES, _decays(j > i, g))
    return g


@triton.jit
def _joined(i: tl.tensor, j: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether tokens i and j lie in the later and the earlier half of one block of that level.

    Each level joins neighbouring blocks of the last, so every pair i > j has exactly one.
    """
    return (i > j) & ((i ^ j) >> level == 1)


@triton.jit
def _overlaps(prepared: Prepared, layer: Layer, place: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """q[i] @ k[j] for j <= i, and k[i] @ k[j] for j < i, decayed from token j to token i."""
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    overlap, links = tl.zeros((_CHUNK, _CHUNK), tl.float32), tl.zeros((_CHUNK, _CHUNK), tl.float32)
    query_squares, key_squares = tl.zeros((_CHUNK,), tl.float32), tl.zeros((_CHUNK,), tl.float32)
    for first in range(0, layer.KEY_SIZE, _SLICE):
        columns = first + tl.arange(0, _SLICE)[None, :]
        queries = _vectors(layer, layer.query, place, columns)
        keys = _vectors(layer, layer.key, place, columns)
        query_squares += tl.sum(queries * queries, 1)
        key_squares += tl.sum(keys * keys, 1)
        if layer.RATES > 1:
            g = _prepare_decays(prepared, layer, place, columns)
            overlap += tl.where(i == j, tl.sum(queries * keys, 1)[:, None], 0.0)
            for level in range(_LEVELS):
                # The decay from j to i is that from j to the block's middle, times that from there.
                same_half, is_later = (i ^ j) >> level == 0, (i >> level) % 2 == 1
                to_middle = _decays(same_half & (is_later == (j <= i)), g)
                near, joined = keys * to_middle, _joined(i, j, level)
                overlap += tl.where(joined, _product(queries * to_middle, tl.trans(near)), 0.0)
                links += tl.where(joined, _product(near, tl.trans(near)), 0.0)
        else:
            overlap += _product(queries, tl.trans(keys))
            links += _product(keys, tl.trans(keys))
    if layer.RATES == 1:
        g = _prepare_decays(prepared, layer, place, _all_rates(layer))
        between = tl.exp(tl.cumsum(tl.where(i > j, g, 0.0), 0))
        overlap, links = tl.where(i >= j, overlap * between, 0.0), links * between
    if layer.write is not None:
        key_scales = tl.rsqrt(key_squares + _EPSILON)
        overlap *= tl.rsqrt(query_squares + _EPSILON)[:, None] * key_scales[None, :]
        links *= key_scales[:, None] * key_scales[None, :]
    return overlap, links


@triton.jit(do_not_specialize=SEQUENCE_ARGUMENTS[1:])
def _prepare(
    prepared: Prepared, layer: Layer, starts: tl.tensor, seats: tl.tensor, sequences: tl.tensor
) -> None:
    """solve = inverse(1 + strength * links) * strength.T."""
    start, length, _, first, idle = find_tile(starts, seats, sequences, 1, _CHUNK, False)
    if idle:
        return
    head, order = tl.program_id(1).to(tl.int64), tl.arange(0, _CHUNK)
    tokens, present = start + first + order, first + order < length
    place, i, j = (tokens, head, present), order[:, None], order[None, :]
    overlap, links = _overlaps(prepared, layer, place)
    _write(prepared.overlap, place, j, _CHUNK, overlap)
    if layer.write is not None:
        # From the inverses of two blocks comes that of their join. A power series would be
        # shorter, but cancels badly when keys repeat.
        strength, inverse = _strength(layer, place), (i == j).to(tl.float32)
        for level in range(_LEVELS):
            corners = tl.where(_joined(i, j, level), strength * links, 0.0)
            inverse -= _product(_product(inverse, corners), inverse)
        _write(prepared.solve, place, j, _CHUNK, inverse * tl.trans(strength))


@triton.jit
def _one_token(
    layer: Layer, place: tl.tuple, matrix: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The next state, and the query @ that."""
    key = tl.trans(_normalised(layer, layer.key, place))
    matrix *= tl.trans(tl.exp(_log_decay(layer, place, _all_rates(layer))))
    if layer.write is not None:
        values -= tl.sum(key * matrix, 0)[None, :]
    matrix += key * (_strength(layer, place) * values)
    return matrix, tl.sum(tl.trans(_normalised(layer, layer.query, place)) * matrix, 0)[None, :]


@triton.jit
def _one_chunk(
    layer: Layer, place: tl.tuple, matrix: tl.tensor, values: tl.tensor, prepared: Prepared
) -> tuple[tl.tensor, tl.tensor]:
    """The next state, and each token's query @ the state at that token."""
    order, rates = tl.arange(0, _CHUNK)[None, :], _all_rates(layer)
    keys = _normalised(layer, layer.key, place)
    since = _read(prepared.since, place, rates, layer.RATES)
    if layer.write is None:
        updates = _strength(layer, place) * values
    else:
        solve = _read(prepared.solve, place, order, _CHUNK)
        updates = _product(solve, values - _recall(keys * since, matrix))
    result = _recall(_normalised(layer, layer.query, place) * since, matrix)
    result += _product(_read(prepared.overlap, place, order, _CHUNK), updates)
    # `since` only falls, so its least is `whole`.
    matrix *= tl.min(tl.where(place[2][:, None], since, 1.0), 0)[:, None]
    until = _read(prepared.until, place, rates, layer.RATES)
    return matrix + _product(tl.trans(keys * until), updates), result


@triton.jit(do_not_specialize=SEQUENCE_ARGUMENTS[:3])
def _advance(
    out: tl.tuple,
    prepared: Prepared,  # None in decode
    layer: Layer,
    state: Cache,
    positions: tl.tensor,
    starts: tl.tensor,
    seats: tl.tensor,
    DECODE: tl.constexpr,
) -> None:
    start, seat = tl.load(starts + tl.program_id(0)), tl.load(seats + tl.program_id(0))
    length = tl.load(starts + tl.program_id(0) + 1) - start
    if (seat < 0) | ((length == 1) != DECODE):
        return
    head, rows = tl.program_id(1).to(tl.int64), tl.arange(0, layer.ROWS)[:, None]
    columns = (tl.program_id(2) * layer.COLUMNS + tl.arange(0, layer.COLUMNS))[None, :]
    is_column = columns < layer.VALUE_SIZE
    kept = state_row(state, seat.to(tl.int64), head) + rows * layer.VALUE_SIZE + columns
    resumed_rows = tl.where(tl.load(positions + start) == 0, 0, layer.KEY_SIZE)
    matrix = tl.load(kept, (rows < resumed_rows) & is_column, 0.0)

    TOKENS: tl.constexpr = 1 if DECODE else _CHUNK
    for done in range(0, 1 if DECODE else length, TOKENS):
        steps = done + tl.arange(0, TOKENS)
        tokens, present = (start + steps).to(tl.int64), steps < length
        place = (tokens, head, present)
        values = _read(layer.value, place, columns, layer.VALUE_SIZE)
        if DECODE:
            matrix, result = _one_token(layer, place, matrix, values)
        else:
            matrix, result = _one_chunk(layer, place, matrix, values, prepared)
        if layer.write is None:
            result += tl.load(layer.skip + head) * values
        else:
            result *= layer.KEY_SIZE**-0.5
        _write(out, place, columns, layer.VALUE_SIZE, result)
    tl.debug_barrier()  # the compiler may give an element to one thread to load, another to store
    tl.store(kept, matrix, (rows < layer.KEY_SIZE) & is_column)

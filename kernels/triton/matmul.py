"""Matrix products in which a token's sum has one order, whatever the batch.

The weights are the left operand and the tokens the right. Tensor cores want 64 rows on the left
but only a few columns on the right, so one token and thousands get the same kind of instruction.
It is also the left operand that may come from registers, where a quantised one is widened: to the
very values that `Quantised.expand` and a cast to the model's dtype would give.
K is never split between programs, and every tile walks it in the same steps.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportOperatorIssue=false, reportGeneralTypeIssues=false

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from .device import ALL_REGISTERS, ELEMENTS, Device, padded, strided
from .formats import from_e2m1, from_e4m3, from_e8m0
from .weights import Packed, Part

_STEP_BYTES = 128  # of each widened weight row, per step along K
_BAND = tl.constexpr(8)  # token tiles that sweep the weights together, sharing them in L2
_SORTED = tl.constexpr(1024)  # choices at a time


class Tile(NamedTuple):
    outputs: int
    tokens: int
    warps: int
    stages: int  # steps whose loads are in flight, where shared memory allows


# Few tokens are bound by reading the weights, so their tiles keep many loads in flight.
_TENSOR_CORE_TILES = (Tile(64, 16, 4, 8), Tile(64, 64, 4, 6), Tile(128, 128, 8, 4))
# On GPUs that pass both factors through registers, widening leaves room for fewer sums.
_WIDENING_TILES = (Tile(64, 16, 4, 8), Tile(64, 32, 4, 6), Tile(128, 64, 8, 4))
_FLOAT32_TILES = (Tile(32, 16, 4, 4), Tile(64, 32, 8, 3))


class Matrix(NamedTuple):
    """A `Part`, as one argument."""

    codes: Any
    scales: Any
    row_scales: Any
    bias: Any
    rows: Any
    code_count: Any  # in a row
    scale_count: Any
    FORMAT: Any
    GROUP: Any  # columns for each scale, or 0 if a row has only one
    SPAN: Any  # divides both a group and a step


class Work(NamedTuple):
    """Which tokens each member of a stack multiplies: all of them, unless they are `listed`."""

    tokens: int
    members: int
    chosen: int  # by each token
    listed: tuple[Tensor, Tensor] | None = None  # as `_sort_choices` writes them

    def tiles(self, tile: Tile) -> int:
        """The most tiles of tokens that there can be."""
        every, pairs = self.members * -(-self.tokens // tile.tokens), self.tokens * self.chosen
        if self.listed is None:
            return every
        return min(every, pairs, (pairs + self.members * (tile.tokens - 1)) // tile.tokens)


def matmul(device: Device, out: Tensor, x: Tensor, weight: Packed, add: bool) -> None:
    """The product with a stack of one."""
    _multiply(device, out, x, weight, Work(len(x), 1, 1), add)


def grouped_matmul(
    device: Device, out: Tensor, x: Tensor, runs: tuple[Packed, ...], choices: Tensor | None
) -> None:
    (tokens, chosen, _), first = out.shape, 0
    for run in runs:
        members = len(run[0].codes)
        if choices is None:
            own = slice(first, first + members)
            _multiply(device, out[:, own], x[:, own], run, Work(tokens, members, members), False)
        else:
            # A token chooses a member at most once, so no list is longer than `tokens`.
            counts = device.scratch("counts", torch.int32, members)
            listed = counts, device.scratch("lists", torch.int32, members, tokens)
            device.launch(_sort_choices, (members,), *listed, choices, tokens, first, CHOSEN=chosen)
            _multiply(device, out, x, run, Work(tokens, members, chosen, listed), False)
        first += members


def _multiply(
    device: Device, out: Tensor, x: Tensor, weight: Packed, work: Work, add: bool
) -> None:
    """out and x are [T, C, ...], or [T, ...] for one member."""
    counts = [part.codes.shape[1] for part in weight]
    assert len(x) == len(out) and out.shape[-1] == sum(counts)
    for part, target in zip(weight, out.split(counts, -1) if weight[1:] else [out], strict=True):
        step, outputs = _STEP_BYTES // part.dtype.itemsize, target.shape[-1]
        tiles = _tiles(device, part)
        chosen = _choose(tiles, work, outputs, device.processors)
        kinds = part.format, part.group, part.codes.shape, part.bias is None, work.listed is None
        layouts = x.dtype, x.stride(), out.dtype, out.stride(), target.storage_offset() % 8
        matrix = _matrix(part, x.shape[-1], step)
        for tile in tiles if device.first_use(matmul, *kinds, *layouts, add) else (chosen,):
            stage_bytes = tile.outputs * _STEP_BYTES + tile.tokens * step * x.element_size()
            device.launch(
                _matmul,
                (work.tiles(tile) * -(-outputs // tile.outputs) if tile is chosen else 0,),
                *(strided(target), strided(x), matrix, work.listed),
                *(work.tokens, work.tiles(tile), x.shape[-1]),
                ADD=add,
                LISTS=work.listed and (work.members, padded(work.members), work.chosen),
                ELEMENT=ELEMENTS[part.dtype],
                OUTPUTS=tile.outputs,
                TOKENS=tile.tokens,
                STEP=step,
                num_warps=tile.warps,
                num_stages=min(tile.stages, device.shared_memory // stage_bytes),
                maxnreg=ALL_REGISTERS,
            )


def _matrix(part: Part, inputs: int, step: int) -> Matrix:
    _, rows, codes = part.codes.shape
    assert inputs == (2 * codes if part.format.endswith("fp4") else codes)
    scales = None if part.scales is None else part.scales.shape[2]
    group = 0 if scales == 1 else part.group
    return Matrix(
        *(part.codes, part.scales, part.row_scales, part.bias, rows, codes, scales),
        *map(tl.constexpr, (part.format, group, math.gcd(group, step))),
    )


def _tiles(device: Device, part: Part) -> tuple[Tile, ...]:
    if part.dtype == torch.float32:
        return _FLOAT32_TILES
    return _TENSOR_CORE_TILES if device.roomy or part.format == "plain" else _WIDENING_TILES


def _choose(tiles: tuple[Tile, ...], work: Work, outputs: int, processors: int) -> Tile:
    """The smallest tile that holds a member's tokens, unless it would leave half the GPU idle."""
    chosen, tokens = tiles[0], work.tokens * work.chosen / work.members
    for larger in tiles[1:]:
        programs = work.tiles(larger) * -(-outputs // larger.outputs)
        if tokens > chosen.tokens and 2 * programs >= processors:
            chosen = larger
    return chosen


@triton.jit(do_not_specialize=["choices", "tokens", "first"])
def _sort_choices(
    counts: tl.tensor,
    lists: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    CHOSEN: tl.constexpr,
) -> None:
    """A program lists where in `choices` its member is, so no two programs write to one place."""
    own, count = lists + tl.program_id(0).to(tl.int64) * tokens, 0
    for base in range(0, tokens * CHOSEN, _SORTED):
        pairs = base + tl.arange(0, _SORTED)
        found = tl.load(choices + pairs, pairs < tokens * CHOSEN, -1) == first + tl.program_id(0)
        places = count + tl.cumsum(found.to(tl.int32), 0) - 1
        tl.store(own + places, pairs, found & (places < tokens))
        count += tl.sum(found.to(tl.int32))
    tl.store(counts + tl.program_id(0), tl.minimum(count, tokens))


@triton.jit
def _find_tokens(
    tile: tl.tensor,
    listed: tl.tuple | None,
    token_count: tl.tensor,
    LISTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's member; its tokens, which of their choices that is, and how many of them exist."""
    lanes = tl.arange(0, TOKENS)
    if listed is None:
        each = tl.cdiv(token_count, TOKENS)
        member, first = (tile // each).to(tl.int64), tile % each * TOKENS
        count, tokens, choices = token_count - first, first + lanes, member
    else:
        members = tl.arange(0, LISTS[1])
        counts = tl.load(listed[0] + members, members < LISTS[0], 0)
        tiles = (counts + TOKENS - 1) // TOKENS
        earlier = tl.cumsum(tiles, 0) <= tile
        member = tl.sum(earlier.to(tl.int32)).to(tl.int64)
        first = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TOKENS
        count = tl.load(listed[0] + member, member < LISTS[0], 0) - first
        pairs = tl.load(listed[1] + member * token_count + first + lanes, lanes < count, 0)
        tokens, choices = pairs // LISTS[2], (pairs % LISTS[2]).to(tl.int64)
    return member, tokens.to(tl.int64), choices, count


@triton.jit
def _token_rows(x: tl.tuple, tokens: tl.tensor, choices: tl.tensor) -> tl.tensor:
    rows = x[0] + tokens * x[1]
    if len(x) == 3:
        rows += choices * x[2]
    return rows[None, :]


@triton.jit
def _weights(
    matrix: Matrix, rows: tl.tensor, is_row: tl.tensor, step: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """[n, STEP] of rows [n, 1], and zeros beyond their end."""
    CODES: tl.constexpr = (
        STEP // 2 if matrix.FORMAT == "mxfp4" or matrix.FORMAT == "nvfp4" else STEP
    )
    columns = step * CODES + tl.arange(0, CODES)[None, :]
    inside = is_row & (columns < matrix.code_count)
    values = tl.load(matrix.codes + rows * matrix.code_count + columns, inside, 0)
    if matrix.FORMAT != "plain":
        groups = tl.zeros((1, 1), tl.int32)
        if matrix.GROUP > 0:
            spans = step * (STEP // matrix.SPAN) + tl.arange(0, STEP // matrix.SPAN)[None, :]
            groups = spans // (matrix.GROUP // matrix.SPAN)
        is_group = is_row & (groups < matrix.scale_count)
        scales = tl.load(matrix.scales + rows * matrix.scale_count + groups, is_group, 0)
        if matrix.FORMAT == "fp8":
            values = from_e4m3(values)
        else:
            values = from_e2m1(values)
            scales = from_e8m0(scales) if matrix.FORMAT == "mxfp4" else from_e4m3(scales)
        if matrix.row_scales is not None:
            scales *= tl.load(matrix.row_scales + rows, is_row, 0.0)
        spread = tl.broadcast_to(scales[:, :, None], scales.shape[0], scales.shape[1], matrix.SPAN)
        values *= tl.reshape(spread, values.shape)
    return values


@triton.jit(do_not_specialize=["token_count", "tile_count"])
def _matmul(
    out: tl.tuple,
    x: tl.tuple,
    matrix: Matrix,
    listed: tl.tuple | None,
    token_count: tl.tensor,
    tile_count: tl.tensor,
    input_count: tl.tensor,
    ADD: tl.constexpr,
    LISTS: tl.constexpr,  # how many there are, the same padded, and a token's choices
    ELEMENT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    band_tiles = _BAND * tl.cdiv(matrix.rows, OUTPUTS)
    band, place = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tile_count - band * _BAND, _BAND)
    tile = band * _BAND + place % height
    member, tokens, choices, count = _find_tokens(tile, listed, token_count, LISTS, TOKENS)
    if count <= 0:
        return
    outputs = (place // height * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    is_token, is_output = tl.arange(0, TOKENS)[None, :] < count, outputs < matrix.rows

    rows, right = member * matrix.rows + outputs, _token_rows(x, tokens, choices)
    sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for step in range(0, tl.cdiv(input_count, STEP)):
        inputs = step * STEP + tl.arange(0, STEP)[:, None]
        weights = _weights(matrix, rows, is_output, step, STEP).to(ELEMENT)
        values = tl.load(right + inputs, is_token & (inputs < input_count), 0.0)
        sums = tl.dot(weights, values.to(ELEMENT), sums, input_precision="ieee")

    if matrix.bias is not None:
        sums += tl.load(matrix.bias + rows, is_output, 0.0).to(tl.float32)
    target = _token_rows(out, tokens, choices) + outputs
    if ADD:
        sums += tl.load(target, is_output & is_token, 0.0).to(tl.float32)
    tl.store(target, sums, is_output & is_token)

"""Products of fp8 weights and fp8 activations on tensor cores, dense or grouped by expert.

Activations are quantised with one scale for each token and each 128 columns. The tensor cores sum
those 128 products, and both scales are applied as that sum is added to a float32 accumulator.
As in triton/matmul.py, the weights are the left operand, and a plain weight is a stack of one.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportOperatorIssue=false, reportGeneralTypeIssues=false

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..triton.assignment import Assignment, TokenLists, find_tokens
from ..triton.device import MAX_REGISTERS, TritonDevice, ceil_div, with_strides
from ..triton.formats import quantise
from ..triton.matmul import MatmulTile, choose_tile
from ..triton.weights import WeightPart

GROUP_SIZE = 128
_GROUP_SIZE = tl.constexpr(GROUP_SIZE)
_QUANTISED_ROWS = tl.constexpr(16)  # by one program
_BAND_TILES = tl.constexpr(8)  # token tiles that sweep the weights together, to share them in L2

_SMALL_TILES = (
    MatmulTile(outputs=64, tokens=16, warps=4, stages=8),
    MatmulTile(outputs=64, tokens=64, warps=4, stages=4),
)
_TILES = (*_SMALL_TILES, MatmulTile(outputs=128, tokens=128, warps=8, stages=4))
# Without Hopper's shared memory, both operands pass through registers.
_REGISTER_TILES = (*_SMALL_TILES, MatmulTile(outputs=128, tokens=64, warps=8, stages=3))


def can_multiply_in_fp8(part: WeightPart) -> bool:
    """Return whether a weight is fp8, with one scale for each 128 columns of a row or for more."""
    if part.format != "fp8" or part.dtype.itemsize != 2:
        return False
    return part.codes.shape[2] % GROUP_SIZE == 0 and part.group_size % GROUP_SIZE == 0


def quantise_activations(device: TritonDevice, x: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """Quantise x[T, C, K] into scratch memory, as codes [num_rows, K] and scales [K / 128, rows].

    The rows after the first T * C are zeros.
    """
    num_tokens, rows_per_token, num_inputs = x.shape
    num_groups = num_inputs // GROUP_SIZE
    codes = device.scratch("fp8 codes", torch.uint8, num_rows, num_inputs)
    scales = device.scratch("fp8 scales", torch.float32, num_groups, num_rows)
    device.launch(
        _quantise_groups,
        (ceil_div(num_rows, _QUANTISED_ROWS.value), num_groups),
        codes=codes,
        scales=scales,
        x=with_strides(x),
        num_tokens=num_tokens,
        num_rows=num_rows,
        ROWS_PER_TOKEN=rows_per_token,
        NUM_INPUTS=num_inputs,
    )
    return codes.view(torch.float8_e4m3fn), scales


def multiply(
    device: TritonDevice,
    out: Tensor,
    x: Tensor,
    part: WeightPart,
    assignment: Assignment,
    add: bool,
) -> None:
    """Multiply x[T, C, K] by one part of a weight or a stack. For a dense weight, C is 1."""
    if x.stride(1) == 0:
        x = x[:, :1]  # All of a token's experts have the same input.
    num_tokens, rows_per_token, num_inputs = x.shape
    num_outputs = out.shape[2]
    tiles = _TILES if device.has_large_shared_memory else _REGISTER_TILES
    chosen = choose_tile(tiles, assignment, num_outputs, device.num_sms)
    num_rows = ceil_div(num_tokens * rows_per_token, chosen.tokens) * chosen.tokens
    codes, scales = quantise_activations(device, x, num_rows)
    # On first use, the other tiles are compiled too, by launching them with an empty grid.
    weight_key = (part.codes.shape, part.group_size, part.bias is None)
    layout_key = (rows_per_token, out.dtype, out.stride(), out.storage_offset() % 8)
    for tile in tiles if device.is_first_use(multiply, weight_key, layout_key, add) else (chosen,):
        num_token_tiles = assignment.max_token_tiles(tile.tokens)
        num_programs = num_token_tiles * ceil_div(num_outputs, tile.outputs)
        device.launch(
            _fp8_matmul,
            (num_programs if tile is chosen else 0,),
            out=with_strides(out),
            x_codes=codes,
            x_scales=scales,
            weight_codes=part.codes.view(torch.float8_e4m3fn),
            weight_scales=part.scales,
            bias=part.bias,
            token_lists=assignment.token_lists,
            num_tokens=num_tokens,
            num_token_tiles=num_token_tiles,
            num_x_rows=num_rows,
            num_outputs=num_outputs,
            ADD=add,
            NUM_EXPERTS=assignment.num_experts,
            NUM_INPUTS=num_inputs,
            ROWS_PER_TOKEN=rows_per_token,
            WEIGHT_GROUP_SIZE=part.group_size,
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK_TOKENS=tile.tokens,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=MAX_REGISTERS,
        )


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
def _quantise_groups(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tuple,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
) -> None:
    group = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0).to(tl.int64) * _QUANTISED_ROWS + tl.arange(0, _QUANTISED_ROWS)[:, None]
    columns = group * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)[None, :]
    tokens = rows // ROWS_PER_TOKEN
    source = x[0] + tokens * x[1] + rows % ROWS_PER_TOKEN * x[2] + columns
    row_codes, row_scales = quantise(tl.load(source, tokens < num_tokens, 0.0).to(tl.float32))
    tl.store(codes + rows * NUM_INPUTS + columns, row_codes, rows < num_rows)
    tl.store(scales + group * num_rows + rows, row_scales, rows < num_rows)


@triton.jit(do_not_specialize=["num_tokens", "num_token_tiles"])
def _fp8_matmul(
    out: tl.tuple,
    x_codes: tl.tensor,
    x_scales: tl.tensor,
    weight_codes: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor | None,
    token_lists: TokenLists | None,
    num_tokens: tl.tensor,
    num_token_tiles: tl.tensor,
    num_x_rows: tl.tensor,  # a multiple of BLOCK_TOKENS
    num_outputs: tl.tensor,
    ADD: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr,  # of `x_codes`
    WEIGHT_GROUP_SIZE: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    programs_per_band = _BAND_TILES * tl.cdiv(num_outputs, BLOCK_OUTPUTS)
    band = tl.program_id(0) // programs_per_band
    index_in_band = tl.program_id(0) % programs_per_band
    band_tiles = tl.minimum(num_token_tiles - band * _BAND_TILES, _BAND_TILES)
    token_tile = band * _BAND_TILES + index_in_band % band_tiles
    expert, tokens, slots, token_mask, is_idle = find_tokens(
        token_tile, token_lists, num_tokens, NUM_EXPERTS, BLOCK_TOKENS
    )
    if is_idle:
        return
    outputs = index_in_band // band_tiles * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)

    # Rows that do not exist read one that does, so that the loop needs no masks.
    weight_rows = expert * num_outputs + tl.minimum(outputs, num_outputs - 1)
    if token_lists is None:
        x_rows = tokens  # These are consecutive, so their scales need only one address.
    else:
        x_rows = tl.where(token_mask, tokens * ROWS_PER_TOKEN + slots % ROWS_PER_TOKEN, 0)
    columns = tl.arange(0, _GROUP_SIZE)
    weight_ptrs = weight_codes + weight_rows[:, None] * NUM_INPUTS + columns[None, :]
    x_ptrs = x_codes + x_rows[None, :] * NUM_INPUTS + columns[:, None]
    SCALES_PER_ROW: tl.constexpr = (NUM_INPUTS + WEIGHT_GROUP_SIZE - 1) // WEIGHT_GROUP_SIZE
    weight_scale_ptrs = weight_scales + weight_rows * SCALES_PER_ROW
    acc = tl.zeros((BLOCK_OUTPUTS, BLOCK_TOKENS), tl.float32)
    for group in range(NUM_INPUTS // _GROUP_SIZE):
        first = group * _GROUP_SIZE
        weight_scale = tl.load(weight_scale_ptrs + first // WEIGHT_GROUP_SIZE)
        x_scale = tl.load(x_scales + group * num_x_rows + x_rows)
        sums = tl.dot(tl.load(weight_ptrs + first), tl.load(x_ptrs + first))
        acc = tl.fma(sums, weight_scale[:, None] * x_scale[None, :], acc)

    if bias is not None:
        acc += tl.load(bias + weight_rows).to(tl.float32)[:, None]
    target = (out[0] + tokens * out[1] + slots * out[2])[None, :] + outputs[:, None]
    mask = (outputs < num_outputs)[:, None] & token_mask[None, :]
    if ADD:
        acc += tl.load(target, mask, 0.0).to(tl.float32)
    tl.store(target, acc, mask)

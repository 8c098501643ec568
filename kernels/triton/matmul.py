"""Batch-invariant matrix products: a token's sum has one order, whatever else is in the batch.

The weights are the left operand and the tokens the right. Tensor cores need 64 rows on the left
but only a few columns on the right, so one token and thousands get the same kind of instruction.
The left operand may also come from registers, which is where a quantised weight is dequantised, to
exactly the values that `Quantised.dequantise` and a cast to the model's dtype would give.
K is never split between programs, and every tile walks it in the same steps.

One kernel serves plain and grouped products. A plain weight is a stack of one expert.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportOperatorIssue=false, reportGeneralTypeIssues=false
# pyright: reportAssignmentType=false, reportAttributeAccessIssue=false

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..quantised import SYMMETRIC_ZERO
from .assignment import Assignment, TokenLists, find_tokens, sort_tokens
from .device import (
    MAX_REGISTERS,
    TRITON_DTYPES,
    TritonDevice,
    ceil_div,
    with_strides,
)
from .formats import from_e2m1, from_e4m3, from_e8m0, place_int4
from .weights import WeightPart, WeightParts

_BLOCK_K_BYTES = 128  # of each dequantised weight row, per step along K
_SYMMETRIC_ZERO = tl.constexpr(SYMMETRIC_ZERO)
_BAND_TILES = tl.constexpr(8)  # token tiles that sweep the weights together, to share them in L2


class MatmulTile(NamedTuple):
    """The part of a product that one program computes, and how it is compiled."""

    outputs: int
    tokens: int
    warps: int
    stages: int  # steps whose loads are in flight, if shared memory allows


# Each list goes from small to large. With few tokens, reading the weights is the bottleneck, so
# the small tiles keep many loads in flight.
_TENSOR_CORE_TILES = (
    MatmulTile(outputs=64, tokens=16, warps=4, stages=8),
    MatmulTile(outputs=64, tokens=64, warps=4, stages=6),
    MatmulTile(outputs=128, tokens=128, warps=8, stages=4),
)
# A weight is decoded again for each tile of tokens, which at four bits outlasts the product.
_FOUR_BIT_TILES = (*_TENSOR_CORE_TILES, MatmulTile(outputs=128, tokens=256, warps=8, stages=4))
# On GPUs that pass both operands through registers, dequantising leaves room for fewer sums.
_DEQUANTISING_TILES = (
    MatmulTile(outputs=64, tokens=16, warps=4, stages=8),
    MatmulTile(outputs=64, tokens=32, warps=4, stages=6),
    MatmulTile(outputs=128, tokens=64, warps=8, stages=4),
)
_FLOAT32_TILES = (
    MatmulTile(outputs=32, tokens=16, warps=4, stages=4),
    MatmulTile(outputs=64, tokens=32, warps=8, stages=3),
)


class WeightArgs(NamedTuple):
    """A `WeightPart` as one kernel argument."""

    codes: Any
    scales: Any
    row_scales: Any
    bias: Any
    zero_points: Any
    column_order: Any
    num_rows: Any
    codes_per_row: Any
    scales_per_row: Any
    FORMAT: Any
    GROUP_SIZE: Any  # columns for each scale, or 0 if a row has only one scale
    RUN_LEN: Any  # divides both GROUP_SIZE and BLOCK_K, so a run of columns has one scale

    @staticmethod
    def of(part: WeightPart, num_inputs: int, block_k: int) -> WeightArgs:
        _, num_rows, codes_per_row = part.codes.shape
        num_columns = 2 * codes_per_row if part.is_four_bit else codes_per_row
        assert num_inputs == num_columns or part.column_order is not None
        scales_per_row = None if part.scales is None else part.scales.shape[2]
        group_size = 0 if scales_per_row == 1 else part.group_size
        return WeightArgs(
            codes=part.codes,
            scales=part.scales,
            row_scales=part.row_scales,
            bias=part.bias,
            zero_points=part.zero_points,
            column_order=part.column_order,
            num_rows=num_rows,
            codes_per_row=codes_per_row,
            scales_per_row=scales_per_row,
            FORMAT=tl.constexpr(part.format),
            GROUP_SIZE=tl.constexpr(group_size),
            RUN_LEN=tl.constexpr(math.gcd(group_size, block_k)),
        )


def matmul(device: TritonDevice, out: Tensor, x: Tensor, weight: WeightParts, add: bool) -> None:
    multiply(device, out, x, weight, Assignment(len(x), num_experts=1, top_k=1), add=add)


def grouped_matmul(
    device: TritonDevice,
    out: Tensor,
    x: Tensor,
    runs: tuple[WeightParts, ...],
    topk_ids: Tensor | None,
    local_share: float,
    token_lists: TokenLists | None = None,
    multiply_run: Callable[..., None] | None = None,
) -> None:
    """Multiply by a stack, whose `runs` each hold consecutive experts that are stored alike.

    `multiply_run` takes the place of `multiply`, if another kernel is to compute the products.
    """
    multiply_run = multiply_run or multiply
    run_lens = [len(run[0].codes) for run in runs]
    if topk_ids is not None and token_lists is None:
        token_lists = sort_tokens(device, topk_ids, sum(run_lens))
    first_expert = 0
    for run, num_experts in zip(runs, run_lens, strict=True):
        if token_lists is None:
            experts = slice(first_expert, first_expert + num_experts)
            assignment = Assignment(len(x), num_experts, top_k=num_experts)
            multiply_run(device, out[:, experts], x[:, experts], run, assignment, add=False)
        else:
            assignment = Assignment(
                num_tokens=len(x),
                num_experts=num_experts,
                top_k=out.shape[1],
                token_lists=token_lists._replace(FIRST_EXPERT=tl.constexpr(first_expert)),
                local_share=local_share * num_experts / sum(run_lens),
            )
            multiply_run(device, out, x, run, assignment, add=False)
        first_expert += num_experts


def multiply(
    device: TritonDevice,
    out: Tensor,
    x: Tensor,
    weight: WeightParts,
    assignment: Assignment,
    add: bool,
) -> None:
    """Launch once for each part of `weight`. out and x are [T, C, ...], or [T, ...] if C is 1."""
    row_counts = [part.codes.shape[1] for part in weight]
    assert len(x) == len(out) and out.shape[-1] == sum(row_counts)
    targets = out.split(row_counts, -1) if len(weight) > 1 else [out]
    is_routed = assignment.token_lists is not None
    for part, target in zip(weight, targets, strict=True):
        block_k = _BLOCK_K_BYTES // part.dtype.itemsize
        num_outputs = target.shape[-1]
        tiles = _candidate_tiles(device, part)
        chosen = choose_tile(tiles, assignment, num_outputs, device.num_sms)
        weight_args = WeightArgs.of(part, x.shape[-1], block_k)
        tensor_dtypes = tuple(getattr(field, "dtype", None) for field in part)
        # On first use, the other tiles are compiled too, by launching them with an empty grid.
        weight_key = (part.format, part.group_size, part.codes.shape, tensor_dtypes)
        layout_key = (x.dtype, x.stride(), out.dtype, out.stride(), target.storage_offset() % 8)
        is_first_use = device.is_first_use(matmul, weight_key, layout_key, is_routed, add)
        for tile in tiles if is_first_use else (chosen,):
            stage_bytes = tile.outputs * _BLOCK_K_BYTES + tile.tokens * block_k * x.element_size()
            device.launch(
                _matmul,
                (_count_programs(assignment, tile, num_outputs) if tile is chosen else 0,),
                out=with_strides(target),
                x=with_strides(x),
                weight=weight_args,
                token_lists=assignment.token_lists,
                num_tokens=assignment.num_tokens,
                num_token_tiles=assignment.max_token_tiles(tile.tokens),
                num_inputs=x.shape[-1] if part.column_order is None else part.column_order.shape[1],
                ADD=add,
                NUM_EXPERTS=assignment.num_experts if is_routed else 0,
                DTYPE=TRITON_DTYPES[part.dtype],
                BLOCK_OUTPUTS=tile.outputs,
                BLOCK_TOKENS=tile.tokens,
                BLOCK_K=block_k,
                num_warps=tile.warps,
                num_stages=min(tile.stages, device.max_shared_memory // stage_bytes),
                maxnreg=MAX_REGISTERS,
            )


def _count_programs(assignment: Assignment, tile: MatmulTile, num_outputs: int) -> int:
    return assignment.max_token_tiles(tile.tokens) * ceil_div(num_outputs, tile.outputs)


def _candidate_tiles(device: TritonDevice, part: WeightPart) -> tuple[MatmulTile, ...]:
    if part.dtype == torch.float32:
        return _FLOAT32_TILES
    if device.is_hopper and part.is_four_bit and part.column_order is None:
        return _FOUR_BIT_TILES
    if device.has_large_shared_memory or part.format == "plain":
        return _TENSOR_CORE_TILES
    return _DEQUANTISING_TILES


def choose_tile(
    tiles: tuple[MatmulTile, ...], assignment: Assignment, num_outputs: int, num_sms: int
) -> MatmulTile:
    """Return the smallest tile that holds an expert's tokens, unless it idles half the GPU."""
    num_pairs = assignment.num_tokens * assignment.top_k * assignment.local_share
    tokens_per_expert = num_pairs / assignment.num_experts
    chosen = tiles[0]
    for larger in tiles[1:]:
        num_programs = _count_programs(assignment, larger, num_outputs)
        if tokens_per_expert > chosen.tokens and 2 * num_programs >= num_sms:
            chosen = larger
    return chosen


@triton.jit
def _token_ptrs(x: tl.tuple, tokens: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Return pointers [1, n] to the tokens' rows of x, which is [T, C, ...] or [T, ...]."""
    ptrs = x[0] + tokens * x[1]
    if len(x) == 3:
        ptrs += slots * x[2]
    return ptrs[None, :]


@triton.jit
def _repeat(per_run: tl.tensor, RUN_LEN: tl.constexpr) -> tl.tensor:
    """Repeat each column of [n, m] for a run of columns."""
    repeated = tl.broadcast_to(per_run[:, :, None], per_run.shape[0], per_run.shape[1], RUN_LEN)
    return tl.reshape(repeated, per_run.shape[0], per_run.shape[1] * RUN_LEN)


@triton.jit
def _subtract_zero_points(
    weight: WeightArgs,
    codes: tl.tensor,
    group_offsets: tl.tensor,
    group_mask: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Decode int4 codes, less their zero points, to exact 16-bit floats."""
    IS_BFLOAT16: tl.constexpr = tl.bfloat16 == DTYPE and weight.scales.dtype.element_ty == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if IS_BFLOAT16 else tl.float16
    EXCESS: tl.constexpr = 2**HALF.fp_mantissa_width
    placed = place_int4(codes, HALF)
    if weight.zero_points is None:
        values = placed - tl.full((), EXCESS + _SYMMETRIC_ZERO, HALF)
    else:
        zero_points = tl.load(weight.zero_points + group_offsets, group_mask, 0)
        values = placed - _repeat((zero_points.to(tl.float32) + EXCESS).to(HALF), weight.RUN_LEN)
    return values


@triton.jit
def _load_weights(
    weight: WeightArgs,
    rows: tl.tensor,
    row_mask: tl.tensor,
    step: tl.tensor,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load and dequantise [n, BLOCK_K] of rows [n, 1]. Columns beyond their end are finite."""
    IS_FOUR_BIT: tl.constexpr = weight.FORMAT != "plain" and weight.FORMAT != "fp8"
    BLOCK_CODES: tl.constexpr = BLOCK_K // 2 if IS_FOUR_BIT else BLOCK_K
    columns = step * BLOCK_CODES + tl.arange(0, BLOCK_CODES)[None, :]
    mask = row_mask & (columns < weight.codes_per_row)
    values = tl.load(weight.codes + rows * weight.codes_per_row + columns, mask, 0)
    if weight.FORMAT != "plain":
        groups = tl.zeros((1, 1), tl.int32)
        if weight.GROUP_SIZE > 0:
            BLOCK_RUNS: tl.constexpr = BLOCK_K // weight.RUN_LEN
            runs = step * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[None, :]
            groups = runs // (weight.GROUP_SIZE // weight.RUN_LEN)
        group_mask = row_mask & (groups < weight.scales_per_row)
        group_offsets = rows * weight.scales_per_row + groups
        scales = tl.load(weight.scales + group_offsets, group_mask, 0)
        if weight.FORMAT == "fp8":
            values = from_e4m3(values)
        elif weight.FORMAT == "int4":
            values = _subtract_zero_points(weight, values, group_offsets, group_mask, DTYPE)
            # In the model's dtype, a product of two exact numbers is rounded once either way.
            if scales.dtype != DTYPE:
                scales = scales.to(tl.float32)
            values = values.to(scales.dtype)
        elif weight.FORMAT == "mxfp4" and DTYPE.primitive_bitwidth == 16:
            # A scale is a power of two, so 16 bits are exact, and a GPU multiplies two at a time.
            # Only float16 cannot hold every scale. Below 2**-24, it gives weights of zero.
            values = from_e2m1(values, DTYPE)
            scales = from_e8m0(scales).to(DTYPE)
        else:
            values = from_e2m1(values, tl.float16).to(tl.float32)
            scales = from_e8m0(scales) if weight.FORMAT == "mxfp4" else from_e4m3(scales)
        if weight.row_scales is not None:
            scales *= tl.load(weight.row_scales + rows, row_mask, 0.0)
        values *= _repeat(scales, weight.RUN_LEN)
    return values


@triton.jit(do_not_specialize=["num_tokens", "num_token_tiles"])
def _matmul(
    out: tl.tuple,
    x: tl.tuple,
    weight: WeightArgs,
    token_lists: TokenLists | None,
    num_tokens: tl.tensor,
    num_token_tiles: tl.tensor,
    num_inputs: tl.tensor,
    ADD: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,  # 0 without `token_lists`
    DTYPE: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    programs_per_band = _BAND_TILES * tl.cdiv(weight.num_rows, BLOCK_OUTPUTS)
    band = tl.program_id(0) // programs_per_band
    index_in_band = tl.program_id(0) % programs_per_band
    band_tiles = tl.minimum(num_token_tiles - band * _BAND_TILES, _BAND_TILES)
    token_tile = band * _BAND_TILES + index_in_band % band_tiles
    expert, tokens, slots, token_mask, is_idle = find_tokens(
        token_tile, token_lists, num_tokens, NUM_EXPERTS, BLOCK_TOKENS
    )
    if is_idle:
        return
    output_tile = index_in_band // band_tiles
    outputs = (output_tile * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[:, None]
    token_mask = token_mask[None, :]
    output_mask = outputs < weight.num_rows

    rows = expert * weight.num_rows + outputs
    x_ptrs = _token_ptrs(x, tokens, slots)
    acc = tl.zeros((BLOCK_OUTPUTS, BLOCK_TOKENS), tl.float32)
    for step in range(0, tl.cdiv(num_inputs, BLOCK_K)):
        inputs = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        weights = _load_weights(weight, rows, output_mask, step, BLOCK_K, DTYPE).to(DTYPE)
        input_mask = inputs < num_inputs
        if weight.column_order is not None:
            inputs = tl.load(weight.column_order + expert * num_inputs + inputs, input_mask, -1)
            input_mask = inputs >= 0
        values = tl.load(x_ptrs + inputs, token_mask & input_mask, 0.0)
        acc = tl.dot(weights, values.to(DTYPE), acc, input_precision="ieee")

    if weight.bias is not None:
        acc += tl.load(weight.bias + rows, output_mask, 0.0).to(tl.float32)
    target = _token_ptrs(out, tokens, slots) + outputs
    if ADD:
        acc += tl.load(target, output_mask & token_mask, 0.0).to(tl.float32)
    tl.store(target, acc, output_mask & token_mask)

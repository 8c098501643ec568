"""Convert a checkpoint's codes and scales to `Quantised`, the one form that back ends accept."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.quantised import GROUP_MULTIPLE, Quantised
from ..spec.weight_map import WeightSlice
from .int4_read import read_int4
from .quant_layout import QuantLayout, QuantTensor

_E8M0_BIAS = 127


def read_quantised(
    part: WeightSlice, layout: QuantLayout, read: Callable[[WeightSlice], Tensor]
) -> Quantised | Tensor:
    """Copy a slice of a quantised matrix.

    The slice is dequantised to float32 only if `Quantised` cannot represent it.
    """
    if layout.format.kind == "int4":
        return read_int4(part, layout, read)
    selection = layout.widen(part)
    rows = selection[layout.output_axis]
    columns = selection[layout.input_axis]
    assert isinstance(rows, range) and isinstance(columns, range)

    def read_rows(tensor: QuantTensor) -> Tensor:
        values = read(tensor.slice_for(selection))
        return _copy_per_row(values, tensor, layout.output_axis, rows)

    codes = read_rows(layout.codes)
    scales = read_rows(layout.scales)
    group_size = layout.format.block[1]
    if layout.format.kind == "fp8":
        scales, group_size = _regroup_fp8(scales, layout.block_sizes[layout.input_axis], columns)
    row_scales = None
    if layout.global_scale:
        row_scales = read_rows(layout.global_scale).flatten().float()
        if layout.global_scale_divides:
            row_scales = 1 / row_scales
    matrix = Quantised(
        format=layout.format.kind,
        codes=codes,
        scales=scales,
        group_size=group_size,
        row_scales=row_scales,
    )

    wanted = part.selection[layout.input_axis]
    assert isinstance(wanted, range)
    needs_transpose = part.transposed != (layout.input_axis < layout.output_axis)
    has_valid_groups = group_size % GROUP_MULTIPLE == 0 or group_size == len(columns)
    if wanted == columns and has_valid_groups and not needs_transpose:
        return matrix
    start = wanted.start - columns.start
    values = matrix.dequantise()[:, start :: wanted.step][:, : len(wanted)]
    return values.T if needs_transpose else values


def _copy_per_row(values: Tensor, tensor: QuantTensor, output_axis: int, rows: range) -> Tensor:
    """Copy a slice of `tensor` to [len(rows), -1], repeating what several rows share."""
    for position, axis in enumerate(tensor.axes):
        if axis and axis.weight_axis == output_axis:
            index = _block_indices(rows, axis.block_size).to(values.device)
            return values.movedim(position, 0).index_select(0, index).view(len(rows), -1)
    return values.reshape(1, -1).repeat(len(rows), 1)


def _regroup_fp8(scales: Tensor, block_size: int, columns: range) -> tuple[Tensor, int]:
    """Return float32 scales and their group size, for columns that may begin inside a block.

    In that case the groups are smaller than the blocks, and scales are repeated.
    """
    is_exponent = scales.dtype == torch.uint8
    scales = torch.exp2(scales.float() - _E8M0_BIAS) if is_exponent else scales.float()
    if scales.shape[1] == 1:
        return scales, len(columns)
    group_size = math.gcd(block_size, columns.start)
    index = _block_indices(columns[::group_size], block_size).to(scales.device)
    return scales.index_select(1, index), group_size


def _block_indices(indices: range, block_size: int) -> Tensor:
    """Return the block that each index is in, counting from the first index's block."""
    blocks = torch.arange(indices.start, indices.stop, indices.step) // block_size
    return blocks - indices.start // block_size

"""Convert the 4-bit integers of AWQ, GPTQ and compressed-tensors to `Quantised`.

Each packs eight codes into an int32, the first in the lowest bits, and means (code - zero) * scale.
They differ in the axis that is packed, which `QuantLayout` describes, and in these:

    AWQ                 A word holds its outputs in the order 0, 2, 4, 6, 1, 3, 5, 7.
    GPTQ                Version 1 stores each zero point less one, modulo 16. GPTQModel before
                        release 7 subtracts from whole words, so a 0 borrows from the next code.
    compressed-tensors  Signed codes and zero points are stored plus 8, which cancels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import ConfigError
from ...kernels.quantised import GROUP_MULTIPLE, SYMMETRIC_ZERO, Quantised, split_nibbles
from ..spec.weight_map import WeightSlice
from .quant_layout import QuantLayout, QuantTensor

ReadStored = Callable[[WeightSlice], Tensor]

_ONE_IN_EACH_CODE = 0x11111111


class _Grouping(NamedTuple):
    """How a slice's columns form the equal groups that `Quantised` needs."""

    group_size: int
    stored_groups: Tensor  # for each group, which of the scales that were read it has
    column_order: Tensor | None


def read_int4(part: WeightSlice, layout: QuantLayout, read: ReadStored) -> Quantised | Tensor:
    """Copy a slice of an int4 matrix. Only a transposed slice is dequantised."""
    grouping = _group_columns(part, layout, read)
    codes = _read_by_output(part, layout, layout.codes, read)
    _, columns = part.selection
    assert isinstance(columns, range)
    first_column = columns.start if layout.format.packing == "awq" else columns.start // 8 * 8
    codes = _take(codes.T, columns, first_column).T
    if grouping.column_order is not None:
        codes = codes.index_select(1, grouping.column_order.clamp(min=0).to(codes.device))

    def select_groups(values: Tensor) -> Tensor:
        return values.index_select(1, grouping.stored_groups.to(values.device))

    zero_points = _read_zero_points(part, layout, read)
    matrix = Quantised(
        format="int4",
        codes=(codes[:, 0::2] | codes[:, 1::2] << 4).contiguous(),
        scales=select_groups(_read_by_output(part, layout, layout.scales, read)),
        group_size=grouping.group_size,
        zero_points=None if zero_points is None else select_groups(zero_points),
        column_order=grouping.column_order,
    )
    return matrix.dequantise().T if part.transposed else matrix


def _read_by_output(
    part: WeightSlice, layout: QuantLayout, tensor: QuantTensor, read: ReadStored
) -> Tensor:
    """Read and unpack a stored tensor, as one row for each of the slice's outputs."""
    values = read(tensor.slice_for(part.selection))
    output_position, output_axis = next(
        (position, axis)
        for position, axis in enumerate(tensor.axes)
        if axis and axis.weight_axis == 0
    )
    values = values.movedim(output_position, 0)
    if output_axis.block_size > 1:
        values = _unpack_words(values.T, interleaved=layout.format.packing == "awq").T
    elif tensor is layout.codes:
        values = _unpack_words(values, interleaved=False)
    rows, _ = part.selection
    assert isinstance(rows, range)
    return _take(values, rows, first=rows.start - rows.start % output_axis.block_size)


def _take(values: Tensor, indices: range, first: int) -> Tensor:
    """Keep some rows of a tensor whose own first row has the index `first`."""
    return values[indices.start - first :: indices.step][: len(indices)]


def _unpack_words(words: Tensor, interleaved: bool) -> Tensor:
    """Turn int32 [n, m] into uint8 [n, 8 * m]."""
    dense = words.clone(memory_format=torch.contiguous_format)
    codes = split_nibbles(dense.view(-1).view(torch.uint8).view(len(words), -1))
    return codes.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1) if interleaved else codes


def _read_zero_points(part: WeightSlice, layout: QuantLayout, read: ReadStored) -> Tensor | None:
    """Read the zero points of a slice's outputs, or return None if the format is symmetric."""
    format = layout.format
    tensor = layout.zero_points
    if tensor is None:
        return None
    if format.symmetric:
        # Some checkpoints of version 1, such as Qwen3.5's, store the 8 itself. Both mean 8.
        stored = _read_by_output(part, layout, tensor, read)
        if not ((stored == SYMMETRIC_ZERO).all() or (stored == SYMMETRIC_ZERO - 1).all()):
            raise ConfigError(f"the tensor {tensor.name} contradicts the config's sym: true")
        return None
    if format.zeros_borrow:
        return _read_by_output(part, layout, tensor, lambda words: read(words) + _ONE_IN_EACH_CODE)
    stored = _read_by_output(part, layout, tensor, read)
    return (stored + 1) & 15 if format.packing == "gptq" else stored


def _group_columns(part: WeightSlice, layout: QuantLayout, read: ReadStored) -> _Grouping:
    _, columns = part.selection
    assert isinstance(columns, range)
    stored_size = layout.block_sizes[1]
    groups = torch.arange(columns.start, columns.stop, columns.step) // stored_size
    is_reordered = layout.format.reordered
    if layout.group_index:
        name = layout.group_index.name
        index = _take(read(layout.group_index.slice_for(part.selection)), columns, columns.start)
        # Despite `desc_act`, the inputs are in order with `static_groups`, or one group for a row.
        if not torch.equal(index.long(), groups):
            num_groups = -(-part.shape[1] // stored_size)
            if not is_reordered:
                raise ConfigError(f"the tensor {name} reorders inputs, which the config omits")
            if index.min() < 0 or index.max() >= num_groups:
                raise ConfigError(f"the tensor {name} names a group outside its {num_groups}")
            return _sort_columns(index.long(), num_groups, stored_size)
    is_one_group = bool(groups[0] == groups[-1])
    if not is_reordered:  # Only the groups that these columns are in are read.
        groups -= columns.start // stored_size
    group_size = len(columns) if is_one_group else math.gcd(stored_size, columns.start)
    has_valid_groups = is_one_group or (group_size % GROUP_MULTIPLE == 0 and columns.step == 1)
    if has_valid_groups and len(columns) % 2 == 0:
        return _Grouping(group_size, groups[::group_size], column_order=None)
    return _sort_columns(groups, int(groups[-1]) + 1, stored_size)


def _sort_columns(groups: Tensor, num_groups: int, stored_size: int) -> _Grouping:
    """Sort columns by their groups.

    A TP rank may have only some columns of each group. Each is then padded to whole groups of the
    smallest size. The total is the most that this could need, so that all experts get one shape.
    """
    sorted_groups, order = groups.sort(stable=True)
    counts = groups.bincount(minlength=num_groups)
    if stored_size % GROUP_MULTIPLE == 0 and (counts == stored_size).all():
        is_sorted = torch.equal(sorted_groups, groups)
        return _Grouping(stored_size, torch.arange(num_groups), None if is_sorted else order.int())
    padding = -counts % GROUP_MULTIPLE
    positions = torch.arange(len(groups)) + (padding.cumsum(0) - padding)[sorted_groups]
    num_padded = (len(groups) + num_groups * (GROUP_MULTIPLE - 1)) // GROUP_MULTIPLE
    column_order = torch.full([num_padded * GROUP_MULTIPLE], -1, dtype=torch.int32)
    column_order[positions] = order.int()
    stored_groups = torch.zeros(num_padded, dtype=torch.int64)
    stored_groups[positions // GROUP_MULTIPLE] = sorted_groups
    return _Grouping(GROUP_MULTIPLE, stored_groups, column_order)

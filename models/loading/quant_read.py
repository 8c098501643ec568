"""From a checkpoint's codes and scales to the one form that back ends take."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.quantised import Quantised
from ..spec.weight_map import WeightSlice
from .quant_layout import Encoding, Plane

_GROUP_UNIT = 16  # see Quantised


def read_quantised(
    part: WeightSlice, encoding: Encoding, read: Callable[[WeightSlice], Tensor]
) -> Quantised | Tensor:
    """A cut of a quantised matrix, as a copy. It is float32 only if Quantised cannot express it."""
    cut, kind = encoding.cover(part), encoding.format.kind
    rows, columns = cut[encoding.outputs], cut[encoding.inputs]
    assert isinstance(rows, range) and isinstance(columns, range)

    def by_row(plane: Plane) -> Tensor:
        return _by_row(read(plane.piece(cut)), plane, encoding.outputs, rows)

    codes, scales, group = by_row(encoding.codes), by_row(encoding.scales), encoding.format.block[1]
    if kind == "fp8":
        scales, group = _regroup(scales, encoding.spans[encoding.inputs], columns)
    overall = by_row(encoding.overall).flatten().float() if encoding.overall else None
    if overall is not None and encoding.divides:
        overall = 1 / overall
    matrix = Quantised(kind, codes, scales, group, overall)

    wanted = part.cut[encoding.inputs]
    assert isinstance(wanted, range)
    turned = part.transposed != (encoding.inputs < encoding.outputs)
    if wanted == columns and not turned and (group % _GROUP_UNIT == 0 or group == len(columns)):
        return matrix
    values = matrix.dequantise()[:, wanted.start - columns.start :: wanted.step][:, : len(wanted)]
    return values.T if turned else values


def _by_row(piece: Tensor, plane: Plane, outputs: int, rows: range) -> Tensor:
    """[len(rows), the rest of the piece]: each row of the matrix gets its own copy."""
    for position, axis in enumerate(plane.axes):
        if axis and axis[0] == outputs:
            index = _units(rows, axis[1])
            return piece.movedim(position, 0).index_select(0, index).view(len(rows), -1)
    return piece.reshape(1, -1).repeat(len(rows), 1)


def _regroup(scales: Tensor, block: int, columns: range) -> tuple[Tensor, int]:
    """FP8 scales for columns that may begin inside a block: finer groups, with repeated scales."""
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if scales.shape[1] == 1:
        return scales, len(columns)
    group = math.gcd(block, columns.start)
    return scales.index_select(1, _units(columns[::group], block)), group


def _units(indices: range, span: int) -> Tensor:
    """Which unit of `span` each index lies in, counting from the first one's."""
    return torch.arange(indices.start, indices.stop, indices.step) // span - indices.start // span

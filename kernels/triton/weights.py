"""Weights as they are stored on the device. Quantised weights stay in their packed format."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..quantised import Quantised

WeightFormat = Literal["plain", "fp8", "mxfp4", "nvfp4", "int4"]


class WeightPart(NamedTuple):
    """N consecutive rows of a weight that share one format. See `Quantised` for the fields.

    Every tensor is contiguous and begins with [M, N], except for `column_order`, which is [M, K].
    M is 1, or the number of matrices in a stack.
    """

    format: WeightFormat
    dtype: torch.dtype  # the model's, to which dequantised values are rounded
    group_size: int
    codes: Tensor  # in the plain format, the values themselves
    scales: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None
    zero_points: Tensor | None = None
    column_order: Tensor | None = None

    @property
    def is_four_bit(self) -> bool:
        return self.format in ("mxfp4", "nvfp4", "int4")

    @property
    def tensors(self) -> list[Tensor]:
        return [field for field in self if isinstance(field, Tensor)]


WeightParts = tuple[WeightPart, ...]  # a whole weight


def pack(
    sources: Sequence[Tensor | Quantised],
    bias: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> WeightParts:
    """Copy a weight to the device. Neighbours in one format become one part, and so one launch."""
    parts = []
    first_row = 0
    for (format, group_size, _), same_format in groupby(sources, _format_key):
        all_codes, all_scales, all_row_scales, all_zero_points, column_orders = zip(
            *map(_source_tensors, same_format), strict=True
        )
        codes = _concatenate(all_codes, device, dtype if format == "plain" else None)
        assert codes is not None
        end_row = first_row + codes.shape[1]
        part_bias = None if bias is None else bias[first_row:end_row]
        part = WeightPart(
            format=format,
            dtype=dtype,
            group_size=group_size,
            codes=codes,
            scales=_concatenate(all_scales, device),
            row_scales=_concatenate(all_row_scales, device),
            bias=_concatenate([part_bias], device, dtype),
            zero_points=_concatenate(all_zero_points, device),
            column_order=_concatenate(column_orders[:1], device),
        )
        parts.append(part)
        first_row = end_row
    return tuple(parts)


def stack(weights: Sequence[WeightParts]) -> tuple[WeightParts, ...]:
    """Join each run of weights that are stored alike. Usually all of them are one run.

    The stack takes twice its memory until the caller drops `weights`. The next stack's weights
    then reuse that room.
    """
    runs = []
    for _, run in groupby(weights, _storage_key):
        runs.append(tuple(_stack_parts(parts) for parts in zip(*run, strict=True)))
    return tuple(runs)


def _stack_parts(parts: Sequence[WeightPart]) -> WeightPart:
    return WeightPart._make(
        torch.cat(values) if isinstance(values[0], Tensor) else values[0]
        for values in zip(*parts, strict=True)
    )


def _concatenate(
    pieces: Sequence[Tensor | None], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor | None:
    """Join the pieces' rows as [1, N, ...] on the device. Returns None if every piece is None."""
    tensors = [piece for piece in pieces if piece is not None]
    if not tensors:
        return None
    row_counts = [len(tensor) for tensor in tensors]
    shape = (1, sum(row_counts), *tensors[0].shape[1:])
    joined = torch.empty(shape, dtype=dtype or tensors[0].dtype, device=device)
    if not joined.is_meta:
        for rows, tensor in zip(joined[0].split(row_counts), tensors, strict=True):
            rows.copy_(tensor)
    return joined


def _format_key(source: Tensor | Quantised) -> tuple[WeightFormat, int, Hashable]:
    if isinstance(source, Tensor):
        return "plain", 0, False
    order = None if source.column_order is None else source.column_order.numpy().tobytes()
    extras = (source.row_scales is None, source.zero_points is None, source.scales.dtype, order)
    return source.format, source.group_size, extras


def _source_tensors(source: Tensor | Quantised) -> tuple[Tensor | None, ...]:
    if isinstance(source, Tensor):
        return source, None, None, None, None
    return source.codes, source.scales, source.row_scales, source.zero_points, source.column_order


def _storage_key(weight: WeightParts) -> Hashable:
    fields = [field for part in weight for field in part]
    return tuple(
        (field.shape, field.dtype) if isinstance(field, Tensor) else field for field in fields
    )

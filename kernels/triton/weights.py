"""Weights on the device. A quantised one keeps the bytes that `Quantised` describes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..quantised import Quantised


class Part(NamedTuple):
    """N consecutive rows in one format, of M matrices: one, unless they are a stack's members."""

    format: Literal["plain", "fp8", "mxfp4", "nvfp4"]
    dtype: torch.dtype  # the model's, which a value is rounded to
    group: int
    codes: Tensor  # [M, N, ...], dense like the rest. In the plain format, the values themselves
    scales: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return [field for field in self if isinstance(field, Tensor)]


Packed = tuple[Part, ...]


def pack(
    parts: Sequence[Tensor | Quantised],
    bias: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Packed:
    """Neighbours in one format become one part, and so one launch."""

    def held(pieces: Sequence[Tensor | None], dtype: torch.dtype | None = None) -> Tensor | None:
        if not (given := [piece for piece in pieces if piece is not None]):
            return None
        counts = [len(piece) for piece in given]
        shape = (1, sum(counts), *given[0].shape[1:])
        whole = torch.empty(shape, dtype=dtype or given[0].dtype, device=device)
        if not whole.is_meta:
            for rows, piece in zip(whole[0].split(counts), given, strict=True):
                rows.copy_(piece)
        return whole

    packed, done = [], 0
    for (format, group, _), alike in groupby(parts, _kind):
        columns = list(zip(*map(_fields, alike), strict=True))
        codes = held(columns[0], dtype if format == "plain" else None)
        assert codes is not None
        offsets = None if bias is None else bias[done : done + codes.shape[1]]
        scales = held(columns[1]), held(columns[2])
        packed.append(Part(format, dtype, group, codes, *scales, held([offsets], dtype)))
        done += codes.shape[1]
    return tuple(packed)


def stack(weights: Sequence[Packed]) -> tuple[Packed, ...]:
    """Join each run of members that are stored alike: as a rule, all of them.

    This one stack is held twice until the caller drops its members, whose room the next ones take.
    """

    def joined(fields: tuple) -> object:
        return torch.cat(fields) if isinstance(fields[0], Tensor) else fields[0]

    return tuple(
        tuple(Part._make(map(joined, zip(*parts, strict=True))) for parts in zip(*run, strict=True))
        for _, run in groupby(weights, _layout)
    )


def _kind(part: Tensor | Quantised) -> tuple[Literal["plain", "fp8", "mxfp4", "nvfp4"], int, bool]:
    if isinstance(part, Tensor):
        return "plain", 0, False
    return part.format, part.group_size, part.row_scales is not None


def _fields(part: Tensor | Quantised) -> tuple[Tensor | None, ...]:
    if isinstance(part, Tensor):
        return part, None, None
    return part.codes, part.scales, part.row_scales


def _layout(weight: Packed) -> Hashable:
    return tuple(x.shape if isinstance(x, Tensor) else x for part in weight for x in part)

"""The fp8 format of cached rows: e4m3 values, and one float32 scale for each row."""

from __future__ import annotations

import torch
from torch import Tensor

E4M3_MAX = 448.0
MIN_SCALE = 2.0**-100  # so that a row of zeros can be divided by its scale


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return values [..., D] and scales [..., 1].

    Both divisions and the cast round to nearest even, and every back end must match their bits.
    """
    rows = rows.float()
    scales = (rows.abs().amax(-1, keepdim=True) / E4M3_MAX).clamp(min=MIN_SCALE)
    values = (rows / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return values, scales


def dequantise(values: Tensor, scales: Tensor | None = None) -> Tensor:
    """Return cached rows as float32. `scales` is None if the cache is not fp8."""
    return values.float() if scales is None else values.float() * scales

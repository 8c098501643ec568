"""Matrices in 8 or 4 bits, in one form for each format, whichever way a checkpoint stored them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# By the low three bits of a 4-bit code (e2m1). The fourth is the sign.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Quantised:
    """A [N, K] matrix: each code, times the scale of its `group` columns, times its row's scale.

    format  codes, uint8                    scales [N, ceil(K / group)]   group
    fp8     [N, K] e4m3                     float32                       a multiple of 16, or K
    mxfp4   [N, K / 2] e2m1, low half first uint8: 2 ** (byte - 127)      32
    nvfp4   the same                        uint8: the bits of an e4m3    16

    Every row has scales of its own, so rows can be cut and joined freely.
    """

    format: Literal["fp8", "mxfp4", "nvfp4"]
    codes: Tensor
    scales: Tensor
    group_size: int
    row_scales: Tensor | None = None  # float32 [N]; nvfp4 has them, the others do not

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.codes.shape
        return rows, width if self.format == "fp8" else 2 * width

    def dequantise(self) -> Tensor:
        """float32 [N, K]."""
        if self.format == "fp8":
            values, scales = self.codes.view(torch.float8_e4m3fn).float(), self.scales
        else:
            table = torch.tensor(_MAGNITUDES, device=self.codes.device)
            halves = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1)
            values = torch.cat([table, -table])[halves.int()]
            if self.format == "mxfp4":
                scales = torch.exp2(self.scales.float() - 127)
            else:
                scales = self.scales.view(torch.float8_e4m3fn).float()
        if self.row_scales is not None:
            scales = scales * self.row_scales[:, None]
        return values * scales.repeat_interleave(self.group_size, 1)[:, : values.shape[1]]

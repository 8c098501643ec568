"""Weight matrices in 8 or 4 bits. Each format has one form, however a checkpoint stored it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# The values of a 4-bit code (e2m1), by its low three bits. The fourth bit is the sign.
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Quantised:
    """A quantised [N, K] matrix.

    An element is its code, times the scale of its group of columns, times its row's scale.

    format  codes, uint8                     scales [N, ceil(K / group_size)]  group_size
    fp8     [N, K] e4m3                      float32                           16 * n, or K
    mxfp4   [N, K / 2] e2m1, low half first  uint8: 2 ** (byte - 127)          32
    nvfp4   the same                         uint8: the bits of an e4m3        16

    Every row has its own scales, so matrices can be split and joined by rows.
    """

    format: Literal["fp8", "mxfp4", "nvfp4"]
    codes: Tensor
    scales: Tensor
    group_size: int
    row_scales: Tensor | None = None  # float32 [N]; only nvfp4 has them

    @property
    def shape(self) -> tuple[int, int]:
        num_rows, bytes_per_row = self.codes.shape
        num_columns = bytes_per_row if self.format == "fp8" else 2 * bytes_per_row
        return num_rows, num_columns

    def dequantise(self) -> Tensor:
        """Return the matrix as float32 [N, K]."""
        values = self._decode_values()
        scales = self._decode_scales()
        if self.row_scales is not None:
            scales = scales * self.row_scales[:, None]
        return values * scales.repeat_interleave(self.group_size, 1)[:, : values.shape[1]]

    def _decode_values(self) -> Tensor:
        if self.format == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float()
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=self.codes.device)
        nibbles = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1)
        return torch.cat([magnitudes, -magnitudes])[nibbles.int()]

    def _decode_scales(self) -> Tensor:
        if self.format == "fp8":
            return self.scales
        if self.format == "mxfp4":
            return torch.exp2(self.scales.float() - 127)
        return self.scales.view(torch.float8_e4m3fn).float()

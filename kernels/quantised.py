"""Weight matrices in 8 or 4 bits. Each format has one form, however a checkpoint stored it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# The values of a 4-bit code (e2m1), by its low three bits. The fourth bit is the sign.
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
GROUP_MULTIPLE = 16  # A group is a multiple of this many columns, or a whole row.
SYMMETRIC_ZERO = 8  # the int4 code that stands for zero, unless there are zero points


def split_nibbles(pairs: Tensor) -> Tensor:
    """Turn uint8 [n, m] into its 4-bit codes [n, 2 * m], each byte's low half first."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


@dataclass(frozen=True)
class Quantised:
    """A quantised [N, K] matrix.

    An element is its code, less the zero point of its group of columns, times that group's scale,
    times its row's scale.

    format  codes, uint8                     scales [N, ceil(K / group_size)]  group_size
    fp8     [N, K] e4m3                      float32                           16 * n, or K
    mxfp4   [N, K / 2] e2m1, low half first  uint8: 2 ** (byte - 127)          32
    nvfp4   the same                         uint8: the bits of an e4m3        16
    int4    [N, K / 2] 0 to 15, the same     float16, bfloat16 or float32      16 * n, or K

    Every row has its own scales, so matrices can be split and joined by rows.

    Where a group's inputs are not neighbours, as with GPTQ's `desc_act`, the codes' columns are
    sorted by group, and `column_order` gives each one's input. It is -1 for a column of padding.
    """

    format: Literal["fp8", "mxfp4", "nvfp4", "int4"]
    codes: Tensor
    scales: Tensor
    group_size: int
    row_scales: Tensor | None = None  # float32 [N]; only nvfp4 has them
    zero_points: Tensor | None = None  # uint8, shaped like `scales`; in int4, None means all 8
    column_order: Tensor | None = None  # int32 on the host, one for each column of the codes

    @property
    def shape(self) -> tuple[int, int]:
        num_rows, bytes_per_row = self.codes.shape
        if self.column_order is not None:
            return num_rows, int(self.column_order.max()) + 1
        num_columns = bytes_per_row if self.format == "fp8" else 2 * bytes_per_row
        return num_rows, num_columns

    def dequantise(self) -> Tensor:
        """Return the matrix as float32 [N, K]."""
        values = self._decode_values()
        scales = self._decode_scales()
        if self.row_scales is not None:
            scales = scales * self.row_scales[:, None]

        def per_column(per_group: Tensor) -> Tensor:
            return per_group.repeat_interleave(self.group_size, 1)[:, : values.shape[1]]

        if self.format == "int4":
            values -= SYMMETRIC_ZERO if self.zero_points is None else per_column(self.zero_points)
        values = values * per_column(scales)
        if self.column_order is None:
            return values
        columns = self.column_order.argsort()[-self.shape[1] :]  # padding sorts first
        return values.index_select(1, columns.to(values.device))

    def _decode_values(self) -> Tensor:
        if self.format == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float()
        nibbles = split_nibbles(self.codes)
        if self.format == "int4":
            return nibbles.float()
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=self.codes.device)
        return torch.cat([magnitudes, -magnitudes])[nibbles.int()]

    def _decode_scales(self) -> Tensor:
        if self.format in ("fp8", "int4"):
            return self.scales.float()
        if self.format == "mxfp4":
            return torch.exp2(self.scales.float() - 127)
        return self.scales.view(torch.float8_e4m3fn).float()

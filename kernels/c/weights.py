"""Weight matrices in the panel layout of matmul.c, and the memory that holds them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..device import allocate_bytes
from .commands import FLOAT_TYPES, Commands, pack_struct

_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64
# A matrix is converted this many elements at a time, so that no whole copy of it is ever made.
_CHUNK_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class PanelMatrix:
    """A packed [N, K] matrix and its bias. N is padded with zeros to whole groups of panels."""

    panels: Tensor  # [N / panel width, K, panel width]
    bias: Tensor  # float32 [N], or empty if there is none
    out_features: int  # N before padding
    in_features: int


class PanelStack:
    """Packed matrices of one shape. They stay where they were packed, so none is ever copied."""

    def __init__(self, matrices: Sequence[PanelMatrix]) -> None:
        self.matrices = tuple(matrices)
        (shape,) = {(matrix.out_features, matrix.in_features) for matrix in matrices}
        self.out_features, self.in_features = shape
        # Each row of the table is an `Expert` struct of experts.c.
        structs = b"".join(pack_struct([matrix.panels, matrix.bias]) for matrix in matrices)
        self.table = torch.frombuffer(bytearray(structs), dtype=torch.int64).view(len(matrices), -1)


class Packer:
    """Packs matrices end to end into large slabs, which the system can back with huge pages.

    A slab is returned to the system when the last matrix in it is dropped.
    """

    def __init__(self, library: ctypes.CDLL, commands: Commands, dtype: torch.dtype) -> None:
        self._commands = commands
        self._dtype = dtype
        self._panel_width = ctypes.c_int64.in_dll(library, "panel_columns").value
        self._panels_per_group = ctypes.c_int64.in_dll(library, "group_panels").value
        self._free = torch.empty(0, dtype=torch.uint8)  # the unused end of the current slab

    def pack(self, matrix: Tensor, bias: Tensor | None) -> PanelMatrix:
        out_features, in_features = matrix.shape
        # Widening is exact, so a float32 model keeps a 16-bit matrix as it is.
        keep_dtype = self._dtype == torch.float32 and matrix.dtype in FLOAT_TYPES
        dtype = matrix.dtype if keep_dtype else self._dtype
        num_groups = -(-out_features // (self._panel_width * self._panels_per_group))
        num_panels = num_groups * self._panels_per_group
        padded_outputs = num_panels * self._panel_width

        memory = self._allocate_zeros(padded_outputs * in_features * dtype.itemsize)
        panels = memory.view(dtype).view(num_panels, in_features, self._panel_width)
        rows_per_chunk = max(1, _CHUNK_ELEMENTS // in_features)
        for start in range(0, out_features, rows_per_chunk):
            rows = matrix[start : start + rows_per_chunk].to(dtype).contiguous()
            self._commands.call_now("pack", panels, rows, start)

        padded_bias = torch.zeros(0 if bias is None else padded_outputs, dtype=torch.float32)
        if bias is not None:
            padded_bias[:out_features] = bias.detach().to(self._dtype)
        return PanelMatrix(panels, padded_bias, out_features, in_features)

    def _allocate_zeros(self, size: int) -> Tensor:
        """Take bytes from the current slab. They are zero, because a slab is a fresh mapping."""
        if size > len(self._free):
            self._free = allocate_bytes(max(size, _SLAB_BYTES))
        memory = self._free[:size]
        aligned_size = size + -size % _ALIGNMENT
        self._free = self._free[aligned_size:]
        return memory

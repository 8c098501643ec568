"""Matrices in the layout of matmul.c, and the memory that holds them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..device import allocate_bytes
from .commands import FLOATS, Commands, as_struct

_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64
# A matrix is converted this many elements at a time, so that no whole copy of it is ever made.
_PIECE = 1 << 17


@dataclass(frozen=True)
class PanelMatrix:
    panels: Tensor  # [N / panel, K, panel], N padded
    bias: Tensor  # float32, padded alike; empty if there is none
    outputs: int
    inputs: int


class PanelStack:
    """Matrices of one shape. They stay where they were packed, so that none is ever copied."""

    def __init__(self, members: Sequence[PanelMatrix]) -> None:
        self.members = tuple(members)
        ((self.outputs, self.inputs),) = {(member.outputs, member.inputs) for member in members}
        views = as_struct(part for member in members for part in (member.panels, member.bias))
        # A row is a `Member` of experts.c.
        self.table = torch.frombuffer(bytearray(views), dtype=torch.int64).view(len(members), -1)


class Packer:
    """Lays matrices end to end in large mappings, which the system can back with huge pages.

    A mapping is returned to the system when the last matrix in it is dropped.
    """

    def __init__(self, library: ctypes.CDLL, commands: Commands, dtype: torch.dtype) -> None:
        self._commands, self._dtype = commands, dtype
        self._panel = ctypes.c_int64.in_dll(library, "panel_columns").value
        self._group = ctypes.c_int64.in_dll(library, "group_panels").value
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, matrix: Tensor, bias: Tensor | None) -> PanelMatrix:
        outputs, inputs = matrix.shape
        # Widening is exact, so a float32 model keeps a 16-bit matrix as it is.
        keep = self._dtype == torch.float32 and matrix.dtype in FLOATS
        dtype = matrix.dtype if keep else self._dtype
        count = -(-outputs // (self._panel * self._group)) * self._group
        memory = self._zeros(count * inputs * self._panel * dtype.itemsize)
        panels = memory.view(dtype).view(count, inputs, self._panel)
        step = max(1, _PIECE // inputs)
        for first in range(0, outputs, step):
            rows = matrix[first : first + step].to(dtype).contiguous()
            self._commands.call_now("pack", panels, rows, first)

        padded = torch.zeros(0 if bias is None else count * self._panel, dtype=torch.float32)
        if bias is not None:
            padded[:outputs] = bias.detach().to(self._dtype)
        return PanelMatrix(panels, padded, outputs, inputs)

    def _zeros(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = allocate_bytes(max(size, _SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken

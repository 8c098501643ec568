"""A rank's cache memory, and typed views into it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.interface import Ops, Paged
from .groups import PAGE_UNIT, Group


class Storage:
    """The pool's bytes, and each group's block table.

    A running sequence has a seat: its row in every table. Entry `i` of that row is the page of
    block `i`. Entries of blocks that the sequence does not hold are stale and must not be read.
    """

    def __init__(
        self, groups: tuple[Group, ...], size: int, seats: int, max_length: int, ops: Ops
    ) -> None:
        self.groups = groups
        self.pool = torch.empty(size - size % PAGE_UNIT, dtype=torch.uint8, device=ops.device)
        self.tables = [
            torch.zeros(seats, len(g.blocks(0, max_length)), dtype=torch.int32, device=ops.device)
            for g in groups
        ]
        self.views = [
            [self._view(group, index, ops) for index in range(len(group.geometry.tensors))]
            for group in groups
        ]

    def layer(self, layer: int) -> dict[str, Paged]:
        """One layer's cached tensors, by name."""
        return {
            tensor.name: Paged(view[:, group.layers.index(layer)], table)
            for group, views, table in zip(self.groups, self.views, self.tables, strict=True)
            if layer in group.layers
            for tensor, view in zip(group.geometry.tensors, views, strict=True)
        }

    def _view(self, group: Group, index: int, ops: Ops) -> Tensor:
        """[page, layer, head, row, width]. Ids are offsets, so only allocated ones are disjoint."""
        tensor, rows = group.geometry.tensors[index], group.block_rows
        elements = self.pool.view(getattr(torch, tensor.dtype))
        item = elements.element_size()
        pages = (len(self.pool) - group.page_bytes) // PAGE_UNIT + 1
        inner = (1, rows) if tensor.name in ops.token_minor else (tensor.width, 1)
        return elements.as_strided(
            (pages, len(group.layers), tensor.heads, rows, tensor.width),
            (PAGE_UNIT // item, group.tensor_offsets[-1] // item, rows * tensor.width, *inner),
            group.tensor_offsets[index] // item,
        )

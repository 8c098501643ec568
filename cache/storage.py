"""A rank's cache memory, and typed views into it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.parallel import RankInfo
from ..kernels.device import allocate_bytes, allocate_pinned
from ..kernels.interface import Ops, PagedCache
from .groups import PAGE_UNIT, KVCacheGroup
from .request_blocks import PageCopy


class KVStorage:
    """The pool's bytes, and each group's block table.

    A running sequence has a seat: its row in every table. Entry `i` of that row is the page of
    block `i`. Entries of blocks that the sequence does not hold are stale and must not be read.
    """

    def __init__(
        self,
        groups: tuple[KVCacheGroup, ...],
        size: int,
        max_running: int,
        max_length: int,
        ops: Ops,
        rank: int = 0,
        host_size: int = 0,
    ) -> None:
        self.groups = groups
        self.rank_info = groups[0].parallel.rank_info(rank)
        self.layers = [group.layers_at(self.rank_info) for group in groups]
        self._ops = ops
        self._given: list[tuple[int, dict[str, PagedCache]]] = []  # by `layer`
        self.tiers: dict[str, Tensor] = {}
        if host_size:
            self.tiers["host"] = allocate_pinned(host_size, ops.device)
        self.block_tables = [
            torch.zeros(
                max_running, len(g.blocks(0, max_length)), dtype=torch.int32, device=ops.device
            )
            for g in groups
        ]
        self.resize(size)

    def resize(self, size: int) -> None:
        """Take a new, empty pool, which all that `layer` has given out then points into.

        So a model can be loaded before its cache is sized. No step may have been captured yet.
        """
        self.pool = self.tiers["device"] = allocate_bytes(size - size % PAGE_UNIT, self._ops.device)
        # By group, tensor and plane: [page, layer, head, row, width], of this rank's share.
        self.planes = [
            [self._planes(g, t, self._ops) for t in range(len(group.spec.tensors))]
            for g, group in enumerate(self.groups)
        ]
        for layer, given in self._given:
            for old, new in zip(given.values(), self._views(layer).values(), strict=True):
                for view, to in ((old.data, new.data), (old.scales, new.scales)):
                    if view is not None and to is not None:
                        view.set_(to.untyped_storage(), to.storage_offset(), to.shape, to.stride())

    def layer(self, layer: int) -> dict[str, PagedCache]:
        """One layer's cached tensors, by name. Take no lasting view of them: see `resize`."""
        self._given.append((layer, found := self._views(layer)))
        return found

    def _views(self, layer: int) -> dict[str, PagedCache]:
        found = {}
        for g, group in enumerate(self.groups):
            if layer in self.layers[g]:
                for tensor, planes in zip(group.spec.tensors, self.planes[g], strict=True):
                    data, *scales = (plane[:, self.layers[g].index(layer)] for plane in planes)
                    hand = self.rank_info.rank % group.dcp_size
                    found[tensor.name] = PagedCache(
                        data,
                        self.block_tables[g],
                        scales[0] if scales else None,
                        hand,
                        group.dcp_size,
                    )
        return found

    def copy(self, copies: list[PageCopy]) -> None:
        """One after another: a page that one copy reads, the next may write."""
        for source_tier, source, target_tier, target, size in copies:
            rows = self.tiers[source_tier].narrow(0, source * PAGE_UNIT, size)
            into = self.tiers[target_tier].narrow(0, target * PAGE_UNIT, size)
            into.copy_(rows, non_blocking=True)

    def _planes(self, g: int, t: int, ops: Ops) -> list[Tensor]:
        """Page ids are offsets, so only those that are allocated together are disjoint."""
        group = self.groups[g]
        tensor, rows = group.spec.tensors[t], group.page_rows
        pages = (len(self.pool) - group.page_bytes) // PAGE_UNIT + 1
        outer = (pages, len(self.layers[g]), len(self.rank_info.heads(tensor.num_heads)))
        views = []
        for (dtype, width, _), offset in zip(tensor.planes, group.plane_offsets[t], strict=True):
            elements = self.pool.view(getattr(torch, dtype))
            item = elements.element_size()
            inner = (1, rows) if tensor.name in ops.token_minor and width > 1 else (width, 1)
            strides = (PAGE_UNIT // item, group.layer_bytes // item, rows * width, *inner)
            views.append(elements.as_strided((*outer, rows, width), strides, offset // item))
        return views


@dataclass(frozen=True)
class StorageView:
    """The layers of a storage from `first` on, as a model that has only those sees them."""

    storage: KVStorage
    rank_info: RankInfo
    first_layer: int = 0

    def layer(self, layer: int) -> dict[str, PagedCache]:
        return self.storage.layer(self.first_layer + layer)

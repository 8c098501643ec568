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
from .save_points import MAX_STEP_SAVES


class KVStorage:
    """The page pool's bytes on one rank, and each group's block table.

    A running request's `req_slot` is its row in every block table. Entry `i` of the row is the page
    of block `i`. Entries for blocks that the request does not hold are stale, and must not be read.
    A recurrent group has one block, and after it the pages to which a step saves states.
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
        self._issued_views: list[
            tuple[int, dict[str, PagedCache]]
        ] = []  # what `layer` has returned
        self.tiers: dict[str, Tensor] = {}
        if host_size:
            self.tiers["host"] = allocate_pinned(host_size, ops.device)
        self.block_tables: list[Tensor] = []
        for group in groups:
            width = 1 + MAX_STEP_SAVES if group.is_recurrent else len(group.blocks(0, max_length))
            table = torch.zeros(max_running, width, dtype=torch.int32, device=ops.device)
            self.block_tables.append(table)
        self.resize(size)

    def resize(self, size: int) -> None:
        """Allocate a new, empty pool, and point every view that `layer` has returned into it.

        This lets a model be loaded before its cache is sized. No step may have been captured yet.
        """
        self.pool = allocate_bytes(size - size % PAGE_UNIT, self._ops.device)
        self.tiers["device"] = self.pool
        # planes[group][tensor][plane] is this rank's share, as [page, layer, head, row, width].
        self.planes = [
            [self._build_planes(index, tensor) for tensor in range(len(group.spec.tensors))]
            for index, group in enumerate(self.groups)
        ]
        for layer, views in self._issued_views:
            for old, new in zip(views.values(), self._build_views(layer).values(), strict=True):
                _repoint(old.data, new.data)
                if old.scales is not None and new.scales is not None:
                    _repoint(old.scales, new.scales)

    def layer(self, layer: int) -> dict[str, PagedCache]:
        """Return a layer's cached tensors by name. Views taken of them do not follow `resize`."""
        views = self._build_views(layer)
        self._issued_views.append((layer, views))
        return views

    def copy(self, copies: list[PageCopy]) -> None:
        """Copy pages in order, because a later copy may overwrite an earlier one's source."""
        for source_tier, source_page, target_tier, target_page, num_bytes in copies:
            source = self.tiers[source_tier].narrow(0, source_page * PAGE_UNIT, num_bytes)
            target = self.tiers[target_tier].narrow(0, target_page * PAGE_UNIT, num_bytes)
            target.copy_(source, non_blocking=True)

    def _build_views(self, layer: int) -> dict[str, PagedCache]:
        views = {}
        for index, group in enumerate(self.groups):
            if layer not in self.layers[index]:
                continue
            local_layer = self.layers[index].index(layer)
            for tensor, planes in zip(group.spec.tensors, self.planes[index], strict=True):
                data, *scales = (plane[:, local_layer] for plane in planes)
                views[tensor.name] = PagedCache(
                    data,
                    self.block_tables[index],
                    scales=scales[0] if scales else None,
                    dcp_rank=self.rank_info.rank % group.dcp_size,
                    dcp_size=group.dcp_size,
                )
        return views

    def _build_planes(self, group_index: int, tensor_index: int) -> list[Tensor]:
        """Return a view of the whole pool for each plane of one tensor.

        Page ids are offsets, so a view's pages overlap. Only pages that are allocated at the same
        time are disjoint.
        """
        group = self.groups[group_index]
        tensor = group.spec.tensors[tensor_index]
        num_page_ids = (len(self.pool) - group.page_bytes) // PAGE_UNIT + 1
        num_layers = len(self.layers[group_index])
        num_heads = len(self.rank_info.heads(tensor.num_heads))
        num_rows = group.page_rows
        offsets = group.plane_offsets[tensor_index]
        planes = []
        for (dtype, width, _), offset in zip(tensor.planes, offsets, strict=True):
            elements = self.pool.view(getattr(torch, dtype))
            item_size = elements.element_size()
            token_minor = tensor.name in self._ops.token_minor and width > 1
            strides = (
                PAGE_UNIT // item_size,
                group.layer_bytes // item_size,
                num_rows * width,
                1 if token_minor else width,
                num_rows if token_minor else 1,
            )
            shape = (num_page_ids, num_layers, num_heads, num_rows, width)
            planes.append(elements.as_strided(shape, strides, offset // item_size))
        return planes


def _repoint(view: Tensor, target: Tensor) -> None:
    view.set_(target.untyped_storage(), target.storage_offset(), target.shape, target.stride())


@dataclass(frozen=True)
class StorageView:
    """A storage's layers from `first_layer` on, renumbered from 0 for a model that owns them."""

    storage: KVStorage
    rank_info: RankInfo
    first_layer: int = 0

    def layer(self, layer: int) -> dict[str, PagedCache]:
        return self.storage.layer(self.first_layer + layer)

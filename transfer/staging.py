"""A rank's staging memory, and the kernels that move rows between it and the pages.

A transport only ever touches staging. NIXL cannot cancel a read, so late bytes must have no way
into a live page; and reading page by page would be 12 to 42 times slower than in large pieces.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from ..cache.storage import Storage
from ..kernels.device import Lane, download, staging_memory, upload
from ..kernels.interface import Ops, Rows
from .manifest import SpanError
from .span import Copy


class Staging:
    def __init__(self, size: int, storage: Storage, ops: Ops, page_lane: Lane) -> None:
        self.memory = staging_memory(size, ops.device)
        self._storage, self._ops = storage, ops
        self._page_lane = page_lane
        # Work that touches no page need not queue behind steps.
        self.side_lane = Lane(ops.device, "kvspan-staging")

    def gather(self, copies: Sequence[Copy], offset: int) -> Future[None]:
        return self._page_lane.submit(self._move, self._ops.gather, copies, offset)

    def scatter(self, copies: Sequence[Copy], offset: int) -> Future[None]:
        return self._page_lane.submit(self._move, self._ops.scatter, copies, offset)

    def verify(self, copies: Sequence[Copy], offset: int) -> Future[list[Tensor]]:
        """Count each copy's damaged rows, by layer. Pass the result to `require_sound`."""
        return self.side_lane.submit(self._count_damage, copies, offset)

    def require_sound(self, copies: Sequence[Copy], damage: list[Tensor]) -> None:
        for copy, counts in zip(copies, damage, strict=True):
            group = self._storage.groups[copy.group]
            for layer, count in zip(group.layers[copy.layers], counts.tolist(), strict=True):
                if count:
                    raise SpanError(
                        f"layer {layer} {group.geometry.tensors[copy.tensor].name}: wrong checksum "
                        f"in {count} of rows [{copy.rows.start}, {copy.rows.stop})"
                    )

    def close(self) -> None:
        self.side_lane.close()

    def _move(self, op: Callable[[Tensor, Rows], None], copies: Sequence[Copy], at: int) -> None:
        for copy in copies:
            op(self.memory[at:], self._rows(copy))

    def _count_damage(self, copies: Sequence[Copy], offset: int) -> list[Tensor]:
        damage = []
        for copy in copies:
            counts = torch.zeros(len(copy.offsets), dtype=torch.int32, device=self._ops.device)
            self._ops.verify(counts, self.memory[offset:], self._rows(copy))
            damage.append(download(counts))
        return damage

    def _rows(self, copy: Copy) -> Rows:
        per_page = self._storage.groups[copy.group].block_rows
        indices = np.arange(copy.rows.start, copy.rows.stop, dtype=np.int32)
        blocks, slots = np.divmod(indices, per_page)
        pages = np.array(copy.pages, np.int32)[blocks - blocks[0]]
        return Rows(
            self._storage.views[copy.group][copy.tensor][:, copy.layers],
            places=upload(np.column_stack((pages, slots, indices)), self._ops.device),
            layers=upload(copy.offsets, self._ops.device),
        )

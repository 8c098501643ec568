"""A rank's side of a transfer: its staging memory, and the kernels between that and its pages.

A transport only ever touches staging. NIXL cannot cancel a read, so late bytes must have no way
into a live page; and reading page by page would be 12 to 42 times slower than in large pieces.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator

import numpy as np
import torch
from msgspec.structs import astuple, replace
from torch import Tensor

from ..cache.storage import Storage
from ..core.dtypes import FP8, planes
from ..core.layout import dealt_before
from ..kernels import fp8
from ..kernels.device import Lane, download, staging_memory, upload
from ..kernels.interface import Ops, Rows
from .copies import Copy, copies_of
from .manifest import SpanError
from .orders import Fetch, Fill, Gather, Load, Order, Scatter
from .span import clip
from .transport import Transport, when_all

Connect = Callable[[Tensor], Transport]


class Staging:
    def __init__(
        self, size: int, storage: Storage, ops: Ops, page_lane: Lane, connect: Connect | None
    ) -> None:
        self.memory = staging_memory(size, ops.device)
        self.transport = connect(self.memory) if connect else None
        self._storage, self._ops = storage, ops
        self._page_lane = page_lane
        # Work that touches no page need not queue behind steps.
        self._side_lane = Lane(ops.device, "kvspan-staging", side=True)

    def obey(self, order: Order) -> asyncio.Future[None]:
        """Whatever touches pages is in the lane by the time that this returns."""
        if isinstance(order, Fetch | Fill):
            return asyncio.ensure_future(self._take_in(order))
        job = self._gather if isinstance(order, Gather) else self._scatter
        return asyncio.wrap_future(self._page_lane.submit(job, order))

    def close(self) -> None:
        self._side_lane.close()
        if self.transport:
            self.transport.close()

    async def _take_in(self, order: Fetch | Fill) -> None:
        if isinstance(order, Fetch):
            assert self.transport
            reads = [self.transport.read(peer, ranges) for peer, ranges in order.reads]
            await when_all([asyncio.wrap_future(read) for read in reads])
        for copy, damage in await asyncio.wrap_future(self._side_lane.submit(self._verify, order)):
            for layer, count in zip(copy.layers, damage.tolist(), strict=True):
                if count:
                    raise SpanError(
                        f"layer {layer} {copy.strip.piece.name}: wrong checksum in {count} of the "
                        f"rows from {copy.rows[0]} to {copy.rows[-1]}"
                    )

    def _gather(self, order: Gather) -> None:
        for staged, copy in self._copies(order):
            for rows in self._rows(copy, order.load):
                self._ops.gather(staged, rows)

    def _verify(self, order: Fetch | Fill) -> list[tuple[Copy, Tensor]]:
        if isinstance(order, Fill):
            for parcel, data in zip(order.load.parcels, order.parcels, strict=True):
                at = order.offset + parcel.local
                self.memory[at : at + parcel.size] = torch.tensor(np.frombuffer(data, np.uint8))
        found = []
        for staged, copy in self._copies(order):
            damage = torch.zeros(len(copy.layers), dtype=torch.int32, device=self._ops.device)
            for rows in self._rows(copy, order.load):
                self._ops.verify(damage, staged, rows)
            found.append((copy, download(damage)))
        return found

    def _scatter(self, order: Scatter) -> None:
        for staged, copy in self._copies(order):
            spec = self._storage.groups[copy.strip.group].geometry.tensors[copy.strip.tensor]
            if copy.strip.dtype != spec.dtype:
                staged, copy = _convert(staged, copy, spec.width, spec.dtype, self._ops.device)
            for rows in self._rows(copy, order.load):
                self._ops.scatter(staged, rows)

    def _copies(self, order: Order) -> Iterator[tuple[Tensor, Copy]]:
        for parcel in order.load.parcels:
            at = order.offset + parcel.local
            for copy in copies_of(parcel, order.load, self._storage.groups):
                yield self.memory[at : at + parcel.size], copy

    def _rows(self, copy: Copy, load: Load) -> Iterator[Rows]:
        """The paged side of a copy, for each plane."""
        storage, device, (g, t, dtype, piece) = self._storage, self._ops.device, astuple(copy.strip)
        group, spec = storage.groups[g], storage.groups[g].geometry.tensors[t]
        blocks, slots = np.divmod(
            dealt_before(copy.rows, piece.hand % group.dcp, group.dcp), group.page_rows
        )
        first = group.blocks_of(clip(group, load.span_stop, load.cut.start, load.cut.stop)).start
        pages = np.array(load.pages[g])[blocks * (not group.in_place) - first]
        places = upload(np.column_stack((pages, slots, copy.rows)).astype(np.int32), device)

        layer = storage.layers[g].index(copy.layers[0])
        head = piece.first_head - storage.place.heads(spec.heads).start
        for plane, (name, width, _) in enumerate(planes(dtype, spec.width)):
            if dtype == spec.dtype:
                data = storage.planes[g][t][plane]
                data = data[:, layer : layer + len(copy.layers), head : head + piece.heads]
            else:  # only to be verified, for which the shape is enough
                shape = (0, len(copy.layers), piece.heads, 1, width)
                data = torch.empty(shape, dtype=getattr(torch, name), device=device)
            yield Rows(data, places, upload(copy.offsets[plane], device), piece.first_head)


def _convert(
    staged: Tensor, copy: Copy, width: int, dtype: str, device: torch.device
) -> tuple[Tensor, Copy]:
    """The same rows in another dtype, in fresh memory, and where they lie there."""
    count, given = copy.strip.piece.heads * len(copy.rows), []
    for (name, _, size), offsets in zip(planes(copy.strip.dtype, width), copy.offsets, strict=True):
        parts = (staged[at : at + count * size] for at in offsets[:, 0].tolist())
        layers = torch.stack([part.to(device, non_blocking=True) for part in parts])
        given.append(layers.view(getattr(torch, name)).view(len(layers), count, -1))
    values = fp8.widen(*given)
    converted = fp8.quantise(values) if dtype == FP8 else [values.to(getattr(torch, dtype))]

    sizes = np.repeat([count * size for *_, size in planes(dtype, width)], len(copy.layers))
    offsets = np.zeros((len(converted), len(copy.layers), 3), np.int64)
    offsets[..., 0] = (sizes.cumsum() - sizes).reshape(len(converted), -1)
    memory = torch.cat([plane.flatten().view(torch.uint8) for plane in converted])
    return memory, Copy(replace(copy.strip, dtype=dtype), copy.layers, copy.rows, offsets)

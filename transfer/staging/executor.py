"""A rank's side of a transfer: its staging memory, and the kernels between that and its pages.

A transport only ever touches staging. NIXL cannot cancel a read, so late bytes must have no way
into a live page; and reading page by page would be 12 to 42 times slower than in large pieces.
"""

from __future__ import annotations

import asyncio
import dataclasses
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import astuple, replace
from torch import Tensor

from ...cache.groups import PAGE_UNIT
from ...cache.storage import KVStorage
from ...core.aio import when_all
from ...core.dtypes import FP8, row_planes
from ...core.parallel import local_seq_len
from ...kernels import fp8
from ...kernels.device import DeviceQueue, allocate_staging, download, upload
from ...kernels.interface import Ops, StagedRows
from ..span.copies import Copy, copies_of
from ..span.manifest import SpanError
from ..span.span import rows_in_range
from ..span.work import RankChunk
from ..transport.base import TransportFactory
from . import disk
from .commands import CopyIn, Fetch, FileOp, Gather, ReadChunk, Scatter, TransferCommand, WriteChunk


@dataclass(frozen=True)
class _Move:
    """A copy with both of its sides, as the kernels take them."""

    copy: Copy
    staged: Tensor  # its parcel's bytes
    planes: list[StagedRows]  # in the dtype that it is staged in


class Staging:
    def __init__(
        self,
        size: int,
        storage: KVStorage,
        ops: Ops,
        device_queue: DeviceQueue,
        transport_factory: TransportFactory | None,
    ) -> None:
        self.memory = allocate_staging(size, ops.device)
        self.transport = transport_factory(self.memory) if transport_factory else None
        self._storage, self._ops = storage, ops
        self._page_lane = device_queue
        # Work that touches no page need not queue behind steps.
        self._side_lane = DeviceQueue(ops.device, "kvspan-staging", side_stream=True)
        # By buffer. A rank can scatter nothing but what it has itself verified.
        self._verified: dict[int, list[_Move]] = {}

    def execute(self, command: TransferCommand) -> asyncio.Future[None]:
        """Whatever touches pages is in the lane by the time that this returns."""
        if isinstance(command, Gather):
            return asyncio.wrap_future(self._page_lane.submit(self._gather, command))
        if isinstance(command, WriteChunk):
            gather = self._gather if command.tier == "device" else self._gather_from_host
            job = self._page_lane.submit(gather, Gather(command.rank_chunk, command.offset))
            return asyncio.ensure_future(self._stow(command, asyncio.wrap_future(job)))
        if isinstance(command, FileOp):
            return asyncio.ensure_future(asyncio.to_thread(disk.file, command))
        moves = self._verified.pop(command.offset, None)
        if isinstance(command, Scatter):
            assert moves is not None
            # Their index tensors belong to the side lane's stream: keep them until they are used.
            job = self._page_lane.submit(self._scatter, moves, then=lambda _: moves.clear())
            return asyncio.wrap_future(job)
        return asyncio.ensure_future(self._take_in(command))

    def close(self) -> None:
        self._side_lane.close()
        if self.transport:
            self.transport.close()

    async def _stow(self, order: WriteChunk, gathered: asyncio.Future[None]) -> None:
        await gathered
        for parcel in order.rank_chunk.segments:
            staged = self.memory.narrow(0, order.offset + parcel.local_offset, parcel.size)
            data = await asyncio.wrap_future(self._side_lane.submit(download, staged))
            await asyncio.to_thread(disk.write, order.path, parcel.remote_offset, data.numpy())

    async def _take_in(self, order: Fetch | CopyIn | ReadChunk) -> None:
        # What was verified in these bytes, and then abandoned, is about to be overwritten.
        end = order.offset + sum(parcel.size for parcel in order.rank_chunk.segments)
        self._verified = {at: v for at, v in self._verified.items() if not order.offset <= at < end}
        if isinstance(order, Fetch):
            assert self.transport
            reads = [self.transport.read(peer, ranges) for peer, ranges in order.reads]
            await when_all([asyncio.wrap_future(read) for read in reads])
        elif isinstance(order, ReadChunk):
            segments = await asyncio.to_thread(disk.read, order, self._storage.groups)
            order = CopyIn(order.rank_chunk, order.offset, segments)
        job = self._side_lane.submit(self._verify, order, then=_require_sound)
        self._verified[order.offset] = await asyncio.wrap_future(job)

    def _gather(self, order: Gather) -> None:
        for move in self._moves(order):
            for rows in move.planes:
                self._ops.gather(move.staged, rows)

    def _gather_from_host(self, order: Gather) -> None:
        """By way of a small pool of its own, so that it takes no page from the device's."""
        groups, host, wanted = (
            self._storage.groups,
            self._storage.tiers["host"],
            order.rank_chunk.pages,
        )
        size = sum(group.page_bytes * len(own) for group, own in zip(groups, wanted, strict=True))
        pool = torch.empty(size, dtype=torch.uint8, device=self._ops.device)
        pages, at = [[] for _ in groups], 0
        for g, group in enumerate(groups):
            for page in wanted[g]:
                rows = host.narrow(0, page * PAGE_UNIT, group.page_bytes)
                pool.narrow(0, at, group.page_bytes).copy_(rows, non_blocking=True)
                pages[g].append(at // PAGE_UNIT)
                at += group.page_bytes
        for move in self._moves(Gather(replace(order.rank_chunk, pages=pages), order.offset)):
            count = (size - groups[move.copy.strip.group].page_bytes) // PAGE_UNIT + 1
            for rows in move.planes:
                like = rows.data
                form = (count, *like.shape[1:]), like.stride(), like.storage_offset()
                data = pool.view(like.dtype).as_strided(*form)
                self._ops.gather(move.staged, dataclasses.replace(rows, data=data))

    def _verify(self, order: Fetch | CopyIn) -> list[tuple[_Move, Tensor]]:
        """Each move, with its count of damaged rows in each layer."""
        if isinstance(order, CopyIn):
            for parcel, data in zip(order.rank_chunk.segments, order.segments, strict=True):
                at = order.offset + parcel.local_offset
                self.memory[at : at + parcel.size] = torch.tensor(np.frombuffer(data, np.uint8))
        found = []
        for move in self._moves(order):
            damage = torch.zeros(len(move.copy.layers), dtype=torch.int32, device=self._ops.device)
            for rows in move.planes:
                self._ops.verify(damage, move.staged, rows)
            found.append((move, download(damage)))
        return found

    def _scatter(self, moves: list[_Move]) -> None:
        for move in moves:
            staged, copy, own = move.staged, move.copy, move.planes
            spec = self._storage.groups[copy.strip.group].spec.tensors[copy.strip.tensor]
            if copy.strip.dtype != spec.dtype:
                staged, copy = _convert(staged, copy, spec.width, spec.dtype, self._ops.device)
                own = self._planes(copy, own[0].locations)
            for rows in own:
                self._ops.scatter(staged, rows)

    def _moves(self, order: Gather | Fetch | CopyIn) -> list[_Move]:
        """All at once: between two kernels, the processor's caches are cold."""
        moves, places = [], {}
        for parcel in order.rank_chunk.segments:
            at = order.offset + parcel.local_offset
            staged = self.memory[at : at + parcel.size]
            for copy in copies_of(parcel, order.rank_chunk, self._storage.groups):
                rows = copy.strip.group, copy.strip.piece.dcp_rank
                if rows not in places:
                    places[rows] = self._places(copy, order.rank_chunk)
                moves.append(_Move(copy, staged, self._planes(copy, places[rows])))
        return moves

    def _places(self, copy: Copy, load: RankChunk) -> Tensor:
        group = self._storage.groups[copy.strip.group]
        own = local_seq_len(copy.rows, copy.strip.piece.dcp_rank % group.dcp_size, group.dcp_size)
        blocks, slots = np.divmod(own, group.page_rows)
        rows = rows_in_range(
            group, load.first_rows[copy.strip.group], load.cut.start, load.cut.stop
        )
        first = group.blocks_of_rows(rows).start
        pages = np.array(load.pages[copy.strip.group], np.int32)
        places = np.empty((len(own), 3), np.int32)
        places[:, 0] = pages[0 if group.is_recurrent else blocks - first]
        places[:, 1], places[:, 2] = slots, copy.rows
        return upload(places, self._ops.device)

    def _planes(self, copy: Copy, places: Tensor) -> list[StagedRows]:
        storage, device, (g, t, dtype, piece) = self._storage, self._ops.device, astuple(copy.strip)
        spec = storage.groups[g].spec.tensors[t]
        layer = storage.layers[g].index(copy.layers[0])
        head = piece.first_head - storage.rank_info.heads(spec.num_heads).start
        own = []
        for plane, (name, width, _) in enumerate(row_planes(dtype, spec.width)):
            if dtype == spec.dtype:
                data = storage.planes[g][t][plane]
                data = data[:, layer : layer + len(copy.layers), head : head + piece.num_heads]
            else:  # only to be verified, for which the shape is enough
                shape = (0, len(copy.layers), piece.num_heads, 1, width)
                data = torch.empty(shape, dtype=getattr(torch, name), device=device)
            own.append(
                StagedRows(data, places, upload(copy.offsets[plane], device), piece.first_head)
            )
        return own


def _require_sound(verified: list[tuple[_Move, Tensor]]) -> list[_Move]:
    for move, damage in verified:
        copy = move.copy
        for layer, count in zip(copy.layers.tolist(), damage.tolist(), strict=True):
            if count:
                raise SpanError(
                    f"layer {layer} {copy.strip.piece.name}: wrong checksum in {count} of the "
                    f"rows from {copy.rows[0]} to {copy.rows[-1]}"
                )
    return [move for move, _ in verified]


def _convert(
    staged: Tensor, copy: Copy, width: int, dtype: str, device: torch.device
) -> tuple[Tensor, Copy]:
    """The same rows in another dtype, in fresh memory, and where they lie there."""
    count, given = copy.strip.piece.num_heads * len(copy.rows), []
    for (name, _, size), offsets in zip(
        row_planes(copy.strip.dtype, width), copy.offsets, strict=True
    ):
        parts = (staged[at : at + count * size] for at in offsets[:, 0].tolist())
        layers = torch.stack([part.to(device, non_blocking=True) for part in parts])
        given.append(layers.view(getattr(torch, name)).view(len(layers), count, -1))
    values = fp8.dequantise(*given)
    converted = fp8.quantise(values) if dtype == FP8 else [values.to(getattr(torch, dtype))]

    sizes = np.repeat([count * size for *_, size in row_planes(dtype, width)], len(copy.layers))
    offsets = np.zeros((len(converted), len(copy.layers), 3), np.int64)
    offsets[..., 0] = (sizes.cumsum() - sizes).reshape(len(converted), -1)
    memory = torch.cat([plane.flatten().view(torch.uint8) for plane in converted])
    return memory, Copy(replace(copy.strip, dtype=dtype), copy.layers, copy.rows, offsets)

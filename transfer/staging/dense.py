"""A rank's side of a dense span: it checks tiles in staging, and copies them to or from pages.

Shapes: L layers, H heads, N rows, W values in a row.
"""

from __future__ import annotations

import asyncio
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...cache.storage import KVStorage
from ...core.dtypes import FP8, ITEM_SIZE
from ...core.parallel import STRIPE, local_seq_len
from ...kernels import fp8
from ...kernels.device import DeviceQueue, download, upload
from ...kernels.interface import Ops, StagedRows
from ..span.dense import RankTile, Tile
from ..span.manifest import SpanError
from ..transport.base import Transport
from .commands import DenseCommand, GatherTiles, ReceiveTiles, ScatterTiles


class _Location(NamedTuple):
    """Where a rank keeps its rows of a tile."""

    planes: list[Tensor]  # [pages, L, H, rows of a page, W] each
    rows: np.ndarray  # [N, 3]: each row's page, its slot in the page, and its position


class DenseStaging:
    """Executes one rank's dense commands, on the memory and the queues of its `Staging`."""

    def __init__(
        self,
        memory: Tensor,
        transport: Transport | None,
        storage: KVStorage,
        ops: Ops,
        device_queue: DeviceQueue,
        side_queue: DeviceQueue,
    ) -> None:
        self._memory = memory
        self._transport = transport
        self._storage = storage
        self._ops = ops
        self._device_queue = device_queue
        self._side_queue = side_queue

    def execute(self, command: DenseCommand) -> asyncio.Future:
        """Start a command. Any work that touches pages is in the device queue on return."""
        if isinstance(command, ScatterTiles):
            return asyncio.wrap_future(self._device_queue.submit(self._scatter, command))
        if isinstance(command, GatherTiles):
            return asyncio.wrap_future(self._device_queue.submit(self._gather, command, then=_join))
        return asyncio.ensure_future(self._receive(command))

    async def _receive(self, command: ReceiveTiles) -> None:
        if command.peer:
            assert self._transport
            await asyncio.wrap_future(self._transport.read(command.peer, command.reads))
        job = self._side_queue.submit(self._find_extremes, command, then=self._raise_unless_finite)
        await asyncio.wrap_future(job)

    def _find_extremes(self, command: ReceiveTiles) -> list[tuple[Tile, Tensor]]:
        """Return each tile with [L, 2]: its layers' least and greatest values, or NaN."""
        for read in () if command.peer else command.reads:
            data = np.frombuffer(command.data, np.uint8, read.size, read.remote_offset)
            target = self._memory.narrow(0, read.local_offset, read.size)
            if target.is_cpu:
                np.copyto(target.numpy(), data)
            else:
                target.copy_(torch.tensor(data))
        extremes = []
        for rank_tile in command.tiles:
            values = self._view_staged(rank_tile, command.offset)
            extremes.append((rank_tile.tile, download(_extremes_by_layer(values.flatten(1)))))
        return extremes

    def _raise_unless_finite(self, extremes: list[tuple[Tile, Tensor]]) -> None:
        """Refuse values that are not finite, or would not be in the dtype of the pages.

        An fp8 row's scale can hold any value, but its readers give it in the activations' dtype.
        """
        activation_dtype = str(self._ops.activation_dtype).removeprefix("torch.")
        for tile, by_layer in extremes:
            tensor = self._storage.groups[tile.group].spec.tensors[tile.tensor]
            page_dtype = activation_dtype if tensor.dtype == FP8 else tensor.dtype
            is_finite = by_layer.to(getattr(torch, page_dtype)).isfinite().all(1)
            for layer, is_layer_finite in zip(tile.layers, is_finite.tolist(), strict=True):
                if not is_layer_finite:
                    where = f"layer {layer} {tensor.name}"
                    raise SpanError(f"{where}: not all of its values are finite in {page_dtype}")

    def _scatter(self, command: ScatterTiles) -> None:
        device = self._ops.device
        for rank_tile in command.tiles:
            tile = rank_tile.tile
            location = self._locate(rank_tile)
            if not len(location.rows):
                continue
            values = self._view_staged(rank_tile, command.offset)
            if len(location.rows) < tile.stop - tile.start:
                own_rows = upload(location.rows[:, 2] - tile.start, device)
                values = values.to(device, non_blocking=True).index_select(2, own_rows)
            dtype = self._storage.groups[tile.group].spec.tensors[tile.tensor].dtype
            planes = (values,)
            if dtype != tile.dtype:
                values = values.to(device, non_blocking=True)
                planes = (
                    fp8.quantise(values) if dtype == FP8 else (values.to(getattr(torch, dtype)),)
                )
            locations = upload(location.rows, device)
            for plane, pages in zip(planes, location.planes, strict=True):
                offsets = np.zeros((len(plane), 3), np.int64)
                offsets[:, 0] = np.arange(len(plane)) * plane[0].nbytes
                rows = StagedRows(pages, locations, upload(offsets, device))
                self._ops.scatter(plane.flatten().view(torch.uint8), rows)

    def _gather(self, command: GatherTiles) -> list[Tensor]:
        """Return each tile as [L, H, N, W], with only the rows that this rank has."""
        gathered = []
        for rank_tile in command.tiles:
            location = self._locate(rank_tile)
            pages, slots, _ = upload(location.rows, self._ops.device).long().unbind(1)
            planes = [plane[pages, :, :, slots] for plane in location.planes]  # [N, L, H, W]
            values = fp8.dequantise(*planes) if len(planes) > 1 else planes[0]
            values = values.to(getattr(torch, rank_tile.tile.dtype))
            gathered.append(download(values.permute(1, 2, 0, 3).contiguous()))
        return gathered

    def _view_staged(self, rank_tile: RankTile, buffer_offset: int) -> Tensor:
        """Return a tile in staging as [L, H, N, W]."""
        tile = rank_tile.tile
        tensor = self._storage.groups[tile.group].spec.tensors[tile.tensor]
        num_heads = len(self._storage.rank_info.heads(tensor.num_heads))
        shape = torch.Size((len(tile.layers), num_heads, tile.stop - tile.start, tensor.width))
        size = shape.numel() * ITEM_SIZE[tile.dtype]
        staged = self._memory.narrow(0, buffer_offset + rank_tile.offset, size)
        return staged.view(getattr(torch, tile.dtype)).view(shape)

    def _locate(self, rank_tile: RankTile) -> _Location:
        storage = self._storage
        tile = rank_tile.tile
        group = storage.groups[tile.group]
        dcp_rank = storage.rank_info.dcp_rank % group.dcp_size
        positions = np.arange(tile.start, tile.stop, dtype=np.int32)
        positions = positions[positions // STRIPE % group.dcp_size == dcp_rank]
        local_rows = local_seq_len(positions, dcp_rank, group.dcp_size)
        blocks, slots = np.divmod(local_rows, group.page_rows)
        first_block = group.blocks_of_rows(range(tile.start, tile.stop)).start
        pages = np.array(rank_tile.pages, np.int32)
        rows = np.empty((len(positions), 3), np.int32)
        rows[:, 0] = pages[0] if group.is_recurrent else pages[blocks - first_block]
        rows[:, 1] = slots
        rows[:, 2] = positions
        first_layer = storage.layers[tile.group].index(tile.layers[0])
        layers = slice(first_layer, first_layer + len(tile.layers))
        planes = [plane[:, layers] for plane in storage.planes[tile.group][tile.tensor]]
        return _Location(planes, rows)


def _extremes_by_layer(values: Tensor) -> Tensor:
    """Reduce [L, n] to [L, 2], which is finite exactly where a layer's values all are."""
    if not values.is_cpu:
        return torch.stack(values.aminmax(dim=1), 1)
    # torch reduces 16-bit floats slowly on a CPU. The bits of a float, read as an integer, order it
    # by magnitude within its sign, with NaN above infinity. The largest signed integer is thus the
    # largest positive value, and the largest unsigned one is the most negative.
    size = values.element_size()
    bits = values.view(torch.uint8).numpy().view(f"i{size}")
    extremes = np.empty((len(bits), 2), bits.dtype)
    for layer, layer_bits in enumerate(bits):  # so that the second pass finds it in the CPU's cache
        extremes[layer] = layer_bits.view(f"u{size}").max().view(bits.dtype), layer_bits.max()
    return torch.from_numpy(extremes).view(values.dtype)


def _join(tensors: list[Tensor]) -> bytes:
    return b"".join(tensor.flatten().view(torch.uint8).numpy().data for tensor in tensors)

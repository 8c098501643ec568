"""A rank's side of a transfer: its staging memory, and the copies between that and its pages.

A transport only ever touches staging, for two reasons. NIXL cannot cancel a read, so late bytes
must have no way into a live page. And reading page by page would be 12 to 42 times slower than
reading large segments.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import dataclasses
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ...cache.groups import PAGE_UNIT
from ...cache.storage import KVStorage
from ...core.aio import in_daemon_thread, when_all
from ...core.dtypes import FP8, row_planes
from ...core.parallel import local_seq_len
from ...kernels import fp8
from ...kernels.device import DeviceQueue, allocate_staging, download, upload
from ...kernels.interface import Ops, StagedRows
from ..span.copies import SliceCopy, plan_copies
from ..span.manifest import SpanError
from ..span.span import rows_in_range
from ..span.work import RankChunk
from ..transport.base import TransportFactory
from . import disk
from .commands import (
    CopyIn,
    DenseCommand,
    Fetch,
    FileOp,
    Gather,
    ReadChunk,
    Scatter,
    TransferCommand,
    WriteChunk,
)
from .dense import DenseStaging
from .progress import StepProgress


@dataclass(frozen=True)
class _BoundCopy:
    """A copy that is bound to staging and to pages, in the form that the kernels take."""

    copy: SliceCopy
    staged: Tensor  # the bytes of its segment
    planes: list[StagedRows]  # in the dtype that it has in staging


class Staging:
    """One rank's staging memory and transport. It executes that rank's transfer commands.

    `device_queue` is the queue that runs the rank's steps, so gathers and scatters are ordered
    with those. The rank reports its steps to `progress`.
    """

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
        self.progress = StepProgress()
        self._storage = storage
        self._ops = ops
        self._device_queue = device_queue
        # Verifying touches no page, and need not wait behind steps. Nor need an early gather.
        self._side_queue = DeviceQueue(ops.device, "kvspan-staging", side_stream=True)
        self._dense = DenseStaging(
            self.memory, self.transport, storage, ops, device_queue, self._side_queue
        )
        # By buffer offset. A rank can scatter only what it has verified itself.
        self._verified: dict[int, list[_BoundCopy]] = {}

    def execute(self, command: TransferCommand) -> asyncio.Future[None]:
        """Start a command. On return, any work on pages has its place in the device queue."""
        if isinstance(command, DenseCommand):
            return self._dense.execute(command)
        if isinstance(command, Gather):
            return asyncio.wrap_future(self._start_gather(command))
        if isinstance(command, WriteChunk):
            gather = self._gather if command.tier == "device" else self._gather_from_host
            job = self._device_queue.submit(gather, command.rank_chunk, command.offset)
            return asyncio.ensure_future(self._write_chunk(command, asyncio.wrap_future(job)))
        if isinstance(command, FileOp):
            return asyncio.ensure_future(asyncio.to_thread(disk.run_file_op, command))
        copies = self._verified.pop(command.offset, None)
        if isinstance(command, Scatter):
            assert copies is not None
            # The index tensors belong to the side stream, so keep them until the scatter has run.
            job = self._device_queue.submit(self._scatter, copies, then=lambda _: copies.clear())
            return asyncio.wrap_future(job)
        return asyncio.ensure_future(self._receive(command))

    def close(self) -> None:
        self._side_queue.close()
        if self.transport:
            self.transport.close()

    def _start_gather(self, command: Gather) -> Future[None]:
        """Gather in the device queue's order or, if the command names its step, ahead of that.

        An early gather runs beside the steps. It still keeps its place in the device queue, where
        an empty job waits for it, because the jobs that follow may overwrite its pages.
        """
        step_id = command.after_step
        arguments = (command.rank_chunk, command.offset)
        layers = self._storage.rank_info.layers
        stop_layer = command.rank_chunk.cut.stop_layer
        # If its turn comes right after its last layer, waiting for it would only idle the device.
        is_next = step_id == self.progress.latest_step and stop_layer >= layers.stop
        if step_id is None or is_next:
            return self._device_queue.submit(self._gather, *arguments)
        if stop_layer <= layers.start:  # an earlier pipeline stage has the whole chunk
            stop_layer = 0
        cached = self.progress.when_cached(step_id, stop_layer)
        gathered = self._side_queue.submit_after(cached, self._gather, *arguments)
        self._device_queue.submit(concurrent.futures.wait, [gathered])
        return gathered

    async def _write_chunk(self, command: WriteChunk, gathered: asyncio.Future[None]) -> None:
        await gathered
        for segment in command.rank_chunk.segments:
            staged = self.memory.narrow(0, command.offset + segment.local_offset, segment.size)
            if not staged.is_cpu:
                staged = await asyncio.wrap_future(self._side_queue.submit(download, staged))
            await in_daemon_thread(
                disk.write_segment, command.path, segment.remote_offset, staged.numpy()
            )

    async def _read_chunk(self, command: ReadChunk) -> None:
        """Read a chunk from files into staging, by way of pinned memory if that is on a GPU."""
        segments = command.rank_chunk.segments
        size = max((segment.local_offset + segment.size for segment in segments), default=0)
        staged = self.memory.narrow(0, command.offset, size)
        on_host = staged
        if not staged.is_cpu:
            allocate = partial(torch.empty, size, dtype=torch.uint8, pin_memory=True)
            on_host = await asyncio.wrap_future(self._side_queue.submit(allocate))
        await in_daemon_thread(disk.read_segments, command, self._storage.groups, on_host.numpy())
        if not staged.is_cpu:
            copy = partial(staged.copy_, on_host, non_blocking=True)
            await asyncio.wrap_future(self._side_queue.submit(copy))

    async def _receive(self, command: Fetch | CopyIn | ReadChunk) -> None:
        """Bring a chunk into staging and verify it, so that a Scatter may follow."""
        # Forget any chunk that was verified in these bytes and then abandoned.
        start = command.offset
        stop = start + sum(segment.size for segment in command.rank_chunk.segments)
        self._verified = {
            offset: copies
            for offset, copies in self._verified.items()
            if not start <= offset < stop
        }
        if isinstance(command, Fetch):
            assert self.transport
            reads = [self.transport.read(peer, ranges) for peer, ranges in command.reads]
            await when_all([asyncio.wrap_future(read) for read in reads])
        elif isinstance(command, ReadChunk):
            await self._read_chunk(command)
        job = self._side_queue.submit(self._verify, command, then=_raise_if_damaged)
        self._verified[command.offset] = await asyncio.wrap_future(job)

    def _gather(self, rank_chunk: RankChunk, offset: int) -> None:
        for bound in self._bind_copies(rank_chunk, offset):
            for rows in bound.planes:
                self._ops.gather(bound.staged, rows)

    def _gather_from_host(self, rank_chunk: RankChunk, offset: int) -> None:
        """Gather host pages through a temporary pool, so as to take no page of the device's."""
        pool, pages = self._upload_host_pages(rank_chunk.pages)
        for bound in self._bind_copies(replace(rank_chunk, pages=pages), offset):
            group = self._storage.groups[bound.copy.tensor_slice.group]
            num_page_ids = (len(pool) - group.page_bytes) // PAGE_UNIT + 1
            for rows in bound.planes:
                # View the temporary pool in the same way as `rows.data` views the device's pool.
                data = pool.view(rows.data.dtype).as_strided(
                    size=(num_page_ids, *rows.data.shape[1:]),
                    stride=rows.data.stride(),
                    storage_offset=rows.data.storage_offset(),
                )
                self._ops.gather(bound.staged, dataclasses.replace(rows, data=data))

    def _upload_host_pages(self, host_pages: list[list[int]]) -> tuple[Tensor, list[list[int]]]:
        """Copy host pages to a new pool on the device. Return it, and their ids in it by group."""
        by_group = list(zip(self._storage.groups, host_pages, strict=True))
        host_pool = self._storage.tiers["host"]
        size = sum(group.page_bytes * len(pages) for group, pages in by_group)
        pool = torch.empty(size, dtype=torch.uint8, device=self._ops.device)
        new_pages = [[] for _ in by_group]
        position = 0
        for g, (group, pages) in enumerate(by_group):
            for page in pages:
                source = host_pool.narrow(0, page * PAGE_UNIT, group.page_bytes)
                pool.narrow(0, position, group.page_bytes).copy_(source, non_blocking=True)
                new_pages[g].append(position // PAGE_UNIT)
                position += group.page_bytes
        return pool, new_pages

    def _verify(self, command: Fetch | CopyIn | ReadChunk) -> list[tuple[_BoundCopy, Tensor]]:
        """Check a staged chunk. Return each copy with its number of damaged rows by layer."""
        if isinstance(command, CopyIn):
            for segment, data in zip(command.rank_chunk.segments, command.segments, strict=True):
                start = command.offset + segment.local_offset
                values = torch.tensor(np.frombuffer(data, np.uint8))
                self.memory[start : start + segment.size] = values
        results = []
        for bound in self._bind_copies(command.rank_chunk, command.offset):
            num_layers = len(bound.copy.layers)
            num_damaged = torch.zeros(num_layers, dtype=torch.int32, device=self._ops.device)
            for rows in bound.planes:
                self._ops.verify(num_damaged, bound.staged, rows)
            results.append((bound, download(num_damaged)))
        return results

    def _scatter(self, copies: list[_BoundCopy]) -> None:
        for bound in copies:
            staged = bound.staged
            planes = bound.planes
            tensor_slice = bound.copy.tensor_slice
            tensor = self._storage.groups[tensor_slice.group].spec.tensors[tensor_slice.tensor]
            if tensor_slice.dtype != tensor.dtype:
                staged, copy = _convert_dtype(bound, tensor.width, tensor.dtype, self._ops.device)
                planes = self._bind_planes(copy, planes[0].locations)
            for rows in planes:
                self._ops.scatter(staged, rows)

    def _bind_copies(self, rank_chunk: RankChunk, offset: int) -> list[_BoundCopy]:
        """Prepare all of a chunk's copies at once, since a kernel leaves the CPU's caches cold."""
        copies = []
        locations = {}  # slices of the same group and the same tokens share them
        for segment in rank_chunk.segments:
            start = offset + segment.local_offset
            staged = self.memory[start : start + segment.size]
            for copy in plan_copies(segment, rank_chunk, self._storage.groups):
                key = (copy.tensor_slice.group, copy.tensor_slice.piece.dcp_rank)
                if key not in locations:
                    locations[key] = self._locate_rows(copy, rank_chunk)
                copies.append(_BoundCopy(copy, staged, self._bind_planes(copy, locations[key])))
        return copies

    def _locate_rows(self, copy: SliceCopy, rank_chunk: RankChunk) -> Tensor:
        """Return [rows, 3]: each row's page, its slot in the page, and its sequence position."""
        g = copy.tensor_slice.group
        group = self._storage.groups[g]
        dcp_rank = copy.tensor_slice.piece.dcp_rank % group.dcp_size
        local_rows = local_seq_len(copy.rows, dcp_rank, group.dcp_size)
        blocks, slots = np.divmod(local_rows, group.page_rows)
        cut = rank_chunk.cut
        chunk_rows = rows_in_range(group, rank_chunk.first_rows[g], cut.start, cut.stop)
        first_block = group.blocks_of_rows(chunk_rows).start
        pages = np.array(rank_chunk.pages[g], np.int32)
        locations = np.empty((len(local_rows), 3), np.int32)
        locations[:, 0] = pages[0] if group.is_recurrent else pages[blocks - first_block]
        locations[:, 1] = slots
        locations[:, 2] = copy.rows
        return upload(locations, self._ops.device)

    def _bind_planes(self, copy: SliceCopy, locations: Tensor) -> list[StagedRows]:
        """Return the kernels' arguments for each plane of a copy."""
        storage = self._storage
        device = self._ops.device
        tensor_slice = copy.tensor_slice
        piece = tensor_slice.piece
        tensor = storage.groups[tensor_slice.group].spec.tensors[tensor_slice.tensor]
        local_layer = storage.layers[tensor_slice.group].index(copy.layers[0])
        local_head = piece.first_head - storage.rank_info.heads(tensor.num_heads).start
        layers = slice(local_layer, local_layer + len(copy.layers))
        heads = slice(local_head, local_head + piece.num_heads)
        planes = []
        for plane, (dtype, width, _) in enumerate(row_planes(tensor_slice.dtype, tensor.width)):
            if tensor_slice.dtype == tensor.dtype:
                data = storage.planes[tensor_slice.group][tensor_slice.tensor][plane]
                data = data[:, layers, heads]
            else:  # rows of another dtype are only verified, which needs a shape but no pages
                shape = (0, len(copy.layers), piece.num_heads, 1, width)
                data = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            offsets = upload(copy.offsets[plane], device)
            planes.append(StagedRows(data, locations, offsets, piece.first_head))
        return planes


def _raise_if_damaged(results: list[tuple[_BoundCopy, Tensor]]) -> list[_BoundCopy]:
    """Return the copies of `_verify`'s results, or raise SpanError if any checksum was wrong."""
    for bound, num_damaged in results:
        copy = bound.copy
        for layer, count in zip(copy.layers.tolist(), num_damaged.tolist(), strict=True):
            if count:
                raise SpanError(
                    f"layer {layer} {copy.tensor_slice.piece.name}: wrong checksum in {count} of "
                    f"the rows from {copy.rows[0]} to {copy.rows[-1]}"
                )
    return [bound for bound, _ in results]


def _convert_dtype(
    bound: _BoundCopy, width: int, dtype: str, device: torch.device
) -> tuple[Tensor, SliceCopy]:
    """Convert staged rows to `dtype`. Return their new memory, and a copy that locates them."""
    copy = bound.copy
    num_layers = len(copy.layers)
    num_rows = copy.tensor_slice.piece.num_heads * len(copy.rows)
    staged_planes = []
    for plane, (plane_dtype, _, row_bytes) in enumerate(row_planes(copy.tensor_slice.dtype, width)):
        layers = [
            bound.staged[start : start + num_rows * row_bytes].to(device, non_blocking=True)
            for start in copy.offsets[plane, :, 0].tolist()
        ]
        stacked = torch.stack(layers).view(getattr(torch, plane_dtype))
        staged_planes.append(stacked.view(num_layers, num_rows, -1))
    values = fp8.dequantise(*staged_planes)
    planes = fp8.quantise(values) if dtype == FP8 else [values.to(getattr(torch, dtype))]

    layer_bytes = [num_rows * row_bytes for _, _, row_bytes in row_planes(dtype, width)]
    sizes = np.repeat(layer_bytes, num_layers)
    offsets = np.zeros((len(planes), num_layers, 3), np.int64)
    offsets[..., 0] = (sizes.cumsum() - sizes).reshape(len(planes), -1)
    memory = torch.cat([plane.flatten().view(torch.uint8) for plane in planes])
    tensor_slice = replace(copy.tensor_slice, dtype=dtype)
    return memory, SliceCopy(tensor_slice, copy.layers, copy.rows, offsets)

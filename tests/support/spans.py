"""Both ends of a transfer with no model: random geometries, known contents, real kernels."""

import asyncio
import functools

import torch
from hypothesis import strategies as st

from kvspan.cache.groups import build_groups
from kvspan.cache.pool import PagePool
from kvspan.cache.request_blocks import RequestBlocks
from kvspan.cache.spec import INDEX, KVCacheSpec, TensorSpec
from kvspan.cache.storage import KVStorage
from kvspan.core.aio import when_all
from kvspan.core.parallel import ParallelConfig
from kvspan.kernels.device import DeviceQueue
from kvspan.kernels.select import select_ops
from kvspan.transfer.receiver import receive_span
from kvspan.transfer.span.export_plan import ExportPlan
from kvspan.transfer.span.span import Span
from kvspan.transfer.staging.allocator import StagingAllocator
from kvspan.transfer.staging.commands import CopyIn, Gather
from kvspan.transfer.staging.executor import Staging

STAGING = 1 << 19
ops_for = functools.cache(select_ops)


def attention(heads, width, dtype="float32", reach="full", extent=0):
    tensors = tuple(TensorSpec(name, heads, ("dim",), (width,), dtype) for name in ("key", "value"))
    return KVCacheSpec(reach, tensors, reach, extent)


def recurrent(heads, size, dtype="float32"):
    state = TensorSpec("state", heads, ("key", "value"), (size, size), "float32")
    tail = TensorSpec("tail", max(1, heads // 2), ("tap", "dim"), (3, size), dtype)
    return KVCacheSpec("recurrent", (state, tail), "recurrent")


def latent(width, dtype="float32"):
    return KVCacheSpec("latent", (TensorSpec("latent", 1, ("dim",), (width,), dtype),))


def pooled(width, dtype="float32"):
    return KVCacheSpec(INDEX, (TensorSpec("pooled", 1, ("dim",), (width,), dtype),), stride=4)


@st.composite
def models(draw, dtypes=("float32", "bfloat16")):
    heads, widths = st.sampled_from([1, 2, 4, 8]), st.sampled_from([8, 16, 24])
    dtype, extent = draw(st.sampled_from(dtypes)), draw(st.integers(1, 70))
    kinds = [
        (attention(draw(heads), draw(widths), dtype),),
        (attention(draw(heads), draw(widths), dtype, "sliding", extent),),
        (attention(draw(heads), draw(widths), dtype, "chunked", extent),),
        (recurrent(draw(heads), 8, dtype),),
        (latent(draw(widths), dtype),),
        (latent(draw(widths), dtype), pooled(8, dtype)),
    ]
    return tuple(draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=6)))


@st.composite
def layouts(draw, caches):
    tp = draw(st.sampled_from([1, 2, 4]))
    heads = [g.tensors[0].num_heads for layer in caches for g in layer if g.splits_by_token]
    dcps = [dcp for dcp in (1, 2, 4) if dcp <= max(1, tp // max(heads, default=tp))]
    pp = draw(st.integers(1, min(3, len(caches))))
    return ParallelConfig(len(caches), tp, pp, draw(st.sampled_from(dcps[::-1])))


class End:
    """A worker's cache, with one sequence that can resume at `length`, on scattered pages."""

    def __init__(
        self, caches, length, layout=None, block=16, kv_dtype="auto", kernels="c", lacks=(0, 0)
    ):
        groups = build_groups(caches, block, layout, kv_dtype)
        self.equip(groups, (len(groups) + 1) * (length // block + 6), kernels)
        self.length = length
        self.neighbour, self.req_blocks = RequestBlocks(self.pool), RequestBlocks(self.pool)
        spare = RequestBlocks(self.pool)
        assert spare.allocate(0, 2 * block) and self.neighbour.allocate(0, 1)
        spare.release()
        assert self.req_blocks.allocate(length, length + 1)
        self.span = Span(groups, "model", f"{length} tokens", length, *lacks)

    def equip(self, groups, pages, kernels, host_size=0):
        self.groups, self.layout, ops = groups, groups[0].parallel, ops_for("float32", kernels)
        size, ranks = pages * max(g.page_bytes for g in groups), range(self.layout.world_size)
        self.storages = [KVStorage(groups, size, 1, 1, ops, rank, host_size) for rank in ranks]
        self.lane = DeviceQueue(ops.device, "test")
        self.stagings = [Staging(STAGING, s, ops, self.lane, None) for s in self.storages]
        for storage in self.storages:
            storage.pool.fill_(0xFF)
        self.staging_allocator, self.pool = StagingAllocator(STAGING), PagePool(groups, size)

    def execute_transfer(self, orders):
        return when_all([s.execute(order) for s, order in zip(self.stagings, orders, strict=True)])

    def snapshot(self):
        self.lane.submit(lambda: None).result()
        return torch.cat([storage.pool for storage in self.storages])

    def shares(self, lacks=(0, 0)):
        """For each tensor on each rank: its key, its heads and lacking rows, and where those lie.

        Worked out from the documented rules, with none of the transfer's own arithmetic.
        """
        tp, dcp = self.layout.tp, self.layout.dcp
        for rank, storage in enumerate(self.storages):
            for g, group in enumerate(self.groups):
                geometry, hands = group.spec, dcp if group.spec.splits_by_token else 1
                own = [r for r in range(self.length + 1) if r // 16 % hands == rank % hands]
                since = (
                    lacks[0] if geometry.reach == "full" else 0 if group.is_recurrent else lacks[1]
                )
                needed = geometry.rows_needed(self.length)
                needed = range(max(needed.start, since // geometry.stride), needed.stop)
                local = [0 if group.is_recurrent else i for i, r in enumerate(own) if r in needed]
                blocks = [range(i // group.page_rows, i // group.page_rows + 1) for i in local]
                pages = torch.tensor([self.req_blocks.pages(g, b)[0] for b in blocks], dtype=int)
                slots = torch.tensor([i % group.page_rows for i in local], dtype=int)
                rows = torch.tensor([r for r in own if r in needed], dtype=int)
                for layer in storage.layers[g]:
                    for spec in geometry.tensors:
                        first = rank % tp * spec.num_heads // tp
                        heads = slice(first, first + max(1, spec.num_heads // tp))
                        paged = storage.layer(layer)[spec.name]
                        planes = [p for p in (paged.data, paged.scales) if p is not None]
                        yield (layer, spec.name), heads, rows, planes, pages, slots

    def write(self, contents, lacks=(0, 0)):
        """`contents(key, dtype)` gives a whole tensor's planes, each [row, head, width]."""
        for key, heads, rows, planes, pages, slots in self.shares(lacks):
            for plane, whole in zip(planes, contents(key, planes[0].dtype), strict=True):
                bits(plane)[pages, :, slots] = bits(whole)[rows, heads]


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def random_values(caches, length):
    generator = torch.Generator().manual_seed(length)
    return {
        (layer, spec.name): torch.randn(length, spec.num_heads, spec.width, generator=generator)
        for layer, geometries in enumerate(caches)
        for geometry in geometries
        for spec in geometry.tensors
    }


class DirectFeed:
    """Gathers on the sender and hands the bytes over, as a transport would, or as `damage` says."""

    peer = "test"

    def __init__(self, sender, receiver, chunk_bytes):
        self.sender, self.offering = sender, ExportPlan(sender.span, receiver.layout, chunk_bytes)
        self.offered = self.offering.manifest
        self.damage = lambda chunk, rank, segments: segments
        self.fetched = 0
        self._turn = asyncio.Lock()

    async def offer(self):
        return self.offered, self.sender.layout.world_size

    async def wait_for_chunk(self, chunk):
        pass

    async def fetch(self, chunk, loads, buffer, ranks):
        self.fetched += 1
        async with self._turn:
            gathers = [
                Gather(load, 0) for load in self.offering.rank_chunks(chunk, self.sender.req_blocks)
            ]
            await self.sender.execute_transfer(gathers)
            fills = []
            for rank, load in enumerate(loads):
                held = [
                    self.sender.stagings[p.sender_rank].memory[p.remote_offset :]
                    for p in load.segments
                ]
                data = [
                    m[: p.size].numpy().tobytes() for m, p in zip(held, load.segments, strict=True)
                ]
                fills.append(CopyIn(load, buffer.offset, self.damage(chunk, rank, data)))
        buffer.attach_job(ranks.execute_transfer(fills))
        await buffer.wait_for_job()


def deliver(feed, receiver):
    async def run():
        try:
            return await receive_span(
                feed, receiver.span, receiver.req_blocks, receiver.staging_allocator, receiver
            )
        finally:
            while receiver.staging_allocator.num_buffers:
                await asyncio.sleep(0.001)

    return asyncio.run(run())

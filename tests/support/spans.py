"""Both ends of a transfer with no model: random cache specs, known contents, real kernels."""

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

STAGING_BYTES = 1 << 19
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
    """A strategy for the cache specs of each layer of a model."""
    heads = st.sampled_from([1, 2, 4, 8])
    widths = st.sampled_from([8, 16, 24])
    dtype = draw(st.sampled_from(dtypes))
    extent = draw(st.integers(1, 70))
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
    """A strategy for the ParallelConfigs that suit a model."""
    tp = draw(st.sampled_from([1, 2, 4]))
    specs = [spec for layer in caches for spec in layer]
    heads = [spec.tensors[0].num_heads for spec in specs if spec.splits_by_token]
    dcps = [dcp for dcp in (1, 2, 4) if dcp <= max(1, tp // max(heads, default=tp))]
    pp = draw(st.integers(1, min(3, len(caches))))
    return ParallelConfig(len(caches), tp, pp, draw(st.sampled_from(dcps[::-1])))


class FakeWorker:
    """A worker's cache and staging, with one request that can resume at `length`.

    The request's pages are scattered, and lie beside those of `other_blocks`.
    """

    def __init__(
        self, caches, length, parallel=None, block=16, kv_dtype="auto", kernels="c", starts=(0, 0)
    ):
        groups = build_groups(caches, block, parallel, kv_dtype)
        self.build_ranks(groups, (len(groups) + 1) * (length // block + 6), kernels)
        self.length = length
        self.other_blocks = RequestBlocks(self.pool)
        self.req_blocks = RequestBlocks(self.pool)
        spare = RequestBlocks(self.pool)
        assert spare.allocate(0, 2 * block)
        assert self.other_blocks.allocate(0, 1)
        spare.release()
        assert self.req_blocks.allocate(length, length + 1)
        self.span = Span(groups, "model", f"{length} tokens", length, *starts)

    def build_ranks(self, groups, num_pages, kernels, host_size=0):
        ops = ops_for("float32", kernels)
        size = num_pages * max(group.page_bytes for group in groups)
        self.groups = groups
        self.parallel = groups[0].parallel
        self.storages = [
            KVStorage(groups, size, 1, 1, ops, rank, host_size)
            for rank in range(self.parallel.world_size)
        ]
        self.device_queue = DeviceQueue(ops.device, "test")
        self.stagings = [
            Staging(STAGING_BYTES, storage, ops, self.device_queue, transport_factory=None)
            for storage in self.storages
        ]
        self.wipe_pages()
        self.staging_allocator = StagingAllocator(STAGING_BYTES)
        self.pool = PagePool(groups, size)

    def execute_transfer(self, commands):
        by_rank = zip(self.stagings, commands, strict=True)
        return when_all([staging.execute(command) for staging, command in by_rank])

    def wipe_pages(self):
        for storage in self.storages:
            storage.pool.fill_(0xFF)

    def dump_pages(self):
        """Return a copy of every byte of every rank's pages, once all queued work has run."""
        self.device_queue.submit(lambda: None).result()
        return torch.cat([storage.pool for storage in self.storages])

    def shards(self, starts=(0, 0)):
        """Yield, for each tensor on each rank: its key, its heads and rows, and where those lie.

        This follows the documented rules, and uses none of the transfer's own arithmetic.
        """
        tp = self.parallel.tp
        for rank, storage in enumerate(self.storages):
            for g, group in enumerate(self.groups):
                rows, pages, slots = self._locate_rows(rank, g, starts)
                for layer in storage.layers[g]:
                    for tensor in group.spec.tensors:
                        first_head = rank % tp * tensor.num_heads // tp
                        heads = slice(first_head, first_head + max(1, tensor.num_heads // tp))
                        paged = storage.layer(layer)[tensor.name]
                        planes = [p for p in (paged.data, paged.scales) if p is not None]
                        yield (layer, tensor.name), heads, rows, planes, pages, slots

    def write(self, contents, starts=(0, 0)):
        """Fill the pages. `contents(key, dtype)` gives a tensor's planes, as [row, head, width]."""
        for key, heads, rows, planes, pages, slots in self.shards(starts):
            for plane, whole in zip(planes, contents(key, planes[0].dtype), strict=True):
                bits(plane)[pages, :, slots] = bits(whole)[rows, heads]

    def _locate_rows(self, rank, g, starts):
        """Return the rows that a span has for one rank and group, with their pages and slots."""
        group = self.groups[g]
        dcp = self.parallel.dcp if group.spec.splits_by_token else 1
        held = [row for row in range(self.length + 1) if row // 16 % dcp == rank % dcp]
        needed = span_rows(group.spec, self.length, starts)
        rows = [row for row in held if row in needed]
        local_rows = [0 if group.is_recurrent else i for i, row in enumerate(held) if row in needed]
        blocks = [i // group.page_rows for i in local_rows]
        pages = [self.req_blocks.pages(g, range(block, block + 1))[0] for block in blocks]
        slots = [i % group.page_rows for i in local_rows]
        return [torch.tensor(values, dtype=int) for values in (rows, pages, slots)]


def span_rows(spec, length, starts):
    """Return the rows of one layer in a span with these `start` and `window_start`."""
    start, window_start = starts
    first_token = {"full": start, "recurrent": 0}.get(spec.reach, window_start)
    needed = spec.rows_needed(length)
    return range(max(needed.start, first_token // spec.stride), needed.stop)


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def random_values(caches, length):
    """Return [row, head, width] values for every tensor, by (layer, name)."""
    generator = torch.Generator().manual_seed(length)
    return {
        (layer, t.name): torch.randn(length, t.num_heads, t.width, generator=generator)
        for layer, specs in enumerate(caches)
        for spec in specs
        for t in spec.tensors
    }


class DirectReader:
    """A ChunkReader that gathers on the sender and copies the bytes in place of a transport.

    A test may replace `manifest`, or set `damage` to change the bytes on their way.
    """

    peer = "test"

    def __init__(self, sender, receiver, chunk_bytes):
        self.sender = sender
        self.plan = ExportPlan(sender.span, receiver.parallel, chunk_bytes)
        self.manifest = self.plan.manifest
        self.damage = lambda chunk, rank, segments: segments
        self.num_fetched = 0
        self._lock = asyncio.Lock()  # every chunk is gathered at offset 0

    async def offer(self):
        return self.manifest, self.sender.parallel.world_size

    async def wait_for_chunk(self, chunk):
        pass

    async def fetch(self, chunk, rank_chunks, buffer, executor):
        self.num_fetched += 1
        commands = []
        async with self._lock:
            await self._gather(chunk)
            for rank, rank_chunk in enumerate(rank_chunks):
                data = [self._read_segment(segment) for segment in rank_chunk.segments]
                commands.append(CopyIn(rank_chunk, buffer.offset, self.damage(chunk, rank, data)))
        buffer.attach_job(executor.execute_transfer(commands))
        await buffer.wait_for_job()

    async def _gather(self, chunk):
        rank_chunks = self.plan.rank_chunks(chunk, self.sender.req_blocks)
        await self.sender.execute_transfer([Gather(rank_chunk, 0) for rank_chunk in rank_chunks])

    def _read_segment(self, segment):
        memory = self.sender.stagings[segment.sender_rank].memory
        return memory.narrow(0, segment.remote_offset, segment.size).numpy().tobytes()


def deliver(reader, receiver):
    """Receive the reader's span, and wait until the receiver's staging is free again."""

    async def run():
        allocator = receiver.staging_allocator
        try:
            return await receive_span(
                reader, receiver.span, receiver.req_blocks, allocator, executor=receiver
            )
        finally:
            while allocator.num_buffers:
                await asyncio.sleep(0.001)

    return asyncio.run(run())

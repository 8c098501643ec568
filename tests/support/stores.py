"""A prefix cache that can be saved and restored, with no model: every row's value is known."""

import asyncio
import itertools

import torch

from kvspan.cache.groups import build_groups
from kvspan.cache.keys import TokenChain
from kvspan.cache.prefix import CacheHandle, PrefixCache
from kvspan.cache.request_blocks import RequestBlocks
from kvspan.core.prompt import Prompt
from kvspan.transfer.snapshot.directory import WorkerName, find_snapshots, next_generation
from kvspan.transfer.snapshot.restore import restore_snapshots
from kvspan.transfer.snapshot.save import SnapshotContext, SnapshotWriter
from support.spans import FakeWorker, bits

NAME = WorkerName("decode", 0)


def text(*runs):
    """`text((40, 1), (9, 2))` is 40 tokens of one kind, and then 9 of another."""
    return [(seed * 101 + at) % 500 for length, seed in runs for at in range(length)]


class Store(FakeWorker):
    """A fake worker with a prefix cache."""

    def __init__(
        self, caches, parallel=None, block=16, pages=200, host_size=0, kernels="c", model="model"
    ):
        self.build_ranks(build_groups(caches, block, parallel), pages, kernels, host_size)
        self.cache = PrefixCache(self.pool, host_size)
        self.context = SnapshotContext(
            self.cache, self.staging_allocator, self, model, roundings=()
        )
        self._tensors = {
            (layer, tensor.name): (tensor, spec.stride)
            for layer, specs in enumerate(caches)
            for spec in specs
            for tensor in spec.tensors
        }

    def execute_transfer(self, commands):
        self.flush()
        return super().execute_transfer(commands)

    def flush(self):
        copies = self.cache.take_copies()
        for storage in self.storages:
            self.device_queue.submit(storage.copy, copies).result()

    def compute(self, *texts):
        """Cache each text so that it resumes at its end, as a request would."""
        for tokens in texts:
            cache_handle = self._resume(tokens, len(tokens) + 1)
            self.write(self._contents(tokens))
            self.cache.store(cache_handle, len(tokens), last=True)
            self._release(cache_handle)
        return self

    def match(self, tokens):
        return self.cache.match(TokenChain(self.context.model, Prompt(tokens)), len(tokens))

    def has(self, tokens):
        """Return whether the cache resumes at the end of `tokens`. If so, check every row."""
        if self.match(tokens).position < len(tokens):
            return False
        cache_handle = self._resume(tokens, len(tokens))
        contents = self._contents(tokens)
        for key, heads, rows, planes, pages, slots in self.shards():
            for plane, whole in zip(planes, contents(key, planes[0].dtype), strict=True):
                assert torch.equal(bits(plane)[pages, :, slots], bits(whole)[rows, heads]), key
        self._release(cache_handle)
        return True

    async def save_async(self, folder, max_file_bytes=1 << 30, name=NAME):
        files = name.file_names(self.parallel, next_generation(folder, name))
        paths = [folder / file for file in files]
        return await SnapshotWriter(self.context, paths, max_file_bytes).save()

    def save(self, *arguments, **options):
        return self._run(self.save_async(*arguments, **options))

    def restore(self, folder, name=NAME, workers=(NAME,), max_model_len=10_000):
        snapshots = find_snapshots(folder, self.context.model, name, workers)
        self.restored = self._run(restore_snapshots(self.context, snapshots, max_model_len))
        return self

    def _run(self, job):
        async def run():
            try:
                return await job
            finally:
                while self.staging_allocator.num_buffers:
                    await asyncio.sleep(0.001)
                assert not any(sum(tree.pool.num_in_use) for tree in self.cache.trees)

        return asyncio.run(run())

    def _resume(self, tokens, stop):
        cache_handle = CacheHandle(
            TokenChain(self.context.model, Prompt(tokens)), RequestBlocks(self.pool)
        )
        assert self.cache.resume(cache_handle, self.match(tokens), len(tokens), stop)
        self.flush()
        self.req_blocks = cache_handle.req_blocks
        self.length = len(tokens)
        return cache_handle

    def _release(self, cache_handle):
        self.cache.release(cache_handle)
        cache_handle.req_blocks.release()

    def _contents(self, tokens):
        """Make whole numbers that depend on all earlier tokens. checkpoint-v1/ holds these."""
        sums = torch.tensor([*itertools.accumulate(tokens, lambda a, b: (a * 31 + b) % 65521)])

        def contents(key, dtype):
            layer, name = key
            tensor, stride = self._tensors[key]
            rows = sums[stride - 1 :: stride, None, None] + layer * 977 + ord(name[0])
            cells = 1 + torch.arange(tensor.num_heads * tensor.width).view(tensor.num_heads, -1)
            planes = [(rows * cells % 65521 % 255 - 127).float().to(dtype)]
            if tensor.dtype == "fp8":
                planes.append(rows.expand(-1, tensor.num_heads, 1).float())
            return planes

        return contents

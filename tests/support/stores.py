"""A prefix cache that can be saved and restored, with no model: every row's value is known."""

import asyncio
import itertools

import torch

from kvspan.cache.groups import build_groups
from kvspan.cache.keys import TokenChain
from kvspan.cache.prefix import CacheHandle, PrefixCache
from kvspan.cache.request_blocks import RequestBlocks
from kvspan.transfer.snapshot.directory import WorkerName, find_snapshots, next_generation
from kvspan.transfer.snapshot.restore import restore_snapshots
from kvspan.transfer.snapshot.save import SnapshotContext, SnapshotWriter
from support.spans import End, bits

NAME = WorkerName("decode", 0)


def text(*runs):
    """`text((40, 1), (9, 2))` is 40 tokens of one kind, and then 9 of another."""
    return [(seed * 101 + at) % 500 for length, seed in runs for at in range(length)]


class Store(End):
    def __init__(
        self, caches, layout=None, block=16, pages=200, host_size=0, kernels="c", model="model"
    ):
        self.equip(build_groups(caches, block, layout), pages, kernels, host_size)
        self.cache = PrefixCache(self.pool, host_size)
        self.site = SnapshotContext(self.cache, self.staging_allocator, self, model, ())
        self._tensors = {
            (layer, spec.name): (spec, geometry.stride)
            for layer, geometries in enumerate(caches)
            for geometry in geometries
            for spec in geometry.tensors
        }

    def execute_transfer(self, orders):
        self.flush()
        return super().execute_transfer(orders)

    def flush(self):
        copies = self.cache.take_copies()
        for storage in self.storages:
            self.lane.submit(storage.copy, copies).result()

    def compute(self, *texts):
        """Leave a point at the end of each, as requests would."""
        for tokens in texts:
            claim = self._resume(tokens, len(tokens) + 1)
            self.write(self._contents(tokens))
            self.cache.store(claim, len(tokens), last=True)
            self._release(claim)
        return self

    def match(self, tokens):
        return self.cache.match(TokenChain(self.site.model, "", tokens), len(tokens))

    def has(self, tokens):
        """Whether it resumes at their end. If it claims to, every row on every rank is checked."""
        if self.match(tokens).position < len(tokens):
            return False
        claim, contents = self._resume(tokens, len(tokens)), self._contents(tokens)
        for key, heads, rows, planes, pages, slots in self.shares():
            for plane, whole in zip(planes, contents(key, planes[0].dtype), strict=True):
                assert torch.equal(bits(plane)[pages, :, slots], bits(whole)[rows, heads]), key
        self._release(claim)
        return True

    async def saving(self, folder, budget=1 << 30, name=NAME):
        files = name.file_names(self.layout, next_generation(folder, name))
        return await SnapshotWriter(self.site, [folder / file for file in files], budget).save()

    def save(self, *arguments, **options):
        return self._run(self.saving(*arguments, **options))

    def restore(self, folder, name=NAME, workers=(NAME,), longest=10_000):
        found = find_snapshots(folder, self.site.model, name, workers)
        self.restored = self._run(restore_snapshots(self.site, found, longest))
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
        claim = CacheHandle(TokenChain(self.site.model, "", tokens), RequestBlocks(self.pool))
        assert self.cache.resume(claim, self.match(tokens), len(tokens), stop)
        self.flush()
        self.req_blocks, self.length = claim.req_blocks, len(tokens)
        return claim

    def _release(self, claim):
        self.cache.release(claim)
        claim.req_blocks.release()

    def _contents(self, tokens):
        """Whole numbers that depend on all the tokens so far. The committed files hold these."""
        sums = torch.tensor([*itertools.accumulate(tokens, lambda a, b: (a * 31 + b) % 65521)])

        def contents(key, dtype):
            spec, stride = self._tensors[key]
            rows = sums[stride - 1 :: stride, None, None] + key[0] * 977 + ord(key[1][0])
            cells = 1 + torch.arange(spec.num_heads * spec.width).view(spec.num_heads, spec.width)
            scales = [rows.expand(-1, spec.num_heads, 1).float()] * (spec.dtype == "fp8")
            return [(rows * cells % 65521 % 255 - 127).float().to(dtype), *scales]

        return contents

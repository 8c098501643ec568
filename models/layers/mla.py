"""Attention over one cached latent a token, dense or sparse."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.interface import PagedCache
from ...kernels.parameters import PoolingArgs, SparseSelection
from ..spec.blocks import Indexer, LatentAttention
from .parallel import DcpAttention
from .workspace import ForwardPass, RmsNorm, Rotation, Workspace


class LatentModule:
    def __init__(
        self, spec: LatentAttention, space: Workspace, cache: dict[str, PagedCache]
    ) -> None:
        weights = space.weights
        self.spec, self.latents = spec, cache["latent"]
        self.project, self.out = weights.linear(spec.project), weights.linear(spec.out)
        self.expand = spec.queries and (
            RmsNorm(spec.queries[0], space),
            weights.linear(spec.queries[1]),
        )
        self.latent_norm = RmsNorm(spec.latent_norm, space)
        self.to_latent = weights.stack(spec.to_latent)
        self.from_latent = weights.stack(spec.from_latent)
        self.rotate = spec.rope and Rotation(spec.rope, space)
        self.select = spec.indexer and _IndexerModule(spec.indexer, space, cache)
        self.buffers = _Buffers(spec, space)
        sizes = spec.heads, spec.latent_size + spec.extra_size, spec.latent_size
        self.split = DcpAttention(space, *sizes) if self.latents.dcp_size > 1 else None

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops, batch, buffers = step.ops, step.batch, self.buffers
        ops.matmul(step[buffers.projected], x, self.project)
        compressed, latent = step[buffers.compressed], step[buffers.latent]
        if self.expand:
            norm, weight = self.expand
            norm(compressed, compressed)
            ops.matmul(step[buffers.queries], compressed, weight)
        self.latent_norm(latent, latent)
        if self.rotate:
            self.rotate(step, step[buffers.extra_queries])
            self.rotate(step, step[buffers.extra_key])
        ops.store(self.latents, step[buffers.row], batch)

        selection = self.select(step, x, compressed) if self.select else None
        absorbed, attended = step[buffers.absorbed], step[buffers.attended]
        ops.grouped_matmul(absorbed, step[buffers.own_queries], self.to_latent, None)
        results, extra, totals = attended, step[buffers.extra_queries], None
        if self.split:
            results, queries, totals = self.split.gather(step, absorbed, extra)
            absorbed, extra = queries.tensor_split([self.spec.latent_size], -1)
        extra = extra if self.spec.extra_size else None
        ops.attend_latent(
            results, absorbed, extra, self.latents, batch, self.spec.scale, selection, totals
        )
        if self.split:
            self.split.merge(step, attended)
        ops.grouped_matmul(step[buffers.mixed_heads], attended, self.from_latent, None)
        ops.matmul(out, step[buffers.mixed], self.out, add)


class _Buffers:
    def __init__(self, spec: LatentAttention, space: Workspace) -> None:
        heads, query_size = spec.heads, spec.key_size + spec.extra_size
        first, row_size = spec.query_rank or heads * query_size, spec.latent_size + spec.extra_size
        self.projected = space.buffer("projected", first + row_size)
        self.compressed, self.row = space.split(self.projected, first, (1, row_size))
        self.latent, self.extra_key = space.split(self.row, spec.latent_size, spec.extra_size)
        self.queries = (
            space.buffer("queries", heads * query_size) if spec.query_rank else self.compressed
        )
        (by_head,) = space.split(self.queries, (heads, query_size))
        self.own_queries, self.extra_queries = space.split(by_head, spec.key_size, spec.extra_size)
        self.absorbed = space.buffer("absorbed", heads, spec.latent_size)
        self.attended = space.buffer("attended", heads, spec.latent_size)
        self.mixed = space.buffer("mixed", heads * spec.value_size)
        (self.mixed_heads,) = space.split(self.mixed, (heads, spec.value_size))


class _IndexerModule:
    def __init__(self, spec: Indexer, space: Workspace, cache: dict[str, PagedCache]) -> None:
        weights, heads, size = space.weights, spec.heads, spec.head_size
        self.cache, self.pool_size = cache, spec.pool_size
        self.project, self.expand = weights.linear(spec.project), weights.linear(spec.queries)
        gain, bias = map(weights.floats, spec.key_norm)
        self.pooling = PoolingArgs(gain, bias, spec.epsilon, weights.floats(spec.offsets))
        self.projected = space.buffer("index", 2 * size + heads, dtype=torch.float32)
        self.parts = space.split(self.projected, (1, size), (1, size), heads)
        self.queries = space.buffer("index queries", heads * size)
        (self.query_heads,) = space.split(self.queries, (heads, size))
        pools = min(spec.pools, -(-space.max_length // spec.pool_size))
        self.pools = space.buffer("pools", pools, dtype=torch.int32)

    def __call__(self, step: ForwardPass, x: Tensor, compressed: Tensor) -> SparseSelection:
        ops, batch, pools = step.ops, step.batch, step[self.pools]
        pooled, keys, gates = (self.cache[n] for n in ("pooled_key", "index_key", "index_gate"))
        key, gate, weights = (step[part] for part in self.parts)
        ops.matmul(step[self.projected], x, self.project)
        ops.store(keys, key, batch)
        ops.store(gates, gate, batch)
        ops.pool_keys(pooled, keys, gates, self.pooling, batch)
        ops.matmul(step[self.queries], compressed, self.expand)
        ops.select_pools(pools, step[self.query_heads], weights, pooled, self.pool_size, batch)
        return SparseSelection(pools, self.pool_size)

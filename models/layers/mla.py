"""Multi-head latent attention (MLA), dense or sparse, which caches one latent for each token."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.interface import LatentMaps, PagedCache
from ...kernels.parameters import PoolingArgs, SparseSelection
from ..spec.blocks import Indexer, LatentAttention
from .parallel import DcpAttention
from .workspace import ForwardPass, RmsNorm, RotaryEmbedding, Workspace


class MlaModule:
    """Runs a `LatentAttention` block."""

    def __init__(
        self, spec: LatentAttention, workspace: Workspace, cache: dict[str, PagedCache]
    ) -> None:
        weights = workspace.weights
        self.spec = spec
        self.latent_cache = cache["latent"]
        self.in_proj = weights.linear(spec.in_proj)
        self.out_proj = weights.linear(spec.out_proj)
        self.gate_proj = weights.linear(spec.gate_proj) if spec.gate_proj else None
        self.q_expand = None
        if spec.q_expand:
            q_norm, q_proj = spec.q_expand
            self.q_expand = (RmsNorm(q_norm, workspace), weights.linear(q_proj))
        self.latent_norm = RmsNorm(spec.latent_norm, workspace)
        self.to_latent = weights.stack(spec.to_latent)
        self.from_latent = weights.stack(spec.from_latent)
        self.rope = RotaryEmbedding(spec.rope, workspace) if spec.rope else None
        self.indexer = _IndexerModule(spec.indexer, workspace, cache) if spec.indexer else None
        self.buffers = _MlaBuffers(spec, workspace)
        self.dcp = None
        if self.latent_cache.dcp_size > 1:
            self.dcp = DcpAttention(
                workspace,
                spec.num_heads,
                query_size=spec.latent_size + spec.rope_size,
                value_size=spec.latent_size,
            )

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops = step.ops
        buffers = self.buffers
        ops.matmul(step[buffers.projected], x, self.in_proj)
        q_compressed = step[buffers.q_compressed]
        if self.q_expand:
            q_norm, q_proj = self.q_expand
            q_norm(q_compressed, q_compressed)
            ops.matmul(step[buffers.queries], q_compressed, q_proj)
        latent = step[buffers.latent]
        self.latent_norm(latent, latent)
        if self.rope:
            self.rope(step, step[buffers.q_rope])
            self.rope(step, step[buffers.k_rope])
        ops.store(self.latent_cache, step[buffers.cache_row], step.batch)

        selection = self.indexer(step, x, q_compressed) if self.indexer else None
        if self.dcp:
            self._attend_across_ranks(step, self.dcp, selection)
        else:
            maps = LatentMaps(
                self.to_latent, self.from_latent, step[buffers.q_latent], step[buffers.attended]
            )
            ops.attend_mla(
                step[buffers.output_heads],
                queries=step[buffers.query_heads],
                maps=maps,
                latents=self.latent_cache,
                batch=step.batch,
                scale=self.spec.scale,
                selection=selection,
            )
        output = step[buffers.output]
        if self.gate_proj is not None:
            gates = step[buffers.gates]
            ops.matmul(gates, x, self.gate_proj)
            ops.act_and_mul(output, gates, output, "sigmoid")
        ops.matmul(out, output, self.out_proj, add)

    def _attend_across_ranks(
        self, step: ForwardPass, dcp: DcpAttention, selection: SparseSelection | None
    ) -> None:
        """Do what `Ops.attend_mla` does, with DCP's collectives around the attention itself."""
        ops = step.ops
        buffers = self.buffers
        q_latent = step[buffers.q_latent]
        attended = step[buffers.attended]
        ops.grouped_matmul(q_latent, step[buffers.q_nope], self.to_latent, topk_ids=None)
        local_out, queries, lse = dcp.gather_queries(step, q_latent, step[buffers.q_rope])
        q_latent, q_rope = queries.tensor_split([self.spec.latent_size], -1)
        ops.attend_latent(
            local_out,
            queries=q_latent,
            rope_queries=q_rope if self.spec.rope_size else None,
            latents=self.latent_cache,
            batch=step.batch,
            scale=self.spec.scale,
            selection=selection,
            lse=lse,
        )
        dcp.merge(step, attended)
        ops.grouped_matmul(step[buffers.output_heads], attended, self.from_latent, topk_ids=None)


class _MlaBuffers:
    """The scratch buffers of an MLA block, and views of their parts."""

    def __init__(self, spec: LatentAttention, workspace: Workspace) -> None:
        num_heads = spec.num_heads
        query_size = spec.nope_size + spec.rope_size
        compressed_size = spec.q_lora_rank or num_heads * query_size
        row_size = spec.latent_size + spec.rope_size
        self.projected = workspace.buffer("projected", compressed_size + row_size)
        self.q_compressed, self.cache_row = workspace.split(
            self.projected, compressed_size, (1, row_size)
        )
        self.latent, self.k_rope = workspace.split(self.cache_row, spec.latent_size, spec.rope_size)
        if spec.q_lora_rank:
            self.queries = workspace.buffer("queries", num_heads * query_size)
        else:  # the projection gives the queries themselves
            self.queries = self.q_compressed
        self.query_heads = workspace.view_heads(self.queries, num_heads, query_size)
        self.q_nope, self.q_rope = workspace.split(self.query_heads, spec.nope_size, spec.rope_size)
        self.q_latent = workspace.buffer("latent queries", num_heads, spec.latent_size)
        self.attended = workspace.buffer("attended", num_heads, spec.latent_size)
        self.output = workspace.buffer("mixer output", num_heads * spec.value_size)
        self.output_heads = workspace.view_heads(self.output, num_heads, spec.value_size)
        if spec.gate_proj:
            self.gates = workspace.buffer("gates", num_heads * spec.value_size)


class _IndexerModule:
    """Caches the indexer's keys, and chooses the pools of tokens that each query attends to."""

    def __init__(self, spec: Indexer, workspace: Workspace, cache: dict[str, PagedCache]) -> None:
        weights = workspace.weights
        num_heads = spec.num_heads
        head_size = spec.head_size
        self.pooled_cache = cache["pooled_key"]
        self.key_cache = cache["index_key"]
        self.gate_cache = cache["index_gate"]
        self.pool_size = spec.pool_size
        self.in_proj = weights.linear(spec.in_proj)
        self.q_proj = weights.linear(spec.q_proj)
        gain, bias = map(weights.floats, spec.key_norm)
        self.pooling = PoolingArgs(gain, bias, spec.epsilon, weights.floats(spec.offsets))

        self.projected = workspace.buffer("index", 2 * head_size + num_heads, dtype=torch.float32)
        self.key, self.gate, self.head_weights = workspace.split(
            self.projected, (1, head_size), (1, head_size), num_heads
        )
        self.queries = workspace.buffer("index queries", num_heads * head_size)
        self.query_heads = workspace.view_heads(self.queries, num_heads, head_size)
        max_pools = -(-workspace.max_model_len // spec.pool_size)
        self.pools = workspace.buffer("pools", min(spec.topk_pools, max_pools), dtype=torch.int32)

    def __call__(self, step: ForwardPass, x: Tensor, q_compressed: Tensor) -> SparseSelection:
        ops = step.ops
        batch = step.batch
        ops.matmul(step[self.projected], x, self.in_proj)
        ops.store(self.key_cache, step[self.key], batch)
        ops.store(self.gate_cache, step[self.gate], batch)
        ops.pool_keys(self.pooled_cache, self.key_cache, self.gate_cache, self.pooling, batch)
        ops.matmul(step[self.queries], q_compressed, self.q_proj)
        pools = step[self.pools]
        ops.select_pools(
            pools,
            queries=step[self.query_heads],
            weights=step[self.head_weights],
            pooled=self.pooled_cache,
            pool_size=self.pool_size,
            batch=batch,
        )
        return SparseSelection(pools, self.pool_size)

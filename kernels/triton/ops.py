"""`Ops` on a CUDA device. Each method calls a launcher, which lies beside its kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ..interface import (
    Activation,
    AttentionMask,
    Convolution,
    ForwardBatch,
    LaunchCounts,
    Ops,
    PackedWeight,
    PagedCache,
    SamplingMetadata,
    SortedTokens,
    StagedRows,
    WeightStack,
)
from ..parameters import (
    DecayArgs,
    HyperConnectionArgs,
    PoolingArgs,
    QKNorms,
    RopeArgs,
    RoutingArgs,
    SparseSelection,
)
from ..quantised import Quantised
from . import (
    attention,
    convolution,
    heads,
    latent,
    mixing,
    pages,
    pools,
    recurrence,
    replay,
    rowwise,
    sample,
    spans,
)
from .assignment import TokenLists, sort_tokens
from .device import find_device
from .matmul import grouped_matmul, matmul
from .norms import add_rms_norm, attend_residuals, gated_rms_norm, rms_norm
from .weights import WeightParts, pack, stack


class TritonOps(Ops):
    """The Triton back end.

    Activations and the operands of matrix products have the model's dtype. Recurrences are the
    exception: they keep nearly float32's precision in any model. An op's first call compiles every
    variant that the layer's shape needs, so that no later batch waits for the compiler.
    """

    name = "triton"
    uses_buckets = True
    stacks_shared_expert = True

    def __init__(self, dtype: torch.dtype, meta: bool = False) -> None:
        """With `meta`, no GPU is needed: weights can be packed, as shapes only, but no op runs."""
        self._device = find_device(meta)
        self._device.check_dtype(dtype)
        self.device = self._device.torch_device
        self.dtype = dtype
        self.activation_dtype = dtype
        self.captures_ahead = self.device.type == "cuda"
        self.weight_bytes = 0  # of all weights packed so far

    def relax_batch_invariance(self) -> None:
        self._device = replace(self._device, batch_invariant=False)

    def count_launches(self, counts: LaunchCounts | None) -> None:
        self._device.count_launches(counts)

    def capture(self, run_ops: Callable[[], Any]) -> Callable[[], Any]:
        return replay.GraphReplay(self._device, run_ops)

    def call(self, name: str, code: Callable[[], Any], launches: int = 1) -> None:
        self._device.call(name, code, launches)

    def eager(self, code: Callable[[], Any]) -> None:
        self._device.eager(code)

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> PackedWeight:
        return self.pack_quantised([matrix], bias)

    def pack_quantised(
        self, parts: Sequence[Tensor | Quantised], bias: Tensor | None
    ) -> PackedWeight:
        packed = pack(parts, bias, self.dtype, self.device)
        self.weight_bytes += sum(tensor.nbytes for part in packed for tensor in part.tensors)
        return PackedWeight(packed)

    def embed(self, out: Tensor, weight: PackedWeight, ids: Tensor, scale: float) -> None:
        (part,) = cast(WeightParts, weight)
        assert part.format == "plain"
        rowwise.index_select(self._device, out, part.codes[0], ids, scale=float(scale))

    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight, add: bool = False) -> None:
        matmul(self._device, out, x, cast(WeightParts, weight), add)

    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        rms_norm(self._device, out, x, gain, epsilon, add)

    def add_rms_norm(
        self,
        out: Tensor,
        residual: Tensor,
        terms: Tensor,
        weights: Tensor,
        gain: Tensor,
        epsilon: float,
    ) -> None:
        add_rms_norm(self._device, out, residual, terms, weights, gain, epsilon)

    def gated_rms_norm(
        self, x: Tensor, gates: Tensor, gain: Tensor, epsilon: float, activation: Activation
    ) -> None:
        gated_rms_norm(self._device, x, gates, gain, epsilon, activation)

    def rope(
        self, x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        rowwise.rope(self._device, x, cos_sin, positions, interleaved)

    def act_and_mul(
        self,
        out: Tensor,
        gate: Tensor,
        up: Tensor,
        activation: Activation,
        limit: float = math.inf,
        slope: float = 1.0,
        shift: float = 0.0,
    ) -> None:
        rowwise.act_and_mul(self._device, out, gate, up, activation, limit, slope, shift)

    def index_select(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        rowwise.index_select(self._device, out, x, index, scale=None)

    def store(self, cache: PagedCache, x: Tensor, batch: ForwardBatch) -> None:
        pages.store(self._device, cache, x, batch)

    def qk_norm_rope_store(
        self,
        x: Tensor,
        keys: PagedCache,
        values: PagedCache,
        batch: ForwardBatch,
        norms: QKNorms | None,
        rope: RopeArgs | None,
    ) -> None:
        heads.qk_norm_rope_store(self._device, x, keys, values, batch, norms, rope)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        keys: PagedCache,
        values: PagedCache,
        batch: ForwardBatch,
        scale: float,
        mask: AttentionMask,
        sinks: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> None:
        attention.attend(
            self._device, self.dtype, out, queries, keys, values, batch, scale, mask, sinks, lse
        )

    def causal_conv1d(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        conv_state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        self.causal_conv1d_many([Convolution(out, x, taps, bias, conv_state)], batch)

    def causal_conv1d_many(self, convolutions: Sequence[Convolution], batch: ForwardBatch) -> None:
        convolution.causal_conv1d(self._device, convolutions, batch)

    def gated_delta(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        forget: Tensor,
        beta: Tensor,
        decay: DecayArgs,
        state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        recurrence.scan(
            self._device, out, queries, keys, values, forget, decay, state, batch, beta=beta
        )

    def selective_scan(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        forget: Tensor,
        skip: Tensor,
        decay: DecayArgs,
        state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        recurrence.scan(
            self._device, out, queries, keys, values, forget, decay, state, batch, skip=skip
        )

    def stack(self, weights: Sequence[PackedWeight]) -> WeightStack:
        return WeightStack(stack(cast(Sequence[WeightParts], weights)))

    def grouped_matmul(
        self,
        out: Tensor,
        x: Tensor,
        stack: WeightStack,
        topk_ids: Tensor | None,
        local_share: float = 1.0,
        sorted_tokens: SortedTokens | None = None,
    ) -> None:
        runs = cast(tuple[WeightParts, ...], stack)
        token_lists = cast(TokenLists | None, sorted_tokens)
        grouped_matmul(self._device, out, x, runs, topk_ids, local_share, token_lists)

    def sort_tokens(self, topk_ids: Tensor, num_experts: int) -> SortedTokens | None:
        return SortedTokens(sort_tokens(self._device, topk_ids, num_experts))

    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, routing: RoutingArgs
    ) -> None:
        mixing.route(self._device, topk_ids, topk_weights, logits, routing)

    def weighted_sum(self, out: Tensor, x: Tensor, weights: Tensor, add: bool = False) -> None:
        mixing.weighted_sum(self._device, out, x, weights, add)

    def attend_residuals(self, out: Tensor, sums: Tensor, query: Tensor, epsilon: float) -> None:
        attend_residuals(self._device, out, sums, query, epsilon)

    def hyper_connection_weights(
        self, read: Tensor, carry: Tensor, logits: Tensor, params: HyperConnectionArgs
    ) -> None:
        mixing.hyper_connection_weights(self._device, read, carry, logits, params)

    def attend_latent(
        self,
        out: Tensor,
        queries: Tensor,
        rope_queries: Tensor | None,
        latents: PagedCache,
        batch: ForwardBatch,
        scale: float,
        selection: SparseSelection | None = None,
        lse: Tensor | None = None,
    ) -> None:
        latent.attend_latent(
            self._device,
            self.dtype,
            out,
            queries,
            rope_queries,
            latents,
            batch,
            scale,
            selection,
            lse,
        )

    def pool_keys(
        self,
        pooled: PagedCache,
        keys: PagedCache,
        gates: PagedCache,
        pooling: PoolingArgs,
        batch: ForwardBatch,
    ) -> None:
        pools.pool_keys(self._device, pooled, keys, gates, pooling, batch)

    def select_pools(
        self,
        out: Tensor,
        queries: Tensor,
        weights: Tensor,
        pooled: PagedCache,
        pool_size: int,
        batch: ForwardBatch,
    ) -> None:
        pools.select_pools(
            self._device, self.dtype, out, queries, weights, pooled, pool_size, batch
        )

    def sample(self, out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
        sample.sample(self._device, out, logits, metadata)

    def gather(self, staging: Tensor, rows: StagedRows) -> None:
        spans.transfer_rows(self._device, "gather", staging, rows)

    def verify(self, num_damaged: Tensor, staging: Tensor, rows: StagedRows) -> None:
        spans.transfer_rows(self._device, "verify", staging, rows, num_damaged)

    def scatter(self, staging: Tensor, rows: StagedRows) -> None:
        spans.transfer_rows(self._device, "scatter", staging, rows)

"""Every op, with its shapes and its formula. `__init__.py` lists the shape letters."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NewType

import torch
from torch import Tensor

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
from .backend import Backend
from .inputs import (
    AttentionMask,
    Convolution,
    ForwardBatch,
    PagedCache,
    SamplingMetadata,
    StagedRows,
)

# A matrix and its bias, in a form that only the back end that packed them understands.
PackedWeight = NewType("PackedWeight", object)
# Several packed weights of one shape, such as a layer's experts.
WeightStack = NewType("WeightStack", object)
# The tokens that chose each expert, in a form that only the back end that sorted them understands.
SortedTokens = NewType("SortedTokens", object)
Activation = Literal["silu", "gelu_tanh", "sigmoid", "situ"]


@dataclass(frozen=True)
class LatentMaps:
    """How each head of an MLA layer maps its queries into latent space, and its results back."""

    to_latent: WeightStack  # H matrices [L, D]
    from_latent: WeightStack  # H matrices [value size, L]
    queries: Tensor  # [T, H, L], which an op may overwrite
    results: Tensor  # the same

    def split_queries(self, queries: Tensor, latents: PagedCache) -> tuple[Tensor, Tensor | None]:
        """Split queries[T, H, D + X] into the part that is mapped and the one that RoPE rotated."""
        rope_size = latents.data.shape[3] - self.queries.shape[2]
        nope, rope = queries.tensor_split([queries.shape[2] - rope_size], -1)
        return nope, rope if rope_size else None


class Ops(Backend, ABC):
    """A back end: every op, for one model dtype on one device."""

    # Dense layers and attention

    @abstractmethod
    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> PackedWeight:
        """Pack a [N, K] matrix and a [N] bias, of any float dtype, from the host or the device."""

    def pack_quantised(
        self, parts: Sequence[Tensor | Quantised], bias: Tensor | None
    ) -> PackedWeight:
        """Pack a matrix whose rows come in parts, some of which are quantised.

        A back end that can multiply quantised parts keeps them so, and the default dequantises
        them. The result cannot be passed to `embed`.
        """
        dense = [part.dequantise() if isinstance(part, Quantised) else part for part in parts]
        return self.pack(torch.cat([part.to(self.dtype) for part in dense]), bias)

    @abstractmethod
    def embed(self, out: Tensor, weight: PackedWeight, ids: Tensor, scale: float) -> None:
        """out[T, K] = matrix[ids] * scale, for int32 ids."""

    @abstractmethod
    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight, add: bool = False) -> None:
        """out[T, N] = x[T, K] @ matrix.T + bias, or `+=` with `add`."""

    @abstractmethod
    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        """Normalise x[T, D] or x[T, H, D] over D, times a float32 gain[D]. `out` may be `x`."""

    def add_rms_norm(
        self,
        out: Tensor,
        residual: Tensor,
        terms: Tensor,
        weights: Tensor,
        gain: Tensor,
        epsilon: float,
    ) -> None:
        """Add a `weighted_sum` to float32 residual[T, D], and write its `rms_norm` to out[T, D].

        terms is [T, B, D], and float32 weights is [T, B].
        """
        self.weighted_sum(residual[:, None], terms, weights[:, None], add=True)
        self.rms_norm(out, residual, gain, epsilon)

    def gated_rms_norm(
        self, x: Tensor, gates: Tensor, gain: Tensor, epsilon: float, activation: Activation
    ) -> None:
        """x = rms_norm(x) * activation(gates), for [T, H, D] whose heads are adjacent.

        A back end that fuses these ops need not round between them.
        """
        self.rms_norm(x, x, gain, epsilon)
        rows = x.view(len(x), -1)
        self.act_and_mul(rows, gates.view(len(x), -1), rows, activation)

    @abstractmethod
    def rope(
        self, x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        """Rotate the first 2 * P values of each head of x[T, H, D], in place.

        `cos_sin` is float32 [positions, 2, P]: cosines, then sines. Value `i` is paired with
        `i + P`, or if `interleaved`, `2 * i` with `2 * i + 1`.
        """

    @abstractmethod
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
        """out[T, N] = activation(min(gate, limit)) * (clamp(up, -limit, limit) + shift).

        silu(x) is x * sigmoid(slope * x). `out` may be `gate` or `up`. Kimi's situ bounds both
        inputs softly instead, and needs a finite limit:

            out = tanh(slope * gate) / slope * sigmoid(gate) * limit * tanh(up / limit)
        """

    @abstractmethod
    def index_select(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        """out[S, K] = x[index], for an int32 index and tensors of one dtype."""

    @abstractmethod
    def store(self, cache: PagedCache, x: Tensor, batch: ForwardBatch) -> None:
        """Write x[T, H, D] to each token's row, rounded to nearest even or quantised by fp8.py."""

    def qk_norm_rope_store(
        self,
        x: Tensor,
        keys: PagedCache,
        values: PagedCache,
        batch: ForwardBatch,
        norms: QKNorms | None,
        rope: RopeArgs | None,
    ) -> None:
        """Apply the QK norm and RoPE to a fused QKV projection, and cache its keys and values.

        x[T, H + 2 * G, D] holds H query heads, G key heads and G value heads, in that order. The
        queries are updated in place, and the rest of x is unspecified afterwards. A back end that
        fuses these ops need not round between them.
        """
        num_kv_heads = keys.data.shape[1]
        num_heads = x.shape[1] - 2 * num_kv_heads
        queries, new_keys, new_values = x.split([num_heads, num_kv_heads, num_kv_heads], 1)
        if norms:
            self.rms_norm(queries, queries, norms.query_gain, norms.epsilon)
            self.rms_norm(new_keys, new_keys, norms.key_gain, norms.epsilon)
        if rope:
            rotated = x[:, :-num_kv_heads] if rope.rotate_keys else queries
            self.rope(rotated, rope.cos_sin, batch.rope_rows, rope.interleaved)
        self.store(keys, new_keys, batch)
        self.store(values, new_values, batch)

    @abstractmethod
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
        """Causal attention of queries[T, H, D] over the cache, which already holds this step.

        With `batch.visible_ends` it is not causal: a token also sees the later ones up to its end.
        A window still counts back from the token itself.

        Consecutive query heads share a KV head. Keys and values share a block table, and a page has
        a multiple of 16 rows. float32 sinks[H] adds one unscaled score to each head, whose value is
        zero. Dense float32 lse[T, H] receives the log-sum-exp of the scores, the sink's included.
        A query that sees no token has an `out` of zeros and an `lse` of -inf.
        """

    # Recurrent layers. A sequence's state is one row, `data[block_table[req_slot, 0], :, 0]`. An op
    # reads it as zeros if the sequence starts at position 0, and overwrites it with the new state.
    # It also writes the state after `batch.save_offsets[s, k]` tokens to the page of block 1 + k.

    @abstractmethod
    def causal_conv1d(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        conv_state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        """out[t] = silu(bias + sum(taps[w] * x[t - (W - 1) + w])), for out and x [T, H, D].

        taps[W, H, D] and bias[H, D] are float32 and dense, and W is at least 2. A row of
        `conv_state` is [W - 1, D]: the inputs before the step, oldest first. x is rounded to the
        state's dtype before use, so that the result does not depend on how a prompt is chunked.
        """

    def causal_conv1d_many(self, convolutions: Sequence[Convolution], batch: ForwardBatch) -> None:
        """Run several convolutions with the same number of taps, such as a layer's q, k and v."""
        for conv in convolutions:
            self.causal_conv1d(conv.out, conv.x, conv.taps, conv.bias, conv.state, batch)

    @abstractmethod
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
        """The gated delta rule. A row of `state` is a float32 matrix S[K, D]. For each token:

            q, k = each divided by sqrt(its sum of squares + 1e-6)
            S *= exp(g)[:, None]
            S += outer(k, sigmoid(beta) * (v - k @ S))
            out = q @ S / sqrt(K)

        `DecayArgs` defines g. out and values are [T, H, D], and beta is [T, H]. forget is [T, H, 1]
        or [T, H, K], like the decay's bias. queries and keys are [T, G, K], and H / G consecutive
        heads share each of their heads.
        """

    @abstractmethod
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
        """Mamba2's scan. Mamba2 calls queries C, keys B, values x and forget dt. For each token:

            S = exp(g) * S + outer(k, softplus(forget + bias) * v)
            out = q @ S + skip * v

        Shapes are as in `gated_delta`, with forget [T, H, 1] and float32 skip[H]. The decay has no
        floor.
        """

    # Mixtures of experts and hyper-connections

    @abstractmethod
    def stack(self, weights: Sequence[PackedWeight]) -> WeightStack:
        """Join E packed [N, K] matrices, all with a bias or all without. Keep only the stack."""

    @abstractmethod
    def grouped_matmul(
        self,
        out: Tensor,
        x: Tensor,
        stack: WeightStack,
        topk_ids: Tensor | None,
        local_share: float = 1.0,
        sorted_tokens: SortedTokens | None = None,
    ) -> None:
        """out[t, c] = x[t, c] @ matrix.T + bias, with matrix topk_ids[t, c] of the stack.

        out is [T, C, N] and x is [T, C, K], whose stride over C may be 0. topk_ids is dense int32
        [T, C], and distinct within a token. If it is None, C is E and topk_ids[t, c] is c.

        An id of -1 stands for another rank's expert, and may repeat. Its row of `out` is left as it
        is, and its row of x may hold NaN. `local_share` is the expected fraction of ids that are
        not -1, and affects only speed. So does `sorted_tokens`, from `sort_tokens` of the same ids.
        """

    def sort_tokens(self, topk_ids: Tensor, num_experts: int) -> SortedTokens | None:
        """Sort the tokens by expert once for several `grouped_matmul`s, if that saves any work.

        The result is valid until other ids are sorted or multiplied.
        """
        return None

    @abstractmethod
    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, routing: RoutingArgs
    ) -> None:
        """Choose each token's C best experts, and their weights, from float32 logits[T, E].

        topk_ids (int32) and topk_weights (float32) are dense [T, C], with the best expert first.
        Ties go to the lower id. The ids are distinct and in [0, E) for any logits, even the NaN
        that padding may have.

        Last, ids become indices into `routing.local_experts`. A chosen expert outside that range
        gets the id -1 and the weight 0.

        With `routing.shared_expert`, topk_weights has one more column, for that expert's weight. If
        topk_ids has it too, it gets the id that follows those of the local experts.
        """

    @abstractmethod
    def weighted_sum(self, out: Tensor, x: Tensor, weights: Tensor, add: bool = False) -> None:
        """out[T, A, N] = float32 weights[T, A, B] @ x[T, B, N], or `+=`. A and B are small.

        A term whose weight is 0 is left out, even if its row of x holds NaN.
        """

    @abstractmethod
    def attend_residuals(self, out: Tensor, sums: Tensor, query: Tensor, epsilon: float) -> None:
        """Mix each token's residual sums[T, B, D] into out[T, D]. All tensors are float32.

        Their weights are the softmax, over B, of rms_norm(sums) @ query[D]. The norm has no gain.
        """

    @abstractmethod
    def hyper_connection_weights(
        self, read: Tensor, carry: Tensor, logits: Tensor, params: HyperConnectionArgs
    ) -> None:
        """Compute the weights with which a block reads M residual streams and then updates them.

        All tensors are float32 and dense. With a[M], b[M] and c[M, M] the consecutive parts of
        logits[T, (2 + M) * M] * scale + bias:

            read[T, M] = sigmoid(a) + epsilon
            carry[T, M, M + 1] = the columns of c.T, then 2 * sigmoid(b)

        Before that, c becomes the softmax of each row, plus epsilon, and goes through
        2 * iterations - 1 Sinkhorn passes. The passes alternate between columns and rows, columns
        first, and divide each by (its sum + epsilon).
        """

    # Latent attention (MLA) and its sparse indexer. Their caches have one head, and already hold
    # this step.

    @abstractmethod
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
        """Causal attention in which all heads share one cached row for each token.

        A row is L + X wide, such as 512 + 64. The whole row is the key for queries[T, H, L]
        followed by rope_queries[T, H, X], if given. Its first L values are the value, so out is
        [T, H, L]. A page has a multiple of 16 rows. `lse` is as in `attend`.
        """

    def attend_mla(
        self,
        out: Tensor,
        queries: Tensor,
        maps: LatentMaps,
        latents: PagedCache,
        batch: ForwardBatch,
        scale: float,
        selection: SparseSelection | None = None,
    ) -> None:
        """`attend_latent` between its two maps, from queries[T, H, D + X] to out[T, H, value size].

        A back end may instead apply the maps to the latents, which gives ordinary keys and values.
        """
        nope, rope = maps.split_queries(queries, latents)
        self.grouped_matmul(maps.queries, nope, maps.to_latent, topk_ids=None)
        self.attend_latent(maps.results, maps.queries, rope, latents, batch, scale, selection)
        self.grouped_matmul(out, maps.results, maps.from_latent, topk_ids=None)

    @abstractmethod
    def pool_keys(
        self,
        pooled: PagedCache,
        keys: PagedCache,
        gates: PagedCache,
        pooling: PoolingArgs,
        batch: ForwardBatch,
    ) -> None:
        """Merge the indexer's keys of each pool of P consecutive tokens that this step completes.

        Row `i` of `pooled` gets, with the softmax and the sum over the tokens of pool `i`:

            sum(softmax(gates + offsets) * layer_norm(keys))

        Rows are D wide. keys and gates have one row for each token, and share a block table. A page
        of `pooled` may have any number of rows.
        """

    @abstractmethod
    def select_pools(
        self,
        out: Tensor,
        queries: Tensor,
        weights: Tensor,
        pooled: PagedCache,
        pool_size: int,
        batch: ForwardBatch,
    ) -> None:
        """Write each token's B best pools to dense int32 out[T, B], ascending and padded with -1.

        The token at position p chooses among the first (p + 1) // pool_size rows of `pooled`. A
        row's score is sum(weights[T, H] * relu(queries[T, H, D] @ row)) over H. Ties go to the
        earlier pool.
        """

    # Sampling

    @abstractmethod
    def sample(self, out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
        """Sample int32 out[S], one token from each row of float32 logits[S, V]. -inf is allowed.

        After temperature, top_k keeps the logits that reach the k-th largest. Of those, top_p keeps
        a logit if the strictly larger ones have less than top_p of the probability mass. The
        sampled token has the largest logit plus Gumbel noise `-log(-log(u))`, where

            u = ((mix(mix(token + noise_keys[0]) + noise_keys[1]) >> 9) + 0.5) / 2**23

        A row that holds NaN or +inf, or nothing finite, has no valid token and gives -1.
        """

    # KV transfer. These may be called from a second thread, concurrently with the ops above.

    @abstractmethod
    def gather(self, staging: Tensor, rows: StagedRows) -> None:
        """Copy rows from their pages into uint8 `staging`, and write their checksums."""

    @abstractmethod
    def verify(self, num_damaged: Tensor, staging: Tensor, rows: StagedRows) -> None:
        """Add to int32 num_damaged[L] each layer's count of rows that fail their checksum.

        No page is read: `rows.data` gives only the shape and dtype.
        """

    @abstractmethod
    def scatter(self, staging: Tensor, rows: StagedRows) -> None:
        """Copy rows from `staging` into their pages, bit for bit."""

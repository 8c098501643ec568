"""The ops that models, the sampler and transfer are built from. reference.py defines their values.

Shapes: T tokens in the step, S sequences, H heads, D head size, K inputs, N outputs, V vocabulary,
E experts, C experts chosen per token.

Every back end keeps these rules:

- An op writes into tensors that the caller owns, and never waits for the host: whatever differs
  between two steps of one shape is read from tensors.
- A token's result does not depend on the other sequences in the batch.
- Sums are float32. An activation is float32 or `Ops.activation`, and may be a slice of a wider
  buffer: its last dimension is contiguous, the others have any stride.
- Cache rows that a token may not see can hold any bits, NaN included, and stale table entries may
  point anywhere. Neither may reach a result.
- Padding is a token or sequence whose seat is negative. It touches no page, and its output is
  unspecified.
- An output overlaps no input, unless its op allows it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NewType

import torch
from torch import Tensor

from ..core.cores import CoreSharing
from .parameters import (
    DecayArgs,
    HyperConnectionArgs,
    PoolingArgs,
    QKNorms,
    RopeArgs,
    RoutingArgs,
    SparseSelection,
)
from .quantised import Quantised

# A matrix and its bias, in whatever form the back end that packed them likes.
PackedWeight = NewType("PackedWeight", object)
WeightStack = NewType("WeightStack", object)  # several Weights of one shape
Activation = Literal["silu", "gelu_tanh", "sigmoid"]


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens of one step, sequence after sequence. All tensors are dense and int32."""

    positions: Tensor  # [T] consecutive within a sequence
    token_req_slots: Tensor  # [T] each token's row in the block tables
    query_start_loc: (
        Tensor  # [S + 1] sequence s owns tokens [starts[s], starts[s + 1]), at least one
    )
    req_slots: Tensor  # [S]
    max_query_len: int  # the most tokens that one sequence owns


@dataclass(frozen=True)
class PagedCache:
    """One cached tensor of a layer. A seat's row `i` is `data[table[seat, i // R], :, i % R]`.

    Under DCP it holds only the tokens of every `hands`-th stripe, from stripe `hand` on, row after
    row (`dealt_before` in core/parallel.py). `store` skips the other tokens, and attention, which
    then has no window or chunk, does not see them.
    """

    data: Tensor  # [pages, H, R, D], strided; offsets into it need 64 bits
    block_table: Tensor  # [seats, blocks] int32
    scales: Tensor | None = None  # float32 [pages, H, R, 1], if `data` is fp8: see fp8.py
    dcp_rank: int = 0
    dcp_size: int = 1


@dataclass(frozen=True)
class AttentionMask:
    """Which earlier tokens a query attends to, besides itself."""

    window: int = 0  # if set, the last `window` tokens, itself included
    chunk: int = 0  # if set, those since the last multiple of `chunk`


@dataclass(frozen=True)
class StagedRows:
    """The same n rows of one tensor, in L layers and H heads, and where they lie in staging.

    In staging, a layer's rows are dense [H, n, width], and its checksums dense [H, n] uint32.
    A row's checksum, modulo 2**32, over its little-endian 32-bit words w[0], w[1], ...:

        sum((w[i] ^ (w[i] >> 16)) * (2 * i + 1) * 0x9E3779B1)
            + mix(mix(salt + head) + row index)

    `mix` is MurmurHash3's 32-bit finaliser. Any change to a single word changes the sum, and
    a sound row from another span, layer, head or position does not pass for this one.
    """

    data: Tensor  # [pages, L, H, R, width], strided; a row is a whole number of words
    locations: Tensor  # [n, 3] int32: page, row within the page, row index in the sequence
    layers: Tensor  # [L, 3] int64: byte offset of the rows, of the checksums (multiples of 4), salt
    first_head: int = 0  # the model's index of head 0


@dataclass(frozen=True)
class SamplingMetadata:
    """How to draw one token from each of S rows of logits."""

    temperature: Tensor  # [S] float32; 0 takes the largest logit, the first of equals
    top_k: Tensor  # [S] int32; 0 keeps all
    top_p: Tensor  # [S] float32; 1 keeps all
    noise_keys: Tensor  # [S, 2] int32, the source of a row's noise
    # What the host knows of all rows, so that a back end may skip work.
    all_greedy: bool = False
    no_top_k_top_p: bool = False


class Ops(ABC):
    """One back end, for one model dtype on one device."""

    name: str
    device: torch.device
    dtype: torch.dtype  # weights are rounded to this
    activation_dtype: torch.dtype
    num_threads: int = 1  # CPU threads that the next op may use
    cores: CoreSharing | None = None  # if set, a back end may take its share of these instead
    token_minor: frozenset[str] = frozenset()  # cached tensors to store as [width][row] in a page

    def padded_batch_size(self, num_seqs: int) -> int:
        """How many sequences to pad a step to before it is captured, so that captures are few."""
        return num_seqs

    def capture(self, run_ops: Callable[[], Any]) -> Callable[[], Any]:
        """Return a call that has the effect of `ops()`, at less cost if the back end can.

        `ops` must do nothing but call this back end, with the same tensors each time.
        It may be called once more, with no effect on any tensor.
        """
        return run_ops

    def eager(self, code: Callable[[], Any]) -> None:
        """Run plain torch code as one op, so that it keeps its place in a capture."""
        code()

    # Models

    @abstractmethod
    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> PackedWeight:
        """Take a [N, K] matrix and a [N] bias, on the host and of any float dtype."""

    def pack_quantised(
        self, parts: Sequence[Tensor | Quantised], bias: Tensor | None
    ) -> PackedWeight:
        """Like `pack`, for a matrix whose rows come in parts, of which some are quantised.

        A back end that can multiply them as they are keeps them so. `embed` takes no such weight.
        """
        rows = [part.dequantise() if isinstance(part, Quantised) else part for part in parts]
        return self.pack(torch.cat([part.to(self.dtype) for part in rows]), bias)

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
        """Normalise [T, D] or [T, H, D] over D, times a float32 gain[D]. `out` may be `x`."""

    @abstractmethod
    def rope(
        self, x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        """Rotate the first 2 * P values of each head of x[T, H, D], in place.

        `angles` is float32 [positions, 2, P]: cosines, then sines. Value `i` is paired with
        `i + P`, or if interleaved, `2 * i` with `2 * i + 1`.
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

        silu(x) is x * sigmoid(slope * x); the others have no slope. `out` may be `gate` or `up`.
        """

    @abstractmethod
    def index_select(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        """out[S, K] = x[index], for an int32 index and tensors of one dtype."""

    @abstractmethod
    def store(self, cache: PagedCache, x: Tensor, batch: ForwardBatch) -> None:
        """Write x[T, H, D] to each token's row, rounding to nearest even, or as fp8.py does."""

    def qk_norm_rope_store(
        self,
        x: Tensor,
        keys: PagedCache,
        values: PagedCache,
        batch: ForwardBatch,
        norms: QKNorms | None,
        rope: RopeArgs | None,
    ) -> None:
        """Normalise and turn the heads of x[T, H + 2 * G, D], and store its G keys and G values.

        The H queries, which come first, are left in place. The rest of x is unspecified afterwards.
        A back end that fuses these ops need not round between them.
        """
        shared = keys.data.shape[1]
        queries, own_keys, own_values = x.split([x.shape[1] - 2 * shared, shared, shared], 1)
        if norms:
            self.rms_norm(queries, queries, norms.query_gain, norms.epsilon)
            self.rms_norm(own_keys, own_keys, norms.key_gain, norms.epsilon)
        if rope:
            turned = x[:, :-shared] if rope.rotate_keys else queries
            self.rope(turned, rope.cos_sin, batch.positions, rope.interleaved)
        self.store(keys, own_keys, batch)
        self.store(values, own_values, batch)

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

        Consecutive query heads share a KV head. Keys and values share a table, and a page has a
        multiple of 16 rows. float32 sinks[H] is one more score for each head, not scaled, whose
        value is zero. Dense float32 totals[T, H] gets the log-sum-exp of the scores, the sink's
        included. A query that sees nothing has an `out` of zeros and a total of -inf.
        """

    # Recurrent layers. A sequence's one row of a cache is `data[table[seat, 0], :, 0]`. It is read
    # as zeros if the sequence's first position in the step is 0, and then holds the new state.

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

        taps[W, H, D] and bias[H, D] are float32 and dense, and W is at least 2. A row of `tail` is
        [W - 1, D]: the inputs before the step, oldest first. x is rounded to the tail's dtype
        before use, so that it makes no difference where a step ends.
        """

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
            S += outer(k, sigmoid(write) * (v - k @ S))
            out = q @ S / sqrt(K)

        out and values are [T, H, D], write [T, H], and forget [T, H, 1] or [T, H, K], like the
        decay's bias. queries and keys are [T, G, K]: H / G consecutive heads share each.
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
        """Mamba2, which calls queries C, keys B, values x and forget dt. For each token:

            S = exp(g) * S + outer(k, softplus(forget + bias) * v)
            out = q @ S + skip * v

        Shapes are `gated_delta`'s, with forget [T, H, 1], float32 skip[H], and no floor.
        """

    # Experts and residual streams

    @abstractmethod
    def stack(self, weights: Sequence[PackedWeight]) -> WeightStack:
        """Join E packed [N, K] matrices, all with a bias or all without. Only the stack is kept."""

    @abstractmethod
    def grouped_matmul(
        self, out: Tensor, x: Tensor, stack: WeightStack, topk_ids: Tensor | None
    ) -> None:
        """out[t, c] = x[t, c] @ matrix.T + bias, with the stack's member choices[t, c].

        out is [T, C, N] and x [T, C, K], whose stride over C may be 0. choices is dense int32
        [T, C], and distinct within a token. Without it, C is E and choices[t, c] is c.
        """

    @abstractmethod
    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, routing: RoutingArgs
    ) -> None:
        """From float32 logits[T, E], each token's C best experts and their share in its result.

        choices (int32) and shares (float32) are dense [T, C]: the best first, and of equals the
        first. Even from padding's logits, NaN included, come distinct choices in [0, E).
        """

    @abstractmethod
    def weighted_sum(self, out: Tensor, x: Tensor, weights: Tensor, add: bool = False) -> None:
        """out[T, A, N] = float32 shares[T, A, B] @ x[T, B, N], or `+=`. A and B are small."""

    @abstractmethod
    def hyper_connection_weights(
        self, read: Tensor, carry: Tensor, logits: Tensor, params: HyperConnectionArgs
    ) -> None:
        """How a block reads M residual streams, and how they go on. All are float32 and dense.

        With a[M], b[M] and c[M, M] the consecutive parts of logits[T, (2 + M) * M] * scale + bias:

            read[T, M] = sigmoid(a) + epsilon
            carry[T, M, M + 1] = the columns of c.T, then 2 * sigmoid(b)

        Before that, c becomes the softmax of each row, plus epsilon. Then, 2 * iterations - 1
        times, columns and rows in turn, columns first, are divided by (their sum + epsilon).
        """

    # Latent attention. Its caches have one head, and already hold this step.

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
        """Causal attention in which all heads share one row a token, L + X wide (such as 512 + 64).

        The whole row is the key for queries[T, H, L] followed by extra[T, H, X], if there is any.
        Its first L values are the value, so out is [T, H, L]. A page has a multiple of 16 rows.
        `totals` is as in `attend`.
        """

    @abstractmethod
    def pool_keys(
        self,
        pooled: PagedCache,
        keys: PagedCache,
        gates: PagedCache,
        pooling: PoolingArgs,
        batch: ForwardBatch,
    ) -> None:
        """For each token that ends pool `i`, write row `i` of `pooled` from the pool's P tokens:

            sum(softmax(gates + offsets) * layer_norm(keys)), softmax and sum over the tokens

        Rows are D wide. keys and gates have one a token, and share a table. A page of `pooled` may
        have any number of rows.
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
        """Dense int32 out[T, B] = each token's B best pools, in ascending order, then -1 if fewer.

        The token at position p chooses among the first (p + 1) // size rows of `pooled`. A row
        scores sum(weights[T, H] * relu(queries[T, H, D] @ row)) over H; of equals the first wins.
        """

    # Sampling

    @abstractmethod
    def sample(self, out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
        """out[S] int32 = one token from each row of float32 logits[S, V], which may hold -inf.

        After temperature, top_k keeps the logits that reach the k-th largest. Of those, top_p
        keeps each one whose strictly larger ones have less than that share of the mass. The
        winner has the largest logit plus Gumbel noise `-log(-log(u))`, where

            u = ((mix(mix(token + keys[0]) + keys[1]) >> 9) + 0.5) / 2**23

        A row that holds NaN or +inf, or nothing finite, gives -1: there is no right token.
        """

    # Transfer. These may be called from a second thread, beside the ops above.

    @abstractmethod
    def gather(self, staging: Tensor, rows: StagedRows) -> None:
        """Copy rows from their pages into uint8 `staging`, and write their checksums."""

    @abstractmethod
    def verify(self, num_damaged: Tensor, staging: Tensor, rows: StagedRows) -> None:
        """Add to int32 damaged[L] each layer's count of rows that fail their checksum.

        No page is read: `rows.data` gives only the shape and dtype.
        """

    @abstractmethod
    def scatter(self, staging: Tensor, rows: StagedRows) -> None:
        """Copy rows from `staging` into their pages, bit for bit."""

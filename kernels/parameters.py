"""Argument bundles for the ops that take many parameters. The interface lists the shape letters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class QKNorms:
    """The RMS norms that are applied to each query head and each key head before RoPE."""

    query_gain: Tensor  # [D] float32
    key_gain: Tensor  # [D] float32
    epsilon: float


@dataclass(frozen=True)
class RopeArgs:
    """The arguments that `Ops.qk_norm_rope_store` passes to `Ops.rope`."""

    cos_sin: Tensor
    interleaved: bool = False
    rotate_keys: bool = True  # if False, only the queries are rotated


@dataclass(frozen=True)
class DecayArgs:
    """The parameters that turn a token's `forget` input into g, a recurrent state's log decay.

    g = -rate * softplus(forget + bias), or with a floor, floor * sigmoid(rate * (forget + bias)).
    g may be far below -100, so a kernel may exponentiate sums of g, but never their negatives.
    """

    rate: Tensor  # [H] float32, positive
    bias: Tensor  # [H, 1] float32, or [H, K] if each row of a state has its own decay
    floor: float = 0.0  # negative if set


@dataclass(frozen=True)
class RoutingArgs:
    """How a token chooses its experts. Scores are the softmax or the sigmoids of its logits."""

    score: Literal["softmax", "sigmoid"]
    bias: Tensor | None = None  # [E] float32. Experts rank by score + bias, or by logit if None
    num_groups: int = 1  # groups of consecutive experts; a group ranks by the sum of its best two
    topk_groups: int = 1  # only the experts of this many best groups can be chosen
    renormalise: bool = True  # divide the chosen scores by (their sum + 1e-20)
    scale: float = 1.0  # then multiply them by this
    local_experts: range | None = None  # the experts that this rank holds; None means all
    # A further expert that every token takes. Its weight is 1 or, if it is gated, the sigmoid of
    # one more logit after the routed experts' logits.
    shared_expert: Literal["ungated", "gated"] | None = None

    def count_routed(self, topk_weights: Tensor, logits: Tensor) -> tuple[int, int]:
        """Return how many routed experts a token chooses, and from how many."""
        top_k = topk_weights.shape[1] - (self.shared_expert is not None)
        return top_k, logits.shape[1] - (self.shared_expert == "gated")

    def local_range(self, num_experts: int) -> range:
        return self.local_experts or range(num_experts)


@dataclass(frozen=True)
class PoolingArgs:
    """How the indexer merges the keys of P consecutive tokens into one. Tensors are float32."""

    gain: Tensor  # [D], of the layer norm that is applied to each key first
    bias: Tensor  # [D], of the same norm
    epsilon: float
    offsets: Tensor  # [P, D], added to the gates by position in the pool


@dataclass(frozen=True)
class SparseSelection:
    """The pools of tokens that each query attends to in sparse attention.

    Pool `i` is tokens [i * pool_size, (i + 1) * pool_size). The token at position p sees its chosen
    pools and the incomplete one, which is tokens [(p + 1) // pool_size * pool_size, p]. So a token
    that completes a pool sees itself only if it chose that pool.
    """

    pools: Tensor  # [T, B] int32, as `Ops.select_pools` writes it
    pool_size: int


@dataclass(frozen=True)
class HyperConnectionArgs:
    """The parameters of `Ops.hyper_connection_weights`, for M residual streams."""

    scale: Tensor  # [(2 + M) * M] float32
    bias: Tensor  # [(2 + M) * M] float32
    iterations: int  # of Sinkhorn normalisation, at least 1
    epsilon: float

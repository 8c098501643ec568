"""The parameters of ops that have many. interface.py explains the letters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class QKNorms:
    """The RMS norm that each head of queries, and each head of keys, passes before RoPE."""

    query_gain: Tensor  # [D] float32 gain
    key_gain: Tensor
    epsilon: float


@dataclass(frozen=True)
class RopeArgs:
    """The arguments of `rope`."""

    cos_sin: Tensor
    interleaved: bool = False
    rotate_keys: bool = True  # or only the queries turn


@dataclass(frozen=True)
class DecayArgs:
    """From a token's `forget` input to g, the logarithm of what a recurrent state keeps.

    g = -rate * softplus(forget + bias), or with a floor, floor * sigmoid(rate * (forget + bias)).
    g may be far below -100, so a kernel may exponentiate sums of it, but never their negatives.
    """

    rate: Tensor  # [H] float32, positive
    bias: Tensor  # [H, 1] float32, or [H, K] where each row of a state decays by itself
    floor: float = 0.0  # negative if set


@dataclass(frozen=True)
class RoutingArgs:
    """How a token chooses experts. Its scores are the softmax, or the sigmoids, of its logits."""

    score: Literal["softmax", "sigmoid"]
    bias: Tensor | None = None  # [E] float32. Experts rank by score + bias; without one, by logit
    num_groups: int = 1  # of consecutive experts; a group ranks by the sum of its best two
    topk_groups: int = 1  # only the experts of the best groups can be chosen
    renormalise: bool = True  # divide the chosen scores by (their sum + 1e-20)
    scale: float = 1.0  # then multiply them by this


@dataclass(frozen=True)
class PoolingArgs:
    """How P consecutive tokens' index keys become one. The tensors are float32."""

    gain: Tensor  # [D] of the layer norm that each key passes first
    bias: Tensor  # [D]
    epsilon: float
    offsets: Tensor  # [P, D] added to the gates, by place in the pool


@dataclass(frozen=True)
class SparseSelection:
    """Sparse attention. Pool `i` is tokens [i * size, (i + 1) * size).

    The token at position p sees its chosen pools, and the unfinished one: tokens
    [(p + 1) // size * size, p]. So a token that ends a pool sees itself only if it chose that pool.
    """

    pools: Tensor  # [T, B] int32, as `select_pools` writes it
    pool_size: int


@dataclass(frozen=True)
class HyperConnectionArgs:
    """The parameters of `weigh_streams`, for M residual streams. The tensors are float32."""

    scale: Tensor  # [(2 + M) * M]
    bias: Tensor  # [(2 + M) * M]
    iterations: int  # at least 1
    epsilon: float

"""A model's description: what each layer computes, where its weights are, and what it caches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

from ...cache.spec import LayerCaches
from .blocks import Block, Experts, Mixer, Mlp
from .weight_map import Linear, Norm, WeightSlice

BlockT = TypeVar("BlockT", bound=Block, covariant=True)


@dataclass(frozen=True)
class HyperConnection:
    """The weights with which a branch reads and updates several residual streams.

    See `Ops.hyper_connection_weights`.
    """

    norm: Norm  # over all streams at once
    logits: Linear
    scales: WeightSlice  # one for each of the three parts of the logits
    bias: WeightSlice
    sinkhorn_iterations: int
    epsilon: float


@dataclass(frozen=True)
class ResidualAttention:
    """The weights with which a branch reads attention residuals. See `Ops.attend_residuals`.

    Such a model keeps several sums: the embedding, and then the outputs of each block of layers. A
    branch's input is a mix of the sums so far, and its output is added to the last.
    """

    gain: WeightSlice  # of the norm, which is folded into the query
    query: WeightSlice
    epsilon: float
    num_sums: int  # how many the branch reads
    opens_block: bool = False  # whether its output begins a new sum instead


@dataclass(frozen=True)
class Branch(Generic[BlockT]):
    """A residual branch: hidden += post_norm(block(pre_norm(hidden))).

    In a model with several residual streams, `connection` takes the place of the addition.
    """

    pre_norm: Norm
    block: BlockT
    post_norm: Norm | None = None
    connection: HyperConnection | None = None
    residual_attention: ResidualAttention | None = None


@dataclass(frozen=True)
class LayerSpec:
    """A decoder layer: a token mixer (attention or a recurrence), then a feed-forward block."""

    mixer: Branch[Mixer]
    feed_forward: Branch[Mlp | Experts]


@dataclass(frozen=True)
class ModelSpec:
    """A decoder-only model, or one rank's share of it. It holds no tensors."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    embedding: Linear
    layers: tuple[LayerSpec, ...]
    norm: Norm
    head: Linear  # equal to `embedding` if the two are tied
    embedding_scale: float = 1.0
    num_streams: int = 0  # residual streams, or 0 if the branches have no hyper-connections
    final_attention: ResidualAttention | None = None  # gives the input of `norm`

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward.block, Experts) for layer in self.layers)

    def caches(self, dtype: str) -> LayerCaches:
        return tuple(layer.mixer.block.caches(dtype) for layer in self.layers)

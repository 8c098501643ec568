"""A model as data: what each layer computes, where its weights are stored, and what it caches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

from ...cache.spec import LayerCaches
from .blocks import Block, Experts, Mixer, Mlp
from .weight_map import Linear, Norm, WeightSlice

B = TypeVar("B", bound=Block, covariant=True)


@dataclass(frozen=True)
class HyperConnection:
    """How a branch joins several residual streams. See `Ops.weigh_streams`."""

    norm: Norm  # over all streams at once
    logits: Linear
    scales: WeightSlice  # one for each of the three parts of the logits
    bias: WeightSlice
    iterations: int
    epsilon: float


@dataclass(frozen=True)
class Branch(Generic[B]):
    """hidden += after(block(before(hidden))), unless there are several streams."""

    before: Norm
    block: B
    after: Norm | None = None
    connection: HyperConnection | None = None


@dataclass(frozen=True)
class LayerSpec:
    mixer: Branch[Mixer]
    feed_forward: Branch[Mlp | Experts]


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    embedding: Linear
    layers: tuple[LayerSpec, ...]
    norm: Norm
    head: Linear  # equal to `embedding` if the two are tied
    embedding_scale: float = 1.0
    streams: int = 0  # residual streams, if the branches have connections

    def caches(self, dtype: str) -> LayerCaches:
        return tuple(layer.mixer.block.caches(dtype) for layer in self.layers)

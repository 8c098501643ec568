"""A model as data: what each layer computes, where its weights are stored, and what it caches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..cache.geometry import Geometry, LayerCaches, TensorSpec
from .stored import Linear, Norm


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Pair `i` turns by `theta ** (-2 * i / size)` a token, before scaling."""

    size: int  # how many values of a head turn
    theta: float
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0  # how much the slow pairs are slowed down
    original_length: int = 0
    # Pairs that turn fewer times than the first within `original_length` count as slow, those
    # that turn more often than the second as fast. The ones between are blended.
    turns: tuple[float, float] = (0.0, 0.0)
    truncate: bool = True  # YaRN's blend begins and ends on whole pairs
    magnitude: float = 1.0
    interleaved: bool = False


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qkv: Linear
    out: Linear
    rope: Rope | None
    window: int = 0
    head_norms: tuple[Norm, Norm] | None = None  # of queries and of keys, before RoPE

    def caches(self, dtype: str) -> tuple[Geometry, ...]:
        tensors = tuple(
            TensorSpec(name, self.kv_heads, ("dim",), (self.head_size,), dtype)
            for name in ("key", "value")
        )
        if self.window:
            return (Geometry("sliding", tensors, "sliding", self.window),)
        return (Geometry("full", tensors),)


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Literal["silu", "gelu_tanh"]
    gate_up: Linear
    down: Linear


Block = Attention | Mlp


@dataclass(frozen=True)
class Branch:
    """hidden += after(block(before(hidden)))"""

    before: Norm
    block: Block
    after: Norm | None = None


@dataclass(frozen=True)
class Layer:
    mixer: Branch
    feed_forward: Branch

    def caches(self, dtype: str) -> tuple[Geometry, ...]:
        block = self.mixer.block
        return () if isinstance(block, Mlp) else block.caches(dtype)


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    embedding: Linear
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear  # equal to `embedding` if the two are tied
    embedding_scale: float = 1.0

    def caches(self, dtype: str) -> LayerCaches:
        return tuple(layer.caches(dtype) for layer in self.layers)

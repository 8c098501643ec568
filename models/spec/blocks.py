"""The blocks that layers are made of, as data: their sizes, weights and caches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...cache.spec import INDEX, INDEX_TAIL, KVCacheSpec, TensorSpec
from .weight_map import Linear, Norm, WeightSlice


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
class Temperature:
    """The query at position p grows by 1 + scale * log(1 + (p + 1) // period)."""

    size: int
    period: int
    scale: float


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qkv: Linear  # if gated, then also one sigmoid gate for each value of the result
    out: Linear
    rope: Rope | Temperature | None
    window: int = 0
    chunk: int = 0
    head_norms: tuple[Norm, Norm] | None = None  # of queries and of keys, before RoPE
    sinks: WeightSlice | None = None
    gated: bool = False

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        tensors = _vectors(("key", "value"), self.kv_heads, self.head_size, dtype)
        reach = "sliding" if self.window else "chunked" if self.chunk else "full"
        return (KVCacheSpec(reach, tensors, reach, self.window or self.chunk),)


@dataclass(frozen=True)
class Indexer:
    """Chooses the pools of tokens that a sparse layer attends to."""

    heads: int
    head_size: int
    pool_size: int
    pools: int  # how many a token chooses
    project: Linear  # the key, its gate within the pool, and each head's weight
    queries: Linear  # from the layer's compressed queries
    key_norm: tuple[WeightSlice, WeightSlice]  # a layer norm's gain and bias
    epsilon: float
    offsets: WeightSlice

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        pooled = _vectors(("pooled_key",), 1, self.head_size, dtype)
        tail = _vectors(("index_key", "index_gate"), 1, self.head_size, dtype)
        return (
            KVCacheSpec(INDEX, pooled, stride=self.pool_size),
            KVCacheSpec(INDEX_TAIL, tail, "chunked", self.pool_size),
        )


@dataclass(frozen=True)
class LatentAttention:
    """MLA. Keys and values are never formed: each head's queries and results are mapped instead."""

    heads: int
    key_size: int
    value_size: int
    latent_size: int
    extra_size: int  # the part of a key that all heads share and RoPE turns; cached with the latent
    scale: float
    project: Linear  # the queries, or their compressed form; the latent; the extra key
    query_rank: int  # the size of the compressed form, or 0
    queries: tuple[Norm, Linear] | None  # from the compressed form
    latent_norm: Norm
    to_latent: tuple[Linear, ...]  # one for each head
    from_latent: tuple[Linear, ...]
    out: Linear
    rope: Rope | None
    indexer: Indexer | None = None

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        latent = _vectors(("latent",), 1, self.latent_size + self.extra_size, dtype)
        return (
            KVCacheSpec("latent", latent),
            *(self.indexer.caches(dtype) if self.indexer else ()),
        )


@dataclass(frozen=True)
class StateShape:
    """The sizes of a recurrence, and of the convolution that its inputs pass first."""

    num_key_heads: int
    num_heads: int
    key_size: int
    value_size: int
    conv_size: int

    @property
    def inputs(self) -> dict[str, tuple[int, int]]:
        """Heads and head size of queries, keys and values, by the names of their cached tails."""
        keys, values = (self.num_key_heads, self.key_size), (self.num_heads, self.value_size)
        return {"query_tail": keys, "key_tail": keys, "value_tail": values}

    def cache_spec(self, kind: str, dtype: str) -> KVCacheSpec:
        shape = (self.key_size, self.value_size)
        state = TensorSpec("state", self.num_heads, ("key", "value"), shape, "float32")
        tails = (
            TensorSpec(name, heads, ("tap", "dim"), (self.conv_size - 1, size), dtype)
            for name, (heads, size) in self.inputs.items()
        )
        return KVCacheSpec(kind, (state, *tails), "recurrent")


@dataclass(frozen=True)
class Recurrence:
    state: StateShape
    taps: tuple[WeightSlice, ...]  # of queries, keys and values, each [channels, 1, taps]
    log_rate: WeightSlice
    forget_bias: WeightSlice
    tap_biases: tuple[WeightSlice, ...] = ()
    floor: float = 0.0


@dataclass(frozen=True)
class GatedDelta:
    """Gated delta net, in which a head forgets as a whole and the result's gate is a SiLU."""

    recurrence: Recurrence
    project: Linear  # queries, keys, values, the result's gate
    controls: Linear  # write, forget
    norm: Norm
    out: Linear

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        return (self.recurrence.state.cache_spec("gated-delta", dtype),)


@dataclass(frozen=True)
class Kda:
    """Kimi delta attention: each row of a state forgets by itself, and the gate is a sigmoid."""

    recurrence: Recurrence
    project: Linear  # queries, keys, values
    controls: Linear  # write, and the inputs of the next two, which are as wide as a key
    forget: Linear
    gate: Linear
    norm: Norm
    out: Linear

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        return (self.recurrence.state.cache_spec("kda", dtype),)


@dataclass(frozen=True)
class Mamba2:
    recurrence: Recurrence
    project: Linear  # the result's gate, values (x), keys (B), queries (C), forget (dt)
    skip: WeightSlice
    norms: tuple[Norm, ...]  # one for the heads of each key head
    out: Linear
    norm_ranks: int = 1  # how many TP ranks a norm spans

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        return (self.recurrence.state.cache_spec("mamba2", dtype),)


class Clamp(NamedTuple):
    """The last arguments of `Ops.gate`."""

    limit: float = math.inf
    slope: float = 1.0
    shift: float = 0.0


_UNCLAMPED = Clamp()


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Literal["silu", "gelu_tanh"]
    gate_up: Linear
    down: Linear
    clamp: Clamp = _UNCLAMPED


@dataclass(frozen=True)
class MoeRouter:
    """See `Routing` in kernels/parameters.py."""

    logits: Linear
    chosen: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True
    bias: WeightSlice | None = None
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class Experts:
    router: MoeRouter
    experts: tuple[Mlp, ...]  # alike but for their weights
    shared: Mlp | None = None  # one more that every token goes through
    shared_gate: Linear | None = None  # the logit of its share, which is otherwise 1
    scale_inputs: bool = False  # shares scale what goes into an expert, not what comes out


Mixer = Attention | LatentAttention | GatedDelta | Kda | Mamba2
Block = Mixer | Mlp | Experts


def _vectors(names: tuple[str, ...], heads: int, size: int, dtype: str) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, heads, ("dim",), (size,), dtype) for name in names)

"""Descriptions of the blocks that layers are made of: their sizes, weights and caches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...cache.spec import INDEX, INDEX_TAIL, KVCacheSpec, TensorSpec
from .weight_map import Linear, Norm, WeightSlice


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding.

    Before scaling, pair `i` rotates by `theta ** (-2 * i / rotary_dim)` for each position.
    """

    rotary_dim: int  # how many values of a head are rotated
    theta: float
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0  # what the frequencies of the slow pairs are divided by
    original_length: int = 0
    # Within `original_length`, a slow pair makes fewer than `slow_rotations` full rotations, and a
    # fast pair makes more than `fast_rotations`. The pairs in between are blended.
    slow_rotations: float = 0.0
    fast_rotations: float = 0.0
    truncate: bool = True  # whether YaRN's blend begins and ends on whole pairs
    magnitude: float = 1.0
    interleaved: bool = False


@dataclass(frozen=True)
class Temperature:
    """Llama 4's attention temperature, for layers without RoPE.

    The query at position p is multiplied by 1 + scale * log(1 + (p + 1) // period).
    """

    head_size: int
    period: int
    scale: float


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention over the whole context, a sliding window or the current chunk."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    qkv_proj: Linear  # if `gated`, it also outputs one sigmoid gate for each value of the result
    out_proj: Linear
    rope: Rope | Temperature | None
    window: int = 0
    chunk: int = 0
    qk_norms: tuple[Norm, Norm] | None = None  # applied before RoPE
    sinks: WeightSlice | None = None
    gated: bool = False

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        tensors = _vector_specs(("key", "value"), self.num_kv_heads, self.head_size, dtype)
        if self.window:
            return (KVCacheSpec("sliding", tensors, "sliding", self.window),)
        if self.chunk:
            return (KVCacheSpec("chunked", tensors, "chunked", self.chunk),)
        return (KVCacheSpec("full", tensors),)


@dataclass(frozen=True)
class Indexer:
    """The indexer of a sparse layer, which chooses the pools of tokens that a query attends to."""

    num_heads: int
    head_size: int
    pool_size: int
    topk_pools: int  # how many pools each token chooses
    in_proj: Linear  # outputs the key, its gate within the pool, and each head's weight
    q_proj: Linear  # takes the layer's compressed queries
    key_norm: tuple[WeightSlice, WeightSlice]  # a layer norm's gain and bias
    epsilon: float
    offsets: WeightSlice  # added to the gates, for each position in a pool

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        pooled = _vector_specs(("pooled_key",), 1, self.head_size, dtype)
        tail = _vector_specs(("index_key", "index_gate"), 1, self.head_size, dtype)
        return (
            KVCacheSpec(INDEX, pooled, stride=self.pool_size),
            KVCacheSpec(INDEX_TAIL, tail, "chunked", self.pool_size),
        )


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA), in its absorbed form.

    Keys and values are never computed. Instead, each head's queries are mapped into the latent
    space, and its results are mapped back.
    """

    num_heads: int
    nope_size: int  # the part of a key that is derived from the latent
    value_size: int
    latent_size: int
    rope_size: (
        int  # the part of a key that all heads share and RoPE rotates; cached with the latent
    )
    scale: float
    in_proj: Linear  # outputs the queries (compressed, if so), the latent and the shared key
    q_lora_rank: int  # the size of the compressed queries, or 0 if they are not compressed
    q_expand: tuple[Norm, Linear] | None  # turns compressed queries into queries
    latent_norm: Norm
    to_latent: tuple[Linear, ...]  # one for each head
    from_latent: tuple[Linear, ...]
    out_proj: Linear
    rope: Rope | None
    indexer: Indexer | None = None
    gate_proj: Linear | None = None  # outputs one sigmoid gate for each value of the result

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        latent = _vector_specs(("latent",), 1, self.latent_size + self.rope_size, dtype)
        indexer_caches = self.indexer.caches(dtype) if self.indexer else ()
        return (KVCacheSpec("latent", latent), *indexer_caches)


@dataclass(frozen=True)
class StateShape:
    """The sizes of a recurrent state, and of the convolution that its inputs pass through first."""

    num_key_heads: int
    num_heads: int
    key_size: int
    value_size: int
    conv_size: int

    @property
    def conv_inputs(self) -> dict[str, tuple[int, int]]:
        """The (heads, head size) of queries, keys and values, by their conv state's name."""
        key_shape = (self.num_key_heads, self.key_size)
        value_shape = (self.num_heads, self.value_size)
        return {"query_tail": key_shape, "key_tail": key_shape, "value_tail": value_shape}

    def cache_spec(self, kind: str, dtype: str) -> KVCacheSpec:
        shape = (self.key_size, self.value_size)
        state = TensorSpec("state", self.num_heads, ("key", "value"), shape, "float32")
        conv_states = (
            TensorSpec(name, num_heads, ("tap", "dim"), (self.conv_size - 1, head_size), dtype)
            for name, (num_heads, head_size) in self.conv_inputs.items()
        )
        return KVCacheSpec(kind, (state, *conv_states), "recurrent")


@dataclass(frozen=True)
class Recurrence:
    """What all recurrent mixers have: a causal convolution, and a state that decays."""

    shape: StateShape
    conv_weights: tuple[WeightSlice, ...]  # of queries, keys and values: [channels, 1, conv_size]
    a_log: WeightSlice
    dt_bias: WeightSlice
    conv_biases: tuple[WeightSlice, ...] = ()
    decay_floor: float = 0.0  # see `DecayArgs`


@dataclass(frozen=True)
class GatedDelta:
    """Gated delta net. Each head's state decays as a whole, and the output gate is a SiLU."""

    recurrence: Recurrence
    in_proj: Linear  # outputs the queries, keys, values and output gate
    control_proj: Linear  # outputs beta and the forget gate
    norm: Norm
    out_proj: Linear

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        return (self.recurrence.shape.cache_spec("gated-delta", dtype),)


@dataclass(frozen=True)
class Kda:
    """Kimi delta attention. Each row of a state decays alone, and the output gate is a sigmoid."""

    recurrence: Recurrence
    in_proj: Linear  # outputs the queries, keys and values, and the gate if it is of full rank
    control_proj: Linear  # outputs beta, and the inputs of the next two, each as wide as a key
    forget_proj: Linear
    gate_proj: Linear | None  # the second half of a low-rank gate
    norm: Norm
    out_proj: Linear

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        return (self.recurrence.shape.cache_spec("kda", dtype),)


@dataclass(frozen=True)
class Mamba2:
    """A Mamba2 mixer. Its groups are called key heads here."""

    recurrence: Recurrence
    in_proj: Linear  # outputs the output gate, values (x), keys (B), queries (C) and forget (dt)
    skip: WeightSlice  # D
    norms: tuple[Norm, ...]  # one for each key head, over the heads that share it
    out_proj: Linear
    ranks_per_norm: int = 1  # how many TP ranks one norm spans

    def caches(self, dtype: str) -> tuple[KVCacheSpec, ...]:
        return (self.recurrence.shape.cache_spec("mamba2", dtype),)


class Clamp(NamedTuple):
    """The options of a clamped SwiGLU or of situ: the last arguments of `Ops.act_and_mul`."""

    limit: float = math.inf
    slope: float = 1.0
    shift: float = 0.0


_UNCLAMPED = Clamp()


@dataclass(frozen=True)
class Mlp:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    intermediate_size: int
    activation: Literal["silu", "gelu_tanh", "situ"]
    gate_up_proj: Linear
    down_proj: Linear
    clamp: Clamp = _UNCLAMPED


@dataclass(frozen=True)
class MoeRouter:
    """The router that chooses each token's experts. `RoutingArgs` explains the options."""

    logits: Linear
    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True
    bias: WeightSlice | None = None
    num_groups: int = 1
    topk_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class ExpertLatent:
    """A narrower space in which routed experts work: up(norm(experts(down(x))))."""

    size: int
    down_proj: Linear
    norm: Norm | None
    up_proj: Linear
    up_inputs: range  # the latent's values that `up_proj` takes, which under TP are a share


@dataclass(frozen=True)
class Experts:
    """A mixture of experts (MoE)."""

    router: MoeRouter
    experts: tuple[Mlp, ...]  # they differ only in their weights
    shared: Mlp | None = None  # the shared expert, which every token goes through
    shared_gate: Linear | None = None  # the logit of the shared expert's weight, which is else 1
    scale_inputs: bool = False  # whether routing weights scale an expert's input, not its output
    first_expert: int = 0  # under expert parallelism, `experts` are a run that begins with this one
    latent: ExpertLatent | None = None  # the router and the shared expert stay outside it

    @property
    def num_experts(self) -> int:
        """The number of experts that the router chooses from, on all ranks together."""
        return sum(part.num_rows for part in self.router.logits.parts)


Mixer = Attention | LatentAttention | GatedDelta | Kda | Mamba2
Block = Mixer | Mlp | Experts


def _vector_specs(
    names: tuple[str, ...], num_heads: int, head_size: int, dtype: str
) -> tuple[TensorSpec, ...]:
    """Describe cached tensors that hold one vector for each head and token."""
    return tuple(TensorSpec(name, num_heads, ("dim",), (head_size,), dtype) for name in names)

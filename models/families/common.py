"""The pieces that most families are made of, under the names that most checkpoints use."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from ...core.errors import ConfigError
from ..spec.blocks import Attention, Experts, Mixer, Mlp, Rope
from ..spec.model import Branch, LayerSpec, ModelSpec
from ..spec.weight_map import Linear, Norm, WeightSlice

Config = Mapping[str, Any]
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
MLP_NAMES = ("gate_proj", "up_proj", "down_proj")

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Options that would change any family's results, and that none implements.
_REFUSED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "dual_chunk_attention_config",
    "per_layer_config",
)
_ROPE_NUMBERS = {
    *("rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
}
# M-RoPE shares the pairs out among an image's axes. For text, all axes have the same position.
_ROPE_OTHERS = {"rope_type", "type", "truncate", "mrope_section", "mrope_interleaved"}


def count(config: Config, key: str) -> int:
    value = config.get(key)
    if not isinstance(value, int) or value <= 0:
        raise ConfigError(f"{key}: expected a positive whole number, got {value!r}")
    return value


def number(config: Config, key: str) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"{key}: expected a positive number, got {value!r}")
    return value


def taps(config: Config, key: str) -> int:
    if count(config, key) < 2:
        raise ConfigError(f"{key}: a convolution needs at least 2 taps")
    return config[key]


def require(config: Config, key: str, *allowed: Any) -> None:
    """Refuse an option, unless it is absent or has one of the values that are implemented."""
    if (value := config.get(key)) is not None and value not in allowed:
        raise ConfigError(f"{key}: {value!r} is not supported")


def require_multiple(config: Config, key: str, of: str) -> None:
    if count(config, key) % count(config, of):
        raise ConfigError(f"{key}: {config[key]} is not a multiple of {of}, {config[of]}")


def layer_kinds(config: Config, *allowed: str, key: str = "layer_types") -> list[str]:
    """Each layer's kind. If the config does not list them, all are the first that is allowed."""
    layers = count(config, "num_hidden_layers")
    kinds = config.get(key) or [allowed[0]] * layers
    if len(kinds) != layers:
        raise ConfigError(f"{key}: has {len(kinds)} entries for {layers} layers")
    for kind in kinds:
        if kind not in allowed:
            raise ConfigError(f"{key}: {kind!r} is not supported in {config['model_type']}")
    return kinds


def stored_as(tensors: Container[str], published: str, other: str, suffix: str = "") -> str:
    """The published name, unless the checkpoint has the other: transformers can save either."""
    return other if other + suffix in tensors else published


def activation(config: Config) -> Literal["silu", "gelu_tanh"]:
    key = "hidden_activation" if config["model_type"] == "gemma3_text" else "hidden_act"
    if config[key] not in _ACTIVATIONS:
        raise ConfigError(f"{key}: the activation {config[key]!r} is not supported")
    return _ACTIVATIONS[config[key]]


def head_size(config: Config) -> int:
    if config.get("head_dim") is not None:
        return count(config, "head_dim")
    return count(config, "hidden_size") // count(config, "num_attention_heads")


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rope(config: Config, size: int, kind: str = FULL, partial: bool = False) -> Rope:
    """`partial` says that the family may leave part of each head unturned."""
    options = config["rope_parameters"].get(kind, config["rope_parameters"])
    scaling = options.get("rope_type", "default")
    if scaling not in ("default", "linear", "llama3", "yarn"):
        raise ConfigError(f"rope_type: {scaling!r} is not supported")
    for key, value in options.items():
        if key not in _ROPE_NUMBERS | _ROPE_OTHERS:
            require(options, key)
        elif value and key in _ROPE_NUMBERS:
            number(options, key)
    if not partial:
        require(options, "partial_rotary_factor", 1)
    size = int(size * (options.get("partial_rotary_factor") or 1))
    if size % 2:
        raise ConfigError(f"head_dim: RoPE cannot pair up {size} values")
    plain = Rope(size, number(options, "rope_theta"), scaling)
    if scaling == "default":
        return plain
    if scaling == "linear":
        return replace(plain, factor=number(options, "factor"))
    length = count(options, "original_max_position_embeddings")
    if scaling == "llama3":
        turns = number(options, "low_freq_factor"), number(options, "high_freq_factor")
        return replace(plain, factor=number(options, "factor"), original_length=length, turns=turns)
    factor = options.get("factor") or config["max_position_embeddings"] / length
    weights = options.get("mscale"), options.get("mscale_all_dim")
    magnitude = yarn_magnitude(factor)
    if all(weights):
        magnitude = yarn_magnitude(factor, weights[0]) / yarn_magnitude(factor, weights[1])
    return replace(
        plain,
        factor=factor,
        original_length=length,
        turns=(options.get("beta_slow") or 1, options.get("beta_fast") or 32),
        truncate=bool(options.get("truncate", True)),
        magnitude=options.get("attention_factor") or magnitude,
    )


def norm(config: Config, name: str, size: int = 0, offset: float = 0.0) -> Norm:
    gain = WeightSlice.whole(f"{name}.weight", size or count(config, "hidden_size"))
    return Norm(gain, number(config, "rms_norm_eps"), offset)


def attention(
    config: Config, at: str, rope: Rope | None, qkv_bias: bool, out_bias: bool, window: int = 0
) -> Attention:
    require_multiple(config, "num_attention_heads", "num_key_value_heads")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    hidden, size = count(config, "hidden_size"), head_size(config)
    queries, keys, values = (
        Linear.named(f"{at}.{name}_proj", outputs * size, hidden, qkv_bias)
        for name, outputs in (("q", heads), ("k", kv_heads), ("v", kv_heads))
    )
    out = Linear.named(f"{at}.o_proj", hidden, heads * size, out_bias)
    return Attention(heads, kv_heads, size, size**-0.5, queries + keys + values, out, rope, window)


def with_head_norms(config: Config, at: str, block: Attention, offset: float = 0.0) -> Attention:
    queries, keys = (norm(config, f"{at}.{x}_norm", block.head_size, offset) for x in "qk")
    return replace(block, head_norms=(queries, keys))


def mlp(
    config: Config, at: str, width: int, bias: bool = False, names: tuple[str, str, str] = MLP_NAMES
) -> Mlp:
    hidden = count(config, "hidden_size")
    gate, up = (Linear.named(f"{at}.{name}", width, hidden, bias) for name in names[:2])
    down = Linear.named(f"{at}.{names[2]}", hidden, width, bias)
    return Mlp(width, activation(config), gate + up, down)


def layer(
    config: Config, at: str, mixer: Mixer, feed_forward: Mlp | Experts, offset: float = 0.0
) -> LayerSpec:
    return LayerSpec(
        Branch(norm(config, f"{at}.input_layernorm", offset=offset), mixer),
        Branch(norm(config, f"{at}.post_attention_layernorm", offset=offset), feed_forward),
    )


def model(
    config: Config,
    kinds: Iterable[str],
    read_layer: Callable[[int, str, str], LayerSpec],
    offset: float = 0.0,
) -> ModelSpec:
    """`read_layer` is given each layer's index, the prefix of its tensors, and its kind."""
    for key in _REFUSED:
        require(config, key, False, {})
    require(config, "is_causal", True)
    layers = tuple(read_layer(index, f"layers.{index}", kind) for index, kind in enumerate(kinds))
    vocabulary, hidden = count(config, "vocab_size"), count(config, "hidden_size")
    embedding = Linear.named("embed_tokens", vocabulary, hidden)
    tied = config.get("tie_word_embeddings")
    head = embedding if tied else Linear.named("lm_head", vocabulary, hidden)
    final = norm(config, "norm", offset=offset)
    return ModelSpec(vocabulary, hidden, _max_positions(config), embedding, layers, final, head)


def _max_positions(config: Config) -> int:
    """Qwen's way to a longer context is to add YaRN and leave max_position_embeddings alone."""
    options = config.get("rope_parameters") or {}
    stretched = 0
    if options.get("rope_type") == "yarn":
        stretched = int(options["original_max_position_embeddings"] * (options.get("factor") or 0))
    return max(count(config, "max_position_embeddings"), stretched)

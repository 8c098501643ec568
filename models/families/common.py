"""Helpers that check a config and describe the blocks that most families share.

A `prefix` is the start of a module's tensor names, such as "layers.0.self_attn".
"""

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

# The values of a config's `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# These options would change any family's results, and no family implements them.
_UNSUPPORTED_OPTIONS = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "dual_chunk_attention_config",
    "per_layer_config",
)
_NUMERIC_ROPE_KEYS = {
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
}
# M-RoPE divides the pairs among an image's axes. It can be ignored for text, whose position is the
# same on every axis.
_OTHER_ROPE_KEYS = {"rope_type", "type", "truncate", "mrope_section", "mrope_interleaved"}


def get_int(config: Config, key: str) -> int:
    """Return a setting that must be a positive integer."""
    value = config.get(key)
    if not isinstance(value, int) or value <= 0:
        raise ConfigError(f"{key}: expected a positive whole number, got {value!r}")
    return value


def get_float(config: Config, key: str) -> float:
    """Return a setting that must be a positive, finite number."""
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"{key}: expected a positive number, got {value!r}")
    return value


def get_conv_size(config: Config, key: str) -> int:
    if get_int(config, key) < 2:
        raise ConfigError(f"{key}: a convolution needs at least 2 taps")
    return config[key]


def get_head_size(config: Config) -> int:
    if config.get("head_dim") is not None:
        return get_int(config, "head_dim")
    return get_int(config, "hidden_size") // get_int(config, "num_attention_heads")


def get_window(config: Config, layer_type: str) -> int:
    """Return a layer's sliding window, or 0 if it has none."""
    return get_int(config, "sliding_window") if layer_type == SLIDING else 0


def get_activation(config: Config) -> Literal["silu", "gelu_tanh"]:
    key = "hidden_activation" if config["model_type"] == "gemma3_text" else "hidden_act"
    if config[key] not in _ACTIVATIONS:
        raise ConfigError(f"{key}: the activation {config[key]!r} is not supported")
    return _ACTIVATIONS[config[key]]


def get_layer_types(config: Config, *allowed: str, key: str = "layer_types") -> list[str]:
    """Return each layer's type. If the config lists none, all have the first allowed type."""
    num_layers = get_int(config, "num_hidden_layers")
    layer_types = config.get(key) or [allowed[0]] * num_layers
    if len(layer_types) != num_layers:
        raise ConfigError(f"{key}: has {len(layer_types)} entries for {num_layers} layers")
    for layer_type in layer_types:
        if layer_type not in allowed:
            raise ConfigError(f"{key}: {layer_type!r} is not supported in {config['model_type']}")
    return layer_types


def require(config: Config, key: str, *allowed: Any) -> None:
    """Refuse an option, unless it is absent or has one of the allowed values."""
    value = config.get(key)
    if value is not None and value not in allowed:
        raise ConfigError(f"{key}: {value!r} is not supported")


def require_multiple(config: Config, key: str, of: str) -> None:
    if get_int(config, key) % get_int(config, of):
        raise ConfigError(f"{key}: {config[key]} is not a multiple of {of}, {config[of]}")


def pick_name(tensor_names: Container[str], published: str, other: str, suffix: str = "") -> str:
    """Choose between two names that transformers can save a module under.

    The result is `published`, unless the checkpoint has a tensor named `other + suffix`.
    """
    return other if other + suffix in tensor_names else published


def yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def read_rope(
    config: Config, head_size: int, layer_type: str = FULL, allow_partial: bool = False
) -> Rope:
    """Describe a layer's RoPE. With `allow_partial`, it may rotate only part of each head."""
    options = config["rope_parameters"].get(layer_type, config["rope_parameters"])
    scaling = options.get("rope_type", "default")
    if scaling not in ("default", "linear", "llama3", "yarn"):
        raise ConfigError(f"rope_type: {scaling!r} is not supported")
    for key, value in options.items():
        if key not in _NUMERIC_ROPE_KEYS | _OTHER_ROPE_KEYS:
            require(options, key)
        elif value and key in _NUMERIC_ROPE_KEYS:
            get_float(options, key)
    if not allow_partial:
        require(options, "partial_rotary_factor", 1)
    rotary_dim = int(head_size * (options.get("partial_rotary_factor") or 1))
    if rotary_dim % 2:
        raise ConfigError(f"head_dim: RoPE cannot pair up {rotary_dim} values")

    rope = Rope(rotary_dim, get_float(options, "rope_theta"), scaling)
    if scaling == "linear":
        return replace(rope, factor=get_float(options, "factor"))
    if scaling == "llama3":
        return replace(
            rope,
            original_length=get_int(options, "original_max_position_embeddings"),
            slow_rotations=get_float(options, "low_freq_factor"),
            fast_rotations=get_float(options, "high_freq_factor"),
            factor=get_float(options, "factor"),
        )
    if scaling == "yarn":
        return _with_yarn(rope, config, options)
    return rope


def _with_yarn(rope: Rope, config: Config, options: Config) -> Rope:
    original_length = get_int(options, "original_max_position_embeddings")
    factor = options.get("factor") or config["max_position_embeddings"] / original_length
    mscale = options.get("mscale")
    mscale_all_dim = options.get("mscale_all_dim")
    if mscale and mscale_all_dim:
        magnitude = yarn_mscale(factor, mscale) / yarn_mscale(factor, mscale_all_dim)
    else:
        magnitude = yarn_mscale(factor)
    return replace(
        rope,
        factor=factor,
        original_length=original_length,
        slow_rotations=options.get("beta_slow") or 1,
        fast_rotations=options.get("beta_fast") or 32,
        truncate=bool(options.get("truncate", True)),
        magnitude=options.get("attention_factor") or magnitude,
    )


def read_norm(config: Config, prefix: str, size: int = 0, offset: float = 0.0) -> Norm:
    """Describe an RMS norm over `size` values, which defaults to the hidden size."""
    gain = WeightSlice.whole(f"{prefix}.weight", size or get_int(config, "hidden_size"))
    return Norm(gain, get_float(config, "rms_norm_eps"), offset)


def read_attention(
    config: Config,
    prefix: str,
    *,
    rope: Rope | None,
    qkv_bias: bool,
    out_bias: bool,
    window: int = 0,
) -> Attention:
    require_multiple(config, "num_attention_heads", of="num_key_value_heads")
    num_heads = config["num_attention_heads"]
    num_kv_heads = config["num_key_value_heads"]
    hidden_size = get_int(config, "hidden_size")
    head_size = get_head_size(config)
    q_proj = Linear.named(f"{prefix}.q_proj", num_heads * head_size, hidden_size, qkv_bias)
    k_proj = Linear.named(f"{prefix}.k_proj", num_kv_heads * head_size, hidden_size, qkv_bias)
    v_proj = Linear.named(f"{prefix}.v_proj", num_kv_heads * head_size, hidden_size, qkv_bias)
    return Attention(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        qkv_proj=q_proj + k_proj + v_proj,
        out_proj=Linear.named(f"{prefix}.o_proj", hidden_size, num_heads * head_size, out_bias),
        rope=rope,
        window=window,
    )


def with_qk_norms(config: Config, prefix: str, block: Attention, offset: float = 0.0) -> Attention:
    q_norm = read_norm(config, f"{prefix}.q_norm", block.head_size, offset)
    k_norm = read_norm(config, f"{prefix}.k_norm", block.head_size, offset)
    return replace(block, qk_norms=(q_norm, k_norm))


def read_mlp(
    config: Config,
    prefix: str,
    intermediate_size: int,
    bias: bool = False,
    names: tuple[str, str, str] = MLP_NAMES,
) -> Mlp:
    hidden_size = get_int(config, "hidden_size")
    gate_name, up_name, down_name = names
    gate_proj = Linear.named(f"{prefix}.{gate_name}", intermediate_size, hidden_size, bias)
    up_proj = Linear.named(f"{prefix}.{up_name}", intermediate_size, hidden_size, bias)
    down_proj = Linear.named(f"{prefix}.{down_name}", hidden_size, intermediate_size, bias)
    return Mlp(intermediate_size, get_activation(config), gate_proj + up_proj, down_proj)


def pre_norm_layer(
    config: Config, prefix: str, mixer: Mixer, feed_forward: Mlp | Experts, norm_offset: float = 0.0
) -> LayerSpec:
    """Make the usual layer, which has a norm before each of its two blocks."""
    mixer_norm = read_norm(config, f"{prefix}.input_layernorm", offset=norm_offset)
    mlp_norm = read_norm(config, f"{prefix}.post_attention_layernorm", offset=norm_offset)
    return LayerSpec(Branch(mixer_norm, mixer), Branch(mlp_norm, feed_forward))


def read_model(
    config: Config,
    layer_types: Iterable[str],
    read_layer: Callable[[int, str, str], LayerSpec],
    norm_offset: float = 0.0,
) -> ModelSpec:
    """Describe a whole model. `read_layer` is given each layer's index, prefix and type."""
    for key in _UNSUPPORTED_OPTIONS:
        require(config, key, False, {})
    require(config, "is_causal", True)
    layers = tuple(
        read_layer(index, f"layers.{index}", layer_type)
        for index, layer_type in enumerate(layer_types)
    )
    vocab_size = get_int(config, "vocab_size")
    hidden_size = get_int(config, "hidden_size")
    embedding = Linear.named("embed_tokens", vocab_size, hidden_size)
    is_tied = config.get("tie_word_embeddings")
    return ModelSpec(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        embedding=embedding,
        layers=layers,
        norm=read_norm(config, "norm", offset=norm_offset),
        head=embedding if is_tied else Linear.named("lm_head", vocab_size, hidden_size),
        max_positions=_get_max_positions(config),
    )


def _get_max_positions(config: Config) -> int:
    """Return the context length. Qwen extends it with YaRN but keeps max_position_embeddings."""
    options = config.get("rope_parameters") or {}
    yarn_length = 0
    if options.get("rope_type") == "yarn":
        factor = options.get("factor") or 0
        yarn_length = int(options["original_max_position_embeddings"] * factor)
    return max(get_int(config, "max_position_embeddings"), yarn_length)

"""Qwen3-Next and Qwen3.5: gated delta nets between gated attention layers."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import partial

from ..spec.blocks import Attention, Experts, GatedDelta, Mlp, Recurrence, StateShape
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, WeightSlice
from . import common, experts
from .common import FULL, LINEAR, Config, count


def read(config: Config, tensors: Container[str]) -> ModelSpec:
    common.require(config, "attn_output_gate", True)
    common.require(config, "output_gate_type", "silu", "swish")
    common.require(config, "hidden_act", "silu", "swish")
    if config["model_type"] == "qwen3_5_moe_text":
        common.require(config, "mlp_only_layers", [])
        common.require(config, "decoder_sparse_step", 1)
        common.require(config, "norm_topk_prob", True)

    kinds = common.layer_kinds(config, FULL, LINEAR)
    return common.model(config, kinds, partial(layer, config, tensors=tensors), offset=1)


def layer(config: Config, index: int, at: str, kind: str, tensors: Container[str]) -> LayerSpec:
    if kind == LINEAR:
        mixer = _gated_delta(config, f"{at}.linear_attn")
    else:
        mixer = _gated_attention(config, f"{at}.self_attn")
    return common.layer(config, at, mixer, _mlp(config, index, f"{at}.mlp", tensors), offset=1)


def _gated_attention(config: Config, at: str) -> Attention:
    size, bias = common.head_size(config), config["attention_bias"]
    block = common.attention(config, at, common.rope(config, size, partial=True), bias, bias)
    both = Linear.named(f"{at}.q_proj", 2 * block.heads * size, config["hidden_size"], bias)
    queries, gates = both.regroup(block.heads, size, size)
    keys_and_values = Linear(block.qkv.parts[1:], block.qkv.biases[1:])
    block = replace(block, qkv=queries + keys_and_values + gates, gated=True)
    return common.with_head_norms(config, at, block, offset=1)


def _gated_delta(config: Config, at: str) -> GatedDelta:
    common.require_multiple(config, "linear_num_value_heads", "linear_num_key_heads")
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_size, size = count(config, "linear_key_head_dim"), count(config, "linear_value_head_dim")
    state = StateShape(
        key_heads, heads, key_size, size, common.taps(config, "linear_conv_kernel_dim")
    )
    hidden, keys, values = count(config, "hidden_size"), key_heads * key_size, heads * size

    def projection(name: str, outputs: int) -> Linear:
        return Linear.named(f"{at}.in_proj_{name}", outputs, hidden)

    if config["model_type"] == "qwen3_next":  # it keeps the rows of each key head together
        sharing = heads // key_heads
        pieces = key_size, key_size, sharing * size, sharing * size
        q, k, v, gate = projection("qkvz", 2 * keys + 2 * values).regroup(key_heads, *pieces)
        write, forget = projection("ba", 2 * heads).regroup(key_heads, sharing, sharing)
    else:
        q, k, v = projection("qkv", 2 * keys + values).regroup(1, keys, keys, values)
        gate, write, forget = (
            projection("z", values),
            projection("b", heads),
            projection("a", heads),
        )
    taps = WeightSlice.whole(f"{at}.conv1d.weight", 2 * keys + values, 1, state.conv_size)
    log_rate, bias = (WeightSlice.whole(f"{at}.{name}", heads) for name in ("A_log", "dt_bias"))
    return GatedDelta(
        Recurrence(state, taps.split(keys, keys, values), log_rate, bias),
        q + k + v + gate,
        write + forget,
        common.norm(config, f"{at}.norm", size),
        Linear.named(f"{at}.out_proj", hidden, values),
    )


def _mlp(config: Config, index: int, at: str, tensors: Container[str]) -> Mlp | Experts:
    family = config["model_type"]
    dense = family == "qwen3_next" and not experts.qwen_is_sparse(config, index)
    if dense or family == "qwen3_5_text":
        return common.mlp(config, at, count(config, "intermediate_size"))
    width = count(config, "shared_expert_intermediate_size")
    return replace(
        experts.qwen(config, at, tensors),
        shared=common.mlp(config, f"{at}.shared_expert", width),
        shared_gate=Linear.named(f"{at}.shared_expert_gate", 1, config["hidden_size"]),
    )

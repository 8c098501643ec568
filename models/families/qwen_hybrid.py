"""Qwen3-Next and Qwen3.5: gated delta nets between gated attention layers."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import partial

from ..spec.blocks import Attention, Experts, GatedDelta, Mlp, Recurrence, StateShape
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, WeightSlice
from . import common, experts
from .common import FULL, LINEAR, Config, get_int


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    common.require(config, "attn_output_gate", True)
    common.require(config, "output_gate_type", "silu", "swish")
    common.require(config, "hidden_act", "silu", "swish")
    if config["model_type"] == "qwen3_5_moe_text":
        common.require(config, "mlp_only_layers", [])
        common.require(config, "decoder_sparse_step", 1)
        common.require(config, "norm_topk_prob", True)

    layer_types = common.get_layer_types(config, FULL, LINEAR)
    layer_reader = partial(read_layer, config, tensor_names=tensor_names)
    return common.read_model(config, layer_types, layer_reader, norm_offset=1)


def read_layer(
    config: Config, index: int, prefix: str, layer_type: str, tensor_names: Container[str]
) -> LayerSpec:
    if layer_type == LINEAR:
        mixer = _read_gated_delta(config, f"{prefix}.linear_attn")
    else:
        mixer = _read_gated_attention(config, f"{prefix}.self_attn")
    mlp = _read_feed_forward(config, index, f"{prefix}.mlp", tensor_names)
    return common.pre_norm_layer(config, prefix, mixer, mlp, norm_offset=1)


def _read_gated_attention(config: Config, prefix: str) -> Attention:
    head_size = common.get_head_size(config)
    bias = config["attention_bias"]
    rope = common.read_rope(config, head_size, allow_partial=True)
    block = common.read_attention(config, prefix, rope=rope, qkv_bias=bias, out_bias=bias)
    # The checkpoint's q_proj outputs each head's query followed by its gate.
    num_outputs = 2 * block.num_heads * head_size
    q_and_gate = Linear.named(f"{prefix}.q_proj", num_outputs, config["hidden_size"], bias)
    q_proj, gate_proj = q_and_gate.deinterleave(block.num_heads, head_size, head_size)
    kv_proj = Linear(block.qkv_proj.parts[1:], block.qkv_proj.biases[1:])
    block = replace(block, qkv_proj=q_proj + kv_proj + gate_proj, gated=True)
    return common.with_qk_norms(config, prefix, block, offset=1)


def _read_gated_delta(config: Config, prefix: str) -> GatedDelta:
    common.require_multiple(config, "linear_num_value_heads", of="linear_num_key_heads")
    shape = StateShape(
        num_key_heads=config["linear_num_key_heads"],
        num_heads=config["linear_num_value_heads"],
        key_size=get_int(config, "linear_key_head_dim"),
        value_size=get_int(config, "linear_value_head_dim"),
        conv_size=common.get_conv_size(config, "linear_conv_kernel_dim"),
    )
    hidden_size = get_int(config, "hidden_size")
    key_dim = shape.num_key_heads * shape.key_size
    value_dim = shape.num_heads * shape.value_size
    conv_dim = 2 * key_dim + value_dim

    def in_proj(name: str, out_features: int) -> Linear:
        return Linear.named(f"{prefix}.in_proj_{name}", out_features, hidden_size)

    if config["model_type"] == "qwen3_next":  # stores all the rows of each key head together
        group_heads = shape.num_heads // shape.num_key_heads
        group_dim = group_heads * shape.value_size
        q, k, v, gate = in_proj("qkvz", conv_dim + value_dim).deinterleave(
            shape.num_key_heads, shape.key_size, shape.key_size, group_dim, group_dim
        )
        beta, forget = in_proj("ba", 2 * shape.num_heads).deinterleave(
            shape.num_key_heads, group_heads, group_heads
        )
    else:
        q, k, v = in_proj("qkv", conv_dim).deinterleave(1, key_dim, key_dim, value_dim)
        gate = in_proj("z", value_dim)
        beta = in_proj("b", shape.num_heads)
        forget = in_proj("a", shape.num_heads)
    conv_weight = WeightSlice.whole(f"{prefix}.conv1d.weight", conv_dim, 1, shape.conv_size)
    return GatedDelta(
        recurrence=Recurrence(
            shape=shape,
            conv_weights=conv_weight.split(key_dim, key_dim, value_dim),
            a_log=WeightSlice.whole(f"{prefix}.A_log", shape.num_heads),
            dt_bias=WeightSlice.whole(f"{prefix}.dt_bias", shape.num_heads),
        ),
        in_proj=q + k + v + gate,
        control_proj=beta + forget,
        norm=common.read_norm(config, f"{prefix}.norm", shape.value_size),
        out_proj=Linear.named(f"{prefix}.out_proj", hidden_size, value_dim),
    )


def _read_feed_forward(
    config: Config, index: int, prefix: str, tensor_names: Container[str]
) -> Mlp | Experts:
    family = config["model_type"]
    is_dense_layer = family == "qwen3_next" and not experts.is_qwen_moe_layer(config, index)
    if is_dense_layer or family == "qwen3_5_text":
        return common.read_mlp(config, prefix, get_int(config, "intermediate_size"))
    shared_size = get_int(config, "shared_expert_intermediate_size")
    return replace(
        experts.read_qwen_moe(config, prefix, tensor_names),
        shared=common.read_mlp(config, f"{prefix}.shared_expert", shared_size),
        shared_gate=Linear.named(f"{prefix}.shared_expert_gate", 1, config["hidden_size"]),
    )

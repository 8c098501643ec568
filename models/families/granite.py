"""Granite 4: Mamba2 and attention layers, with or without experts."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from ..spec.blocks import Experts, Mamba2, Mlp, Recurrence, StateShape
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, Norm, WeightSlice
from . import common, experts
from .common import FULL, LINEAR, Config, get_float, get_int, pick_name


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    common.require(config, "position_embedding_type", "nope", "rope")
    uses_rope = config["position_embedding_type"] == "rope"
    rope = common.read_rope(config, common.get_head_size(config)) if uses_rope else None
    # Granite multiplies each branch's output by this factor. Instead, we keep the residual stream
    # divided by it, which rounds no weight. Only norms read the stream, so the result is the same
    # once their epsilon is scaled too.
    multiplier = get_float(config, "residual_multiplier")
    scaled_config = {**config, "rms_norm_eps": get_float(config, "rms_norm_eps") / multiplier**2}

    def read_layer(index: int, prefix: str, layer_type: str) -> LayerSpec:
        if layer_type == LINEAR:
            mixer = _read_mamba(config, f"{prefix}.mamba")
        else:
            bias = config["attention_bias"]
            mixer = common.read_attention(
                config, f"{prefix}.self_attn", rope=rope, qkv_bias=bias, out_bias=bias
            )
            mixer = replace(mixer, scale=get_float(config, "attention_multiplier"))
        mlp = _read_feed_forward(config, prefix, tensor_names)
        return common.pre_norm_layer(scaled_config, prefix, mixer, mlp)

    layer_types = common.get_layer_types(config, FULL, LINEAR)
    spec = common.read_model(scaled_config, layer_types, read_layer)
    return replace(
        spec,
        embedding_scale=get_float(config, "embedding_multiplier") / multiplier,
        norm=replace(spec.norm, scale=1 / get_float(config, "logits_scaling")),
    )


def _read_mamba(config: Config, prefix: str) -> Mamba2:
    common.require(config, "hidden_act", "silu", "swish")
    common.require(config, "time_step_limit", [0, math.inf], (0, math.inf))
    common.require_multiple(config, "mamba_n_heads", of="mamba_n_groups")
    num_groups = config["mamba_n_groups"]
    num_heads = config["mamba_n_heads"]
    shape = StateShape(
        num_key_heads=num_groups,
        num_heads=num_heads,
        key_size=get_int(config, "mamba_d_state"),
        value_size=get_int(config, "mamba_d_head"),
        conv_size=common.get_conv_size(config, "mamba_d_conv"),
    )
    hidden_size = get_int(config, "hidden_size")
    key_dim = num_groups * shape.key_size
    value_dim = num_heads * shape.value_size
    conv_dim = value_dim + 2 * key_dim

    def split_conv(name: str, *other_sizes: int) -> tuple[WeightSlice, ...]:
        fused = WeightSlice.whole(f"{prefix}.conv1d.{name}", conv_dim, *other_sizes)
        values, keys, queries = fused.split(value_dim, key_dim, key_dim)
        return queries, keys, values

    norm_weight = WeightSlice.whole(f"{prefix}.norm.weight", value_dim)
    gains = norm_weight.split(*[value_dim // num_groups] * num_groups)
    bias = bool(config["mamba_proj_bias"])
    projected_dim = value_dim + conv_dim + num_heads
    return Mamba2(
        recurrence=Recurrence(
            shape=shape,
            conv_weights=split_conv("weight", 1, shape.conv_size),
            a_log=WeightSlice.whole(f"{prefix}.A_log", num_heads),
            dt_bias=WeightSlice.whole(f"{prefix}.dt_bias", num_heads),
            conv_biases=split_conv("bias") if config["mamba_conv_bias"] else (),
        ),
        in_proj=Linear.named(f"{prefix}.in_proj", projected_dim, hidden_size, bias),
        skip=WeightSlice.whole(f"{prefix}.D", num_heads),
        norms=tuple(Norm(gain, get_float(config, "rms_norm_eps")) for gain in gains),
        out_proj=Linear.named(f"{prefix}.out_proj", hidden_size, value_dim, bias),
    )


def _read_feed_forward(config: Config, prefix: str, tensor_names: Container[str]) -> Mlp | Experts:
    hidden_size = get_int(config, "hidden_size")
    shared_size = get_int(config, "shared_intermediate_size")
    shared = Mlp(
        intermediate_size=shared_size,
        activation=common.get_activation(config),
        gate_up_proj=Linear.named(
            f"{prefix}.shared_mlp.input_linear", 2 * shared_size, hidden_size
        ),
        down_proj=Linear.named(f"{prefix}.shared_mlp.output_linear", hidden_size, shared_size),
    )
    if not config["num_local_experts"]:
        return shared
    moe = f"{prefix}.block_sparse_moe"
    router = pick_name(tensor_names, f"{moe}.router.layer", f"{moe}.router", ".weight")
    gate_up = pick_name(tensor_names, f"{moe}.input_linear.weight", f"{moe}.experts.gate_up_proj")
    down = pick_name(tensor_names, f"{moe}.output_linear.weight", f"{moe}.experts.down_proj")
    routed = experts.read_fused(config, gate_up, down, get_int(config, "intermediate_size"))
    return Experts(experts.read_router(config, router), routed, shared)

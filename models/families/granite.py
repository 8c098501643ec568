"""Granite 4: Mamba2 and attention layers, with or without experts."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from ..spec.blocks import Experts, Mamba2, Mlp, Recurrence, StateShape
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, Norm, WeightSlice
from . import common, experts
from .common import FULL, LINEAR, Config, count, number, stored_as


def read(config: Config, tensors: Container[str]) -> ModelSpec:
    common.require(config, "position_embedding_type", "nope", "rope")
    turned = config["position_embedding_type"] == "rope"
    rope = common.rope(config, common.head_size(config)) if turned else None
    # Granite scales what each branch adds. Keeping the residual stream divided by that factor
    # comes to the same, since only norms read it, and it rounds no weight.
    factor = number(config, "residual_multiplier")
    stream = {**config, "rms_norm_eps": number(config, "rms_norm_eps") / factor**2}

    def read_layer(index: int, at: str, kind: str) -> LayerSpec:
        if kind == LINEAR:
            mixer = _mamba(config, f"{at}.mamba")
        else:
            bias = config["attention_bias"]
            mixer = common.attention(config, f"{at}.self_attn", rope, bias, bias)
            mixer = replace(mixer, scale=number(config, "attention_multiplier"))
        return common.layer(stream, at, mixer, _mlp(config, at, tensors))

    spec = common.model(stream, common.layer_kinds(config, FULL, LINEAR), read_layer)
    return replace(
        spec,
        embedding_scale=number(config, "embedding_multiplier") / factor,
        norm=replace(spec.norm, scale=1 / number(config, "logits_scaling")),
    )


def _mamba(config: Config, at: str) -> Mamba2:
    common.require(config, "hidden_act", "silu", "swish")
    common.require(config, "time_step_limit", [0, math.inf], (0, math.inf))
    common.require_multiple(config, "mamba_n_heads", "mamba_n_groups")
    groups, heads = config["mamba_n_groups"], config["mamba_n_heads"]
    key_size, size = count(config, "mamba_d_state"), count(config, "mamba_d_head")
    state = StateShape(groups, heads, key_size, size, common.taps(config, "mamba_d_conv"))
    hidden, keys, values = count(config, "hidden_size"), groups * key_size, heads * size

    def convolution(name: str, *shape: int) -> tuple[WeightSlice, ...]:
        whole = WeightSlice.whole(f"{at}.conv1d.{name}", values + 2 * keys, *shape)
        return whole.split(values, keys, keys)[::-1]

    log_rate, bias, skip = (
        WeightSlice.whole(f"{at}.{x}", heads) for x in ("A_log", "dt_bias", "D")
    )
    tap_biases = convolution("bias") if config["mamba_conv_bias"] else ()
    gains = WeightSlice.whole(f"{at}.norm.weight", values).split(*[values // groups] * groups)
    biased = bool(config["mamba_proj_bias"])
    return Mamba2(
        Recurrence(state, convolution("weight", 1, state.conv_size), log_rate, bias, tap_biases),
        Linear.named(f"{at}.in_proj", 2 * values + 2 * keys + heads, hidden, biased),
        skip,
        tuple(Norm(gain, number(config, "rms_norm_eps")) for gain in gains),
        Linear.named(f"{at}.out_proj", hidden, values, biased),
    )


def _mlp(config: Config, at: str, tensors: Container[str]) -> Mlp | Experts:
    hidden, width = count(config, "hidden_size"), count(config, "shared_intermediate_size")
    shared = Mlp(
        width,
        common.activation(config),
        Linear.named(f"{at}.shared_mlp.input_linear", 2 * width, hidden),
        Linear.named(f"{at}.shared_mlp.output_linear", hidden, width),
    )
    if not config["num_local_experts"]:
        return shared
    at = f"{at}.block_sparse_moe"
    router = stored_as(tensors, f"{at}.router.layer", f"{at}.router", ".weight")
    gate_up = stored_as(tensors, f"{at}.input_linear.weight", f"{at}.experts.gate_up_proj")
    down = stored_as(tensors, f"{at}.output_linear.weight", f"{at}.experts.down_proj")
    members = experts.stacked(config, gate_up, down, count(config, "intermediate_size"))
    return Experts(experts.router(config, router), members, shared)

"""gpt-oss: sliding and full layers with sinks, and experts with biases and a clamped gate."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ..spec.blocks import Clamp, Experts, Mlp
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, WeightSlice
from . import common, experts
from .common import FULL, SLIDING, Config, get_float, get_int


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    common.require(config, "hidden_act", "silu", "swish")
    rope = common.read_rope(config, common.get_head_size(config))

    def read_layer(index: int, prefix: str, layer_type: str) -> LayerSpec:
        mixer = common.read_attention(
            config,
            f"{prefix}.self_attn",
            window=common.get_window(config, layer_type),
            rope=rope,
            qkv_bias=config["attention_bias"],
            out_bias=config["attention_bias"],
        )
        sinks = WeightSlice.whole(f"{prefix}.self_attn.sinks", mixer.num_heads)
        router = experts.read_router(config, f"{prefix}.mlp.router", bias=True)
        moe = Experts(router, _read_experts(config, f"{prefix}.mlp.experts"))
        return common.pre_norm_layer(config, prefix, replace(mixer, sinks=sinks), moe)

    return common.read_model(config, common.get_layer_types(config, FULL, SLIDING), read_layer)


def _read_experts(config: Config, prefix: str) -> tuple[Mlp, ...]:
    num_experts = experts.get_num_experts(config)
    size = get_int(config, "intermediate_size")
    clamp = Clamp(
        limit=get_float(config, "swiglu_limit"), slope=get_float(config, "swiglu_alpha"), shift=1
    )
    gate_up_bias = WeightSlice.whole(f"{prefix}.gate_up_proj_bias", num_experts, 2 * size)
    down_bias = WeightSlice.whole(f"{prefix}.down_proj_bias", num_experts, config["hidden_size"])

    def with_biases(index: int, expert: Mlp) -> Mlp:
        # The rows of the gate and up projections alternate.
        interleaved = Linear.of(expert.gate_up_proj.parts[0], gate_up_bias.select(index))
        gate_proj = interleaved.rows(0, 2 * size, step=2)
        up_proj = interleaved.rows(1, 2 * size, step=2)
        down_proj = Linear.of(expert.down_proj.parts[0], down_bias.select(index))
        return replace(expert, gate_up_proj=gate_proj + up_proj, down_proj=down_proj, clamp=clamp)

    unbiased = experts.read_fused(
        config, f"{prefix}.gate_up_proj", f"{prefix}.down_proj", size, transposed=True
    )
    return tuple(with_biases(index, expert) for index, expert in enumerate(unbiased))

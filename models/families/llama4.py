"""Llama 4: chunked layers with RoPE, full layers without, and experts that scale their input."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import Attention, Experts, Temperature
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Norm
from . import common, experts
from .common import FULL, Config, get_float, get_int

_CHUNKED = "chunked_attention"


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    layer_types = common.get_layer_types(config, FULL, _CHUNKED)
    uses_rope = config["no_rope_layers"]  # despite its name, 1 marks a layer with RoPE
    if len(uses_rope) < len(layer_types):
        raise ConfigError(
            f"no_rope_layers: has {len(uses_rope)} entries for {len(layer_types)} layers"
        )

    def read_layer(index: int, prefix: str, layer_type: str) -> LayerSpec:
        mixer = _read_attention(config, f"{prefix}.self_attn", uses_rope[index])
        if layer_type == _CHUNKED:
            mixer = replace(mixer, chunk=get_int(config, "attention_chunk_size"))
        mlp_prefix = f"{prefix}.feed_forward"
        if index in config["moe_layers"]:
            mlp = _read_moe(config, mlp_prefix, tensor_names)
        else:
            mlp = common.read_mlp(config, mlp_prefix, get_int(config, "intermediate_size_mlp"))
        return common.pre_norm_layer(config, prefix, mixer, mlp)

    return common.read_model(config, layer_types, read_layer)


def _read_attention(config: Config, prefix: str, uses_rope: bool) -> Attention:
    head_size = common.get_head_size(config)
    bias = config["attention_bias"]
    block = common.read_attention(config, prefix, rope=None, qkv_bias=bias, out_bias=bias)
    if not uses_rope:
        temperature = Temperature(head_size, get_int(config, "floor_scale"), config["attn_scale"])
        return replace(block, rope=temperature) if config["attn_temperature_tuning"] else block
    rope = replace(common.read_rope(config, head_size), interleaved=True)
    if not config["use_qk_norm"]:
        return replace(block, rope=rope)
    # The model applies its QK norm after RoPE, and ours comes before. The norm has no gain, so the
    # order matters only in that the model's norm cancels RoPE's magnitude.
    norm = Norm(head_size, get_float(config, "rms_norm_eps") / rope.magnitude**2)
    return replace(block, rope=replace(rope, magnitude=1.0), qk_norms=(norm, norm))


def _read_moe(config: Config, prefix: str, tensor_names: Container[str]) -> Experts:
    router = experts.read_router(config, f"{prefix}.router")
    router = replace(router, score="sigmoid", renormalise=False)
    size = get_int(config, "intermediate_size")
    if f"{prefix}.experts.0.gate_proj.weight" in tensor_names:  # as most quantisers write them
        routed = experts.read_separate(config, f"{prefix}.experts", size)
    else:
        gate_up_name = f"{prefix}.experts.gate_up_proj"
        down_name = f"{prefix}.experts.down_proj"
        routed = experts.read_fused(config, gate_up_name, down_name, size, transposed=True)
    shared = common.read_mlp(config, f"{prefix}.shared_expert", size)
    return Experts(router, routed, shared, scale_inputs=True)

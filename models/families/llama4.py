"""Llama 4: chunked layers with RoPE, full layers without, and experts that scale their input."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import Attention, Experts, Temperature
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Norm
from . import common, experts
from .common import FULL, Config, count, number

_CHUNKED = "chunked_attention"


def read(config: Config, tensors: Container[str]) -> ModelSpec:
    kinds = common.layer_kinds(config, FULL, _CHUNKED)
    turned = config["no_rope_layers"]  # despite its name, 1 marks a layer with RoPE
    if len(turned) < len(kinds):
        raise ConfigError(f"no_rope_layers: has {len(turned)} entries for {len(kinds)} layers")

    def read_layer(index: int, at: str, kind: str) -> LayerSpec:
        mixer = _attention(config, f"{at}.self_attn", turned[index])
        if kind == _CHUNKED:
            mixer = replace(mixer, chunk=count(config, "attention_chunk_size"))
        if index in config["moe_layers"]:
            mlp = _experts(config, f"{at}.feed_forward", tensors)
        else:
            mlp = common.mlp(config, f"{at}.feed_forward", count(config, "intermediate_size_mlp"))
        return common.layer(config, at, mixer, mlp)

    return common.model(config, kinds, read_layer)


def _attention(config: Config, at: str, turned: bool) -> Attention:
    size, bias = common.head_size(config), config["attention_bias"]
    block = common.attention(config, at, None, bias, bias)
    if not turned:
        temperature = Temperature(size, count(config, "floor_scale"), config["attn_scale"])
        return replace(block, rope=temperature) if config["attn_temperature_tuning"] else block
    rope = replace(common.rope(config, size), interleaved=True)
    if not config["use_qk_norm"]:
        return replace(block, rope=rope)
    # The model's norm follows RoPE. It has no gain, so it may go first, and it undoes a magnitude.
    norm = Norm(size, number(config, "rms_norm_eps") / rope.magnitude**2)
    return replace(block, rope=replace(rope, magnitude=1.0), head_norms=(norm, norm))


def _experts(config: Config, at: str, tensors: Container[str]) -> Experts:
    router = replace(experts.router(config, f"{at}.router"), score="sigmoid", normalise=False)
    width = count(config, "intermediate_size")
    if f"{at}.experts.0.gate_proj.weight" in tensors:  # as most quantisers write them
        numbers = range(experts.number_of(config))
        members = tuple(common.mlp(config, f"{at}.experts.{n}", width) for n in numbers)
    else:
        names = f"{at}.experts.gate_up_proj", f"{at}.experts.down_proj"
        members = experts.stacked(config, *names, width, transposed=True)
    shared = common.mlp(config, f"{at}.shared_expert", width)
    return Experts(router, members, shared, scale_inputs=True)

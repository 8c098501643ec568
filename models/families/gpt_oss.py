"""gpt-oss: sliding and full layers with sinks, and experts with biases and a clamped gate."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ..spec.blocks import Clamp, Experts, Mlp
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, WeightSlice
from . import common, experts
from .common import FULL, SLIDING, Config, count, number


def read(config: Config, tensors: Container[str]) -> ModelSpec:
    common.require(config, "hidden_act", "silu", "swish")
    rope, bias = common.rope(config, common.head_size(config)), config["attention_bias"]

    def read_layer(index: int, at: str, kind: str) -> LayerSpec:
        window = count(config, "sliding_window") if kind == SLIDING else 0
        mixer = common.attention(config, f"{at}.self_attn", rope, bias, bias, window)
        mixer = replace(mixer, sinks=WeightSlice.whole(f"{at}.self_attn.sinks", mixer.heads))
        router = experts.router(config, f"{at}.mlp.router", bias=True)
        return common.layer(
            config, at, mixer, Experts(router, _experts(config, f"{at}.mlp.experts"))
        )

    return common.model(config, common.layer_kinds(config, FULL, SLIDING), read_layer)


def _experts(config: Config, at: str) -> tuple[Mlp, ...]:
    total, width = experts.number_of(config), count(config, "intermediate_size")
    clamp = Clamp(number(config, "swiglu_limit"), number(config, "swiglu_alpha"), shift=1)
    gate_up_bias = WeightSlice.whole(f"{at}.gate_up_proj_bias", total, 2 * width)
    down_bias = WeightSlice.whole(f"{at}.down_proj_bias", total, config["hidden_size"])

    def complete(index: int, bare: Mlp) -> Mlp:
        both = Linear.of(bare.gate_up.parts[0], gate_up_bias.at(index))
        gate, up = both.rows(0, 2 * width, 2), both.rows(1, 2 * width, 2)
        return Mlp(
            width, "silu", gate + up, Linear.of(bare.down.parts[0], down_bias.at(index)), clamp
        )

    members = experts.stacked(config, f"{at}.gate_up_proj", f"{at}.down_proj", width, True)
    return tuple(complete(index, bare) for index, bare in enumerate(members))

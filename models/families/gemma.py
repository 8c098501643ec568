"""Gemma 3: sliding and full layers with a RoPE each, and norms on both sides of every block."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ..spec.model import Branch, LayerSpec, ModelSpec
from . import common
from .common import FULL, SLIDING, Config, count


def read(config: Config, tensors: Container[str]) -> ModelSpec:
    def read_layer(index: int, at: str, kind: str) -> LayerSpec:
        window = count(config, "sliding_window") if kind == SLIDING else 0
        rope = common.rope(config, common.head_size(config), kind)
        name, bias = f"{at}.self_attn", config["attention_bias"]
        mixer = common.attention(config, name, rope, bias, bias, window)
        mixer = common.with_head_norms(config, name, mixer, offset=1)
        mixer = replace(mixer, scale=common.number(config, "query_pre_attn_scalar") ** -0.5)
        mlp = common.mlp(config, f"{at}.mlp", count(config, "intermediate_size"))
        norms = [
            common.norm(config, f"{at}.{place}_layernorm", offset=1)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        ]
        return LayerSpec(Branch(norms[0], mixer, norms[1]), Branch(norms[2], mlp, norms[3]))

    spec = common.model(config, common.layer_kinds(config, FULL, SLIDING), read_layer, offset=1)
    return replace(spec, embedding_scale=spec.hidden_size**0.5)

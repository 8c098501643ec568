"""Gemma 3: sliding and full layers with separate RoPEs, and norms on both sides of every block."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ..spec.model import Branch, LayerSpec, ModelSpec
from ..spec.weight_map import Norm
from . import common
from .common import FULL, SLIDING, Config, get_float, get_int


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    def read_layer(index: int, prefix: str, layer_type: str) -> LayerSpec:
        def norm(name: str) -> Norm:
            return common.read_norm(config, f"{prefix}.{name}_layernorm", offset=1)

        mixer = common.read_attention(
            config,
            f"{prefix}.self_attn",
            window=common.get_window(config, layer_type),
            rope=common.read_rope(config, common.get_head_size(config), layer_type),
            qkv_bias=config["attention_bias"],
            out_bias=config["attention_bias"],
        )
        mixer = common.with_qk_norms(config, f"{prefix}.self_attn", mixer, offset=1)
        mixer = replace(mixer, scale=get_float(config, "query_pre_attn_scalar") ** -0.5)
        mlp = common.read_mlp(config, f"{prefix}.mlp", get_int(config, "intermediate_size"))
        return LayerSpec(
            mixer=Branch(norm("input"), mixer, norm("post_attention")),
            feed_forward=Branch(norm("pre_feedforward"), mlp, norm("post_feedforward")),
        )

    layer_types = common.get_layer_types(config, FULL, SLIDING)
    spec = common.read_model(config, layer_types, read_layer, norm_offset=1)
    return replace(spec, embedding_scale=spec.hidden_size**0.5)

"""Llama, and the families that differ from it only in windows, biases, QK norms and experts."""

from __future__ import annotations

from collections.abc import Container

from ..spec.model import LayerSpec, ModelSpec
from . import common, experts
from .common import FULL, SLIDING, Config, get_int


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    family = config["model_type"]
    if family == "llama":
        common.require(config, "sliding_window")
        layer_types = common.get_layer_types(config, FULL)
    elif family in ("mistral", "qwen3_moe"):
        only_type = FULL if config["sliding_window"] is None else SLIDING
        layer_types = common.get_layer_types(config, only_type)
    else:
        layer_types = common.get_layer_types(config, FULL, SLIDING)
    bias = config["attention_bias"] if family in ("llama", "qwen3", "qwen3_moe") else False
    mlp_bias = config["mlp_bias"] if family == "llama" else False

    def read_layer(index: int, prefix: str, layer_type: str) -> LayerSpec:
        mixer = common.read_attention(
            config,
            f"{prefix}.self_attn",
            window=common.get_window(config, layer_type),
            rope=common.read_rope(config, common.get_head_size(config)),
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
        )
        if family.startswith("qwen3"):
            mixer = common.with_qk_norms(config, f"{prefix}.self_attn", mixer)
        if family == "qwen3_moe" and experts.is_qwen_moe_layer(config, index):
            mlp = experts.read_qwen_moe(config, f"{prefix}.mlp", tensor_names)
        else:
            intermediate_size = get_int(config, "intermediate_size")
            mlp = common.read_mlp(config, f"{prefix}.mlp", intermediate_size, mlp_bias)
        return common.pre_norm_layer(config, prefix, mixer, mlp)

    return common.read_model(config, layer_types, read_layer)

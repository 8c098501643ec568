"""Llama, and the families that differ from it only in windows, biases, head norms and experts."""

from __future__ import annotations

from collections.abc import Container

from ..spec.model import LayerSpec, ModelSpec
from . import common, experts
from .common import FULL, SLIDING, Config, count


def read(config: Config, tensors: Container[str]) -> ModelSpec:
    family = config["model_type"]
    if family == "llama":
        common.require(config, "sliding_window")
        kinds = common.layer_kinds(config, FULL)
    elif family in ("mistral", "qwen3_moe"):
        kinds = common.layer_kinds(config, FULL if config["sliding_window"] is None else SLIDING)
    else:
        kinds = common.layer_kinds(config, FULL, SLIDING)
    bias = family in ("llama", "qwen3", "qwen3_moe") and config["attention_bias"]
    mlp_bias = family == "llama" and config["mlp_bias"]

    def read_layer(index: int, at: str, kind: str) -> LayerSpec:
        window = count(config, "sliding_window") if kind == SLIDING else 0
        rope = common.rope(config, common.head_size(config))
        name = f"{at}.self_attn"
        mixer = common.attention(config, name, rope, bias or family == "qwen2", bias, window)
        if family.startswith("qwen3"):
            mixer = common.with_head_norms(config, name, mixer)
        if family == "qwen3_moe" and experts.qwen_is_sparse(config, index):
            mlp = experts.qwen(config, f"{at}.mlp", tensors)
        else:
            mlp = common.mlp(config, f"{at}.mlp", count(config, "intermediate_size"), mlp_bias)
        return common.layer(config, at, mixer, mlp)

    return common.model(config, kinds, read_layer)

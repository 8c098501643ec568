"""Helpers that describe MoE blocks, whose experts may be stored as separate or fused tensors."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import Experts, Mlp, MoeRouter
from ..spec.weight_map import Linear, WeightSlice
from . import common
from .common import Config, get_int


def get_num_experts(config: Config) -> int:
    return get_int(config, "num_local_experts" if "num_local_experts" in config else "num_experts")


def read_router(config: Config, prefix: str, bias: bool = False) -> MoeRouter:
    num_experts = get_num_experts(config)
    top_k = get_int(config, "num_experts_per_tok")
    if top_k > num_experts:
        raise ConfigError(f"num_experts_per_tok: {top_k} is more than the {num_experts} experts")
    return MoeRouter(Linear.named(prefix, num_experts, get_int(config, "hidden_size"), bias), top_k)


def read_fused(
    config: Config,
    gate_up_name: str,
    down_name: str,
    intermediate_size: int,
    transposed: bool = False,
) -> tuple[Mlp, ...]:
    """Describe experts that are stored in two tensors of shape [experts, outputs, inputs].

    With `transposed`, the shape is [experts, inputs, outputs].
    """
    num_experts = get_num_experts(config)
    hidden_size = get_int(config, "hidden_size")
    activation = common.get_activation(config)

    def per_expert(name: str, out_features: int, in_features: int) -> list[Linear]:
        if transposed:
            fused = WeightSlice.whole(name, num_experts, in_features, out_features)
            return [Linear.of(fused.select(index).transpose()) for index in range(num_experts)]
        fused = WeightSlice.whole(name, num_experts, out_features, in_features)
        return [Linear.of(fused.select(index)) for index in range(num_experts)]

    gate_up_projs = per_expert(gate_up_name, 2 * intermediate_size, hidden_size)
    down_projs = per_expert(down_name, hidden_size, intermediate_size)
    return tuple(
        Mlp(intermediate_size, activation, gate_up_proj, down_proj)
        for gate_up_proj, down_proj in zip(gate_up_projs, down_projs, strict=True)
    )


def read_separate(
    config: Config,
    prefix: str,
    intermediate_size: int,
    names: tuple[str, str, str] = common.MLP_NAMES,
) -> tuple[Mlp, ...]:
    """Describe experts that are each stored like an ordinary MLP."""
    return tuple(
        common.read_mlp(config, f"{prefix}.{index}", intermediate_size, names=names)
        for index in range(get_num_experts(config))
    )


def read_separate_or_fused(
    config: Config,
    prefix: str,
    tensor_names: Container[str],
    names: tuple[str, str, str] = common.MLP_NAMES,
) -> tuple[Mlp, ...]:
    intermediate_size = get_int(config, "moe_intermediate_size")
    gate_up_name = f"{prefix}.gate_up_proj"
    if gate_up_name in tensor_names:
        return read_fused(config, gate_up_name, f"{prefix}.down_proj", intermediate_size)
    return read_separate(config, prefix, intermediate_size, names)


def is_qwen_moe_layer(config: Config, index: int) -> bool:
    if not config["num_experts"] or index in config["mlp_only_layers"]:
        return False
    return (index + 1) % get_int(config, "decoder_sparse_step") == 0


def read_qwen_moe(config: Config, prefix: str, tensor_names: Container[str]) -> Experts:
    router = read_router(config, f"{prefix}.gate")
    router = replace(router, renormalise=config.get("norm_topk_prob", True))
    return Experts(router, read_separate_or_fused(config, f"{prefix}.experts", tensor_names))

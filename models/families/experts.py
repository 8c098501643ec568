"""The ways in which checkpoints store experts."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import Experts, Mlp, MoeRouter
from ..spec.weight_map import Linear, WeightSlice
from . import common
from .common import Config, count


def number_of(config: Config) -> int:
    return count(config, "num_local_experts" if "num_local_experts" in config else "num_experts")


def router(config: Config, name: str, bias: bool = False) -> MoeRouter:
    experts, chosen = number_of(config), count(config, "num_experts_per_tok")
    if chosen > experts:
        raise ConfigError(f"num_experts_per_tok: {chosen} is more than the {experts} experts")
    return MoeRouter(Linear.named(name, experts, count(config, "hidden_size"), bias), chosen)


def stacked(
    config: Config, gate_up: str, down: str, width: int, transposed: bool = False
) -> tuple[Mlp, ...]:
    """From two tensors [experts, outputs, inputs], or if transposed, [experts, inputs, outputs]."""
    experts, hidden = number_of(config), count(config, "hidden_size")

    def members(name: str, outputs: int, inputs: int) -> list[Linear]:
        whole = WeightSlice.whole(
            name, experts, *((inputs, outputs) if transposed else (outputs, inputs))
        )
        parts = (whole.at(expert) for expert in range(experts))
        return [Linear.of(part.transpose() if transposed else part) for part in parts]

    pairs = zip(members(gate_up, 2 * width, hidden), members(down, hidden, width), strict=True)
    return tuple(Mlp(width, common.activation(config), *pair) for pair in pairs)


def separate_or_stacked(
    config: Config,
    at: str,
    tensors: Container[str],
    names: tuple[str, str, str] = common.MLP_NAMES,
) -> tuple[Mlp, ...]:
    width = count(config, "moe_intermediate_size")
    if f"{at}.gate_up_proj" in tensors:
        return stacked(config, f"{at}.gate_up_proj", f"{at}.down_proj", width)
    members = range(number_of(config))
    return tuple(common.mlp(config, f"{at}.{member}", width, names=names) for member in members)


def qwen_is_sparse(config: Config, index: int) -> bool:
    if not config["num_experts"] or index in config["mlp_only_layers"]:
        return False
    return (index + 1) % count(config, "decoder_sparse_step") == 0


def qwen(config: Config, at: str, tensors: Container[str]) -> Experts:
    chooser = replace(router(config, f"{at}.gate"), normalise=config.get("norm_topk_prob", True))
    return Experts(chooser, separate_or_stacked(config, f"{at}.experts", tensors))

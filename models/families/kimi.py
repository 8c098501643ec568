"""Kimi-Linear: KDA between latent attention layers that have no RoPE."""

from __future__ import annotations

from collections.abc import Container

from ..spec.blocks import Kda, Recurrence, StateShape
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, WeightSlice
from . import common, deepseek
from .common import FULL, LINEAR, Config, count, stored_as


def read(config: Config, tensors: Container[str]) -> ModelSpec:
    common.require(config, "moe_router_activation_func", "sigmoid")
    common.require(config, "mla_use_nope", True)
    if config["n_group"] != 1:
        common.require(config, "use_grouped_topk", True)
    # Kimi-K3 has this model type too.
    for key in ("mla_use_output_gate", "attn_res_block_size", "routed_expert_hidden_size"):
        common.require(config, key, False)
    for key in ("gate_lower_bound", "use_full_rank_gate"):
        common.require(config.get("linear_attn_config") or {}, key, False)
    mlp_kinds = common.layer_kinds(config, "sparse", "dense", key="mlp_layer_types")

    def read_layer(index: int, at: str, kind: str) -> LayerSpec:
        name, dense, sparse = f"{at}.self_attn", f"{at}.mlp", f"{at}.block_sparse_moe"
        if kind == LINEAR:
            mixer = kda(config, name, tensors, (1, 1, count(config, "linear_num_heads"), 1))
        else:
            mixer = deepseek.latent_attention(config, name, None, deepseek.INNER_EPSILON)
        if mlp_kinds[index] == "dense":
            name = stored_as(tensors, dense, sparse, ".up_proj.weight")
            mlp = common.mlp(config, name, count(config, "intermediate_size"))
        else:
            name = stored_as(tensors, sparse, dense, ".gate.weight")
            mlp = deepseek.routed(config, name, tensors, ("w1", "w3", "w2"))
        return common.layer(config, at, mixer, mlp)

    return common.model(config, common.layer_kinds(config, FULL, LINEAR), read_layer)


def kda(
    config: Config, at: str, tensors: Container[str], rate_shape: tuple[int, ...], floor: float = 0
) -> Kda:
    common.require(config, "hidden_act", "silu", "swish")
    heads, size = count(config, "linear_num_heads"), count(config, "linear_head_dim")
    state = StateShape(heads, heads, size, size, common.taps(config, "linear_conv_kernel_dim"))
    hidden, width = count(config, "hidden_size"), heads * size
    if f"{at}.conv1d.weight" in tensors:
        taps = WeightSlice.whole(f"{at}.conv1d.weight", 3 * width, 1, state.conv_size).split(
            *[width] * 3
        )
    else:
        taps = tuple(
            WeightSlice.whole(f"{at}.{x}_conv1d.weight", width, 1, state.conv_size) for x in "qkv"
        )
    forget = stored_as(tensors, at, f"{at}.forget_gate", ".A_log")
    log_rate = WeightSlice.whole(f"{forget}.A_log", *rate_shape)
    bias = WeightSlice.whole(f"{forget}.dt_bias", width)
    queries, keys, values = (Linear.named(f"{at}.{x}_proj", width, hidden) for x in "qkv")
    return Kda(
        Recurrence(state, taps, log_rate, bias, floor=floor),
        project=queries + keys + values,
        controls=Linear.named(f"{at}.b_proj", heads, hidden)
        + Linear.named(f"{forget}.f_a_proj", size, hidden)
        + Linear.named(f"{at}.g_a_proj", size, hidden),
        forget=Linear.named(f"{forget}.f_b_proj", width, size),
        gate=Linear.named(f"{at}.g_b_proj", width, size),
        norm=common.norm(config, f"{at}.o_norm", size),
        out=Linear.named(f"{at}.o_proj", hidden, width),
    )

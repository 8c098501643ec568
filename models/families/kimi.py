"""Kimi-Linear: Kimi delta attention (KDA) between MLA layers that have no RoPE."""

from __future__ import annotations

from collections.abc import Container

from ..spec.blocks import Kda, Recurrence, StateShape
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, WeightSlice
from . import common, deepseek
from .common import FULL, LINEAR, Config, get_int, pick_name


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    common.require(config, "moe_router_activation_func", "sigmoid")
    common.require(config, "mla_use_nope", True)
    if config["n_group"] != 1:
        common.require(config, "use_grouped_topk", True)
    # Kimi-K3 has the same model type, so its additions must be refused.
    for key in ("mla_use_output_gate", "attn_res_block_size", "routed_expert_hidden_size"):
        common.require(config, key, False)
    for key in ("gate_lower_bound", "use_full_rank_gate"):
        common.require(config.get("linear_attn_config") or {}, key, False)
    mlp_types = common.get_layer_types(config, "sparse", "dense", key="mlp_layer_types")

    def read_layer(index: int, prefix: str, layer_type: str) -> LayerSpec:
        mixer_prefix = f"{prefix}.self_attn"
        if layer_type == LINEAR:
            a_log_shape = (1, 1, get_int(config, "linear_num_heads"), 1)
            mixer = read_kda(config, mixer_prefix, tensor_names, a_log_shape)
        else:
            epsilon = deepseek.MLA_NORM_EPSILON
            mixer = deepseek.read_mla(config, mixer_prefix, rope=None, epsilon=epsilon)
        dense_prefix = f"{prefix}.mlp"
        moe_prefix = f"{prefix}.block_sparse_moe"
        if mlp_types[index] == "dense":
            mlp_prefix = pick_name(tensor_names, dense_prefix, moe_prefix, ".up_proj.weight")
            mlp = common.read_mlp(config, mlp_prefix, get_int(config, "intermediate_size"))
        else:
            mlp_prefix = pick_name(tensor_names, moe_prefix, dense_prefix, ".gate.weight")
            mlp = deepseek.read_moe(config, mlp_prefix, tensor_names, names=("w1", "w3", "w2"))
        return common.pre_norm_layer(config, prefix, mixer, mlp)

    return common.read_model(config, common.get_layer_types(config, FULL, LINEAR), read_layer)


def read_kda(
    config: Config,
    prefix: str,
    tensor_names: Container[str],
    a_log_shape: tuple[int, ...],
    decay_floor: float = 0,
) -> Kda:
    common.require(config, "hidden_act", "silu", "swish")
    num_heads = get_int(config, "linear_num_heads")
    head_size = get_int(config, "linear_head_dim")
    conv_size = common.get_conv_size(config, "linear_conv_kernel_dim")
    hidden_size = get_int(config, "hidden_size")
    inner_dim = num_heads * head_size

    if f"{prefix}.conv1d.weight" in tensor_names:
        fused = WeightSlice.whole(f"{prefix}.conv1d.weight", 3 * inner_dim, 1, conv_size)
        conv_weights = fused.split(inner_dim, inner_dim, inner_dim)
    else:
        conv_weights = tuple(
            WeightSlice.whole(f"{prefix}.{name}_conv1d.weight", inner_dim, 1, conv_size)
            for name in "qkv"
        )
    forget_prefix = pick_name(tensor_names, prefix, f"{prefix}.forget_gate", ".A_log")
    recurrence = Recurrence(
        shape=StateShape(
            num_key_heads=num_heads,
            num_heads=num_heads,
            key_size=head_size,
            value_size=head_size,
            conv_size=conv_size,
        ),
        conv_weights=conv_weights,
        a_log=WeightSlice.whole(f"{forget_prefix}.A_log", *a_log_shape),
        dt_bias=WeightSlice.whole(f"{forget_prefix}.dt_bias", inner_dim),
        decay_floor=decay_floor,
    )
    q, k, v = (Linear.named(f"{prefix}.{name}_proj", inner_dim, hidden_size) for name in "qkv")
    beta_proj = Linear.named(f"{prefix}.b_proj", num_heads, hidden_size)
    f_a_proj = Linear.named(f"{forget_prefix}.f_a_proj", head_size, hidden_size)
    g_a_proj = Linear.named(f"{prefix}.g_a_proj", head_size, hidden_size)
    return Kda(
        recurrence=recurrence,
        in_proj=q + k + v,
        control_proj=beta_proj + f_a_proj + g_a_proj,
        forget_proj=Linear.named(f"{forget_prefix}.f_b_proj", inner_dim, head_size),
        gate_proj=Linear.named(f"{prefix}.g_b_proj", inner_dim, head_size),
        norm=common.read_norm(config, f"{prefix}.o_norm", head_size),
        out_proj=Linear.named(f"{prefix}.o_proj", hidden_size, inner_dim),
    )

"""DeepSeek-V3. Kimi and GLM reuse its latent attention (MLA) and its MoE block."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import Experts, LatentAttention, Rope
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, WeightSlice
from . import common, experts
from .common import FULL, Config, get_float, get_int

# The epsilon of the norms inside MLA, which DeepSeek and Kimi do not take from the config.
MLA_NORM_EPSILON = 1e-6


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    rope = common.read_rope(config, get_int(config, "qk_rope_head_dim"))
    rope = replace(rope, interleaved=bool(config["rope_interleave"]))
    mscale_all_dim = config["rope_parameters"].get("mscale_all_dim") or 0
    yarn_scale = common.yarn_mscale(rope.factor, mscale_all_dim) ** 2

    def read_layer(index: int, prefix: str, layer_type: str) -> LayerSpec:
        mixer = read_mla(config, f"{prefix}.self_attn", rope=rope, epsilon=MLA_NORM_EPSILON)
        mixer = replace(mixer, scale=mixer.scale * yarn_scale)
        if index < (config["first_k_dense_replace"] or 0):
            mlp = common.read_mlp(config, f"{prefix}.mlp", get_int(config, "intermediate_size"))
        else:
            mlp = read_moe(config, f"{prefix}.mlp", tensor_names)
        return common.pre_norm_layer(config, prefix, mixer, mlp)

    return common.read_model(config, common.get_layer_types(config, FULL), read_layer)


def read_mla(config: Config, prefix: str, rope: Rope | None, epsilon: float) -> LatentAttention:
    hidden_size = get_int(config, "hidden_size")
    num_heads = get_int(config, "num_attention_heads")
    common.require(config, "num_key_value_heads", num_heads)
    nope_size = get_int(config, "qk_nope_head_dim")
    value_size = get_int(config, "v_head_dim")
    latent_size = get_int(config, "kv_lora_rank")
    rope_size = config["qk_rope_head_dim"]
    if rope_size:  # GLM has none
        rope_size = get_int(config, "qk_rope_head_dim")
    query_size = nope_size + rope_size
    bias = config["attention_bias"]
    norm_config = {**config, "rms_norm_eps": epsilon}

    q_lora_rank = 0 if config["q_lora_rank"] is None else get_int(config, "q_lora_rank")
    if q_lora_rank:
        q_proj = Linear.named(f"{prefix}.q_a_proj", q_lora_rank, hidden_size, bias)
        q_expand = (
            common.read_norm(norm_config, f"{prefix}.q_a_layernorm", q_lora_rank),
            Linear.named(f"{prefix}.q_b_proj", num_heads * query_size, q_lora_rank),
        )
    else:
        q_proj = Linear.named(f"{prefix}.q_proj", num_heads * query_size, hidden_size)
        q_expand = None
    row_size = latent_size + rope_size
    kv_a_proj = Linear.named(f"{prefix}.kv_a_proj_with_mqa", row_size, hidden_size, bias)
    kv_size = num_heads * (nope_size + value_size)
    kv_b_proj = Linear.named(f"{prefix}.kv_b_proj", kv_size, latent_size)
    k_proj, v_proj = kv_b_proj.deinterleave(num_heads, nope_size, value_size)
    return LatentAttention(
        num_heads=num_heads,
        nope_size=nope_size,
        value_size=value_size,
        latent_size=latent_size,
        rope_size=rope_size,
        scale=query_size**-0.5,
        in_proj=q_proj + kv_a_proj,
        q_lora_rank=q_lora_rank,
        q_expand=q_expand,
        latent_norm=common.read_norm(norm_config, f"{prefix}.kv_a_layernorm", latent_size),
        to_latent=tuple(Linear.of(head.transpose()) for head in k_proj.parts),
        from_latent=tuple(Linear.of(head) for head in v_proj.parts),
        out_proj=Linear.named(f"{prefix}.o_proj", hidden_size, num_heads * value_size, bias),
        rope=rope,
    )


def read_moe(
    config: Config,
    prefix: str,
    tensor_names: Container[str],
    names: tuple[str, str, str] = common.MLP_NAMES,
    latent_size: int = 0,
) -> Experts:
    """Describe an MoE block. With `latent_size`, that is the width of a routed expert's input."""
    common.require(config, "scoring_func", "sigmoid")
    common.require(config, "topk_method", "noaux_tc")
    common.require(config, "moe_layer_freq", 1)
    common.require_multiple(config, "num_local_experts", of="n_group")
    num_experts = experts.get_num_experts(config)
    num_groups = config["n_group"]
    topk_groups = get_int(config, "topk_group")
    router = replace(
        experts.read_router(config, f"{prefix}.gate"),
        score="sigmoid",
        renormalise=bool(config["norm_topk_prob"]),
        bias=WeightSlice.whole(f"{prefix}.gate.e_score_correction_bias", num_experts),
        num_groups=num_groups,
        topk_groups=topk_groups,
        scale=get_float(config, "routed_scaling_factor"),
    )
    group_size = num_experts // num_groups  # a group is scored by its two best experts
    if topk_groups > num_groups or group_size < 2 or router.top_k > group_size * topk_groups:
        raise ConfigError(
            f"topk_group: cannot choose {router.top_k} of {num_experts} experts "
            f"from {topk_groups} of {num_groups} groups"
        )
    routed_config = {**config, "hidden_size": latent_size} if latent_size else config
    routed = experts.read_separate_or_fused(routed_config, f"{prefix}.experts", tensor_names, names)
    if not config["n_shared_experts"]:
        return Experts(router, routed)
    shared_size = routed[0].intermediate_size * get_int(config, "n_shared_experts")
    return Experts(router, routed, common.read_mlp(config, f"{prefix}.shared_experts", shared_size))

"""DeepSeek-V3. Kimi and GLM borrow its latent attention and its routing."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import Experts, LatentAttention, Rope
from ..spec.model import LayerSpec, ModelSpec
from ..spec.weight_map import Linear, WeightSlice
from . import common, experts
from .common import FULL, Config, count

# Of the norms inside latent attention. DeepSeek and Kimi do not take it from the config.
INNER_EPSILON = 1e-6


def read(config: Config, tensors: Container[str]) -> ModelSpec:
    rope = common.rope(config, count(config, "qk_rope_head_dim"))
    rope = replace(rope, interleaved=bool(config["rope_interleave"]))
    weight = config["rope_parameters"].get("mscale_all_dim") or 0
    sharpening = common.yarn_magnitude(rope.factor, weight) ** 2

    def read_layer(index: int, at: str, kind: str) -> LayerSpec:
        mixer = latent_attention(config, f"{at}.self_attn", rope, INNER_EPSILON)
        mixer = replace(mixer, scale=mixer.scale * sharpening)
        if index < (config["first_k_dense_replace"] or 0):
            mlp = common.mlp(config, f"{at}.mlp", count(config, "intermediate_size"))
        else:
            mlp = routed(config, f"{at}.mlp", tensors)
        return common.layer(config, at, mixer, mlp)

    return common.model(config, common.layer_kinds(config, FULL), read_layer)


def latent_attention(config: Config, at: str, rope: Rope | None, epsilon: float) -> LatentAttention:
    hidden, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    common.require(config, "num_key_value_heads", heads)
    key_size, value_size = count(config, "qk_nope_head_dim"), count(config, "v_head_dim")
    size, bias = count(config, "kv_lora_rank"), config["attention_bias"]
    extra = config["qk_rope_head_dim"] and count(config, "qk_rope_head_dim")
    inner = {**config, "rms_norm_eps": epsilon}

    rank = 0 if config["q_lora_rank"] is None else count(config, "q_lora_rank")
    if rank:
        first = Linear.named(f"{at}.q_a_proj", rank, hidden, bias)
        expand = Linear.named(f"{at}.q_b_proj", heads * (key_size + extra), rank)
        queries = common.norm(inner, f"{at}.q_a_layernorm", rank), expand
    else:
        first, queries = Linear.named(f"{at}.q_proj", heads * (key_size + extra), hidden), None
    both = Linear.named(f"{at}.kv_b_proj", heads * (key_size + value_size), size)
    keys, values = both.regroup(heads, key_size, value_size)
    return LatentAttention(
        heads=heads,
        key_size=key_size,
        value_size=value_size,
        latent_size=size,
        extra_size=extra,
        scale=(key_size + extra) ** -0.5,
        project=first + Linear.named(f"{at}.kv_a_proj_with_mqa", size + extra, hidden, bias),
        query_rank=rank,
        queries=queries,
        latent_norm=common.norm(inner, f"{at}.kv_a_layernorm", size),
        to_latent=tuple(Linear.of(part.transpose()) for part in keys.parts),
        from_latent=tuple(Linear.of(part) for part in values.parts),
        out=Linear.named(f"{at}.o_proj", hidden, heads * value_size, bias),
        rope=rope,
    )


def routed(
    config: Config,
    at: str,
    tensors: Container[str],
    names: tuple[str, str, str] = common.MLP_NAMES,
) -> Experts:
    common.require(config, "scoring_func", "sigmoid")
    common.require(config, "topk_method", "noaux_tc")
    common.require(config, "moe_layer_freq", 1)
    common.require_multiple(config, "num_local_experts", "n_group")
    total, groups, kept = experts.number_of(config), config["n_group"], count(config, "topk_group")
    router = replace(
        experts.router(config, f"{at}.gate"),
        score="sigmoid",
        normalise=bool(config["norm_topk_prob"]),
        bias=WeightSlice.whole(f"{at}.gate.e_score_correction_bias", total),
        groups=groups,
        kept_groups=kept,
        scale=common.number(config, "routed_scaling_factor"),
    )
    if kept > groups or 2 * groups > total or router.chosen > total // groups * kept:
        raise ConfigError(
            f"topk_group: cannot choose {router.chosen} of {total} experts "
            f"from {kept} of {groups} groups"
        )
    members = experts.separate_or_stacked(config, f"{at}.experts", tensors, names)
    if not config["n_shared_experts"]:
        return Experts(router, members)
    width = members[0].width * count(config, "n_shared_experts")
    return Experts(router, members, common.mlp(config, f"{at}.shared_experts", width))

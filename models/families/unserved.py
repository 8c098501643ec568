"""The caches of models that kvspan cannot serve, so that `kvspan plan` can still size them."""

from __future__ import annotations

from collections.abc import Callable

from ...cache.spec import KVCacheSpec, LayerCaches
from ...core.errors import ConfigError
from ..spec.blocks import StateShape
from . import common
from .common import FULL, LINEAR, SLIDING, Config, get_int

# Some family refuses each of these options, but none of them affects what a model caches.
_IRRELEVANT_TO_CACHES = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "dual_chunk_attention_config",
    "attn_output_gate",
    "output_gate_type",
    "mla_use_output_gate",
    "mla_use_nope",
    "scoring_func",
    "topk_method",
    "moe_layer_freq",
    "moe_router_activation_func",
    "use_grouped_topk",
    "norm_topk_prob",
    "routed_expert_hidden_size",
    "attn_res_block_size",
    "mhc",
    "time_step_limit",
    "position_embedding_type",
    "linear_attn_config",  # transformers has copied its sizes to the top level
)


def simplify_config(config: Config) -> Config:
    """Reset the options that do not affect the caches, so that the family's reader accepts them."""
    return {
        **config,
        **dict.fromkeys(_IRRELEVANT_TO_CACHES),
        "hidden_act": "silu",
        "hidden_activation": "silu",
        "rope_parameters": {"rope_theta": 10_000},
        "mlp_layer_types": ["dense"] * (config.get("num_hidden_layers") or 0),
    }


def _gemma4_caches(config: Config, dtype: str) -> LayerCaches:
    """Gemma 4 caches keys and values even where they share a projection, as only keys get RoPE."""
    common.require(config, "use_bidirectional_attention", "vision")
    layer_types = common.get_layer_types(config, FULL, SLIDING)
    num_layers = len(layer_types)
    # The last layers may read the keys and values of an earlier one, and cache none of their own.
    num_shared = config["num_kv_shared_layers"]
    if not 0 <= num_shared < num_layers:
        raise ConfigError(f"num_kv_shared_layers: expected 0 to {num_layers - 1}, got {num_shared}")
    # transformers moves global_head_dim and num_global_key_value_heads here.
    per_layer_config = config.get("per_layer_config") or {}
    overrides = {int(index): options for index, options in per_layer_config.items()}
    caches = tuple(
        _attention_caches({**config, **overrides.get(index, {})}, layer_type, dtype)
        for index, layer_type in enumerate(layer_types[: num_layers - num_shared])
    )
    return caches + ((),) * num_shared


def _nemotron_h_caches(config: Config, dtype: str) -> LayerCaches:
    """A Nemotron-H layer is a single block, so its feed-forward layers cache nothing."""
    common.require(config, "sliding_window")
    shape = StateShape(
        num_key_heads=get_int(config, "n_groups"),
        num_heads=get_int(config, "mamba_num_heads"),
        key_size=get_int(config, "ssm_state_size"),
        value_size=get_int(config, "mamba_head_dim"),
        conv_size=common.get_conv_size(config, "conv_kernel"),
    )
    caches_by_type: dict[str, tuple[KVCacheSpec, ...]] = {
        LINEAR: (shape.cache_spec("mamba2", dtype),),
        FULL: _attention_caches(config, FULL, dtype),
        "moe": (),
        "mlp": (),
    }
    config = {**config, "num_hidden_layers": len(config["layer_types"])}
    layer_types = common.get_layer_types(config, *caches_by_type)
    return tuple(caches_by_type[layer_type] for layer_type in layer_types)


def _attention_caches(config: Config, layer_type: str, dtype: str) -> tuple[KVCacheSpec, ...]:
    window = common.get_window(config, layer_type)
    block = common.read_attention(
        config, prefix="", rope=None, qkv_bias=False, out_bias=False, window=window
    )
    return block.caches(dtype)


# By the model type at the top of config.json.
UNSERVED: dict[str, Callable[[Config, str], LayerCaches]] = {
    "gemma4": _gemma4_caches,
    "gemma4_text": _gemma4_caches,
    "nemotron_h": _nemotron_h_caches,
}

"""The caches of models that cannot be served, for planning. No weight is described here."""

from __future__ import annotations

from collections.abc import Callable

from ...cache.spec import KVCacheSpec, LayerCaches
from ...core.errors import ConfigError
from ..spec.blocks import StateShape
from . import common, kimi
from .common import FULL, LINEAR, SLIDING, Config, count

# Options that some family refuses, but that play no part in what it caches.
_NO_PART_IN_CACHES = (
    *("attn_logit_softcapping", "final_logit_softcapping", "dual_chunk_attention_config"),
    *("attn_output_gate", "output_gate_type", "mla_use_output_gate", "mla_use_nope"),
    *("scoring_func", "topk_method", "moe_layer_freq", "moe_router_activation_func"),
    *("use_grouped_topk", "norm_topk_prob", "routed_expert_hidden_size"),
    *("attn_res_block_size", "mhc", "time_step_limit", "position_embedding_type"),
    "linear_attn_config",  # transformers has copied its sizes to the top level
)


def simplified(config: Config) -> Config:
    """A config with the same caches, in which all else is what its family's reader expects."""
    return {
        **config,
        **dict.fromkeys(_NO_PART_IN_CACHES),
        **dict.fromkeys(("hidden_act", "hidden_activation"), "silu"),
        "rope_parameters": {"rope_theta": 10_000},
        "mlp_layer_types": ["dense"] * (config.get("num_hidden_layers") or 0),
    }


def _kimi_k3(config: Config, dtype: str) -> LayerCaches:
    """It adds gates and residual paths to Kimi-Linear, none of which caches anything."""
    common.require(config, "model_type", "kimi_linear")
    return kimi.read(simplified(config), ()).caches(dtype)


def _gemma4(config: Config, dtype: str) -> LayerCaches:
    """Keys and values are both cached even where they share a projection: only keys are turned."""
    common.require(config, "use_bidirectional_attention", "vision")
    kinds = common.layer_kinds(config, FULL, SLIDING)
    # The last layers may read the keys and values of an earlier one, and cache none of their own.
    shared = config["num_kv_shared_layers"]
    if not 0 <= shared < len(kinds):
        raise ConfigError(f"num_kv_shared_layers: expected 0 to {len(kinds) - 1}, got {shared}")
    # transformers moves global_head_dim and num_global_key_value_heads here.
    overrides = {int(key): own for key, own in (config.get("per_layer_config") or {}).items()}
    caching = (
        _attention({**config, **overrides.get(index, {})}, kind, dtype)
        for index, kind in enumerate(kinds[: len(kinds) - shared])
    )
    return (*caching, *[()] * shared)


def _nemotron_h(config: Config, dtype: str) -> LayerCaches:
    """A layer is one block, so those that are feed-forward cache nothing."""
    common.require(config, "sliding_window")
    sizes = ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim")
    groups, heads, key_size, size = (count(config, key) for key in sizes)
    state = StateShape(groups, heads, key_size, size, common.taps(config, "conv_kernel"))
    caches: dict[str, tuple[KVCacheSpec, ...]] = {
        LINEAR: (state.cache_spec("mamba2", dtype),),
        FULL: _attention(config, FULL, dtype),
        "moe": (),
        "mlp": (),
    }
    counted = {**config, "num_hidden_layers": len(config["layer_types"])}
    return tuple(caches[kind] for kind in common.layer_kinds(counted, *caches))


def _attention(config: Config, kind: str, dtype: str) -> tuple[KVCacheSpec, ...]:
    window = count(config, "sliding_window") if kind == SLIDING else 0
    return common.attention(config, "", None, False, False, window).caches(dtype)


# By the model type at the top of config.json. Kimi-K3's text model calls itself kimi_linear.
UNSERVED: dict[str, Callable[[Config, str], LayerCaches]] = {
    "kimi_k3": _kimi_k3,
    "gemma4": _gemma4,
    "gemma4_text": _gemma4,
    "nemotron_h": _nemotron_h,
}

"""Refuses the vLLM configurations whose cache cannot be exported, or is not the model's own."""

from __future__ import annotations

from typing import Any

from ...core.errors import ConfigError

# By name, since the subclasses of these specs cache other things.
_EXPORTABLE_SPECS = ("FullAttentionSpec", "SlidingWindowSpec")


def layer_specs(group: Any) -> dict[str, Any]:
    """Return the KVCacheSpec of each layer in one of vLLM's KV cache groups, by layer name."""
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: by_layer.get(name, group.kv_cache_spec) for name in group.layer_names}


def check_exportable(config: Any, kv_cache_config: Any) -> None:
    """Raise a ConfigError that names the layer or the option at fault."""
    for group in kv_cache_config.kv_cache_groups:
        for name, spec in layer_specs(group).items():
            if type(spec).__name__ not in _EXPORTABLE_SPECS:
                raise ConfigError(
                    f"{name}: KvspanConnector exports full and sliding attention, "
                    f"not a {type(spec).__name__}"
                )
    model = config.model_config
    parallel = config.parallel_config
    cache_dtype = config.cache_config.cache_dtype
    is_stored_quantised = getattr(model.hf_config, "quantization_config", None)
    refused = {
        "Llama 4, whose keys vLLM reorders": model.hf_config.model_type.startswith("llama4"),
        f"--kv-cache-dtype {cache_dtype}": cache_dtype not in ("auto", "bfloat16", "float16"),
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--data-parallel-size; start a server for each replica": parallel.data_parallel_size > 1,
        "ranks on several nodes": parallel.nnodes > 1,
        "--speculative-config": config.speculative_config,
        # With any of these, the model would not be the one that its files identify.
        "--hf-overrides": model.hf_overrides,
        "--hf-config-path": model.hf_config_path,
        "--load-format dummy": config.load_config.load_format == "dummy",
        f"--quantization {model.quantization}": model.quantization and not is_stored_quantised,
    }
    for what, is_used in refused.items():
        if is_used:
            raise ConfigError(f"KvspanConnector does not support {what}")

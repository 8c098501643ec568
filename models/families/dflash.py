"""DFlash and DFlash 2 drafts: Qwen3 layers, with their own options under `dflash_config`."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.dflash import BlockConvolution, DFlashSpec, PathSelector
from ..spec.model import ModelSpec
from ..spec.weight_map import EMPTY_LINEAR, Linear, WeightSlice
from . import common, llama
from .common import FULL, SLIDING, Config, get_float, get_int

_DEFAULTS = {"input_embedding_scale": 1.0, "output_multiplier": 1.0}
_DFLASH2_DEFAULTS = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
# These options belong to drafters that are derived from DFlash, and work differently.
_UNSUPPORTED_OPTIONS = (
    "projector_type",
    "shift_label",
    "sample_from_anchor",
    "attention_sink_bias",
    "add_swa_attention_sink_bias",
)


def read(config: Config, target: ModelSpec, tensor_names: Container[str]) -> DFlashSpec:
    """Describe a draft for `target`. A key of `dflash_config` overrides one at the top level."""
    options = {**_DEFAULTS, **config, **config["dflash_config"]}
    for key in _UNSUPPORTED_OPTIONS:
        common.require(options, key, False)
    common.require(options, "is_neox_style", True)
    _check_target(options, target)
    block_size = get_int(options, "block_size")
    if block_size < 2:
        raise ConfigError("block_size: a block of one token holds no draft")
    mask_token = options.get("mask_token_id")
    if not isinstance(mask_token, int) or not 0 <= mask_token < target.vocab_size:
        raise ConfigError(f"mask_token_id: expected a token of the model, got {mask_token!r}")

    layer_types = common.get_layer_types(config, FULL, SLIDING)
    if options.get("use_swa") and SLIDING not in layer_types:
        masked_types = [SLIDING] * len(layer_types)
    else:
        masked_types = layer_types
    tapped_layers = _get_tapped_layers(options, len(target.layers))
    has_cap = options.get("final_logit_softcapping") is not None
    spec = DFlashSpec(
        model=_read_layers(options, masked_types, target, tensor_names),
        tapped_layers=tapped_layers,
        context_proj=Linear.named(
            "fc", target.hidden_size, len(tapped_layers) * target.hidden_size
        ),
        context_norm=common.read_norm(config, "hidden_norm"),
        block_size=block_size,
        mask_token=mask_token,
        is_causal=tuple(_is_causal(options, layer_type) for layer_type in layer_types),
        logit_scale=get_float(options, "output_multiplier"),
        logit_cap=get_float(options, "final_logit_softcapping") if has_cap else 0.0,
    )
    is_dflash2 = "DFlash2" in str(config.get("architectures")) or "selector_rank" in options
    return _with_dflash2(spec, _DFLASH2_DEFAULTS | options) if is_dflash2 else spec


def _check_target(options: Config, target: ModelSpec) -> None:
    if target.final_attention:
        raise ConfigError("DFlash is not supported for a model with attention residuals")
    sizes = {
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "num_target_layers": len(target.layers),
    }
    for key, size in sizes.items():
        if options.get(key) not in (None, size):
            raise ConfigError(
                f"{key}: is {options[key]!r} where the model has {size}, "
                "so this draft was trained for another model"
            )


def _get_tapped_layers(options: Config, num_layers: int) -> tuple[int, ...]:
    layers = options.get("target_layer_ids")
    is_valid = isinstance(layers, list) and all(
        isinstance(layer, int) and 0 <= layer < num_layers for layer in layers
    )
    if not (layers and is_valid and layers == sorted(set(layers))):
        raise ConfigError(
            f"target_layer_ids: expected ascending layers below {num_layers}, got {layers!r}"
        )
    return tuple(layers)


def _is_causal(options: Config, layer_type: str) -> bool:
    """Unless the config says otherwise, only sliding layers are causal, as in vLLM."""
    for key in ("is_causal", "causal"):
        if options.get(key) is not None:
            return bool(options[key])
    return layer_type == SLIDING


def _read_layers(
    options: Config, layer_types: list[str], target: ModelSpec, tensor_names: Container[str]
) -> ModelSpec:
    as_qwen3 = {
        **options,
        "layer_types": layer_types,
        "sliding_window": options.get("swa_window_size") or options.get("sliding_window"),
        "is_causal": None,
        "final_logit_softcapping": None,
        "tie_word_embeddings": False,
    }
    model = llama.read(as_qwen3, tensor_names)
    return replace(
        model,
        embedding=model.embedding if "embed_tokens.weight" in tensor_names else EMPTY_LINEAR,
        head=model.head if "lm_head.weight" in tensor_names else EMPTY_LINEAR,
        embedding_scale=target.embedding_scale * get_float(options, "input_embedding_scale"),
    )


def _with_dflash2(spec: DFlashSpec, options: Config) -> DFlashSpec:
    hidden_size = spec.model.hidden_size
    vocab_size = spec.model.vocab_size
    common.require_multiple(options, "hidden_size", of="conv_group_size")
    group_size = options["conv_group_size"]
    num_taps = get_int(options, "conv_kernel_size")
    num_corrections = 2 * num_taps * hidden_size // group_size
    prefixes = [
        f"layers.{layer}.{branch}_conv"
        for layer in range(len(spec.model.layers))
        for branch in ("attention", "mlp")
    ]
    convolutions = tuple(
        BlockConvolution(
            base_taps=WeightSlice.whole(f"{prefix}.base_kernel", 2, num_taps, hidden_size),
            corrections=Linear.named(f"{prefix}.kernel_projection", num_corrections, hidden_size),
            group_size=group_size,
        )
        for prefix in prefixes
    )
    rank = get_int(options, "selector_rank")
    top_k = get_int(options, "selector_top_k")
    if top_k > vocab_size:
        raise ConfigError(f"selector_top_k: {top_k} is more than the {vocab_size} tokens")
    selector = PathSelector(
        top_k=top_k,
        gate=Linear.named("candidate_selector.hidden_projection", rank, hidden_size),
        predecessors=WeightSlice.whole("candidate_selector.predecessor_codebook", vocab_size, rank),
        successors=WeightSlice.whole("candidate_selector.successor_codebook", vocab_size, rank),
    )
    return replace(spec, convolutions=convolutions, selector=selector)

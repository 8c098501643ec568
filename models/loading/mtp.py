"""Describe a checkpoint's multi-token prediction (MTP) head. This module does not import torch."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass, replace

from ...cache.spec import HIDDEN, KVCacheSpec, LayerCaches, TensorSpec
from ...core.errors import ConfigError
from ...core.parallel import RankInfo
from ..families import common, qwen_hybrid
from ..spec.model import LayerSpec, ModelSpec
from ..spec.parallel import rank_spec
from ..spec.weight_map import EMPTY_LINEAR, Linear, Norm, iter_weight_slices
from .checkpoint import MTP_TENSOR
from .config import build_spec
from .drafter_weights import DrafterWeights, identify_drafter
from .source import ModelSource

_QWEN_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
# These store the head as one more layer after the last. For each: that layer's entries in the
# config's lists, which have one for each of the model's own layers.
_EXTRA_LAYER_TYPES = {
    "deepseek_v3": {"layer_types": common.FULL},
    "glm5_next_text": {
        "layer_types": "indexed_attention",
        "mlp_layer_types": "sparse",
        "indexer_types": "full",
    },
}


@dataclass(frozen=True)
class MtpSpec:
    """An MTP head, which is one more decoder layer.

    Its input is `fc` applied to a token's embedding and the previous token's final hidden state.
    """

    model: ModelSpec  # that layer and its final norm; the embedding and LM head are the target's
    fc: Linear
    embedding_norm: Norm
    hidden_norm: Norm


@dataclass(frozen=True)
class MtpSource:
    """An MTP head that is on disk and has been checked."""

    spec: MtpSpec
    weights: DrafterWeights

    @property
    def model(self) -> ModelSpec:
        return self.spec.model

    def caches(self, dtype: str) -> LayerCaches:
        """Return the layer's cache, and one for the latest hidden state.

        The hidden state is cached as a sliding window, so it is transferred and rolled back as one.
        """
        hidden = TensorSpec(HIDDEN, 1, ("dim",), (self.model.hidden_size,), dtype)
        (layer_caches,) = self.model.caches(dtype)
        return ((*layer_caches, KVCacheSpec(HIDDEN, (hidden,), "sliding", 2)),)

    def share(self, rank_info: RankInfo) -> MtpSpec:
        """Describe one rank's share. All but the layer is replicated."""
        return replace(self.spec, model=rank_spec(self.model, rank_info))


def open_mtp(source: ModelSource) -> MtpSource:
    """Describe and check a model's MTP head, or raise a ConfigError if it has no usable one."""
    model_type = source.config["model_type"]
    if model_type in _QWEN_TYPES:
        prefix = "mtp"
        pattern = MTP_TENSOR
        read_head = _read_qwen_head
    elif model_type in _EXTRA_LAYER_TYPES:
        prefix = f"layers.{len(source.spec.layers)}"
        # The layer also stores copies of the model's embedding and LM head, which are not read.
        own_tensor = rf"{re.escape(prefix)}\.(?!embed_tokens\.|shared_head\.head\.).*"
        pattern = re.compile(rf"(?:model\.|language_model\.)*({own_tensor})")
        read_head = _read_extra_layer
    else:
        raise ConfigError(
            f"mtp needs Qwen3.5, Qwen3-Next, DeepSeek-V3 or GLM-5.3-Flash, not {model_type}"
        )
    weights, catalogue = identify_drafter(DrafterWeights("mtp", source.name, pattern), source)
    if catalogue and not catalogue.forms:
        raise ConfigError(f"{source.name} has no {prefix}.* tensors")
    spec = read_head(source, prefix, catalogue.logical_names() if catalogue else ())
    if catalogue:
        catalogue.check(iter_weight_slices(spec), source.name)
    return MtpSource(spec, weights)


def _read_qwen_head(source: ModelSource, prefix: str, tensor_names: Container[str]) -> MtpSpec:
    config = source.config
    hidden_size = source.spec.hidden_size
    layer = qwen_hybrid.read_layer(
        config,
        index=0,
        prefix=f"{prefix}.layers.0",
        layer_type=common.FULL,
        tensor_names=tensor_names,
    )
    final_norm = common.read_norm(config, f"{prefix}.norm", offset=1)
    return MtpSpec(
        model=_as_model(source, layer, final_norm),
        fc=Linear.named(f"{prefix}.fc", hidden_size, 2 * hidden_size),
        embedding_norm=common.read_norm(config, f"{prefix}.pre_fc_norm_embedding", offset=1),
        hidden_norm=common.read_norm(config, f"{prefix}.pre_fc_norm_hidden", offset=1),
    )


def _read_extra_layer(source: ModelSource, prefix: str, tensor_names: Container[str]) -> MtpSpec:
    config = {**source.config, "num_hidden_layers": len(source.spec.layers) + 1}
    hidden_size = source.spec.hidden_size
    for key, entry in _EXTRA_LAYER_TYPES[config["model_type"]].items():
        if config.get(key):
            config[key] = [*config[key], entry]
    layer = build_spec(config, source.name, tensor_names).layers[-1]
    # Unlike GLM's other layers, its head has one residual stream and no hyper-connections.
    layer = LayerSpec(
        mixer=replace(layer.mixer, connection=None),
        feed_forward=replace(layer.feed_forward, connection=None),
    )
    return MtpSpec(
        model=_as_model(source, layer, common.read_norm(config, f"{prefix}.shared_head.norm")),
        fc=Linear.named(f"{prefix}.eh_proj", hidden_size, 2 * hidden_size),
        embedding_norm=common.read_norm(config, f"{prefix}.enorm"),
        hidden_norm=common.read_norm(config, f"{prefix}.hnorm"),
    )


def _as_model(source: ModelSource, layer: LayerSpec, final_norm: Norm) -> ModelSpec:
    target = source.spec
    return ModelSpec(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        max_positions=target.max_positions,
        embedding=EMPTY_LINEAR,
        layers=(layer,),
        norm=final_norm,
        head=EMPTY_LINEAR,
    )

"""Describe a checkpoint's multi-token prediction (MTP) head. This module does not import torch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...cache.spec import HIDDEN, KVCacheSpec, LayerCaches, TensorSpec
from ...core.errors import ConfigError
from ..families import common, qwen_hybrid
from ..spec.model import ModelSpec
from ..spec.weight_map import Linear, Norm, iter_weight_slices
from .checkpoint import (
    MTP_TENSOR,
    Checkpoint,
    list_weight_files,
    read_checkpoint,
)
from .hub import download
from .identity import compute_digest, compute_fingerprint, digest_weight_files
from .quant_config import read_quant_formats
from .quant_layout import TensorCatalogue
from .source import ModelSource

_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


@dataclass(frozen=True)
class MtpSpec:
    """An MTP head, which is one more decoder layer.

    Its input is `fc` applied to a token's embedding and the previous token's final hidden state.
    """

    spec: ModelSpec  # that layer and its final norm, with the target's embedding and LM head
    fc: Linear
    embedding_norm: Norm
    hidden_norm: Norm
    fingerprint: str
    weight_digests: frozenset[str]

    @property
    def digest(self) -> str:
        return compute_digest({}, self.weight_digests)

    def caches(self, dtype: str) -> LayerCaches:
        """Return the layer's cache, and one for the latest hidden state.

        The hidden state is cached as a sliding window, so it is transferred and rolled back as one.
        """
        hidden = TensorSpec(HIDDEN, 1, ("dim",), (self.spec.hidden_size,), dtype)
        (layer_caches,) = self.spec.caches(dtype)
        return ((*layer_caches, KVCacheSpec(HIDDEN, (hidden,), "sliding", 2)),)


def open_mtp(source: ModelSource) -> MtpSpec:
    """Describe and check a model's MTP head, or raise a ConfigError if it has no usable one."""
    config = source.config
    if config["model_type"] not in _MODEL_TYPES:
        raise ConfigError(f"mtp needs Qwen3.5 or Qwen3-Next, not {config['model_type']}")
    if source.sharded:
        raise ConfigError("mtp needs the original model: weight shards lack its head")
    is_random = source.weights == "random"
    catalogue, checkpoint = (
        (TensorCatalogue({}, ()), {}) if is_random else read_mtp_checkpoint(source)
    )
    if not checkpoint and not is_random:
        raise ConfigError(f"{source.name} has no mtp.* tensors")
    layer = qwen_hybrid.read_layer(
        config,
        index=0,
        prefix="mtp.layers.0",
        layer_type=common.FULL,
        tensor_names=catalogue.logical_names(),
    )
    embedding_norm = common.read_norm(config, "mtp.pre_fc_norm_embedding", offset=1)
    hidden_norm = common.read_norm(config, "mtp.pre_fc_norm_hidden", offset=1)
    final_norm = common.read_norm(config, "mtp.norm", offset=1)
    fc = Linear.named("mtp.fc", source.spec.hidden_size, 2 * source.spec.hidden_size)
    needed = iter_weight_slices((layer, fc, embedding_norm, hidden_norm, final_norm))
    if not is_random:
        catalogue.check(needed, source.name)
    return MtpSpec(
        spec=replace(source.spec, layers=(layer,), norm=final_norm),
        fc=fc,
        embedding_norm=embedding_norm,
        hidden_norm=hidden_norm,
        fingerprint=compute_fingerprint({}, checkpoint),
        weight_digests=frozenset(digest_weight_files(checkpoint.values()).values()),
    )


def read_mtp_checkpoint(source: ModelSource) -> tuple[TensorCatalogue, Checkpoint]:
    """Locate the MTP tensors. Their files are downloaded if the model itself did not need them."""
    folder = source.folder
    files = list_weight_files(folder, MTP_TENSOR)
    in_hub_cache = folder.parent.name == "snapshots"
    if in_hub_cache and not all((folder / file).exists() for file in files):
        download(source.name, files, revision=folder.name, show_progress=True)
    checkpoint = read_checkpoint(folder, MTP_TENSOR)
    formats = read_quant_formats(source.raw_config, source.name)
    return TensorCatalogue(checkpoint, formats), checkpoint

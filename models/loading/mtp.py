"""A checkpoint's multi-token prediction (MTP) head, as data. Importing this imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...cache.spec import HIDDEN, KVCacheSpec, LayerCaches, TensorSpec
from ...core.errors import ConfigError
from ..families import common, qwen_hybrid
from ..spec.model import ModelSpec
from ..spec.weight_map import Linear, Norm, iter_weight_slices
from .checkpoint import (
    PREDICTOR_TENSOR,
    Checkpoint,
    fingerprint,
    read_checkpoint,
    read_settings,
    weight_files,
)
from .config import read_config
from .hub import download
from .quant_config import read_formats
from .quant_layout import Catalogue
from .source import ModelSource

_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


@dataclass(frozen=True)
class MtpSpec:
    """One more layer, over join(a token's embedding, the final hidden state of the one before)."""

    spec: ModelSpec  # that layer and its final norm, with the target's embedding and head
    join: Linear
    embedding_norm: Norm
    hidden_norm: Norm
    fingerprint: str

    def caches(self, dtype: str) -> LayerCaches:
        """The last hidden state is cached like a window, so it travels and rewinds like one."""
        hidden = TensorSpec(HIDDEN, 1, ("dim",), (self.spec.hidden_size,), dtype)
        (own,) = self.spec.caches(dtype)
        return ((*own, KVCacheSpec(HIDDEN, (hidden,), "sliding", 2)),)


def open_mtp(source: ModelSource) -> MtpSpec:
    config = read_config(source.folder / "config.json")
    if config["model_type"] not in _FAMILIES:
        raise ConfigError(f"mtp needs Qwen3.5 or Qwen3-Next, not {config['model_type']}")
    if source.sharded:
        raise ConfigError("mtp needs the original model: weight shards lack its head")
    catalogue, checkpoint = predictor_tensors(source)
    if not checkpoint:
        raise ConfigError(f"{source.name} has no mtp.* tensors")
    layer = qwen_hybrid.layer(config, 0, "mtp.layers.0", common.FULL, catalogue.names())
    embedding_norm, hidden_norm, norm = (
        common.norm(config, f"mtp.{name}", offset=1)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    )
    join = Linear.named("mtp.fc", source.spec.hidden_size, 2 * source.spec.hidden_size)
    catalogue.check(
        iter_weight_slices((layer, join, embedding_norm, hidden_norm, norm)), source.name
    )
    spec = replace(source.spec, layers=(layer,), norm=norm)
    return MtpSpec(spec, join, embedding_norm, hidden_norm, fingerprint({}, checkpoint))


def predictor_tensors(source: ModelSource) -> tuple[Catalogue, Checkpoint]:
    """They may lie in files that the model alone has no need to download."""
    folder, files = source.folder, weight_files(source.folder, PREDICTOR_TENSOR)
    if folder.parent.name == "snapshots" and not all((folder / file).exists() for file in files):
        download(source.name, files, revision=folder.name, progress=True)
    checkpoint = read_checkpoint(folder, PREDICTOR_TENSOR)
    return Catalogue(checkpoint, read_formats(read_settings(folder), source.name)), checkpoint

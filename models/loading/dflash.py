"""Open a DFlash draft, and refuse one that does not fit. This module does not import torch."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

from ...cache.spec import LayerCaches
from ...core.errors import ConfigError
from ...core.parallel import RankInfo
from ..families import dflash
from ..families.common import Config
from ..spec.dflash import DFlashSpec
from ..spec.model import ModelSpec
from ..spec.parallel import rank_spec
from ..spec.weight_map import iter_weight_slices
from .checkpoint import CONFIG_FILE, INDEX_FILE, read_raw_config
from .config import fill_defaults
from .drafter_weights import DrafterWeights, find_carried_drafter, identify_drafter
from .hub import download
from .quant_config import MODELOPT_FILE, read_quant_formats
from .source import ModelSource, check_row_sizes

_ANY_TENSOR = re.compile(r"(?:model\.)?(.*)")


@dataclass(frozen=True)
class DFlashSource:
    """A DFlash draft that is on disk and has been checked against its target."""

    spec: DFlashSpec
    weights: DrafterWeights

    @property
    def model(self) -> ModelSpec:
        return self.spec.model

    def caches(self, dtype: str) -> LayerCaches:
        return self.model.caches(dtype)

    def share(self, rank_info: RankInfo) -> DFlashSpec:
        """Describe one rank's share. All but the layers, embedding and LM head is replicated."""
        return replace(self.spec, model=rank_spec(self.model, rank_info))


def open_dflash(name: str | None, source: ModelSource) -> DFlashSource:
    """Open a folder or a hub repository. With no name, open the draft in the model's shards."""
    if name:
        folder = _find_folder(name)
        weights = DrafterWeights("dflash", name, _ANY_TENSOR, folder, read_raw_config(folder))
    elif copy := find_carried_drafter(source, "dflash"):
        weights = DrafterWeights("dflash", source.name, _ANY_TENSOR, raw_config=copy.settings)
    else:
        raise ConfigError(
            "model is required by the method dflash, unless weight shards carry the draft"
        )
    config = _read_config(weights.raw_config, weights.name)
    spec = _build_spec(config, source, weights.name, tensor_names=())  # before any download
    weights, catalogue = identify_drafter(weights, source)
    if catalogue:
        spec = _build_spec(config, source, weights.name, catalogue.logical_names())
        catalogue.check(iter_weight_slices(spec), weights.name)
    check_row_sizes(spec.model.caches(source.dtype), weights.name)
    return DFlashSource(spec, weights)


def _find_folder(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or name.startswith(("/", ".", "~")):
        raise ConfigError(f"{name}: no such folder")
    return download(name, [CONFIG_FILE, MODELOPT_FILE, INDEX_FILE])


def _read_config(raw_config: Config, origin: str) -> Config:
    if not isinstance(raw_config.get("dflash_config"), dict):
        raise ConfigError(f"{origin}: is not a DFlash draft, since its config has no dflash_config")
    if raw_config.get("model_type") != "qwen3":
        raise ConfigError(
            f"{origin}: a DFlash draft must have the model_type qwen3, "
            f"not {raw_config.get('model_type')!r}"
        )
    read_quant_formats(raw_config, origin)  # to refuse unsupported ones early
    config = fill_defaults(raw_config, origin)
    # transformers drops the window unless `use_sliding_window` is set, which not all drafts do.
    return {**config, "sliding_window": raw_config.get("sliding_window", config["sliding_window"])}


def _build_spec(
    config: Config, source: ModelSource, origin: str, tensor_names: Container[str]
) -> DFlashSpec:
    try:
        return dflash.read(config, source.spec, tensor_names)
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None

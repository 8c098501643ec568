"""What a model caches and whether it can be served, from its config alone. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ...cache.spec import LayerCaches
from ...core.dtypes import ITEM_SIZE
from ...core.errors import ConfigError
from ...core.parallel import ParallelConfig, can_split_heads
from ..families.common import Config, count
from ..families.unserved import UNSERVED, simplified
from ..spec.model import ModelSpec
from ..spec.parallel import check_parallel_config
from .checkpoint import read_json, read_settings
from .config import describe, read_config
from .hub import download
from .quant_config import MODELOPT_FILE, read_formats
from .source import check_rows


@dataclass(frozen=True)
class ModelSurvey:
    caches: LayerCaches
    refusal: str | None  # why the model cannot be served
    model_type: str
    dtype: str
    config_dtype: str | None
    max_positions: int
    _spec: ModelSpec | None  # with the model's caches and heads, but maybe not its other options

    def parallel_config(self, tp: int, pp: int, dcp: int) -> ParallelConfig:
        """The layout, or a ConfigError if the model cannot take it."""
        layout = ParallelConfig(len(self.caches), tp, pp, dcp)
        if self._spec:
            check_parallel_config(self._spec, layout)
        else:
            _check_shares(self.caches, layout)
        return layout


def survey_model(name: str, dtype: str = "bfloat16") -> ModelSurvey:
    """Read a config file, a folder's, or a hub repository's. No weight is downloaded.

    It raises a ConfigError only if the caches cannot be worked out.
    """
    file = _find_config(name)
    config = read_config(file, UNSERVED)
    # A second file may give the weights' format, but only to the config.json beside it.
    written = read_settings(file.parent) if file.name == "config.json" else read_json(file)
    model_type = written["model_type"]
    if dtype == "auto":  # if the config names none, only the weights could tell
        dtype = config.get("dtype") or "bfloat16"
    if dtype not in ITEM_SIZE:
        raise ConfigError(f"{name}: dtype {dtype} is not supported; use {', '.join(ITEM_SIZE)}")

    spec, refusal = None, None
    if model_type in UNSERVED:
        refusal = f"model_type {model_type!r} is not supported"
        caches, positions = _read_unserved(config, model_type, dtype, name)
    else:
        try:
            spec = describe(config, name)
            read_formats(written, name)
            check_rows(spec.caches(dtype), name)
        except ConfigError as error:
            refusal = str(error).removeprefix(f"{name}: ")
        spec = spec or describe(simplified(config), name)
        caches, positions = spec.caches(dtype), spec.max_positions
    return ModelSurvey(caches, refusal, model_type, dtype, config.get("dtype"), positions, spec)


def _find_config(name: str) -> Path:
    local = Path(name).expanduser()
    if local.is_dir():
        return local / "config.json"
    if local.exists() or name.startswith(("/", ".", "~")) or name.endswith(".json"):
        return local
    return download(name, ["config.json", MODELOPT_FILE]) / "config.json"


def _read_unserved(
    config: Config, model_type: str, dtype: str, origin: str
) -> tuple[LayerCaches, int]:
    try:
        caches = UNSERVED[model_type](config, dtype)
        if not any(caches):
            raise ConfigError("none of its layers has a cache")
        return caches, count(config, "max_position_embeddings")
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None


def _check_shares(caches: LayerCaches, layout: ParallelConfig) -> None:
    """With no blocks to ask, any layout will do that can share out the caches."""
    tp, pp, dcp = layout.tp, layout.pp, layout.dcp
    if pp > layout.num_layers:
        raise ConfigError(f"pp: {pp} is more than the model's {layout.num_layers} layers")
    for geometry in (geometry for layer in caches for geometry in layer):
        for heads in (tensor.num_heads for tensor in geometry.tensors):
            what = f"the {heads} cached heads of a {geometry.kind} layer"
            if not can_split_heads(heads, tp):
                raise ConfigError(f"tp: {tp} ranks cannot share {what}")
            if dcp > 1 and geometry.splits_by_token and tp % (heads * dcp):
                raise ConfigError(f"dcp: {dcp} ranks for each of {what} do not divide tp, {tp}")
    if tp % dcp:
        raise ConfigError(f"dcp: {dcp} does not divide tp, {tp}")

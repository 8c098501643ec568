"""Work out what a model caches and whether it can be served, from its config alone.

This module does not import torch.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ...cache.spec import LayerCaches
from ...core.errors import ConfigError
from ...core.parallel import ParallelConfig, can_split_heads
from ..families.common import Config, get_int
from ..families.unserved import UNSERVED, simplify_config
from ..spec.model import ModelSpec
from ..spec.parallel import check_parallel_config
from .checkpoint import read_raw_config
from .config import build_spec, read_config
from .hub import download
from .quant_config import MODELOPT_FILE, read_quant_formats
from .source import check_dtype, check_row_sizes


@dataclass(frozen=True)
class ModelSurvey:
    """What a config says about a model's caches, whether or not kvspan can serve the model."""

    caches: LayerCaches
    refusal: str | None  # why the model cannot be served
    model_type: str
    dtype: str
    config_dtype: str | None
    max_positions: int
    # If the model is refused, this has its caches and heads, but maybe not its other options.
    spec: ModelSpec | None
    raw_config: Config

    def limit_length(self, max_model_len: int | None) -> int:
        """Return the longest request that both the model and this setting allow."""
        return min(max_model_len or self.max_positions, self.max_positions)

    def parallel_config(
        self, tp: int, pp: int, dcp: int, expert_parallel: bool = False
    ) -> ParallelConfig:
        """Return this layout for the model, or raise a ConfigError if the model cannot take it."""
        parallel = ParallelConfig(len(self.caches), tp, pp, dcp, expert_parallel=expert_parallel)
        if expert_parallel and self.spec and not self.spec.has_experts:
            raise ConfigError("expert_parallel: the model has no experts")
        if self.spec:
            check_parallel_config(self.spec, parallel)
        else:
            _check_caches_can_be_split(self.caches, parallel)
        return parallel


def survey_model(name: str, dtype: str = "bfloat16") -> ModelSurvey:
    """Survey a config file, a folder or a hub repository. No weights are downloaded.

    A ConfigError is raised only if the caches cannot be worked out.
    """
    file = _find_config(name)
    config = read_config(file, extra_model_types=UNSERVED)
    raw_config = read_raw_config(file.parent, file.name)
    model_type = raw_config["model_type"]
    if dtype == "auto":  # if the config names no dtype, only the weights could tell
        dtype = config.get("dtype") or "bfloat16"
    check_dtype(dtype, name)

    spec = None
    refusal = None
    if model_type in UNSERVED:
        refusal = f"model_type {model_type!r} is not supported"
        caches, max_positions = _read_unserved(config, model_type, dtype, name)
    else:
        try:
            spec = build_spec(config, name)
            read_quant_formats(raw_config, name)
            check_row_sizes(spec.caches(dtype), name)
        except ConfigError as error:
            refusal = str(error).removeprefix(f"{name}: ")
        if spec is None:
            spec = build_spec(simplify_config(config), name)
        caches = spec.caches(dtype)
        max_positions = spec.max_positions
    return ModelSurvey(
        caches=caches,
        refusal=refusal,
        model_type=model_type,
        dtype=dtype,
        config_dtype=config.get("dtype"),
        max_positions=max_positions,
        spec=spec,
        raw_config=raw_config,
    )


def _find_config(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path / "config.json"
    if path.exists() or name.startswith(("/", ".", "~")) or name.endswith(".json"):
        return path
    return download(name, ["config.json", MODELOPT_FILE]) / "config.json"


def _read_unserved(
    config: Config, model_type: str, dtype: str, origin: str
) -> tuple[LayerCaches, int]:
    """Return the caches and the context length of a model that has no ModelSpec."""
    try:
        caches = UNSERVED[model_type](config, dtype)
        if not any(caches):
            raise ConfigError("none of its layers has a cache")
        return caches, get_int(config, "max_position_embeddings")
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None


def _check_caches_can_be_split(caches: LayerCaches, parallel: ParallelConfig) -> None:
    """Check a layout against the caches alone, for a model that has no ModelSpec."""
    tp = parallel.tp
    dcp = parallel.dcp
    if parallel.pp > parallel.num_layers:
        raise ConfigError(
            f"pp: {parallel.pp} is more than the model's {parallel.num_layers} layers"
        )
    for cache in (cache for layer in caches for cache in layer):
        for tensor in cache.tensors:
            what = f"the {tensor.num_heads} cached heads of a {cache.kind} layer"
            if not can_split_heads(tensor.num_heads, tp):
                raise ConfigError(f"tp: {tp} ranks cannot share {what}")
            if dcp > 1 and cache.splits_by_token and tp % (tensor.num_heads * dcp):
                raise ConfigError(f"dcp: {dcp} ranks for each of {what} do not divide tp, {tp}")
    if tp % dcp:
        raise ConfigError(f"dcp: {dcp} does not divide tp, {tp}")

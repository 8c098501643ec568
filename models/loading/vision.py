"""Find a checkpoint's vision tower and its image processor. This module does not import torch."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from ..families import vision
from ..families.common import Config
from ..spec.model import ModelSpec
from ..spec.vision import VisionSpec
from .checkpoint import FLOAT_DTYPES, Checkpoint, list_weight_files, read_checkpoint, read_json
from .config import fill_vision_defaults
from .hub import download
from .identity import compute_digest, digest_weight_files
from .shards import TOWER_FILE, TowerCopy, read_manifest

TOWER_TENSOR = re.compile(
    r"(?:model\.|language_model\.)*((?:visual|vision_tower|multi_modal_projector)\..*)"
)
_PROCESSOR_FILE = "processor_config.json"
_IMAGE_PROCESSOR_FILE = "preprocessor_config.json"


@dataclass(frozen=True)
class VisionSource:
    """A model's image input, which is on disk and has been checked."""

    spec: VisionSpec
    digest: str  # of the tower's weights and the image processor's settings
    weight_digests: frozenset[str]  # of the files that the tower is read from
    num_parameters: int
    settings: dict[str, Any]  # the image processor's, as they are written


@dataclass(frozen=True)
class NoVision:
    """The reason why a model takes no images. It is served for text all the same."""

    reason: str


def open_vision(
    name: str, folder: Path, raw_config: Config, text: ModelSpec, on_hub: bool, sharded: bool
) -> VisionSource | NoVision:
    """Describe a model's image input. A hub model's files for it are downloaded."""
    if raw_config["model_type"] not in vision.PROCESSORS:
        return NoVision("kvspan takes images only for Qwen3.5, Gemma 3 and GLM-5.3-Flash")
    try:
        if sharded:
            return _open_copy(read_manifest(folder).tower, raw_config, text)
        if on_hub:
            download(name, [_PROCESSOR_FILE, _IMAGE_PROCESSOR_FILE], revision=folder.name)
        settings = _read_processor_settings(folder)
        spec = _read_spec(raw_config, settings, text)
        files = list_weight_files(folder, TOWER_TENSOR)
        if on_hub and not all((folder / file).exists() for file in files):
            download(name, files, revision=folder.name, show_progress=True)
        tower = read_checkpoint(folder, TOWER_TENSOR)
        _check_tower(tower)
        weight_digests = frozenset(digest_weight_files(tower.values()).values())
    except ConfigError as error:
        return NoVision(str(error).replace(f"{folder}/", ""))  # clients are told the reason
    return VisionSource(
        spec=spec,
        digest=compute_digest(settings, weight_digests),
        weight_digests=weight_digests,
        num_parameters=sum(math.prod(tensor.shape) for tensor in tower.values()),
        settings=settings,
    )


def _open_copy(copy: TowerCopy | None, raw_config: Config, text: ModelSpec) -> VisionSource:
    """Describe the tower in a folder of shards. Its file is needed only where it is loaded."""
    if copy is None:
        raise ConfigError(f"its weight shards have no {TOWER_FILE}; run `kvspan shard` again")
    return VisionSource(
        spec=_read_spec(raw_config, copy.settings, text),
        digest=copy.digest,
        weight_digests=frozenset([copy.file_digest]),
        num_parameters=copy.num_parameters,
        settings=copy.settings,
    )


def _read_spec(raw_config: Config, settings: Config, text: ModelSpec) -> VisionSpec:
    processor_class = vision.PROCESSORS[raw_config["model_type"]]
    return vision.read(*fill_vision_defaults(raw_config, processor_class, settings), text)


def _read_processor_settings(folder: Path) -> dict[str, Any]:
    """Read the image processor's settings from the file that transformers would take."""
    if (folder / _PROCESSOR_FILE).exists():
        settings = read_json(folder / _PROCESSOR_FILE).get("image_processor")
        if isinstance(settings, dict):
            return settings
    return read_json(folder / _IMAGE_PROCESSOR_FILE)


def _check_tower(tower: Checkpoint) -> None:
    if not tower:
        raise ConfigError("its checkpoint has no vision tower")
    for name, tensor in tower.items():
        if tensor.dtype not in FLOAT_DTYPES:
            raise ConfigError(f"its vision tower is quantised: {name} is {tensor.dtype}")

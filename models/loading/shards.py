"""The format of a folder of pre-split weights, and how to read it. See docs/shards.md.

Shards that were written once must open in every later release. So a shard identifies its tensors
only by their checkpoint names and index ranges, and serves any slice that lies within those.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ...core.errors import ConfigError
from ...core.names import FileName, weights_owner
from ...core.parallel import ParallelConfig, RankInfo
from ..spec.weight_map import Selection, WeightSlice
from .checkpoint import CheckpointTensor, TensorForm, read_header, read_json
from .quant_config import read_quant_formats
from .quant_layout import TensorCatalogue, bounding_range

MANIFEST_FILE = "kvspan-shards.json"
TOWER_FILE = "kvspan-vision.safetensors"
FORMAT = "kvspan-shards"
SHARD_VERSION = 1
MANIFEST_VERSION = 2  # version 1 lacks the digests
DRAFTER_MANIFEST_VERSION = 3  # only for a folder that carries a drafter
DRAFTER_PREFIX = "drafter."  # of the names of a drafter's tensors in a shard

DrafterMethod = Literal["mtp", "dflash"]

# For each axis of a tensor, the index ranges that a shard holds, in order and with gaps between.
HeldRanges = tuple[tuple[range, ...], ...]

_KEY = re.compile(r"(.*)\[(.*)\]")


class ShardSet(Struct, frozen=True, omit_defaults=True):
    """The shards of one parallel layout. The field names are JSON keys."""

    tp: int
    pp: int
    generation: int
    headers: tuple[str, ...]  # for each rank, the SHA-256 of its file's header
    digests: tuple[str, ...] = ()  # for each rank, the SHA-256 of its whole file
    expert_parallel: bool = False
    has_drafter: bool = False  # whether the last stage's shards hold the manifest's drafter

    def file_name(self, rank_info: RankInfo) -> FileName:
        return FileName(weights_owner(rank_info), self.generation)

    def file_names(self) -> list[FileName]:
        # File names do not depend on the number of layers, so one for each stage will do.
        parallel = ParallelConfig(num_layers=self.pp, tp=self.tp, pp=self.pp)
        return [self.file_name(rank_info) for rank_info in parallel.rank_infos()]

    def is_for(self, parallel: ParallelConfig) -> bool:
        return _describe_layout(self) == _describe_layout(parallel)


class TowerCopy(Struct, frozen=True):
    """The vision tower, which is kept whole in TOWER_FILE. The field names are JSON keys."""

    digest: str  # of the original model's tower and `settings`
    file_digest: str
    num_parameters: int
    settings: dict[str, Any]  # the image processor's


class DrafterCopy(Struct, frozen=True):
    """The MTP head or DFlash draft that shards carry. The field names are JSON keys."""

    method: DrafterMethod
    fingerprint: str
    digests: tuple[str, ...]  # of the original's weight files
    settings: dict[str, Any]  # a DFlash draft's raw config
    tensors: dict[str, tuple[str, tuple[int, ...]]]  # dtype and shape


class ShardManifest(Struct, frozen=True, omit_defaults=True):
    """A summary of the original model, and the complete shard sets. Field names are JSON keys."""

    format: str
    version: int
    fingerprint: str
    tied: bool  # whether the LM head is tied to the embedding
    sets: tuple[ShardSet, ...]
    settings: dict[str, Any]  # the original's raw config
    tensors: dict[str, tuple[str, tuple[int, ...]]]  # dtype and shape
    digest: str = ""  # the original model's
    tower: TowerCopy | None = None
    drafter: DrafterCopy | None = None

    def catalogue(self, origin: str) -> TensorCatalogue:
        forms = {name: TensorForm(dtype, shape) for name, (dtype, shape) in self.tensors.items()}
        return TensorCatalogue(forms, read_quant_formats(self.settings, origin))


@dataclass(frozen=True)
class WeightShard:
    """One rank's weight file."""

    file: Path
    listed_digest: str | None  # what the manifest says the file's SHA-256 is
    tensors: dict[str, tuple[CheckpointTensor, HeldRanges]]  # by name in the checkpoint

    def locate(self, part: WeightSlice) -> tuple[CheckpointTensor, Selection]:
        """Return the tensor of this file that holds a slice, and where in it the slice is."""
        if part.name in self.tensors:
            tensor, held = self.tensors[part.name]
            selection = []
            for indices, ranges in zip(part.selection, held, strict=True):
                local_indices = _to_local_indices(indices, ranges)
                if local_indices is None:
                    break
                selection.append(local_indices)
            else:
                return tensor, tuple(selection)
        wanted = tuple((bounding_range(indices),) for indices in part.selection)
        raise ConfigError(f"{self.file}: does not hold {format_key(part.name, wanted)}")


def format_key(name: str, held: HeldRanges) -> str:
    """Return a tensor's key in a shard, such as `layers.0.mlp.up_proj.weight[0:16+32:48,0:64]`."""
    axes = ["+".join(f"{run.start}:{run.stop}" for run in ranges) for ranges in held]
    return f"{name}[{','.join(axes)}]"


def shard_metadata(fingerprint: str, rank_info: RankInfo) -> dict[str, str]:
    """Return a shard's metadata, which identifies its model and rank even if it is renamed."""
    return {
        "format": FORMAT,
        "version": str(SHARD_VERSION),
        "fingerprint": fingerprint,
        "layout": _describe_layout(rank_info.parallel),
        "rank": str(rank_info.rank),
    }


def read_manifest(folder: Path) -> ShardManifest:
    file = folder / MANIFEST_FILE
    values = read_json(file)
    versions = [1, MANIFEST_VERSION, DRAFTER_MANIFEST_VERSION]
    for key, known in (("format", [FORMAT]), ("version", versions)):
        if values.get(key) not in known:
            expected = " and ".join(map(str, known))
            raise ConfigError(f"{file}: has {key} {values.get(key)}; this kvspan reads {expected}")
    try:
        manifest = msgspec.convert(values, ShardManifest)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{file}: damaged: {error}") from None
    for shards in manifest.sets:
        if shards.tp < 1 or shards.pp < 1 or len(shards.headers) != shards.tp * shards.pp:
            raise ConfigError(f"{file}: damaged: a set does not list one header for each rank")
        if manifest.version > 1 and len(shards.digests) != len(shards.headers):
            raise ConfigError(f"{file}: damaged: a set does not list one digest for each rank")
    if (manifest.version > 1) != bool(manifest.digest):
        raise ConfigError(f"{file}: damaged: its digest does not fit version {manifest.version}")
    if (manifest.version == DRAFTER_MANIFEST_VERSION) != bool(manifest.drafter):
        raise ConfigError(f"{file}: damaged: its drafter does not fit version {manifest.version}")
    return manifest


def open_shard(folder: Path, manifest: ShardManifest, rank_info: RankInfo) -> WeightShard:
    """Read the header of a rank's shard, and refuse any file but the one in the manifest."""
    parallel = rank_info.parallel
    shard_set = next((shards for shards in manifest.sets if shards.is_for(parallel)), None)
    if shard_set is None:
        present = "; ".join(map(_describe_layout, manifest.sets)) or "none"
        raise ConfigError(
            f"{folder}: has no shards for {_describe_layout(parallel)}. "
            f"Layouts present: {present}. `kvspan shard` adds one from the original model"
        )
    file = folder / str(shard_set.file_name(rank_info))
    header = read_header(file)
    for key, expected in shard_metadata(manifest.fingerprint, rank_info).items():
        value = header.metadata.get(key)
        if value != expected:
            raise ConfigError(
                f"{file}: a foreign file, whose {key} is {value or 'missing'} and not {expected}"
            )
    if header.digest != shard_set.headers[rank_info.rank]:
        raise ConfigError(
            f"{file}: its header is damaged, or not the one that {MANIFEST_FILE} lists"
        )
    tensors = {}
    for key, tensor in header.tensors.items():
        name, held = _parse_key(key)
        tensors[name] = (tensor, held)
    listed_digest = shard_set.digests[rank_info.rank] if manifest.digest else None
    return WeightShard(file, listed_digest, tensors)


def _describe_layout(parallel: ParallelConfig | ShardSet) -> str:
    suffix = ", expert parallel" if parallel.expert_parallel else ""
    return f"tp {parallel.tp}, pp {parallel.pp}{suffix}"


def _parse_key(key: str) -> tuple[str, HeldRanges]:
    match = _KEY.fullmatch(key)
    assert match  # the header's digest has been checked
    name, axes = match.groups()
    held = [tuple(map(_parse_range, axis.split("+"))) for axis in axes.split(",") if axis]
    return name, tuple(held)


def _parse_range(text: str) -> range:
    start, stop = text.split(":")
    return range(int(start), int(stop))


def _to_local_indices(indices: int | range, ranges: tuple[range, ...]) -> int | range | None:
    """Map a checkpoint axis's indices to a shard's axis, which is `ranges` concatenated.

    The result is None unless a single range contains them all.
    """
    bounds = bounding_range(indices)
    offset = 0
    for run in ranges:
        if run.start <= bounds.start and bounds.stop <= run.stop:
            start = offset + bounds.start - run.start
            if isinstance(indices, int):
                return start
            return range(start, start + len(bounds), indices.step)
        offset += len(run)
    return None

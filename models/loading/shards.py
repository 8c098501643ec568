"""A folder of pre-split weights: its format, and how to read it. See docs/shards.md.

Shards that were written once must open in every later release. They know tensors only by their
names in the checkpoint and by index ranges, and serve any cut that lies within those.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ...core.errors import ConfigError
from ...core.names import FileName, weights_owner
from ...core.parallel import ParallelConfig, RankInfo
from ..spec.weight_map import WeightSlice
from .checkpoint import CheckpointTensor, Cut, TensorForm, read_header, read_json
from .quant_config import read_formats
from .quant_layout import Catalogue, hull

MANIFEST, FORMAT, VERSION = "kvspan-shards.json", "kvspan-shards", 1

# Of each axis of a tensor, the runs of indices that a shard holds: rising, with gaps between.
Runs = tuple[tuple[range, ...], ...]

_KEY = re.compile(r"(.*)\[(.*)\]")


class ShardSet(Struct, frozen=True):
    """The files of one layout."""

    tp: int
    pp: int
    generation: int
    headers: tuple[str, ...]  # by rank, the SHA-256 of its file's header

    def file(self, place: RankInfo) -> FileName:
        return FileName(weights_owner(place), self.generation)

    def files(self) -> list[FileName]:
        return [
            self.file(place) for place in ParallelConfig(self.pp, self.tp, self.pp).rank_infos()
        ]


class ShardManifest(Struct, frozen=True):
    """What is known of the original model, and the sets of shards that are complete."""

    format: str
    version: int
    fingerprint: str
    tied: bool  # whether the head is the embedding
    sets: tuple[ShardSet, ...]
    settings: dict[str, Any]
    tensors: dict[str, tuple[str, tuple[int, ...]]]  # dtype and shape

    def catalogue(self, origin: str) -> Catalogue:
        forms = {name: TensorForm(*form) for name, form in self.tensors.items()}
        return Catalogue(forms, read_formats(self.settings, origin))


@dataclass(frozen=True)
class Shard:
    file: Path
    held: dict[str, tuple[CheckpointTensor, Runs]]  # by name in the checkpoint

    def locate(self, piece: WeightSlice) -> tuple[CheckpointTensor, Cut]:
        """The tensor of this file that holds a piece, and the piece's cut of that tensor."""
        if piece.name in self.held:
            entry, runs = self.held[piece.name]
            cut = [_within(*pair) for pair in zip(piece.cut, runs, strict=True)]
            if len(found := tuple(c for c in cut if c is not None)) == len(cut):
                return entry, found
        wanted = key_of(piece.name, tuple((hull(indices),) for indices in piece.cut))
        raise ConfigError(f"{self.file}: does not hold {wanted}")


def key_of(name: str, runs: Runs) -> str:
    """Such as `layers.0.mlp.up_proj.weight[0:16+32:48,0:64]`."""
    axes = ("+".join(f"{run.start}:{run.stop}" for run in axis) for axis in runs)
    return f"{name}[{','.join(axes)}]"


def label(fingerprint: str, place: RankInfo) -> dict[str, str]:
    """A shard's metadata, which tells whose it is whatever its file is called."""
    return {
        "format": FORMAT,
        "version": str(VERSION),
        "fingerprint": fingerprint,
        "layout": describe_layout(place.parallel),
        "rank": str(place.rank),
    }


def describe_layout(layout: ParallelConfig | ShardSet) -> str:
    return f"tp {layout.tp}, pp {layout.pp}"


def read_manifest(folder: Path) -> ShardManifest:
    file = folder / MANIFEST
    values = read_json(file)
    for key, known in (("format", FORMAT), ("version", VERSION)):
        if values.get(key) != known:
            raise ConfigError(f"{file}: has {key} {values.get(key)}; this kvspan reads {known}")
    try:
        manifest = msgspec.convert(values, ShardManifest)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{file}: damaged: {error}") from None
    if any(min(s.tp, s.pp) < 1 or len(s.headers) != s.tp * s.pp for s in manifest.sets):
        raise ConfigError(f"{file}: damaged: a set does not list one header for each rank")
    return manifest


def open_shard(folder: Path, manifest: ShardManifest, place: RankInfo) -> Shard:
    """Read one rank's header, and refuse any file but the one that the manifest was written for."""
    layout = place.parallel
    found = next((s for s in manifest.sets if (s.tp, s.pp) == (layout.tp, layout.pp)), None)
    if found is None:
        present = "; ".join(map(describe_layout, manifest.sets)) or "none"
        raise ConfigError(
            f"{folder}: has no shards for {describe_layout(layout)}. Layouts present: {present}. "
            "`kvspan shard` adds one from the original model"
        )
    file = folder / str(found.file(place))
    header = read_header(file)
    for key, wanted in label(manifest.fingerprint, place).items():
        if (value := header.metadata.get(key)) != wanted:
            raise ConfigError(
                f"{file}: a foreign file, whose {key} is {value or 'missing'} and not {wanted}"
            )
    if header.digest != found.headers[place.rank]:
        raise ConfigError(f"{file}: its header is damaged, or not the one that {MANIFEST} lists")
    held = {}
    for key, entry in header.entries.items():
        name, runs = _parse_key(key)
        held[name] = entry, runs
    return Shard(file, held)


def _parse_key(key: str) -> tuple[str, Runs]:
    match = _KEY.fullmatch(key)
    assert match  # the header's digest was right
    axes = [axis.split("+") for axis in match[2].split(",") if axis]
    return match[1], tuple(tuple(range(*map(int, r.split(":"))) for r in axis) for axis in axes)


def _within(indices: int | range, runs: tuple[range, ...]) -> int | range | None:
    """Where indices are once the runs are laid end to end. None unless one run has them all."""
    wanted, offset = hull(indices), 0
    for run in runs:
        if run.start <= wanted.start and wanted.stop <= run.stop:
            start, stop = (end - run.start + offset for end in (wanted.start, wanted.stop))
            return start if isinstance(indices, int) else range(start, stop, indices.step)
        offset += len(run)
    return None

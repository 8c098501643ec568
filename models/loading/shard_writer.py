"""Write pre-split weights. Bytes are copied as they are, a few rows at a time, without torch.

Whenever a writer is killed, the manifest lists only whole sets: it is replaced last, a new set has
new names, and nothing that it lists is pruned.
"""

from __future__ import annotations

import fcntl
import hashlib
import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from ...core.errors import ConfigError
from ...core.names import TEMPORARY, FileName, parse_file_name, weights_owner
from ...core.parallel import ParallelConfig, RankInfo
from ..spec.parallel import check_parallel_config, rank_spec
from ..spec.weight_map import WeightSlice, iter_weight_slices
from .checkpoint import ITEM_BYTES, Checkpoint, CheckpointTensor, read_checkpoint, read_settings
from .quant_layout import hull
from .shards import (
    FORMAT,
    MANIFEST,
    VERSION,
    Runs,
    ShardManifest,
    ShardSet,
    key_of,
    label,
    read_manifest,
)
from .source import SMALL_FILES, ModelSource

_CHUNK_BYTES = 16 << 20
_SCRATCH = f"{FORMAT}{TEMPORARY}"  # the manifest and the small files pass through it
_MODEL_FILES = (*SMALL_FILES, "*.safetensors*", "*.bin", "*.pt", "*.pth", "*.gguf")


def write_shards(
    source: ModelSource,
    parallel_configs: Iterable[ParallelConfig],
    folder: Path,
    on_written: Callable[[Path], None] = lambda file: None,
) -> None:
    """Add layouts to a folder, or replace them. `written` is told of each finished shard.

    The caller stands for DP rank 0 of every role. Serving ranks neither write nor prune.
    """
    if source.sharded:
        raise ConfigError(f"{source.name}: is already split; give the original model")
    parallel_configs = list(parallel_configs)
    for layout in parallel_configs:
        check_parallel_config(source.spec, layout)
    checkpoint = read_checkpoint(source.folder)
    try:
        with _locked(folder):
            manifest = _claim(folder, source, checkpoint)
            try:
                _prune(folder)
                for file in _matching(source.folder, SMALL_FILES):
                    _replace(folder / file.name, folder / _SCRATCH, [file.read_bytes()])
                for layout in {
                    (layout.tp, layout.pp): layout for layout in parallel_configs
                }.values():
                    manifest = _add(manifest, source, checkpoint, layout, folder, on_written)
            finally:
                _prune(folder)
    except OSError as error:
        raise ConfigError(f"{error.filename or folder}: {error.strerror}") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    _sync(folder.resolve().parent)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"{folder}: another `kvspan shard` is writing to it") from None
        yield
    finally:
        os.close(descriptor)


def _claim(folder: Path, source: ModelSource, checkpoint: Checkpoint) -> ShardManifest:
    """A new folder first gets a manifest with no sets, so that a second try knows it as its own."""
    ours = (folder / MANIFEST).exists()
    for file in _matching(folder, _MODEL_FILES):
        name = parse_file_name(file.name)
        if not (name and name.kind == "cache") and not (ours and (name or _is_small(file))):
            raise ConfigError(f"{folder}: already holds a model's {file.name}; use another folder")
    if ours:
        manifest = read_manifest(folder)
        if manifest.fingerprint != source.fingerprint:
            raise ConfigError(f"{folder}: holds shards of another model; use another folder")
        return manifest
    tied, settings = source.spec.head == source.spec.embedding, read_settings(source.folder)
    tensors = {name: (entry.dtype, entry.shape) for name, entry in sorted(checkpoint.items())}
    return _publish(
        ShardManifest(FORMAT, VERSION, source.fingerprint, tied, (), settings, tensors), folder
    )


def _add(
    manifest: ShardManifest,
    source: ModelSource,
    checkpoint: Checkpoint,
    layout: ParallelConfig,
    folder: Path,
    written: Callable[[Path], None],
) -> ShardManifest:
    catalogue, headers = manifest.catalogue(source.name), []
    generation = 1 + max((s.generation for s in manifest.sets), default=0)
    for place in layout.rank_infos():
        file = folder / str(FileName(weights_owner(place), generation))
        parts = iter_weight_slices(rank_spec(source.spec, place))
        held = _gather(piece for part in parts for piece in catalogue.pieces(part))
        headers.append(_write_shard(file, held, checkpoint, source.fingerprint, place))
        written(file)
    others = [s for s in manifest.sets if (s.tp, s.pp) != (layout.tp, layout.pp)]
    sets = (*others, ShardSet(layout.tp, layout.pp, generation, tuple(headers)))
    return _publish(msgspec.structs.replace(manifest, sets=sets), folder)


def _gather(pieces: Iterable[WeightSlice]) -> dict[str, Runs]:
    """For each tensor and axis, the indices that any of its pieces has."""
    cuts = defaultdict(list)
    for piece in pieces:
        cuts[piece.name].append(map(hull, piece.cut))
    return {name: tuple(map(_merge, zip(*found, strict=True))) for name, found in cuts.items()}


def _merge(ranges: Iterable[range]) -> tuple[range, ...]:
    runs: list[range] = []
    for run in sorted(ranges, key=lambda run: run.start):
        if runs and run.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, run.stop))
        else:
            runs.append(run)
    return tuple(runs)


def _write_shard(
    file: Path, held: dict[str, Runs], checkpoint: Checkpoint, fingerprint: str, place: RankInfo
) -> str:
    """Gives the header's digest. The safetensors library would want every tensor in memory."""
    # The format allows no padding between tensors, so wide elements go first to stay aligned.
    names = sorted(held, key=lambda name: -ITEM_BYTES[checkpoint[name].dtype])
    header: dict[str, object] = {"__metadata__": label(fingerprint, place)}
    stop = 0
    for name in names:
        dtype, shape = checkpoint[name].dtype, [sum(map(len, axis)) for axis in held[name]]
        start, stop = stop, stop + math.prod(shape) * ITEM_BYTES[dtype]
        tensor = {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
        header[key_of(name, held[name])] = tensor
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = (chunk for name in names for chunk in _chunks(checkpoint[name], held[name]))
    chunks = itertools.chain([len(text).to_bytes(8, "little"), text], data)
    _replace(file, file.with_name(file.name + TEMPORARY), chunks)
    return hashlib.sha256(text).hexdigest()


def _chunks(entry: CheckpointTensor, runs: Runs) -> Iterator[bytes]:
    """The held part of a tensor, in order. A chunk is at least one index of the first axis."""
    first, *others = runs or ((range(1),),)
    stride = math.prod(entry.shape[1:]) * ITEM_BYTES[entry.dtype]
    step = max(1, _CHUNK_BYTES // stride)
    for run in first:
        for start in run[::step]:
            count = min(step, run.stop - start)
            (data,) = entry.read([start * stride], count * stride)
            rows = np.frombuffer(data, np.uint8).reshape(count, *entry.shape[1:], -1)
            for axis, kept in enumerate(others, 1):
                parts = [rows[(slice(None),) * axis + (slice(r.start, r.stop),)] for r in kept]
                rows = np.concatenate(parts, axis) if len(parts) > 1 else parts[0]
            yield rows.tobytes()


def _publish(manifest: ShardManifest, folder: Path) -> ShardManifest:
    # The standard encoder, because some configs hold Infinity.
    text = json.dumps(msgspec.to_builtins(manifest))
    _replace(folder / MANIFEST, folder / _SCRATCH, [text.encode()])
    return manifest


def _prune(folder: Path) -> None:
    """Go by the manifest on disk, which is the truth even if publishing was interrupted."""
    _sync(folder)
    listed = {name for shards in read_manifest(folder).sets for name in shards.files()}
    for file in list(folder.iterdir()):
        name = parse_file_name(file.name)
        if file.name == _SCRATCH or (name and name.kind == "weights" and name not in listed):
            file.unlink()


def _replace(file: Path, temporary: Path, chunks: Iterable[bytes]) -> None:
    with temporary.open("wb") as stream:
        stream.writelines(chunks)
        stream.flush()
        os.fsync(stream.fileno())
    temporary.replace(file)
    _sync(file.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern)})


def _is_small(file: Path) -> bool:
    return any(file.match(pattern) for pattern in SMALL_FILES)

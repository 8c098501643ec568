"""Write pre-split weights. Bytes are copied unchanged, a few rows at a time, without torch.

Even if the writer is killed, the manifest lists only complete shard sets. It is replaced last, a
new set has new file names, and no file that it lists is ever pruned.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from ...core.errors import ConfigError
from ...core.file_digests import changed_since_start
from ...core.names import TEMPORARY, FileName, parse_file_name, weights_owner
from ...core.parallel import ParallelConfig, RankInfo
from ...core.safetensors_io import TensorInfo, encode_header, sync_folder, write_atomically
from ..spec.parallel import check_parallel_config, rank_spec, weights_layout
from ..spec.weight_map import WeightSlice, iter_weight_slices
from .attached import AttachedDrafter, borrowed_embedding, check_attached, drafter_layout
from .checkpoint import (
    ITEM_BYTES,
    Checkpoint,
    CheckpointTensor,
    digest_header,
    read_checkpoint,
)
from .identity import check_weight_files, digest_weight_files
from .quant_layout import bounding_range
from .shards import (
    DRAFTER_MANIFEST_VERSION,
    DRAFTER_PREFIX,
    FORMAT,
    MANIFEST_FILE,
    MANIFEST_VERSION,
    TOWER_FILE,
    DrafterCopy,
    HeldRanges,
    ShardManifest,
    ShardSet,
    TowerCopy,
    format_key,
    open_shard,
    read_manifest,
    shard_metadata,
)
from .source import SMALL_FILES, ModelSource
from .vision import TOWER_TENSOR, VisionSource

_CHUNK_BYTES = 16 << 20
_SCRATCH_FILE = f"{FORMAT}{TEMPORARY}"  # the temporary name of the manifest and the small files
_MODEL_FILES = (*SMALL_FILES, "*.safetensors*", "*.bin", "*.pt", "*.pth", "*.gguf")


def write_shards(
    source: ModelSource,
    parallel_configs: Iterable[ParallelConfig],
    folder: Path,
    on_written: Callable[[Path], None] = lambda file: None,
    drafter: AttachedDrafter | None = None,
) -> None:
    """Add or replace the shards of some layouts. `on_written` is called with each finished shard.

    The shards of each layout's last stage also get their slices of `drafter`.

    The caller acts as DP rank 0 of every role. Serving ranks neither write nor prune.
    """
    if source.sharded:
        raise ConfigError(f"{source.name}: is already split; give the original model")
    if source.weights == "random":
        raise ConfigError("weights: random weights need no shards; each rank computes its own")
    layouts = []
    for parallel in parallel_configs:
        check_parallel_config(source.spec, parallel)
        if drafter:
            check_attached(drafter, source, parallel)
        layouts.append(weights_layout(source.spec, parallel))
    checkpoint = read_checkpoint(source.folder)
    check_weight_files(source.folder, checkpoint, source.weight_digests)
    drafter_tensors = _locate_drafter(source, drafter) if drafter else {}
    try:
        with _lock_folder(folder):
            manifest = _claim_folder(folder, source, checkpoint)
            try:
                _prune(folder)
                if drafter:
                    manifest = _add_drafter(folder, manifest, drafter, drafter_tensors)
                _copy_small_files(source, folder)
                manifest = _add_tower(folder, manifest, source)
                for parallel in dict.fromkeys(layouts):
                    manifest = _add_shard_set(
                        folder,
                        manifest,
                        source=source,
                        drafter=drafter,
                        checkpoint={**checkpoint, **drafter_tensors},
                        parallel=parallel,
                        on_written=on_written,
                    )
            finally:
                _prune(folder)
    except OSError as error:
        raise ConfigError(f"{error.filename or folder}: {error.strerror}") from None


@contextmanager
def _lock_folder(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other writers on this host out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    sync_folder(folder.resolve().parent)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"{folder}: another `kvspan shard` is writing to it") from None
        yield
    finally:
        os.close(descriptor)


def _claim_folder(folder: Path, source: ModelSource, checkpoint: Checkpoint) -> ShardManifest:
    """Check that a folder holds no other model, and return its manifest.

    A new folder first gets a manifest with no sets, so that a retry recognises its own files.
    """
    has_manifest = (folder / MANIFEST_FILE).exists()
    for file in _find_files(folder, _MODEL_FILES):
        name = parse_file_name(file.name)
        is_snapshot = name is not None and name.kind == "cache"
        is_ours = has_manifest and (
            name is not None or file.name == TOWER_FILE or _is_small_file(file)
        )
        if not is_snapshot and not is_ours:
            raise ConfigError(f"{folder}: already holds a model's {file.name}; use another folder")
    if has_manifest:
        manifest = read_manifest(folder)
        if manifest.fingerprint == source.fingerprint and not manifest.digest:
            return _upgrade_manifest(folder, manifest, source, checkpoint)
        if manifest.digest != source.digest:
            raise ConfigError(f"{folder}: holds shards of another model; use another folder")
        return manifest
    manifest = ShardManifest(
        format=FORMAT,
        version=MANIFEST_VERSION,
        fingerprint=source.fingerprint,
        tied=source.spec.head == source.spec.embedding,
        sets=(),
        settings=source.raw_config,
        tensors={name: (form.dtype, form.shape) for name, form in sorted(checkpoint.items())},
        digest=source.digest,
    )
    _write_manifest(folder, manifest)
    return manifest


def _upgrade_manifest(
    folder: Path, manifest: ShardManifest, source: ModelSource, checkpoint: Checkpoint
) -> ShardManifest:
    """Add the digests to a manifest of version 1, once its shards prove to be of this model."""
    sets = []
    for shards in manifest.sets:
        digests = []
        parallel = ParallelConfig(len(source.spec.layers), tp=shards.tp, pp=shards.pp)
        for rank_info in parallel.rank_infos():
            shard = open_shard(folder, manifest, rank_info)
            for name, (stored, held) in shard.tensors.items():
                if not _has_bytes(stored, _read_chunks(checkpoint[name], held)):
                    raise ConfigError(
                        f"{folder}: holds shards of another model, whose {name} differs; "
                        "use another folder"
                    )
            digests += digest_weight_files(stored for stored, _ in shard.tensors.values()).values()
        sets.append(msgspec.structs.replace(shards, digests=tuple(digests)))
    manifest = msgspec.structs.replace(
        manifest, version=MANIFEST_VERSION, sets=tuple(sets), digest=source.digest
    )
    _write_manifest(folder, manifest)
    return manifest


def _has_bytes(tensor: CheckpointTensor, chunks: Iterable[bytes]) -> bool:
    offset = 0
    for chunk in chunks:
        if list(tensor.read([offset], len(chunk))) != [chunk]:
            return False
        offset += len(chunk)
    return True


def _copy_small_files(source: ModelSource, folder: Path) -> None:
    for name, digest in source.small_files.digests.items():
        data = (source.folder / name).read_bytes()
        if hashlib.sha256(data).hexdigest() != digest:
            raise changed_since_start(source.folder / name)
        write_atomically(folder / name, folder / _SCRATCH_FILE, [data])


def _add_tower(folder: Path, manifest: ShardManifest, source: ModelSource) -> ShardManifest:
    """Copy the vision tower, if the model has one, then write and return a manifest that has it."""
    vision = source.vision
    if not isinstance(vision, VisionSource):
        return manifest
    if manifest.tower and manifest.tower.digest != vision.digest:
        raise ConfigError(
            f"{folder}: holds another vision tower or image processor; use another folder"
        )
    tower = read_checkpoint(source.folder, TOWER_TENSOR)
    check_weight_files(source.folder, tower, vision.weight_digests)
    whole = {name: tuple((range(size),) for size in form.shape) for name, form in tower.items()}
    _, file_digest = _write_shard(folder / TOWER_FILE, whole, tower, {}, lambda name, _: name)
    copy = TowerCopy(vision.digest, file_digest, vision.num_parameters, vision.settings)
    manifest = msgspec.structs.replace(manifest, tower=copy)
    _write_manifest(folder, manifest)
    return manifest


def _locate_drafter(source: ModelSource, drafter: AttachedDrafter) -> Checkpoint:
    """Locate a drafter's tensors, by the names that they have in a shard."""
    weights = drafter.weights
    checkpoint = weights.locate(source)
    check_weight_files(weights.folder or source.folder, checkpoint, weights.weight_digests)
    return {DRAFTER_PREFIX + name: tensor for name, tensor in checkpoint.items()}


def _add_drafter(
    folder: Path, manifest: ShardManifest, drafter: AttachedDrafter, tensors: Checkpoint
) -> ShardManifest:
    """Return a manifest that describes the drafter, without writing it yet."""
    weights = drafter.weights
    if manifest.drafter and not weights.is_copied_as(manifest.drafter):
        raise ConfigError(f"{folder}: holds shards of another drafter; use another folder")
    copy = DrafterCopy(
        method=weights.method,
        fingerprint=weights.fingerprint,
        digests=tuple(sorted(weights.weight_digests)),
        settings=weights.raw_config,
        tensors={
            name.removeprefix(DRAFTER_PREFIX): (form.dtype, form.shape)
            for name, form in sorted(tensors.items())
        },
    )
    return msgspec.structs.replace(manifest, version=DRAFTER_MANIFEST_VERSION, drafter=copy)


def _iter_stored_slices(
    manifest: ShardManifest,
    source: ModelSource,
    drafter: AttachedDrafter | None,
    rank_info: RankInfo,
) -> Iterator[WeightSlice]:
    """Yield all that a rank reads, with codes and scales in place of quantised matrices."""
    parts = list(iter_weight_slices(rank_spec(source.spec, rank_info)))
    if drafter and manifest.drafter and rank_info.stage == rank_info.parallel.pp - 1:
        parts += borrowed_embedding(source, rank_info).parts
        catalogue = drafter.weights.catalogue(source, manifest.drafter)
        drafter_rank = drafter_layout(drafter, rank_info.parallel).rank_info(rank_info.tp_rank)
        for part in iter_weight_slices(drafter.share(drafter_rank)):
            for stored in catalogue.stored_slices(part):
                yield replace(stored, name=DRAFTER_PREFIX + stored.name)
    catalogue = manifest.catalogue(source.name)
    for part in parts:
        yield from catalogue.stored_slices(part)


def _add_shard_set(
    folder: Path,
    manifest: ShardManifest,
    *,
    source: ModelSource,
    drafter: AttachedDrafter | None,
    checkpoint: Checkpoint,
    parallel: ParallelConfig,
    on_written: Callable[[Path], None],
) -> ShardManifest:
    """Write every rank's shard of one layout, then write and return a manifest that lists them."""
    generation = 1 + max((shards.generation for shards in manifest.sets), default=0)
    headers = []
    digests = []
    for rank_info in parallel.rank_infos():
        file = folder / str(FileName(weights_owner(rank_info), generation))
        held = _collect_ranges(_iter_stored_slices(manifest, source, drafter, rank_info))
        metadata = shard_metadata(source.fingerprint, rank_info)
        header_digest, file_digest = _write_shard(file, held, checkpoint, metadata)
        headers.append(header_digest)
        digests.append(file_digest)
        on_written(file)
    other_sets = [shards for shards in manifest.sets if not shards.is_for(parallel)]
    new_set = ShardSet(
        tp=parallel.tp,
        pp=parallel.pp,
        generation=generation,
        headers=tuple(headers),
        digests=tuple(digests),
        expert_parallel=parallel.expert_parallel,
        has_drafter=drafter is not None,
    )
    manifest = msgspec.structs.replace(manifest, sets=(*other_sets, new_set))
    _write_manifest(folder, manifest)
    return manifest


def _collect_ranges(parts: Iterable[WeightSlice]) -> dict[str, HeldRanges]:
    """For each tensor, find the ranges of each axis that cover all of its slices."""
    bounds_by_name = defaultdict(list)
    for part in parts:
        bounds_by_name[part.name].append([bounding_range(indices) for indices in part.selection])
    held = {}
    for name, bounds in bounds_by_name.items():
        bounds_by_axis = zip(*bounds, strict=True)
        held[name] = tuple(_merge_ranges(ranges) for ranges in bounds_by_axis)
    return held


def _merge_ranges(ranges: Iterable[range]) -> tuple[range, ...]:
    merged: list[range] = []
    for run in sorted(ranges, key=lambda run: run.start):
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
        else:
            merged.append(run)
    return tuple(merged)


def _write_shard(
    file: Path,
    held: dict[str, HeldRanges],
    checkpoint: Checkpoint,
    metadata: dict[str, str],
    name_tensor: Callable[[str, HeldRanges], str] = format_key,
) -> tuple[str, str]:
    """Write one shard, and return the digests of its header and of the whole file."""
    # The format allows no padding between tensors, so wide dtypes go first to stay aligned.
    names = sorted(held, key=lambda name: -ITEM_BYTES[checkpoint[name].dtype])
    tensors = {}
    for name in names:
        dtype = checkpoint[name].dtype
        shape = tuple(sum(map(len, ranges)) for ranges in held[name])
        num_bytes = math.prod(shape) * ITEM_BYTES[dtype]
        tensors[name_tensor(name, held[name])] = TensorInfo(dtype, shape, num_bytes)
    header = encode_header(metadata, tensors)
    digest = hashlib.sha256(header)

    def chunks() -> Iterator[bytes]:
        yield header
        for name in names:
            for chunk in _read_chunks(checkpoint[name], held[name]):
                digest.update(chunk)
                yield chunk

    write_atomically(file, file.with_name(file.name + TEMPORARY), chunks())
    return digest_header(header), digest.hexdigest()


def _read_chunks(tensor: CheckpointTensor, held: HeldRanges) -> Iterator[bytes]:
    """Yield the held part of a tensor, in order. A chunk is at least one row of axis 0."""
    row_ranges = held[0] if held else (range(1),)  # a scalar is read as one row
    row_bytes = math.prod(tensor.shape[1:]) * ITEM_BYTES[tensor.dtype]
    rows_per_chunk = max(1, _CHUNK_BYTES // row_bytes)
    for row_range in row_ranges:
        for start in row_range[::rows_per_chunk]:
            num_rows = min(rows_per_chunk, row_range.stop - start)
            (data,) = tensor.read([start * row_bytes], num_rows * row_bytes)
            rows = np.frombuffer(data, np.uint8).reshape(num_rows, *tensor.shape[1:], -1)
            for axis, ranges in enumerate(held[1:], start=1):
                earlier_axes = (slice(None),) * axis
                pieces = [rows[(*earlier_axes, slice(run.start, run.stop))] for run in ranges]
                rows = np.concatenate(pieces, axis) if len(pieces) > 1 else pieces[0]
            yield rows.tobytes()


def _write_manifest(folder: Path, manifest: ShardManifest) -> None:
    # Some configs hold Infinity, which the standard library's encoder keeps and msgspec's does not.
    text = json.dumps(msgspec.to_builtins(manifest))
    write_atomically(folder / MANIFEST_FILE, folder / _SCRATCH_FILE, [text.encode()])


def _prune(folder: Path) -> None:
    """Delete the scratch file and the shards that the manifest does not list.

    The manifest is read from disk, which is right even if an update of it was interrupted.
    """
    sync_folder(folder)
    listed = {name for shards in read_manifest(folder).sets for name in shards.file_names()}
    for file in list(folder.iterdir()):
        name = parse_file_name(file.name)
        is_stale_shard = name is not None and name.kind == "weights" and name not in listed
        if is_stale_shard or file.name in (_SCRATCH_FILE, TOWER_FILE + TEMPORARY):
            file.unlink()


def _find_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern)})


def _is_small_file(file: Path) -> bool:
    return any(file.match(pattern) for pattern in SMALL_FILES)

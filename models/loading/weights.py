"""Load weights into a back end, one tensor at a time."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...core.errors import ConfigError
from ...core.file_digests import FileStamp, changed_since_start, open_unchanged
from ...core.parallel import RankInfo
from ...kernels.interface import Ops, PackedWeight, WeightStack
from ...kernels.quantised import Quantised
from ..spec.parallel import weights_layout
from ..spec.weight_map import Linear, Selection, WeightSlice
from .checkpoint import FLOAT_DTYPES, CheckpointTensor, read_checkpoint, read_header
from .drafter_weights import DrafterWeights
from .identity import check_weight_files, digest_weight_files
from .quant_config import read_quant_formats
from .quant_layout import TensorCatalogue
from .quant_read import read_quantised
from .random_weights import RandomReader
from .shards import (
    DRAFTER_PREFIX,
    MANIFEST_FILE,
    TOWER_FILE,
    ShardManifest,
    WeightShard,
    open_shard,
    read_manifest,
)
from .source import ModelSource
from .vision import TOWER_TENSOR, VisionSource

_CPU = torch.device("cpu")
_MIN_MAPPED_BYTES = 64 << 10
_MAPPED_DTYPES = FLOAT_DTYPES | {"I32": "int32"}
_EMBEDDING = "embed_tokens.weight"

# A reader returns the values of a slice. Unquantised values may be a lazy view of their file.
WeightReader = Callable[[WeightSlice], Tensor | Quantised]


def rank_reader(
    source: ModelSource, rank_info: RankInfo, device: torch.device = _CPU
) -> WeightReader:
    """Make one rank's reader. If the model is sharded, it opens only that rank's weight file.

    It refuses any file but those that `source` was opened with. Random weights are computed on
    `device`.
    """
    if source.weights == "random":
        return RandomReader(source.fingerprint, source.raw_config, device)
    if source.sharded:
        manifest, shard = _open_own_shard(source, rank_info)
        return _FileReader(manifest.catalogue(source.name), shard.locate)
    checkpoint = read_checkpoint(source.folder)
    catalogue = TensorCatalogue(checkpoint, read_quant_formats(source.raw_config, source.name))
    check_weight_files(source.folder, checkpoint, source.weight_digests)
    return _FileReader(catalogue, lambda part: (checkpoint[part.name], part.selection))


def drafter_reader(
    drafter: DrafterWeights, source: ModelSource, rank_info: RankInfo, device: torch.device = _CPU
) -> WeightReader:
    """Make a reader of an MTP head or a DFlash draft. `rank_info` is in the target's layout."""
    if source.weights == "random":
        return RandomReader(source.fingerprint, drafter.raw_config or source.raw_config, device)
    if source.sharded and not drafter.folder:
        manifest, shard = _open_own_shard(source, rank_info)
        if not (manifest.drafter and drafter.is_copied_as(manifest.drafter)):
            raise ConfigError(f"{source.folder}: its shards do not carry the deployment's drafter")
        return _FileReader(
            drafter.catalogue(source, manifest.drafter),
            lambda part: shard.locate(replace(part, name=DRAFTER_PREFIX + part.name)),
        )
    checkpoint = drafter.locate(source)
    check_weight_files(drafter.folder or source.folder, checkpoint, drafter.weight_digests)
    catalogue = drafter.catalogue(source, checkpoint)
    return _FileReader(catalogue, lambda part: (checkpoint[part.name], part.selection))


def read_tower(source: ModelSource, vision: VisionSource, ops: Ops) -> Iterator[tuple[str, Tensor]]:
    """Yield the vision tower's tensors, on a back end's device and in its activations' dtype."""
    if source.sharded:
        tower = read_header(source.folder / TOWER_FILE).tensors
    else:
        tower = read_checkpoint(source.folder, TOWER_TENSOR)
    check_weight_files(source.folder, tower, vision.weight_digests)
    for name, tensor in tower.items():
        with open_unchanged(tensor.file, tensor.stamp):
            values = _map_tensor(tensor).to(ops.device, ops.dtype, copy=True)
        yield name, values.to(ops.activation_dtype)


def _open_own_shard(source: ModelSource, rank_info: RankInfo) -> tuple[ShardManifest, WeightShard]:
    manifest = read_manifest(source.folder)
    if manifest.fingerprint != source.fingerprint:
        raise ConfigError(f"{source.folder}: holds shards of another model than {source.name}")
    layout = weights_layout(source.spec, rank_info.parallel)
    shard = open_shard(source.folder, manifest, layout.rank_info(rank_info.rank))
    (digest,) = digest_weight_files(tensor for tensor, _ in shard.tensors.values()).values()
    if shard.listed_digest not in (None, digest):
        raise ConfigError(f"{shard.file}: damaged, or not the file that {MANIFEST_FILE} lists")
    if manifest.digest != source.digest and digest not in source.weight_digests:
        raise changed_since_start(shard.file)
    return manifest, shard


def read_meta(part: WeightSlice) -> Tensor:
    """Return a meta tensor of a slice's shape. This reader is for building without weights."""
    view = _select(torch.empty(part.shape, device="meta"), part.selection)
    return view.T if part.transposed else view


class WeightLoader:
    """Reads the weights that descriptions refer to, and packs them for a back end."""

    def __init__(self, read: WeightReader, ops: Ops) -> None:
        self._read = read
        self._ops = ops

    def linear(self, linear: Linear) -> PackedWeight:
        """Load a linear layer. Every matrix of a model reaches its back end through here."""
        parts = [self._read_matrix(part) for part in linear.parts]
        bias = self._read_bias(linear, parts)
        plain_parts = [part for part in parts if isinstance(part, Tensor)]
        if len(plain_parts) == len(parts):
            packed = self._ops.pack(_concat_copy(plain_parts), bias)
        else:
            copies = [_concat_copy([part]) if isinstance(part, Tensor) else part for part in parts]
            packed = self._ops.pack_quantised(copies, bias)
        self._confirm_reads()
        return packed

    def stack(self, linears: Iterable[Linear]) -> WeightStack:
        """Load layers of equal shape, such as experts, for `Ops.grouped_matmul`."""
        load_once = functools.cache(self.linear)
        return self._ops.stack([load_once(linear) for linear in linears])

    def floats(self, part: WeightSlice) -> Tensor:
        """Load a small tensor that ops read without packing, as float32 on the device."""
        values = _concat_copy([self._read_dequantised(part)])
        self._confirm_reads()
        return values.to(self._ops.device, torch.float32)

    def _confirm_reads(self) -> None:
        if isinstance(self._read, _FileReader):
            self._read.confirm()

    def _read_matrix(self, part: WeightSlice) -> Tensor | Quantised:
        if part.name == _EMBEDDING:  # `Ops.embed` accepts no quantised weight
            return self._read_dequantised(part)
        return self._read(part)

    def _read_bias(self, linear: Linear, parts: list[Tensor | Quantised]) -> Tensor | None:
        """Concatenate the biases of a layer's parts, with zeros for the parts that have none."""
        if not any(linear.biases):
            return None
        biases = [self._read_dequantised(bias) if bias else None for bias in linear.biases]
        template = next(bias for bias in biases if bias is not None)
        filled = [
            template.new_zeros(part.shape[0]) if bias is None else bias
            for bias, part in zip(biases, parts, strict=True)
        ]
        return _concat_copy(filled)

    def _read_dequantised(self, part: WeightSlice) -> Tensor:
        values = self._read(part)
        return values.dequantise() if isinstance(values, Quantised) else values


class _FileReader:
    """A reader of weight files. `locate` finds the tensor on disk that holds a slice."""

    def __init__(
        self,
        catalogue: TensorCatalogue,
        locate: Callable[[WeightSlice], tuple[CheckpointTensor, Selection]],
    ) -> None:
        self._catalogue = catalogue
        self._locate = locate
        self._unconfirmed: dict[Path, FileStamp] = {}

    def __call__(self, part: WeightSlice) -> Tensor | Quantised:
        layout = self._catalogue.find_layout(part)
        if layout:
            return read_quantised(part, layout, self._view)
        return self._view(part).T if part.transposed else self._view(part)

    def confirm(self) -> None:
        """Raise a ConfigError if a file was written to while its views were being copied."""
        while self._unconfirmed:
            with open_unchanged(*self._unconfirmed.popitem()):
                pass

    def _view(self, part: WeightSlice) -> Tensor:
        tensor, selection = self._locate(part)
        self._unconfirmed[tensor.file] = tensor.stamp
        return _select(_map_tensor(tensor), selection)


def _map_tensor(tensor: CheckpointTensor) -> Tensor:
    """Memory-map one tensor. Only touched pages are read, and the last view's end unmaps it."""
    padding = tensor.start % mmap.ALLOCATIONGRANULARITY
    with open_unchanged(tensor.file, tensor.stamp) as stream:
        mapping = mmap.mmap(
            stream.fileno(),
            length=padding + tensor.num_bytes,
            access=mmap.ACCESS_COPY,
            offset=tensor.start - padding,
        )
    dtype = getattr(torch, _MAPPED_DTYPES.get(tensor.dtype, "uint8"))  # 8-bit floats stay raw bytes
    return torch.frombuffer(mapping, dtype=dtype, offset=padding).view(tensor.shape)


def _select(tensor: Tensor, selection: Selection) -> Tensor:
    key = tuple(
        indices if isinstance(indices, int) else slice(indices.start, indices.stop, indices.step)
        for indices in selection
    )
    return tensor[key]


def _concat_copy(views: list[Tensor]) -> Tensor:
    """Concatenate views into a new contiguous tensor, so that no back end keeps a file mapped.

    A large copy gets its own anonymous mapping. On the heap, freed copies are stuck between small
    long-lived tensors: they left 100 MiB resident after loading 257 MiB of weights.
    """
    dtype = functools.reduce(torch.promote_types, (view.dtype for view in views))
    num_bytes = sum(view.numel() for view in views) * dtype.itemsize
    if not views[0].is_cpu or num_bytes < _MIN_MAPPED_BYTES:
        return torch.cat(views).contiguous()
    memory = torch.frombuffer(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE), dtype=dtype)
    return torch.cat(views, out=memory.view(-1, *views[0].shape[1:]))

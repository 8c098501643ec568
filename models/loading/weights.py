"""Bring stored tensors to a back end, one at a time."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from ...core.errors import ConfigError
from ...core.parallel import RankInfo
from ...kernels.interface import Ops, PackedWeight, WeightStack
from ...kernels.quantised import Quantised
from ..spec.weight_map import Linear, WeightSlice
from .checkpoint import DTYPES, Checkpoint, CheckpointTensor, Cut, read_checkpoint, read_settings
from .quant_config import read_formats
from .quant_layout import Catalogue
from .quant_read import read_quantised
from .shards import open_shard, read_manifest
from .source import ModelSource

_LARGE_BYTES = 64 << 10
_EMBEDDING = "embed_tokens.weight"

# Gives a part of a stored tensor. A plain one may be a view of its file that is not read yet.
Reader = Callable[[WeightSlice], Tensor | Quantised]


def rank_reader(source: ModelSource, place: RankInfo) -> Reader:
    """From shards, a rank opens no weight file but its own."""
    if not source.sharded:
        return file_reader(source.folder)
    manifest = read_manifest(source.folder)
    if manifest.fingerprint != source.fingerprint:
        raise ConfigError(f"{source.folder}: holds shards of another model than {source.name}")
    shard = open_shard(source.folder, manifest, place)
    return _reader(manifest.catalogue(source.name), shard.locate)


def file_reader(folder: Path) -> Reader:
    checkpoint = read_checkpoint(folder)
    catalogue = Catalogue(checkpoint, read_formats(read_settings(folder), str(folder)))
    return checkpoint_reader(catalogue, checkpoint)


def checkpoint_reader(catalogue: Catalogue, checkpoint: Checkpoint) -> Reader:
    return _reader(catalogue, lambda piece: (checkpoint[piece.name], piece.cut))


def shape_reader(part: WeightSlice) -> Tensor:
    """No files and no values, for a back end on the meta device."""
    view = _cut(torch.empty(part.shape, device="meta"), part.cut)
    return view.T if part.transposed else view


class Weights:
    def __init__(self, read: Reader, ops: Ops) -> None:
        self._read, self._ops = read, ops

    def linear(self, linear: Linear) -> PackedWeight:
        """Every matrix of a model reaches its back end through here."""
        # `embed` takes no quantised weight.
        parts = [self._plain(p) if p.name == _EMBEDDING else self._read(p) for p in linear.parts]
        bias = None
        if any(linear.biases):
            biases = [b and self._plain(b) for b in linear.biases]
            like = next(b for b in biases if b is not None)
            pairs = zip(biases, parts, strict=True)
            bias = _joined([like.new_zeros(part.shape[0]) if b is None else b for b, part in pairs])
        plain = [part for part in parts if isinstance(part, Tensor)]
        if len(plain) == len(parts):
            return self._ops.pack(_joined(plain), bias)
        copies = [_joined([part]) if isinstance(part, Tensor) else part for part in parts]
        return self._ops.pack_quantised(copies, bias)

    def stack(self, linears: Iterable[Linear]) -> WeightStack:
        return self._ops.stack([self.linear(linear) for linear in linears])

    def floats(self, tensor: WeightSlice) -> Tensor:
        """A small tensor that ops read as it is: float32, on the device."""
        return _joined([self._plain(tensor)]).to(self._ops.device, torch.float32)

    def _plain(self, part: WeightSlice) -> Tensor:
        values = self._read(part)
        return values.dequantise() if isinstance(values, Quantised) else values


def _reader(
    catalogue: Catalogue, locate: Callable[[WeightSlice], tuple[CheckpointTensor, Cut]]
) -> Reader:
    def view(piece: WeightSlice) -> Tensor:
        entry, cut = locate(piece)
        return _cut(_mapped(entry), cut)

    def read(part: WeightSlice) -> Tensor | Quantised:
        if encoding := catalogue.encoding(part):
            return read_quantised(part, encoding, view)
        return view(part).T if part.transposed else view(part)

    return read


def _mapped(entry: CheckpointTensor) -> Tensor:
    """Map a tensor by itself. The mapping ends with its last view; only touched pages are read."""
    lead = entry.start % mmap.ALLOCATIONGRANULARITY
    with entry.file.open("rb") as stream:
        mapping = mmap.mmap(
            stream.fileno(), lead + entry.size, access=mmap.ACCESS_COPY, offset=entry.start - lead
        )
    dtype = getattr(torch, DTYPES.get(entry.dtype, "uint8"))  # 8-bit floats go as their bits
    return torch.frombuffer(mapping, dtype=dtype, offset=lead).view(entry.shape)


def _cut(whole: Tensor, cut: Cut) -> Tensor:
    return whole[tuple(c if isinstance(c, int) else slice(c.start, c.stop, c.step) for c in cut)]


def _joined(views: list[Tensor]) -> Tensor:
    """Always a dense copy, so that no back end can keep a file mapped.

    A large one gets a mapping of its own. Freed on the heap, between small tensors that last, such
    copies left 100 MiB resident after 257 MiB of weights.
    """
    dtype = functools.reduce(torch.promote_types, (view.dtype for view in views))
    size = sum(view.numel() for view in views) * dtype.itemsize
    if views[0].is_meta or size < _LARGE_BYTES:
        return torch.cat(views).contiguous()
    memory = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=dtype)
    return torch.cat(views, out=memory.view(-1, *views[0].shape[1:]))

"""Bring stored tensors to a back end, one at a time."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.interface import Ops, Stack, Weight
from .checkpoint import DTYPES, read_checkpoint
from .stored import Linear, Stored

_LARGE_BYTES = 64 << 10

# Gives a whole stored tensor, without reading it yet.
Reader = Callable[[Stored], Tensor]


def file_reader(folder: Path) -> Reader:
    """Map each tensor by itself. A mapping ends with its last view; only touched pages are read."""
    checkpoint = read_checkpoint(folder)

    def read(tensor: Stored) -> Tensor:
        entry = checkpoint[tensor.name]
        lead = entry.start % mmap.ALLOCATIONGRANULARITY
        with entry.file.open("rb") as stream:
            mapping = mmap.mmap(
                stream.fileno(),
                lead + entry.size,
                access=mmap.ACCESS_COPY,
                offset=entry.start - lead,
            )
        dtype = getattr(torch, DTYPES[entry.dtype])
        return torch.frombuffer(mapping, dtype=dtype, offset=lead).view(entry.shape)

    return read


def shape_reader(tensor: Stored) -> Tensor:
    """No files and no values, for a back end on the meta device."""
    return torch.empty(tensor.shape, device="meta")


class Weights:
    def __init__(self, read: Reader, ops: Ops) -> None:
        self._read, self._ops = read, ops

    def linear(self, linear: Linear) -> Weight:
        """Every matrix of a model reaches its back end through here."""
        parts, bias = [self._view(part) for part in linear.parts], None
        if any(linear.biases):
            pairs = zip(linear.biases, parts, strict=True)
            bias = _joined([self._view(b) if b else part.new_zeros(len(part)) for b, part in pairs])
        return self._ops.pack(_joined(parts), bias)

    def stack(self, linears: Iterable[Linear]) -> Stack:
        return self._ops.stack([self.linear(linear) for linear in linears])

    def floats(self, tensor: Stored) -> Tensor:
        """A small tensor that ops read as it is: float32, on the device."""
        return _joined([self._view(tensor)]).to(self._ops.device, torch.float32)

    def _view(self, part: Stored) -> Tensor:
        cut = tuple(c if isinstance(c, int) else slice(c.start, c.stop, c.step) for c in part.cut)
        view = self._read(part)[cut]
        return view.T if part.transposed else view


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

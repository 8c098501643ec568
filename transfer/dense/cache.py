"""A dense span whose tensors are in this process."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..span.dense import EntrySlice
from ..span.manifest import SpanEntry, SpanError


@dataclass
class DenseCache:
    """A prompt's cache as one tensor for each entry. The tensors may be on any device."""

    entries: list[SpanEntry] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    compute_seconds: float = 0.0
    cached_tokens: int = 0  # that did not have to be computed
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add(
        self, layer: int, name: str, row_axes: Sequence[str], tensor: Tensor, first_row: int
    ) -> None:
        """Add a tensor whose axes are heads, tokens and then `row_axes`."""
        entry = SpanEntry(
            layer=layer,
            name=name,
            axes=("head", "token", *row_axes),
            shape=tuple(tensor.shape),
            dtype=str(tensor.dtype).removeprefix("torch."),
            first_row=first_row,
        )
        self.entries.append(entry)
        self.tensors.append(tensor.detach())

    def num_bytes(self, slices: Sequence[EntrySlice]) -> int:
        """Return the size of some slices, or raise SpanError if one lies outside the span."""
        total = 0
        for entry, start, stop in slices:
            if not (0 <= entry < len(self.entries) and 0 <= start < stop):
                raise SpanError(f"the span has no rows [{start}, {stop}) in an entry {entry}")
            tensor = self.tensors[entry]
            if stop > tensor.shape[1]:
                raise SpanError(f"entry {entry} has {tensor.shape[1]} rows, not {stop}")
            total += tensor.nbytes // tensor.shape[1] * (stop - start)
        return total

    def copy_into(self, out: Tensor, slices: Sequence[EntrySlice]) -> None:
        """Write slices one after another to the start of the bytes `out`."""
        offset = 0
        with self._lock:
            for entry, start, stop in slices:
                values = self.tensors[entry][:, start:stop]
                target = out[offset : offset + values.nbytes]
                target.view(values.dtype).view(values.shape).copy_(values)
                offset += values.nbytes

    def to_bytes(self, slices: Sequence[EntrySlice]) -> bytes:
        out = torch.empty(self.num_bytes(slices), dtype=torch.uint8)
        self.copy_into(out, slices)
        return out.numpy().tobytes()

    def copy_tensors(self) -> None:
        """Replace the tensors by copies on the host, so that their owner may overwrite them."""
        with self._lock:
            self.tensors = [tensor.to("cpu", copy=True) for tensor in self.tensors]

    def by_layer(self) -> list[dict[str, Tensor]]:
        """Return each layer's tensors by name."""
        layers: list[dict[str, Tensor]] = [{} for _ in {entry.layer for entry in self.entries}]
        for entry, tensor in zip(self.entries, self.tensors, strict=True):
            layers[entry.layer][entry.name] = tensor
        return layers

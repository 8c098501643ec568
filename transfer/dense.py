"""A span from a producer outside the cluster, given as one plain tensor of keys and values."""

from __future__ import annotations

import torch
from torch import Tensor

from ..cache.groups import Group
from ..kernels.hashing import checksums
from .arena import Buffer
from .manifest import Chunk, Manifest, SpanError
from .span import SpanLayout
from .staging import Staging

_HALVES = ("key", "value")


def check_dense(kv: Tensor, groups: tuple[Group, ...], prompt_length: int) -> None:
    """Raise a SpanError unless kv[layer, 2, head, token, dim] can be this model's cache."""
    if kv.ndim != 5 or kv.shape[1] != len(_HALVES):
        raise SpanError(f"expected [layers, 2, heads, tokens, head size], got {list(kv.shape)}")
    if kv.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise SpanError(f"every layer: dtype is {kv.dtype}, expected float32, bfloat16 or float16")
    layers, _, heads, tokens, width = kv.shape
    if not 0 < tokens <= prompt_length:
        raise SpanError(f"every layer: has {tokens} tokens, expected 1 to {prompt_length}")
    count = 1 + max(group.layers[-1] for group in groups)
    if layers != count:
        fault = "missing" if layers < count else "extra"
        raise SpanError(f"layer {min(layers, count)}: {fault}; the model has {count} layers")
    for group in groups:
        where, specs = f"layer {group.layers[0]}", group.geometry.tensors
        if tuple(spec.name for spec in specs) != _HALVES:
            raise SpanError(f"{where}: a {group.geometry.kind} cache is not keys and values")
        for spec in specs:
            if (heads, width) != (spec.heads, spec.width):
                raise SpanError(
                    f"{where} {spec.name}: {heads} heads of size {width}, "
                    f"expected {spec.heads} of size {spec.width}"
                )
        for layer in group.layers:
            if not kv[layer].to(getattr(torch, specs[0].dtype)).isfinite().all():
                raise SpanError(f"layer {layer}: not all values are finite as {specs[0].dtype}")


class DenseFeed:
    """Cuts a checked tensor into chunks, so that it enters the way that every span does."""

    peer = "dense"

    def __init__(self, kv: Tensor, layout: SpanLayout, staging: Staging, chunk_bytes: int) -> None:
        self._kv, self._layout, self._staging = kv, layout, staging
        self._manifest = layout.manifest(chunk_bytes)

    async def manifest(self) -> Manifest:
        return self._manifest

    async def available(self, chunk: int) -> None:
        """Every chunk is at hand."""

    async def fetch(self, chunk: int, buffer: Buffer, size: int) -> None:
        target = self._staging.memory[buffer.offset : buffer.offset + size]
        part = self._manifest.chunks[chunk]
        await buffer.lend(self._staging.side_lane.submit(self._write, part, target))

    async def confirm(self, chunk: int) -> None:
        """Nobody else can take the tensor away."""

    def _write(self, chunk: Chunk, target: Tensor) -> None:
        payload, sums = [], []
        salts = self._layout.salts[chunk.entries].tolist()
        for entry, salt in zip(self._layout.entries[chunk.entries], salts, strict=True):
            if (first := max(chunk.start, entry.first_row)) < chunk.stop:
                rows = self._kv[entry.layer, _HALVES.index(entry.name), :, first : chunk.stop]
                rows = rows.to(getattr(torch, entry.dtype)).contiguous()
                payload.append(rows)
                indices = torch.arange(first, chunk.stop, device=rows.device)
                sums.append(checksums(rows, salt, 0, indices))
        if payload:
            target.copy_(torch.cat([part.flatten().view(torch.uint8) for part in payload + sums]))

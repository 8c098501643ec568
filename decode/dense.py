"""A span from a producer outside the cluster, given as one plain tensor of keys and values."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from ..cache.groups import Group
from ..core.messages import Trace
from ..core.parallel import Layout
from ..engine.scheduler.request import Sequence
from ..engine.worker import Worker
from ..kernels.hashing import checksums
from ..transfer.receiver import receive
from ..transfer.span.copies import copies_of
from ..transfer.span.export_plan import Offering
from ..transfer.span.manifest import Manifest, SpanError
from ..transfer.span.span import Span
from ..transfer.span.work import Load, Parcel
from ..transfer.staging.allocator import Buffer
from ..transfer.staging.commands import Fill, Ranks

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
            if not kv[layer].isfinite().all():
                raise SpanError(f"layer {layer}: not all of its values are finite")


class DenseFeed:
    """Plays a sender of one rank, so that a checked tensor enters the way that every span does."""

    peer = "dense"

    def __init__(self, kv: Tensor, span: Span, chunk_bytes: int) -> None:
        self._kv, self._groups = kv, span.groups
        receiver, dtype = span.groups[0].layout, str(kv.dtype).removeprefix("torch.")
        dtypes = ((dtype, dtype),) * len(span.groups)
        self._offering = Offering(span, receiver, chunk_bytes, Layout(receiver.layers), dtypes)

    async def offer(self) -> tuple[Manifest, int]:
        return self._offering.manifest, 1

    async def available(self, chunk: int) -> None:
        """Every chunk is at hand."""

    async def fetch(self, chunk: int, loads: list[Load], buffer: Buffer, ranks: Ranks) -> None:
        def orders() -> list[Fill]:
            return [
                Fill(load, buffer.offset, [self._pack(parcel, load) for parcel in load.parcels])
                for load in loads
            ]

        buffer.lend(ranks.order(await asyncio.to_thread(orders)))
        await buffer.returned()

    def _pack(self, parcel: Parcel, load: Load) -> bytes:
        packed = torch.empty(parcel.size, dtype=torch.uint8)
        for copy in copies_of(parcel, load, self._groups):
            piece, indices = copy.strip.piece, torch.from_numpy(copy.rows)
            heads = slice(piece.first_head, piece.first_head + piece.heads)
            for layer, (at, sums_at, salt) in zip(copy.layers, copy.offsets[0], strict=True):
                rows = self._kv[layer, _HALVES.index(piece.name), heads][:, indices].cpu()
                sums = checksums(rows, int(salt), piece.first_head, indices)
                for start, values in ((at, rows), (sums_at, sums)):
                    packed[start : start + values.nbytes] = values.flatten().view(torch.uint8)
        return packed.numpy().tobytes()


@dataclass
class DenseOrigin:
    """A tensor that `check_dense` has passed. That it fits the tokens is only the caller's word."""

    worker: Worker
    kv: Tensor
    limit: int
    trusted: bool = False

    async def fill(self, sequence: Sequence, span: Span) -> Trace:
        arena, began = self.worker.arena, time.monotonic()
        feed = DenseFeed(self.kv, span, arena.chunk_bytes)
        sizes = await receive(feed, span, sequence.holding, arena, self.worker)
        queue, transfer = began - sequence.clock.arrived, time.monotonic() - began
        return Trace(queue, 0.0, transfer, feed.peer, sizes)

"""A span from a producer outside the cluster, given as one plain tensor of keys and values."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from ..cache.groups import KVCacheGroup
from ..core.messages import Trace
from ..core.parallel import ParallelConfig
from ..engine.scheduler.request import Request
from ..engine.worker import Worker
from ..kernels.hashing import checksums
from ..transfer.receiver import receive_span
from ..transfer.span.copies import copies_of
from ..transfer.span.export_plan import ExportPlan
from ..transfer.span.manifest import Manifest, SpanError
from ..transfer.span.span import Span
from ..transfer.span.work import RankChunk, Segment
from ..transfer.staging.allocator import StagingBuffer
from ..transfer.staging.commands import CopyIn, TransferExecutor

_HALVES = ("key", "value")


def check_dense(kv: Tensor, groups: tuple[KVCacheGroup, ...], prompt_length: int) -> None:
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
        where, specs = f"layer {group.layers[0]}", group.spec.tensors
        if tuple(spec.name for spec in specs) != _HALVES:
            raise SpanError(f"{where}: a {group.spec.kind} cache is not keys and values")
        for spec in specs:
            if (heads, width) != (spec.num_heads, spec.width):
                raise SpanError(
                    f"{where} {spec.name}: {heads} heads of size {width}, "
                    f"expected {spec.num_heads} of size {spec.width}"
                )
        for layer in group.layers:
            if not kv[layer].isfinite().all():
                raise SpanError(f"layer {layer}: not all of its values are finite")


class DenseReader:
    """Plays a sender of one rank, so that a checked tensor enters the way that every span does."""

    peer = "dense"

    def __init__(self, kv: Tensor, span: Span, chunk_bytes: int) -> None:
        self._kv, self._groups = kv, span.groups
        receiver, dtype = span.groups[0].parallel, str(kv.dtype).removeprefix("torch.")
        dtypes = ((dtype, dtype),) * len(span.groups)
        self._offering = ExportPlan(
            span, receiver, chunk_bytes, ParallelConfig(receiver.num_layers), dtypes
        )

    async def offer(self) -> tuple[Manifest, int]:
        return self._offering.manifest, 1

    async def wait_for_chunk(self, chunk: int) -> None:
        """Every chunk is at hand."""

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        def orders() -> list[CopyIn]:
            return [
                CopyIn(load, buffer.offset, [self._pack(parcel, load) for parcel in load.segments])
                for load in rank_chunks
            ]

        buffer.attach_job(executor.execute_transfer(await asyncio.to_thread(orders)))
        await buffer.wait_for_job()

    def _pack(self, parcel: Segment, load: RankChunk) -> bytes:
        packed = torch.empty(parcel.size, dtype=torch.uint8)
        for copy in copies_of(parcel, load, self._groups):
            piece, indices = copy.strip.piece, torch.from_numpy(copy.rows)
            heads = slice(piece.first_head, piece.first_head + piece.num_heads)
            for layer, (at, sums_at, salt) in zip(copy.layers, copy.offsets[0], strict=True):
                rows = self._kv[layer, _HALVES.index(piece.name), heads][:, indices].cpu()
                sums = checksums(rows, int(salt), piece.first_head, indices)
                for start, values in ((at, rows), (sums_at, sums)):
                    packed[start : start + values.nbytes] = values.flatten().view(torch.uint8)
        return packed.numpy().tobytes()


@dataclass
class DenseSource:
    """A tensor that `check_dense` has passed. That it fits the tokens is only the caller's word."""

    worker: Worker
    kv: Tensor
    limit: int
    trusted: bool = False

    async def fill(self, sequence: Request, span: Span) -> Trace:
        staging_allocator, began = self.worker.staging_allocator, time.monotonic()
        feed = DenseReader(self.kv, span, staging_allocator.chunk_bytes)
        sizes = await receive_span(feed, span, sequence.req_blocks, staging_allocator, self.worker)
        queue, transfer = began - sequence.times.arrived, time.monotonic() - began
        return Trace(queue, 0.0, transfer, feed.peer, sizes)

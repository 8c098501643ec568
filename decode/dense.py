"""Imports a KV cache that another program computed, given as one tensor of keys and values."""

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
from ..transfer.span.copies import plan_copies
from ..transfer.span.export_plan import ExportPlan
from ..transfer.span.manifest import Manifest, SpanError
from ..transfer.span.span import Span
from ..transfer.span.work import RankChunk, Segment
from ..transfer.staging.allocator import StagingBuffer
from ..transfer.staging.commands import CopyIn, TransferExecutor

_TENSOR_NAMES = ("key", "value")  # in the order of the dense tensor's second axis


def check_dense(kv: Tensor, groups: tuple[KVCacheGroup, ...], prompt_length: int) -> None:
    """Raise SpanError unless kv[layer, 2, head, token, dim] can be this model's cache."""
    if kv.ndim != 5 or kv.shape[1] != len(_TENSOR_NAMES):
        raise SpanError(f"expected [layers, 2, heads, tokens, head size], got {list(kv.shape)}")
    if kv.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise SpanError(f"every layer: dtype is {kv.dtype}, expected float32, bfloat16 or float16")
    num_layers, _, num_heads, num_tokens, head_size = kv.shape
    if not 0 < num_tokens <= prompt_length:
        raise SpanError(f"every layer: has {num_tokens} tokens, expected 1 to {prompt_length}")
    model_layers = 1 + max(group.layers[-1] for group in groups)
    if num_layers != model_layers:
        fault = "missing" if num_layers < model_layers else "extra"
        layer = min(num_layers, model_layers)
        raise SpanError(f"layer {layer}: {fault}; the model has {model_layers} layers")
    for group in groups:
        where = f"layer {group.layers[0]}"
        if tuple(tensor.name for tensor in group.spec.tensors) != _TENSOR_NAMES:
            raise SpanError(f"{where}: a {group.spec.kind} cache is not keys and values")
        for tensor in group.spec.tensors:
            if (num_heads, head_size) != (tensor.num_heads, tensor.width):
                raise SpanError(
                    f"{where} {tensor.name}: {num_heads} heads of size {head_size}, "
                    f"expected {tensor.num_heads} of size {tensor.width}"
                )
        for layer in group.layers:
            if not kv[layer].isfinite().all():
                raise SpanError(f"layer {layer}: not all of its values are finite")


class DenseReader:
    """A ChunkReader that presents a dense tensor as a sender with one rank.

    The tensor is thus planned, verified and scattered like any other span.
    """

    peer = "dense"

    def __init__(self, kv: Tensor, span: Span, chunk_bytes: int) -> None:
        receiver = span.groups[0].parallel
        dtype = str(kv.dtype).removeprefix("torch.")
        self._kv = kv
        self._groups = span.groups
        self._plan = ExportPlan(
            span,
            receiver=receiver,
            chunk_bytes=chunk_bytes,
            sender=ParallelConfig(receiver.num_layers),
            dtypes=((dtype, dtype),) * len(span.groups),
        )

    async def offer(self) -> tuple[Manifest, int]:
        return self._plan.manifest, 1

    async def wait_for_chunk(self, chunk: int) -> None:
        """Every chunk is available from the start."""

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        commands = await asyncio.to_thread(self._build_commands, rank_chunks, buffer.offset)
        buffer.attach_job(executor.execute_transfer(commands))
        await buffer.wait_for_job()

    def _build_commands(self, rank_chunks: list[RankChunk], offset: int) -> list[CopyIn]:
        commands = []
        for rank_chunk in rank_chunks:
            segments = [self._pack_segment(segment, rank_chunk) for segment in rank_chunk.segments]
            commands.append(CopyIn(rank_chunk, offset, segments))
        return commands

    def _pack_segment(self, segment: Segment, rank_chunk: RankChunk) -> bytes:
        """Return the rows and checksums that a sending rank's gather would have produced."""
        packed = torch.empty(segment.size, dtype=torch.uint8)
        for copy in plan_copies(segment, rank_chunk, self._groups):
            piece = copy.tensor_slice.piece
            positions = torch.from_numpy(copy.rows)
            heads = slice(piece.first_head, piece.first_head + piece.num_heads)
            for layer, offsets in zip(copy.layers, copy.offsets[0], strict=True):
                rows_start, sums_start, salt = offsets
                rows = self._kv[layer, _TENSOR_NAMES.index(piece.name), heads][:, positions].cpu()
                sums = checksums(rows, int(salt), piece.first_head, positions)
                for start, values in ((rows_start, rows), (sums_start, sums)):
                    packed[start : start + values.nbytes] = values.flatten().view(torch.uint8)
        return packed.numpy().tobytes()


@dataclass
class DenseSource:
    """A KVSource for a tensor that has passed `check_dense`.

    Nothing shows that the tensor belongs to the request's tokens, so by default other requests
    may not reuse it.
    """

    worker: Worker
    kv: Tensor
    limit: int
    trusted: bool = False

    async def fill(self, request: Request, span: Span) -> Trace:
        began = time.monotonic()
        allocator = self.worker.staging_allocator
        reader = DenseReader(self.kv, span, allocator.chunk_bytes)
        group_bytes = await receive_span(
            reader, span, request.req_blocks, allocator, executor=self.worker
        )
        return Trace(
            queue_seconds=began - request.times.arrived,
            prefill_seconds=0.0,
            transfer_seconds=time.monotonic() - began,
            transport=reader.peer,
            group_bytes=group_bytes,
        )

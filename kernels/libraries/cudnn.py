"""Attention of one long chunk of a prompt by cuDNN, on rows that are gathered from their pages.

cuDNN takes dense keys, is causal only from the top left, and plans anew for every shape. So a
chunk is widened to whole granules of positions: its queries are padded with zeros at both ends, and
its keys go back into the prefix and end in zeros, which no real query sees. That makes one square
causal call. The rest of the prefix is whole granules too, and takes non-causal calls of three
sizes. The results are merged by their log-sum-exp.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.backends import cuda

from ..interface import ForwardBatch, HostLengths, PagedCache
from ..triton.device import TritonDevice, ceil_div, next_power_of_2
from ..triton.pages import CacheArgs, load_cache_rows, locate
from .trials import UnsupportedCall

# In granules. A default step of 8 fits one square call, wherever it begins.
_MAX_QUERY_GRANULES = 9
_PREFIX_GRANULES = (8, 2, 1)
_GATHERED_ROWS = tl.constexpr(16)  # by one program

# Returns keys [n, H, D] and values [n, H, V] for a range of a sequence's positions.
RowLoader = Callable[[range], tuple[Tensor, Tensor]]


class PromptChunk(NamedTuple):
    """The tokens of one sequence in a step."""

    seq: int  # its index in the batch
    req_slot: int
    tokens: slice  # in the step
    context_len: int
    query_len: int

    @property
    def end(self) -> int:
        return self.context_len + self.query_len


def list_chunks(host: HostLengths) -> list[PromptChunk]:
    ends = itertools.accumulate(host.query_lens)
    sequences = zip(host.req_slots, ends, host.context_lens, host.query_lens, strict=True)
    return [
        PromptChunk(seq, req_slot, slice(end - query_len, end), context_len, query_len)
        for seq, (req_slot, end, context_len, query_len) in enumerate(sequences)
    ]


def skip_chunks(
    device: TritonDevice, batch: ForwardBatch, chunks: Sequence[PromptChunk]
) -> ForwardBatch:
    """Return the batch with some sequences turned into padding, for our own attention kernels."""
    if not chunks:
        return batch
    req_slots = torch.empty_like(batch.req_slots)

    def mark_as_padding() -> None:
        req_slots.copy_(batch.req_slots)
        for chunk in chunks:
            req_slots[chunk.seq].fill_(-1)

    device.call("cudnn_skip_chunks", mark_as_padding, launches=1 + len(chunks))
    return dataclasses.replace(batch, req_slots=req_slots)


def attend_chunk(
    device: TritonDevice,
    out: Tensor,
    queries: Tensor,
    chunk: PromptChunk,
    load_rows: RowLoader,
    scale: float,
    sinks: Tensor | None,
    granule: int,
) -> None:
    """Compute a chunk's rows of `out`. Both it and `queries` hold the whole step."""
    to_token = chunk.tokens.start - chunk.context_len
    max_size = _MAX_QUERY_GRANULES * granule
    for first in range(chunk.context_len // granule * granule, chunk.end, max_size):
        size = min(ceil_div(chunk.end - first, granule) * granule, max_size)
        begin = max(first, chunk.context_len)
        end = min(first + size, chunk.end)
        tokens = slice(to_token + begin, to_token + end)
        softmax = _RunningSoftmax(
            padded_queries=queries.new_empty(size, *queries.shape[1:]),
            real_rows=slice(begin - first, end - first),
            scale=scale,
        )
        device.call("cudnn_queries", functools.partial(softmax.start, queries[tokens]), launches=3)
        square = functools.partial(softmax.add, *load_rows(range(first, first + size)), True)
        device.call("cudnn_attention", square)
        for positions in _split_prefix(first, granule):
            prefix = functools.partial(softmax.add, *load_rows(positions), False)
            device.call("cudnn_attention", prefix, launches=8)
        device.call("cudnn_output", functools.partial(softmax.finish, out[tokens], sinks))


def gather_rows(
    device: TritonDevice, cache: PagedCache, chunk: PromptChunk, rows: range, dtype: torch.dtype
) -> Tensor:
    """Return a sequence's cached rows as [n, H, D]. Those after the chunk's end are zeros."""
    _, num_heads, _, width = cache.data.shape
    dense = torch.empty(len(rows), num_heads, width, dtype=dtype, device=device.torch_device)
    device.launch(
        _gather_rows,
        (ceil_div(len(rows), _GATHERED_ROWS.value), num_heads),
        dense=dense,
        cache=CacheArgs.of(cache),
        req_slot=chunk.req_slot,
        first_row=rows.start,
        num_rows=len(rows),
        seq_len=chunk.end,
        WIDTH=width,
        BLOCK_WIDTH=next_power_of_2(width),
    )
    return dense


def _split_prefix(length: int, granule: int) -> Iterator[range]:
    first = 0
    for num_granules in _PREFIX_GRANULES:
        size = num_granules * granule
        while first + size <= length:
            yield range(first, first + size)
            first += size


class _RunningSoftmax:
    """The attention of some queries over the keys that have been added so far."""

    _out: Tensor  # [n, H, V]; float32 once two results have been merged
    _lse: Tensor | None  # [n, H, 1]

    def __init__(self, padded_queries: Tensor, real_rows: slice, scale: float) -> None:
        self._queries = padded_queries
        self._rows = real_rows
        self._scale = scale
        self._lse = None

    def start(self, queries: Tensor) -> None:
        self._queries[: self._rows.start].zero_()
        self._queries[self._rows].copy_(queries)
        self._queries[self._rows.stop :].zero_()

    def add(self, keys: Tensor, values: Tensor, is_causal: bool) -> None:
        out, lse = _call_cudnn(self._queries, keys, values, is_causal, self._scale)
        out = out[self._rows]
        lse = lse[self._rows]
        if self._lse is not None:
            total = torch.logaddexp(self._lse, lse)
            out = (self._out * (self._lse - total).exp()).addcmul_(out, (lse - total).exp())
            lse = total
        self._out = out
        self._lse = lse

    def finish(self, out: Tensor, sinks: Tensor | None) -> None:
        assert self._lse is not None
        if sinks is None:
            out.copy_(self._out)
        else:
            torch.mul(self._out, (self._lse - sinks[:, None]).sigmoid(), out=out)


def _call_cudnn(
    queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Attend with tensors [n, H, D]. Returns out [n, H, V] and the log-sum-exp [n, H, 1]."""
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    # Only this private op returns the log-sum-exp. It skips torch's own checks of GPU and sizes.
    if not cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, is_causal, True)):
        raise UnsupportedCall("torch does not offer cuDNN's attention for this GPU and head size")
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, attn_bias=None, compute_log_sumexp=True, is_causal=is_causal, scale=scale
    )
    num_queries, num_heads, _ = queries.shape
    return out[0].transpose(0, 1), lse.reshape(num_heads, num_queries, 1).transpose(0, 1)


@triton.jit(do_not_specialize=["req_slot", "first_row", "num_rows", "seq_len"])
def _gather_rows(
    dense: tl.tensor,
    cache: CacheArgs,
    req_slot: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    seq_len: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    head = tl.program_id(1).to(tl.int64)
    offsets = tl.program_id(0) * _GATHERED_ROWS + tl.arange(0, _GATHERED_ROWS)
    rows = first_row + offsets
    exists = (offsets < num_rows) & (rows < seq_len)
    location = locate(cache, req_slot.to(tl.int64), rows, exists)
    values = load_cache_rows(cache, location, head, exists, WIDTH, BLOCK_WIDTH)
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    target = dense + (offsets[:, None].to(tl.int64) * tl.num_programs(1) + head) * WIDTH + columns
    tl.store(target, values, (offsets < num_rows)[:, None] & (columns < WIDTH))

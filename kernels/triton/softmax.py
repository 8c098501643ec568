"""The online softmax that both attention kernels use, and the split of long sequences in decode.

Decode cuts a sequence's keys into splits, as FlashDecoding does. Each split leaves its softmax
state in scratch memory, and a second launch merges those in order. The cuts depend on the
sequence's length, which is read on the device, so a graph can replay the launch at any length. On a
batch-invariant device, the batch decides only how many programs share a sequence's splits, which
changes no bit of a result. Otherwise a small batch also gets shorter splits than a large one.

A softmax state is (max_score, exp_sum, acc): for each row, the highest score so far, and relative
to that score, the sum of the weights and the weighted sum of the values.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportReturnType=false, reportGeneralTypeIssues=false

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch
from .device import TritonDevice, ceil_div, next_power_of_2, require_contiguous, with_strides

_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2
_MAX_SPLITS = 32
_PROGRAMS_PER_SM = 8  # beyond this many, each program takes several splits
# The shortest split, in keys. On an H100, with 8 KV heads, one sequence was fastest with the first
# and 64 sequences with the last.
_SHORT_SPLIT_LEN = 64
_MIN_SPLIT_LEN = 256
_LONG_SPLIT_LEN = 1024
# Scratch memory for one sequence, so a layer with many heads has fewer splits. A small batch needs
# all of them to fill the GPU, and can afford them.
_MAX_SCRATCH_BYTES = 1 << 20
_SMALL_BATCH_SCRATCH_BYTES = 8 << 20
_MAX_SMALL_BATCH = 16


class KVSplits(NamedTuple):
    """Scratch memory for the splits of S sequences, as one kernel argument."""

    acc: Any  # [S, MAX_SPLITS, NUM_HEADS, VALUE_DIM]
    stats: Any  # [S, MAX_SPLITS, NUM_HEADS, 2]: max_score and exp_sum
    num_splits: Any  # [S]
    min_split_len: Any  # a multiple of 16, so that Triton compiles one variant for all
    MAX_SPLITS: Any
    NUM_HEADS: Any
    VALUE_DIM: Any

    @staticmethod
    def of(device: TritonDevice, batch: ForwardBatch, out: Tensor, num_tiles: int) -> KVSplits:
        """Plan the splits of a launch that, without them, would have `num_tiles` programs."""
        num_seqs = len(batch.req_slots)
        _, num_heads, value_dim = out.shape
        min_split_len = _MIN_SPLIT_LEN
        scratch_bytes = _MAX_SCRATCH_BYTES
        if not device.batch_invariant:
            if 8 * num_tiles <= device.num_sms:
                min_split_len = _SHORT_SPLIT_LEN
            elif num_tiles >= 3 * device.num_sms:
                min_split_len = _LONG_SPLIT_LEN
            if num_seqs <= _MAX_SMALL_BATCH:
                scratch_bytes = _SMALL_BATCH_SCRATCH_BYTES
        split_bytes = 4 * num_heads * value_dim
        max_splits = min(_MAX_SPLITS, max(1, scratch_bytes // split_bytes))
        return KVSplits(
            acc=device.scratch("acc", torch.float32, num_seqs, max_splits, num_heads, value_dim),
            stats=device.scratch("stats", torch.float32, num_seqs, max_splits, num_heads, 2),
            num_splits=device.scratch("counts", torch.int32, num_seqs),
            min_split_len=min_split_len,
            MAX_SPLITS=tl.constexpr(max_splits),
            NUM_HEADS=tl.constexpr(num_heads),
            VALUE_DIM=tl.constexpr(value_dim),
        )

    def programs_per_tile(self, device: TritonDevice, num_tiles: int) -> int:
        """Return how many programs share one tile's splits, which is a grid's last dimension."""
        return min(self.MAX_SPLITS.value, ceil_div(_PROGRAMS_PER_SM * device.num_sms, num_tiles))

    def merge(
        self,
        device: TritonDevice,
        out: Tensor,
        lse: Tensor | None,
        sinks: Tensor | None,
        batch: ForwardBatch,
    ) -> None:
        """Merge the splits of every decoding sequence into `out`."""
        device.launch(
            _merge_splits,
            (len(batch.req_slots), out.shape[1]),
            out=with_strides(out),
            lse=lse,
            sinks=sinks,
            splits=self,
            query_start_loc=require_contiguous(batch.query_start_loc),
            req_slots=require_contiguous(batch.req_slots),
            BLOCK_SPLITS=next_power_of_2(self.MAX_SPLITS.value),
            BLOCK_DIM=next_power_of_2(out.shape[2]),
        )


@triton.jit
def init_softmax(NUM_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the softmax state of rows that have seen no key."""
    # With -inf here, a row that sees no key in its first tile would compute -inf - -inf.
    max_score = tl.full((NUM_ROWS,), -1e30, tl.float32)
    return max_score, tl.zeros((NUM_ROWS,), tl.float32), tl.zeros((NUM_ROWS, BLOCK_DIM), tl.float32)


@triton.jit
def update_softmax(
    state: tl.tuple, qk: tl.tensor, scale: tl.tensor, visible: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the softmax state after one more tile of keys."""
    max_score, exp_sum, acc = state
    scores = tl.where(visible, qk * (scale * _LOG2_E), -float("inf"))
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_max, exp_sum * rescale + tl.sum(weights, 1), acc


@triton.jit
def store_output(
    state: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor | None,
    sinks: tl.tensor | None,
    rows: tl.tuple,  # each row's token and head, and the rows' mask
    num_heads: tl.tensor,
    VALUE_DIM: tl.constexpr,
) -> None:
    """Add the sinks to a finished softmax state, normalise it, and write `out` and `lse`."""
    max_score, exp_sum, acc = state
    tokens, heads, row_mask = rows
    if sinks is not None:
        sink = tl.load(sinks + heads) * _LOG2_E
        new_max = tl.maximum(max_score, sink)
        rescale = tl.exp2(max_score - new_max)
        max_score = new_max
        exp_sum = exp_sum * rescale + tl.exp2(sink - new_max)
        acc = acc * rescale[:, None]
    if lse is not None:
        lse_ptrs = lse + tokens * num_heads + heads
        tl.store(lse_ptrs, (max_score + tl.log2(exp_sum)) / _LOG2_E, row_mask)
    columns = tl.arange(0, acc.shape[1])[None, :]
    row_ptrs = out[0] + tokens * out[1] + heads * out[2]
    result = acc / tl.where(exp_sum == 0.0, 1.0, exp_sum)[:, None]
    tl.store(row_ptrs[:, None] + columns, result, row_mask[:, None] & (columns < VALUE_DIM))


@triton.jit
def plan_splits(
    splits: KVSplits, num_keys: tl.tensor, BLOCK_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the length of a split, a multiple of BLOCK_KEYS, and the number of splits."""
    min_len = tl.maximum(tl.cdiv(num_keys, splits.MAX_SPLITS), splits.min_split_len)
    split_len = tl.cdiv(min_len, BLOCK_KEYS) * BLOCK_KEYS
    return split_len, tl.cdiv(num_keys, split_len)


@triton.jit
def store_num_splits(
    splits: KVSplits, seq: tl.tensor, num_splits: tl.tensor, is_first_tile: tl.tensor
) -> None:
    """Tell the merge how many splits a sequence has. Only its very first program writes."""
    target = splits.num_splits + seq
    tl.store(target, num_splits, is_first_tile & (tl.program_id(1) + tl.program_id(2) == 0))


@triton.jit
def store_split(
    splits: KVSplits,
    seq: tl.tensor,
    split: tl.tensor,
    state: tl.tuple,
    heads: tl.tensor,
    head_mask: tl.tensor,
) -> None:
    """Leave one split's softmax state in scratch memory."""
    max_score, exp_sum, acc = state
    rows = (seq.to(tl.int64) * splits.MAX_SPLITS + split) * splits.NUM_HEADS + heads
    tl.store(splits.stats + 2 * rows, max_score, head_mask)
    tl.store(splits.stats + 2 * rows + 1, exp_sum, head_mask)
    columns = tl.arange(0, acc.shape[1])[None, :]
    mask = head_mask[:, None] & (columns < splits.VALUE_DIM)
    tl.store(splits.acc + rows[:, None] * splits.VALUE_DIM + columns, acc, mask)


@triton.jit(do_not_specialize=["sinks", "query_start_loc", "req_slots"])
def _merge_splits(
    out: tl.tuple,
    lse: tl.tensor | None,
    sinks: tl.tensor | None,
    splits: KVSplits,
    query_start_loc: tl.tensor,
    req_slots: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    seq = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    token = tl.load(query_start_loc + seq).to(tl.int64)
    if (tl.load(req_slots + seq) < 0) | (tl.load(query_start_loc + seq + 1) - token != 1):
        return
    split_ids = tl.arange(0, BLOCK_SPLITS)
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    split_mask = split_ids < tl.load(splits.num_splits + seq)
    rows = (seq * splits.MAX_SPLITS + split_ids) * splits.NUM_HEADS + head
    max_scores = tl.load(splits.stats + 2 * rows, split_mask, -1e30)
    exp_sums = tl.load(splits.stats + 2 * rows + 1, split_mask, 0.0)
    mask = split_mask[:, None] & (columns < splits.VALUE_DIM)
    accs = tl.load(splits.acc + rows[:, None] * splits.VALUE_DIM + columns, mask, 0.0)

    max_score = tl.max(max_scores, 0, keep_dims=True)
    rescale = tl.exp2(max_scores - max_score)
    exp_sum = tl.sum(exp_sums * rescale, 0, keep_dims=True)
    acc = tl.sum(accs * rescale[:, None], 0, keep_dims=True)
    zero = tl.zeros((1,), tl.int64)
    only_row = (token + zero, head + zero, zero == 0)
    state = (max_score, exp_sum, acc)
    store_output(state, out, lse, sinks, only_row, splits.NUM_HEADS, splits.VALUE_DIM)

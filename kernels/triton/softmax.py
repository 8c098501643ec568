"""The running softmax of both attentions, and how decode splits a long sequence's keys.

In decode, a sequence's keys are cut into stretches. Each leaves its own running softmax in scratch
memory, and a second launch merges them in order. The cuts depend only on the sequence's length,
which is read on the device, so a graph can replay the launch at any length. The batch decides only
how many programs share a sequence's stretches, which changes no bit of a result.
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
from .device import Device, dense, padded, strided

_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept as powers of two
# None of these was chosen by timing.
SHORTEST_STRETCH = 256  # keys
_MOST_STRETCHES = 32
_SEQUENCE_BYTES = 1 << 20  # of scratch memory, which allows fewer stretches if heads are many
_WAVES = 8  # programs for each processor, beyond which they take several stretches each


class Stretches(NamedTuple):
    """Scratch memory for S sequences of H heads, as one argument."""

    sums: Any  # [S, MOST, H, WIDTH]
    weights: Any  # [S, MOST, H, 2]: peak and mass
    counts: Any  # [S]
    SHORTEST: Any
    MOST: Any
    HEADS: Any
    WIDTH: Any

    @staticmethod
    def of(device: Device, batch: ForwardBatch, out: Tensor) -> Stretches:
        sequences, (_, heads, width) = len(batch.req_slots), out.shape
        most = min(_MOST_STRETCHES, max(1, _SEQUENCE_BYTES // (4 * heads * width)))
        return Stretches(
            device.scratch("sums", torch.float32, sequences, most, heads, width),
            device.scratch("weights", torch.float32, sequences, most, heads, 2),
            device.scratch("counts", torch.int32, sequences),
            *map(tl.constexpr, (SHORTEST_STRETCH, most, heads, width)),
        )

    def lanes(self, device: Device, programs: int) -> int:
        """The last dimension of a grid: how many programs share one tile's stretches."""
        return min(self.MOST.value, -(-_WAVES * device.processors // programs))

    def merge(
        self,
        device: Device,
        out: Tensor,
        totals: Tensor | None,
        sinks: Tensor | None,
        batch: ForwardBatch,
    ) -> None:
        device.launch(
            _merge,
            (len(batch.req_slots), out.shape[1]),
            *(
                strided(out),
                totals,
                sinks,
                self,
                dense(batch.query_start_loc),
                dense(batch.req_slots),
            ),
            TILE=(padded(self.MOST.value), padded(out.shape[2])),
        )


@triton.jit
def begin_softmax(PAIRS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each pair's highest score so far, and relative to that, its mass and its sums of values."""
    # Finite, or a pair that has seen nothing yet would take -inf from -inf.
    peak = tl.full((PAIRS,), -1e30, tl.float32)
    return peak, tl.zeros((PAIRS,), tl.float32), tl.zeros((PAIRS, WIDTH), tl.float32)


@triton.jit
def extend_softmax(
    so_far: tl.tuple, products: tl.tensor, scale: tl.tensor, seen: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    peak, mass, sums = so_far
    scores = tl.where(seen, products * (scale * _LOG2_E), -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
    return higher, mass * fade + tl.sum(weights, 1), sums


@triton.jit
def finish_softmax(
    so_far: tl.tuple,
    out: tl.tuple,
    totals: tl.tensor | None,
    sinks: tl.tensor | None,
    pairs: tl.tuple,  # their tokens and heads, and which exist
    head_count: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    peak, mass, sums = so_far
    tokens, heads, is_pair = pairs
    if sinks is not None:
        sink = tl.load(sinks + heads) * _LOG2_E
        higher = tl.maximum(peak, sink)
        fade = tl.exp2(peak - higher)
        peak, mass, sums = higher, mass * fade + tl.exp2(sink - higher), sums * fade[:, None]
    if totals is not None:
        tl.store(totals + tokens * head_count + heads, (peak + tl.log2(mass)) / _LOG2_E, is_pair)
    columns = tl.arange(0, sums.shape[1])[None, :]
    rows = out[0] + tokens * out[1] + heads * out[2]
    result = sums / tl.where(mass == 0.0, 1.0, mass)[:, None]
    tl.store(rows[:, None] + columns, result, is_pair[:, None] & (columns < WIDTH))


@triton.jit
def cut(stretches: Stretches, keys: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The length of a stretch, in whole tiles, and how many stretches hold so many keys."""
    length = tl.cdiv(tl.maximum(tl.cdiv(keys, stretches.MOST), stretches.SHORTEST), KEYS) * KEYS
    return length, tl.cdiv(keys, length)


@triton.jit
def note_count(
    stretches: Stretches, sequence: tl.tensor, count: tl.tensor, first: tl.tensor
) -> None:
    """`first`: whether this program has the sequence's first tile."""
    tl.store(stretches.counts + sequence, count, first & (tl.program_id(1) + tl.program_id(2) == 0))


@triton.jit
def leave_stretch(
    stretches: Stretches,
    sequence: tl.tensor,
    stretch: tl.tensor,
    so_far: tl.tuple,
    heads: tl.tensor,
    is_head: tl.tensor,
) -> None:
    peak, mass, sums = so_far
    rows = (sequence.to(tl.int64) * stretches.MOST + stretch) * stretches.HEADS + heads
    tl.store(stretches.weights + 2 * rows, peak, is_head)
    tl.store(stretches.weights + 2 * rows + 1, mass, is_head)
    columns = tl.arange(0, sums.shape[1])[None, :]
    inside = is_head[:, None] & (columns < stretches.WIDTH)
    tl.store(stretches.sums + rows[:, None] * stretches.WIDTH + columns, sums, inside)


@triton.jit(do_not_specialize=["sinks", "starts", "seats"])
def _merge(
    out: tl.tuple,
    totals: tl.tensor | None,
    sinks: tl.tensor | None,
    stretches: Stretches,
    starts: tl.tensor,
    seats: tl.tensor,
    TILE: tl.constexpr,  # stretches, and their width
) -> None:
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    token = tl.load(starts + sequence).to(tl.int64)
    if (tl.load(seats + sequence) < 0) | (tl.load(starts + sequence + 1) - token != 1):
        return
    each, columns = tl.arange(0, TILE[0]), tl.arange(0, TILE[1])[None, :]
    exists = each < tl.load(stretches.counts + sequence)
    rows = (sequence * stretches.MOST + each) * stretches.HEADS + head
    peaks = tl.load(stretches.weights + 2 * rows, exists, -1e30)
    masses = tl.load(stretches.weights + 2 * rows + 1, exists, 0.0)
    inside = exists[:, None] & (columns < stretches.WIDTH)
    sums = tl.load(stretches.sums + rows[:, None] * stretches.WIDTH + columns, inside, 0.0)

    peak = tl.max(peaks, 0, keep_dims=True)
    fade = tl.exp2(peaks - peak)
    mass = tl.sum(masses * fade, 0, keep_dims=True)
    so_far = peak, mass, tl.sum(sums * fade[:, None], 0, keep_dims=True)
    one = tl.zeros((1,), tl.int64)
    pair = token + one, head + one, one == 0
    finish_softmax(so_far, out, totals, sinks, pair, stretches.HEADS, stretches.WIDTH)

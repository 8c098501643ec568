"""The causal convolution before a recurrence.

Only a sequence's first tile reaches back into its tail. The same program writes the new tail, so
no program can overwrite what another has yet to read.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch, PagedCache
from .batches import SEQUENCE_ARGUMENTS, find_tile, forms, sequence_arguments, tile_count
from .device import Device, padded, strided
from .pages import Cache, state_row

_CHANNELS, _TOKENS = 256, 16


def causal_conv1d(
    device: Device,
    out: Tensor,
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    tail: PagedCache,
    batch: ForwardBatch,
) -> None:
    count, heads, width = taps.shape
    for decode in forms(device, batch, causal_conv1d, out, x, bias is None, tail.data):
        tokens = 1 if decode else padded(count - 1, _TOKENS)
        device.launch(
            _convolve,
            (tile_count(batch, 1, tokens, decode), -(-heads * width // _CHANNELS)),
            *(strided(out), strided(x), taps, bias, Cache.of(tail), *sequence_arguments(batch)),
            SHAPE=(count, heads, width),
            DECODE=decode,
            TOKENS=tokens,
            KEPT=padded(count - 1),
            CHANNELS=_CHANNELS,
            num_warps=2 if decode else 8,
        )


@triton.jit
def _inputs(
    source: tl.tuple, steps: tl.tensor, wanted: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """A sequence's inputs at steps [n, 1], in the tail's dtype. Negative steps lie in the tail."""
    x, stride, kept, oldest = source
    new = tl.load(x + steps.to(tl.int64) * stride, wanted & (steps >= 0), 0.0)
    is_kept = wanted & (steps < 0) & (steps >= oldest)
    old = tl.load(kept + (steps + SHAPE[0] - 1) * SHAPE[2], is_kept, 0.0)
    return tl.where(steps >= 0, new.to(tl.float32).to(old.dtype), old)


@triton.jit(do_not_specialize=SEQUENCE_ARGUMENTS)
def _convolve(
    out: tl.tuple,
    x: tl.tuple,
    taps: tl.tensor,
    bias: tl.tensor | None,
    tail: Cache,
    positions: tl.tensor,
    starts: tl.tensor,
    seats: tl.tensor,
    sequences: tl.tensor,
    SHAPE: tl.constexpr,  # of the taps
    DECODE: tl.constexpr,
    TOKENS: tl.constexpr,
    KEPT: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    start, length, seat, first, idle = find_tile(starts, seats, sequences, 1, TOKENS, DECODE)
    if idle:
        return
    channels = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    is_channel = channels < SHAPE[1] * SHAPE[2]
    heads, columns = (channels // SHAPE[2]).to(tl.int64), channels % SHAPE[2]
    kept = state_row(tail, seat, heads) + columns
    oldest = tl.where(tl.load(positions + start) == 0, 0, 1 - SHAPE[0])
    source = (x[0] + start * x[1] + heads * x[2] + columns, x[1], kept, oldest)

    steps = (first + tl.arange(0, TOKENS))[:, None]
    inside = (steps < length) & is_channel
    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    TAPS: tl.constexpr = SHAPE[0]  # Triton 3.7 takes a tuple's item for a plain int
    for tap in tl.static_range(TAPS):
        weights = tl.load(taps + tap * SHAPE[1] * SHAPE[2] + channels, is_channel, 0.0)
        total += _inputs(source, steps + (tap + 1 - SHAPE[0]), inside, SHAPE) * weights
    if bias is not None:
        total += tl.load(bias + channels, is_channel, 0.0)
    target = out[0] + (start + steps) * out[1] + heads * out[2] + columns
    tl.store(target, total * tl.sigmoid(total), inside)

    if first == 0:
        rows = tl.arange(0, KEPT)[:, None]
        is_kept = (rows < SHAPE[0] - 1) & is_channel
        latest = _inputs(source, length + 1 - SHAPE[0] + rows, is_kept, SHAPE)
        tl.debug_barrier()  # a row moves up to where another thread has read
        tl.store(kept + rows * SHAPE[2], latest, is_kept)

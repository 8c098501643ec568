"""The causal convolution that precedes a recurrent layer.

Only a sequence's first tile reads its conv state. The same program writes the new state, so no
program can overwrite what another has yet to read.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch, PagedCache
from .batches import BATCH_ARGUMENTS, batch_arguments, count_tiles, find_tile, variants_to_launch
from .device import TritonDevice, ceil_div, next_power_of_2, with_strides
from .pages import CacheArgs, state_row

_BLOCK_CHANNELS = 256
_MIN_PREFILL_TOKENS = 16  # in a tile


def causal_conv1d(
    device: TritonDevice,
    out: Tensor,
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    conv_state: PagedCache,
    batch: ForwardBatch,
) -> None:
    num_taps, num_heads, head_dim = taps.shape
    layer_key = (causal_conv1d, out, x, bias is None, conv_state.data)
    for is_decode in variants_to_launch(device, batch, layer_key):
        block_tokens = 1 if is_decode else next_power_of_2(num_taps - 1, _MIN_PREFILL_TOKENS)
        num_tiles = count_tiles(batch, 1, block_tokens, is_decode)
        device.launch(
            _causal_conv1d,
            (num_tiles, ceil_div(num_heads * head_dim, _BLOCK_CHANNELS)),
            out=with_strides(out),
            x=with_strides(x),
            taps=taps,
            bias=bias,
            conv_state=CacheArgs.of(conv_state),
            **batch_arguments(batch),
            NUM_TAPS=num_taps,
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            IS_DECODE=is_decode,
            BLOCK_TOKENS=block_tokens,
            BLOCK_STATE=next_power_of_2(num_taps - 1),
            BLOCK_CHANNELS=_BLOCK_CHANNELS,
            num_warps=2 if is_decode else 8,
        )


@triton.jit
def _load_inputs(
    source: tl.tuple,
    offsets: tl.tensor,
    mask: tl.tensor,
    NUM_TAPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Load a sequence's inputs at token offsets [n, 1], in the conv state's dtype.

    A negative offset is a token from before this step, which is read from the conv state.
    """
    x_ptrs, token_stride, state_ptrs, min_offset = source
    new = tl.load(x_ptrs + offsets.to(tl.int64) * token_stride, mask & (offsets >= 0), 0.0)
    in_state = mask & (offsets < 0) & (offsets >= min_offset)
    old = tl.load(state_ptrs + (offsets + NUM_TAPS - 1) * HEAD_DIM, in_state, 0.0)
    return tl.where(offsets >= 0, new.to(tl.float32).to(old.dtype), old)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _causal_conv1d(
    out: tl.tuple,
    x: tl.tuple,
    taps: tl.tensor,
    bias: tl.tensor | None,
    conv_state: CacheArgs,
    positions: tl.tensor,
    query_start_loc: tl.tensor,
    req_slots: tl.tensor,
    num_seqs: tl.tensor,
    NUM_TAPS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    IS_DECODE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    query_start, query_len, req_slot, first_offset, is_idle = find_tile(
        query_start_loc, req_slots, num_seqs, 1, BLOCK_TOKENS, IS_DECODE
    )
    if is_idle:
        return
    channels = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    channel_mask = channels < NUM_HEADS * HEAD_DIM
    heads = (channels // HEAD_DIM).to(tl.int64)
    columns = channels % HEAD_DIM
    state_ptrs = state_row(conv_state, req_slot, heads) + columns
    # At position 0 the state is stale, and must read as zeros.
    min_offset = tl.where(tl.load(positions + query_start) == 0, 0, 1 - NUM_TAPS)
    x_ptrs = x[0] + query_start * x[1] + heads * x[2] + columns
    source = (x_ptrs, x[1], state_ptrs, min_offset)

    offsets = (first_offset + tl.arange(0, BLOCK_TOKENS))[:, None]
    mask = (offsets < query_len) & channel_mask
    acc = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
    for tap in tl.static_range(NUM_TAPS):
        weights = tl.load(taps + tap * NUM_HEADS * HEAD_DIM + channels, channel_mask, 0.0)
        inputs = _load_inputs(source, offsets + (tap + 1 - NUM_TAPS), mask, NUM_TAPS, HEAD_DIM)
        acc += inputs * weights
    if bias is not None:
        acc += tl.load(bias + channels, channel_mask, 0.0)
    target = out[0] + (query_start + offsets) * out[1] + heads * out[2] + columns
    tl.store(target, acc * tl.sigmoid(acc), mask)

    if first_offset == 0:
        rows = tl.arange(0, BLOCK_STATE)[:, None]
        state_mask = (rows < NUM_TAPS - 1) & channel_mask
        last_offsets = query_len + 1 - NUM_TAPS + rows
        new_state = _load_inputs(source, last_offsets, state_mask, NUM_TAPS, HEAD_DIM)
        tl.debug_barrier()  # a row moves to where another thread reads
        tl.store(state_ptrs + rows * HEAD_DIM, new_state, state_mask)

"""The causal convolutions that precede a recurrent layer, all in one launch.

Only a sequence's first tile reads its conv state. The same program writes the saved states and
then the new one, so no program can overwrite what another has yet to read.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..interface import Convolution, ForwardBatch
from .batches import (
    BATCH_ARGUMENTS,
    batch_arguments,
    count_saves,
    count_tiles,
    find_prefill_seq,
    find_tile,
    save_arguments,
    variants_to_launch,
)
from .device import TritonDevice, ceil_div, next_power_of_2, with_strides
from .pages import CacheArgs, state_row

_BLOCK_CHANNELS = tl.constexpr(256)
_MIN_PREFILL_TOKENS = 16  # in a tile


class ConvArgs(NamedTuple):
    """A `Convolution` as one kernel argument."""

    out: Any
    x: Any
    taps: Any
    bias: Any
    state: Any
    NUM_HEADS: Any
    HEAD_DIM: Any
    FIRST_BLOCK: Any  # the convolution's programs, along the grid's second axis
    END_BLOCK: Any


def causal_conv1d(
    device: TritonDevice, convolutions: Sequence[Convolution], batch: ForwardBatch
) -> None:
    (num_taps,) = {len(conv.taps) for conv in convolutions}
    arguments = []
    layer_key = (causal_conv1d,)
    num_blocks = 0
    for conv in convolutions:
        _, num_heads, head_dim = conv.taps.shape
        first_block = num_blocks
        num_blocks += ceil_div(num_heads * head_dim, _BLOCK_CHANNELS.value)
        conv_args = ConvArgs(
            out=with_strides(conv.out),
            x=with_strides(conv.x),
            taps=conv.taps,
            bias=conv.bias,
            state=CacheArgs.of(conv.state),
            NUM_HEADS=tl.constexpr(num_heads),
            HEAD_DIM=tl.constexpr(head_dim),
            FIRST_BLOCK=tl.constexpr(first_block),
            END_BLOCK=tl.constexpr(num_blocks),
        )
        arguments.append(conv_args)
        layer_key += (conv.out, conv.x, conv.bias is None, conv.state.data)
    for is_decode in variants_to_launch(device, batch, layer_key):
        block_tokens = 1 if is_decode else next_power_of_2(num_taps - 1, _MIN_PREFILL_TOKENS)
        device.launch(
            _causal_conv1d,
            (count_tiles(batch, 1, block_tokens, is_decode), num_blocks),
            convolutions=tuple(arguments),
            **batch_arguments(batch),
            **save_arguments(batch, is_decode),
            NUM_TAPS=num_taps,
            IS_DECODE=is_decode,
            BLOCK_TOKENS=block_tokens,
            BLOCK_STATE=next_power_of_2(num_taps - 1),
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


@triton.jit
def _convolve_tile(
    conv: ConvArgs,
    sequence: tl.tuple,
    first_offset: tl.tensor,
    saves: tl.tuple | None,
    NUM_TAPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
) -> None:
    """Convolve this program's tokens and channels. `saves` is (the offsets' pointer, how many)."""
    query_start, query_len, req_slot, min_offset = sequence
    HEAD_DIM: tl.constexpr = conv.HEAD_DIM
    NUM_CHANNELS: tl.constexpr = conv.NUM_HEADS * HEAD_DIM
    block = tl.program_id(1) - conv.FIRST_BLOCK
    channels = (block * _BLOCK_CHANNELS + tl.arange(0, _BLOCK_CHANNELS))[None, :]
    channel_mask = channels < NUM_CHANNELS
    heads = (channels // HEAD_DIM).to(tl.int64)
    columns = channels % HEAD_DIM
    state_ptrs = state_row(conv.state, req_slot, heads, 0) + columns
    x_ptrs = conv.x[0] + query_start * conv.x[1] + heads * conv.x[2] + columns
    source = (x_ptrs, conv.x[1], state_ptrs, min_offset)

    offsets = (first_offset + tl.arange(0, BLOCK_TOKENS))[:, None]
    mask = (offsets < query_len) & channel_mask
    acc = tl.zeros((BLOCK_TOKENS, _BLOCK_CHANNELS), tl.float32)
    for tap in tl.static_range(NUM_TAPS):
        weights = tl.load(conv.taps + tap * NUM_CHANNELS + channels, channel_mask, 0.0)
        inputs = _load_inputs(source, offsets + (tap + 1 - NUM_TAPS), mask, NUM_TAPS, HEAD_DIM)
        acc += inputs * weights
    if conv.bias is not None:
        acc += tl.load(conv.bias + channels, channel_mask, 0.0)
    target = conv.out[0] + (query_start + offsets) * conv.out[1] + heads * conv.out[2] + columns
    tl.store(target, acc * tl.sigmoid(acc), mask)

    if first_offset == 0:
        rows = tl.arange(0, BLOCK_STATE)[:, None]
        state_mask = (rows < NUM_TAPS - 1) & channel_mask
        from_end = rows + 1 - NUM_TAPS
        if saves is not None:
            for save in range(saves[1]):
                end = tl.load(saves[0] + save)
                saved = _load_inputs(source, end + from_end, state_mask, NUM_TAPS, HEAD_DIM)
                saved_ptrs = state_row(conv.state, req_slot, heads, 1 + save) + columns
                tl.store(saved_ptrs + rows * HEAD_DIM, saved, state_mask)
        new_state = _load_inputs(source, query_len + from_end, state_mask, NUM_TAPS, HEAD_DIM)
        tl.debug_barrier()  # a row moves to where another thread reads
        tl.store(state_ptrs + rows * HEAD_DIM, new_state, state_mask)


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "save_offsets"])
def _causal_conv1d(
    convolutions: tl.tuple,
    positions: tl.tensor,
    query_start_loc: tl.tensor,
    req_slots: tl.tensor,
    num_seqs: tl.tensor,
    save_offsets: tl.tensor | None,
    MAX_SAVES: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    IS_DECODE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
) -> None:
    query_start, query_len, req_slot, first_offset, is_idle = find_tile(
        query_start_loc, req_slots, num_seqs, 1, BLOCK_TOKENS, IS_DECODE
    )
    if is_idle:
        return
    # At position 0 the state is stale, and must read as zeros.
    min_offset = tl.where(tl.load(positions + query_start) == 0, 0, 1 - NUM_TAPS)
    sequence = (query_start, query_len, req_slot, min_offset)
    if save_offsets is None:
        saves: tl.constexpr = None
    else:
        seq, _ = find_prefill_seq(query_start_loc, num_seqs, 1, BLOCK_TOKENS)
        num_saves = count_saves(save_offsets, seq, query_len, MAX_SAVES)
        saves = (save_offsets + seq * MAX_SAVES, num_saves)
    block = tl.program_id(1)
    for index in tl.static_range(len(convolutions)):
        if (block >= convolutions[index].FIRST_BLOCK) & (block < convolutions[index].END_BLOCK):
            _convolve_tile(
                convolutions[index],
                sequence,
                first_offset,
                saves,
                NUM_TAPS,
                BLOCK_TOKENS,
                BLOCK_STATE,
            )

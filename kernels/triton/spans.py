"""The KV transfer ops, which copy rows between pages and staging and compute their checksums.

Rows move as 32-bit words, so their dtype does not matter. `StagedRows` defines the checksum.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..interface import StagedRows
from .device import TritonDevice, ceil_div, next_power_of_2, outer_strides

_MAX_TILE_WORDS = 2048
_MAX_TILE_ROWS = 128


def transfer_rows(
    device: TritonDevice,
    op: Literal["gather", "verify", "scatter"],
    staging: Tensor,
    rows: StagedRows,
    num_damaged: Tensor | None = None,
) -> None:
    """Run `op` for every layer and head in one launch. Only `verify` takes `num_damaged`."""
    _, num_layers, num_heads, _, width = rows.data.shape
    num_rows = len(rows.locations)
    row_words = width * rows.data.element_size() // 4
    pages = None if op == "verify" else rows.data.view(torch.int32)
    block_words = min(_MAX_TILE_WORDS, next_power_of_2(row_words))
    block_rows = min(_MAX_TILE_ROWS, _MAX_TILE_WORDS // block_words)
    assert staging.is_contiguous()
    assert num_damaged is None or num_damaged.is_contiguous()
    device.launch(
        _transfer_rows,
        (ceil_div(num_rows, block_rows), num_heads, num_layers),
        staging=staging,
        pages=pages,
        num_damaged=num_damaged,
        locations=rows.locations.contiguous(),
        layers=rows.layers.contiguous(),
        strides=None if pages is None else outer_strides(pages),
        num_rows=num_rows,
        first_head=rows.first_head,
        OP=op,
        ROW_WORDS=row_words,
        BLOCK_ROWS=block_rows,
        BLOCK_WORDS=block_words,
    )


@triton.jit
def mix_bits(x: tl.tensor) -> tl.tensor:
    """Apply MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit(
    do_not_specialize=["staging", "num_damaged", "locations", "layers", "num_rows", "first_head"]
)
def _transfer_rows(
    staging: tl.tensor,
    pages: tl.tensor | None,
    num_damaged: tl.tensor | None,
    locations: tl.tensor,
    layers: tl.tensor,
    strides: tl.tuple,  # of `pages`, or None without them
    num_rows: tl.tensor,
    first_head: tl.tensor,
    OP: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    head = tl.program_id(1).to(tl.int64)
    layer = tl.program_id(2).to(tl.int64)
    row_mask = rows < num_rows
    staged_rows = head * num_rows + rows
    layer_data = (staging + tl.load(layers + 3 * layer)).to(tl.pointer_type(tl.int32))
    staged_ptrs = layer_data + staged_rows * ROW_WORDS
    if OP != "verify":
        page = tl.load(locations + 3 * rows, row_mask, 0).to(tl.int64)
        page_row = tl.load(locations + 3 * rows + 1, row_mask, 0).to(tl.int64)
        offsets = page * strides[0] + layer * strides[1] + head * strides[2] + page_row * strides[3]
        page_ptrs = pages + offsets[:, None]
    else:
        page_ptrs = None

    terms = tl.zeros((BLOCK_ROWS, BLOCK_WORDS), tl.uint32)
    for first_word in range(0, ROW_WORDS, BLOCK_WORDS):
        columns = (first_word + tl.arange(0, BLOCK_WORDS))[None, :]
        mask = row_mask[:, None] & (columns < ROW_WORDS)
        if OP == "gather":
            words = tl.load(page_ptrs + columns, mask, 0)
            tl.store(staged_ptrs[:, None] + columns, words, mask)
        else:
            words = tl.load(staged_ptrs[:, None] + columns, mask, 0)
        if OP == "scatter":
            tl.store(page_ptrs + columns, words, mask)
        else:
            bits = words.to(tl.uint32)
            terms += (bits ^ (bits >> 16)) * (2 * columns + 1).to(tl.uint32)

    if OP != "scatter":
        salted_head = (tl.load(layers + 3 * layer + 2) + first_head + head).to(tl.uint32)
        row_indices = tl.load(locations + 3 * rows + 2, row_mask, 0).to(tl.uint32)
        content_hash = tl.sum(terms, 1) * 0x9E3779B1
        checksums = (content_hash + mix_bits(mix_bits(salted_head) + row_indices)).to(tl.int32)
        layer_checksums = (staging + tl.load(layers + 3 * layer + 1)).to(tl.pointer_type(tl.int32))
        checksum_ptrs = layer_checksums + staged_rows
        if OP == "gather":
            tl.store(checksum_ptrs, checksums, row_mask)
        else:
            is_damaged = row_mask & (tl.load(checksum_ptrs, row_mask, 0) != checksums)
            count = tl.sum(is_damaged.to(tl.int32))
            tl.atomic_add(num_damaged + layer, count, count != 0)

"""Rows between pages and staging. They move as 32-bit words, so their dtype does not matter."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..interface import StagedRows
from .device import Device, outer_strides, padded

_TILE_WORDS, _TILE_ROWS = 2048, 128


def visit(
    device: Device,
    job: Literal["gather", "verify", "scatter"],
    staging: Tensor,
    rows: StagedRows,
    damaged: Tensor | None = None,
) -> None:
    """Do the op of that name, for every layer and head, in one launch."""
    _, layers, heads, _, width = rows.data.shape
    count, words = len(rows.locations), width * rows.data.element_size() // 4
    pages = None if job == "verify" else rows.data.view(torch.int32)
    columns = min(_TILE_WORDS, padded(words))
    tile_rows = min(_TILE_ROWS, _TILE_WORDS // columns)
    assert staging.is_contiguous() and (damaged is None or damaged.is_contiguous())
    device.launch(
        _visit,
        (-(-count // tile_rows), heads, layers),
        *(staging, pages, damaged, rows.locations.contiguous(), rows.layers.contiguous()),
        *(None if pages is None else outer_strides(pages), count, rows.first_head),
        JOB=job,
        WORDS=words,
        ROWS=tile_rows,
        COLUMNS=columns,
    )


@triton.jit
def mix_bits(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit(do_not_specialize=["staging", "damaged", "places", "layers", "count", "first_head"])
def _visit(
    staging: tl.tensor,
    pages: tl.tensor | None,
    damaged: tl.tensor | None,
    places: tl.tensor,
    layers: tl.tensor,
    strides: tl.tuple,  # None with no pages
    count: tl.tensor,
    first_head: tl.tensor,
    JOB: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    head, layer = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    is_row, ranks = rows < count, head * count + rows
    staged = (staging + tl.load(layers + 3 * layer)).to(tl.pointer_type(tl.int32)) + ranks * WORDS
    if JOB != "verify":
        page = tl.load(places + 3 * rows, is_row, 0).to(tl.int64)
        slot = tl.load(places + 3 * rows + 1, is_row, 0).to(tl.int64)
        offsets = page * strides[0] + layer * strides[1] + head * strides[2] + slot * strides[3]
        paged = pages + offsets[:, None]
    else:
        paged = None

    terms = tl.zeros((ROWS, COLUMNS), tl.uint32)
    for done in range(0, WORDS, COLUMNS):
        columns = (done + tl.arange(0, COLUMNS))[None, :]
        inside = is_row[:, None] & (columns < WORDS)
        if JOB == "gather":
            words = tl.load(paged + columns, inside, 0)
            tl.store(staged[:, None] + columns, words, inside)
        else:
            words = tl.load(staged[:, None] + columns, inside, 0)
        if JOB == "scatter":
            tl.store(paged + columns, words, inside)
        else:
            bits = words.to(tl.uint32)
            terms += (bits ^ (bits >> 16)) * (2 * columns + 1).to(tl.uint32)

    if JOB != "scatter":
        salted = (tl.load(layers + 3 * layer + 2) + first_head + head).to(tl.uint32)
        indices = tl.load(places + 3 * rows + 2, is_row, 0).to(tl.uint32)
        sums = (tl.sum(terms, 1) * 0x9E3779B1 + mix_bits(mix_bits(salted) + indices)).to(tl.int32)
        kept = (staging + tl.load(layers + 3 * layer + 1)).to(tl.pointer_type(tl.int32)) + ranks
        if JOB == "gather":
            tl.store(kept, sums, is_row)
        else:
            wrong = tl.sum((is_row & (tl.load(kept, is_row, 0) != sums)).to(tl.int32))
            tl.atomic_add(damaged + layer, wrong, wrong != 0)

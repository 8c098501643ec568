"""How the torch back end finds, reads and writes rows in a paged cache and in staging."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

import torch
from torch import Tensor

from ..core.parallel import STRIPE
from . import fp8
from .interface import ForwardBatch, PagedCache, StagedRows

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def as_integers(data: Tensor) -> Tensor:
    """View a tensor's bits as integers, so that any dtype can be indexed and copied exactly."""
    return data.view(_INTEGER_OF_SIZE[data.element_size()])


def iter_sequences(batch: ForwardBatch) -> Iterator[tuple[int, slice]]:
    """Yield the request slot and the tokens of each sequence that is not padding."""
    starts = batch.query_start_loc.tolist()
    for index, req_slot in enumerate(batch.req_slots.tolist()):
        if req_slot >= 0:
            yield req_slot, slice(starts[index], starts[index + 1])


def iter_states(
    cache: PagedCache, batch: ForwardBatch, num_rows: int
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each sequence's tokens and a view [H, num_rows, -1] of its recurrent state.

    The state of a sequence that starts at position 0 is zeroed first. A sequence that saves states
    comes in several stretches, and its state is copied between them.
    """
    starts = batch.query_start_loc.tolist()
    for req_slot, tokens in iter_sequences(batch):
        pages = cache.block_table[req_slot].tolist()
        state = cache.data[pages[0], :, 0].unflatten(1, (num_rows, -1))
        if batch.positions[tokens.start] == 0:
            state.zero_()
        start = tokens.start
        if batch.save_offsets is not None:
            index = bisect.bisect(starts, start) - 1
            for block, offset in enumerate(filter(None, batch.save_offsets[index].tolist()), 1):
                yield slice(start, tokens.start + offset), state
                cache.data[pages[block]] = cache.data[pages[0]]
                start = tokens.start + offset
        yield slice(start, tokens.stop), state


def is_local(cache: PagedCache, positions: Tensor) -> Tensor:
    """Return which of the positions this DCP rank holds."""
    return positions // STRIPE % cache.dcp_size == cache.dcp_rank


def local_positions(cache: PagedCache, start: int, stop: int) -> Tensor:
    """Return the positions in [start, stop) that this DCP rank holds."""
    positions = torch.arange(start, stop, device=cache.data.device)
    return positions[is_local(cache, positions)]


def locate(cache: PagedCache, req_slot: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the page, and the row within it, of positions that this DCP rank holds."""
    rows_per_page = cache.data.shape[2]
    local_rows = positions // (STRIPE * cache.dcp_size) * STRIPE + positions % STRIPE
    return cache.block_table[req_slot, local_rows // rows_per_page], local_rows % rows_per_page


def read_rows(cache: PagedCache, req_slot: int, positions: Tensor) -> Tensor:
    """Return a request's rows as float32 [..., H, D]."""
    pages, rows = locate(cache, req_slot, positions)
    values = as_integers(cache.data)[pages, :, rows].view(cache.data.dtype)
    scales = None if cache.scales is None else cache.scales[pages, :, rows]
    return fp8.dequantise(values, scales)


def read_single_head(cache: PagedCache, req_slot: int, positions: Tensor) -> Tensor:
    """Return a request's rows as float32 [..., D], from a cache that has one head."""
    return read_rows(cache, req_slot, positions)[..., 0, :]


def write_rows(cache: PagedCache, req_slot: int, positions: Tensor, x: Tensor) -> None:
    """Write x[n, H, D] to a request's rows."""
    pages, rows = locate(cache, req_slot, positions)
    if cache.scales is None:
        cache.data[pages, :, rows] = x.to(cache.data.dtype)
        return
    values, scales = fp8.quantise(x)
    cache.scales[pages, :, rows] = scales
    as_integers(cache.data)[pages, :, rows] = as_integers(values)


def iter_staged_layers(staging: Tensor, rows: StagedRows) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Yield each layer's staged rows [H, n, width] as integers, its checksums [H, n] and salt."""
    _, _, num_heads, _, width = rows.data.shape
    num_rows = len(rows.locations)
    item_size = rows.data.element_size()
    data_bytes = num_heads * num_rows * width * item_size
    checksum_bytes = num_heads * num_rows * 4
    for data_offset, checksum_offset, salt in rows.layers.tolist():
        data = staging[data_offset : data_offset + data_bytes].view(_INTEGER_OF_SIZE[item_size])
        checksums = staging[checksum_offset : checksum_offset + checksum_bytes].view(torch.int32)
        yield data.view(num_heads, num_rows, width), checksums.view(num_heads, num_rows), salt

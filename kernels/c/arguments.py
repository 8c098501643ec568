"""Checks of the tensors that are passed to C, and the fields of the structs that ops share."""

from __future__ import annotations

import torch
from torch import Tensor

from ..interface import ForwardBatch, PagedCache, StagedRows
from .commands import FLOAT_TYPES

# Passed in place of an optional tensor that is None.
ABSENT = torch.empty(0)


def expect(dtype: torch.dtype, shape: tuple[int, ...], *tensors: Tensor) -> None:
    """Assert that each tensor has this dtype and shape."""
    for tensor in tensors:
        assert tensor.dtype is dtype, f"expected {dtype}, got {tensor.dtype}"
        assert tensor.shape == shape, f"expected shape {tuple(shape)}, got {tuple(tensor.shape)}"


def expect_rows(dtype: torch.dtype, shape: tuple[int, ...], *tensors: Tensor) -> None:
    """Like `expect`, and assert that the last dimension is contiguous."""
    expect(dtype, shape, *tensors)
    for tensor in tensors:
        assert tensor.stride()[-1] == 1 or shape[-1] == 1, "the last dimension must be contiguous"


def expect_floats(shape: tuple[int, ...], *tensors: Tensor) -> None:
    expect_rows(torch.float32, shape, *tensors)


def expect_indices(shape: tuple[int, ...], *tensors: Tensor) -> None:
    expect(torch.int32, shape, *tensors)


def optional_floats(shape: tuple[int, ...], tensor: Tensor | None) -> Tensor:
    """Check and return an optional float32 tensor, or return ABSENT if it is None."""
    if tensor is None:
        return ABSENT
    expect_floats(shape, tensor)
    return tensor


def optional_indices(shape: tuple[int, ...], tensor: Tensor | None) -> Tensor:
    """Check and return an optional int32 tensor, or return ABSENT if it is None."""
    if tensor is None:
        return ABSENT
    expect_indices(shape, tensor)
    return tensor


def cache_fields(cache: PagedCache) -> tuple[Tensor | int, ...]:
    """Check a cache, and return the fields of `PagedCache` in cache.h."""
    data = cache.data
    scales = cache.scales
    assert cache.block_table.dtype is torch.int32 and cache.block_table.ndim == 2
    assert 0 <= cache.dcp_rank < cache.dcp_size
    if scales is None:
        assert data.dtype in FLOAT_TYPES, f"a cache of {data.dtype}"
        scales = ABSENT
    else:
        assert data.dtype is torch.float8_e4m3fn, f"scales for a cache of {data.dtype}"
        expect_rows(torch.float32, data.shape[:3], scales[..., 0])
    return data, cache.block_table, scales, cache.dcp_rank, cache.dcp_size


def plain_cache_fields(cache: PagedCache, num_heads: int, width: int) -> tuple[Tensor | int, ...]:
    """Like `cache_fields`, for an op that needs contiguous rows and takes neither fp8 nor DCP."""
    num_pages, _, rows_per_page, _ = cache.data.shape
    expect_rows(cache.data.dtype, (num_pages, num_heads, rows_per_page, width), cache.data)
    assert cache.scales is None and cache.dcp_size == 1
    return cache_fields(cache)


def batch_fields(batch: ForwardBatch, num_tokens: int) -> tuple[Tensor, ...]:
    """Check a batch, and return the fields of `ForwardBatch` in cache.h."""
    num_seqs = batch.req_slots.shape[0]
    expect_indices((num_tokens,), batch.positions, batch.token_req_slots)
    expect_indices((num_seqs,), batch.req_slots)
    expect_indices((num_seqs + 1,), batch.query_start_loc)
    return batch.positions, batch.token_req_slots, batch.query_start_loc, batch.req_slots


def state_fields(
    cache: PagedCache, batch: ForwardBatch, num_tokens: int, num_heads: int, width: int
) -> tuple[Tensor | int, ...]:
    """Check a recurrent op's cache and batch, and return the fields of `States` in recurrent.c."""
    save_offsets = ABSENT
    if batch.save_offsets is not None:
        save_offsets = batch.save_offsets
        expect_indices((len(batch.req_slots), save_offsets.shape[1]), save_offsets)
    fields = plain_cache_fields(cache, num_heads, width)
    return *fields, *batch_fields(batch, num_tokens), save_offsets


def staging_fields(staging: Tensor, rows: StagedRows) -> tuple[Tensor | int, ...]:
    """Check a transfer's arguments, and return the fields of `StagedRows` in transfer.c."""
    _, num_layers, num_heads, _, width = rows.data.shape
    item_size = rows.data.element_size()
    row_bytes = width * item_size
    assert item_size <= 4 and row_bytes % 4 == 0
    expect_rows(torch.uint8, (staging.shape[0],), staging)
    expect_indices((rows.locations.shape[0], 3), rows.locations)
    expect(torch.int64, (num_layers, 3), rows.layers)
    return staging, rows.locations, rows.layers, num_heads, row_bytes, rows.first_head

"""What the C functions assume of their tensors, and the fields of the structs that they share."""

from __future__ import annotations

import torch
from torch import Tensor

from ..interface import ForwardBatch, PagedCache, StagedRows
from .commands import FLOATS

ABSENT = torch.empty(0)


def expect(dtype: torch.dtype, shape: tuple[int, ...], *tensors: Tensor) -> None:
    for tensor in tensors:
        assert tensor.dtype is dtype, f"expected {dtype}, got {tensor.dtype}"
        assert tensor.shape == shape, f"expected shape {tuple(shape)}, got {tuple(tensor.shape)}"


def expect_rows(dtype: torch.dtype, shape: tuple[int, ...], *tensors: Tensor) -> None:
    expect(dtype, shape, *tensors)
    for tensor in tensors:
        assert tensor.stride()[-1] == 1 or shape[-1] == 1, "the last dimension must be contiguous"


def expect_floats(shape: tuple[int, ...], *tensors: Tensor) -> None:
    expect_rows(torch.float32, shape, *tensors)


def expect_indices(shape: tuple[int, ...], *tensors: Tensor) -> None:
    expect(torch.int32, shape, *tensors)


def optional(shape: tuple[int, ...], tensor: Tensor | None) -> Tensor:
    """float32 values, or an empty tensor in their place."""
    if tensor is None:
        return ABSENT
    expect_floats(shape, tensor)
    return tensor


def paged(cache: PagedCache) -> tuple[Tensor | int, ...]:
    """The fields of `Paged` in cache.h."""
    data, scales = cache.data, cache.scales
    assert cache.block_table.dtype is torch.int32 and cache.block_table.ndim == 2
    assert 0 <= cache.dcp_rank < cache.dcp_size
    if scales is None:
        assert data.dtype in FLOATS, f"a cache of {data.dtype}"
        return data, cache.block_table, ABSENT, cache.dcp_rank, cache.dcp_size
    assert data.dtype is torch.float8_e4m3fn, f"scales for a cache of {data.dtype}"
    expect_rows(torch.float32, data.shape[:3], scales[..., 0])
    return data, cache.block_table, scales, cache.dcp_rank, cache.dcp_size


def whole(cache: PagedCache, heads: int, width: int) -> tuple[Tensor | int, ...]:
    """`paged`, for contiguous rows that are neither fp8 nor split by token."""
    pages, _, rows, _ = cache.data.shape
    expect_rows(cache.data.dtype, (pages, heads, rows, width), cache.data)
    assert cache.scales is None and cache.dcp_size == 1
    return paged(cache)


def batched(batch: ForwardBatch, tokens: int) -> tuple[Tensor, ...]:
    """The fields of `Batch` in cache.h."""
    sequences = batch.req_slots.shape[0]
    expect_indices((tokens,), batch.positions, batch.token_req_slots)
    expect_indices((sequences,), batch.req_slots)
    expect_indices((sequences + 1,), batch.query_start_loc)
    return batch.positions, batch.token_req_slots, batch.query_start_loc, batch.req_slots


def staged(staging: Tensor, rows: StagedRows) -> tuple[Tensor | int, ...]:
    """The fields of `Staged` in transfer.c."""
    _, layers, heads, _, width = rows.data.shape
    item = rows.data.element_size()
    assert item <= 4 and width * item % 4 == 0
    expect_rows(torch.uint8, (staging.shape[0],), staging)
    expect_indices((rows.locations.shape[0], 3), rows.locations)
    expect(torch.int64, (layers, 3), rows.layers)
    return staging, rows.locations, rows.layers, heads, width * item, rows.first_head

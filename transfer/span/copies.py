"""Locates each row within a segment, which is the staging side of a gather or a scatter.

Snapshot files store segments as they are, so neither the order nor the salts may change.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...cache.groups import KVCacheGroup
from ...core.dtypes import row_planes
from ...core.parallel import STRIPE
from .manifest import CHECKSUM_BYTES
from .span import rows_in_range
from .work import RankChunk, Segment, TensorSlice

_LAYER_SALT = 0x9E3779B1


@dataclass(frozen=True)
class SliceCopy:
    """The rows that one chunk has of one tensor slice, and where they lie in their segment."""

    tensor_slice: TensorSlice
    layers: np.ndarray
    rows: np.ndarray  # their positions in the sequence
    # [plane, layer, 3]: the offset of the rows, the offset of their checksums, and the salt.
    offsets: np.ndarray


def plan_copies(
    segment: Segment, rank_chunk: RankChunk, groups: tuple[KVCacheGroup, ...]
) -> Iterator[SliceCopy]:
    """Yield a copy for each of a segment's slices that has rows in this chunk."""
    cut = rank_chunk.cut
    present = []
    num_planes = 0
    for tensor_slice in segment.slices:
        piece = tensor_slice.piece
        group = groups[tensor_slice.group]
        first_row = rank_chunk.first_rows[tensor_slice.group]
        needed = rows_in_range(group, first_row, cut.start, cut.stop)
        rows = np.arange(needed.start, needed.stop, dtype=np.int32)
        if piece.dcp_size > 1:
            rows = rows[rows // STRIPE % piece.dcp_size == piece.dcp_rank]
        layers = [layer for layer in piece.layers if cut.first_layer <= layer < cut.stop_layer]
        if len(rows) and layers:
            planes = row_planes(tensor_slice.dtype, group.spec.tensors[tensor_slice.tensor].width)
            present.append((tensor_slice, np.array(layers), rows, planes))
            num_planes += len(planes)

    # [rows or checksums, layer, plane of any slice]. Flattened, this is the order of the payload.
    sizes = np.zeros((2, cut.stop_layer, num_planes), np.int64)
    column = 0
    for tensor_slice, layers, rows, planes in present:
        num_rows = tensor_slice.piece.num_heads * len(rows)
        for _, _, row_bytes in planes:
            sizes[:, layers, column] = [[num_rows * row_bytes], [num_rows * CHECKSUM_BYTES]]
            column += 1
    starts = sizes.cumsum().reshape(sizes.shape) - sizes
    assert sizes.sum() == segment.size

    column = 0
    for tensor_slice, layers, rows, planes in present:
        offsets = np.empty((len(planes), len(layers), 3), np.int64)
        for plane in range(len(planes)):
            plane_name = f"{tensor_slice.piece.name} {plane}".encode()
            salt = zlib.crc32(plane_name, rank_chunk.checksum_seed)
            offsets[plane, :, :2] = starts[:, layers, column].T
            offsets[plane, :, 2] = (salt + layers * _LAYER_SALT) % 2**32
            column += 1
        yield SliceCopy(tensor_slice, layers, rows, offsets)

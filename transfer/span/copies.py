"""Where each row of a parcel lies: the dense, model-layer-order side of a copy."""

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
class Copy:
    """What a chunk has of one strip."""

    strip: TensorSlice
    layers: np.ndarray
    rows: np.ndarray  # their places in the sequence
    # By plane and layer: where the rows begin in the parcel, where their checksums do, the salt.
    offsets: np.ndarray


def copies_of(parcel: Segment, load: RankChunk, groups: tuple[KVCacheGroup, ...]) -> Iterator[Copy]:
    cut, present = load.cut, []
    for strip in parcel.slices:
        piece, group = strip.piece, groups[strip.group]
        needed = rows_in_range(group, load.first_rows[strip.group], cut.start, cut.stop)
        rows = np.arange(needed.start, needed.stop, dtype=np.int32)
        if piece.dcp_size > 1:
            rows = rows[rows // STRIPE % piece.dcp_size == piece.dcp_rank]
        layers = [layer for layer in piece.layers if cut.first_layer <= layer < cut.stop_layer]
        if len(rows) and layers:
            width = group.spec.tensors[strip.tensor].width
            present.append((strip, np.array(layers), rows, row_planes(strip.dtype, width)))

    # For rows and for checksums: a line per layer and a column per plane, in the payload's order.
    sizes = np.zeros((2, cut.stop_layer, sum(len(own) for *_, own in present)), np.int64)
    column = 0
    for strip, layers, rows, own in present:
        for *_, row_bytes in own:
            count = strip.piece.heads * len(rows)
            sizes[:, layers, column] = [[count * row_bytes], [count * CHECKSUM_BYTES]]
            column += 1
    starts = sizes.cumsum().reshape(sizes.shape) - sizes
    assert sizes.sum() == parcel.size

    column = 0
    for strip, layers, rows, own in present:
        offsets = np.empty((len(own), len(layers), 3), np.int64)
        for plane in range(len(own)):
            salt = zlib.crc32(f"{strip.piece.name} {plane}".encode(), load.checksum_seed)
            offsets[plane, :, :2] = starts[:, layers, column].T
            offsets[plane, :, 2] = (salt + layers * _LAYER_SALT) % 2**32
            column += 1
        yield Copy(strip, layers, rows, offsets)

"""A rank's reads and writes of checkpoint files. They block, so each runs on a thread."""

from __future__ import annotations

import io
import itertools
from pathlib import Path

import numpy as np

from ...cache.groups import KVCacheGroup
from ...core.dtypes import row_planes
from ..span import file_format as archive
from ..span.copies import Copy, copies_of
from ..span.manifest import CHECKSUM_BYTES, SpanError
from .commands import FileOp, ReadChunk


def file(order: FileOp) -> None:
    path = Path(order.path)
    with archive.blaming(path):
        match order.action:
            case "begin":
                archive.begin(path, order.header)
            case "finish":
                archive.finish(path, order.header, order.index)
            case "discard":
                archive.discard(path, order.header)
            case "prune":
                archive.prune(path, order.header)


def write(path: str, position: int, data: np.ndarray) -> None:
    with archive.blaming(path), archive.draft_of(Path(path)).open("r+b") as stream:
        stream.seek(position)
        stream.write(data.data)


def read(order: ReadChunk, groups: tuple[KVCacheGroup, ...]) -> list[bytes]:
    """The load's parcels. Rows are only moved, along with the checksums that they were saved with.

    So a row that lands in the wrong place, or in none, fails like one that is damaged.
    """
    load = order.rank_chunk
    segments = [np.zeros(parcel.size, np.uint8) for parcel in load.segments]
    wanted = [
        (copy, data)
        for parcel, data in zip(load.segments, segments, strict=True)
        for copy in copies_of(parcel, load, groups)
    ]
    for stowed in order.saved_chunks:
        for parcel in stowed.segments:
            pairs = itertools.product(copies_of(parcel, stowed, groups), wanted)
            if not (pairs := [(held, *own) for held, own in pairs if _meet(held, own[0])]):
                continue
            path = order.paths[parcel.sender_rank]
            with archive.blaming(path), io.FileIO(path) as stream:
                for held, copy, data in pairs:
                    width = groups[copy.strip.group].spec.tensors[copy.strip.tensor].width
                    _read_common(stream, parcel.remote_offset, held, copy, data, width)
    return [data.tobytes() for data in segments]


def _meet(one: Copy, other: Copy) -> bool:
    """Whether they have a tensor, a head and a layer in common."""
    return (
        (one.strip.group, one.strip.tensor) == (other.strip.group, other.strip.tensor)
        and bool(_common_heads(one, other))
        and max(one.layers[0], other.layers[0]) <= min(one.layers[-1], other.layers[-1])
    )


def _common_heads(*copies: Copy) -> range:
    pieces = [copy.strip.piece for copy in copies]
    return range(max(p.first_head for p in pieces), min(p.first_head + p.num_heads for p in pieces))


def _read_common(
    stream: io.FileIO, start: int, held: Copy, copy: Copy, data: np.ndarray, width: int
) -> None:
    """`held` lies in a parcel at `start` in the file, and `copy` in `data`."""
    _, *layers = np.intersect1d(held.layers, copy.layers, assume_unique=True, return_indices=True)
    _, rows, places = np.intersect1d(held.rows, copy.rows, assume_unique=True, return_indices=True)
    if not len(rows):
        return
    heads, piece = _common_heads(held, copy), copy.strip.piece
    into = slice(heads.start - piece.first_head, heads.stop - piece.first_head)
    # For each head, one run of rows: from the first that is wanted to the last.
    firsts = [(head - held.strip.piece.first_head) * len(held.rows) + rows[0] for head in heads]
    count, picked = rows[-1] + 1 - rows[0], rows - rows[0]
    for plane, (*_, row_bytes) in enumerate(row_planes(copy.strip.dtype, width)):
        for theirs, ours in zip(*layers, strict=True):
            for column, size in enumerate((row_bytes, CHECKSUM_BYTES)):
                runs = np.empty((len(heads), count, size), np.uint8)
                for run, first in zip(runs, firsts, strict=True):
                    stream.seek(start + held.offsets[plane, theirs, column] + first * size)
                    if stream.readinto(run.data) != run.nbytes:
                        raise SpanError(f"{stream.name}: cut short")
                at, shape = (
                    copy.offsets[plane, ours, column],
                    (piece.num_heads, len(copy.rows), size),
                )
                target = data[at : at + shape[0] * shape[1] * size].reshape(shape)
                target[into, places] = runs if count == len(rows) else runs[:, picked]

"""A rank's reads and writes of snapshot files. They block, so callers run them on a thread."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np

from ...cache.groups import KVCacheGroup
from ...core.dtypes import row_planes
from ..span import file_format
from ..span.copies import SliceCopy, plan_copies
from ..span.manifest import CHECKSUM_BYTES, SpanError
from ..span.work import Segment
from .commands import FileOp, ReadChunk


def run_file_op(command: FileOp) -> None:
    path = Path(command.path)
    with file_format.as_span_error(path):
        match command.action:
            case "begin":
                file_format.begin(path, command.header)
            case "finish":
                file_format.finish(path, command.header, command.index)
            case "discard":
                file_format.discard(path, command.header)
            case "prune":
                file_format.prune(path, command.header)


def write_segment(path: str, position: int, data: np.ndarray) -> None:
    """Write into the unfinished file that will be named `path`."""
    temporary = file_format.temporary_path(Path(path))
    with file_format.as_span_error(path), temporary.open("r+b") as stream:
        stream.seek(position)
        stream.write(data.data)


def read_segments(command: ReadChunk, groups: tuple[KVCacheGroup, ...], memory: np.ndarray) -> None:
    """Assemble this rank's share of a chunk in `memory`, from the files that have its rows.

    Rows keep the checksums with which they were saved. So a row that lands in the wrong place, or
    is never read, fails verification just as a damaged one does.
    """
    rank_chunk = command.rank_chunk
    targets = []
    for segment in rank_chunk.segments:
        buffer = memory[segment.local_offset : segment.local_offset + segment.size]
        if not _read_whole_segment(command, segment, buffer):
            buffer.fill(0)
            targets += [(copy, buffer) for copy in plan_copies(segment, rank_chunk, groups)]
    if not targets:
        return

    for saved_chunk in command.saved_chunks:
        for segment in saved_chunk.segments:
            overlaps = [
                (saved, wanted, buffer)
                for saved in plan_copies(segment, saved_chunk, groups)
                for wanted, buffer in targets
                if _overlap(saved, wanted)
            ]
            if not overlaps:
                continue
            path = command.paths[segment.sender_rank]
            with file_format.as_span_error(path), io.FileIO(path) as stream:
                for saved, wanted, buffer in overlaps:
                    tensor_slice = wanted.tensor_slice
                    _read_common_rows(
                        stream=stream,
                        segment_start=segment.remote_offset,
                        saved=saved,
                        wanted=wanted,
                        buffer=buffer,
                        width=groups[tensor_slice.group].spec.tensors[tensor_slice.tensor].width,
                    )


def _read_whole_segment(command: ReadChunk, wanted: Segment, buffer: np.ndarray) -> bool:
    """Read a segment in one call, if it was saved with the same cut and layout. Return if so."""
    for saved_chunk in command.saved_chunks:
        for saved in saved_chunk.segments:
            is_same = (saved.size, saved.slices) == (wanted.size, wanted.slices)
            if is_same and saved_chunk.cut == command.rank_chunk.cut:
                path = command.paths[saved.sender_rank]
                with file_format.as_span_error(path), io.FileIO(path) as stream:
                    stream.seek(saved.remote_offset)
                    if stream.readinto(buffer.data) != saved.size:
                        raise SpanError(f"{path}: cut short")
                return True
    return False


def _overlap(a: SliceCopy, b: SliceCopy) -> bool:
    """Return whether two copies have a tensor, a head and a layer in common."""
    return (
        a.tensor_slice.group == b.tensor_slice.group
        and a.tensor_slice.tensor == b.tensor_slice.tensor
        and len(_common_heads(a, b)) > 0
        and max(a.layers[0], b.layers[0]) <= min(a.layers[-1], b.layers[-1])
    )


def _common_heads(a: SliceCopy, b: SliceCopy) -> range:
    pieces = (a.tensor_slice.piece, b.tensor_slice.piece)
    start = max(piece.first_head for piece in pieces)
    stop = min(piece.first_head + piece.num_heads for piece in pieces)
    return range(start, stop)


def _common_indices(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in `a`, and those in `b`, of the values that both have."""
    _, in_a, in_b = np.intersect1d(a, b, assume_unique=True, return_indices=True)
    return in_a, in_b


def _read_common_rows(
    stream: io.FileIO,
    segment_start: int,
    saved: SliceCopy,
    wanted: SliceCopy,
    buffer: np.ndarray,
    width: int,
) -> None:
    """Read the rows that `saved` and `wanted` have in common, and their checksums.

    `saved` lies in the segment at `segment_start` in the file, and `wanted` lies in `buffer`.
    """
    saved_layers, wanted_layers = _common_indices(saved.layers, wanted.layers)
    saved_rows, wanted_rows = _common_indices(saved.rows, wanted.rows)
    if not len(saved_rows):
        return
    heads = _common_heads(saved, wanted)
    piece = wanted.tensor_slice.piece
    wanted_heads = slice(heads.start - piece.first_head, heads.stop - piece.first_head)
    num_target_rows = piece.num_heads * len(wanted.rows)

    # Each head is read as one run of rows, from the first that is wanted to the last.
    first_saved_head = saved.tensor_slice.piece.first_head
    run_starts = [(head - first_saved_head) * len(saved.rows) + saved_rows[0] for head in heads]
    run_length = saved_rows[-1] + 1 - saved_rows[0]
    rows_in_run = slice(None) if run_length == len(saved_rows) else saved_rows - saved_rows[0]

    for plane, (_, _, row_bytes) in enumerate(row_planes(wanted.tensor_slice.dtype, width)):
        for saved_layer, wanted_layer in zip(saved_layers, wanted_layers, strict=True):
            for column, item_bytes in enumerate((row_bytes, CHECKSUM_BYTES)):
                file_start = segment_start + saved.offsets[plane, saved_layer, column]
                runs = np.empty((len(heads), run_length, item_bytes), np.uint8)
                for run, run_start in zip(runs, run_starts, strict=True):
                    stream.seek(file_start + run_start * item_bytes)
                    if stream.readinto(run.data) != run.nbytes:
                        raise SpanError(f"{stream.name}: cut short")
                target_start = wanted.offsets[plane, wanted_layer, column]
                target = buffer[target_start : target_start + num_target_rows * item_bytes]
                target = target.reshape(piece.num_heads, len(wanted.rows), item_bytes)
                target[wanted_heads, wanted_rows] = runs[:, rows_in_run]

"""Reads and writes the headers of safetensors files, and puts finished files in place safely.

Model checkpoints, weight shards and cache snapshots all use this module rather than the
safetensors library. The library's writer needs every tensor in memory at once, whereas shards and
snapshots are streamed. Its reader gives out no byte offsets, which a rank needs in order to read
only its own slices.

A file is the length of the header's text (8 bytes, little-endian), that text (JSON), and then the
tensors' bytes with no padding between them.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

LENGTH_BYTES = 8  # the size of the length that precedes a header's text
_ALIGNMENT = 8
_METADATA_KEY = "__metadata__"


class TensorInfo(NamedTuple):
    """What a header says about one tensor, apart from its position."""

    dtype: str  # as safetensors names it, such as "BF16"
    shape: tuple[int, ...]
    num_bytes: int


@dataclass(frozen=True)
class SafetensorsHeader:
    """A header that has been parsed, but not yet checked against the rest of its file."""

    encoded: bytes  # exactly as in the file, including the length
    metadata: dict[str, str]
    entries: dict[str, Any]  # each tensor's JSON, unchecked
    file_bytes: int

    def locate_tensors(self) -> dict[str, tuple[TensorInfo, int]]:
        """Return each tensor's description and its offset from the start of the file.

        Raises ValueError if an entry is malformed or lies outside the file.
        """
        data_start = len(self.encoded)
        tensors = {}
        try:
            for name, entry in self.entries.items():
                start, stop = (data_start + offset for offset in entry["data_offsets"])
                if not data_start <= start <= stop <= self.file_bytes:
                    raise ValueError(
                        f"it has {self.file_bytes} bytes, but {name} ends at byte {stop}"
                    )
                info = TensorInfo(entry["dtype"], tuple(entry["shape"]), stop - start)
                tensors[name] = (info, start)
        except (KeyError, TypeError) as error:
            raise ValueError(str(error)) from None
        return tensors


def read_header(path: Path, max_bytes: int | None = None) -> SafetensorsHeader:
    """Read a file's header, which may take at most `max_bytes`, including its length.

    Raises OSError if the file cannot be read, and ValueError if it has no valid header.
    """
    with path.open("rb") as stream:
        file_bytes = os.fstat(stream.fileno()).st_size
        prefix = stream.read(LENGTH_BYTES)
        text_bytes = int.from_bytes(prefix, "little")
        if LENGTH_BYTES + text_bytes > file_bytes:
            raise ValueError("it ends before its header does")
        if max_bytes is not None and LENGTH_BYTES + text_bytes > max_bytes:
            raise ValueError(f"its header is longer than {max_bytes} bytes")
        text = stream.read(text_bytes)
    entries = json.loads(text)
    if not isinstance(entries, dict):
        raise ValueError("its header is not a JSON object")
    metadata = entries.pop(_METADATA_KEY, None) or {}
    if not isinstance(metadata, dict):
        raise ValueError("its metadata is not a JSON object")
    return SafetensorsHeader(prefix + text, metadata, entries, file_bytes)


def encode_header(
    metadata: Mapping[str, str], tensors: Mapping[str, TensorInfo], min_bytes: int = 0
) -> bytes:
    """Return the header, including its length, for tensors that follow it in the given order.

    Spaces pad it to `min_bytes` and to a multiple of 8. The spelling must never change, because
    shards and snapshots on users' disks are verified against these exact bytes.
    """
    header: dict[str, Any] = {_METADATA_KEY: dict(metadata)}
    start = 0
    for name, tensor in tensors.items():
        stop = start + tensor.num_bytes
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode().ljust(min_bytes - LENGTH_BYTES)
    text += b" " * (-len(text) % _ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def write_atomically(path: Path, temporary: Path, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `temporary`, and then commit that file as `path`."""
    with temporary.open("wb") as stream:
        stream.writelines(chunks)
        commit_file(stream, temporary, path)


def commit_file(stream: BinaryIO, temporary: Path, path: Path) -> None:
    """Sync and close `stream`, which has `temporary` open, and rename that file to `path`.

    After a crash at any point, `path` is either as it was before or complete.
    """
    stream.flush()
    os.fsync(stream.fileno())
    stream.close()
    temporary.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""One rank's snapshot file, as docs/internals/snapshots.md specifies it.

Later releases must open these files, and the field names of the structs here are their JSON keys.

A file is streamed. The rows are written as they are gathered, then the index, and last the header,
which has a fixed size. Until then the file has a temporary name.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from ...cache.keys import sampled_identity
from ...core import safetensors_io
from ...core.names import TEMPORARY, parse_file_name
from .manifest import Chunk, SpanEntry, SpanError, SpanPart

FORMAT = "kvspan-cache"
VERSION = "1"
HEADER_BYTES = 1024  # including the eight bytes that give its length
KEY_BYTES = 32


class SnapshotRecord(Struct, frozen=True):
    """One saved span, which resumes a prefix at `stop` but omits the rows of earlier records."""

    start: int
    window_start: int
    stop: int
    keys: bytes  # the prefix keys of `start`, of each whole unit after it and of `stop`, each once
    parent: int | None  # the record that has the rows just before `start`
    base: int | None  # the record that stops at `window_start`
    chunks: tuple[Chunk, ...]  # their offsets count from the start of each rank's file

    @property
    def key(self) -> bytes:
        """The prefix key of `stop`."""
        return self.keys[-KEY_BYTES:]


class SnapshotIndex(Struct, frozen=True):
    """A snapshot's table of contents, which is the same in the files of all ranks."""

    tp: int
    pp: int
    dcp: int
    roundings: tuple[str, ...]  # the dtypes that its keys and values may have been rounded to
    tensors: tuple[SpanEntry, ...]  # the entries of a span of no tokens
    parts: tuple[SpanPart, ...]
    records: tuple[SnapshotRecord, ...]  # the most valuable first


class SnapshotHeader(Struct, frozen=True):
    """The metadata of one file. An unfinished file has the header of an empty one."""

    model: str
    save: str  # a random id, shared by the files that were written together
    rank: int
    rows_bytes: int
    index_bytes: int
    index_sha256: str

    def encode(self) -> bytes:
        """Return the header's only valid spelling, so that no byte of it can change unnoticed."""
        metadata = {"format": FORMAT, "version": VERSION}
        metadata |= {name: str(value) for name, value in msgspec.structs.asdict(self).items()}
        metadata["sha256"] = sha256_hex(" ".join(metadata.values()).encode())
        tensors = {
            "rows": safetensors_io.TensorInfo("U8", (self.rows_bytes,), self.rows_bytes),
            "index": safetensors_io.TensorInfo("U8", (self.index_bytes,), self.index_bytes),
        }
        return safetensors_io.encode_header(metadata, tensors, min_bytes=HEADER_BYTES)


def sha256_hex(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def temporary_path(path: Path) -> Path:
    """Return the name that a file has until it is finished."""
    return path.with_name(path.name + TEMPORARY)


@contextlib.contextmanager
def as_span_error(path: Path | str) -> Iterator[None]:
    """Raise any OSError as a SpanError that names `path`, so that it costs only a recompute."""
    try:
        yield
    except OSError as error:
        raise SpanError(f"{path}: {error.strerror or error}") from None


def read_header(path: Path) -> SnapshotHeader:
    """Read a file's header. Raise SpanError if it is damaged or of another version."""
    header = None
    with as_span_error(path):
        try:
            raw = safetensors_io.read_header(path, max_bytes=HEADER_BYTES)
            version = raw.metadata["version"]
            if version == VERSION:
                header = msgspec.convert(raw.metadata, SnapshotHeader, strict=False)
        except (ValueError, KeyError):
            raise SpanError(f"{path}: its header is damaged or cut short") from None
    if header is None:
        raise SpanError(f"{path}: has format version {version}; this kvspan reads {VERSION}")
    if header.encode() != raw.encoded:
        raise SpanError(f"{path}: its header is damaged")
    return header


def read_index(path: Path, header: SnapshotHeader) -> bytes:
    """Read a file's encoded index. Raise SpanError if it is damaged, or the file's size is wrong.

    The rows are not checked here, since they have checksums of their own.
    """
    index_start = HEADER_BYTES + header.rows_bytes
    expected_size = index_start + header.index_bytes
    with as_span_error(path), path.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        if size != expected_size:
            raise SpanError(f"{path}: has {size:,} bytes, not {expected_size:,}")
        stream.seek(index_start)
        index = stream.read()
    if sha256_hex(index) != header.index_sha256:
        raise SpanError(f"{path}: its index is damaged")
    return index


def begin(path: Path, header: SnapshotHeader) -> None:
    """Create the temporary file, and remove any that this worker left behind when it was killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for earlier in _earlier_files(path, header):
        if earlier.name.endswith(TEMPORARY):
            earlier.unlink(missing_ok=True)  # its other ranks remove them too
    # Creating the temporary file reserves the final name. Prompts can be inferred from a KV cache,
    # so only the owner may read it.
    temporary = temporary_path(path)
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as stream:
            if path.exists():
                raise FileExistsError("another deployment has just taken this name")
            stream.write(header.encode())
    except OSError:
        temporary.unlink()
        raise


def finish(path: Path, header: SnapshotHeader, index: bytes) -> None:
    """Write the index and the final header, and give the file its name."""
    temporary = temporary_path(path)
    with temporary.open("r+b") as stream:
        stream.seek(HEADER_BYTES + header.rows_bytes)
        stream.write(index)
        stream.seek(0)
        stream.write(header.encode())
        safetensors_io.commit_file(stream, temporary, path)


def discard(path: Path, header: SnapshotHeader) -> None:
    """Remove the file of a failed save, whether or not it was finished."""
    for file in (temporary_path(path), path):
        with contextlib.suppress(SpanError):
            if read_header(file).save == header.save:
                file.unlink()


def prune(path: Path, header: SnapshotHeader) -> None:
    """Remove the earlier generations, of any layout, that this file's snapshot replaces."""
    for earlier in _earlier_files(path, header):
        earlier.unlink(missing_ok=True)


def is_of_model(header: SnapshotHeader, identity: str) -> bool:
    """Return whether a file is of this model, as far as the identity in its header can tell."""
    return header.model in (identity, sampled_identity(identity))


def _earlier_files(path: Path, header: SnapshotHeader) -> list[Path]:
    """Return the older files of the same worker that are known to be of the same model."""
    current = parse_file_name(path.name)
    assert current
    files = []
    for file in path.parent.iterdir():
        name = parse_file_name(file.name)
        if name and name.worker == current.worker and name.generation < current.generation:
            with contextlib.suppress(SpanError):
                if is_of_model(read_header(file), header.model):
                    files.append(file)
    return files

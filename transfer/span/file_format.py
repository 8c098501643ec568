"""One rank's checkpoint file. docs/checkpoints.md has the format, which later releases must open.

It is a safetensors file, written and read here because it streams: the rows go out as they are
gathered, the index after them, and the header, which has a fixed size, last.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from ...core import safetensors_io
from ...core.names import TEMPORARY, parse_file_name
from .manifest import Chunk, SpanEntry, SpanError, SpanPart

FORMAT, VERSION = "kvspan-cache", "1"
HEADER_BYTES = 1024  # the eight that give its length included
KEY_BYTES = 32


class SnapshotRecord(Struct, frozen=True):
    """One span: what resumes a prefix at `stop`, less what earlier records hold of it."""

    start: int
    window_start: int
    stop: int
    keys: bytes  # that name `start`, each whole unit after it, and `stop`, each once
    parent: int | None  # the record with the rows just before `start`
    base: int | None  # the record that stops at `window_start`
    chunks: tuple[Chunk, ...]  # their offsets count from the start of the holders' files

    @property
    def key(self) -> bytes:
        return self.keys[-KEY_BYTES:]


class SnapshotIndex(Struct, frozen=True):
    """The same in the files of all ranks."""

    tp: int
    pp: int
    dcp: int
    roundings: tuple[str, ...]  # the dtypes that its keys and values may have been rounded to
    tensors: tuple[SpanEntry, ...]  # as in a span of no tokens
    parts: tuple[SpanPart, ...]
    records: tuple[SnapshotRecord, ...]  # the most valuable first


class SnapshotHeader(Struct, frozen=True):
    """What a header says. A draft's is that of an empty file."""

    model: str
    save: str  # random, and shared by the files that were written together
    rank: int
    rows_bytes: int
    index_bytes: int
    index_sha256: str

    def header(self) -> bytes:
        """It has only this one form, so that no byte of it can change unnoticed."""
        metadata = {"format": FORMAT, "version": VERSION}
        metadata |= {name: str(value) for name, value in msgspec.structs.asdict(self).items()}
        metadata["sha256"] = digest(" ".join(metadata.values()).encode())
        tensors = {
            "rows": safetensors_io.TensorInfo("U8", (self.rows_bytes,), self.rows_bytes),
            "index": safetensors_io.TensorInfo("U8", (self.index_bytes,), self.index_bytes),
        }
        return safetensors_io.encode_header(metadata, tensors, min_bytes=HEADER_BYTES)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def draft_of(path: Path) -> Path:
    return path.with_name(path.name + TEMPORARY)


@contextlib.contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    """What goes wrong with a file costs a recompute, like any span that does not arrive."""
    try:
        yield
    except OSError as error:
        raise SpanError(f"{path}: {error.strerror or error}") from None


def read_label(path: Path) -> SnapshotHeader:
    try:
        with blaming(path):
            header = safetensors_io.read_header(path, max_bytes=HEADER_BYTES)
        metadata = header.metadata
        version = metadata["version"]
        label = (
            msgspec.convert(metadata, SnapshotHeader, strict=False) if version == VERSION else None
        )
    except SpanError:
        raise
    except (ValueError, LookupError, TypeError):
        raise SpanError(f"{path}: its header is damaged or cut short") from None
    if label is None:
        raise SpanError(f"{path}: has format version {version}; this kvspan reads {VERSION}")
    if label.header() != header.encoded:
        raise SpanError(f"{path}: its header is damaged")
    return label


def read_index(path: Path, label: SnapshotHeader) -> bytes:
    """Raises SpanError unless the file is whole, but for the rows, which have their checksums."""
    with blaming(path), path.open("rb") as stream:
        size, start = stream.seek(0, os.SEEK_END), HEADER_BYTES + label.rows_bytes
        if size != start + label.index_bytes:
            raise SpanError(f"{path}: has {size:,} bytes, not {start + label.index_bytes:,}")
        stream.seek(start)
        index = stream.read()
    if digest(index) != label.index_sha256:
        raise SpanError(f"{path}: its index is damaged")
    return index


def begin(path: Path, label: SnapshotHeader) -> None:
    """Open a draft, in place of any that this rank was killed over."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for old in _earlier(path, label):
        if old.name.endswith(TEMPORARY):
            old.unlink()
    # Whoever has the draft has the name. A cache gives its prompts away, so others may not read it.
    descriptor = os.open(draft_of(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as stream:
            if path.exists():
                raise FileExistsError("another deployment has just taken this name")
            stream.write(label.header())
    except OSError:
        draft_of(path).unlink()
        raise


def finish(path: Path, label: SnapshotHeader, index: bytes) -> None:
    with draft_of(path).open("r+b") as stream:
        stream.seek(HEADER_BYTES + label.rows_bytes)
        stream.write(index)
        stream.seek(0)
        stream.write(label.header())
        safetensors_io.commit_file(stream, draft_of(path), path)


def discard(path: Path, label: SnapshotHeader) -> None:
    """Remove what a save that failed has left, however far it got."""
    for file in (draft_of(path), path):
        with contextlib.suppress(SpanError):
            if read_label(file).save == label.save:
                file.unlink()


def prune(path: Path, label: SnapshotHeader) -> None:
    for old in _earlier(path, label):
        old.unlink(missing_ok=True)


def _earlier(path: Path, label: SnapshotHeader) -> list[Path]:
    """Older files of the same owner that are known to be of the same model."""
    own, found = parse_file_name(path.name), []
    assert own
    for file in path.parent.iterdir():
        name = parse_file_name(file.name)
        if name and name.owner == own.owner and name.generation < own.generation:
            with contextlib.suppress(SpanError):
                if read_label(file).model == label.model:
                    found.append(file)
    return found

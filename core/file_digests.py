"""Finds the SHA-256 of files, and reads a large one only if nobody has hashed it yet.

The hub identifies large files by their SHA-256 too. So a model has the same digests whether they
come from the hub's records or from its bytes.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from .errors import ConfigError

log = logging.getLogger(__name__)

_SHA256 = "[0-9a-f]{64}"
_MAX_THREADS = 32
_MIN_REMEMBERED_BYTES = 16 << 20
_MIN_LOGGED_BYTES = 1 << 30
# The steps in which file systems count time. Some keep only whole seconds, or even ones.
_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0


class FileStamp(NamedTuple):
    """What tells one version of a file from the next. No program can set `changed_ns` back."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int

    @classmethod
    def of(cls, file: Path | int) -> FileStamp:
        """Return the stamp of a path, or of an open file's descriptor."""
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


@contextlib.contextmanager
def open_unchanged(file: Path, stamp: FileStamp) -> Iterator[BinaryIO]:
    """Open a file, and raise a ConfigError unless it has this stamp before and after the block."""
    changed = ConfigError(f"{file}: changed while it was being read")
    try:
        with file.open("rb") as stream:
            if FileStamp.of(stream.fileno()) != stamp:
                raise changed
            yield stream
            if FileStamp.of(stream.fileno()) != stamp:
                raise changed
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None


def digest_files(stamps: Mapping[Path, FileStamp]) -> dict[Path, str]:
    """Return the SHA-256 of each file, which must still have its stamp. Hashes them in parallel."""
    pool = ThreadPoolExecutor(_MAX_THREADS, "kvspan-hash")
    try:
        return dict(zip(stamps, pool.map(_digest_file, stamps, stamps.values()), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def digest_matching(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 of each of a folder's files that match a pattern, by file name."""
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    digests = digest_files({file: FileStamp.of(file) for file in sorted(files)})
    return {file.name: digest for file, digest in digests.items()}


class FolderContents(NamedTuple):
    """The digests that some files of a folder had when a model was opened."""

    folder: Path
    patterns: tuple[str, ...]
    digests: dict[str, str]  # by file name

    @classmethod
    def record(cls, folder: Path, patterns: Iterable[str]) -> FolderContents:
        patterns = tuple(patterns)
        return cls(folder, patterns, digest_matching(folder, patterns))

    def check(self) -> None:
        """Raise a ConfigError if a file was changed, added or removed. Call it after reading."""
        current = digest_matching(self.folder, self.patterns)
        differences = current.items() ^ self.digests.items()
        if differences:
            name, _ = min(differences)
            raise changed_since_start(self.folder / name)


def changed_since_start(path: Path) -> ConfigError:
    return ConfigError(
        f"{path}: has changed since kvspan opened the model. Put the earlier version back, or "
        "start kvspan again to use the new one"
    )


@functools.lru_cache(maxsize=4096)
def _digest_file(file: Path, stamp: FileStamp) -> str:
    with open_unchanged(file, stamp) as stream:
        digest = _find_hub_digest(file, stamp)
        if digest:
            return digest
        if stamp.size < _MIN_REMEMBERED_BYTES:
            return _hash(file, stream, stamp)
    return _recall_or_hash(file, stamp)


def _find_hub_digest(file: Path, stamp: FileStamp) -> str | None:
    """Return the digest that the hub's client recorded, unless the file has been touched since."""
    if file.is_symlink():  # in the hub cache, a link to a blob that is named after its digest
        match = re.fullmatch(rf"\.\./\.\./blobs/({_SHA256})", str(file.readlink()))
        link = file.lstat()
        untouched = stamp.modified_ns <= link.st_mtime_ns and stamp.changed_ns <= link.st_ctime_ns
        return match[1] if match and untouched else None
    # `hf download --local-dir` notes each file's commit, digest and time of download.
    note = file.parent / ".cache" / "huggingface" / "download" / f"{file.name}.metadata"
    with contextlib.suppress(OSError, ValueError):
        _, digest, seconds = note.read_text().split()
        if re.fullmatch(_SHA256, digest) and stamp.changed_ns <= float(seconds) * 1e9:
            return digest
    return None


def _recall_or_hash(file: Path, stamp: FileStamp) -> str:
    """Return the digest that is remembered for this version of a file, or find and remember it."""
    prefix = " ".join(map(str, stamp))
    with contextlib.ExitStack() as stack:
        record = None
        try:
            record = stack.enter_context(_lock_record(file))
            match = re.fullmatch(rf"{prefix} ({_SHA256})\n", record.read())
            if match:
                return match[1]
        except OSError as error:
            log.warning(
                "%s is hashed at every start, as its digest cannot be kept: %s", file, error
            )
        with open_unchanged(file, stamp) as stream:
            digest = _hash(file, stream, stamp)
        if record:
            with contextlib.suppress(OSError):  # a full disk only costs the next start some time
                os.ftruncate(record.fileno(), 0)
                os.write(record.fileno(), f"{prefix} {digest}\n".encode())
        return digest


@contextlib.contextmanager
def _lock_record(file: Path) -> Iterator[TextIO]:
    """Open a file's record. The lock makes the ranks of a node wait while one of them hashes."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = cache / "kvspan" / "digests"
    folder.mkdir(parents=True, exist_ok=True)
    name = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()
    with (folder / name).open("a+", errors="replace") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        yield record


def _hash(file: Path, stream: BinaryIO, stamp: FileStamp) -> str:
    # A second write within one tick would leave the stamp as it is, so let the tick pass first.
    tick = _FINE_TICK_SECONDS if stamp.changed_ns % 10**9 else _COARSE_TICK_SECONDS
    age = time.time() - stamp.changed_ns / 1e9
    time.sleep(min(max(tick - age, 0), tick))
    if stamp.size >= _MIN_LOGGED_BYTES:
        log.info("Hashing %s (%.1f GB)", file, stamp.size / 1e9)
    return hashlib.file_digest(stream, "sha256").hexdigest()  # pyright: ignore[reportArgumentType]

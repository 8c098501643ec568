"""Keeps a store within its size, however many processes write to it. Every call here blocks.

The ledger is one small file that holds the folder's total size, and is also the writers' lock. It
is raised before a file is created and lowered after one is removed, so a process that is killed can
leave it only too high. Each scan of the folder sets it right.
"""

from __future__ import annotations

import contextlib
import fcntl
import heapq
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

SHARD_DIGITS = 3  # A file lies in the sub-folder that is named after the start of its name.
LEDGER = "ledger"
_SHARD_NAME = re.compile(rf"[0-9a-f]{{{SHARD_DIGITS}}}")
_FILE_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-z]+)*")
_LEDGER_BYTES = 30
_MAX_VICTIMS = 1 << 16  # The oldest files, which one scan remembers for later evictions.


class Budget:
    """The size limit of one folder, whose least recently used files are evicted."""

    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        self.used_bytes = 0  # By all processes, when this one last held the lock.
        self.evicted_bytes = 0  # By this process.
        self.evicted_until = 0  # The latest time of use, in nanoseconds, of a file that it evicted.
        self._folder = folder
        self._victims: list[tuple[int, str]] = []  # (time of use, path), the oldest last

    def refresh(self) -> None:
        """Read `used_bytes`. The folder is scanned only if its ledger is missing or damaged."""
        with self._lock():
            pass

    def create(self, path: Path, size: int, keep_from: int, check: Callable[[], None]) -> bool:
        """Make room for a new file, and create it at its full size. Return False without room.

        Files that were used at or after the time `keep_from` are not evicted for it. `check` is
        called first, under the lock, and may raise.
        """
        if size > self.size:
            return False
        with self._lock() as ledger:
            check()
            if not self._make_room(size, keep_from):
                return False
            self.used_bytes += size
            _write_total(ledger, self.used_bytes)
            try:
                _create_private_file(path, size)
            except OSError:
                self.used_bytes -= size
                raise
        return True

    def rename(self, source: Path, target: Path) -> None:
        """Rename a file under the lock, so that no scan can miss it."""
        with self._lock():
            source.replace(target)

    def remove(self, path: Path) -> None:
        """Remove a file, if it is still there, and give its bytes back."""
        with self._lock(), contextlib.suppress(FileNotFoundError):
            size = path.stat().st_size
            path.unlink()
            self.used_bytes -= size

    @contextlib.contextmanager
    def _lock(self) -> Iterator[int]:
        """Hold the ledger, whose total is in `used_bytes` meanwhile."""
        self._folder.mkdir(parents=True, exist_ok=True)
        ledger = os.open(self._folder / LEDGER, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            total = _read_total(ledger)
            if total is None:
                self._scan()
            else:
                self.used_bytes = total
            try:
                yield ledger
            finally:
                _write_total(ledger, self.used_bytes)
        finally:
            os.close(ledger)

    def _make_room(self, size: int, keep_from: int) -> bool:
        has_scanned = False
        while self.used_bytes + size > self.size:
            if not self._victims or self._victims[-1][0] >= keep_from:
                if has_scanned:
                    return False
                self._scan()
                has_scanned = True
                continue
            used_at, path = self._victims.pop()
            with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
                status = os.stat(path)
                if status.st_mtime_ns == used_at:  # Otherwise it has been used since the scan.
                    os.unlink(path)
                    self.used_bytes -= status.st_size
                    self.evicted_bytes += status.st_size
                    self.evicted_until = max(self.evicted_until, used_at)
                    has_scanned = False
        return True

    def _scan(self) -> None:
        """Count the folder's bytes, and find its oldest files."""
        total = 0

        def count_files() -> Iterator[tuple[int, str]]:
            nonlocal total
            for file in _list_files(self._folder):
                with contextlib.suppress(FileNotFoundError):
                    status = file.stat(follow_symlinks=False)
                    total += status.st_size
                    yield status.st_mtime_ns, file.path

        self._victims = heapq.nsmallest(_MAX_VICTIMS, count_files())[::-1]
        self.used_bytes = total


def _list_files(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Yield the store's own files. Anything else in the folder is neither counted nor removed."""
    for shard in list(os.scandir(folder)):
        if _SHARD_NAME.fullmatch(shard.name) and shard.is_dir(follow_symlinks=False):
            for file in list(os.scandir(shard)):
                if _FILE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    yield file


def _create_private_file(path: Path, size: int) -> None:
    """Create a file that only its owner can read, since prompts can be inferred from a cache."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        path.unlink()
        raise
    finally:
        os.close(descriptor)


def _encode_total(total: int) -> bytes:
    digits = b"%020d" % total
    return b"%b %08x\n" % (digits, zlib.crc32(digits))


def _write_total(ledger: int, total: int) -> None:
    os.pwrite(ledger, _encode_total(max(0, total)), 0)


def _read_total(ledger: int) -> int | None:
    data = os.pread(ledger, _LEDGER_BYTES, 0)
    digits = data.partition(b" ")[0]
    is_valid = digits.isdigit() and data == _encode_total(int(digits))
    return int(digits) if is_valid else None

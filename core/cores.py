"""Divides a host's CPU cores among the ranks that are busy, so that idle ranks waste none."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import time
from collections.abc import Iterator

_NUM_SLOTS = 64
_SLOT_BYTES = 8  # one float64
_LINGER_SECONDS = 0.003  # a rank still counts as busy between two decode steps
_MAX_JOB_SECONDS = 30  # after this long, a rank that died during a job is no longer counted


def create_core_board() -> str:
    """Create an anonymous file for CoreSharing. Its path works while this process lives."""
    return f"/proc/{os.getpid()}/fd/{os.memfd_create('kvspan-cores')}"


class CoreSharing:
    """One rank's view of a board, a shared file that tells which ranks of a host are busy.

    Each rank has a slot in the file, where it writes the time until which it is busy.
    """

    def __init__(self, file: str, count: int) -> None:
        """`count` is the number of cores to share."""
        self._num_cores = count
        self._descriptor = os.open(file, os.O_RDWR)
        size = _SLOT_BYTES * _NUM_SLOTS
        os.ftruncate(self._descriptor, size)
        self._busy_until = memoryview(mmap.mmap(self._descriptor, size)).cast("d")
        self._slot = self._lock_free_slot()

    @contextlib.contextmanager
    def busy(self) -> Iterator[int]:
        """Mark this rank as busy, and yield the number of threads that it should use."""
        now = time.monotonic()
        self._busy_until[self._slot] = now + _MAX_JOB_SECONDS
        num_busy = len([until for until in self._busy_until if until > now])
        try:
            yield max(1, self._num_cores // max(1, num_busy))
        finally:
            self._busy_until[self._slot] = time.monotonic() + _LINGER_SECONDS

    def _lock_free_slot(self) -> int:
        """Lock a slot for as long as this process lives. If all are taken, share the last."""
        for slot in range(_NUM_SLOTS):
            with contextlib.suppress(OSError):
                flags = fcntl.LOCK_EX | fcntl.LOCK_NB
                fcntl.lockf(self._descriptor, flags, _SLOT_BYTES, _SLOT_BYTES * slot)
                return slot
        return _NUM_SLOTS - 1

"""Share a host's cores among the ranks that are at work, so that an idle one lends its own."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import time
from collections.abc import Iterator

_SLOTS = 64
_LINGER_SECONDS = 0.003  # between two steps of a stream, its cores are not free
_LONGEST_JOB_SECONDS = 30  # after which a rank that died at work is no longer counted


def create_core_board() -> str:
    """A file with no name of its own, which this host's ranks can open while this process lives."""
    return f"/proc/{os.getpid()}/fd/{os.memfd_create('kvspan-cores')}"


class CoreSharing:
    """Ranks that open the same board see one another. Each writes in it until when it is busy."""

    def __init__(self, file: str, count: int) -> None:
        self._count = count
        self._descriptor = os.open(file, os.O_RDWR)
        os.ftruncate(self._descriptor, 8 * _SLOTS)
        self._until = memoryview(mmap.mmap(self._descriptor, 8 * _SLOTS)).cast("d")
        self._slot = next((slot for slot in range(_SLOTS) if self._claim(slot)), _SLOTS - 1)

    @contextlib.contextmanager
    def busy(self) -> Iterator[int]:
        """Gives how many threads to use."""
        now = time.monotonic()
        self._until[self._slot] = now + _LONGEST_JOB_SECONDS
        busy = len([until for until in self._until if until > now])
        try:
            yield max(1, self._count // max(1, busy))
        finally:
            self._until[self._slot] = time.monotonic() + _LINGER_SECONDS

    def _claim(self, slot: int) -> bool:
        """The lock lasts as long as this process."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 8, 8 * slot)
        except OSError:
            return False
        return True

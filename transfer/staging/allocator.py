"""Who holds which bytes of staging. It is bounded, and no peer can take all of it.

A buffer lies at the same offset on every rank of a worker, so one account serves them all.

An outgoing buffer is held until its peer finds room to read it. So outgoing ones must never keep
an incoming one out, or two workers that send to each other would each wait for the other.
"""

from __future__ import annotations

import asyncio
import bisect
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ...cache.groups import KVCacheGroup, round_up
from ...core.errors import ConfigError
from ..span.manifest import SpanError

_ALIGNMENT = 256
# A chunk costs milliseconds of messages and planning, but only chunks can overlap one another.
_CHUNK_BYTES = 32 << 20
_OVERDUE_SECONDS = 30  # in quarantine, after which a buffer is not worth waiting for


def _quota(size: int) -> int:
    return size // 2 // _ALIGNMENT * _ALIGNMENT


def check_staging_size(size: int, groups: tuple[KVCacheGroup, ...]) -> None:
    """The smallest chunk is one token of one layer, and each side must have room for it."""
    least: Counter[int] = Counter()
    for group in groups:
        for tensor in group.spec.tensors:
            heads = len(group.parallel.rank_info(0).heads(tensor.num_heads))
            # No dtype takes more than 4 bytes a value; the rest covers checksums and alignment.
            row = tensor.row_bytes if group.is_recurrent else 4 * tensor.width
            least.update(dict.fromkeys(group.layers, heads * (row + _ALIGNMENT)))
    layer, needed = least.most_common(1)[0]
    if needed > _quota(size):
        raise ConfigError(
            f"transfer.staging_size: layer {layer} needs at least "
            f"{2 * round_up(needed, _ALIGNMENT):,} bytes, got {size:,}"
        )


@dataclass(eq=False)
class StagingBuffer:
    offset: int
    size: int
    peer: str
    outgoing: bool = False
    job: asyncio.Future[Any] | None = None

    def attach_job(self, job: asyncio.Future[Any]) -> None:
        """Note that ranks are using these bytes. They are not reused until the job has ended."""
        self.job = job
        # Nobody may be left to ask how it went.
        job.add_done_callback(lambda _: job.cancelled() or job.exception())

    async def wait_for_job(self) -> None:
        """Wait for that job, and raise its error. Cancelling the wait leaves the job running."""
        assert self.job
        await asyncio.wait([self.job])
        self.job.result()


class StagingAllocator:
    def __init__(self, size: int) -> None:
        self.quota = _quota(size)
        self.chunk_bytes = min(_CHUNK_BYTES, self.quota // 2)
        self.num_buffers = 0
        self._free = [(0, size)]  # sorted (start, stop), none adjacent
        self._outgoing_end = size - round_up(self.chunk_bytes, _ALIGNMENT)
        self._held: Counter[str] = Counter()
        self._incoming: Counter[str] = Counter()  # of those bytes
        self._quarantine: dict[StagingBuffer, float] = {}  # since when
        self._waiting: list[tuple[int, str, bool, asyncio.Future[StagingBuffer]]] = []

    async def acquire(self, size: int, peer: str, outgoing: bool = False) -> StagingBuffer:
        """Wait for room, in order of arrival. A peer that is over its quota holds up no other.

        Outgoing buffers leave the last chunk's worth free, and whatever they take of a peer's
        quota, it may have one incoming buffer.
        """
        size = round_up(max(size, 1), _ALIGNMENT)
        assert size <= self.quota
        overdue = time.monotonic() - _OVERDUE_SECONDS
        stuck = sum(b.size for b, at in self._quarantine.items() if b.peer == peer and at < overdue)
        if stuck + size > self.quota:
            raise SpanError(f"the staging for {peer} is held by reads that never ended")
        granted: asyncio.Future[StagingBuffer] = asyncio.get_running_loop().create_future()
        self._waiting.append((size, peer, outgoing, granted))
        self._grant()
        try:
            return await granted
        except asyncio.CancelledError:
            if granted.cancelled():
                self._grant()
            else:
                self.release(granted.result())
            raise

    def release(self, buffer: StagingBuffer) -> None:
        """Give a buffer back. One that is still lent is quarantined until its job ends."""
        if buffer.job and not buffer.job.done():
            self._quarantine[buffer] = time.monotonic()
            buffer.job.add_done_callback(lambda _: self.release(buffer))
            return
        self._quarantine.pop(buffer, None)
        self.num_buffers -= 1
        self._held[buffer.peer] -= buffer.size
        self._incoming[buffer.peer] -= 0 if buffer.outgoing else buffer.size
        start, stop = buffer.offset, buffer.offset + buffer.size
        index = bisect.bisect(self._free, (start, stop))
        if index < len(self._free) and self._free[index][0] == stop:
            stop = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, stop))
        self._grant()

    def _grant(self) -> None:
        over_quota: set[str] = set()
        outgoing_waits = False
        for size, peer, outgoing, granted in self._waiting:
            if granted.cancelled() or (outgoing and outgoing_waits):
                continue
            exempt = not (outgoing or self._incoming[peer])
            if not exempt and (peer in over_quota or self._held[peer] + size > self.quota):
                over_quota.add(peer)
            elif (offset := self._carve(size, outgoing)) is not None:
                self.num_buffers += 1
                self._held[peer] += size
                self._incoming[peer] += 0 if outgoing else size
                granted.set_result(StagingBuffer(offset, size, peer, outgoing))
            elif outgoing:
                outgoing_waits = True
            else:
                break
        self._waiting = [waiter for waiter in self._waiting if not waiter[-1].done()]

    def _carve(self, size: int, outgoing: bool) -> int | None:
        """The lowest offset that fits, so that memory which is never needed is never touched."""
        for index, (start, stop) in enumerate(self._free):
            if (min(stop, self._outgoing_end) if outgoing else stop) - start >= size:
                self._free[index : index + 1] = [(start + size, stop)] * (start + size < stop)
                return start
        return None

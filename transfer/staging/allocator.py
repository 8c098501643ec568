"""Allocates staging memory to transfers. The memory is bounded, and no peer can take all of it.

A buffer lies at the same offset on every rank of a worker, so one allocator serves all the ranks.

An outgoing buffer is held until its peer finds room to read it, whereas an incoming one waits for
no other buffer. So the end of staging is reserved for incoming buffers, and a worker accepts no
chunk that is larger than this reserve. Every incoming chunk then gets its turn, however many are
going out, and workers that send to each other cannot deadlock.
"""

from __future__ import annotations

import asyncio
import bisect
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...cache.groups import KVCacheGroup, round_up
from ...core.errors import ConfigError
from ..span.manifest import SpanError

_ALIGNMENT = 256
# Each chunk costs milliseconds of messages and planning, which favours large chunks. But gathering,
# reading and scattering overlap only between chunks, which favours small ones.
# This is 32 MiB and its checksums: one layer of a step of 8,192 tokens, in many models.
_CHUNK_BYTES = 34 << 20
_OVERDUE_SECONDS = 30  # a buffer that has been in quarantine for longer is not worth waiting for


def _peer_quota(size: int) -> int:
    return size // 2 // _ALIGNMENT * _ALIGNMENT


def _largest_layer(groups: tuple[KVCacheGroup, ...]) -> tuple[int, int]:
    """Return the layer in which one token takes the most staging, and a bound on those bytes."""
    min_bytes_by_layer: Counter[int] = Counter()
    for group in groups:
        for tensor in group.spec.tensors:
            num_heads = len(group.parallel.rank_info(0).heads(tensor.num_heads))
            # No dtype takes more than 4 bytes a value. _ALIGNMENT covers checksums and padding.
            row_bytes = tensor.row_bytes if group.is_recurrent else 4 * tensor.width
            for layer in group.layers:
                min_bytes_by_layer[layer] += num_heads * (row_bytes + _ALIGNMENT)
    return min_bytes_by_layer.most_common(1)[0]


def check_staging_size(size: int, groups: tuple[KVCacheGroup, ...]) -> None:
    """Raise ConfigError unless a peer's quota holds the smallest chunk: one token of one layer."""
    layer, min_bytes = _largest_layer(groups)
    if min_bytes > _peer_quota(size):
        raise ConfigError(
            f"transfer.staging_size: layer {layer} needs at least "
            f"{2 * round_up(min_bytes, _ALIGNMENT):,} bytes, got {size:,}"
        )


@dataclass(eq=False)
class StagingBuffer:
    """A range of every rank's staging, which holds one chunk to or from `peer`."""

    offset: int
    size: int
    peer: str
    outgoing: bool = False
    job: asyncio.Future[Any] | None = None

    def attach_job(self, job: asyncio.Future[Any]) -> None:
        """Record that ranks are using these bytes, which are not reused until the job has ended."""
        self.job = job
        job.add_done_callback(_retrieve_exception)

    async def wait_for_job(self) -> None:
        """Wait for the attached job and raise its error. Cancelling the wait leaves it running."""
        assert self.job
        await asyncio.wait([self.job])
        self.job.result()


def _retrieve_exception(job: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging the error of a job for which nobody waits any more."""
    if not job.cancelled():
        job.exception()


class _Waiter(NamedTuple):
    size: int
    peer: str
    outgoing: bool
    future: asyncio.Future[StagingBuffer]


class StagingAllocator:
    """A first-fit allocator of one worker's staging, in which each peer may hold `quota` bytes.

    Senders aim at chunks of `chunk_bytes`, but cannot split one layer's recurrent state. The
    worker's `groups` bound that excess. Without them, the reserve is a whole quota.
    """

    def __init__(self, size: int, groups: tuple[KVCacheGroup, ...] = ()) -> None:
        self.quota = _peer_quota(size)
        self.chunk_bytes = min(_CHUNK_BYTES, self.quota // 2)
        excess = _largest_layer(groups)[1] if groups else self.quota
        self.max_incoming_bytes = min(self.quota, round_up(self.chunk_bytes + excess, _ALIGNMENT))
        self.num_buffers = 0
        self._free = [(0, size)]  # sorted ranges (start, stop), none adjacent to another
        self._outgoing_end = size - self.max_incoming_bytes
        self._held_bytes: Counter[str] = Counter()  # by peer
        self._incoming_bytes: Counter[str] = Counter()  # by peer, included in the above
        self._quarantined_since: dict[StagingBuffer, float] = {}
        self._waiters: list[_Waiter] = []

    async def acquire(self, size: int, peer: str, outgoing: bool = False) -> StagingBuffer:
        """Wait for a buffer, in order of arrival. A peer that is over its quota delays no other.

        Outgoing buffers leave the last `max_incoming_bytes` of staging free. A peer may have one
        incoming buffer even if its outgoing ones have used up its quota.
        """
        size = round_up(max(size, 1), _ALIGNMENT)
        assert size <= self.quota
        if self._count_overdue_bytes(peer) + size > self.quota:
            raise SpanError(f"the staging for {peer} is held by reads that never ended")
        future: asyncio.Future[StagingBuffer] = asyncio.get_running_loop().create_future()
        self._waiters.append(_Waiter(size, peer, outgoing, future))
        self._serve_waiters()
        try:
            return await future
        except asyncio.CancelledError:
            if future.cancelled():
                self._serve_waiters()
            else:
                self.release(future.result())
            raise

    def release(self, buffer: StagingBuffer) -> None:
        """Free a buffer. If its job is still running, quarantine it until that job ends."""
        if buffer.job and not buffer.job.done():
            self._quarantined_since[buffer] = time.monotonic()
            buffer.job.add_done_callback(lambda _: self.release(buffer))
            return
        self._quarantined_since.pop(buffer, None)
        self.num_buffers -= 1
        self._held_bytes[buffer.peer] -= buffer.size
        if not buffer.outgoing:
            self._incoming_bytes[buffer.peer] -= buffer.size
        self._free_range(buffer.offset, buffer.offset + buffer.size)
        self._serve_waiters()

    def _count_overdue_bytes(self, peer: str) -> int:
        cutoff = time.monotonic() - _OVERDUE_SECONDS
        return sum(
            buffer.size
            for buffer, since in self._quarantined_since.items()
            if buffer.peer == peer and since < cutoff
        )

    def _serve_waiters(self) -> None:
        over_quota: set[str] = set()
        outgoing_blocked = False
        for size, peer, outgoing, future in self._waiters:
            if future.cancelled() or (outgoing and outgoing_blocked):
                continue
            exempt = not outgoing and self._incoming_bytes[peer] == 0
            if not exempt and (peer in over_quota or self._held_bytes[peer] + size > self.quota):
                over_quota.add(peer)
                continue
            offset = self._take_range(size, outgoing)
            if offset is not None:
                self.num_buffers += 1
                self._held_bytes[peer] += size
                if not outgoing:
                    self._incoming_bytes[peer] += size
                future.set_result(StagingBuffer(offset, size, peer, outgoing))
            elif outgoing:
                outgoing_blocked = True
            elif size <= self.max_incoming_bytes:
                break  # only a buffer that is sure to fit may hold up those behind it
        self._waiters = [waiter for waiter in self._waiters if not waiter.future.done()]

    def _take_range(self, size: int, outgoing: bool) -> int | None:
        """Take the lowest offset that fits, so that memory which is never needed is untouched."""
        for index, (start, stop) in enumerate(self._free):
            usable_stop = min(stop, self._outgoing_end) if outgoing else stop
            if start + size > usable_stop:
                continue
            if start + size < stop:
                self._free[index] = (start + size, stop)
            else:
                del self._free[index]
            return start
        return None

    def _free_range(self, start: int, stop: int) -> None:
        """Add a range to the free list, merging it with its neighbours."""
        index = bisect.bisect(self._free, (start, stop))
        if index < len(self._free) and self._free[index][0] == stop:
            stop = self._free.pop(index)[1]
        if index > 0 and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, stop))

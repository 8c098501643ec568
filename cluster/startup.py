"""Tells a worker's slow start from one that is stuck.

A start has no time limit, since a download or a compilation may take hours. It only has to advance.
A rank advances while its phase changes, or while its process and that process's children compute,
read or write. That is measured from outside, so it holds for any kind of work, and also while a
library holds the rank's GIL.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

import psutil

from ..core.aio import all_of
from ..core.errors import DeploymentError

log = logging.getLogger(__name__)

CONNECTING_PHASE = "connecting its ranks"
POLL_SECONDS = 2
# The times below are counted in polls, so that a suspended supervisor blames no rank.
FROZEN_SECONDS = 120  # for which a rank may neither answer nor work
STUCK_SECONDS = 300  # for which all of a worker's ranks may answer, but not advance
_MEASURE_SECONDS = 20  # how often the processes are measured, and an unchanged phase is logged
# What counts as work between two measurements. A rank that only waits stays well below both.
_MIN_CPU_SECONDS = 2.0
_MIN_BYTES = 1 << 20


@dataclass(frozen=True)
class ProcessActivity:
    """The work that a process and its descendants have done since they started."""

    cpu_seconds: float = 0
    io_bytes: int = 0


def measure_activity(pid: int) -> ProcessActivity:
    """Measure a process on this node. One that has gone has done nothing."""
    cpu_seconds = 0.0
    io_bytes = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            # A child that has exited is counted in its parent's figures.
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                times = process.cpu_times()
                cpu_seconds += times.user + times.system
                cpu_seconds += times.children_user + times.children_system
                io = process.io_counters()
                # Only `read_bytes` counts what is read through a mapping, as weights are.
                io_bytes += io.read_chars + io.write_chars + io.read_bytes
    return ProcessActivity(cpu_seconds, io_bytes)


class StartingRank(Protocol):
    """What the monitor asks of a rank. Each method returns None if no answer comes soon."""

    name: str

    async def phase(self) -> str | None: ...

    async def activity(self) -> ProcessActivity | None: ...


@dataclass
class SharedProgress:
    """Counts the times that any starting rank of a deployment was seen to read or write.

    A worker that does nothing may be waiting for the lock on a file that another one downloads.
    """

    count: int = 0


class _RankProgress:
    """What has been seen of one rank."""

    def __init__(self, rank: StartingRank, shared: SharedProgress) -> None:
        self.phase = "starting"
        self.idle_seconds = 0  # since it last advanced
        self._rank = rank
        self._shared = shared
        self._frozen_seconds = 0  # since it last answered or advanced
        self._activity: ProcessActivity | None = None

    async def poll(self, measure: bool) -> None:
        phase = await self._rank.phase()
        advanced = phase not in (None, self.phase)
        self.phase = phase or self.phase
        if measure and await self._has_worked():
            advanced = True
        self.idle_seconds = 0 if advanced else self.idle_seconds + POLL_SECONDS
        self._frozen_seconds = 0 if advanced or phase else self._frozen_seconds + POLL_SECONDS
        if self._frozen_seconds >= FROZEN_SECONDS:
            raise DeploymentError(
                f"{self._rank.name} has neither answered nor worked for {FROZEN_SECONDS} s, "
                f"while {self.phase}"
            )

    async def _has_worked(self) -> bool:
        before = self._activity
        now = await self._rank.activity()
        self._activity = now or before
        if not (now and before):
            return False
        if now.io_bytes - before.io_bytes >= _MIN_BYTES:
            self._shared.count += 1
            return True
        # NCCL spins while it waits for a peer, so computing is no sign of a connection.
        computed = now.cpu_seconds - before.cpu_seconds >= _MIN_CPU_SECONDS
        return computed and self.phase != CONNECTING_PHASE


async def monitor_startup(
    name: str, ranks: Sequence[StartingRank], shared: SharedProgress
) -> NoReturn:
    """Log a worker's start-up, and raise a DeploymentError once it has stopped advancing."""
    progress = [_RankProgress(rank, shared) for rank in ranks]
    last_phase = "starting"
    last_shared_count = shared.count
    seconds = 0
    alone_seconds = 0  # since any rank of the deployment has read or written
    while True:
        seconds += POLL_SECONDS
        measure = seconds % _MEASURE_SECONDS == 0
        await all_of([asyncio.sleep(POLL_SECONDS), *(rank.poll(measure) for rank in progress)])
        # Name the phase of the first rank that is not just waiting for the others.
        phases = (rank.phase for rank in progress if rank.phase != CONNECTING_PHASE)
        phase = next(phases, CONNECTING_PHASE)
        if phase != last_phase or measure:
            log.info("%s: %s", name, f"still {phase}" if phase == last_phase else phase)
        last_phase = phase

        alone_seconds = alone_seconds + POLL_SECONDS if shared.count == last_shared_count else 0
        last_shared_count = shared.count
        if min(rank.idle_seconds for rank in progress) < STUCK_SECONDS:
            continue
        if phase == CONNECTING_PHASE:
            raise DeploymentError(
                f"the ranks of {name} have not connected in {STUCK_SECONDS} s. "
                "Can their nodes reach one another, on any port?"
            )
        if alone_seconds >= STUCK_SECONDS:
            raise DeploymentError(f"{name} has not advanced for {STUCK_SECONDS} s, while {phase}")

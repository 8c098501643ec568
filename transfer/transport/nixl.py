"""One-sided reads by NIXL's UCX back end: RDMA where there is a NIC, else shared memory or TCP."""

from __future__ import annotations

import contextlib
import logging
import math
import queue
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from .base import ReadJob, ReadRange, StagingEndpoint
from .fabric import FabricMonitor, NetworkConfig

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_POLL_SECONDS = (0.0001, 0.005)  # the pause between polls grows from the first to the second
# NIXL does not tell of a peer's death until it is read from, and a restarted one has a new name.
_IDLE_SECONDS = 300.0
_SETTINGS = {"UCX_TCP_USER_TIMEOUT": "10s"}  # without it, a read over a cut link never ends
_ADVICE = "The libibverbs in NIXL's wheel knows only mlx5 NICs; see also `kvspan doctor`."


class NixlTransport:
    """After start-up, one thread makes every call to the agent."""

    name = "nixl"

    def __init__(self, memory: Tensor, network: NetworkConfig | None = None) -> None:
        self._memory = memory  # freeing it while it is registered would crash either side
        address, size = memory.data_ptr(), len(memory)
        gpu = memory.device.index if memory.is_cuda else None
        name = f"{self.name}-{uuid.uuid4().hex}"
        self._fabric = fabric = FabricMonitor(network or NetworkConfig())
        with fabric.starting(_ADVICE, **_SETTINGS):
            from nixl import _bindings  # pyright: ignore[reportAttributeAccessIssue]

            # The bindings rather than the wrapper, whose progress thread always spins a whole core.
            self._nixl: Any = _bindings
            config = self._nixl.nixlAgentConfig()
            config.useProgThread = True  # over TCP, the side that is read from must make progress
            config.pthrDelay = 100_000  # microseconds; it also wakes on events
            config.useListenThread = False  # the listener has no authentication
            config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
            self._agent: Any = self._nixl.nixlAgent(name, config)
            self._agent.createBackend("UCX", {})
            region = self._nixl.nixlRegDList(self._segment(gpu), [(address, size, gpu or 0, "")])
            self._agent.registerMem(region, [])
        metadata = self._agent.getLocalMD()
        self.endpoint = StagingEndpoint(
            name, metadata, address, size, gpu, fabric.machine, fabric.ports
        )

        self._peers: dict[str, float] = {}  # when each was last read from; -inf if that failed
        self._jobs: queue.SimpleQueue[ReadJob | None] = queue.SimpleQueue()
        self._unended: set[ReadJob] = set()
        self._thread = threading.Thread(target=self._serve, name="kvspan-nixl", daemon=True)
        self._thread.start()

    @property
    def fabric(self) -> str:
        return self._fabric.name

    def read(self, peer: StagingEndpoint, reads: Sequence[ReadRange]) -> Future[None]:
        job = ReadJob(peer, reads)
        if self._agent is None:
            job.end("the transport is closed")
        else:
            self._unended.add(job)
            self._jobs.put(job)
        return job.future

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self._agent = None  # stops its threads before the memory can go
        while self._unended:
            self._unended.pop().end("the transport is closed")

    def _serve(self) -> None:
        active: list[ReadJob] = []
        pause = _POLL_SECONDS[0]
        while True:
            try:
                if (job := self._jobs.get(timeout=pause if active else _IDLE_SECONDS)) is None:
                    return
                active.append(job)
                pause = _POLL_SECONDS[0]
            except queue.Empty:
                pause = min(pause * 1.2, _POLL_SECONDS[1])
            active = [job for job in active if not self._progress(job)]
            self._forget_peers(busy={job.peer.name for job in active})

    def _progress(self, job: ReadJob) -> bool:
        """Post or poll. True once the job is no longer active."""
        posted = bool(job.handle)
        try:
            status = self._agent.getXferStatus(job.handle) if posted else self._post(job)
            if status == self._nixl.NIXL_IN_PROG:
                return False
            if status != self._nixl.NIXL_SUCCESS:
                raise RuntimeError(status)
        except Exception as error:
            if job.peer.name in self._peers:  # the agent never mends a connection by itself
                self._peers[job.peer.name] = -math.inf
            disconnected = isinstance(error, self._nixl.nixlRemoteDisconnectError)
            if disconnected and not posted and not job.retried:  # it broke while it lay idle
                self._release(job)
                job.retried = True
                self._jobs.put(job)
            elif disconnected or not job.handle:
                self._end(job, error)
            else:  # it may yet land, so its buffer stays in quarantine
                log.error("A read failed, and its staging will not be used again: %r", error)
            return True
        self._end(job, None)
        return True

    def _post(self, job: ReadJob) -> Any:
        job.begin(self.endpoint, self._fabric.watch)
        if not job.reads:
            return self._nixl.NIXL_SUCCESS
        peer = job.peer
        if peer.name not in self._peers:
            self._agent.loadRemoteMD(peer.metadata)
        self._peers[peer.name] = time.monotonic()
        local = self._descriptors(
            self.endpoint, [(read.local_offset, read.size) for read in job.reads]
        )
        remote = self._descriptors(peer, [(read.remote_offset, read.size) for read in job.reads])
        job.handle = self._agent.createXferReq(
            self._nixl.NIXL_READ, local, remote, peer.name, b"", []
        )
        return self._agent.postXferReq(job.handle, b"")

    def _end(self, job: ReadJob, error: Exception | None) -> None:
        self._release(job)
        self._unended.discard(job)
        job.end(error)

    def _release(self, job: ReadJob) -> None:
        if job.handle:
            with contextlib.suppress(Exception):  # the read is over, whatever becomes of its handle
                self._agent.releaseXferReq(job.handle)
        job.handle = None

    def _forget_peers(self, busy: set[str]) -> None:
        long_ago = time.monotonic() - _IDLE_SECONDS
        for name in {name for name, used in self._peers.items() if used < long_ago} - busy:
            del self._peers[name]
            self._fabric.forget(name)
            with contextlib.suppress(self._nixl.nixlNotFoundError):  # it may have done so itself
                self._agent.invalidateRemoteMD(name)

    def _descriptors(self, endpoint: StagingEndpoint, ranges: list[tuple[int, int]]) -> Any:
        regions = [(endpoint.address + offset, size, endpoint.gpu or 0) for offset, size in ranges]
        return self._nixl.nixlXferDList(self._segment(endpoint.gpu), regions)

    def _segment(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

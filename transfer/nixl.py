"""One-sided reads by NIXL's UCX back end: RDMA where there is a NIC, else shared memory or TCP."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .manifest import SpanError
from .transport import Endpoint, Read

log = logging.getLogger(__name__)

# UCX reads these when the first agent starts. A value that the user has set wins.
_UCX_DEFAULTS = {
    "UCX_MODULES": "^efa",  # with that module loaded, the process crashes at exit
    # Without the next two, connecting to a silent host blocks every transfer for over two minutes.
    "UCX_TCP_CONN_NB": "y",
    "UCX_TCP_SYN_CNT": "3",
    # Without the rest, a read over a cut link never ends.
    "UCX_TCP_USER_TIMEOUT": "10s",
    "UCX_TCP_KEEPIDLE": "5s",
    "UCX_TCP_KEEPINTVL": "2s",
    "UCX_TCP_KEEPCNT": "3",
}
_POLL_SECONDS = (0.0001, 0.005)  # the pause between polls grows from the first to the second


@dataclass
class _Job:
    peer: Endpoint
    reads: Sequence[Read]
    future: Future[None]
    handle: Any = None


class NixlTransport:
    """After start-up, one thread makes every call to the agent."""

    name = "nixl"
    fabric = "shared memory"

    def __init__(self, memory: Tensor) -> None:
        for key, value in _UCX_DEFAULTS.items():
            os.environ.setdefault(key, value)
        from nixl import _bindings  # pyright: ignore[reportAttributeAccessIssue]

        # The bindings rather than the wrapper, whose progress thread always spins a whole core.
        self._nixl: Any = _bindings
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True  # over TCP, the side that is read from must make progress
        config.pthrDelay = 100_000  # microseconds; it also wakes on events
        config.useListenThread = False  # the listener has no authentication
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        name = f"kvspan-{uuid.uuid4().hex}"
        self._agent: Any = self._nixl.nixlAgent(name, config)
        self._agent.createBackend("UCX", {})

        self._memory = memory  # freeing it while it is registered would crash either side
        address, size = memory.data_ptr(), len(memory)
        gpu = memory.device.index if memory.is_cuda else None
        region = self._nixl.nixlRegDList(self._segment(gpu), [(address, size, gpu or 0, "")])
        self._agent.registerMem(region, [])
        self.endpoint = Endpoint(name, self._agent.getLocalMD(), address, size, gpu)

        self._peers: set[str] = set()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="kvspan-nixl", daemon=True)
        self._thread.start()

    def read(self, peer: Endpoint, reads: Sequence[Read]) -> Future[None]:
        job = _Job(peer, reads, Future())
        job.future.set_running_or_notify_cancel()
        self._jobs.put(job)
        return job.future

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self._agent = None  # stops its threads before the memory can go

    def _serve(self) -> None:
        active: list[_Job] = []
        pause = _POLL_SECONDS[0]
        while True:
            try:
                if (job := self._jobs.get(timeout=pause if active else None)) is None:
                    return
                active.append(job)
                pause = _POLL_SECONDS[0]
            except queue.Empty:
                pause = min(pause * 1.2, _POLL_SECONDS[1])
            active = [job for job in active if not self._progress(job)]

    def _progress(self, job: _Job) -> bool:
        """Post or poll. True once the job has ended."""
        try:
            status = self._agent.getXferStatus(job.handle) if job.handle else self._post(job)
            if status == self._nixl.NIXL_IN_PROG:
                return False
            if status != self._nixl.NIXL_SUCCESS:
                raise RuntimeError(status)
        except Exception as error:
            self._peers.discard(job.peer.name)
            # After any other error, a posted read may yet land: its buffer stays in quarantine.
            if not job.handle or isinstance(error, self._nixl.nixlRemoteDisconnectError):
                self._end(job, SpanError(f"the read failed: {error}"))
            else:
                log.error("A read failed, and its staging will not be used again: %r", error)
            return True
        self._end(job, None)
        return True

    def _post(self, job: _Job) -> Any:
        peer = job.peer
        if peer.name not in self._peers:
            self._agent.loadRemoteMD(peer.metadata)
            self._peers.add(peer.name)
        local = self._descriptors(self.endpoint, [(read.local, read.size) for read in job.reads])
        remote = self._descriptors(peer, [(read.remote, read.size) for read in job.reads])
        job.handle = self._agent.createXferReq(
            self._nixl.NIXL_READ, local, remote, peer.name, b"", []
        )
        return self._agent.postXferReq(job.handle, b"")

    def _end(self, job: _Job, error: SpanError | None) -> None:
        if job.handle:
            with contextlib.suppress(Exception):  # the read is over, whatever becomes of its handle
                self._agent.releaseXferReq(job.handle)
        if error:
            job.future.set_exception(error)
        else:
            job.future.set_result(None)

    def _descriptors(self, endpoint: Endpoint, ranges: list[tuple[int, int]]) -> Any:
        for offset, size in ranges:
            if not 0 <= offset <= endpoint.size - size:
                raise ValueError(f"bytes [{offset}, {offset + size}) lie outside staging")
        regions = [(endpoint.address + offset, size, endpoint.gpu or 0) for offset, size in ranges]
        return self._nixl.nixlXferDList(self._segment(endpoint.gpu), regions)

    def _segment(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

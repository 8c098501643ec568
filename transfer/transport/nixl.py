"""The NIXL transport: one-sided reads through UCX, by RDMA, shared memory or TCP."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import queue
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from .base import ReadJob, ReadRange, StagingEndpoint
from .fabric import CUDA_SETTINGS, FabricMonitor, NetworkConfig
from .local_peers import LocalPeer, export_staging, get_pid_namespace

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

# The pause between two polls of the active reads grows from the first of these to the second.
_MIN_POLL_SECONDS = 0.0001
_MAX_POLL_SECONDS = 0.005
# Idle peers are forgotten after this time. NIXL notices a peer's death only when reading from it,
# and a restarted peer has a new name, so dead peers would otherwise accumulate.
_IDLE_SECONDS = 300.0
_WATCH_SECONDS = 0.5  # how often the peers on this machine are checked for their death
_SETTINGS = {"UCX_TCP_USER_TIMEOUT": "10s"}  # without it, a read over a cut link never ends
_CUDA_SETTINGS = CUDA_SETTINGS | {"UCX_CUDA_IPC_CACHE": "n"}  # local_peers.py says why
_ADVICE = "The libibverbs in NIXL's wheel knows only mlx5 NICs; see also `kvspan doctor`."


class NixlTransport:
    """A Transport on NIXL. After start-up, one thread makes every call to the NIXL agent."""

    name = "nixl"

    def __init__(self, memory: Tensor, network: NetworkConfig | None = None) -> None:
        self._memory = memory  # freeing it while it is registered would crash either side
        address = memory.data_ptr()
        size = len(memory)
        gpu = memory.device.index if memory.is_cuda else None
        name = f"{self.name}-{uuid.uuid4().hex}"
        self._monitor = FabricMonitor(network or NetworkConfig())
        settings = _SETTINGS | _CUDA_SETTINGS if memory.is_cuda else _SETTINGS
        with self._monitor.starting(_ADVICE, **settings):
            from nixl import _bindings  # pyright: ignore[reportAttributeAccessIssue]

            # Use the bindings, because the wrapper's progress thread always spins a whole core.
            self._nixl: Any = _bindings
            config = self._nixl.nixlAgentConfig()
            config.useProgThread = True  # over TCP, the side that is read from must make progress
            config.pthrDelay = 100_000  # microseconds; it also wakes on events
            config.useListenThread = False  # the listener has no authentication
            config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
            self._agent: Any = self._nixl.nixlAgent(name, config)
            self._agent.createBackend("UCX", {})
            region = self._nixl.nixlRegDList(
                self._memory_type(gpu), [(address, size, gpu or 0, "")]
            )
            self._agent.registerMem(region, [])
        self.endpoint = StagingEndpoint(
            name=name,
            metadata=self._agent.getLocalMD(),
            address=address,
            size=size,
            gpu=gpu,
            machine=self._monitor.machine,
            ports=self._monitor.ports,
            pid=os.getpid(),
            pid_namespace=get_pid_namespace(),
            ipc_handle=export_staging(address, gpu),
        )

        self._last_read: dict[str, float] = {}  # by connected peer; -inf once it is to be forgotten
        self._local_peers: dict[str, LocalPeer] = {}  # those of them that are on this machine
        self._jobs: queue.SimpleQueue[ReadJob | None] = queue.SimpleQueue()
        self._unfinished: set[ReadJob] = set()
        self._thread = threading.Thread(target=self._serve, name="kvspan-nixl", daemon=True)
        self._thread.start()

    @property
    def fabric(self) -> str:
        return self._monitor.name

    def read(self, peer: StagingEndpoint, reads: Sequence[ReadRange]) -> Future[None]:
        job = ReadJob(peer, reads)
        if self._agent is None:
            job.end("the transport is closed")
        else:
            self._unfinished.add(job)
            self._jobs.put(job)
        return job.future

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self._agent = None  # this stops the agent's threads before the memory can be freed
        while self._local_peers:
            self._local_peers.popitem()[1].close()
        while self._unfinished:
            self._unfinished.pop().end("the transport is closed")

    def _serve(self) -> None:
        active: list[ReadJob] = []
        pause = _MIN_POLL_SECONDS
        next_watch = 0.0
        while True:
            idle_pause = min(_WATCH_SECONDS, _IDLE_SECONDS) if self._local_peers else _IDLE_SECONDS
            try:
                job = self._jobs.get(timeout=pause if active else idle_pause)
                if job is None:
                    return
                active.append(job)
                pause = _MIN_POLL_SECONDS
            except queue.Empty:
                pause = min(pause * 1.2, _MAX_POLL_SECONDS)
            active = [job for job in active if not self._progress(job)]
            if time.monotonic() >= next_watch:
                self._mark_dead_peers()
                next_watch = time.monotonic() + _WATCH_SECONDS
            self._forget_idle_peers(busy={job.peer.name for job in active})

    def _progress(self, job: ReadJob) -> bool:
        """Post a new job, or poll a posted one. Return True once it is no longer active."""
        posted = bool(job.handle)
        try:
            status = self._agent.getXferStatus(job.handle) if posted else self._post(job)
            if status == self._nixl.NIXL_IN_PROG:
                return False
            if status != self._nixl.NIXL_SUCCESS:
                raise RuntimeError(status)
        except Exception as error:
            # The agent never repairs a connection, so have this peer forgotten.
            if job.peer.name in self._last_read:
                self._last_read[job.peer.name] = -math.inf
            disconnected = isinstance(error, self._nixl.nixlRemoteDisconnectError)
            if disconnected and not posted and not job.retried:
                # The connection broke while it was idle. Try once more, on a new one.
                self._release_handle(job)
                job.retried = True
                self._jobs.put(job)
            elif disconnected or not job.handle:
                self._end(job, error)
            else:  # bytes may still land, so the job never ends and its buffer stays quarantined
                log.error("A read failed, and its staging will not be used again: %r", error)
            return True
        self._end(job, None)
        return True

    def _post(self, job: ReadJob) -> Any:
        job.begin(self.endpoint, self._monitor.watch)
        if not job.reads:
            return self._nixl.NIXL_SUCCESS
        peer = job.peer
        if peer.name not in self._last_read:
            self._agent.loadRemoteMD(peer.metadata)
            if peer.machine == self.endpoint.machine:
                may_map = self._monitor.may_share
                self._local_peers[peer.name] = LocalPeer(self.endpoint, peer, may_map)
        self._last_read[peer.name] = time.monotonic()
        local = self._build_descriptors(self.endpoint, job.local_ranges())
        remote = self._build_descriptors(peer, job.remote_ranges())
        job.handle = self._agent.createXferReq(
            self._nixl.NIXL_READ, local, remote, peer.name, b"", []
        )
        return self._agent.postXferReq(job.handle, b"")

    def _end(self, job: ReadJob, error: Exception | None) -> None:
        self._release_handle(job)
        self._unfinished.discard(job)
        job.end(error)

    def _release_handle(self, job: ReadJob) -> None:
        if job.handle:
            with contextlib.suppress(Exception):  # the read is over, whatever becomes of its handle
                self._agent.releaseXferReq(job.handle)
        job.handle = None

    def _mark_dead_peers(self) -> None:
        for name, peer in self._local_peers.items():
            if peer.may_be_dead(idle_seconds=time.monotonic() - self._last_read[name]):
                self._last_read[name] = -math.inf

    def _forget_idle_peers(self, busy: set[str]) -> None:
        cutoff = time.monotonic() - _IDLE_SECONDS
        idle = {name for name, last_read in self._last_read.items() if last_read < cutoff}
        for name in idle - busy:
            del self._last_read[name]
            self._monitor.forget(name)
            with contextlib.suppress(self._nixl.nixlNotFoundError):  # NIXL has forgotten it too
                self._agent.invalidateRemoteMD(name)
            if name in self._local_peers:
                self._local_peers.pop(name).close()

    def _build_descriptors(self, endpoint: StagingEndpoint, ranges: list[tuple[int, int]]) -> Any:
        regions = [(endpoint.address + offset, size, endpoint.gpu or 0) for offset, size in ranges]
        return self._nixl.nixlXferDList(self._memory_type(endpoint.gpu), regions)

    def _memory_type(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

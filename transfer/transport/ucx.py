"""The UCX transport, on UCXX. UCXX has only two-sided messages, so a read is a request and reply.

    reader                                      sender
    posts a receive for each range
    request, under the sender's own tag ------> checks the ranges
                                        <------ yes or no, under the request's reply tag
                                        <------ range i, under that tag plus 1 + i

Workers connect by address, never through UCXX's listener, which would bind every interface. The
sender's tag is random and travels only in its StagingEndpoint, so a stranger's request matches
nothing.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import secrets
import select
import threading
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec import Struct

from ...core.errors import ConfigError
from .base import ReadJob, ReadRange, StagingEndpoint, check_ranges
from .fabric import CUDA_SETTINGS, FabricMonitor, NetworkConfig

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_SETTINGS = {
    # A message of several pieces must go by rendezvous, which ends if the peer dies halfway.
    "UCX_RNDV_THRESH": "1024",
    "UCX_MEMTYPE_CACHE": "n",  # UCXX needs this, but sets it only after UCX has looked
}
_ADVICE = (
    "UCXX's wheel has no InfiniBand module: install UCX on the system and set "
    "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true, or use transfer.backend: nixl."
)
_MAX_REQUEST_BYTES = 1 << 20
_LENGTH_BYTES = 4  # a request begins with its length
_TAG_BITS = 63  # of 64, which leaves room to count up from a tag
_YES = b"y"
_NO = b"n"
_MAX_SLEEP_MILLISECONDS = 500  # events end a sleep sooner
# UCXX's UCX has no time limit for TCP. So a connection is dropped when a read has stalled for this
# long, by which time its request has given up on it.
_STALL_SECONDS = 30.0


class _Contact(Struct, frozen=True):
    """A UCX worker's address, and a tag on which it receives. This is an endpoint's metadata."""

    address: bytes
    tag: int


class _ReadRequest(Struct, frozen=True):
    reader: str
    epoch: int  # of the reader's connection: see `_UcxWorker.epochs`
    reply_to: _Contact
    ranges: list[tuple[int, int]]


class _PostedRead(NamedTuple):
    """The handle of a ReadJob whose request has been sent."""

    verdict: bytearray  # receives _YES or _NO
    receives: list[Any]  # the verdict's, then each range's
    connection: Any
    began: float


class UcxTransport:
    """A Transport on UCXX. After start-up, one thread makes every call to UCXX."""

    name = "ucx"

    def __init__(self, memory: Tensor, network: NetworkConfig | None = None) -> None:
        # For two-sided messages in host memory, UCX uses no shared memory between processes that
        # must survive each other's death.
        self._monitor = FabricMonitor(network or NetworkConfig(), can_share=memory.is_cuda)
        settings = _SETTINGS | CUDA_SETTINGS if memory.is_cuda else _SETTINGS
        with self._monitor.starting(_ADVICE, **settings):
            self._worker = _UcxWorker(memory)
        self._contact = _Contact(self._worker.address, secrets.randbits(_TAG_BITS))
        self.endpoint = StagingEndpoint(
            name=f"{self.name}-{uuid.uuid4().hex}",
            metadata=msgspec.msgpack.encode(self._contact),
            address=memory.data_ptr(),
            size=len(memory),
            gpu=memory.device.index if memory.is_cuda else None,
            machine=self._monitor.machine,
            ports=self._monitor.ports,
        )
        self._jobs: queue.SimpleQueue[ReadJob | None] = queue.SimpleQueue()
        self._active: list[ReadJob] = []
        self._thread = threading.Thread(target=self._serve, name="kvspan-ucx", daemon=True)
        self._thread.start()

    @property
    def fabric(self) -> str:
        return self._monitor.name

    def read(self, peer: StagingEndpoint, reads: Sequence[ReadRange]) -> Future[None]:
        job = ReadJob(peer, reads)
        if self._thread.is_alive():
            self._jobs.put(job)
            self._worker.wake()
        else:
            job.end("the transport is closed")
        return job.future

    def close(self) -> None:
        if self._thread.is_alive():
            self._jobs.put(None)
            self._worker.wake()
            self._thread.join()

    def _serve(self) -> None:
        """Drive this rank's reads and answer those of its peers, until the transport is closed."""
        worker = self._worker
        worker.enter_device()
        inbox = bytearray(_MAX_REQUEST_BYTES)
        incoming = worker.receive_from_any(inbox, self._contact.tag)
        while True:
            while not self._jobs.empty():
                job = self._jobs.get()
                if job is None:
                    del incoming  # which cancels it
                    self._shut_down()
                    return
                self._send_request(job)
            for peer in worker.progress():
                self._monitor.forget(peer)
            self._active = [job for job in self._active if not self._poll(job)]
            if incoming.completed:
                self._answer_request(incoming, inbox)
                incoming = worker.receive_from_any(inbox, self._contact.tag)
            else:
                worker.sleep()

    def _send_request(self, job: ReadJob) -> None:
        worker = self._worker
        tag = secrets.randbits(_TAG_BITS)
        verdict = bytearray(1)
        receives = []
        try:
            job.begin(self.endpoint, self._monitor.watch)
            request = _ReadRequest(
                reader=self.endpoint.name,
                epoch=worker.epochs[job.peer.name],
                reply_to=_Contact(worker.address, tag),
                ranges=job.remote_ranges(),
            )
            message = msgspec.msgpack.encode(request)
            if _LENGTH_BYTES + len(message) > _MAX_REQUEST_BYTES:
                raise ValueError(f"{len(request.ranges):,} ranges are too many for one read")
            sender = msgspec.msgpack.decode(job.peer.metadata, type=_Contact)
            connection = worker.connect(job.peer.name, sender.address, request.epoch)
            targets = [verdict, *(worker.view(offset, size) for offset, size in job.local_ranges())]
            receives = [
                worker.receive(connection, target, tag + i) for i, target in enumerate(targets)
            ]
            worker.send(connection, len(message).to_bytes(_LENGTH_BYTES) + message, sender.tag)
        except Exception as error:  # nothing has been requested, so nothing can land
            receives.clear()
            job.end(error)
            return
        job.handle = _PostedRead(verdict, receives, connection, time.monotonic())
        self._active.append(job)

    def _poll(self, job: ReadJob) -> bool:
        """End a job if it has succeeded or failed, and return whether it has."""
        verdict, receives, connection, began = job.handle
        if receives[0].completed and verdict == _NO:
            job.end("the peer refused it: bytes lie outside staging")
            return True
        if not all(receive.completed for receive in reversed(receives)):
            if time.monotonic() - began > _STALL_SECONDS:
                self._worker.drop(job.peer.name, connection)
            return False
        try:
            for receive in receives:
                receive.check_error()
        except Exception as error:
            self._worker.drop(job.peer.name, connection)
            job.end(f"the connection broke ({error})")
        else:
            job.end()
        return True

    def _answer_request(self, incoming: Any, inbox: bytearray) -> None:
        worker = self._worker
        try:
            incoming.check_error()
            length = int.from_bytes(inbox[:_LENGTH_BYTES])
            message = inbox[_LENGTH_BYTES : _LENGTH_BYTES + length]
            request = msgspec.msgpack.decode(message, type=_ReadRequest)
            connection = worker.connect(request.reader, request.reply_to.address, request.epoch)
            tag = request.reply_to.tag
            try:
                check_ranges(request.ranges, self.endpoint.size)
            except ValueError:
                worker.send(connection, _NO, tag)
                return
            replies = [_YES, *(worker.view(offset, size) for offset, size in request.ranges)]
            for i, reply in enumerate(replies):
                worker.send(connection, reply, tag + i)
        except Exception as error:  # most likely the reader has died
            log.warning("A peer's read was not answered: %s", error)

    def _shut_down(self) -> None:
        for job in self._active:
            job.handle = None  # which cancels its receives
        self._worker.close()
        while not self._jobs.empty():
            job = self._jobs.get()
            if job:
                self._active.append(job)
        for job in self._active:
            job.end("the transport is closed")


class _UcxWorker:
    """A UCXX worker and its connections.

    UCXX cancels a request that this class returns as soon as the last reference to it is dropped.
    """

    def __init__(self, memory: Tensor) -> None:
        try:
            from ucxx._lib import arr, libucxx  # pyright: ignore[reportAttributeAccessIssue]
        except ImportError as error:
            raise ConfigError(
                f"transfer.backend: ucx needs UCXX, which the `ucx` extra installs ({error})"
            ) from None
        # Use the layer below UCXX's asyncio interface, which polls and has one worker per process.
        self._ucxx: Any = libucxx
        self._array: Any = arr.Array
        self._memory: Any = memory if memory.is_cuda else memory.numpy()
        features = (self._ucxx.Feature.TAG, self._ucxx.Feature.WAKEUP)
        self._worker: Any = self._ucxx.UCXWorker(self._ucxx.UCXContext({}, features))
        self._worker.init_blocking_progress_mode()
        self.address = bytes(self._worker.address)
        self._connections: dict[str, Any] = {}  # UCXX endpoints, by peer
        # A peer is not told when its connection is dropped, and whatever it sends there is lost.
        # So each side counts its drops by peer, and the side that is behind reconnects too.
        self.epochs: Counter[str] = Counter()
        self._sends: list[tuple[Any, Any]] = []  # each request, and the bytes to keep alive for it
        wake_descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wake_file = open(wake_descriptor, "r+b", buffering=0)  # noqa: SIM115
        self._poller = select.poll()
        self._poller.register(self._wake_file, select.POLLIN)
        self._poller.register(self._worker.epoll_file_descriptor, select.POLLIN)

    def enter_device(self) -> None:
        """Select the memory's GPU, since UCX copies in the calling thread's CUDA context."""
        if getattr(self._memory, "is_cuda", False):
            import torch

            torch.cuda.set_device(self._memory.device)

    def view(self, offset: int, size: int) -> Any:
        return self._memory[offset : offset + size]

    def connect(self, peer: str, address: bytes, epoch: int) -> Any:
        """Return the connection to a peer, after replacing it if it is broken or out of date."""
        if epoch > self.epochs[peer]:
            self.drop(peer, self._connections.get(peer))
            self.epochs[peer] = epoch
        if peer not in self._connections or not self._connections[peer].alive:
            remote = self._ucxx.UCXAddress.create_from_buffer(address)
            handle_errors = True
            self._connections[peer] = self._worker.create_endpoint_from_worker_address(
                remote, handle_errors
            )
        return self._connections[peer]

    def drop(self, peer: str, connection: Any) -> None:
        """Close a connection, unless it has broken or been replaced. Its requests then end."""
        if connection is not None and connection is self._connections.get(peer):
            self.epochs[peer] += 1
            self._connections.pop(peer).close_blocking()

    def send(self, connection: Any, data: Any, tag: int) -> None:
        request = connection.tag_send(self._array(data), self._ucxx.UCXXTag(tag))
        self._sends.append((request, data))

    def receive(self, connection: Any, target: Any, tag: int) -> Any:
        """Post a receive, which ends with an error if the connection breaks."""
        return connection.tag_recv(self._array(target), self._ucxx.UCXXTag(tag))

    def receive_from_any(self, target: bytearray, tag: int) -> Any:
        return self.receive(self._worker, target, tag)

    def progress(self) -> list[str]:
        """Do all the work that is ready. Return the peers whose connections have broken."""
        self._worker.progress()
        self._sends = [(request, data) for request, data in self._sends if not request.completed]
        broken = [peer for peer, connection in self._connections.items() if not connection.alive]
        for peer in broken:
            del self._connections[peer]
        return broken

    def sleep(self) -> None:
        """Block until UCX has work, or until `wake` is called."""
        if self._worker.arm():
            self._poller.poll(_MAX_SLEEP_MILLISECONDS)
            self._wake_file.read(8)

    def wake(self) -> None:
        """End a `sleep`. This is the only method that other threads may call."""
        with contextlib.suppress(ValueError):  # closed meanwhile
            os.eventfd_write(self._wake_file.fileno(), 1)

    def close(self) -> None:
        for peer, connection in list(self._connections.items()):
            self.drop(peer, connection)
        self._sends.clear()
        self._worker = None
        self._wake_file.close()

"""Reads by UCXX. It has only two-sided messages, so the holder's thread sends what it is asked for.

    reader                                  holder
    posts a receive for each range
    Ask, under the holder's own tag ------> checks the ranges
                                    <------ yes or no, under the Ask's tag
                                    <------ range i, under that tag plus 1 + i

Workers connect by address, never through UCXX's listener, which would bind every interface. The
holder's tag is random and travels only in its Endpoint, so a stranger's Ask matches nothing.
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
from .fabric import FabricMonitor, NetworkConfig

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
_ASK_BYTES = 1 << 20
_TAG_BITS = 63  # of 64, which leaves room to count up
_YES, _NO = b"y", b"n"
_WAKE_MILLISECONDS = 500  # the longest sleep; events end it sooner
# This UCX has no time limit for TCP. So a link is dropped under a read that everyone has given up.
_STALL_SECONDS = 30.0


class _Contact(Struct, frozen=True):
    """An Endpoint's metadata."""

    address: bytes
    tag: int


class _Ask(Struct, frozen=True):
    reader: str
    epoch: int  # of the reader's link
    reply_to: _Contact
    ranges: list[tuple[int, int]]


class _Posted(NamedTuple):
    verdict: bytearray
    receives: list[Any]  # the verdict's, then each range's
    link: Any
    began: float


class UcxTransport:
    """After start-up, one thread makes every call to UCXX."""

    name = "ucx"

    def __init__(self, memory: Tensor, network: NetworkConfig | None = None) -> None:
        # UCX does not copy a message of host memory between processes that must outlive each other.
        self._fabric = fabric = FabricMonitor(network or NetworkConfig(), can_share=memory.is_cuda)
        with fabric.starting(_ADVICE, **_SETTINGS):
            self._post = _Post(memory)
        self._contact = _Contact(self._post.address, secrets.randbits(_TAG_BITS))
        self.endpoint = StagingEndpoint(
            f"{self.name}-{uuid.uuid4().hex}",
            msgspec.msgpack.encode(self._contact),
            memory.data_ptr(),
            len(memory),
            memory.device.index if memory.is_cuda else None,
            fabric.machine,
            fabric.ports,
        )
        self._jobs: queue.SimpleQueue[ReadJob | None] = queue.SimpleQueue()
        self._active: list[ReadJob] = []
        self._thread = threading.Thread(target=self._serve, name="kvspan-ucx", daemon=True)
        self._thread.start()

    @property
    def fabric(self) -> str:
        return self._fabric.name

    def read(self, peer: StagingEndpoint, reads: Sequence[ReadRange]) -> Future[None]:
        job = ReadJob(peer, reads)
        if self._thread.is_alive():
            self._jobs.put(job)
            self._post.wake()
        else:
            job.end("the transport is closed")
        return job.future

    def close(self) -> None:
        if self._thread.is_alive():
            self._jobs.put(None)
            self._post.wake()
            self._thread.join()

    def _serve(self) -> None:
        post, inbox = self._post, bytearray(_ASK_BYTES)
        post.enter_device()
        asked = post.expect(inbox, self._contact.tag)
        while True:
            while not self._jobs.empty():
                if (job := self._jobs.get()) is None:
                    del asked
                    return self._shut()
                self._ask(job)
            for name in post.progress():
                self._fabric.forget(name)
            self._active = [job for job in self._active if not self._ended(job)]
            if asked.completed:
                self._answer(asked, inbox)
                asked = post.expect(inbox, self._contact.tag)
            else:
                post.sleep()

    def _ask(self, job: ReadJob) -> None:
        post, tag = self._post, secrets.randbits(_TAG_BITS)
        verdict, receives = bytearray(1), []
        try:
            job.begin(self.endpoint, self._fabric.watch)
            ranges = [(read.remote_offset, read.size) for read in job.reads]
            epoch = post.epochs[job.peer.name]
            ask = _Ask(self.endpoint.name, epoch, _Contact(post.address, tag), ranges)
            if len(message := msgspec.msgpack.encode(ask)) > _ASK_BYTES - 4:
                raise ValueError(f"{len(ranges):,} ranges are too many for one read")
            holder = msgspec.msgpack.decode(job.peer.metadata, type=_Contact)
            link = post.link(job.peer.name, holder.address, epoch)
            into = [verdict, *(post.view(read.local_offset, read.size) for read in job.reads)]
            receives = [post.receive(link, part, tag + i) for i, part in enumerate(into)]
            post.send(link, len(message).to_bytes(4) + message, holder.tag)
        except Exception as error:  # nothing has been asked for, so nothing can land
            receives.clear()
            job.end(error)
            return
        job.handle = _Posted(verdict, receives, link, time.monotonic())
        self._active.append(job)

    def _ended(self, job: ReadJob) -> bool:
        verdict, receives, link, began = job.handle
        if receives[0].completed and verdict == _NO:
            job.end("the peer refused it: bytes lie outside staging")
            return True
        if not all(receive.completed for receive in reversed(receives)):
            if time.monotonic() - began > _STALL_SECONDS:
                self._post.drop(job.peer.name, link)
            return False
        try:
            for receive in receives:
                receive.check_error()
        except Exception as error:
            self._post.drop(job.peer.name, link)
            job.end(f"the connection broke ({error})")
        else:
            job.end()
        return True

    def _answer(self, asked: Any, inbox: bytearray) -> None:
        post = self._post
        try:
            asked.check_error()
            ask = msgspec.msgpack.decode(inbox[4 : 4 + int.from_bytes(inbox[:4])], type=_Ask)
            link, tag = post.link(ask.reader, ask.reply_to.address, ask.epoch), ask.reply_to.tag
            try:
                check_ranges(ask.ranges, self.endpoint.size)
            except ValueError:
                post.send(link, _NO, tag)
                return
            for i, part in enumerate([_YES, *(post.view(*range_) for range_ in ask.ranges)]):
                post.send(link, part, tag + i)
        except Exception as error:  # most likely the reader has died
            log.warning("A peer's read was not answered: %s", error)

    def _shut(self) -> None:
        for job in self._active:
            job.handle = None
        self._post.close()
        while not self._jobs.empty():
            if job := self._jobs.get():
                self._active.append(job)
        for job in self._active:
            job.end("the transport is closed")


class _Post:
    """A UCXX worker and its links. A request that it returns is cancelled once it is let go."""

    def __init__(self, memory: Tensor) -> None:
        try:
            from ucxx._lib import arr, libucxx  # pyright: ignore[reportAttributeAccessIssue]
        except ImportError as error:
            raise ConfigError(
                f"transfer.backend: ucx needs UCXX, which the `ucx` extra installs ({error})"
            ) from None
        # The layer below UCXX's asyncio interface, which has one worker per process and polls.
        self._ucxx: Any = libucxx
        self._array: Any = arr.Array
        self._memory: Any = memory if memory.is_cuda else memory.numpy()
        features = self._ucxx.Feature.TAG, self._ucxx.Feature.WAKEUP
        self._worker: Any = self._ucxx.UCXWorker(self._ucxx.UCXContext({}, features))
        self._worker.init_blocking_progress_mode()
        self.address = bytes(self._worker.address)
        self._links: dict[str, Any] = {}
        # A peer is not told that its link was dropped, and whatever it sends there is lost. So
        # each side counts its drops, and the one that is behind starts afresh too.
        self.epochs: Counter[str] = Counter()
        self._sending: list[tuple[Any, Any]] = []  # each request, and the bytes that it needs
        self._alarm = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+b", 0)  # noqa: SIM115
        self._events = select.poll()
        self._events.register(self._alarm, select.POLLIN)
        self._events.register(self._worker.epoll_file_descriptor, select.POLLIN)

    def enter_device(self) -> None:
        """UCX copies device memory in the calling thread's CUDA context."""
        if getattr(self._memory, "is_cuda", False):
            import torch

            torch.cuda.set_device(self._memory.device)

    def view(self, offset: int, size: int) -> Any:
        return self._memory[offset : offset + size]

    def link(self, peer: str, address: bytes, epoch: int) -> Any:
        if epoch > self.epochs[peer]:
            self.drop(peer, self._links.get(peer))
            self.epochs[peer] = epoch
        if peer not in self._links or not self._links[peer].alive:
            worker = self._ucxx.UCXAddress.create_from_buffer(address)
            self._links[peer] = self._worker.create_endpoint_from_worker_address(worker, True)
        return self._links[peer]

    def drop(self, peer: str, link: Any) -> None:
        """Close the link, unless it has broken or been replaced. Its requests then end."""
        if link is not None and link is self._links.get(peer):
            self.epochs[peer] += 1
            self._links.pop(peer).close_blocking()

    def send(self, link: Any, data: Any, tag: int) -> None:
        self._sending.append((link.tag_send(self._array(data), self._ucxx.UCXXTag(tag)), data))

    def receive(self, link: Any, into: Any, tag: int) -> Any:
        """Ends with an error if the link breaks."""
        return link.tag_recv(self._array(into), self._ucxx.UCXXTag(tag))

    def expect(self, into: bytearray, tag: int) -> Any:
        """Receive from anyone."""
        return self.receive(self._worker, into, tag)

    def progress(self) -> list[str]:
        """Do all that can be done now. Returns the peers whose links have broken."""
        self._worker.progress()
        self._sending = [sent for sent in self._sending if not sent[0].completed]
        broken = [peer for peer, link in self._links.items() if not link.alive]
        for peer in broken:
            del self._links[peer]
        return broken

    def sleep(self) -> None:
        if self._worker.arm():
            self._events.poll(_WAKE_MILLISECONDS)
            self._alarm.read(8)

    def wake(self) -> None:
        """The one call that any thread may make."""
        with contextlib.suppress(ValueError):  # closed meanwhile
            os.eventfd_write(self._alarm.fileno(), 1)

    def close(self) -> None:
        for peer, link in list(self._links.items()):
            self.drop(peer, link)
        self._sending.clear()
        self._worker = None
        self._alarm.close()

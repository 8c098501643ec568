"""The router's connection to one worker."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable

import grpc
from msgspec.structs import replace

from ..core.messages import Abort, Peer, Report, Submit, Update
from ..core.wire import Channel, Commands

_CONNECT_SECONDS = 60
_REPORT_SECONDS = 2
_LONG_ROUND_SECONDS = 0.003
_BATCH_IDS = 1 << 20  # keeps a message far below the size at which a worker ends the stream


class Link:
    def __init__(self, peer: Peer, channel: Channel, report: Report) -> None:
        self.peer = peer
        self.report = report  # the last one known
        self.alive = True
        self._channel = channel
        self._outbox: deque[Submit | Abort] = deque()
        self._outbox_filled = asyncio.Event()
        self._reports_asked = 0
        self._report_number = 0

    @classmethod
    async def connect(cls, peer: Peer, secret: str) -> Link:
        channel = Channel(peer.address, secret)
        try:
            return cls(peer, channel, await channel.report(_CONNECT_SECONDS))
        except grpc.aio.AioRpcError as error:
            await channel.close()
            problem = f"cannot reach {peer.name} at {peer.address}: {error.details()}"
            raise ConnectionError(problem) from None

    @property
    def state(self) -> str:
        return "ready" if self.alive else "dead"

    def send(self, command: Submit | Abort) -> None:
        self._outbox.append(command)
        self._outbox_filled.set()

    async def exchange(self, on_update: Callable[[Update], None]) -> str:
        """Pass commands and updates until the stream breaks, and return why it did."""
        call = self._channel.exchange()
        inbox: asyncio.Queue[Update | None] = asyncio.Queue()
        reader = asyncio.create_task(_read(call, inbox))
        writer = asyncio.create_task(self._write(call))
        try:
            await _deliver(inbox, on_update)
            return await reader
        finally:
            self.alive = False
            self.report = _without_requests(self.report)
            reader.cancel()
            writer.cancel()
            call.cancel()

    async def refresh(self) -> None:
        """Ask for a new report. If none comes soon, the last one stays."""
        if not self.alive:
            return
        number = self._reports_asked = self._reports_asked + 1
        with contextlib.suppress(grpc.aio.AioRpcError):
            report = await self._channel.report(_REPORT_SECONDS)
            if self.alive and number > self._report_number:  # counters must never step back
                self.report, self._report_number = report, number

    async def close(self) -> None:
        await self._channel.close()

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        # A write fails only once the call has, and the reading side reports that.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._outbox_filled.wait()
                self._outbox_filled.clear()
                while self._outbox:
                    await call.write(self._next_batch())

    def _next_batch(self) -> Commands:
        batch: Commands = []
        ids = 0
        while self._outbox and ids < _BATCH_IDS:
            command = self._outbox.popleft()
            batch.append(command)
            if isinstance(command, Submit):
                ids += len(command.prompt) + len(command.sampling.stop_token_ids)
        return batch


async def _read(call: grpc.aio.StreamStreamCall, inbox: asyncio.Queue[Update | None]) -> str:
    try:
        async for update in call:
            if update is None:  # gRPC logs why it could not decode it
                return "it sent a malformed update"
            inbox.put_nowait(update)
    except grpc.aio.AioRpcError as error:
        return error.details() or error.code().name
    finally:
        inbox.put_nowait(None)
    return "it ended its stream"


async def _deliver(
    inbox: asyncio.Queue[Update | None], on_update: Callable[[Update], None]
) -> None:
    """Hand over updates until None.

    gRPC gives up one message per turn of the loop, so a router that wrote to its clients after
    each could never merge a backlog. After a long round of writes, it only reads for a moment.
    """
    while update := await inbox.get():
        on_update(update)
        if inbox.empty():
            started = time.monotonic()
            await asyncio.sleep(0)  # the fronts write now
            writing = time.monotonic() - started
            if writing > _LONG_ROUND_SECONDS:
                await asyncio.sleep(min(writing / 4, _LONG_ROUND_SECONDS))


def _without_requests(report: Report) -> Report:
    """A worker drops its requests when the stream ends."""
    groups = [replace(group, pages_in_use=0) for group in report.groups]
    return replace(report, running=0, waiting=0, pages_in_use=0, cache_usage=0.0, groups=groups)

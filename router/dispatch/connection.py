"""The router's connection to one worker."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, get_args

import grpc
from msgspec.structs import replace

from ...core.messages import HEARTBEAT_SECONDS, Command, Peer, Report, SaveResult, Submit, Update
from ...core.wire import Commands, WorkerChannel

State = Literal["ready", "draining", "drained", "unresponsive", "dead"]
STATES: tuple[State, ...] = get_args(State)

_SILENT_BEATS = 6
_CONNECT_SECONDS = 60
_REPORT_SECONDS = 2
_SAVE_SECONDS = 600
_LONG_ROUND_SECONDS = 0.003
_BATCH_IDS = 1 << 20  # keeps a message far below the size at which a worker ends the stream


class WorkerConnection:
    def __init__(self, peer: Peer, secret: str, channel: WorkerChannel, report: Report) -> None:
        self.peer = peer
        self.report = report  # the last one known
        self.admin_state: Literal["ready", "draining", "drained"] = "ready"
        self.fault: Literal["unresponsive", "dead"] | None = None
        self.heard_at = time.monotonic()
        self._secret = secret
        self._channel = channel
        self._outbox: deque[Command] = deque()
        self._outbox_filled = asyncio.Event()
        self._reports_asked = 0
        self._report_number = 0

    @classmethod
    async def connect(cls, peer: Peer, secret: str) -> WorkerConnection:
        channel = WorkerChannel(peer.address, secret)
        try:
            return cls(peer, secret, channel, await channel.report(_CONNECT_SECONDS))
        except grpc.aio.AioRpcError as error:
            await channel.close()
            problem = f"cannot reach {peer.name} at {peer.address}: {error.details()}"
            raise ConnectionError(problem) from None

    @property
    def state(self) -> State:
        return self.fault or self.admin_state

    def outlived(self, moment: float) -> bool:
        """Whether the worker may still have been well at that time."""
        return moment < self.heard_at + 2 * HEARTBEAT_SECONDS

    def send(self, command: Command) -> None:
        if not self.fault:
            self._outbox.append(command)
            self._outbox_filled.set()

    async def exchange(self, on_update: Callable[[Update], None]) -> str:
        """Pass commands and updates until the stream breaks or falls silent, and return why."""
        call = self._channel.exchange()
        inbox: asyncio.Queue[Update | None] = asyncio.Queue()
        reader = asyncio.create_task(self._read(call, inbox))
        writer = asyncio.create_task(self._write(call))
        watch = asyncio.create_task(self._await_silence(inbox))
        try:
            await _deliver(inbox, on_update)
            return await (watch if watch.done() else reader)
        finally:
            self.fault = "unresponsive" if watch.done() else "dead"
            self.report = _without_requests(self.report)
            self._outbox.clear()
            for pending in (reader, writer, watch, call):
                pending.cancel()

    async def reconnect(self) -> None:
        """Wait, for as long as it takes, until the same worker is well again."""
        while self.fault:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            # A connection that lost packets may wait minutes before it sends them again.
            await self._channel.close()
            self._channel = WorkerChannel(self.peer.address, self._secret)
            with contextlib.suppress(grpc.aio.AioRpcError, TimeoutError):
                report = await self._channel.report(_REPORT_SECONDS)
                # Another worker may have been given the port of a dead one.
                if report.pids == self.report.pids and await self._beats():
                    self.report, self.fault, self.heard_at = report, None, time.monotonic()

    async def refresh(self) -> None:
        """Ask for a new report. If none comes soon, the last one stays."""
        if self.fault:
            return
        number = self._reports_asked = self._reports_asked + 1
        # As a task, since closing a channel cancels whoever awaits a call on it.
        asking = self._channel.report(_REPORT_SECONDS)
        (report,) = await asyncio.gather(asking, return_exceptions=True)
        # Counters must never step back.
        if isinstance(report, Report) and not self.fault and number > self._report_number:
            self.report, self._report_number = report, number

    async def save(self) -> SaveResult:
        """Have the worker write its cache checkpoint."""
        problem = f"it is {self.fault}"
        if not self.fault:
            saving = self._channel.save(_SAVE_SECONDS)
            (saved,) = await asyncio.gather(saving, return_exceptions=True)
            if isinstance(saved, SaveResult):
                return saved
            problem = saved.details() if isinstance(saved, grpc.aio.AioRpcError) else None
        return SaveResult([], 0, 0, problem or "it was lost while saving")

    async def close(self) -> None:
        self.fault = self.fault or "dead"
        await self._channel.close()

    async def _beats(self) -> bool:
        """Rank 0 answers calls alone. Only a later heartbeat speaks for all the ranks."""
        call, begun = self._channel.exchange(), time.monotonic()
        try:
            async with asyncio.timeout(_SILENT_BEATS * HEARTBEAT_SECONDS):
                updates = 0
                while isinstance(await call.read(), Update):
                    updates += 1
                    if updates > 1 and time.monotonic() - begun > HEARTBEAT_SECONDS:
                        return True
            return False
        finally:
            call.cancel()

    async def _await_silence(self, inbox: asyncio.Queue[Update | None]) -> str:
        """Counts its own wake-ups, not seconds, so that a stall of the router blames no worker."""
        beats = 0
        while beats < _SILENT_BEATS:
            heard_at = self.heard_at
            await asyncio.sleep(HEARTBEAT_SECONDS)
            beats = beats + 1 if self.heard_at == heard_at else 0
        inbox.put_nowait(None)
        return f"it has been silent for {time.monotonic() - self.heard_at:.0f} s"

    async def _read(
        self, call: grpc.aio.StreamStreamCall, inbox: asyncio.Queue[Update | None]
    ) -> str:
        try:
            async for update in call:
                if update is None:  # gRPC logs why it could not decode it
                    return "it sent a malformed update"
                self.heard_at = time.monotonic()
                inbox.put_nowait(update)
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        finally:
            inbox.put_nowait(None)
        return "it ended its stream"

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
                ids += _size(command)
        return batch


def _size(submit: Submit) -> int:
    """Roughly, in token ids."""
    sampling = submit.sampling
    rules = len(sampling.stop_token_ids) + 3 * len(sampling.logit_bias)
    texts = len(sampling.grammar or "") + len(submit.salt)
    return len(submit.prompt) + len(submit.output_tokens) + rules + texts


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

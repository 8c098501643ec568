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

from ...core.messages import (
    HEARTBEAT_SECONDS,
    CheckResult,
    Command,
    Peer,
    Report,
    SaveResult,
    Submit,
    Update,
)
from ...core.wire import Commands, WorkerChannel

State = Literal["ready", "draining", "drained", "unresponsive", "dead"]
STATES: tuple[State, ...] = get_args(State)

_MAX_MISSED_HEARTBEATS = 6
_CONNECT_SECONDS = 60
_REPORT_SECONDS = 2
_SAVE_SECONDS = 600
_CHECK_SECONDS = 600
_SLOW_WRITE_SECONDS = 0.003
_MAX_BATCH_IDS = 1 << 17  # a worker takes in a whole message in one turn of its event loop

_Inbox = asyncio.Queue[Update | None]  # None ends the stream


class WorkerConnection:
    """The gRPC channel to one worker, with the worker's health and its latest report."""

    def __init__(self, peer: Peer, secret: str, channel: WorkerChannel, report: Report) -> None:
        self.peer = peer
        self.report = report
        self.admin_state: Literal["ready", "draining", "drained"] = "ready"
        self.fault: Literal["unresponsive", "dead"] | None = None
        self.heard_at = time.monotonic()
        self._secret = secret
        self._channel = channel
        self._outbox: deque[Command] = deque()
        self._outbox_filled = asyncio.Event()
        self._num_reports_requested = 0
        self._report_number = 0  # of the request that `report` answered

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

    def may_have_been_alive_at(self, moment: float) -> bool:
        """Whether the worker may still have been healthy then, judging by its last heartbeat."""
        return moment < self.heard_at + 2 * HEARTBEAT_SECONDS

    def send(self, command: Command) -> None:
        """Queue a command. It is dropped if the worker is lost."""
        if not self.fault:
            self._outbox.append(command)
            self._outbox_filled.set()

    async def exchange(self, on_update: Callable[[Update], None]) -> str:
        """Pass commands and updates until the stream breaks or falls silent, and return why."""
        call = self._channel.exchange()
        inbox: _Inbox = asyncio.Queue()
        reader = asyncio.create_task(self._read(call, inbox))
        writer = asyncio.create_task(self._write(call))
        watchdog = asyncio.create_task(self._watch_heartbeat(inbox))
        try:
            await _deliver_updates(inbox, on_update)
            return await (watchdog if watchdog.done() else reader)
        finally:
            self.fault = "unresponsive" if watchdog.done() else "dead"
            self.report = _without_requests(self.report)
            self._outbox.clear()
            for pending in (reader, writer, watchdog, call):
                pending.cancel()

    async def reconnect(self) -> None:
        """Wait, for as long as it takes, until the same worker is healthy again."""
        while self.fault:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            # Use a new channel: TCP may back off for minutes on one that has lost packets.
            await self._channel.close()
            self._channel = WorkerChannel(self.peer.address, self._secret)
            with contextlib.suppress(grpc.aio.AioRpcError, TimeoutError):
                report = await self._channel.report(_REPORT_SECONDS)
                # Another worker may have been given the port of a dead one.
                if report.pids == self.report.pids and await self._sends_heartbeats():
                    self.report = report
                    self.fault = None
                    self.heard_at = time.monotonic()

    async def refresh_report(self) -> None:
        """Ask the worker for a new report. If none comes soon, keep the previous one."""
        if self.fault:
            return
        self._num_reports_requested += 1
        number = self._num_reports_requested
        # gather() makes the call a task, since closing a channel cancels whoever awaits its calls.
        call = self._channel.report(_REPORT_SECONDS)
        (report,) = await asyncio.gather(call, return_exceptions=True)
        # Ignore a report that a newer one has overtaken, since counters must never decrease.
        if isinstance(report, Report) and not self.fault and number > self._report_number:
            self.report = report
            self._report_number = number

    async def save(self) -> SaveResult:
        """Have the worker write its cache snapshot. A failure is reported in the result."""
        problem = f"it is {self.fault}"
        if not self.fault:
            call = self._channel.save(_SAVE_SECONDS)
            (result,) = await asyncio.gather(call, return_exceptions=True)
            if isinstance(result, SaveResult):
                return result
            problem = result.details() if isinstance(result, grpc.aio.AioRpcError) else None
        problem = problem or "it was lost while saving"
        return SaveResult(files=[], tokens=0, bytes=0, problem=problem)

    async def check(self, producer: Peer) -> str | None:
        """Have the worker compare a producer's span with its own, and return what is wrong.

        Raises ConnectionError if the check could not be made.
        """
        call = self._channel.check(producer, _CHECK_SECONDS)
        (result,) = await asyncio.gather(call, return_exceptions=True)
        if not isinstance(result, CheckResult):
            cause = result.details() if isinstance(result, grpc.aio.AioRpcError) else "it was lost"
            raise ConnectionError(f"{self.peer.name} could not check the producer: {cause}")
        return result.problem

    async def close(self) -> None:
        self.fault = self.fault or "dead"
        await self._channel.close()

    async def _sends_heartbeats(self) -> bool:
        """Whether all the worker's ranks are alive.

        Rank 0 answers calls and opens a stream by itself. Only a later heartbeat needs every rank.
        """
        call = self._channel.exchange()
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(_MAX_MISSED_HEARTBEATS * HEARTBEAT_SECONDS):
                num_updates = 0
                while isinstance(await call.read(), Update):
                    num_updates += 1
                    if num_updates > 1 and time.monotonic() - started_at > HEARTBEAT_SECONDS:
                        return True
            return False
        finally:
            call.cancel()

    async def _watch_heartbeat(self, inbox: _Inbox) -> str:
        """End the stream once the worker has missed too many heartbeats, and return why.

        This counts its own wake-ups and not seconds, so a stalled router blames no worker.
        """
        num_missed = 0
        while num_missed < _MAX_MISSED_HEARTBEATS:
            heard_at = self.heard_at
            await asyncio.sleep(HEARTBEAT_SECONDS)
            num_missed = num_missed + 1 if self.heard_at == heard_at else 0
        inbox.put_nowait(None)
        return f"it has been silent for {time.monotonic() - self.heard_at:.0f} s"

    async def _read(self, call: grpc.aio.StreamStreamCall, inbox: _Inbox) -> str:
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
        num_ids = 0
        while self._outbox and num_ids < _MAX_BATCH_IDS:
            command = self._outbox.popleft()
            batch.append(command)
            if isinstance(command, Submit):
                num_ids += _estimate_size(command)
        return batch


def _estimate_size(submit: Submit) -> int:
    """Estimate the size of a Submit, in token ids."""
    prompt = submit.prompt
    sampling = submit.sampling
    num_sampling_ids = len(sampling.stop_token_ids) + 3 * len(sampling.logit_bias)
    num_chars = len(sampling.grammar or "") + len(prompt.salt)
    num_pixel_bytes = sum(len(image.pixels) for image in prompt.images)
    num_ids = len(prompt.tokens) + len(submit.output_tokens) + num_sampling_ids
    return num_ids + num_chars + num_pixel_bytes // 4


async def _deliver_updates(inbox: _Inbox, on_update: Callable[[Update], None]) -> None:
    """Pass each update to `on_update`, until the inbox yields None.

    gRPC yields one message per turn of the event loop. If the API handlers wrote to their clients
    after every message, a backlog of updates could never be merged. So after a slow round of writes
    this pauses briefly, while the reader fills the inbox.
    """
    while update := await inbox.get():
        on_update(update)
        if inbox.empty():
            started_at = time.monotonic()
            await asyncio.sleep(0)  # the API handlers write now
            write_seconds = time.monotonic() - started_at
            if write_seconds > _SLOW_WRITE_SECONDS:
                await asyncio.sleep(min(write_seconds / 4, _SLOW_WRITE_SECONDS))


def _without_requests(report: Report) -> Report:
    """Zero a report's load, since a worker drops its requests when the stream ends."""
    groups = [replace(group, pages_in_use=0) for group in report.groups]
    return replace(report, running=0, waiting=0, pages_in_use=0, cache_usage=0.0, groups=groups)

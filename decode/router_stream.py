"""A worker's end of one router's stream: commands come in, and one update a step goes out."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from functools import partial
from typing import Any

from ..core.aio import together
from ..core.messages import (
    HEARTBEAT_SECONDS,
    CacheEvent,
    Command,
    Failure,
    Pause,
    Resync,
    StoredPrefix,
    Submit,
    Token,
    Update,
    WorkerQueue,
    WorkerRates,
)
from ..engine.imports.peers import Peers
from ..engine.scheduler.request import Request
from .admit import submit

# This bounds the router's work for one heartbeat, as it considers moving each of these requests.
_MAX_REPORTED_WAITING = 128


class RouterStream:
    """Runs one router's requests, and removes them all when its stream ends."""

    def __init__(self, peers: Peers, context: Any) -> None:
        self._worker = peers.worker
        self._peers = peers
        self._context = context
        self._requests: dict[int, Request] = {}
        self._update = Update()  # What has happened since the last message.
        self._update_due = asyncio.Event()

    async def run(self) -> None:
        self._worker.event_listeners.append(self._on_cache_events)
        store = self._worker.store
        if store:
            store.writer.listeners.append(self._on_stored)
        self._resync()
        try:
            async with together() as tasks:
                sender = tasks.create_task(self._send_updates())
                heartbeat = tasks.create_task(self._send_heartbeats())
                await self._receive_commands()
                sender.cancel()
                heartbeat.cancel()
        finally:
            self._worker.event_listeners.remove(self._on_cache_events)
            if store:
                store.writer.listeners.remove(self._on_stored)
            for request in self._requests.values():
                self._worker.remove(request)

    async def _receive_commands(self) -> None:
        while True:
            commands = await self._context.read()
            if not isinstance(commands, list):
                return  # The router has closed the stream.
            for command in commands:
                self._handle(command)

    def _handle(self, command: Command) -> None:
        if isinstance(command, Resync):
            self._resync()
        elif isinstance(command, Pause):
            self._pause(command.id)
        elif isinstance(command, Submit):
            self._abort(command.id)
            sources = self._peers.sources_for(command)
            self._requests[command.id] = submit(self._worker, command, self._emit, sources)
        else:
            self._abort(command.id)

    def _resync(self) -> None:
        self._worker.publish_events()
        self._update.events = self._worker.cache.resync_events()
        self._update_due.set()

    def _pause(self, request_id: int) -> None:
        request = self._requests.get(request_id)
        if request:
            self._worker.pause(request, partial(self._on_paused, request_id))

    def _abort(self, request_id: int) -> None:
        request = self._requests.pop(request_id, None)
        if request:
            self._worker.remove(request)

    def _emit(self, message: Token | Failure) -> None:
        if not isinstance(message, Token):
            self._emit_failure(message)
            return
        tokens = self._update.tokens
        if not tokens:
            self._update_due.set()
        tokens.append(message)
        if message.finish:
            self._requests.pop(message.id, None)

    def _emit_failure(self, failure: Failure) -> None:
        if self._worker.stop_reason:
            # A Failure would be final. The stream is about to end, and the router will then move
            # the request to another worker.
            return
        self._update.failures.append(failure)
        self._requests.pop(failure.id, None)
        self._update_due.set()

    def _on_paused(self, request_id: int) -> None:
        del self._requests[request_id]
        self._update.paused.append(request_id)
        self._update_due.set()

    def _on_cache_events(self, events: list[CacheEvent]) -> None:
        self._update.events += events
        self._update_due.set()

    def _on_stored(self, prefix: StoredPrefix) -> None:
        self._update.stored.append(prefix)
        self._update_due.set()

    def _describe_queue(self) -> WorkerQueue:
        worker = self._worker
        waiting = itertools.islice(worker.scheduler.waiting, _MAX_REPORTED_WAITING)
        return WorkerQueue(
            waiting=[request.id for request in waiting],
            free_req_slots=worker.config.max_running - len(worker.scheduler.running),
            cache_usage=worker.pool.usage,
        )

    async def _send_heartbeats(self) -> None:
        worker = self._worker
        with contextlib.suppress(ConnectionError):  # A rank is gone, so the worker is stopping.
            while not worker.stop_reason:
                await worker.ping()
                self._update.rates = WorkerRates(
                    prompt_tokens_per_second=worker.prompt_rate.per_second,
                    bytes_per_second=worker.import_rate.per_second,
                    store_bytes_per_second=worker.store.bytes_per_second if worker.store else None,
                )
                self._update.queue = self._describe_queue()
                self._update_due.set()
                await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _send_updates(self) -> None:
        num_events_sent = 0
        while True:
            await self._update_due.wait()
            self._update_due.clear()
            update = self._update
            self._update = Update()
            update.num_earlier_events = num_events_sent
            num_events_sent += len(update.events)
            await self._context.write(update)

"""One router's stream to a worker: its requests, and all news in one message per step."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from ..core.aio import together
from ..core.messages import (
    HEARTBEAT_SECONDS,
    CacheEvent,
    Command,
    Failure,
    Pause,
    Resync,
    Submit,
    Token,
    Update,
    WorkerRates,
)
from ..engine.imports.peers import Peers
from ..engine.scheduler.request import Request
from .admit import submit


class RouterStream:
    def __init__(self, peers: Peers, context: Any) -> None:
        self._worker, self._peers, self._context = peers.worker, peers, context
        self._sequences: dict[int, Request] = {}
        self._update = Update()
        self._events: list[CacheEvent] = []
        self._due = asyncio.Event()

    async def run(self) -> None:
        self._worker.listeners.append(self._hear)
        self._obey(Resync())
        try:
            async with together() as tasks:
                others = [tasks.create_task(job) for job in (self._speak(), self._beat())]
                while isinstance(commands := await self._context.read(), list):
                    for command in commands:
                        self._obey(command)
                for task in others:
                    task.cancel()
        finally:
            self._worker.listeners.remove(self._hear)
            for sequence in self._sequences.values():
                self._worker.remove(sequence)

    def _obey(self, command: Command) -> None:
        worker = self._worker
        if isinstance(command, Resync):
            worker.publish_events()
            self._events = worker.cache.resync_events()
            self._due.set()
        elif isinstance(command, Pause):
            if sequence := self._sequences.get(command.id):
                worker.pause(sequence, lambda: self._paused(command.id))
        elif sequence := self._sequences.pop(command.id, None):
            worker.remove(sequence)
        if isinstance(command, Submit):
            origins = self._peers.sources_for(command)
            self._sequences[command.id] = submit(worker, command, self._emit, origins)

    def _emit(self, message: Token | Failure) -> None:
        if isinstance(message, Token):
            self._update.tokens.append(message)
        elif self._worker.stop_reason:
            return  # a Failure is final. The stream is about to end, and the request to move
        else:
            self._update.failures.append(message)
        if isinstance(message, Failure) or message.finish:
            self._sequences.pop(message.id, None)
        self._due.set()

    def _paused(self, id: int) -> None:
        del self._sequences[id]
        self._update.paused.append(id)
        self._due.set()

    def _hear(self, events: list[CacheEvent]) -> None:
        self._events += events
        self._due.set()

    async def _beat(self) -> None:
        worker = self._worker
        with contextlib.suppress(ConnectionError):  # a rank is gone, so the worker is stopping
            while not worker.stop_reason:
                await worker.ping()
                pace = WorkerRates(worker.prompt_rate.per_second, worker.import_rate.per_second)
                self._update.rates = pace
                self._due.set()
                await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _speak(self) -> None:
        sent = 0
        while True:
            await self._due.wait()
            self._due.clear()
            update, self._update = self._update, Update()
            update.events, self._events, update.num_earlier_events = self._events, [], sent
            sent += len(update.events)
            await self._context.write(update)

"""Sends each command to all of a worker's ranks, and gathers their results.

Rank 0, the driver, is in the scheduler's process. The followers connect to it by sockets. Every
rank gets its commands in the same order. A frame is a 4-byte length and then msgpack.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from ...core.aio import when_all
from ...core.wire import decoder, encode
from ...transfer.span.manifest import SpanError
from ...transfer.staging.commands import TransferCommand
from ...transfer.transport.base import StagingEndpoint
from ..step import CopyPages, Ping, SamplerOutput, SchedulerOutput
from .rank import Rank, RankCommand

log = logging.getLogger(__name__)

_MAX_HELLO_BYTES = 1 << 20  # A hello is read before its sender has shown the secret.


class _Hello(Struct):
    """A follower's first message."""

    secret: str
    rank: int
    pid: int
    endpoint: StagingEndpoint | None


class _Reply(Struct, array_like=True):
    """A follower's result for one command."""

    command_id: int
    output: SamplerOutput | bytes | None = None
    error: str | None = None
    span_error: bool = False


_decode_hello = decoder(_Hello)
_decode_reply = decoder(_Reply)
_decode_command = decoder(tuple[int, RankCommand])


class Executor:
    """A worker's ranks, as its scheduler sees them."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.assembled = asyncio.Event()  # Set once every follower has connected.
        self.failure: Exception | None = None  # Set when a rank is lost.
        self.on_failure: Callable[[], None] = lambda: None
        self._world_size = rank.storage.rank_info.parallel.world_size
        self._hellos: dict[int, _Hello] = {0: _build_hello(rank, secret="")}
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._command_ids = itertools.count()
        self._server: asyncio.Server | None = None

    @property
    def pids(self) -> list[int]:
        return [self._hellos[rank].pid for rank in sorted(self._hellos)]

    @property
    def endpoints(self) -> list[StagingEndpoint]:
        hellos = [self._hellos[rank] for rank in sorted(self._hellos)]
        return [hello.endpoint for hello in hellos if hello.endpoint]

    async def listen(self, host: str, secret: str) -> int:
        """Accept followers, and return the port to which `run_follower` connects."""

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(EOFError, OSError, ValueError):
                hello = _decode_hello(await _receive(reader, _MAX_HELLO_BYTES))
                trusted = hmac.compare_digest(hello.secret.encode(), secret.encode())
                if trusted and hello.rank not in self._hellos:
                    await self._serve_follower(hello, reader, writer)

        self._server = await asyncio.start_server(accept, host, 0)
        return self._server.sockets[0].getsockname()[1]

    def execute(
        self, step: SchedulerOutput | CopyPages
    ) -> asyncio.Future[list[SamplerOutput | None]]:
        """Run a command on every rank. It fails as soon as one rank does, as the rest may hang."""
        commands = [step] * self._world_size
        if isinstance(step, SchedulerOutput) and step.images:
            commands[1:] = [step.without_pixels()] * (self._world_size - 1)
        return asyncio.gather(*self._dispatch(commands))

    def execute_transfer(self, commands: Sequence[TransferCommand]) -> asyncio.Future[Any]:
        """Give each rank its command. The future ends only when no rank uses the buffer."""
        return when_all(self._dispatch(commands))

    async def ping(self) -> None:
        """Return once every rank's process has answered, however busy its device is."""
        await asyncio.gather(*self._dispatch([Ping()] * self._world_size))

    def close(self) -> None:
        if self._server:
            self._server.close()
        for writer in self._writers.values():
            writer.close()

    def _dispatch(self, commands: Sequence[RankCommand]) -> list[asyncio.Future[Any]]:
        futures = []
        for rank, command in enumerate(commands[1:], 1):
            future = asyncio.get_running_loop().create_future()
            futures.append(future)
            if self.failure:
                future.set_exception(self.failure)
                continue
            command_id = next(self._command_ids)
            self._pending[command_id] = future
            _send(self._writers[rank], (command_id, command))
        return [self.rank.execute(commands[0]), *futures]

    async def _serve_follower(
        self, hello: _Hello, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._hellos[hello.rank] = hello
        self._writers[hello.rank] = writer
        if len(self._hellos) == self._world_size:
            self.assembled.set()
        try:
            while True:
                self._resolve(_decode_reply(await _receive(reader)), hello.rank)
        finally:
            self.failure = self.failure or ConnectionError(f"rank {hello.rank} is gone")
            while self._pending:
                _, future = self._pending.popitem()
                if not future.done():
                    future.set_exception(self.failure)
            self.on_failure()

    def _resolve(self, reply: _Reply, rank: int) -> None:
        future = self._pending.pop(reply.command_id, None)
        if future is None or future.done():
            return
        if reply.error is None:
            future.set_result(reply.output)
            return
        error_type = SpanError if reply.span_error else RuntimeError
        future.set_exception(error_type(f"{reply.error} (on rank {rank})"))


async def run_follower(rank: Rank, host: str, port: int, secret: str) -> None:
    """Execute the driver's commands on this rank, until the driver goes away."""
    reader, writer = await asyncio.open_connection(host, port)

    def reply(command_id: int, job: asyncio.Future[Any]) -> None:
        if job.cancelled() or writer.is_closing():
            return
        error = job.exception()
        if error is None:
            _send(writer, _Reply(command_id, job.result()))
        elif isinstance(error, SpanError):
            _send(writer, _Reply(command_id, error=str(error), span_error=True))
        else:
            log.error("A job has failed", exc_info=error)
            _send(writer, _Reply(command_id, error=repr(error)))

    with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
        _send(writer, _build_hello(rank, secret))
        while True:
            command_id, command = _decode_command(await _receive(reader))
            job = rank.execute(command)
            job.add_done_callback(functools.partial(reply, command_id))


def _build_hello(rank: Rank, secret: str) -> _Hello:
    transport = rank.staging.transport
    return _Hello(
        secret=secret,
        rank=rank.storage.rank_info.rank,
        pid=os.getpid(),
        endpoint=transport.endpoint if transport else None,
    )


def _send(writer: asyncio.StreamWriter, message: Any) -> None:
    data = encode(message)
    writer.write(len(data).to_bytes(4) + data)


async def _receive(reader: asyncio.StreamReader, max_bytes: int = 2**32) -> bytes:
    size = int.from_bytes(await reader.readexactly(4))
    if size > max_bytes:
        raise ValueError("frame too long")
    return await reader.readexactly(size)

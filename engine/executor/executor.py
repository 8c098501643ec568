"""A worker's ranks, as its scheduler sees them: rank 0 in this process, the others on sockets.

Every rank gets its commands in one and the same order. A frame is a 4-byte length and msgpack.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import itertools
import logging
import os
from collections.abc import Sequence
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

_LONGEST_HELLO = 1 << 20


class _Hello(Struct):
    secret: str
    rank: int
    pid: int
    endpoint: StagingEndpoint | None


class _Reply(Struct, array_like=True):
    number: int
    drawn: SamplerOutput | None = None
    error: str | None = None
    span_error: bool = False


_read_hello, _read_reply = decoder(_Hello), decoder(_Reply)
_read_command = decoder(tuple[int, RankCommand])


class Executor:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._layout = rank.storage.rank_info.parallel
        self._members: dict[int, _Hello] = {0: _hello(rank, "")}
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self.assembled = asyncio.Event()
        self._server: asyncio.Server | None = None
        self.failure: Exception | None = None  # set when a rank is lost
        self.on_failure = lambda: None

    @property
    def pids(self) -> list[int]:
        return [self._members[rank].pid for rank in sorted(self._members)]

    @property
    def endpoints(self) -> list[StagingEndpoint]:
        return [own for rank in sorted(self._members) if (own := self._members[rank].endpoint)]

    async def listen(self, host: str, secret: str) -> int:
        """Returns the port at which the other ranks `follow`."""

        async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(EOFError, OSError, ValueError):
                hello = _read_hello(await _receive(reader, _LONGEST_HELLO))
                known = hmac.compare_digest(hello.secret.encode(), secret.encode())
                if known and hello.rank not in self._members:
                    await self._hear(hello, reader, writer)

        self._server = await asyncio.start_server(greet, host, 0)
        return self._server.sockets[0].getsockname()[1]

    def execute(
        self, step: SchedulerOutput | CopyPages
    ) -> asyncio.Future[list[SamplerOutput | None]]:
        """Each rank's result. It fails as soon as any rank does, since others may then hang."""
        return asyncio.gather(*self._command([step] * self._layout.world_size))

    def execute_transfer(self, commands: Sequence[TransferCommand]) -> asyncio.Future[Any]:
        return when_all(self._command(commands))

    async def ping(self) -> None:
        """Returns once every rank's process has answered, however busy its device is."""
        await asyncio.gather(*self._command([Ping()] * self._layout.world_size))

    def close(self) -> None:
        if self._server:
            self._server.close()
        for writer in self._writers.values():
            writer.close()

    def _command(self, commands: Sequence[RankCommand]) -> list[asyncio.Future[Any]]:
        futures = []
        for rank, command in enumerate(commands[1:], 1):
            futures.append(future := asyncio.get_running_loop().create_future())
            if self.failure:
                future.set_exception(self.failure)
            else:
                self._pending[number := next(self._numbers)] = future
                _send(self._writers[rank], (number, command))
        return [self.rank.execute(commands[0]), *futures]

    async def _hear(
        self, hello: _Hello, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._members[hello.rank], self._writers[hello.rank] = hello, writer
        if len(self._members) == self._layout.world_size:
            self.assembled.set()
        try:
            while True:
                reply = _read_reply(await _receive(reader))
                future = self._pending.pop(reply.number, None)
                if future is None or future.done():
                    continue
                if reply.error is None:
                    future.set_result(reply.drawn)
                else:
                    kind = SpanError if reply.span_error else RuntimeError
                    future.set_exception(kind(f"{reply.error} (on rank {hello.rank})"))
        finally:
            self.failure = self.failure or ConnectionError(f"rank {hello.rank} is gone")
            while self._pending:
                if not (future := self._pending.popitem()[1]).done():
                    future.set_exception(self.failure)
            self.on_failure()


async def run_follower(rank: Rank, host: str, port: int, secret: str) -> None:
    """Obey rank 0 until it goes away."""
    reader, writer = await asyncio.open_connection(host, port)

    def reply(number: int, job: asyncio.Future[Any]) -> None:
        if job.cancelled() or writer.is_closing():
            return
        if (error := job.exception()) is None:
            _send(writer, _Reply(number, job.result()))
        elif isinstance(error, SpanError):
            _send(writer, _Reply(number, error=str(error), span_error=True))
        else:
            log.error("A job has failed", exc_info=error)
            _send(writer, _Reply(number, error=repr(error)))

    with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
        _send(writer, _hello(rank, secret))
        while True:
            number, command = _read_command(await _receive(reader))
            rank.execute(command).add_done_callback(functools.partial(reply, number))


def _hello(rank: Rank, secret: str) -> _Hello:
    transport = rank.staging.transport
    endpoint = transport.endpoint if transport else None
    return _Hello(secret, rank.storage.rank_info.rank, os.getpid(), endpoint)


def _send(writer: asyncio.StreamWriter, message: Any) -> None:
    data = encode(message)
    writer.write(len(data).to_bytes(4) + data)


async def _receive(reader: asyncio.StreamReader, longest: int = 2**32) -> bytes:
    size = int.from_bytes(await reader.readexactly(4))
    if size > longest:
        raise ValueError("frame too long")
    return await reader.readexactly(size)

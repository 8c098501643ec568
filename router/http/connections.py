"""Guards on HTTP connections, against clients that stall, dribble or send too much."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable

import h11
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol

from .. import memory

_MIN_PROGRESS_BYTES = 64 << 10  # of a request that is still arriving, in each period
# Each line of a chunked body costs a round of h11's state machine, however short it is.
_MAX_LINES_PER_TURN = 512
_SLICE_BYTES = 4096


class GuardedProtocol(H11Protocol):
    """uvicorn's HTTP protocol, which also drops stalled clients and reads dense input in slices."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        super().connection_made(transport)
        self.flow = self._holdable_flow = _HoldableFlow(transport)
        self._backlog = bytearray()
        self._num_received = 0
        self._num_drains = 0
        self._check_progress(last_wait=None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._num_drains += 1
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        self._num_received += len(data)
        if self._backlog:
            self._backlog += data
        elif data.count(b"\r\n") > _MAX_LINES_PER_TURN:
            self._backlog += data
            self._read_backlog()
        else:
            super().data_received(data)

    def _read_backlog(self) -> None:
        if self.transport.is_closing():
            return
        data = bytes(self._backlog[:_SLICE_BYTES])
        del self._backlog[:_SLICE_BYTES]
        self._holdable_flow.hold(bool(self._backlog))
        super().data_received(data)
        if self._backlog:
            self.loop.call_soon(self._read_backlog)

    def _check_progress(self, last_wait: object) -> None:
        """Drop the connection if it has been waiting for the same thing for a whole period."""
        wait = self._describe_wait()
        if wait and wait == last_wait:
            self.transport.abort()
        else:
            self._watchdog = self.loop.call_later(memory.STALL_SECONDS, self._check_progress, wait)

    def _describe_wait(self) -> object:
        """Return a value that changes when the client makes progress. None if it owes nothing."""
        num_unsent = self.transport.get_write_buffer_size()
        if num_unsent:
            return "read", self._num_drains, num_unsent
        is_between_requests = self.timeout_keep_alive_task is not None  # uvicorn times that
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not is_between_requests:
            return "send", self.cycle, self._num_received // _MIN_PROGRESS_BYTES
        return None


class _HoldableFlow(FlowControl):
    """Flow control that reads from the socket only if neither uvicorn nor `hold` has paused it."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__(transport)
        self._is_held = False

    def hold(self, is_held: bool) -> None:
        self._is_held = is_held
        if is_held:
            self._transport.pause_reading()
        elif not self.read_paused:
            self._transport.resume_reading()

    def resume_reading(self) -> None:
        if self._is_held:
            self.read_paused = False
        else:
            super().resume_reading()


class DrainBodyMiddleware:
    """ASGI middleware that discards the rest of a request's body before it ends the response.

    Closing a socket that has unread input resets the connection. A client that is still sending
    would then see the reset, and never the 413 or the 401 that explains it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more_body = True

        async def receive_and_note() -> Message:
            nonlocal has_more_body
            message = await receive()
            has_more_body = message.get("more_body", False)
            return message

        async def drain_and_end(message: Message) -> None:
            await send({**message, "more_body": True})
            while has_more_body:
                await receive_and_note()
            await send({"type": "http.response.body"})

        def send_or_drain(message: Message) -> Awaitable[None]:
            if has_more_body and message["type"] == "http.response.body":
                return send(message) if message.get("more_body") else drain_and_end(message)
            return send(message)

        await self._app(scope, receive_and_note, send_or_drain)

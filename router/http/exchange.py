"""One HTTP request with a body, from its first byte to the last of its reply."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...core.errors import RequestError, Unavailable
from ..dispatch.generation import ActiveGeneration
from ..intake.processor import MAX_REQUEST_BYTES, ProcessedRequest
from ..intake.threads import MAX_INLINE_SIZE
from ..service import RouterService
from .errors import ApiError, BodyTooLarge
from .json_output import encode, encode_pieces, in_chunks

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Exchange(Response):
    """A response that runs its handler while it is sent, so no request outlives its connection.

    The handler holds a lease on the router's memory. Its errors become the reply, or a last event.
    """

    def __init__(
        self,
        service: RouterService,
        handle: Callable[[Exchange], Awaitable[None]],
        counts_refusals: bool = True,
    ) -> None:
        super().__init__()
        self.service = service
        self._handle = handle
        self._counts_refusals = counts_refusals
        self._write_error: Callable[[ApiError], bytes] | None = None  # set once a stream begins
        self._has_hung_up = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request = Request(scope, receive)
        self._send = send
        try:
            async with self.service.memory.lease() as self._lease:
                await self._handle(self)
            return
        except (RequestError, Unavailable) as error:
            if isinstance(error, RequestError) and self._counts_refusals:
                self.service.metrics.request_refused()
            refusal = ApiError.from_exception(error)
        # The error is sent only now that the request's memory is free, as sending may block.
        if self._write_error:
            await self.send_chunk(self._write_error(refusal), is_last=True)
        else:
            await refusal.response(scope["path"])(scope, receive, send)

    async def read_body(self) -> bytes:
        if int(self._request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            raise BodyTooLarge
        body = bytearray()
        try:
            async for chunk in self._request.stream():
                body += chunk
                if len(body) > MAX_REQUEST_BYTES:
                    raise BodyTooLarge
                self._lease.reserve_body(len(body))
        except ClientDisconnect:
            raise RequestError("body", "the client hung up while sending it") from None
        return bytes(body)

    def reserve_more(self, num_bytes: int) -> None:
        self._lease.reserve_more(num_bytes)

    @contextlib.contextmanager
    def run(self, request: ProcessedRequest, stream: bool) -> Iterator[ActiveGeneration]:
        """Run a request for the length of the block, or until its client hangs up."""
        self._lease.reserve_request(request, keeps_tokens=not stream)
        with self.service.dispatcher.run(request) as generation:
            self._lease.watch(generation, keeps_tokens=not stream)
            disconnect_watcher = asyncio.create_task(self._abort_on_disconnect(request.id))
            try:
                yield generation
            finally:
                disconnect_watcher.cancel()

    async def send_json(self, value: dict[str, Any], size: int) -> None:
        """Send a whole reply. `size` is as for `in_thread_if_long`."""
        self._lease.freeze()  # no error can be reported from here on
        if size <= MAX_INLINE_SIZE:
            response = Response(encode(value), media_type="application/json")
            await response(self._request.scope, self._request.receive, self._send)
            return
        await self._send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        await self.send_pieces(encode_pieces(value), size)
        await self.send_chunk(b"", is_last=True)

    async def start_events(self, write_error: Callable[[ApiError], bytes]) -> None:
        """Begin a stream. `write_error` returns the events that end it, should it fail."""
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._write_error = write_error

    def send_chunk(self, data: bytes, is_last: bool = False) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def send_pieces(self, pieces: Iterator[bytes], size: int) -> None:
        """Build and send a long part of the reply, no faster than the client reads it."""
        async for chunk in in_chunks(size, pieces):
            if self._has_hung_up:
                return
            await self.send_chunk(chunk)

    async def _abort_on_disconnect(self, request_id: str) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._has_hung_up = True
        self.service.dispatcher.abort(request_id)

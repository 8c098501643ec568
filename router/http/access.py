"""The middleware around the whole HTTP API: request ids, the access log and CORS."""

from __future__ import annotations

import logging
import re
import time
import uuid
from collections.abc import Awaitable, Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..dispatch.caller import Caller, current_caller, pick_trace_headers

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[!-~]{1,256}")  # so that a client cannot forge a field of the log
_POLLED_PATHS = ("/health", "/metrics", "/status")
_MAX_PATH_BYTES = 200


class AccessMiddleware:
    """ASGI middleware that gives each reply an X-Request-Id, and logs a line when it has ended."""

    def __init__(self, app: ASGIApp, write_log: bool) -> None:
        self._app = app
        self._write_log = write_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()
        headers = Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex
        caller = Caller(request_id, pick_trace_headers(headers.items()))
        current_caller.set(caller)
        status = 500  # what uvicorn sends if the application sends nothing

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                reply_headers = [
                    *message.get("headers", ()),
                    (b"x-request-id", request_id.encode()),
                ]
                message = {**message, "headers": reply_headers}
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            is_routine = status == 200 and scope["path"] in _POLLED_PATHS
            if self._write_log and not is_routine:
                _log_request(scope, status, time.monotonic() - start_time, caller)


def allow_origins(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """Let pages from these origins call the application.

    Put this outside the check of the API key, since browsers send no key with a preflight request.
    """
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "retry-after"],
    )


def _log_request(scope: Scope, status: int, seconds: float, caller: Caller) -> None:
    # The raw path is still percent-encoded, so it has no line break. It also lacks the query,
    # where some clients put their key.
    path = scope["raw_path"][:_MAX_PATH_BYTES].decode("ascii", "replace")
    client = scope["client"][0] if scope.get("client") else "-"
    log.info(
        "%s %.16s %s %d %.3fs request_id=%s%s",
        client,
        scope["method"],
        path,
        status,
        seconds,
        caller.request_id,
        caller.summary and f" {caller.summary}",
    )

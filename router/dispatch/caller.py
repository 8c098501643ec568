"""The client's call that a request came from, as the access log and traces know it."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field

TRACE_HEADERS = ("traceparent", "tracestate")  # W3C's trace context


@dataclass(slots=True)
class Caller:
    """One HTTP request or gRPC call. It holds no prompt, since a timer may keep it alive."""

    request_id: str | None = None  # HTTP's X-Request-Id
    trace_headers: dict[str, str] = field(default_factory=dict)
    summary: str = ""  # the generation that it ran, in words for the access log, once that ends


# A server sets it before it runs a handler, so no API has to pass it on.
current_caller: ContextVar[Caller | None] = ContextVar("current_caller", default=None)


def pick_trace_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {name: value for name, value in headers if name in TRACE_HEADERS}

"""OpenTelemetry traces of requests, with a span for each stage of an answer.

Workers send the lengths of their stages with an answer's first token. So the router builds all the
spans when a request ends, and tracing adds nothing to a worker's step or to a streamed token.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..dispatch.generation import ActiveGeneration, Choice

_MAX_TRACED_CHOICES = 8  # of one request, since the spans are built on the event loop
_FLUSH_SECONDS = 2


class _Stage(NamedTuple):
    name: str
    start: float  # on the monotonic clock
    end: float
    attributes: dict[str, Any]


class RequestTracer:
    """Sends a trace of each request to an OTLP collector, from the SDK's own thread."""

    def __init__(self, endpoint: str, model: str) -> None:
        self._model = model
        resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME", "kvspan")})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvspan")

    def record(self, generation: ActiveGeneration, outcome: str) -> None:
        """Trace a request that has just ended."""
        now = time.monotonic()
        clock_offset = time.time_ns() - int(now * 1e9)

        def unix_nanoseconds(moment: float) -> int:
            return int(moment * 1e9) + clock_offset

        root = self._tracer.start_span(
            "llm_request",
            context=TraceContextTextMapPropagator().extract(generation.caller.trace_headers),
            kind=SpanKind.SERVER,
            start_time=unix_nanoseconds(generation.started_at),
        )
        if not root.is_recording():
            return
        root.set_attributes(self._describe(generation, outcome))
        if outcome == "failed":
            root.set_status(StatusCode.ERROR, generation.failure)
        for choice in generation.choices[:_MAX_TRACED_CHOICES]:
            for stage in _stages(choice, now):
                span = self._tracer.start_span(
                    stage.name,
                    context=set_span_in_context(root),
                    attributes={"kvspan.choice": choice.index, **stage.attributes},
                    start_time=unix_nanoseconds(stage.start),
                )
                span.end(unix_nanoseconds(stage.end))
        root.end(unix_nanoseconds(now))

    def close(self) -> None:
        """Send the last spans. A collector that is down must not hold up the router's stop."""
        shutdown = threading.Thread(target=self._provider.shutdown, daemon=True)
        shutdown.start()
        shutdown.join(_FLUSH_SECONDS)

    def _describe(self, generation: ActiveGeneration, outcome: str) -> dict[str, Any]:
        attributes = {
            "gen_ai.request.model": self._model,
            "gen_ai.response.id": generation.request.id,
            "gen_ai.usage.input_tokens": generation.prompt_tokens,
            "gen_ai.usage.output_tokens": generation.completion_tokens,
            "kvspan.cached_tokens": generation.cached_tokens,
            "kvspan.outcome": outcome,
        }
        if generation.caller.request_id:
            attributes["kvspan.request_id"] = generation.caller.request_id
        return attributes


def _stages(choice: Choice, now: float) -> Iterator[_Stage]:
    """Yield a choice's stages. Those that a worker timed are laid end to end from the start."""
    start = choice.generation.started_at
    if not choice.token_ids:  # only the first token tells how far it got
        yield _Stage("queue", start, now, {})
        return
    trace = choice.trace
    if trace:
        prefill_worker = trace.prefill or choice.worker_name
        timed: list[tuple[str, float, dict[str, Any]]] = [
            ("queue", trace.queue_seconds, {}),
            ("prefill", trace.prefill_seconds, {"kvspan.worker": prefill_worker}),
        ]
        if trace.transport:
            num_bytes = sum(trace.group_bytes.values())
            attributes = {"kvspan.transport": trace.transport, "kvspan.bytes": num_bytes}
            timed.append(("transfer", trace.transfer_seconds, attributes))
        for name, seconds, attributes in timed:
            end = min(start + seconds, choice.first_token_at)
            yield _Stage(name, start, end, attributes)
            start = end
    attributes = {"kvspan.worker": choice.worker_name, "kvspan.moves": choice.num_moves}
    yield _Stage("decode", choice.first_token_at, choice.last_token_at, attributes)

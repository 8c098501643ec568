"""Admits a request from the router to a decode worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..core.messages import Failure, Submit, Token
from ..engine.imports.importer import KVSource, SpanImport
from ..engine.scheduler.request import OutputState, PrefixState, Request
from ..engine.worker import Worker


def submit(
    worker: Worker,
    request: Submit,
    emit: Callable[[Token | Failure], None],
    origins: Iterable[KVSource] = (),
) -> Request:
    """Start a request. `Worker.remove` ends it, along with any hand-over in progress."""
    scored = request.sampling.prompt_logprobs and not request.output_tokens
    origins = [] if scored else list(origins)
    sequence = Request(
        request.id,
        request.prompt + request.output_tokens,
        request.sampling,
        emit,
        prefix=PrefixState(request.salt, request.hints, all(origin.trusted for origin in origins)),
        output=OutputState(len(request.output_tokens), prompt_logprobs=[] if scored else None),
    )
    sequence.on_progress = SpanImport(worker, sequence, origins).follow
    worker.add(sequence)
    return sequence

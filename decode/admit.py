"""Starts a request from the router on this worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..core.messages import Failure, Submit, Token
from ..engine.imports.importer import KVSource, SpanImport
from ..engine.scheduler.request import OutputState, PrefixState, Request
from ..engine.worker import Worker
from .policy import DecodePolicy


def submit(
    worker: Worker,
    message: Submit,
    emit: Callable[[Token | Failure], None],
    sources: Iterable[KVSource] = (),
) -> Request:
    """Start a request, which reserves its pages, fills them from a source, and only then runs.

    `Worker.remove` ends the request, along with any KV transfer in progress.
    """
    # Prompt logprobs come with the first token, and need logits, which no span carries.
    wants_prompt_logprobs = message.sampling.prompt_logprobs and not message.output_tokens
    sources = [] if wants_prompt_logprobs else list(sources)
    trusted = all(source.trusted for source in sources)
    request = Request(
        id=message.id,
        tokens=message.prompt.tokens + message.output_tokens,
        sampling=message.sampling,
        policy=DecodePolicy(worker.config.options.prompt_seconds),
        emit=emit,
        prefix=PrefixState(message.prompt.salt, message.hints, enabled=trusted),
        output=OutputState(
            num_earlier_tokens=len(message.output_tokens),
            prompt_logprobs=[] if wants_prompt_logprobs else None,
        ),
        images=message.prompt.images,
    )
    request.on_progress = SpanImport(worker, request, sources).follow_status
    worker.add(request)
    if message.at_front:
        worker.scheduler.move_to_front(request)
    return request

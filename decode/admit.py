"""Admits a request from the router to a decode worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..core.messages import Failure, Submit, Token
from ..engine.imports.importer import Import, Origin
from ..engine.scheduler.request import Reply, Reuse, Sequence
from ..engine.worker import Worker


def submit(
    worker: Worker,
    request: Submit,
    emit: Callable[[Token | Failure], None],
    origins: Iterable[Origin] = (),
) -> Sequence:
    """Start a request. `Worker.remove` ends it, along with any hand-over in progress."""
    scored = request.sampling.prompt_logprobs and not request.answered
    origins = [] if scored else list(origins)
    sequence = Sequence(
        request.id,
        request.prompt + request.answered,
        request.sampling,
        emit,
        reuse=Reuse(request.salt, request.hints, all(origin.trusted for origin in origins)),
        reply=Reply(len(request.answered), scores=[] if scored else None),
    )
    sequence.watch = Import(worker, sequence, origins).follow
    worker.add(sequence)
    return sequence

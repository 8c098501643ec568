"""Turns what the ranks have sampled into the messages that a request emits."""

from __future__ import annotations

from msgspec.structs import replace

from ..core.messages import PromptLogprob, Token, Trace
from .scheduler.batch import ScheduledBatch
from .scheduler.request import Request
from .step import Logprobs, SamplerOutput


def record_prompt_logprobs(batch: ScheduledBatch, output: SamplerOutput) -> None:
    """Keep a step's prompt logprobs with their requests, to be sent with the first token."""
    first_row = 0
    for index, targets in batch.step.prompt_targets:
        request = batch.requests[index]
        rows = range(first_row, first_row + len(targets))
        first_row = rows.stop
        if request.output.prompt_logprobs is None:
            continue
        assert output.prompt_logprobs
        entries = [_read_logprobs(request, output.prompt_logprobs, row) for row in rows]
        # After a preemption the prompt is computed again, and these replace the earlier ones.
        start = batch.step.num_computed[index]
        request.output.prompt_logprobs[start:] = [PromptLogprob(*entry) for entry in entries]


def append_token(request: Request, output: SamplerOutput, row: int) -> Token:
    """Add one sampled token to a request, and return its message."""
    state = request.output
    token = output.tokens[row]
    is_first = len(request.tokens) == request.prompt_length + state.num_earlier_tokens
    request.tokens.append(token)
    finish_reason = request.finish_reason
    logprob = None
    top = None
    if request.sampling.logprobs is not None:
        assert output.logprobs
        logprob, top = _read_logprobs(request, output.logprobs, row)
    if not is_first:
        return Token(request.id, token, logprob, top, finish_reason)
    prompt_logprobs = state.prompt_logprobs
    state.prompt_logprobs = None
    trace = _build_trace(request)
    return Token(request.id, token, logprob, top, finish_reason, trace, prompt=prompt_logprobs)


def _read_logprobs(
    request: Request, logprobs: Logprobs, row: int
) -> tuple[float, list[tuple[int, float]]]:
    """Return one row's logprob, and as many alternatives as the request asked for."""
    num_top = request.sampling.logprobs
    if not num_top:
        return logprobs.logprobs[row], []
    top = zip(logprobs.top_tokens[row], logprobs.top_logprobs[row], strict=True)
    return logprobs.logprobs[row], list(top)[:num_top]


def _build_trace(request: Request) -> Trace:
    times = request.times
    local_seconds = times.computed - times.started
    imported = request.output.trace
    if imported is None:
        return Trace(
            queue_seconds=times.started - times.arrived,
            prefill_seconds=local_seconds,
            transfer_seconds=0.0,
            cached_tokens=request.cached_tokens,
        )
    if request.prefix.computed_from >= request.prompt_length - 1:
        local_seconds = 0.0  # Only the last prompt token ran here, which is just a decode step.
    return replace(
        imported,
        prefill_seconds=imported.prefill_seconds + local_seconds,
        cached_tokens=request.cached_tokens,
    )

"""From what a rank has drawn to what a request is told."""

from __future__ import annotations

from msgspec.structs import replace

from ..core.grammar import Constraint, GrammarCompiler
from ..core.messages import PromptLogprob, Token, Trace
from .scheduler.batch import ScheduledBatch
from .scheduler.request import Request
from .step import Logprobs, SamplerOutput


def compile_grammar(grammars: GrammarCompiler, sequence: Request) -> tuple[Constraint, bytes]:
    """The constraint after the answer so far, and its mask. This is slow: use a thread."""
    sampling = sequence.sampling
    assert sampling and sampling.grammar
    constraint = grammars.start(sampling.grammar, sampling.stop_token_ids)
    for token in sequence.tokens[sequence.prompt_length :]:
        constraint.accept(token)
    return constraint, constraint.allowed_mask()


def note_scores(plan: ScheduledBatch, drawn: SamplerOutput) -> None:
    row = 0
    for index, targets in plan.step.prompt_targets:
        sequence, rows = plan.requests[index], range(row, row := row + len(targets))
        if sequence.output.prompt_logprobs is not None:
            assert drawn.prompt_logprobs
            scores = [
                PromptLogprob(*_likelihoods(sequence, drawn.prompt_logprobs, at)) for at in rows
            ]
            sequence.output.prompt_logprobs[plan.step.num_computed[index] :] = scores


def confirm(sequence: Request, drawn: SamplerOutput, row: int) -> Token:
    """Add one drawn token to a sequence. Raises GrammarError."""
    reply, token = sequence.output, drawn.tokens[row]
    first = len(sequence.tokens) == sequence.prompt_length + reply.num_earlier_tokens
    sequence.tokens.append(token)
    finish = sequence.finish_reason
    if reply.constraint and not finish:
        reply.constraint.accept(token)
        reply.mask = reply.constraint.allowed_mask()
    logprob = top = None
    if sequence.sampling and sequence.sampling.logprobs is not None:
        assert drawn.logprobs
        logprob, top = _likelihoods(sequence, drawn.logprobs, row)
    scores, reply.prompt_logprobs = reply.prompt_logprobs, None
    trace = _trace(sequence) if first else None
    return Token(sequence.id, token, logprob, top, finish, trace, scores)


def _likelihoods(
    sequence: Request, found: Logprobs, row: int
) -> tuple[float, list[tuple[int, float]]]:
    count = sequence.sampling.logprobs if sequence.sampling else 0
    top = zip(found.top_tokens[row], found.top_logprobs[row], strict=True) if count else ()
    return found.logprobs[row], list(top)[:count]


def _trace(sequence: Request) -> Trace:
    clock, cached = sequence.times, sequence.cached_tokens
    trace, here = sequence.output.trace, clock.computed - clock.started
    if trace is None:
        return Trace(clock.started - clock.arrived, here, 0.0, cached_tokens=cached)
    if sequence.prefix.computed_from >= sequence.prompt_length - 1:
        here = 0.0  # no more than any decode step
    return replace(trace, prefill_seconds=trace.prefill_seconds + here, cached_tokens=cached)

"""From what a rank has drawn to what a request is told."""

from __future__ import annotations

from msgspec.structs import replace

from ..core.grammar import Constraint, Grammars
from ..core.messages import Scored, Token, Trace
from .scheduler.batch import Plan
from .scheduler.request import Sequence
from .step import Drawn, Likelihoods


def compile_grammar(grammars: Grammars, sequence: Sequence) -> tuple[Constraint, bytes]:
    """The constraint after the answer so far, and its mask. This is slow: use a thread."""
    sampling = sequence.sampling
    assert sampling and sampling.grammar
    constraint = grammars.start(sampling.grammar, sampling.stop_token_ids)
    for token in sequence.tokens[sequence.prompt_length :]:
        constraint.accept(token)
    return constraint, constraint.allowed()


def note_scores(plan: Plan, drawn: Drawn) -> None:
    row = 0
    for index, targets in plan.step.scoring:
        sequence, rows = plan.sequences[index], range(row, row := row + len(targets))
        if sequence.reply.scores is not None:
            assert drawn.scored
            scores = [Scored(*_likelihoods(sequence, drawn.scored, at)) for at in rows]
            sequence.reply.scores[plan.step.firsts[index] :] = scores


def confirm(sequence: Sequence, drawn: Drawn, row: int) -> Token:
    """Add one drawn token to a sequence. Raises GrammarError."""
    reply, token = sequence.reply, drawn.tokens[row]
    first = len(sequence.tokens) == sequence.prompt_length + reply.answered
    sequence.tokens.append(token)
    finish = sequence.finish
    if reply.constraint and not finish:
        reply.constraint.accept(token)
        reply.mask = reply.constraint.allowed()
    logprob = top = None
    if sequence.sampling and sequence.sampling.logprobs is not None:
        assert drawn.chosen
        logprob, top = _likelihoods(sequence, drawn.chosen, row)
    scores, reply.scores = reply.scores, None
    trace = _trace(sequence) if first else None
    return Token(sequence.id, token, logprob, top, finish, trace, scores)


def _likelihoods(
    sequence: Sequence, found: Likelihoods, row: int
) -> tuple[float, list[tuple[int, float]]]:
    count = sequence.sampling.logprobs if sequence.sampling else 0
    top = zip(found.top_tokens[row], found.top_logprobs[row], strict=True) if count else ()
    return found.logprobs[row], list(top)[:count]


def _trace(sequence: Sequence) -> Trace:
    clock, cached = sequence.clock, sequence.cached_tokens
    trace, here = sequence.reply.trace, clock.computed - clock.started
    if trace is None:
        return Trace(clock.started - clock.arrived, here, 0.0, cached_tokens=cached)
    if sequence.reuse.computed_from >= sequence.prompt_length - 1:
        here = 0.0  # no more than any decode step
    return replace(trace, prefill_seconds=trace.prefill_seconds + here, cached_tokens=cached)

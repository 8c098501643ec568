"""Validates the tokens from which a client resumes a request, and rebuilds the state of its text.

A reply's text follows from its tokens alone. So decoding the received tokens again leaves the
detokenizer as it was, with any partial character or partly matched stop string.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...core.errors import RequestError
from ...core.options import check_token_ids
from ..text.tokenizer import Tokenizer
from .processor import MAX_PROMPT_TOKENS, ProcessedRequest, ResumedChoice, Resumption

_FIELD = "resume.choices"


@dataclass(frozen=True)
class ReceivedChoice:
    """What a client has had of one choice."""

    token_ids: list[int]
    finished: bool


def resume_request(
    request: ProcessedRequest,
    key: bytes,
    received: Sequence[ReceivedChoice],
    tokenizer: Tokenizer,
    vocab_size: int,
) -> ProcessedRequest:
    """Return a request of one prompt that goes on after the received tokens, or refuse them."""
    if len(received) != request.n:
        raise RequestError(_FIELD, f"has {len(received)} entries, but n is {request.n}")
    if all(choice.finished for choice in received):
        raise RequestError(_FIELD, "are all finished, so there is nothing to resume")
    num_tokens = sum(len(choice.token_ids) for choice in received)
    if num_tokens > MAX_PROMPT_TOKENS:
        raise RequestError(_FIELD, f"must have at most {MAX_PROMPT_TOKENS} tokens in all")
    if not key and any(choice.token_ids for choice in received):
        raise RequestError("resume.key", "is required: copy the resume_key of a first reply")
    choices: list[ResumedChoice | None] = []
    for index, choice in enumerate(received):
        field = f"{_FIELD}[{index}].token_ids"
        check_token_ids(field, choice.token_ids, vocab_size)
        if choice.finished:
            choices.append(None)
        else:
            choices.append(_replay(field, request, choice.token_ids, tokenizer))
    return replace(request, resumption=Resumption(key, choices))


def _replay(
    field: str, request: ProcessedRequest, token_ids: list[int], tokenizer: Tokenizer
) -> ResumedChoice:
    (prompt,) = request.prompts
    sampling = prompt.sampling
    if len(token_ids) >= sampling.max_tokens:
        raise RequestError(field, "reach max_tokens, but the choice is not marked as finished")
    if not set(sampling.stop_token_ids).isdisjoint(token_ids):
        raise RequestError(field, "hold a stop token, but the choice is not marked as finished")
    detokenizer = prompt.build_detokenizer(tokenizer, request.stop)
    for length, token in enumerate(token_ids, start=1):
        detokenizer.add(token, may_stop=length > sampling.min_tokens)
        if detokenizer.stopped:
            raise RequestError(
                field, "hold a stop string, but the choice is not marked as finished"
            )
    return ResumedChoice(token_ids, detokenizer)

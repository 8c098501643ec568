"""What the scheduler tells a rank to do. Plain values, so that a step can cross processes."""

from __future__ import annotations

from msgspec import Struct

from ..cache.request_blocks import PageCopy
from ..core.messages import SamplingParams

MAX_DRAFTS_PER_STEP = 128  # in one step, over all its sequences


class NewRequestData(Struct, frozen=True):
    """A sequence is about to draw from this seat for the first time."""

    req_slot: int
    sampling: SamplingParams
    tokens: list[int]
    prompt_length: int


class SchedulerOutput(Struct, tag=True):
    # One item per sequence.
    req_slots: list[int] = []
    num_computed: list[int] = []  # the position of its first token in this step
    num_scheduled: list[int] = []

    token_ids: list[int] = []  # the tokens, sequence after sequence
    from_last_sample: list[int] = []  # the sequences whose one token is the seat's previous draw
    sampling_indices: list[int] = []  # the sequences whose last token gets a successor
    num_drafts: list[int] = []  # of each of those, how many tokens before its last get one too
    table_updates: list[
        tuple[int, int, int, int]
    ] = []  # new in the tables: group, seat, block, page
    new_requests: list[NewRequestData] = []
    grammar_masks: list[tuple[int, bytes]] = []  # a draw, and a bit for each token that it may give
    prompt_targets: list[
        tuple[int, list[int]]
    ] = []  # a sequence, and what follows its first tokens
    # If set, only the drafter runs, and gives so many tokens for each sequence: first every
    # sequence's first, then the second of those that want one, and so on.
    num_proposals: list[int] = []


class CopyPages(Struct, frozen=True, tag=True):
    """Whole pages, within the device or between it and the host."""

    pages: list[PageCopy]


class Ping(Struct, frozen=True, tag=True):
    """Answer at once, ahead of all that is queued."""


class Logprobs(Struct, frozen=True, array_like=True):
    """The model's own logprobs of some tokens, and if asked for, of the likeliest instead."""

    logprobs: list[float]
    top_tokens: list[list[int]] = []
    top_logprobs: list[list[float]] = []


class SamplerOutput(Struct, frozen=True, array_like=True):
    tokens: list[int]  # one per draw; negative where the logits were not numbers
    logprobs: Logprobs | None = None  # of those, if any sequence asked
    prompt_logprobs: Logprobs | None = None  # of the tokens in `Step.scoring`

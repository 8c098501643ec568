"""What the scheduler tells a rank to do. Plain values, so that a step can cross processes."""

from __future__ import annotations

from msgspec import Struct

from ..core.messages import Sampling


class Seating(Struct, frozen=True):
    """A sequence is about to draw from this seat for the first time."""

    seat: int
    sampling: Sampling
    tokens: list[int]
    prompt_length: int


class Step(Struct, tag=True):
    # One item per sequence.
    seats: list[int] = []
    firsts: list[int] = []  # the position of its first token in this step
    counts: list[int] = []

    ids: list[int] = []  # the tokens, sequence after sequence
    fed: list[int] = []  # places in `ids` that the rank fills with the seat's previous draw
    drawing: list[int] = []  # the sequences whose last token gets a successor
    entries: list[tuple[int, int, int, int]] = []  # new in the tables: group, seat, block, page
    seatings: list[Seating] = []


class Drawn(Struct, frozen=True, array_like=True):
    """One item per drawing sequence. Lists that no sequence asked for are empty."""

    tokens: list[int]  # negative where the logits were not numbers
    logprobs: list[float] = []
    top_tokens: list[list[int]] = []
    top_logprobs: list[list[float]] = []

"""A request, as one worker sees it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from ..cache.holding import Holding
from ..core.messages import Failure, Finish, Sampling, Token, Trace


class Stage(enum.Enum):
    WAITING = enum.auto()  # holds nothing
    IMPORTING = enum.auto()  # holds a seat, and pages that a span is filling
    RUNNING = enum.auto()
    ENDED = enum.auto()


@dataclass
class Clock:
    """Moments in a sequence's life, on the monotonic clock."""

    arrived: float = 0.0
    started: float = 0.0  # its first step was queued
    computed: float = 0.0  # its latest step finished


@dataclass(eq=False)
class Sequence:
    """`scheduled` is the one measure of progress: chunks, draws and imports all advance it.

    It counts the tokens whose cache will exist once the queued work has run. It is ahead of
    `tokens`, the confirmed ones, while drawn tokens are still on their way back from the rank.
    """

    id: int
    tokens: list[int]
    sampling: Sampling | None  # None: compute the tokens, then hold their cache until removed
    emit: Callable[[Token | Failure], None]
    watch: Callable[[], None] | None = None  # told of each new stage and each chunk queued
    import_length: int = 0  # how many leading tokens come in a span, each time it is admitted

    prompt_length: int = field(init=False)
    stage: Stage = Stage.WAITING
    seat: int = field(init=False)  # while importing or running
    holding: Holding = field(init=False)
    scheduled: int = 0
    draws_in_flight: int = 0
    trace: Trace | None = None
    clock: Clock = field(default_factory=Clock)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def unscheduled(self) -> int:
        """How many tokens could be computed now."""
        length = len(self.tokens) + self.draws_in_flight
        spent = self.sampling and length - self.prompt_length >= self.sampling.max_tokens
        return 0 if spent or self.stage is not Stage.RUNNING else length - self.scheduled

    @property
    def finish(self) -> Finish | None:
        """Why the token that was confirmed last ends the answer, if it does."""
        assert self.sampling
        if self.tokens[-1] in self.sampling.stop_token_ids:
            return "stop"
        spent = len(self.tokens) - self.prompt_length >= self.sampling.max_tokens
        return "length" if spent else None

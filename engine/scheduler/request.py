"""A request, as one worker sees it."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...cache.prefix import Claim
from ...cache.request_blocks import Holding
from ...cache.save_points import Marks
from ...core.messages import Failure, Finish, Hints, Sampling, Scored, Token, Trace

if TYPE_CHECKING:
    from ...core.grammar import Constraint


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


@dataclass
class Reuse:
    """A sequence's dealings with the prefix cache."""

    salt: str = ""
    hints: Hints = field(default_factory=Hints)
    enabled: bool = True  # whether it finds and leaves prefixes
    claim: Claim = field(init=False)
    marks: Marks = field(init=False)
    cut: int = 0  # a position that no step may reach across
    passed: int = 0  # the marks up to here are dealt with
    # While importing: from where on its growing groups lack rows, and its others.
    lacks: tuple[int, int] = (0, 0)
    computed_from: int = sys.maxsize  # the first position that was computed here
    counted: bool = False  # whether its hit has been


@dataclass
class Reply:
    """What a sequence that draws has beside its tokens."""

    answered: int = 0  # tokens that were drawn before it came here
    constraint: Constraint | None = None
    mask: bytes | None = None  # the tokens that the constraint allows next
    scores: list[Scored] | None = None  # of its prompt, while they are wanted and unsent
    trace: Trace | None = None  # of its import
    on_pause: Callable[[], None] | None = None  # set once it is to end between two tokens


@dataclass
class Guess:
    """A sequence's dealings with the speculator."""

    base: int | None = None  # while drafts are on trial, or being proposed: where that step began
    behind: bool = False  # whether accepted tokens are to be computed again
    backup: Holding | None = None  # of its recurrent state,
    saved_at: int | None = None  # as it was at this position
    proposed: list[int] | None = None  # by the ranks, and not yet tried
    masks: list[bytes] = field(default_factory=list)  # its constraint's, after each draft
    grade: int = 0  # of its latest drafts
    evidence: dict[int, tuple[float, float]] = field(default_factory=dict)  # hits and misses
    packed: bytearray = field(default_factory=bytearray)  # its tokens, to be searched


@dataclass(eq=False, slots=True)
class Sequence:
    """`scheduled` is the one measure of progress: hits, chunks, draws and imports all advance it.

    It counts the tokens whose cache will exist once the queued work has run. It is ahead of
    `tokens`, the confirmed ones, while drawn tokens are still on their way back from the rank.
    """

    id: int
    tokens: list[int]
    sampling: Sampling | None  # None: compute the tokens, then hold their cache until removed
    emit: Callable[[Token | Failure], None]
    watch: Callable[[], None] | None = None  # told of each new stage and each chunk queued
    import_length: int = 0  # how many leading tokens come in a span, unless they are cached
    reuse: Reuse = field(default_factory=Reuse)
    reply: Reply = field(default_factory=Reply)

    prompt_length: int = field(init=False)
    stage: Stage = Stage.WAITING
    seat: int = field(init=False)  # while importing or running
    holding: Holding = field(init=False)
    scheduled: int = 0
    routine: int = 0  # up to here its steps just draw a token: they need no page and pass no mark
    draws_in_flight: int = 0
    guess: Guess = field(default_factory=Guess)
    clock: Clock = field(default_factory=Clock)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens) - self.reply.answered

    @property
    def unscheduled(self) -> int:
        """How many tokens could be computed now."""
        if self.stage is not Stage.RUNNING or self.guess.base is not None:
            return 0
        if self.reply.on_pause:
            return self.guess.behind * max(0, len(self.tokens) - 1 - self.scheduled)
        if self.draws_in_flight and self.reply.constraint:
            return 0  # the next mask depends on the token that is on its way
        length = len(self.tokens) + self.draws_in_flight
        spent = self.sampling and length - self.prompt_length >= self.sampling.max_tokens
        return 0 if spent else length - self.scheduled

    @property
    def admissible(self) -> bool:
        """Not while its grammar compiles, nor after a preemption until its last draws are back."""
        compiling = self.sampling and self.sampling.grammar and not self.reply.constraint
        return not (compiling or self.draws_in_flight or self.reply.on_pause)

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt no worker has computed for it."""
        here = min(self.reuse.computed_from, self.prompt_length)
        return min(here, self.reply.trace.cached_tokens) if self.reply.trace else here

    @property
    def finish(self) -> Finish | None:
        """Why the token that was confirmed last ends the answer, if it does."""
        if not self.sampling or len(self.tokens) == self.prompt_length:
            return None
        if self.tokens[-1] in self.sampling.stop_token_ids:
            return "stop"
        spent = len(self.tokens) - self.prompt_length >= self.sampling.max_tokens
        return "length" if spent else None

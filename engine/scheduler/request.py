"""A request, as one worker sees it."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...cache.prefix import CacheHandle
from ...cache.request_blocks import RequestBlocks
from ...cache.save_points import StateSavePoints
from ...core.messages import (
    Failure,
    FinishReason,
    PromptLogprob,
    RoutingHints,
    SamplingParams,
    Token,
    Trace,
)

if TYPE_CHECKING:
    from ...core.grammar import Constraint


class RequestStatus(enum.Enum):
    WAITING = enum.auto()  # holds nothing
    IMPORTING = enum.auto()  # holds a seat, and pages that a span is filling
    RUNNING = enum.auto()
    FINISHED = enum.auto()


@dataclass
class RequestTimes:
    """Moments in a sequence's life, on the monotonic clock."""

    arrived: float = 0.0
    started: float = 0.0  # its first step was queued
    computed: float = 0.0  # its latest step finished


@dataclass
class PrefixState:
    """A sequence's dealings with the prefix cache."""

    salt: str = ""
    hints: RoutingHints = field(default_factory=RoutingHints)
    enabled: bool = True  # whether it finds and leaves prefixes
    cache_handle: CacheHandle = field(init=False)
    save_points: StateSavePoints = field(init=False)
    cut: int = 0  # a position that no step may reach across
    stored_until: int = 0  # the marks up to here are dealt with
    # While importing: from where on its growing groups lack rows, and its others.
    import_starts: tuple[int, int] = (0, 0)
    computed_from: int = sys.maxsize  # the first position that was computed here
    counted: bool = False  # whether its hit has been


@dataclass
class OutputState:
    """What a sequence that draws has beside its tokens."""

    num_earlier_tokens: int = 0  # tokens that were drawn before it came here
    constraint: Constraint | None = None
    mask: bytes | None = None  # the tokens that the constraint allows next
    prompt_logprobs: list[PromptLogprob] | None = (
        None  # of its prompt, while they are wanted and unsent
    )
    trace: Trace | None = None  # of its import
    on_close: Callable[[], None] | None = None  # set once it is to end between two tokens


@dataclass
class SpecState:
    """A sequence's dealings with the speculator."""

    base: int | None = None  # while drafts are on trial, or being proposed: where that step began
    behind: bool = False  # whether accepted tokens are to be computed again
    backup: RequestBlocks | None = None  # of its recurrent state,
    saved_at: int | None = None  # as it was at this position
    proposed: list[int] | None = None  # by the ranks, and not yet tried
    masks: list[bytes] = field(default_factory=list)  # its constraint's, after each draft
    grade: int = 0  # of its latest drafts
    evidence: dict[int, tuple[float, float]] = field(default_factory=dict)  # hits and misses
    packed: bytearray = field(default_factory=bytearray)  # its tokens, to be searched


@dataclass(eq=False, slots=True)
class Request:
    """`scheduled` is the one measure of progress: hits, chunks, draws and imports all advance it.

    It counts the tokens whose cache will exist once the queued work has run. It is ahead of
    `tokens`, the confirmed ones, while drawn tokens are still on their way back from the rank.
    """

    id: int
    tokens: list[int]
    sampling: SamplingParams | None  # None: compute the tokens, then hold their cache until removed
    emit: Callable[[Token | Failure], None]
    on_progress: Callable[[], None] | None = None  # told of each new stage and each chunk queued
    import_length: int = 0  # how many leading tokens come in a span, unless they are cached
    prefix: PrefixState = field(default_factory=PrefixState)
    output: OutputState = field(default_factory=OutputState)

    prompt_length: int = field(init=False)
    status: RequestStatus = RequestStatus.WAITING
    req_slot: int = field(init=False)  # while importing or running
    req_blocks: RequestBlocks = field(init=False)
    num_scheduled: int = 0
    routine: int = 0  # up to here its steps just draw a token: they need no page and pass no mark
    num_pending_tokens: int = 0
    spec: SpecState = field(default_factory=SpecState)
    times: RequestTimes = field(default_factory=RequestTimes)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens) - self.output.num_earlier_tokens

    @property
    def num_unscheduled(self) -> int:
        """How many tokens could be computed now."""
        if self.status is not RequestStatus.RUNNING or self.spec.base is not None:
            return 0
        if self.output.on_close:
            return self.spec.behind * max(0, len(self.tokens) - 1 - self.num_scheduled)
        if self.num_pending_tokens and self.output.constraint:
            return 0  # the next mask depends on the token that is on its way
        length = len(self.tokens) + self.num_pending_tokens
        spent = self.sampling and length - self.prompt_length >= self.sampling.max_tokens
        return 0 if spent else length - self.num_scheduled

    @property
    def admissible(self) -> bool:
        """Not while its grammar compiles, nor after a preemption until its last draws are back."""
        compiling = self.sampling and self.sampling.grammar and not self.output.constraint
        return not (compiling or self.num_pending_tokens or self.output.on_close)

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt no worker has computed for it."""
        here = min(self.prefix.computed_from, self.prompt_length)
        return min(here, self.output.trace.cached_tokens) if self.output.trace else here

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the token that was confirmed last ends the answer, if it does."""
        if not self.sampling or len(self.tokens) == self.prompt_length:
            return None
        if self.tokens[-1] in self.sampling.stop_token_ids:
            return "stop"
        spent = len(self.tokens) - self.prompt_length >= self.sampling.max_tokens
        return "length" if spent else None

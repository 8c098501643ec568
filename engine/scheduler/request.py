"""A request, as one worker sees it."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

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
from ...core.prompt import Image, Prompt

if TYPE_CHECKING:
    from ...core.grammar import Constraint


class RolePolicy(Protocol):
    """The scheduling rules of one role.

    prefill/policy.py and decode/policy.py implement it. Each request carries its own policy,
    because any worker can stand in for the other role.
    """

    samples: bool  # Whether a token is sampled after the request's last one.
    reserved_blocks: int  # In each paged group: the room that admission leaves for it to grow.

    def admits(self, request: Request) -> bool:
        """Return whether a waiting request may start, if there is room for it."""
        ...

    def limit_chunk(self, start: int, num_tokens: int) -> int:
        """Return how many of the `num_tokens` tokens from `start` on one step may compute."""
        ...

    def prompt_budget(self, tokens_per_second: float | None) -> int | None:
        """Return the most prompt tokens that a step may compute while this request streams.

        `tokens_per_second` is the worker's measured speed on prompts. None sets no limit.
        """
        ...


class RequestStatus(enum.Enum):
    """Where a request is in its life. A preemption sends it back to WAITING."""

    WAITING = enum.auto()  # It holds nothing.
    IMPORTING = enum.auto()  # It holds a request slot, and pages that a span is filling.
    RUNNING = enum.auto()
    FINISHED = enum.auto()


@dataclass
class RequestTimes:
    """The moments in a request's life, on the monotonic clock."""

    arrived: float = 0.0
    started: float = 0.0  # Its first step was queued.
    computed: float = 0.0  # Its latest step finished.


@dataclass
class PrefixState:
    """How a request uses the prefix cache."""

    salt: str = ""
    hints: RoutingHints = field(default_factory=RoutingHints)
    enabled: bool = True  # Whether the request reads and writes the prefix cache.
    cache_handle: CacheHandle = field(init=False)
    save_points: StateSavePoints = field(init=False)
    stored_until: int = 0  # The save points up to this position have been stored.
    # During a KV import: the first position missing from the full-attention groups, and the first
    # missing from the window and recurrent groups.
    import_starts: tuple[int, int] = (0, 0)
    computed_from: int = sys.maxsize  # The first prompt position that this worker computed.
    hit_on_arrival: int = 0  # The cached tokens then, by which the queue judges its length.
    awaits_store: bool = False  # Whether its prompt is being looked up in the store.
    hit_counted: bool = False  # A preempted request must not count its cache hit again.


@dataclass
class OutputState:
    """What a request needs, beside its tokens, to generate an answer."""

    num_earlier_tokens: int = 0  # Output tokens that other workers generated before a move.
    constraint: Constraint | None = None
    mask: bytes | None = None  # A bit for each token that the constraint allows next.
    awaits_mask: bool = False  # Whether a thread is computing its masks.
    mask_is_cheap: bool = False  # Whether the latest one took little time.
    prompt_logprobs: list[PromptLogprob] | None = None  # Set while they are wanted and unsent.
    trace: Trace | None = None  # How its KV import went.
    # Set once the request has finished or is to pause. It is called after the request's removal.
    on_close: Callable[[], None] | None = None


@dataclass
class SpecState:
    """A request's state in speculative decoding."""

    # While a proposal or a verify step is in flight: the position at which that step began.
    base: int | None = None
    needs_recompute: bool = False  # Whether a rewind left accepted tokens to compute again.
    backup: RequestBlocks | None = None  # A copy of the recurrent state, to rewind to.
    backup_position: int | None = None
    proposed: list[int] | None = None  # Drafts from the ranks' drafter, not yet verified.
    masks: list[bytes] | None = None  # The grammar mask after each of those, once computed.
    grade: int = 0  # The proposer's confidence in the latest drafts.
    # By grade: the decayed counts of accepted and of rejected drafts.
    acceptance: dict[int, tuple[float, float]] = field(default_factory=dict)
    packed_tokens: bytearray = field(default_factory=bytearray)  # For the n-gram search.


@dataclass(eq=False, slots=True)
class Request:
    """One sequence of tokens on its way through a worker.

    `num_scheduled` is the one measure of progress, like vLLM's `num_computed_tokens`. Cache hits,
    prompt chunks, decode steps and KV imports all advance it. It counts the tokens whose cache will
    exist once the queued work has run. It can be ahead of `tokens`, which holds only confirmed
    tokens, while sampled ones are on their way back from the rank.
    """

    id: int
    tokens: list[int]
    sampling: SamplingParams  # A prefill-only request has a `max_tokens` of 0.
    policy: RolePolicy
    emit: Callable[[Token | Failure], None]
    # Called when the status changes, and when a prompt chunk has been queued.
    on_progress: Callable[[], None] | None = None
    import_length: int = 0  # How many leading tokens come in a span, unless they are cached.
    prefix: PrefixState = field(default_factory=PrefixState)
    output: OutputState = field(default_factory=OutputState)
    images: tuple[Image, ...] = ()

    prompt_length: int = field(init=False)
    status: RequestStatus = RequestStatus.WAITING
    req_slot: int = field(init=False)  # Its row in the block tables, unless it is waiting.
    req_blocks: RequestBlocks = field(init=False)
    num_scheduled: int = 0
    # Until this position, decode steps can take the fast path: they allocate no page and save no
    # state.
    fast_until: int = 0
    num_passed_by: int = 0  # The prompt tokens that were admitted ahead of it while it lacked room.
    num_pending_tokens: int = 0  # Tokens that queued steps will sample.
    # If it is prefill-only: each step since its admission, as (`num_scheduled` after it, its id).
    steps: list[tuple[int, int]] = field(default_factory=list)
    spec: SpecState = field(default_factory=SpecState)
    times: RequestTimes = field(default_factory=RequestTimes)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens) - self.output.num_earlier_tokens

    def as_prompt(self) -> Prompt:
        """Return all that names the request's cache. It shares `tokens`, so it grows with them."""
        return Prompt(self.tokens, self.prefix.salt, self.images)

    @property
    def num_unscheduled(self) -> int:
        """The number of tokens that a step could compute for this request now."""
        if self.status is not RequestStatus.RUNNING or self.spec.base is not None:
            return 0
        if self.output.on_close:
            # It leaves its cache just before its last token, so only a rewind can leave work.
            if not self.spec.needs_recompute:
                return 0
            return max(0, len(self.tokens) - 1 - self.num_scheduled)
        if self.output.constraint and (self.num_pending_tokens or self.output.awaits_mask):
            return 0  # Its next grammar mask is not known yet.
        length = len(self.tokens) + self.num_pending_tokens
        if self.num_pending_tokens and length - self.prompt_length >= self.sampling.max_tokens:
            return 0
        return length - self.num_scheduled

    @property
    def reusable_length(self) -> int:
        """The number of leading tokens that may come from a cache or a span.

        Neither holds logits, so the token before a sample must be computed here.
        """
        return len(self.tokens) - 1 if self.policy.samples else len(self.tokens)

    @property
    def cached_tokens(self) -> int:
        """The number of prompt tokens that no worker had to compute for this request."""
        num_cached = min(self.prefix.computed_from, self.prompt_length)
        if self.output.trace:
            return min(num_cached, self.output.trace.cached_tokens)
        return num_cached

    @property
    def finish_reason(self) -> FinishReason | None:
        """The reason why the last confirmed token ends the answer, if it does."""
        num_generated = len(self.tokens) - self.prompt_length
        if not num_generated:
            return None
        if self.tokens[-1] in self.sampling.stop_token_ids:
            return "stop"
        if num_generated >= self.sampling.max_tokens:
            return "length"
        return None

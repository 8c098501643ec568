"""A request in flight: the tokens of its choices, and how an API handler waits for more."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from ...core.errors import Unavailable
from ...core.messages import FinishReason, PromptLogprob, Token, Trace
from ..intake.processor import ProcessedRequest, TokenizedPrompt
from ..placement.route import Route
from ..text.detokenizer import IncrementalDetokenizer
from .caller import Caller, current_caller
from .poison import Suspicion

AnswerFinish = FinishReason | Literal["abort"]


class Overloaded(Unavailable):
    """The queue is full. The same request may succeed later."""


@dataclass(slots=True)
class ChoiceDelta:
    """The output that one choice has gained since the API handler last read it."""

    choice: Choice
    is_first: bool
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    # Where each token starts in the choice's whole text.
    text_offsets: list[int] = field(default_factory=list)
    finish_reason: AnswerFinish | None = None

    @property
    def was_cut(self) -> bool:
        """Whether this delta ends an answer that the model did not end itself."""
        if self.finish_reason is None:
            return False
        return self.finish_reason != "stop" or self.choice.detokenizer.stopped


@dataclass(slots=True, eq=False)
class Choice:
    """One of a prompt's n answers, with everything needed to resume it on any worker."""

    index: int  # among all the request's choices
    generation: ActiveGeneration
    prompt: TokenizedPrompt
    detokenizer: IncrementalDetokenizer
    route: Route | None = None  # the latest; None until the choice is first placed
    num_moves: int = 0  # from one route to another
    num_rebalances: int = 0  # those of the moves that only took it out of a queue
    suspicion: Suspicion = field(default_factory=Suspicion)
    token_ids: list[int] = field(default_factory=list)  # generated so far
    num_resumed_tokens: int = 0  # those of `token_ids` that the client had from an earlier call
    trace: Trace | None = None  # arrives with the first token
    prompt_logprobs: list[PromptLogprob] | None = None
    cached_tokens: int = 0  # prompt tokens that no worker computed for this choice
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    finish_reason: AnswerFinish | None = None

    @property
    def num_new_tokens(self) -> int:
        """The tokens that have come through this router."""
        return len(self.token_ids) - self.num_resumed_tokens

    @property
    def worker_name(self) -> str:
        return self.route.decode.name if self.route else ""

    @property
    def placement_reason(self) -> str:
        return self.route.reason if self.route else ""

    @property
    def decode_seconds(self) -> float:
        return self.last_token_at - self.first_token_at

    def add_token(self, token: Token, now: float) -> None:
        """Append and detokenize a token. The choice finishes on its last token or a stop string."""
        if token.token < 0:  # after a move, it would be sent to the next worker
            raise ValueError("a negative token id")
        delta = self.generation.unread_delta(self)
        if len(self.token_ids) == self.num_resumed_tokens:
            self._record_first_token(token, now)
        self.last_token_at = now
        self.token_ids.append(token.token)
        delta.tokens.append(token)
        delta.text_offsets.append(self.detokenizer.num_chars)
        if token.finish != "stop":
            may_stop = len(self.token_ids) > self.prompt.sampling.min_tokens
            delta.text += self.detokenizer.add(token.token, may_stop)
        if self.detokenizer.matched_stop is not None:
            self.finish("stop")
        elif token.finish:
            self.finish(token.finish)

    def finish(self, reason: AnswerFinish) -> None:
        delta = self.generation.unread_delta(self)
        delta.text += self.detokenizer.flush()
        delta.finish_reason = reason
        self.finish_reason = reason
        self.generation.num_unfinished -= 1

    def _record_first_token(self, token: Token, now: float) -> None:
        self.trace = token.trace
        self.prompt_logprobs = token.prompt
        self.first_token_at = now
        num_cached = token.trace.cached_tokens if token.trace else 0
        if self.num_resumed_tokens:
            num_cached = min(num_cached, len(self.prompt.token_ids) - 1)
        elif self.num_moves:
            # The worker may have hit what an earlier attempt computed for this same choice.
            # The first route's estimate does not include that.
            num_cached = min(num_cached, self.cached_tokens)
        self.cached_tokens = num_cached


class ActiveGeneration:
    """A running request and its choices.

    Tokens are added as the workers send them. They collect in one delta per choice until the one
    reader takes them, so a slow client never holds up a worker.
    """

    def __init__(self, request: ProcessedRequest) -> None:
        self.request = request
        self.caller = current_caller.get() or Caller()
        self.choices: list[Choice] = []
        self.num_unfinished = len(request.prompts) * request.n
        self.failure: str | None = None
        self.resume_key = b""  # names the model and the first prompt
        self.started_at = time.monotonic()
        self._unread: dict[int, ChoiceDelta] = {}  # by choice index
        self.sending: list[ChoiceDelta] = []  # what the reader took last, until it asks for more
        self._waiter: asyncio.Future[None] | None = None  # while the reader waits

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.request.prompts)

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens that no choice computed. Each prompt counts once, whatever n is."""
        cached = [choice.cached_tokens for choice in self.choices]
        n = self.request.n
        return sum(min(cached[start : start + n]) for start in range(0, len(cached), n))

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    @property
    def unsent_deltas(self) -> list[ChoiceDelta]:
        return [*self.sending, *self._unread.values()]

    def unread_delta(self, choice: Choice) -> ChoiceDelta:
        """Return the delta that collects a choice's new output. A new one wakes the reader."""
        delta = self._unread.get(choice.index)
        if delta is None:
            delta = ChoiceDelta(choice, is_first=not choice.token_ids)
            self._unread[choice.index] = delta
            self._wake_reader()
        return delta

    def end(self, outcome: str, failure: str | None) -> None:
        """Wake the reader, because every choice has finished or the request has failed."""
        self.failure = failure
        self.caller.summary = (
            f"id={self.request.id} outcome={outcome} prompt_tokens={self.prompt_tokens} "
            f"cached_tokens={self.cached_tokens} completion_tokens={self.completion_tokens}"
        )
        self._wake_reader()

    async def deltas(self) -> AsyncIterator[list[ChoiceDelta]]:
        """Yield all unread output as it comes. After the last, a failure raises Unavailable."""
        while self.num_unfinished or self._unread:
            if self._unread:
                self.sending = list(self._unread.values())
                self._unread = {}
                yield self.sending
                self.sending = []
            else:
                await self._wait_for_change()

    async def wait_finished(self) -> list[ChoiceDelta]:
        """Return one delta per choice, once all have finished. Raises Unavailable."""
        while self.num_unfinished:
            await self._wait_for_change()
        return [self._unread[choice.index] for choice in self.choices]

    def _wait_for_change(self) -> asyncio.Future[None]:
        """Return what the reader awaits. It does so for every token, and an Event is slower."""
        if self.failure is not None:
            raise Unavailable(self.failure)
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

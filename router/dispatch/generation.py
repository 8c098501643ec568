"""A request in flight: what its choices have received, and how a front waits for more."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from ...core.errors import Unavailable
from ...core.messages import FinishReason, PromptLogprob, Token, Trace
from ..intake.processor import ProcessedRequest, TokenizedPrompt
from ..placement.policy import Route
from ..text.detokenizer import IncrementalDetokenizer
from .poison import Suspicion

AnswerFinish = FinishReason | Literal["abort"]


class Overloaded(Unavailable):
    """The queue is full. The same request may succeed later."""


@dataclass(slots=True)
class ChoiceDelta:
    """What one choice has gained since a front last looked."""

    choice: Choice
    is_first: bool
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    text_offsets: list[int] = field(
        default_factory=list
    )  # of each token in the choice's whole text
    finish_reason: AnswerFinish | None = None


@dataclass(slots=True, eq=False)
class Choice:
    """One answer: all that it takes to go on with it at any worker."""

    index: int  # among all the request's choices
    generation: ActiveGeneration
    prompt: TokenizedPrompt
    detokenizer: IncrementalDetokenizer
    route: Route | None = None  # the latest; None only while no worker has been up
    num_moves: int = 0  # from one route to another
    suspicion: Suspicion = field(default_factory=Suspicion)
    token_ids: list[int] = field(default_factory=list)
    trace: Trace | None = None  # of the first token
    prompt_logprobs: list[PromptLogprob] | None = None
    cached_tokens: int = 0  # of the prompt, that no worker computed for this answer
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    finish_reason: AnswerFinish | None = None

    @property
    def worker_name(self) -> str:
        return self.route.decode.name if self.route else ""

    @property
    def placement_reason(self) -> str:
        return self.route.reason if self.route else ""

    @property
    def decode_seconds(self) -> float:
        return self.last_token_at - self.first_token_at

    def add(self, token: Token, now: float) -> None:
        if token.token < 0:  # it would be sent on to the next worker
            raise ValueError("a negative token id")
        delta = self.generation.news_of(self)
        if not self.token_ids:
            self._begin(token, now)
        self.last_token_at = now
        self.token_ids.append(token.token)
        delta.tokens.append(token)
        delta.text_offsets.append(self.detokenizer.num_chars)
        if token.finish != "stop":
            may_stop = len(self.token_ids) > self.prompt.sampling.min_tokens
            delta.text += self.detokenizer.add(token.token, may_stop)
        if reason := "stop" if self.detokenizer.stopped else token.finish:
            self.end(reason)

    def end(self, reason: AnswerFinish) -> None:
        delta = self.generation.news_of(self)
        delta.text += self.detokenizer.flush()
        self.finish_reason = delta.finish_reason = reason
        self.generation.num_unfinished -= 1

    def _begin(self, token: Token, now: float) -> None:
        self.trace, self.prompt_logprobs, self.first_token_at = token.trace, token.prompt, now
        found = token.trace.cached_tokens if token.trace else 0
        # After a move it may have found its own work. The first route's estimate excludes that.
        self.cached_tokens = min(found, self.cached_tokens) if self.num_moves else found


class ActiveGeneration:
    """Workers' tokens are added as they come, however slowly the one reader takes them."""

    def __init__(self, job: ProcessedRequest) -> None:
        self.job = job
        self.choices: list[Choice] = []
        self.num_unfinished = len(job.prompts) * job.n
        self.failure: str | None = None
        self.started_at = time.monotonic()
        self._news: dict[int, ChoiceDelta] = {}
        self._changed = asyncio.Event()

    @property
    def prompt_tokens(self) -> int:
        return sum(len(question.token_ids) for question in self.job.prompts)

    @property
    def cached_tokens(self) -> int:
        """A prompt counts once, as in `prompt_tokens`. What any choice computed is no hit."""
        cached, n = [choice.cached_tokens for choice in self.choices], self.job.n
        return sum(min(cached[first : first + n]) for first in range(0, len(cached), n))

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    def news_of(self, choice: Choice) -> ChoiceDelta:
        """The choice's unread delta, to add to."""
        delta = self._news.get(choice.index)
        if delta is None:
            delta = self._news[choice.index] = ChoiceDelta(choice, is_first=not choice.token_ids)
            self._changed.set()
        return delta

    def end(self, failure: str | None) -> None:
        """Every choice has finished, or none ever will."""
        self.failure = failure
        self._changed.set()

    async def deltas(self) -> AsyncIterator[list[ChoiceDelta]]:
        """Everything that is waiting, each time. Raises Unavailable after the last good token."""
        while self.num_unfinished or self._news:
            if self._news:
                news, self._news = self._news, {}
                yield list(news.values())
            else:
                await self._wait()

    async def wait_finished(self) -> list[ChoiceDelta]:
        """One delta per choice, once all have finished. Raises Unavailable."""
        while self.num_unfinished:
            await self._wait()
        return [self._news[choice.index] for choice in self.choices]

    async def _wait(self) -> None:
        if self.failure is not None:
            raise Unavailable(self.failure)
        self._changed.clear()
        await self._changed.wait()

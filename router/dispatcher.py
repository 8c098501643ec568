"""The request path that both APIs share: place a job, follow its tokens, and end it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from msgspec.structs import replace

from ..core.errors import RequestError
from ..core.messages import Abort, Peer, Submit, Update
from .generation import Choice, Generation, Unavailable
from .intake import Job, Question
from .link import Link
from .metrics import RequestMetrics
from .placement import Placement
from .text import TextStream
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)

_STOPPING = "the server is shutting down"


class Dispatcher:
    def __init__(
        self,
        placement: Placement,
        tokenizer: Tokenizer,
        metrics: RequestMetrics,
        on_health_change: Callable[[], Awaitable[None]],
    ) -> None:
        self.links: dict[Peer, Link] = {}
        self._placement = placement
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._on_health_change = on_health_change
        self._followers: list[asyncio.Task[None]] = []
        self._generations: dict[str, Generation] = {}
        self._choices: dict[int, Choice] = {}  # those that a worker still owes tokens
        self._ids = itertools.count(1)
        self._stopping = False

    @property
    def problem(self) -> str | None:
        """Why no request can be served now. None if one can."""
        if self._stopping:
            return _STOPPING
        if not self._placement.can_place:
            return "no decode worker is alive" if self.links else "the workers are still starting"
        return None

    async def attach(self, peers: list[Peer], secret: str) -> None:
        """Raises ConnectionError, having attached none of them."""
        async with contextlib.AsyncExitStack() as on_failure:
            links = []
            for peer in peers:
                links.append(await Link.connect(peer, secret))
                on_failure.push_async_callback(links[-1].close)
            on_failure.pop_all()
        for link in links:
            self.links[link.peer] = link
            self._placement.add(link.peer)
            self._followers.append(asyncio.create_task(self._follow(link)))
        await self._on_health_change()

    async def stop(self) -> None:
        self._stopping = True
        for generation in list(self._generations.values()):
            self._fail(generation, _STOPPING)
        for follower in self._followers:
            follower.cancel()
        await asyncio.gather(*self._followers, return_exceptions=True)
        await asyncio.gather(*(link.close() for link in self.links.values()))
        await self._on_health_change()

    @contextlib.contextmanager
    def run(self, job: Job) -> Iterator[Generation]:
        """Start a job. Leaving the block aborts what is left of it."""
        if problem := self.problem:
            raise Unavailable(problem)
        if job.id in self._generations:
            raise RequestError("request_id", "a running request has this id already")
        generation = self._generations[job.id] = Generation(job)
        self._metrics.request_started()
        try:
            for question in job.questions:
                for number in range(job.n):
                    self._submit(generation, question, number)
            yield generation
        finally:
            if self._generations.get(job.id) is generation:
                self.abort(job.id)

    def abort(self, request_id: str) -> bool:
        """Whether such a request was running."""
        generation = self._generations.get(request_id)
        if generation is None:
            return False
        for choice in generation.choices:
            if choice.finish is None:
                choice.end("abort")
                self._release(choice, tell_worker=True)
        self._end(generation, "aborted")
        return True

    def _submit(self, generation: Generation, question: Question, number: int) -> None:
        route = self._placement.place(question.prompt)
        text = TextStream(self._tokenizer, generation.job.stop, question.opening)
        choice = Choice(next(self._ids), len(generation.choices), generation, question, route, text)
        generation.choices.append(choice)
        self._choices[choice.id] = choice
        sampling = replace(question.sampling, choice=number)
        self.links[route.decode].send(Submit(choice.id, question.prompt, sampling, route.prefill))

    async def _follow(self, link: Link) -> None:
        try:
            cause = await link.exchange(self._deliver)
        except Exception as error:  # no request may be left waiting, whatever went wrong
            log.exception("cannot follow %s", link.peer.name)
            cause = f"its update could not be applied ({type(error).__name__})"
        failure = f"lost worker {link.peer.name}: {cause}"
        log.warning(failure)
        self._placement.remove(link.peer)
        # A request that loses its prefill worker goes on: decode computes the prompt itself.
        for choice in list(self._choices.values()):
            if choice.id in self._choices and choice.route.decode == link.peer:
                self._fail(choice.generation, failure)
        await self._on_health_change()

    def _deliver(self, update: Update) -> None:
        # Ids that are not known belong to choices that were aborted a moment ago.
        now = time.monotonic()
        for token in update.tokens:
            if choice := self._choices.get(token.id):
                if not choice.token_ids:
                    self._placement.prefilled(choice.route)
                choice.add(token, now)
                if choice.finish:
                    self._release(choice, tell_worker=token.finish is None)
                    if not choice.generation.unfinished:
                        self._end(choice.generation, "completed")
        for failure in update.failures:
            if choice := self._choices.get(failure.id):
                self._fail(choice.generation, f"{choice.route.decode.name}: {failure.message}")

    def _fail(self, generation: Generation, failure: str) -> None:
        for choice in generation.choices:
            if choice.finish is None:
                self._release(choice, tell_worker=True)
        self._end(generation, "failed", failure)

    def _release(self, choice: Choice, tell_worker: bool) -> None:
        del self._choices[choice.id]
        if not choice.token_ids:
            self._placement.prefilled(choice.route)
        self._placement.finished(choice.route)
        self._metrics.choice_ended(choice)
        if tell_worker:
            self.links[choice.route.decode].send(Abort(choice.id))

    def _end(self, generation: Generation, outcome: str, failure: str | None = None) -> None:
        del self._generations[generation.job.id]
        self._metrics.request_ended(generation, outcome)
        generation.end(failure)

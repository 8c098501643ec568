"""The request path that both APIs share: admit a job, follow its tokens, and end it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from ...core.errors import RequestError
from ...core.messages import Peer, Token, Update
from ...core.settings import RouterSettings
from ..intake.processor import ProcessedRequest
from ..placement.policy import PlacementPolicy, Route
from ..text.detokenizer import IncrementalDetokenizer
from ..text.tokenizer import Tokenizer
from .connection import WorkerConnection
from .failover import Assignments
from .generation import ActiveGeneration, Choice, Overloaded, Unavailable
from .metrics import RequestMetrics
from .registry import WorkerRegistry, notify

_STOPPING = "the server is shutting down"
_NO_WORKER = "no worker is available"
_POLL_SECONDS = 0.05


class Dispatcher:
    def __init__(
        self,
        placement: PlacementPolicy,
        tokenizer: Tokenizer,
        metrics: RequestMetrics,
        on_health_change: Callable[[], Awaitable[None]],
        settings: RouterSettings,
    ) -> None:
        self.registry = WorkerRegistry(placement, self._deliver, self._lose, self._roster_changed)
        self.num_queued = 0  # answers that have no token yet
        self.on_end: list[Callable[[ActiveGeneration, str], None]] = []  # told the outcome too
        self._assignments = Assignments(placement, self.registry, self._add, self._choice_failed)
        self._placement = placement
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._on_health_change = on_health_change
        self._settings = settings
        self._generations: dict[str, ActiveGeneration] = {}
        self._outage: asyncio.TimerHandle | None = None  # while requests wait for any worker
        self._stopping = False

    @property
    def connections(self) -> dict[Peer, WorkerConnection]:
        return self.registry.connections

    @property
    def recoveries(self) -> dict[str, int]:
        return self.registry.counts | self._assignments.counts

    @property
    def closed_reason(self) -> str | None:
        """Why the deployment is not in service yet, or any more."""
        if self._stopping:
            return _STOPPING
        return None if self.registry.started else "the workers are still starting"

    @property
    def problem(self) -> str | None:
        """Why no request can be served now. None if one can."""
        return self.closed_reason or (None if self._placement.can_place else _NO_WORKER)

    def preview(self, prompt: list[int], salt: str = "", prompt_logprobs: bool = False) -> Route:
        """Where a prompt would go now. Raises Unavailable."""
        if problem := self.problem:
            raise Unavailable(problem)
        return self._placement.preview(self._assignments.chain(prompt, salt), prompt_logprobs)

    @contextlib.contextmanager
    def run(self, job: ProcessedRequest) -> Iterator[ActiveGeneration]:
        """Start a job. Leaving the block aborts what is left of it."""
        generation = self._admit(job)
        try:
            for first in range(0, len(generation.choices), job.n):
                self._assignments.start(generation.choices[first : first + job.n])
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
            if choice.finish_reason is None:
                choice.end("abort")
                self._release(choice, tell_worker=True)
        self._end(generation, "aborted")
        return True

    async def drain(self, name: str, seconds: float) -> int:
        """Take a worker out of rotation, and move its answers. Returns how many it had."""
        link = self.registry.get(name)
        await self.registry.retire(link)
        moved = await self._assignments.evacuate(link, seconds)
        self._give_up_if_overdue()
        if link.admin_state == "draining":
            link.admin_state = "drained"
        return moved

    async def finish(self, seconds: float) -> None:
        """Take no more requests. Those that have not ended in time get an error."""
        self._stopping = True
        await self._on_health_change()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._generations:
                    await asyncio.sleep(_POLL_SECONDS)
        for generation in list(self._generations.values()):
            self._fail(generation, _STOPPING)

    async def stop(self) -> None:
        await self.finish(0)
        await self.registry.close()
        self._end_outage()

    def _admit(self, job: ProcessedRequest) -> ActiveGeneration:
        if (problem := self.problem) and (self.closed_reason or not self._outage):
            raise Unavailable(problem)
        if job.id in self._generations:
            raise RequestError("request_id", "a running request has this id already")
        generation, limit = ActiveGeneration(job), self._settings.max_queue
        # An empty queue takes any job, or one that is larger than the limit could never run.
        if self.num_queued and self.num_queued + generation.num_unfinished > limit:
            self._metrics.request_refused()
            raise Overloaded(
                f"the queue is full: {self.num_queued} answers wait, of at most {limit}"
            )
        for question in job.prompts:
            for _ in range(job.n):
                text = IncrementalDetokenizer(
                    self._tokenizer, job.stop, question.starts_text, question.shown_special_ids
                )
                choice = Choice(len(generation.choices), generation, question, text)
                generation.choices.append(choice)
        self.num_queued += generation.num_unfinished
        self._generations[job.id] = generation
        self._metrics.request_started(generation)
        return generation

    def _deliver(self, update: Update) -> None:
        self._assignments.deliver(update)
        if update.paused:
            self._give_up_if_overdue()

    def _lose(self, link: WorkerConnection, failed: bool) -> None:
        self._assignments.lose(link, failed)

    async def _roster_changed(self) -> None:
        if self._placement.can_place:
            self._end_outage()
            self._assignments.place_soon()
        elif not self._outage:
            loop = asyncio.get_running_loop()
            self._outage = loop.call_later(self._settings.failover_seconds, self._give_up_waiting)
        await self._on_health_change()

    def _give_up_waiting(self) -> None:
        self._outage = None
        for choice in self._assignments.waiting:
            if choice.generation.failure is None:
                self._fail(choice.generation, _NO_WORKER)

    def _give_up_if_overdue(self) -> None:
        """A draining worker may give an answer back after an outage's time has run out."""
        if not (self._placement.can_place or self._outage):
            self._give_up_waiting()

    def _end_outage(self) -> None:
        if self._outage:
            self._outage.cancel()
            self._outage = None

    def _add(self, choice: Choice, token: Token, now: float) -> None:
        gap = now - choice.last_token_at
        choice.add(token, now)
        self._metrics.token_added(choice, gap)
        if len(choice.token_ids) == 1:
            self.num_queued -= 1
        if choice.finish_reason:
            self._release(choice, tell_worker=token.finish is None)
            if not choice.generation.num_unfinished:
                self._end(choice.generation, "completed")

    def _choice_failed(self, choice: Choice, failure: str) -> None:
        self._fail(choice.generation, failure)

    def _fail(self, generation: ActiveGeneration, failure: str) -> None:
        for choice in generation.choices:
            if choice.finish_reason is None:
                self._release(choice, tell_worker=True)
        self._end(generation, "failed", failure)

    def _release(self, choice: Choice, tell_worker: bool) -> None:
        if not choice.token_ids:
            self.num_queued -= 1
            choice.cached_tokens = 0
        self._assignments.release(choice, tell_worker)
        self._metrics.choice_ended(choice)

    def _end(self, generation: ActiveGeneration, outcome: str, failure: str | None = None) -> None:
        del self._generations[generation.job.id]
        self._metrics.request_ended(generation, outcome)
        generation.end(failure)
        notify(self.on_end, generation, outcome)

"""The request path that the HTTP and gRPC APIs share: admit a request, stream it, and end it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from ...core.errors import RequestError, Unavailable
from ...core.messages import Peer, Token, Update
from ...core.prompt import Image, Prompt
from ...core.settings import RouterSettings
from ..intake.processor import ProcessedRequest
from ..placement.policy import PlacementPolicy
from ..placement.route import Route
from ..text.tokenizer import Tokenizer
from .connection import WorkerConnection
from .failover import Assignments
from .generation import ActiveGeneration, Choice, Overloaded
from .metrics import RequestMetrics
from .registry import WorkerRegistry

_STARTING = "the workers are still starting"
_STOPPING = "the server is shutting down"
_NO_WORKER = "no worker is available"
_POLL_SECONDS = 0.05
_TOKENS_PER_TURN = 1 << 17  # of a request's prompts, which are hashed in one turn of the loop


class Dispatcher:
    """Owns every request in flight, from its admission to its end.

    `WorkerRegistry` keeps the connections to the workers, and `Assignments` tracks which worker
    runs which choice. If no worker is available, requests wait for up to `failover_seconds`.
    """

    def __init__(
        self,
        placement: PlacementPolicy,
        tokenizer: Tokenizer,
        metrics: RequestMetrics,
        on_health_change: Callable[[], Awaitable[None]],
        settings: RouterSettings,
        replica: int = 0,
    ) -> None:
        self.registry = WorkerRegistry(
            placement,
            on_update=self._on_update,
            on_loss=self._on_worker_lost,
            on_change=self._on_workers_changed,
        )
        self.num_queued = 0  # choices that have no token yet
        self.queued_elsewhere: dict[int, int] = {}  # the same on each other router
        # Listeners get each request that has ended, and its outcome.
        self.end_listeners: list[Callable[[ActiveGeneration, str], None]] = []
        self._assignments = Assignments(
            placement,
            self.registry,
            on_token=self._on_token,
            on_failure=self._on_choice_failed,
            replica=replica,
        )
        self._placement = placement
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._on_health_change = on_health_change
        self._settings = settings
        self._generations: dict[str, ActiveGeneration] = {}  # by request id
        # Runs while no worker is available and requests may still wait for one.
        self._outage_timer: asyncio.TimerHandle | None = None
        self._stopping = False

    @property
    def connections(self) -> dict[Peer, WorkerConnection]:
        return self.registry.connections

    @property
    def recoveries(self) -> dict[str, int]:
        """How often each kind of recovery has happened."""
        return self.registry.recoveries | self._assignments.recoveries

    @property
    def closed_reason(self) -> str | None:
        """Why the deployment is not in service yet, or any more. None while it is."""
        if self._stopping:
            return _STOPPING
        return None if self.registry.started else _STARTING

    @property
    def problem(self) -> str | None:
        """Why no request can be served now. None if one can."""
        if self.closed_reason:
            return self.closed_reason
        return None if self._placement.can_place else _NO_WORKER

    def preview(
        self,
        prompt: list[int],
        salt: str = "",
        prompt_logprobs: bool = False,
        images: tuple[Image, ...] = (),
    ) -> Route:
        """Return the route that a prompt would get now. Raises Unavailable."""
        if self.problem:
            raise Unavailable(self.problem)
        chain = self._assignments.build_chain(Prompt(prompt, salt, images))
        return self._placement.preview(chain, prompt_logprobs)

    @contextlib.contextmanager
    def run(self, request: ProcessedRequest) -> Iterator[ActiveGeneration]:
        """Start a request. Leaving the block aborts whatever has not finished."""
        generation = self._admit(request)
        try:
            self._start_prompts(generation, first_choice=0)
            yield generation
        finally:
            if self._generations.get(request.id) is generation:
                self.abort(request.id)

    def abort(self, request_id: str) -> bool:
        """Abort a request. Returns whether it was running."""
        generation = self._generations.get(request_id)
        if generation is None:
            return False
        for choice in generation.choices:
            if choice.finish_reason is None:
                choice.finish("abort")
                self._release(choice, abort_on_worker=True)
        self._end(generation, "aborted")
        return True

    async def drain(self, name: str, seconds: float, even_if_last: bool = False) -> int:
        """Take a worker out of rotation and move its choices. Returns how many it had."""
        connection = self.registry.get(name)
        await self.registry.retire(connection, even_if_last)
        num_moved = await self._assignments.evacuate(connection, seconds)
        self._fail_waiting_if_overdue()
        if connection.admin_state == "draining":
            connection.admin_state = "drained"
        return num_moved

    async def finish(self, seconds: float) -> None:
        """Refuse new requests, and wait for the running ones. Any that take longer fail."""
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
        self._cancel_outage_timer()

    def _admit(self, request: ProcessedRequest) -> ActiveGeneration:
        may_wait = self._outage_timer is not None and not self.closed_reason
        if self.problem and not may_wait:
            raise Unavailable(self.problem)
        if request.resumption:
            self._take_over(request, request.resumption.key)
        if request.id in self._generations:
            raise RequestError("request_id", "a running request has this id already")

        generation = ActiveGeneration(request)
        max_queue = self._settings.max_queue
        num_queued = self.num_queued + sum(self.queued_elsewhere.values())
        # An empty queue takes any request, or one with more choices than the limit could never run.
        if num_queued and num_queued + generation.num_unfinished > max_queue:
            self._metrics.request_refused()
            raise Overloaded(
                f"the queue is full: {num_queued} answers wait, of at most {max_queue}"
            )

        self._add_choices(generation)
        self.num_queued += generation.num_unfinished
        self._generations[request.id] = generation
        self._metrics.request_started(generation)
        return generation

    def _take_over(self, request: ProcessedRequest, given_key: bytes) -> None:
        """Check a resumed request's key, and end its earlier call if only the connection broke."""
        prompt = request.prompts[0]
        prompt = Prompt(prompt.token_ids, request.cache_salt, prompt.images)
        key = self._assignments.resume_key(self._assignments.build_chain(prompt))
        if given_key and given_key != key:
            raise RequestError(
                "resume.key", "the model or the prompt is not the one that gave the earlier tokens"
            )
        # Two routers may each have accepted this id, so it may be another client's request.
        running = self._generations.get(request.id)
        if running and running.resume_key == key:
            self.abort(request.id)

    def _add_choices(self, generation: ActiveGeneration) -> None:
        request = generation.request
        for prompt in request.prompts:
            for _ in range(request.n):
                detokenizer = prompt.build_detokenizer(self._tokenizer, request.stop)
                choice = Choice(len(generation.choices), generation, prompt, detokenizer)
                generation.choices.append(choice)
        if not request.resumption:
            return
        for choice, resumed in zip(generation.choices, request.resumption.choices, strict=True):
            if resumed is None:
                choice.finish_reason = "stop"  # the client knows the reason, and is not told again
                generation.num_unfinished -= 1
            else:
                choice.detokenizer = resumed.detokenizer
                choice.token_ids = resumed.token_ids
                choice.num_resumed_tokens = len(resumed.token_ids)
                choice.num_moves = 1
                self._assignments.recoveries["answer_resumed_by_client"] += 1

    def _start_prompts(self, generation: ActiveGeneration, first_choice: int) -> None:
        """Start some of a request's prompts, and leave the rest for the loop's next turn."""
        request = generation.request
        if self._generations.get(request.id) is not generation:
            return
        num_tokens = 0
        for start in range(first_choice, len(generation.choices), request.n):
            if num_tokens >= _TOKENS_PER_TURN:
                asyncio.get_running_loop().call_soon(self._start_prompts, generation, start)
                return
            self._assignments.start(generation.choices[start : start + request.n])
            num_tokens += len(generation.choices[start].prompt.token_ids)
        if first_choice:
            self._fail_waiting_if_overdue()

    def _on_update(self, peer: Peer, update: Update) -> None:
        self._assignments.apply_update(update)
        if update.queue:
            self._assignments.rebalance(peer, update.queue.waiting)
        if update.paused:
            self._fail_waiting_if_overdue()

    def _on_worker_lost(self, connection: WorkerConnection, failed: bool) -> None:
        self._assignments.requeue_lost(connection, failed)

    async def _on_workers_changed(self) -> None:
        if self._placement.can_place:
            self._cancel_outage_timer()
            self._assignments.place_soon()
        elif not self._outage_timer:
            loop = asyncio.get_running_loop()
            timeout = self._settings.failover_seconds
            self._outage_timer = loop.call_later(timeout, self._fail_waiting)
        await self._on_health_change()

    def _fail_waiting(self) -> None:
        """Fail every request that has a choice waiting for a worker."""
        self._outage_timer = None
        for choice in self._assignments.waiting:
            if choice.generation.failure is None:
                self._fail(choice.generation, _NO_WORKER)

    def _fail_waiting_if_overdue(self) -> None:
        """Fail the choices that a draining worker gave back after the outage timer had fired."""
        if not self._placement.can_place and not self._outage_timer:
            self._fail_waiting()

    def _cancel_outage_timer(self) -> None:
        if self._outage_timer:
            self._outage_timer.cancel()
            self._outage_timer = None

    def _on_token(self, choice: Choice, token: Token, now: float) -> None:
        gap = now - choice.last_token_at
        choice.add_token(token, now)
        if choice.num_new_tokens > 1:
            self._metrics.later_token_added(now, gap)
        else:
            self._metrics.first_token_added(choice)
            self.num_queued -= 1
        if choice.finish_reason:
            # Only the router sees stop strings, so after one the worker is still generating.
            self._release(choice, abort_on_worker=token.finish is None)
            if not choice.generation.num_unfinished:
                self._end(choice.generation, "completed")

    def _on_choice_failed(self, choice: Choice, failure: str) -> None:
        self._fail(choice.generation, failure)

    def _fail(self, generation: ActiveGeneration, failure: str) -> None:
        for choice in generation.choices:
            if choice.finish_reason is None:
                self._release(choice, abort_on_worker=True)
        self._end(generation, "failed", failure)

    def _release(self, choice: Choice, abort_on_worker: bool) -> None:
        if not choice.num_new_tokens:
            self.num_queued -= 1
            choice.cached_tokens = 0
        self._assignments.release(choice, abort_on_worker)
        self._metrics.choice_ended(choice)

    def _end(self, generation: ActiveGeneration, outcome: str, failure: str | None = None) -> None:
        del self._generations[generation.request.id]
        self._metrics.request_ended(generation, outcome)
        generation.end(outcome, failure)
        for listener in self.end_listeners:
            listener(generation, outcome)

"""Tracks which worker runs which choice, and moves choices off lost, draining or busy ones."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from msgspec.structs import replace

from ...cache.keys import TokenChain
from ...core.messages import Abort, Pause, Peer, PrefixSource, Submit, Token, Update
from ...core.prompt import Prompt
from ..placement.policy import PlacementPolicy
from ..placement.rebalance import QueuedRoute
from ..placement.route import Route
from .connection import WorkerConnection
from .generation import Choice
from .poison import MAX_STRIKES
from .registry import WorkerRegistry

_POLL_SECONDS = 0.05
_MAX_REBALANCES = 3  # of one choice, so that no pattern of load can keep it moving
_IDS_PER_ROUTER = 1 << 48
_RESUME_KEY_BYTES = 16
_RECOVERIES = (
    "answer_resumed",
    "answer_resumed_by_client",
    "answer_drained",
    "answer_rebalanced",
    "request_given_up",
)


@dataclass(slots=True, eq=False)
class _Attempt:
    """One Submit of a choice to a worker.

    Moving a choice starts a new attempt with a new id, so late tokens of the old one are ignored.
    """

    id: int
    choice: Choice
    route: Route
    chain: TokenChain  # of the tokens that were submitted
    prefill: Peer | None  # computes the prompt; None after the first token
    source: Peer | None  # has a prefix to be pulled; None after the first token
    paused_kv: PrefixSource | None  # kept by a draining worker; None after the first token
    started_at: float
    has_token: bool = False

    def depends_on(self, peer: Peer) -> bool:
        """Whether a drain of `peer` must wait for this attempt. A mere prefix hint is no reason."""
        paused_on = self.paused_kv.peer if self.paused_kv else None
        return peer in (self.route.decode, self.prefill, paused_on)


class Assignments:
    """The worker of every unfinished choice.

    From `start` until `release`, a choice either waits for a worker or has one attempt running.
    """

    def __init__(
        self,
        placement: PlacementPolicy,
        registry: WorkerRegistry,
        on_token: Callable[[Choice, Token, float], None],
        on_failure: Callable[[Choice, str], None],
        replica: int = 0,
    ) -> None:
        self.recoveries = dict.fromkeys(_RECOVERIES, 0)
        self._placement = placement
        self._registry = registry
        self._on_token = on_token
        self._on_failure = on_failure
        # A worker reports the ids in its queue to every router, so no two may use the same.
        self._attempt_ids = itertools.count(1 + replica * _IDS_PER_ROUTER)
        self._by_id: dict[int, _Attempt] = {}
        self._by_choice: dict[Choice, _Attempt] = {}
        # Each waiting choice, with the location of its KV cache if it was paused.
        self._waiting: dict[Choice, PrefixSource | None] = {}
        self._suspects: dict[Peer, Choice] = {}  # at most one on each worker: see poison.py

    @property
    def waiting(self) -> list[Choice]:
        return list(self._waiting)

    def build_chain(self, prompt: Prompt) -> TokenChain:
        """Build a prompt's cache keys, under the model identity that the workers report."""
        return TokenChain(self._identity, prompt)

    def resume_key(self, chain: TokenChain) -> bytes:
        """Name a prompt and the model, so that a resumed request is known to continue the same."""
        digest = hashlib.sha256(chain.key(len(chain)) + self._identity.encode()).digest()
        return digest[:_RESUME_KEY_BYTES]

    def start(self, choices: list[Choice]) -> None:
        """Place the unfinished choices of one prompt, which is hashed once for all of them."""
        prompt_chain = self.build_chain(_prompt_of(choices[0]))
        if choices[0].index == 0:
            choices[0].generation.resume_key = self.resume_key(prompt_chain)
        for choice in choices:
            if choice.finish_reason:
                continue
            if self._placement.can_place:
                chain = self._build_choice_chain(choice) if choice.token_ids else prompt_chain
                route = self._place(choice, chain)
                self._submit(choice, route, chain)
            else:
                self._waiting[choice] = None

    def release(self, choice: Choice, abort_on_worker: bool) -> None:
        """Forget a choice that has ended."""
        self._waiting.pop(choice, None)
        attempt = self._by_choice.get(choice)
        if attempt:
            self._end_attempt(attempt, abort_on_worker)

    def place_soon(self) -> None:
        """Place the waiting choices after a pause, in which a lost node's other workers go too."""
        asyncio.get_running_loop().call_later(_POLL_SECONDS, self._place_waiting)

    def apply_update(self, update: Update) -> None:
        """Pass on a worker's tokens and failures, and move the choices that it has paused."""
        now = time.monotonic()
        for token in update.tokens:
            attempt = self._by_id.get(token.id)
            if attempt is None:
                continue
            if not attempt.has_token:
                attempt.has_token = True
                attempt.prefill = None
                attempt.source = None
                attempt.paused_kv = None
                self._placement.mark_prefilled(attempt.route)
            choice = attempt.choice
            self._on_token(choice, token, now)
            suspicion = choice.suspicion
            if suspicion.num_losses and suspicion.clear_on_progress(len(choice.token_ids)):
                self._release_suspect(attempt)

        for failure in update.failures:
            attempt = self._by_id.get(failure.id)
            if attempt:
                self._on_failure(attempt.choice, f"{attempt.choice.worker_name}: {failure.message}")

        if update.paused:
            for attempt_id in update.paused:
                attempt = self._by_id.get(attempt_id)
                if attempt:
                    self._requeue_paused(attempt)
            self._place_waiting()

    def rebalance(self, peer: Peer, waiting_ids: list[int]) -> None:
        """Move the attempts that wait in a worker's queue, if another worker has room for them."""
        if not self._placement.has_room:
            return
        now = time.monotonic()
        for attempt_id in waiting_ids:
            attempt = self._by_id.get(attempt_id)
            if attempt is None or peer not in (attempt.route.decode, attempt.prefill):
                continue
            choice = attempt.choice
            if choice.suspicion.is_suspect or choice.num_rebalances >= _MAX_REBALANCES:
                continue
            if len(attempt.chain) < len(choice.prompt.token_ids) + len(choice.token_ids):
                attempt.chain = self._build_choice_chain(choice)  # it was preempted
            queued = QueuedRoute(
                route=attempt.route,
                chain=attempt.chain,
                worker=peer,
                waited_seconds=now - max(attempt.started_at, choice.last_token_at),
                prompt_logprobs=_needs_prompt_logprobs(choice),
            )
            route = self._placement.move(queued)
            if route is None:
                continue
            choice.num_rebalances += 1
            self.recoveries["answer_rebalanced"] += 1
            self._end_attempt(attempt, abort_on_worker=True)
            keeps_its_turn = route.decode == attempt.route.decode
            self._submit(choice, route, attempt.chain, attempt.paused_kv, at_front=keeps_its_turn)

    def requeue_lost(self, connection: WorkerConnection, failed: bool) -> None:
        """Requeue every choice that depends on a lost worker. `place_soon` places them again.

        If the worker `failed`, rather than being detached, the choices on it come under suspicion.
        """
        peer = connection.peer
        for choice, paused_kv in self._waiting.items():
            if paused_kv and paused_kv.peer == peer:
                self._waiting[choice] = None

        for attempt in list(self._by_id.values()):
            if attempt.id not in self._by_id:  # it ended when a sibling choice failed
                continue
            ran_there = peer in (attempt.route.decode, attempt.prefill)
            if not ran_there and peer != attempt.source:
                continue
            choice = attempt.choice
            if failed and ran_there and connection.may_have_been_alive_at(attempt.started_at):
                choice.suspicion.record_loss(len(choice.token_ids))
                if choice.suspicion.num_strikes and _count_request_strikes(choice) >= MAX_STRIKES:
                    self.recoveries["request_given_up"] += 1
                    failure = f"lost worker {peer.name}: workers keep failing on this request"
                    self._on_failure(choice, failure)
                    continue
            self._requeue(attempt)

    async def evacuate(self, connection: WorkerConnection, seconds: float) -> int:
        """Pause a draining worker's choices, and wait until no attempt depends on the worker.

        Whatever still does after `seconds` is recomputed elsewhere. Returns how many choices the
        worker was asked to pause.
        """
        peer = connection.peer
        deadline = time.monotonic() + seconds
        running = [attempt for attempt in self._by_id.values() if attempt.route.decode == peer]
        for attempt in running:
            connection.send(Pause(attempt.id))
        while connection.state == "draining":
            remaining = [attempt for attempt in self._by_id.values() if attempt.depends_on(peer)]
            if not remaining:
                break
            if time.monotonic() >= deadline:
                for attempt in remaining:
                    self._requeue(attempt)
                self._place_waiting()
                break
            await asyncio.sleep(_POLL_SECONDS)
        return len(running)

    @property
    def _identity(self) -> str:
        connection = next(iter(self._registry.connections.values()), None)
        return connection.report.identity if connection else ""

    def _place_waiting(self) -> None:
        if not self._waiting or not self._placement.can_place:
            return
        ready = [peer for peer in self._registry.ready if not peer.is_producer]
        candidates = {peer for peer in ready if peer.role == "decode"} or set(ready)
        for choice in list(self._waiting):
            avoid = set(self._suspects) if choice.suspicion.is_suspect else set()
            if candidates <= avoid:
                continue
            chain = self._build_choice_chain(choice)
            route = self._place(choice, chain, avoid)
            self._submit(choice, route, chain, paused_kv=self._waiting.pop(choice))

    def _place(self, choice: Choice, chain: TokenChain, avoid: Collection[Peer] = ()) -> Route:
        return self._placement.place(
            chain,
            avoid,
            prompt_logprobs=_needs_prompt_logprobs(choice),
            keep_cached=choice.generation.request.keep_cached,
        )

    def _build_choice_chain(self, choice: Choice) -> TokenChain:
        return self.build_chain(_prompt_of(choice).followed_by(choice.token_ids))

    def _submit(
        self,
        choice: Choice,
        route: Route,
        chain: TokenChain,
        paused_kv: PrefixSource | None = None,
        at_front: bool = False,
    ) -> None:
        """Start an attempt. `paused_kv` is the KV cache that a draining worker keeps for it."""
        if paused_kv and not self._can_transfer(paused_kv.peer, route.decode):
            paused_kv = None
        source = paused_kv or route.hints.source
        if choice.suspicion.is_suspect:
            self._suspects[route.decode] = choice
        # A suspect must endanger only one worker, and a paused choice has nothing to prefill.
        use_prefill = not choice.suspicion.is_suspect and not paused_kv

        if choice.route:
            choice.num_moves += 1
        else:
            choice.cached_tokens = route.cached_tokens
        choice.route = route

        attempt = _Attempt(
            id=next(self._attempt_ids),
            choice=choice,
            route=route,
            chain=chain,
            prefill=route.prefill if use_prefill else None,
            source=source.peer if source else None,
            paused_kv=paused_kv,
            started_at=time.monotonic(),
        )
        self._by_id[attempt.id] = attempt
        self._by_choice[choice] = attempt

        request = choice.generation.request
        sampling = replace(
            choice.prompt.sampling,
            choice=choice.index % request.n,
            prompt_logprobs=_needs_prompt_logprobs(choice),
        )
        submit = Submit(
            id=attempt.id,
            prompt=_prompt_of(choice),
            sampling=sampling,
            prefill=attempt.prefill,
            fallback_prefills=route.fallback_prefills if use_prefill else (),
            hints=replace(route.hints, source=source),
            output_tokens=list(choice.token_ids),
            at_front=at_front,
        )
        self._registry.connections[route.decode].send(submit)

    def _can_transfer(self, *peers: Peer) -> bool:
        """Whether all these workers are attached and have a KV transport."""
        connections = [self._registry.connections.get(peer) for peer in peers]
        return all(connection and connection.report.transport for connection in connections)

    def _requeue(self, attempt: _Attempt) -> None:
        """Abort an attempt, and queue its choice to be recomputed."""
        self.recoveries["answer_resumed"] += 1
        self._end_attempt(attempt, abort_on_worker=True)
        self._waiting[attempt.choice] = None

    def _requeue_paused(self, attempt: _Attempt) -> None:
        """Queue a paused choice. Its worker keeps the KV cache of all its tokens but the last."""
        choice = attempt.choice
        paused_kv = None
        if attempt.has_token:
            num_tokens = len(choice.prompt.token_ids) + len(choice.token_ids)
            paused_kv = PrefixSource(attempt.route.decode, num_tokens - 1)
        self.recoveries["answer_drained"] += 1
        self._end_attempt(attempt, abort_on_worker=False)
        self._waiting[choice] = paused_kv

    def _end_attempt(self, attempt: _Attempt, abort_on_worker: bool) -> None:
        del self._by_id[attempt.id]
        del self._by_choice[attempt.choice]
        self._placement.mark_finished(attempt.route)
        if abort_on_worker:
            self._registry.connections[attempt.route.decode].send(Abort(attempt.id))
        self._release_suspect(attempt)

    def _release_suspect(self, attempt: _Attempt) -> None:
        """If this attempt was its worker's one suspect, let the next waiting suspect run there."""
        if self._suspects.get(attempt.route.decode) is attempt.choice:
            del self._suspects[attempt.route.decode]
            self.place_soon()


def _prompt_of(choice: Choice) -> Prompt:
    salt = choice.generation.request.cache_salt
    return Prompt(choice.prompt.token_ids, salt, choice.prompt.images)


def _needs_prompt_logprobs(choice: Choice) -> bool:
    """Prompt logprobs come with the first token, so a later attempt does not need them again."""
    return choice.prompt.sampling.prompt_logprobs and not choice.token_ids


def _count_request_strikes(choice: Choice) -> int:
    return sum(sibling.suspicion.num_strikes for sibling in choice.generation.choices)

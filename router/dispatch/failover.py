"""Which worker has which answer, and moving answers from workers that are lost or drained."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from ...cache.keys import TokenChain
from ...core.messages import Abort, Pause, Peer, PrefixSource, Submit, Token, Update
from ..placement.policy import PlacementPolicy, Route
from .connection import WorkerConnection
from .generation import Choice
from .poison import MAX_STRIKES
from .registry import WorkerRegistry

_POLL_SECONDS = 0.05


@dataclass(slots=True, eq=False)
class _Attempt:
    """One Submit. A move makes a new one, so a token that comes late has an unknown id."""

    id: int
    choice: Choice
    route: Route
    prefill: Peer | None  # these two only until the first token
    source: Peer | None
    follows_pause: bool
    begun_at: float
    answering: bool = False

    def needs(self, peer: Peer) -> bool:
        """A prefix that it merely hopes to find there does not count."""
        paused_at = self.source if self.follows_pause else None
        return peer in (self.route.decode, self.prefill, paused_at)


class Assignments:
    """Each choice that is given to `start` either waits or is at one worker, until `release`."""

    def __init__(
        self,
        placement: PlacementPolicy,
        roster: WorkerRegistry,
        on_token: Callable[[Choice, Token, float], None],
        on_failure: Callable[[Choice, str], None],
    ) -> None:
        self.counts = {"answer_resumed": 0, "answer_drained": 0, "request_given_up": 0}
        self._placement, self._roster = placement, roster
        self._on_token, self._on_failure = on_token, on_failure
        self._ids = itertools.count(1)
        self._by_id: dict[int, _Attempt] = {}
        self._by_choice: dict[Choice, _Attempt] = {}
        self._waiting: dict[Choice, PrefixSource | None] = {}  # with where it was paused
        self._trials: dict[Peer, Choice] = {}  # the one suspect that each worker may have

    @property
    def waiting(self) -> list[Choice]:
        return list(self._waiting)

    def chain(self, tokens: list[int], salt: str) -> TokenChain:
        link = next(iter(self._roster.connections.values()), None)
        return TokenChain(link.report.identity if link else "", salt, tokens)

    def start(self, choices: list[Choice]) -> None:
        """The choices of one question, which is hashed once for all of them."""
        chain = self.chain(choices[0].prompt.token_ids, choices[0].generation.job.cache_salt)
        for choice in choices:
            if self._placement.can_place:
                self._submit(choice, self._placement.place(chain, (), _scored(choice)))
            else:
                self._waiting[choice] = None

    def release(self, choice: Choice, tell_worker: bool) -> None:
        self._waiting.pop(choice, None)
        if attempt := self._by_choice.get(choice):
            self._withdraw(attempt, tell_worker)

    def place_waiting(self) -> None:
        if not self._waiting or not self._placement.can_place:
            return
        ready = self._roster.ready
        answerers = {peer for peer in ready if peer.role == "decode"} or set(ready)
        for choice in list(self._waiting):
            avoid = set(self._trials) if choice.suspicion.suspect else set()
            if answerers <= avoid:
                continue
            tokens = choice.prompt.token_ids + choice.token_ids
            chain = self.chain(tokens, choice.generation.job.cache_salt)
            route = self._placement.place(chain, avoid, _scored(choice))
            self._submit(choice, route, self._waiting.pop(choice))

    def deliver(self, update: Update) -> None:
        now = time.monotonic()
        for token in update.tokens:
            if attempt := self._by_id.get(token.id):
                choice = attempt.choice
                if not attempt.answering:
                    attempt.answering, attempt.prefill, attempt.source = True, None, None
                    self._placement.mark_prefilled(attempt.route)
                self._on_token(choice, token, now)
                if choice.suspicion.losses and choice.suspicion.clear(len(choice.token_ids)):
                    self._end_trial(attempt)
        for failure in update.failures:
            if attempt := self._by_id.get(failure.id):
                self._on_failure(attempt.choice, f"{attempt.choice.worker_name}: {failure.message}")
        if update.paused:
            for paused in update.paused:
                if attempt := self._by_id.get(paused):
                    self._requeue(attempt, "answer_drained", self._left_behind(attempt))
            self.place_waiting()

    def lose(self, link: WorkerConnection, failed: bool) -> None:
        """Take back all that depends on a worker. It waits for `place_waiting`."""
        peer = link.peer
        for choice, source in self._waiting.items():
            if source and source.peer == peer:
                self._waiting[choice] = None
        for attempt in list(self._by_id.values()):
            computes = peer in (attempt.route.decode, attempt.prefill)
            if attempt.id not in self._by_id or not (computes or peer == attempt.source):
                continue
            choice = attempt.choice
            if failed and computes and link.outlived(attempt.begun_at):
                choice.suspicion.lose(len(choice.token_ids))
                if choice.suspicion.strikes and _strikes(choice) >= MAX_STRIKES:
                    self.counts["request_given_up"] += 1
                    failure = f"lost worker {link.peer.name}: workers keep failing on this request"
                    self._on_failure(choice, failure)
                    continue
            self._requeue(attempt, "answer_resumed")

    async def evacuate(self, link: WorkerConnection, seconds: float) -> int:
        """Wait until no answer needs a retired worker. Returns how many it was asked to give up."""
        peer, deadline = link.peer, time.monotonic() + seconds
        running = [attempt for attempt in self._by_id.values() if attempt.route.decode == peer]
        for attempt in running:
            link.send(Pause(attempt.id))
        while link.state == "draining":
            left = [attempt for attempt in self._by_id.values() if attempt.needs(peer)]
            if not left:
                break
            if time.monotonic() >= deadline:
                for attempt in left:
                    self._requeue(attempt, "answer_resumed")
                self.place_waiting()
                break
            await asyncio.sleep(_POLL_SECONDS)
        return len(running)

    def _submit(self, choice: Choice, route: Route, paused: PrefixSource | None = None) -> None:
        job, question = choice.generation.job, choice.prompt
        if paused and not self._can_pull(paused.peer, route.decode):
            paused = None
        prefill, spares, source = route.prefill, route.spares, paused or route.hints.source
        if choice.suspicion.suspect:
            self._trials[route.decode] = choice
        if choice.suspicion.suspect or paused:
            prefill, spares = None, ()
        if choice.route:
            choice.num_moves += 1
        else:
            choice.cached_tokens = route.cached_tokens
        choice.route = route
        attempt = _Attempt(
            next(self._ids), choice, route, prefill, source and source.peer,
            follows_pause=paused is not None, begun_at=time.monotonic(),
        )  # fmt: skip
        self._by_id[attempt.id] = self._by_choice[choice] = attempt
        number, hints = choice.index % job.n, replace(route.hints, source=source)
        sampling = replace(question.sampling, choice=number, prompt_logprobs=_scored(choice))
        submit = Submit(
            attempt.id, question.token_ids, sampling, prefill, spares, job.cache_salt, hints,
            output_tokens=list(choice.token_ids),
        )  # fmt: skip
        self._roster.connections[route.decode].send(submit)

    def _can_pull(self, *peers: Peer) -> bool:
        links = [self._roster.connections.get(peer) for peer in peers]
        return all(link and link.report.transport for link in links)

    def _left_behind(self, attempt: _Attempt) -> PrefixSource | None:
        length = len(attempt.choice.prompt.token_ids) + len(attempt.choice.token_ids)
        return PrefixSource(attempt.route.decode, length - 1) if attempt.answering else None

    def _requeue(self, attempt: _Attempt, cause: str, paused: PrefixSource | None = None) -> None:
        self.counts[cause] += 1
        self._withdraw(attempt, tell_worker=cause != "answer_drained")
        self._waiting[attempt.choice] = paused

    def _withdraw(self, attempt: _Attempt, tell_worker: bool) -> None:
        del self._by_id[attempt.id], self._by_choice[attempt.choice]
        if not attempt.answering:
            self._placement.mark_prefilled(attempt.route)
        self._placement.mark_finished(attempt.route)
        if tell_worker:
            self._roster.connections[attempt.route.decode].send(Abort(attempt.id))
        self._end_trial(attempt)

    def _end_trial(self, attempt: _Attempt) -> None:
        if self._trials.get(attempt.route.decode) is attempt.choice:
            del self._trials[attempt.route.decode]
            self.place_soon()

    def place_soon(self) -> None:
        """After a moment, in which other workers of a lost node are found dead too."""
        asyncio.get_running_loop().call_later(_POLL_SECONDS, self.place_waiting)


def _scored(choice: Choice) -> bool:
    """A prompt's scores come with the first token, and are not needed again."""
    return choice.prompt.sampling.prompt_logprobs and not choice.token_ids


def _strikes(choice: Choice) -> int:
    return sum(sibling.suspicion.strikes for sibling in choice.generation.choices)

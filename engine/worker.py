"""The loop of plan, execute, apply. Prefill and decode are policies over this one Worker.

A worker lives on one event loop, together with its hand-overs and its gRPC server, so none of
its state needs a lock. Only the rank's lane and the transport run on other threads.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from collections.abc import Sequence as Items
from functools import partial
from typing import Any

from ..cache.keys import UNIT, Chain
from ..cache.pool import Pool
from ..cache.prefix import PrefixCache
from ..core.grammar import GrammarError, Grammars
from ..core.messages import CacheEvent, Failure
from ..transfer.span.span import Span
from ..transfer.staging.allocator import Arena
from ..transfer.staging.commands import Order
from ..transfer.transport.base import Endpoint
from . import outputs as replies
from .config import Blueprint
from .executor.executor import Crew
from .rate import Rate
from .scheduler.batch import Plan
from .scheduler.prefix_policy import Keeper
from .scheduler.proposers import Lookup, OnRanks
from .scheduler.request import Sequence, Stage
from .scheduler.scheduler import Scheduler
from .scheduler.speculator import Speculator
from .step import Copies, Drawn

# About a device's arithmetic rate over its memory bandwidth, for 16-bit weights.
_FREE_TOKENS = {"cpu": 6, "cuda": 150}


class Worker:
    def __init__(self, blueprint: Blueprint, crew: Crew) -> None:
        self.blueprint, self.crew = blueprint, crew
        own, source, policy = blueprint.settings, blueprint.source, blueprint.policy
        pool = Pool(blueprint.groups, crew.rank.cache_size)
        self.cache = PrefixCache(
            pool, own.host_cache_size, own.host_watermark, with_tokens=policy.events_with_tokens
        )
        keeper = Keeper(self.cache, blueprint.identity, policy.checkpoint_interval)
        sizes = blueprint.seats, blueprint.max_batch_tokens, blueprint.layout.pp
        self.scheduler = Scheduler(keeper, *sizes, _speculator(blueprint, keeper, crew))
        self.arena = Arena(blueprint.staging_size)
        self.counters = self.scheduler.counters
        self.prompt_rate, self.import_rate = Rate(), Rate()  # of tokens, and of bytes
        self.listeners: list[Callable[[list[CacheEvent]], None]] = []
        self.stopped: str | None = None  # why, once it has
        self._grammars = Grammars(source.folder, source.spec.vocab_size)
        self._in_flight: deque[tuple[Plan, asyncio.Future[Any]]] = deque()
        self._busy_since = 0.0  # with the oldest step in flight
        self._stirred = asyncio.Event()
        crew.on_failure = self.stir

    @property
    def pool(self) -> Pool:
        return self.cache.pool

    def stir(self) -> None:
        """Something has changed that may let a sequence go on."""
        self._stirred.set()

    def add(self, sequence: Sequence) -> None:
        sequence.clock.arrived = time.monotonic()
        self.scheduler.add(sequence)
        self.stir()
        if self.stopped:
            self.fail(sequence, self.stopped)
        elif sequence.sampling and sequence.sampling.grammar:
            loop = asyncio.get_running_loop()
            job = loop.run_in_executor(None, replies.compile_grammar, self._grammars, sequence)
            job.add_done_callback(lambda _: self._compiled(sequence, job))

    def remove(self, sequence: Sequence) -> None:
        """End a sequence at any stage, and free what it holds."""
        self.scheduler.remove(sequence)
        self.stir()
        if sequence.watch:
            sequence.watch()

    def fail(self, sequence: Sequence, message: str) -> None:
        sequence.reuse.enabled = False
        self.remove(sequence)
        sequence.emit(Failure(sequence.id, message))

    def pause(self, sequence: Sequence, then: Callable[[], None]) -> None:
        """Remove a sequence once its drawn tokens are out, which leaves its cache to be found."""
        sequence.reply.on_pause = sequence.reply.on_pause or then
        self._close(sequence)
        self.stir()

    def imported(self, sequence: Sequence) -> None:
        """All of the sequence's span is verified and queued for its pages: let it run."""
        self.scheduler.imported(sequence)
        self.stir()

    def restart(self, sequence: Sequence, import_length: int) -> None:
        """Drop whatever was imported, and admit the sequence again."""
        self.scheduler.requeue(sequence)
        sequence.import_length = import_length
        self.stir()

    def span(self, chain: Chain, stop: int, lacks: tuple[int, int] = (0, 0)) -> Span:
        groups, identity = self.blueprint.groups, self.blueprint.identity
        return Span(groups, identity, chain.key(stop).hex(), stop, *lacks)

    def publish(self) -> None:
        """Tell the listeners what has happened in the cache."""
        if events := self.cache.take_events():
            for listener in self.listeners:
                listener(events)

    # A transfer reaches the ranks through these, so that it comes after the cache's own copies.

    @property
    def endpoints(self) -> list[Endpoint]:
        return self.crew.endpoints

    def order(self, orders: Items[Order]) -> asyncio.Future[Any]:
        self.flush()
        return self.crew.order(orders)

    async def ping(self) -> None:
        await self.crew.ping()

    def flush(self) -> asyncio.Future[Any] | None:
        """Queue the cache's copies. What is new in it is announced when every rank has got here."""
        copies, fresh = self.cache.take_copies(), self.cache.take_fresh()
        if not (copies or fresh):
            return None

        def reached(job: asyncio.Future[Any]) -> None:
            if not job.cancelled() and job.exception() is None:
                self.cache.announce(fresh)
                self.publish()

        job = self.crew.execute(Copies(copies))
        job.add_done_callback(reached)
        return job

    async def run(self) -> None:
        """Serve until cancelled, or until a step fails. Either way, every sequence is told."""
        # One step for each stage to run, and one queued. More would only delay new requests.
        depth = self.blueprint.layout.pp + 1
        try:
            while True:
                await self._stirred.wait()
                self._stirred.clear()
                while self._in_flight and self._in_flight[0][1].done():
                    plan, job = self._in_flight.popleft()
                    self._apply(plan, job.result()[0][-1])
                if self.crew.failure:
                    raise self.crew.failure
                advanced = len(self._in_flight) < depth and self._advance()
                self.publish()
                if advanced:
                    self.stir()
                    # Lets an export queue its gather behind this step rather than the next.
                    await asyncio.sleep(0)
        except BaseException as error:
            cause = "" if isinstance(error, asyncio.CancelledError) else f": {error!r}"
            self.stopped = f"the worker has stopped{cause}"
            for sequence in [*self.scheduler.seated, *self.scheduler.waiting]:
                self.fail(sequence, self.stopped)
            raise

    def _advance(self) -> bool:
        seconds, rate = self.blueprint.policy.prompt_seconds, self.prompt_rate.per_second
        allowance = None if seconds is None else max(UNIT, int(seconds * (rate or 0)))
        plan = self.scheduler.plan(allowance)
        self.flush()
        if plan.proposal:
            self._queue(plan.proposal)
        if plan.sequences:
            self._queue(plan)
        for sequence in plan.changed:
            if sequence.stage is Stage.WAITING:
                self._close(sequence)
            if sequence.watch:
                sequence.watch()
        return bool(plan.sequences or plan.changed or plan.proposal)

    def _queue(self, plan: Plan) -> None:
        now = time.monotonic()
        for sequence in plan.sequences:
            if not sequence.clock.started:
                sequence.clock.started = now
        if not self._in_flight:
            self._busy_since = now
        step = self.crew.execute(plan.step)
        self.scheduler.queued(plan)
        job = asyncio.gather(step, *filter(None, [self.flush()]))
        job.add_done_callback(self._step_ended)
        self._in_flight.append((plan, job))

    def _step_ended(self, step: asyncio.Future[Any]) -> None:
        if not step.cancelled():
            step.exception()  # only the first failure gets raised; the others follow from it
        self.stir()

    def _apply(self, plan: Plan, drawn: Drawn | None) -> None:
        step, now = plan.step, time.monotonic()
        if max(step.counts) >= UNIT and not step.proposing:
            self.prompt_rate.add(len(step.ids), now - self._busy_since)
        self._busy_since = now
        for sequence in plan.sequences:
            sequence.clock.computed = now
        if drawn:
            self._hand_out(plan, drawn)
        for sequence in plan.sequences:
            if sequence.reply.on_pause:
                self._close(sequence)

    def _hand_out(self, plan: Plan, drawn: Drawn) -> None:
        if plan.step.proposing:
            assert self.scheduler.speculator
            for sequence, tokens in zip(plan.sequences, plan.proposals(drawn.tokens), strict=True):
                self.scheduler.speculator.proposed(sequence, tokens)
            return
        replies.note_scores(plan, drawn)
        for sequence, rows, tried in plan.outcomes(drawn.tokens):
            sequence.draws_in_flight -= 1
            if sequence.stage is not Stage.ENDED:
                self._confirm(sequence, drawn, rows, tried)

    def _confirm(self, sequence: Sequence, drawn: Drawn, rows: Items[int], tried: int) -> None:
        for row in rows:  # no draft ends an answer, so only the last of these can
            if drawn.tokens[row] < 0:
                return self.fail(sequence, "the model's logits were not finite")
            try:
                message = replies.confirm(sequence, drawn, row)
            except GrammarError as error:
                return self.fail(sequence, str(error))
            if message.finish:
                sequence.reply.on_pause = partial(sequence.emit, message)
            else:
                sequence.emit(message)
        if tried:
            self.scheduler.verified(sequence, tried, len(rows) - 1)

    def _close(self, sequence: Sequence) -> None:
        """End one that has finished or is to pause, once its cache stands before its last token."""
        then = sequence.reply.on_pause
        awaited = sequence.draws_in_flight or sequence.guess.base is not None
        unsettled = sequence.unscheduled or (awaited and not sequence.finish)
        if then and not unsettled and sequence.stage is not Stage.ENDED:
            self.remove(sequence)
            self.publish()
            then()

    def _compiled(self, sequence: Sequence, job: asyncio.Future[Any]) -> None:
        error = job.exception()
        if sequence.stage is Stage.ENDED:
            return
        if error:
            return self.fail(sequence, str(error))
        sequence.reply.constraint, sequence.reply.mask = job.result()
        self.stir()


def _speculator(blueprint: Blueprint, keeper: Keeper, crew: Crew) -> Speculator | None:
    speculation = blueprint.policy.speculation
    if speculation.method == "none":
        return None
    proposer = Lookup() if speculation.method == "ngram" else OnRanks()
    free_tokens = _FREE_TOKENS[crew.rank.ops.device.type]
    has_state = any(g.reach == "recurrent" for layer in blueprint.draft_caches for g in layer)
    return Speculator(proposer, keeper, speculation.tokens, free_tokens, has_state)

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

from ..cache.keys import UNIT, KeyChain
from ..cache.pool import PagePool
from ..cache.prefix import PrefixCache
from ..core.grammar import GrammarCompiler, GrammarError
from ..core.messages import CacheEvent, Failure
from ..transfer.span.span import Span
from ..transfer.staging.allocator import StagingAllocator
from ..transfer.staging.commands import TransferCommand
from ..transfer.transport.base import StagingEndpoint
from . import outputs as replies
from .config import WorkerConfig
from .executor.executor import Executor
from .rate import RateMeter
from .scheduler.batch import ScheduledBatch
from .scheduler.prefix_policy import PrefixCachePolicy
from .scheduler.proposers import ModelProposer, NgramProposer
from .scheduler.request import Request, RequestStatus
from .scheduler.scheduler import Scheduler
from .scheduler.speculator import Speculator
from .step import CopyPages, SamplerOutput

# About a device's arithmetic rate over its memory bandwidth, for 16-bit weights.
_FREE_TOKENS = {"cpu": 6, "cuda": 150}


class Worker:
    def __init__(self, config: WorkerConfig, executor: Executor) -> None:
        self.config, self.executor = config, executor
        own, source, policy = config.settings, config.source, config.options
        pool = PagePool(config.groups, executor.rank.cache_size)
        self.cache = PrefixCache(
            pool, own.host_cache_size, own.host_watermark, with_tokens=policy.events_with_tokens
        )
        prefix_policy = PrefixCachePolicy(self.cache, config.identity, policy.state_interval)
        sizes = config.max_running, config.max_batch_tokens, config.parallel.pp
        self.scheduler = Scheduler(
            prefix_policy, *sizes, _speculator(config, prefix_policy, executor)
        )
        self.staging_allocator = StagingAllocator(config.staging_size)
        self.counters = self.scheduler.counters
        self.prompt_rate, self.import_rate = RateMeter(), RateMeter()  # of tokens, and of bytes
        self.listeners: list[Callable[[list[CacheEvent]], None]] = []
        self.stop_reason: str | None = None  # why, once it has
        self._grammars = GrammarCompiler(source.folder, source.spec.vocab_size)
        self._in_flight: deque[tuple[ScheduledBatch, asyncio.Future[Any]]] = deque()
        self._busy_since = 0.0  # with the oldest step in flight
        self._stirred = asyncio.Event()
        executor.on_failure = self.wake

    @property
    def pool(self) -> PagePool:
        return self.cache.pool

    def wake(self) -> None:
        """Something has changed that may let a sequence go on."""
        self._stirred.set()

    def add(self, sequence: Request) -> None:
        sequence.times.arrived = time.monotonic()
        self.scheduler.add(sequence)
        self.wake()
        if self.stop_reason:
            self.fail(sequence, self.stop_reason)
        elif sequence.sampling and sequence.sampling.grammar:
            loop = asyncio.get_running_loop()
            job = loop.run_in_executor(None, replies.compile_grammar, self._grammars, sequence)
            job.add_done_callback(lambda _: self._compiled(sequence, job))

    def remove(self, sequence: Request) -> None:
        """End a sequence at any stage, and free what it holds."""
        self.scheduler.remove(sequence)
        self.wake()
        if sequence.on_progress:
            sequence.on_progress()

    def fail(self, sequence: Request, message: str) -> None:
        sequence.prefix.enabled = False
        self.remove(sequence)
        sequence.emit(Failure(sequence.id, message))

    def pause(self, sequence: Request, then: Callable[[], None]) -> None:
        """Remove a sequence once its drawn tokens are out, which leaves its cache to be found."""
        sequence.output.on_close = sequence.output.on_close or then
        self._close(sequence)
        self.wake()

    def imported(self, sequence: Request) -> None:
        """All of the sequence's span is verified and queued for its pages: let it run."""
        self.scheduler.imported(sequence)
        self.wake()

    def restart(self, sequence: Request, import_length: int) -> None:
        """Drop whatever was imported, and admit the sequence again."""
        self.scheduler.requeue(sequence)
        sequence.import_length = import_length
        self.wake()

    def describe_span(self, chain: KeyChain, stop: int, lacks: tuple[int, int] = (0, 0)) -> Span:
        groups, identity = self.config.groups, self.config.identity
        return Span(groups, identity, chain.key(stop).hex(), stop, *lacks)

    def publish_events(self) -> None:
        """Tell the listeners what has happened in the cache."""
        if events := self.cache.take_events():
            for listener in self.listeners:
                listener(events)

    # A transfer reaches the ranks through these, so that it comes after the cache's own copies.

    @property
    def endpoints(self) -> list[StagingEndpoint]:
        return self.executor.endpoints

    def execute_transfer(self, commands: Items[TransferCommand]) -> asyncio.Future[Any]:
        self.flush_copies()
        return self.executor.execute_transfer(commands)

    async def ping(self) -> None:
        await self.executor.ping()

    def flush_copies(self) -> asyncio.Future[Any] | None:
        """Queue the cache's copies. What is new in it is announced when every rank has got here."""
        copies, fresh = self.cache.take_copies(), self.cache.take_unannounced()
        if not (copies or fresh):
            return None

        def reached(job: asyncio.Future[Any]) -> None:
            if not job.cancelled() and job.exception() is None:
                self.cache.announce(fresh)
                self.publish_events()

        job = self.executor.execute(CopyPages(copies))
        job.add_done_callback(reached)
        return job

    async def run(self) -> None:
        """Serve until cancelled, or until a step fails. Either way, every sequence is told."""
        # One step for each stage to run, and one queued. More would only delay new requests.
        depth = self.config.parallel.pp + 1
        try:
            while True:
                await self._stirred.wait()
                self._stirred.clear()
                while self._in_flight and self._in_flight[0][1].done():
                    plan, job = self._in_flight.popleft()
                    self._apply(plan, job.result()[0][-1])
                if self.executor.failure:
                    raise self.executor.failure
                advanced = len(self._in_flight) < depth and self._advance()
                self.publish_events()
                if advanced:
                    self.wake()
                    # Lets an export queue its gather behind this step rather than the next.
                    await asyncio.sleep(0)
        except BaseException as error:
            cause = "" if isinstance(error, asyncio.CancelledError) else f": {error!r}"
            self.stop_reason = f"the worker has stopped{cause}"
            for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
                self.fail(sequence, self.stop_reason)
            raise

    def _advance(self) -> bool:
        seconds, rate = self.config.options.prompt_seconds, self.prompt_rate.per_second
        allowance = None if seconds is None else max(UNIT, int(seconds * (rate or 0)))
        plan = self.scheduler.schedule(allowance)
        self.flush_copies()
        if plan.proposal:
            self._queue(plan.proposal)
        if plan.requests:
            self._queue(plan)
        for sequence in plan.changed:
            if sequence.status is RequestStatus.WAITING:
                self._close(sequence)
            if sequence.on_progress:
                sequence.on_progress()
        return bool(plan.requests or plan.changed or plan.proposal)

    def _queue(self, plan: ScheduledBatch) -> None:
        now = time.monotonic()
        for sequence in plan.requests:
            if not sequence.times.started:
                sequence.times.started = now
        if not self._in_flight:
            self._busy_since = now
        step = self.executor.execute(plan.step)
        self.scheduler.queued(plan)
        job = asyncio.gather(step, *filter(None, [self.flush_copies()]))
        job.add_done_callback(self._step_ended)
        self._in_flight.append((plan, job))

    def _step_ended(self, step: asyncio.Future[Any]) -> None:
        if not step.cancelled():
            step.exception()  # only the first failure gets raised; the others follow from it
        self.wake()

    def _apply(self, plan: ScheduledBatch, drawn: SamplerOutput | None) -> None:
        step, now = plan.step, time.monotonic()
        if max(step.num_scheduled) >= UNIT and not step.num_proposals:
            self.prompt_rate.add(len(step.token_ids), now - self._busy_since)
        self._busy_since = now
        for sequence in plan.requests:
            sequence.times.computed = now
        if drawn:
            self._hand_out(plan, drawn)
        for sequence in plan.requests:
            if sequence.output.on_close:
                self._close(sequence)

    def _hand_out(self, plan: ScheduledBatch, drawn: SamplerOutput) -> None:
        if plan.step.num_proposals:
            assert self.scheduler.speculator
            for sequence, tokens in zip(plan.requests, plan.proposals(drawn.tokens), strict=True):
                self.scheduler.speculator.proposed(sequence, tokens)
            return
        replies.note_scores(plan, drawn)
        for sequence, rows, tried in plan.outcomes(drawn.tokens):
            sequence.num_pending_tokens -= 1
            if sequence.status is not RequestStatus.FINISHED:
                self._confirm(sequence, drawn, rows, tried)

    def _confirm(
        self, sequence: Request, drawn: SamplerOutput, rows: Items[int], tried: int
    ) -> None:
        for row in rows:  # no draft ends an answer, so only the last of these can
            if drawn.tokens[row] < 0:
                return self.fail(sequence, "the model's logits were not finite")
            try:
                message = replies.confirm(sequence, drawn, row)
            except GrammarError as error:
                return self.fail(sequence, str(error))
            if message.finish:
                sequence.output.on_close = partial(sequence.emit, message)
            else:
                sequence.emit(message)
        if tried:
            self.scheduler.verified(sequence, tried, len(rows) - 1)

    def _close(self, sequence: Request) -> None:
        """End one that has finished or is to pause, once its cache stands before its last token."""
        then = sequence.output.on_close
        awaited = sequence.num_pending_tokens or sequence.spec.base is not None
        unsettled = sequence.num_unscheduled or (awaited and not sequence.finish_reason)
        if then and not unsettled and sequence.status is not RequestStatus.FINISHED:
            self.remove(sequence)
            self.publish_events()
            then()

    def _compiled(self, sequence: Request, job: asyncio.Future[Any]) -> None:
        error = job.exception()
        if sequence.status is RequestStatus.FINISHED:
            return
        if error:
            return self.fail(sequence, str(error))
        sequence.output.constraint, sequence.output.mask = job.result()
        self.wake()


def _speculator(
    config: WorkerConfig, prefix_policy: PrefixCachePolicy, executor: Executor
) -> Speculator | None:
    speculation = config.options.speculation
    if speculation.method == "none":
        return None
    proposer = NgramProposer() if speculation.method == "ngram" else ModelProposer()
    free_tokens = _FREE_TOKENS[executor.rank.ops.device.type]
    has_state = any(g.reach == "recurrent" for layer in config.draft_caches for g in layer)
    return Speculator(proposer, prefix_policy, speculation.tokens, free_tokens, has_state)

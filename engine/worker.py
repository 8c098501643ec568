"""The loop of plan, execute, apply. Prefill and decode are policies over this one Worker.

A worker lives on one event loop, together with its hand-overs and its gRPC server, so none of
its state needs a lock. Only the rank's lane and the transport run on other threads.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque

from ..cache.pool import Pool
from ..core.messages import Failure, Token, Trace
from ..transfer.arena import Arena
from ..transfer.span import Span
from .blueprint import Blueprint
from .crew import Crew
from .scheduler import Plan, Scheduler
from .sequence import Sequence, Stage
from .step import Drawn


class Worker:
    def __init__(self, blueprint: Blueprint, crew: Crew) -> None:
        self.blueprint = blueprint
        self.crew = crew
        self.pool = Pool(blueprint.groups, blueprint.settings.cache_size)
        self.arena = Arena(blueprint.staging_size)
        stages = blueprint.layout.pp
        self.scheduler = Scheduler(self.pool, blueprint.seats, blueprint.max_batch_tokens, stages)
        # One step for each stage to run, and one queued. More would only delay new requests.
        self._depth = stages + 1
        self.counters = self.scheduler.counters
        self._in_flight: deque[tuple[Plan, asyncio.Future[list[Drawn | None]]]] = deque()
        self._stirred = asyncio.Event()
        self.stopped: str | None = None  # why, once it has
        crew.on_failure = self._stirred.set

    def add(self, sequence: Sequence) -> None:
        sequence.clock.arrived = time.monotonic()
        self.scheduler.add(sequence)
        self._stirred.set()
        if self.stopped:
            self.fail(sequence, self.stopped)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence at any stage, and free what it holds."""
        self.scheduler.remove(sequence)
        self._stirred.set()
        if sequence.watch:
            sequence.watch()

    def fail(self, sequence: Sequence, message: str) -> None:
        self.remove(sequence)
        sequence.emit(Failure(sequence.id, message))

    def imported(self, sequence: Sequence) -> None:
        """All of the sequence's span is verified and queued for its pages: let it run."""
        self.scheduler.imported(sequence)
        self._stirred.set()

    def recompute(self, sequence: Sequence) -> None:
        """Drop whatever was imported, and compute the sequence here."""
        sequence.import_length = 0
        self.scheduler.requeue(sequence)
        self._stirred.set()

    def span(self, tokens: list[int]) -> Span:
        return Span.after(tokens, self.blueprint.groups, self.blueprint.source.fingerprint)

    async def run(self) -> None:
        """Serve until cancelled, or until a step fails. Either way, every sequence is told."""
        try:
            while True:
                await self._stirred.wait()
                self._stirred.clear()
                while self._in_flight and self._in_flight[0][1].done():
                    plan, future = self._in_flight.popleft()
                    self._apply(plan, future.result()[-1])
                if self.crew.failure:
                    raise self.crew.failure
                if len(self._in_flight) < self._depth and self._advance():
                    self._stirred.set()
                    # Lets an export queue its gather behind this step rather than the next.
                    await asyncio.sleep(0)
        except BaseException as error:
            cause = "" if isinstance(error, asyncio.CancelledError) else f": {error!r}"
            self.stopped = f"the worker has stopped{cause}"
            for sequence in [*self.scheduler.seated, *self.scheduler.waiting]:
                self.fail(sequence, self.stopped)
            raise

    def _advance(self) -> bool:
        plan = self.scheduler.plan()
        if plan.sequences:
            now = time.monotonic()
            for sequence in plan.sequences:
                sequence.clock.started = sequence.clock.started or now
            future = self.crew.execute(plan.step)
            future.add_done_callback(self._step_ended)
            self._in_flight.append((plan, future))
        for sequence in plan.changed:
            if sequence.watch:
                sequence.watch()
        return bool(plan.sequences or plan.changed)

    def _step_ended(self, step: asyncio.Future[list[Drawn | None]]) -> None:
        if not step.cancelled():
            step.exception()  # only the first failure gets raised; the others follow from it
        self._stirred.set()

    def _apply(self, plan: Plan, drawn: Drawn | None) -> None:
        now = time.monotonic()
        for sequence in plan.sequences:
            sequence.clock.computed = now
        if drawn is None:
            return
        for row, token in enumerate(drawn.tokens):
            sequence = plan.sequences[plan.step.drawing[row]]
            sequence.draws_in_flight -= 1
            if sequence.stage is Stage.ENDED:
                continue
            if token < 0:
                self.fail(sequence, "the model's logits were not finite")
                continue
            sequence.tokens.append(token)
            message = _describe(sequence, drawn, row)
            if message.finish:
                self.remove(sequence)
            sequence.emit(message)


def _describe(sequence: Sequence, drawn: Drawn, row: int) -> Token:
    assert sequence.sampling
    logprob = top = trace = None
    if (count := sequence.sampling.logprobs) is not None:
        logprob, top = drawn.logprobs[row], []
        if count:
            top = list(zip(drawn.top_tokens[row], drawn.top_logprobs[row], strict=True))[:count]
    if len(sequence.tokens) == sequence.prompt_length + 1:
        clock = sequence.clock
        local = Trace(clock.started - clock.arrived, clock.computed - clock.started, 0.0)
        trace = sequence.trace or local
    return Token(sequence.id, sequence.tokens[-1], logprob, top, sequence.finish, trace)

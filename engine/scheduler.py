"""Decides which tokens the next step computes, and who holds which pages.

Every read or write of a page, by a step or by a span, goes through one ordered lane on the rank.
So a page can be freed, and given away, as soon as the last job that uses it has been queued.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from ..cache.holding import Holding
from ..cache.pool import Pool
from ..core.messages import Counters
from .sequence import Sequence, Stage
from .step import Seating, Step


@dataclass
class Plan:
    step: Step = field(default_factory=Step)
    sequences: list[Sequence] = field(default_factory=list)  # those of the step, in its order
    changed: list[Sequence] = field(default_factory=list)  # admitted, preempted or given a chunk


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own."""

    def __init__(self, pool: Pool, seats: int, max_batch_tokens: int, stages: int = 1) -> None:
        assert seats <= max_batch_tokens, "every running sequence gets a token in every step"
        self.pool = pool
        self.max_batch_tokens = max_batch_tokens
        self.stages = stages
        self.counters = Counters()
        self.waiting: deque[Sequence] = deque()
        self.seated: list[Sequence] = []  # oldest first
        self._free_seats = list(reversed(range(seats)))
        self._drawing_seats: set[int] = set()  # whose sequence the rank's sampler knows

    def add(self, sequence: Sequence) -> None:
        sequence.holding = Holding(self.pool)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.stage is Stage.WAITING:
            self.waiting.remove(sequence)
        elif sequence.stage is not Stage.ENDED:
            self._unseat(sequence)
        sequence.stage = Stage.ENDED

    def requeue(self, sequence: Sequence) -> None:
        """Drop a seated sequence's cache. It starts again, ahead of those that never ran."""
        self._unseat(sequence)
        sequence.stage = Stage.WAITING
        self.waiting.appendleft(sequence)

    def imported(self, sequence: Sequence) -> None:
        assert sequence.stage is Stage.IMPORTING
        sequence.stage, sequence.scheduled = Stage.RUNNING, sequence.import_length

    def plan(self) -> Plan:
        plan = Plan()
        preemptions = self.counters.preemptions
        ready = self._ready()
        # Each sequence gets one token, so a long prompt stalls no stream. Chunks share the rest.
        spare = self.max_batch_tokens - len(ready)
        stalled = False
        for sequence in ready:
            if not (count := min(sequence.unscheduled, 1 + spare)):
                continue  # preempted just now, by an older one
            if self._make_room(sequence, count, plan):
                self._schedule(sequence, count, plan)
                spare -= count - 1
            else:
                stalled = True
        if not stalled and preemptions == self.counters.preemptions:
            self._admit(spare, plan)
        # Only now: within one step, nobody may write a page that another sequence still reads.
        for sequence in plan.sequences:
            sequence.holding.trim(sequence.scheduled)
        return plan

    def _ready(self) -> list[Sequence]:
        """The sequences that can be in this step, oldest first."""
        ready = [sequence for sequence in self.seated if sequence.unscheduled]
        if self.stages == 1:
            return ready
        # A drawn token reaches the first stage only by way of the scheduler. So that no stage
        # waits for that, the streams go in as many batches as there are stages.
        ready = [sequence for sequence in ready if not sequence.draws_in_flight]
        streams = [sequence for sequence in ready if sequence.unscheduled == 1]
        later = set(streams[-(-len(self.seated) // self.stages) :])
        return [sequence for sequence in ready if sequence not in later]

    def _make_room(self, sequence: Sequence, count: int, plan: Plan) -> bool:
        while not sequence.holding.grow(sequence.scheduled, sequence.scheduled + count):
            victim = self.seated[-1]
            if victim is sequence and len(self.seated) > 1:
                return False  # the older ones will end, or come for its pages
            # A sequence that is alone and short of room holds scattered slabs. Afresh, it fits.
            self.requeue(victim)
            self.counters.preemptions += 1
            plan.changed.append(victim)
            if victim is sequence:
                return False
        return True

    def _admit(self, spare: int, plan: Plan) -> None:
        while self.waiting and self._free_seats:
            sequence = self.waiting[0]
            first = sequence.import_length
            # A preempted sequence waits for its last draws, so that all its tokens are known.
            if sequence.draws_in_flight or not (first or spare) or not self._has_room(sequence):
                return
            self.waiting.popleft()
            self.seated.append(sequence)
            sequence.seat = self._free_seats.pop()
            count = 1 if first else min(len(sequence.tokens), spare)
            grown = sequence.holding.grow(first, first + count)
            assert grown
            if first:
                sequence.stage = Stage.IMPORTING
                plan.changed.append(sequence)
            else:
                sequence.stage = Stage.RUNNING
                self._schedule(sequence, count, plan)
                spare -= count

    def _has_room(self, sequence: Sequence) -> bool:
        """Room for all its known tokens, and for each answer in progress to start a new page."""
        length, growing = len(sequence.tokens), sum(s.sampling is not None for s in self.seated)
        pages = []
        for group in self.pool.groups:
            if sequence.import_length == length - 1:
                own = len(group.blocks(length - 1, length))
            else:
                own = group.most_blocks(length, self.max_batch_tokens)
            pages.append(own if group.in_place else own + growing)
        return self.pool.fits(pages)

    def _schedule(self, sequence: Sequence, count: int, plan: Plan) -> None:
        step, seat, first = plan.step, sequence.seat, sequence.scheduled
        if first < len(sequence.tokens):
            step.ids += sequence.tokens[first : first + count]
        else:
            step.fed.append(len(step.ids))
            step.ids.append(0)
        step.entries += [(g, seat, block, page) for g, block, page in sequence.holding.announce()]
        sequence.scheduled += count
        if first < sequence.prompt_length:
            self.counters.prefill_tokens += min(count, sequence.prompt_length - first)

        if sequence.sampling and sequence.scheduled >= len(sequence.tokens):
            if seat not in self._drawing_seats:
                self._drawing_seats.add(seat)
                tokens, prompt_length = list(sequence.tokens), sequence.prompt_length
                step.seatings.append(Seating(seat, sequence.sampling, tokens, prompt_length))
            step.drawing.append(len(step.seats))
            sequence.draws_in_flight += 1
        else:
            plan.changed.append(sequence)
        step.seats.append(seat)
        step.firsts.append(first)
        step.counts.append(count)
        plan.sequences.append(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        self.seated.remove(sequence)
        self._free_seats.append(sequence.seat)
        self._drawing_seats.discard(sequence.seat)
        sequence.holding.release()
        sequence.scheduled = 0

"""Decides which tokens the next step computes, and who holds which pages.

Every read or write of a page, by a step or by a span, goes through one ordered lane on the rank.
So a page can be freed, and given away, as soon as the last job that uses it has been queued.
"""

from __future__ import annotations

from collections import deque

from ...cache.prefix import Match
from ...cache.request_blocks import Holding
from ...core.messages import Counters
from ..step import Seating
from .batch import Plan
from .prefix_policy import Keeper
from .request import Sequence, Stage
from .speculator import Speculator

_LOOK_AHEAD = 16  # waiting sequences that may be passed over in one step


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own."""

    def __init__(
        self,
        keeper: Keeper,
        seats: int,
        max_batch_tokens: int,
        stages: int = 1,
        speculator: Speculator | None = None,
    ) -> None:
        assert seats <= max_batch_tokens, "every running sequence gets a token in every step"
        self.keeper, self.pool = keeper, keeper.cache.pool
        self.max_batch_tokens = max_batch_tokens
        self.stages, self.speculator = stages, speculator
        self.counters = Counters()
        self.waiting: deque[Sequence] = deque()
        self.seated: list[Sequence] = []  # oldest first
        self._windowed = any(group.geometry.extent for group in self.pool.groups)
        self._free_seats = list(reversed(range(seats)))
        self._drawing_seats: set[int] = set()  # whose sequence the rank's sampler knows

    def add(self, sequence: Sequence) -> None:
        sequence.holding = Holding(self.pool)
        self.keeper.enrol(sequence)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.stage is Stage.WAITING:
            self.waiting.remove(sequence)
        elif sequence.stage is not Stage.ENDED:
            self._unseat(sequence)
        sequence.stage = Stage.ENDED

    def requeue(self, sequence: Sequence) -> None:
        """Take a seated sequence's pages. It starts again, ahead of those that never ran."""
        self._unseat(sequence)
        sequence.stage = Stage.WAITING
        self.waiting.appendleft(sequence)

    def imported(self, sequence: Sequence) -> None:
        assert sequence.stage is Stage.IMPORTING
        sequence.stage, sequence.scheduled = Stage.RUNNING, sequence.import_length
        self.keeper.imported(sequence)

    def count_hit(self, match: Match) -> None:
        if match.on_host:
            self.counters.host_hit_tokens += match.position
        else:
            self.counters.device_hit_tokens += match.position

    def plan(self, allowance: int | None = None) -> Plan:
        """While any answer is streaming, prompts get at most `allowance` tokens in all."""
        ready, preemptions = self._ready(), self.counters.preemptions
        plan = Plan(batch=len(ready))
        # Each sequence gets one token, so a long prompt stalls no stream. Chunks share the rest.
        spare = self.max_batch_tokens - len(ready)
        if allowance is not None and any(len(s.tokens) > s.prompt_length for s in self.seated):
            spare = min(spare, allowance)
        stalled = False
        for sequence in ready:
            if sequence.scheduled < sequence.routine:
                plan.go_on(sequence)
                continue
            count = min(sequence.unscheduled, 1 + spare)  # none, if an older one has preempted it
            if not (count := count and self.keeper.chunk(sequence, count)):
                continue
            if not self._make_room(sequence, count, plan):
                stalled = True
                continue
            drafts, left = [], spare - (count - 1)
            if self.speculator and sequence.seat in self._drawing_seats:
                drafts = self.speculator.drafts(sequence, count, left, plan)
            if drafts is not None:
                self._schedule(sequence, count, drafts, plan)
            spare = left - len(drafts or ())  # the drafter's own step has the same bound
        if not stalled and preemptions == self.counters.preemptions:
            self._admit(spare, plan)
        return plan

    def queued(self, plan: Plan) -> None:
        """Call once the step is in the lanes: within a step, nobody may reuse another's page."""
        for sequence in plan.sequences:
            if sequence.scheduled <= sequence.routine:
                if self._windowed:
                    _trim(sequence)
            elif sequence.guess.base is None:
                self._settle(sequence)

    def verified(self, sequence: Sequence, tried: int, accepted: int) -> None:
        """A trial of drafts is back, and the draws that count have been added to the tokens."""
        assert self.speculator
        self.counters.draft_tokens += tried
        self.counters.accepted_tokens += accepted
        self.speculator.verified(sequence, tried, accepted)
        if sequence.stage is Stage.RUNNING:
            self._settle(sequence)

    def _settle(self, sequence: Sequence) -> None:
        self.keeper.queued(sequence)
        _trim(sequence)
        if sequence.draws_in_flight and not (self.speculator or sequence.reply.constraint):
            mark = sequence.reuse.marks.after(sequence.reuse.passed)
            sequence.routine = min(mark - 1, sequence.holding.covered)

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
            if self.speculator and any(map(self.speculator.give_way, reversed(self.seated))):
                continue
            victim = self.seated[-1]
            if victim is sequence and len(self.seated) > 1:
                return False  # the older ones will end, or come for its pages
            if victim is sequence and sum(self.pool.in_use) > sequence.holding.count:
                return False  # the others are lent to a peer or a file, and will come back
            self.requeue(victim)
            self.counters.preemptions += 1
            plan.changed.append(victim)
            if victim is sequence:
                # Alone and short of room, it holds scattered slabs. In an empty pool, it fits.
                sequence.reuse.enabled = False
                self.keeper.cache.clear()
                return False
        return True

    def _admit(self, spare: int, plan: Plan) -> None:
        passed = 0
        while passed < min(len(self.waiting), _LOOK_AHEAD) and self._free_seats:
            sequence = self.waiting[passed]
            match = self.keeper.match(sequence)
            if not sequence.admissible or self.keeper.should_wait(sequence, match, self.seated):
                passed += 1
                continue
            first = max(match.position, sequence.import_length)
            importing = first > match.position
            count = 0 if importing else min(len(sequence.tokens) - first, spare)
            if not (importing or spare) or not self._has_room(sequence, match, first):
                return
            if not self.keeper.resume(sequence, match, first, first + max(count, importing)):
                if self.seated or not sequence.reuse.enabled:
                    return
                sequence.reuse.enabled = False  # what it would share is too scattered
                continue
            del self.waiting[passed]
            self._seat(sequence, match, importing)
            if count:
                count = self.keeper.chunk(sequence, count)
                self._schedule(sequence, count, [], plan)
                spare -= count
            else:
                plan.changed.append(sequence)

    def _seat(self, sequence: Sequence, match: Match, importing: bool) -> None:
        self.seated.append(sequence)
        sequence.seat = self._free_seats.pop()
        sequence.stage = Stage.IMPORTING if importing else Stage.RUNNING
        sequence.scheduled = 0 if importing else match.position
        if not sequence.reuse.counted:
            sequence.reuse.counted = True
            self.count_hit(match)

    def _has_room(self, sequence: Sequence, match: Match, first: int) -> bool:
        """Room for all its known tokens, and for each answer in progress to start a new page."""
        length, answers = len(sequence.tokens), sum(s.sampling is not None for s in self.seated)
        shared, pages = self.keeper.cache.shared(match), []
        for group in self.pool.groups:
            own = min(
                len(group.blocks(first, length)), group.most_blocks(length, self.max_batch_tokens)
            )
            if group.geometry.reach == "full":
                own -= shared // group.block_size
            pages.append(own if group.in_place else own + answers)
        return self.pool.might_fit(pages)

    def _schedule(self, sequence: Sequence, count: int, drafts: list[int], plan: Plan) -> None:
        step, seat, first = plan.step, sequence.seat, sequence.scheduled
        if first < sequence.prompt_length:
            self.counters.prefill_tokens += min(count, sequence.prompt_length - first)
            sequence.reuse.computed_from = min(sequence.reuse.computed_from, first)
        if sequence.reply.scores is not None and first + 1 < sequence.prompt_length:
            stop = min(first + count + 1, sequence.prompt_length)
            step.scoring.append((len(step.seats), sequence.tokens[first + 1 : stop]))
        plan.add(sequence, first, count)
        sequence.scheduled += count + len(drafts)

        if sequence.sampling and sequence.scheduled >= len(sequence.tokens):
            if seat not in self._drawing_seats:
                self._drawing_seats.add(seat)
                tokens, prompt_length = list(sequence.tokens), sequence.prompt_length
                step.seatings.append(Seating(seat, sequence.sampling, tokens, prompt_length))
            plan.draw(sequence, drafts)
            sequence.draws_in_flight += 1
            sequence.guess.behind = False
        else:
            plan.changed.append(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        self.seated.remove(sequence)
        self._free_seats.append(sequence.seat)
        self._drawing_seats.discard(sequence.seat)
        if self.speculator:
            self.speculator.leave(sequence)
        self.keeper.leave(sequence)
        sequence.holding.release()
        sequence.scheduled = sequence.routine = 0


def _trim(sequence: Sequence) -> None:
    """If a draw turns out to be a stop token, the window before it will be stored."""
    sequence.holding.trim(min(sequence.scheduled, len(sequence.tokens)))

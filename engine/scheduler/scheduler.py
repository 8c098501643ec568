"""Decides which tokens the next step computes, and who holds which pages.

Every read or write of a page, by a step or by a span, goes through one ordered lane on the rank.
So a page can be freed, and given away, as soon as the last job that uses it has been queued.
"""

from __future__ import annotations

from collections import deque

from ...cache.prefix import CacheMatch
from ...cache.request_blocks import RequestBlocks
from ...core.messages import Counters
from ..step import NewRequestData
from .batch import ScheduledBatch
from .prefix_policy import PrefixCachePolicy
from .request import Request, RequestStatus
from .speculator import Speculator

_LOOK_AHEAD = 16  # waiting sequences that may be passed over in one step


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own."""

    def __init__(
        self,
        prefix_policy: PrefixCachePolicy,
        seats: int,
        max_batch_tokens: int,
        stages: int = 1,
        speculator: Speculator | None = None,
    ) -> None:
        assert seats <= max_batch_tokens, "every running sequence gets a token in every step"
        self.prefix_policy, self.pool = prefix_policy, prefix_policy.cache.pool
        self.max_batch_tokens = max_batch_tokens
        self.stages, self.speculator = stages, speculator
        self.counters = Counters()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self._windowed = any(group.spec.extent for group in self.pool.groups)
        self._free_seats = list(reversed(range(seats)))
        self._drawing_seats: set[int] = set()  # whose sequence the rank's sampler knows

    def add(self, sequence: Request) -> None:
        sequence.req_blocks = RequestBlocks(self.pool)
        self.prefix_policy.enrol(sequence)
        self.waiting.append(sequence)

    def remove(self, sequence: Request) -> None:
        if sequence.status is RequestStatus.WAITING:
            self.waiting.remove(sequence)
        elif sequence.status is not RequestStatus.FINISHED:
            self._unseat(sequence)
        sequence.status = RequestStatus.FINISHED

    def requeue(self, sequence: Request) -> None:
        """Take a seated sequence's pages. It starts again, ahead of those that never ran."""
        self._unseat(sequence)
        sequence.status = RequestStatus.WAITING
        self.waiting.appendleft(sequence)

    def imported(self, sequence: Request) -> None:
        assert sequence.status is RequestStatus.IMPORTING
        sequence.status, sequence.num_scheduled = RequestStatus.RUNNING, sequence.import_length
        self.prefix_policy.imported(sequence)

    def count_hit(self, match: CacheMatch) -> None:
        if match.on_host:
            self.counters.host_hit_tokens += match.position
        else:
            self.counters.device_hit_tokens += match.position

    def schedule(self, allowance: int | None = None) -> ScheduledBatch:
        """While any answer is streaming, prompts get at most `allowance` tokens in all."""
        ready, preemptions = self._ready(), self.counters.preemptions
        plan = ScheduledBatch(batch=len(ready))
        # Each sequence gets one token, so a long prompt stalls no stream. Chunks share the rest.
        spare = self.max_batch_tokens - len(ready)
        if allowance is not None and any(len(s.tokens) > s.prompt_length for s in self.running):
            spare = min(spare, allowance)
        stalled = False
        for sequence in ready:
            if sequence.num_scheduled < sequence.routine:
                plan.go_on(sequence)
                continue
            count = min(
                sequence.num_unscheduled, 1 + spare
            )  # none, if an older one has preempted it
            if not (count := count and self.prefix_policy.chunk(sequence, count)):
                continue
            if not self._make_room(sequence, count, plan):
                stalled = True
                continue
            drafts, left = [], spare - (count - 1)
            if self.speculator and sequence.req_slot in self._drawing_seats:
                drafts = self.speculator.drafts(sequence, count, left, plan)
            if drafts is not None:
                self._schedule(sequence, count, drafts, plan)
            spare = left - len(drafts or ())  # the drafter's own step has the same bound
        if not stalled and preemptions == self.counters.preemptions:
            self._admit(spare, plan)
        return plan

    def queued(self, plan: ScheduledBatch) -> None:
        """Call once the step is in the lanes: within a step, nobody may reuse another's page."""
        for sequence in plan.requests:
            if sequence.num_scheduled <= sequence.routine:
                if self._windowed:
                    _trim(sequence)
            elif sequence.spec.base is None:
                self._settle(sequence)

    def verified(self, sequence: Request, tried: int, accepted: int) -> None:
        """A trial of drafts is back, and the draws that count have been added to the tokens."""
        assert self.speculator
        self.counters.draft_tokens += tried
        self.counters.accepted_tokens += accepted
        self.speculator.verified(sequence, tried, accepted)
        if sequence.status is RequestStatus.RUNNING:
            self._settle(sequence)

    def _settle(self, sequence: Request) -> None:
        self.prefix_policy.queued(sequence)
        _trim(sequence)
        if sequence.num_pending_tokens and not (self.speculator or sequence.output.constraint):
            mark = sequence.prefix.save_points.next_after(sequence.prefix.stored_until)
            sequence.routine = min(mark - 1, sequence.req_blocks.allocated_until)

    def _ready(self) -> list[Request]:
        """The sequences that can be in this step, oldest first."""
        ready = [sequence for sequence in self.running if sequence.num_unscheduled]
        if self.stages == 1:
            return ready
        # A drawn token reaches the first stage only by way of the scheduler. So that no stage
        # waits for that, the streams go in as many batches as there are stages.
        ready = [sequence for sequence in ready if not sequence.num_pending_tokens]
        streams = [sequence for sequence in ready if sequence.num_unscheduled == 1]
        later = set(streams[-(-len(self.running) // self.stages) :])
        return [sequence for sequence in ready if sequence not in later]

    def _make_room(self, sequence: Request, count: int, plan: ScheduledBatch) -> bool:
        while not sequence.req_blocks.allocate(
            sequence.num_scheduled, sequence.num_scheduled + count
        ):
            if self.speculator and any(map(self.speculator.give_way, reversed(self.running))):
                continue
            victim = self.running[-1]
            if victim is sequence and len(self.running) > 1:
                return False  # the older ones will end, or come for its pages
            if victim is sequence and sum(self.pool.num_in_use) > sequence.req_blocks.num_pages:
                return False  # the others are lent to a peer or a file, and will come back
            self.requeue(victim)
            self.counters.preemptions += 1
            plan.changed.append(victim)
            if victim is sequence:
                # Alone and short of room, it holds scattered slabs. In an empty pool, it fits.
                sequence.prefix.enabled = False
                self.prefix_policy.cache.clear()
                return False
        return True

    def _admit(self, spare: int, plan: ScheduledBatch) -> None:
        passed = 0
        while passed < min(len(self.waiting), _LOOK_AHEAD) and self._free_seats:
            sequence = self.waiting[passed]
            match = self.prefix_policy.match(sequence)
            if not sequence.admissible or self.prefix_policy.should_wait(
                sequence, match, self.running
            ):
                passed += 1
                continue
            first = max(match.position, sequence.import_length)
            importing = first > match.position
            count = 0 if importing else min(len(sequence.tokens) - first, spare)
            if not (importing or spare) or not self._has_room(sequence, match, first):
                return
            if not self.prefix_policy.resume(sequence, match, first, first + max(count, importing)):
                if self.running or not sequence.prefix.enabled:
                    return
                sequence.prefix.enabled = False  # what it would share is too scattered
                continue
            del self.waiting[passed]
            self._seat(sequence, match, importing)
            if count:
                count = self.prefix_policy.chunk(sequence, count)
                self._schedule(sequence, count, [], plan)
                spare -= count
            else:
                plan.changed.append(sequence)

    def _seat(self, sequence: Request, match: CacheMatch, importing: bool) -> None:
        self.running.append(sequence)
        sequence.req_slot = self._free_seats.pop()
        sequence.status = RequestStatus.IMPORTING if importing else RequestStatus.RUNNING
        sequence.num_scheduled = 0 if importing else match.position
        if not sequence.prefix.counted:
            sequence.prefix.counted = True
            self.count_hit(match)

    def _has_room(self, sequence: Request, match: CacheMatch, first: int) -> bool:
        """Room for all its known tokens, and for each answer in progress to start a new page."""
        length, answers = len(sequence.tokens), sum(s.sampling is not None for s in self.running)
        shared, pages = self.prefix_policy.cache.count_shared_tokens(match), []
        for group in self.pool.groups:
            own = min(
                len(group.blocks(first, length)), group.max_blocks(length, self.max_batch_tokens)
            )
            if group.spec.reach == "full":
                own -= shared // group.block_size
            pages.append(own if group.is_recurrent else own + answers)
        return self.pool.might_fit(pages)

    def _schedule(
        self, sequence: Request, count: int, drafts: list[int], plan: ScheduledBatch
    ) -> None:
        step, seat, first = plan.step, sequence.req_slot, sequence.num_scheduled
        if first < sequence.prompt_length:
            self.counters.prefill_tokens += min(count, sequence.prompt_length - first)
            sequence.prefix.computed_from = min(sequence.prefix.computed_from, first)
        if sequence.output.prompt_logprobs is not None and first + 1 < sequence.prompt_length:
            stop = min(first + count + 1, sequence.prompt_length)
            step.prompt_targets.append((len(step.req_slots), sequence.tokens[first + 1 : stop]))
        plan.add(sequence, first, count)
        sequence.num_scheduled += count + len(drafts)

        if sequence.sampling and sequence.num_scheduled >= len(sequence.tokens):
            if seat not in self._drawing_seats:
                self._drawing_seats.add(seat)
                tokens, prompt_length = list(sequence.tokens), sequence.prompt_length
                step.new_requests.append(
                    NewRequestData(seat, sequence.sampling, tokens, prompt_length)
                )
            plan.draw(sequence, drafts)
            sequence.num_pending_tokens += 1
            sequence.spec.behind = False
        else:
            plan.changed.append(sequence)

    def _unseat(self, sequence: Request) -> None:
        self.running.remove(sequence)
        self._free_seats.append(sequence.req_slot)
        self._drawing_seats.discard(sequence.req_slot)
        if self.speculator:
            self.speculator.leave(sequence)
        self.prefix_policy.leave(sequence)
        sequence.req_blocks.release()
        sequence.num_scheduled = sequence.routine = 0


def _trim(sequence: Request) -> None:
    """If a draw turns out to be a stop token, the window before it will be stored."""
    sequence.req_blocks.trim_windows(min(sequence.num_scheduled, len(sequence.tokens)))

"""Decides which tokens the next step computes, and which request holds which pages.

Every read or write of a page, by a step or by a KV transfer, goes through one ordered queue on the
rank. So a page can be freed, and given away, as soon as the last job that uses it has been queued.
"""

from __future__ import annotations

import enum
from collections import deque

from ...cache.prefix import CacheMatch
from ...cache.request_blocks import RequestBlocks
from ...core.messages import Counters
from ..step import NewRequestData
from .batch import ScheduledBatch
from .fairness import grant_short_prompts
from .images import ImagePolicy
from .prefix_policy import PrefixCachePolicy
from .request import Request, RequestStatus
from .speculator import Speculator

_MAX_SKIPPED = 16  # The number of waiting requests that one step may pass over.


class _Refusal(enum.Enum):
    """Why a waiting request cannot start in this step."""

    NOT_YET = enum.auto()  # It waits for something of its own, so those behind it may go first.
    NO_TOKENS = enum.auto()
    NO_PAGES = enum.auto()


class Scheduler:
    """Schedules first come, first served, but for short prompts (fairness.py).

    When pages run out, the youngest running request is preempted.
    """

    def __init__(
        self,
        prefix_policy: PrefixCachePolicy,
        max_running: int,
        max_batch_tokens: int,
        num_stages: int = 1,
        speculator: Speculator | None = None,
        image_policy: ImagePolicy | None = None,
    ) -> None:
        assert max_running <= max_batch_tokens, "every running request gets a token in every step"
        self.prefix_policy = prefix_policy
        self.pool = prefix_policy.cache.pool
        self.max_batch_tokens = max_batch_tokens
        self.num_stages = num_stages
        self.speculator = speculator
        self.image_policy = image_policy
        self.counters = Counters()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # Oldest first. It includes the importing requests.
        self._has_windows = any(group.spec.extent for group in self.pool.groups)
        self._free_req_slots = list(reversed(range(max_running)))
        self._sampler_req_slots: set[int] = set()  # Their requests are known to the sampler.
        self._num_with_images = 0  # Of the running requests.

    def add(self, request: Request) -> None:
        request.req_blocks = RequestBlocks(self.pool)
        self.prefix_policy.add_request(request)
        match = self.prefix_policy.match(request)
        request.prefix.hit_on_arrival = match.position
        if self.waiting or self.running:
            self.prefix_policy.cache.touch(match, request.prefix.hints.retention_priority)
        self.waiting.append(request)

    def move_to_front(self, request: Request) -> None:
        if request.status is RequestStatus.WAITING:
            self.waiting.remove(request)
            self.waiting.appendleft(request)

    def remove(self, request: Request) -> None:
        if request.status is RequestStatus.WAITING:
            self.waiting.remove(request)
        elif request.status is not RequestStatus.FINISHED:
            self._release(request)
        request.status = RequestStatus.FINISHED

    def requeue(self, request: Request) -> None:
        """Take a running request's pages. It starts again, ahead of those that never ran."""
        self._release(request)
        request.status = RequestStatus.WAITING
        self.waiting.appendleft(request)

    def imported(self, request: Request) -> None:
        """Let a request run, now that its span is verified and queued for its pages."""
        assert request.status is RequestStatus.IMPORTING
        request.status = RequestStatus.RUNNING
        request.num_scheduled = request.import_length
        self.prefix_policy.on_imported(request)

    def count_hit(self, match: CacheMatch) -> None:
        num_host_tokens = self.prefix_policy.cache.count_host_tokens(match)
        self.counters.host_hit_tokens += num_host_tokens
        self.counters.device_hit_tokens += match.position - num_host_tokens

    def schedule(self, prompt_tokens_per_second: float | None = None) -> ScheduledBatch:
        """Plan one step. The argument is the worker's measured speed, for the roles' policies."""
        ready = self._find_ready()
        batch = ScheduledBatch(num_ready=len(ready))
        num_preemptions = self.counters.preemptions
        token_budget = self._count_spare_tokens(len(ready), prompt_tokens_per_second)
        waiting = self.waiting if self._free_req_slots else ()
        grants = grant_short_prompts(ready, waiting, token_budget)
        token_budget -= sum(grants.values())
        out_of_pages = False
        for request in ready:
            if request.num_scheduled < request.fast_until:
                batch.add_decode(request)
                continue
            token_budget += grants.pop(request, 0)
            # This is 0 if an older request has just preempted this one.
            num_tokens = min(request.num_unscheduled, 1 + token_budget)
            if num_tokens:
                num_tokens = self._limit_chunk(request, num_tokens, batch)
            if not num_tokens:
                continue
            if not self._allocate_or_preempt(request, num_tokens, batch):
                out_of_pages = True
                continue
            # A request that sits out for its proposal pays too, which bounds the drafter's step.
            token_budget = max(0, token_budget - (num_tokens - 1))
            drafts: list[int] | None = []
            if self.speculator and request.req_slot in self._sampler_req_slots:
                drafts = self.speculator.choose_drafts(request, num_tokens, token_budget, batch)
            if drafts is not None:
                self._add_to_batch(request, num_tokens, drafts, batch)
                token_budget -= len(drafts)
        if not out_of_pages and num_preemptions == self.counters.preemptions:
            self._admit(token_budget, grants, batch)
        if len(batch.step.token_ids) > len(batch.requests):  # A decode step has no middle.
            for index, request in enumerate(batch.requests):
                if batch.step.num_scheduled[index] > 1:
                    self.prefix_policy.plan_saves(request, batch.step, index)
        if self._num_with_images and self.image_policy:
            self.image_policy.describe_images(batch)
        return batch

    def queued(self, batch: ScheduledBatch) -> None:
        """Store prefixes and trim windows, once the batch's step is in the ranks' queues.

        This cannot happen sooner, since within a step no request may reuse another's page.
        """
        for request in batch.requests:
            if request.spec.base is not None:
                continue  # `verified` does it, once the rejected drafts are known.
            if request.num_scheduled > request.fast_until:
                self._store_prefixes(request)
            if self._has_windows:
                _trim_windows(request)

    def verified(self, request: Request, num_drafts: int, num_accepted: int) -> None:
        """Finish a verify step, whose valid samples have been added to the request's tokens."""
        assert self.speculator
        self.counters.draft_tokens += num_drafts
        self.counters.accepted_tokens += num_accepted
        self.speculator.on_verified(request, num_drafts, num_accepted)
        if request.status is RequestStatus.RUNNING:
            self._store_prefixes(request)
            _trim_windows(request)

    def _store_prefixes(self, request: Request) -> None:
        self.prefix_policy.on_queued(request)
        if request.num_pending_tokens and not (self.speculator or request.sampling.grammar):
            request.fast_until = self._find_fast_path_end(request)

    def _find_fast_path_end(self, request: Request) -> int:
        save_point = request.prefix.save_points.next_after(request.prefix.stored_until)
        return min(save_point - 1, request.req_blocks.allocated_until)

    def _find_ready(self) -> list[Request]:
        """List the requests that can be in this step, oldest first."""
        ready = [request for request in self.running if request.num_unscheduled]
        if self.num_stages == 1:
            return ready
        # A sampled token reaches the first pipeline stage only by way of the scheduler. So that no
        # stage waits for it, the decoding requests go in as many micro-batches as there are stages.
        ready = [request for request in ready if not request.num_pending_tokens]
        decoding = [request for request in ready if request.num_unscheduled == 1]
        micro_batch_size = -(-len(self.running) // self.num_stages)
        deferred = set(decoding[micro_batch_size:])
        return [request for request in ready if request not in deferred]

    def _count_spare_tokens(self, num_ready: int, prompt_tokens_per_second: float | None) -> int:
        """Count the tokens that prompt chunks and drafts share in this step.

        Each ready request gets one token besides, so a long prompt stalls no stream.
        """
        num_spare = self.max_batch_tokens - num_ready
        for request in self.running:
            if len(request.tokens) > request.prompt_length:  # The oldest stream sets the limit.
                limit = request.policy.prompt_budget(prompt_tokens_per_second)
                return num_spare if limit is None else min(num_spare, limit)
        return num_spare

    def _limit_chunk(self, request: Request, num_tokens: int, batch: ScheduledBatch) -> int:
        start = request.num_scheduled
        num_tokens = request.policy.limit_chunk(start, num_tokens)
        num_tokens = self.prefix_policy.limit_chunk(request, num_tokens)
        if request.images and self.image_policy:
            return self.image_policy.fit_chunk(request, start, num_tokens, batch)
        return num_tokens

    def _allocate_or_preempt(
        self, request: Request, num_tokens: int, batch: ScheduledBatch
    ) -> bool:
        """Allocate the pages for a request's next tokens, preempting younger requests if needed."""
        start = request.num_scheduled
        while not request.req_blocks.allocate(start, start + num_tokens):
            if self.speculator and any(map(self.speculator.free_backup, reversed(self.running))):
                continue
            victim = self.running[-1]
            if victim is request and len(self.running) > 1:
                return False  # The older requests will finish, or preempt this one.
            if victim is request and sum(self.pool.num_in_use) > request.req_blocks.num_pages:
                return False  # An export or a snapshot pins the other pages, and will free them.
            self.requeue(victim)
            self.counters.preemptions += 1
            batch.progressed.append(victim)
            if victim is request:
                # The request is alone, so its pages must lie scattered over too many slabs. It is
                # sure to fit in an empty pool.
                request.prefix.enabled = False
                self.prefix_policy.cache.clear()
                return False
        return True

    def _admit(self, token_budget: int, grants: dict[Request, int], batch: ScheduledBatch) -> None:
        """Start waiting requests in order, and then the short ones that have `grants`."""
        num_skipped = 0
        blocked = None  # The oldest request that lacks pages.
        while num_skipped < min(len(self.waiting), _MAX_SKIPPED) and self._free_req_slots:
            request = self.waiting[num_skipped]
            token_budget += grants.pop(request, 0)
            result = self._try_to_start(request, token_budget, batch)
            if result is _Refusal.NOT_YET:
                num_skipped += 1
            elif isinstance(result, _Refusal):
                blocked = request if result is _Refusal.NO_PAGES else None
                break
            else:
                token_budget = max(0, token_budget - result)
        for request, num_granted in grants.items():
            if not self._free_req_slots or (blocked and not _may_pass(request, blocked)):
                return
            result = self._try_to_start(request, token_budget + num_granted, batch)
            if isinstance(result, _Refusal):
                continue
            token_budget = max(0, token_budget + num_granted - result)
            if blocked:
                blocked.num_passed_by += len(request.tokens) - request.prefix.hit_on_arrival

    def _try_to_start(
        self, request: Request, token_budget: int, batch: ScheduledBatch
    ) -> int | _Refusal:
        """Start a waiting request if it can run, and return how many tokens it takes."""
        match = self.prefix_policy.match(request)
        admitted = request.policy.admits(request)
        if not admitted or self.prefix_policy.should_wait(request, match, self.running):
            return _Refusal.NOT_YET
        start = max(match.position, request.import_length)
        image_policy = self.image_policy if request.images else None
        if image_policy and not image_policy.admits(request, start):
            return _Refusal.NOT_YET
        if not self._has_room(request, match, start):
            return _Refusal.NO_PAGES
        importing = start > match.position
        num_tokens = 0 if importing else min(len(request.tokens) - start, token_budget)
        if image_policy and num_tokens:
            num_tokens = image_policy.fit_chunk(request, start, num_tokens, batch)
            if not num_tokens:
                return _Refusal.NO_TOKENS
        if not (importing or token_budget):
            return _Refusal.NO_TOKENS
        # An import also takes the page of the token that follows it.
        stop = start + (1 if importing else num_tokens)
        if not self.prefix_policy.resume(request, match, start, stop):
            if self.running or not request.prefix.enabled:
                return _Refusal.NO_PAGES
            request.prefix.enabled = False  # The cached pages are too scattered to share.
            return self._try_to_start(request, token_budget, batch)
        self.waiting.remove(request)
        self._start(request, match, importing)
        if num_tokens:
            num_tokens = self._limit_chunk(request, num_tokens, batch)
        if not num_tokens:
            batch.progressed.append(request)
            return 0
        self._add_to_batch(request, num_tokens, [], batch)
        return num_tokens

    def _start(self, request: Request, match: CacheMatch, importing: bool) -> None:
        self.running.append(request)
        self._num_with_images += bool(request.images)
        request.req_slot = self._free_req_slots.pop()
        request.status = RequestStatus.IMPORTING if importing else RequestStatus.RUNNING
        request.num_scheduled = 0 if importing else match.position
        if not request.prefix.hit_counted:
            request.prefix.hit_counted = True
            self.count_hit(match)

    def _has_room(self, request: Request, match: CacheMatch, start: int) -> bool:
        """Check for room for all of a request's tokens, beside what the running ones reserve."""
        length = len(request.tokens)
        num_reserved = sum(other.policy.reserved_blocks for other in self.running)
        # The pages of a running prompt's later chunks are not allocated yet.
        num_promised_tokens = sum(max(0, other.num_unscheduled - 1) for other in self.running)
        num_shared_tokens = self.prefix_policy.cache.count_shared_tokens(match)
        max_step_tokens = self.max_batch_tokens
        if request.images and self.image_policy:
            max_step_tokens += self.image_policy.spec.max_overrun
        needed = []
        for group in self.pool.groups:
            max_blocks = group.max_blocks(length, max_step_tokens)
            num_pages = min(len(group.blocks(start, length)), max_blocks)
            if group.spec.reach == "full":
                num_pages -= num_shared_tokens // group.block_size
                num_pages += num_promised_tokens // group.block_size
            if not group.is_recurrent:
                num_pages += num_reserved
            needed.append(num_pages)
        return self.pool.might_fit(needed)

    def _add_to_batch(
        self, request: Request, num_tokens: int, drafts: list[int], batch: ScheduledBatch
    ) -> None:
        start = request.num_scheduled
        if start < request.prompt_length:
            self.counters.prefill_tokens += min(num_tokens, request.prompt_length - start)
            request.prefix.computed_from = min(request.prefix.computed_from, start)
            stop = min(start + num_tokens + 1, request.prompt_length)
            if request.output.prompt_logprobs is not None and start + 1 < stop:
                targets = request.tokens[start + 1 : stop]
                batch.step.prompt_targets.append((len(batch.requests), targets))
        batch.add(request, num_tokens)
        request.num_scheduled += num_tokens + len(drafts)

        if not request.policy.samples or request.num_scheduled < len(request.tokens):
            batch.progressed.append(request)
            return
        if request.req_slot not in self._sampler_req_slots:
            self._sampler_req_slots.add(request.req_slot)
            new_request = NewRequestData(
                req_slot=request.req_slot,
                sampling=request.sampling,
                tokens=list(request.tokens),
                prompt_length=request.prompt_length,
            )
            batch.step.new_requests.append(new_request)
        batch.add_sampling(request, drafts)
        request.num_pending_tokens += 1
        request.spec.needs_recompute = False

    def _release(self, request: Request) -> None:
        """Take back a running request's slot and pages."""
        self.running.remove(request)
        self._num_with_images -= bool(request.images)
        self._free_req_slots.append(request.req_slot)
        self._sampler_req_slots.discard(request.req_slot)
        if self.speculator:
            self.speculator.on_release(request)
        self.prefix_policy.on_release(request)
        request.req_blocks.release()
        request.num_scheduled = 0
        request.fast_until = 0
        request.steps.clear()


def _may_pass(request: Request, blocked: Request) -> bool:
    """Return whether a short request may take pages that an older one is waiting for.

    The older one is passed by at most its own length, and never if its answer has begun.
    """
    if len(blocked.tokens) > blocked.prompt_length:
        return False
    length = len(request.tokens) - request.prefix.hit_on_arrival
    return blocked.num_passed_by + length <= len(blocked.tokens)


def _trim_windows(request: Request) -> None:
    """Keep the window before a pending token: it is stored if that turns out to be a stop token."""
    request.req_blocks.trim_windows(min(request.num_scheduled, len(request.tokens)))

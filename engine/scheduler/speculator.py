"""Speculative decoding: verify and rewind, the same for every layer kind and every proposer.

A verify step computes a request's last token and some drafts, and samples after each. The noise
depends only on the position, so each sample is the very one that plain decoding would give,
provided that the drafts before it were sampled too. Those samples are kept, and `num_scheduled`
goes back to the last position at which every group can resume:

- Attention and window rows are simply overwritten. No window is trimmed during a verify step.
- Recurrent state goes back to a copy from before the step. The accepted tokens are then computed
  again at the head of the request's next step, which samples as usual.
"""

from __future__ import annotations

import itertools

from ...cache.request_blocks import RequestBlocks
from ..step import MAX_DRAFTS_PER_STEP
from .batch import ScheduledBatch
from .prefix_policy import PrefixCachePolicy
from .proposers import BlockProposer, Proposer
from .request import Request, RequestStatus

# The acceptance rate that a new request starts from, and how many drafts that guess counts for.
_PRIOR_RATE = 0.7
_PRIOR_WEIGHT = 2.0
# What is left of the earlier counts after a verify step, and after a step without drafts.
_DECAY = 0.85
_IDLE_DECAY = 0.97
# The extra cost of a draft for a recurrent model, where a rejection means computing tokens again.
_RECOMPUTE_COST = 0.1


class Speculator:
    """Chooses each request's drafts, and rewinds it past the rejected ones.

    `free_tokens` is the size of a step that takes twice as long as reading the weights alone.
    """

    def __init__(
        self,
        proposer: Proposer,
        prefix_policy: PrefixCachePolicy,
        max_drafts: int,
        free_tokens: float,
        drafter_has_state: bool = False,
    ) -> None:
        self.proposer = proposer
        self.max_drafts = max_drafts
        self._prefix_policy = prefix_policy
        self._free_tokens = free_tokens
        self._drafter_has_state = drafter_has_state

    def choose_drafts(
        self, request: Request, num_tokens: int, token_budget: int, batch: ScheduledBatch
    ) -> list[int] | None:
        """Return the drafts to verify after a request's next `num_tokens` tokens.

        None means that the request must sit out this step, until its drafts can be proposed.
        """
        proposed = request.spec.proposed
        request.spec.proposed = None
        token_budget = min(token_budget, MAX_DRAFTS_PER_STEP - sum(batch.step.num_drafts))
        room = self._count_possible_drafts(request, num_tokens, token_budget)
        if room <= 0:
            return []
        if proposed is None:
            num_drafts = min(room, self.count_useful_drafts(request, batch.num_ready))
            if not num_drafts:
                return []
            if request.num_pending_tokens:
                return None  # The drafts must follow the pending token.
            request.spec.masks = None
            if isinstance(self.proposer, BlockProposer):
                is_scheduled = self._schedule_block(self.proposer, request, num_drafts, batch)
                return None if is_scheduled else []
            if not self._allocate(request, num_tokens + num_drafts):
                return []
            proposed = self.proposer.propose(request, num_drafts)
            if proposed is None:
                self._schedule_proposal(request, num_tokens, num_drafts, batch)
                return None
        stop_token_ids = request.sampling.stop_token_ids
        drafts = list(itertools.takewhile(lambda t: t not in stop_token_ids, proposed[:room]))
        if drafts and request.output.constraint and request.spec.masks is None:
            request.spec.proposed = drafts
            batch.unchecked_drafts.append(request)
            return None
        if drafts:
            self._begin(request, back_up=True)
        return drafts

    def count_useful_drafts(self, request: Request, batch_size: int) -> int:
        """Count the drafts that are expected to save more time than they cost.

        Draft `i` saves one step with probability `rate ** i`, and always costs its share of a step.
        """
        spec = request.spec
        spec.grade = self.proposer.grade(request)
        if not spec.grade:
            return 0
        accepted, rejected = spec.acceptance.get(spec.grade, (0, 0))
        rate = (accepted + _PRIOR_RATE * _PRIOR_WEIGHT) / (accepted + rejected + _PRIOR_WEIGHT)
        cost = batch_size / (batch_size + self._free_tokens) + self.proposer.cost
        if self._prefix_policy.recurrent:
            cost += _RECOMPUTE_COST
        num_drafts = sum(rate**i > cost for i in range(1, self.max_drafts + 1))
        if not num_drafts:
            # Forget slowly, so that speculation is tried again before long.
            spec.acceptance[spec.grade] = (accepted * _IDLE_DECAY, rejected * _IDLE_DECAY)
        return num_drafts

    def on_proposed(self, request: Request, drafts: list[int]) -> None:
        """Keep the drafts that the ranks' drafter gave, for the request's next step."""
        if request.spec.base is not None:
            self._rewind(request, restore_state=self._drafter_has_state)
            request.spec.proposed = drafts

    def on_verified(self, request: Request, num_drafts: int, num_accepted: int) -> None:
        """Rewind a request past its rejected drafts. Its valid samples are already in `tokens`."""
        spec = request.spec
        accepted, rejected = spec.acceptance.get(spec.grade, (0, 0))
        num_rejections = int(num_accepted < num_drafts)
        spec.acceptance[spec.grade] = (
            accepted * _DECAY + num_accepted,
            rejected * _DECAY + num_rejections,
        )
        if spec.base is None:
            return  # The request was preempted meanwhile.
        num_valid = len(request.tokens) - 1
        spec.needs_recompute = self._prefix_policy.recurrent and request.num_scheduled != num_valid
        if spec.needs_recompute:
            self._rewind(request, restore_state=True)
        else:
            request.num_scheduled = num_valid
            spec.base = None

    def free_backup(self, request: Request) -> bool:
        """Free a request's copy of recurrent state, if it has one that no step in flight needs."""
        spec = request.spec
        if not (spec.backup and spec.backup.num_pages) or spec.base is not None:
            return False
        spec.backup.release()
        spec.backup_position = None
        spec.proposed = None
        return True

    def on_release(self, request: Request) -> None:
        """Rewind a request that is about to give up its pages, so that no draft gets cached."""
        spec = request.spec
        if spec.base is not None:
            self._rewind(request, restore_state=spec.backup_position == spec.base)
        if spec.backup:
            spec.backup.release()
        spec.backup = None
        spec.backup_position = None
        spec.proposed = None
        spec.needs_recompute = False

    def _count_possible_drafts(self, request: Request, num_tokens: int, token_budget: int) -> int:
        num_generated = len(request.tokens) - request.prompt_length
        reaches_end = num_tokens == request.num_unscheduled
        decoding = reaches_end and (num_tokens == 1 or request.spec.needs_recompute)
        if not (decoding and num_generated):
            return 0
        # Each rejection lengthens what is computed again, until a step without drafts ends that.
        if num_tokens > self.max_drafts + 2:
            return 0
        if request.output.on_close or request.status is not RequestStatus.RUNNING:
            return 0
        num_remaining = request.sampling.max_tokens - num_generated - request.num_pending_tokens
        num_drafts = min(token_budget, self.max_drafts, num_remaining - 1)
        return self._prefix_policy.limit_verify(request, num_tokens + num_drafts) - num_tokens

    def _allocate(self, request: Request, num_tokens: int) -> bool:
        """Allocate the backup and the drafts' pages. No request is preempted for a draft."""
        request.spec.backup = request.spec.backup or RequestBlocks(request.req_blocks.pool)
        if not request.spec.backup.allocate_state():
            return False
        start = request.num_scheduled
        return request.req_blocks.allocate(start, start + num_tokens)

    def _schedule_proposal(
        self, request: Request, num_tokens: int, num_drafts: int, batch: ScheduledBatch
    ) -> None:
        batch.proposal = batch.proposal or ScheduledBatch()
        self._begin(request, back_up=self._drafter_has_state)
        batch.proposal.add(request, num_tokens)
        batch.proposal.step.num_proposals.append(num_drafts)

    def _schedule_block(
        self, proposer: BlockProposer, request: Request, num_drafts: int, batch: ScheduledBatch
    ) -> bool:
        """Add a request's block to the drafter's step, unless that is full or pages are lacking.

        The drafter needs none of the tokens that a recurrent model must compute again, since the
        verify step that accepted them has cached its rows for them.
        """
        proposal = batch.proposal or ScheduledBatch()
        block = proposer.build_block(request)
        num_drafts = min(num_drafts, MAX_DRAFTS_PER_STEP - sum(proposal.step.num_proposals))
        if not num_drafts or len(proposal.step.token_ids) + len(block) > proposer.max_step_tokens:
            return False
        if not self._allocate(request, request.num_unscheduled - 1 + len(block)):
            return False
        batch.proposal = proposal
        self._begin(request, back_up=False)
        proposal.add_block(request, block)
        proposal.step.num_proposals.append(num_drafts)
        return True

    def _begin(self, request: Request, back_up: bool) -> None:
        spec = request.spec
        spec.base = request.num_scheduled
        if back_up and spec.backup_position != spec.base:
            assert spec.backup
            self._prefix_policy.cache.copy_state(request.req_blocks, spec.backup)
            spec.backup_position = spec.base

    def _rewind(self, request: Request, restore_state: bool) -> None:
        spec = request.spec
        assert spec.backup and spec.base is not None
        if restore_state:
            self._prefix_policy.cache.copy_state(spec.backup, request.req_blocks)
        request.num_scheduled = spec.base
        spec.base = None

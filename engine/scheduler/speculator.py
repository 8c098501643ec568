"""Verify and rewind, the same for every layer kind and every proposer.

A step computes a sequence's last token and some drafts, and draws after each. Noise depends only
on the position, so each draw is the very one that plain decoding would make, provided that the
drafts before it were drawn too. Those draws are kept, and `scheduled` goes back to the last
position at which every group can resume:

- Rows of attention and of windows are simply overwritten. No window is trimmed during a trial.
- Recurrent state goes back to a copy from before the step. The accepted tokens are then computed
  again at the head of the sequence's next step, which draws as usual.
"""

from __future__ import annotations

import contextlib
import itertools

from ...cache.request_blocks import RequestBlocks
from ...core.grammar import GrammarError
from ..step import MAX_DRAFTS_PER_STEP
from .batch import ScheduledBatch
from .prefix_policy import PrefixCachePolicy
from .proposers import Proposer
from .request import Request, RequestStatus

_PRIOR, _PRIOR_WEIGHT = 0.7, 2.0
_MEMORY, _IDLE_MEMORY = 0.85, 0.97  # what is left of old evidence after a trial, and after none
_REPLAY_COST = 0.1  # of a draft, where a rejection means computing tokens again


class Speculator:
    """A step of `free_tokens` tokens takes twice as long as the reading of the weights alone."""

    def __init__(
        self,
        proposer: Proposer,
        prefix_policy: PrefixCachePolicy,
        tokens: int,
        free_tokens: float,
        drafter_has_state: bool = False,
    ) -> None:
        self._proposer, self._keeper, self._tokens = proposer, prefix_policy, tokens
        self._free_tokens, self._drafter_has_state = free_tokens, drafter_has_state

    def drafts(
        self, sequence: Request, count: int, spare: int, plan: ScheduledBatch
    ) -> list[int] | None:
        """What to try after a sequence's next `count` tokens. None: leave it out of this step."""
        guess, batch = sequence.spec, plan.batch
        proposed, guess.proposed = guess.proposed, None
        room = self._room(
            sequence, count, min(spare, MAX_DRAFTS_PER_STEP - sum(plan.step.num_drafts))
        )
        if room <= 0:
            return []
        if proposed is None:
            if not (wanted := min(room, self._worth_trying(sequence, batch))):
                return []
            if sequence.num_pending_tokens:
                return None  # drafts must follow the token that is on its way
            if not self._reserve(sequence, count + wanted):
                return []
            if (proposed := self._proposer.propose(sequence, wanted)) is None:
                self._ask_ranks(sequence, count, wanted, plan)
                return None
        drafts = self._admissible(sequence, proposed[:room])
        if drafts:
            self._begin(sequence, saves=True)
        return drafts

    def proposed(self, sequence: Request, tokens: list[int]) -> None:
        """The ranks' drafter has answered."""
        if sequence.spec.base is not None:
            self._rewind(sequence, restores=self._drafter_has_state)
            sequence.spec.proposed = tokens

    def verified(self, sequence: Request, tried: int, accepted: int) -> None:
        """The draws that count have been added to the sequence's tokens."""
        guess = sequence.spec
        hits, misses = guess.evidence.get(guess.grade, (0, 0))
        guess.evidence[guess.grade] = (
            hits * _MEMORY + accepted,
            misses * _MEMORY + (accepted < tried),
        )
        if guess.base is None:
            return  # it was preempted meanwhile
        valid = len(sequence.tokens) - 1
        guess.behind = self._keeper.recurrent and sequence.num_scheduled != valid
        if guess.behind:
            self._rewind(sequence, restores=True)
        else:
            sequence.num_scheduled, guess.base = valid, None

    def give_way(self, sequence: Request) -> bool:
        """Free its copy of recurrent state, if it has one that no trial needs now."""
        guess = sequence.spec
        if not (guess.backup and guess.backup.num_pages) or guess.base is not None:
            return False
        guess.backup.release()
        guess.saved_at = guess.proposed = None
        return True

    def leave(self, sequence: Request) -> None:
        """It is about to give up its pages. What it leaves behind has no draft in it."""
        guess = sequence.spec
        if guess.base is not None:
            self._rewind(sequence, restores=guess.saved_at == guess.base)
        if guess.backup:
            guess.backup.release()
        guess.backup, guess.saved_at, guess.proposed, guess.behind = None, None, None, False

    def _room(self, sequence: Request, count: int, spare: int) -> int:
        """The most drafts that it could try."""
        sampling, drawn = sequence.sampling, len(sequence.tokens) - sequence.prompt_length
        streaming = count == sequence.num_unscheduled and (count == 1 or sequence.spec.behind)
        # Each rejection lengthens what is computed again, until a step without drafts ends that.
        if not (sampling and streaming and drawn) or count > self._tokens + 2:
            return 0
        if sequence.output.on_close or sequence.status is not RequestStatus.RUNNING:
            return 0
        most = min(
            spare, self._tokens, sampling.max_tokens - drawn - sequence.num_pending_tokens - 1
        )
        return self._keeper.chunk(sequence, count + most) - count

    def _worth_trying(self, sequence: Request, batch: int) -> int:
        """Draft `i` saves a step's time with chance `rate ** i`, and costs its share for sure."""
        guess = sequence.spec
        guess.grade = self._proposer.grade(sequence)
        if not guess.grade:
            return 0
        hits, misses = guess.evidence.get(guess.grade, (0, 0))
        rate = (hits + _PRIOR * _PRIOR_WEIGHT) / (hits + misses + _PRIOR_WEIGHT)
        cost = batch / (batch + self._free_tokens) + self._proposer.cost
        cost += _REPLAY_COST * self._keeper.recurrent
        count = sum(rate**place > cost for place in range(1, self._tokens + 1))
        if not count:  # so that it is tried again before long
            guess.evidence[guess.grade] = hits * _IDLE_MEMORY, misses * _IDLE_MEMORY
        return count

    def _reserve(self, sequence: Request, count: int) -> bool:
        """Nobody is preempted for a draft."""
        guess, pool = sequence.spec, sequence.req_blocks.pool
        guess.backup = guess.backup or RequestBlocks(pool)
        return guess.backup.allocate_blocks(
            [range(group.is_recurrent) for group in pool.groups]
        ) and sequence.req_blocks.allocate(sequence.num_scheduled, sequence.num_scheduled + count)

    def _ask_ranks(self, sequence: Request, count: int, wanted: int, plan: ScheduledBatch) -> None:
        plan.proposal = plan.proposal or ScheduledBatch()
        self._begin(sequence, saves=self._drafter_has_state)
        plan.proposal.add(sequence, sequence.num_scheduled, count)
        plan.proposal.step.num_proposals.append(wanted)

    def _admissible(self, sequence: Request, proposed: list[int]) -> list[int]:
        """Up to the first that could not be followed. It notes the mask after each."""
        assert sequence.sampling
        stops, mask = sequence.sampling.stop_token_ids, sequence.output.mask
        drafts, masks = list(itertools.takewhile(lambda token: token not in stops, proposed)), []
        if not (sequence.output.constraint and mask):
            return drafts
        constraint, sequence.spec.masks = sequence.output.constraint.fork(), masks
        with contextlib.suppress(GrammarError):
            for token in drafts:
                if not mask[token >> 3] >> (token & 7) & 1:
                    break
                constraint.accept(token)
                masks.append(mask := constraint.allowed_mask())
        return drafts[: len(masks)]

    def _begin(self, sequence: Request, saves: bool) -> None:
        guess = sequence.spec
        guess.base = sequence.num_scheduled
        if saves and guess.saved_at != guess.base:
            assert guess.backup
            self._keeper.cache.copy_state(sequence.req_blocks, guess.backup)
            guess.saved_at = guess.base

    def _rewind(self, sequence: Request, restores: bool) -> None:
        guess = sequence.spec
        assert guess.backup and guess.base is not None
        if restores:
            self._keeper.cache.copy_state(guess.backup, sequence.req_blocks)
        sequence.num_scheduled, guess.base = guess.base, None

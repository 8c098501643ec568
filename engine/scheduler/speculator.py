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

from ...cache.request_blocks import Holding
from ...core.grammar import GrammarError
from ..step import MOST_DRAFTS
from .batch import Plan
from .prefix_policy import Keeper
from .proposers import Proposer
from .request import Sequence, Stage

_PRIOR, _PRIOR_WEIGHT = 0.7, 2.0
_MEMORY, _IDLE_MEMORY = 0.85, 0.97  # what is left of old evidence after a trial, and after none
_REPLAY_COST = 0.1  # of a draft, where a rejection means computing tokens again


class Speculator:
    """A step of `free_tokens` tokens takes twice as long as the reading of the weights alone."""

    def __init__(
        self,
        proposer: Proposer,
        keeper: Keeper,
        tokens: int,
        free_tokens: float,
        drafter_has_state: bool = False,
    ) -> None:
        self._proposer, self._keeper, self._tokens = proposer, keeper, tokens
        self._free_tokens, self._drafter_has_state = free_tokens, drafter_has_state

    def drafts(self, sequence: Sequence, count: int, spare: int, plan: Plan) -> list[int] | None:
        """What to try after a sequence's next `count` tokens. None: leave it out of this step."""
        guess, batch = sequence.guess, plan.batch
        proposed, guess.proposed = guess.proposed, None
        room = self._room(sequence, count, min(spare, MOST_DRAFTS - sum(plan.step.drafts)))
        if room <= 0:
            return []
        if proposed is None:
            if not (wanted := min(room, self._worth_trying(sequence, batch))):
                return []
            if sequence.draws_in_flight:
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

    def proposed(self, sequence: Sequence, tokens: list[int]) -> None:
        """The ranks' drafter has answered."""
        if sequence.guess.base is not None:
            self._rewind(sequence, restores=self._drafter_has_state)
            sequence.guess.proposed = tokens

    def verified(self, sequence: Sequence, tried: int, accepted: int) -> None:
        """The draws that count have been added to the sequence's tokens."""
        guess = sequence.guess
        hits, misses = guess.evidence.get(guess.grade, (0, 0))
        guess.evidence[guess.grade] = (
            hits * _MEMORY + accepted,
            misses * _MEMORY + (accepted < tried),
        )
        if guess.base is None:
            return  # it was preempted meanwhile
        valid = len(sequence.tokens) - 1
        guess.behind = self._keeper.recurrent and sequence.scheduled != valid
        if guess.behind:
            self._rewind(sequence, restores=True)
        else:
            sequence.scheduled, guess.base = valid, None

    def give_way(self, sequence: Sequence) -> bool:
        """Free its copy of recurrent state, if it has one that no trial needs now."""
        guess = sequence.guess
        if not (guess.backup and guess.backup.count) or guess.base is not None:
            return False
        guess.backup.release()
        guess.saved_at = guess.proposed = None
        return True

    def leave(self, sequence: Sequence) -> None:
        """It is about to give up its pages. What it leaves behind has no draft in it."""
        guess = sequence.guess
        if guess.base is not None:
            self._rewind(sequence, restores=guess.saved_at == guess.base)
        if guess.backup:
            guess.backup.release()
        guess.backup, guess.saved_at, guess.proposed, guess.behind = None, None, None, False

    def _room(self, sequence: Sequence, count: int, spare: int) -> int:
        """The most drafts that it could try."""
        sampling, drawn = sequence.sampling, len(sequence.tokens) - sequence.prompt_length
        streaming = count == sequence.unscheduled and (count == 1 or sequence.guess.behind)
        # Each rejection lengthens what is computed again, until a step without drafts ends that.
        if not (sampling and streaming and drawn) or count > self._tokens + 2:
            return 0
        if sequence.reply.on_pause or sequence.stage is not Stage.RUNNING:
            return 0
        most = min(spare, self._tokens, sampling.max_tokens - drawn - sequence.draws_in_flight - 1)
        return self._keeper.chunk(sequence, count + most) - count

    def _worth_trying(self, sequence: Sequence, batch: int) -> int:
        """Draft `i` saves a step's time with chance `rate ** i`, and costs its share for sure."""
        guess = sequence.guess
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

    def _reserve(self, sequence: Sequence, count: int) -> bool:
        """Nobody is preempted for a draft."""
        guess, pool = sequence.guess, sequence.holding.pool
        guess.backup = guess.backup or Holding(pool)
        return guess.backup.take(
            [range(group.in_place) for group in pool.groups]
        ) and sequence.holding.grow(sequence.scheduled, sequence.scheduled + count)

    def _ask_ranks(self, sequence: Sequence, count: int, wanted: int, plan: Plan) -> None:
        plan.proposal = plan.proposal or Plan()
        self._begin(sequence, saves=self._drafter_has_state)
        plan.proposal.add(sequence, sequence.scheduled, count)
        plan.proposal.step.proposing.append(wanted)

    def _admissible(self, sequence: Sequence, proposed: list[int]) -> list[int]:
        """Up to the first that could not be followed. It notes the mask after each."""
        assert sequence.sampling
        stops, mask = sequence.sampling.stop_token_ids, sequence.reply.mask
        drafts, masks = list(itertools.takewhile(lambda token: token not in stops, proposed)), []
        if not (sequence.reply.constraint and mask):
            return drafts
        constraint, sequence.guess.masks = sequence.reply.constraint.fork(), masks
        with contextlib.suppress(GrammarError):
            for token in drafts:
                if not mask[token >> 3] >> (token & 7) & 1:
                    break
                constraint.accept(token)
                masks.append(mask := constraint.allowed())
        return drafts[: len(masks)]

    def _begin(self, sequence: Sequence, saves: bool) -> None:
        guess = sequence.guess
        guess.base = sequence.scheduled
        if saves and guess.saved_at != guess.base:
            assert guess.backup
            self._keeper.cache.copy_state(sequence.holding, guess.backup)
            guess.saved_at = guess.base

    def _rewind(self, sequence: Sequence, restores: bool) -> None:
        guess = sequence.guess
        assert guess.backup and guess.base is not None
        if restores:
            self._keeper.cache.copy_state(guess.backup, sequence.holding)
        sequence.scheduled, guess.base = guess.base, None

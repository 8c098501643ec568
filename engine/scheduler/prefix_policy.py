"""When a sequence looks into the prefix cache, and when it leaves something there."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from ...cache.keys import TokenChain
from ...cache.prefix import Claim, Match, PrefixCache
from ...cache.save_points import Marks
from .request import Sequence, Stage

_WORTH_WAITING = 64  # tokens that a neighbour is about to compute


class Keeper:
    def __init__(self, cache: PrefixCache, identity: str = "", interval: int = 0) -> None:
        self.cache, self.identity = cache, identity
        self._interval = interval if cache.checkpointed else 0
        # Recurrent state can be kept only where a step ends. A window can be kept anywhere.
        self.recurrent = any(group.in_place for group in cache.pool.groups)

    def enrol(self, sequence: Sequence) -> None:
        reuse = sequence.reuse
        chain = TokenChain(self.identity, reuse.salt, sequence.tokens)
        reuse.claim = Claim(chain, sequence.holding, reuse.hints.worth)
        # One that draws nothing stands for a prompt of one more token.
        length = sequence.prompt_length + (sequence.sampling is None)
        reuse.marks = Marks.of_prompt(length, self.cache.unit, self._interval)
        self._fork(sequence, reuse.hints.fork)

    def match(self, sequence: Sequence) -> Match:
        """A cache has no logits, so a token that is to be scored, or drawn after, is computed."""
        if not sequence.reuse.enabled or sequence.reply.scores is not None:
            return Match()
        limit = len(sequence.tokens) - (sequence.sampling is not None)
        return self.cache.match(sequence.reuse.claim.chain, limit)

    def should_wait(self, sequence: Sequence, match: Match, seated: Iterable[Sequence]) -> bool:
        """Whether another sequence is about to store much more of this one's prompt."""
        if not sequence.reuse.enabled or sequence.reply.scores is not None:
            return False
        chain, limit = sequence.reuse.claim.chain, len(sequence.tokens) - bool(sequence.sampling)
        least = match.position + _WORTH_WAITING
        for other in seated:
            if other.reuse.passed >= other.prompt_length - 1 or not other.reuse.enabled:
                continue
            ours, theirs = chain.keys, other.reuse.claim.chain.keys
            depths = range(1, min(limit, other.prompt_length - 1) // chain.unit + 1)
            common = bisect.bisect(depths, False, key=lambda i: ours[i] != theirs[i]) * chain.unit
            if common < least or common <= other.reuse.passed:
                continue
            if other.stage is Stage.RUNNING:
                if not self.recurrent or other.scheduled <= common:
                    self._fork(other, common)
                    return True
            elif least <= (end := other.import_length) <= limit and (
                chain.key(end) == other.reuse.claim.chain.key(end)
            ):
                return True
        return False

    def resume(self, sequence: Sequence, match: Match, start: int, stop: int) -> bool:
        """As `PrefixCache.resume`."""
        reuse = sequence.reuse
        if not self.cache.resume(reuse.claim, match, start, stop):
            return False
        reuse.passed, reuse.lacks = match.position, (min(match.reach, start), match.position)
        self._fork(sequence, match.reach)  # an earlier prompt came this far, and left no state
        return True

    def chunk(self, sequence: Sequence, count: int) -> int:
        """How many of so many tokens its next step may compute."""
        if sequence.scheduled < sequence.reuse.cut:
            count = min(count, sequence.reuse.cut - sequence.scheduled)
        if not (self.recurrent and sequence.reuse.enabled):
            return count
        room = sequence.reuse.marks.after(sequence.scheduled) - sequence.scheduled
        # A checkpoint is named by its tokens, so the last one must be known.
        return 0 if room == 1 and sequence.draws_in_flight else min(count, room)

    def imported(self, sequence: Sequence) -> None:
        sequence.reuse.passed = sequence.scheduled
        if sequence.reuse.enabled:
            self.cache.store(sequence.reuse.claim, sequence.scheduled)

    def queued(self, sequence: Sequence) -> None:
        """A step of its own has just been queued: store what that passes."""
        reuse, known = sequence.reuse, min(sequence.scheduled, len(sequence.tokens))
        position, reuse.passed = reuse.passed, max(reuse.passed, known)
        if not reuse.enabled:
            return
        if position < sequence.prompt_length - 1 and not self.cache.checkpointed:
            self.cache.store(reuse.claim, known - known % self.cache.unit)
        while (position := reuse.marks.after(position)) <= known:
            if not self.recurrent or position == sequence.scheduled:
                self.cache.store(reuse.claim, position)

    def leave(self, sequence: Sequence) -> None:
        """It is about to give up its pages: store where it has got to."""
        reuse, length, finish = sequence.reuse, len(sequence.tokens), sequence.finish
        if reuse.enabled and sequence.stage is Stage.RUNNING:
            # A rank does not let a stop token advance the state, even in a step that was queued.
            position = sequence.scheduled
            if finish == "stop":
                position = min(position, length - 1)
            if position <= length or not self.recurrent:
                done = bool(finish or sequence.reply.on_pause) and position == length - 1
                self.cache.store(reuse.claim, min(position, length), last=True, done=done)
        self.cache.release(reuse.claim)

    def _fork(self, sequence: Sequence, position: int) -> None:
        if self.cache.checkpointed:
            sequence.reuse.marks.add(position - position % self.cache.unit)

"""When a sequence looks into the prefix cache, and when it leaves something there."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from ...cache.keys import TokenChain
from ...cache.prefix import CacheHandle, CacheMatch, PrefixCache
from ...cache.save_points import StateSavePoints
from .request import Request, RequestStatus

_WORTH_WAITING = 64  # tokens that a neighbour is about to compute


class PrefixCachePolicy:
    def __init__(self, cache: PrefixCache, identity: str = "", interval: int = 0) -> None:
        self.cache, self.identity = cache, identity
        self._interval = interval if cache.has_stateful_groups else 0
        # Recurrent state can be kept only where a step ends. A window can be kept anywhere.
        self.recurrent = any(group.is_recurrent for group in cache.pool.groups)

    def enrol(self, sequence: Request) -> None:
        reuse = sequence.prefix
        chain = TokenChain(self.identity, reuse.salt, sequence.tokens)
        reuse.cache_handle = CacheHandle(chain, sequence.req_blocks, reuse.hints.retention_priority)
        # One that draws nothing stands for a prompt of one more token.
        length = sequence.prompt_length + (sequence.sampling is None)
        reuse.save_points = StateSavePoints.for_prompt(length, self.cache.unit, self._interval)
        self._fork(sequence, reuse.hints.fork)

    def match(self, sequence: Request) -> CacheMatch:
        """A cache has no logits, so a token that is to be scored, or drawn after, is computed."""
        if not sequence.prefix.enabled or sequence.output.prompt_logprobs is not None:
            return CacheMatch()
        limit = len(sequence.tokens) - (sequence.sampling is not None)
        return self.cache.match(sequence.prefix.cache_handle.chain, limit)

    def should_wait(self, sequence: Request, match: CacheMatch, seated: Iterable[Request]) -> bool:
        """Whether another sequence is about to store much more of this one's prompt."""
        if not sequence.prefix.enabled or sequence.output.prompt_logprobs is not None:
            return False
        chain, limit = (
            sequence.prefix.cache_handle.chain,
            len(sequence.tokens) - bool(sequence.sampling),
        )
        least = match.position + _WORTH_WAITING
        for other in seated:
            if other.prefix.stored_until >= other.prompt_length - 1 or not other.prefix.enabled:
                continue
            ours, theirs = chain.keys, other.prefix.cache_handle.chain.keys
            depths = range(1, min(limit, other.prompt_length - 1) // chain.unit + 1)
            common = bisect.bisect(depths, False, key=lambda i: ours[i] != theirs[i]) * chain.unit
            if common < least or common <= other.prefix.stored_until:
                continue
            if other.status is RequestStatus.RUNNING:
                if not self.recurrent or other.num_scheduled <= common:
                    self._fork(other, common)
                    return True
            elif least <= (end := other.import_length) <= limit and (
                chain.key(end) == other.prefix.cache_handle.chain.key(end)
            ):
                return True
        return False

    def resume(self, sequence: Request, match: CacheMatch, start: int, stop: int) -> bool:
        """As `PrefixCache.resume`."""
        reuse = sequence.prefix
        if not self.cache.resume(reuse.cache_handle, match, start, stop):
            return False
        reuse.stored_until, reuse.import_starts = (
            match.position,
            (min(match.full_length, start), match.position),
        )
        self._fork(
            sequence, match.full_length
        )  # an earlier prompt came this far, and left no state
        return True

    def chunk(self, sequence: Request, count: int) -> int:
        """How many of so many tokens its next step may compute."""
        if sequence.num_scheduled < sequence.prefix.cut:
            count = min(count, sequence.prefix.cut - sequence.num_scheduled)
        if not (self.recurrent and sequence.prefix.enabled):
            return count
        room = (
            sequence.prefix.save_points.next_after(sequence.num_scheduled) - sequence.num_scheduled
        )
        # A checkpoint is named by its tokens, so the last one must be known.
        return 0 if room == 1 and sequence.num_pending_tokens else min(count, room)

    def imported(self, sequence: Request) -> None:
        sequence.prefix.stored_until = sequence.num_scheduled
        if sequence.prefix.enabled:
            self.cache.store(sequence.prefix.cache_handle, sequence.num_scheduled)

    def queued(self, sequence: Request) -> None:
        """A step of its own has just been queued: store what that passes."""
        reuse, known = sequence.prefix, min(sequence.num_scheduled, len(sequence.tokens))
        position, reuse.stored_until = reuse.stored_until, max(reuse.stored_until, known)
        if not reuse.enabled:
            return
        if position < sequence.prompt_length - 1 and not self.cache.has_stateful_groups:
            self.cache.store(reuse.cache_handle, known - known % self.cache.unit)
        while (position := reuse.save_points.next_after(position)) <= known:
            if not self.recurrent or position == sequence.num_scheduled:
                self.cache.store(reuse.cache_handle, position)

    def leave(self, sequence: Request) -> None:
        """It is about to give up its pages: store where it has got to."""
        reuse, length, finish = sequence.prefix, len(sequence.tokens), sequence.finish_reason
        if reuse.enabled and sequence.status is RequestStatus.RUNNING:
            # A rank does not let a stop token advance the state, even in a step that was queued.
            position = sequence.num_scheduled
            if finish == "stop":
                position = min(position, length - 1)
            if position <= length or not self.recurrent:
                done = bool(finish or sequence.output.on_close) and position == length - 1
                self.cache.store(reuse.cache_handle, min(position, length), last=True, done=done)
        self.cache.release(reuse.cache_handle)

    def _fork(self, sequence: Request, position: int) -> None:
        if self.cache.has_stateful_groups:
            sequence.prefix.save_points.add(position - position % self.cache.unit)

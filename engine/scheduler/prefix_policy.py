"""Decides when a request reads the prefix cache, and when it writes to it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable

from ...cache.keys import KeyChain, TokenChain
from ...cache.prefix import CacheHandle, CacheMatch, PrefixCache
from ...cache.save_points import MAX_STEP_SAVES, StateSavePoints
from ..step import SchedulerOutput
from .request import Request, RequestStatus

# A request waits for a running one that is about to cache at least this many more of its tokens.
_MIN_TOKENS_TO_WAIT_FOR = 64


class PrefixCachePolicy:
    """The scheduler's side of the prefix cache.

    For models with window or recurrent layers, state is saved every `interval` tokens, at forks
    between prompts, and near the ends of prompts and answers.
    """

    def __init__(self, cache: PrefixCache, identity: str = "", interval: int = 0) -> None:
        self.cache = cache
        self.identity = identity
        # Called as a request ends, with its chain and the positions at which it left the cache
        # able to resume, in order.
        self.write_behind: Callable[[KeyChain, list[int]], None] | None = None
        self._interval = interval if cache.has_stateful_groups else 0
        # A window can be saved after its step. Recurrent state is overwritten by the next token.
        self.recurrent = any(group.is_recurrent for group in cache.pool.groups)

    def add_request(self, request: Request) -> None:
        prefix = request.prefix
        chain = TokenChain(self.identity, request.as_prompt())
        # A prefill-only request holds the prompt without its last token, so add one to get the
        # client's prompt length.
        length = request.prompt_length if request.policy.samples else request.prompt_length + 1
        prefix.save_points = StateSavePoints.for_prompt(length, self.cache.unit, self._interval)
        prefix.cache_handle = CacheHandle(
            chain=chain,
            req_blocks=request.req_blocks,
            retention_priority=prefix.hints.retention_priority,
            save_points=prefix.save_points,
        )
        self.save_at_fork(request, prefix.hints.fork)

    def match(self, request: Request) -> CacheMatch:
        """Find the longest prefix from which the request can resume."""
        if not _reads_cache(request):
            return CacheMatch()
        return self.cache.match(request.prefix.cache_handle.chain, request.reusable_length)

    def should_wait(self, request: Request, match: CacheMatch, running: Iterable[Request]) -> bool:
        """Return whether a running request or the store may soon supply more of this prompt."""
        if not _reads_cache(request):
            return False
        if request.prefix.awaits_store:
            return True
        chain = request.prefix.cache_handle.chain
        limit = request.reusable_length
        # The gain counts from the request's arrival, so it does not give up just before the end.
        min_length = max(
            request.prefix.hit_on_arrival + _MIN_TOKENS_TO_WAIT_FOR, match.position + 1
        )
        for other in running:
            if other.prefix.stored_until >= other.prompt_length - 1 or not other.prefix.enabled:
                continue
            other_chain = other.prefix.cache_handle.chain
            common = _common_length(chain, other_chain, min(limit, other.prompt_length - 1))
            if common < min_length or common <= other.prefix.stored_until:
                continue
            if other.status is RequestStatus.RUNNING:
                if not self.recurrent or _can_save_in_step(other, common):
                    self.save_at_fork(other, common)
                    return True
                continue
            # An import is stored only at its end, so all of it must be a prefix of this prompt.
            end = other.import_length
            if min_length <= end <= limit and chain.key(end) == other_chain.key(end):
                return True
        return False

    def resume(self, request: Request, match: CacheMatch, start: int, stop: int) -> bool:
        """Give the request its cached pages and those for tokens [start, stop), if they fit."""
        prefix = request.prefix
        if not self.cache.resume(prefix.cache_handle, match, start, stop):
            return False
        prefix.stored_until = match.position
        prefix.import_starts = (min(match.full_length, start), match.position)
        # An earlier prompt shared this much, but it saved no state there.
        self.save_at_fork(request, match.full_length)
        return True

    def limit_chunk(self, request: Request, num_tokens: int) -> int:
        """Shorten a request's next chunk, if it passes more save points than one step can save."""
        return self._limit(request, num_tokens, max_saves=MAX_STEP_SAVES)

    def limit_verify(self, request: Request, num_tokens: int) -> int:
        """Shorten a verify step so that it passes no save point, since it may be rewound."""
        return self._limit(request, num_tokens, max_saves=0)

    def plan_saves(self, request: Request, step: SchedulerOutput, index: int) -> None:
        """Have a step save recurrent state at the points in the middle of its chunk `index`.

        Call this once the step has all its other pages, so that saved states get only spare room.
        """
        prefix = request.prefix
        if not (self.recurrent and prefix.enabled):
            return
        start = step.num_computed[index]
        unit = self.cache.unit
        positions = list(prefix.save_points.between(start, request.num_scheduled))
        # The latest states save the most work, so they get pages first, but minor ones come last.
        by_value = sorted(positions, key=lambda p: (prefix.save_points.is_minor(p, unit), -p))
        pages = {p: self.cache.reserve_state(prefix.cache_handle, p) for p in by_value}
        saved = [position for position in positions if pages[position]]
        assert len(saved) <= MAX_STEP_SAVES
        for block, position in enumerate(saved, 1):
            for group, page in pages[position]:
                step.table_updates.append((group, request.req_slot, block, page))
        if saved:
            step.save_offsets[index] = [position - start for position in saved]

    def on_imported(self, request: Request) -> None:
        """Store the prefix that a request has just imported."""
        request.prefix.stored_until = request.num_scheduled
        if request.prefix.enabled:
            self.cache.store(request.prefix.cache_handle, request.num_scheduled)

    def on_queued(self, request: Request) -> None:
        """Store the prefixes that the request's newly queued step completes."""
        prefix = request.prefix
        known = min(request.num_scheduled, len(request.tokens))
        previous = prefix.stored_until
        prefix.stored_until = max(previous, known)
        if not prefix.enabled:
            return
        if previous < request.prompt_length - 1 and not self.cache.has_stateful_groups:
            self.cache.store(prefix.cache_handle, known - known % self.cache.unit)
        for position in prefix.save_points.between(previous, known + 1):
            is_reserved = position in prefix.cache_handle.reserved_states
            if not self.recurrent or is_reserved or position == request.num_scheduled:
                self.cache.store(prefix.cache_handle, position)

    def on_release(self, request: Request) -> None:
        """Store the position that a request has reached, just before it gives up its pages."""
        prefix = request.prefix
        if prefix.enabled and request.status is RequestStatus.RUNNING:
            length = len(request.tokens)
            position = request.num_scheduled
            if request.finish_reason == "stop":
                # A rank does not let a stop token advance the state, even in a queued step.
                position = min(position, length - 1)
            if position <= length or not self.recurrent:
                closing = bool(request.finish_reason or request.output.on_close)
                done = closing and position == length - 1
                self.cache.store(prefix.cache_handle, min(position, length), last=True, done=done)
        self._release_handle(request)

    def save_at_fork(self, request: Request, position: int) -> None:
        """Have a request save its state where its prompt diverges from another."""
        aligned = position - position % self.cache.unit
        if self.cache.has_stateful_groups and aligned > request.prefix.stored_until:
            request.prefix.save_points.add_fork(aligned)

    def _release_handle(self, request: Request) -> None:
        cache_handle = request.prefix.cache_handle
        if self.write_behind and request.prefix.enabled and request.status is RequestStatus.RUNNING:
            stops = {node.stop for node in cache_handle.resume_nodes}
            self.write_behind(cache_handle.chain, sorted(stops))
        self.cache.release(cache_handle)

    def _limit(self, request: Request, num_tokens: int, max_saves: int) -> int:
        """Shorten a chunk so that it has at most `max_saves` save points before its end."""
        if not (self.recurrent and request.prefix.enabled):
            return num_tokens
        start = request.num_scheduled
        save_points = request.prefix.save_points
        if request.num_pending_tokens and save_points.next_after(start) == start + 1:
            return 0  # A saved state is named by its tokens, so the last one must be known.
        stop = start + num_tokens
        too_many = itertools.islice(save_points.between(start, stop), max_saves, None)
        return next(too_many, stop) - start


def _reads_cache(request: Request) -> bool:
    """Prompt logprobs need the logits of every prompt token, and a cache holds none."""
    return request.prefix.enabled and request.output.prompt_logprobs is None


def _can_save_in_step(request: Request, position: int) -> bool:
    """Return whether a new save point lies after the step being planned, or still fits in it."""
    prefix = request.prefix
    planned = list(prefix.save_points.between(prefix.stored_until, request.num_scheduled))
    return request.num_scheduled <= position or len(planned) < MAX_STEP_SAVES


def _common_length(first: KeyChain, second: KeyChain, limit: int) -> int:
    """Count the leading tokens that two chains share, in whole units and up to `limit`."""
    first_keys = first.keys
    second_keys = second.keys
    depths = range(1, limit // first.unit + 1)
    num_units = bisect.bisect(depths, False, key=lambda i: first_keys[i] != second_keys[i])
    return num_units * first.unit

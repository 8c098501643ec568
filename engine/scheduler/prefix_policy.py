"""Decides when a request reads the prefix cache, and when it writes to it."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from ...cache.keys import KeyChain, TokenChain
from ...cache.prefix import CacheHandle, CacheMatch, PrefixCache
from ...cache.save_points import StateSavePoints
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
        self._interval = interval if cache.has_stateful_groups else 0
        # Recurrent state can be saved only where a step ends. A window can be saved anywhere.
        self.recurrent = any(group.is_recurrent for group in cache.pool.groups)

    def add_request(self, request: Request) -> None:
        prefix = request.prefix
        chain = TokenChain(self.identity, prefix.salt, request.tokens)
        prefix.cache_handle = CacheHandle(
            chain, request.req_blocks, prefix.hints.retention_priority
        )
        # A prefill-only request holds the prompt without its last token, so add one to get the
        # client's prompt length.
        length = request.prompt_length if request.policy.samples else request.prompt_length + 1
        prefix.save_points = StateSavePoints.for_prompt(length, self.cache.unit, self._interval)
        self._save_at_fork(request, prefix.hints.fork)

    def match(self, request: Request) -> CacheMatch:
        """Find the longest prefix from which the request can resume."""
        if not _reads_cache(request):
            return CacheMatch()
        return self.cache.match(request.prefix.cache_handle.chain, request.reusable_length)

    def should_wait(self, request: Request, match: CacheMatch, running: Iterable[Request]) -> bool:
        """Return whether a running request is about to cache much more of this one's prompt."""
        if not _reads_cache(request):
            return False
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
                if not self.recurrent or other.num_scheduled <= common:
                    self._save_at_fork(other, common)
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
        self._save_at_fork(request, match.full_length)
        return True

    def limit_chunk(self, request: Request, num_tokens: int) -> int:
        """Shorten a request's next chunk, so that it ends where recurrent state is to be saved."""
        if not (self.recurrent and request.prefix.enabled):
            return num_tokens
        save_point = request.prefix.save_points.next_after(request.num_scheduled)
        room = save_point - request.num_scheduled
        if room == 1 and request.num_pending_tokens:
            return 0  # A saved state is named by its tokens, so the last one must be known.
        return min(num_tokens, room)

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
        position = prefix.save_points.next_after(previous)
        while position <= known:
            if not self.recurrent or position == request.num_scheduled:
                self.cache.store(prefix.cache_handle, position)
            position = prefix.save_points.next_after(position)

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
        self.cache.release(prefix.cache_handle)

    def _save_at_fork(self, request: Request, position: int) -> None:
        if self.cache.has_stateful_groups:
            request.prefix.save_points.add(position - position % self.cache.unit)


def _reads_cache(request: Request) -> bool:
    """Prompt logprobs need the logits of every prompt token, and a cache holds none."""
    return request.prefix.enabled and request.output.prompt_logprobs is None


def _common_length(first: KeyChain, second: KeyChain, limit: int) -> int:
    """Count the leading tokens that two chains share, in whole units and up to `limit`."""
    first_keys = first.keys
    second_keys = second.keys
    depths = range(1, limit // first.unit + 1)
    num_units = bisect.bisect(depths, False, key=lambda i: first_keys[i] != second_keys[i])
    return num_units * first.unit

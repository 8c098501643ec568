"""The router's estimate of what a worker would have to evict to make room for a prompt.

The prefix index says what a worker holds, but not how lately each part was used. So this module
follows the routes, and keeps each worker's prompts in the order in which its cache evicts them.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...core.messages import Key

# The chance that a prefix is used again falls by a factor of e in this many turnovers.
REUSE_TURNOVERS = 0.15
# After this many turnovers that chance is too small to matter, so a prefix is as good as free room.
_STALE_TURNOVERS = 1.0
# Answers take the rest of a cache. With saved states, each running request's state is counted.
_USABLE_SHARE = 0.95
# A running prompt that is short of pages stalls too, so it counts as this many certain reuses.
_RUNNING_CHANCE = 3.0
# Beyond this many victims, the rest are taken to be like the last.
_MAX_VICTIMS = 8
_MAX_RUNNING_VICTIMS = 32  # beyond these, each token that is still lacking counts as lost
NUM_PIECES = 3  # the victims that `outline_loss` describes

# (start, intercept, slope): adding x tokens, for x above start, loses intercept + slope * x.
LossPiece = tuple[float, float, float]


@dataclass(slots=True)
class _CachedPrompt:
    num_tokens: float  # that no other prompt on the worker accounts for
    length: int  # all of its cached tokens, with those that other prompts account for
    key: Key  # of its last whole unit
    route_ids: list[int]  # the unfinished routes that hold its pages: its own, and earlier turns'
    ended_at: float = 0.0  # in turnovers
    has_moved: bool = False  # whether its conversation has gone on at another worker
    is_evicted: bool = False  # whether it lost its saved state while it ran


class CacheOccupancy:
    """The prompts in one worker's cache. A prompt's id is that of the route which placed it.

    A model without saved states loses a prefix from its end, token by token. One with saved states
    loses a prefix whole, so a wrong guess costs much, and cache events say which have gone.
    """

    def __init__(
        self, capacity: float, state_tokens: float, on_change: Callable[[], None] = lambda: None
    ) -> None:
        """`state_tokens` is the size of a saved state, or 0 if the model needs none."""
        self._on_change = on_change
        self._capacity = capacity if state_tokens else _USABLE_SHARE * capacity
        self._state_tokens = state_tokens
        self._free_tokens = self._capacity  # negative while evictions are still to come
        self._running: dict[int, _CachedPrompt] = {}
        self._ended: OrderedDict[int, _CachedPrompt] = OrderedDict()  # the next victim first
        self._running_ids: dict[Key, int] = {}
        self._ended_ids: dict[Key, int] = {}
        # By unfinished route, the prompt whose pages it holds.
        self._prompt_ids: dict[int, int] = {}

    def add(
        self,
        route_id: int,
        num_tokens: float,
        length: int,
        key: Key,
        earlier_id: int,
        num_shared: float,
        is_next_turn: bool,
    ) -> None:
        """Record a prompt that has been placed on the worker, and that adds `num_tokens` to it.

        The worker will cache its first `length` tokens. It takes over the `num_shared` tokens that
        it has in common with the prompt `earlier_id`.
        """
        earlier = self._running.get(earlier_id)
        earlier_routes = list(earlier.route_ids) if earlier else []
        num_taken = self._take(earlier_id, num_shared)
        num_tokens += num_shared if is_next_turn else num_taken

        route_ids = [route_id]
        if earlier_id not in self._running:
            route_ids += earlier_routes
        self._running[route_id] = _CachedPrompt(num_tokens, length, key, route_ids)
        self._running_ids[key] = route_id
        self._prompt_ids.update(dict.fromkeys(route_ids, route_id))
        self._free_tokens -= num_tokens + self._state_tokens
        # With saved states, this only bounds the prompts that no event will ever report.
        min_free = -self._capacity if self._state_tokens else 0.0
        while self._free_tokens < min_free and self._ended:
            self._take(next(iter(self._ended)), math.ceil(min_free - self._free_tokens))
        self._on_change()

    def end(self, route_id: int, now: float) -> None:
        """Record that the worker has released a route's pages."""
        prompt_id = self._prompt_ids.pop(route_id, None)
        if prompt_id is None:
            return
        prompt = self._running[prompt_id]
        prompt.route_ids.remove(route_id)
        if not prompt.route_ids:
            self._end_prompt(prompt_id, prompt, now)
        self._on_change()

    def mark_moved(self, prompt_id: int) -> None:
        """Record that a prompt is worth nothing here any more, so that it is the next victim."""
        if prompt_id in self._running:
            self._running[prompt_id].has_moved = True
        elif prompt_id in self._ended:
            self._ended[prompt_id].ended_at = -math.inf
            self._ended.move_to_end(prompt_id, last=False)
            self._on_change()

    def forget(self, evicted_keys: Sequence[Key], now: float) -> None:
        """Remove the prompts that the worker reports as evicted, and those that are stale.

        No event ever reports a prompt that was aborted or moved before the worker cached it. Such
        prompts would remain the next victims for good, and hide the real ones.
        """
        if not self._state_tokens:
            return
        while self._ended:
            victim_id, victim = next(iter(self._ended.items()))
            if victim.ended_at > now - _STALE_TURNOVERS:
                break
            self._take(victim_id, math.inf)
            self._on_change()
        for key in self._ended_ids.keys() & evicted_keys:
            self._take(self._ended_ids[key], math.inf)
            self._on_change()
        for key in self._running_ids.keys() & evicted_keys:
            self._running[self._running_ids[key]].is_evicted = True

    def will_keep(self, prompt_id: int) -> bool:
        """Return whether a prompt outlasts the evictions that the placed prompts will cause."""
        if prompt_id in self._running:
            num_tokens = 0.0
            for other_id in itertools.islice(reversed(self._running), _MAX_VICTIMS):
                num_tokens += self._running[other_id].num_tokens + self._state_tokens
                if other_id == prompt_id:
                    break
            return num_tokens <= self._capacity or prompt_id == next(reversed(self._running))
        if prompt_id not in self._ended:
            return False
        num_lacking = -self._free_tokens
        for victim_id, victim in self._ended.items():
            if num_lacking <= 0 or victim_id == prompt_id:
                break
            num_lacking -= victim.num_tokens + self._state_tokens
        return num_lacking <= 0

    def expected_loss(
        self, num_new_tokens: float, continued_id: int, now: float, reuse_rate: float
    ) -> float:
        """Return the tokens that later prompts are expected to recompute, if these are added.

        The new tokens extend the prompt `continued_id`, which therefore stays. `reuse_rate` is the
        chance that a prompt which has just ended is needed again.
        """
        num_states = 1 + len(self._prompt_ids)
        num_lacking = num_new_tokens + num_states * self._state_tokens - self._free_tokens
        if num_lacking <= 0:
            return 0.0
        loss = 0.0
        loss_per_token = 0.0
        for victim_id, victim in itertools.islice(self._ended.items(), _MAX_VICTIMS):
            if victim_id == continued_id:
                continue
            chance = reuse_rate * math.exp((victim.ended_at - now) / REUSE_TURNOVERS)
            num_lost = victim.num_tokens
            loss += chance * (num_lost if self._state_tokens else min(num_lost, num_lacking))
            num_lacking -= num_lost + self._state_tokens
            if num_lacking <= 0:
                return loss
            loss_per_token = chance * self._token_share(victim)
        if len(self._ended) > _MAX_VICTIMS:
            return loss + loss_per_token * num_lacking
        for victim_id, victim in itertools.islice(self._running.items(), _MAX_RUNNING_VICTIMS):
            if victim_id == continued_id:
                continue
            loss += _RUNNING_CHANCE * victim.num_tokens
            num_lacking -= victim.num_tokens + self._state_tokens
            if num_lacking <= 0:
                return loss
        if len(self._running) > _MAX_RUNNING_VICTIMS:
            return loss + _RUNNING_CHANCE * num_lacking
        return loss

    def outline_loss(self, now: float) -> list[LossPiece]:
        """Return `expected_loss` for the first victims, at a reuse rate of 1, as linear pieces."""
        start = self._free_tokens - (1 + len(self._prompt_ids)) * self._state_tokens
        loss = 0.0
        pieces = []
        victims = itertools.chain(self._ended.items(), self._running.items())
        for victim_id, victim in itertools.islice(victims, _MAX_VICTIMS):
            is_running = victim_id in self._running
            chance = _RUNNING_CHANCE
            if not is_running:
                chance = math.exp((victim.ended_at - now) / REUSE_TURNOVERS)
            # Among many small prompts, the last piece stands for all the rest.
            is_rest = len(pieces) == NUM_PIECES - 1 and len(self._ended) > _MAX_VICTIMS
            if is_running or (self._state_tokens and not is_rest):
                piece = (start, loss + chance * victim.num_tokens, 0.0)
            else:
                slope = chance * self._token_share(victim)
                piece = (start, loss - slope * start, slope)
            if chance:
                pieces.append(piece)
            if len(pieces) == NUM_PIECES:
                break
            start += victim.num_tokens + self._state_tokens
            loss += chance * victim.num_tokens
        return pieces

    def _token_share(self, prompt: _CachedPrompt) -> float:
        """Return the share of a prompt's room that its tokens take, beside its saved state."""
        if not self._state_tokens:
            return 1.0
        return prompt.num_tokens / (prompt.num_tokens + self._state_tokens)

    def _end_prompt(self, prompt_id: int, prompt: _CachedPrompt, now: float) -> None:
        self._remove(prompt_id)
        same_prompt_id = self._ended_ids.get(prompt.key)
        if same_prompt_id is not None:
            # Both may have counted the same tokens, which the cache keeps only once.
            num_uncounted = max(0.0, prompt.length - prompt.num_tokens)
            num_shared = min(num_uncounted, self._take(same_prompt_id, math.inf))
            prompt.num_tokens += num_shared
            self._free_tokens -= num_shared
        prompt.ended_at = now
        self._ended[prompt_id] = prompt
        self._ended_ids[prompt.key] = prompt_id
        if prompt.is_evicted:
            self._take(prompt_id, math.inf)
        elif prompt.has_moved:
            self.mark_moved(prompt_id)

    def _take(self, prompt_id: int, num_tokens: float) -> float:
        """Remove up to `num_tokens` of a prompt, and return how many it had."""
        prompt = self._running.get(prompt_id) or self._ended.get(prompt_id)
        if prompt is None:
            return 0.0
        num_taken = min(num_tokens, prompt.num_tokens)
        prompt.num_tokens -= num_taken
        self._free_tokens += num_taken
        if prompt.num_tokens <= self._state_tokens:
            self._free_tokens += prompt.num_tokens + self._state_tokens
            self._remove(prompt_id)
        return num_taken

    def _remove(self, prompt_id: int) -> None:
        if prompt_id in self._ended:
            del self._ended_ids[self._ended.pop(prompt_id).key]
            return
        prompt = self._running.pop(prompt_id)
        if self._running_ids.get(prompt.key) == prompt_id:
            del self._running_ids[prompt.key]
        for route_id in prompt.route_ids:
            del self._prompt_ids[route_id]

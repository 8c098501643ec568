"""What one prompt would cost on each worker, in seconds. docs/placement.md gives the formula."""

from __future__ import annotations

import numpy as np

from ...core.messages import PrefixSource
from ...core.settings import RouterSettings
from .load import Column, LoadTable, cheapest
from .prefix_index import IndexMatch

# Each weight is how many tokens of waiting one token of its kind is as bad as.
_COMPUTED = 32.0  # work delays the requests behind it too, and pushes other prefixes out
_COPIED = 0.5  # however quick a pull is, its copy pushes other prefixes out
_RECENT = 0.25  # new prefixes go where the cache has been stirred least
_EXCESS = 8.0  # keeps a hot prefix from drawing all traffic to one worker, even one that keeps up
_FAIR_SHARE = 1.25  # of the mean recent work, above which it is in excess
ANSWER_TOKENS = 256  # what one answer counts as
_LOCAL_SLOWDOWN = 2.0  # a decode worker computes prompts between its answers' steps
_IDLE_BUDGETS = 8  # while it has no answers. Beyond that, a hand-over adds little to the wait
_PULL_SECONDS = 0.005  # what the smallest pull takes
_HOST_BYTES_PER_SECOND = 10e9


class CostEstimate:
    """It is good until the fleet next changes."""

    def __init__(
        self,
        fleet: LoadTable,
        settings: RouterSettings,
        length: int,
        match: IndexMatch,
        promise: tuple[int, int] | None,
    ) -> None:
        """A `promise` is a slot, and where it will be able to resume once its queue is done."""
        self._fleet, self._settings = fleet, settings
        self.tokens = tokens = length - 1  # that a hand-over covers
        self.held = held = fleet.spread(match.resumable)
        speed, bandwidth = fleet.speeds
        load = 0.0
        if match.on_device is not match.resumable:
            load = fleet.span_bytes(fleet.spread(match.on_device), held) / _HOST_BYTES_PER_SECOND
        self._receive = load + fleet.span_bytes(held, tokens) / bandwidth
        self._wait = fleet.queued / speed

        self.own = own = held.copy()  # where each can resume by itself, when the turn comes
        if promise:
            own[promise[0]] = max(own[promise[0]], promise[1])
        self.start = own  # where each would begin to compute, having pulled if that pays
        self._compute = load + (tokens - own) / speed
        self.source: PrefixSource | None = None
        offered = held * fleet.linked
        if position := int(offered[offered.argmax()]):
            slot = cheapest(fleet.queued + fleet.running, offered == position)
            self.source = PrefixSource(fleet.peers[slot], position)
            pulled = load + _PULL_SECONDS + fleet.span_bytes(own, position) / bandwidth
            pulled += (tokens - position) / speed
            pays = pulled < self._compute
            if settings.disaggregate == "always":
                pays |= fleet.open["prefill"]
            pays &= fleet.linked & (own < position)
            self.start = np.where(pays, position, own)
            self._compute = np.where(pays, pulled, self._compute)

    def prices(self, hot: int) -> tuple[Column, Column]:
        """Of having each worker compute the prompt, and of having it only answer.

        Another copy of a `hot` prefix will serve many prompts, so it costs only its time.
        """
        fleet, policy = self._fleet, self._settings.policy
        ties = 1e-6 / (1 + fleet.idle)  # go to whoever was chosen longest ago
        if policy == "round_robin":
            return ties, ties
        if policy == "least_loaded":
            return fleet.queued + ANSWER_TOKENS * fleet.running + ties, fleet.running + ties
        # One long conversation is not a herd, so its own length does not count against it.
        excess = fleet.recent - _FAIR_SHARE * fleet.mean_recent() - 2 * self.tokens
        load = fleet.queued + ANSWER_TOKENS * fleet.running + ties
        load += _RECENT * fleet.recent + _EXCESS * np.maximum(excess, 0)
        own, start, held = (np.maximum(at, hot) for at in (self.own, self.start, self.held))
        computed, pulled = self.tokens - start, start - own
        speed = fleet.speeds[0]
        return (
            self._compute + (load + _COMPUTED * computed + _COPIED * pulled) / speed,
            self._receive + (load + _COPIED * (self.tokens - held)) / speed,
        )

    def why_local(self, decode: int, prefill: int) -> str | None:
        """Why a decode worker should compute the prompt in a prefill worker's stead, if so."""
        wait, compute = self._wait, self._compute
        rest = (self.tokens - self.start[decode]) / self._fleet.speeds[0, decode]
        budget = self._settings.local_prefill_ms / 1000
        if wait[decode] + rest <= budget:
            return "the rest is short"
        split = wait[prefill] + compute[prefill] + self._receive[decode]
        idle = not self._fleet.running[decode]
        if idle and compute[decode] <= min(_IDLE_BUDGETS * budget, split + budget):
            return "the rest is short, and would delay no answer"
        if _LOCAL_SLOWDOWN * (wait[decode] + compute[decode]) < split:
            return "prefill is the bottleneck" if wait[prefill] else "a hand-over is slower"
        return None

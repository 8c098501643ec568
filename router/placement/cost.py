"""What one prompt would cost on each worker, in seconds. docs/placement.md gives the formula."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...cache.span_size import span_bytes
from ...core.messages import PrefixSource
from ...core.settings import RouterSettings
from .load import Column, LoadTable, Mask, cheapest
from .prefix_index import IndexMatch
from .reuse_predictor import ReusePrediction

# Each weight says how many queued prompt tokens are as bad as one token of its kind.
_COMPUTED_WEIGHT = 32.0  # computing also delays later requests, and evicts other prefixes
_COPIED_WEIGHT = 0.5  # however fast a pull is, the copy evicts other prefixes
# Send new prefixes to the worker that has cached the fewest new tokens lately, so that all caches
# evict at the same rate.
_RECENT_WEIGHT = 0.1
# Penalise a worker that is far above the mean, even if it keeps up, so that one popular prefix
# cannot attract all the traffic.
_EXCESS_WEIGHT = 8.0
_FAIR_SHARE = 1.25  # recent tokens beyond this multiple of the mean are excess
# Evictions are estimated for this many of the cheapest workers. Two roles get half each.
_MAX_CANDIDATES = 16
TOKENS_PER_ANSWER = 256  # the load of one running answer

_LOCAL_SLOWDOWN = 2.0  # a decode worker computes prompts only between its decode steps
# An idle decode worker may compute for this many times `local_prefill_ms`. For a longer prompt, a
# KV transfer adds little to the wait.
_IDLE_BUDGET_FACTOR = 8
_MIN_PULL_SECONDS = 0.005
_HOST_BYTES_PER_SECOND = 10e9


def count_load_tokens(load: LoadTable) -> Column:
    """Return each worker's unfinished work, in prompt tokens."""
    return load.queued_tokens + TOKENS_PER_ANSWER * load.num_running


class PendingPrefix(NamedTuple):
    """A prefix that a worker will have cached once it has computed its queue."""

    slot: int
    length: int


class CostEstimate:
    """The cost of one prompt on every worker. It is valid until the load table next changes.

    Three columns give a prefix length for each slot, and each is at least the one before:

    - `cached`: what the worker can resume from now;
    - `local_hit`: what it can resume from when the prompt's turn comes;
    - `compute_start`: where it would start to compute, after a pull from `source` or a read from
      the store if that pays. `pull_start` is the same without the store.
    """

    def __init__(
        self,
        load: LoadTable,
        settings: RouterSettings,
        prompt_length: int,
        match: IndexMatch,
        pending: PendingPrefix | None,
        num_stored: int = 0,
    ) -> None:
        self._load = load
        self._settings = settings
        self.num_tokens = prompt_length - 1  # a KV transfer covers all but the last token
        self.cached = load.to_column(match.resumable)
        self.local_hit = self.cached
        if pending:
            self.local_hit = self.cached.copy()
            self.local_hit[pending.slot] = max(self.local_hit[pending.slot], pending.length)
        self.compute_start = self.local_hit
        self.source: PrefixSource | None = None
        self._reuse_rate = load.reuse_rate

        host_seconds = 0.0  # to load the cached prefix from the host tier
        if match.on_device is not match.resumable:
            on_device = load.to_column(match.on_device)
            host_seconds = span_bytes(load.groups, on_device, self.cached) / _HOST_BYTES_PER_SECOND
        speed, bandwidth, store_speed = load.rates
        missing_bytes = span_bytes(load.groups, self.cached, self.num_tokens)
        self._receive_seconds = host_seconds + missing_bytes / bandwidth
        self._compute_seconds = host_seconds + (self.num_tokens - self.local_hit) / speed
        self._consider_pull(host_seconds, speed, bandwidth)
        self.pull_start = self.compute_start
        if num_stored:
            self._consider_store(num_stored, host_seconds, speed, store_speed)

    def total_costs(self, hot_length: int) -> tuple[Column, Column]:
        """Return each worker's cost of computing the prompt, and of receiving its KV cache.

        The first `hot_length` tokens carry no penalty, since another copy of a hot prefix will
        serve many prompts.
        """
        load = self._load
        policy = self._settings.policy
        tie_break = 1e-6 / (1 + load.last_chosen_age)  # favours the least recently chosen
        if policy == "round_robin":
            return tie_break, tie_break
        load_tokens = count_load_tokens(load) + tie_break
        if policy == "least_loaded":
            return load_tokens, load.num_running + tie_break

        # The allowance for the prompt's own length lets one long conversation stay on its worker.
        excess = load.recent_tokens - load.fair_recent_tokens(_FAIR_SHARE, 2 * self.num_tokens)
        load_tokens += _RECENT_WEIGHT * load.recent_tokens + _EXCESS_WEIGHT * np.maximum(excess, 0)

        compute_start = np.maximum(self.compute_start, hot_length)
        computed = self.num_tokens - compute_start
        pulled = compute_start - np.maximum(self.local_hit, hot_length)
        received = self.num_tokens - np.maximum(self.cached, hot_length)
        load_seconds = load_tokens / load.prefill_speeds
        # These costs fall on later requests, wherever those run. At each worker's own speed, the
        # weights would turn a small error in a measured speed into more than any queue.
        computed_seconds = _COMPUTED_WEIGHT / load.mean_prefill_speed
        copied_seconds = _COPIED_WEIGHT / load.mean_prefill_speed
        compute_penalty = load_seconds + computed_seconds * computed + copied_seconds * pulled
        receive_penalty = load_seconds + copied_seconds * received
        return self._compute_seconds + compute_penalty, self._receive_seconds + receive_penalty

    def choose(self, costs: Column, allowed: Mask, prediction: ReusePrediction) -> int:
        """Return the allowed slot with the lowest cost, counting what the prompt would evict."""
        if self._settings.policy != "prefix":
            return cheapest(costs, allowed)
        seconds_per_token = _COMPUTED_WEIGHT / self._load.mean_prefill_speed
        costs = np.where(allowed, costs, math.inf)
        best_slot = int(allowed.argmax())
        best_cost = math.inf
        for _ in range(_MAX_CANDIDATES // self._load.totals.num_roles):
            slot = int(costs.argmin())
            cost = costs.item(slot)
            if cost >= best_cost:
                break
            cost += seconds_per_token * self._estimate_loss(slot, prediction)
            if cost < best_cost:
                best_slot = slot
                best_cost = cost
            costs[slot] = math.inf
        return best_slot

    def seconds_to_obtain(self, by_transfer: bool) -> Column:
        """Return how long each worker needs to receive, or to compute, what it lacks."""
        return self._receive_seconds if by_transfer else self._compute_seconds

    def local_prefill_reason(self, decode: int, prefill: int) -> str | None:
        """Return why slot `decode` should compute the prompt in place of `prefill`, or None."""
        load = self._load
        speeds = load.prefill_speeds
        budget = self._settings.local_prefill_ms / 1000
        decode_queue = load.queued_tokens.item(decode) / speeds.item(decode)
        num_uncached = self.num_tokens - self.compute_start.item(decode)
        if decode_queue + num_uncached / speeds.item(decode) <= budget:
            return "the rest is short"

        local = self._compute_seconds.item(decode)
        prefill_queue = load.queued_tokens.item(prefill) / speeds.item(prefill)
        disaggregated = prefill_queue + self._compute_seconds.item(prefill)
        disaggregated += self._receive_seconds.item(decode)
        is_idle = not load.num_running.item(decode)
        if is_idle and local <= min(_IDLE_BUDGET_FACTOR * budget, disaggregated + budget):
            return "the rest is short, and would delay no answer"
        if _LOCAL_SLOWDOWN * (decode_queue + local) < disaggregated:
            return "prefill is the bottleneck" if prefill_queue else "a KV transfer is slower"
        return None

    def _estimate_loss(self, slot: int, prediction: ReusePrediction) -> float:
        """Return the tokens that later prompts will recompute, if this one is cached in a slot."""
        load = self._load
        if load.is_producer.item(slot):
            return 0.0  # It keeps no cache that others could use.
        occupancy = load.occupancy[slot]
        last_route_id = prediction.last_route_id
        num_kept = self.local_hit.item(slot)
        if num_kept and prediction.is_next_turn and not occupancy.will_keep(last_route_id):
            num_kept = 0.0
        num_new = self.num_tokens - max(num_kept, prediction.hot_length)
        return occupancy.expected_loss(num_new, last_route_id, load.now, self._reuse_rate)

    def _consider_pull(
        self, host_seconds: Column | float, speed: Column, bandwidth: Column
    ) -> None:
        """Find the longest prefix that a peer can send, and use it wherever a pull pays."""
        load = self._load
        exportable = np.where(load.has_transport, self.cached, 0.0)
        length = int(exportable[exportable.argmax()])
        if not length:
            return
        slot = cheapest(load.queued_tokens + load.num_running, exportable == length)
        self.source = PrefixSource(load.peers[slot], length)

        seconds_with_pull = span_bytes(load.groups, self.local_hit, length) / bandwidth
        seconds_with_pull += host_seconds + _MIN_PULL_SECONDS
        seconds_with_pull += (self.num_tokens - length) / speed
        pulls = seconds_with_pull < self._compute_seconds
        if self._settings.disaggregate == "always":
            pulls |= load.in_rotation["prefill"]
        pulls &= load.has_transport & (self.local_hit < length)
        self.compute_start = np.where(pulls, length, self.local_hit)
        self._compute_seconds = np.where(pulls, seconds_with_pull, self._compute_seconds)

    def _consider_store(
        self, length: int, host_seconds: Column | float, speed: Column, store_speed: Column
    ) -> None:
        """Use the store's prefix of `length` tokens wherever it is longer, and a read pays."""
        read_seconds = span_bytes(self._load.groups, self.local_hit, length) / store_speed
        seconds_with_read = host_seconds + _MIN_PULL_SECONDS + read_seconds
        seconds_with_read += (self.num_tokens - length) / speed
        reads = (seconds_with_read < self._compute_seconds) & (self.compute_start < length)
        reads &= ~self._load.is_producer
        self.compute_start = np.where(reads, length, self.compute_start)
        self._compute_seconds = np.where(reads, seconds_with_read, self._compute_seconds)

"""Ranks the workers for one prompt: by its own seconds, and by what it costs other requests.

docs/placement.md lists the weights, with the reason for each.
"""

from __future__ import annotations

import math

import numpy as np

from .cost import CostEstimate
from .load import Column, LoadTable, Mask, cheapest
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
# Evictions are worked out exactly for at most this many workers in each choice.
_MAX_CANDIDATES = 8


class WorkerRanking:
    """Each worker's cost of computing a prompt, and of receiving its KV cache.

    Under the policy `prefix`, both are in seconds. The other policies ignore the prompt.
    """

    def __init__(
        self, load: LoadTable, policy: str, cost: CostEstimate, prediction: ReusePrediction
    ) -> None:
        self._load = load
        self._cost = cost
        self._prediction = prediction
        self._counts_evictions = policy == "prefix"

        tie_break = 1e-6 / (1.0 + load.last_chosen_age)  # favours the least recently chosen
        if policy == "round_robin":
            self.compute_costs = tie_break
            self.receive_costs = tie_break
        elif policy == "least_loaded":
            self.compute_costs = load.count_tokens() + tie_break
            self.receive_costs = load.num_running + tie_break
        else:
            self.compute_costs, self.receive_costs = self._add_penalties(tie_break)
            self._eviction_estimates = self._estimate_evictions()

    def choose(self, costs: Column, allowed: Mask) -> int:
        """Return the allowed slot with the lowest cost, counting what the prompt would evict."""
        if not self._counts_evictions:
            return cheapest(costs, allowed)
        # An estimate seldom exceeds the exact figure, so the search ends at one that is too high.
        estimates = np.where(allowed, costs + self._eviction_estimates, math.inf)
        best_slot = int(allowed.argmax())
        best_cost = math.inf
        for _ in range(_MAX_CANDIDATES):
            slot = int(estimates.argmin())
            if estimates.item(slot) >= best_cost:
                break
            cost = costs.item(slot) + self._price_evictions(slot)
            if cost < best_cost:
                best_slot = slot
                best_cost = cost
            estimates[slot] = math.inf
        return best_slot

    def _add_penalties(self, tie_break: Column) -> tuple[Column, Column]:
        """Return the seconds to compute and to receive the prompt, each with its penalties."""
        load = self._load
        cost = self._cost
        load_seconds = load.count_tokens()
        load_seconds += tie_break
        load_seconds += self._penalise_recent_tokens()
        load_seconds /= load.prefill_speed.by_slot

        # A hot prefix carries no penalty, since another copy of it will serve many prompts.
        hot_length = float(self._prediction.hot_length)
        num_tokens = float(cost.num_tokens)
        compute_start = np.maximum(cost.compute_start, hot_length)
        computed = num_tokens - compute_start
        pulled = compute_start - np.maximum(cost.local_hit, hot_length)
        received = num_tokens - np.maximum(cost.cached, hot_length)
        # These costs fall on later requests, wherever those run. At each worker's own speed, the
        # weights would turn a small error in a measured speed into more than any queue.
        computed_seconds = _COMPUTED_WEIGHT / load.prefill_speed.median
        copied_seconds = _COPIED_WEIGHT / load.prefill_speed.median
        compute_penalty = load_seconds + computed_seconds * computed + copied_seconds * pulled
        receive_penalty = load_seconds + copied_seconds * received
        return cost.compute_seconds + compute_penalty, cost.receive_seconds + receive_penalty

    def _penalise_recent_tokens(self) -> Column:
        """Return each worker's penalty, in tokens, for the new tokens that it was sent lately."""
        recent = self._load.recent
        # The allowance for the prompt's own length lets one long conversation stay on its worker.
        allowance = 2 * self._cost.num_tokens
        fair_tokens = np.where(
            self._load.in_rotation["prefill"],
            _FAIR_SHARE * recent.mean_tokens("prefill") + allowance,
            _FAIR_SHARE * recent.mean_tokens("decode") + allowance,
        )
        excess = np.maximum(recent.tokens - fair_tokens, 0.0)
        return _RECENT_WEIGHT * recent.tokens + _EXCESS_WEIGHT * excess

    def _estimate_evictions(self) -> Column:
        """Return a quick estimate of `_price_evictions` for every slot."""
        load = self._load
        prediction = self._prediction
        num_kept = float(prediction.hot_length)
        if not prediction.is_next_turn:
            num_kept = np.maximum(self._cost.local_hit, num_kept)
        estimates = load.losses.estimate(self._cost.num_tokens - num_kept)
        estimates *= _COMPUTED_WEIGHT / load.prefill_speed.median * load.recent.reuse_rate
        for slot in prediction.last_slots:
            estimates[slot] = 0.0  # The table would count the prompt's own prefix as a victim.
        return estimates

    def _price_evictions(self, slot: int) -> float:
        """Return the penalty for what later prompts will recompute, if a slot caches this one."""
        load = self._load
        if load.is_producer.item(slot):
            return 0.0  # It keeps no cache that others could use.
        occupancy = load.occupancy[slot]
        prediction = self._prediction
        last_route_id = prediction.last_route_id
        num_kept = self._cost.local_hit.item(slot)
        if num_kept and prediction.is_next_turn and not occupancy.will_keep(last_route_id):
            num_kept = 0.0
        num_lost = occupancy.expected_loss(
            num_new_tokens=self._cost.num_tokens - max(num_kept, prediction.hot_length),
            continued_id=last_route_id,
            now=load.recent.now,
            reuse_rate=load.recent.reuse_rate,
        )
        return _COMPUTED_WEIGHT / load.prefill_speed.median * num_lost

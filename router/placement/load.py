"""Each worker's load and speed, in arrays, so that a thousand workers are costed at once."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from ...cache.span_size import span_bytes
from ...core.messages import GroupReport, Peer, Report, Role, WorkerRates
from .occupancy import CacheOccupancy
from .prefix_index import Hits

Column = NDArray[np.float64]  # a number for each slot
Mask = NDArray[np.bool_]  # a flag for each slot

# The `LoadTable.rates`, until some worker has measured its own.
_DEFAULT_RATES = (2000.0, 1e9, 1e9)
_DEFAULT_CAPACITY = 1 << 16  # in tokens, for a cache that does not grow with each token
_FEW_WORKERS = 8  # a loop over this many is quicker than a call of numpy
_LONG_PROMPT = (1 << 20) - 1  # every window and chunk is full at this length


class ClusterTotals(NamedTuple):
    """Totals over the workers in rotation."""

    num_prompt_workers: int  # the prefill workers, or the decode workers if there are none
    capacity: float  # in tokens
    num_answering: int = 0  # the workers of either role that can decode, which producers cannot
    num_roles: int = 1


class LoadTable:
    """A table with one column per quantity and one slot per worker.

    A worker's slot is its index in every column, and its bit in the prefix index's masks.
    """

    def __init__(self) -> None:
        self.slots: dict[Peer, int] = {}
        self.peers: dict[int, Peer] = {}
        self.groups: list[GroupReport] = []  # the model's, as the newest worker reports them
        self.in_rotation: dict[Role, Mask] = {
            "prefill": np.zeros(0, bool),
            "decode": np.zeros(0, bool),
        }
        self.has_transport = np.zeros(0, bool)  # whether it can send and pull cached prefixes
        self.is_producer = np.zeros(0, bool)
        self.capacity = np.zeros(0)  # of the cache, in tokens; 0 marks a free slot
        self.queued_tokens = np.zeros(0)  # prompt tokens that the worker has yet to compute
        self.num_running = np.zeros(0)  # answers that it has yet to finish
        self.recent_tokens = np.zeros(0)  # new tokens that it was sent; decays with each placement
        self.last_chosen_age = np.zeros(0)  # placements since it was last chosen
        self.occupancy: dict[int, CacheOccupancy] = {}  # by slot
        self.now = 0.0  # in turnovers of all the caches
        # The prompt tokens of all workers, which decay likewise. Hot prefixes are not counted.
        self.recent_reused = 0.0
        self.recent_computed = 0.0
        self.totals = ClusterTotals(0, 0)
        self._mean_weights = np.zeros((2, 0))  # by role: 1 / n for its n workers in rotation
        self._measured_rates = np.zeros((3, 0))  # like `rates`, but 0 where unmeasured
        self._rates: Column | None = None  # caches `rates`
        self._mean_prefill_speed = 0.0  # is set along with it

    @property
    def num_slots(self) -> int:
        return len(self.capacity)

    def add(self, peer: Peer, report: Report) -> int:
        """Put a worker in rotation, in the first free slot. Returns the slot."""
        if len(self.slots) == self.num_slots:
            self._append_slot()
        slot = int(self.capacity.argmin())
        self.slots[peer] = slot
        self.peers[slot] = peer
        self.groups = report.groups or self.groups  # a producer reports none
        has_full_group = any(group.reach == "full" for group in report.groups)
        if has_full_group and report.cache_tokens:
            self.capacity[slot] = report.cache_tokens
        else:
            self.capacity[slot] = _DEFAULT_CAPACITY
        self.occupancy[slot] = CacheOccupancy(
            capacity=float(self.capacity[slot]),
            state_tokens=_state_size_in_tokens(report.groups),
        )
        self.has_transport[slot] = report.transport is not None and not peer.is_producer
        self.is_producer[slot] = peer.is_producer
        self.set_in_rotation(peer, True)
        return slot

    def set_in_rotation(self, peer: Peer, in_rotation: bool) -> None:
        slot = self.slots.get(peer)
        if slot is None:
            return
        role_mask = self.in_rotation[peer.role]
        # A worker starts level with its role, or it would be sent everything until it caught up.
        self.recent_tokens[slot] = self.recent_tokens[role_mask].min() if role_mask.any() else 0
        role_mask[slot] = in_rotation

        masks = np.array([self.in_rotation["prefill"], self.in_rotation["decode"]])
        counts = masks.sum(axis=1)
        self._mean_weights = masks / np.maximum(counts, 1)[:, None]
        num_prefill, num_decode = counts
        self.totals = ClusterTotals(
            num_prompt_workers=int(num_prefill or num_decode),
            # Each role keeps its own copy of a prompt, so the larger role sets how long it lasts.
            capacity=float(max(masks @ self.capacity)),
            num_answering=int((masks & ~self.is_producer).sum()),
            num_roles=2 if num_prefill and num_decode else 1,
        )

    def remove(self, peer: Peer) -> int:
        """Free a worker's slot, and return it."""
        self.set_in_rotation(peer, False)
        self.set_rates(peer, WorkerRates())
        slot = self.slots.pop(peer)
        del self.peers[slot]
        del self.occupancy[slot]
        self.has_transport[slot] = False
        self.is_producer[slot] = False
        for column in (self.capacity, self.queued_tokens, self.num_running, self.last_chosen_age):
            column[slot] = 0
        return slot

    def set_rates(self, peer: Peer, rates: WorkerRates) -> None:
        slot = self.slots[peer]
        for row, rate in enumerate(astuple(rates)):
            is_valid = rate is not None and 0 < rate < math.inf
            self._measured_rates[row, slot] = rate if is_valid else 0
        self._rates = None

    @property
    def rates(self) -> Column:
        """Three rows: prompt tokens, transferred bytes and bytes from the store, each a second.

        A worker that has not measured a rate gets the mean of those that have.
        """
        if self._rates is None:
            self._rates = self._measured_rates.copy()
            for row, default in zip(self._rates, _DEFAULT_RATES, strict=True):
                row[row == 0] = row.sum() / np.count_nonzero(row) if row.any() else default
            self._mean_prefill_speed = float(self._rates[0].mean())
        return self._rates

    @property
    def prefill_speeds(self) -> Column:
        return self.rates[0]

    @property
    def mean_prefill_speed(self) -> float:
        return float(self.rates[0].mean()) if self._rates is None else self._mean_prefill_speed

    @property
    def reuse_rate(self) -> float:
        """The share of recent prompt tokens that were cached."""
        return self.recent_reused / max(1.0, self.recent_reused + self.recent_computed)

    def fair_recent_tokens(self, multiple: float, allowance: float) -> Column:
        """Return, for each worker, a multiple of its role's mean `recent_tokens`, plus some."""
        # A matrix product would call BLAS, which takes longer to start than this takes to run.
        means = (self._mean_weights * self.recent_tokens).sum(axis=1).tolist()
        for_prefill, for_decode = (multiple * mean + allowance for mean in means)
        return np.where(self.in_rotation["prefill"], for_prefill, for_decode)

    def to_column(self, hits: Hits) -> Column:
        """Return the length of each slot's cache hit."""
        num_slots = self.num_slots
        lengths = np.zeros(num_slots)
        for length, workers in hits:
            if workers.bit_count() <= _FEW_WORKERS:
                while workers:
                    slot = workers.bit_length() - 1
                    lengths[slot] = length
                    workers ^= 1 << slot
            else:
                packed = np.frombuffer(workers.to_bytes(num_slots // 8 + 1, "little"), np.uint8)
                bits = np.unpackbits(packed, count=num_slots, bitorder="little")
                lengths[bits.view(bool)] = length
        return lengths

    def _append_slot(self) -> None:
        self.in_rotation = {role: np.append(mask, False) for role, mask in self.in_rotation.items()}
        self.has_transport = np.append(self.has_transport, False)
        self.is_producer = np.append(self.is_producer, False)
        self.capacity = np.append(self.capacity, 0)
        self.queued_tokens = np.append(self.queued_tokens, 0)
        self.num_running = np.append(self.num_running, 0)
        self.recent_tokens = np.append(self.recent_tokens, 0)
        self.last_chosen_age = np.append(self.last_chosen_age, 0)
        self._measured_rates = np.pad(self._measured_rates, ((0, 0), (0, 1)))
        self._rates = None


def _state_size_in_tokens(groups: list[GroupReport]) -> float:
    """Return how many tokens of the full groups take as much memory as one saved state."""
    token_bytes = sum(group.span_bytes_per_token for group in groups if group.reach == "full")
    stateful = [group for group in groups if group.reach != "full"]
    return float(span_bytes(stateful, 0, _LONG_PROMPT)) / token_bytes if token_bytes else 0.0


def cheapest(costs: Column, allowed: Mask) -> int:
    """Return the allowed slot with the lowest cost."""
    return int(np.where(allowed, costs, math.inf).argmin())

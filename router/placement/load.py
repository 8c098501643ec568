"""Each worker's load and speed, in arrays, so that a thousand workers are costed at once."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...cache.span_size import span_bytes
from ...core.messages import GroupReport, Peer, Report, Role, WorkerRates
from .loss_table import LossTable
from .occupancy import CacheOccupancy
from .prefix_index import Hits
from .rates import MeasuredRate
from .recent import RecentWork

Column = NDArray[np.float64]  # a number for each slot
Mask = NDArray[np.bool_]  # a flag for each slot

TOKENS_PER_ANSWER = 256  # the load of one running answer

# These are assumed until some worker has measured its own.
_DEFAULT_PREFILL_SPEED = 2000.0
_DEFAULT_BANDWIDTH = 1e9

_DEFAULT_CAPACITY = 1 << 16  # in tokens, for a cache that does not grow with each token
_FEW_WORKERS = 48  # a loop over this many is quicker than unpacking their bits with numpy
_LONG_PROMPT = (1 << 20) - 1  # every window and chunk is full at this length


class ClusterTotals(NamedTuple):
    """Totals over the workers in rotation."""

    num_prompt_workers: int  # the prefill workers, or the decode workers if there are none
    capacity: float  # in tokens
    num_answering: int = 0  # the workers of either role that can decode, which producers cannot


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
        self.transport_bits = 0  # the same, as a mask for the prefix index
        self.is_producer = np.zeros(0, bool)
        self.capacity = np.zeros(0)  # of the cache, in tokens; 0 marks a free slot
        self.queued_tokens = np.zeros(0)  # prompt tokens that the worker has yet to compute
        self.num_running = np.zeros(0)  # answers that it has yet to finish
        self.last_chosen_age = np.zeros(0)  # placements since it was last chosen
        self.occupancy: dict[int, CacheOccupancy] = {}  # by slot
        self.losses = LossTable()
        self.recent = RecentWork()
        self.prefill_speed = MeasuredRate(_DEFAULT_PREFILL_SPEED)  # in prompt tokens a second
        self.bandwidth = MeasuredRate(_DEFAULT_BANDWIDTH)  # of KV transfers, in bytes a second
        self.store_speed = MeasuredRate(_DEFAULT_BANDWIDTH)  # in bytes a second
        self.totals = ClusterTotals(0, 0)
        self._num_in_rotation: dict[Role, int] = {"prefill": 0, "decode": 0}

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
            on_change=partial(self._update_losses, slot),
        )
        self.losses.set(slot, [])
        self.has_transport[slot] = report.transport is not None and not peer.is_producer
        self.transport_bits |= int(self.has_transport[slot]) << slot
        self.is_producer[slot] = peer.is_producer
        self.set_in_rotation(peer, True)
        return slot

    def set_in_rotation(self, peer: Peer, in_rotation: bool) -> None:
        slot = self.slots.get(peer)
        if slot is None:
            return
        self.in_rotation[peer.role][slot] = in_rotation
        self.recent.set_in_rotation(slot, peer.role, in_rotation)

        masks = np.array([self.in_rotation["prefill"], self.in_rotation["decode"]])
        num_prefill, num_decode = masks.sum(axis=1).tolist()
        self._num_in_rotation = {"prefill": num_prefill, "decode": num_decode}
        self.totals = ClusterTotals(
            num_prompt_workers=num_prefill or num_decode,
            # Each role keeps its own copy of a prompt, so the larger role sets how long it lasts.
            capacity=float(max(masks @ self.capacity)),
            num_answering=int((masks & ~self.is_producer).sum()),
        )

    def remove(self, peer: Peer) -> int:
        """Free a worker's slot, and return it."""
        self.set_in_rotation(peer, False)
        self.set_rates(peer, WorkerRates())
        slot = self.slots.pop(peer)
        del self.peers[slot]
        del self.occupancy[slot]
        self.has_transport[slot] = False
        self.transport_bits &= ~(1 << slot)
        self.is_producer[slot] = False
        for column in (self.capacity, self.queued_tokens, self.num_running, self.last_chosen_age):
            column[slot] = 0
        return slot

    def set_rates(self, peer: Peer, rates: WorkerRates) -> None:
        slot = self.slots[peer]
        self.prefill_speed.set(slot, rates.prompt_tokens_per_second)
        self.bandwidth.set(slot, rates.bytes_per_second)
        self.store_speed.set(slot, rates.store_bytes_per_second)

    def count_tokens(self) -> Column:
        """Return each worker's unfinished work, in prompt tokens."""
        return self.queued_tokens + TOKENS_PER_ANSWER * self.num_running

    def find_available(self, role: Role, avoided: set[int]) -> tuple[Mask, int]:
        """Return a new mask of a role's workers in rotation but those avoided, and their number."""
        mask = self.in_rotation[role].copy()
        num_workers = self._num_in_rotation[role]
        for slot in avoided:
            num_workers -= mask.item(slot)
            mask[slot] = False
        return mask, num_workers

    def to_column(self, hits: Hits) -> Column:
        """Return the length of each slot's cache hit."""
        num_slots = self.num_slots
        misses = (1 << num_slots) - 1
        for _, workers in hits:
            misses ^= workers
        # Most workers have the same hit, such as a system prompt, so only the others are visited.
        common, *others = sorted([*hits, (0, misses)], key=lambda hit: -hit[1].bit_count())
        lengths = np.empty(num_slots)
        lengths.fill(common[0])
        for length, workers in others:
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

    def _update_losses(self, slot: int) -> None:
        if not self.is_producer.item(slot):
            self.losses.set(slot, self.occupancy[slot].outline_loss(self.recent.now))

    def _append_slot(self) -> None:
        self.in_rotation = {role: np.append(mask, False) for role, mask in self.in_rotation.items()}
        self.has_transport = np.append(self.has_transport, False)
        self.is_producer = np.append(self.is_producer, False)
        self.capacity = np.append(self.capacity, 0)
        self.queued_tokens = np.append(self.queued_tokens, 0)
        self.num_running = np.append(self.num_running, 0)
        self.last_chosen_age = np.append(self.last_chosen_age, 0)
        self.losses.append_slot()
        self.recent.append_slot()
        for rate in (self.prefill_speed, self.bandwidth, self.store_speed):
            rate.append_slot()


def _state_size_in_tokens(groups: list[GroupReport]) -> float:
    """Return how many tokens of the full groups take as much memory as one saved state."""
    token_bytes = sum(group.span_bytes_per_token for group in groups if group.reach == "full")
    stateful = [group for group in groups if group.reach != "full"]
    return float(span_bytes(stateful, 0, _LONG_PROMPT)) / token_bytes if token_bytes else 0.0


def cheapest(costs: Column, allowed: Mask) -> int:
    """Return the allowed slot with the lowest cost."""
    return int(np.where(allowed, costs, math.inf).argmin())

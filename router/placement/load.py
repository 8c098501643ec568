"""Each worker's load and speed, in arrays, so that a thousand are priced at once."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.messages import GroupReport, Peer, Report, Role, WorkerRates
from .prefix_index import Levels

Column = NDArray[np.float64]  # a number for each slot
Flags = NDArray[np.bool_]

# Prompt tokens and bytes a second, assumed until some worker has measured its own.
_ASSUMED_SPEEDS = (2000.0, 1e9)
_ASSUMED_CAPACITY = 1 << 16  # in tokens, of a cache that is not filled token by token


class ClusterTotals(NamedTuple):
    """Of the workers that take work."""

    breadth: int  # how many share the prompts
    capacity: float


class LoadTable:
    """A worker has a slot, which is its place in every column and its bit in the index."""

    def __init__(self) -> None:
        self.slots: dict[Peer, int] = {}
        self.peers: dict[int, Peer] = {}
        self.groups: list[GroupReport] = []  # the model's, as the last worker to join has them
        self.open: dict[Role, Flags] = {role: np.zeros(0, bool) for role in ("prefill", "decode")}
        self.linked = np.zeros(0, bool)  # whether it can move spans
        self.capacity = np.zeros(0)  # in tokens
        self.queued = np.zeros(0)  # prompt tokens that it has yet to compute
        self.running = np.zeros(0)  # answers that it owes
        self.recent = np.zeros(0)  # tokens that it was sent to cache, fading as others are sent
        self.idle = np.zeros(0)  # the requests that have been placed since it was last chosen
        self.whole = ClusterTotals(0, 0)
        self._shares = np.zeros((2, 0))  # by role: 1 / n for each of its n open workers
        self._measured = np.zeros((2, 0))  # 0 where it has not
        self._speeds: Column | None = None

    def add(self, peer: Peer, report: Report) -> int:
        if len(self.slots) == len(self.capacity):
            self._widen()
        slot = self.slots[peer] = int(self.capacity.argmin())
        self.peers[slot], self.groups = peer, report.groups
        grows = any(group.reach == "full" for group in report.groups)
        self.capacity[slot] = (grows and report.cache_tokens) or _ASSUMED_CAPACITY
        self.linked[slot] = report.transport is not None
        self.offer_work(peer, True)
        return slot

    def offer_work(self, peer: Peer, offered: bool) -> None:
        if (slot := self.slots.get(peer)) is not None:
            flags = self.open[peer.role]
            # It starts level with the others, or it would be sent everything until it caught up.
            self.recent[slot] = self.recent[flags].min() if flags.any() else 0
            flags[slot] = offered
            roles = np.array([*self.open.values()])
            sizes = roles.sum(1, keepdims=True)
            self._shares = roles / np.maximum(sizes, 1)
            # Each role keeps its own copy of a prompt, so the larger one sets how long it lasts.
            self.whole = ClusterTotals(
                int(sizes[0, 0] or sizes[1, 0]), float(max(roles @ self.capacity))
            )

    def remove(self, peer: Peer) -> int:
        self.offer_work(peer, False)
        self.pace(peer, WorkerRates())
        slot = self.slots.pop(peer)
        del self.peers[slot]
        for column in (self.linked, self.capacity, self.queued, self.running, self.idle):
            column[slot] = 0
        return slot

    def pace(self, peer: Peer, pace: WorkerRates) -> None:
        speeds = pace.prompt_tokens_per_second, pace.bytes_per_second
        self._measured[:, self.slots[peer]] = [s if s and 0 < s < math.inf else 0 for s in speeds]
        self._speeds = None

    @property
    def speeds(self) -> Column:
        """Two rows: prompt tokens and bytes a second. Unmeasured workers count as typical."""
        if self._speeds is None:
            self._speeds = self._measured.copy()
            for row, assumed in zip(self._speeds, _ASSUMED_SPEEDS, strict=True):
                row[row == 0] = row.sum() / np.count_nonzero(row) if row.any() else assumed
        return self._speeds

    def mean_recent(self) -> Column:
        """For each worker, over those of its role."""
        prefill, decode = self._shares @ self.recent
        return np.where(self.open["prefill"], prefill, decode)

    def span_bytes(self, start: Column, stop: Column | int) -> Column:
        """What a worker that can resume at `start` lacks of `stop`."""
        growth, bounded = 0, 0
        for group in self.groups:
            bounded += group.span_fixed_bytes
            if group.reach == "full":
                growth += group.span_bytes_per_token
            elif group.extent:
                bounded += np.minimum(stop, group.extent) * group.span_bytes_per_token
        return ((stop - start) * growth + bounded) * (start < stop)

    def spread(self, levels: Levels) -> Column:
        """Each slot's position."""
        width = len(self.capacity)
        positions = np.zeros(width)
        for position, workers in levels:
            if workers.bit_count() == 1:
                positions[workers.bit_length() - 1] = position
            else:
                packed = np.frombuffer(workers.to_bytes(width // 8 + 1, "little"), np.uint8)
                flags = np.unpackbits(packed, count=width, bitorder="little")
                positions[flags.view(bool)] = position
        return positions

    def _widen(self) -> None:
        self.open = {role: np.append(flags, False) for role, flags in self.open.items()}
        self.linked = np.append(self.linked, False)
        self.capacity, self.queued, self.running, self.recent, self.idle = (
            np.append(column, 0)
            for column in (self.capacity, self.queued, self.running, self.recent, self.idle)
        )
        self._measured, self._speeds = np.pad(self._measured, ((0, 0), (0, 1))), None


def cheapest(prices: Column, allowed: Flags) -> int:
    return int(np.where(allowed, prices, math.inf).argmin())

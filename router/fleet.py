"""Each worker's load and speed, in arrays, so that a thousand are priced at once."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from ..core.messages import GroupReport, Pace, Peer, Report, Role
from .index import Levels

Column = NDArray[np.float64]  # a number for each slot
Flags = NDArray[np.bool_]

# Prompt tokens and bytes a second, assumed until some worker has measured its own.
_ASSUMED_SPEEDS = (2000.0, 1e9)
_ASSUMED_CAPACITY = 1 << 16


class Fleet:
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
        self.turn = np.zeros(0)  # when it was last chosen
        self._measured = np.zeros((2, 0))  # 0 where it has not
        self._speeds: Column | None = None

    def add(self, peer: Peer, report: Report) -> int:
        if len(self.slots) == len(self.capacity):
            self._widen()
        slot = self.slots[peer] = int(self.capacity.argmin())
        self.peers[slot], self.groups = peer, report.groups
        self.capacity[slot] = report.cache_tokens or _ASSUMED_CAPACITY
        self.linked[slot] = report.transport is not None
        self.offer_work(peer, True)
        return slot

    def offer_work(self, peer: Peer, offered: bool) -> None:
        if (slot := self.slots.get(peer)) is not None:
            flags = self.open[peer.role]
            # It starts level with the others, or it would be sent everything until it caught up.
            self.recent[slot] = self.recent[flags].min() if flags.any() else 0
            flags[slot] = offered

    def remove(self, peer: Peer) -> int:
        self.offer_work(peer, False)
        self.pace(peer, Pace())
        slot = self.slots.pop(peer)
        del self.peers[slot]
        for column in (self.linked, self.capacity, self.queued, self.running, self.turn):
            column[slot] = 0
        return slot

    def pace(self, peer: Peer, pace: Pace) -> None:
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

    @property
    def checkpointed(self) -> bool:
        return any(group.reach != "full" for group in self.groups)

    @property
    def breadth(self) -> int:
        """How many workers share the prompts."""
        return np.count_nonzero(self.open["prefill"]) or np.count_nonzero(self.open["decode"])

    def mean_recent(self) -> Column:
        """For each worker, over those of its role."""
        prefill, decode = (
            self.recent @ flags / max(1, flags.sum()) for flags in self.open.values()
        )
        return np.where(self.open["prefill"], prefill, decode)

    def cheapest(self, prices: Column, allowed: Flags) -> int:
        """Of equals, the one that was chosen longest ago."""
        prices = np.where(allowed, prices, math.inf)
        return int(np.where(prices == prices.min(), self.turn, math.inf).argmin())

    def span_bytes(self, start: Column, stop: Column | int) -> Column:
        """What a worker that can resume at `start` lacks of `stop`."""
        growth, bounded = 0, 0
        for group in self.groups:
            if group.reach == "full":
                growth += group.span_bytes_per_token
            else:
                bounded += np.minimum(stop, group.extent) * group.span_bytes_per_token
                bounded += group.span_fixed_bytes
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
        self.capacity, self.queued, self.running, self.recent, self.turn = (
            np.append(column, 0)
            for column in (self.capacity, self.queued, self.running, self.recent, self.turn)
        )
        self._measured, self._speeds = np.pad(self._measured, ((0, 0), (0, 1))), None

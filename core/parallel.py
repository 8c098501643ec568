"""Which rank of a worker holds what. Pure arithmetic, shared by models, caches and transfer.

Ranks count stage by stage: rank = stage * tp + TP rank. Decode context parallelism (DCP) adds no
ranks. It deals a sequence's tokens, a stripe at a time, to each `dcp` consecutive TP ranks.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from msgspec import Struct

# Tokens per stripe. It divides every block size, so no block size enters who holds a token.
STRIPE = 16


class Layout(Struct, frozen=True):
    layers: int  # of the model, and after them its drafter's
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    drafted: int = 0  # how many of the layers are the drafter's. The last stage has them all

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def place(self, rank: int) -> Place:
        return Place(self, rank)

    def places(self) -> list[Place]:
        return [Place(self, rank) for rank in range(self.ranks)]

    def stage_layers(self, stage: int) -> range:
        """Layers that are left over go to the first stages, since the last also has the head."""
        each, extra = divmod(self.layers - self.drafted, self.pp)
        first = stage * each + min(stage, extra)
        return range(first, self.layers if stage == self.pp - 1 else first + each + (stage < extra))

    @property
    def target(self) -> Layout:
        """Of the model alone."""
        return Layout(self.layers - self.drafted, self.tp, self.pp, self.dcp)

    @property
    def drafter(self) -> Layout:
        """Of the drafter alone, on the ranks of the last stage."""
        return Layout(self.drafted, self.tp, 1, self.dcp)


class Place(Struct, frozen=True):
    """One rank of a layout."""

    layout: Layout
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.rank // self.layout.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.layout.tp

    @property
    def dcp_rank(self) -> int:
        return self.rank % self.layout.dcp

    @property
    def layers(self) -> range:
        return self.layout.stage_layers(self.stage)

    def heads(self, count: int) -> range:
        """Its share of `count` heads. With more ranks than heads, neighbours hold the same one."""
        first = self.tp_rank * count // self.layout.tp
        return range(first, first + max(1, count // self.layout.tp))


def heads_split(count: int, tp: int) -> bool:
    """Whether `Place.heads` can deal them out: evenly, or each to equally many ranks."""
    return count % tp == 0 or tp % count == 0


def dealt_before(position: Any, hand: Any, hands: Any) -> Any:
    """How many of tokens [0, position) lie in stripes `hand`, `hand + hands`, and so on.

    For a token of those stripes, this is its row among them. Takes numbers or numpy arrays.
    """
    rounds, rest = np.divmod(position, STRIPE * hands)
    return rounds * STRIPE + np.minimum(np.maximum(rest - STRIPE * hand, 0), STRIPE)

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


class ParallelConfig(Struct, frozen=True):
    num_layers: int  # of the model, and after them its drafter's
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    num_draft_layers: int = (
        0  # how many of the layers are the drafter's. The last stage has them all
    )

    @property
    def world_size(self) -> int:
        return self.tp * self.pp

    def rank_info(self, rank: int) -> RankInfo:
        return RankInfo(self, rank)

    def rank_infos(self) -> list[RankInfo]:
        return [RankInfo(self, rank) for rank in range(self.world_size)]

    def stage_layers(self, stage: int) -> range:
        """Layers that are left over go to the first stages, since the last also has the head."""
        each, extra = divmod(self.num_layers - self.num_draft_layers, self.pp)
        first = stage * each + min(stage, extra)
        return range(
            first, self.num_layers if stage == self.pp - 1 else first + each + (stage < extra)
        )

    @property
    def target(self) -> ParallelConfig:
        """Of the model alone."""
        return ParallelConfig(self.num_layers - self.num_draft_layers, self.tp, self.pp, self.dcp)

    @property
    def drafter(self) -> ParallelConfig:
        """Of the drafter alone, on the ranks of the last stage."""
        return ParallelConfig(self.num_draft_layers, self.tp, 1, self.dcp)


class RankInfo(Struct, frozen=True):
    """One rank of a layout."""

    parallel: ParallelConfig
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.rank // self.parallel.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.parallel.tp

    @property
    def dcp_rank(self) -> int:
        return self.rank % self.parallel.dcp

    @property
    def layers(self) -> range:
        return self.parallel.stage_layers(self.stage)

    def heads(self, num_heads: int) -> range:
        """Its share of `count` heads. With more ranks than heads, neighbours hold the same one."""
        first = self.tp_rank * num_heads // self.parallel.tp
        return range(first, first + max(1, num_heads // self.parallel.tp))


def can_split_heads(num_heads: int, tp: int) -> bool:
    """Whether `Place.heads` can deal them out: evenly, or each to equally many ranks."""
    return num_heads % tp == 0 or tp % num_heads == 0


def local_seq_len(position: Any, dcp_rank: Any, dcp_size: Any) -> Any:
    """How many of tokens [0, position) lie in stripes `hand`, `hand + hands`, and so on.

    For a token of those stripes, this is its row among them. Takes numbers or numpy arrays.
    """
    rounds, rest = np.divmod(position, STRIPE * dcp_size)
    return rounds * STRIPE + np.minimum(np.maximum(rest - STRIPE * dcp_rank, 0), STRIPE)

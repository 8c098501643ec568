"""Which rank of a worker holds what. This arithmetic is shared by models, caches and transfer.

Ranks are numbered stage by stage: rank = stage * tp + TP rank. Decode context parallelism (DCP)
adds no ranks. Each run of `dcp` consecutive TP ranks shards a request's tokens among its members,
round-robin, a stripe at a time.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

# Tokens per stripe. It divides every block size, so a token's DCP rank does not depend on that.
STRIPE = 16


class ParallelConfig(Struct, frozen=True):
    """A worker's TP, PP and DCP sizes, and the number of layers that they divide."""

    num_layers: int  # the target model's layers, followed by the draft model's
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    num_draft_layers: int = 0  # these are all on the last stage
    expert_parallel: bool = False  # whether a TP rank holds whole experts, or a slice of each

    @property
    def world_size(self) -> int:
        return self.tp * self.pp

    def rank_info(self, rank: int) -> RankInfo:
        return RankInfo(self, rank)

    def rank_infos(self) -> list[RankInfo]:
        return [RankInfo(self, rank) for rank in range(self.world_size)]

    def stage_layers(self, stage: int) -> range:
        """Return a stage's layers. The first stages take any extra, as the last has the LM head."""
        per_stage, num_extra = divmod(self.num_layers - self.num_draft_layers, self.pp)
        first = stage * per_stage + min(stage, num_extra)
        if stage == self.pp - 1:
            return range(first, self.num_layers)
        count = per_stage + 1 if stage < num_extra else per_stage
        return range(first, first + count)

    @property
    def target(self) -> ParallelConfig:
        """The configuration of the target model alone."""
        num_layers = self.num_layers - self.num_draft_layers
        return replace(self, num_layers=num_layers, num_draft_layers=0)

    @property
    def drafter(self) -> ParallelConfig:
        """The configuration of the draft model alone, on the ranks of the last stage."""
        return replace(self, num_layers=self.num_draft_layers, num_draft_layers=0, pp=1)


class RankInfo(Struct, frozen=True):
    """One rank's coordinates in a ParallelConfig."""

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
        """Return this rank's heads. With more ranks than heads, neighbours hold the same head."""
        first = self.tp_rank * num_heads // self.parallel.tp
        return range(first, first + max(1, num_heads // self.parallel.tp))

    def experts(self, num_experts: int) -> range:
        """Return this rank's experts under expert parallelism. Ranks differ by one at most."""
        tp = self.parallel.tp
        return range(self.tp_rank * num_experts // tp, (self.tp_rank + 1) * num_experts // tp)


def can_split_heads(num_heads: int, tp: int) -> bool:
    """Whether heads divide evenly among `tp` ranks, or can each go to equally many ranks."""
    return num_heads % tp == 0 or tp % num_heads == 0


def local_seq_len(position: Any, dcp_rank: Any, dcp_size: Any) -> Any:
    """Count the tokens before `position` that a DCP rank holds.

    If the rank holds the token at `position`, this is also that token's local row. The arguments
    may be numbers or numpy arrays.
    """
    num_rounds, remainder = np.divmod(position, STRIPE * dcp_size)
    return num_rounds * STRIPE + np.minimum(np.maximum(remainder - STRIPE * dcp_rank, 0), STRIPE)

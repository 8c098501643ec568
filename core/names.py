"""The names of the files that belong to one rank: weight shards and cache checkpoints.

    weights-pp0of2-g1.safetensors
    weights-pp0of2-tp3of4-g1.safetensors
    cache-decode-dp1-pp0of2-tp3of4-dcp1of2-g7.safetensors

A name is an owner and a generation. Each tag says of how many, so layouts can share a folder.
A writer takes a new generation each time, so it never replaces a file that is still good.
These names are on people's disks: later releases must go on recognising them.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from .messages import Role
from .parallel import RankInfo

TEMPORARY = ".tmp"  # ends the name of a file until it is whole

_NAME = re.compile(
    r"(weights-ppNofN(?:-tpNofN)?|cache-(?:prefill|decode)-dpN-ppNofN-tpNofN-dcpNofN)"
    r"-g(N)\.safetensors(\.tmp)?".replace("N", "(?:0|[1-9][0-9]*)")
)


class FileName(NamedTuple):
    owner: str
    generation: int
    temporary: bool = False

    @property
    def kind(self) -> str:
        """`weights` or `cache`."""
        return self.owner.partition("-")[0]

    def __str__(self) -> str:
        return f"{self.owner}-g{self.generation}.safetensors{TEMPORARY * self.temporary}"


def weights_owner(rank_info: RankInfo) -> str:
    """Roles, replicas and DCP do not change weights. So one set is written, as DP rank 0's."""
    layout = rank_info.parallel
    stage = f"weights-pp{rank_info.stage}of{layout.pp}"
    return stage if layout.tp == 1 else f"{stage}-tp{rank_info.tp_rank}of{layout.tp}"


def cache_owner(role: Role, replica: int, rank_info: RankInfo) -> str:
    layout = rank_info.parallel
    return (
        f"cache-{role}-dp{replica}-pp{rank_info.stage}of{layout.pp}"
        f"-tp{rank_info.tp_rank}of{layout.tp}-dcp{rank_info.dcp_rank}of{layout.dcp}"
    )


def parse_file_name(name: str) -> FileName | None:
    """None for any file that no rank would have named so, which must then be left alone."""
    match = _NAME.fullmatch(name)
    return FileName(match[1], int(match[2]), bool(match[3])) if match else None

"""The names of the files that belong to one rank: weight shards and cache snapshots.

    weights-pp0of2-g1.safetensors
    weights-pp0of2-tp3of4-g1.safetensors
    cache-decode-dp1-pp0of2-tp3of4-dcp1of2-g7.safetensors

A name consists of an owner and a generation. The owner gives each index with its total, so that
several layouts can share a folder. A writer takes a new generation each time, so it never replaces
a file that is still valid. Users have these files on disk, so later releases must recognise them.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from .messages import Role
from .parallel import RankInfo

TEMPORARY = ".tmp"  # the suffix of a file that is still being written

_NAME = re.compile(
    r"(weights-ppNofN(?:-tpNofN)?|cache-(?:prefill|decode)-dpN-ppNofN-tpNofN-dcpNofN)"
    r"-g(N)\.safetensors(\.tmp)?".replace("N", "(?:0|[1-9][0-9]*)")
)


class FileName(NamedTuple):
    """A parsed file name. `str` gives the name back."""

    owner: str
    generation: int
    temporary: bool = False

    @property
    def kind(self) -> str:
        """The kind of file: `weights` or `cache`."""
        return self.owner.partition("-")[0]

    @property
    def worker(self) -> str:
        """The owner without its layout and rank, such as `cache-decode-dp1`."""
        return self.owner.partition("-pp")[0]

    def __str__(self) -> str:
        suffix = TEMPORARY if self.temporary else ""
        return f"{self.owner}-g{self.generation}.safetensors{suffix}"


def weights_owner(rank_info: RankInfo) -> str:
    """Return a weight shard's owner. It omits role, replica and DCP, which change no weight."""
    parallel = rank_info.parallel
    stage = f"weights-pp{rank_info.stage}of{parallel.pp}"
    return stage if parallel.tp == 1 else f"{stage}-tp{rank_info.tp_rank}of{parallel.tp}"


def cache_owner(role: Role, replica: int, rank_info: RankInfo) -> str:
    parallel = rank_info.parallel
    return (
        f"cache-{role}-dp{replica}-pp{rank_info.stage}of{parallel.pp}"
        f"-tp{rank_info.tp_rank}of{parallel.tp}-dcp{rank_info.dcp_rank}of{parallel.dcp}"
    )


def parse_file_name(name: str) -> FileName | None:
    """Parse a file name. None means that kvspan did not write the file, and must not touch it."""
    match = _NAME.fullmatch(name)
    return FileName(match[1], int(match[2]), bool(match[3])) if match else None

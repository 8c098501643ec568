"""Layers of one geometry share a block table. Block sizes are resolved here and nowhere else."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ..core.errors import ConfigError
from ..core.parallel import ParallelConfig, RankInfo
from .spec import KVCacheSpec, LayerCaches

# Pages of all groups lie in one pool. A page's id is its offset there, in units of this many bytes.
PAGE_UNIT = 256
_PLANE_ALIGNMENT = 64


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class KVCacheGroup:
    """A page has the same id on every rank of a worker, and holds that rank's share of one block:

    [layer of its stage][tensor][plane][head of its share][row]
    """

    name: str
    spec: KVCacheSpec  # of the whole model, before any split
    layers: tuple[int, ...]
    block_size: int  # the tokens that one block covers, over all ranks
    parallel: ParallelConfig

    @cached_property
    def dcp_size(self) -> int:
        """How many ranks a block's tokens are dealt to."""
        return self.parallel.dcp if self.spec.splits_by_token else 1

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether a sequence has one page, its slot, however long it gets."""
        return self.spec.reach == "recurrent"

    @cached_property
    def page_rows(self) -> int:
        return 1 if self.is_recurrent else self.block_size // self.dcp_size // self.spec.stride

    def layers_at(self, rank_info: RankInfo) -> tuple[int, ...]:
        stage = rank_info.layers
        return tuple(layer for layer in self.layers if layer in stage)

    @cached_property
    def plane_offsets(self) -> tuple[tuple[int, ...], ...]:
        """For each tensor, where each of its planes begins in a layer's part of a page."""
        return self._layer_plan[0]

    @cached_property
    def layer_bytes(self) -> int:
        return self._layer_plan[1]

    @cached_property
    def page_bytes(self) -> int:
        """What the stage with the most of these layers needs."""
        layers = max(len(self.layers_at(place)) for place in self.parallel.rank_infos())
        return round_up(layers * self.layer_bytes, PAGE_UNIT)

    def bytes_per_token(self, rank_info: RankInfo) -> int:
        """How fast a rank's cache grows, once every window is full."""
        if self.spec.reach != "full":
            return 0
        row = sum(len(rank_info.heads(t.num_heads)) * t.row_bytes for t in self.spec.tensors)
        return len(self.layers_at(rank_info)) * row // (self.dcp_size * self.spec.stride)

    def blocks(self, start: int, stop: int) -> range:
        """The blocks that computing tokens [start, stop) reads or writes."""
        if self.is_recurrent:
            return range(1)
        first = self.spec.rows_needed(start).start * self.spec.stride
        return range(first // self.block_size, -(-stop // self.block_size))

    def blocks_of_rows(self, rows: range) -> range:
        """The blocks that hold some rows, of which there is at least one."""
        if self.is_recurrent:
            return range(1)
        per_block = self.block_size // self.spec.stride
        return range(rows.start // per_block, (rows.stop - 1) // per_block + 1)

    def max_blocks(self, length: int, step_tokens: int) -> int:
        """The most pages held at once on the way to `length` tokens, `step` tokens at a time."""
        every = len(self.blocks(0, length))
        if not self.spec.extent:
            return every
        # A window is trimmed only up to the last confirmed token, and one more may be on its way.
        return min(every, -(-(self.spec.extent + max(step_tokens, 2) - 2) // self.block_size) + 1)

    @cached_property
    def _layer_plan(self) -> tuple[tuple[tuple[int, ...], ...], int]:
        offsets, end = [], 0
        for tensor in self.spec.tensors:
            rows = len(self.parallel.rank_info(0).heads(tensor.num_heads)) * self.page_rows
            starts = []
            for _, _, row_bytes in tensor.planes:
                starts.append(end)
                end += round_up(rows * row_bytes, _PLANE_ALIGNMENT)
            offsets.append(tuple(starts))
        return tuple(offsets), end


def build_groups(
    caches: LayerCaches,
    block_size: int,
    parallel: ParallelConfig | None = None,
    kv_dtype: str = "auto",
) -> tuple[KVCacheGroup, ...]:
    """One group per distinct geometry, in order of first appearance."""
    parallel = parallel or ParallelConfig(len(caches))
    members: dict[KVCacheSpec, list[int]] = {}
    for layer, geometries in enumerate(caches):
        for geometry in geometries:
            members.setdefault(geometry, []).append(layer)
    groups: list[KVCacheGroup] = []
    for geometry, layers in members.items():
        if block_size % geometry.stride:
            raise ConfigError(
                f"block_size: layer {layers[0]} caches one row per {geometry.stride} tokens, "
                f"so {block_size} must be a multiple of that"
            )
        if geometry.follows_kv_dtype and kv_dtype != "auto":
            tensors = tuple(replace(tensor, dtype=kv_dtype) for tensor in geometry.tensors)
            geometry = replace(geometry, tensors=tensors)
        namesakes = sum(group.spec.kind == geometry.kind for group in groups)
        name = f"{geometry.kind}-{namesakes + 1}" if namesakes else geometry.kind
        covered = block_size * parallel.dcp if geometry.splits_by_token else block_size
        groups.append(KVCacheGroup(name, geometry, tuple(layers), covered, parallel))
    return tuple(groups)

"""KV cache groups: layers with equal specs share a block table. Block sizes are resolved here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ..core.errors import ConfigError
from ..core.parallel import ParallelConfig, RankInfo
from .spec import KVCacheSpec, LayerCaches

# Pages of all groups lie in one pool. A page's id is its offset there, in units of this many bytes.
PAGE_UNIT = 256
_PLANE_ALIGNMENT = 64


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class KVCacheGroup:
    """The layers that share one spec and one block table.

    A page has the same id on every rank of a worker, and holds that rank's share of one block:

        [layer of the rank's stage][tensor][plane][head of the rank's share][row]
    """

    name: str
    spec: KVCacheSpec  # for the whole model, before any sharding
    layers: tuple[int, ...]
    block_size: int  # the tokens that one block covers, over all DCP ranks
    parallel: ParallelConfig

    @cached_property
    def dcp_size(self) -> int:
        """The number of ranks over which a block's tokens are sharded."""
        return self.parallel.dcp if self.spec.splits_by_token else 1

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether a request has a single page, updated in place, however long it gets."""
        return self.spec.reach == "recurrent"

    @cached_property
    def page_rows(self) -> int:
        return 1 if self.is_recurrent else self.block_size // self.dcp_size // self.spec.stride

    def layers_at(self, rank_info: RankInfo) -> tuple[int, ...]:
        """Return the group's layers that are in a rank's pipeline stage."""
        stage_layers = rank_info.layers
        return tuple(layer for layer in self.layers if layer in stage_layers)

    @cached_property
    def plane_offsets(self) -> tuple[tuple[int, ...], ...]:
        """For each tensor, the byte offset of each of its planes in one layer's part of a page."""
        return self._offsets_and_layer_bytes[0]

    @cached_property
    def layer_bytes(self) -> int:
        """The size of one layer's part of a page."""
        return self._offsets_and_layer_bytes[1]

    @cached_property
    def page_bytes(self) -> int:
        """The size of a page, which must suit the stage with the most layers of this group."""
        max_layers = max(len(self.layers_at(rank)) for rank in self.parallel.rank_infos())
        return round_up(max_layers * self.layer_bytes, PAGE_UNIT)

    def bytes_per_token(self, rank_info: RankInfo) -> int:
        """Return the bytes that each token adds on a rank, once every window is full."""
        if self.spec.reach != "full":
            return 0
        row_bytes = sum(
            len(rank_info.heads(tensor.num_heads)) * tensor.row_bytes
            for tensor in self.spec.tensors
        )
        return len(self.layers_at(rank_info)) * row_bytes // (self.dcp_size * self.spec.stride)

    def blocks(self, start: int, stop: int) -> range:
        """Return the blocks that are read or written to compute tokens [start, stop)."""
        if self.is_recurrent:
            return range(1)
        first_token = self.spec.rows_needed(start).start * self.spec.stride
        return range(first_token // self.block_size, -(-stop // self.block_size))

    def blocks_of_rows(self, rows: range) -> range:
        """Return the blocks that hold a range of rows, which must not be empty."""
        if self.is_recurrent:
            return range(1)
        rows_per_block = self.block_size // self.spec.stride
        return range(rows.start // rows_per_block, (rows.stop - 1) // rows_per_block + 1)

    def max_blocks(self, length: int, step_tokens: int) -> int:
        """Return the most blocks held at once to compute `length` tokens, `step_tokens` a step."""
        num_blocks = len(self.blocks(0, length))
        if not self.spec.extent:
            return num_blocks
        # A window is trimmed only up to the last confirmed token, and one more may be in flight.
        max_tokens = self.spec.extent + max(step_tokens, 2) - 2
        return min(num_blocks, ceil_div(max_tokens, self.block_size) + 1)

    @cached_property
    def _offsets_and_layer_bytes(self) -> tuple[tuple[tuple[int, ...], ...], int]:
        offsets = []
        end = 0
        for tensor in self.spec.tensors:
            num_rows = len(self.parallel.rank_info(0).heads(tensor.num_heads)) * self.page_rows
            starts = []
            for _, _, row_bytes in tensor.planes:
                starts.append(end)
                end += round_up(num_rows * row_bytes, _PLANE_ALIGNMENT)
            offsets.append(tuple(starts))
        return tuple(offsets), end


def build_groups(
    caches: LayerCaches,
    block_size: int,
    parallel: ParallelConfig | None = None,
    kv_dtype: str = "auto",
) -> tuple[KVCacheGroup, ...]:
    """Return one group for each distinct spec, in order of first appearance."""
    parallel = parallel or ParallelConfig(len(caches))
    layers_by_spec: dict[KVCacheSpec, list[int]] = {}
    for layer, specs in enumerate(caches):
        for spec in specs:
            layers_by_spec.setdefault(spec, []).append(layer)

    groups: list[KVCacheGroup] = []
    for spec, layers in layers_by_spec.items():
        if block_size % spec.stride:
            raise ConfigError(
                f"block_size: layer {layers[0]} caches one row per {spec.stride} tokens, "
                f"so {block_size} must be a multiple of that"
            )
        if spec.follows_kv_dtype and kv_dtype != "auto":
            tensors = tuple(replace(tensor, dtype=kv_dtype) for tensor in spec.tensors)
            spec = replace(spec, tensors=tensors)
        num_same_kind = sum(group.spec.kind == spec.kind for group in groups)
        group = KVCacheGroup(
            name=f"{spec.kind}-{num_same_kind + 1}" if num_same_kind else spec.kind,
            spec=spec,
            layers=tuple(layers),
            block_size=block_size * parallel.dcp if spec.splits_by_token else block_size,
            parallel=parallel,
        )
        groups.append(group)
    return tuple(groups)

"""Layers of one geometry share a block table. Block sizes are resolved here and nowhere else."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ..core.errors import ConfigError
from ..core.parallel import Layout, Place
from .spec import Geometry, LayerCaches

# Pages of all groups lie in one pool. A page's id is its offset there, in units of this many bytes.
PAGE_UNIT = 256
_PLANE_ALIGNMENT = 64


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Group:
    """A page has the same id on every rank of a worker, and holds that rank's share of one block:

    [layer of its stage][tensor][plane][head of its share][row]
    """

    name: str
    geometry: Geometry  # of the whole model, before any split
    layers: tuple[int, ...]
    block_size: int  # the tokens that one block covers, over all ranks
    layout: Layout

    @cached_property
    def dcp(self) -> int:
        """How many ranks a block's tokens are dealt to."""
        return self.layout.dcp if self.geometry.splits_by_token else 1

    @cached_property
    def in_place(self) -> bool:
        """Whether a sequence has one page, its slot, however long it gets."""
        return self.geometry.reach == "recurrent"

    @cached_property
    def page_rows(self) -> int:
        return 1 if self.in_place else self.block_size // self.dcp // self.geometry.stride

    def layers_at(self, place: Place) -> tuple[int, ...]:
        stage = place.layers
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
        layers = max(len(self.layers_at(place)) for place in self.layout.places())
        return round_up(layers * self.layer_bytes, PAGE_UNIT)

    def bytes_per_token(self, place: Place) -> int:
        """How fast a rank's cache grows, once every window is full."""
        if self.geometry.reach != "full":
            return 0
        row = sum(len(place.heads(t.heads)) * t.row_bytes for t in self.geometry.tensors)
        return len(self.layers_at(place)) * row // (self.dcp * self.geometry.stride)

    def blocks(self, start: int, stop: int) -> range:
        """The blocks that computing tokens [start, stop) reads or writes."""
        if self.in_place:
            return range(1)
        first = self.geometry.rows_needed(start).start * self.geometry.stride
        return range(first // self.block_size, -(-stop // self.block_size))

    def blocks_of(self, rows: range) -> range:
        """The blocks that hold some rows, of which there is at least one."""
        if self.in_place:
            return range(1)
        per_block = self.block_size // self.geometry.stride
        return range(rows.start // per_block, (rows.stop - 1) // per_block + 1)

    def most_blocks(self, length: int, step: int) -> int:
        """The most pages held at once on the way to `length` tokens, `step` tokens at a time."""
        every = len(self.blocks(0, length))
        if not self.geometry.extent:
            return every
        # A window is trimmed only up to the last confirmed token, and one more may be on its way.
        return min(every, -(-(self.geometry.extent + max(step, 2) - 2) // self.block_size) + 1)

    @cached_property
    def _layer_plan(self) -> tuple[tuple[tuple[int, ...], ...], int]:
        offsets, end = [], 0
        for tensor in self.geometry.tensors:
            rows = len(self.layout.place(0).heads(tensor.heads)) * self.page_rows
            starts = []
            for _, _, row_bytes in tensor.planes:
                starts.append(end)
                end += round_up(rows * row_bytes, _PLANE_ALIGNMENT)
            offsets.append(tuple(starts))
        return tuple(offsets), end


def form_groups(
    caches: LayerCaches, block_size: int, layout: Layout | None = None, kv_dtype: str = "auto"
) -> tuple[Group, ...]:
    """One group per distinct geometry, in order of first appearance."""
    layout = layout or Layout(len(caches))
    members: dict[Geometry, list[int]] = {}
    for layer, geometries in enumerate(caches):
        for geometry in geometries:
            members.setdefault(geometry, []).append(layer)
    groups: list[Group] = []
    for geometry, layers in members.items():
        if block_size % geometry.stride:
            raise ConfigError(
                f"block_size: layer {layers[0]} caches one row per {geometry.stride} tokens, "
                f"so {block_size} must be a multiple of that"
            )
        if geometry.follows_kv_dtype and kv_dtype != "auto":
            tensors = tuple(replace(tensor, dtype=kv_dtype) for tensor in geometry.tensors)
            geometry = replace(geometry, tensors=tensors)
        namesakes = sum(group.geometry.kind == geometry.kind for group in groups)
        name = f"{geometry.kind}-{namesakes + 1}" if namesakes else geometry.kind
        covered = block_size * layout.dcp if geometry.splits_by_token else block_size
        groups.append(Group(name, geometry, tuple(layers), covered, layout))
    return tuple(groups)

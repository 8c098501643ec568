"""Layers of one geometry share a block table. Block sizes are resolved here and nowhere else."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ..core.errors import ConfigError
from .geometry import Geometry, LayerCaches

# Pages of all groups lie in one pool. A page's id is its offset there, in units of this many bytes.
PAGE_UNIT = 256
_TENSOR_ALIGNMENT = 64


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Group:
    """A page holds one block of every layer: [layer][tensor][head][rows of the block]."""

    name: str
    geometry: Geometry
    layers: tuple[int, ...]
    block_size: int  # tokens per page; 1 for a recurrent group, whose only page is its slot

    @cached_property
    def block_rows(self) -> int:
        return self.block_size // self.geometry.stride

    @cached_property
    def tensor_offsets(self) -> tuple[int, ...]:
        """Where each tensor begins in a layer's part of a page, and last, where that part ends."""
        offsets = [0]
        for tensor in self.geometry.tensors:
            size = tensor.heads * self.block_rows * tensor.row_bytes
            offsets.append(offsets[-1] + round_up(size, _TENSOR_ALIGNMENT))
        return tuple(offsets)

    @cached_property
    def page_bytes(self) -> int:
        return round_up(len(self.layers) * self.tensor_offsets[-1], PAGE_UNIT)

    @cached_property
    def in_place(self) -> bool:
        return self.geometry.reach == "recurrent"

    def blocks(self, start: int, stop: int) -> range:
        """The blocks that computing tokens [start, stop) reads or writes."""
        if self.in_place:
            return range(1)
        first = self.geometry.rows_needed(start).start // self.block_rows
        return range(first, -(-stop // self.block_size))

    def most_blocks(self, length: int, step: int) -> int:
        """The most pages held at once on the way to `length` tokens, `step` tokens at a time."""
        every = len(self.blocks(0, length))
        if not self.geometry.extent:
            return every
        return min(every, -(-(self.geometry.extent + step - 2) // self.block_size) + 1)


def form_groups(caches: LayerCaches, block_size: int) -> tuple[Group, ...]:
    """One group per distinct geometry, in order of first appearance."""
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
        namesakes = sum(group.geometry.kind == geometry.kind for group in groups)
        name = f"{geometry.kind}-{namesakes + 1}" if namesakes else geometry.kind
        size = 1 if geometry.reach == "recurrent" else block_size
        groups.append(Group(name, geometry, tuple(layers), size))
    return tuple(groups)

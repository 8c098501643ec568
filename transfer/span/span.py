"""The rows that a span must hold, on which its sender and its receiver have to agree."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import xxhash

from ...cache.groups import KVCacheGroup
from .manifest import SpanEntry

# By group and tensor: the dtype in which a span travels, which is the sender's.
Dtypes = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Span:
    """The KV cache that resumes a request at `stop`, in terms of one worker's cache groups."""

    groups: tuple[KVCacheGroup, ...]
    fingerprint: str
    token_hash: str
    stop: int
    start: int = 0  # the receiver already has the full-attention groups up to this position
    window_start: int = 0  # and the window groups up to this one
    has_state: bool = True  # if not, the span has only the full-attention groups

    @cached_property
    def rows(self) -> list[range]:
        """The rows that the span holds, by group."""
        starts = {"full": self.start, "recurrent": 0}
        rows = []
        for group in self.groups:
            needed = group.spec.rows_needed(self.stop)
            first_missing = starts.get(group.spec.reach, self.window_start) // group.spec.stride
            if not self.has_state and group.spec.reach != "full":
                first_missing = needed.stop
            rows.append(range(max(needed.start, first_missing), needed.stop))
        return rows

    @cached_property
    def checksum_seed(self) -> int:
        """The seed of every checksum, which keeps another span's rows from passing for these."""
        return xxhash.xxh32_intdigest(f"{self.fingerprint} {self.token_hash}".encode())

    def first_token(self, group: int) -> int:
        """Return the first position for which the span holds rows of a group."""
        return self.rows[group].start * self.groups[group].spec.stride

    def entries(self, dtypes: Dtypes) -> tuple[SpanEntry, ...]:
        """Return the manifest's entries for this span, if it is sent in `dtypes`."""
        # The layers of a group differ only in their number, so the other fields are built once.
        fields = {}
        for g, (group, rows) in enumerate(zip(self.groups, self.rows, strict=True)):
            for t, tensor in enumerate(group.spec.tensors):
                axes = ("head", "token", *tensor.axes)
                shape = (tensor.num_heads, len(rows), *tensor.shape)
                fields[g, t] = (tensor.name, axes, shape, dtypes[g][t], rows.start)
        return tuple(SpanEntry(layer, *fields[g, t]) for layer, g, t in layer_order(self.groups))


def cache_dtypes(groups: tuple[KVCacheGroup, ...]) -> Dtypes:
    """Return the dtypes in which the groups' own pages store their tensors."""
    return tuple(tuple(tensor.dtype for tensor in group.spec.tensors) for group in groups)


@lru_cache(maxsize=16)
def layer_order(groups: tuple[KVCacheGroup, ...]) -> tuple[tuple[int, int, int], ...]:
    """Return (layer, group index, tensor index) for every entry, in model-layer order."""
    order = []
    for g, group in enumerate(groups):
        for layer in group.layers:
            order += [(layer, g, t) for t in range(len(group.spec.tensors))]
    return tuple(sorted(order))


def rows_in_range(group: KVCacheGroup, first_row: int, start: int, stop: int) -> range:
    """Return the rows that tokens [start, stop) complete, in a span that begins at `first_row`."""
    stride = group.spec.stride
    return range(max(first_row, start // stride), stop // stride)

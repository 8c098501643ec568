"""What a span of some tokens must hold, whoever sends or receives it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import xxhash

from ...cache.groups import KVCacheGroup
from .manifest import SpanEntry


@dataclass(frozen=True)
class Span:
    """The cache that resumes a sequence at `stop`, as one worker's groups see it."""

    groups: tuple[KVCacheGroup, ...]
    fingerprint: str
    token_hash: str
    stop: int
    # What the receiver has already: its growing groups up to here, and its windows.
    start: int = 0
    window_start: int = 0

    @cached_property
    def rows(self) -> list[range]:
        """By group."""
        found = []
        for geometry in (group.spec for group in self.groups):
            needed = geometry.rows_needed(self.stop)
            since = {"full": self.start, "recurrent": 0}.get(geometry.reach, self.window_start)
            found.append(range(max(needed.start, since // geometry.stride), needed.stop))
        return found

    @cached_property
    def checksum_seed(self) -> int:
        """Enters every checksum, so that no other span's rows can pass for these."""
        return xxhash.xxh32_intdigest(f"{self.fingerprint} {self.token_hash}".encode())

    def first_token(self, group: int) -> int:
        return self.rows[group].start * self.groups[group].spec.stride

    def entries(self, dtypes: Dtypes) -> tuple[SpanEntry, ...]:
        fields = [
            [
                (
                    t.name,
                    ("head", "token", *t.axes),
                    (t.num_heads, len(rows), *t.shape),
                    dtype,
                    rows.start,
                )
                for t, dtype in zip(group.spec.tensors, own, strict=True)
            ]
            for group, rows, own in zip(self.groups, self.rows, dtypes, strict=True)
        ]
        return tuple(SpanEntry(layer, *fields[g][t]) for layer, g, t in layer_order(self.groups))


# The dtype that each tensor of each group travels in, which is the sender's.
Dtypes = tuple[tuple[str, ...], ...]


def cache_dtypes(groups: tuple[KVCacheGroup, ...]) -> Dtypes:
    return tuple(tuple(tensor.dtype for tensor in group.spec.tensors) for group in groups)


@lru_cache(maxsize=16)
def layer_order(groups: tuple[KVCacheGroup, ...]) -> tuple[tuple[int, int, int], ...]:
    """Layer, group and tensor of every entry, in model-layer order."""
    return tuple(
        sorted(
            (layer, g, t)
            for g, group in enumerate(groups)
            for layer in group.layers
            for t in range(len(group.spec.tensors))
        )
    )


def rows_in_range(group: KVCacheGroup, first_row: int, start: int, stop: int) -> range:
    """The rows that tokens [start, stop) complete, of a span that begins at `first_row`."""
    stride = group.spec.stride
    return range(max(first_row, start // stride), stop // stride)

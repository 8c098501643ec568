"""How a span's dense entries correspond to one worker's paged groups, in either direction."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from ..cache.groups import Group
from ..cache.holding import Holding
from .manifest import VERSION, Chunk, Entry, Manifest, hash_tokens

CHECKSUM_BYTES = 4
_CUT = 16  # tokens; chunks are cut at multiples of this, as pages are


@dataclass(frozen=True)
class Copy:
    """The rows of one of a group's tensors that one chunk holds."""

    group: int
    tensor: int
    layers: slice  # of the group's layers
    rows: range
    pages: list[int]  # of the blocks that those rows touch
    offsets: np.ndarray  # per layer: of the rows and of the checksums in the chunk; then the salt


def blocks_of(group: Group, rows: range) -> range:
    if group.in_place:
        return range(1)
    return range(rows.start // group.block_rows, (rows.stop - 1) // group.block_rows + 1)


class SpanLayout:
    """The span that resumes a sequence after `tokens`, as this worker would hold it."""

    def __init__(self, groups: tuple[Group, ...], fingerprint: str, tokens: list[int]) -> None:
        self.groups, self.fingerprint = groups, fingerprint
        self.token_hash, self.stop = hash_tokens(tokens), len(tokens)
        self.rows = [group.geometry.rows_needed(self.stop) for group in groups]
        order = sorted(
            (layer, g, t, index)
            for g, group in enumerate(groups)
            for index, layer in enumerate(group.layers)
            for t in range(len(group.geometry.tensors))
        )
        entries, table = [], []
        for layer, g, t, index in order:
            spec, rows = groups[g].geometry.tensors[t], self.rows[g]
            axes, shape = ("head", "token", *spec.axes), (spec.heads, len(rows), *spec.shape)
            entries.append(Entry(layer, spec.name, axes, shape, spec.dtype, rows.start))
            identity = f"{fingerprint}/{self.token_hash}/{layer}/{spec.name}"
            salt = xxhash.xxh32_intdigest(identity.encode())
            table.append((g, t, index, spec.heads, spec.row_bytes, salt))
        self.entries = tuple(entries)
        # One item per entry.
        self._group, self._tensor, self._index, self._heads, self._row_bytes, self.salts = np.array(
            table, np.int64
        ).T

    @property
    def first_token(self) -> int:
        """No layer needs anything of the tokens before this one."""
        return min(self._first_token(g) for g in range(len(self.groups)))

    @property
    def group_bytes(self) -> dict[str, int]:
        return {
            group.name: len(group.layers) * len(rows) * group.geometry.row_bytes
            for group, rows in zip(self.groups, self.rows, strict=True)
        }

    def manifest(self, chunk_bytes: int) -> Manifest:
        """Describe the span in chunks of at most `chunk_bytes`, unless one entry alone has more."""
        chunks = []
        for start, stop in itertools.pairwise(self._cuts(chunk_bytes)):
            payload, sums = self.sizes(start, stop)
            ends = np.cumsum(payload + sums)
            first = 0
            while first < len(ends):
                room = chunk_bytes + (ends[first - 1] if first else 0)
                last = max(first + 1, int(np.searchsorted(ends, room, "right")))
                chunks.append(Chunk(start, stop, first, offsets_of(payload[first:last])))
                first = last
        return Manifest(
            VERSION, self.fingerprint, self.token_hash, 0, self.stop, self.entries, tuple(chunks)
        )

    def clip(self, group: int, start: int, stop: int) -> range:
        """The rows of the span that tokens [start, stop) complete."""
        stride = self.groups[group].geometry.stride
        return range(max(self.rows[group].start, start // stride), stop // stride)

    def sizes(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """For each entry, the bytes of rows and of checksums that tokens [start, stop) take."""
        counts = np.array([len(self.clip(g, start, stop)) for g in range(len(self.groups))])
        rows = counts[self._group] * self._heads
        return rows * self._row_bytes, rows * CHECKSUM_BYTES

    def staged_bytes(self, chunk: Chunk) -> int:
        return chunk.offsets[-1] + int(self.sizes(chunk.start, chunk.stop)[1][chunk.entries].sum())

    def copies(self, chunk: Chunk, holding: Holding) -> Iterator[Copy]:
        """Split a sound chunk by group and tensor."""
        part = chunk.entries
        sums = chunk.offsets[-1] + np.array(
            offsets_of(self.sizes(chunk.start, chunk.stop)[1][part])
        )
        offsets = np.column_stack((chunk.offsets[:-1], sums[:-1], self.salts[part]))
        for g, group in enumerate(self.groups):
            if not (rows := self.clip(g, chunk.start, chunk.stop)):
                continue
            pages = holding.pages(g, blocks_of(group, rows))
            for t in range(len(group.geometry.tensors)):
                members = (self._group[part] == g) & (self._tensor[part] == t)
                if len(layers := self._index[part][members]):
                    span = slice(int(layers[0]), int(layers[-1]) + 1)
                    yield Copy(g, t, span, rows, pages, offsets[members])

    def _first_token(self, group: int) -> int:
        return self.rows[group].start * self.groups[group].geometry.stride

    def _cuts(self, chunk_bytes: int) -> list[int]:
        """Token boundaries. Pieces get shorter where a window begins to add to each token."""
        rates: dict[int, int] = {self.first_token // _CUT * _CUT: 0}
        for g, group in enumerate(self.groups):
            if self.rows[g] and not group.in_place:
                checksums = CHECKSUM_BYTES * sum(spec.heads for spec in group.geometry.tensors)
                rate = len(group.layers) * (group.geometry.row_bytes + checksums)
                begin = self._first_token(g) // _CUT * _CUT
                rates[begin] = rates.get(begin, 0) + -(-rate // group.geometry.stride)
        cuts, rate = [], 0
        for begin, end in itertools.pairwise([*sorted(rates), self.stop]):
            rate += rates[begin]
            tokens = chunk_bytes // max(rate, 1)
            cuts += range(begin, end, tokens // _CUT * _CUT or max(tokens, 1))
        return [*cuts, self.stop]


def offsets_of(sizes: np.ndarray) -> tuple[int, ...]:
    return (0, *sizes.cumsum().tolist())

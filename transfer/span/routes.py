"""A manifest's parts, checked against a model's groups: who reads each, and how large it is.

None of this depends on a span's tokens, so it is worked out once for a pair of layouts.

Shapes: C chunks, P parts, N pieces.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec.structs import astuple

from ...cache.groups import KVCacheGroup
from ...core.dtypes import row_planes
from ...core.parallel import STRIPE, ParallelConfig, local_seq_len
from .manifest import CHECKSUM_BYTES, Cut, Piece, SpanError, SpanPart
from .reshard import ranks_holding
from .span import Dtypes, Span, layer_order
from .work import TensorSlice

_PART_ALIGNMENT = 64
_MOST_HANDS = 4096


class Routes:
    def __init__(
        self,
        groups: tuple[KVCacheGroup, ...],
        dtypes: Dtypes,
        parts: tuple[SpanPart, ...],
        holders: int,
        receiver: ParallelConfig,
    ) -> None:
        self.groups, self.dtypes, self.parts = groups, dtypes, parts
        self.strips = _resolve(groups, dtypes, parts)
        _check_coverage(groups, [strip for strips in self.strips for strip in strips])
        # For each rank of either side, the indices of its parts.
        self.sent: list[list[int]] = [[] for _ in range(holders)]
        self.read: list[list[int]] = [[] for _ in range(receiver.world_size)]
        for index, (part, strips) in enumerate(zip(parts, self.strips, strict=True)):
            if not 0 <= part.sender_rank < holders:
                raise SpanError(
                    f"{name_of(part.pieces[0])}: holder {part.sender_rank} of {holders}"
                )
            self.sent[part.sender_rank].append(index)
            for rank in _readers(groups, strips, receiver):
                self.read[rank].append(index)

        flat = [strip for strips in self.strips for strip in strips]
        self._group, self._hand, self._hands, self._row_bytes = np.array(
            [(s.group, s.piece.dcp_rank, s.piece.dcp_size, _row_bytes(groups, s)) for s in flat]
        ).T
        self._part_starts = np.cumsum([0, *map(len, self.strips[:-1])])
        self._layers_before = np.zeros((receiver.num_layers + 1, len(flat)), np.int64)
        for index, strip in enumerate(flat):
            self._layers_before[np.array(strip.piece.layers) + 1, index] = 1
        self._layers_before = self._layers_before.cumsum(0)

    def sizes(self, span: Span, cuts: Sequence[Cut]) -> np.ndarray:
        """[C, P]: the bytes of each part in each cut, checksums included."""
        start, stop, first_layer, stop_layer = np.array(list(map(astuple, cuts))).T
        stride = np.array([group.spec.stride for group in self.groups])[self._group]
        first_row = np.array([rows.start for rows in span.rows])[self._group]
        low = np.maximum(start[:, None] // stride, first_row)
        high = np.maximum(stop[:, None] // stride, low)
        rows = local_seq_len(high, self._hand, self._hands) - local_seq_len(
            low, self._hand, self._hands
        )
        layers = self._layers_before[stop_layer] - self._layers_before[first_layer]
        return np.add.reduceat(rows * layers * self._row_bytes, self._part_starts, axis=1)

    def tokens_within(self, span: Span, before: int, limit: int) -> tuple[int, int]:
        """How many tokens fit in `limit` bytes a rank, of the groups that begin before `before`.

        Also the unit in which that holds. A slice of fewer tokens must be a multiple of it.
        """
        growing = np.array(
            [
                (span.first_token(g) < before and not group.is_recurrent) / group.spec.stride
                for g, group in enumerate(self.groups)
            ]
        )
        per_round = growing[self._group] * self._layers_before[-1] * self._row_bytes
        hands = int(self._hands.max())

        def most(rates: np.ndarray) -> float:
            by_part = np.add.reduceat(rates, self._part_starts)
            return max(1.0, *(by_part[parts].sum() for parts in self.sent + self.read))

        room = limit - _PART_ALIGNMENT * max(map(len, self.sent + self.read))
        # Ranks get equal shares only of whole rounds of stripes. Of less, one may get it all.
        rounds = int(room / most(per_round / self._hands)) // (STRIPE * hands)
        if rounds:
            return rounds * STRIPE * hands, STRIPE * hands
        return max(1, int(room / most(per_round))), 1

    def offsets(self, sizes: np.ndarray) -> np.ndarray:
        """[C, P]: where each part begins in its holder's buffer."""
        offsets = np.empty_like(sizes)
        for parts in self.sent:
            offsets[:, parts] = pack(sizes, parts)[:, :-1]
        return offsets

    def group_bytes(self, span: Span) -> dict[str, int]:
        """The span's payload, each row counted once."""
        return {
            group.name: len(group.layers)
            * len(rows)
            * sum(
                tensor.num_heads * size
                for tensor, dtype in zip(group.spec.tensors, dtypes, strict=True)
                for _, _, size in row_planes(dtype, tensor.width)
            )
            for group, rows, dtypes in zip(self.groups, span.rows, self.dtypes, strict=True)
        }


get_routes = lru_cache(maxsize=64)(Routes)


def pack(sizes: np.ndarray, parts: list[int]) -> np.ndarray:
    """[C, len(parts) + 1]: where each of one rank's parts begins in its buffer, and the end."""
    bounds = np.zeros((len(sizes), len(parts) + 1), np.int64)
    bounds[:, 1:] = (-(-sizes[:, parts] // _PART_ALIGNMENT) * _PART_ALIGNMENT).cumsum(1)
    return bounds


def largest_buffers(sizes: np.ndarray, ranks: list[list[int]]) -> np.ndarray:
    """[C]: the most that any of some ranks, each given by its parts, stages for each cut."""
    return np.max([pack(sizes, parts)[:, -1] for parts in ranks], axis=0)


def name_of(piece: Piece) -> str:
    return f"layer {piece.layers[0]} {piece.name}"


def _row_bytes(groups: tuple[KVCacheGroup, ...], strip: TensorSlice) -> int:
    """Of one token in one layer."""
    width = groups[strip.group].spec.tensors[strip.tensor].width
    return strip.piece.num_heads * sum(
        size + CHECKSUM_BYTES for *_, size in row_planes(strip.dtype, width)
    )


def _resolve(
    groups: tuple[KVCacheGroup, ...], dtypes: Dtypes, parts: tuple[SpanPart, ...]
) -> list[tuple[TensorSlice, ...]]:
    homes = {(layer, groups[g].spec.tensors[t].name): (g, t) for layer, g, t in layer_order(groups)}

    def resolve(piece: Piece) -> TensorSlice:
        if (piece.layers[0], piece.name) not in homes:
            raise SpanError(f"{name_of(piece)}: a piece of a tensor that the model does not have")
        g, t = homes[piece.layers[0], piece.name]
        geometry, first = groups[g].spec, groups[g].layers.index(piece.layers[0])
        if piece.layers != groups[g].layers[first : first + len(piece.layers)]:
            raise SpanError(f"{name_of(piece)}: layers {piece.layers} are not a run of like ones")
        stop, heads = piece.first_head + piece.num_heads, geometry.tensors[t].num_heads
        if not 0 <= piece.first_head < stop <= heads:
            raise SpanError(f"{name_of(piece)}: heads [{piece.first_head}, {stop}) of {heads}")
        if (
            not 0
            <= piece.dcp_rank
            < piece.dcp_size
            <= (_MOST_HANDS if geometry.splits_by_token else 1)
        ):
            raise SpanError(
                f"{name_of(piece)}: cannot have stripe {piece.dcp_rank} of {piece.dcp_size}"
            )
        return TensorSlice(g, t, dtypes[g][t], piece)

    for index, part in enumerate(parts):
        if not (part.pieces and all(piece.layers for piece in part.pieces)):
            raise SpanError(f"part {index}: it, or one of its pieces, has no layer")
    return [tuple(map(resolve, part.pieces)) for part in parts]


def _check_coverage(groups: tuple[KVCacheGroup, ...], strips: list[TensorSlice]) -> None:
    """Every head of every token of every layer lies in exactly one piece."""
    for g, group in enumerate(groups):
        for t, tensor in enumerate(group.spec.tensors):
            pieces = [s.piece for s in strips if (s.group, s.tensor) == (g, t)]
            hands = pieces[0].dcp_size if pieces else 1
            counts = np.zeros((len(group.layers), tensor.num_heads, hands), int)
            for piece in pieces:
                if piece.dcp_size != hands:
                    raise SpanError(
                        f"{name_of(piece)}: stripes in {piece.dcp_size} and {hands} hands"
                    )
                first, head = group.layers.index(piece.layers[0]), piece.first_head
                counts[
                    first : first + len(piece.layers), head : head + piece.num_heads, piece.dcp_rank
                ] += 1
            for index, head, hand in np.argwhere(counts != 1)[:1]:
                fault = "overlap" if counts[index, head, hand] else "gap"
                where = f"layer {group.layers[index]} {tensor.name}"
                raise SpanError(f"{where}: {fault} in coverage, at head {head}, stripe {hand}")


def _readers(
    groups: tuple[KVCacheGroup, ...], strips: tuple[TensorSlice, ...], layout: ParallelConfig
) -> Sequence[int]:
    """The receiving ranks that need a part. Each must need all of it."""
    readers = None
    for strip in strips:
        piece, geometry = strip.piece, groups[strip.group].spec
        heads = geometry.tensors[strip.tensor].num_heads
        ranks = ranks_holding(piece, heads, geometry.splits_by_token, layout)
        place = layout.rank_info(ranks[0]) if ranks else None
        if (
            place is None
            or piece.layers[-1] not in place.layers
            or piece.first_head + piece.num_heads > place.heads(heads).stop
            or (geometry.splits_by_token and piece.dcp_size % layout.dcp)
            or readers not in (None, ranks)
        ):
            raise SpanError(f"{name_of(piece)}: its part is not cut for the receiver's layout")
        readers = ranks
    return readers or ()

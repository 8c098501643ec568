"""Checks a manifest's parts against a model's cache groups, and finds their readers and sizes.

The routes do not depend on a span's tokens, so they are computed once for a pair of layouts.

Shapes: C chunks, P parts, N pieces, L layers.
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
_MAX_DCP_SIZE = 4096


class Routes:
    """The ranks that send and read each part of a span, and each part's size in any cut.

    Construction raises SpanError unless the parts cover the cache exactly once, and are split for
    the receiver's layout.
    """

    def __init__(
        self,
        groups: tuple[KVCacheGroup, ...],
        dtypes: Dtypes,
        parts: tuple[SpanPart, ...],
        num_senders: int,
        receiver: ParallelConfig,
    ) -> None:
        self.groups = groups
        self.dtypes = dtypes
        self.parts = parts
        self.slices = _resolve_parts(groups, dtypes, parts)  # by part
        all_slices = [tensor_slice for slices in self.slices for tensor_slice in slices]
        _check_coverage(groups, all_slices)

        # By rank of each side: the indices of the parts that it sends or reads.
        self.parts_by_sender: list[list[int]] = [[] for _ in range(num_senders)]
        self.parts_by_receiver: list[list[int]] = [[] for _ in range(receiver.world_size)]
        for index, (part, slices) in enumerate(zip(parts, self.slices, strict=True)):
            if not 0 <= part.sender_rank < num_senders:
                where = describe_piece(part.pieces[0])
                raise SpanError(f"{where}: sending rank {part.sender_rank} of {num_senders}")
            self.parts_by_sender[part.sender_rank].append(index)
            for rank in _find_readers(groups, slices, receiver):
                self.parts_by_receiver[rank].append(index)
        self.parts_by_rank = self.parts_by_sender + self.parts_by_receiver  # of both sides

        # [N] each
        self._group = np.array([s.group for s in all_slices])
        self._dcp_rank = np.array([s.piece.dcp_rank for s in all_slices])
        self._dcp_size = np.array([s.piece.dcp_size for s in all_slices])
        self._token_bytes = np.array([_token_bytes(groups, s) for s in all_slices])
        # [P]: the index of each part's first piece
        self._part_starts = np.cumsum([0, *map(len, self.slices[:-1])])
        # [L + 1, N]: how many of each piece's layers lie below a given layer
        has_layer = np.zeros((receiver.num_layers + 1, len(all_slices)), np.int64)
        for index, tensor_slice in enumerate(all_slices):
            has_layer[np.array(tensor_slice.piece.layers) + 1, index] = 1
        self._layers_before = has_layer.cumsum(0)

    def sizes(self, span: Span, cuts: Sequence[Cut]) -> np.ndarray:
        """Return [C, P]: the bytes of each part in each cut, including checksums."""
        start, stop, first_layer, stop_layer = np.array([astuple(cut) for cut in cuts]).T
        stride = np.array([group.spec.stride for group in self.groups])[self._group]
        first_row = np.array([rows.start for rows in span.rows])[self._group]
        start_row = np.maximum(start[:, None] // stride, first_row)
        stop_row = np.maximum(stop[:, None] // stride, start_row)
        rows_before = local_seq_len(start_row, self._dcp_rank, self._dcp_size)
        num_rows = local_seq_len(stop_row, self._dcp_rank, self._dcp_size) - rows_before
        num_layers = self._layers_before[stop_layer] - self._layers_before[first_layer]
        piece_bytes = num_rows * num_layers * self._token_bytes
        return np.add.reduceat(piece_bytes, self._part_starts, axis=1)

    def max_chunk_tokens(
        self, span: Span, before: int, max_bytes: int, one_layer: bool = False
    ) -> tuple[int, int]:
        """Return how many tokens fit in `max_bytes` on every rank, and an alignment.

        Only the non-recurrent groups that begin before position `before` are counted. A chunk of
        fewer tokens is sure to fit only if its length is a multiple of the alignment. The chunk has
        all the layers or, with `one_layer`, any single one.
        """
        rows_per_token = np.zeros(len(self.groups))
        for g, group in enumerate(self.groups):
            if span.first_token(g) < before and not group.is_recurrent:
                rows_per_token[g] = 1 / group.spec.stride
        # [L or 1, N]: the bytes that a token adds to a piece, if it is one of that piece's tokens
        num_layers = np.diff(self._layers_before, axis=0) if one_layer else self._layers_before[-1:]
        token_bytes = rows_per_token[self._group] * num_layers * self._token_bytes

        def max_over_ranks(piece_bytes: np.ndarray) -> float:
            part_bytes = np.add.reduceat(piece_bytes, self._part_starts, axis=1)
            return max(1.0, *(part_bytes[:, parts].sum(1).max() for parts in self.parts_by_rank))

        usable_bytes = max_bytes - _PART_ALIGNMENT * max(map(len, self.parts_by_rank))
        # DCP ranks get equal shares only of whole rounds of stripes. Of less, one may get it all.
        round_tokens = STRIPE * int(self._dcp_size.max())
        max_tokens = int(usable_bytes / max_over_ranks(token_bytes / self._dcp_size))
        num_rounds = max_tokens // round_tokens
        if num_rounds:
            return num_rounds * round_tokens, round_tokens
        return max(1, int(usable_bytes / max_over_ranks(token_bytes))), 1

    def offsets(self, sizes: np.ndarray) -> np.ndarray:
        """Return [C, P]: where each part begins in its sending rank's buffer."""
        offsets = np.empty_like(sizes)
        for parts in self.parts_by_sender:
            offsets[:, parts] = pack_parts(sizes, parts)[:, :-1]
        return offsets

    def group_bytes(self, span: Span) -> dict[str, int]:
        """Return the span's payload by group name, counting each row once and no checksums."""
        group_bytes = {}
        for group, rows, dtypes in zip(self.groups, span.rows, self.dtypes, strict=True):
            token_bytes = 0
            for tensor, dtype in zip(group.spec.tensors, dtypes, strict=True):
                row_bytes = sum(size for _, _, size in row_planes(dtype, tensor.width))
                token_bytes += tensor.num_heads * row_bytes
            group_bytes[group.name] = len(group.layers) * len(rows) * token_bytes
        return group_bytes


get_routes = lru_cache(maxsize=64)(Routes)


def pack_parts(sizes: np.ndarray, parts: list[int]) -> np.ndarray:
    """Return [C, len(parts) + 1]: where a rank's parts begin in its buffer, and where they end."""
    aligned_sizes = -(-sizes[:, parts] // _PART_ALIGNMENT) * _PART_ALIGNMENT
    bounds = np.zeros((len(sizes), len(parts) + 1), np.int64)
    bounds[:, 1:] = aligned_sizes.cumsum(1)
    return bounds


def max_buffer_sizes(sizes: np.ndarray, parts_by_rank: list[list[int]]) -> np.ndarray:
    """Return [C]: the largest buffer that any of these ranks needs for each cut."""
    return np.max([pack_parts(sizes, parts)[:, -1] for parts in parts_by_rank], axis=0)


def describe_piece(piece: Piece) -> str:
    """Return a piece's name for error messages."""
    return f"layer {piece.layers[0]} {piece.name}"


def _token_bytes(groups: tuple[KVCacheGroup, ...], tensor_slice: TensorSlice) -> int:
    """Return a slice's bytes for one token in one layer, including checksums."""
    width = groups[tensor_slice.group].spec.tensors[tensor_slice.tensor].width
    row_bytes = sum(size + CHECKSUM_BYTES for _, _, size in row_planes(tensor_slice.dtype, width))
    return tensor_slice.piece.num_heads * row_bytes


def _resolve_parts(
    groups: tuple[KVCacheGroup, ...], dtypes: Dtypes, parts: tuple[SpanPart, ...]
) -> list[tuple[TensorSlice, ...]]:
    """Return each part's pieces as slices of the groups' tensors, or raise SpanError."""
    tensor_indices = {
        (layer, groups[g].spec.tensors[t].name): (g, t) for layer, g, t in layer_order(groups)
    }

    def resolve(piece: Piece) -> TensorSlice:
        where = describe_piece(piece)
        if (piece.layers[0], piece.name) not in tensor_indices:
            raise SpanError(f"{where}: a piece of a tensor that the model does not have")
        g, t = tensor_indices[piece.layers[0], piece.name]
        group = groups[g]
        first = group.layers.index(piece.layers[0])
        if piece.layers != group.layers[first : first + len(piece.layers)]:
            raise SpanError(f"{where}: layers {piece.layers} are not consecutive in their group")
        stop_head = piece.first_head + piece.num_heads
        total_heads = group.spec.tensors[t].num_heads
        if not 0 <= piece.first_head < stop_head <= total_heads:
            raise SpanError(f"{where}: heads [{piece.first_head}, {stop_head}) of {total_heads}")
        max_dcp_size = _MAX_DCP_SIZE if group.spec.splits_by_token else 1
        if not 0 <= piece.dcp_rank < piece.dcp_size <= max_dcp_size:
            raise SpanError(f"{where}: cannot have stripe {piece.dcp_rank} of {piece.dcp_size}")
        return TensorSlice(g, t, dtypes[g][t], piece)

    for index, part in enumerate(parts):
        if not (part.pieces and all(piece.layers for piece in part.pieces)):
            raise SpanError(f"part {index}: it, or one of its pieces, has no layer")
    return [tuple(resolve(piece) for piece in part.pieces) for part in parts]


def _check_coverage(groups: tuple[KVCacheGroup, ...], slices: list[TensorSlice]) -> None:
    """Check that every head of every token of every layer lies in exactly one piece."""
    for g, group in enumerate(groups):
        for t, tensor in enumerate(group.spec.tensors):
            pieces = [s.piece for s in slices if (s.group, s.tensor) == (g, t)]
            dcp_size = pieces[0].dcp_size if pieces else 1
            counts = np.zeros((len(group.layers), tensor.num_heads, dcp_size), int)
            for piece in pieces:
                if piece.dcp_size != dcp_size:
                    where = describe_piece(piece)
                    raise SpanError(f"{where}: pieces of DCP sizes {piece.dcp_size} and {dcp_size}")
                first = group.layers.index(piece.layers[0])
                layers = slice(first, first + len(piece.layers))
                heads = slice(piece.first_head, piece.first_head + piece.num_heads)
                counts[layers, heads, piece.dcp_rank] += 1
            wrong = np.argwhere(counts != 1)
            if len(wrong):
                index, head, dcp_rank = wrong[0]
                fault = "overlap" if counts[index, head, dcp_rank] else "gap"
                where = f"layer {group.layers[index]} {tensor.name}"
                raise SpanError(f"{where}: {fault} in coverage, at head {head}, stripe {dcp_rank}")


def _find_readers(
    groups: tuple[KVCacheGroup, ...], slices: tuple[TensorSlice, ...], receiver: ParallelConfig
) -> tuple[int, ...]:
    """Return the receiving ranks that need a part. Raise SpanError unless each needs all of it."""
    readers = None
    for tensor_slice in slices:
        piece = tensor_slice.piece
        spec = groups[tensor_slice.group].spec
        total_heads = spec.tensors[tensor_slice.tensor].num_heads
        ranks = ranks_holding(piece, total_heads, spec.splits_by_token, receiver)
        rank_info = receiver.rank_info(ranks[0]) if ranks else None
        if (
            rank_info is None
            or piece.layers[-1] not in rank_info.layers
            or piece.first_head + piece.num_heads > rank_info.heads(total_heads).stop
            or (spec.splits_by_token and piece.dcp_size % receiver.dcp != 0)
            or readers not in (None, ranks)
        ):
            where = describe_piece(piece)
            raise SpanError(f"{where}: its part is not cut for the receiver's layout")
        readers = ranks
    return readers or ()

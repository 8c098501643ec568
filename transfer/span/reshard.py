"""Resharding: chooses which rank sends which part of a span, given both parallel layouts.

The cache is split into pieces wherever either layout splits it. Every piece then has some ranks
that hold all of it and some that need all of it, so it goes straight from one sending rank to the
receiving ranks.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from ...cache.groups import KVCacheGroup
from ...core.parallel import ParallelConfig
from .manifest import Piece, SpanPart


@lru_cache(maxsize=64)
def reshard(
    groups: tuple[KVCacheGroup, ...], sender: ParallelConfig, receiver: ParallelConfig
) -> tuple[SpanPart, ...]:
    """Return a manifest's parts: one for each sending rank and set of receiving ranks."""
    parts: dict[tuple[int, tuple[int, ...]], list[Piece]] = defaultdict(list)
    for group in groups:
        by_token = group.spec.splits_by_token
        for piece, total_heads in _split_into_pieces(group, sender, receiver):
            holders = ranks_holding(piece, total_heads, by_token, sender)
            readers = ranks_holding(piece, total_heads, by_token, receiver)
            sender_dcp = sender.dcp if by_token else 1
            for sender_rank, share in _share_among(holders, piece, sender_dcp):
                parts[sender_rank, readers].append(share)
    return tuple(SpanPart(rank, tuple(pieces)) for (rank, _), pieces in sorted(parts.items()))


def ranks_holding(
    piece: Piece, total_heads: int, by_token: bool, parallel: ParallelConfig
) -> tuple[int, ...]:
    """Return the ranks that hold a piece's first row.

    The piece's tensor has `total_heads` heads, and `by_token` says whether DCP splits it.
    """
    return tuple(
        rank_info.rank
        for rank_info in parallel.rank_infos()
        if piece.layers[0] in rank_info.layers
        and piece.first_head in rank_info.heads(total_heads)
        and (not by_token or piece.dcp_rank % parallel.dcp == rank_info.dcp_rank)
    )


def _share_among(
    holders: tuple[int, ...], piece: Piece, sender_dcp: int
) -> Iterator[tuple[int, Piece]]:
    """Yield (rank, share of the piece), so that ranks that hold the same data send equal amounts.

    The holders have the same heads in `num_siblings` pieces, which differ only in their tokens.
    They take turns at those. If that does not come out even, each piece is also split by layers.
    """
    sibling = piece.dcp_rank // sender_dcp
    num_siblings = piece.dcp_size // sender_dcp
    num_shares = len(holders) // math.gcd(len(holders), num_siblings)
    num_layers = len(piece.layers)
    for share in range(num_shares):
        start = share * num_layers // num_shares
        stop = (share + 1) * num_layers // num_shares
        if start < stop:
            rank = holders[(sibling * num_shares + share) % len(holders)]
            yield rank, replace(piece, layers=piece.layers[start:stop])


def _split_into_pieces(
    group: KVCacheGroup, sender: ParallelConfig, receiver: ParallelConfig
) -> Iterator[tuple[Piece, int]]:
    """Yield each piece of a group, with its tensor's total number of heads."""
    dcp_size = math.lcm(sender.dcp, receiver.dcp) if group.spec.splits_by_token else 1
    rank_infos = [*sender.rank_infos(), *receiver.rank_infos()]
    stage_starts = sorted({rank_info.layers.start for rank_info in rank_infos})
    for first_layer, stop_layer in itertools.pairwise([*stage_starts, sender.num_layers]):
        layers = tuple(layer for layer in group.layers if first_layer <= layer < stop_layer)
        if not layers:
            continue
        for tensor in group.spec.tensors:
            head_starts = {rank_info.heads(tensor.num_heads).start for rank_info in rank_infos}
            head_bounds = [*sorted(head_starts), tensor.num_heads]
            for first_head, stop_head in itertools.pairwise(head_bounds):
                for dcp_rank in range(dcp_size):
                    piece = Piece(
                        name=tensor.name,
                        layers=layers,
                        first_head=first_head,
                        num_heads=stop_head - first_head,
                        dcp_rank=dcp_rank,
                        dcp_size=dcp_size,
                    )
                    yield piece, tensor.num_heads

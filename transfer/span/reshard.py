"""The sender's choice of parts: which of its ranks sends what, given the receiver's layout.

The cache is cut wherever either layout cuts it. Every piece then has some ranks that hold all of
it and some that need all of it, and goes straight from one of the former to the latter.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from ...cache.groups import KVCacheGroup
from ...core.parallel import ParallelConfig
from .manifest import Piece, SpanPart


def ranks_holding(
    piece: Piece, heads: int, by_token: bool, layout: ParallelConfig
) -> tuple[int, ...]:
    """The ranks that hold a piece's first row, of a tensor with so many heads in all."""
    return tuple(
        place.rank
        for place in layout.rank_infos()
        if piece.layers[0] in place.layers
        and piece.first_head in place.heads(heads)
        and (not by_token or piece.dcp_rank % layout.dcp == place.dcp_rank)
    )


@lru_cache(maxsize=64)
def reshard(
    groups: tuple[KVCacheGroup, ...], sender: ParallelConfig, receiver: ParallelConfig
) -> tuple[SpanPart, ...]:
    parts: dict[tuple[int, tuple[int, ...]], list[Piece]] = {}
    for group in groups:
        by_token = group.spec.splits_by_token
        for piece, heads in _pieces(group, sender, receiver):
            holders = ranks_holding(piece, heads, by_token, sender)
            readers = ranks_holding(piece, heads, by_token, receiver)
            # Ranks that hold the same data share the work: by stripes if that suffices, else by
            # layers too.
            turn, turns = (
                (piece.dcp_rank // sender.dcp, piece.dcp_size // sender.dcp) if by_token else (0, 1)
            )
            shares = len(holders) // math.gcd(len(holders), turns)
            for share in range(shares):
                count = len(piece.layers)
                if layers := piece.layers[share * count // shares : (share + 1) * count // shares]:
                    holder = holders[(turn * shares + share) % len(holders)]
                    own = Piece(
                        piece.name,
                        layers,
                        piece.first_head,
                        piece.num_heads,
                        piece.dcp_rank,
                        piece.dcp_size,
                    )
                    parts.setdefault((holder, readers), []).append(own)
    return tuple(SpanPart(holder, tuple(pieces)) for (holder, _), pieces in sorted(parts.items()))


def _pieces(group: KVCacheGroup, *layouts: ParallelConfig) -> Iterator[tuple[Piece, int]]:
    """Each piece of a group, with its tensor's count of heads."""
    hands = math.lcm(*(layout.dcp for layout in layouts)) if group.spec.splits_by_token else 1
    places = [place for layout in layouts for place in layout.rank_infos()]
    stage_starts = sorted({place.layers.start for place in places})
    for first, stop in itertools.pairwise([*stage_starts, layouts[0].num_layers]):
        if not (layers := tuple(layer for layer in group.layers if first <= layer < stop)):
            continue
        for tensor in group.spec.tensors:
            head_starts = sorted({place.heads(tensor.num_heads).start for place in places})
            for head, end in itertools.pairwise([*head_starts, tensor.num_heads]):
                for hand in range(hands):
                    yield (
                        Piece(tensor.name, layers, head, end - head, hand, hands),
                        tensor.num_heads,
                    )

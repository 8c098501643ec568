"""The sender's choice of parts: which of its ranks sends what, given the receiver's layout.

The cache is cut wherever either layout cuts it. Every piece then has some ranks that hold all of
it and some that need all of it, and goes straight from one of the former to the latter.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from ...cache.groups import Group
from ...core.parallel import Layout
from .manifest import Part, Piece


def ranks_with(piece: Piece, heads: int, by_token: bool, layout: Layout) -> tuple[int, ...]:
    """The ranks that hold a piece's first row, of a tensor with so many heads in all."""
    return tuple(
        place.rank
        for place in layout.places()
        if piece.layers[0] in place.layers
        and piece.first_head in place.heads(heads)
        and (not by_token or piece.hand % layout.dcp == place.dcp_rank)
    )


@lru_cache(maxsize=64)
def deal(groups: tuple[Group, ...], sender: Layout, receiver: Layout) -> tuple[Part, ...]:
    parts: dict[tuple[int, tuple[int, ...]], list[Piece]] = {}
    for group in groups:
        by_token = group.geometry.splits_by_token
        for piece, heads in _pieces(group, sender, receiver):
            holders = ranks_with(piece, heads, by_token, sender)
            readers = ranks_with(piece, heads, by_token, receiver)
            # Ranks that hold the same data share the work: by stripes if that suffices, else by
            # layers too.
            turn, turns = (
                (piece.hand // sender.dcp, piece.hands // sender.dcp) if by_token else (0, 1)
            )
            shares = len(holders) // math.gcd(len(holders), turns)
            for share in range(shares):
                count = len(piece.layers)
                if layers := piece.layers[share * count // shares : (share + 1) * count // shares]:
                    holder = holders[(turn * shares + share) % len(holders)]
                    own = Piece(
                        piece.name, layers, piece.first_head, piece.heads, piece.hand, piece.hands
                    )
                    parts.setdefault((holder, readers), []).append(own)
    return tuple(Part(holder, tuple(pieces)) for (holder, _), pieces in sorted(parts.items()))


def _pieces(group: Group, *layouts: Layout) -> Iterator[tuple[Piece, int]]:
    """Each piece of a group, with its tensor's count of heads."""
    hands = math.lcm(*(layout.dcp for layout in layouts)) if group.geometry.splits_by_token else 1
    places = [place for layout in layouts for place in layout.places()]
    stage_starts = sorted({place.layers.start for place in places})
    for first, stop in itertools.pairwise([*stage_starts, layouts[0].layers]):
        if not (layers := tuple(layer for layer in group.layers if first <= layer < stop)):
            continue
        for tensor in group.geometry.tensors:
            head_starts = sorted({place.heads(tensor.heads).start for place in places})
            for head, end in itertools.pairwise([*head_starts, tensor.heads]):
                for hand in range(hands):
                    yield Piece(tensor.name, layers, head, end - head, hand, hands), tensor.heads

"""The result of a placement."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...core.messages import Peer, RoutingHints


@dataclass(frozen=True, slots=True)
class Route:
    """The workers that were chosen for one choice of a request."""

    decode: Peer
    prefill: Peer | None  # None if the decode worker computes the prompt itself
    fallback_prefills: tuple[Peer, ...] = ()
    hints: RoutingHints = field(default_factory=RoutingHints)
    cached_tokens: int = 0  # the expected cache hit
    reason: str = ""  # one sentence, for people
    id: int = field(default=0, compare=False)  # identifies the route's load; 0 in a preview

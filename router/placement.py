"""Which workers get a request. Plain bookkeeping, with no I/O."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.messages import Hints, Peer, Role
from ..core.settings import RouterSettings


@dataclass(frozen=True, slots=True)
class Route:
    decode: Peer
    prefill: Peer | None  # None if decode computes the prompt itself
    prompt_tokens: int
    spares: tuple[Peer, ...] = ()
    hints: Hints = Hints()
    cached_tokens: int = 0  # as expected
    reason: str = ""  # one sentence, for people


class Placement:
    """Call `prefilled` and `finished` once each for every route that `place` gives."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        # Prefill's load is in prompt tokens, decode's in requests. Each dict is ordered by when
        # a worker was last chosen, so that taking the first of equals rotates them.
        self._loads: dict[Role, dict[Peer, int]] = {"prefill": {}, "decode": {}}

    @property
    def can_place(self) -> bool:
        return bool(self._loads["decode"])

    def add(self, peer: Peer) -> None:
        self._loads[peer.role][peer] = 0

    def remove(self, peer: Peer) -> None:
        del self._loads[peer.role][peer]

    def place(self, prompt: list[int]) -> Route:
        split = self._settings.disaggregate != "never" and self._loads["prefill"]
        prefill = self._choose("prefill", len(prompt)) if split else None
        return Route(self._choose("decode", 1), prefill, len(prompt))

    def prefilled(self, route: Route) -> None:
        """The first token has come back, or never will."""
        if route.prefill:
            self._unload(route.prefill, route.prompt_tokens)

    def finished(self, route: Route) -> None:
        self._unload(route.decode, 1)

    def _choose(self, role: Role, load: int) -> Peer:
        loads = self._loads[role]
        by_load = self._settings.policy != "round_robin"
        peer = min(loads, key=loads.__getitem__) if by_load else next(iter(loads))
        loads[peer] = loads.pop(peer) + load
        return peer

    def _unload(self, peer: Peer, load: int) -> None:
        if peer in self._loads[peer.role]:
            self._loads[peer.role][peer] -= load

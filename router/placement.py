"""Which workers get a request, and what they are told of it. Plain bookkeeping, with no I/O.

Every worker is priced in seconds, and the cheapest wins: see docs/placement.md.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from ..cache.keys import UNIT, Chain, TokenChain
from ..core.messages import CacheEvent, Counters, Hints, Pace, Peer, Report, Role, Source
from ..core.settings import RouterSettings
from .fleet import Column, Flags, Fleet
from .index import PrefixIndex

# Work delays the requests behind it too, and fills a cache, so it counts for more than waiting.
_WORK_WEIGHT = 4.0
_RUNNING_TOKENS = 256  # sharing a worker with one more answer is as bad as waiting for so many
_RECENT_WEIGHT = 0.05  # keeps a hot prefix from drawing all traffic to one worker that keeps up
_RECENT_TURNOVERS = 4  # of all caches, over which recent work fades
_LOCAL_SLOWDOWN = 2.0  # a decode worker computes prompts between its answers' steps
_PULL_SECONDS = 0.005  # what the smallest pull takes
_HOST_BYTES_PER_SECOND = 10e9
_SPARES = 2


@dataclass(frozen=True, slots=True)
class Route:
    decode: Peer
    prefill: Peer | None  # None if decode computes the prompt itself
    spares: tuple[Peer, ...] = ()
    hints: Hints = field(default_factory=Hints)
    cached_tokens: int = 0  # as expected
    reason: str = ""  # one sentence, for people
    ticket: int = field(default=0, compare=False)  # names the load that is booked for it


@dataclass(frozen=True, slots=True)
class _Quote:
    """What one prompt would take on each worker."""

    tokens: int  # that a hand-over covers
    held: Column  # where each can resume by itself
    source: Source | None  # the longest prefix that can be pulled
    start: Column  # where each would begin to compute, having pulled if that pays
    compute: Column  # seconds to get there, and to compute the rest
    receive: Column  # seconds to be handed what it lacks instead
    wait: Column  # seconds of prompts ahead of it
    fork: int


class Placement:
    """Call `prefilled` and `finished` for every route that `place` gives. Repeats are ignored."""

    def __init__(self, settings: RouterSettings, unit: int = UNIT) -> None:
        self._settings = settings
        self._fleet = Fleet()
        self._index = PrefixIndex(unit)
        self._tickets = itertools.count(1)
        self._queued: dict[int, tuple[int, int]] = {}  # by ticket: slot and tokens
        self._running: dict[int, int] = {}  # by ticket: slot

    @property
    def can_place(self) -> bool:
        return any(flags.any() for flags in self._fleet.open.values())

    @property
    def index_entries(self) -> int:
        return len(self._index)

    def add(self, peer: Peer, report: Report | None = None) -> None:
        """It starts with an empty cache and no load, even if it was known before."""
        if report is None:  # OLD CALL SITE
            report = Report([], "", "", None, 0, 0, 0, 0.0, [], [], Counters())
            if self._settings.disaggregate == "auto":
                self._settings = self._settings.model_copy(update={"disaggregate": "always"})
            if self._settings.policy == "prefix":
                self._settings = self._settings.model_copy(update={"policy": "least_loaded"})
        self.remove(peer)
        self._index.add(self._fleet.add(peer, report), report.groups)

    def retire(self, peer: Peer) -> None:
        """It gets no new work, but others may still pull from it."""
        self._fleet.offer_work(peer, False)

    def restore(self, peer: Peer) -> None:
        self._fleet.offer_work(peer, True)

    def remove(self, peer: Peer) -> None:
        if peer in self._fleet.slots:
            slot = self._fleet.remove(peer)
            self._index.remove(slot)
            self._queued = {t: load for t, load in self._queued.items() if load[0] != slot}
            self._running = {t: other for t, other in self._running.items() if other != slot}

    def observe(self, peer: Peer, events: Iterable[CacheEvent]) -> None:
        """Take all the events of one Update. After a gap, pass Cleared and ask for a Resync."""
        if (slot := self._fleet.slots.get(peer)) is not None:
            for event in events:
                self._index.apply(slot, event)

    def pace(self, peer: Peer, pace: Pace) -> None:
        if peer in self._fleet.slots:
            self._fleet.pace(peer, pace)

    def preview(self, chain: Chain) -> Route:
        """What `place` would answer now. Nothing is booked or remembered."""
        return self._route(chain, self._quote(chain, ()), (), scored=False)

    def place(self, chain: Chain, avoid: Collection[Peer] = (), scored: bool = False) -> Route:
        """Needs `can_place`. A worker to `avoid` is used only if there is no other.

        With no decode worker, a prefill worker answers. A `scored` prompt is computed whole by the
        worker that answers, whatever is cached.
        """
        if isinstance(chain, list):  # OLD CALL SITE
            chain = TokenChain("", "", chain)
        quote = self._quote(chain, self._fleet.slots if scored else avoid)
        route = replace(self._route(chain, quote, avoid, scored), ticket=next(self._tickets))
        fleet = self._fleet
        decode = self._running[route.ticket] = fleet.slots[route.decode]
        fleet.running[decode] += 1
        computer = fleet.slots[route.prefill or route.decode]
        self._queued[route.ticket] = computer, len(chain) - route.cached_tokens
        fleet.queued[computer] += len(chain) - route.cached_tokens
        for slot in {computer, decode}:
            fleet.turn[slot] = route.ticket
            fleet.recent[slot] += len(chain) - quote.held[slot]
        new = len(chain) - route.cached_tokens
        fleet.recent *= math.exp(-new / (_RECENT_TURNOVERS * fleet.capacity.sum()))
        return route

    def prefilled(self, route: Route) -> None:
        """The first token has come back, or never will."""
        if load := self._queued.pop(route.ticket, None):
            self._fleet.queued[load[0]] -= load[1]

    def finished(self, route: Route) -> None:
        self.prefilled(route)
        if (slot := self._running.pop(route.ticket, None)) is not None:
            self._fleet.running[slot] -= 1

    def _quote(self, chain: Chain, unusable: Collection[Peer]) -> _Quote:
        fleet, tokens = self._fleet, len(chain) - 1
        among = (1 << len(fleet.capacity)) - 1
        for slot in self._slots(unusable):
            among &= ~(1 << slot)
        match = self._index.match(chain, among)
        held = start = fleet.spread(match.resumable)
        speed, bandwidth = fleet.speeds
        load = 0.0
        if match.on_device is not match.resumable:
            load = fleet.span_bytes(fleet.spread(match.on_device), held) / _HOST_BYTES_PER_SECOND
        compute = load + (tokens - held) / speed
        source, offered = None, held * fleet.linked
        if position := int(offered.max()):
            slot = self._cheapest(fleet.queued + fleet.running, offered == position)
            source = Source(fleet.peers[slot], position)
            pulled = load + _PULL_SECONDS + fleet.span_bytes(held, position) / bandwidth
            pulled += (tokens - position) / speed
            pays = pulled < compute
            if self._settings.disaggregate == "always":
                pays |= fleet.open["prefill"]
            pays &= fleet.linked & (held < position)
            start, compute = np.where(pays, position, held), np.where(pays, pulled, compute)
        receive = load + fleet.span_bytes(held, tokens) / bandwidth
        wait = fleet.queued / speed
        return _Quote(tokens, held, source, start, compute, receive, wait, match.shared)

    def _route(self, chain: Chain, quote: _Quote, avoid: Collection[Peer], scored: bool) -> Route:
        assert self.can_place
        fleet, mode = self._fleet, self._settings.disaggregate
        decoders, prefillers = self._allowed("decode", avoid), self._allowed("prefill", avoid)
        why = "no prefill worker is available"
        if not decoders.any():
            why = "no decode worker is available"
            decoders = (
                prefillers if prefillers.any() else fleet.open["decode"] | fleet.open["prefill"]
            )
            prefillers = np.zeros_like(prefillers)
        computing, receiving = self._prices(quote)
        decode = computer = self._cheapest(computing, decoders)
        prefill, spares = None, []
        if scored or mode == "never":
            why = "its logprobs are wanted" if scored else "prompts are not disaggregated"
        elif prefillers.any():
            prefill = self._cheapest(computing, prefillers)
            why = self._why_local(quote, decode, prefill) if mode == "auto" else None
        if prefill is not None and why is None:
            decode = self._cheapest(receiving, decoders)
            computer = prefill if quote.held[decode] < quote.tokens else decode
            prefillers[prefill] = False
            while len(spares) < _SPARES and prefillers.any():
                spares.append(self._cheapest(computing, prefillers))
                prefillers[spares[-1]] = False
        else:
            prefill = None
        cached = int(quote.start[computer])
        source = quote.source if cached > quote.held[computer] else None
        hints = Hints(source, quote.fork if quote.fork > cached else 0, 0.0)
        route = Route(
            fleet.peers[decode],
            None if prefill is None else fleet.peers[prefill],
            tuple(fleet.peers[slot] for slot in spares),
            hints,
            cached,
        )
        return replace(route, reason=self._explain(route, quote, computer, why))

    def _prices(self, quote: _Quote) -> tuple[Column, Column]:
        """Of having each worker compute the prompt, and of having it only answer."""
        fleet, policy = self._fleet, self._settings.policy
        if policy == "round_robin":
            return fleet.turn, fleet.turn
        if policy == "least_loaded":
            return fleet.queued + _RUNNING_TOKENS * fleet.running, fleet.running
        load = _RUNNING_TOKENS * fleet.running + _RECENT_WEIGHT * fleet.recent
        load = load / fleet.speeds[0] + quote.wait
        return load + _WORK_WEIGHT * quote.compute, load + _WORK_WEIGHT * quote.receive

    def _why_local(self, quote: _Quote, decode: int, prefill: int) -> str | None:
        """Why the best decode worker should compute the prompt itself, if it should."""
        rest = (quote.tokens - quote.start[decode]) / self._fleet.speeds[0, decode]
        local = _LOCAL_SLOWDOWN * (quote.wait[decode] + quote.compute[decode])
        split = quote.wait[prefill] + quote.compute[prefill] + quote.receive[decode]
        if quote.wait[decode] + rest <= self._settings.local_prefill_ms / 1000:
            return "the rest is short"
        if local < split:
            return "prefill is the bottleneck" if quote.wait[prefill] else "a hand-over is slower"
        return None

    def _explain(self, route: Route, quote: _Quote, computer: int, why: str | None) -> str:
        fleet, length = self._fleet, quote.tokens + 1
        held, best = int(quote.held[computer]), int(quote.held.argmax())
        text = f"{fleet.peers[computer].name} has {held:,} of {length:,} tokens cached"
        if source := route.hints.source:
            text += f", pulls {source.position - held:,} more from {source.peer.name}"
        elif quote.held[best] > held:
            text += f" ({fleet.peers[best].name} has {int(quote.held[best]):,})"
        text += f" and {int(fleet.queued[computer]):,} queued"
        if why:
            text += f", and computes the prompt itself because {why}"
        elif fleet.peers[computer] != route.decode:
            slot = fleet.slots[route.decode]
            text += f"; {route.decode.name} has {int(quote.held[slot]):,} cached"
            text += f" and {int(fleet.running[slot]):,} running"
        return f"{text} (policy {self._settings.policy})."

    def _slots(self, peers: Iterable[Peer]) -> list[int]:
        return [self._fleet.slots[peer] for peer in peers if peer in self._fleet.slots]

    def _allowed(self, role: Role, avoid: Collection[Peer]) -> Flags:
        allowed = self._fleet.open[role].copy()
        allowed[self._slots(avoid)] = False
        return allowed

    def _cheapest(self, prices: Column, allowed: Flags) -> int:
        """Of equals, the one that was chosen longest ago."""
        prices = np.where(allowed, prices, math.inf)
        return int(np.where(prices == prices.min(), self._fleet.turn, math.inf).argmin())

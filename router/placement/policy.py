"""Which workers get a request, and what they are told of it. Plain bookkeeping, with no I/O."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...cache.keys import UNIT, KeyChain
from ...core.messages import CacheEvent, Peer, Report, RoutingHints, WorkerRates
from ...core.settings import RouterSettings
from .cost import ANSWER_TOKENS, CostEstimate
from .load import LoadTable, cheapest
from .prefix_index import PrefixIndex
from .reuse_predictor import ReusePrediction, ReusePredictor

_RECENT_TURNOVERS = 1.0  # of all caches, over which a worker's recent work fades
_SPARES = 2


@dataclass(frozen=True, slots=True)
class Route:
    decode: Peer
    prefill: Peer | None  # None if decode computes the prompt itself
    spares: tuple[Peer, ...] = ()
    hints: RoutingHints = field(default_factory=RoutingHints)
    cached_tokens: int = 0  # as expected
    reason: str = ""  # one sentence, for people
    ticket: int = field(default=0, compare=False)  # names the load that is booked for it


class _Prompt(NamedTuple):
    """One that a worker has yet to compute."""

    slot: int
    work: int  # in tokens
    chain: KeyChain
    length: int  # the chain may grow


class _Team(NamedTuple):
    decode: int
    computer: int  # of the prompt
    prefills: list[int]  # the first choice, and the spares
    why_local: str | None = None


class PlacementPolicy:
    """Call `prefilled` and `finished` for every route that `place` gives.

    Repeated calls are ignored, and so is all that is said of a worker that is not known.
    """

    def __init__(self, settings: RouterSettings, unit: int = UNIT) -> None:
        self._settings = settings
        self._fleet = LoadTable()
        self._index = PrefixIndex(unit)
        self._demand = ReusePredictor()
        self._tickets = itertools.count(1)
        self._queued: dict[int, _Prompt] = {}  # by ticket
        self._running: dict[int, int] = {}  # by ticket: the slot that answers

    @property
    def can_place(self) -> bool:
        return self._fleet.whole.breadth > 0

    @property
    def num_index_entries(self) -> int:
        return len(self._index)

    def add(self, peer: Peer, report: Report) -> None:
        """It starts with an empty cache and no load, even if it was known before."""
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
            self._queued = {t: prompt for t, prompt in self._queued.items() if prompt.slot != slot}
            self._running = {t: other for t, other in self._running.items() if other != slot}

    def apply_events(self, peer: Peer, events: Iterable[CacheEvent]) -> None:
        """Take all the events of one Update. After a gap, pass Cleared and ask for a Resync."""
        if (slot := self._fleet.slots.get(peer)) is not None:
            for event in events:
                self._index.apply(slot, event)

    def set_rates(self, peer: Peer, pace: WorkerRates) -> None:
        if peer in self._fleet.slots:
            self._fleet.pace(peer, pace)

    def preview(self, chain: KeyChain, prompt_logprobs: bool = False) -> Route:
        """What `place` would answer now. Nothing is booked or remembered."""
        return self._decide(chain, (), prompt_logprobs, 0)[0]

    def place(
        self, chain: KeyChain, avoid: Collection[Peer] = (), prompt_logprobs: bool = False
    ) -> Route:
        """Needs `can_place`. A worker to `avoid` is used only if there is no other.

        With no decode worker, a prefill worker answers. A `scored` prompt is computed whole by the
        worker that answers, whatever is cached.
        """
        fleet, length, ticket = self._fleet, len(chain), next(self._tickets)
        route, team, quote, past = self._decide(chain, avoid, prompt_logprobs, ticket)
        work = length - route.cached_tokens
        self._queued[ticket] = _Prompt(team.computer, work, chain, length)
        self._running[ticket] = team.decode
        fleet.queued[team.computer] += work
        fleet.running[team.decode] += 1
        fleet.idle += 1
        for slot in (team.decode, *team.prefills[:1]):
            fleet.idle[slot] = 0
        for slot in {team.computer, team.decode}:
            fleet.recent[slot] += length - quote.own[slot]
        fleet.recent[team.decode] += ANSWER_TOKENS
        turnovers = work / fleet.whole.capacity
        fleet.recent *= math.exp(-turnovers / _RECENT_TURNOVERS)
        self._demand.note(chain, past.kind, ticket, turnovers)
        return route

    def mark_prefilled(self, route: Route) -> None:
        """The first token has come back, or never will."""
        if prompt := self._queued.pop(route.ticket, None):
            self._fleet.queued[prompt.slot] -= prompt.work

    def mark_finished(self, route: Route) -> None:
        self.mark_prefilled(route)
        if (slot := self._running.pop(route.ticket, None)) is not None:
            self._fleet.running[slot] -= 1

    def _decide(
        self, chain: KeyChain, avoid: Collection[Peer], scored: bool, ticket: int
    ) -> tuple[Route, _Team, CostEstimate, ReusePrediction]:
        assert self.can_place
        fleet = self._fleet
        avoided = list({fleet.slots[peer] for peer in avoid if peer in fleet.slots})
        usable = 0 if scored else (1 << len(fleet.capacity)) - 1 - sum(1 << s for s in avoided)
        match = self._index.match(chain, usable)
        past = self._demand.recall(chain, match.shared, fleet.whole.breadth)
        shared, promise = match.shared, None
        if (ahead := self._queued.get(past.ticket)) and usable >> ahead.slot & 1:
            promise = ahead.slot, _overlap(chain, ahead)
            shared = max(shared, promise[1] - promise[1] % chain.unit)
        quote = CostEstimate(fleet, self._settings, len(chain), match, promise)
        team = self._choose(quote, avoided, scored, past.hot)
        cached = int(quote.start[team.computer])
        source = quote.source if cached > quote.own[team.computer] else None
        hints = RoutingHints(source, shared if shared > cached else 0, past.retention_priority)
        prefill, *spares = [fleet.peers[slot] for slot in team.prefills] or [None]
        reason = self._explain(quote, team, hints)
        decode = fleet.peers[team.decode]
        route = Route(decode, prefill, tuple(filter(None, spares)), hints, cached, reason, ticket)
        return route, team, quote, past

    def _choose(self, quote: CostEstimate, avoided: list[int], scored: bool, hot: int) -> _Team:
        fleet, mode = self._fleet, self._settings.disaggregate
        decoders, prefillers = fleet.open["decode"].copy(), fleet.open["prefill"].copy()
        for slot in avoided:
            decoders[slot] = prefillers[slot] = False
        available = np.count_nonzero(prefillers)
        computing, receiving = quote.prices(hot)
        if not np.count_nonzero(decoders):
            anyone = prefillers if available else fleet.open["decode"] | fleet.open["prefill"]
            slot = cheapest(computing, anyone)
            return _Team(slot, slot, [], "no other decode worker is available")
        local = cheapest(computing, decoders)
        if mode == "never" or not available:
            return _Team(local, local, [])
        if scored:
            return _Team(local, local, [], "its logprobs are wanted")
        prefills = [cheapest(computing, prefillers)]
        if mode == "auto" and (why := quote.why_local(local, prefills[0])):
            return _Team(local, local, [], why)
        for _ in range(min(_SPARES, available - 1)):
            prefillers[prefills[-1]] = False
            prefills.append(cheapest(computing, prefillers))
        decode = cheapest(receiving, decoders)
        return _Team(decode, prefills[0] if quote.held[decode] < quote.tokens else decode, prefills)

    def _explain(self, quote: CostEstimate, team: _Team, hints: RoutingHints) -> str:
        fleet, slot, best = self._fleet, team.computer, int(quote.held.argmax())
        own = int(quote.own[slot])
        verb = "will have" if own > quote.held[slot] else "has"
        text = f"{fleet.peers[slot].name} {verb} {own:,} of {quote.tokens + 1:,} tokens cached"
        if source := hints.source:
            text += f", pulls {source.position - own:,} more from {source.peer.name},"
        elif quote.held[best] > own:
            text += f", where {fleet.peers[best].name} has {int(quote.held[best]):,},"
        text += f" and has {int(fleet.queued[slot]):,} queued"
        if team.why_local:
            text += f"; it computes the prompt itself because {team.why_local}"
        elif slot != team.decode:
            text += f"; {fleet.peers[team.decode].name} has {int(quote.held[team.decode]):,} cached"
            text += f" and {int(fleet.running[team.decode]):,} running"
        elif team.prefills:
            text += f"; it lacks nothing that {fleet.peers[team.prefills[0]].name} could hand over"
        return f"{text} (policy {self._settings.policy})."


def _overlap(chain: KeyChain, ahead: _Prompt) -> int:
    """How much of a prompt the worker will have from one ahead of it, which it waits for."""
    mine, theirs, end = chain.keys, ahead.chain.keys, ahead.length - 1
    if end < len(chain) and chain.key(end) == ahead.chain.key(end):
        return end
    depths = range(1, min(len(chain) - 1, end) // chain.unit + 1)
    return chain.unit * bisect.bisect(depths, False, key=lambda i: mine[i] != theirs[i])

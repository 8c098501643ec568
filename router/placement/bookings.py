"""Counts each unfinished route against its workers' load and caches."""

from __future__ import annotations

from msgspec import Struct

from ...cache.keys import KeyChain
from ...core.messages import Peer
from .load import TOKENS_PER_ANSWER, LoadTable
from .reuse_predictor import ReusePrediction
from .route import Route
from .selection import Selection


class QueuedPrompt(Struct, frozen=True):
    """A prompt that a worker has yet to compute."""

    slot: int
    num_uncached: int
    chain: KeyChain
    length: int  # at the time of placement, since the chain may grow


class Booking(Struct, frozen=True):
    """A route, with what is needed to count it against its workers."""

    route: Route
    chain: KeyChain
    selection: Selection
    local_hits: dict[int, float]  # what the computing and the decoding worker have cached, by slot
    prediction: ReusePrediction
    is_new: bool  # as opposed to moved from a queue
    is_hinted: bool = False  # whether its client asked to keep it cached


class Bookings:
    """The unfinished routes. A call about a route that is not booked is ignored."""

    def __init__(self, load: LoadTable) -> None:
        self._load = load
        self._queued: dict[int, QueuedPrompt] = {}  # by route id
        # By route id, the peer and the earlier route whose prefix it pulls away.
        self._moving: dict[int, tuple[Peer, int]] = {}
        self._decode_slots: dict[int, int] = {}  # by route id

    @property
    def num_streaming(self) -> int:
        """The number of answers that have had their first token."""
        return len(self._decode_slots.keys() - self._queued.keys())

    def queued_prompt(self, route_id: int) -> QueuedPrompt | None:
        return self._queued.get(route_id)

    def add(self, booking: Booking) -> float:
        """Book a route. Returns the share of all the caches that its new tokens fill."""
        turnovers = self._add_load(booking)
        self._add_occupancy(booking)
        return turnovers

    def remove(self, slot: int) -> None:
        """Forget what is booked on a worker that has gone."""
        self._queued = {
            route_id: prompt for route_id, prompt in self._queued.items() if prompt.slot != slot
        }
        self._decode_slots = {
            route_id: other for route_id, other in self._decode_slots.items() if other != slot
        }

    def mark_prefilled(self, route: Route) -> None:
        """Release the load of a route's prompt."""
        # The peer holds a prefix's pages until the pull has ended, so they count as free only now.
        peer, earlier_id = self._moving.pop(route.id, (None, 0))
        if peer in self._load.slots:
            self._load.occupancy[self._load.slots[peer]].mark_moved(earlier_id)
        prompt = self._queued.pop(route.id, None)
        if prompt:
            self._load.queued_tokens[prompt.slot] -= prompt.num_uncached
            if prompt.slot != self._decode_slots.get(route.id):
                self._load.occupancy[prompt.slot].end(route.id, self._load.recent.now)

    def mark_finished(self, route: Route) -> None:
        """Release the load of a route's answer."""
        slot = self._decode_slots.pop(route.id, None)
        if slot is not None:
            self._load.num_running[slot] -= 1
            self._load.occupancy[slot].end(route.id, self._load.recent.now)

    def _add_load(self, booking: Booking) -> float:
        route = booking.route
        chain = booking.chain
        selection = booking.selection
        load = self._load
        length = len(chain)
        num_uncached = length - route.cached_tokens
        self._queued[route.id] = QueuedPrompt(selection.compute, num_uncached, chain, length)
        self._decode_slots[route.id] = selection.decode
        load.queued_tokens[selection.compute] += num_uncached
        load.num_running[selection.decode] += 1

        load.last_chosen_age += 1
        load.last_chosen_age[selection.decode] = 0
        if selection.prefills:
            load.last_chosen_age[selection.prefills[0]] = 0

        for slot, local_hit in booking.local_hits.items():
            num_new = length - local_hit
            if slot == selection.decode:
                num_new += TOKENS_PER_ANSWER
            load.recent.add_tokens(slot, load.peers[slot].role, num_new)
        # What is read from the store is new to the caches too, unlike what a peer sends.
        source = route.hints.source
        num_in_caches = source.position if source else booking.local_hits[selection.compute]
        turnovers = (length - num_in_caches) / load.totals.capacity
        num_reused = max(0, route.cached_tokens - booking.prediction.hot_length)
        load.recent.add_prompt(num_reused, num_uncached, turnovers)
        load.losses.advance(turnovers)
        return turnovers

    def _add_occupancy(self, booking: Booking) -> None:
        """Count a prompt in its workers' caches, in place of the turn that it extends."""
        occupancy = self._load.occupancy
        route = booking.route
        chain = booking.chain
        prediction = booking.prediction
        num_tokens = len(chain) - 1
        key = chain.keys[num_tokens // chain.unit]
        for slot, local_hit in booking.local_hits.items():
            occupancy[slot].add(
                route_id=route.id,
                num_tokens=num_tokens - local_hit,
                length=num_tokens,
                key=key,
                earlier_id=prediction.last_route_id,
                num_shared=max(0.0, local_hit - prediction.hot_length),
                is_next_turn=prediction.is_next_turn,
            )
        source = route.hints.source
        if source and source.moves:
            self._moving[route.id] = (source.peer, prediction.last_route_id)

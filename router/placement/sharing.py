"""Placement for one of several routers, each of which counts the others' routes as its own.

A worker's own report would come a second late, and would not say which prompts it is computing.
From each other's routes, all routers have the same load, pending prefixes and cache occupancy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec import Struct

from ...cache.keys import UNIT, KeyChain
from ...core.messages import Key, Peer, PrefixSource, RoutingHints
from ...core.settings import RouterSettings
from .bookings import Booking
from .policy import PlacementPolicy
from .reuse_predictor import ReusePrediction
from .route import Route
from .selection import Selection


class RoutePlaced(Struct, frozen=True, tag=True, array_like=True):
    """A router has chosen a route. The event has the prompt's keys, and none of its tokens."""

    id: int
    decode: Peer
    compute: Peer  # the worker that computes the prompt
    source: PrefixSource | None
    length: int
    keys: list[Key]
    end_key: Key  # of all the prompt's tokens but the last
    cached_tokens: int
    decode_hit: float
    compute_hit: float
    is_new: bool  # as opposed to moved from a queue
    is_hinted: bool


class RoutePrefilled(Struct, frozen=True, tag=True, array_like=True):
    """A route's first token has come."""

    id: int


class RouteFinished(Struct, frozen=True, tag=True, array_like=True):
    """A route's answer has ended, or has moved to another route."""

    id: int


RouteEvent = RoutePlaced | RoutePrefilled | RouteFinished


@dataclass(frozen=True, slots=True)
class _ReportedChain:
    """The KeyChain of another router's prompt, with the keys that placement asks for."""

    event: RoutePlaced
    unit: int

    @property
    def keys(self) -> list[Key]:
        return self.event.keys

    def __len__(self) -> int:
        return self.event.length

    def key(self, position: int) -> Key:
        assert position == self.event.length - 1
        return self.event.end_key


class SharedPlacement(PlacementPolicy):
    """A PlacementPolicy that tells its listeners of its own routes, and follows those of others."""

    def __init__(self, settings: RouterSettings, unit: int = UNIT) -> None:
        super().__init__(settings, unit)
        self.listeners: list[Callable[[RouteEvent], None]] = []
        self._unit = unit
        self._own_routes: dict[int, list[RouteEvent]] = {}  # each unfinished route's events
        self._followed: dict[int, dict[int, Route]] = {}  # by router, and by that router's id

    def current_events(self) -> list[RouteEvent]:
        """Return the events by which a new listener learns of the unfinished routes."""
        return list(itertools.chain.from_iterable(self._own_routes.values()))

    def follow(self, router: int, events: Iterable[RouteEvent]) -> None:
        """Apply another router's events, in their order."""
        routes = self._followed.setdefault(router, {})
        for event in events:
            if isinstance(event, RoutePlaced):
                route = self._follow_route(event)
                if route:
                    routes[event.id] = route
            elif event.id not in routes:
                continue
            elif isinstance(event, RoutePrefilled):
                self.mark_prefilled(routes[event.id])
            else:
                self.mark_finished(routes.pop(event.id))

    def forget_router(self, router: int) -> None:
        """Release the load of a lost router, whose requests the workers drop."""
        for route in self._followed.pop(router, {}).values():
            self.mark_finished(route)

    def mark_prefilled(self, route: Route) -> None:
        super().mark_prefilled(route)
        events = self._own_routes.get(route.id)
        if events and len(events) == 1:
            events.append(RoutePrefilled(route.id))
            self._publish(events[-1])

    def mark_finished(self, route: Route) -> None:
        if self._own_routes.pop(route.id, None):
            self._publish(RouteFinished(route.id))
        super().mark_finished(route)

    def _book(self, booking: Booking) -> None:
        super()._book(booking)
        route = booking.route
        chain = booking.chain
        selection = booking.selection
        event = RoutePlaced(
            id=route.id,
            decode=route.decode,
            compute=self._load.peers[selection.compute],
            source=route.hints.source,
            length=len(chain),
            keys=list(chain.keys),
            end_key=chain.key(len(chain) - 1),
            cached_tokens=route.cached_tokens,
            decode_hit=booking.local_hits[selection.decode],
            compute_hit=booking.local_hits[selection.compute],
            is_new=booking.is_new,
            is_hinted=booking.is_hinted,
        )
        self._own_routes[route.id] = [event]
        self._publish(event)

    def _follow_route(self, event: RoutePlaced) -> Route | None:
        """Count another router's route under an id of ours, unless we have lost its workers."""
        slots = self._load.slots
        if not (self.can_place and event.decode in slots and event.compute in slots):
            return None
        decode = slots[event.decode]
        compute = slots[event.compute]
        chain: KeyChain = _ReportedChain(event, self._unit)
        prediction = ReusePrediction()
        if event.is_new:
            num_workers = self._load.totals.num_prompt_workers
            prediction = self._predictor.predict(chain, event.cached_tokens, num_workers)
        source = event.source if event.source and event.source.peer in slots else None
        route = Route(
            decode=event.decode,
            prefill=None if compute == decode else event.compute,
            hints=RoutingHints(source),
            cached_tokens=event.cached_tokens,
            id=next(self._route_ids),
        )
        self._count_hint(route, chain, prediction, event.is_hinted)
        booking = Booking(
            route=route,
            chain=chain,
            selection=Selection(decode, compute, [compute] if route.prefill else []),
            local_hits={decode: event.decode_hit, compute: event.compute_hit},
            prediction=prediction,
            is_new=event.is_new,
        )
        super()._book(booking)
        return route

    def _publish(self, event: RouteEvent) -> None:
        for listener in self.listeners:
            listener(event)

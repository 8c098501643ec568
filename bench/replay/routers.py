"""The placement policies of a replay's routers, behind the calls of a single one."""

from __future__ import annotations

import random
from functools import partial

from ...cache.keys import KeyChain
from ...core.messages import CacheEvent, Peer, Report, StoredPrefix, WorkerQueue, WorkerRates
from ...core.settings import RouterSettings
from ...router.placement.meter import LoadSample
from ...router.placement.policy import PlacementPolicy
from ...router.placement.route import Route
from ...router.placement.sharing import RouteEvent, SharedPlacement
from .timeline import Timeline

_SHARING_SECONDS = 0.01  # after which a router learns of another's route


class SimulatedRouters:
    """Deals requests to the routers at random, so a conversation's turns meet different ones."""

    def __init__(self, settings: RouterSettings, unit: int, timeline: Timeline) -> None:
        self._timeline = timeline
        self._rng = random.Random(0)
        self._owners: dict[int, PlacementPolicy] = {}  # by the identity of each unfinished route
        self._policies: list[PlacementPolicy] = [PlacementPolicy(settings, unit)]
        if settings.replicas > 1:
            shared = [SharedPlacement(settings, unit) for _ in range(settings.replicas)]
            for replica, policy in enumerate(shared):
                others = [other for other in shared if other is not policy]
                policy.listeners.append(partial(self._share, replica, others))
            self._policies = [*shared]

    def place(self, chain: KeyChain) -> Route:
        policy = self._rng.choice(self._policies)
        route = policy.place(chain)
        self._owners[id(route)] = policy
        return route

    def mark_prefilled(self, route: Route) -> None:
        self._owners[id(route)].mark_prefilled(route)

    def mark_finished(self, route: Route) -> None:
        self._owners.pop(id(route)).mark_finished(route)

    def sample_load(self, seconds: float, completion_tokens: int) -> LoadSample:
        return self._policies[0].sample_load(seconds, completion_tokens)

    def add(self, peer: Peer, report: Report) -> None:
        for policy in self._policies:
            policy.add(peer, report)

    def retire(self, peer: Peer) -> None:
        for policy in self._policies:
            policy.retire(peer)

    def restore(self, peer: Peer) -> None:
        for policy in self._policies:
            policy.restore(peer)

    def remove(self, peer: Peer) -> None:
        for policy in self._policies:
            policy.remove(peer)

    def set_rates(self, peer: Peer, rates: WorkerRates) -> None:
        for policy in self._policies:
            policy.set_rates(peer, rates)

    def set_queue(self, peer: Peer, queue: WorkerQueue) -> None:
        for policy in self._policies:
            policy.set_queue(peer, queue)

    def apply_events(self, peer: Peer, events: list[CacheEvent]) -> None:
        for policy in self._policies:
            policy.apply_events(peer, events)

    def add_stored(self, prefix: StoredPrefix) -> None:
        for policy in self._policies:
            policy.add_stored(prefix)

    def _share(self, replica: int, others: list[SharedPlacement], event: RouteEvent) -> None:
        for other in others:
            self._timeline.call_later(_SHARING_SECONDS, partial(other.follow, replica, [event]))

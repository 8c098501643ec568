"""Chooses the workers for each request, and the hints that they get. It does no I/O."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
from msgspec import structs

from ...cache.keys import UNIT, KeyChain, TokenChain
from ...core.messages import (
    BlockRemoved,
    CacheEvent,
    Peer,
    PrefixSource,
    Report,
    RoutingHints,
    StoredPrefix,
    WorkerQueue,
    WorkerRates,
)
from ...core.settings import RouterSettings
from .bookings import Booking, Bookings, QueuedPrompt
from .cost import CostEstimate, PendingPrefix
from .hints import HintBudget
from .load import LoadTable
from .meter import LoadMeter, LoadSample
from .prefix_index import PrefixIndex
from .rebalance import QueuedRoute, Rebalancer
from .reuse_predictor import ReusePrediction, ReusePredictor
from .route import Route
from .selection import Selection, explain, select_workers
from .store_index import StoreIndex


class PlacementPolicy:
    """Routes prompts by cost, from what each worker has cached and the load placed on it.

    Call `mark_prefilled` and `mark_finished` for every route that `place` returns. Repeated calls
    are ignored, and so is any call about an unknown worker.
    """

    def __init__(self, settings: RouterSettings, unit: int = UNIT) -> None:
        self._settings = settings
        self._load = LoadTable()
        self._index = PrefixIndex(unit)
        self._store_index = StoreIndex(unit)
        self._predictor = ReusePredictor()
        self._hints = HintBudget()
        self._rebalancer = Rebalancer(self._load)
        self._meter = LoadMeter(self._load)
        self._route_ids = itertools.count(1)
        self._bookings = Bookings(self._load)

    @property
    def can_place(self) -> bool:
        return self._load.totals.num_answering > 0

    @property
    def has_room(self) -> bool:
        """Whether any worker could take queued requests from another."""
        return self._rebalancer.has_room

    @property
    def num_index_entries(self) -> int:
        return len(self._index)

    def add(self, peer: Peer, report: Report) -> None:
        """Add a worker with an empty cache and no load, even if it was known before."""
        self.remove(peer)
        slot = self._load.add(peer, report)
        self._index.add(slot, report.groups)

    def retire(self, peer: Peer) -> None:
        """Give a worker no new work. Others may still pull prefixes from it."""
        self._load.set_in_rotation(peer, False)

    def restore(self, peer: Peer) -> None:
        """Undo `retire`."""
        self._load.set_in_rotation(peer, True)

    def remove(self, peer: Peer) -> None:
        """Forget a worker, with its cache and its load."""
        if peer not in self._load.slots:
            return
        slot = self._load.remove(peer)
        self._index.remove(slot)
        self._rebalancer.remove(slot)
        self._meter.remove(slot)
        self._bookings.remove(slot)

    def apply_events(self, peer: Peer, events: Iterable[CacheEvent]) -> None:
        """Apply all the cache events of one Update.

        After a gap in the events, pass AllBlocksCleared and ask the worker for a Resync.
        """
        slot = self._load.slots.get(peer)
        if slot is not None:
            for event in events:
                self._index.apply(slot, event)
                if isinstance(event, BlockRemoved) and event.tier == "device":
                    self._load.occupancy[slot].forget(event.keys, self._load.recent.now)

    def add_stored(self, prefix: StoredPrefix) -> None:
        """Learn of a prefix in the store, which every worker can read."""
        self._store_index.add(prefix)

    def set_rates(self, peer: Peer, rates: WorkerRates) -> None:
        if peer in self._load.slots:
            self._load.set_rates(peer, rates)

    def set_queue(self, peer: Peer, queue: WorkerQueue) -> None:
        slot = self._load.slots.get(peer)
        if slot is not None:
            self._rebalancer.set_queue(slot, queue)
            self._meter.set_queue(slot, queue)

    def sample_load(self, seconds: float, completion_tokens: int) -> LoadSample:
        """Describe the load, given the time and the tokens generated since the last call."""
        streaming = self._bookings.num_streaming
        return self._meter.take_sample(seconds, streaming, completion_tokens)

    def preview(self, chain: KeyChain, prompt_logprobs: bool = False) -> Route:
        """Return the route that `place` would choose now, and record nothing."""
        route, *_ = self._decide(chain, avoid=(), prompt_logprobs=prompt_logprobs, route_id=0)
        return route

    def place(
        self,
        chain: KeyChain,
        avoid: Collection[Peer] = (),
        prompt_logprobs: bool = False,
        keep_cached: bool = False,
    ) -> Route:
        """Choose a route, and count its load against its workers. Requires `can_place`.

        A worker in `avoid` is used only if there is no other. With no decode worker, a prefill
        worker decodes. With `prompt_logprobs`, the decoding worker computes the whole prompt,
        whatever is cached. `keep_cached` is the client's hint that the prompt will be used again.
        """
        route_id = next(self._route_ids)
        route, selection, cost, prediction = self._decide(chain, avoid, prompt_logprobs, route_id)
        extra_turnovers = self._count_hint(route, chain, prediction, keep_cached)
        if extra_turnovers:
            priority = route.hints.retention_priority + extra_turnovers
            route = replace(route, hints=structs.replace(route.hints, retention_priority=priority))
        hits = _local_hits(cost, selection)
        self._book(
            Booking(route, chain, selection, hits, prediction, is_new=True, is_hinted=keep_cached)
        )
        return route

    def move(self, queued: QueuedRoute) -> Route | None:
        """Return a route on which a queued request would start sooner, or None to leave it.

        A new route takes over the load of the old one. rebalance.py has the rules.
        """
        load = self._load
        old = queued.route
        if queued.worker not in load.slots or old.decode not in load.slots:
            return None
        origin = load.slots[queued.worker]
        prompt = self._bookings.queued_prompt(old.id)
        num_queued = prompt.num_uncached if prompt and prompt.slot == origin else 0
        may_disaggregate = self._settings.disaggregate != "never" and not queued.prompt_logprobs
        allowed = self._rebalancer.find_destinations(queued, num_queued, may_disaggregate)
        if _has_images(queued.chain):
            allowed &= ~load.is_producer
        if not allowed.any():
            return None

        match = self._index.match(queued.chain, self._usable_caches((), queued.prompt_logprobs))
        # The hit that the route counted on may be a prompt that is still being computed.
        pending = PendingPrefix(prompt.slot, old.cached_tokens) if prompt else None
        num_stored = self._match_store(queued.chain, queued.prompt_logprobs)
        cost = CostEstimate(load, self._settings, len(queued.chain), match, pending, num_stored)
        destination = self._rebalancer.choose(queued, cost, allowed)
        if destination is None:
            return None
        selection = self._select_around(queued, cost, destination)
        if destination not in (selection.decode, selection.compute):
            return None

        prediction = ReusePrediction(old.hints.retention_priority, last_route_id=old.id)
        route = self._build_route(
            cost,
            selection,
            num_shared=old.hints.fork,
            prediction=prediction,
            route_id=next(self._route_ids),
        )
        self.mark_finished(old)
        for slot in (origin, load.slots[old.decode]):
            load.occupancy[slot].mark_moved(old.id)
        hits = _local_hits(cost, selection)
        self._book(Booking(route, queued.chain, selection, hits, prediction, is_new=False))
        self._rebalancer.record_move(destination, len(queued.chain))
        return replace(
            route, reason=f"Moved from the queue of {queued.worker.name}. {route.reason}"
        )

    def mark_prefilled(self, route: Route) -> None:
        """Release a route's prefill load, because its first token has come or never will."""
        self._bookings.mark_prefilled(route)

    def mark_finished(self, route: Route) -> None:
        """Release all of a route's load."""
        self.mark_prefilled(route)
        self._bookings.mark_finished(route)

    def _book(self, booking: Booking) -> None:
        turnovers = self._bookings.add(booking)
        route = booking.route
        chain = booking.chain
        slots = tuple(booking.local_hits)
        if booking.is_new:
            self._predictor.record(chain, booking.prediction, route.id, slots, turnovers)
            self._meter.count_prompt(len(chain) - route.cached_tokens, booking.local_hits)
        else:
            old_id = self._predictor.record_move(chain, route.id, slots)
            self._hints.pass_on(old_id, route.id, len(chain))

    def _count_hint(
        self, route: Route, chain: KeyChain, prediction: ReusePrediction, is_hinted: bool
    ) -> float:
        """Return the turnovers that a client's hint adds. A hot prefix would be kept anyway."""
        # A hit never includes the last token, so one is added for a prompt that is sent again.
        num_shared = len(chain) if prediction.is_next_turn else route.cached_tokens + 1
        num_shared = max(0, num_shared - prediction.hot_length)
        self._hints.pass_on(prediction.last_route_id, route.id, num_shared)
        if not is_hinted:
            return 0.0
        num_tokens = len(chain) - prediction.hot_length
        if not prediction.keys:
            # A prompt shorter than a unit has no earlier one to take over from, if it is repeated.
            num_tokens -= num_shared
        load = self._load
        return self._hints.grant(route.id, num_tokens, load.recent.now, load.totals.capacity)

    def _usable_caches(self, avoided: Collection[int], prompt_logprobs: bool) -> int:
        """Return a bit mask of the slots whose caches a prompt may use."""
        if prompt_logprobs:
            return 0
        all_slots = (1 << self._load.num_slots) - 1
        return all_slots - sum(1 << slot for slot in avoided)

    def _match_store(self, chain: KeyChain, prompt_logprobs: bool) -> int:
        if prompt_logprobs or not self._store_index:
            return 0
        needs_state = any(group.reach != "full" for group in self._load.groups)
        return self._store_index.match(chain, needs_state)

    def _decide(
        self, chain: KeyChain, avoid: Collection[Peer], prompt_logprobs: bool, route_id: int
    ) -> tuple[Route, Selection, CostEstimate, ReusePrediction]:
        assert self.can_place
        load = self._load
        avoided = {load.slots[peer] for peer in avoid if peer in load.slots}
        if _has_images(chain):
            avoided.update(np.flatnonzero(load.is_producer).tolist())
        usable_caches = self._usable_caches(avoided, prompt_logprobs)
        match = self._index.match(chain, usable_caches)
        prediction = self._predictor.predict(
            chain, match.num_shared, load.totals.num_prompt_workers
        )

        # A similar prompt that is still being computed will soon be a cache hit on its worker.
        num_shared = match.num_shared
        pending = None
        earlier = self._bookings.queued_prompt(prediction.last_route_id)
        if (
            earlier
            and usable_caches & (1 << earlier.slot)
            and not load.is_producer[earlier.slot]
            and load.occupancy[earlier.slot].will_keep(prediction.last_route_id)
        ):
            pending = PendingPrefix(earlier.slot, _pending_hit_length(chain, earlier))
            num_shared = max(num_shared, pending.length - pending.length % chain.unit)

        num_stored = self._match_store(chain, prompt_logprobs)
        cost = CostEstimate(load, self._settings, len(chain), match, pending, num_stored)
        selection = select_workers(load, self._settings, cost, avoided, prompt_logprobs, prediction)
        route = self._build_route(
            cost,
            selection,
            num_shared=num_shared,
            prediction=prediction,
            route_id=route_id,
        )
        return route, selection, cost, prediction

    def _build_route(
        self,
        cost: CostEstimate,
        selection: Selection,
        num_shared: int,
        prediction: ReusePrediction,
        route_id: int,
    ) -> Route:
        load = self._load
        num_cached = int(cost.compute_start.item(selection.compute))
        pulls = cost.pull_start.item(selection.compute) > cost.local_hit.item(selection.compute)
        source = cost.source if pulls else None
        role = load.peers[selection.compute].role
        if source and prediction.is_next_turn and source.peer.role == role:
            source = PrefixSource(source.peer, source.position, moves=True)
        hints = RoutingHints(
            source=source,
            fork=num_shared if num_shared > num_cached and not prediction.is_next_turn else 0,
            retention_priority=prediction.retention_priority,
        )
        prefills = [load.peers[slot] for slot in selection.prefills]
        return Route(
            decode=load.peers[selection.decode],
            prefill=prefills[0] if prefills else None,
            fallback_prefills=tuple(prefills[1:]),
            hints=hints,
            cached_tokens=num_cached,
            reason=explain(load, self._settings, cost, selection, hints),
            id=route_id,
        )

    def _select_around(
        self, queued: QueuedRoute, cost: CostEstimate, destination: int
    ) -> Selection:
        """Select the workers of a route that is to use `destination`."""
        load = self._load
        role = load.peers[destination].role
        avoided = {slot for slot, peer in load.peers.items() if peer.role == role}
        if role == "prefill" and queued.route.decode.role == "decode":
            avoided = set(load.peers) - {load.slots[queued.route.decode]}  # only the prompt moves
        if _has_images(queued.chain):
            avoided.update(np.flatnonzero(load.is_producer).tolist())
        return select_workers(
            load,
            self._settings,
            cost,
            avoided - {destination},
            queued.prompt_logprobs,
            ReusePrediction(),
        )


def _local_hits(cost: CostEstimate, selection: Selection) -> dict[int, float]:
    return {slot: cost.local_hit.item(slot) for slot in (selection.compute, selection.decode)}


def _has_images(chain: KeyChain) -> bool:
    """Whether a prompt is one that producers cannot compute, since they get only its tokens."""
    return isinstance(chain, TokenChain) and bool(chain.prompt.images)


def _pending_hit_length(chain: KeyChain, earlier: QueuedPrompt) -> int:
    """Return how many of a prompt's tokens a worker will have cached once `earlier` is computed."""
    keys = chain.keys
    earlier_keys = earlier.chain.keys
    end = earlier.length - 1
    max_depth = min(len(chain) - 1, end) // chain.unit
    if keys[max_depth] == earlier_keys[max_depth]:
        has_end = end < len(chain) and chain.key(end) == earlier.chain.key(end)
        return end if has_end else max_depth * chain.unit
    depths = range(1, max_depth)
    num_common = bisect.bisect(depths, False, key=lambda depth: keys[depth] != earlier_keys[depth])
    return num_common * chain.unit

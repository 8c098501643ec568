"""Decides when a request should leave one worker's queue for another worker.

This is work stealing: only a worker without a queue takes requests, and only until the loads are
level. Once it has a queue of its own it takes no more, so requests do not go back and forth.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...cache.keys import KeyChain
from ...core.messages import Peer, WorkerQueue
from .cost import CostEstimate
from .load import TOKENS_PER_ANSWER, LoadTable, Mask, cheapest
from .route import Route

_MIN_WAIT_SECONDS = 1.0
_PAGE_HEADROOM = 2  # a request that moves for want of pages must find this many times its length


class QueuedRoute(NamedTuple):
    """A request that waits in the queue of `worker`, which is on its route."""

    route: Route
    chain: KeyChain
    worker: Peer
    waited_seconds: float
    prompt_logprobs: bool = False


@dataclass(slots=True)
class _Room:
    """What a worker last reported as free, less what has been moved there since."""

    req_slots: int
    tokens: float


class Rebalancer:
    """Follows the workers' queues, and picks the destinations of queued requests."""

    def __init__(self, load: LoadTable) -> None:
        self._load = load
        self._rooms: dict[int, _Room] = {}  # by slot
        self._takers: set[int] = set()  # the slots that reported no queue and a free request slot

    @property
    def has_room(self) -> bool:
        return bool(self._takers)

    def set_queue(self, slot: int, queue: WorkerQueue) -> None:
        free_tokens = (1 - queue.cache_usage) * self._load.capacity[slot]
        self._rooms[slot] = _Room(queue.free_req_slots, free_tokens)
        if queue.free_req_slots and not queue.waiting:
            self._takers.add(slot)
        else:
            self._takers.discard(slot)

    def remove(self, slot: int) -> None:
        self._rooms.pop(slot, None)
        self._takers.discard(slot)

    def record_move(self, destination: int, num_tokens: int) -> None:
        room = self._rooms[destination]
        room.req_slots -= 1
        room.tokens -= num_tokens

    def find_destinations(
        self, queued: QueuedRoute, num_queued_tokens: int, may_disaggregate: bool
    ) -> Mask:
        """Return the workers on which a request would wait less, whatever they have cached.

        `num_queued_tokens` is the request's share of the prompt tokens queued on its worker.
        """
        load = self._load
        takers = np.zeros(load.num_slots, bool)
        origin = load.slots[queued.worker]
        if queued.waited_seconds < _MIN_WAIT_SECONDS or origin not in self._rooms:
            return takers
        takers[list(self._takers)] = True
        prefills = load.in_rotation["prefill"]
        decodes = load.in_rotation["decode"]
        load_tokens = load.count_tokens()
        if queued.worker != queued.route.decode:
            # If its decode worker is draining, the drain is about to place the request afresh.
            takers &= decodes[load.slots[queued.route.decode]]
            return takers & prefills & (load_tokens < load_tokens[origin] - num_queued_tokens)

        allowed = load_tokens < load_tokens[origin] - num_queued_tokens - TOKENS_PER_ANSWER
        length = len(queued.chain)
        room = self._rooms[origin]
        lacks_pages = room.tokens < length
        if lacks_pages:
            for slot in self._takers:
                other = self._rooms[slot]
                allowed[slot] |= other.req_slots > 0 and other.tokens >= _PAGE_HEADROOM * length
        allowed &= decodes if decodes.any() else prefills & ~load.is_producer
        if may_disaggregate and decodes[origin] and room.req_slots and not lacks_pages:
            # The request waits only behind other prompts, which a prefill worker can spare it.
            num_ahead = load.queued_tokens[origin] - num_queued_tokens
            allowed |= prefills & (load_tokens < num_ahead) & (num_queued_tokens > 0)
        return takers & allowed

    def choose(self, queued: QueuedRoute, cost: CostEstimate, allowed: Mask) -> int | None:
        """Return the best allowed worker, or None if none is worth the cache hit that is lost.

        The wait that lies ahead is unknown, so the wait so far stands in for it. That costs at
        most twice as much time as the best choice in hindsight.
        """
        load = self._load
        route = queued.route
        by_transfer = queued.worker == route.decode and route.prefill is not None
        seconds = cost.receive_seconds if by_transfer else cost.compute_seconds
        extra_seconds = seconds - seconds[load.slots[queued.worker]]
        allowed = allowed & (extra_seconds <= queued.waited_seconds)
        if not allowed.any():
            return None
        load_seconds = load.count_tokens() / load.prefill_speed.by_slot
        return cheapest(seconds + load_seconds, allowed)

"""The private gRPC service between routers. Like a worker's, it is msgpack and needs the secret.

Follow  None -> stream of RouterUpdate
Tally   Ledger -> Tally
Abort   request id -> whether it was running
"""

from __future__ import annotations

from msgspec import Struct

from ...core.messages import Peer, Report
from ..monitoring.ledger import Ledger
from ..monitoring.overview import RouterState
from ..placement.sharing import RouteEvent

SERVICE = "kvspan.internal.Router"


class JoinedProducer(Struct, frozen=True):
    """A producer whose Join call is on the router that reports it."""

    peer: Peer
    report: Report
    is_drained: bool


class RouterUpdate(Struct, frozen=True):
    """What another router needs to know to admit and place requests."""

    routes: list[RouteEvent]
    num_queued: int  # the answers that count against `router.max_queue`
    producers: list[JoinedProducer] | None  # sent with each heartbeat


class Tally(Struct, frozen=True):
    """A router's own state, and all the counters that it knows of."""

    state: RouterState
    ledger: Ledger

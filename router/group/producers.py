"""Lets every router use a producer that has joined through one of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ...core.settings import RouterSettings
from ..dispatch.connection import WorkerConnection
from ..dispatch.producer_connection import ProducerConnection
from ..dispatch.registry import WorkerRegistry
from .messages import JoinedProducer

_FIRST_REPLICA = 1000  # above the number of any worker that the supervisor starts


def producer_numbers(router: int, num_routers: int) -> Iterator[int]:
    """Yield the replica numbers that one router gives to producers. No other gives the same."""
    return itertools.count(_FIRST_REPLICA + router, num_routers)


class SharedProducers:
    """Lists the producers that have joined here, and attaches those that have joined elsewhere."""

    def __init__(self, registry: WorkerRegistry, settings: RouterSettings, replica: int) -> None:
        self._registry = registry
        self._settings = settings
        self._replica = replica

    def list_joined(self) -> list[JoinedProducer]:
        return [
            JoinedProducer(connection.peer, connection.report, connection.admin_state != "ready")
            for connection in self._joined_through(self._replica)
            if not connection.fault
        ]

    async def mirror(self, router: int, producers: list[JoinedProducer]) -> None:
        """Make these the attached producers of another router. One that we lost is tried again."""
        registry = self._registry
        peers = {producer.peer for producer in producers}
        for connection in self._joined_through(router):
            if connection.peer not in peers:
                await registry.abandon(connection.peer)
                await registry.detach(connection.peer.name)
        for producer in producers:
            peer = producer.peer
            if peer not in registry.connections or registry.connections[peer].fault:
                assert self._settings.producer_token
                token = self._settings.producer_token.get_secret_value()
                connection = ProducerConnection(peer, token, producer.report)
                await registry.adopt([connection], [peer.name] if producer.is_drained else [])

    def _joined_through(self, router: int) -> list[WorkerConnection]:
        num_routers = self._settings.replicas
        return [
            connection
            for peer, connection in self._registry.connections.items()
            if peer.is_producer and (peer.replica - _FIRST_REPLICA) % num_routers == router
        ]

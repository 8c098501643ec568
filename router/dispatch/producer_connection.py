"""The router's connection to one producer, which it polls for its load."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

import grpc
from msgspec.structs import replace

from ...core import wire
from ...core.channels import bearer_metadata
from ...core.messages import (
    HEARTBEAT_SECONDS,
    Counters,
    Peer,
    Report,
    Update,
    WorkerQueue,
    WorkerRates,
)
from ...proto import producer_pb2 as pb
from ...proto.producer_pb2_grpc import SpanSourceStub
from .connection import WorkerConnection

_POLL_SECONDS = 3  # the time limit of one poll
_MAX_MISSED_POLLS = 2  # so that one stall of the router's own blames no producer
_MAX_WAITING = 128


class ProducerConnection(WorkerConnection):
    """A WorkerConnection whose updates are made from a producer's load. It takes no commands.

    It never reconnects, because a producer that was lost joins again.
    """

    def __init__(self, peer: Peer, token: str, report: Report) -> None:
        channel: Any = wire.open_dns_channel(peer.address)
        super().__init__(peer, secret="", channel=channel, report=report)
        self.ended = asyncio.Event()
        self.is_dismissed = False
        self._stub = SpanSourceStub(channel)
        self._metadata = bearer_metadata(token)

    async def poll(self) -> Update:
        """Ask for the producer's load, and record it. Raises AioRpcError."""
        load: pb.Load = await self._stub.GetLoad(
            pb.LoadRequest(), metadata=self._metadata, timeout=_POLL_SECONDS
        )
        self.heard_at = time.monotonic()
        num_computed = max(load.computed_tokens, self.report.counters.prefill_tokens)
        self.report = replace(
            self.report,
            running=max(load.running, 0),
            waiting=len(load.waiting),
            counters=Counters(prefill_tokens=num_computed),
        )
        queue = WorkerQueue(load.waiting[:_MAX_WAITING], free_req_slots=1, cache_usage=0.0)
        return Update(rates=WorkerRates(load.tokens_per_second or None), queue=queue)

    async def exchange(self, on_update: Callable[[Update], None]) -> str:
        """Poll until the producer fails to answer, and return why."""
        num_missed = 0
        try:
            while True:
                try:
                    on_update(await self.poll())
                    num_missed = 0
                    await asyncio.sleep(HEARTBEAT_SECONDS)
                except grpc.aio.AioRpcError as error:
                    if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                        return error.details() or error.code().name
                    num_missed += 1
                    if num_missed == _MAX_MISSED_POLLS:
                        return f"it has been silent for {time.monotonic() - self.heard_at:.0f} s"
        finally:
            self.fault = "dead"
            self.ended.set()

    async def reconnect(self) -> None:
        await asyncio.Future()

    async def refresh_report(self) -> None:
        if not self.fault:
            await asyncio.gather(self.poll(), return_exceptions=True)

    def dismiss(self) -> None:
        """Have the producer told not to come back, once it is detached."""
        self.is_dismissed = True

    async def close(self) -> None:
        self.ended.set()
        await super().close()

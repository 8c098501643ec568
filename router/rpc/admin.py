"""The service kvspan.v1.Admin. router/auth.py checks its token."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar, get_args

import grpc

from ...core.errors import ConfigError, DeploymentError
from ...core.messages import Peer, Role
from ...proto import admin_pb2 as pb
from ...proto.admin_pb2_grpc import AdminServicer
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.producer_connection import ProducerConnection

log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Admin"].full_name
DRAIN_SECONDS = 60.0

_MAX_DRAIN_SECONDS = 3600
_MAX_REPLICAS = 1000
_MAX_DETAILS_LENGTH = 2000
_Context = grpc.aio.ServicerContext
_Reply = TypeVar("_Reply")


class ClusterAdmin(Protocol):
    """The supervisor's side of the Admin service: it starts and stops workers, one call at a time.

    Each call drains, detaches and attaches workers through the RouterServer, and returns when it
    is done. It raises ConfigError if it refuses, and DeploymentError if it fails.
    """

    async def scale(self, role: Role, replicas: int) -> None: ...

    async def switch(self, name: str, role: Role) -> str:
        """Give a worker another role, and return its new name."""
        ...

    async def stop_worker(self, name: str) -> None:
        """Stop a worker for good, so that it is not restarted."""
        ...

    async def set_drained(self, name: str, drained: bool) -> None:
        """Record whether a worker is to stay out of rotation when it or the router restarts."""
        ...


class AdminRpc(AdminServicer):
    """Implements kvspan.v1.Admin, which proto/admin.proto defines."""

    def __init__(self, dispatcher: Dispatcher, cluster: ClusterAdmin | None) -> None:
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._optional_cluster = cluster
        self._lock = asyncio.Lock()
        self._operations: set[asyncio.Task[object]] = set()

    async def Drain(self, request: pb.DrainRequest, context: _Context) -> pb.DrainReply:
        async def drain() -> pb.DrainReply:
            seconds = request.seconds if request.HasField("seconds") else DRAIN_SECONDS
            if not 0 <= seconds <= _MAX_DRAIN_SECONDS:
                raise ConfigError(f"seconds: must be from 0 to {_MAX_DRAIN_SECONDS}")
            connection = self._registry.get(request.worker)
            cluster = self._cluster if request.stop and not connection.peer.is_producer else None
            if cluster:
                self._check_not_last_decode(connection.peer)
            await self._registry.retire(connection)
            await self._record_drained(request.worker, True)
            num_answers = await self._dispatcher.drain(request.worker, seconds)
            log.info("Drained %s", request.worker)
            if cluster:
                await cluster.stop_worker(request.worker)
            elif request.stop and isinstance(connection, ProducerConnection):
                connection.dismiss()
                await self._registry.detach(request.worker)
            return pb.DrainReply(answers=num_answers)

        return await self._run_operation(drain, context)

    async def Restore(self, request: pb.RestoreRequest, context: _Context) -> pb.RestoreReply:
        async def restore() -> pb.RestoreReply:
            await self._registry.restore(self._registry.get(request.worker))
            await self._record_drained(request.worker, False)
            return pb.RestoreReply()

        return await self._run_operation(restore, context)

    async def Scale(self, request: pb.ScaleRequest, context: _Context) -> pb.ScaleReply:
        async def scale() -> pb.ScaleReply:
            role = _parse_role(request.role)
            min_replicas = 1 if role == "decode" else 0
            in_range = min_replicas <= request.replicas <= _MAX_REPLICAS
            if not request.HasField("replicas") or not in_range:
                raise ConfigError(f"replicas: {role} takes from {min_replicas} to {_MAX_REPLICAS}")
            # When scaling down, first stop the workers that are out of rotation. The cluster cannot
            # tell which those are.
            peers = self._replicas_of(role)
            ready = self._registry.ready
            out_of_rotation = [peer for peer in peers if peer not in ready]
            num_surplus = max(0, len(peers) - request.replicas)
            for peer in out_of_rotation[:num_surplus]:
                await self._cluster.stop_worker(peer.name)
            await self._cluster.scale(role, request.replicas)
            peers = sorted(self._replicas_of(role), key=lambda peer: peer.replica)
            return pb.ScaleReply(workers=[peer.name for peer in peers])

        return await self._run_operation(scale, context)

    async def Switch(self, request: pb.SwitchRequest, context: _Context) -> pb.SwitchReply:
        async def switch() -> pb.SwitchReply:
            peer = self._registry.get(request.worker).peer
            other_role = "prefill" if peer.role == "decode" else "decode"
            role = _parse_role(request.role or other_role)
            if role == peer.role:
                return pb.SwitchReply(worker=peer.name)
            if peer.is_producer:
                raise ConfigError(f"{peer.name} is a producer, which can only prefill")
            self._check_not_last_decode(peer)
            return pb.SwitchReply(worker=await self._cluster.switch(peer.name, role))

        return await self._run_operation(switch, context)

    async def Checkpoint(
        self, request: pb.CheckpointRequest, context: _Context
    ) -> pb.CheckpointReply:
        async def checkpoint() -> pb.CheckpointReply:
            reply = pb.CheckpointReply()
            for name, result in (await self._registry.save()).items():
                reply.workers.add(
                    worker=name,
                    files=result.files,
                    tokens=result.tokens,
                    bytes=result.bytes,
                    problem=result.problem,
                )
            return reply

        return await self._run_operation(checkpoint, context)

    @property
    def _cluster(self) -> ClusterAdmin:
        if self._optional_cluster is None:
            raise ConfigError("this router runs without a cluster, so it starts and stops nothing")
        return self._optional_cluster

    def _replicas_of(self, role: Role) -> list[Peer]:
        """Return a role's workers, without the producers, which the cluster does not own."""
        peers = self._registry.connections
        return [peer for peer in peers if peer.role == role and not peer.is_producer]

    async def _record_drained(self, name: str, drained: bool) -> None:
        if self._optional_cluster and not self._registry.get(name).peer.is_producer:
            await self._optional_cluster.set_drained(name, drained)

    def _check_not_last_decode(self, leaving: Peer) -> None:
        if [peer for peer in self._registry.connections if peer.role == "decode"] == [leaving]:
            raise ConfigError(f"{leaving.name} is the last decode worker")

    async def _run_operation(
        self, work: Callable[[], Awaitable[_Reply]], context: _Context
    ) -> _Reply:
        """Run one operation at a time, and finish it even if its caller hangs up."""

        async def run_locked() -> _Reply:
            async with self._lock:
                if self._dispatcher.closed_reason:
                    raise DeploymentError(self._dispatcher.closed_reason)
                return await work()

        operation = asyncio.create_task(run_locked())
        self._operations.add(operation)
        operation.add_done_callback(self._operations.discard)
        try:
            return await asyncio.shield(operation)
        except ConfigError as error:
            code = grpc.StatusCode.FAILED_PRECONDITION
            details = str(error)
        except DeploymentError as error:
            code = grpc.StatusCode.ABORTED
            details = str(error)
        await context.abort(code, details[:_MAX_DETAILS_LENGTH])


def _parse_role(name: str) -> Role:
    for role in get_args(Role):
        if name == role:
            return role
    raise ConfigError(f"role: must be prefill or decode, got {name[:64]!r}")

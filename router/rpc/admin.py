"""The service kvspan.v1.Admin. router/auth.py checks its token."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar, get_args

import grpc

from ...core.defaults import DRAIN_SECONDS
from ...core.errors import ConfigError, DeploymentError
from ...core.messages import Peer, Role
from ...core.settings import MAX_REPLICAS
from ...proto import admin_pb2 as pb
from ...proto.admin_pb2_grpc import AdminServicer
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.producer_connection import ProducerConnection

log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Admin"].full_name

_MAX_DRAIN_SECONDS = 3600
_NO_CLUSTER = "this router runs without a cluster, so it starts and stops nothing"
_MAX_DETAILS_LENGTH = 2000
_Context = grpc.aio.ServicerContext
_Reply = TypeVar("_Reply")


class ClusterAdmin(Protocol):
    """The supervisor's side of the Admin service: it acts on the workers, and tells every router.

    Calls may overlap, and each returns when it is done. It raises ConfigError if it refuses, and
    DeploymentError if it fails.
    """

    async def drain(self, name: str, seconds: float) -> int:
        """Take a worker out of rotation until it is restored. Returns how many answers it had."""
        ...

    async def restore(self, name: str) -> None: ...

    async def scale(self, role: Role, replicas: int) -> list[str]:
        """Start or stop workers, and return the names of those that the role then has."""
        ...

    async def switch(self, name: str, role: Role) -> str:
        """Give a worker another role, and return its new name."""
        ...

    async def stop_worker(self, name: str) -> None:
        """Stop a worker for good, so that it is not restarted, or dismiss a producer."""
        ...


class LocalAdmin:
    """The ClusterAdmin of a router without a supervisor, which acts on that router alone."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry

    async def drain(self, name: str, seconds: float) -> int:
        return await self._dispatcher.drain(name, seconds)

    async def restore(self, name: str) -> None:
        await self._registry.restore(self._registry.get(name))

    async def scale(self, role: Role, replicas: int) -> list[str]:
        raise ConfigError(_NO_CLUSTER)

    async def switch(self, name: str, role: Role) -> str:
        raise ConfigError(_NO_CLUSTER)

    async def stop_worker(self, name: str) -> None:
        connection = self._registry.get(name)
        if not isinstance(connection, ProducerConnection):
            raise ConfigError(_NO_CLUSTER)
        connection.dismiss()
        self._registry.drained_producers.discard(connection.peer.address)
        await self._registry.detach(name)


class AdminRpc(AdminServicer):
    """Implements kvspan.v1.Admin, which proto/admin.proto defines."""

    def __init__(self, dispatcher: Dispatcher, cluster: ClusterAdmin) -> None:
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._cluster = cluster
        self._operations: set[asyncio.Task[object]] = set()

    async def Drain(self, request: pb.DrainRequest, context: _Context) -> pb.DrainReply:
        async def drain() -> pb.DrainReply:
            seconds = request.seconds if request.HasField("seconds") else DRAIN_SECONDS
            if not 0 <= seconds <= _MAX_DRAIN_SECONDS:
                raise ConfigError(f"seconds: must be from 0 to {_MAX_DRAIN_SECONDS}")
            peer = self._registry.get(request.worker).peer
            if request.stop:
                self._check_not_last_decode(peer)
            num_answers = await self._cluster.drain(peer.name, seconds)
            log.info("Drained %s", peer.name)
            if request.stop:
                await self._cluster.stop_worker(peer.name)
            return pb.DrainReply(answers=num_answers)

        return await self._run_operation(drain, context)

    async def Restore(self, request: pb.RestoreRequest, context: _Context) -> pb.RestoreReply:
        async def restore() -> pb.RestoreReply:
            await self._cluster.restore(self._registry.get(request.worker).peer.name)
            return pb.RestoreReply()

        return await self._run_operation(restore, context)

    async def Scale(self, request: pb.ScaleRequest, context: _Context) -> pb.ScaleReply:
        async def scale() -> pb.ScaleReply:
            role = _parse_role(request.role)
            min_replicas = 1 if role == "decode" else 0
            in_range = min_replicas <= request.replicas <= MAX_REPLICAS
            if not request.HasField("replicas") or not in_range:
                raise ConfigError(f"replicas: {role} takes from {min_replicas} to {MAX_REPLICAS}")
            return pb.ScaleReply(workers=await self._cluster.scale(role, request.replicas))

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

    def _check_not_last_decode(self, leaving: Peer) -> None:
        if [peer for peer in self._registry.connections if peer.role == "decode"] == [leaving]:
            raise ConfigError(f"{leaving.name} is the last decode worker")

    async def _run_operation(
        self, work: Callable[[], Awaitable[_Reply]], context: _Context
    ) -> _Reply:
        """Run an operation, and finish it even if its caller hangs up."""

        async def run() -> _Reply:
            if self._dispatcher.closed_reason:
                raise DeploymentError(self._dispatcher.closed_reason)
            return await work()

        operation = asyncio.create_task(run())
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

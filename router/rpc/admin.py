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

log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Admin"].full_name
DRAIN_SECONDS = 60.0

_MAX_DRAIN_SECONDS = 3600
_MAX_REPLICAS = 1000
_MAX_DETAILS_LENGTH = 2000
_Context = grpc.aio.ServicerContext
_Reply = TypeVar("_Reply")


class ClusterAdmin(Protocol):
    """Whoever starts and stops workers. It gets one call at a time.

    Each call drains, detaches and attaches workers through the RouterServer, and returns when it
    is done. It raises ConfigError if it refuses, and DeploymentError if it fails.
    """

    async def scale(self, role: Role, replicas: int) -> None: ...

    async def switch(self, name: str, role: Role) -> str:
        """Returns the worker's new name."""
        ...

    async def stop_worker(self, name: str) -> None:
        """For good: it is not started again."""
        ...


class AdminRpc(AdminServicer):
    def __init__(self, dispatcher: Dispatcher, cluster: ClusterAdmin | None) -> None:
        self._dispatcher, self._roster = dispatcher, dispatcher.registry
        self._given_cluster = cluster
        self._one_at_a_time = asyncio.Lock()
        self._operations: set[asyncio.Task[object]] = set()

    async def Drain(self, request: pb.DrainRequest, context: _Context) -> pb.DrainReply:
        async def drain() -> pb.DrainReply:
            seconds = request.seconds if request.HasField("seconds") else DRAIN_SECONDS
            if not 0 <= seconds <= _MAX_DRAIN_SECONDS:
                raise ConfigError(f"seconds: must be from 0 to {_MAX_DRAIN_SECONDS}")
            cluster = self._cluster if request.stop else None
            if cluster:
                self._keep_a_decode_worker(self._roster.get(request.worker).peer)
            answers = await self._dispatcher.drain(request.worker, seconds)
            log.info("Drained %s", request.worker)
            if cluster:
                await cluster.stop_worker(request.worker)
            return pb.DrainReply(answers=answers)

        return await self._operate(drain, context)

    async def Restore(self, request: pb.RestoreRequest, context: _Context) -> pb.RestoreReply:
        async def restore() -> pb.RestoreReply:
            await self._roster.restore(self._roster.get(request.worker))
            return pb.RestoreReply()

        return await self._operate(restore, context)

    async def Scale(self, request: pb.ScaleRequest, context: _Context) -> pb.ScaleReply:
        async def scale() -> pb.ScaleReply:
            role = _role(request.role)
            least = 1 if role == "decode" else 0
            if not request.HasField("replicas") or not least <= request.replicas <= _MAX_REPLICAS:
                raise ConfigError(f"replicas: {role} takes from {least} to {_MAX_REPLICAS}")
            # The cluster cannot tell which workers are out of rotation. Those go first.
            own = [link for peer, link in self._roster.connections.items() if peer.role == role]
            idle = [link.peer.name for link in own if link.state != "ready"]
            for name in idle[: max(0, len(own) - request.replicas)]:
                await self._cluster.stop_worker(name)
            await self._cluster.scale(role, request.replicas)
            peers = sorted(self._roster.connections, key=lambda peer: peer.replica)
            return pb.ScaleReply(workers=[peer.name for peer in peers if peer.role == role])

        return await self._operate(scale, context)

    async def Switch(self, request: pb.SwitchRequest, context: _Context) -> pb.SwitchReply:
        async def switch() -> pb.SwitchReply:
            peer = self._roster.get(request.worker).peer
            role = _role(request.role or ("prefill" if peer.role == "decode" else "decode"))
            if role == peer.role:
                return pb.SwitchReply(worker=peer.name)
            self._keep_a_decode_worker(peer)
            return pb.SwitchReply(worker=await self._cluster.switch(peer.name, role))

        return await self._operate(switch, context)

    async def Checkpoint(
        self, request: pb.CheckpointRequest, context: _Context
    ) -> pb.CheckpointReply:
        async def checkpoint() -> pb.CheckpointReply:
            reply = pb.CheckpointReply()
            for name, saved in (await self._roster.save()).items():
                reply.workers.add(
                    worker=name,
                    files=saved.files,
                    tokens=saved.tokens,
                    bytes=saved.bytes,
                    problem=saved.problem,
                )
            return reply

        return await self._operate(checkpoint, context)

    @property
    def _cluster(self) -> ClusterAdmin:
        if self._given_cluster is None:
            raise ConfigError("this router runs without a cluster, so it starts and stops nothing")
        return self._given_cluster

    def _keep_a_decode_worker(self, leaving: Peer) -> None:
        if [peer for peer in self._roster.connections if peer.role == "decode"] == [leaving]:
            raise ConfigError(f"{leaving.name} is the last decode worker")

    async def _operate(self, work: Callable[[], Awaitable[_Reply]], context: _Context) -> _Reply:
        """A caller that hangs up must not leave an operation half done."""

        async def in_turn() -> _Reply:
            async with self._one_at_a_time:
                if problem := self._dispatcher.closed_reason:
                    raise DeploymentError(problem)
                return await work()

        operation = asyncio.create_task(in_turn())
        self._operations.add(operation)
        operation.add_done_callback(self._operations.discard)
        try:
            return await asyncio.shield(operation)
        except ConfigError as error:
            code, details = grpc.StatusCode.FAILED_PRECONDITION, str(error)
        except DeploymentError as error:
            code, details = grpc.StatusCode.ABORTED, str(error)
        await context.abort(code, details[:_MAX_DETAILS_LENGTH])


def _role(name: str) -> Role:
    for role in get_args(Role):
        if name == role:
            return role
    raise ConfigError(f"role: must be prefill or decode, got {name[:64]!r}")

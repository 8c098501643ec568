"""The service by which producers join a deployment, and clients find the worker with a span.

proto/producer.proto defines it, and router/auth.py checks its token. A producer is a member for as
long as its Join call lasts, so no router has to remember one.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import json
import logging
import re
from typing import Any

import grpc

from ..core.errors import ConfigError, RequestError, Unavailable
from ..core.messages import Counters, Peer, Report
from ..core.options import check_token_ids
from ..core.settings import RouterSettings
from ..models.loading.identity import compute_digest
from ..models.loading.quant_config import MODELOPT_FILE
from ..proto import producer_pb2 as pb
from ..proto.producer_pb2_grpc import DeploymentServicer
from .dispatch.connection import WorkerConnection
from .dispatch.producer_connection import ProducerConnection
from .group.producers import producer_numbers
from .intake.defaults import ServedModel
from .rpc.common import abort_on_error
from .service import RouterService

log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Deployment"].full_name

_MAX_PRODUCERS = 1000
_REPLY_SECONDS = 5
_MAX_CONFIG_BYTES = 4 << 20
_MAX_LABEL_LENGTH = 64
_MAX_DETAILS_LENGTH = 500
_ADDRESS = re.compile(r"([A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")
_Context = grpc.aio.ServicerContext


class DeploymentRpc(DeploymentServicer):
    """Implements kvspan.producer.v1.Deployment."""

    def __init__(self, service: RouterService, token: str, settings: RouterSettings) -> None:
        self._service = service
        self._dispatcher = service.dispatcher
        self._registry = service.dispatcher.registry
        self._token = token
        self._settings = settings
        # By address: the latest connection, even a lost one, so that a producer that comes back
        # has its name again.
        self._latest: dict[str, ProducerConnection] = {}
        self._joining: set[ProducerConnection] = set()
        self._cleanups: set[asyncio.Task[None]] = set()

    async def Join(self, request: pb.JoinRequest, context: _Context) -> None:
        try:
            connection = self._connect(request)
            try:
                await self._admit(connection)
                await self._reply_until_ended(connection, context)
            finally:
                # If the producer has hung up, this task is being cancelled.
                cleanup = asyncio.create_task(self._remove(connection))
                self._cleanups.add(cleanup)
                cleanup.add_done_callback(self._cleanups.discard)
        except (ConfigError, RequestError) as error:
            log.warning("Refused a producer: %s", error)
            is_malformed = isinstance(error, RequestError)
            codes = grpc.StatusCode
            code = codes.INVALID_ARGUMENT if is_malformed else codes.FAILED_PRECONDITION
            await context.abort(code, str(error)[:_MAX_DETAILS_LENGTH])
        except (Unavailable, ConnectionError) as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error)[:_MAX_DETAILS_LENGTH])

    async def Locate(self, request: pb.SpanRequest, context: _Context) -> pb.LocateReply:
        model = self._service.model
        tokens = list(request.token_ids)
        async with abort_on_error(self._service, context):
            if not 0 < len(tokens) < model.max_model_len:
                problem = f"has {len(tokens)} tokens, expected 1 to {model.max_model_len - 1}"
                raise RequestError("token_ids", problem)
            check_token_ids("token_ids", tokens, model.vocab_size)
            # A route is for a prompt whose last token is not part of its span.
            route = self._dispatcher.preview([*tokens, 0], request.cache_salt)
        candidates = (route.prefill, *route.fallback_prefills, route.decode)
        worker = next(peer for peer in candidates if peer and not peer.is_producer)
        return pb.LocateReply(address=worker.address)

    def _connect(self, request: pb.JoinRequest) -> ProducerConnection:
        """Check who the producer says it is, and give it a name."""
        _check_address(request.address)
        if not 0 < len(request.instance) <= _MAX_LABEL_LENGTH:
            raise RequestError("instance", f"must have 1 to {_MAX_LABEL_LENGTH} characters")
        identity = self._find_worker().report.identity
        _check_model(request.model, self._service.model)
        report = Report(
            pids=[request.pid] if request.pid else [],
            device=_clean_label(request.device),
            kernels=_clean_label(request.engine),
            transport=None,
            running=0,
            waiting=0,
            pages_in_use=0,
            cache_usage=0.0,
            bytes_per_token=[],
            groups=[],
            counters=Counters(),
            identity=identity,
        )
        replica = self._choose_replica(request.address)
        peer = Peer(
            "prefill", replica, request.address, is_producer=True, instance=request.instance
        )
        connection = ProducerConnection(peer, self._token, report)
        self._joining.add(connection)
        return connection

    def _choose_replica(self, address: str) -> int:
        """Return the number that this address had, or else the lowest that is free."""
        if address in self._latest:
            return self._latest[address].peer.replica
        self._latest = {
            other: connection
            for other, connection in self._latest.items()
            if not connection.ended.is_set() or connection.admin_state != "ready"
        }
        used = {connection.peer.replica for connection in (*self._latest.values(), *self._joining)}
        if len(used) >= _MAX_PRODUCERS:
            raise ConfigError(f"a deployment takes at most {_MAX_PRODUCERS} producers")
        numbers = producer_numbers(self._service.identity.replica, self._settings.replicas)
        return next(number for number in numbers if number not in used)

    async def _admit(self, connection: ProducerConnection) -> None:
        """Put a producer in rotation, once it has answered and has passed any check."""
        peer = connection.peer
        try:
            await connection.poll()
        except grpc.aio.AioRpcError as error:
            raise Unavailable(
                f"the router cannot reach {peer.address}: {error.details()}"
            ) from None
        if self._settings.check_producers:
            problem = await self._find_worker().check(peer)
            if problem:
                raise ConfigError(f"it failed the check: {problem}")
        was_drained = peer.address in self._registry.drained_producers
        self._latest[peer.address] = connection
        await self._registry.adopt([connection], drained=[peer.name] if was_drained else [])
        log.info("The producer at %s has joined as %s", peer.address, peer.name)

    async def _reply_until_ended(self, connection: ProducerConnection, context: _Context) -> None:
        while not connection.ended.is_set():
            await context.write(pb.JoinReply(name=connection.peer.name))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(connection.ended.wait(), _REPLY_SECONDS)
        if not connection.is_dismissed:
            raise Unavailable(self._dispatcher.closed_reason or "the router has lost the producer")

    async def _remove(self, connection: ProducerConnection) -> None:
        peer = connection.peer
        self._joining.discard(connection)
        if connection.is_dismissed:
            connection.admin_state = "ready"  # so that its name is given out again
        # A newer call from the same address may take its place at any await.
        if self._is_attached(connection):
            await self._registry.abandon(peer)
        if self._is_attached(connection):
            await self._registry.detach(peer.name)
            log.info("The producer %s has left", peer.name)
        await connection.close()

    def _is_attached(self, connection: ProducerConnection) -> bool:
        is_current = self._registry.connections.get(connection.peer) is connection
        return is_current and not self._dispatcher.closed_reason

    def _find_worker(self) -> WorkerConnection:
        """Return one of the deployment's own workers, preferably a prefill worker."""
        if self._dispatcher.problem:
            raise Unavailable(self._dispatcher.problem)
        peers = [peer for peer in self._registry.ready if not peer.is_producer]
        return self._registry.connections[min(peers, key=lambda peer: peer.role != "prefill")]


def _check_address(address: str) -> None:
    """Raise unless an address is a HOST:PORT that can mean the same machine on every node."""
    match = _ADDRESS.fullmatch(address)
    if not (match and 0 < int(match[2]) < 1 << 16):
        raise RequestError("address", f"expected HOST:PORT, got {address[:64]!r}")
    try:
        ip = ipaddress.ip_address(match[1].strip("[]"))
    except ValueError:
        return  # It is a host name.
    ip = getattr(ip, "ipv4_mapped", None) or ip
    if ip.is_unspecified or ip.is_multicast or ip.is_link_local:
        raise RequestError("address", f"{ip} names no one machine; give one that workers can reach")


def _check_model(model: pb.ModelFiles, served: ServedModel) -> None:
    """Raise unless a producer with these files can compute the served model's spans."""
    if served.drafter_has_cache:
        raise ConfigError(
            "speculation.method: the deployment's drafter keeps a cache, which a producer does not "
            "compute; use ngram, or no speculation"
        )
    config = _parse_config("model.config", model.config)
    if model.quant_config:
        config[MODELOPT_FILE] = _parse_config("model.quant_config", model.quant_config)
    given = {file_digest.lower() for file_digest in model.weight_digests}
    # A file that holds only a vision tower or a drafter is no part of the digest.
    has_weights = served.weight_digests and served.weight_digests <= given
    if compute_digest(config, served.weight_digests if has_weights else given) != served.digest:
        what = "another config.json" if has_weights else "other weights or config"
        raise ConfigError(f"the producer's model has {what} than the deployment's")


def _parse_config(field: str, text: bytes) -> dict[str, Any]:
    if len(text) > _MAX_CONFIG_BYTES:
        raise RequestError(field, f"must have at most {_MAX_CONFIG_BYTES} bytes")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise RequestError(field, "expected a JSON object")
    return config


def _clean_label(text: str) -> str:
    label = "".join(filter(str.isprintable, text[:_MAX_LABEL_LENGTH]))
    return label or "unknown"

"""Runs a producer: serves its spans, and keeps it joined to a deployment.

Engines import this module into their own processes, so it needs neither transformers nor Ray.
"""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

import grpc
import torch

from ..core import wire
from ..core.addresses import bracket_host
from ..core.channels import Tls, bearer_metadata, open_channel
from ..core.errors import ConfigError
from ..core.settings import TransferSettings
from ..models.loading.checkpoint import CONFIG_FILE, read_checkpoint
from ..models.loading.identity import digest_weight_files
from ..models.loading.quant_config import MODELOPT_FILE
from ..proto import producer_pb2 as pb
from ..proto.producer_pb2_grpc import DeploymentStub, add_SpanSourceServicer_to_server
from ..transfer.dense.server import DenseProvider, ExportArena, SpanServer
from ..transfer.protocol import Deadlines
from ..transfer.transport.select import select_transport

log = logging.getLogger(__name__)

_REJOIN_SECONDS = 1
_SILENCE_SECONDS = 20  # The router repeats its reply every 5 s.
_ADMISSION_SECONDS = 660  # The first reply may have to wait for a check.
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNIMPLEMENTED,
)


@dataclass(frozen=True)
class ProducerOptions:
    """Which deployment a producer joins, and how it is reached. See `serve_producer`."""

    address: str
    token: str
    host: str | None = None
    port: int = 0
    tls: Tls = False
    use_transport: bool = True
    engine: str = "python"
    device: str = ""

    def __post_init__(self) -> None:
        host, _, port = self.address.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 1 << 16) or "/" in host:
            raise ConfigError(
                f"address: expected the router's gRPC HOST:PORT, got {self.address!r}"
            )
        if not self.token or not all("!" <= character <= "~" for character in self.token):
            raise ConfigError("token: must be printable ASCII with no spaces")

    def __repr__(self) -> str:
        return f"ProducerOptions({self.address!r})"


def describe_model(folder: Path) -> pb.ModelFiles:
    """Return what identifies the model in a folder. This hashes its weights, once."""
    digests = digest_weight_files(read_checkpoint(folder).values())
    quant_file = folder / MODELOPT_FILE
    return pb.ModelFiles(
        config=(folder / CONFIG_FILE).read_bytes(),
        weight_digests=digests.values(),
        quant_config=quant_file.read_bytes() if quant_file.exists() else b"",
    )


class ProducerService:
    """A producer's two sides: its SpanSource server, and its Join call to the router."""

    def __init__(
        self, provider: DenseProvider, model: pb.ModelFiles, options: ProducerOptions
    ) -> None:
        self._provider = provider
        self._model = model
        self._options = options
        self._host = options.host or _find_own_host(options.address)
        self._arenas: dict[str, ExportArena | None] = {}  # by transport
        self._arena_lock = threading.Lock()

    async def run(self) -> None:
        """Serve until cancelled or until an operator stops it. Raises ConfigError if refused."""
        options = self._options
        server = grpc.aio.server(options=wire.OPTIONS)
        instance = secrets.token_hex(16)
        span_server = SpanServer(
            self._provider, options.token, Deadlines(), self._find_arena, instance=instance
        )
        add_SpanSourceServicer_to_server(span_server, server)
        host = bracket_host(self._host)
        try:
            port = server.add_insecure_port(f"{host}:{options.port}")
        except RuntimeError:
            raise ConfigError(f"host, port: cannot listen on {host}:{options.port}") from None
        request = pb.JoinRequest(
            address=f"{host}:{port}",
            model=self._model,
            engine=options.engine,
            device=options.device,
            pid=os.getpid(),
            instance=instance,
        )
        await server.start()
        try:
            await self._stay_joined(request)
        finally:
            await server.stop(None)
            for arena in filter(None, self._arenas.values()):
                arena.transport.close()

    async def _stay_joined(self, request: pb.JoinRequest) -> None:
        address = self._options.address
        last_problem = None
        while True:
            # Use a new channel each time: gRPC and TCP both back off on one that has failed.
            async with open_channel(address, self._options.tls, grpc.aio) as channel:
                metadata = bearer_metadata(self._options.token)
                call = DeploymentStub(channel).Join(request, metadata=metadata)
                try:
                    reply = await asyncio.wait_for(call.read(), _ADMISSION_SECONDS)
                    if isinstance(reply, pb.JoinReply):
                        log.info("Joined %s as %s", address, reply.name)
                        last_problem = None
                    while isinstance(reply, pb.JoinReply):
                        reply = await asyncio.wait_for(call.read(), _SILENCE_SECONDS)
                    log.info("An operator has stopped this producer")
                    return
                except TimeoutError:
                    problem = "the router is silent"
                except grpc.aio.AioRpcError as error:
                    problem = error.details()
                    if error.code() in _REFUSALS:
                        raise ConfigError(f"{address} refused this producer: {problem}") from None
            if problem != last_problem:
                log.warning("Not joined to %s, and trying again: %s", address, problem)
            last_problem = problem
            await asyncio.sleep(_REJOIN_SECONDS)

    def _find_arena(self, backend: str) -> ExportArena | None:
        """Return memory that a receiver's transport can read, if that transport works here."""
        if not self._options.use_transport:
            return None
        with self._arena_lock:
            if backend not in self._arenas:
                self._arenas[backend] = None
                try:
                    settings = TransferSettings.model_validate({"backend": backend})
                    factory = select_transport(settings, torch.device("cpu"), self._host)
                    self._arenas[backend] = ExportArena(factory)
                except ValueError as error:
                    log.warning("Spans will go through gRPC, which is slower: %s", error)
            return self._arenas[backend]


def _find_own_host(address: str) -> str:
    """Return the IP address from which this machine reaches HOST:PORT. It sends no packet."""
    host, _, port = address.rpartition(":")
    try:
        routes = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise ConfigError(f"address: cannot reach {address}: {error}") from None

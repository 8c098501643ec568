"""The router's HTTP and gRPC servers, from binding their ports to closing them."""

from __future__ import annotations

import asyncio
import errno
import logging
import secrets
import socket
from collections.abc import Collection
from pathlib import Path

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..core.errors import ConfigError
from ..core.messages import Peer, SaveResult
from ..core.settings import RouterSettings
from ..proto import admin_pb2_grpc, producer_pb2_grpc
from .admin_token import publish_token
from .auth import (
    GrpcAuthInterceptor,
    HttpAuthMiddleware,
    check_security_settings,
    load_tls_credentials,
)
from .http.access import AccessMiddleware, allow_origins
from .http.app import build_app
from .http.connections import DrainBodyMiddleware, GuardedProtocol
from .http.monitoring import PAGE_PATHS
from .intake.defaults import ServedModel
from .intake.processor import MAX_REQUEST_BYTES
from .producers import SERVICE_NAME as PRODUCER_SERVICE
from .producers import DeploymentRpc
from .rpc.admin import DRAIN_SECONDS, AdminRpc, ClusterAdmin
from .rpc.admin import SERVICE_NAME as ADMIN_SERVICE
from .rpc.receive import ReceiveInterceptor
from .rpc.register import add_client_services
from .service import RouterService

__all__ = ["ClusterAdmin", "RouterServer", "ServedModel"]

log = logging.getLogger(__name__)

_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
]
_MAX_HEADER_BYTES = 64 << 10
_GRACE_SECONDS = 1  # for the last errors to reach their clients
_KEEP_ALIVE_SECONDS = 120  # longer than clients keep an idle connection, so they close it first


class RouterServer:
    """The whole router: its two servers, and the calls by which a supervisor gives it workers.

    Call all methods on one event loop, which may run in any thread. No signal handler is installed.
    """

    def __init__(
        self,
        model: ServedModel,
        settings: RouterSettings,
        secret: str,
        admin: ClusterAdmin | None = None,
    ) -> None:
        check_security_settings(settings)
        self._settings = settings
        self._secret = secret
        self._service = RouterService(model, settings, self._publish_health)
        self._dispatcher = self._service.dispatcher
        self._admin = AdminRpc(self._dispatcher, admin)
        self._health = health.aio.HealthServicer()  # pyright: ignore[reportAttributeAccessIssue]
        self._client_services: list[str] = []
        self._servers: tuple[uvicorn.Server, grpc.aio.Server] | None = None
        self._token_file: Path | None = None

    async def start(self) -> tuple[int, int]:
        """Bind and serve, unhealthy until `attach`. Returns the HTTP port and the gRPC port."""
        settings = self._settings
        credentials = load_tls_credentials(settings)
        if settings.admin_token:
            admin_token = settings.admin_token.get_secret_value()
        else:
            admin_token = secrets.token_urlsafe(32)
        listener = _bind_http(settings.host, settings.http_port)
        address, http_port = listener.getsockname()[:2]
        grpc_server = self._build_grpc_server(admin_token)
        try:
            grpc_port = _bind_grpc(grpc_server, address, settings.grpc_port, credentials)
        except ConfigError:
            listener.close()
            raise
        if not settings.admin_token:
            self._publish_token(address, grpc_port, admin_token)
        await self._publish_health()
        await grpc_server.start()
        http_server = self._build_http_server()
        await http_server.startup([listener])
        self._servers = (http_server, grpc_server)
        return http_port, grpc_port

    async def attach(self, peers: list[Peer], drained: Collection[str] = ()) -> None:
        """Connect to workers. Each replaces any attached worker of the same name.

        If one does not answer, this raises a ConnectionError that names it, and attaches none.
        The workers whose names are in `drained` stay out of rotation.
        """
        await self._dispatcher.registry.attach(peers, self._secret, drained)

    async def abandon(self, peer: Peer) -> None:
        """Treat a worker as dead until it is attached again, even if it should still answer."""
        await self._dispatcher.registry.abandon(peer)

    async def detach(self, name: str) -> None:
        """Forget a worker, if it is known. Unless it was drained, its answers are recomputed."""
        await self._dispatcher.registry.detach(name)

    async def drain(self, name: str, seconds: float = DRAIN_SECONDS) -> int:
        """Take a worker out of rotation and move its answers. Returns how many it had.

        Raises ConfigError if it is unknown, or the last in rotation.
        """
        return await self._dispatcher.drain(name, seconds)

    def unresponsive(self) -> dict[str, float]:
        """Return the names of the lost workers, with the seconds since each was heard from."""
        return self._dispatcher.registry.unresponsive()

    async def finish(self, seconds: float) -> None:
        """Refuse new requests, and wait for the others. Any that take longer get an error."""
        await self._dispatcher.finish(seconds)

    async def save(self) -> dict[str, SaveResult]:
        """Have every worker write its cache snapshot. Returns the results by worker name."""
        return await self._dispatcher.registry.save()

    async def stop(self) -> None:
        """End the requests in flight with an error, and close. Safe to call at any time."""
        await self._dispatcher.stop()
        if self._token_file:
            self._token_file.unlink(missing_ok=True)
            self._token_file = None
        if self._servers:
            http_server, grpc_server = self._servers
            self._servers = None
            await asyncio.gather(_shut_down_http(http_server), grpc_server.stop(_GRACE_SECONDS))
        self._service.close()

    @property
    def _api_key(self) -> str | None:
        return self._settings.api_key.get_secret_value() if self._settings.api_key else None

    def _publish_token(self, address: str, port: int, token: str) -> None:
        try:
            self._token_file = publish_token(address, port, token)
        except OSError as error:
            log.warning("admin commands need router.admin_token, since none can be kept: %s", error)

    async def _publish_health(self) -> None:
        response = health_pb2.HealthCheckResponse
        for name in ("", *self._client_services):
            status = response.NOT_SERVING if self._dispatcher.problem else response.SERVING
            await self._health.set(name, status)

    def _build_grpc_server(self, admin_token: str) -> grpc.aio.Server:
        secret = self._settings.producer_token
        producer_token = secret.get_secret_value() if secret else None
        auth = GrpcAuthInterceptor(self._api_key, admin_token, producer_token)
        interceptors = [auth, ReceiveInterceptor(self._service)]
        server = grpc.aio.server(interceptors=interceptors, options=_GRPC_OPTIONS)
        self._client_services = add_client_services(server, self._service)
        admin_pb2_grpc.add_AdminServicer_to_server(self._admin, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        other_services = [ADMIN_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if producer_token:
            producers = DeploymentRpc(self._service, producer_token, self._settings.check_producers)
            producer_pb2_grpc.add_DeploymentServicer_to_server(producers, server)
            other_services.append(PRODUCER_SERVICE)
        reflection.enable_server_reflection(self._client_services + other_services, server)
        return server

    def _build_http_server(self) -> uvicorn.Server:
        """Build the HTTP server by hand.

        `Server.serve` would also install signal handlers, and wake up ten times a second.
        """
        app = build_app(self._service)
        if self._api_key:
            open_paths = ["/health", *PAGE_PATHS]
            if self._settings.public_metrics:
                open_paths.append("/metrics")
            app = HttpAuthMiddleware(app, self._api_key, open_paths)
        app = allow_origins(app, self._settings.allowed_origins)
        app = AccessMiddleware(app, write_log=self._settings.access_log)
        config = uvicorn.Config(
            DrainBodyMiddleware(app),
            ssl_certfile=self._settings.tls_certificate,
            ssl_keyfile=self._settings.tls_key,
            # This builds on h11, since httptools takes headers of any length, and drops the
            # body after `Upgrade: h2c`.
            http=GuardedProtocol,
            h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=3 * _GRACE_SECONDS,
        )
        logging.getLogger("uvicorn.error").addFilter(_is_not_upgrade_warning)
        config.load()
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        return server


def _is_not_upgrade_warning(record: logging.LogRecord) -> bool:
    """Drop the two warnings that uvicorn logs before it serves a request that offers HTTP/2."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))


async def _shut_down_http(server: uvicorn.Server) -> None:
    closing = asyncio.create_task(server.shutdown())
    await asyncio.wait([closing], timeout=_GRACE_SECONDS)
    # The remaining connections have stalled. uvicorn would log a traceback for each, and
    # leave it open.
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await closing


def _bind_http(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        port_at_fault = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
        key = "router.http_port" if port_at_fault else "router.host"
        raise ConfigError(f"{key}: cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _bind_grpc(
    server: grpc.aio.Server, address: str, port: int, credentials: grpc.ServerCredentials | None
) -> int:
    target = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    try:
        if credentials:
            return server.add_secure_port(target, credentials)
        return server.add_insecure_port(target)
    except RuntimeError:
        problem = f"cannot listen on {target}: the port is in use or not allowed"
        raise ConfigError(f"router.grpc_port: {problem}") from None

"""The router's two servers, from binding their ports to closing them."""

from __future__ import annotations

import asyncio
import errno
import socket

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..core.errors import ConfigError
from ..core.messages import Peer
from ..core.settings import RouterSettings
from ..proto import router_pb2, router_pb2_grpc
from .grpc_front import GrpcFront
from .http_front import build_app
from .intake import MAX_REQUEST_BYTES
from .model import ServedModel
from .service import Service

__all__ = ["RouterServer", "ServedModel"]

_SERVICE_NAME = router_pb2.DESCRIPTOR.services_by_name["Router"].full_name
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
]
_GRACE_SECONDS = 1  # for the last errors to reach their clients
_KEEP_ALIVE_SECONDS = 120  # longer than clients keep an idle connection, so they close it first


class RouterServer:
    """Call the methods on one event loop, in any thread. No signal handler is installed."""

    def __init__(self, model: ServedModel, settings: RouterSettings, secret: str) -> None:
        self._settings = settings
        self._secret = secret
        self._service = Service(model, settings, self._publish_health)
        self._health = health.aio.HealthServicer()  # pyright: ignore[reportAttributeAccessIssue]
        self._servers: tuple[uvicorn.Server, grpc.aio.Server] | None = None

    async def start(self) -> tuple[int, int]:
        """Bind and serve, unhealthy until `attach`. Returns the HTTP port and the gRPC port."""
        host, wanted = self._settings.host, self._settings.grpc_port
        listener = _listen(host, self._settings.http_port)
        address, http_port = listener.getsockname()[:2]
        grpc_server = self._grpc_server()
        try:
            grpc_port = grpc_server.add_insecure_port(
                f"[{address}]:{wanted}" if ":" in address else f"{address}:{wanted}"
            )
        except RuntimeError:
            listener.close()
            problem = f"cannot listen on {host}:{wanted}: the port is in use or not allowed"
            raise ConfigError(f"router.grpc_port: {problem}") from None
        await self._publish_health()
        await grpc_server.start()
        http_server = self._http_server()
        await http_server.startup([listener])
        self._servers = http_server, grpc_server
        return http_port, grpc_port

    async def attach(self, peers: list[Peer]) -> None:
        """Connect to the workers. Raises ConnectionError, naming one that does not answer."""
        await self._service.dispatcher.attach(peers, self._secret)

    async def stop(self) -> None:
        """End the requests in flight with an error, and close. Safe to call at any time."""
        await self._service.dispatcher.stop()
        if self._servers:
            (http_server, grpc_server), self._servers = self._servers, None
            await asyncio.gather(_shut_down(http_server), grpc_server.stop(_GRACE_SECONDS))

    async def _publish_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        state = states.NOT_SERVING if self._service.dispatcher.problem else states.SERVING
        for name in ("", _SERVICE_NAME):
            await self._health.set(name, state)

    def _grpc_server(self) -> grpc.aio.Server:
        server = grpc.aio.server(options=_GRPC_OPTIONS)
        router_pb2_grpc.add_RouterServicer_to_server(GrpcFront(self._service), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        return server

    def _http_server(self) -> uvicorn.Server:
        """Set up as `Server.serve` would, which also takes signals and wakes ten times a second."""
        config = uvicorn.Config(
            build_app(self._service),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=3 * _GRACE_SECONDS,
        )
        config.load()
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        return server


async def _shut_down(server: uvicorn.Server) -> None:
    closing = asyncio.create_task(server.shutdown())
    await asyncio.wait([closing], timeout=_GRACE_SECONDS)
    # Those left have stalled. uvicorn would log a traceback for each and leave it open.
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await closing


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        port_at_fault = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
        key = "router.http_port" if port_at_fault else "router.host"
        raise ConfigError(f"{key}: cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener

"""Binds a router's public ports, alone or together with the other routers of its node."""

from __future__ import annotations

import contextlib
import errno
import socket
from collections.abc import Iterator

import grpc

from ..core.addresses import bracket_host
from ..core.errors import ConfigError


def bind_http(host: str, port: int, shared: bool) -> socket.socket:
    listener = _listen("router.http_port", host, port, shared)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def bind_grpc(
    server: grpc.aio.Server, address: str, port: int, credentials: grpc.ServerCredentials | None
) -> int:
    target = f"{bracket_host(address)}:{port}"
    try:
        if credentials:
            return server.add_secure_port(target, credentials)
        return server.add_insecure_port(target)
    except RuntimeError:
        problem = f"cannot listen on {target}: the port is in use or not allowed"
        raise ConfigError(f"router.grpc_port: {problem}") from None


def find_unused_ports(host: str, http_port: int, grpc_port: int) -> tuple[int, int]:
    """Check that nobody listens on two ports, and choose any that is 0.

    Binding a shared port proves nothing, since it would silently join another deployment's routers.
    """
    with (
        _listen("router.http_port", host, http_port, shared=False) as http_listener,
        _listen("router.grpc_port", host, grpc_port, shared=False) as grpc_listener,
    ):
        return http_listener.getsockname()[1], grpc_listener.getsockname()[1]


@contextlib.contextmanager
def reserve_ports(host: str, http_port: int, grpc_port: int) -> Iterator[None]:
    """Keep the kernel from giving ports to a process that asks for any free one, as Ray's do.

    A router can still listen on them. Raises ConfigError if it could not.
    """
    find_unused_ports(host, http_port, grpc_port)
    with contextlib.ExitStack() as placeholders:
        for port in filter(None, (http_port, grpc_port)):
            placeholder = placeholders.enter_context(socket.socket(_address_family(host)))
            placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            placeholder.bind((host, port))
        yield


def _address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _listen(key: str, host: str, port: int, shared: bool) -> socket.socket:
    try:
        return socket.create_server((host, port), family=_address_family(host), reuse_port=shared)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        port_at_fault = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
        key = key if port_at_fault else "router.host"
        raise ConfigError(f"{key}: cannot listen on {host}:{port}: {error}") from None

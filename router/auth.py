"""Who may call the router. Both guards wrap a whole server, so a new route is closed by default."""

from __future__ import annotations

import hmac
import ipaddress
import ssl
from collections.abc import Awaitable, Callable, Collection
from typing import Any

import grpc
from grpc_health.v1 import health
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..core.errors import ConfigError
from ..core.settings import RouterSettings
from .http.replies import error_body
from .rpc.admin import SERVICE_NAME as ADMIN_SERVICE

_NO_KEY = "wrong or missing API key: send it as `Authorization: Bearer KEY`"
_NO_TOKEN = "wrong or missing admin token: send it as `authorization: Bearer TOKEN`"


def check_security_settings(settings: RouterSettings) -> None:
    """Raises ConfigError. It reads no file, so it can run on any node."""
    for name in ("api_key", "admin_token"):
        if (secret := getattr(settings, name)) is not None:
            value = secret.get_secret_value()
            if not value or not all("!" <= character <= "~" for character in value):
                raise ConfigError(f"router.{name}: must be printable ASCII with no spaces")
    if settings.api_key and settings.api_key == settings.admin_token:
        raise ConfigError("router.admin_token: must differ from router.api_key")
    if bool(settings.tls_certificate) != bool(settings.tls_key):
        raise ConfigError("router.tls_certificate and router.tls_key: give both or neither")
    if not (settings.api_key or settings.allow_no_key or _is_loopback(settings.host)):
        raise ConfigError(
            f"router.host: {settings.host!r} is not a loopback address, so others could use the "
            "model; set router.api_key, or router.allow_no_key: true"
        )


def load_tls_credentials(settings: RouterSettings) -> grpc.ServerCredentials | None:
    """None without TLS. Raises ConfigError, where gRPC would only fail to bind."""
    certificate, key = settings.tls_certificate, settings.tls_key
    if not certificate or not key:
        return None

    def no_password() -> str:
        raise ConfigError(f"router.tls_key: {key} is encrypted")

    try:
        pair = key.read_bytes(), certificate.read_bytes()
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, no_password)
    except OSError as error:
        problem = "not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else error
        raise ConfigError(f"router.tls_certificate and router.tls_key: {problem}") from None
    return grpc.ssl_server_credentials([pair])


class HttpAuthMiddleware:
    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app, self._key, self._open_paths = app, key.encode(), open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        if scope["path"] in self._open_paths or _bears(given, self._key):
            return await self._app(scope, receive, send)
        headers = {"www-authenticate": "Bearer"}
        refusal = Response(error_body(401, _NO_KEY), 401, headers, "application/json")
        await refusal(scope, receive, send)


class GrpcAuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, key: str | None, admin_token: str) -> None:
        self._key, self._admin_token = key, admin_token

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: Any,
    ) -> Any:
        service = handler_call_details.method.removeprefix("/").partition("/")[0]
        is_admin = service == ADMIN_SERVICE
        secret = self._admin_token if is_admin else self._key
        metadata = handler_call_details.invocation_metadata or ()
        given = next((value for name, value in metadata if name == "authorization"), "")
        if not secret or service == health.SERVICE_NAME or _bears(given.encode(), secret.encode()):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: grpc.aio.ServicerContext) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, _NO_TOKEN if is_admin else _NO_KEY)

        # This kind of handler answers every kind of call, and reads no request first.
        return grpc.stream_stream_rpc_method_handler(refuse)


def _bears(authorization: bytes, secret: bytes) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), secret)


def _is_loopback(host: str) -> bool:
    """A name counts only if it is `localhost`: another may mean something else on another node."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

"""Authentication and TLS for the router.

The HTTP middleware and the gRPC interceptor each wrap a whole server, so a new route needs the API
key by default.
"""

from __future__ import annotations

import hmac
import ipaddress
import ssl
from collections.abc import Awaitable, Callable, Collection
from typing import Any

import grpc
from grpc_health.v1 import health
from starlette.types import ASGIApp, Receive, Scope, Send

from ..core.channels import has_bearer_secret
from ..core.errors import ConfigError
from ..core.settings import RouterSettings
from .http.errors import ApiError
from .monitoring.event_sockets import check_event_settings
from .producers import SERVICE_NAME as PRODUCER_SERVICE
from .rpc.admin import SERVICE_NAME as ADMIN_SERVICE

_BAD_API_KEY = "wrong or missing API key: send it as `Authorization: Bearer KEY` or `X-Api-Key`"
_BAD_ADMIN_TOKEN = "wrong or missing admin token: send it as `authorization: Bearer TOKEN`"
_BAD_PRODUCER_TOKEN = "wrong or missing producer token: it must be router.producer_token"
_NO_PRODUCERS = "this deployment takes no producers, since router.producer_token is not set"


def check_security_settings(settings: RouterSettings) -> None:
    """Raise ConfigError if the router's secrets, TLS or host are unsafe or inconsistent.

    This reads no file, so it can run on any node.
    """
    names_by_value: dict[str, str] = {}
    for name in ("api_key", "admin_token", "producer_token"):
        secret = getattr(settings, name)
        if secret is not None:
            value = secret.get_secret_value()
            if not value or not all("!" <= character <= "~" for character in value):
                raise ConfigError(f"router.{name}: must be printable ASCII with no spaces")
            if names_by_value.setdefault(value, name) != name:
                raise ConfigError(f"router.{name}: must differ from router.{names_by_value[value]}")
    if settings.check_producers and not settings.producer_token:
        raise ConfigError("router.check_producers: needs router.producer_token")
    if bool(settings.tls_certificate) != bool(settings.tls_key):
        raise ConfigError("router.tls_certificate and router.tls_key: give both or neither")
    if not (settings.api_key or settings.allow_no_key or _is_loopback(settings.host)):
        raise ConfigError(
            f"router.host: {settings.host!r} is not a loopback address, so others could use the "
            "model; set router.api_key, or router.allow_no_key: true"
        )
    check_event_settings(settings)


def load_tls_credentials(settings: RouterSettings) -> grpc.ServerCredentials | None:
    """Load the certificate and its key, or return None if TLS is off.

    A bad file raises ConfigError with the reason. gRPC itself would only fail to bind.
    """
    certificate = settings.tls_certificate
    key = settings.tls_key
    if not certificate or not key:
        return None

    def refuse_password() -> str:
        raise ConfigError(f"router.tls_key: {key} is encrypted")

    try:
        key_and_chain = (key.read_bytes(), certificate.read_bytes())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key, password=refuse_password)
    except OSError as error:
        problem = "not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else error
        raise ConfigError(f"router.tls_certificate and router.tls_key: {problem}") from None
    return grpc.ssl_server_credentials([key_and_chain])


class HttpAuthMiddleware:
    """ASGI middleware that requires the API key on every path except `open_paths`."""

    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app = app
        self._key = key.encode()
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._open_paths or self._has_key(dict(scope["headers"])):
            await self._app(scope, receive, send)
        else:
            await ApiError(401, _BAD_API_KEY).response(scope["path"])(scope, receive, send)

    def _has_key(self, headers: dict[bytes, bytes]) -> bool:
        """Whether the key is in OpenAI's header or in Anthropic's."""
        if has_bearer_secret(headers.get(b"authorization", b""), self._key):
            return True
        return hmac.compare_digest(headers.get(b"x-api-key", b""), self._key)


class GrpcAuthInterceptor(grpc.aio.ServerInterceptor):
    """Requires the API key, if set, for every service that has no token of its own.

    The admin and producer services each have one, and the health service needs nothing.
    """

    def __init__(self, key: str | None, admin_token: str, producer_token: str | None) -> None:
        self._key = key
        self._admin_token = admin_token
        self._producer_token = producer_token

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: Any,
    ) -> Any:
        service = handler_call_details.method.removeprefix("/").partition("/")[0]
        if service == ADMIN_SERVICE:
            secret = self._admin_token
            message = _BAD_ADMIN_TOKEN
        elif service == PRODUCER_SERVICE:
            secret = self._producer_token
            message = _BAD_PRODUCER_TOKEN if secret else _NO_PRODUCERS
        elif service == health.SERVICE_NAME or not self._key:
            return await continuation(handler_call_details)
        else:
            secret = self._key
            message = _BAD_API_KEY
        metadata = handler_call_details.invocation_metadata or ()
        authorization = next((value for name, value in metadata if name == "authorization"), "")
        if secret and has_bearer_secret(authorization.encode(), secret.encode()):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: grpc.aio.ServicerContext) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

        # A stream-stream handler can answer every kind of call, and reads no request first.
        return grpc.stream_stream_rpc_method_handler(refuse)


def _is_loopback(host: str) -> bool:
    """Of host names only `localhost` counts, since another may resolve differently on each node."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

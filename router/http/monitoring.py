"""The HTTP routes for monitoring: /status, /metrics and the status page's files."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from ..service import RouterService

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
}
# The policy makes the browser refuse outside assets, and any script that a request smuggled in.
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}
PAGE_PATHS = tuple(_PAGE_FILES)  # these files are static, so they need no API key


def monitoring_routes(service: RouterService) -> APIRouter:
    routes = APIRouter()

    @routes.get("/status")
    async def status() -> Response:
        return JSONResponse(await service.status())

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(await service.render_metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    for path, (name, media_type) in _PAGE_FILES.items():
        routes.add_api_route(path, _make_file_handler(name, media_type))
    return routes


def _make_file_handler(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def send_file() -> Response:
        content = (Path(__file__).parent / "page" / name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return send_file

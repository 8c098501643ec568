"""The HTTP routes for those who watch a deployment."""

from __future__ import annotations

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from .service import Service

PAGE_PATHS = ("/",)  # the same for everyone, so they need no key


def monitoring_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get("/status")
    async def status() -> Response:
        return JSONResponse(await service.status())

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(await service.metrics_page(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes

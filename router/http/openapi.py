"""The OpenAPI schema. Handlers read their own bodies, so FastAPI is told their types here."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from fastapi import FastAPI, Response

_REF_TEMPLATE = "#/components/schemas/{name}"


class TypedRoutes:
    """Adds POST routes to an application, and their bodies' types to its /openapi.json."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._body_types: dict[str, Sequence[type]] = {}  # by path
        self._describe_routes = app.openapi
        app.openapi = self._describe

    def add(
        self,
        path: str,
        name: str,
        body_types: Sequence[type],
        make_response: Callable[[], Response],
    ) -> None:
        """Add a route whose body has one of these types."""
        self._body_types[path] = body_types
        self._app.add_api_route(path, _as_endpoint(make_response), methods=["POST"], name=name)

    def _describe(self) -> dict[str, Any]:
        document = self._describe_routes()
        known_schemas = document.setdefault("components", {}).setdefault("schemas", {})
        for path, body_types in self._body_types.items():
            schemas, components = msgspec.json.schema_components(
                body_types, ref_template=_REF_TEMPLATE
            )
            known_schemas.update(components)
            schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
            content = {"application/json": {"schema": schema}}
            document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        return document


def _as_endpoint(make_response: Callable[[], Response]) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return make_response()

    return endpoint

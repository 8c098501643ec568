"""The FastAPI application, with the generating APIs, the tokenizer's routes and /health."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ..service import RouterService
from .errors import ApiError, UnknownModel
from .exchange import Exchange
from .generate import generate
from .messages.reply import MessagesWriter
from .messages.request import MessagesBody, parse_messages_request
from .monitoring import monitoring_routes
from .openapi import TypedRoutes
from .replies import CompletionWriter
from .requests import ChatBody, CompletionBody, parse_chat, parse_completion
from .responses.reply import ResponsesWriter
from .responses.request import ResponsesBody, parse_responses_request
from .tokenize import (
    DetokenizeBody,
    TokenizeChatBody,
    TokenizeTextBody,
    count_tokens,
    detokenize,
    tokenize,
)

# Each route has its path, its name, its body's type, its parser and the writer of its reply.
_GENERATING_ROUTES = [
    ("/v1/completions", "create_completion", CompletionBody, parse_completion, CompletionWriter),
    ("/v1/chat/completions", "create_chat_completion", ChatBody, parse_chat, CompletionWriter),
    ("/v1/responses", "create_response", ResponsesBody, parse_responses_request, ResponsesWriter),
    ("/v1/messages", "create_message", MessagesBody, parse_messages_request, MessagesWriter),
]
# These need no worker, so one function turns the request's body into the reply's.
_CONVERTING_ROUTES = [
    ("/v1/messages/count_tokens", "count_tokens", [MessagesBody], count_tokens),
    ("/tokenize", "tokenize", [TokenizeTextBody, TokenizeChatBody], tokenize),
    ("/detokenize", "detokenize", [DetokenizeBody], detokenize),
]


def build_app(service: RouterService) -> FastAPI:
    """Build the application. It does no authentication: `HttpAuthMiddleware` wraps it for that."""
    # FastAPI's documentation pages would load scripts from outside.
    app = FastAPI(title="kvspan", docs_url=None, redoc_url=None)
    _add_post_routes(app, service)
    app.include_router(monitoring_routes(service))
    model = service.model
    model_card = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvspan",
        "max_model_len": model.max_model_len,
    }

    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = [model_card | {"id": name} for name in model.names]
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        if name not in model.names:
            return ApiError.from_exception(UnknownModel(model.names)).response("/v1/models")
        return JSONResponse(model_card | {"id": name})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        tokenizer = service.tokenizer
        info = tokenizer.special_tokens_map | {"chat_template": tokenizer.template_source}
        return JSONResponse(info)

    @app.get("/health")
    async def health() -> Response:
        problem = service.dispatcher.problem
        if problem:
            return ApiError(503, problem).response("/health")
        return JSONResponse({"status": "ok"})

    app.exception_handler(HTTPException)(_handle_routing_error)
    return app


def _add_post_routes(app: FastAPI, service: RouterService) -> None:
    routes = TypedRoutes(app)
    for path, name, body_type, parse, make_writer in _GENERATING_ROUTES:
        handle = partial(generate, parse=parse, make_writer=make_writer)
        routes.add(path, name, [body_type], partial(Exchange, service, handle))
    for path, name, body_types, convert in _CONVERTING_ROUTES:
        handle = partial(_convert, convert=convert)
        routes.add(
            path, name, body_types, partial(Exchange, service, handle, counts_refusals=False)
        )


async def _handle_routing_error(request: Request, error: HTTPException) -> Response:
    """Report an unknown path or method in the API's error format."""
    message = f"{request.method} {request.url.path}: {error.detail}"
    response = ApiError(error.status_code, message).response(request.url.path)
    response.headers.update(error.headers or {})
    return response


async def _convert(
    exchange: Exchange, convert: Callable[[Exchange, bytes], Awaitable[dict[str, Any]]]
) -> None:
    body = await exchange.read_body()
    reply = await convert(exchange, body)
    # An image's address is short, but its tokens are many.
    await exchange.send_json(reply, max(len(body), reply.get("count", 0)))

"""The FastAPI application, with the OpenAI API, the tokenizer's routes and /health."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ...core.errors import RequestError
from ..intake.processor import InputProcessor
from ..intake.threads import MAX_INLINE_SIZE, in_thread_if_long
from ..service import RouterService
from .exchange import Exchange, error_response, refusal_response
from .fields import JsonFields, UnknownModel, parse_body
from .monitoring import monitoring_routes
from .replies import ResponseWriter
from .requests import parse_request
from .tokenize import detokenize, tokenize


def build_app(service: RouterService) -> FastAPI:
    """Build the application. It does no authentication: `HttpAuthMiddleware` wraps it for that."""
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from outside
    app.include_router(monitoring_routes(service))
    model = service.model
    model_card = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvspan",
        "max_model_len": model.max_model_len,
    }

    @app.post("/v1/completions")
    async def create_completion() -> Response:
        return Exchange(service, partial(_generate, is_chat=False))

    @app.post("/v1/chat/completions")
    async def create_chat_completion() -> Response:
        return Exchange(service, partial(_generate, is_chat=True))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        if name != model.name:
            return refusal_response(UnknownModel(model.name))
        return JSONResponse(model_card)

    @app.post("/tokenize")
    async def tokenize_route() -> Response:
        return Exchange(service, partial(_convert, convert=tokenize), counts_refusals=False)

    @app.post("/detokenize")
    async def detokenize_route() -> Response:
        return Exchange(service, partial(_convert, convert=detokenize), counts_refusals=False)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        tokenizer = service.tokenizer
        info = tokenizer.special_tokens_map | {"chat_template": tokenizer.template_source}
        return JSONResponse(info)

    @app.get("/health")
    async def health() -> Response:
        problem = service.dispatcher.problem
        return error_response(503, problem) if problem else JSONResponse({"status": "ok"})

    app.exception_handler(HTTPException)(_handle_routing_error)
    return app


async def _handle_routing_error(request: Request, error: HTTPException) -> Response:
    """Report an unknown path or method in OpenAI's error format."""
    message = f"{request.method} {request.url.path}: {error.detail}"
    response = error_response(error.status_code, message)
    response.headers.update(error.headers or {})
    return response


async def _convert(
    exchange: Exchange, convert: Callable[[InputProcessor, JsonFields], dict[str, Any]]
) -> None:
    service = exchange.service
    body = await exchange.read_body()

    def parse_and_convert() -> dict[str, Any]:
        fields = parse_body(body, service.model.name, takes_token_ids=convert is detokenize)
        return convert(service.processor, fields)

    await exchange.send_json(await in_thread_if_long(len(body), parse_and_convert), len(body))


async def _generate(exchange: Exchange, is_chat: bool) -> None:
    service = exchange.service
    body = await exchange.read_body()
    api_request = await in_thread_if_long(
        len(body), lambda: parse_request(body, service.model.name, is_chat)
    )
    try:
        processed = await service.processor.process(api_request.request)
    except RequestError as error:
        raise api_request.rename_error_field(error) from None
    with exchange.run(processed, api_request.stream) as generation:
        writer = ResponseWriter(api_request, generation, service.model.name, service.tokenizer)
        if not api_request.stream:
            deltas = await generation.wait_finished()
            await exchange.send_json(writer.build_response(deltas), writer.measure(deltas))
            return
        await exchange.start_events()
        async for deltas in generation.deltas():
            size = writer.measure(deltas)
            if size <= MAX_INLINE_SIZE:
                await exchange.send_chunk(writer.write_events(deltas))
            else:
                await exchange.send_pieces(writer.write_long_events(deltas), size)
        await exchange.send_chunk(writer.write_final_events(), is_last=True)

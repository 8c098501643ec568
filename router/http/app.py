"""The FastAPI application, with the OpenAI API, the tokenizer's routes and /health."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...core.errors import RequestError, Unavailable
from ..dispatch.generation import ActiveGeneration, Overloaded
from ..intake.processor import (
    MAX_REQUEST_BYTES,
    InputProcessor,
    ProcessedRequest,
    in_thread_if_long,
)
from ..service import RouterService
from .fields import JsonFields, UnknownModel, parse_body
from .monitoring import monitoring_routes
from .replies import DONE_EVENT, ResponseWriter, error_body, sse_event
from .requests import OpenAIRequest, parse_request
from .tokenize import detokenize, tokenize

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class _BodyTooLarge(RequestError):
    def __init__(self) -> None:
        super().__init__("body", f"must be at most {MAX_REQUEST_BYTES >> 20} MiB")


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
    async def create_completion(request: Request) -> Response:
        return await _handle_generation(service, request, is_chat=False)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await _handle_generation(service, request, is_chat=True)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        if name != model.name:
            return _refusal_response(UnknownModel(model.name))
        return JSONResponse(model_card)

    @app.post("/tokenize")
    async def tokenize_route(request: Request) -> Response:
        return await _handle_conversion(service, request, tokenize)

    @app.post("/detokenize")
    async def detokenize_route(request: Request) -> Response:
        return await _handle_conversion(service, request, detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        tokenizer = service.tokenizer
        info = tokenizer.special_tokens_map | {"chat_template": tokenizer.template_source}
        return JSONResponse(info)

    @app.get("/health")
    async def health() -> Response:
        problem = service.dispatcher.problem
        return _error_response(503, problem) if problem else JSONResponse({"status": "ok"})

    app.exception_handler(HTTPException)(_handle_routing_error)
    return app


def _error_response(status: int, message: str, param: str | None = None) -> Response:
    return Response(error_body(status, message, param), status, media_type="application/json")


def _refusal_response(error: RequestError) -> Response:
    status = {UnknownModel: 404, _BodyTooLarge: 413}.get(type(error), 400)
    return _error_response(status, str(error), error.field)


async def _handle_routing_error(request: Request, error: HTTPException) -> Response:
    """Report an unknown path or method in OpenAI's error format."""
    message = f"{request.method} {request.url.path}: {error.detail}"
    response = _error_response(error.status_code, message)
    response.headers.update(error.headers or {})
    return response


async def _handle_conversion(
    service: RouterService,
    request: Request,
    convert: Callable[[InputProcessor, JsonFields], bytes],
) -> Response:
    try:
        body = await _read_body(request)
        content = await in_thread_if_long(
            len(body), lambda: convert(service.processor, parse_body(body, service.model.name))
        )
    except RequestError as error:
        return _refusal_response(error)
    return Response(content, media_type="application/json")


async def _handle_generation(service: RouterService, request: Request, is_chat: bool) -> Response:
    try:
        body = await _read_body(request)
        api_request = await in_thread_if_long(
            len(body), lambda: parse_request(body, service.model.name, is_chat)
        )
        try:
            processed = await service.processor.process(api_request.request)
        except RequestError as error:
            raise api_request.rename_error_field(error) from None
    except RequestError as error:
        service.metrics.request_refused()
        return _refusal_response(error)
    except Unavailable as error:
        return _error_response(503, str(error))
    return _GenerationResponse(service, api_request, processed)


async def _read_body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise _BodyTooLarge
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise _BodyTooLarge
    except ClientDisconnect:
        raise RequestError("body", "the client hung up while sending it") from None
    return bytes(body)


class _GenerationResponse(Response):
    """A response that runs its request while it is sent, so no request outlives its connection."""

    def __init__(
        self, service: RouterService, api_request: OpenAIRequest, processed: ProcessedRequest
    ) -> None:
        super().__init__()
        self._service = service
        self._api_request = api_request
        self._processed = processed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        disconnect_watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            with service.dispatcher.run(self._processed) as generation:
                writer = ResponseWriter(
                    self._api_request, generation, service.model.name, service.tokenizer
                )
                if self._api_request.stream:
                    await _send_stream(generation, writer, send)
                    return
                deltas = await generation.wait_finished()
                body = await writer.write_response(deltas)
                response = Response(body, media_type="application/json")
        except Overloaded as error:
            response = _error_response(429, str(error))
            response.headers["retry-after"] = "1"
        except Unavailable as error:
            response = _error_response(503, str(error))
        finally:
            disconnect_watcher.cancel()
        await response(scope, receive, send)

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.dispatcher.abort(self._processed.id)


async def _send_stream(generation: ActiveGeneration, writer: ResponseWriter, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for deltas in generation.deltas():
            body = await writer.write_events(deltas)
            await send({"type": "http.response.body", "body": body, "more_body": True})
        final_events = writer.write_final_events()
    except Unavailable as error:
        final_events = sse_event(error_body(503, str(error))) + DONE_EVENT
    await send({"type": "http.response.body", "body": final_events})

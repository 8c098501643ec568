"""The OpenAI API and /health, on FastAPI."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...core.errors import RequestError
from ..dispatch.generation import ActiveGeneration, Overloaded, Unavailable
from ..intake.processor import (
    MAX_REQUEST_BYTES,
    InputProcessor,
    ProcessedRequest,
    in_thread_if_long,
)
from ..service import RouterService
from .fields import Fields, UnknownModel, read_body
from .monitoring import monitoring_routes
from .replies import DONE, Replies, error_body, event
from .requests import Call, read_call
from .tokenize import detokenize, tokenize

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class _TooLarge(RequestError):
    pass


def build_app(service: RouterService) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from outside
    app.include_router(monitoring_routes(service))
    model = service.model
    card = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvspan",
        "max_model_len": model.max_model_len,
    }

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _admit(service, request, chat=False)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _admit(service, request, chat=True)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        known = name == model.name
        return JSONResponse(card) if known else _refusal(UnknownModel(model.name))

    @app.post("/tokenize")
    async def to_tokens(request: Request) -> Response:
        return await _convert(service, request, tokenize)

    @app.post("/detokenize")
    async def to_text(request: Request) -> Response:
        return await _convert(service, request, detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        tokenizer = service.tokenizer
        return JSONResponse(
            tokenizer.special_tokens_map | {"chat_template": tokenizer.template_source}
        )

    @app.get("/health")
    async def health() -> Response:
        problem = service.dispatcher.problem
        return _error(503, problem) if problem else JSONResponse({"status": "ok"})

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        reply = _error(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
        reply.headers.update(error.headers or {})
        return reply

    return app


def _error(status: int, message: str, param: str | None = None) -> Response:
    return Response(error_body(status, message, param), status, media_type="application/json")


def _refusal(error: RequestError) -> Response:
    status = {UnknownModel: 404, _TooLarge: 413}.get(type(error), 400)
    return _error(status, str(error), error.field)


async def _convert(
    service: RouterService, request: Request, convert: Callable[[InputProcessor, Fields], bytes]
) -> Response:
    try:
        body = await _read_body(request)
        reply = await in_thread_if_long(
            len(body), lambda: convert(service.processor, read_body(body, service.model.name))
        )
    except RequestError as error:
        return _refusal(error)
    return Response(reply, media_type="application/json")


async def _admit(service: RouterService, request: Request, chat: bool) -> Response:
    try:
        body = await _read_body(request)
        call = await in_thread_if_long(len(body), lambda: read_call(body, service.model.name, chat))
        try:
            return _Answer(service, call, await service.processor.process(call.request))
        except RequestError as error:
            raise call.respell(error) from None
    except RequestError as error:
        service.metrics.request_refused()
        return _refusal(error)
    except Unavailable as error:
        return _error(503, str(error))


async def _read_body(request: Request) -> bytes:
    body, too_large = (
        bytearray(),
        _TooLarge("body", f"must be at most {MAX_REQUEST_BYTES >> 20} MiB"),
    )
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large
    except ClientDisconnect:
        raise RequestError("body", "the client hung up while sending it") from None
    return bytes(body)


class _Answer(Response):
    """Runs its job while it is being sent, so that no job can outlive its connection."""

    def __init__(self, service: RouterService, call: Call, job: ProcessedRequest) -> None:
        super().__init__()
        self._service, self._call, self._job = service, call, job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        watcher = asyncio.create_task(self._abort_on_hang_up(receive))
        try:
            with service.dispatcher.run(self._job) as generation:
                replies = Replies(self._call, generation, service.model.name, service.tokenizer)
                if self._call.stream:
                    return await _stream(generation, replies, send)
                body = await replies.whole(await generation.wait_finished())
                response = Response(body, media_type="application/json")
        except Overloaded as error:
            response = _error(429, str(error))
            response.headers["retry-after"] = "1"
        except Unavailable as error:
            response = _error(503, str(error))
        finally:
            watcher.cancel()
        await response(scope, receive, send)

    async def _abort_on_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.dispatcher.abort(self._job.id)


async def _stream(generation: ActiveGeneration, replies: Replies, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for deltas in generation.deltas():
            body = await replies.events(deltas)
            await send({"type": "http.response.body", "body": body, "more_body": True})
        ending = replies.last_events()
    except Unavailable as error:
        ending = event(error_body(503, str(error))) + DONE
    await send({"type": "http.response.body", "body": ending})

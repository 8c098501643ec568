"""The service kvspan.v1.Router."""

from __future__ import annotations

import uuid

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from ..core.errors import RequestError
from ..proto import router_pb2 as pb
from ..proto.router_pb2_grpc import RouterServicer
from .generation import Choice, Delta, Unavailable
from .intake import Chat, Prompt, Request
from .options import Options
from .service import Service

_MAX_ID_LENGTH = 256
# gRPC replaces a status whose text outgrows the metadata limit of 8 KiB, once escaped.
_MAX_DETAILS_LENGTH = 500


class GrpcFront(RouterServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> None:
        # When the client hangs up, gRPC cancels this task, which leaves the `with` block.
        try:
            job = await self._service.intake.admit(_read_request(request))
            with self._service.dispatcher.run(job) as generation:
                async for deltas in generation.deltas():
                    for delta in deltas:
                        await context.write(self._reply(job.id, delta))
        except RequestError as error:
            self._service.metrics.request_refused()
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:_MAX_DETAILS_LENGTH])
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error)[:_MAX_DETAILS_LENGTH])

    async def Abort(self, request: pb.AbortRequest, context: object) -> pb.AbortReply:
        return pb.AbortReply(found=self._service.dispatcher.abort(request.request_id))

    async def Status(self, request: pb.StatusRequest, context: object) -> pb.StatusReply:
        return ParseDict(await self._service.status(), pb.StatusReply(), ignore_unknown_fields=True)

    def _reply(self, request_id: str, delta: Delta) -> pb.GenerateReply:
        choice = delta.choice
        reply = pb.GenerateReply(
            request_id=request_id,
            choice=choice.index,
            text=delta.text,
            token_ids=[token.token for token in delta.tokens],
        )
        if choice.question.sampling.logprobs is not None:
            for token in delta.tokens:
                entry = self._logprob(token.token, token.logprob)
                entry.top.extend(self._logprob(*pair) for pair in token.top or ())
                reply.logprobs.append(entry)
        if delta.finish:
            reply.finish_reason = delta.finish
            reply.usage.prompt_tokens = len(choice.question.prompt)
            reply.usage.completion_tokens = len(choice.token_ids)
            reply.trace.CopyFrom(_trace(choice))
        return reply

    def _logprob(self, token: int, logprob: float | None) -> pb.Logprob:
        data = self._service.tokenizer.token_bytes(token)
        return pb.Logprob(token_id=token, logprob=logprob, token_bytes=data)


def _read_request(request: pb.GenerateRequest) -> Request:
    _refuse_unknown_fields("request", request)
    _refuse_unknown_fields("sampling", request.sampling)
    if len(request.request_id) > _MAX_ID_LENGTH:
        raise RequestError("request_id", f"must have at most {_MAX_ID_LENGTH} characters")
    given = {field.name: value for field, value in request.sampling.ListFields()}
    given["stop"] = tuple(request.sampling.stop)
    given["stop_token_ids"] = tuple(request.sampling.stop_token_ids)
    request_id = request.request_id or uuid.uuid4().hex
    return Request(request_id, [_read_prompt(request)], Options(**given), request.ByteSize())


def _read_prompt(request: pb.GenerateRequest) -> Prompt:
    match request.WhichOneof("prompt"):
        case "text":
            return request.text
        case "token_ids":
            return list(request.token_ids.ids)
        case "chat":
            _refuse_unknown_fields("chat", request.chat)
            return Chat([_read_message(message) for message in request.chat.messages])
    raise RequestError("prompt", "is required: set text, token_ids or chat")


def _read_message(message: pb.ChatMessage) -> dict[str, str]:
    _refuse_unknown_fields("messages", message)
    name = {"name": message.name} if message.name else {}
    return {"role": message.role, "content": message.content} | name


def _refuse_unknown_fields(name: str, message: Message) -> None:
    """They come from a newer client, which would take silence for support."""
    if unknown := UnknownFieldSet(message):
        raise RequestError(name, f"field number {unknown[0].field_number} is not supported")


def _trace(choice: Choice) -> pb.Trace:
    route, trace = choice.route, choice.trace
    if trace is None:  # aborted before its first token
        return pb.Trace(decode_worker=route.decode.name)
    return pb.Trace(
        prefill_worker=route.prefill.name if route.prefill and trace.transport else None,
        decode_worker=route.decode.name,
        transport=trace.transport,
        group_bytes=trace.group_bytes,
        queue_seconds=trace.queue_seconds,
        prefill_seconds=trace.prefill_seconds,
        transfer_seconds=trace.transfer_seconds,
        decode_seconds=choice.decode_seconds,
    )

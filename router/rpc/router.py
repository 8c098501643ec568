"""The service kvspan.v1.Router."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import grpc
from google.protobuf.json_format import ParseDict

from ...core.channels import ACCEPTED_METADATA
from ...core.errors import RequestError
from ...core.options import RequestOptions
from ...proto import router_pb2 as pb
from ...proto.router_pb2_grpc import RouterServicer
from ..dispatch.activity import trace_fields
from ..dispatch.generation import ChoiceDelta
from ..intake.processor import GenerationRequest, InputPrompt, ProcessedRequest
from ..intake.resume import ReceivedChoice, resume_request
from ..intake.threads import in_thread_if_long
from ..service import RouterService
from ..text.conversation import Conversation
from ..text.images import ChatImages
from .common import (
    abort_on_error,
    measure_reply,
    process_request,
    read_request_id,
    read_structured_output,
    refuse_unknown_fields,
    run_request,
)


class RouterRpc(RouterServicer):
    """Implements kvspan.v1.Router, which proto/router.proto defines."""

    def __init__(self, service: RouterService) -> None:
        self._service = service

    async def Generate(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> None:
        resume = partial(self._resume, request.resume) if request.HasField("resume") else None
        async with (
            abort_on_error(self._service, context),
            run_request(
                self._service, request, _read_request, keeps_tokens=False, resume=resume
            ) as generation,
        ):
            await context.send_initial_metadata((ACCEPTED_METADATA,))
            async for deltas in generation.deltas():
                for delta in deltas:
                    size = measure_reply(delta, len(delta.tokens), with_prompt=delta.is_first)
                    build = partial(self._build_reply, generation.request.id, delta)
                    await context.write(await in_thread_if_long(size, build))

    async def Abort(self, request: pb.AbortRequest, context: object) -> pb.AbortReply:
        return pb.AbortReply(found=await self._service.abort(request.request_id))

    async def Place(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> pb.PlaceReply:
        async with abort_on_error(self._service, context), self._service.memory.lease() as lease:
            processed = await process_request(self._service, lease, request, _read_request)
            prompt = processed.prompts[0]
            route = self._service.dispatcher.preview(
                prompt.token_ids,
                processed.cache_salt,
                prompt.sampling.prompt_logprobs,
                prompt.images,
            )
        source = route.hints.source
        return pb.PlaceReply(
            prefill_worker=route.prefill.name if route.prefill else None,
            decode_worker=route.decode.name,
            source_worker=source.peer.name if source else None,
            prompt_tokens=len(prompt.token_ids),
            cached_tokens=route.cached_tokens,
            reason=route.reason,
        )

    async def Status(self, request: pb.StatusRequest, context: object) -> pb.StatusReply:
        return ParseDict(await self._service.status(), pb.StatusReply(), ignore_unknown_fields=True)

    def _resume(self, resume: pb.Resume, request: ProcessedRequest) -> ProcessedRequest:
        refuse_unknown_fields("resume", resume)
        received = []
        for choice in resume.choices:
            refuse_unknown_fields("resume.choices", choice)
            received.append(ReceivedChoice(list(choice.token_ids), choice.finished))
        service = self._service
        return resume_request(
            request, resume.key, received, service.tokenizer, service.model.vocab_size
        )

    def _build_reply(self, request_id: str, delta: ChoiceDelta) -> pb.GenerateReply:
        choice = delta.choice
        prompt = choice.prompt.token_ids
        reply = pb.GenerateReply(
            request_id=request_id,
            choice=choice.index,
            text=delta.text,
            token_ids=[token.token for token in delta.tokens],
        )
        if choice.prompt.sampling.logprobs is not None:
            for token in delta.tokens:
                reply.logprobs.append(self._build_logprob(token.token, token.logprob, token.top))
        if delta.is_first:
            reply.resume_key = choice.generation.resume_key
        if delta.is_first and choice.prompt_logprobs:
            for token_id, entry in zip(prompt[1:], choice.prompt_logprobs, strict=True):
                reply.prompt_logprobs.append(
                    self._build_logprob(token_id, entry.logprob, entry.top)
                )
        if delta.finish_reason:
            reply.finish_reason = delta.finish_reason
            reply.usage.prompt_tokens = len(prompt)
            reply.usage.completion_tokens = len(choice.token_ids)
            reply.usage.cached_tokens = choice.cached_tokens
            reply.trace.CopyFrom(pb.Trace(**trace_fields(choice)))
        return reply

    def _build_logprob(
        self, token: int, logprob: float | None, top: Sequence[tuple[int, float]] | None = None
    ) -> pb.Logprob:
        return pb.Logprob(
            token_id=token,
            logprob=logprob,
            token_bytes=self._service.tokenizer.token_bytes(token),
            top=[self._build_logprob(*pair) for pair in top or ()],
        )


def _read_request(request: pb.GenerateRequest) -> GenerationRequest:
    sampling = request.sampling
    refuse_unknown_fields("request", request)
    refuse_unknown_fields("sampling", sampling)
    values = {
        field.name: value
        for field, value in sampling.ListFields()
        if hasattr(RequestOptions, field.name)
    }
    values["stop"] = tuple(sampling.stop)
    values["stop_token_ids"] = tuple(sampling.stop_token_ids)
    values["logit_bias"] = tuple(sorted(sampling.logit_bias.items()))
    options = RequestOptions(
        **values, cache_salt=request.cache_salt, structured_output=read_structured_output(sampling)
    )
    prompt = _read_prompt(request)
    return GenerationRequest(read_request_id(request.request_id), [prompt], options)


def _read_prompt(request: pb.GenerateRequest) -> InputPrompt:
    match request.WhichOneof("prompt"):
        case "text":
            return request.text
        case "token_ids":
            return list(request.token_ids.ids)
        case "chat":
            refuse_unknown_fields("chat", request.chat)
            images = ChatImages()
            messages = [
                _read_message(f"messages[{index}]", message, images)
                for index, message in enumerate(request.chat.messages)
            ]
            return Conversation(messages, images=images)
    raise RequestError("prompt", "is required: set text, token_ids or chat")


def _read_message(path: str, message: pb.ChatMessage, images: ChatImages) -> dict[str, str]:
    refuse_unknown_fields("messages", message)
    fields = {"role": message.role, "content": message.content}
    if message.name:
        fields["name"] = message.name
    if message.parts:
        if message.content or message.role != "user":
            raise RequestError(f"{path}.parts", "belong only in a user's message without content")
        fields["content"] = images.join(
            _read_part(f"{path}.parts[{index}]", part, images)
            for index, part in enumerate(message.parts)
        )
    return fields


def _read_part(path: str, part: pb.ChatPart, images: ChatImages) -> str:
    refuse_unknown_fields(path, part)
    kind = part.WhichOneof("part")
    if kind is None:
        raise RequestError(path, "is empty: set text, image or image_url")
    return part.text if kind == "text" else images.add(path, getattr(part, kind))

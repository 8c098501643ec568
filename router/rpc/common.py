"""Request parsing and error handling that both client services share."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from ...core.channels import FINAL_METADATA
from ...core.errors import RequestError, Unavailable
from ...core.options import MAX_STRUCTURED_OUTPUT_LENGTH, StructuredOutput
from ..dispatch.generation import ActiveGeneration, ChoiceDelta, Overloaded
from ..intake.processor import GenerationRequest, ProcessedRequest
from ..intake.threads import in_thread_if_long
from ..memory import Lease
from ..service import RouterService

_MAX_ID_LENGTH = 256
# gRPC replaces a status whose text outgrows the metadata limit of 8 KiB, once escaped.
_MAX_DETAILS_LENGTH = 500


@contextlib.asynccontextmanager
async def abort_on_error(
    service: RouterService, context: grpc.aio.ServicerContext
) -> AsyncIterator[None]:
    """End the call with the matching gRPC status if the block raises a router error."""
    try:
        yield
    except (RequestError, Unavailable) as error:
        code = grpc.StatusCode.UNAVAILABLE
        if isinstance(error, RequestError):
            service.metrics.request_refused()
            code = grpc.StatusCode.INVALID_ARGUMENT
        elif isinstance(error, Overloaded):
            code = grpc.StatusCode.RESOURCE_EXHAUSTED
        await context.abort(code, str(error)[:_MAX_DETAILS_LENGTH], (FINAL_METADATA,))


async def process_request(
    service: RouterService, lease: Lease, message: Message, read: Callable[[Any], GenerationRequest]
) -> ProcessedRequest:
    """Convert a request's message with `read`, and validate and tokenise the result."""
    num_bytes = message.ByteSize()
    lease.reserve_body(num_bytes)
    request = await in_thread_if_long(num_bytes, lambda: read(message))
    return await service.processor.process(
        replace(request, num_bytes=num_bytes), lease.reserve_more
    )


@contextlib.asynccontextmanager
async def run_request(
    service: RouterService,
    message: Message,
    read: Callable[[Any], GenerationRequest],
    keeps_tokens: bool,
    resume: Callable[[ProcessedRequest], ProcessedRequest] | None = None,
) -> AsyncIterator[ActiveGeneration]:
    """Run a request for the length of the block. If the client hangs up, gRPC cancels the block."""
    async with service.memory.lease() as lease:
        processed = await process_request(service, lease, message, read)
        if resume:
            processed = await in_thread_if_long(processed.num_bytes, partial(resume, processed))
        lease.reserve_request(processed, keeps_tokens)
        with service.dispatcher.run(processed) as generation:
            lease.watch(generation, keeps_tokens)
            lease.end_if_unread()
            yield generation


def measure_reply(delta: ChoiceDelta, num_tokens: int, with_prompt: bool) -> int:
    """Count the tokens and alternatives in a reply, for `in_thread_if_long`."""
    choice = delta.choice
    if with_prompt and choice.prompt_logprobs:
        num_tokens += len(choice.prompt_logprobs)
    return num_tokens * (1 + (choice.prompt.sampling.logprobs or 0))


def read_request_id(request_id: str) -> str:
    """Check a client's request id, or make one up if it is empty."""
    if len(request_id) > _MAX_ID_LENGTH:
        raise RequestError("request_id", f"must have at most {_MAX_ID_LENGTH} characters")
    return request_id or uuid.uuid4().hex


def read_structured_output(sampling: Any) -> StructuredOutput | None:
    """Read the oneof `constraint` of either service's sampling message."""
    field = sampling.WhichOneof("constraint")
    match field:
        case "json_schema" | "regex" | "grammar" | "structural_tag":
            return StructuredOutput(field, getattr(sampling, field), field)
        case "choice":
            refuse_unknown_fields(field, sampling.choice)
            # The message's one repeated field has a different name in each service.
            texts = [text for _, values in sampling.choice.ListFields() for text in values]
            if sum(map(len, texts)) > MAX_STRUCTURED_OUTPUT_LENGTH:
                problem = f"must have at most {MAX_STRUCTURED_OUTPUT_LENGTH} characters"
                raise RequestError(field, problem)
            return StructuredOutput("choice", json.dumps(texts), field)
        case "json_object" if sampling.json_object:
            return StructuredOutput("json_schema", '{"type": "object"}', field)
    return None


def refuse_unknown_fields(name: str, message: Message) -> None:
    """Refuse the fields of a newer client, which would otherwise assume that they were applied."""
    unknown = UnknownFieldSet(message)
    if unknown:
        raise RequestError(name, f"field number {unknown[0].field_number} is not supported")

"""Parsing a request to /v1/completions or /v1/chat/completions."""

from __future__ import annotations

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ...core.errors import RequestError
from ...core.options import RequestOptions, StructuredOutput
from ..intake.processor import GenerationRequest, InputPrompt
from .chat import parse_conversation
from .fields import JsonFields, convert_strictly, parse_body
from .json_input import JsonParser, serialize_schema

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_ANY_OBJECT = {"type": "object"}
# The options that a request may give under their own name and with their own type.
_OPTION_TYPES = {
    field.name: field.type
    for field in msgspec.structs.fields(RequestOptions)
    if field.name not in ("logit_bias", "prompt_logprobs", "structured_output")
}


@dataclass(frozen=True)
class OpenAIRequest:
    """A request to the OpenAI API: what to generate, and the form that the response must take."""

    request: GenerationRequest
    is_chat: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    return_trace: bool
    echo: bool
    echo_only: bool  # max_tokens is 0. A worker still samples one token, which is not reported
    client_keys: Mapping[str, str]  # by option, where the client gave it under another name

    def rename_error_field(self, error: RequestError) -> RequestError:
        """Return the same error, but naming the key that the client used for the option."""
        problem = str(error).removeprefix(f"{error.field}: ")
        return RequestError(self.client_keys.get(error.field, error.field), problem)


def parse_request(body: bytes, model_name: str, is_chat: bool) -> OpenAIRequest:
    """Parse a body and check its keys and types. `InputProcessor` checks the values later."""
    fields = parse_body(body, model_name, takes_token_ids=not is_chat)
    prompts = _parse_prompts(fields, is_chat)
    options, client_keys = _parse_options(fields, is_chat)
    echo = not is_chat and fields.take("echo", bool, default=False)
    options["prompt_logprobs"] = echo and options["logprobs"] is not None
    echo_only = echo and options.get("max_tokens") == 0
    if echo_only:
        options["max_tokens"] = 1
    id_prefix = "chatcmpl" if is_chat else "cmpl"
    request = GenerationRequest(
        id=f"{id_prefix}-{uuid.uuid4().hex}",
        prompts=prompts,
        options=RequestOptions(**options),
        num_bytes=len(body),
        default_max_tokens=None if is_chat else _COMPLETION_MAX_TOKENS,
        add_special_tokens=fields.take("add_special_tokens", bool),
    )
    stream_options = JsonFields(fields.take("stream_options", default={}), "stream_options")
    api_request = OpenAIRequest(
        request=request,
        is_chat=is_chat,
        stream=fields.take("stream", bool, default=False),
        include_usage=stream_options.take("include_usage", bool, default=False),
        continuous_usage=stream_options.take("continuous_usage_stats", bool, default=False),
        return_token_ids=fields.take("return_token_ids", bool, default=False),
        return_trace=fields.take("return_trace", bool, default=False),
        echo=echo,
        echo_only=echo_only,
        client_keys=client_keys,
    )
    for key in ("user", "safety_identifier", "prompt_cache_key"):  # accepted, but not used
        fields.take(key, str)
    stream_options.refuse_unused()
    fields.refuse_unused()
    return api_request


def _parse_prompts(fields: JsonFields, is_chat: bool) -> list[InputPrompt]:
    if is_chat:
        return [parse_conversation(fields)]
    value = fields.require("prompt")
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        return convert_strictly("prompt", value, list[str | list[int]])
    return [convert_strictly("prompt", value, str | list[int])]


def _parse_options(fields: JsonFields, is_chat: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the arguments of `RequestOptions`, and `OpenAIRequest.client_keys`."""
    stop = fields.take("stop", str | tuple[str, ...]) or ()
    options: dict[str, Any] = {
        "stop": (stop,) if isinstance(stop, str) else stop,
        "logprobs": _parse_chat_logprobs(fields) if is_chat else _parse_completion_logprobs(fields),
        "logit_bias": _parse_logit_bias(fields),
        "structured_output": _parse_structured_output(fields),
    }
    for name, option_type in _OPTION_TYPES.items():
        value = fields.take(name, option_type)
        if value is not None:
            options[name] = value
    client_keys = {"logprobs": "top_logprobs"} if is_chat else {}
    max_tokens = fields.take("max_completion_tokens", int)
    if max_tokens is not None:
        if options.setdefault("max_tokens", max_tokens) != max_tokens:
            raise RequestError("max_completion_tokens", "differs from max_tokens; give one of them")
        client_keys["max_tokens"] = "max_completion_tokens"
    return options, client_keys


def _parse_chat_logprobs(fields: JsonFields) -> int | None:
    enabled = fields.take("logprobs", bool)
    num_top = fields.take("top_logprobs", int, default=0)
    if num_top and not enabled:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    return num_top if enabled else None


def _parse_completion_logprobs(fields: JsonFields) -> int | None:
    num_top = fields.take("logprobs", default=False)
    return None if num_top is False else convert_strictly("logprobs", num_top, int)


def _parse_logit_bias(fields: JsonFields) -> tuple[tuple[int, float], ...]:
    biases = fields.take("logit_bias", dict[str, float], default={})
    if not all(re.fullmatch(r"-?[0-9]{1,18}", key) for key in biases):
        raise RequestError("logit_bias", "its keys must be token ids")
    return tuple((int(key), bias) for key, bias in biases.items())


def _parse_structured_output(fields: JsonFields) -> StructuredOutput | None:
    """Return the request's one structured output, from OpenAI's key or from vLLM's."""
    outputs = _parse_response_format(fields) + _parse_vllm_structured_outputs(fields)
    if len(outputs) > 1:
        raise RequestError(outputs[1].field, f"cannot be combined with {outputs[0].field}")
    return outputs[0] if outputs else None


def _parse_response_format(request: JsonFields) -> list[StructuredOutput]:
    value = request.take("response_format", dict)
    if not value:
        return []
    fields = JsonFields(value, "response_format")
    schema = None
    strict = True
    match fields.require("type", Literal["text", "json_object", "json_schema"]):
        case "json_object":
            schema = _ANY_OBJECT
        case "json_schema":
            json_schema = fields.require_object("json_schema")
            schema = json_schema.require("schema", dict)
            strict = json_schema.take("strict", bool, default=True)
            json_schema.ignore("name", "description")
            json_schema.refuse_unused()
    fields.refuse_unused()
    if schema is None:
        return []
    return [_output_from_json("json_schema", "response_format", schema, lenient=not strict)]


def _parse_vllm_structured_outputs(request: JsonFields) -> list[StructuredOutput]:
    fields = JsonFields(request.take("structured_outputs", default={}), "structured_outputs")
    outputs = []
    schema = fields.take("json", dict | str)
    if schema is not None:
        if isinstance(schema, str):
            schema = JsonParser().parse(fields.path("json"), schema)
        outputs.append(_output_from_json("json_schema", fields.path("json"), schema))
    if fields.take("json_object", bool):
        outputs.append(_output_from_json("json_schema", fields.path("json_object"), _ANY_OBJECT))
    choices = fields.take("choice", list[str])
    if choices is not None:
        outputs.append(_output_from_json("choice", fields.path("choice"), choices))
    for kind in ("regex", "grammar"):
        text = fields.take(kind, str)
        if text is not None:
            outputs.append(StructuredOutput(kind=kind, text=text, field=fields.path(kind)))
    fields.refuse_unused()
    return outputs


def _output_from_json(
    kind: Literal["json_schema", "choice"], field: str, value: Any, lenient: bool = False
) -> StructuredOutput:
    text = serialize_schema(field, value)
    return StructuredOutput(kind=kind, text=text, field=field, lenient=lenient)

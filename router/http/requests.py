"""Reading a request to /v1/completions or /v1/chat/completions."""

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
from .chat import read_chat
from .fields import Fields, convert, read_body, read_json, write_json

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_ANY_OBJECT = {"type": "object"}
_OPTION_TYPES = {
    field.name: field.type
    for field in msgspec.structs.fields(RequestOptions)
    if field.name not in ("logit_bias", "prompt_logprobs", "shape")
}


@dataclass(frozen=True)
class Call:
    """A request, and the form in which its client wants the reply."""

    request: GenerationRequest
    chat: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    return_trace: bool
    echo: bool
    only_echo: bool  # max_tokens is 0. A worker still draws one token, which is not reported
    spellings: Mapping[str, str]  # the client's key for an option, where it has another name

    def respell(self, error: RequestError) -> RequestError:
        problem = str(error).removeprefix(f"{error.field}: ")
        return RequestError(self.spellings.get(error.field, error.field), problem)


def read_call(body: bytes, model: str, chat: bool) -> Call:
    fields = read_body(body, model)
    prompts = [read_chat(fields)] if chat else _prompts(fields.require("prompt"))
    values, spellings = _options(fields, chat)
    echo = not chat and fields.take("echo", bool, False)
    values["prompt_logprobs"] = echo and values["logprobs"] is not None
    if only_echo := echo and values.get("max_tokens") == 0:
        values["max_tokens"] = 1
    request = GenerationRequest(
        id=f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        prompts=list(prompts),
        options=RequestOptions(**values),
        num_bytes=len(body),
        default_max_tokens=None if chat else _COMPLETION_MAX_TOKENS,
        add_special_tokens=fields.take("add_special_tokens", bool),
    )
    stream_options = Fields(fields.take("stream_options", default={}), "stream_options")
    call = Call(
        request,
        chat,
        stream=fields.take("stream", bool, False),
        include_usage=stream_options.take("include_usage", bool, False),
        continuous_usage=stream_options.take("continuous_usage_stats", bool, False),
        return_token_ids=fields.take("return_token_ids", bool, False),
        return_trace=fields.take("return_trace", bool, False),
        echo=echo,
        only_echo=only_echo,
        spellings=spellings,
    )
    for label in ("user", "safety_identifier", "prompt_cache_key"):
        fields.take(label, str)
    stream_options.refuse_the_rest()
    fields.refuse_the_rest()
    return call


def _options(fields: Fields, chat: bool) -> tuple[dict[str, Any], dict[str, str]]:
    stop = fields.take("stop", str | tuple[str, ...]) or ()
    values: dict[str, Any] = {
        "stop": (stop,) if isinstance(stop, str) else stop,
        "logprobs": _chat_logprobs(fields) if chat else _completion_logprobs(fields),
        "logit_bias": _biases(fields.take("logit_bias", dict[str, float], {})),
    }
    shapes = [shape for shape in (_response_format(fields), *_structured_outputs(fields)) if shape]
    if len(shapes) > 1:
        raise RequestError(shapes[1].field, f"cannot be combined with {shapes[0].field}")
    values["shape"] = shapes[0] if shapes else None
    for name, kind in _OPTION_TYPES.items():
        if (value := fields.take(name, kind)) is not None:
            values[name] = value
    spellings = {"logprobs": "top_logprobs"} if chat else {}
    if (limit := fields.take("max_completion_tokens", int)) is not None:
        if values.setdefault("max_tokens", limit) != limit:
            raise RequestError("max_completion_tokens", "differs from max_tokens; give one of them")
        spellings["max_tokens"] = "max_completion_tokens"
    return values, spellings


def _biases(biases: dict[str, float]) -> tuple[tuple[int, float], ...]:
    if not all(re.fullmatch(r"-?[0-9]{1,18}", key) for key in biases):
        raise RequestError("logit_bias", "its keys must be token ids")
    return tuple((int(key), bias) for key, bias in biases.items())


def _response_format(request: Fields) -> StructuredOutput | None:
    if not (value := request.take("response_format", dict)):
        return None
    fields, schema, strict = Fields(value, "response_format"), None, True
    match fields.require("type", Literal["text", "json_object", "json_schema"]):
        case "json_object":
            schema = _ANY_OBJECT
        case "json_schema":
            inner = fields.child("json_schema")
            schema, strict = inner.require("schema", dict), inner.take("strict", bool, True)
            inner.ignore("name", "description")
            inner.refuse_the_rest()
    fields.refuse_the_rest()
    return None if schema is None else _shape("json_schema", "response_format", schema, not strict)


def _structured_outputs(request: Fields) -> list[StructuredOutput]:
    """vLLM's extension."""
    fields = Fields(request.take("structured_outputs", default={}), "structured_outputs")
    shapes = []
    if (schema := fields.take("json", dict | str)) is not None:
        schema = read_json(fields.path("json"), schema) if isinstance(schema, str) else schema
        shapes.append(_shape("json_schema", fields.path("json"), schema))
    if fields.take("json_object", bool):
        shapes.append(_shape("json_schema", fields.path("json_object"), _ANY_OBJECT))
    if (choices := fields.take("choice", list[str])) is not None:
        shapes.append(_shape("choice", fields.path("choice"), choices))
    for kind in ("regex", "grammar"):
        if (text := fields.take(kind, str)) is not None:
            shapes.append(StructuredOutput(kind, text, fields.path(kind)))
    fields.refuse_the_rest()
    return shapes


def _shape(
    kind: Literal["json_schema", "choice"], field: str, value: Any, lenient: bool = False
) -> StructuredOutput:
    return StructuredOutput(kind, write_json(field, value), field, lenient)


def _chat_logprobs(fields: Fields) -> int | None:
    wanted, count = fields.take("logprobs", bool), fields.take("top_logprobs", int, 0)
    if count and not wanted:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    return count if wanted else None


def _completion_logprobs(fields: Fields) -> int | None:
    count = fields.take("logprobs", default=False)
    return None if count is False else convert("logprobs", count, int)


def _prompts(value: Any) -> list[InputPrompt]:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        return convert("prompt", value, list[str | list[int]])
    return [convert("prompt", value, str | list[int])]

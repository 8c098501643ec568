"""Reading the body of an OpenAI request. Every key is used or refused by name."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ..core.errors import RequestError
from .intake import Chat, Prompt, Request
from .options import Options

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default

# Options that are not implemented, each with the values that ask for nothing. False is not one
# of those for every option, so a key that is not listed here may only be null.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["echo", "store", "include_stop_str_in_output", "use_beam_search"], (False,)),
    **dict.fromkeys(["continue_final_message", "return_tokens_as_token_ids"], (False,)),
    **dict.fromkeys(["continuous_usage_stats", "include_obfuscation"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt"], (True,)),
    **dict.fromkeys(["tools", "functions", "tool_calls", "annotations", "bad_words"], ([],)),
    **dict.fromkeys(["logit_bias", "metadata", "chat_template_kwargs"], ({},)),
    **dict.fromkeys(["suffix", "refusal"], ("",)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    "parallel_tool_calls": (False, True),
    "response_format": ({}, {"type": "text"}),
    "modalities": ([], ["text"]),
    "service_tier": ("auto", "default"),
    "best_of": (1,),
}
_OPTION_TYPES = {
    field.name: field.type
    for field in msgspec.structs.fields(Options)
    if field.name not in ("logit_bias", "prompt_logprobs", "shape", "skip_special_tokens")
}


class UnknownModel(RequestError):
    pass


@dataclass(frozen=True)
class Call:
    """A request, and the form in which its client wants the reply."""

    request: Request
    chat: bool
    stream: bool
    include_usage: bool
    return_token_ids: bool
    spellings: Mapping[str, str]  # the client's key for an option, where it has another name

    def respell(self, error: RequestError) -> RequestError:
        problem = str(error).removeprefix(f"{error.field}: ")
        return RequestError(self.spellings.get(error.field, error.field), problem)


class _Fields:
    """A JSON object whose keys are taken one by one. Null is the same as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise RequestError(path or "body", "must be a JSON object")
        self._values = {key: item for key, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def take(self, key: str, kind: Any = Any, default: Any = None) -> Any:
        if key not in self._values:
            return default
        return _convert(self._prefix + key, self._values.pop(key), kind)

    def require(self, key: str, kind: Any = Any) -> Any:
        if key not in self._values:
            raise RequestError(self._prefix + key, "is required")
        return self.take(key, kind)

    def refuse_the_rest(self) -> None:
        for key, value in self._values.items():
            if not any(_same(value, neutral) for neutral in _NEUTRAL.get(key, ())):
                raise RequestError(self._prefix + key, "is not supported")


def read_call(body: bytes, model: str, chat: bool) -> Call:
    try:
        # This parser lets NaN and lone surrogates through, so their fields can be named later.
        values = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None
    fields = _Fields(values)
    if fields.take("model", str, model) != model:
        raise UnknownModel("model", f"this server has only {model}")
    prompts = [_chat(fields)] if chat else _prompts(fields.require("prompt"))
    options, spellings = _options(fields, chat)
    request = Request(
        id=f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        prompts=list(prompts),
        options=options,
        size=len(body),
        default_max_tokens=None if chat else _COMPLETION_MAX_TOKENS,
    )
    stream_options = _Fields(fields.take("stream_options", default={}), "stream_options")
    call = Call(
        request,
        chat,
        stream=fields.take("stream", bool, False),
        include_usage=stream_options.take("include_usage", bool, False),
        return_token_ids=fields.take("return_token_ids", bool, False),
        spellings=spellings,
    )
    fields.take("user", str)
    stream_options.refuse_the_rest()
    fields.refuse_the_rest()
    return call


def _options(fields: _Fields, chat: bool) -> tuple[Options, dict[str, str]]:
    stop = fields.take("stop", str | tuple[str, ...]) or ()
    values: dict[str, Any] = {
        "stop": (stop,) if isinstance(stop, str) else stop,
        "logprobs": _chat_logprobs(fields) if chat else _completion_logprobs(fields),
    }
    for name, kind in _OPTION_TYPES.items():
        if (value := fields.take(name, kind)) is not None:
            values[name] = value
    spellings = {"logprobs": "top_logprobs"} if chat else {}
    if (limit := fields.take("max_completion_tokens", int)) is not None:
        if values.setdefault("max_tokens", limit) != limit:
            raise RequestError("max_completion_tokens", "differs from max_tokens; give one of them")
        spellings["max_tokens"] = "max_completion_tokens"
    return Options(**values), spellings


def _chat_logprobs(fields: _Fields) -> int | None:
    wanted, count = fields.take("logprobs", bool), fields.take("top_logprobs", int, 0)
    if count and not wanted:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    return count if wanted else None


def _completion_logprobs(fields: _Fields) -> int | None:
    count = fields.take("logprobs", default=False)
    return None if count is False else _convert("logprobs", count, int)


def _prompts(value: Any) -> list[Prompt]:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        return _convert("prompt", value, list[str | list[int]])
    return [_convert("prompt", value, str | list[int])]


def _chat(fields: _Fields) -> Chat:
    messages = fields.require("messages", list)
    return Chat([_message(value, f"messages[{index}]") for index, value in enumerate(messages)])


def _message(value: Any, path: str) -> dict[str, str]:
    fields = _Fields(value, path)
    role, name = fields.require("role", str), fields.take("name", str)
    content = fields.take("content", str | list)
    fields.refuse_the_rest()
    if content is None:
        raise RequestError(f"{path}.content", "is required")
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{path}.content[{i}]") for i, part in enumerate(content))
    return {"role": role, "content": content} | ({"name": name} if name else {})


def _text(part: Any, path: str) -> str:
    fields = _Fields(part, path)
    if (kind := fields.require("type", str)) != "text":
        raise RequestError(f"{path}.type", f"{kind} is not supported, only text")
    text = fields.require("text", str)
    fields.refuse_the_rest()
    return text


def _convert(field: str, value: Any, kind: Any) -> Any:
    """Strictly: a boolean is no number, and neither is a string."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise RequestError(field, str(error).replace("`$", f"`{field}")) from None


def _same(value: Any, neutral: Any) -> bool:
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)

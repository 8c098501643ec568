"""The parts of a conversation that Chat Completions, Responses and Messages have in common."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from msgspec import Struct

from ...core.errors import RequestError
from ..text.conversation import ChatMessage, Tool
from ..text.images import ChatImages
from .bodies import convert_strictly, required
from .json_input import JsonParser, MalformedJson, serialize_schema

MAX_TOOLS = 512
# Templates and Anthropic's API need a call's arguments as an object. Text that is not one, such as
# that of a call which was cut short, stands whole under this key.
INVALID_ARGUMENTS_KEY = "invalid_json"

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.\-]{1,128}")
_TEXT_TYPES = {"text", "input_text", "output_text", "reasoning_text", "summary_text"}
_IMAGE_TYPES = {"image_url", "input_image", "image"}
_MEDIA_TYPE = re.compile(r"(input_)?(audio|video|file|document)(_url)?")

ToolMode = Literal["none", "auto", "required"]


class ImageUrlOption(Struct, kw_only=True):
    """An image in Chat Completions. The model's processor sets its size, whatever `detail` says."""

    url: str


class ImageSourceOption(Struct, kw_only=True):
    """An image in Messages: `data` in base64, or a `url`."""

    type: str
    data: str | None = None
    url: str | None = None


class ContentPart(Struct, kw_only=True):
    """One part of a message's content: a text, or an image in the form of any of the APIs."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrlOption | None = None
    source: Any = None  # other types of block have one too


def read_content(
    path: str, content: str | Sequence[str | ContentPart] | None, images: ChatImages | None = None
) -> str:
    """Return the text of a message's content, as `join_parts` does."""
    if content is None or isinstance(content, str):
        return content or ""
    return join_parts(((f"{path}[{index}]", part) for index, part in enumerate(content)), images)


def join_parts(parts: Iterable[tuple[str, str | ContentPart]], images: ChatImages | None) -> str:
    """Join parts, which come with their paths. Newlines come between texts.

    Each image is added to `images`, and leaves a mark in the text. If that is None, it is refused.
    """
    texts = [read_part(path, part, images) for path, part in parts]
    return images.join(texts) if images else "\n".join(texts)


def read_part(path: str, part: str | ContentPart, images: ChatImages | None = None) -> str:
    """Return a part's text. Every part of every chat API, in a tool's result too, comes here."""
    if isinstance(part, str):
        return part
    if part.type in _TEXT_TYPES:
        return required(f"{path}.text", part.text)
    if part.type == "refusal":
        return required(f"{path}.refusal", part.refusal)
    if part.type in _IMAGE_TYPES:
        if images is None:
            problem = "an image belongs only in a user's message or a tool's result"
            raise RequestError(f"{path}.type", problem)
        return images.add(path, _read_image_url(path, part))
    if _MEDIA_TYPE.fullmatch(part.type):
        refuse_media(f"{path}.type", part.type)
    raise RequestError(f"{path}.type", f"{part.type[:50]} is not supported, only text and images")


def refuse_media(path: str, kind: str) -> NoReturn:
    problem = (
        f"{kind} is not supported, only text and images; kvspan takes no audio, video or files"
    )
    raise RequestError(path, problem)


def _read_image_url(path: str, part: ContentPart) -> str:
    if part.type != "image":
        url = required(f"{path}.image_url", part.image_url)
        return url if isinstance(url, str) else url.url
    path = f"{path}.source"
    source = convert_strictly(path, required(path, part.source), ImageSourceOption)
    if source.type == "base64":
        return "data:;base64," + required(f"{path}.data", source.data)
    if source.type == "url":
        return required(f"{path}.url", source.url)
    raise RequestError(f"{path}.type", "must be base64 or url")


@dataclass
class AssistantTurn:
    """An earlier answer, gathered from its parts."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ChatMessage] = field(default_factory=list)

    def add_call(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self.calls.append({"id": call_id, "type": "function", "function": function})

    def to_message(self) -> ChatMessage:
        message: ChatMessage = {"role": "assistant", "content": "\n".join(filter(None, self.texts))}
        if self.calls:
            message["tool_calls"] = self.calls
        if any(self.reasoning):
            message["reasoning_content"] = "\n".join(filter(None, self.reasoning))
        return message


def tool_result(call_id: str, text: str) -> ChatMessage:
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def parse_arguments(
    path: str, arguments: str | dict[str, Any] | None, parser: JsonParser
) -> dict[str, Any]:
    """Return an earlier call's arguments. A model wrote them, so they may be anything."""
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        value = parser.parse(path, arguments.strip() or "{}")
    except MalformedJson:
        value = None
    return value if isinstance(value, dict) else {INVALID_ARGUMENTS_KEY: arguments}


class ToolSet:
    """A request's tools, which are checked as they are added."""

    def __init__(self, num_tools: int, schema_key: str = "parameters") -> None:
        """`schema_key` is the API's name for a tool's schema, for errors."""
        _check_tool_count(num_tools)
        self._schema_key = schema_key
        self._tools: dict[str, Tool] = {}

    def add(
        self,
        path: str,
        name: str,
        description: str | None,
        schema: dict[str, Any] | None,
        strict: bool | None,
    ) -> None:
        if not _TOOL_NAME.fullmatch(name):
            problem = "must be 1 to 128 letters, digits, underscores, dots or hyphens"
            raise RequestError(f"{path}.name", problem)
        if name in self._tools:
            raise RequestError(f"{path}.name", f"two tools are named {name}")
        self._tools[name] = Tool(
            name=name,
            description=description or "",
            parameters=_check_parameters(f"{path}.{self._schema_key}", schema),
            strict=bool(strict),
        )
        _check_tool_count(len(self._tools))

    def choose(self, mode: ToolMode) -> tuple[tuple[Tool, ...], tuple[Tool, ...]]:
        """Return the tools that the model is shown, and the tools of which it must call one."""
        offered = () if mode == "none" else tuple(self._tools.values())
        if mode != "required":
            return offered, ()
        if not offered:
            raise RequestError("tool_choice", "needs tools")
        return offered, offered

    def choose_one(self, path: str, name: str) -> tuple[tuple[Tool, ...], tuple[Tool, ...]]:
        """Return what `choose` does, for a request that names the tool to call."""
        offered, _ = self.choose("required")
        if name not in self._tools:
            raise RequestError(path, f"{name[:128]} is not among the tools")
        return offered, (self._tools[name],)


def check_tool_mode(mode: str | None) -> ToolMode:
    """Return the mode that OpenAI's `tool_choice` gives as a string."""
    match mode:
        case None:
            return "auto"
        case "none" | "auto" | "required":
            return mode
    raise RequestError("tool_choice", "must be none, auto, required or a function")


def check_function_type(path: str, tool_type: str | None) -> None:
    if tool_type not in (None, "function"):
        raise RequestError(f"{path}.type", f"only function is supported, not {tool_type!s:.50}")


def reasoning_kwargs(effort: str | None, enabled: bool | None = None) -> dict[str, Any]:
    """Return the template variables for reasoning. Some templates take a level, others a switch."""
    kwargs: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
    if enabled is None and effort:
        enabled = effort != "none"
    if enabled is not None:
        kwargs |= {"enable_thinking": enabled, "thinking": enabled}
    return kwargs


def _check_tool_count(num_tools: int) -> None:
    if num_tools > MAX_TOOLS:
        raise RequestError("tools", f"takes at most {MAX_TOOLS}")


def _check_parameters(path: str, schema: dict[str, Any] | None) -> dict[str, Any]:
    if not schema:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    serialize_schema(path, schema)  # only to check its size
    if schema.get("type", "object") != "object":
        raise RequestError(f"{path}.type", "must be object")
    # Clients that write every key of a schema give null for those that they have not set.
    unset = [key for key in ("properties", "required") if schema.get(key, ()) is None]
    schema = {key: value for key, value in schema.items() if key not in unset}
    convert_strictly(f"{path}.properties", schema.get("properties", {}), dict)
    convert_strictly(f"{path}.required", schema.get("required", []), list[str])
    return schema

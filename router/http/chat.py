"""Reading a conversation and its tools from an HTTP request."""

from __future__ import annotations

import re
from typing import Any, Literal

from ...core.errors import RequestError
from ..text.conversation import ChatMessage, Conversation, Tool
from .fields import Fields, convert, read_json, write_json

MAX_TOOLS = 512

_NAME = re.compile(r"[A-Za-z0-9_.\-]{1,128}")
_MEDIA = {"image_url", "image", "input_image", "input_audio", "audio_url", "video_url", "file"}


def read_chat(fields: Fields) -> Conversation:
    values = fields.require("messages", list)
    messages = [_message(Fields(value, f"messages[{i}]")) for i, value in enumerate(values)]
    choice = fields.take("tool_choice", str | dict, "auto")
    tools, forced = _choose(choice, _tools(fields))
    variables = fields.take("chat_template_kwargs", dict, {})
    if effort := fields.take("reasoning_effort", str):
        # Some templates take a level, and others a switch, under one of two names.
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        variables = {"reasoning_effort": effort} | switches | variables
    parallel = fields.take("parallel_tool_calls", bool, True) and isinstance(choice, str)
    return Conversation(messages, tools, forced, parallel, _ending(fields), variables)


def _ending(fields: Fields) -> Literal["new turn", "open turn", "nothing"]:
    continued = fields.take("continue_final_message", bool, False)
    if not fields.take("add_generation_prompt", bool, not continued):
        return "open turn" if continued else "nothing"
    if continued:
        raise RequestError("continue_final_message", "needs add_generation_prompt to be false")
    return "new turn"


def _message(fields: Fields) -> ChatMessage:
    role, content = fields.require("role", str), fields.take("content", str | list)
    if isinstance(content, list):
        parts = (Fields(part, fields.path(f"content[{i}]")) for i, part in enumerate(content))
        content = "\n".join(map(_text, parts))
    message: ChatMessage = {"name": fields.take("name", str)}
    if role == "assistant":
        calls = enumerate(fields.take("tool_calls", list, []))
        message["tool_calls"] = [
            _call(Fields(c, fields.path(f"tool_calls[{i}]"))) for i, c in calls
        ]
        reasoning = fields.take("reasoning", str)
        message["reasoning_content"] = fields.take("reasoning_content", str, reasoning)
        fields.ignore("parsed")  # the openai package adds it to a reply, which is then sent back
    elif role == "tool":
        message["tool_call_id"] = fields.require("tool_call_id", str)
    fields.ignore("cache_control")
    fields.refuse_the_rest()
    if content is None and role != "assistant":
        raise RequestError(fields.path("content"), "is required")
    given = {key: value for key, value in message.items() if value}
    return {"role": role, "content": content or ""} | given


def _text(fields: Fields) -> str:
    if (kind := fields.require("type", str)) != "text":
        cause = "; kvspan takes no images, audio, video or files" if kind in _MEDIA else ""
        raise RequestError(fields.path("type"), f"{kind[:50]} is not supported, only text{cause}")
    text = fields.require("text", str)
    fields.ignore("cache_control")
    fields.refuse_the_rest()
    return text


def _call(fields: Fields) -> ChatMessage:
    call_id, function = fields.require("id", str), _function(fields)
    name, arguments = function.require("name", str), function.take("arguments", str | dict, "")
    if isinstance(arguments, str):
        path = function.path("arguments")
        arguments = convert(path, read_json(path, arguments.strip() or "{}"), dict)
    function.ignore("parsed_arguments")
    fields.ignore("index")
    function.refuse_the_rest()
    fields.refuse_the_rest()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _function(fields: Fields) -> Fields:
    if fields.take("type", str, "function") != "function":
        raise RequestError(fields.path("type"), "only function is supported")
    return fields.child("function")


def _tools(request: Fields) -> dict[str, Tool]:
    values, tools = request.take("tools", list, []), {}
    if len(values) > MAX_TOOLS:
        raise RequestError("tools", f"takes at most {MAX_TOOLS}")
    for index, value in enumerate(values):
        fields = Fields(value, f"tools[{index}]")
        function = _function(fields)
        name = function.require("name", str)
        if not _NAME.fullmatch(name):
            problem = "must be 1 to 128 letters, digits, underscores, dots or hyphens"
            raise RequestError(function.path("name"), problem)
        if name in tools:
            raise RequestError(function.path("name"), f"two tools are named {name}")
        description, strict = function.take("description", str, ""), function.take("strict", bool)
        tools[name] = Tool(name, description, _parameters(function), bool(strict))
        fields.ignore("cache_control")
        function.refuse_the_rest()
        fields.refuse_the_rest()
    return tools


def _parameters(function: Fields) -> dict[str, Any]:
    path, schema = function.path("parameters"), function.take("parameters", dict)
    if not schema:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    write_json(path, schema)  # for its checks
    if schema.get("type", "object") != "object":
        raise RequestError(f"{path}.type", "must be object")
    convert(f"{path}.properties", schema.get("properties", {}), dict)
    convert(f"{path}.required", schema.get("required", []), list[str])
    return schema


def _choose(choice: Any, tools: dict[str, Tool]) -> tuple[tuple[Tool, ...], tuple[Tool, ...]]:
    """The tools that the model sees, and those of which it must call one."""
    offered = tuple(tools.values())
    if choice in ("none", "auto"):
        return offered if choice == "auto" else (), ()
    if not tools:
        raise RequestError("tool_choice", "needs tools")
    if choice == "required":
        return offered, offered
    if isinstance(choice, str):
        raise RequestError("tool_choice", "must be none, auto, required or a function")
    fields = Fields(choice, "tool_choice")
    function = _function(fields)
    name = function.require("name", str)
    function.refuse_the_rest()
    fields.refuse_the_rest()
    if name not in tools:
        raise RequestError(function.path("name"), f"{name[:128]} is not among the tools")
    return offered, (tools[name],)

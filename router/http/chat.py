"""Parsing a conversation and its tools from an HTTP request."""

from __future__ import annotations

import re
from typing import Any

from ...core.errors import RequestError
from ..text.conversation import ChatMessage, Conversation, PromptEnding, Tool
from .fields import JsonFields, convert_strictly
from .json_input import JsonParser, serialize_schema

MAX_TOOLS = 512

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.\-]{1,128}")
_MEDIA_TYPES = {
    "image_url",
    "image",
    "input_image",
    "input_audio",
    "audio_url",
    "video_url",
    "file",
}


def parse_conversation(fields: JsonFields) -> Conversation:
    """Take the messages, the tools and the chat template's options from a request's fields."""
    parser = JsonParser()
    messages = [
        _parse_message(JsonFields(value, f"messages[{index}]"), parser)
        for index, value in enumerate(fields.require("messages", list))
    ]
    tool_choice = fields.take("tool_choice", str | dict, default="auto")
    tools, forced_tools = _apply_tool_choice(tool_choice, _parse_tools(fields))
    template_kwargs = fields.take("chat_template_kwargs", dict, default={})
    effort = fields.take("reasoning_effort", str)
    if effort:
        # Some templates take a level, and others a switch under one of two names.
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        template_kwargs = {"reasoning_effort": effort} | switches | template_kwargs
    parallel_tool_calls = fields.take("parallel_tool_calls", bool, default=True)
    names_one_function = not isinstance(tool_choice, str)
    return Conversation(
        messages=messages,
        tools=tools,
        forced_tools=forced_tools,
        parallel_tool_calls=parallel_tool_calls and not names_one_function,
        ending=_parse_ending(fields),
        template_kwargs=template_kwargs,
    )


def _parse_ending(fields: JsonFields) -> PromptEnding:
    continue_final = fields.take("continue_final_message", bool, default=False)
    if not fields.take("add_generation_prompt", bool, default=not continue_final):
        return "open turn" if continue_final else "nothing"
    if continue_final:
        raise RequestError("continue_final_message", "needs add_generation_prompt to be false")
    return "new turn"


def _parse_message(fields: JsonFields, parser: JsonParser) -> ChatMessage:
    role = fields.require("role", str)
    content = fields.take("content", str | list)
    if isinstance(content, list):
        content = "\n".join(
            _parse_text_part(JsonFields(part, fields.path(f"content[{index}]")))
            for index, part in enumerate(content)
        )
    optional: ChatMessage = {"name": fields.take("name", str)}
    if role == "assistant":
        optional["tool_calls"] = [
            _parse_tool_call(JsonFields(call, fields.path(f"tool_calls[{index}]")), parser)
            for index, call in enumerate(fields.take("tool_calls", list, default=[]))
        ]
        reasoning = fields.take("reasoning", str)
        optional["reasoning_content"] = fields.take("reasoning_content", str, default=reasoning)
        fields.ignore("parsed")  # the openai package adds it to a reply, which is then sent back
    elif role == "tool":
        optional["tool_call_id"] = fields.require("tool_call_id", str)
    fields.ignore("cache_control")
    fields.refuse_unused()
    if content is None and role != "assistant":
        raise RequestError(fields.path("content"), "is required")
    present = {key: value for key, value in optional.items() if value}
    return {"role": role, "content": content or ""} | present


def _parse_text_part(fields: JsonFields) -> str:
    part_type = fields.require("type", str)
    if part_type != "text":
        problem = f"{part_type[:50]} is not supported, only text"
        if part_type in _MEDIA_TYPES:
            problem += "; kvspan takes no images, audio, video or files"
        raise RequestError(fields.path("type"), problem)
    text = fields.require("text", str)
    fields.ignore("cache_control")
    fields.refuse_unused()
    return text


def _parse_tool_call(fields: JsonFields, parser: JsonParser) -> ChatMessage:
    call_id = fields.require("id", str)
    function = _take_function(fields)
    name = function.require("name", str)
    arguments = function.take("arguments", str | dict, default="")
    if isinstance(arguments, str):
        path = function.path("arguments")
        arguments = convert_strictly(path, parser.parse(path, arguments.strip() or "{}"), dict)
    function.ignore("parsed_arguments")
    fields.ignore("index")
    function.refuse_unused()
    fields.refuse_unused()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _take_function(fields: JsonFields) -> JsonFields:
    """Return the inner object of `{"type": "function", "function": {...}}`."""
    if fields.take("type", str, default="function") != "function":
        raise RequestError(fields.path("type"), "only function is supported")
    return fields.require_object("function")


def _parse_tools(request: JsonFields) -> dict[str, Tool]:
    values = request.take("tools", list, default=[])
    if len(values) > MAX_TOOLS:
        raise RequestError("tools", f"takes at most {MAX_TOOLS}")
    tools = {}
    for index, value in enumerate(values):
        fields = JsonFields(value, f"tools[{index}]")
        function = _take_function(fields)
        name = function.require("name", str)
        if not _TOOL_NAME.fullmatch(name):
            problem = "must be 1 to 128 letters, digits, underscores, dots or hyphens"
            raise RequestError(function.path("name"), problem)
        if name in tools:
            raise RequestError(function.path("name"), f"two tools are named {name}")
        tools[name] = Tool(
            name=name,
            description=function.take("description", str, default=""),
            strict=function.take("strict", bool, default=False),
            parameters=_parse_parameters(function),
        )
        fields.ignore("cache_control")
        function.refuse_unused()
        fields.refuse_unused()
    return tools


def _parse_parameters(function: JsonFields) -> dict[str, Any]:
    path = function.path("parameters")
    schema = function.take("parameters", dict)
    if not schema:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    serialize_schema(path, schema)  # only to check its size and its text
    if schema.get("type", "object") != "object":
        raise RequestError(f"{path}.type", "must be object")
    convert_strictly(f"{path}.properties", schema.get("properties", {}), dict)
    convert_strictly(f"{path}.required", schema.get("required", []), list[str])
    return schema


def _apply_tool_choice(
    tool_choice: Any, tools: dict[str, Tool]
) -> tuple[tuple[Tool, ...], tuple[Tool, ...]]:
    """Return the tools that the model is shown, and the tools of which it must call one."""
    offered = tuple(tools.values())
    if tool_choice == "none":
        return (), ()
    if tool_choice == "auto":
        return offered, ()
    if not tools:
        raise RequestError("tool_choice", "needs tools")
    if tool_choice == "required":
        return offered, offered
    if isinstance(tool_choice, str):
        raise RequestError("tool_choice", "must be none, auto, required or a function")
    fields = JsonFields(tool_choice, "tool_choice")
    function = _take_function(fields)
    name = function.require("name", str)
    function.refuse_unused()
    fields.refuse_unused()
    if name not in tools:
        raise RequestError(function.path("name"), f"{name[:128]} is not among the tools")
    return offered, (tools[name],)

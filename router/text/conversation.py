"""A conversation and its tools as a client gives them, and the syntax that the answer will have."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .images import ChatImages
from .tool_formats import ReasoningFormat, ToolCallFormat

# A message has `role` and `content`, and maybe `name`, `reasoning_content`, `tool_call_id` and
# `tool_calls`. A tool call is `{"id", "type", "function": {"name", "arguments"}}`, and its
# arguments are a dict.
ChatMessage = dict[str, Any]
# How a chat's prompt ends. "new turn" is transformers' `add_generation_prompt`, and "open turn" is
# its `continue_final_message`.
PromptEnding = Literal["new turn", "open turn", "nothing"]

_ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$comment",
    "$schema",
    "$id",
}
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_BRANCHES = 64


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. Its schema comes from a client and may hold anything."""

    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool = False

    def has_argument(self, key: str) -> bool:
        return _get_child(self.parameters.get("properties"), key) is not None

    def argument_types(self, key: str) -> set[str]:
        """Return the JSON types that an argument may have, or an empty set if they are unknown."""
        types = set()
        for branch in self._argument_branches(key):
            if isinstance(branch.get("type"), str):
                types.add(branch["type"])
                continue
            values = _enum_values(branch)
            if not values:
                return set()
            types.update(map(json_type, values))
        if "number" in types:
            types.add("integer")
        return types

    def unquoted_values(self, key: str) -> list[str] | None:
        """Return the strings that an argument may be, if a grammar can enforce them unquoted.

        An empty list means any string. None means that the argument must be written as JSON.
        The argument may also be null, if `argument_types` says so.
        """
        branches = [branch for branch in self._argument_branches(key) if branch != {"type": "null"}]
        if len(branches) != 1 or self.argument_types(key) - {"null"} != {"string"}:
            return None
        branch = branches[0]
        values = _enum_values(branch)
        # Any keyword beside the type and the list of values, such as `pattern`, needs JSON.
        max_keywords = 1 if values else 0
        if len(branch.keys() - {"type"}) > max_keywords:
            return None
        if "null" in values:  # without quotes it could not be told from JSON's null
            return None
        return values if all(isinstance(value, str) for value in values) else None

    def _argument_branches(self, key: str) -> list[dict[str, Any]]:
        """Return the schemas that an argument may match, after following unions and references.

        The list is empty if they cannot be determined.
        """
        branches = []
        pending = [_get_child(self.parameters.get("properties"), key)]
        for _ in range(_MAX_BRANCHES):
            if not pending:
                return branches
            schema = pending.pop()
            if not isinstance(schema, dict):
                return []
            schema = without_annotations(schema)
            if schema.keys() == {"$ref"}:
                target = self.parameters
                for step in str(schema["$ref"]).split("/")[1:]:
                    target = _get_child(target, step)
                pending.append(target)
            elif schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
                pending += schema["anyOf"]
            elif isinstance(schema.get("type"), list):
                pending += [schema | {"type": name} for name in schema["type"]]
            else:
                branches.append(schema)
        return []


@dataclass(frozen=True)
class Conversation:
    """The prompt of a chat request, before the chat template is applied."""

    messages: list[ChatMessage]
    tools: tuple[Tool, ...] = ()  # the tools that the model is shown
    forced_tools: tuple[Tool, ...] = ()  # the answer must call one of these
    parallel_tool_calls: bool = True
    ending: PromptEnding = "new turn"
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    images: ChatImages = field(default_factory=ChatImages)  # those that the messages mark


@dataclass(frozen=True)
class ResponseSyntax:
    """The reasoning and tool calls that a chat's answer may hold.

    The grammar enforces this syntax, and the parser expects it.
    """

    tool_format: ToolCallFormat
    reasoning_format: ReasoningFormat | None  # None if the answer cannot hold reasoning
    # Whether the prompt has already opened the reasoning or, if there can be none, the content.
    opened_by_prompt: bool = False
    tools: Mapping[str, Tool] = field(default_factory=dict)  # the tools that may be called
    must_call: bool = False
    parallel_tool_calls: bool = True
    has_structured_output: bool = False  # whether a grammar constrains the content

    @property
    def constrains_calls(self) -> bool:
        """Whether a grammar constrains the tool calls."""
        any_strict = any(tool.strict for tool in self.tools.values())
        return bool(self.tools) and (self.must_call or self.has_structured_output or any_strict)


def describe_tool(tool: Tool) -> dict[str, Any]:
    """Return a tool in the form that chat templates take."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def json_type(value: Any) -> str:
    """Return JSON Schema's name for the type of a parsed JSON value."""
    return _JSON_TYPES[type(value)]


def without_annotations(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a schema without the top-level keywords that constrain nothing, such as `title`."""
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def _enum_values(schema: dict[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _get_child(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None

"""A conversation as a client gives it, and the form that its answer will take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .tool_formats import Calls, Thinking

# `role`, `content`, and maybe `name`, `reasoning_content`, `tool_call_id` and `tool_calls`.
# Each of those is `{"id", "type", "function": {"name", "arguments"}}`, its arguments a dict.
ChatMessage = dict[str, Any]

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
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool = False

    def branches(self, key: str) -> list[dict[str, Any]]:
        """The schemas that an argument may match, with unions and references followed.

        Empty if that is unknown. The schema is a client's, and may hold anything.
        """
        found, pending = [], [_child(self.parameters.get("properties"), key)]
        for _ in range(_MAX_BRANCHES):
            if not pending:
                return found
            if not isinstance(schema := pending.pop(), dict):
                return []
            schema = without_annotations(schema)
            if schema.keys() == {"$ref"}:
                target = self.parameters
                for step in str(schema["$ref"]).split("/")[1:]:
                    target = _child(target, step)
                pending.append(target)
            elif schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
                pending += schema["anyOf"]
            elif isinstance(schema.get("type"), list):
                pending += [schema | {"type": name} for name in schema["type"]]
            else:
                found.append(schema)
        return []

    def types(self, key: str) -> set[str]:
        """The JSON types that an argument may have. Empty if that is unknown."""
        names = set()
        for branch in self.branches(key):
            if isinstance(branch.get("type"), str):
                names.add(branch["type"])
            elif values := listed(branch):
                names.update(map(json_type, values))
            else:
                return set()
        return names | {"integer"} if "number" in names else names

    def bare_strings(self, key: str) -> list[str] | None:
        """The strings that an argument may be, if a grammar can hold it to them without quotes.

        Empty for any string. The argument may also be null, if `types` says so.
        """
        branches = [branch for branch in self.branches(key) if branch != {"type": "null"}]
        if len(branches) != 1 or self.types(key) - {"null"} != {"string"}:
            return None
        values = listed(branch := branches[0])
        if len(branch.keys() - {"type"}) > bool(values) or "null" in values:
            return None
        return values if all(isinstance(value, str) for value in values) else None


@dataclass(frozen=True)
class Conversation:
    messages: list[ChatMessage]
    tools: tuple[Tool, ...] = ()
    forced_tools: tuple[Tool, ...] = ()  # one of these must be called
    parallel_tool_calls: bool = True  # whether the answer may hold several calls
    ending: Literal["new turn", "open turn", "nothing"] = "new turn"  # how the prompt ends
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


@dataclass(frozen=True)
class ResponseSyntax:
    """What a chat's answer may hold. The grammar enforces this, and the parser expects it."""

    calls: Calls
    thinking: Thinking | None  # None if the answer cannot hold reasoning
    begun: bool = False  # whether the prompt has opened the reasoning, or else the reply
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called
    forced: bool = False
    parallel: bool = True
    shaped: bool = False  # whether a grammar decides the reply's text

    @property
    def enforced(self) -> bool:
        """Whether a grammar decides the calls."""
        strict = any(tool.strict for tool in self.tools.values())
        return bool(self.tools) and (self.forced or self.shaped or strict)


def json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def listed(schema: dict[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def without_annotations(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def _child(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None

"""The parts from which an llguidance grammar is built: literals, free text and JSON schemas."""

from __future__ import annotations

import json
import urllib.parse
from collections.abc import Mapping
from typing import Any

import regex
from llguidance import regex_to_lark

from ...core.errors import RequestError
from ...core.options import MAX_STRUCTURED_OUTPUT_LENGTH
from ..text.conversation import Tool, without_annotations
from ..text.tool_formats import MARKER, ArgumentTags

ANY_TEXT = "/(?s:.*)/"

# JSON's whitespace is bounded, because a model that may write any amount can do so for ever.
_JSON_SPACING = {"whitespace_pattern": r"\n[ \t]{0,40}| "}
_AROUND_MARKERS = regex.compile(f"({MARKER.pattern})")
_LOCAL_REFERENCE = regex.compile(r'"\$ref": "#(?=[/"])')
# Lookarounds, word boundaries and backreferences, which llguidance cannot enforce.
_IRREGULAR_PATTERN = regex.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9bBk])")
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_VALUE_KEYWORDS = {"const", "enum", "default", "examples"}
# The top-level keywords of a tool's schema that can be enforced on tagged arguments.
_TAGGED_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
}


class GrammarBuilder:
    """Builds one grammar. Most methods return a Lark expression and add the rules it needs."""

    def __init__(self, added_tokens: Mapping[str, int], field: str) -> None:
        self.added_tokens = added_tokens
        self.field = field  # the request's field that an error names
        self._rules: list[str] = []
        self._subgrammars: list[dict[str, Any]] = []
        self._num_chars = 0

    def finish(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._subgrammars]})

    def add_rule(self, expression: str, prefix: str = "rule", options: str = "") -> str:
        """Add a rule and return its name. In Lark, an upper-case prefix makes it a terminal."""
        self._count(len(expression))
        name = f"{prefix}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression.strip() or quote('')}")
        return name

    def add_subgrammar(self, grammar: dict[str, Any]) -> str:
        """Add a grammar with its own names and spacing, and return a reference to it."""
        self._count(len(json.dumps(grammar, ensure_ascii=False)))
        name = f"part_{len(self._subgrammars)}"
        self._subgrammars.append(grammar | {"name": name})
        return f"@{name}"

    def json_schema(self, schema: Any, lenient: bool) -> str:
        """Match JSON. With `lenient`, keywords that cannot be enforced are ignored."""
        if schema is True:
            schema = {}
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        if lenient:
            schema = _without_irregular_patterns(schema)
        options = _JSON_SPACING | {"lenient": lenient}
        return self.add_subgrammar({"json_schema": schema | {"x-guidance": options}})

    def regex(self, pattern: str) -> str:
        return self.add_subgrammar({"lark_grammar": f"start: /{regex_to_lark(pattern, 'dw')}/"})

    def split(self, text: str) -> list[str | int]:
        """Divide a text into runs of plain text, and the ids of markers that are added tokens.

        No text in a grammar matches such a token.
        """
        parts: list[str | int] = []
        plain: list[str] = []
        for index, piece in enumerate(_AROUND_MARKERS.split(text)):
            if index % 2 and piece in self.added_tokens:
                parts += ["".join(plain), self.added_tokens[piece]]
                plain = []
            else:
                plain.append(piece)
        return [part for part in [*parts, "".join(plain)] if part != ""]

    def literal(self, text: str) -> str:
        parts = self.split(text)
        return " ".join(quote(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)

    def text_without(self, marker: str) -> str:
        """Match any text without the marker.

        The parser sees only text, so a marker that is spelt out in other tokens counts as one too.
        """
        with_marker = f"{ANY_TEXT} {quote(marker)} {ANY_TEXT}"
        return self.add_rule(f"{ANY_TEXT} & ~({with_marker})", prefix="TEXT")

    def text_through(self, marker: str) -> str:
        """Match any text up to and including the marker's first occurrence."""
        if marker in self.added_tokens:
            return f"{self.text_without(marker)} {self.literal(marker)}"
        return self.add_rule(f"{ANY_TEXT} {quote(marker)}", options="[lazy]")

    def tagged_arguments(self, tool: Tool, tags: ArgumentTags) -> str:
        """Match a call's arguments, each in its tags, in the order of the schema."""
        schema = tool.parameters
        unsupported = without_annotations(schema).keys() - _TAGGED_KEYWORDS
        if unsupported and (tool.strict or not schema.get("properties")):
            raise ValueError(
                f"{tool.name}: this model's format cannot enforce {min(unsupported)} "
                "on the arguments as a whole"
            )
        required = dict.fromkeys(schema.get("required", []))
        expressions = []
        for key in dict.fromkeys([*schema.get("properties", {}), *required]):
            if tags.key_close in key:
                raise ValueError(f"{tool.name}: a key must not hold {tags.key_close}")
            opening = self.literal(tags.key_open + key + tags.key_close + tags.value_open)
            argument = f"{opening} {self._tagged_value(tool, key, tags)}"
            expressions.append(argument if key in required else f"({argument})?")
        return self.add_rule(" ".join(expressions))

    def _tagged_value(self, tool: Tool, key: str, tags: ArgumentTags) -> str:
        """Match an argument's value and its closing tag."""
        strings = tool.unquoted_values(key)
        if strings is None:
            schema = _argument_schema(tool.parameters, key)
            value = self.json_schema(schema, lenient=not tool.strict)
        elif strings:
            if "null" in tool.argument_types(key):
                strings = [*strings, "null"]
            value = self.add_rule(one_of(strings), prefix="WORD")
        else:
            closing_tag = tags.value_close.strip()
            trailing_space = tags.value_close.partition(closing_tag)[2]
            return f"{self.text_through(closing_tag)} {self.literal(trailing_space)}"
        return f"{value} {self.literal(tags.value_close)}"

    def _count(self, num_chars: int) -> None:
        """Bound the grammar, which can outgrow its request: an argument may embed its schema."""
        self._num_chars += num_chars
        if self._num_chars > 3 * MAX_STRUCTURED_OUTPUT_LENGTH:
            raise RequestError(self.field, "is too large to enforce")


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(texts: list[str]) -> str:
    return " | ".join(map(quote, texts))


def _without_irregular_patterns(schema: Any) -> Any:
    """Return a schema without the patterns that llguidance refuses even when it is lenient."""
    if isinstance(schema, list):
        return [_without_irregular_patterns(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword == "pattern" and isinstance(value, str) and _IRREGULAR_PATTERN.search(value):
            continue
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            kept[keyword] = {key: _without_irregular_patterns(item) for key, item in value.items()}
        else:
            is_value = keyword in _VALUE_KEYWORDS
            kept[keyword] = value if is_value else _without_irregular_patterns(value)
    key_patterns = kept.get("patternProperties")
    if isinstance(key_patterns, dict) and any(map(_IRREGULAR_PATTERN.search, key_patterns)):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)  # it would now apply to those keys too
    return kept


def _argument_schema(tool_schema: dict[str, Any], key: str) -> dict[str, Any]:
    """Return a stand-alone schema for one argument.

    If the argument has references, the result embeds the tool's whole schema for them to point to.
    """
    if key in tool_schema.get("properties", {}):
        escaped_key = key.replace("~", "~0").replace("/", "~1")
        schema = tool_schema["properties"][key]
        pointer = f"properties/{urllib.parse.quote(escaped_key, errors='replace')}"
    else:
        schema = tool_schema.get("additionalProperties", True)
        pointer = "additionalProperties"
    if '"$ref"' not in json.dumps(schema):
        return {"allOf": [schema]}
    embedded = json.loads(_LOCAL_REFERENCE.sub(r"\g<0>/$defs/tool", json.dumps(tool_schema)))
    embedded.pop("$id", None)
    return {"$defs": {"tool": embedded}, "$ref": f"#/$defs/tool/{pointer}"}

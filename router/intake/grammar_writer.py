"""Writing the llguidance grammar of a whole answer: reasoning, then tool calls or content."""

from __future__ import annotations

import json
import urllib.parse
from collections.abc import Mapping
from typing import Any

import regex
from llguidance import regex_to_lark

from ...core.errors import RequestError
from ...core.options import MAX_STRUCTURED_OUTPUT_LENGTH, StructuredOutput
from ..text.conversation import ResponseSyntax, Tool, without_annotations
from ..text.tool_formats import HARMONY, HARMONY_FINAL_HEADER, MARKER, ArgumentTags, fill_slots

_ANY_TEXT = "/(?s:.*)/"
_OPTIONAL_NEWLINES = r"/\n{1,2}/?"
# JSON's whitespace is bounded, because a model that may write any amount can do so for ever.
_JSON_SPACING = {"whitespace_pattern": r"\n[ \t]{0,40}| "}
_MARKER_OR_INDEX = regex.compile(rf"({MARKER.pattern}|\$index)")
_LOCAL_REFERENCE = regex.compile(r'"\$ref": "#(?=[/"])')
# The top-level keywords of a tool's schema that can be enforced on tagged arguments.
_TAGGED_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
}


def write_grammar(
    structured_output: StructuredOutput | None,
    syntax: ResponseSyntax | None,
    added_tokens: Mapping[str, int],
) -> str:
    """Return an answer's grammar, as llguidance's JSON. Only llguidance can tell if it is valid.

    `syntax` is None for a plain prompt. A structured output of the kind "grammar" must already
    have been converted to Lark.
    """
    writer = _GrammarWriter(added_tokens, structured_output.field if structured_output else "tools")
    content = None
    if structured_output:
        content = writer.add_subgrammar(_structured_output_grammar(structured_output))
    if syntax is None:
        assert content
        return writer.finish(content)
    reasoning = writer.reasoning(syntax)
    body = writer.add_rule(writer.calls_or_content(syntax, content))
    return writer.finish(f"{reasoning} {body}")


def _structured_output_grammar(output: StructuredOutput) -> dict[str, Any]:
    try:
        match output.kind:
            case "json_schema":
                return _json_schema_grammar(json.loads(output.text), output.lenient)
            case "regex":
                return {"lark_grammar": f"start: /{regex_to_lark(output.text, 'dw')}/"}
            case "choice":
                choices = json.loads(output.text)
                if not isinstance(choices, list) or set(map(type, choices)) != {str}:
                    raise ValueError("the choices must be a list of strings, and not empty")
                return {"lark_grammar": f"start: CHOICE\nCHOICE: {_one_of(choices)}"}
            case "grammar":
                return {"lark_grammar": output.text}
    except (ValueError, RecursionError) as error:
        raise RequestError(output.field, f"cannot be read: {str(error)[:300]}") from None


def _json_schema_grammar(schema: Any, lenient: bool) -> dict[str, Any]:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return {"json_schema": schema | {"x-guidance": _JSON_SPACING | {"lenient": lenient}}}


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


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _one_of(texts: list[str]) -> str:
    return " | ".join(map(_quote, texts))


class _GrammarWriter:
    """Builds one grammar. Most methods return a Lark expression and add the rules it needs."""

    def __init__(self, added_tokens: Mapping[str, int], field: str) -> None:
        self._added_tokens = added_tokens
        self._field = field  # the request's field that an error names
        self._rules: list[str] = []
        self._subgrammars: list[dict[str, Any]] = []
        self._num_subgrammar_chars = 0

    def finish(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._subgrammars]})

    def add_rule(self, expression: str, prefix: str = "rule", options: str = "") -> str:
        """Add a rule and return its name. In Lark, an upper-case prefix makes it a terminal."""
        name = f"{prefix}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def add_subgrammar(self, grammar: dict[str, Any]) -> str:
        """Add a grammar with its own names and spacing, and return a reference to it."""
        self._num_subgrammar_chars += len(json.dumps(grammar, ensure_ascii=False))
        # The total needs its own limit, since each tagged argument may embed its tool's schema.
        if self._num_subgrammar_chars > 2 * MAX_STRUCTURED_OUTPUT_LENGTH:
            raise RequestError(self._field, "is too large to enforce")
        name = f"part_{len(self._subgrammars)}"
        self._subgrammars.append(grammar | {"name": name})
        return f"@{name}"

    def reasoning(self, syntax: ResponseSyntax) -> str:
        """Match the reasoning, which is optional unless the prompt has opened it."""
        reasoning = syntax.reasoning_format
        if reasoning is None:
            return ""
        separator = self._literal(reasoning.separator) or _OPTIONAL_NEWLINES
        rest = f"{self._text_through(reasoning.close)} {separator}"
        if syntax.opened_by_prompt:
            return rest
        lead = "" if reasoning.separator else _OPTIONAL_NEWLINES
        return f"({lead} {self._literal(reasoning.open)} {rest})?"

    def calls_or_content(self, syntax: ResponseSyntax, content: str | None) -> str:
        """Match what follows the reasoning. `content` matches the structured output, if any."""
        is_harmony = syntax.tool_format is HARMONY
        header = ""
        if is_harmony and not syntax.opened_by_prompt:
            header = self._literal(HARMONY_FINAL_HEADER)
        if not syntax.tools:
            return f"{header} {content}"
        trigger = "" if is_harmony else (syntax.tool_format.trigger or "")
        after_trigger = self._calls_after_trigger(syntax, trigger)
        only_calls = f"{self._literal(trigger)} {after_trigger}"
        if syntax.must_call:
            return only_calls
        if content or is_harmony:
            return f"{only_calls} | {header} {content or _ANY_TEXT}"
        if trigger:
            return f"{self._text_without(trigger)} | {self._text_through(trigger)} {after_trigger}"
        # No marker announces these calls, so any other answer must not begin as a call does.
        return rf"{only_calls} | /\s*[^\s{{\[<](?s:.*)/"

    def _calls_after_trigger(self, syntax: ResponseSyntax, trigger: str) -> str:
        tool_format = syntax.tool_format
        tail = self._literal(fill_slots(tool_format.tail))
        arguments_by_tool = {
            name: self._arguments(tool, tool_format.tags) for name, tool in syntax.tools.items()
        }

        def one_call(head: str) -> str:
            alternatives = [
                f"{self._literal(fill_slots(head, name))} {arguments}"
                for name, arguments in arguments_by_tool.items()
            ]
            return f"{self.add_rule(' | '.join(alternatives))} {tail}"

        first_call = one_call((tool_format.start + tool_format.head).removeprefix(trigger))
        later_calls = ""
        if syntax.parallel_tool_calls and tool_format.allows_parallel:
            later_calls = f"({one_call(tool_format.between + tool_format.head)})*"
        return self.add_rule(f"{first_call} {later_calls} {self._literal(tool_format.end)}")

    def _arguments(self, tool: Tool, tags: ArgumentTags | None) -> str:
        schema = tool.parameters
        if tags is None:
            grammar = _json_schema_grammar(schema | {"type": "object"}, lenient=not tool.strict)
            return self.add_subgrammar(grammar)
        unsupported = without_annotations(schema).keys() - _TAGGED_KEYWORDS
        if unsupported:
            raise RequestError(
                "tools",
                f"{tool.name}: this model's format cannot enforce {min(unsupported)} "
                "on the arguments as a whole",
            )
        required = schema.get("required", [])
        expressions = []
        for key in dict.fromkeys([*schema.get("properties", {}), *required]):
            if tags.key_close in key:
                raise RequestError("tools", f"{tool.name}: a key must not hold {tags.key_close}")
            opening = self._literal(tags.key_open + key + tags.key_close + tags.value_open)
            argument = f"{opening} {self._tagged_value(tool, key, tags)}"
            expressions.append(argument if key in required else f"({argument})?")
        return self.add_rule(" ".join(expressions) or '""')

    def _tagged_value(self, tool: Tool, key: str, tags: ArgumentTags) -> str:
        """Match an argument's value and its closing tag."""
        strings = tool.unquoted_values(key)
        if strings is None:
            schema = _argument_schema(tool.parameters, key)
            value = self.add_subgrammar(_json_schema_grammar(schema, lenient=not tool.strict))
        elif strings:
            if "null" in tool.argument_types(key):
                strings = [*strings, "null"]
            value = self.add_rule(_one_of(strings), prefix="WORD")
        else:
            closing_tag = tags.value_close.strip()
            trailing_space = tags.value_close.partition(closing_tag)[2]
            return f"{self._text_through(closing_tag)} {self._literal(trailing_space)}"
        return f"{value} {self._literal(tags.value_close)}"

    def _literal(self, text: str) -> str:
        """Match a part of a format.

        A marker that is an added token is matched by its id, since no text in a grammar matches it.
        """
        expressions = []
        plain_text = ""
        for piece in _MARKER_OR_INDEX.split(text):
            if piece == "$index":
                symbol = "/[0-9]{1,4}/"
            elif piece in self._added_tokens and MARKER.fullmatch(piece):
                symbol = f"<[{self._added_tokens[piece]}]>"
            else:
                plain_text += piece
                continue
            expressions += [_quote(plain_text) if plain_text else "", symbol]
            plain_text = ""
        expressions.append(_quote(plain_text) if plain_text else "")
        return " ".join(expressions).strip()

    def _text_without(self, marker: str) -> str:
        """Match any text without the marker.

        The parser sees only text, so a marker that is spelt out in other tokens counts as one too.
        """
        with_marker = f"{_ANY_TEXT} {_quote(marker)} {_ANY_TEXT}"
        return self.add_rule(f"{_ANY_TEXT} & ~({with_marker})", prefix="TEXT")

    def _text_through(self, marker: str) -> str:
        """Match any text up to and including the marker's first occurrence."""
        if marker in self._added_tokens:
            return f"{self._text_without(marker)} {self._literal(marker)}"
        return self.add_rule(f"{_ANY_TEXT} {_quote(marker)}", options="[lazy]")

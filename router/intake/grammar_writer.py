"""The grammar of a whole answer, for llguidance: its reasoning, then its calls or its reply."""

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
from ..text.tool_formats import HARMONY, HARMONY_REPLY, MARK, Tags, fill

_ANY = "/(?s:.*)/"
_BREAK = r"/\n{1,2}/?"
# A model that may write any amount of space can go on doing so for ever.
_SPACING = {"whitespace_pattern": r"\n[ \t]{0,40}| "}
_CUT = regex.compile(rf"({MARK.pattern}|\$index)")
_LOCAL_REFERENCE = regex.compile(r'"\$ref": "#(?=[/"])')
_TAGGED_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
}


def write_grammar(
    shape: StructuredOutput | None, form: ResponseSyntax | None, added: Mapping[str, int]
) -> str:
    """Only llguidance can tell if the result is valid.

    `added` has the tokenizer's added tokens. A shape that is a grammar must be in Lark by now.
    """
    writer = _Writer(added, shape.field if shape else "tools")
    reply = writer.part(_shape(shape)) if shape else None
    if form is None:
        assert reply
        return writer.finish(reply)
    return writer.finish(f"{writer.reasoning(form)} {writer.rule(writer.body(form, reply))}")


def _shape(shape: StructuredOutput) -> dict[str, Any]:
    try:
        match shape.kind:
            case "json_schema":
                return _json_schema(json.loads(shape.text), shape.lenient)
            case "regex":
                return {"lark_grammar": f"start: /{regex_to_lark(shape.text, 'dw')}/"}
            case "choice":
                choices = json.loads(shape.text)
                if not isinstance(choices, list) or {*map(type, choices)} != {str}:
                    raise ValueError("the choices must be a list of strings, and not empty")
                return {"lark_grammar": f"start: CHOICE\nCHOICE: {_one_of(choices)}"}
            case "grammar":
                return {"lark_grammar": shape.text}
    except (ValueError, RecursionError) as error:
        raise RequestError(shape.field, f"cannot be read: {str(error)[:300]}") from None


def _json_schema(schema: Any, lenient: bool) -> dict[str, Any]:
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return {"json_schema": schema | {"x-guidance": _SPACING | {"lenient": lenient}}}


def _argument_schema(whole: dict[str, Any], key: str) -> dict[str, Any]:
    """Of one argument. Its references must go on meaning places in the whole."""
    if key in whole.get("properties", {}):
        step = urllib.parse.quote(key.replace("~", "~0").replace("/", "~1"), errors="replace")
        schema, pointer = whole["properties"][key], f"properties/{step}"
    else:
        schema, pointer = whole.get("additionalProperties", True), "additionalProperties"
    if '"$ref"' not in json.dumps(schema):
        return {"allOf": [schema]}
    moved = json.loads(_LOCAL_REFERENCE.sub(r"\g<0>/$defs/tool", json.dumps(whole)))
    moved.pop("$id", None)
    return {"$defs": {"tool": moved}, "$ref": f"#/$defs/tool/{pointer}"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _one_of(texts: list[str]) -> str:
    return " | ".join(map(_quoted, texts))


class _Writer:
    """Most methods return an expression in Lark, having added the rules that it needs."""

    def __init__(self, added: Mapping[str, int], field: str) -> None:
        self._field = field
        self._added = added
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._length = 0

    def finish(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._parts]})

    def rule(self, expression: str, name: str = "rule", options: str = "") -> str:
        name = f"{name}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def part(self, grammar: dict[str, Any]) -> str:
        """A grammar of its own, whose names and spacing do not touch the rest."""
        self._length += len(json.dumps(grammar, ensure_ascii=False))
        if self._length > 2 * MAX_STRUCTURED_OUTPUT_LENGTH:  # a tagged argument may repeat its tool
            raise RequestError(self._field, "is too large to enforce")
        self._parts.append(grammar | {"name": f"part_{len(self._parts)}"})
        return f"@{self._parts[-1]['name']}"

    def reasoning(self, form: ResponseSyntax) -> str:
        if (thinking := form.thinking) is None:
            return ""
        rest = f"{self._through(thinking.close)} {self._literal(thinking.then) or _BREAK}"
        lead = "" if thinking.then else _BREAK
        return rest if form.begun else f"({lead} {self._literal(thinking.open)} {rest})?"

    def body(self, form: ResponseSyntax, reply: str | None) -> str:
        calls = form.calls
        lead = self._literal(HARMONY_REPLY) if calls is HARMONY and not form.begun else ""
        if not form.tools:
            return f"{lead} {reply}"
        trigger = (calls is not HARMONY and calls.trigger) or ""
        after_trigger = self._calls(form, trigger)
        only_calls = f"{self._literal(trigger)} {after_trigger}"
        if form.forced:
            return only_calls
        if reply or calls is HARMONY:
            return f"{only_calls} | {lead} {reply or _ANY}"
        if trigger:
            return f"{self._free_of(trigger)} | {self._through(trigger)} {after_trigger}"
        # Unmarked calls: any other answer must not begin as they do.
        return rf"{only_calls} | /\s*[^\s{{\[<](?s:.*)/"

    def _calls(self, form: ResponseSyntax, trigger: str) -> str:
        """All but their trigger."""
        calls, tail = form.calls, self._literal(fill(form.calls.tail))
        arguments = {name: self._arguments(tool, calls.tags) for name, tool in form.tools.items()}

        def call(head: str) -> str:
            options = (f"{self._literal(fill(head, n))} {rest}" for n, rest in arguments.items())
            return f"{self.rule(' | '.join(options))} {tail}"

        first = call((calls.start + calls.head).removeprefix(trigger))
        several = form.parallel and calls.parallel
        others = f"({call(calls.between + calls.head)})*" if several else ""
        return self.rule(f"{first} {others} {self._literal(calls.end)}")

    def _arguments(self, tool: Tool, tags: Tags | None) -> str:
        schema = tool.parameters
        if tags is None:
            return self.part(_json_schema(schema | {"type": "object"}, not tool.strict))
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if others := without_annotations(schema).keys() - _TAGGED_KEYWORDS:
            problem = (
                f"this model's format cannot enforce {min(others)} on the arguments as a whole"
            )
            raise RequestError("tools", f"{tool.name}: {problem}")
        expressions = []
        for key in dict.fromkeys([*properties, *required]):
            if tags.key_close in key:
                raise RequestError("tools", f"{tool.name}: a key must not hold {tags.key_close}")
            opening = self._literal(tags.key_open + key + tags.key_close + tags.value_open)
            text = f"{opening} {self._value(tool, key, tags)}"
            expressions.append(text if key in required else f"({text})?")
        return self.rule(" ".join(expressions) or '""')

    def _value(self, tool: Tool, key: str, tags: Tags) -> str:
        """With its closing tag."""
        strings, close = tool.bare_strings(key), tags.value_close.strip()
        if strings is None:
            value = self.part(_json_schema(_argument_schema(tool.parameters, key), not tool.strict))
        elif strings:
            value = self.rule(_one_of(strings + ["null"] * ("null" in tool.types(key))), "WORD")
        else:
            return f"{self._through(close)} {self._literal(tags.value_close.partition(close)[2])}"
        return f"{value} {self._literal(tags.value_close)}"

    def _literal(self, text: str) -> str:
        """A mark that is a token of its own is named by its id, since no text may match it."""
        expressions, run = [], ""
        for piece in _CUT.split(text):
            if piece == "$index" or (piece in self._added and MARK.fullmatch(piece)):
                symbol = "/[0-9]{1,4}/" if piece == "$index" else f"<[{self._added[piece]}]>"
                expressions += [_quoted(run) if run else "", symbol]
                run = ""
            else:
                run += piece
        return " ".join([*expressions, _quoted(run) if run else ""]).strip()

    def _free_of(self, mark: str) -> str:
        """Any text without the mark. Spelt out in other tokens, it would still count as one."""
        return self.rule(f"{_ANY} & ~({_ANY} {_quoted(mark)} {_ANY})", "TEXT")

    def _through(self, mark: str) -> str:
        """Any text, up to and with the first such mark."""
        if mark in self._added:
            return f"{self._free_of(mark)} {self._literal(mark)}"
        return self.rule(f"{_ANY} {_quoted(mark)}", options="[lazy]")

"""Translating a structural tag, xgrammar's description of a whole answer, into a grammar.

llguidance's lexer never backtracks, so free text must know what ends it. Each format is therefore
written together with its `ends`: the texts, one of which closes it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ..text.conversation import Tool
from ..text.tool_formats import MARKER, TOOL_FORMATS
from .grammar_builder import ANY_TEXT, GrammarBuilder, quote

_MAX_MARKERS = 32  # that one stretch of free text looks out for
_MAX_FREE_TEXTS = 64
_STYLE_FORMATS = {"qwen_xml": TOOL_FORMATS["qwen3.5"], "glm_xml": TOOL_FORMATS["glm"]}
_END_OF_ANSWER = ("",)

_Ends = tuple[str, ...] | None  # None if something other than a fixed text follows


class _Node(Struct, forbid_unknown_fields=True, tag_field="type"):
    pass


class _ConstString(_Node, tag="const_string"):
    value: str


class _JsonSchema(_Node, tag="json_schema"):
    json_schema: bool | dict[str, Any]
    style: Literal["json", "qwen_xml", "glm_xml"] = "json"


class _Regex(_Node, tag="regex"):
    pattern: str


class _AnyText(_Node, tag="any_text"):
    excludes: tuple[str, ...] = ()


class _Sequence(_Node, tag="sequence"):
    elements: list[_Format]


class _Or(_Node, tag="or"):
    elements: list[_Format]


class _Optional(_Node, tag="optional"):
    content: _Format


class _Star(_Node, tag="star"):
    content: _Format


class _Plus(_Node, tag="plus"):
    content: _Format


class _Tag(_Node, tag="tag"):
    begin: str
    content: _Format
    end: str | tuple[str, ...]


class _TriggeredTags(_Node, tag="triggered_tags"):
    triggers: tuple[str, ...]
    tags: list[_Tag]
    at_least_one: bool = False  # the answer begins with a tag
    stop_after_first: bool = False
    excludes: tuple[str, ...] = ()


class _TagsWithSeparator(_Node, tag="tags_with_separator"):
    tags: list[_Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


_Format = (
    _ConstString
    | _JsonSchema
    | _Regex
    | _AnyText
    | _Sequence
    | _Or
    | _Optional
    | _Star
    | _Plus
    | _Tag
    | _TriggeredTags
    | _TagsWithSeparator
)


class _Structure(Struct, forbid_unknown_fields=True):
    begin: str
    schema: bool | dict[str, Any]
    end: str


class _StructuralTag(_Node, tag="structural_tag"):
    """It has either `format`, or the older `structures` and `triggers`."""

    format: _Format | None = None
    structures: list[_Structure] | None = None
    triggers: tuple[str, ...] = ()


def write_structural_tag(builder: GrammarBuilder, text: str, stop_ids: Collection[int]) -> str:
    """Return the Lark expression of a structural tag, given as JSON. Raises ValueError."""
    tag = msgspec.convert(json.loads(text), _StructuralTag)
    root = tag.format
    if (root is None) == (tag.structures is None) or (root and tag.triggers):
        raise ValueError("a structural tag needs either format, or structures and triggers")
    if root is None:
        structures = tag.structures or []
        tags = [_Tag(item.begin, _JsonSchema(item.schema), item.end) for item in structures]
        root = _TriggeredTags(tag.triggers, tags)
    return _TagWriter(builder, stop_ids).write(root, _END_OF_ANSWER)


class _TagWriter:
    """Writes the formats of one structural tag."""

    def __init__(self, builder: GrammarBuilder, stop_ids: Collection[int]) -> None:
        self._builder = builder
        added = builder.added_tokens.items()
        self._stop_markers = [text for text, token in added if token in stop_ids]
        self._markers = {text: token for text, token in added if MARKER.fullmatch(text)}
        self._free_texts: dict[tuple[tuple[str, ...], tuple[str, ...]], _FreeText] = {}

    def write(self, node: _Format, ends: _Ends) -> str:
        """Return a rule that matches the format, and then one of its ends."""
        builder = self._builder
        match node:
            case _AnyText():
                return self._free_text(node.excludes, ends).through_end()
            case _Sequence():
                return self._sequence(node.elements, ends)
            case _Or():
                return self._any_of([self.write(element, ends) for element in node.elements])
            case _Optional():
                return self._any_of([self.write(node.content, ends), self._close(ends)])
            case _Tag():
                return self._tag(node, ends)
            case _TriggeredTags():
                return self._triggered_tags(node, ends)
            case _JsonSchema() if node.style != "json":
                return self._tagged_arguments(node, ends)
            case _JsonSchema():
                body = builder.json_schema(node.json_schema, lenient=False)
            case _ConstString():
                body = builder.literal(self._without_stop_token(node.value))
            case _Regex():
                body = builder.regex(node.pattern)
            case _Star():
                body = f"{self.write(node.content, None)}*"
            case _Plus():
                body = f"{self.write(node.content, None)}+"
            case _TagsWithSeparator():
                body = self._tags_with_separator(node)
        return builder.add_rule(f"{body} {self._close(ends)}")

    def _sequence(self, elements: list[_Format], ends: _Ends) -> str:
        parts = []
        pending = elements[::-1]
        while pending:
            element = pending.pop()
            following = pending[-1] if pending else None
            if isinstance(following, _ConstString) and following.value:
                pending.pop()
                parts.append(self.write(element, (self._without_stop_token(following.value),)))
            elif following is None:
                return self._builder.add_rule(" ".join([*parts, self.write(element, ends)]))
            else:
                parts.append(self.write(element, None))
        return self._builder.add_rule(" ".join([*parts, self._close(ends)]))

    def _tag(self, tag: _Tag, outer_ends: _Ends, num_matched: int = 0) -> str:
        """Match a tag, of whose `begin` the first `num_matched` characters have been matched."""
        ends = (tag.end,) if isinstance(tag.end, str) else tag.end
        begin = self._builder.literal(tag.begin[num_matched:])
        if not any(ends):
            return self._builder.add_rule(f"{begin} {self.write(tag.content, outer_ends)}")
        content = self.write(tag.content, tuple(map(self._without_stop_token, ends)))
        return self._builder.add_rule(f"{begin} {content} {self._close(outer_ends)}")

    def _tags_with_separator(self, node: _TagsWithSeparator) -> str:
        tag = self._any_of([self._tag(tag, None) for tag in node.tags])
        separator = self._builder.literal(node.separator)
        tags = tag if node.stop_after_first else f"{tag} ({separator} {tag})*"
        return tags if node.at_least_one else f"({tags})?"

    def _triggered_tags(self, node: _TriggeredTags, ends: _Ends) -> str:
        if not all(node.triggers) or len(node.triggers) > _MAX_MARKERS:
            raise ValueError(f"give at most {_MAX_MARKERS} triggers, and none that is empty")
        for tag in node.tags:
            if not tag.begin.startswith(node.triggers):
                raise ValueError(f"no trigger begins the tag {tag.begin[:100]!r}")
        # What follows a tag that must be the last is known.
        tag_ends = ends if node.stop_after_first else None
        first = ""
        if node.at_least_one:
            first = self._any_of([self._tag(tag, tag_ends) for tag in node.tags])
            if node.stop_after_first:
                return first
        text = self._free_text(node.excludes, ends, node.triggers)
        alternatives = []
        for tag in node.tags:
            trigger = min(filter(tag.begin.startswith, node.triggers), key=len)
            begins_with_token = isinstance(self._builder.split(tag.begin)[0], int)
            before, num_matched = text.until("" if begins_with_token else trigger)
            alternatives.append(f"{before} {self._tag(tag, tag_ends, num_matched)}")
        text_and_tag = self._any_of(alternatives)
        if node.stop_after_first:
            return self._any_of([text_and_tag, text.through_end()])
        return self._builder.add_rule(f"{first} {text_and_tag}* {text.through_end()}")

    def _tagged_arguments(self, node: _JsonSchema, ends: _Ends) -> str:
        """Match arguments in tags. The client parses them, and takes no string to be quoted."""
        tags = _STYLE_FORMATS[node.style].tags
        assert tags
        schema = node.json_schema if isinstance(node.json_schema, dict) else {}
        properties = msgspec.convert(schema.get("properties", {}), dict[str, Any])
        msgspec.convert(schema.get("required", []), list[str])
        tool = Tool(name=node.style, description="", parameters=schema, strict=True)
        for key in properties:
            if "string" in tool.argument_types(key) and tool.unquoted_values(key) is None:
                raise ValueError(f"{node.style} cannot enforce the schema of the string {key}")
        if ends and tags.value_close.endswith("\n"):  # the model writes this newline only once
            ends = tuple(end.removeprefix("\n") for end in ends)
        arguments = self._builder.tagged_arguments(tool, tags)
        return self._builder.add_rule(f"{arguments} {self._close(ends)}")

    def _free_text(
        self, excludes: tuple[str, ...], ends: _Ends, triggers: tuple[str, ...] = ()
    ) -> _FreeText:
        if ends is None:
            raise ValueError("free text must end the answer, or be followed by a fixed text")
        key = ((*triggers, *excludes), ends)
        if key not in self._free_texts:
            if len(self._free_texts) == _MAX_FREE_TEXTS:
                raise ValueError(f"a tag takes at most {_MAX_FREE_TEXTS} kinds of free text")
            self._free_texts[key] = _FreeText(self._builder, self._markers, *key)
        return self._free_texts[key]

    def _close(self, ends: _Ends) -> str:
        return self._any_of([self._builder.literal(end) for end in ends or _END_OF_ANSWER])

    def _any_of(self, expressions: list[str]) -> str:
        if not expressions:
            raise ValueError("a list of tags or alternatives must not be empty")
        return self._builder.add_rule(" | ".join(item or quote("") for item in expressions))

    def _without_stop_token(self, text: str) -> str:
        """Drop a stop token from a text's end. A worker allows it wherever the grammar may end."""
        for marker in self._stop_markers:
            text = text.removesuffix(marker)
        return text


class _FreeText:
    """Any text and marker tokens, without any of some strings.

    A string is recognised by its start: its first run of plain text, or else its first token and
    the run after that. So the text may be narrower than the tag allows, and is never wider.
    """

    def __init__(
        self,
        builder: GrammarBuilder,
        markers: dict[str, int],
        excluded: tuple[str, ...],
        ends: tuple[str, ...],
    ) -> None:
        strings = list(dict.fromkeys(filter(None, [*excluded, *ends])))
        if len(strings) > _MAX_MARKERS:
            raise ValueError(f"free text takes at most {_MAX_MARKERS} triggers, excludes and ends")
        self._builder = builder
        self._ends = ends
        self._banned_texts: set[str] = set()  # anywhere in a run, also if tokens are spelt out
        self._banned_after: dict[int, list[str]] = {}  # by token, how its next run cannot begin
        for string in strings:
            first, *rest = builder.split(string)
            if isinstance(first, str):
                self._banned_texts.add(first)
                continue
            self._banned_texts.add(string)
            # If the string ends with another from one of its tokens on, that one rules it out.
            suffixes = (other for other in strings if other != string and string.endswith(other))
            if not any(isinstance(builder.split(other)[0], int) for other in suffixes):
                run = rest[0] if rest and isinstance(rest[0], str) else ""
                self._banned_after.setdefault(first, []).append(run)
        banned = re.compile("|".join(map(re.escape, self._banned_texts)) or "(?!)")
        allowed_ids = frozenset(token for text, token in markers.items() if not banned.search(text))
        self._free_ids = allowed_ids - self._banned_after.keys()
        self._rules: dict[str | None, str] = {}  # by the run of plain text with which each ends

    def through_end(self) -> str:
        """Match the text, and then one of its ends."""
        alternatives = []
        for end in self._ends:
            before, num_matched = self.until(end)
            alternatives.append(f"{before} {self._builder.literal(end[num_matched:])}")
        return self._builder.add_rule(" | ".join(alternatives))

    def until(self, string: str) -> tuple[str, int]:
        """Match the text before one of the strings. Also return how much of that it matches."""
        first = self._builder.split(string)[0] if string else None
        last_run = first if isinstance(first, str) else None
        if last_run not in self._rules:
            self._rules[last_run] = self._write(last_run)
        return self._rules[last_run], len(last_run or "")

    def _write(self, ending: str | None) -> str:
        # One lazy lexeme must match the last run and its ending, or the run would swallow that.
        expression = self._run(ending, [])
        later_runs = self._token_and_run(ending)
        if later_runs and ending:
            expression += f" | {self.until('')[0]} ({later_runs})"
        elif later_runs:
            expression += f" ({later_runs})*"
        return self._builder.add_rule(expression)

    def _token_and_run(self, ending: str | None) -> str:
        """Match a marker token and the run after it. The result is empty if no token is allowed."""
        alternatives = []
        if self._free_ids:
            alternatives.append(f"<[{_write_ranges(self._free_ids)}]> {self._run(ending, [])}")
        for token, starts in self._banned_after.items():
            if all(starts):
                alternatives.append(f"<[{token}]> {self._run(ending, starts)}")
        return " | ".join(alternatives)

    def _run(self, ending: str | None, banned_starts: list[str]) -> str:
        """Match a run of plain text, through the first occurrence of `ending` if that is given."""
        # Only the run's very end may complete a banned text.
        after = "/(?s:.+)/" if ending else ANY_TEXT
        terms = [f"({ANY_TEXT} {quote(ending)})" if ending else ANY_TEXT]
        terms += [f"~({ANY_TEXT} {quote(text)} {after})" for text in sorted(self._banned_texts)]
        terms += [f"~({quote(start)} {ANY_TEXT})" for start in banned_starts]
        run = self._builder.add_rule(" & ".join(terms), prefix="TEXT")
        return self._builder.add_rule(run, options="[lazy]") if ending else run


def _write_ranges(tokens: frozenset[int]) -> str:
    starts = sorted(token for token in tokens if token - 1 not in tokens)
    ends = sorted(token for token in tokens if token + 1 not in tokens)
    return ",".join(f"{start}-{end}" for start, end in zip(starts, ends, strict=True))

"""A streaming parser that divides a chat answer's text into reasoning, content and tool calls.

Text that only looks like the start of a call stays content. A call is reported as soon as its name
is known, so a call that is cut short has unfinished arguments.
"""

from __future__ import annotations

import ast
import functools
import json
from dataclasses import dataclass, field
from typing import Any

import regex

from .conversation import ResponseSyntax, Tool, json_type
from .scanner import Scan, Scanner
from .tool_formats import HARMONY, MARKER, ArgumentTags

_SPACE = r"\s{0,64}"
_NAME = r"[\w.\-]{1,128}"
_FORMAT_PIECE = regex.compile(rf"{MARKER.pattern}|\$\w+|\w+|\S")
_NEWLINE = regex.compile(r"\n")
_BEFORE_CALL_LIST = regex.compile(rf"{_SPACE}(?=\[{_SPACE}(?:{_NAME}\(|\{{))")
_BEFORE_OBJECT = regex.compile(rf"{_SPACE}(?=\{{)")
_HARMONY_HEADER = regex.compile(
    r"\s?(?:<\|start\|>|<\|channel\|>|to=).{0,256}?<\|message\|>", regex.DOTALL
)
_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}


@dataclass
class ToolCallDelta:
    """A streamed part of one tool call."""

    index: int
    name: str | None  # only in a call's first delta
    arguments: str = ""


@dataclass
class MessageDelta:
    """What one chunk of text adds to the assistant's message."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ResponseParser:
    """Parses one answer. The `_parse` methods are generators that wait for `feed` to bring text."""

    def __init__(self, syntax: ResponseSyntax) -> None:
        self._syntax = syntax
        self._format = syntax.tool_format
        self._scanner = Scanner()
        self._delta = MessageDelta()
        self._num_calls = 0
        self._num_complete_calls = 0
        # Trailing whitespace is held back, since it is dropped after reasoning and around calls.
        self._held_space = ""
        self._has_reasoning = False
        self._scan = self._parse_harmony() if self._format is HARMONY else self._parse_answer()

    @property
    def has_complete_calls(self) -> bool:
        """Whether the answer has tool calls, and all of them are complete."""
        return 0 < self._num_calls == self._num_complete_calls

    def feed(self, text: str, is_last: bool) -> MessageDelta:
        """Add a chunk of text, and return the parts of the message that are now certain."""
        self._scanner.text += text
        self._scanner.ended = is_last
        next(self._scan, None)
        delta = self._delta
        self._delta = MessageDelta()
        return delta

    def _parse_answer(self) -> Scan[None]:
        syntax = self._syntax
        scanner = self._scanner
        reasoning = syntax.reasoning_format
        if reasoning and (syntax.opened_by_prompt or (yield from self._skip(reasoning.open))):
            yield from scanner.read_through([reasoning.close], self._emit_reasoning)
            self._held_space = ""
            while (yield from scanner.match(_NEWLINE)):
                pass
        if syntax.tools:
            trigger = self._format.trigger
            if syntax.has_structured_output or not trigger:  # calls can only come first
                yield from self._parse_calls()
            else:
                while (yield from scanner.read_until([trigger], self._emit_content)):
                    if not (yield from self._parse_calls()):
                        self._emit_content(scanner.take(len(trigger)))
        yield from scanner.read_until([], self._emit_content)
        if not self._num_calls:
            self._delta.content += self._held_space

    def _parse_harmony(self) -> Scan[None]:
        """Parse gpt-oss's answer, which is a series of messages with headers."""
        scanner = self._scanner
        while scanner.text or not scanner.ended:
            match = yield from scanner.match(_HARMONY_HEADER)
            if not match and "<|" in scanner.text and _is_partial_header(scanner.text):
                return  # the answer was cut short inside a header
            header = match[0] if match else ""
            function = regex.search(rf"to=functions\.({_NAME})", header)
            if function and self._syntax.tools:
                self._begin_call(function[1])
                has_object = yield from scanner.match(_BEFORE_OBJECT)
                if has_object and (yield from scanner.read_bracketed(self._emit_arguments)):
                    self._num_complete_calls += 1
                sink = _discard if self.has_complete_calls else self._emit_arguments
            elif "<|channel|>analysis" in header or "to=" in header:
                sink = self._emit_reasoning
                self._held_space = "\n"
            else:
                sink = self._emit_content
            is_content = sink == self._emit_content
            # Under a grammar, the content is the last message, even if it quotes an end marker.
            ends = () if is_content and self._syntax.has_structured_output else _HARMONY_ENDS
            if (yield from scanner.read_through(ends, sink)):
                self._held_space = ""
            elif is_content:
                self._delta.content += self._held_space

    def _parse_calls(self) -> Scan[bool]:
        """Parse the calls that come next. If there is none, read nothing and return False."""
        num_calls_before = self._num_calls
        skipped = ""  # text that is put back unless a call follows it
        for marker in self._format.ignored_markers:
            skipped += (yield from self._skip(marker)) or ""
        start = yield from self._skip(self._format.start)
        if start is not None:
            skipped += start
            while (yield from self._parse_call()):
                skipped = (yield from self._skip(self._format.between)) or ""
        self._scanner.put_back(skipped)
        if self._num_calls == num_calls_before:
            return False
        for text in (self._format.end, *self._format.ignored_markers):
            yield from self._skip(text)
        return True

    def _parse_call(self) -> Scan[bool]:
        tags = self._format.tags
        followed_by = (tags.key_open, _first_marker(self._format.tail)) if tags else ("{",)
        pattern = _compile_format(self._format.head, self._format.extra_pattern, followed_by)
        head = yield from self._scanner.match(pattern)
        if head is None:
            return (yield from self._parse_irregular_call())
        name = head["name"]
        if not self._may_call(name):
            self._scanner.put_back(head[0])
            return False
        self._begin_call(name)
        if tags:
            complete = yield from self._parse_tagged_arguments(tags, self._syntax.tools.get(name))
        else:
            complete = yield from self._scanner.read_bracketed(self._emit_arguments)
        if complete:
            self._num_complete_calls += 1
        for text in regex.split(f"({MARKER.pattern})", self._format.tail):  # any may be missing
            yield from self._skip(text)
        return True

    def _parse_irregular_call(self) -> Scan[bool]:
        """Parse a JSON call with other keys or another key order, or Llama's list of calls."""
        scanner = self._scanner
        before_brace, brace, _ = self._format.head.partition("{")
        opening = None
        if brace:
            opening = yield from scanner.match(_compile_format(before_brace, followed_by=("{",)))
        if not opening and not self._format.trigger:
            opening = yield from scanner.match(_BEFORE_CALL_LIST)
        if not opening:
            return False
        pieces: list[str] = []
        yield from scanner.read_bracketed(pieces.append)
        text = "".join(pieces)
        calls = _decode_calls(text)
        if not calls or not all(self._may_call(name) for name, _ in calls):
            scanner.put_back(opening[0] + text)
            return False
        for name, arguments in calls:
            self._begin_call(name)
            self._emit_arguments(arguments)
            self._num_complete_calls += 1
        yield from self._skip(self._format.tail.partition("}")[2])
        return True

    def _parse_tagged_arguments(self, tags: ArgumentTags, tool: Tool | None) -> Scan[bool]:
        """Emit tagged arguments as a JSON object. Returns False if the text ends inside them."""
        scanner = self._scanner
        tool = tool or Tool(name="", description="", parameters={})
        markers = [tags.key_open, _first_marker(self._format.tail)]
        value_open = _NEWLINE if tags.value_open.isspace() else _compile_format(tags.value_open)
        separator = ""
        self._emit_arguments("{")
        while True:
            marker = yield from scanner.read_until(markers, _discard)
            if marker is None:
                return False
            if marker != tags.key_open:
                self._emit_arguments("}")
                return True
            scanner.take(len(tags.key_open))
            key_pieces: list[str] = []
            if not (yield from scanner.read_through([tags.key_close], key_pieces.append)):
                return False
            key = "".join(key_pieces)
            self._emit_arguments(f"{separator}{_to_json(key)}: ")
            yield from scanner.match(value_open)
            if not (yield from self._parse_tagged_value(tags, tool, key)):
                return False
            separator = ", "

    def _parse_tagged_value(self, tags: ArgumentTags, tool: Tool, key: str) -> Scan[bool]:
        """Emit one tagged value as JSON. Only a value that must be a string can be streamed."""
        ends = (tags.value_close.rstrip(), tags.value_close.strip())
        types = tool.argument_types(key)
        is_json = self._syntax.constrains_calls and tool.unquoted_values(key) is None
        if types == {"string"} and not is_json:
            self._emit_arguments('"')
            if not (yield from self._scanner.read_through(ends, self._emit_escaped_string)):
                return False
            self._emit_arguments('"')
            return True
        pieces: list[str] = []
        while end := (yield from self._scanner.read_through(ends, pieces.append)):
            value = _tagged_value_to_json("".join(pieces), types, is_json)
            if value:
                self._emit_arguments(value)
                return True
            pieces.append(end)  # the closing tag stood inside a JSON string
        return False

    def _skip(self, text: str) -> Scan[str | None]:
        """Read this part of the format if it comes next, and return it as the model spelt it."""
        match = yield from self._scanner.match(_compile_format(text, self._format.extra_pattern))
        return match[0] if match else None

    def _may_call(self, name: str) -> bool:
        """After a trigger marker, any name makes a call. Plain JSON must name an offered tool."""
        return bool(self._format.trigger) or name in self._syntax.tools

    def _begin_call(self, name: str) -> None:
        self._num_calls += 1
        self._held_space = ""
        if self._syntax.parallel_tool_calls or self._num_calls == 1:
            self._delta.calls.append(ToolCallDelta(self._num_calls - 1, name))

    def _emit_arguments(self, text: str) -> None:
        if text and (self._syntax.parallel_tool_calls or self._num_calls == 1):
            if not self._delta.calls:
                self._delta.calls.append(ToolCallDelta(self._num_calls - 1, name=None))
            self._delta.calls[-1].arguments += text

    def _emit_escaped_string(self, text: str) -> None:
        self._emit_arguments(_to_json(text)[1:-1])

    def _emit_reasoning(self, text: str) -> None:
        text = self._hold_trailing_space(text)
        self._delta.reasoning += text if self._has_reasoning else text.lstrip()
        if text:
            self._has_reasoning = True

    def _emit_content(self, text: str) -> None:
        self._delta.content += self._hold_trailing_space(text) if self._syntax.tools else text

    def _hold_trailing_space(self, text: str) -> str:
        """Return the text that can be released: up to its last character that is not a space."""
        stripped = text.rstrip()
        if not stripped:
            self._held_space += text
            return ""
        released = self._held_space + stripped
        self._held_space = text[len(stripped) :]
        return released


@functools.cache
def _compile_format(
    text: str, extra_pattern: str = "", followed_by: tuple[str, ...] = ()
) -> regex.Pattern[str]:
    """Compile a part of a format into a pattern that allows any spacing.

    If `followed_by` is given, one of its strings must come next, and is not part of the match.
    """
    slots = {"$name": f"(?P<name>{_NAME})", "$index": r"\d{1,9}", "$extra": f"(?:{extra_pattern})?"}
    pieces = [slots.get(piece) or regex.escape(piece) for piece in _FORMAT_PIECE.findall(text)]
    if followed_by:
        pieces.append(f"(?={'|'.join(map(regex.escape, followed_by))})")
    return regex.compile("".join(f"(?>{_SPACE}){piece}" for piece in pieces))


def _is_partial_header(text: str) -> bool:
    return _HARMONY_HEADER.match(text, partial=True) is not None


def _first_marker(text: str) -> str:
    return MARKER.findall(text)[0]


def _discard(text: str) -> None:
    pass


def _to_json(value: Any) -> str:
    """Serialise a value. Raises ValueError for what JSON or UTF-8 cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _tagged_value_to_json(text: str, types: set[str], is_json: bool) -> str | None:
    """Convert a tagged value, which is an unquoted string unless its schema allows another type.

    With `is_json`, a grammar made the model write JSON, and None means that it is not complete yet.
    """
    stripped = text.strip()
    json_text = _PYTHON_TO_JSON.get(stripped, stripped)
    try:
        value = json.loads(json_text)
        if is_json:
            return json_text
        if not isinstance(value, str) and ("string" not in types or json_type(value) in types):
            return _to_json(value)
    except (ValueError, RecursionError):
        if is_json:
            return None
    return _to_json(text)


def _decode_calls(text: str) -> list[tuple[str, str]]:
    """Return the name and JSON arguments of each call in a JSON value or a Python list.

    The result is empty unless the text consists of calls and nothing else.
    """
    malformed = (ValueError, TypeError, KeyError, AttributeError, SyntaxError)
    nested_too_deeply = (RecursionError, MemoryError)
    try:
        if regex.match(rf"\[\s*{_NAME}\(", text):
            tree: Any = ast.parse(text, mode="eval")
            return [_decode_python_call(call) for call in tree.body.elts]
        value = json.loads(text)
        items = value if isinstance(value, list) else [value]
        return [_decode_json_call(item) for item in items]
    except (*malformed, *nested_too_deeply):
        return []


def _decode_json_call(item: dict[str, Any]) -> tuple[str, str]:
    arguments = item.get("arguments", item.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    known_keys = item.keys() <= {"name", "arguments", "parameters", "type", "id"}
    if not (known_keys and regex.fullmatch(_NAME, item["name"]) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return item["name"], _to_json(arguments)


def _decode_python_call(call: ast.Call) -> tuple[str, str]:
    if call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError("an argument has no name")
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return ast.unparse(call.func), _to_json(arguments)

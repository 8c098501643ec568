"""Parsing tool calls in any format but gpt-oss's, whose calls are messages of their own.

Without a grammar, models leave out tags. A missing tag is supplied only where the text around it
has one reading. Under a grammar nothing is missing, so nothing is supplied.
"""

from __future__ import annotations

import ast
import functools
import json
from typing import Any

import regex

from .conversation import ResponseSyntax, Tool, json_type
from .message_builder import MessageBuilder
from .scanner import Scan, Scanner, Sink
from .tool_formats import MARKER, ArgumentTags

NAME = r"[\w.\-]{1,128}"
SPACE = r"\s{0,64}"
NEWLINE = regex.compile(r"\n")

_FORMAT_PIECE = regex.compile(rf"{MARKER.pattern}|\$\w+|\w+|\S")
_BEFORE_CALL_LIST = regex.compile(rf"{SPACE}(?=\[{SPACE}(?:{NAME}\(|\{{))")
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}
_UNKNOWN_TOOL = Tool(name="", description="", parameters={})


class CallParser:
    """Reads calls from a scanner into a message. Its methods are generators, as a scanner's are."""

    def __init__(self, syntax: ResponseSyntax, scanner: Scanner, message: MessageBuilder) -> None:
        self._syntax = syntax
        self._format = syntax.tool_format
        self._scanner = scanner
        self._message = message
        self._trigger = self._format.trigger or ""
        # How far an attempt read that found no call. To look there again would take quadratic time.
        self.searched_until = 0

    def call_follows(self) -> Scan[bool]:
        """Return whether a call, with or without its trigger, begins next. Reads nothing."""
        patterns = [self._compile_head(self._format.start + self._format.head)]
        patterns.append(self._compile_head(self._format.bare_head))
        if "{" in self._format.head:
            before_brace = (self._format.start + self._format.head).partition("{")[0]
            patterns.append(compile_format(before_brace, followed_by=("{",)))
        for pattern in patterns:
            if match := (yield from self._scanner.match(pattern)):
                self._scanner.put_back(match[0])
                return True
        return False

    def parse_calls(self) -> Scan[bool]:
        """Parse the calls that come next. If there is none, read nothing and return False."""
        skipped = ""
        for marker in self._format.ignored_markers:
            skipped += (yield from self._skip(marker)) or ""
        start = yield from self._skip(self._format.start)
        if start is None or not (yield from self._parse_call()):
            self._scanner.put_back(skipped + (start or ""))
            return False
        yield from self._parse_later_calls()
        return True

    def parse_bare_calls(self) -> Scan[bool]:
        """Do as `parse_calls` does, for calls whose trigger is missing."""
        head = yield from self._scanner.match(self._compile_head(self._format.bare_head))
        if head is None:
            return False
        if head["name"] not in self._syntax.tools:
            self._scanner.put_back(head[0])
            return False
        yield from self._parse_arguments(head["name"])
        yield from self._parse_later_calls()
        return True

    def _parse_later_calls(self) -> Scan[None]:
        while True:
            between = yield from self._skip(self._format.between)
            if not (yield from self._parse_call()):
                self._scanner.put_back(between or "")
                break
        for text in (self._format.end, *self._format.ignored_markers):
            yield from self._skip(text)

    def _parse_call(self) -> Scan[bool]:
        head = yield from self._scanner.match(self._compile_head(self._format.head))
        if head is None:
            return (yield from self._parse_irregular_call())
        if not self._may_call(head["name"]):
            self._scanner.put_back(head[0])
            return False
        yield from self._parse_arguments(head["name"])
        return True

    def _parse_arguments(self, name: str) -> Scan[None]:
        """Parse what follows a call's head."""
        self._message.begin_call(name)
        tags = self._format.tags
        if tags:
            tool = self._syntax.tools.get(name, _UNKNOWN_TOOL)
            complete = yield from self._parse_tagged_arguments(tags, tool)
        else:
            complete = yield from self._scanner.read_value(self._message.add_arguments)
        if complete:
            self._message.complete_call()
        yield from self._skip_tail()

    def _parse_irregular_call(self) -> Scan[bool]:
        """Parse a JSON call with other keys or another key order, or Llama's list of calls."""
        scanner = self._scanner
        before_brace, brace, _ = self._format.head.partition("{")
        opening = None
        if brace:
            opening = yield from scanner.match(compile_format(before_brace, followed_by=("{",)))
        if not opening and not self._trigger:
            opening = yield from scanner.match(_BEFORE_CALL_LIST)
        if not opening:
            return False
        pieces: list[str] = []
        yield from scanner.read_value(pieces.append)
        text = "".join(pieces)
        calls = _decode_calls(text)
        if not calls or not all(self._may_call(name) for name, _ in calls):
            self.searched_until = scanner.num_read
            scanner.put_back(opening[0] + text)
            return False
        for name, arguments in calls:
            self._message.begin_call(name)
            self._message.add_arguments(arguments)
            self._message.complete_call()
        yield from self._skip(self._format.tail.partition("}")[2])
        return True

    def _parse_tagged_arguments(self, tags: ArgumentTags, tool: Tool) -> Scan[bool]:
        """Emit tagged arguments as a JSON object. Returns False if the text is cut inside them."""
        scanner = self._scanner
        emit = self._message.add_arguments
        markers = (tags.key_open, *self._format.tail_markers, self._trigger)
        value_open = NEWLINE if tags.value_open.isspace() else compile_format(tags.value_open)
        keys: set[str] = set()
        emit("{")
        while True:
            skipped: list[str] = []
            marker = yield from scanner.read_until(markers, skipped.append)
            if marker is None and scanner.was_cut:
                return False
            if marker != tags.key_open:
                if marker not in self._format.tail_markers:  # so the call ended before this text
                    scanner.put_back("".join(skipped))
                emit("}")
                return True
            scanner.take(len(tags.key_open))
            key_pieces: list[str] = []
            if not (yield from scanner.read_through((tags.key_close,), key_pieces.append)):
                return False
            key = "".join(key_pieces)
            emit(f"{', ' if keys else ''}{_to_json(key)}: ")
            keys.add(key)
            yield from scanner.match(value_open)
            if not (yield from self._parse_tagged_value(tags, tool, key, keys)):
                return False

    def _parse_tagged_value(
        self, tags: ArgumentTags, tool: Tool, key: str, given_keys: set[str]
    ) -> Scan[bool]:
        """Emit one tagged value as JSON. Only a value that must be a string can be streamed."""
        emit = self._message.add_arguments
        types = tool.argument_types(key)
        is_json = self._syntax.constrains_calls and tool.unquoted_values(key) is None
        if types == {"string"} and not is_json:
            emit('"')
            if not (yield from self._read_tagged_text(tags, tool, given_keys, self._emit_escaped)):
                return False
            emit('"')
            return True
        pieces: list[str] = []
        if is_json:  # the closing tag may stand inside one of its strings
            yield from self._scanner.read_value(pieces.append)
        if not (yield from self._read_tagged_text(tags, tool, given_keys, pieces.append)):
            return False
        emit(_tagged_value_to_json("".join(pieces), types, is_json))
        return True

    def _read_tagged_text(
        self, tags: ArgumentTags, tool: Tool, given_keys: set[str], sink: Sink
    ) -> Scan[bool]:
        """Pass a value's text to `sink`, and return whether it ended before the answer did."""
        scanner = self._scanner
        closers = (tags.value_close.rstrip(), tags.value_close.strip())
        later_tags: list[str] = []
        if not self._syntax.constrains_calls:
            later_tags = [tags.key_open, *self._format.tail_markers]
        markers = (*closers, *later_tags, *(f"\n{tag}" for tag in later_tags))
        while marker := (yield from scanner.read_until(markers, sink)):
            if marker in closers:
                scanner.take(len(marker))
                if self._syntax.constrains_calls or not (
                    yield from self._closes_again(tags, marker)
                ):
                    return True
                sink(marker)
                continue
            # Either the closing tag is missing, or the value quotes a tag, as a file's text may.
            if marker.endswith(tags.key_open):
                has_ended = yield from self._new_key_follows(tags, tool, given_keys)
            else:
                has_ended = yield from self._call_ends_next()
            if has_ended:
                return True
            sink(scanner.take(len(marker)))
        return False

    def _closes_again(self, tags: ArgumentTags, closer: str) -> Scan[bool]:
        """Return whether the value has a later closing tag, so that it only quoted this one.

        A closing tag that is merely written twice does not count. Reads nothing.
        """
        closing_tag = tags.value_close.strip()
        markers = (closing_tag, tags.key_open, *self._format.tail_markers, self._trigger)
        pieces: list[str] = []
        marker = yield from self._scanner.read_until(markers, pieces.append)
        text = "".join(pieces)
        self._scanner.put_back(text)
        is_repeat = closer == tags.value_close.rstrip() and not text.strip()
        return marker == closing_tag and not is_repeat

    def _new_key_follows(self, tags: ArgumentTags, tool: Tool, given_keys: set[str]) -> Scan[bool]:
        """Return whether one of the tool's arguments that is still missing begins next."""
        pattern = compile_format(f"{tags.key_open}$name{tags.key_close}")
        match = yield from self._scanner.match(pattern)
        if match is None:
            return False
        self._scanner.put_back(match[0])
        return match["name"] not in given_keys and tool.has_argument(match["name"])

    def _call_ends_next(self) -> Scan[bool]:
        """Return whether a call's tail comes next, and then another call or the answer's end."""
        scanner = self._scanner
        text = yield from self._skip_tail()
        text += yield from scanner.read_space()
        if (yield from scanner.at_end()):
            ends = not scanner.was_cut
        else:
            ends = yield from self.call_follows()
        scanner.put_back(text)
        return ends

    def _skip_tail(self) -> Scan[str]:
        """Read and return a call's tail, of which any part may be missing."""
        skipped = ""
        for text in self._format.tail_parts:
            skipped += (yield from self._skip(text)) or ""
        return skipped

    def _skip(self, text: str) -> Scan[str | None]:
        """Read this part of the format if it comes next, and return it as the model spelt it."""
        match = yield from self._scanner.match(compile_format(text, self._format.extra_pattern))
        return match[0] if match else None

    def _compile_head(self, head: str) -> regex.Pattern[str]:
        tags = self._format.tags
        followed_by = (tags.key_open, *self._format.tail_markers) if tags else ("{",)
        return compile_format(head, self._format.extra_pattern, followed_by)

    def _may_call(self, name: str) -> bool:
        """After a trigger marker, any name makes a call. Plain JSON must name an offered tool."""
        return bool(self._trigger) or name in self._syntax.tools

    def _emit_escaped(self, text: str) -> None:
        self._message.add_arguments(_to_json(text)[1:-1])


@functools.cache
def compile_format(
    text: str, extra_pattern: str = "", followed_by: tuple[str, ...] = ()
) -> regex.Pattern[str]:
    """Compile a part of a format into a pattern that allows any spacing.

    If `followed_by` is given, one of its strings must come next, and is not part of the match.
    """
    slots = {"$name": f"(?P<name>{NAME})", "$index": r"\d{1,9}", "$extra": f"(?:{extra_pattern})?"}
    pieces = [slots.get(piece) or regex.escape(piece) for piece in _FORMAT_PIECE.findall(text)]
    if followed_by:
        pieces.append(f"(?={'|'.join(map(regex.escape, followed_by))})")
    return regex.compile("".join(f"(?>{SPACE}){piece}" for piece in pieces))


def _to_json(value: Any) -> str:
    """Serialise a value. Raises ValueError for what JSON or UTF-8 cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _tagged_value_to_json(text: str, types: set[str], is_json: bool) -> str:
    """Convert a tagged value, which is an unquoted string unless its schema allows another type.

    With `is_json`, a grammar made the model write JSON.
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
        pass
    return _to_json(text)


def _decode_calls(text: str) -> list[tuple[str, str]]:
    """Return the name and JSON arguments of each call in a JSON value or a Python list.

    The result is empty unless the text consists of calls and nothing else.
    """
    malformed = (ValueError, TypeError, KeyError, AttributeError, SyntaxError)
    nested_too_deeply = (RecursionError, MemoryError)
    try:
        if regex.match(rf"\[\s*{NAME}\(", text):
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
    if not (known_keys and regex.fullmatch(NAME, item["name"]) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return item["name"], _to_json(arguments)


def _decode_python_call(call: ast.Call) -> tuple[str, str]:
    if call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError("an argument has no name")
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return ast.unparse(call.func), _to_json(arguments)

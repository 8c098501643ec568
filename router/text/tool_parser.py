"""Dividing a chat answer's text into reasoning, content and tool calls, as it arrives.

Text that only looks like the start of a call stays content. A call is reported as soon as its name
is known, so one that is cut short has unfinished arguments.
"""

from __future__ import annotations

import ast
import functools
import json
from dataclasses import dataclass, field
from typing import Any

import regex

from .conversation import ResponseSyntax, Tool, json_type
from .scanner import Reading, Scanner
from .tool_formats import HARMONY, MARK, Tags

_SPACE = r"\s{0,64}"
_NAME = r"[\w.\-]{1,128}"
_PIECE = regex.compile(rf"{MARK.pattern}|\$\w+|\w+|\S")
_NEWLINE = regex.compile(r"\n")
_LIST_OF_CALLS = regex.compile(rf"{_SPACE}(?=\[{_SPACE}(?:{_NAME}\(|\{{))")
_OBJECT = regex.compile(rf"{_SPACE}(?=\{{)")
_HEADER = regex.compile(r"\s?(?:<\|start\|>|<\|channel\|>|to=).{0,256}?<\|message\|>", regex.DOTALL)
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass
class CallPiece:
    index: int
    name: str | None  # only in a call's first piece
    arguments: str = ""


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class AnswerParser:
    def __init__(self, form: ResponseSyntax) -> None:
        self._form = form
        self._scanner = Scanner()
        self._parts = Parts()
        self._count = 0  # of calls begun
        self._whole = 0  # of calls whose arguments are complete
        self._space = ""  # held back, because it is dropped at the end of reasoning and by calls
        self._reasoned = False
        self._reading = self._messages() if form.calls is HARMONY else self._answer()

    @property
    def called(self) -> bool:
        """Whether there were calls, and all are complete."""
        return 0 < self._count == self._whole

    def feed(self, text: str, last: bool) -> Parts:
        """What this text settles."""
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)
        parts, self._parts = self._parts, Parts()
        return parts

    def _answer(self) -> Reading[None]:
        form, scanner = self._form, self._scanner
        if form.thinking and (form.begun or (yield from self._skip(form.thinking.open))):
            yield from scanner.past([form.thinking.close], self._reasoning)
            self._space = ""
            while (yield from scanner.match(_NEWLINE)):
                pass
        if form.tools and (form.shaped or not form.calls.trigger):
            yield from self._calls()
        elif form.tools and (trigger := form.calls.trigger):
            while (yield from scanner.until([trigger], self._content)):
                if not (yield from self._calls()):
                    self._content(scanner.take(len(trigger)))
        yield from scanner.until([], self._content)
        if not self._count:
            self._parts.content += self._space

    def _messages(self) -> Reading[None]:
        """gpt-oss's answer."""
        scanner = self._scanner
        while scanner.text or not scanner.ended:
            header = yield from scanner.match(_HEADER)
            if not header and "<|" in scanner.text and _HEADER.match(scanner.text, partial=True):
                return  # cut short
            header, sink = header[0] if header else "", self._content
            function = regex.search(rf"to=functions\.({_NAME})", header)
            if function and self._form.tools:
                self._begin(function[1])
                if (yield from scanner.match(_OBJECT)):
                    whole = yield from scanner.bracketed(self._arguments)
                    self._whole += whole
                sink = self._arguments if self._whole < self._count else _drop
            elif "<|channel|>analysis" in header or "to=" in header:
                sink, self._space = self._reasoning, "\n"
            # Under a grammar, the reply is the last message, whatever it holds.
            shaped = self._form.shaped and sink == self._content
            if (yield from scanner.past(() if shaped else _MESSAGE_ENDS, sink)):
                self._space = ""
            elif sink == self._content:
                self._parts.content += self._space

    def _calls(self) -> Reading[bool]:
        """Read the calls that come next. If none does, nothing is read."""
        calls, before = self._form.calls, self._count
        gap = ""
        for mark in calls.ignored:
            gap += (yield from self._skip(mark)) or ""
        if (start := (yield from self._skip(calls.start))) is not None:
            gap += start
            while (yield from self._call()):
                gap = (yield from self._skip(calls.between)) or ""
        self._scanner.put_back(gap)
        if self._count == before:
            return False
        for text in (calls.end, *calls.ignored):
            yield from self._skip(text)
        return True

    def _call(self) -> Reading[bool]:
        calls, scanner = self._form.calls, self._scanner
        follows = (calls.tags.key_open, _first_mark(calls.tail)) if calls.tags else ("{",)
        head = yield from scanner.match(_pattern(calls.head, calls.aside, follows))
        if head is None:
            return (yield from self._unusual_call())
        if not self._may_call(head["name"]):
            scanner.put_back(head[0])
            return False
        self._begin(head["name"])
        if calls.tags:
            whole = yield from self._tagged(calls.tags, self._form.tools.get(head["name"]))
        else:
            whole = yield from scanner.bracketed(self._arguments)
        self._whole += whole
        for text in regex.split(f"({MARK.pattern})", calls.tail):  # any may be missing
            yield from self._skip(text)
        return True

    def _unusual_call(self) -> Reading[bool]:
        """An object with other keys or another order, or Llama's list of calls in Python."""
        calls, scanner = self._form.calls, self._scanner
        before, brace, _ = calls.head.partition("{")
        opened = brace and (yield from scanner.match(_pattern(before, "", ("{",))))
        if not opened and not calls.trigger:
            opened = yield from scanner.match(_LIST_OF_CALLS)
        if not opened:
            return False
        pieces: list[str] = []
        yield from scanner.bracketed(pieces.append)
        found = _literal_calls("".join(pieces))
        if not found or not all(self._may_call(name) for name, _ in found):
            scanner.put_back(opened[0] + "".join(pieces))
            return False
        for name, arguments in found:
            self._begin(name)
            self._arguments(arguments)
            self._whole += 1
        yield from self._skip(calls.tail.partition("}")[2])
        return True

    def _tagged(self, tags: Tags, tool: Tool | None) -> Reading[bool]:
        """Turn tagged arguments into a JSON object. False if they never end."""
        scanner, separator = self._scanner, ""
        tool = tool or Tool("", "", {})
        marks = [tags.key_open, _first_mark(self._form.calls.tail)]
        self._arguments("{")
        while (mark := (yield from scanner.until(marks, _drop))) == tags.key_open:
            scanner.take(len(tags.key_open))
            key: list[str] = []
            if not (yield from scanner.past([tags.key_close], key.append)):
                return False
            self._arguments(f"{separator}{_json(''.join(key))}: ")
            opening = _NEWLINE if tags.value_open.isspace() else _pattern(tags.value_open)
            yield from scanner.match(opening)
            if not (yield from self._value(tags, tool, "".join(key))):
                return False
            separator = ", "
        self._arguments("}" if mark else "")
        return mark is not None

    def _value(self, tags: Tags, tool: Tool, key: str) -> Reading[bool]:
        ends, types = (tags.value_close.rstrip(), tags.value_close.strip()), tool.types(key)
        quoted = self._form.enforced and tool.bare_strings(key) is None
        if types == {"string"} and not quoted:
            self._arguments('"')
            end = yield from self._scanner.past(ends, lambda s: self._arguments(_json(s)[1:-1]))
            self._arguments('"' if end else "")
            return end is not None
        pieces: list[str] = []
        while end := (yield from self._scanner.past(ends, pieces.append)):
            text = "".join(pieces)
            if value := _as_json(text, types, quoted):
                self._arguments(value)
                return True
            pieces.append(end)  # it stood inside a JSON string
        return False

    def _skip(self, text: str) -> Reading[str | None]:
        """Read this piece of the format if it comes next, and return it as it was spelt."""
        found = yield from self._scanner.match(_pattern(text, self._form.calls.aside))
        return found and found[0]

    def _may_call(self, name: str) -> bool:
        """A marked call is a call, even of a tool that was not offered. Plain JSON is not."""
        return bool(self._form.calls.trigger) or name in self._form.tools

    def _begin(self, name: str) -> None:
        self._count, self._space = self._count + 1, ""
        if self._form.parallel or self._count == 1:
            self._parts.calls.append(CallPiece(self._count - 1, name))

    def _arguments(self, text: str) -> None:
        if text and (self._form.parallel or self._count == 1):
            if not self._parts.calls:
                self._parts.calls.append(CallPiece(self._count - 1, None))
            self._parts.calls[-1].arguments += text

    def _reasoning(self, text: str) -> None:
        text = self._trimmed(text)
        self._parts.reasoning += text if self._reasoned else text.lstrip()
        self._reasoned |= bool(text)

    def _content(self, text: str) -> None:
        self._parts.content += self._trimmed(text) if self._form.tools else text

    def _trimmed(self, text: str) -> str:
        kept = text.rstrip()
        if not kept:
            self._space += text
            return ""
        released, self._space = self._space + kept, text[len(kept) :]
        return released


@functools.cache
def _pattern(text: str, aside: str = "", follows: tuple[str, ...] = ()) -> regex.Pattern[str]:
    """A piece of a format, with any spacing. One of `follows` must come next, and is not read."""
    slots = {"$name": f"(?P<name>{_NAME})", "$index": r"\d{1,9}", "$aside": f"(?:{aside})?"}
    pieces = [slots.get(piece) or regex.escape(piece) for piece in _PIECE.findall(text)]
    if follows:
        pieces.append(f"(?={'|'.join(map(regex.escape, follows))})")
    return regex.compile("".join(f"(?>{_SPACE}){piece}" for piece in pieces))


def _first_mark(text: str) -> str:
    return MARK.findall(text)[0]


def _drop(text: str) -> None:
    pass


def _json(value: Any) -> str:
    """Raises ValueError for what JSON or UTF-8 cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _as_json(text: str, types: set[str], quoted: bool) -> str | None:
    """A tagged value, which is a bare string unless its schema lets it be something else."""
    try:
        value = json.loads(spelling := _PYTHON_WORDS.get(text.strip(), text.strip()))
        if quoted:
            return spelling
        if not isinstance(value, str) and ("string" not in types or json_type(value) in types):
            return _json(value)
    except (ValueError, RecursionError):
        if quoted:
            return None
    return _json(text)


def _literal_calls(text: str) -> list[tuple[str, str]]:
    """Names and JSON arguments. Empty unless the text is calls and nothing else."""
    malformed = (ValueError, TypeError, KeyError, AttributeError, SyntaxError)
    try:
        if regex.match(rf"\[\s*{_NAME}\(", text):
            tree: Any = ast.parse(text, mode="eval")
            return [_python_call(call) for call in tree.body.elts]
        value = json.loads(text)
        return [_json_call(item) for item in (value if isinstance(value, list) else [value])]
    except (*malformed, RecursionError, MemoryError):  # the last two: nested too deeply
        return []


def _json_call(item: dict[str, Any]) -> tuple[str, str]:
    arguments = item.get("arguments", item.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    known = item.keys() <= {"name", "arguments", "parameters", "type", "id"}
    if not (known and regex.fullmatch(_NAME, item["name"]) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return item["name"], _json(arguments)


def _python_call(call: ast.Call) -> tuple[str, str]:
    if call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError("an argument has no name")
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return ast.unparse(call.func), _json(arguments)

"""A scanner that reads text which is still arriving as if it were all there.

Each reading method is a generator that yields whenever it needs more text to decide. A parser that
is built from them with `yield from` gives the same result however the text was cut into chunks.
A method's cost is linear in the text that it reads, whatever else is in the buffer.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

_Result = TypeVar("_Result")
Scan = Generator[None, None, _Result]  # yields to wait for more text, and returns its result
Sink = Callable[[str], object]  # receives text as it is read

_STRUCTURE = re.compile(r"""[][{}"'\\<]""")
_NOT_SPACE = re.compile(r"\S")


class Scanner:
    """A buffer of unread text. Its owner appends to it, and sets `ended` at the last chunk."""

    def __init__(self) -> None:
        self._buffer = ""
        self._start = 0  # of the unread text in the buffer
        self.num_read = 0  # characters, since the first chunk
        self.ended = False
        self.was_cut = False  # whether a limit ended the text, and not the model

    @property
    def unread(self) -> str:
        return self._buffer[self._start :]

    def append(self, text: str) -> None:
        self._buffer = self._buffer[self._start :] + text
        self._start = 0

    def take(self, num_chars: int) -> str:
        taken = self._buffer[self._start : self._start + num_chars]
        self._start += len(taken)
        self.num_read += len(taken)
        return taken

    def put_back(self, text: str) -> None:
        """Make the text that was read last unread again."""
        self.num_read -= len(text)
        if self._buffer.endswith(text, 0, self._start):
            self._start -= len(text)
        else:
            self._buffer = text + self.unread
            self._start = 0

    def at_end(self) -> Scan[bool]:
        """Return whether all the text has been read."""
        while self._start == len(self._buffer) and not self.ended:
            yield
        return self._start == len(self._buffer)

    def could_match(self, pattern: regex.Pattern[str]) -> bool:
        """Whether the unread text begins with the pattern, or would if it went on."""
        return pattern.match(self._buffer, self._start, partial=True) is not None

    def match(self, pattern: regex.Pattern[str]) -> Scan[regex.Match[str] | None]:
        """Read the pattern if it comes next. More text must not be able to lengthen a match."""
        while True:
            match = pattern.match(self._buffer, self._start, partial=not self.ended)
            if match is None:
                return None
            if not match.partial:
                self._take_to(match.end())
                return match
            yield

    def read_space(self) -> Scan[str]:
        """Read and return the whitespace that comes next."""
        pieces = []
        while True:
            match = _NOT_SPACE.search(self._buffer, self._start)
            pieces.append(self._take_to(match.start() if match else len(self._buffer)))
            if match or self.ended:
                return "".join(pieces)
            yield

    def read_until(self, markers: tuple[str, ...], sink: Sink) -> Scan[str | None]:
        """Pass the text before the earliest marker to `sink`, and return that marker, unread.

        Returns None if the text ends without any of the markers. One marker may end another, but
        must not stand anywhere else in it.
        """
        whole_marker, unfinished_marker, max_length = _compile_markers(markers)
        while True:
            if match := whole_marker.search(self._buffer, self._start):
                sink(self._take_to(match.start()))
                return match[0]
            end = len(self._buffer)
            if self.ended:
                sink(self._take_to(end))
                return None
            match = unfinished_marker.search(self._buffer, max(self._start, end - max_length))
            sink(self._take_to(match.start() if match else end))
            yield

    def read_rest(self, sink: Sink) -> Scan[None]:
        """Pass all the remaining text to `sink`, as it comes."""
        while True:
            sink(self.take(len(self._buffer)))
            if self.ended:
                return
            yield

    def read_through(self, markers: tuple[str, ...], sink: Sink) -> Scan[str | None]:
        """Do as `read_until` does, and then skip the marker."""
        marker = yield from self.read_until(markers, sink)
        self.take(len(marker or ""))
        return marker

    def read_value(self, sink: Sink) -> Scan[bool]:
        """Pass the JSON or Python value that comes next to `sink`. Return whether it closed.

        Reading stops after the bracket that closes the value, or else before a `<` outside any
        string, which can only begin a marker.
        """
        depth = 0
        open_quote = ""
        position = self._start
        while True:
            while match := _STRUCTURE.search(self._buffer, position):
                char = match[0]
                position = match.end()
                if open_quote:
                    if char == "\\":
                        position += 1
                    elif char == open_quote:
                        open_quote = ""
                elif char in "\"'":
                    open_quote = char
                elif char == "<":
                    sink(self._take_to(match.start()))
                    return False
                elif char in "[{":
                    depth += 1
                elif char in "]}":
                    depth -= 1
                    if depth == 0:
                        sink(self._take_to(position))
                        return True
            num_escaped = max(0, position - len(self._buffer))  # 1 after a backslash
            sink(self._take_to(len(self._buffer)))
            if self.ended:
                return False
            yield
            position = self._start + num_escaped

    def _take_to(self, end: int) -> str:
        return self.take(end - self._start)


def discard(text: str) -> None:
    """A sink that keeps nothing."""


@functools.cache
def _compile_markers(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Return patterns for a marker and for its start at a text's end, and the longest's length."""
    never = "(?!)"
    prefixes = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole = "|".join(map(re.escape, markers)) or never
    unfinished = "|".join(map(re.escape, sorted(prefixes))) or never
    return re.compile(whole), re.compile(rf"(?:{unfinished})\Z"), max(map(len, markers), default=0)

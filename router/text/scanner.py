"""A scanner that reads text which is still arriving as if it were all there.

Each reading method is a generator that yields whenever it needs more text to decide. A parser that
is built from them with `yield from` gives the same result however the text was cut into chunks.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

_Result = TypeVar("_Result")
Scan = Generator[None, None, _Result]  # yields to wait for more text, and returns its result
Sink = Callable[[str], object]  # receives text as it is read

_BRACKET_OR_QUOTE = regex.compile(r"""[][{}"'\\]""")


class Scanner:
    """A buffer of unread text. Its owner appends to `text`, and sets `ended` at the last chunk."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False

    def take(self, num_chars: int) -> str:
        taken = self.text[:num_chars]
        self.text = self.text[num_chars:]
        return taken

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def match(self, pattern: regex.Pattern[str]) -> Scan[regex.Match[str] | None]:
        """Read the pattern if it comes next. More text must not be able to lengthen a match."""
        while True:
            match = pattern.match(self.text, partial=not self.ended)
            if match is None:
                return None
            if not match.partial:
                self.take(match.end())
                return match
            yield

    def read_until(self, markers: Sequence[str], sink: Sink) -> Scan[str | None]:
        """Pass the text before the earliest marker to `sink`, and return that marker, unread.

        Returns None if the text ends without any of the markers.
        """
        while True:
            hits = [(self.text.find(marker), marker) for marker in markers if marker in self.text]
            if hits:
                position, marker = min(hits)
                sink(self.take(position))
                return marker
            if self.ended:
                sink(self.take(len(self.text)))
                return None
            num_held = max(map(self._partial_marker_length, markers), default=0)
            sink(self.take(len(self.text) - num_held))
            yield

    def read_through(self, markers: Sequence[str], sink: Sink) -> Scan[str | None]:
        """Do as `read_until` does, and then skip the marker."""
        marker = yield from self.read_until(markers, sink)
        self.take(len(marker or ""))
        return marker

    def read_bracketed(self, sink: Sink) -> Scan[bool]:
        """Pass the JSON or Python value whose opening bracket comes next to `sink`.

        Returns False if the text ends before the bracket is closed.
        """
        depth = 0
        open_quote = ""
        position = 0
        while True:
            while match := _BRACKET_OR_QUOTE.search(self.text, min(position, len(self.text))):
                char = match[0]
                position = match.end()
                if open_quote:
                    if char == "\\":
                        position += 1
                    elif char == open_quote:
                        open_quote = ""
                elif char in "\"'":
                    open_quote = char
                else:
                    if char in "[{":
                        depth += 1
                    elif char in "]}":
                        depth -= 1
                    if depth == 0:
                        sink(self.take(position))
                        return True
            position = max(0, position - len(self.text))  # 1 if the next character is escaped
            sink(self.take(len(self.text)))
            if self.ended:
                return False
            yield

    def _partial_marker_length(self, marker: str) -> int:
        """Return the length of the longest suffix of the text that is a prefix of the marker."""
        start = self.text.find(marker[0], max(0, len(self.text) - len(marker)))
        while start >= 0 and not marker.startswith(self.text[start:]):
            start = self.text.find(marker[0], start + 1)
        return 0 if start < 0 else len(self.text) - start

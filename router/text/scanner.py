"""Reading a text that is still arriving, as if it were all there.

Each way to read is a generator that yields whenever it needs more text to decide. So code that is
built from them, with `yield from`, does the same however the text was cut into pieces.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]

_STRUCTURE = regex.compile(r"""[][{}"'\\]""")


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # not yet read
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def match(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """Read the pattern if it comes next. More text must not be able to lengthen a match."""
        while (found := pattern.match(self.text, partial=not self.ended)) and found.partial:
            yield
        if found:
            self.take(found.end())
        return found

    def until(self, marks: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Pass on the text before the first of the marks, and return that one, unread."""
        while True:
            if found := [(at, mark) for mark in marks if (at := self.text.find(mark)) >= 0]:
                at, mark = min(found)
                sink(self.take(at))
                return mark
            held = 0 if self.ended else max((self._overlap(mark) for mark in marks), default=0)
            sink(self.take(len(self.text) - held))
            if self.ended:
                return None
            yield

    def past(self, marks: Sequence[str], sink: Sink) -> Reading[str | None]:
        """The same, but the mark is read too."""
        mark = yield from self.until(marks, sink)
        self.take(len(mark or ""))
        return mark

    def bracketed(self, sink: Sink) -> Reading[bool]:
        """Pass on the JSON or Python value whose bracket comes next. False if it never closes."""
        depth, quote, position = 0, "", 0
        while True:
            while found := _STRUCTURE.search(self.text, min(position, len(self.text))):
                sign, position = found[0], found.end()
                if quote:
                    position += sign == "\\"
                    quote = "" if sign == quote else quote
                elif sign in "\"'":
                    quote = sign
                elif (depth := depth + (sign in "[{") - (sign in "]}")) == 0:
                    sink(self.take(position))
                    return True
            position = max(0, position - len(self.text))  # 1 if the next character is escaped
            sink(self.take(len(self.text)))
            if self.ended:
                return False
            yield

    def _overlap(self, mark: str) -> int:
        """The length of the text's longest ending that begins the mark."""
        at = self.text.find(mark[0], max(0, len(self.text) - len(mark)))
        while at >= 0 and not mark.startswith(self.text[at:]):
            at = self.text.find(mark[0], at + 1)
        return 0 if at < 0 else len(self.text) - at

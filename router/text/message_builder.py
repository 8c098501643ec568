"""Collecting what a parser finds in an answer, as deltas of the assistant's message."""

from __future__ import annotations

from dataclasses import dataclass, field

from .conversation import ResponseSyntax


@dataclass(slots=True)
class ToolCallDelta:
    """A streamed part of one tool call."""

    index: int
    name: str | None  # only in a call's first delta
    arguments: str = ""


@dataclass(slots=True)
class MessageDelta:
    """What one chunk of text adds to the assistant's message."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class MessageBuilder:
    """Collects the parts of one message until they are taken as a delta.

    Trailing whitespace is held back, since it is dropped after reasoning and around calls.
    """

    def __init__(self, syntax: ResponseSyntax) -> None:
        self._syntax = syntax
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[tuple[int, str | None, list[str]]] = []  # index, name and arguments
        self._held_space: list[str] = []
        self._has_reasoning = False
        self.num_calls = 0
        self.num_complete_calls = 0
        self.ends_with_call = False  # whether only whitespace has followed the latest call

    @property
    def has_complete_calls(self) -> bool:
        return 0 < self.num_calls == self.num_complete_calls

    def take_delta(self) -> MessageDelta:
        delta = MessageDelta("".join(self._reasoning), "".join(self._content), [])
        self._reasoning = []
        self._content = []
        if self._calls:
            for index, name, parts in self._calls:
                delta.calls.append(ToolCallDelta(index, name, "".join(parts)))
            self._calls = []
        return delta

    def add_reasoning(self, text: str) -> None:
        text = self._hold_trailing_space(text)
        if text:
            self._reasoning.append(text if self._has_reasoning else text.lstrip())
            self._has_reasoning = True

    def add_content(self, text: str) -> None:
        if self._syntax.tools:
            text = self._hold_trailing_space(text)
        if text:
            self._content.append(text)
            self.ends_with_call = False

    def replace_held_space(self, text: str = "") -> None:
        self._held_space = [text]

    def release_held_space(self) -> None:
        """End the content with the whitespace that was held back."""
        self._content += self._held_space
        self._held_space = []

    def begin_call(self, name: str) -> None:
        self.num_calls += 1
        self.ends_with_call = True
        self._held_space = []
        if self._syntax.parallel_tool_calls or self.num_calls == 1:
            self._calls.append((self.num_calls - 1, name, []))

    def add_arguments(self, text: str) -> None:
        if text and (self._syntax.parallel_tool_calls or self.num_calls == 1):
            if not self._calls:
                self._calls.append((self.num_calls - 1, None, []))
            self._calls[-1][2].append(text)

    def complete_call(self) -> None:
        self.num_complete_calls += 1

    def _hold_trailing_space(self, text: str) -> str:
        """Return the text that can be released: up to its last character that is not a space."""
        stripped = text.rstrip()
        if not stripped:
            self._held_space.append(text)
            return ""
        released = "".join(self._held_space) + stripped
        self._held_space = [text[len(stripped) :]]
        return released

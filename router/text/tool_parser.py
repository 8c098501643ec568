"""A streaming parser that divides a chat answer's text into reasoning, content and tool calls.

Text that only looks like the start of a call stays content. A call is reported as soon as its name
is known, so a call that is cut short has unfinished arguments.
"""

from __future__ import annotations

from dataclasses import replace

import regex

from .call_parser import NAME, NEWLINE, SPACE, CallParser, compile_format
from .conversation import ResponseSyntax
from .message_builder import MessageBuilder, MessageDelta, ToolCallDelta
from .scanner import Scan, Scanner, Sink, discard
from .tool_formats import HARMONY

__all__ = ["MessageDelta", "ReasoningSkipper", "ResponseParser", "ToolCallDelta"]

_BEFORE_OBJECT = regex.compile(rf"{SPACE}(?=\{{)")
_HARMONY_HEADER = regex.compile(
    r"\s?(?:<\|start\|>|<\|channel\|>|to=).{0,256}?<\|message\|>", regex.DOTALL
)
_HARMONY_RECIPIENT = regex.compile(rf"to=functions\.({NAME})")
_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HARMONY_STARTS = ("<|start|>", "<|channel|>")


class ResponseParser:
    """Parses one answer. The `_parse` methods are generators that wait for `feed` to bring text."""

    def __init__(self, syntax: ResponseSyntax) -> None:
        self._syntax = syntax
        self._scanner = Scanner()
        self._message = MessageBuilder(syntax)
        self._calls = CallParser(syntax, self._scanner, self._message)
        self._last_calls_start = 0  # where the latest unbroken run of calls began
        is_harmony = syntax.tool_format is HARMONY
        self._scan = self._parse_harmony() if is_harmony else self._parse_answer()

    @property
    def has_complete_calls(self) -> bool:
        """Whether the answer has tool calls, and all of them are complete."""
        return self._message.has_complete_calls

    def feed(self, text: str, is_last: bool, was_cut: bool = False) -> MessageDelta:
        """Add a chunk of text, and return the parts of the message that are now certain.

        `was_cut` says that a limit or a stop string ended the answer, and not the model. What the
        text then lacks may have been still to come.
        """
        self._scanner.append(text)
        self._scanner.ended = is_last
        self._scanner.was_cut = was_cut
        next(self._scan, None)
        return self._message.take_delta()

    def _parse_answer(self) -> Scan[None]:
        syntax = self._syntax
        if (yield from _open_reasoning(self._scanner, syntax)):
            yield from self._parse_reasoning()
            self._message.replace_held_space()
            yield from _skip_newlines(self._scanner)
        if syntax.tools:
            if syntax.has_structured_output or not syntax.tool_format.trigger:
                yield from self._calls.parse_calls()  # calls can only come first
            else:
                yield from self._parse_content_and_calls()
        yield from self._scanner.read_rest(self._message.add_content)
        if not self._message.num_calls:
            self._message.release_held_space()

    def _parse_reasoning(self) -> Scan[None]:
        syntax = self._syntax
        scanner = self._scanner
        assert syntax.reasoning_format
        close = syntax.reasoning_format.close
        may_hold_calls = syntax.tools and not syntax.constrains_calls
        markers = (close, *syntax.tool_format.openers) if may_hold_calls else (close,)
        while marker := (yield from scanner.read_until(markers, self._message.add_reasoning)):
            if marker == close:
                scanner.take(len(close))
                return
            if (yield from self._calls.call_follows()):
                yield from self._parse_reasoning_with_calls(close)
                return
            self._message.add_reasoning(scanner.take(len(marker)))

    def _parse_reasoning_with_calls(self, close: str) -> Scan[None]:
        """Parse the rest of the reasoning, which begins with a call.

        Models also draft calls that they do not mean to make. So calls count only if they are the
        last thing that the model wrote, and the text is held until that is known.
        """
        scanner = self._scanner
        pieces: list[str] = []
        yield from scanner.read_through((close,), pieces.append)
        text = "".join(pieces)
        space = yield from scanner.read_space()
        start = len(text)
        if (yield from scanner.at_end()) and not scanner.was_cut:
            start = self._find_final_calls(text)
        self._message.add_reasoning(text[:start])
        scanner.put_back(text[start:] + space)

    def _find_final_calls(self, text: str) -> int:
        """Return where the complete calls that end a text begin, or the text's length."""
        trial = ResponseParser(replace(self._syntax, reasoning_format=None))
        trial.feed(text, is_last=True)
        if trial.has_complete_calls and trial._message.ends_with_call:
            return trial._last_calls_start
        return len(text)

    def _parse_content_and_calls(self) -> Scan[None]:
        scanner = self._scanner
        message = self._message
        tool_format = self._syntax.tool_format
        openers = tool_format.openers
        if self._syntax.constrains_calls:  # the grammar checks only what follows the trigger
            openers = openers[:1]
        else:
            yield from self._calls.parse_bare_calls()
        while opener := (yield from scanner.read_until(openers, message.add_content)):
            if not message.ends_with_call:
                self._last_calls_start = scanner.num_read
            if opener == openers[0]:
                found = yield from self._calls.parse_calls()
            else:
                found = yield from self._calls.parse_bare_calls()
            if not found:
                num_searched = self._calls.searched_until - scanner.num_read
                message.add_content(scanner.take(max(len(opener), num_searched)))

    def _parse_harmony(self) -> Scan[None]:
        """Parse gpt-oss's answer, which is a series of messages with headers."""
        scanner = self._scanner
        message = self._message
        syntax = self._syntax
        while not (yield from scanner.at_end()):
            match = yield from scanner.match(_HARMONY_HEADER)
            if not match and scanner.could_match(_HARMONY_HEADER) and "<|" in scanner.unread:
                return  # the answer was cut short inside a header
            header = match[0] if match else ""
            recipient = _HARMONY_RECIPIENT.search(header)
            if recipient and syntax.tools:
                message.begin_call(recipient[1])
                has_object = yield from scanner.match(_BEFORE_OBJECT)
                if has_object and (yield from scanner.read_value(message.add_arguments)):
                    message.complete_call()
                sink = discard if message.has_complete_calls else message.add_arguments
            elif _is_harmony_reasoning(header, syntax):
                sink = message.add_reasoning
                message.replace_held_space("\n")
            else:
                sink = message.add_content
            is_content = sink == message.add_content
            # Under a grammar, the content is the last message, even if it quotes an end marker.
            if is_content and syntax.has_structured_output:
                yield from scanner.read_rest(sink)
                message.release_held_space()
            elif (yield from _read_harmony_body(scanner, syntax, header, sink)):
                message.replace_held_space()
            elif is_content:
                message.release_held_space()


class ReasoningSkipper:
    """Finds where an answer's reasoning ends, so that stop strings apply only from there on."""

    def __init__(self, syntax: ResponseSyntax) -> None:
        self._syntax = syntax
        self._scanner = Scanner()
        self._scan = self._skip()

    def feed(self, text: str, is_last: bool = False) -> tuple[str, str | None]:
        """Add a chunk, and return what is now known to be reasoning or its markers.

        The second result is None until the reasoning has ended. Then it is the rest of the text.
        """
        scanner = self._scanner
        scanner.append(text)
        scanner.ended = is_last
        pending = scanner.unread
        has_ended = next(self._scan, True)
        rest = scanner.unread
        return pending[: len(pending) - len(rest)], rest if has_ended else None

    def _skip(self) -> Scan[None]:
        scanner = self._scanner
        syntax = self._syntax
        assert syntax.reasoning_format
        if syntax.tool_format is HARMONY:
            while match := (yield from scanner.match(_HARMONY_HEADER)):
                if not _is_harmony_reasoning(match[0], syntax):
                    return
                yield from _read_harmony_body(scanner, syntax, match[0], discard)
        elif (yield from _open_reasoning(scanner, syntax)):
            yield from scanner.read_through((syntax.reasoning_format.close,), discard)
            yield from _skip_newlines(scanner)


def _open_reasoning(scanner: Scanner, syntax: ResponseSyntax) -> Scan[bool]:
    """Return whether the answer begins with reasoning. A model may repeat the prompt's marker."""
    if syntax.reasoning_format is None:
        return False
    marker = yield from scanner.match(compile_format(syntax.reasoning_format.open))
    return marker is not None or syntax.opened_by_prompt


def _skip_newlines(scanner: Scanner) -> Scan[None]:
    while (yield from scanner.match(NEWLINE)):
        pass


def _is_harmony_reasoning(header: str, syntax: ResponseSyntax) -> bool:
    if syntax.tools and _HARMONY_RECIPIENT.search(header):
        return False
    return "<|channel|>analysis" in header or "to=" in header


def _read_harmony_body(
    scanner: Scanner, syntax: ResponseSyntax, header: str, sink: Sink
) -> Scan[bool]:
    """Pass the rest of a message to `sink`, and return whether it ended before the answer did.

    Without a grammar, the next header ends a message whose end marker is missing.
    """
    has_grammar = syntax.constrains_calls or syntax.has_structured_output
    markers = _HARMONY_ENDS + _HARMONY_STARTS if header and not has_grammar else _HARMONY_ENDS
    marker = yield from scanner.read_until(markers, sink)
    if marker and marker in _HARMONY_ENDS:
        scanner.take(len(marker))
    return marker is not None

"""An answer as a series of blocks, which is how both Responses and Messages report it."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ...core.errors import Unavailable
from ..dispatch.generation import ActiveGeneration, ChoiceDelta
from ..text.tool_parser import MessageDelta, ResponseParser
from .json_output import encode
from .options import new_id

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class OutputBlock:
    """A stretch of reasoning or of text, or one tool call, whose text is its arguments."""

    kind: BlockKind
    index: int
    name: str = ""  # of the tool
    unique_id: str = field(default_factory=lambda: new_id(""))
    data: bytearray = field(default_factory=bytearray)  # the text so far, which grows by the token
    is_complete: bool = True

    @property
    def text(self) -> str:
        return self.data.decode()


def named_event(data: dict[str, Any]) -> bytes:
    """Return a server-sent event that is named after its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))


class BlockWriter(ABC):
    """Divides the one answer of a request into blocks. A subclass writes them in its API's format.

    The parser is fed token by token, so the blocks do not depend on how the tokens arrived, nor on
    whether the reply is streamed.
    """

    def __init__(self, generation: ActiveGeneration) -> None:
        syntax = generation.request.prompts[0].syntax
        assert syntax
        self._generation = generation
        self._parser = ResponseParser(syntax)
        self._blocks: list[OutputBlock] = []
        self._open_block: OutputBlock | None = None  # in the stream
        self._num_chars = 0  # that the parser has been fed
        self._num_silent_tokens = 0  # since the parser last gave something
        self._num_reasoning_tokens = 0

    def measure(self, deltas: list[ChoiceDelta]) -> int:
        (delta,) = deltas
        return len(delta.choice.token_ids if delta.finish_reason else delta.tokens)

    def build_response(self, deltas: list[ChoiceDelta]) -> dict[str, Any]:
        (delta,) = deltas
        self._divide(delta)
        return self._build_reply(delta)

    def write_events(self, deltas: list[ChoiceDelta]) -> bytes:
        return b"".join(self.write_long_events(deltas))

    def write_long_events(self, deltas: list[ChoiceDelta]) -> Iterator[bytes]:
        (delta,) = deltas
        additions = self._divide(delta)
        if delta.is_first:  # only now is it known how much of the prompt was cached
            yield from self._write_start()
        for block, pieces in additions.items():
            if block is not self._open_block:
                if self._open_block:
                    yield from self._write_block_end(self._open_block)
                self._open_block = block
                yield from self._write_block_start(block)
            if text := "".join(pieces):
                yield self._write_block_text(block, text)
        if delta.finish_reason:
            if self._open_block:
                yield from self._write_block_end(self._open_block)
            yield from self._write_end(delta)

    def write_final_events(self) -> bytes:
        return b""

    @abstractmethod
    def _build_reply(self, last: ChoiceDelta) -> dict[str, Any]: ...

    @abstractmethod
    def _write_start(self) -> Iterator[bytes]: ...

    @abstractmethod
    def _write_block_start(self, block: OutputBlock) -> Iterator[bytes]: ...

    @abstractmethod
    def _write_block_text(self, block: OutputBlock, text: str) -> bytes: ...

    @abstractmethod
    def _write_block_end(self, block: OutputBlock) -> Iterator[bytes]: ...

    @abstractmethod
    def _write_end(self, last: ChoiceDelta) -> Iterator[bytes]: ...

    def _divide(self, delta: ChoiceDelta) -> dict[OutputBlock, list[str]]:
        """Add a delta to the blocks, and return the text that each has gained, in their order."""
        if delta.finish_reason == "abort":  # neither API has a stop reason for it
            raise Unavailable("the request was aborted")
        additions: dict[OutputBlock, list[str]] = {}
        cuts = [offset - self._num_chars for offset in delta.text_offsets[1:]]
        self._num_chars += len(delta.text)
        for start, end in itertools.pairwise([0, *cuts, None]):
            is_last = end is None and delta.finish_reason is not None
            self._num_silent_tokens += 1
            parsed = self._parser.feed(delta.text[start:end], is_last, is_last and delta.was_cut)
            for block, text in self._place(parsed):
                block.data += text.encode()
                additions.setdefault(block, []).append(text)
                if block.kind == "reasoning":
                    self._num_reasoning_tokens += self._num_silent_tokens
                self._num_silent_tokens = 0
        if delta.finish_reason and self._blocks:
            last = self._blocks[-1]
            if last.kind == "call":
                last.is_complete = self._parser.has_complete_calls
            else:
                last.is_complete = delta.finish_reason == "stop"
        return additions

    def _place(self, parsed: MessageDelta) -> Iterator[tuple[OutputBlock, str]]:
        """Yield each text that the parser gave with the block that it continues or begins."""
        for call in parsed.calls:
            if call.name is None:
                yield self._blocks[-1], call.arguments
        if parsed.reasoning:
            yield self._continue_block("reasoning"), parsed.reasoning
        if parsed.content:
            yield self._continue_block("text"), parsed.content
        for call in parsed.calls:
            if call.name is not None:
                self._blocks.append(OutputBlock("call", len(self._blocks), call.name))
                yield self._blocks[-1], call.arguments

    def _continue_block(self, kind: BlockKind) -> OutputBlock:
        if not self._blocks or self._blocks[-1].kind != kind:
            self._blocks.append(OutputBlock(kind, len(self._blocks)))
        return self._blocks[-1]

"""Writing a message of /v1/messages, whole or as events."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from ...dispatch.generation import ActiveGeneration, ChoiceDelta
from ...intake.defaults import ServedModel
from ...text.tokenizer import Tokenizer
from ..blocks import BlockWriter, OutputBlock, named_event
from ..conversation import INVALID_ARGUMENTS_KEY
from ..errors import ApiError
from ..options import ApiRequest

# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(BlockWriter):
    """Writes the reply to one request."""

    def __init__(
        self,
        api_request: ApiRequest,
        generation: ActiveGeneration,
        model: ServedModel,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(generation)
        self._model = model
        self.write_error = _write_error

    def _build_empty_message(self) -> dict[str, Any]:
        return {
            "id": self._generation.request.id,
            "type": "message",
            "role": "assistant",
            "model": self._model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._build_usage(num_output_tokens=0),
        }

    def _build_usage(self, num_output_tokens: int) -> dict[str, Any]:
        """Unlike OpenAI's, this API leaves the cached tokens out of `input_tokens`."""
        num_cached = self._generation.cached_tokens
        return {
            "input_tokens": self._generation.prompt_tokens - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": num_output_tokens,
        }

    def _build_stop(self, last: ChoiceDelta) -> dict[str, Any]:
        generation = self._generation
        stop_sequence = None
        if last.finish_reason == "length":
            num_tokens = generation.prompt_tokens + generation.completion_tokens
            is_full = num_tokens >= self._model.max_model_len
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self._parser.has_complete_calls:
            reason = "tool_use"
        else:
            stop_sequence = last.choice.detokenizer.matched_stop
            reason = "stop_sequence" if stop_sequence else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _build_reply(self, last: ChoiceDelta) -> dict[str, Any]:
        return {
            **self._build_empty_message(),
            **self._build_stop(last),
            "content": [_build_block(block, has_ended=True) for block in self._blocks],
            "usage": self._build_usage(self._generation.completion_tokens),
        }

    def _write_start(self) -> Iterator[bytes]:
        yield named_event({"type": "message_start", "message": self._build_empty_message()})

    def _write_block_start(self, block: OutputBlock) -> Iterator[bytes]:
        empty = _build_block(block, has_ended=False)
        event = {"type": "content_block_start", "index": block.index, "content_block": empty}
        yield named_event(event)

    def _write_block_text(self, block: OutputBlock, text: str) -> bytes:
        delta_type, key = _DELTAS[block.kind]
        return _write_delta(block, {"type": delta_type, key: text})

    def _write_block_end(self, block: OutputBlock) -> Iterator[bytes]:
        if block.kind == "reasoning":
            yield _write_delta(block, {"type": "signature_delta", "signature": block.unique_id})
        yield named_event({"type": "content_block_stop", "index": block.index})

    def _write_end(self, last: ChoiceDelta) -> Iterator[bytes]:
        usage = self._build_usage(self._generation.completion_tokens)
        yield named_event(
            {"type": "message_delta", "delta": self._build_stop(last), "usage": usage}
        )
        yield named_event({"type": "message_stop"})


def _write_error(error: ApiError) -> bytes:
    return named_event(error.anthropic_body())


def _write_delta(block: OutputBlock, delta: dict[str, str]) -> bytes:
    return named_event({"type": "content_block_delta", "index": block.index, "delta": delta})


def _build_block(block: OutputBlock, has_ended: bool) -> dict[str, Any]:
    text = block.text if has_ended else ""
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        # Clients send reasoning back only if it has a signature. Nothing checks this one.
        signature = block.unique_id if has_ended else ""
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {
        "type": "tool_use",
        "id": f"toolu_{block.unique_id[:24]}",
        "name": block.name,
        "input": _build_input(text) if has_ended else {},
    }


def _build_input(arguments: str) -> dict[str, Any]:
    """Return a call's arguments. Those that were cut short are not completed, lest they be run."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return {INVALID_ARGUMENTS_KEY: arguments}

"""Writing responses in OpenAI's format, with plain dicts and msgspec since this runs per token."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...core.messages import Token
from ..dispatch.activity import trace_fields
from ..dispatch.generation import ActiveGeneration, Choice, ChoiceDelta
from ..intake.defaults import ServedModel
from ..text.detokenizer import IncrementalDetokenizer
from ..text.tokenizer import Tokenizer
from ..text.tool_parser import ResponseParser, ToolCallDelta
from .errors import ApiError
from .json_output import LazyList, encode, encode_pieces
from .requests import OpenAIRequest

DONE_EVENT = b"data: [DONE]\n\n"

_MIN_LOGPROB = -9999.0  # JSON has no infinity


def sse_event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def write_error_event(error: ApiError) -> bytes:
    return sse_event(encode(error.openai_body())) + DONE_EVENT


class CompletionWriter:
    """Writes the response to one request, either whole or as server-sent events."""

    def __init__(
        self,
        api_request: OpenAIRequest,
        generation: ActiveGeneration,
        model: ServedModel,
        tokenizer: Tokenizer,
    ) -> None:
        self._api_request = api_request
        self._generation = generation
        self._tokenizer = tokenizer
        self._with_logprobs = api_request.request.options.logprobs is not None
        self._parsers: dict[int, ResponseParser] = {}  # by choice index
        self._num_echoed_chars: dict[int, int] = {}  # by choice index
        self._num_tokens_sent = 0
        self.write_error = write_error_event
        if api_request.is_chat:
            self._build_choice = self._build_chat_choice
            object_type = "chat.completion.chunk" if api_request.stream else "chat.completion"
        else:
            self._build_choice = self._build_completion_choice
            object_type = "text_completion"
        self._common_fields: dict[str, Any] = {
            "id": generation.request.id,
            "object": object_type,
            "created": int(time.time()),
            "model": model.name,
        }
        if api_request.include_usage:
            self._common_fields["usage"] = None

    def build_response(self, deltas: list[ChoiceDelta]) -> dict[str, Any]:
        """Return an unstreamed response's body, given each choice's whole answer as one delta."""
        body = self._build_body(deltas)
        return body | {"usage": self._build_usage()}

    def write_events(self, deltas: list[ChoiceDelta]) -> bytes:
        """Return one event for each delta, since many clients read only an event's first choice."""
        return b"".join([sse_event(encode(self._build_body([delta]))) for delta in deltas])

    def write_long_events(self, deltas: list[ChoiceDelta]) -> Iterator[bytes]:
        """Yield what `write_events` would return, in pieces."""
        for delta in deltas:
            yield b"data: "
            yield from encode_pieces(self._build_body([delta]))
            yield b"\n\n"

    def write_final_events(self) -> bytes:
        if not self._api_request.include_usage:
            return DONE_EVENT
        body = self._common_fields | {"choices": [], "usage": self._build_usage()}
        return sse_event(encode(body)) + DONE_EVENT

    def measure(self, deltas: list[ChoiceDelta]) -> int:
        """Count the tokens and alternatives that writing these deltas goes through."""
        api_request = self._api_request
        num_tokens = 0
        for delta in deltas:
            num_tokens += len(delta.tokens)
            if delta.is_first and (api_request.echo or api_request.return_token_ids):
                num_tokens += len(delta.choice.prompt.token_ids)
        return num_tokens * (1 + (api_request.request.options.logprobs or 0))

    def _build_body(self, deltas: list[ChoiceDelta]) -> dict[str, Any]:
        api_request = self._api_request
        if api_request.echo_only:
            deltas = [_drop_answer(delta) for delta in deltas]
        self._num_tokens_sent += sum(len(delta.tokens) for delta in deltas)
        choices = LazyList(map(self._build_choice, deltas), has_large_items=True)
        body = self._common_fields | {"choices": choices}
        if api_request.return_token_ids and api_request.is_chat and deltas[0].is_first:
            body["prompt_token_ids"] = deltas[0].choice.prompt.token_ids
        if api_request.continuous_usage:
            body["usage"] = self._build_usage()
        return body

    def _build_usage(self) -> dict[str, Any]:
        num_prompt_tokens = self._generation.prompt_tokens
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": self._num_tokens_sent,
            "total_tokens": num_prompt_tokens + self._num_tokens_sent,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }

    def _build_completion_choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        text = delta.text
        tokens = delta.tokens
        offsets = delta.text_offsets
        if self._api_request.echo:
            prompt_offsets = []
            if delta.is_first:
                prompt_text, prompt_tokens, prompt_offsets = self._echo_prompt(delta.choice)
                self._num_echoed_chars[delta.choice.index] = len(prompt_text)
                text = prompt_text + text
                tokens = prompt_tokens + tokens
            answer_start = self._num_echoed_chars[delta.choice.index]
            offsets = prompt_offsets + [answer_start + offset for offset in offsets]
        logprobs = self._build_completion_logprobs(tokens, offsets) if self._with_logprobs else None
        choice = self._wrap_choice(delta, "text", text, logprobs)
        if self._api_request.return_token_ids and delta.is_first:
            choice["prompt_token_ids"] = delta.choice.prompt.token_ids
        return choice

    def _echo_prompt(self, choice: Choice) -> tuple[str, list[Token], list[int]]:
        """Return the prompt's text, its tokens with their logprobs, and each one's text offset."""
        client_prompt = self._api_request.request.prompts[
            choice.index // self._generation.request.n
        ]
        if isinstance(client_prompt, str) and not self._with_logprobs:
            return client_prompt, [], []
        tokenizer = self._tokenizer
        token_ids = choice.prompt.token_ids
        detokenizer = IncrementalDetokenizer(
            tokenizer, stop=(), starts_text=True, shown_special_ids=tokenizer.special_ids
        )
        pieces = []
        offsets = []
        for token in token_ids:
            offset = detokenizer.num_chars
            offsets.append(offset)
            # A special token that the tokenizer added, such as BOS, is not in the client's text.
            is_added = (
                isinstance(client_prompt, str)
                and token in tokenizer.special_ids
                and not client_prompt.startswith(tokenizer.label(token), offset)
            )
            if not is_added:
                pieces.append(detokenizer.add(token, may_stop=False))
        if isinstance(client_prompt, str):
            text = client_prompt
        else:
            text = "".join(pieces) + detokenizer.flush()
        tokens = [Token(0, token_ids[0])]  # the first token has no logprob
        for token, scored in zip(token_ids[1:], choice.prompt_logprobs or (), strict=False):
            tokens.append(Token(0, token, logprob=scored.logprob, top=scored.top))
        return text, tokens, [min(offset, len(text)) for offset in offsets[: len(tokens)]]

    def _build_chat_choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        stream = self._api_request.stream
        message: dict[str, Any] = {}
        if delta.is_first:
            syntax = delta.choice.prompt.syntax
            assert syntax
            self._parsers[delta.choice.index] = ResponseParser(syntax)
            message["role"] = "assistant"
        parser = self._parsers[delta.choice.index]
        parsed = parser.feed(delta.text, delta.finish_reason is not None, delta.was_cut)
        message["content"] = parsed.content
        if not parsed.content and (parsed.calls or parsed.reasoning):
            message["content"] = None
        if parsed.reasoning:  # clients know it by either name
            message["reasoning_content"] = parsed.reasoning
            message["reasoning"] = parsed.reasoning
        if parsed.calls:
            message["tool_calls"] = [_build_tool_call(call, stream) for call in parsed.calls]
        logprobs = self._build_chat_logprobs(delta) if self._with_logprobs else None
        choice = self._wrap_choice(delta, "delta" if stream else "message", message, logprobs)
        if delta.finish_reason == "stop" and parser.has_complete_calls:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _wrap_choice(
        self, delta: ChoiceDelta, content_key: str, content: Any, logprobs: Any
    ) -> dict[str, Any]:
        """Add the fields that a completion's choice and a chat's choice have in common."""
        choice = {
            "index": delta.choice.index,
            content_key: content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }
        if self._api_request.return_token_ids:
            choice["token_ids"] = [token.token for token in delta.tokens]
        if self._api_request.return_trace and delta.finish_reason:
            trace = trace_fields(delta.choice)
            choice["trace"] = trace | {"cached_tokens": delta.choice.cached_tokens}
        return choice

    def _build_completion_logprobs(self, tokens: list[Token], offsets: list[int]) -> dict[str, Any]:
        label = self._tokenizer.label
        return {
            "tokens": [label(token.token) for token in tokens],
            "token_logprobs": LazyList(_clamp_logprob(token.logprob) for token in tokens),
            "top_logprobs": LazyList(map(self._build_completion_top, tokens)),
            "text_offset": offsets,
        }

    def _build_completion_top(self, token: Token) -> dict[str, float | None] | None:
        if token.logprob is None:
            return None
        top: dict[str, float | None] = {}
        for candidate, logprob in [*(token.top or ()), (token.token, token.logprob)]:
            top.setdefault(self._tokenizer.label(candidate), _clamp_logprob(logprob))
        return top

    def _build_chat_logprobs(self, delta: ChoiceDelta) -> dict[str, Any]:
        return {"content": LazyList(map(self._build_chat_logprob, delta.tokens))}

    def _build_chat_logprob(self, token: Token) -> dict[str, Any]:
        entry = self._build_logprob_entry(token.token, token.logprob)
        entry["top_logprobs"] = [self._build_logprob_entry(*pair) for pair in token.top or ()]
        return entry

    def _build_logprob_entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": self._tokenizer.label(token),
            "logprob": _clamp_logprob(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _drop_answer(delta: ChoiceDelta) -> ChoiceDelta:
    """Remove the one token that was sampled for a request with `max_tokens` 0."""
    finish_reason = "length" if delta.finish_reason == "stop" else delta.finish_reason
    return replace(delta, text="", tokens=[], text_offsets=[], finish_reason=finish_reason)


def _build_tool_call(delta: ToolCallDelta, stream: bool) -> dict[str, Any]:
    function = {"arguments": delta.arguments}
    call: dict[str, Any] = {"index": delta.index} if stream else {}
    if delta.name is not None:
        function["name"] = delta.name
        call["id"] = f"call_{uuid.uuid4().hex[:24]}"
        call["type"] = "function"
    call["function"] = function
    return call


def _clamp_logprob(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _MIN_LOGPROB)

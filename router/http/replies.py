"""Replies in OpenAI's shapes. Plain dicts and msgspec, because this runs for every token."""

from __future__ import annotations

import json
import time
import uuid
from dataclasses import replace
from typing import Any

from msgspec.json import encode

from ...core.messages import Token
from ..dispatch.activity import trace_fields
from ..dispatch.generation import ActiveGeneration, Choice, ChoiceDelta
from ..intake.processor import in_thread_if_long
from ..text.detokenizer import IncrementalDetokenizer
from ..text.tokenizer import Tokenizer
from ..text.tool_parser import AnswerParser, CallPiece
from .requests import Call

DONE = b"data: [DONE]\n\n"

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_body(status: int, message: str, param: str | None = None) -> bytes:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "model_not_found" if (status, param) == (404, "model") else _ERROR_CODES.get(status)
    error = {"message": message, "type": kind, "param": param, "code": code}
    return json.dumps({"error": error}).encode()  # which escapes a client's lone surrogates


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class Replies:
    """Writes one call's reply, whole or as server-sent events."""

    def __init__(
        self, call: Call, generation: ActiveGeneration, model: str, tokenizer: Tokenizer
    ) -> None:
        self._call = call
        self._generation = generation
        self._tokenizer = tokenizer
        self._with_logprobs = call.request.options.logprobs is not None
        self._choice = self._chat_choice if call.chat else self._completion_choice
        self._parsers: dict[int, AnswerParser] = {}
        self._echoed: dict[int, int] = {}  # characters, by choice
        self._tokens_sent = 0
        chat_kind = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head: dict[str, Any] = {
            "id": generation.job.id,
            "object": chat_kind if call.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        if call.include_usage:
            self._head["usage"] = None

    async def whole(self, deltas: list[ChoiceDelta]) -> bytes:
        return await in_thread_if_long(
            self._work(deltas), lambda: encode(self._body(deltas) | {"usage": self._usage()})
        )

    async def events(self, deltas: list[ChoiceDelta]) -> bytes:
        # Many clients read only an event's first choice.
        return await in_thread_if_long(
            self._work(deltas), lambda: b"".join([event(encode(self._body([d]))) for d in deltas])
        )

    def last_events(self) -> bytes:
        if not self._call.include_usage:
            return DONE
        return event(encode(self._head | {"choices": [], "usage": self._usage()})) + DONE

    def _work(self, deltas: list[ChoiceDelta]) -> int:
        """The tokens to go through."""
        echoed = (
            delta.choice.prompt.token_ids for delta in deltas if self._call.echo and delta.is_first
        )
        return sum(map(len, echoed)) + sum(len(delta.tokens) for delta in deltas)

    def _body(self, deltas: list[ChoiceDelta]) -> dict[str, Any]:
        if self._call.only_echo:
            deltas = [_without_answer(delta) for delta in deltas]
        self._tokens_sent += sum(len(delta.tokens) for delta in deltas)
        body = self._head | {"choices": [self._choice(delta) for delta in deltas]}
        if self._call.return_token_ids and self._call.chat and deltas[0].is_first:
            body["prompt_token_ids"] = deltas[0].choice.prompt.token_ids
        if self._call.continuous_usage:
            body["usage"] = self._usage()
        return body

    def _usage(self) -> dict[str, Any]:
        prompt = self._generation.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens_sent,
            "total_tokens": prompt + self._tokens_sent,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }

    def _completion_choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        text, tokens, offsets = delta.text, delta.tokens, delta.text_offsets
        if self._call.echo:
            index = delta.choice.index
            prompt, before, places = self._echo(delta.choice) if delta.is_first else ("", [], [])
            start = self._echoed.setdefault(index, len(prompt))
            text, tokens = prompt + text, before + tokens
            offsets = places + [start + offset for offset in offsets]
        logprobs = self._completion_logprobs(tokens, offsets) if self._with_logprobs else None
        choice = self._common(delta, "text", text, logprobs)
        if self._call.return_token_ids and delta.is_first:
            choice["prompt_token_ids"] = delta.choice.prompt.token_ids
        return choice

    def _echo(self, choice: Choice) -> tuple[str, list[Token], list[int]]:
        """The prompt's text, its tokens with their scores, and where in the text each begins."""
        given = self._call.request.prompts[choice.index // self._generation.job.n]
        tokenizer, ids = self._tokenizer, choice.prompt.token_ids
        stream, pieces, offsets = (
            IncrementalDetokenizer(tokenizer, (), True, tokenizer.special_ids),
            [],
            [],
        )
        for token in ids:
            offsets.append(stream.num_chars)
            if (
                not isinstance(given, str)
                or token not in tokenizer.special_ids
                or given.startswith(tokenizer.label(token), stream.num_chars)  # unlike an added BOS
            ):
                pieces.append(stream.add(token, may_stop=False))
        tokens = [Token(0, ids[0])]
        for token, score in zip(ids[1:], choice.prompt_logprobs or (), strict=False):
            tokens.append(Token(0, token, score.logprob, score.top))
        text = given if isinstance(given, str) else "".join(pieces) + stream.flush()
        return text, tokens, [min(offset, len(text)) for offset in offsets[: len(tokens)]]

    def _chat_choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        stream, form = self._call.stream, delta.choice.prompt.syntax
        if delta.is_first:
            assert form
            self._parsers[delta.choice.index] = AnswerParser(form)
        parser = self._parsers[delta.choice.index]
        parts = parser.feed(delta.text, last=delta.finish_reason is not None)
        message: dict[str, Any] = {"role": "assistant"} if delta.is_first else {}
        message["content"] = parts.content or (None if parts.calls or parts.reasoning else "")
        if parts.reasoning:  # clients know it by either name
            message["reasoning_content"] = message["reasoning"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [_tool_call(piece, stream) for piece in parts.calls]
        logprobs = self._chat_logprobs(delta) if self._with_logprobs else None
        choice = self._common(delta, "delta" if stream else "message", message, logprobs)
        if delta.finish_reason == "stop" and parser.called:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _common(self, delta: ChoiceDelta, key: str, content: Any, logprobs: Any) -> dict[str, Any]:
        choice = {
            "index": delta.choice.index,
            key: content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }
        if self._call.return_token_ids:
            choice["token_ids"] = [token.token for token in delta.tokens]
        if self._call.return_trace and delta.finish_reason:
            choice["trace"] = trace_fields(delta.choice) | {
                "cached_tokens": delta.choice.cached_tokens
            }
        return choice

    def _completion_logprobs(self, tokens: list[Token], offsets: list[int]) -> dict[str, Any]:
        label = self._tokenizer.label
        tops = []
        for token in tokens:
            top: dict[str, float | None] = {}
            for candidate, logprob in [*(token.top or ()), (token.token, token.logprob)]:
                top.setdefault(label(candidate), _finite(logprob))
            tops.append(None if token.logprob is None else top)
        return {
            "tokens": [label(token.token) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _chat_logprobs(self, delta: ChoiceDelta) -> dict[str, Any]:
        content = [
            self._entry(token.token, token.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in token.top or ()]}
            for token in delta.tokens
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": self._tokenizer.label(token),
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _without_answer(delta: ChoiceDelta) -> ChoiceDelta:
    finish = "length" if delta.finish_reason == "stop" else delta.finish_reason
    return replace(delta, text="", tokens=[], offsets=[], finish=finish)


def _tool_call(piece: CallPiece, stream: bool) -> dict[str, Any]:
    function = {"arguments": piece.arguments}
    call: dict[str, Any] = {"index": piece.index} if stream else {}
    if piece.name is not None:
        function["name"] = piece.name
        call |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
    return call | {"function": function}


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)

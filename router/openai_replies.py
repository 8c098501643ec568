"""Replies in OpenAI's shapes. Plain dicts and msgspec, because this runs for every token."""

from __future__ import annotations

import json
import time
from typing import Any

from msgspec.json import encode

from .generation import Delta, Generation
from .openai_requests import Call
from .tokenizer import Tokenizer

DONE = b"data: [DONE]\n\n"

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def error_body(status: int, message: str, param: str | None = None) -> bytes:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "model_not_found" if (status, param) == (404, "model") else None
    error = {"message": message, "type": kind, "param": param, "code": code}
    return json.dumps({"error": error}).encode()  # which escapes a client's lone surrogates


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class Replies:
    """Writes one call's reply, whole or as server-sent events."""

    def __init__(
        self, call: Call, generation: Generation, model: str, tokenizer: Tokenizer
    ) -> None:
        self._call = call
        self._generation = generation
        self._tokenizer = tokenizer
        self._with_logprobs = call.request.options.logprobs is not None
        self._choice = self._chat_choice if call.chat else self._completion_choice
        chat_kind = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head: dict[str, Any] = {
            "id": generation.job.id,
            "object": chat_kind if call.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        if call.include_usage:
            self._head["usage"] = None

    def whole(self, deltas: list[Delta]) -> bytes:
        return encode(self._body(deltas) | {"usage": self._usage()})

    def events(self, deltas: list[Delta]) -> bytes:
        # Many clients read only an event's first choice.
        return b"".join([event(encode(self._body([delta]))) for delta in deltas])

    def last_events(self) -> bytes:
        if not self._call.include_usage:
            return DONE
        return event(encode(self._head | {"choices": [], "usage": self._usage()})) + DONE

    def _body(self, deltas: list[Delta]) -> dict[str, Any]:
        body = self._head | {"choices": [self._choice(delta) for delta in deltas]}
        if self._call.return_token_ids and self._call.chat and deltas[0].first:
            body["prompt_token_ids"] = deltas[0].choice.question.prompt
        return body

    def _usage(self) -> dict[str, Any]:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": 0},
        }

    def _completion_choice(self, delta: Delta) -> dict[str, Any]:
        logprobs = self._completion_logprobs(delta) if self._with_logprobs else None
        choice = self._common(delta, "text", delta.text, logprobs)
        if self._call.return_token_ids and delta.first:
            choice["prompt_token_ids"] = delta.choice.question.prompt
        return choice

    def _chat_choice(self, delta: Delta) -> dict[str, Any]:
        message = {"content": delta.text}
        if delta.first:
            message["role"] = "assistant"
        logprobs = self._chat_logprobs(delta) if self._with_logprobs else None
        return self._common(delta, "delta" if self._call.stream else "message", message, logprobs)

    def _common(self, delta: Delta, key: str, content: Any, logprobs: Any) -> dict[str, Any]:
        choice = {
            "index": delta.choice.index,
            key: content,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }
        if self._call.return_token_ids:
            choice["token_ids"] = [token.token for token in delta.tokens]
        return choice

    def _completion_logprobs(self, delta: Delta) -> dict[str, Any]:
        label = self._tokenizer.label
        tops = []
        for token in delta.tokens:
            top: dict[str, float | None] = {}
            for candidate, logprob in [*(token.top or ()), (token.token, token.logprob)]:
                top.setdefault(label(candidate), _finite(logprob))
            tops.append(top)
        return {
            "tokens": [label(token.token) for token in delta.tokens],
            "token_logprobs": [_finite(token.logprob) for token in delta.tokens],
            "top_logprobs": tops,
            "text_offset": delta.offsets,
        }

    def _chat_logprobs(self, delta: Delta) -> dict[str, Any]:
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


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)

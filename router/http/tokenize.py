"""The /tokenize and /detokenize routes, whose requests and responses are as in vLLM."""

from __future__ import annotations

from typing import Any

from ...core.errors import RequestError
from ...core.options import check_token_ids
from ..intake.processor import MAX_TOKENIZED_LENGTH, InputProcessor
from .bodies import RequestBody, convert_body, load_body
from .json_output import LazyList
from .requests import ChatBody, read_conversation


class TokenizeTextBody(RequestBody, kw_only=True):
    """A request for the tokens of a text."""

    prompt: str
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeChatBody(ChatBody, kw_only=True):
    """A request for the tokens of a chat's prompt. Its sampling options have no effect."""

    return_token_strs: bool | None = None


class DetokenizeBody(RequestBody, kw_only=True):
    """A request for the text of some tokens."""

    tokens: list[int]


def tokenize(processor: InputProcessor, data: bytes) -> dict[str, Any]:
    """Return the response body of /tokenize, for a `prompt` or a conversation."""
    values = load_body(data, processor.model)
    if values.get("prompt") is None:
        body = convert_body(values, TokenizeChatBody)
        prompt = read_conversation(body)
    else:
        body = convert_body(values, TokenizeTextBody)
        prompt = body.prompt
    token_ids = processor.tokenize(prompt, body.add_special_tokens)
    token_strs = None
    if body.return_token_strs:
        token_strs = LazyList(map(processor.tokenizer.label, token_ids))
    return {
        "count": len(token_ids),
        "max_model_len": processor.model.max_model_len,
        "tokens": LazyList(token_ids),
        "token_strs": token_strs,
    }


def detokenize(processor: InputProcessor, data: bytes) -> dict[str, Any]:
    """Return the response body of /detokenize."""
    values = load_body(data, processor.model, takes_token_ids=True)
    token_ids = convert_body(values, DetokenizeBody).tokens
    if len(token_ids) > MAX_TOKENIZED_LENGTH:
        raise RequestError("tokens", f"takes at most {MAX_TOKENIZED_LENGTH} ids")
    check_token_ids("tokens", token_ids, processor.model.vocab_size)
    return {"prompt": processor.tokenizer.decode(token_ids)}

"""The routes that only tokenise: /tokenize and /detokenize as in vLLM, and count_tokens."""

from __future__ import annotations

from typing import Any

from ...core.errors import RequestError
from ...core.options import check_token_ids
from ..intake.processor import MAX_TOKENIZED_LENGTH, InputProcessor
from ..intake.threads import in_thread_if_long
from ..text.conversation import Conversation
from .bodies import RequestBody, convert_body, load_body
from .exchange import Exchange
from .json_output import LazyList
from .messages.request import parse_count_request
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


async def tokenize(exchange: Exchange, data: bytes) -> dict[str, Any]:
    """Return the response body of /tokenize, for a `prompt` or a conversation."""
    processor = exchange.service.processor
    body, prompt = await in_thread_if_long(len(data), lambda: _read_prompt(processor, data))
    token_ids = await _tokenize_prompt(exchange, prompt, body.add_special_tokens, len(data))
    token_strs = None
    if body.return_token_strs:
        token_strs = LazyList(map(processor.tokenizer.label, token_ids))
    return {
        "count": len(token_ids),
        "max_model_len": processor.model.max_model_len,
        "tokens": LazyList(token_ids),
        "token_strs": token_strs,
    }


async def count_tokens(exchange: Exchange, data: bytes) -> dict[str, Any]:
    """Return the response body of /v1/messages/count_tokens."""
    model = exchange.service.model
    body, prompt = await in_thread_if_long(len(data), lambda: parse_count_request(data, model))
    token_ids = await _tokenize_prompt(exchange, prompt, body.add_special_tokens, len(data))
    return {"input_tokens": len(token_ids)}


async def detokenize(exchange: Exchange, data: bytes) -> dict[str, Any]:
    """Return the response body of /detokenize."""
    return await in_thread_if_long(len(data), lambda: _detokenize(exchange.service.processor, data))


def _read_prompt(
    processor: InputProcessor, data: bytes
) -> tuple[TokenizeChatBody | TokenizeTextBody, str | Conversation]:
    values = load_body(data, processor.model)
    if values.get("prompt") is None:
        body = convert_body(values, TokenizeChatBody)
        return body, read_conversation(body)
    body = convert_body(values, TokenizeTextBody)
    return body, body.prompt


async def _tokenize_prompt(
    exchange: Exchange, prompt: str | Conversation, add_special_tokens: bool | None, size: int
) -> list[int]:
    processor = exchange.service.processor
    images = await processor.read_images(prompt, exchange.reserve_more)
    return await in_thread_if_long(
        size, lambda: processor.tokenize(prompt, add_special_tokens, images)
    )


def _detokenize(processor: InputProcessor, data: bytes) -> dict[str, Any]:
    values = load_body(data, processor.model, takes_token_ids=True)
    token_ids = convert_body(values, DetokenizeBody).tokens
    if len(token_ids) > MAX_TOKENIZED_LENGTH:
        raise RequestError("tokens", f"takes at most {MAX_TOKENIZED_LENGTH} ids")
    check_token_ids("tokens", token_ids, processor.model.vocab_size)
    return {"prompt": processor.tokenizer.decode(token_ids)}

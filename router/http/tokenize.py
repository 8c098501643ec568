"""The /tokenize and /detokenize routes, whose requests and responses are as in vLLM."""

from __future__ import annotations

from typing import Any

from ...core.errors import RequestError
from ...core.options import check_token_ids
from ..intake.processor import MAX_TOKENIZED_LENGTH, InputProcessor
from .chat import parse_conversation
from .fields import JsonFields
from .json_output import LazyList


def tokenize(processor: InputProcessor, fields: JsonFields) -> dict[str, Any]:
    """Return the response body of /tokenize, for a `prompt` or a conversation."""
    text = fields.take("prompt", str)
    prompt = parse_conversation(fields) if text is None else text
    add_special_tokens = fields.take("add_special_tokens", bool)
    return_token_strs = fields.take("return_token_strs", bool)
    fields.refuse_unused()
    token_ids = processor.tokenize(prompt, add_special_tokens)
    token_strs = None
    if return_token_strs:
        token_strs = LazyList(map(processor.tokenizer.label, token_ids))
    return {
        "count": len(token_ids),
        "max_model_len": processor.model.max_model_len,
        "tokens": LazyList(token_ids),
        "token_strs": token_strs,
    }


def detokenize(processor: InputProcessor, fields: JsonFields) -> dict[str, Any]:
    """Return the response body of /detokenize."""
    token_ids = fields.require("tokens", list[int])
    fields.refuse_unused()
    if len(token_ids) > MAX_TOKENIZED_LENGTH:
        raise RequestError("tokens", f"takes at most {MAX_TOKENIZED_LENGTH} ids")
    check_token_ids("tokens", token_ids, processor.model.vocab_size)
    return {"prompt": processor.tokenizer.decode(token_ids)}

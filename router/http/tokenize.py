"""The /tokenize and /detokenize routes, whose requests and responses are as in vLLM."""

from __future__ import annotations

from msgspec.json import encode

from ...core.errors import RequestError
from ...core.options import check_token_ids
from ..intake.processor import MAX_TOKENIZED_LENGTH, InputProcessor
from .chat import parse_conversation
from .fields import JsonFields


def tokenize(processor: InputProcessor, fields: JsonFields) -> bytes:
    """Return the response body of /tokenize, for a `prompt` or a conversation."""
    text = fields.take("prompt", str)
    prompt = parse_conversation(fields) if text is None else text
    add_special_tokens = fields.take("add_special_tokens", bool)
    return_token_strs = fields.take("return_token_strs", bool)
    fields.refuse_unused()
    token_ids = processor.tokenize(prompt, add_special_tokens)
    token_strs = None
    if return_token_strs:
        token_strs = [processor.tokenizer.label(token) for token in token_ids]
    return encode(
        {
            "count": len(token_ids),
            "max_model_len": processor.model.max_model_len,
            "tokens": token_ids,
            "token_strs": token_strs,
        }
    )


def detokenize(processor: InputProcessor, fields: JsonFields) -> bytes:
    """Return the response body of /detokenize."""
    token_ids = fields.require("tokens", list[int])
    fields.refuse_unused()
    if len(token_ids) > MAX_TOKENIZED_LENGTH:
        raise RequestError("tokens", f"takes at most {MAX_TOKENIZED_LENGTH} ids")
    check_token_ids("tokens", token_ids, processor.model.vocab_size)
    return encode({"prompt": processor.tokenizer.decode(token_ids)})

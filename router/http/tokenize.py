"""/tokenize and /detokenize, in vLLM's shapes."""

from __future__ import annotations

from msgspec.json import encode

from ...core.errors import RequestError
from ...core.options import check_token_ids
from ..intake.processor import MAX_TOKENIZED_LENGTH, InputProcessor
from .chat import read_chat
from .fields import Fields


def tokenize(intake: InputProcessor, fields: Fields) -> bytes:
    text = fields.take("prompt", str)
    prompt = read_chat(fields) if text is None else text
    add_special_tokens = fields.take("add_special_tokens", bool)
    with_labels = fields.take("return_token_strs", bool)
    fields.refuse_the_rest()
    ids = intake.tokenize(prompt, add_special_tokens)
    reply = {"count": len(ids), "max_model_len": intake.model.max_model_len, "tokens": ids}
    labels = [intake.tokenizer.label(token) for token in ids] if with_labels else None
    return encode(reply | {"token_strs": labels})


def detokenize(intake: InputProcessor, fields: Fields) -> bytes:
    ids = fields.require("tokens", list[int])
    fields.refuse_the_rest()
    if len(ids) > MAX_TOKENIZED_LENGTH:
        raise RequestError("tokens", f"takes at most {MAX_TOKENIZED_LENGTH} ids")
    check_token_ids("tokens", ids, intake.model.vocab_size)
    return encode({"prompt": intake.tokenizer.decode(ids)})

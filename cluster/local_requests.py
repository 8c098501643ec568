"""Turning the arguments of an `Engine` call into a request, with the HTTP API's own parsers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from ..core.errors import RequestError
from ..core.messages import SamplingParams
from ..core.options import RequestOptions, check_options, check_token_ids
from ..router.http.bodies import convert_strictly
from ..router.http.requests import ChatBody, CompletionBody, parse_chat, parse_completion
from ..router.intake.defaults import ServedModel
from ..router.intake.processor import GenerationRequest, ProcessedRequest, TokenizedPrompt

# An engine is greedy and repeatable unless asked otherwise, whatever the model's own defaults are.
_DEFAULTS = {
    "temperature": 0.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "seed": 0,
}
_COMPLETION_MAX_TOKENS = 16
# The keys of a request that are not options of an engine.
_NOT_OPTIONS = {
    "model",
    "prompt",
    "messages",
    "echo",
    "stream",
    "stream_options",
    "return_token_ids",
    "return_trace",
}


def read_completion(
    prompt: str | Sequence[int], options: Mapping[str, Any], model: ServedModel
) -> GenerationRequest:
    """Raises RequestError for a wrong value, and TypeError for an unknown option."""
    values = _read_options(options, CompletionBody)
    if "max_completion_tokens" not in values:
        values.setdefault("max_tokens", _COMPLETION_MAX_TOKENS)
    if isinstance(prompt, str):
        request = parse_completion(_to_json(values | {"prompt": prompt}), model).request
        return _with_logprobs(request, options)
    token_ids = convert_strictly("prompt", list(prompt), list[int])
    request = parse_completion(_to_json(values | {"prompt": ""}), model).request
    parsed = request.options
    if "ignore_eos" not in values and not parsed.structured_output:
        parsed = structs.replace(parsed, ignore_eos=True)
    check_options(parsed, model.vocab_size)
    check_token_ids("prompt", token_ids, model.vocab_size)
    max_length = model.max_model_len - (parsed.max_tokens or 0)
    if not 0 < len(token_ids) <= max_length:
        raise RequestError("prompt", f"has {len(token_ids)} tokens, expected 1 to {max_length}")
    return _with_logprobs(replace(request, prompts=[token_ids], options=parsed), options)


def read_chat(
    messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], model: ServedModel
) -> GenerationRequest:
    """Raises RequestError for a wrong value, and TypeError for an unknown option."""
    values = _read_options(options, ChatBody) | {"messages": messages}
    return _with_logprobs(parse_chat(_to_json(values), model).request, options)


def needs_tokenizer(request: GenerationRequest) -> bool:
    options = request.options
    if options.stop or options.structured_output or not options.ignore_eos:
        return True
    return not isinstance(request.prompts[0], list)


def process_without_tokenizer(request: GenerationRequest, vocab_size: int) -> ProcessedRequest:
    """Do the work of `InputProcessor` for a request of token ids, whose options are all set."""
    options = request.options
    (token_ids,) = request.prompts
    assert isinstance(token_ids, list)
    assert options.max_tokens is not None and options.top_k is not None
    if options.min_tokens > options.max_tokens:
        raise RequestError("min_tokens", f"is more than max_tokens, {options.max_tokens}")
    if options.min_tokens and len(set(options.stop_token_ids)) == vocab_size:
        raise RequestError("stop_token_ids", "leave no token to sample before min_tokens")
    shared = set(SamplingParams.__struct_fields__) & set(RequestOptions.__struct_fields__)
    values = {name: getattr(options, name) for name in shared}
    values["top_k"] = options.top_k if 0 < options.top_k < vocab_size else 0
    prompt = TokenizedPrompt(token_ids, SamplingParams(**values), starts_text=False)
    return ProcessedRequest(request.id, [prompt], options.n, stop=(), cache_salt=options.cache_salt)


def _read_options(options: Mapping[str, Any], body_type: Any) -> dict[str, Any]:
    """Return the keys of a request's body. Unlike the server, an engine passes over none."""
    given = {key: value for key, value in options.items() if key != "prompt_logprobs"}
    unknown = given.keys() - (set(body_type.__struct_fields__) - _NOT_OPTIONS)
    if unknown:
        raise TypeError(f"there is no option {min(unknown)}")
    return _DEFAULTS | {key: value for key, value in given.items() if value is not None}


def _with_logprobs(request: GenerationRequest, options: Mapping[str, Any]) -> GenerationRequest:
    """Ask for each token's logprob, which every answer has, and for the prompt's if wanted."""
    wants_prompt = convert_strictly(
        "prompt_logprobs", options.get("prompt_logprobs") or False, bool
    )
    parsed = structs.replace(
        request.options, logprobs=request.options.logprobs or 0, prompt_logprobs=wants_prompt
    )
    return replace(request, options=parsed)


def _to_json(values: dict[str, Any]) -> bytes:
    def as_list(value: Any) -> list[Any]:
        if isinstance(value, Sequence | set | frozenset) and not isinstance(value, bytes):
            return list(value)
        raise RequestError("options", f"a {type(value).__name__} is not a plain Python value")

    return json.dumps(values, default=as_list).encode()

"""A request's options as a client gives them, and their limits.

Workers do not check options again, so every way in must call `check_options`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from .errors import RequestError
from .messages import MAX_TOP_LOGPROBS

MAX_N = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 256  # a worker scans the stop ids for every token that it generates
MAX_BIASES = 1024  # a worker applies the biases for every token that it generates
MAX_SALT_LENGTH = 1024
MAX_STRUCTURED_OUTPUT_LENGTH = 1 << 20

_INT32_MAX = 2**31 - 1
# Samplers work in float32. Within these bounds, no value overflows or rounds to zero.
_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (1, _INT32_MAX),
    "min_tokens": (0, _INT32_MAX),
    "temperature": (0, 1000),
    "top_p": (1e-20, 1),
    "min_p": (0, 1),
    "top_k": (-1, _INT32_MAX),
    "seed": (-(2**63), 2**64 - 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
    "n": (1, MAX_N),
}
_MIN_TEMPERATURE = 1e-20
_MAX_BIAS = 100


class StructuredOutput(Struct, frozen=True):
    """A structured-output constraint, which the generated text must match."""

    kind: Literal["json_schema", "regex", "choice", "grammar", "structural_tag"]
    text: str  # for a regex, its pattern; for a grammar, Lark or GBNF; for the others, JSON
    field: str = "response_format"  # the request field to name in an error
    lenient: bool = False  # whether to ignore schema keywords that cannot be enforced


class RequestOptions(Struct, frozen=True):
    """The sampling and output options of one request. None means that the client set no value."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    n: int = 1
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    min_p: float | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, bias)
    prompt_logprobs: bool = False  # with as many alternatives as `logprobs`
    cache_salt: str = ""
    structured_output: StructuredOutput | None = None
    skip_special_tokens: bool = True


def check_options(options: RequestOptions, vocab_size: int) -> None:
    """Raise a RequestError for the first option that is outside its limits."""
    ranges = _RANGES | {"logprobs": (0, min(MAX_TOP_LOGPROBS, vocab_size))}
    for field, (low, high) in ranges.items():
        value = getattr(options, field)
        if value is not None and not low <= value <= high:  # NaN fails both comparisons
            raise RequestError(field, f"must be from {low} to {high}, got {value}")
    if options.temperature and options.temperature < _MIN_TEMPERATURE:
        raise RequestError("temperature", f"must be 0 or at least {_MIN_TEMPERATURE}")
    if len(options.stop) > MAX_STOP_STRINGS:
        raise RequestError("stop", f"takes at most {MAX_STOP_STRINGS} strings")
    for string in options.stop:
        if not 1 <= len(string) <= MAX_STOP_LENGTH:
            raise RequestError("stop", f"each string must have 1 to {MAX_STOP_LENGTH} characters")
        check_text("stop", string)
    if len(options.stop_token_ids) > MAX_STOP_IDS:
        raise RequestError("stop_token_ids", f"takes at most {MAX_STOP_IDS} ids")
    check_token_ids("stop_token_ids", options.stop_token_ids, vocab_size)
    _check_biases(options.logit_bias, vocab_size)
    if len(options.cache_salt) > MAX_SALT_LENGTH:
        raise RequestError("cache_salt", f"must have at most {MAX_SALT_LENGTH} characters")
    check_text("cache_salt", options.cache_salt)
    constraint = options.structured_output
    if constraint and len(constraint.text) > MAX_STRUCTURED_OUTPUT_LENGTH:
        raise RequestError(
            constraint.field, f"must have at most {MAX_STRUCTURED_OUTPUT_LENGTH} characters"
        )


def _check_biases(biases: tuple[tuple[int, float], ...], vocab_size: int) -> None:
    if len(biases) > MAX_BIASES:
        raise RequestError("logit_bias", f"takes at most {MAX_BIASES} tokens")
    tokens = [token for token, _ in biases]
    check_token_ids("logit_bias", tokens, vocab_size)
    if len(set(tokens)) < len(tokens):
        raise RequestError("logit_bias", "names a token twice")
    for _, bias in biases:
        if not abs(bias) <= _MAX_BIAS:  # written this way to refuse NaN too
            raise RequestError(
                "logit_bias", f"must be from -{_MAX_BIAS} to {_MAX_BIAS}, got {bias}"
            )


def check_token_ids(field: str, ids: Sequence[int], vocab_size: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(field, f"token ids go from 0 to {vocab_size - 1}, got {token}")


def check_text(field: str, text: str) -> None:
    """Raise a RequestError if the text cannot be encoded as UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(field, "holds a lone surrogate, which is not valid Unicode") from None

"""Parsing a client's JSON, after counting it.

The parser holds the GIL, and a few megabytes of `[],` become millions of objects. So the text is
first counted in slices, and one that is over a limit is never parsed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.errors import RequestError
from ...core.options import MAX_STRUCTURED_OUTPUT_LENGTH

MAX_DEPTH = 64  # of objects and arrays within one another
MAX_VALUES = 1 << 18  # keys included
MAX_FRACTIONS = 1 << 15  # a chat template writes them out again, which is slow
MAX_TOKEN_IDS = 6_000_000  # more five-digit ids than fit in a body

_MAX_DIGITS = 100  # converting an integer takes time that grows with the square of its length
_SLICE_LENGTH = 1 << 16
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_INTEGER_LIST_BYTES = b"0123456789-, \t\r\n"
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class MalformedJson(RequestError):
    """A text is not JSON, or nests too deeply to be read as JSON."""


class JsonParser:
    """Parses the JSON texts of one request. The limits apply to all of them together."""

    def __init__(self, takes_token_ids: bool = False) -> None:
        """With `takes_token_ids`, integers have a larger limit of their own."""
        self._takes_token_ids = takes_token_ids
        self._num_values = 0
        self._num_integers = 0
        self._num_fractions = 0

    def parse(self, field: str, data: str | bytes) -> Any:
        """Parse a text. NaN is let through. Raises RequestError.

        A lone surrogate, which a client leaves when it cuts a text inside an emoji, becomes U+FFFD.
        """

        def parse_fraction(text: str) -> float:
            self._num_fractions += 1
            if self._num_fractions > MAX_FRACTIONS:
                raise RequestError(field, f"must have at most {MAX_FRACTIONS} decimal fractions")
            return float(text)

        try:
            if not isinstance(data, str):
                data = data.decode(json.detect_encoding(data))
            self._count(field, data)
            if len(data) <= _SLICE_LENGTH:
                value = json.loads(data, parse_float=parse_fraction)
            else:
                # The parser lets other threads run only while it calls Python code, such as these.
                value = json.loads(
                    data,
                    parse_int=_parse_integer,
                    parse_float=parse_fraction,
                    object_hook=lambda value: value,
                )
        except RequestError:
            raise
        except ValueError as error:
            raise MalformedJson(field, f"is not valid JSON: {error}") from None
        return _replace_surrogates(value) if _may_escape_surrogates(data) else value

    def _count(self, field: str, text: str) -> None:
        depth = 0
        for skeleton in _skeletons(text):
            num_openings = skeleton.count(b"[") + skeleton.count(b"{")
            num_values = num_openings + skeleton.count(b",") + skeleton.count(b":")
            if self._takes_token_ids:
                # Every value but an integer has some other character.
                num_others = len(skeleton.translate(None, _INTEGER_LIST_BYTES))
                self._num_integers += max(0, num_values - num_others)
                num_values = min(num_values, num_others)
            self._num_values += num_values
            if self._num_values > MAX_VALUES:
                raise RequestError(field, f"must have at most {MAX_VALUES} JSON values")
            if self._num_integers > MAX_TOKEN_IDS:
                raise RequestError(field, f"must have at most {MAX_TOKEN_IDS} token ids")
            steps = skeleton.translate(_DEPTH_STEPS, _NOT_BRACKETS)
            may_be_too_deep = depth + num_openings > MAX_DEPTH
            if may_be_too_deep and depth + np.frombuffer(steps, np.int8).cumsum().max() > MAX_DEPTH:
                raise MalformedJson(field, f"must not nest JSON more than {MAX_DEPTH} deep")
            depth += 2 * num_openings - len(steps)


def serialize_schema(field: str, value: Any) -> str:
    """Write a schema as JSON piece by piece, so that a huge one is refused before it costs much."""
    pieces = []
    length = 0
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(value):
        pieces.append(piece)
        length += len(piece)
        if length > MAX_STRUCTURED_OUTPUT_LENGTH:
            raise RequestError(
                field, f"must have at most {MAX_STRUCTURED_OUTPUT_LENGTH} characters"
            )
    return "".join(pieces)


def _may_escape_surrogates(text: str) -> bool:
    for start in range(0, len(text), _SLICE_LENGTH):
        piece = text[start : start + _SLICE_LENGTH + 2]
        if "\\ud" in piece or "\\uD" in piece:
            return True
    return False


def _replace_surrogates(value: Any) -> Any:
    """Return parsed JSON without surrogates. The parser has already joined those that pair up."""
    if isinstance(value, dict):
        return {_replace_surrogates(key): _replace_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_surrogates(item) for item in value]
    if not isinstance(value, str) or value.isascii():
        return value
    starts = range(0, len(value), _SLICE_LENGTH)
    return "".join(_SURROGATE.sub("\ufffd", value[at : at + _SLICE_LENGTH]) for at in starts)


def _skeletons(text: str) -> Iterator[bytes]:
    """Yield a JSON text in slices, with each string reduced to one quote."""
    in_string = False
    escape = ""  # a backslash that ended the last slice
    for start in range(0, len(text), _SLICE_LENGTH):
        piece = escape + text[start : start + _SLICE_LENGTH]
        piece = piece.replace("\\\\", "__").replace('\\"', "__")
        escape = "\\" if piece.endswith("\\") else ""
        parts = piece.split('"')
        outside = parts[1::2] if in_string else parts[::2]
        in_string ^= len(parts) % 2 == 0
        ending = '"' if in_string else ""
        yield ('"'.join(outside) + ending).encode("ascii", "replace")


def _parse_integer(text: str) -> int:
    if len(text) > _MAX_DIGITS:
        raise ValueError(f"a number has more than {_MAX_DIGITS} digits")
    return int(text)

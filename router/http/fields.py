"""The JSON of an HTTP request. Every key is used or refused by name."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from ...core.errors import RequestError
from ...core.options import MAX_STRUCTURED_OUTPUT_LENGTH, check_text

MAX_DEPTH = 64  # of objects and arrays within one another
MAX_BRACKETS = 1 << 20  # parsing very many objects or arrays would hold up every stream

_LONG = 1 << 20
# The parser holds the GIL except while it calls Python code, such as this.
_PAUSING: dict[str, Any] = {"parse_int": lambda s: int(s), "parse_float": lambda s: float(s)}

# Options that are not implemented, each with the values that ask for nothing. False is not one
# of those for every option, so a key that is not listed here may only be null.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["echo", "store", "include_stop_str_in_output", "use_beam_search"], (False,)),
    **dict.fromkeys(["continue_final_message", "return_tokens_as_token_ids"], (False,)),
    **dict.fromkeys(["tools", "functions", "tool_calls", "annotations", "bad_words"], ([],)),
    **dict.fromkeys(["metadata", "chat_template_kwargs"], ({},)),
    **dict.fromkeys(["suffix", "refusal"], ("",)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    "add_generation_prompt": (True,),
    "include_obfuscation": (False,),
    "parallel_tool_calls": (False, True),
    "modalities": ([], ["text"]),
    "service_tier": ("auto", "default"),
    "best_of": (1,),
}


class UnknownModel(RequestError):
    def __init__(self, served: str) -> None:
        super().__init__("model", f"this server has only {served}")


class Fields:
    """A JSON object whose keys are taken one by one. Null is the same as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise RequestError(path or "body", "must be a JSON object")
        self._values = {key: item for key, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def take(self, key: str, kind: Any = Any, default: Any = None) -> Any:
        if key not in self._values:
            return default
        return convert(self._prefix + key, self._values.pop(key), kind)

    def require(self, key: str, kind: Any = Any) -> Any:
        if key not in self._values:
            raise RequestError(self._prefix + key, "is required")
        return self.take(key, kind)

    def child(self, key: str) -> Fields:
        """The object under a key that is required."""
        return Fields(self.require(key), self.path(key))

    def path(self, key: str) -> str:
        return self._prefix + key

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._values.pop(key, None)

    def refuse_the_rest(self) -> None:
        for key, value in self._values.items():
            if not any(_same(value, neutral) for neutral in _NEUTRAL.get(key, ())):
                raise RequestError(self._prefix + key, "is not supported")


def read_body(body: bytes, model: str) -> Fields:
    fields = Fields(read_json("body", body))
    if fields.take("model", str, model) != model:
        raise UnknownModel(model)
    return fields


def read_json(field: str, text: str | bytes) -> Any:
    too_deep = RequestError(field, f"must not nest JSON more than {MAX_DEPTH} deep")
    if len(text) > _LONG:
        data = text if isinstance(text, bytes) else text.encode(errors="replace")
        if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
            raise RequestError(field, f"must have at most {MAX_BRACKETS} opening brackets")
    try:
        # This parser lets NaN and lone surrogates through, so their fields can be named later.
        value = json.loads(text, **(_PAUSING if len(text) > _LONG else {}))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None
    level = [[value]]
    for _ in range(MAX_DEPTH + 1):
        children = (item.values() if type(item) is dict else item for item in level)
        level = [child for items in children for child in items if type(child) in (dict, list)]
        if not level:
            return value
    raise too_deep


def write_json(field: str, value: Any) -> str:
    """Of a schema. Piece by piece, so that a huge one is refused before it has cost much."""
    pieces, length = [], 0
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(value):
        pieces.append(piece)
        if (length := length + len(piece)) > MAX_STRUCTURED_OUTPUT_LENGTH:
            raise RequestError(
                field, f"must have at most {MAX_STRUCTURED_OUTPUT_LENGTH} characters"
            )
    check_text(field, text := "".join(pieces))
    return text


def convert(field: str, value: Any, kind: Any) -> Any:
    """Strictly: a boolean is no number, and neither is a string."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise RequestError(field, str(error).replace("`$", f"`{field}")) from None


def _same(value: Any, neutral: Any) -> bool:
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)

"""Reading the JSON of an HTTP request, so that every key is either used or refused by name."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from ...core.errors import RequestError
from ...core.options import MAX_STRUCTURED_OUTPUT_LENGTH, check_text

MAX_DEPTH = 64  # of objects and arrays within one another
MAX_BRACKETS = 1 << 20  # parsing very many objects or arrays would hold up every stream

_LONG_JSON_LENGTH = 1 << 20
# The parser holds the GIL except while it calls Python code. These hooks let other threads run.
_GIL_RELEASING_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
}

# Options that are not implemented, each with the values that are accepted because they change
# nothing. False is not such a value for every option, so a key that is not here may only be null.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "annotations": ([],),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_obfuscation": (False,),
    "include_stop_str_in_output": (False,),
    "metadata": ({},),
    "modalities": ([], ["text"]),
    "parallel_tool_calls": (False, True),
    "refusal": ("",),
    "return_tokens_as_token_ids": (False,),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}


class UnknownModel(RequestError):
    """The request names a model other than the one that is served."""

    def __init__(self, served: str) -> None:
        super().__init__("model", f"this server has only {served}")


class JsonFields:
    """A JSON object whose keys are taken one by one. A null value is the same as an absent key.

    Every error is a RequestError that names the key by its full path, such as `messages[0].role`.
    """

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise RequestError(path or "body", "must be a JSON object")
        self._unused = {key: item for key, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def take(self, key: str, value_type: Any = Any, default: Any = None) -> Any:
        """Remove an optional key and return its value, checked against `value_type`."""
        if key not in self._unused:
            return default
        return convert_strictly(self.path(key), self._unused.pop(key), value_type)

    def require(self, key: str, value_type: Any = Any) -> Any:
        if key not in self._unused:
            raise RequestError(self.path(key), "is required")
        return self.take(key, value_type)

    def require_object(self, key: str) -> JsonFields:
        return JsonFields(self.require(key), self.path(key))

    def path(self, key: str) -> str:
        return self._prefix + key

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._unused.pop(key, None)

    def refuse_unused(self) -> None:
        """Raise RequestError for any key that has not been taken, unless its value is neutral."""
        for key, value in self._unused.items():
            if not any(_json_equal(value, neutral) for neutral in _NEUTRAL_VALUES.get(key, ())):
                raise RequestError(self.path(key), "is not supported")


def parse_body(body: bytes, model_name: str) -> JsonFields:
    """Parse a request's body, and check that its `model`, if it has one, is the served model."""
    fields = JsonFields(parse_json("body", body))
    if fields.take("model", str, default=model_name) != model_name:
        raise UnknownModel(model_name)
    return fields


def parse_json(field: str, text: str | bytes) -> Any:
    """Parse a client's JSON, within the limits on its depth and its number of brackets."""
    too_deep = RequestError(field, f"must not nest JSON more than {MAX_DEPTH} deep")
    hooks = {}
    if len(text) > _LONG_JSON_LENGTH:
        data = text if isinstance(text, bytes) else text.encode(errors="replace")
        if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
            raise RequestError(field, f"must have at most {MAX_BRACKETS} opening brackets")
        hooks = _GIL_RELEASING_HOOKS
    try:
        # This parser lets NaN and lone surrogates through, so their fields can be named later.
        value = json.loads(text, **hooks)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None
    if _is_too_deep(value):
        raise too_deep
    return value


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
    text = "".join(pieces)
    check_text(field, text)
    return text


def convert_strictly(field: str, value: Any, value_type: Any) -> Any:
    """Convert parsed JSON to a type. Neither a boolean nor a string is accepted as a number."""
    try:
        return msgspec.convert(value, value_type)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise RequestError(field, str(error).replace("`$", f"`{field}")) from None


def _is_too_deep(value: Any) -> bool:
    containers = [[value]]  # the objects and arrays at one depth
    for _ in range(MAX_DEPTH + 1):
        contents = (item.values() if type(item) is dict else item for item in containers)
        containers = [child for items in contents for child in items if type(child) in (dict, list)]
        if not containers:
            return False
    return True


def _json_equal(value: Any, other: Any) -> bool:
    """Compare as JSON does, where true is not 1."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)

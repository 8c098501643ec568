"""Reading the JSON of an HTTP request, so that every key is either used or refused by name."""

from __future__ import annotations

from typing import Any

import msgspec

from ...core.errors import RequestError
from .json_input import JsonParser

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
                raise RequestError(self.path(key[:100]), "is not supported")


def parse_body(body: bytes, model_name: str, takes_token_ids: bool) -> JsonFields:
    """Parse a request's body, and check that its `model`, if it has one, is the served model."""
    fields = JsonFields(JsonParser(takes_token_ids).parse("body", body))
    if fields.take("model", str, default=model_name) != model_name:
        raise UnknownModel(model_name)
    return fields


def convert_strictly(field: str, value: Any, value_type: Any) -> Any:
    """Convert parsed JSON to a type. Neither a boolean nor a string is accepted as a number."""
    try:
        return msgspec.convert(value, value_type)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise RequestError(field, str(error).replace("`$", f"`{field}")) from None


def _json_equal(value: Any, other: Any) -> bool:
    """Compare as JSON does, where true is not 1."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)

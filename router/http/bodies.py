"""Converting a request's JSON to its declared type, and deciding about keys that the type lacks.

A key that only labels a request, a message or a tool is passed over. An option that would change
the answer is refused, since ignoring it would give a plausible wrong answer.
"""

from __future__ import annotations

import difflib
import re
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ...core.errors import RequestError
from ..intake.defaults import ServedModel
from .errors import UnknownModel
from .json_input import JsonParser

_MAX_UNKNOWN_KEYS = 256
_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
# The options of OpenAI, Anthropic, vLLM, SGLang, llama.cpp, Ollama and transformers that a route
# refuses unless its type declares them. Each has the values that change nothing, and are accepted.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "background": (False,),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "context_management": ([], {}, {"edits": []}, _KEEP_ALL_THINKING),
    "continue_final_message": (False,),
    "custom_params": ({},),
    "echo": (False,),
    "extra_body": ({},),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logprobs": (False,),
    "mcp_servers": ([],),
    "mirostat": (0,),
    "modalities": ([], ["text"]),
    "n": (1,),
    "no_stop_trim": (False,),
    "num_beams": (1,),
    "options": ({},),
    "parallel_tool_calls": (True,),
    "repeat_penalty": (1,),
    "resumption": ({"type": "disabled"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_trace": (False,),
    "separate_reasoning": (True,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_a": (0,),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "typ_p": (1,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "watermark": (False, {"enabled": False}),
    "watermarking": (False,),
}
# More such options, which have no neutral value but null, and the families that their names form.
_OTHER_OPTIONS = re.compile(
    r"""
    adaptive_target | audio | chat_template | compaction | container | conversation | do_sample
    | documents | ebnf | extra_key | format | generation_config | grammar | images | images_config
    | input | input_ids | instructions | json_schema | lora | lora_path | max_length
    | media_io_kwargs | messages | min_length | moderation | n_predict | no_repeat_ngram_size
    | num_predict | output_config | output_format | penalty_alpha | previous_response_id | prompt
    | prompt_embeds | prompt_logprobs | regex | repetition_detection | response_format | samplers
    | sampling_params | session_params | structural_tag | system | system_prompt | temp | text
    | tfs_z | think | thread | vllm_xargs | web_search_options
    | (dry|dynatemp|guided|logits|mirostat|mm|reasoning|repeat|stop|thinking|top|xtc)(_\w+)?
    | \w+_(cutoff|dynamic_patch|penalty|processor|thinking|token_ids|tokens|transfer_params)
    """,
    re.VERBOSE,
)
# The keys that hold part of a message or of a tool in some API, by the list that has such items.
# An item whose type lacks one is in another API's form, and the model would not see that part.
_MESSAGE_KEYS = {"audio", "function_call", "images", "partial", "prefix", "tool_calls", "tools"}
_CONTENT_KEYS = {
    "messages": _MESSAGE_KEYS,
    "input": _MESSAGE_KEYS,
    "tools": {"inputSchema", "input_schema", "parameters", "schema", "strict"},
}
_SIMILAR_LABELS = {"speed"}  # a service tier of Anthropic, and no misspelling of `seed`
_STORES_NOTHING = "is not supported: kvspan stores no responses, so send the whole conversation"
_PROBLEMS = {"previous_response_id": _STORES_NOTHING, "conversation": _STORES_NOTHING}

_Value = TypeVar("_Value")
_Body = TypeVar("_Body", bound="RequestBody")


class RequestBody(Struct, kw_only=True):
    """The base of every request's type. Null is the same as an absent key."""

    model: str | None = None


def load_body(data: bytes, model: ServedModel, takes_token_ids: bool = False) -> dict[str, Any]:
    """Parse a request's JSON, and check that its `model`, if it has one, is the served model."""
    values = JsonParser(takes_token_ids).parse("body", data)
    if not isinstance(values, dict):
        raise RequestError("body", "must be a JSON object")
    name = values.get("model")
    if isinstance(name, str) and name not in model.names:
        raise UnknownModel(model.names)
    return values


def convert_body(values: dict[str, Any], body_type: type[_Body]) -> _Body:
    """Check a parsed request against its type. A RequestError names the key by its full path."""
    declared = body_type.__struct_fields__
    unknown = [key for key, value in values.items() if value is not None and key not in declared]
    if len(unknown) > _MAX_UNKNOWN_KEYS:
        raise RequestError("body", f"must have at most {_MAX_UNKNOWN_KEYS} unknown keys")
    for key in unknown:
        _refuse_if_option(key[:100], values[key], declared)
    body = convert_strictly("", values, body_type)
    _refuse_unknown_suboptions("", values, body)
    for name, keys in _CONTENT_KEYS.items():
        items = getattr(body, name, None)
        for index, item in enumerate(items if isinstance(items, list) else ()):
            _refuse_lost_content(f"{name}[{index}]", values[name][index], item, keys)
    return body


def convert_strictly(field: str, value: Any, value_type: type[_Value]) -> _Value:
    """Convert parsed JSON to a type. Neither a boolean nor a string is accepted as a number."""
    try:
        return msgspec.convert(value, value_type)
    except msgspec.ValidationError as error:
        raise _name_the_field(field, str(error)) from None


def required(field: str, value: _Value | None) -> _Value:
    """Return a value that is optional in its type, but needed because of another key's value."""
    if value is None:
        raise RequestError(field, "is required")
    return value


def _refuse_if_option(key: str, value: Any, declared: tuple[str, ...]) -> None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()
    if name not in declared and (name in _NEUTRAL_VALUES or _OTHER_OPTIONS.fullmatch(name)):
        if not any(_json_equal(value, neutral) for neutral in _NEUTRAL_VALUES.get(name, ())):
            raise RequestError(key, _PROBLEMS.get(name, "is not supported"))
        return
    similar = difflib.get_close_matches(name, declared, n=1, cutoff=0.88)
    if similar and key not in _SIMILAR_LABELS:
        raise RequestError(key, f"is not supported; did you mean {similar[0]}?")


def _refuse_unknown_suboptions(prefix: str, values: dict[str, Any], parent: Struct) -> None:
    """Refuse any unknown key inside an option that is an object, since no label stands there."""
    for name in parent.__struct_fields__:
        option = getattr(parent, name)
        if not isinstance(option, Struct):
            continue
        for key, value in values[name].items():
            if value is not None and key not in option.__struct_fields__:
                raise RequestError(f"{prefix}{name}.{key[:100]}", "is not supported")
        _refuse_unknown_suboptions(f"{prefix}{name}.", values[name], option)


def _refuse_lost_content(path: str, values: dict[str, Any], item: Struct, keys: set[str]) -> None:
    """Refuse any of these keys that an item has and its type lacks, in a tool's `function` too."""
    for key in sorted(keys & values.keys()):
        if values[key] and key not in item.__struct_fields__:
            raise RequestError(f"{path}.{key}", "is not supported in this place")
    if function := getattr(item, "function", None):
        _refuse_lost_content(f"{path}.function", values["function"], function, keys)


def _name_the_field(field: str, message: str) -> RequestError:
    """Restate an error of msgspec, which ends in a path such as `$.messages[0].role`."""
    problem, has_path, path = message.rpartition(" - at `$")
    if not has_path:
        problem = message
        path = ""
    path = (field + path.removesuffix("`")).removeprefix(".")
    missing = re.fullmatch(r"Object missing required field `(\w+)`", problem)
    if missing:
        return RequestError(f"{path}.{missing[1]}".removeprefix("."), "is required")
    if problem.startswith("Invalid "):  # msgspec's word for a value outside a Literal or a union
        value = problem[:100].partition(" value ")[2]
        return RequestError(path, f"{value} is not supported")
    owner = re.sub(r"(\[[\d.]+\])+$", "", path)
    if owner == path or problem.startswith("Expected `object"):
        return RequestError(path, problem)
    return RequestError(owner, f"{problem}, at {path}")  # an item in a list of plain values


def _json_equal(value: Any, other: Any) -> bool:
    """Compare as JSON does, where true is not 1."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)

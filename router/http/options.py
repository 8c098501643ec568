"""The options that every generating route takes, and the request that they become."""

from __future__ import annotations

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from ...core.errors import RequestError
from ...core.options import RequestOptions, StructuredOutput
from ..intake.processor import GenerationRequest
from .bodies import RequestBody, required
from .json_input import JsonParser, serialize_schema

_ANY_OBJECT = {"type": "object"}


class StructuredOutputsOption(Struct, kw_only=True):
    """vLLM's constraints on the answer. At most one may be given."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    choice: list[str] | None = None
    regex: str | None = None
    grammar: str | None = None
    structural_tag: str | None = None


class JsonSchemaOption(Struct, kw_only=True):
    """A schema that the answer must match."""

    schema: dict[str, Any] | None = None
    strict: bool | None = None
    name: str | None = None
    description: str | None = None


class OutputFormatOption(JsonSchemaOption, kw_only=True):
    """The form of the answer, as Responses and Messages give it."""

    type: Literal["text", "json_object", "json_schema"]


class GenerationBody(RequestBody, kw_only=True):
    """The sampling options of every API."""

    stream: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: tuple[int, ...] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: StructuredOutputsOption | None = None


@dataclass(frozen=True)
class ApiRequest:
    """A parsed request to any API. `InputProcessor` checks its values later."""

    request: GenerationRequest
    stream: bool
    client_keys: Mapping[str, str]  # by field, where the client gave it under another name

    def rename_error_field(self, error: RequestError) -> None:
        """Make an error name the key that the client used."""
        error.rename_field(self.client_keys.get(error.field, error.field))


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def read_options(
    body: GenerationBody, output_format: StructuredOutput | None, **overrides: Any
) -> RequestOptions:
    """Return a request's options. `overrides` are those that its API gives in a way of its own."""
    options = {
        name: getattr(body, name)
        for name in GenerationBody.__struct_fields__
        if name in RequestOptions.__struct_fields__
    }
    options["stop"] = (body.stop,) if body.stop and isinstance(body.stop, str) else None
    if isinstance(body.stop, list):
        options["stop"] = tuple(body.stop)
    options["logit_bias"] = _read_logit_bias(body.logit_bias or {})
    outputs = [output_format] if output_format else []
    if body.structured_outputs:
        outputs += _read_structured_outputs(body.structured_outputs)
    if len(outputs) > 1:
        raise RequestError(outputs[1].field, f"cannot be combined with {outputs[0].field}")
    options["structured_output"] = outputs[0] if outputs else None
    given = [*options.items(), *overrides.items()]
    return RequestOptions(**{name: value for name, value in given if value is not None})


def merge_max_tokens(body: GenerationBody, key: str, value: int | None) -> int | None:
    """Return the answer's limit, which the API also takes under this other key."""
    if value is not None and body.max_tokens not in (None, value):
        raise RequestError(key, "differs from max_tokens; give one of them")
    return body.max_tokens if value is None else value


def read_output_format(field: str, option: OutputFormatOption | None) -> StructuredOutput | None:
    if option and option.schema and option.type != "json_schema":
        raise RequestError(f"{field}.schema", "needs type to be json_schema")
    if option is None or option.type == "text":
        return None
    if option.type == "json_object":
        return json_output(field, _ANY_OBJECT)
    return json_output(field, required(f"{field}.schema", option.schema), option.strict)


def json_output(
    field: str, schema: Any = _ANY_OBJECT, strict: bool | None = None
) -> StructuredOutput:
    """Return the constraint that the answer matches a schema."""
    text = serialize_schema(field, schema)
    return StructuredOutput(kind="json_schema", text=text, field=field, lenient=strict is False)


def _read_logit_bias(biases: dict[str, float]) -> tuple[tuple[int, float], ...]:
    if not all(re.fullmatch(r"-?[0-9]{1,18}", key) for key in biases):
        raise RequestError("logit_bias", "its keys must be token ids")
    return tuple((int(key), bias) for key, bias in biases.items())


def _read_structured_outputs(option: StructuredOutputsOption) -> list[StructuredOutput]:
    outputs = []
    schema = option.json
    if isinstance(schema, str):
        schema = JsonParser().parse("structured_outputs.json", schema)
    if option.json is not None:
        outputs.append(json_output("structured_outputs.json", schema))
    if option.json_object:
        outputs.append(json_output("structured_outputs.json_object"))
    if option.choice is not None:
        field = "structured_outputs.choice"
        outputs.append(StructuredOutput("choice", serialize_schema(field, option.choice), field))
    if option.regex is not None:
        outputs.append(StructuredOutput("regex", option.regex, "structured_outputs.regex"))
    if option.grammar is not None:
        outputs.append(StructuredOutput("grammar", option.grammar, "structured_outputs.grammar"))
    if option.structural_tag is not None:
        field = "structured_outputs.structural_tag"
        outputs.append(StructuredOutput("structural_tag", option.structural_tag, field))
    return outputs


def asks_for_retention(prompt_cache_retention: str | None) -> bool:
    """Return whether a client asks for more than OpenAI's default retention of its prompt."""
    return prompt_cache_retention not in (None, "in_memory", "in-memory")

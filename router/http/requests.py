"""Requests to /v1/completions and /v1/chat/completions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, structs, to_builtins

from ...core.errors import RequestError
from ...core.options import RequestOptions, StructuredOutput
from ..intake.defaults import ServedModel
from ..intake.processor import GenerationRequest, InputPrompt
from ..text.conversation import Conversation, PromptEnding
from ..text.images import ChatImages
from .bodies import convert_body, convert_strictly, load_body, required
from .chat import ChatTool, ChatToolChoice, ChatTurn, read_messages, read_tools
from .conversation import reasoning_kwargs
from .json_input import serialize_schema
from .options import (
    ApiRequest,
    GenerationBody,
    JsonSchemaOption,
    asks_for_retention,
    json_output,
    merge_max_tokens,
    new_id,
    read_options,
)

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default


class StreamOption(Struct, kw_only=True):
    """What a stream reports beside the answer."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # events are never padded


class ResponseFormatOption(Struct, kw_only=True):
    """The form of the answer."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"] | None = None
    json_schema: JsonSchemaOption | None = None
    # A structural tag has either a format, or structures and triggers.
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None


class OpenAIBody(GenerationBody, kw_only=True):
    """The keys that a completion and a chat completion share."""

    n: int | None = None
    max_completion_tokens: int | None = None
    response_format: ResponseFormatOption | None = None
    stream_options: StreamOption | None = None
    return_token_ids: bool | None = None
    return_trace: bool | None = None
    prompt_cache_retention: str | None = None


class CompletionBody(OpenAIBody, kw_only=True):
    """A request to continue a text, a list of token ids, or a list of either."""

    prompt: str | list[int | str | list[int]]
    echo: bool | None = None
    logprobs: int | bool | None = None


class ChatBody(OpenAIBody, kw_only=True):
    """A request to answer a conversation."""

    messages: list[ChatTurn]
    tools: list[ChatTool] | None = None
    tool_choice: str | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None


@dataclass(frozen=True)
class OpenAIRequest(ApiRequest):
    """A completion or a chat completion: what to generate, and the form of the response."""

    is_chat: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    return_trace: bool
    echo: bool
    echo_only: bool  # max_tokens is 0. A worker still samples one token, which is not reported


def parse_completion(data: bytes, model: ServedModel) -> OpenAIRequest:
    values = load_body(data, model, takes_token_ids=True)
    values.pop("parallel_tool_calls", None)  # some clients send it with every request
    body = convert_body(values, CompletionBody)
    if body.logprobs is True:
        raise RequestError("logprobs", "must be the number of alternatives, not true")
    options = _read_options(body, logprobs=None if body.logprobs is False else body.logprobs)
    echo_only = bool(body.echo) and options.max_tokens == 0
    options = structs.replace(
        options,
        max_tokens=1 if echo_only else options.max_tokens,
        prompt_logprobs=bool(body.echo) and options.logprobs is not None,
    )
    request = GenerationRequest(
        id=new_id("cmpl-"),
        prompts=_read_prompts(body.prompt),
        options=options,
        num_bytes=len(data),
        default_max_tokens=_COMPLETION_MAX_TOKENS,
        add_special_tokens=body.add_special_tokens,
        keep_cached=asks_for_retention(body.prompt_cache_retention),
    )
    return _describe_response(body, request, echo=bool(body.echo), echo_only=echo_only)


def parse_chat(data: bytes, model: ServedModel) -> OpenAIRequest:
    body = convert_body(load_body(data, model), ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    request = GenerationRequest(
        id=new_id("chatcmpl-"),
        prompts=[read_conversation(body)],
        options=_read_options(body, logprobs=(body.top_logprobs or 0) if body.logprobs else None),
        num_bytes=len(data),
        add_special_tokens=body.add_special_tokens,
        keep_cached=asks_for_retention(body.prompt_cache_retention),
    )
    return _describe_response(body, request)


def read_conversation(body: ChatBody) -> Conversation:
    images = ChatImages()
    messages = read_messages(body.messages, images)
    tools, forced_tools = read_tools(body.tools or [], body.tool_choice)
    names_one_function = isinstance(body.tool_choice, ChatToolChoice)
    return Conversation(
        messages=messages,
        tools=tools,
        forced_tools=forced_tools,
        parallel_tool_calls=body.parallel_tool_calls is not False and not names_one_function,
        ending=_read_ending(body),
        template_kwargs=reasoning_kwargs(body.reasoning_effort) | (body.chat_template_kwargs or {}),
        images=images,
    )


def _read_ending(body: ChatBody) -> PromptEnding:
    if not body.continue_final_message:
        return "nothing" if body.add_generation_prompt is False else "new turn"
    if body.add_generation_prompt:
        raise RequestError("continue_final_message", "needs add_generation_prompt to be false")
    return "open turn"


def _read_prompts(prompt: str | list[Any]) -> list[InputPrompt]:
    if isinstance(prompt, str):
        return [prompt]
    if prompt and not isinstance(prompt[0], int):
        return [*convert_strictly("prompt", prompt, list[str | list[int]])]
    return [convert_strictly("prompt", prompt, list[int])]


def _read_options(body: OpenAIBody, logprobs: int | None) -> RequestOptions:
    return read_options(
        body,
        _read_response_format(body.response_format or ResponseFormatOption()),
        max_tokens=merge_max_tokens(body, "max_completion_tokens", body.max_completion_tokens),
        n=body.n,
        logprobs=logprobs,
    )


def _read_response_format(option: ResponseFormatOption) -> StructuredOutput | None:
    field = "response_format"
    tag = {key: value for key, value in structs.asdict(option).items() if value is not None}
    if option.type == "structural_tag":
        return StructuredOutput("structural_tag", serialize_schema(field, to_builtins(tag)), field)
    if misplaced := tag.keys() - {"type", "json_schema"}:
        raise RequestError(f"{field}.{min(misplaced)}", "needs type to be structural_tag")
    if option.type == "json_schema":
        json_schema = required(f"{field}.json_schema", option.json_schema)
        schema = required(f"{field}.json_schema.schema", json_schema.schema)
        return json_output(field, schema, json_schema.strict)
    if option.json_schema:
        raise RequestError(f"{field}.json_schema", "needs type to be json_schema")
    return json_output(field) if option.type == "json_object" else None


def _describe_response(
    body: OpenAIBody, request: GenerationRequest, echo: bool = False, echo_only: bool = False
) -> OpenAIRequest:
    is_chat = isinstance(body, ChatBody)
    client_keys = {"logprobs": "top_logprobs"} if is_chat else {}
    if body.max_completion_tokens is not None:
        client_keys["max_tokens"] = "max_completion_tokens"
    stream_options = body.stream_options or StreamOption()
    return OpenAIRequest(
        request=request,
        stream=bool(body.stream),
        client_keys=client_keys,
        is_chat=is_chat,
        include_usage=bool(stream_options.include_usage),
        continuous_usage=bool(stream_options.continuous_usage_stats),
        return_token_ids=bool(body.return_token_ids),
        return_trace=bool(body.return_trace),
        echo=echo,
        echo_only=echo_only,
    )

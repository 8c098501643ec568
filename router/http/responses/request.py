"""A request to /v1/responses, and the conversation that its items make."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Raw, Struct

from ....core.errors import RequestError
from ...intake.defaults import ServedModel
from ...intake.processor import GenerationRequest
from ...text.conversation import ChatMessage, Conversation
from ...text.images import ChatImages
from ..bodies import convert_body, load_body, required
from ..conversation import (
    AssistantTurn,
    ContentPart,
    ToolSet,
    check_function_type,
    check_tool_mode,
    parse_arguments,
    read_content,
    reasoning_kwargs,
    tool_result,
)
from ..json_input import JsonParser
from ..json_output import encode
from ..options import (
    ApiRequest,
    GenerationBody,
    OutputFormatOption,
    asks_for_retention,
    merge_max_tokens,
    new_id,
    read_options,
    read_output_format,
)

# The request's keys that a response repeats, with their defaults.
_REPEATED_KEYS: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class MessageItem(Struct, kw_only=True, tag="message"):
    """A message. Its `type` may be left out."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart]


class ReasoningItem(Struct, kw_only=True, tag="reasoning"):
    """The reasoning of an earlier answer. The summary is used only if there is no content."""

    content: list[ContentPart] | None = None
    summary: list[ContentPart] | None = None


class FunctionCallItem(Struct, kw_only=True, tag="function_call"):
    """A call in an earlier answer. Its arguments need not be valid JSON."""

    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None


class FunctionOutputItem(Struct, kw_only=True, tag="function_call_output"):
    """The result of a call."""

    call_id: str
    output: str | list[ContentPart] | None = None


InputItem = MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem


class ResponsesTool(Struct, kw_only=True):
    """A function, or a `namespace` with functions as its `tools`."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    tools: list[ResponsesTool] | None = None


class ResponsesToolChoice(Struct, kw_only=True):
    """The function that the answer must call."""

    type: Literal["function"]
    name: str
    namespace: str | None = None


class ReasoningOption(Struct, kw_only=True):
    """How much the model reasons. Its reasoning is returned whole, and never summarised."""

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class TextOption(Struct, kw_only=True):
    """The form of the answer."""

    format: OutputFormatOption | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(GenerationBody, kw_only=True):
    """A request for a response. Nothing is stored, so `input` holds the whole conversation."""

    input: str | list[InputItem]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: str | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOption | None = None
    text: TextOption | None = None
    include: list[str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None


@dataclass(frozen=True)
class ResponsesRequest(ApiRequest):
    """A parsed request to /v1/responses."""

    repeated: Mapping[str, Raw]  # encoded once, as a stream has them in three events
    namespaces: Mapping[str, str]  # by the name under which the model knows a tool


def parse_responses_request(data: bytes, model: ServedModel) -> ResponsesRequest:
    values = load_body(data, model)
    _prepare_items(values.get("input"))
    body = convert_body(values, ResponsesBody)
    if "message.output_text.logprobs" in (body.include or ()):
        raise RequestError("include", "logprobs are not supported here; use /v1/chat/completions")
    tool_set, namespaces = _read_tools(body.tools or [])
    options = read_options(
        body,
        read_output_format("text.format", body.text.format if body.text else None),
        max_tokens=merge_max_tokens(body, "max_output_tokens", body.max_output_tokens),
    )
    request = GenerationRequest(
        id=new_id("resp_"),
        prompts=[_read_conversation(body, tool_set)],
        options=options,
        keep_cached=asks_for_retention(body.prompt_cache_retention),
        num_bytes=len(data),
        add_special_tokens=body.add_special_tokens,
    )
    repeated = {
        key: Raw(encode(default if values.get(key) is None else values[key]))
        for key, default in _REPEATED_KEYS.items()
    }
    return ResponsesRequest(
        request=request,
        stream=bool(body.stream),
        client_keys={"messages": "input", "max_tokens": "max_output_tokens"},
        repeated=repeated,
        namespaces=namespaces,
    )


def _prepare_items(items: Any) -> None:
    """Give each item the `type` that its conversion needs, and refuse references by name."""
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if not isinstance(item, dict):
            continue
        if item.get("type") is None:
            item["type"] = "item_reference" if item.keys() <= {"id", "type"} else "message"
        if item["type"] == "item_reference":
            problem = "item_reference is not supported: kvspan stores nothing; set store to false"
            raise RequestError(f"input[{index}].type", problem)


def _read_conversation(body: ResponsesBody, tool_set: ToolSet) -> Conversation:
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    images = ChatImages()
    if isinstance(body.input, str):
        messages.append({"role": "user", "content": body.input})
    else:
        messages += _read_items(body.input, images)
    choice = body.tool_choice
    names_one_function = isinstance(choice, ResponsesToolChoice)
    if names_one_function:
        name = _qualify(choice.namespace, choice.name)
        tools, forced_tools = tool_set.choose_one("tool_choice.name", name)
    else:
        tools, forced_tools = tool_set.choose(check_tool_mode(choice))
    effort = body.reasoning.effort if body.reasoning else None
    return Conversation(
        messages=messages,
        tools=tools,
        forced_tools=forced_tools,
        parallel_tool_calls=body.parallel_tool_calls is not False and not names_one_function,
        template_kwargs=reasoning_kwargs(effort) | (body.chat_template_kwargs or {}),
        images=images,
    )


def _read_items(items: list[InputItem], images: ChatImages) -> list[ChatMessage]:
    """Turn items into messages. The assistant's items in a row are parts of one answer."""
    parser = JsonParser()
    messages = []
    located = ((f"input[{index}]", item) for index, item in enumerate(items))
    for is_answer, group in itertools.groupby(located, lambda pair: _is_assistants(pair[1])):
        if is_answer:
            messages.append(_read_answer(group, parser))
            continue
        for path, item in group:
            if isinstance(item, FunctionOutputItem):
                text = read_content(f"{path}.output", item.output, images)
                messages.append(tool_result(item.call_id, text))
            elif isinstance(item, MessageItem):
                allowed = images if item.role == "user" else None
                text = read_content(f"{path}.content", item.content, allowed)
                messages.append({"role": item.role, "content": text})
    return messages


def _is_assistants(item: InputItem) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return not isinstance(item, FunctionOutputItem)


def _read_answer(items: Iterable[tuple[str, InputItem]], parser: JsonParser) -> ChatMessage:
    answer = AssistantTurn()
    for path, item in items:
        if isinstance(item, MessageItem):
            answer.texts.append(read_content(f"{path}.content", item.content))
        elif isinstance(item, ReasoningItem):
            text = read_content(f"{path}.content", item.content)
            answer.reasoning.append(text or read_content(f"{path}.summary", item.summary))
        elif isinstance(item, FunctionCallItem):
            arguments = parse_arguments(f"{path}.arguments", item.arguments, parser)
            answer.add_call(item.call_id, _qualify(item.namespace, item.name), arguments)
    return answer.to_message()


def _read_tools(tools: list[ResponsesTool]) -> tuple[ToolSet, dict[str, str]]:
    """Return the tools, with those of a namespace named `namespace.name`, and their namespaces."""
    tool_set = ToolSet(len(tools))
    namespaces = {}
    for index, tool in enumerate(tools):
        path = f"tools[{index}]"
        if tool.type != "namespace":
            _add_function(tool_set, path, tool)
            continue
        namespace = required(f"{path}.name", tool.name)
        for position, member in enumerate(tool.tools or []):
            if position == 0 and tool.description:  # a template has no place for a namespace's own
                member.description = f"{tool.description}\n\n{member.description or ''}".rstrip()
            name = _add_function(tool_set, f"{path}.tools[{position}]", member, namespace)
            namespaces[name] = namespace
    return tool_set, namespaces


def _add_function(tool_set: ToolSet, path: str, tool: ResponsesTool, namespace: str = "") -> str:
    check_function_type(path, tool.type)
    name = _qualify(namespace, required(f"{path}.name", tool.name))
    tool_set.add(
        path=path,
        name=name,
        description=tool.description,
        schema=tool.parameters,
        strict=tool.strict,
    )
    return name


def _qualify(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name

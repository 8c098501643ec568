"""A request to /v1/messages or its count_tokens, and the conversation that its blocks make."""

from __future__ import annotations

import itertools
from typing import Any, Literal

from msgspec import Struct

from ....core.errors import RequestError
from ...intake.defaults import ServedModel
from ...intake.processor import GenerationRequest
from ...text.conversation import ChatMessage, Conversation, PromptEnding, Tool
from ...text.images import ChatImages
from ..bodies import convert_body, load_body, required
from ..conversation import (
    AssistantTurn,
    ContentPart,
    ToolMode,
    ToolSet,
    join_parts,
    read_content,
    read_part,
    reasoning_kwargs,
    tool_result,
)
from ..options import (
    ApiRequest,
    GenerationBody,
    OutputFormatOption,
    new_id,
    read_options,
    read_output_format,
)

# Claude Code labels a request in a system block. The label varies, and would defeat prefix caching.
_BILLING_LABEL = "x-anthropic-billing-header:"
_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "none": "none"}


class CacheControl(Struct, kw_only=True):
    """A wish that the prompt stays cached. It applies to all of it, wherever it stands."""

    type: str | None = None
    ttl: str | None = None
    scope: str | None = None


class ResultBlock(ContentPart, kw_only=True):
    """A block of a tool's result: `text`, `image`, or a `tool_reference` from a client's search."""

    tool_name: str | None = None
    cache_control: CacheControl | None = None


class ContentBlock(ContentPart, kw_only=True):
    """A block of a message: `text`, `image`, `thinking`, `tool_use` or `tool_result`."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[ResultBlock] | None = None
    is_error: bool | None = None
    cache_control: CacheControl | None = None


class MessagesTurn(Struct, kw_only=True):
    """One message. If the last is the assistant's text, the answer continues it."""

    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock]


class MessagesTool(Struct, kw_only=True):
    """A tool that the client runs. Anthropic's own tools, which have a `type`, are refused."""

    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    cache_control: CacheControl | None = None


class MessagesToolChoice(Struct, kw_only=True):
    """Whether the answer may or must call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOption(Struct, kw_only=True):
    """Whether the model reasons. Only `max_tokens` bounds its reasoning, which is always shown."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputConfigOption(Struct, kw_only=True):
    """How much the model reasons, and the form of the answer."""

    effort: str | None = None
    format: OutputFormatOption | None = None


class MessagesBody(GenerationBody, kw_only=True):
    """A request for the next message of a conversation, or for the length of its prompt."""

    messages: list[MessagesTurn]
    system: str | list[ContentBlock] | None = None
    stop_sequences: tuple[str, ...] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOption | None = None
    output_config: OutputConfigOption | None = None
    output_format: OutputFormatOption | None = None  # the earlier name of output_config.format
    chat_template_kwargs: dict[str, Any] | None = None
    cache_control: CacheControl | None = None


def parse_messages_request(data: bytes, model: ServedModel) -> ApiRequest:
    body = convert_body(load_body(data, model), MessagesBody)
    if body.stop and body.stop_sequences:
        raise RequestError("stop", "cannot be combined with stop_sequences")
    if body.output_config and body.output_config.format:
        if body.output_format:
            raise RequestError("output_format", "cannot be combined with output_config.format")
        output_format = read_output_format("output_config.format", body.output_config.format)
    else:
        output_format = read_output_format("output_format", body.output_format)
    request = GenerationRequest(
        id=new_id("msg_"),
        prompts=[_read_conversation(body)],
        options=read_options(body, output_format, stop=body.stop_sequences or None),
        keep_cached=_has_cache_control(body),
        num_bytes=len(data),
        add_special_tokens=body.add_special_tokens,
    )
    client_keys = {"stop": "stop_sequences"} if body.stop_sequences else {}
    return ApiRequest(request=request, stream=bool(body.stream), client_keys=client_keys)


def parse_count_request(data: bytes, model: ServedModel) -> tuple[MessagesBody, Conversation]:
    body = convert_body(load_body(data, model), MessagesBody)
    return body, _read_conversation(body)


def _read_conversation(body: MessagesBody) -> Conversation:
    if not body.messages:
        raise RequestError("messages", "must not be empty")
    images = ChatImages()
    system = _read_system(body.system)
    messages = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(body.messages):
        path = f"messages[{index}].content"
        if isinstance(turn.content, str):
            messages.append({"role": turn.role, "content": turn.content})
        elif turn.role == "assistant":
            messages.append(_read_answer(path, turn.content))
        else:
            messages += _read_blocks(
                path, turn.role, turn.content, images if turn.role == "user" else None
            )
    ending: PromptEnding = "new turn"
    last = messages[-1]
    if last["role"] == "assistant" and "tool_calls" not in last:
        if last["content"]:
            ending = "open turn"
        elif "reasoning_content" not in last:
            messages.pop()  # there is nothing to continue
    choice = body.tool_choice or MessagesToolChoice(type="auto")
    tools, forced_tools = _read_tools(body.tools or [], choice)
    reasoning = reasoning_kwargs(
        effort=body.output_config.effort if body.output_config else None,
        enabled=body.thinking.type != "disabled" if body.thinking else None,
    )
    return Conversation(
        messages=messages,
        tools=tools,
        forced_tools=forced_tools,
        parallel_tool_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
        ending=ending,
        template_kwargs=reasoning | (body.chat_template_kwargs or {}),
        images=images,
    )


def _has_cache_control(body: MessagesBody) -> bool:
    contents = [body.system, *(turn.content for turn in body.messages)]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    results = [block.content for block in blocks if isinstance(block.content, list)]
    items = itertools.chain([body], body.tools or (), blocks, *results)
    return any(item.cache_control for item in items)


def _read_system(system: str | list[ContentBlock] | None) -> str:
    if not isinstance(system, list):
        return system or ""
    texts = (read_part(f"system[{index}]", block) for index, block in enumerate(system))
    return "\n".join(text for text in texts if not _is_billing_label(text))


def _is_billing_label(text: str) -> bool:
    return text.startswith(_BILLING_LABEL) and "\n" not in text.rstrip()


def _read_answer(path: str, blocks: list[ContentBlock]) -> ChatMessage:
    answer = AssistantTurn()
    for index, block in enumerate(blocks):
        block_path = f"{path}[{index}]"
        if block.type == "thinking":
            answer.reasoning.append(required(f"{block_path}.thinking", block.thinking))
        elif block.type == "tool_use":
            call_id = required(f"{block_path}.id", block.id)
            answer.add_call(call_id, required(f"{block_path}.name", block.name), block.input or {})
        elif block.type != "redacted_thinking":  # which only Anthropic can read
            answer.texts.append(read_part(block_path, block))
    return answer.to_message()


def _read_blocks(
    path: str, role: str, blocks: list[ContentBlock], images: ChatImages | None
) -> list[ChatMessage]:
    """Return a message for each tool result, and one for each run of other blocks."""
    if not blocks:
        return [{"role": role, "content": ""}]
    messages = []
    located = ((f"{path}[{index}]", block) for index, block in enumerate(blocks))
    for is_result, group in itertools.groupby(located, lambda pair: pair[1].type == "tool_result"):
        if is_result:
            messages += (_read_result(*pair, images) for pair in group)
        else:
            text = join_parts(group, images)
            messages.append({"role": role, "content": text})
    return messages


def _read_result(path: str, block: ContentBlock, images: ChatImages | None) -> ChatMessage:
    content = block.content
    if isinstance(content, list):
        content = [_describe_reference(part) for part in content]
    text = read_content(f"{path}.content", content, images)
    if block.is_error:  # a template has no other place for the flag
        text = f"Error: {text}"
    return tool_result(required(f"{path}.tool_use_id", block.tool_use_id), text)


def _describe_reference(part: ResultBlock) -> str | ContentPart:
    """The model is shown every tool, deferred or not, so a reference need only name one."""
    if part.type == "tool_reference" and part.tool_name:
        return f"The tool {part.tool_name} is available."
    return part


def _read_tools(
    tools: list[MessagesTool], choice: MessagesToolChoice
) -> tuple[tuple[Tool, ...], tuple[Tool, ...]]:
    """Return the tools that the model is shown, and the tools of which it must call one."""
    tool_set = ToolSet(len(tools), schema_key="input_schema")
    for index, tool in enumerate(tools):
        schema = tool.input_schema
        if schema and tool.input_examples:
            schema = schema | {"examples": tool.input_examples}
        tool_set.add(
            path=f"tools[{index}]",
            name=tool.name,
            description=tool.description,
            schema=schema,
            strict=tool.strict,
        )
    if choice.type == "tool":
        return tool_set.choose_one("tool_choice.name", required("tool_choice.name", choice.name))
    return tool_set.choose(_TOOL_MODES[choice.type])

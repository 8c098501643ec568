"""The messages and tools of a request to /v1/chat/completions."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from ...core.errors import RequestError
from ..text.conversation import ChatMessage, Tool
from ..text.images import ChatImages
from .bodies import required
from .conversation import (
    AssistantTurn,
    ContentPart,
    ToolSet,
    check_function_type,
    check_tool_mode,
    parse_arguments,
    read_content,
    refuse_media,
    tool_result,
)
from .json_input import JsonParser


class CalledFunction(Struct, kw_only=True):
    """The function of an earlier call. Its arguments need not be valid JSON."""

    name: str
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(Struct, kw_only=True):
    """A call in an earlier answer."""

    id: str
    type: str | None = None
    function: CalledFunction | None = None


class ChatTurn(Struct, kw_only=True):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[str | ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    # These are not labels, so they are declared in order to be refused.
    function_call: Any = None
    audio: Any = None
    images: Any = None
    prefix: bool | None = None
    partial: bool | None = None


class FunctionDefinition(Struct, kw_only=True):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Struct, kw_only=True):
    """A tool. Only functions are supported."""

    type: str | None = None
    function: FunctionDefinition | None = None


class ChatToolChoice(ChatTool, kw_only=True):
    """The function that the answer must call."""


def read_messages(turns: list[ChatTurn], images: ChatImages) -> list[ChatMessage]:
    parser = JsonParser()
    return [
        _read_message(f"messages[{index}]", turn, parser, images)
        for index, turn in enumerate(turns)
    ]


def read_tools(
    tools: list[ChatTool], choice: str | ChatToolChoice | None
) -> tuple[tuple[Tool, ...], tuple[Tool, ...]]:
    """Return the tools that the model is shown, and the tools of which it must call one."""
    tool_set = ToolSet(len(tools))
    for index, tool in enumerate(tools):
        function = _get_function(f"tools[{index}]", tool)
        tool_set.add(
            path=f"tools[{index}].function",
            name=function.name,
            description=function.description,
            schema=function.parameters,
            strict=function.strict,
        )
    if isinstance(choice, ChatToolChoice):
        name = _get_function("tool_choice", choice).name
        return tool_set.choose_one("tool_choice.function.name", name)
    return tool_set.choose(check_tool_mode(choice))


def _get_function(path: str, tool: ChatTool) -> FunctionDefinition:
    check_function_type(path, tool.type)
    return required(f"{path}.function", tool.function)


def _read_message(path: str, turn: ChatTurn, parser: JsonParser, images: ChatImages) -> ChatMessage:
    _refuse_unsupported(path, turn)
    text = read_content(
        f"{path}.content", turn.content, images if turn.role in ("user", "tool") else None
    )
    if turn.role == "assistant":
        message = _read_answer(path, turn, text, parser)
    elif turn.role == "tool":
        message = tool_result(required(f"{path}.tool_call_id", turn.tool_call_id), text)
    else:
        required(f"{path}.content", turn.content)
        message = {"role": turn.role, "content": text}
    if turn.name:
        message["name"] = turn.name
    return message


def _read_answer(path: str, turn: ChatTurn, text: str, parser: JsonParser) -> ChatMessage:
    answer = AssistantTurn(
        reasoning=[turn.reasoning_content or turn.reasoning or ""],
        texts=[text, turn.refusal or ""],
    )
    for index, call in enumerate(turn.tool_calls or []):
        call_path = f"{path}.tool_calls[{index}]"
        check_function_type(call_path, call.type)
        function = required(f"{call_path}.function", call.function)
        arguments = parse_arguments(f"{call_path}.function.arguments", function.arguments, parser)
        answer.add_call(call.id, function.name, arguments)
    return answer.to_message()


def _refuse_unsupported(path: str, turn: ChatTurn) -> None:
    if turn.audio:
        refuse_media(f"{path}.audio", "audio")
    if turn.images:
        raise RequestError(f"{path}.images", "is not supported; put image_url parts in content")
    if turn.function_call:
        raise RequestError(f"{path}.function_call", "is not supported; use tool_calls")
    if turn.prefix or turn.partial:
        key = "prefix" if turn.prefix else "partial"
        raise RequestError(f"{path}.{key}", "is not supported; use continue_final_message")
    if turn.tool_calls and turn.role != "assistant":
        raise RequestError(f"{path}.tool_calls", "belong only in an assistant's message")

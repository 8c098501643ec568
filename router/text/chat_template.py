"""Rendering a conversation as a prompt, with the model's chat template.

If the template cannot render tools, tool calls or their results, they are written as plain text.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass

from ...core.errors import RequestError
from .conversation import ChatMessage, Conversation, ResponseSyntax, Tool
from .tokenizer import Tokenizer
from .tool_formats import (
    HARMONY,
    HARMONY_REASONING,
    HERMES,
    MARKER,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolCallFormat,
)

# A client's role, and the role that the template sees for it.
_ROLES = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "developer": "system",
}
_TOOL_INSTRUCTIONS = """You can call these functions, each described in JSON:
{tools}

To call one, write the following, and then wait for its result:
{example}"""


@dataclass(frozen=True)
class _CallStyle:
    """The form in which a template expects the tool calls of earlier turns."""

    arguments_as_text: bool  # as JSON text, and not as a dict
    empty_content: str | None  # the content of a turn that has only calls


class ChatTemplate:
    """A model's chat template, whose support for tools is found by rendering probe messages."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        tool = Tool("probe_tool", "probe description", {"type": "object", "properties": {}})
        question = {"role": "user", "content": "probe question"}
        self._renders_tools = tool.description in self._try_render([question], tool)
        self._call_style, probe_prompt = self._probe_call_style(question, tool)
        template_text = tokenizer.template_source + probe_prompt
        self.tool_format = _detect_tool_format(template_text)
        self._reasoning_format = self._detect_reasoning_format(template_text)

    def render(self, conversation: Conversation) -> str:
        """Return the prompt, including special tokens such as BOS. Raises RequestError."""
        messages = _normalize_roles(conversation.messages)
        if self.tool_format.call_id_format:
            messages = _renumber_calls(messages, self.tool_format.call_id_format)
        if self._call_style is None:
            messages = _write_calls_as_text(messages, self.tool_format)
        else:
            if not self.tool_format.allows_parallel:
                messages = list(_split_parallel_calls(messages))
            messages = [_apply_call_style(message, self._call_style) for message in messages]
        tools = [_describe_tool(tool) for tool in conversation.tools]
        if tools and not self._renders_tools:
            messages = _add_tool_instructions(messages, tools, self.tool_format)
            tools = []
        return self._tokenizer.render_chat(
            messages, tools, conversation.ending, conversation.template_kwargs
        )

    def response_syntax(
        self, conversation: Conversation, prompt: str, has_structured_output: bool
    ) -> ResponseSyntax:
        """Return the syntax of the answer that follows `prompt`, the rendered conversation."""
        reasoning = self._reasoning_format
        opened_by_prompt = conversation.ending == "open turn"
        if reasoning and opened_by_prompt:
            open_turn = conversation.messages[-1]["content"]
            if open_turn.rfind(reasoning.open) <= open_turn.rfind(reasoning.close):
                reasoning = None
        elif reasoning and reasoning is not HARMONY_REASONING:
            prompt_end = prompt[-100:].rstrip()
            opened_by_prompt = prompt_end.endswith(reasoning.open)
            if prompt_end.endswith(reasoning.close):
                reasoning = None
        callable_tools = conversation.forced_tools or conversation.tools
        return ResponseSyntax(
            tool_format=self.tool_format,
            reasoning_format=reasoning,
            opened_by_prompt=opened_by_prompt,
            tools={tool.name: tool for tool in callable_tools},
            must_call=bool(conversation.forced_tools),
            parallel_tool_calls=conversation.parallel_tool_calls,
            has_structured_output=has_structured_output,
        )

    def marker_ids(self, syntax: ResponseSyntax) -> frozenset[int]:
        """Return the ids of the markers that the parser needs to see in an answer's text."""
        texts = []
        if syntax.reasoning_format:
            texts += [syntax.reasoning_format.open, syntax.reasoning_format.close]
        if syntax.tools:
            texts.append(syntax.tool_format.write([("f", {"key": 0})]))
            texts.append(syntax.tool_format.extra_pattern.replace("\\", ""))
        added = self._tokenizer.added_tokens
        markers = MARKER.findall(" ".join(texts))
        return frozenset(added[marker] for marker in markers if marker in added)

    def _detect_reasoning_format(self, template_text: str) -> ReasoningFormat | None:
        if self.tool_format is HARMONY:
            return HARMONY_REASONING
        for reasoning in REASONING_FORMATS:
            if reasoning.close in template_text or reasoning.close in self._tokenizer.added_tokens:
                return reasoning
        return None

    def _probe_call_style(self, question: ChatMessage, tool: Tool) -> tuple[_CallStyle | None, str]:
        """Return the style in which the template renders a call, and a prompt with a call in it.

        The style is None if the template drops calls or their results.
        """
        function = {"name": tool.name, "arguments": {"probe_key": "probe value"}}
        call = {"id": "123456789", "type": "function", "function": function}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "probe result", "tool_call_id": call["id"]}
        for arguments_as_text, empty_content in itertools.product((False, True), ("", None)):
            style = _CallStyle(arguments_as_text, empty_content)
            text = self._try_render([question, _apply_call_style(turn, style), result], tool)
            # Single quotes mean that the template printed a Python dict, which is not JSON.
            if "probe value" in text and "'probe value'" not in text and "probe result" in text:
                return style, text
        return None, ""

    def _try_render(self, messages: list[ChatMessage], tool: Tool) -> str:
        try:
            return self._tokenizer.render_chat(messages, [_describe_tool(tool)], "new turn", {})
        except RequestError:
            return ""


def _detect_tool_format(template_text: str) -> ToolCallFormat:
    for tool_format in TOOL_FORMATS.values():
        if all(marker in template_text for marker in tool_format.template_markers):
            return tool_format
    return HERMES


def _normalize_roles(messages: list[ChatMessage]) -> list[ChatMessage]:
    if not messages:
        raise RequestError("messages", "must not be empty")
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:
            raise RequestError(f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}")
    return [message | {"role": _ROLES[message["role"]]} for message in messages]


def _describe_tool(tool: Tool) -> ChatMessage:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _apply_call_style(message: ChatMessage, style: _CallStyle) -> ChatMessage:
    calls = message.get("tool_calls")
    if not calls:
        return message
    if style.arguments_as_text:
        calls = [call | {"function": _serialize_arguments(call["function"])} for call in calls]
    return message | {"content": message["content"] or style.empty_content, "tool_calls": calls}


def _serialize_arguments(function: ChatMessage) -> ChatMessage:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _renumber_calls(messages: list[ChatMessage], id_format: str) -> list[ChatMessage]:
    """Give each call an id in the model's own format, and make its result refer to that id.

    Ids go by position, so that a longer conversation keeps the prefix of a shorter one.
    """
    indices = itertools.count()
    new_ids = {}
    renumbered = []
    for original in messages:
        message = dict(original)
        if original.get("tool_calls"):
            message["tool_calls"] = []
            for call in original["tool_calls"]:
                new_id = id_format.format(name=call["function"]["name"], index=next(indices))
                new_ids[call["id"]] = new_id
                message["tool_calls"].append(call | {"id": new_id})
        old_id = message.get("tool_call_id")
        if old_id in new_ids:
            message["tool_call_id"] = new_ids[old_id]
        renumbered.append(message)
    return renumbered


def _split_parallel_calls(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Give each call a turn of its own, followed by its result.

    This is for templates that refuse or drop a turn's second call.
    """
    deferred_turns: dict[str, ChatMessage] = {}  # by call id, each waiting for its result
    for message in messages:
        if message["role"] != "tool":
            yield from deferred_turns.values()
            deferred_turns = {}
        calls = message.get("tool_calls")
        if not calls:
            call_turn = deferred_turns.pop(message.get("tool_call_id", ""), None)
            if call_turn:
                yield call_turn
            yield message
            continue
        first_turn = message | {"tool_calls": calls[:1]}
        if first_turn["content"]:  # gpt-oss's template has one place for content or reasoning
            first_turn.pop("reasoning_content", None)
        yield first_turn
        blank_turn = {"role": "assistant", "content": ""}
        deferred_turns = {call["id"]: blank_turn | {"tool_calls": [call]} for call in calls[1:]}
    yield from deferred_turns.values()


def _write_calls_as_text(
    messages: list[ChatMessage], tool_format: ToolCallFormat
) -> list[ChatMessage]:
    """Turn calls into the assistant's text, and their results into the user's.

    Results, and a user message that follows them, are merged into one turn.
    """
    turns: list[ChatMessage] = []
    after_result = False
    for message in messages:
        role = message["role"]
        content = message["content"]
        if message.get("tool_calls"):
            functions = [call["function"] for call in message["tool_calls"]]
            text = tool_format.write([(item["name"], item["arguments"]) for item in functions])
            message = {"role": role, "content": f"{content}\n{text}" if content else text}
        elif role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if after_result and message["role"] == "user":
            previous = turns.pop()
            message = message | {"content": f"{previous['content']}\n{message['content']}"}
        turns.append(message)
        after_result = role == "tool"
    return turns


def _add_tool_instructions(
    messages: list[ChatMessage], tools: list[ChatMessage], tool_format: ToolCallFormat
) -> list[ChatMessage]:
    """Describe the tools in the first message, since not every template has a system role."""
    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=tool_format.write([("function_name", {"argument_name": "value"})]),
    )
    first = messages[0]
    if first["role"] == "system":
        parts = (first["content"], instructions)
    else:
        parts = (instructions, first["content"])
    return [first | {"content": "\n\n".join(filter(None, parts))}, *messages[1:]]

"""Finding out what a chat template accepts, by rendering probes and looking for their texts."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Literal

from ...core.errors import RequestError
from .conversation import ChatMessage, Tool, describe_tool, with_arguments_as_text
from .tokenizer import Tokenizer

# A message's key, or a part of its content in Mistral's manner.
ReasoningForm = Literal["reasoning_content", "reasoning", "content part"]

_TOOL = Tool("probe_tool", "probe description", {"type": "object", "properties": {}})
_CALL_ID = "123456789"
_REASONING = "probe reasoning"


@dataclass(frozen=True)
class CallStyle:
    """The form in which a template expects the tool calls of earlier turns."""

    arguments_as_text: bool  # as JSON text, and not as a dict
    empty_content: str | None  # the content of a turn that has only calls

    def apply(self, message: ChatMessage) -> ChatMessage:
        calls = message.get("tool_calls")
        if not calls:
            return message
        if self.arguments_as_text:
            calls = [with_arguments_as_text(call) for call in calls]
        return message | {"content": message["content"] or self.empty_content, "tool_calls": calls}


@dataclass(frozen=True)
class TurnOrder:
    """The orders of turns that a template renders whole. The default is strict alternation."""

    system_first: bool = False
    several_systems_first: bool = False
    system_later: bool = False
    user_after_user: bool = False
    assistant_after_assistant: bool = False
    assistant_first: bool = False  # before any user's turn
    no_user: bool = False
    user_after_result: bool = False


@dataclass(frozen=True)
class CallTraits:
    """How a template renders earlier tool calls, and the text of the turns that make them."""

    style: CallStyle
    keeps_text: bool
    keeps_old_text: bool  # even after the assistant has gone on to give its answer
    takes_text_turn_first: bool  # the text, as a turn of its own before the call's
    takes_text_and_reasoning: bool


@dataclass(frozen=True)
class TemplateTraits:
    """What a chat template renders without an error, and without losing or reordering text."""

    renders_tools: bool
    order: TurnOrder
    calls: CallTraits | None  # None if it drops calls or their results
    reasoning_form: ReasoningForm
    blank_turn: str  # the content of an assistant's turn that says nothing
    sample_prompt: str  # has a call in it, unless `calls` is None


def with_reasoning_as(form: ReasoningForm, message: ChatMessage) -> ChatMessage:
    """Move a message's `reasoning_content` to where the template looks for it."""
    reasoning = message.get("reasoning_content")
    if not reasoning or form == "reasoning_content":
        return message
    if form == "reasoning":
        return message | {"reasoning": reasoning}
    thinking = {"type": "thinking", "thinking": reasoning}
    text = {"type": "text", "text": message["content"] or ""}
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    return others | {"content": [thinking, text]}


def probe_template(tokenizer: Tokenizer) -> TemplateTraits:
    prober = _Prober(tokenizer)
    renders_tools = _TOOL.description in prober.render(prober.build("user"), with_tool=True)
    style, sample_prompt = prober.find_call_style()
    calls = None
    if style:
        calls = CallTraits(
            style=style,
            keeps_text=prober.keeps("user text+call tool", style),
            keeps_old_text=prober.keeps("user text+call tool assistant user", style),
            takes_text_turn_first=prober.keeps("user assistant call tool assistant user", style),
            takes_text_and_reasoning=prober.keeps("user reasoning+text+call tool", style),
        )
    order = TurnOrder(
        system_first=prober.keeps("system user"),
        several_systems_first=prober.keeps("system system user"),
        system_later=all(map(prober.keeps, ["user assistant system user", "system user system"])),
        user_after_user=prober.keeps("user user"),
        assistant_after_assistant=prober.keeps("user assistant assistant user"),
        assistant_first=all(map(prober.keeps, ["assistant user", "system assistant user"])),
        no_user=prober.keeps("system"),
        user_after_result=style is None or prober.keeps("user call tool user", style),
    )
    if renders_tools and _TOOL.description not in prober.render(prober.build("system"), True):
        order = replace(order, no_user=False)  # it writes the tools in a user's turn
    return TemplateTraits(
        renders_tools=renders_tools,
        order=order,
        calls=calls,
        reasoning_form=prober.find_reasoning_form(style),
        blank_turn="" if prober.keeps("user blank user") else "...",
        sample_prompt=sample_prompt,
    )


class _Prober:
    """Renders probes. A probe is written as its turns' roles, such as "user call tool"."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def build(self, turns: str, style: CallStyle | None = None) -> list[ChatMessage]:
        messages = []
        for index, turn in enumerate(turns.split()):
            role = turn if turn in ("system", "user", "tool") else "assistant"
            content = "" if turn in ("call", "blank", "reasoning+call") else f"probe text {index}"
            message: ChatMessage = {"role": role, "content": content}
            if "reasoning" in turn:
                message["reasoning_content"] = _REASONING
            if "call" in turn:
                function = {"name": _TOOL.name, "arguments": {"probe_key": "probe value"}}
                message["tool_calls"] = [{"id": _CALL_ID, "type": "function", "function": function}]
            if role == "tool":
                message["tool_call_id"] = _CALL_ID
            messages.append(style.apply(message) if style else message)
        return messages

    def render(self, messages: list[ChatMessage], with_tool: bool, ending: str = "new turn") -> str:
        """Return the prompt, or an empty text if the template raises an error."""
        tools = [describe_tool(_TOOL)] if with_tool else []
        try:
            return self._tokenizer.render_chat(messages, tools, ending, {})
        except RequestError:
            return ""

    def keeps(self, turns: str, style: CallStyle | None = None) -> bool:
        """Whether the prompt has every turn's text, in order."""
        messages = self.build(turns, style)
        prompt = self.render(messages, with_tool=style is not None)
        positions = [prompt.find(message["content"]) for message in messages if message["content"]]
        has_call = style is None or "probe value" in prompt
        return has_call and min(positions) >= 0 and positions == sorted(positions)

    def find_call_style(self) -> tuple[CallStyle | None, str]:
        """Return the style in which the template renders a call, and a prompt with a call in it."""
        for arguments_as_text, empty_content in itertools.product((False, True), ("", None)):
            style = CallStyle(arguments_as_text, empty_content)
            prompt = self.render(self.build("user call tool", style), with_tool=True)
            # Single quotes mean that the template printed a Python dict, which is not JSON.
            if "'probe value'" not in prompt and self.keeps("user call tool", style):
                return style, prompt
        return None, ""

    def find_reasoning_form(self, style: CallStyle | None) -> ReasoningForm:
        """Return the first form in which the template shows the latest turn's reasoning."""
        probes = [self.build("user reasoning+text")]
        if style:
            probes.append(self.build("user reasoning+call tool", style))
        forms: tuple[ReasoningForm, ...] = ("reasoning_content", "reasoning", "content part")
        for form, probe in itertools.product(forms, probes):
            messages = [with_reasoning_as(form, message) for message in probe]
            prompt = self.render(messages, with_tool=False, ending="nothing")
            is_quoted = f"'{_REASONING}'" in prompt or f'"{_REASONING}"' in prompt
            if _REASONING in prompt and not is_quoted:
                return form
        return "reasoning_content"

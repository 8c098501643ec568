"""From a conversation to a prompt. What a model's template cannot say of tools is said in text."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass

from ...core.errors import RequestError
from .conversation import ChatMessage, Conversation, ResponseSyntax, Tool
from .tokenizer import Tokenizer
from .tool_formats import FORMATS, HARMONY, HARMONY_THINKING, HERMES, MARK, THINKING, Calls

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_INSTRUCTIONS = """You can call these functions, each described in JSON:
{tools}

To call one, write the following, and then wait for its result:
{example}"""


@dataclass(frozen=True)
class _Habits:
    """How a template wants an earlier call."""

    json_text: bool  # its arguments as JSON text, not as a dict
    no_content: str | None  # the content of a turn that has only calls


class ChatTemplate:
    """Learns what the template can do by trying it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        tool = Tool("probe_tool", "probe description", {"type": "object", "properties": {}})
        question = {"role": "user", "content": "probe question"}
        self._lists_tools = tool.description in self._try([question], tool)
        self._habits, sample = self._find_habits(question, tool)
        source = tokenizer.template_source + sample
        known = (calls for calls in FORMATS.values() if all(sign in source for sign in calls.signs))
        self.calls = next(known, HERMES)
        pairs = (
            pair
            for pair in THINKING
            if pair.close in source or pair.close in tokenizer.added_tokens
        )
        self._thinking = HARMONY_THINKING if self.calls is HARMONY else next(pairs, None)

    def render(self, chat: Conversation) -> str:
        """The prompt, special tokens such as BOS included. Raises RequestError."""
        messages = _checked(chat.messages)
        if self.calls.call_id:
            messages = _renumbered(messages, self.calls.call_id)
        if self._habits is None:
            messages = _as_plain_turns(messages, self.calls)
        else:
            messages = messages if self.calls.parallel else list(_one_call_a_turn(messages))
            messages = [_adapted(message, self._habits) for message in messages]
        tools = [_described(tool) for tool in chat.tools]
        if tools and not self._lists_tools:
            messages, tools = _instructed(messages, tools, self.calls), []
        return self._tokenizer.render_chat(messages, tools, chat.ending, chat.template_kwargs)

    def form(self, chat: Conversation, prompt: str, shaped: bool) -> ResponseSyntax:
        """Of the answer that follows this prompt."""
        thinking, begun = self._thinking, chat.ending == "open turn"
        if thinking and begun:
            so_far = chat.messages[-1]["content"]
            if so_far.rfind(thinking.open) <= so_far.rfind(thinking.close):
                thinking = None
        elif thinking and thinking is not HARMONY_THINKING:
            ending = prompt[-100:].rstrip()
            begun = ending.endswith(thinking.open)
            if ending.endswith(thinking.close):
                thinking = None
        tools = {tool.name: tool for tool in chat.forced_tools or chat.tools}
        return ResponseSyntax(
            self.calls,
            thinking,
            begun,
            tools,
            bool(chat.forced_tools),
            chat.parallel_tool_calls,
            shaped,
        )

    def marks(self, form: ResponseSyntax) -> frozenset[int]:
        """The tokens that divide such an answer, so that its text must keep them."""
        texts = [form.thinking.open, form.thinking.close] if form.thinking else []
        if form.tools:
            texts += [form.calls.write([("f", {"key": 0})]), form.calls.aside.replace("\\", "")]
        added = self._tokenizer.added_tokens
        return frozenset(added[mark] for mark in MARK.findall(" ".join(texts)) if mark in added)

    def _find_habits(self, question: ChatMessage, tool: Tool) -> tuple[_Habits | None, str]:
        """And a prompt with a call in it. None if the template drops calls or their results."""
        function = {"name": tool.name, "arguments": {"probe_key": "probe value"}}
        call = {"id": "123456789", "type": "function", "function": function}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "probe result", "tool_call_id": call["id"]}
        for habits in itertools.starmap(_Habits, itertools.product((False, True), ("", None))):
            text = self._try([question, _adapted(turn, habits), result], tool)
            # Python's own way to print a dict is no JSON.
            if "probe value" in text and "'probe value'" not in text and "probe result" in text:
                return habits, text
        return None, ""

    def _try(self, messages: list[ChatMessage], tool: Tool) -> str:
        try:
            return self._tokenizer.render_chat(messages, [_described(tool)], "new turn", {})
        except RequestError:
            return ""


def _checked(messages: list[ChatMessage]) -> list[ChatMessage]:
    if not messages:
        raise RequestError("messages", "must not be empty")
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:
            raise RequestError(f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}")
    return [message | {"role": _ROLES[message["role"]]} for message in messages]


def _described(tool: Tool) -> ChatMessage:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _adapted(message: ChatMessage, habits: _Habits) -> ChatMessage:
    if not (calls := message.get("tool_calls")):
        return message
    if habits.json_text:
        calls = [call | {"function": _with_json_text(call["function"])} for call in calls]
    return message | {"content": message["content"] or habits.no_content, "tool_calls": calls}


def _with_json_text(function: ChatMessage) -> ChatMessage:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _renumbered(messages: list[ChatMessage], pattern: str) -> list[ChatMessage]:
    """Ids by position, so that a longer conversation keeps the prefix of a shorter one."""
    numbers, new_ids, renumbered = itertools.count(), {}, []
    for message in map(dict, messages):
        if calls := message.get("tool_calls"):
            ids = [pattern.format(name=c["function"]["name"], index=next(numbers)) for c in calls]
            new_ids |= {call["id"]: new for call, new in zip(calls, ids, strict=True)}
            message["tool_calls"] = [c | {"id": new} for c, new in zip(calls, ids, strict=True)]
        if (old := message.get("tool_call_id")) in new_ids:
            message["tool_call_id"] = new_ids[old]
        renumbered.append(message)
    return renumbered


def _one_call_a_turn(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Each call followed by its result, for templates that refuse or drop a turn's second call."""
    waiting: dict[str, ChatMessage] = {}
    for message in messages:
        if message["role"] != "tool":
            yield from waiting.values()
            waiting = {}
        if not (calls := message.get("tool_calls")):
            if turn := waiting.pop(message.get("tool_call_id", ""), None):
                yield turn
            yield message
            continue
        first = message | {"tool_calls": calls[:1]}
        if first["content"]:  # gpt-oss has one place for both
            first.pop("reasoning_content", None)
        yield first
        blank = {"role": "assistant", "content": ""}
        waiting = {call["id"]: blank | {"tool_calls": [call]} for call in calls[1:]}
    yield from waiting.values()


def _as_plain_turns(messages: list[ChatMessage], form: Calls) -> list[ChatMessage]:
    """Calls become the assistant's text. Results become the user's, who still takes one turn."""
    turns: list[ChatMessage] = []
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            text = form.write([(c["function"]["name"], c["function"]["arguments"]) for c in calls])
            message = {"role": role, "content": f"{content}\n{text}" if content else text}
        elif role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if after_result and message["role"] == "user":
            message = message | {"content": f"{turns.pop()['content']}\n{message['content']}"}
        turns.append(message)
        after_result = role == "tool"
    return turns


def _instructed(
    messages: list[ChatMessage], tools: list[ChatMessage], form: Calls
) -> list[ChatMessage]:
    """In the first message, since not every template has a system role."""
    text = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=form.write([("function_name", {"argument_name": "value"})]),
    )
    first = messages[0]
    parts = (first["content"], text) if first["role"] == "system" else (text, first["content"])
    return [first | {"content": "\n\n".join(filter(None, parts))}, *messages[1:]]

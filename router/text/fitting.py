"""Rewriting a conversation into turns that a chat template takes, with all its text in order.

Each step changes only what the template would refuse or drop. Text is never moved to an earlier
turn, so a longer conversation still begins with the prompt of a shorter one, and hits its cache.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any

from .conversation import ChatMessage
from .template_traits import CallTraits, TemplateTraits, TurnOrder, with_reasoning_as
from .tool_formats import ToolCallFormat

_TOOL_INSTRUCTIONS = """You can call these functions, each described in JSON:
{tools}

To call one, write the following, and then wait for its result:
{example}"""


def fit_messages(
    messages: list[ChatMessage],
    traits: TemplateTraits,
    tool_format: ToolCallFormat,
    unrendered_tools: list[ChatMessage],
    has_open_turn: bool,
) -> list[ChatMessage]:
    """Return the turns to render. `unrendered_tools` are described in the first of them."""
    messages = list(_sort_calls_by_result(messages))
    if tool_format.call_id_format:
        messages = _renumber_calls(messages, tool_format.call_id_format)
    calls = traits.calls
    if calls and _must_write_calls_as_text(messages, calls):
        calls = None
    if calls is None:
        messages = _write_calls_as_text(messages, tool_format)
    messages = _fit_system_messages(messages, traits.order)
    messages = _join_turns(messages, traits.order)
    messages = list(_add_missing_turns(messages, traits.order))
    if calls:
        if not tool_format.allows_parallel:
            messages = list(_split_parallel_calls(messages))
        messages = list(_fit_call_text(messages, calls))
    if unrendered_tools:
        messages = _add_tool_instructions(messages, unrendered_tools, tool_format)
    fitted = []
    for count, message in enumerate(messages, 1):
        is_open = has_open_turn and count == len(messages)
        is_blank = not message["content"] and not message.get("tool_calls")
        if message["role"] == "assistant" and is_blank and not is_open:
            message = message | {"content": traits.blank_turn}
        if calls:
            message = calls.style.apply(message)
        fitted.append(with_reasoning_as(traits.reasoning_form, message))
    return fitted


def simplify_schema(schema: Any) -> dict[str, Any]:
    """Return a schema to show in place of one on which a template failed.

    Templates that spell a schema out assume that each part has a description, and add its default
    to a string. So the default moves into the description.
    """
    if not isinstance(schema, dict):
        return {"description": ""}
    simple = dict(schema)
    notes = [str(schema.get("description") or "")]
    if "default" in schema:
        notes.append(f"(default: {json.dumps(simple.pop('default'), ensure_ascii=False)})")
    simple["description"] = " ".join(filter(None, notes))
    if isinstance(schema.get("properties"), dict):
        properties = schema["properties"].items()
        simple["properties"] = {key: simplify_schema(value) for key, value in properties}
    if isinstance(schema.get("items"), dict):
        simple["items"] = simplify_schema(schema["items"])
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(schema.get(keyword), list):
            simple[keyword] = [simplify_schema(branch) for branch in schema[keyword]]
    return simple


def _join_texts(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _merge(messages: list[ChatMessage]) -> ChatMessage:
    """Make one turn of several with one role. Only the last of them may have calls."""
    if len(messages) == 1:
        return messages[0]
    merged = messages[-1] | {"content": _join_texts(*(item["content"] for item in messages))}
    reasoning = _join_texts(*(item.get("reasoning_content") for item in messages))
    return merged | {"reasoning_content": reasoning} if reasoning else merged


def _fit_system_messages(messages: list[ChatMessage], order: TurnOrder) -> list[ChatMessage]:
    """Merge the leading system messages, and make a user's turn of one that has no place."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if leading and not order.several_systems_first:
        leading = [_merge(leading)]
    if not order.system_first:
        leading = [message | {"role": "user"} for message in leading]
    if not order.system_later:
        rest = [item | {"role": "user"} if item["role"] == "system" else item for item in rest]
    return leading + rest


def _join_turns(messages: list[ChatMessage], order: TurnOrder) -> list[ChatMessage]:
    """Merge neighbouring turns of a role that the template does not take twice in a row."""
    may_repeat = {"user": order.user_after_user, "assistant": order.assistant_after_assistant}
    runs: list[list[ChatMessage]] = []
    for message in messages:
        role = message["role"]
        repeats = runs and runs[-1][-1]["role"] == role and not runs[-1][-1].get("tool_calls")
        if repeats and not may_repeat.get(role, True):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merge(run) for run in runs]


def _add_missing_turns(messages: list[ChatMessage], order: TurnOrder) -> Iterator[ChatMessage]:
    """Add a blank turn wherever the template requires the other side to have spoken."""
    blank_user = {"role": "user", "content": ""}
    has_user = any(message["role"] == "user" for message in messages)
    lacks_user = not order.assistant_first or not (has_user or order.no_user)
    awaits_answer = False  # after a call or its result
    for message in messages:
        role = message["role"]
        if lacks_user and role != "system":
            lacks_user = False
            if role != "user":
                yield blank_user
        if role == "user" and awaits_answer and not order.user_after_result:
            yield {"role": "assistant", "content": ""}
        if role != "system":
            awaits_answer = role == "tool" or bool(message.get("tool_calls"))
        yield message
    if lacks_user and not order.no_user:
        yield blank_user


def _sort_calls_by_result(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Put a turn's calls in the order of their results, since most templates pair them by order."""
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if len(calls) > 1:
            results = messages[index + 1 : index + 1 + len(calls)]
            ranks = {result.get("tool_call_id"): rank for rank, result in enumerate(results)}
            calls = sorted(calls, key=lambda call: ranks.get(call["id"], len(results)))
            message = message | {"tool_calls": calls}
        yield message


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
        yield message | {"tool_calls": calls[:1]}
        blank_turn = {"role": "assistant", "content": ""}
        deferred_turns = {call["id"]: blank_turn | {"tool_calls": [call]} for call in calls[1:]}
    yield from deferred_turns.values()


def _find_last_answer(messages: list[ChatMessage]) -> int:
    """Return the index of the last assistant's turn that makes no call, or -1."""
    answers = (
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and not message.get("tool_calls")
    )
    return max(answers, default=-1)


def _must_write_calls_as_text(messages: list[ChatMessage], calls: CallTraits) -> bool:
    """Whether a turn has both text and calls, and the template has no way to show both."""
    if calls.takes_text_turn_first or (calls.keeps_text and calls.keeps_old_text):
        return False
    return any(
        message.get("tool_calls")
        and (message["content"].strip() or previous["role"] == "assistant")
        for previous, message in itertools.pairwise([{"role": "user"}, *messages])
    )


def _fit_call_text(messages: list[ChatMessage], calls: CallTraits) -> Iterator[ChatMessage]:
    """Give the text that accompanies a call a turn of its own, where it would be dropped."""
    last_answer = _find_last_answer(messages)
    for index, message in enumerate(messages):
        text = message["content"]
        reasoning = message.get("reasoning_content")
        if not text or not message.get("tool_calls"):
            yield message
        elif not (calls.keeps_old_text if index < last_answer else calls.keeps_text):
            if text.strip():
                yield {"role": "assistant", "content": text}
            yield message | {"content": ""}
        elif reasoning and not calls.takes_text_and_reasoning:  # it has one place for either
            others = {key: value for key, value in message.items() if key != "reasoning_content"}
            yield others | {"content": _join_texts(reasoning, text)}
        else:
            yield message


def _write_calls_as_text(
    messages: list[ChatMessage], tool_format: ToolCallFormat
) -> list[ChatMessage]:
    """Turn calls into the assistant's text, and their results into the user's.

    Results, and a user message that follows them, are merged into one turn.
    """
    runs: list[list[ChatMessage]] = []
    after_result = False
    for message in messages:
        role = message["role"]
        content = message["content"]
        if message.get("tool_calls"):
            functions = [call["function"] for call in message["tool_calls"]]
            text = tool_format.write([(item["name"], item["arguments"]) for item in functions])
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            message = others | {"content": f"{content}\n{text}" if content else text}
        elif role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if after_result and message["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
        after_result = role == "tool"
    return [run[-1] | {"content": "\n".join(item["content"] for item in run)} for run in runs]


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
        return [first | {"content": _join_texts(first["content"], instructions)}, *messages[1:]]
    if first["role"] == "user":
        return [first | {"content": _join_texts(instructions, first["content"])}, *messages[1:]]
    return [{"role": "user", "content": instructions}, *messages]

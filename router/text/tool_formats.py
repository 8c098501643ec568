"""The formats in which each model family writes reasoning and tool calls.

One description serves to write a call into a prompt, to parse it from an answer, and to force it
with a grammar. Its strings may hold three slots: `$name` is the tool's name, `$index` is the call's
number, and `$extra` is text that models sometimes add, which is parsed but never written.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from string import Template
from typing import Any

import regex

# A marker, such as <tool_call> or [ARGS], is a part of a format that may be a token of its own.
MARKER = regex.compile(r"<[^<>=\s]+>|\[/?[A-Z_]+\]")
_TAG_START = regex.compile(r"<[^<>=\s]+[>=]")


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    open: str
    close: str
    separator: str = ""  # between `close` and the rest of the answer


@dataclass(frozen=True)
class ArgumentTags:
    """The tags around each argument, in formats that do not write arguments as one JSON object.

    A string value is written without quotes. Any other value is written as JSON.
    """

    key_open: str
    key_close: str
    value_open: str
    value_close: str

    def write(self, key: str, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return f"{self.key_open}{key}{self.key_close}{self.value_open}{text}{self.value_close}"


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes the tool calls of one turn. The parts come in this order:

    start, (head, arguments, tail), between, (head, arguments, tail), ..., end
    """

    template_markers: tuple[str, ...]  # a chat template that has them all uses this format
    head: str
    tail: str = ""
    start: str = ""
    between: str = ""
    end: str = ""
    tags: ArgumentTags | None = None  # None if the arguments are a JSON object
    extra_pattern: str = ""  # the regular expression of `$extra`
    ignored_markers: tuple[str, ...] = ()  # these may stand before or after the calls
    allows_parallel: bool = True  # whether one turn can hold several calls
    call_id_format: str | None = None  # set if the model knows only ids of this one form

    @cached_property
    def trigger(self) -> str | None:
        """The marker that announces calls. Without one, calls can only be the whole answer."""
        match = MARKER.match(self.start + self.head)
        return match[0] if match else None

    @cached_property
    def bare_head(self) -> str:
        """What comes before the first call's arguments, if the model leaves out the trigger."""
        return (self.start + self.head).removeprefix(self.trigger or "").lstrip()

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The trigger, and then the start of `bare_head` if it stands out from ordinary text."""
        tag = _TAG_START.match(self.bare_head)
        return tuple(filter(None, [self.trigger, tag and tag[0]]))

    @cached_property
    def tail_parts(self) -> tuple[str, ...]:
        """The tail's markers, and the texts between them that are not only whitespace."""
        return tuple(filter(str.strip, regex.split(f"({MARKER.pattern})", self.tail)))

    @cached_property
    def tail_markers(self) -> tuple[str, ...]:
        return tuple(MARKER.findall(self.tail))

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Write calls, each given as a tool's name and its arguments, as the model would."""
        texts = []
        for index, (name, arguments) in enumerate(calls):
            if self.tags:
                body = "".join(self.tags.write(key, value) for key, value in arguments.items())
            else:
                body = json.dumps(arguments, ensure_ascii=False)
            texts.append(fill_slots(self.head, name, str(index)) + body + fill_slots(self.tail))
        return self.start + self.between.join(texts) + self.end


def fill_slots(text: str, name: str = "", index: str = "$index") -> str:
    """Fill the slots in a part of a format. `$extra` is dropped, and by default `$index` stays."""
    return Template(text).substitute(name=name, index=index, extra="")


_JSON_HEAD = '{"name": "$name", "arguments": '
_JSON_LIST = ToolCallFormat(
    template_markers=(),
    head=_JSON_HEAD,
    tail="$extra}",
    between=", ",
    end="]",
    extra_pattern=r',\s*"id":\s*"\w{0,64}"',
)
_DEEPSEEK = ToolCallFormat(
    template_markers=("<｜tool▁call▁begin｜>",),
    start="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
_NINE_DIGITS = "{index:09d}"

HERMES = ToolCallFormat(
    template_markers=("<tool_call>",),
    head=f"<tool_call>\n{_JSON_HEAD}",
    tail="}\n</tool_call>",
    between="\n",
)
# gpt-oss answers in messages, each with a header that names its channel and its recipient.
HARMONY = ToolCallFormat(
    template_markers=("<|channel|>", "<|message|>"),
    head="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
    allows_parallel=False,
)
HARMONY_REASONING = ReasoningFormat(
    open="<|channel|>analysis<|message|>", close="<|end|>", separator="<|start|>assistant"
)
HARMONY_FINAL_HEADER = "<|channel|>final<|message|>"

REASONING_FORMATS = (ReasoningFormat("<think>", "</think>"), ReasoningFormat("[THINK]", "[/THINK]"))
# The order matters: a model gets the first format whose markers its chat template has.
TOOL_FORMATS = {
    "gpt-oss": HARMONY,
    "qwen3.5": ToolCallFormat(
        template_markers=("<parameter=",),
        head="<tool_call>\n<function=$name>\n",
        tags=ArgumentTags("<parameter=", ">", "\n", "\n</parameter>\n"),
        tail="</function>\n</tool_call>",
        between="\n",
    ),
    "glm-4.5": ToolCallFormat(
        template_markers=("</arg_key>\n<arg_value>",),
        head="<tool_call>$name\n",
        tags=ArgumentTags("<arg_key>", "</arg_key>", "\n<arg_value>", "</arg_value>\n"),
        tail="</tool_call>",
        between="\n",
    ),
    "glm": ToolCallFormat(
        template_markers=("<arg_key>",),
        head="<tool_call>$name",
        tags=ArgumentTags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        tail="</tool_call>",
    ),
    "hermes": HERMES,
    "deepseek-v3": replace(
        _DEEPSEEK,
        template_markers=("<｜tool▁call▁begin｜>", "```json"),
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "kimi": ToolCallFormat(
        template_markers=("<|tool_calls_section_begin|>",),
        start="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
        call_id_format="functions.{name}:{index}",
    ),
    "mistral": ToolCallFormat(
        template_markers=("[ARGS]",),
        head="[TOOL_CALLS]$name$extra[ARGS]",
        extra_pattern=r"\[CALL_ID\]\w{0,64}",
        call_id_format=_NINE_DIGITS,
    ),
    "mistral-list": replace(
        _JSON_LIST,
        template_markers=("[TOOL_CALLS]",),
        start="[TOOL_CALLS][",
        call_id_format=_NINE_DIGITS,
    ),
    "granite-list": replace(
        _JSON_LIST, template_markers=("<|tool_call|>",), start="<|tool_call|>["
    ),
    "llama": ToolCallFormat(
        template_markers=('"parameters": dictionary',),
        head='{"name": "$name", "parameters": ',
        tail="}",
        between="; ",
        ignored_markers=("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
        allows_parallel=False,
    ),
}

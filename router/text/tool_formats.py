"""How each family writes reasoning and tool calls.

One description serves to write a call into a prompt, to read it from an answer, and to force it
by a grammar. In it, `$name` is the tool, `$index` the call's number, and `$aside` something that
models sometimes add, which is read and never written.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import Template
from typing import Any

import regex

MARK = regex.compile(r"<[^<>=\s]+>|\[/?[A-Z_]+\]")  # what may be a token of its own


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    then: str = ""  # between it and the rest of the answer


@dataclass(frozen=True)
class Tags:
    """Arguments one by one, rather than as a JSON object. Strings are bare; all else is JSON."""

    key_open: str
    key_close: str
    value_open: str
    value_close: str

    def write(self, key: str, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return f"{self.key_open}{key}{self.key_close}{self.value_open}{text}{self.value_close}"


@dataclass(frozen=True)
class Calls:
    """start, (head, arguments, tail), between, (head, arguments, tail), ..., end"""

    signs: tuple[str, ...]  # a chat template that has them all uses this format
    head: str
    tail: str = ""
    start: str = ""
    between: str = ""
    end: str = ""
    tags: Tags | None = None
    aside: str = ""  # a regular expression
    ignored: tuple[str, ...] = ()  # marks that may stand around the calls
    parallel: bool = True  # whether one turn can hold several calls
    call_id: str | None = None  # the only kind of id that the model knows

    @property
    def trigger(self) -> str | None:
        """The mark that announces calls. Without one, they can only be the whole answer."""
        found = MARK.match(self.start + self.head)
        return found and found[0]

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        texts = []
        for index, (name, arguments) in enumerate(calls):
            if self.tags:
                body = "".join(self.tags.write(*pair) for pair in arguments.items())
            else:
                body = json.dumps(arguments, ensure_ascii=False)
            texts.append(fill(self.head, name, str(index)) + body + fill(self.tail))
        return self.start + self.between.join(texts) + self.end


def fill(text: str, name: str = "", index: str = "$index") -> str:
    return Template(text).substitute(name=name, index=index, aside="")


_OBJECT = '{"name": "$name", "arguments": '
_LIST = Calls((), _OBJECT, "$aside}", between=", ", end="]", aside=r',\s*"id":\s*"\w{0,64}"')
_DEEPSEEK = Calls(
    signs=("<｜tool▁call▁begin｜>",),
    start="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
_NINE_DIGITS = "{index:09d}"

HERMES = Calls(("<tool_call>",), f"<tool_call>\n{_OBJECT}", "}\n</tool_call>", between="\n")
# gpt-oss answers in messages, each with a header that names its channel and its recipient.
HARMONY = Calls(
    signs=("<|channel|>", "<|message|>"),
    head="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
    parallel=False,
)
HARMONY_THINKING = Thinking("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")
HARMONY_REPLY = "<|channel|>final<|message|>"

THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))
# The first whose signs a template has is taken.
FORMATS = {
    "gpt-oss": HARMONY,
    "qwen3.5": Calls(
        signs=("<parameter=",),
        head="<tool_call>\n<function=$name>\n",
        tags=Tags("<parameter=", ">", "\n", "\n</parameter>\n"),
        tail="</function>\n</tool_call>",
        between="\n",
    ),
    "glm-4.5": Calls(
        signs=("</arg_key>\n<arg_value>",),
        head="<tool_call>$name\n",
        tags=Tags("<arg_key>", "</arg_key>", "\n<arg_value>", "</arg_value>\n"),
        tail="</tool_call>",
        between="\n",
    ),
    "glm": Calls(
        signs=("<arg_key>",),
        head="<tool_call>$name",
        tags=Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        tail="</tool_call>",
    ),
    "hermes": HERMES,
    "deepseek-v3": replace(
        _DEEPSEEK,
        signs=("<｜tool▁call▁begin｜>", "```json"),
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "kimi": Calls(
        signs=("<|tool_calls_section_begin|>",),
        start="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
    ),
    "mistral": Calls(
        signs=("[ARGS]",),
        head="[TOOL_CALLS]$name$aside[ARGS]",
        aside=r"\[CALL_ID\]\w{0,64}",
        call_id=_NINE_DIGITS,
    ),
    "mistral-list": replace(
        _LIST, signs=("[TOOL_CALLS]",), start="[TOOL_CALLS][", call_id=_NINE_DIGITS
    ),
    "granite-list": replace(_LIST, signs=("<|tool_call|>",), start="<|tool_call|>["),
    "llama": Calls(
        signs=('"parameters": dictionary',),
        head='{"name": "$name", "parameters": ',
        tail="}",
        between="; ",
        ignored=("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
        parallel=False,
    ),
}

"""Structural tags, in the forms that the SMG gateway and vLLM's clients send."""

import json

import pytest

from kvspan.core.errors import RequestError
from kvspan.core.options import StructuredOutput
from kvspan.router.intake.grammar_writer import write_grammar
from kvspan.router.text.conversation import Conversation, Tool
from support.chat_families import END, build_model
from support.grammars import allows_tokens

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
    "additionalProperties": False,
}
ANY_TEXT = {"type": "any_text"}
OSLO = '{"city": "Oslo"}'
THOUGHT = "<|channel|>analysis<|message|>Hm, <b>.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|constrain|>json<|message|>"
CALL = "<|channel|>commentary to=functions.get<|constrain|>json<|message|>"
START = "<|start|>assistant"
QWEN = "<tool_call>\n<function=get>\n<parameter=city>\nOslo\n</parameter>\n"
QWEN_END = "</function>\n</tool_call>"
GLM = "<tool_call>get<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"


def tag(begin, end="", content=None, **options):
    content = content or {"type": "json_schema", "json_schema": SCHEMA} | options
    return {"begin": begin, "content": content, "end": end}


def triggered(triggers, *tags, **options):
    return {"type": "triggered_tags", "triggers": triggers, "tags": tags} | options


def combine(kind, *elements):
    return {"type": kind, "elements": elements}


def const(value):
    return {"type": "const_string", "value": value}


def compile_tag(name, form, chat=None):
    model = build_model(name)
    syntax = chat and model.template.response_syntax(chat, model.template.render(chat), False)
    output = StructuredOutput("structural_tag", json.dumps({"format": form}))
    grammar = write_grammar(output, syntax, model.tokenizer.added_tokens, model.ids(END))
    constraint = model.compiler.start(grammar, model.ids(END))
    return lambda text: allows_tokens(constraint, model.ids(text + END))


CASES = {
    "gpt-oss's JSON format": (
        "gpt-oss",
        triggered(
            ["<|channel|>analysis", "<|channel|>final"],
            tag("<|channel|>analysis<|message|>", "<|end|>", ANY_TEXT),
            tag(FINAL),
            at_least_one=True,
        ),
        [FINAL + OSLO, THOUGHT + FINAL + OSLO],
        ["", OSLO, f"{FINAL}{{}}", f"{THOUGHT}<|channel|>final<|message|>Hi", THOUGHT + FINAL],
    ),
    "gpt-oss's forced call": (
        "gpt-oss",
        triggered(
            [f"{START}<|channel|>commentary", "<|channel|>commentary"],
            tag(START + CALL),
            tag(CALL),
            at_least_one=True,
        ),
        [CALL + OSLO, START + CALL + OSLO, f"{CALL}{OSLO}<|end|>{THOUGHT}{CALL}{OSLO}"],
        [THOUGHT, CALL.replace("get", "put") + OSLO, f"{CALL}{OSLO}<|end|>{START}{CALL}1"],
    ),
    "one call at most": (
        "gpt-oss",
        triggered(["<|channel|>commentary to="], tag(CALL), stop_after_first=True),
        ["", f"{THOUGHT}<|channel|>commentary<|message|>Hi", THOUGHT + CALL + OSLO],
        [f"{CALL}{OSLO} and", f"{THOUGHT}{CALL}1"],
    ),
    "triggers that are plain text": (
        "qwen3",
        triggered(["<f=", "<g>"], tag("<f=a>", "</f>"), tag("<f=ab>", "</f>"), tag("<g>", "!")),
        ["Hi <f", f"<think>a</think><<f=ab>{OSLO}</f>\n<g>{OSLO}!<f=a>{OSLO}</f> So"],
        ["<f=c>", "</think><f=a>1</f>", f"<f=a>{OSLO}", f"<g>{OSLO}! <g>"],
    ),
    "a trigger that is part of a token": (
        "qwen3",
        triggered(["<tool"], tag("<tool_call>", "</tool_call>")),
        [f"So <tool_call>{OSLO}</tool_call>"],
        ["So <tool_call>1</tool_call>"],
    ),
    "Qwen's arguments after reasoning": (
        "qwen3.5",
        combine(
            "sequence",
            tag("", "</think>", ANY_TEXT | {"excludes": ["<think>", "<tool_call>"]})
            | {"type": "tag"},
            triggered(
                ["<tool_call>\n<function="],
                tag("<tool_call>\n<function=get>\n", f"\n{QWEN_END}", style="qwen_xml"),
                at_least_one=True,
            ),
        ),
        [f"Hm</think>{QWEN}{QWEN_END}\n{QWEN}<parameter=days>\n2\n</parameter>\n{QWEN_END}"],
        [
            "Hm</think>",
            QWEN + QWEN_END,
            f"</think>{QWEN}<parameter=days>\nx\n</parameter>\n{QWEN_END}",
        ],
    ),
    "GLM's arguments": (
        "glm-5",
        {
            "type": "plus",
            "content": tag("<tool_call>get", "</tool_call>", style="glm_xml") | {"type": "tag"},
        },
        [GLM, GLM * 2],
        ["", "<tool_call>get</tool_call>"],
    ),
    "separated tags that end in a stop token": (
        "smollm2",
        {
            "type": "tags_with_separator",
            "separator": ", ",
            "tags": [tag("(", [")", f"]{END}"], ANY_TEXT)],
        },
        ["", "(a), (b]"],
        ["(a)(b)", "(a), ", "(a"],
    ),
    "combinations": (
        "smollm2",
        combine(
            "sequence",
            ANY_TEXT,
            const("Answer: "),
            combine("or", const("no"), {"type": "regex", "pattern": "[0-9]+"}),
            {"type": "optional", "content": const(".")},
        ),
        ["So. Answer: 12.", "Answer: no"],
        ["So.", "Answer: yes. Answer: no"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_tag_allows_only_what_it_describes(case):
    name, form, allowed, refused = CASES[case]
    allows = compile_tag(name, form)
    assert [text for text in allowed + refused if allows(text)] == allowed


def test_in_a_chat_the_tag_follows_the_reasoning():
    chat = Conversation([{"role": "user", "content": "Hello"}])
    allows = compile_tag("qwen3.5", const("Yes"), chat)
    assert allows("Hm</think>\n\nYes") and not allows("Yes")
    assert compile_tag("qwen3.5", const("</think>Yes"), chat)("</think>Yes")
    tools = (Tool("f", "", {}),)
    with pytest.raises(RequestError, match="cannot be combined with a forced call"):
        compile_tag("qwen3.5", ANY_TEXT, Conversation(chat.messages, tools, forced_tools=tools))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (None, "needs either format"),
        ({"type": "any_tokens"}, "any_tokens"),
        (ANY_TEXT | {"max_tokens": 1}, "max_tokens"),
        (triggered(["<a"], tag("<b>")), "no trigger begins"),
        (triggered([""], tag("<b>")), "none that is empty"),
        (combine("or"), "must not be empty"),
        (combine("sequence", ANY_TEXT, ANY_TEXT), "free text must end"),
        (
            {"type": "json_schema", "style": "glm_xml"}
            | {"json_schema": {"properties": {"a": {"type": "string", "minLength": 1}}}},
            "cannot enforce the schema of the string a",
        ),
    ],
)
def test_a_tag_that_cannot_be_enforced_is_refused_with_the_cause(form, cause):
    with pytest.raises(RequestError, match=f"response_format: .*{cause}"):
        compile_tag("smollm2", form)

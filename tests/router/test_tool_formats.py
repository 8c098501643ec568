"""Each family's chat format: writing prompts, reading answers, and forcing them."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvspan.core.errors import RequestError
from kvspan.core.options import StructuredOutput
from kvspan.router.intake.grammar_writer import write_grammar
from kvspan.router.text.conversation import Conversation, Tool
from kvspan.router.text.detokenizer import IncrementalDetokenizer
from kvspan.router.text.tool_parser import AnswerParser
from support.chat_families import CALLS, END, FAMILIES, TOOLS, model

HELLO = [{"role": "user", "content": "Hello"}]
AUTO, FORCED = Conversation(HELLO, TOOLS), Conversation(HELLO, TOOLS, TOOLS)
STRICT = Conversation(HELLO, tuple(replace(tool, strict=True) for tool in TOOLS))
SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string", "maxLength": 60}, "sure": {"type": "boolean"}},
    "required": ["text", "sure"],
    "additionalProperties": False,
}
SHAPE = StructuredOutput("json_schema", json.dumps(SCHEMA))
REPLY = "<|channel|>final<|message|>"

every_family = pytest.mark.parametrize("name", FAMILIES)


def form_of(name, chat, shaped=False):
    template = model(name).template
    return template.form(chat, template.render(chat), shaped)


def parse(form, pieces):
    """Reasoning, content, calls, and whether those are complete."""
    parser, reasoning, content, calls = AnswerParser(form), "", "", []
    for place, piece in enumerate(pieces, 1):
        parts = parser.feed(piece, last=place == len(pieces))
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for call in parts.calls:
            if call.name is not None:
                calls.append([call.name, ""])
            assert call.index == len(calls) - 1
            calls[-1][1] += call.arguments
    return reasoning, content, calls, parser.called


def read(name, tokens, chat=AUTO, shaped=False):
    """As the router does, token by token."""
    served, form = model(name), form_of(name, chat, shaped)
    tokens = served.ids(tokens) if isinstance(tokens, str) else tokens
    text = IncrementalDetokenizer(served.tokenizer, (), True, served.template.marks(form))
    pieces = [*(text.add(token, may_stop=False) for token in tokens), text.flush()]
    reasoning, content, calls, called = result = parse(form, pieces)
    assert result == parse(form, ["".join(pieces)])
    return reasoning, content, [(n, json.loads(a) if called else a) for n, a in calls]


def constraint(name, chat, shape=None):
    served = model(name)
    grammar = write_grammar(shape, form_of(name, chat, bool(shape)), served.tokenizer.added_tokens)
    return served.grammars.start(grammar, served.ids(END))


def allows(name, chat, text, shape=None):
    tokens = model(name).ids(text + END)
    return constraint(name, chat, shape).valid_prefix(tokens) == len(tokens)


def walk(name, chat, seed, shape=None):
    """A random answer within the grammar. It leans to marks and to closing what is open."""
    served, state, draw = model(name), constraint(name, chat, shape), random.Random(seed)
    weights = np.ones(served.size)
    weights[[*served.tokenizer.added_tokens.values(), *served.ids('"]},<')]] = 30
    closers = [served.ids(text) for text in ("</parameter>", "<tool_call>", "</think>")]
    tokens = []
    while served.ids(END)[0] not in tokens[-1:]:
        bits = np.unpackbits(np.frombuffer(state.allowed_mask(), np.uint8), bitorder="little")
        step = draw.choices(range(served.size), weights * bits[: served.size])
        closer = draw.choice(closers)
        if draw.random() < 0.2 and state.valid_prefix(closer) == len(closer):
            step = closer
        for token in step:
            state.accept(token)
        tokens += step
        assert len(tokens) < 5000
    return tokens[:-1]


def check_calls(calls):
    for name, arguments in calls:
        jsonschema.validate(arguments, {tool.name: tool for tool in TOOLS}[name].parameters)


@every_family
def test_a_familys_answer_is_read_and_its_grammar_allows_it(name):
    family = FAMILIES[name]
    text, calls = family.thought + family.answer, CALLS[: 1 if name in ("llama", "gpt-oss") else 2]
    assert model(name).template.calls.write(calls) == family.answer
    for chat in (AUTO, FORCED, STRICT):
        assert read(name, text, chat) == ("Hm" if family.thought else "", "", calls)
        assert chat is AUTO or allows(name, chat, text)
    assert not allows(name, STRICT, text.replace("[1, 2]", "[1, 2, 3]"))
    assert not allows(name, Conversation(HELLO, TOOLS, TOOLS[1:]), text)
    assert allows(name, replace(FORCED, parallel=False), text) == (len(calls) == 1)
    assert read(name, text, replace(AUTO, parallel=False))[2] == calls[:1]


@every_family
def test_plain_text_stays_as_it_is(name):
    family, text = FAMILIES[name], "So [1] <b>{x}</b>\n\n is all. \n"
    answer = family.thought + (REPLY if name == "gpt-oss" else "") + text
    for chat in (Conversation(HELLO), AUTO):
        assert read(name, answer, chat) == ("Hm" if family.thought else "", text, [])
    assert allows(name, STRICT, answer) and not allows(name, FORCED, answer)


@every_family
@settings(max_examples=60)
@given(data=st.data())
def test_any_cut_of_any_text_reads_as_the_whole(name, data):
    family = FAMILIES[name]
    text = family.thought + family.answer
    scraps = st.sampled_from([*(family.special + " " + family.plain).split(), *' \n"\\{}[<a', text])
    for _ in range(data.draw(st.integers(0, 4))):
        at, lost = data.draw(st.integers(0, len(text))), data.draw(st.sampled_from([0, 1, 9, 999]))
        text = text[:at] + data.draw(scraps) + text[at + lost :]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    chat, shaped = (
        data.draw(st.sampled_from([AUTO, FORCED, Conversation(HELLO)])),
        data.draw(st.booleans()),
    )
    form = form_of(name, chat, shaped)
    whole = parse(form, [text])
    assert parse(form, [*text, ""]) == whole
    assert parse(form, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole


@every_family
def test_whatever_a_grammar_allows_reads_as_what_was_asked_for(name):
    for seed in range(8):
        _, content, calls = read(name, walk(name, FORCED, seed), FORCED)
        assert calls and not content
        check_calls(calls)
        check_calls(read(name, walk(name, STRICT, seed), STRICT)[2])
        for chat in (Conversation(HELLO), AUTO):
            _, content, calls = read(name, walk(name, chat, seed, SHAPE), chat, shaped=True)
            assert bool(calls) != bool(content) and (chat.tools or content)
            check_calls(calls)
            if content:
                jsonschema.validate(json.loads(content), SCHEMA)


@every_family
def test_a_shaped_reply_may_quote_a_call(name):
    text = json.dumps({"text": "<tool_call>get</tool_call><|end|>", "sure": True})
    before = FAMILIES[name].thought + (REPLY if name == "gpt-oss" else "")
    assert parse(form_of(name, AUTO, shaped=True), [before + text])[1:3] == (text, [])


@every_family
def test_arguments_stream_and_a_call_that_is_cut_short_is_not_complete(name):
    family = FAMILIES[name]
    text = family.thought + family.answer.partition("🦜")[0]
    (piece,) = AnswerParser(form_of(name, AUTO)).feed(text, last=False).calls
    assert (piece.name, piece.arguments) == ("get_weather", '{"city": "Où \\"}\\\\ ')
    assert parse(form_of(name, AUTO), [text])[2:] == ([[piece.name, piece.arguments]], False)


GET, PARIS = ("get", {}), ("get_weather", {"city": "Paris"})
_PARIS = '{"city": "Paris"}'


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen3", 'Hm.\n\n<tool_call>{"name":"get","arguments":{}}</tool_call>\n', "Hm.", [GET]),
        ("qwen3", '<tool_call>{"arguments": {}, "name": "get"}</tool_call> Done', " Done", [GET]),
        ("qwen3", '<tool_call>{"name": "get", "arguments": "{}"}</tool_call>', "", [GET]),
        ("qwen3", '<tool_call>{"name": "get"}</tool_call>', "", [GET]),
        ("qwen3", '<tool_call>{"name": "get", "arguments": {}\n</tool_call>', "", [GET]),
        ("qwen3", '<tool_call>{"name": "other", "arguments": {}}', "", [("other", {})]),
        ("qwen3", 'A <tool_call> tag, <tool_call>{"x": 1}</tool_call> <think>', None, []),
        ("mistral", f"[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{_PARIS}", "", [PARIS]),
        ("mistral-nemo", '[TOOL_CALLS] [{"name": "get", "arguments": {}, "id": "x"}]', "", [GET]),
        ("llama", f'<|python_tag|>{{"name": "get_weather", "parameters": {_PARIS}}}', "", [PARIS]),
        ("llama", '{"type": "function", "name": "get", "parameters": {}}', "", [GET]),
        ("llama", '{"name": "get", "parameters": {}}; {"name": "get"}', "", [GET, GET]),
        ("llama", "[get(), get_weather(city='Paris')]", "", [GET, PARIS]),
        ("llama", "<|python_start|>[get()]<|python_end|>", "", [GET]),
        ("llama", '{"name": "Ada", "parameters": {}}', None, []),
        ("llama", '{"name": "get", "age": 36}', None, []),
        ("llama", "[get(x=open('f'))]", None, []),
        ("llama", "[a link](there) isn't one", None, []),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.get"
            "<|channel|>commentary json<|message|>{}",
            "Wait.",
            [GET],
        ),
        ("gpt-oss", f"{REPLY}Yes<|end|><|start|>assistant<|channel|>fin", "Yes", []),
    ],
)  # fmt: skip
def test_other_ways_in_which_models_write(name, text, content, calls):
    assert read(name, text) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '  "a"\n\n', '  "a"\n\n'),
        ({"type": "string", "maxLength": 9}, "null", "null"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "Paris", "Paris"),
        ({"$ref": "#/properties/x"}, "1", 1),
    ],
)
def test_a_tagged_argument_takes_its_type_from_the_schema(schema, text, value):
    chat = Conversation(HELLO, (Tool("f", "", {"properties": {"x": schema}}),))
    answer = f"</think><tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>"
    assert read("qwen3.5", answer, chat)[2] == [("f", {"x": value})]


def test_a_forced_tagged_argument_may_quote_its_closing_tag():
    tools = (Tool("f", "", {"properties": {"x": {"type": "array"}}, "required": ["x"]}),)
    answer = '</think><tool_call>\n<function=f>\n<parameter=x>\n["</parameter>"]\n</parameter>\n'
    answer, chat = answer + "</function>\n</tool_call>", Conversation(HELLO, tools, tools)
    assert allows("qwen3.5", chat, answer)
    assert read("qwen3.5", answer, chat)[2] == [("f", {"x": ["</parameter>"]})]
    tools = (Tool("f", "", {"minProperties": 1}),)
    with pytest.raises(RequestError, match=r"tools: f: .* cannot enforce minProperties"):
        constraint("qwen3.5", Conversation(HELLO, tools, tools))


def test_a_tagged_arguments_references_point_into_its_tool():
    properties = {
        "n": {"type": "integer"},
        "a/b": {"$ref": "#/properties/n"},
        "next": {"$ref": "#"},
    }
    tools = (Tool("f", "", {"type": "object", "properties": properties}, strict=True),)
    for arguments, valid in [
        ({"a/b": 1, "next": {"next": {"n": 2}}}, True),
        ({"a/b": 1.5}, False),
        ({"next": {"n": []}}, False),
    ]:
        answer = "</think>" + model("glm-5").template.calls.write([("f", arguments)])
        assert allows("glm-5", Conversation(HELLO, tools, tools), answer) == valid


def test_space_between_json_tokens_is_bounded():
    assert allows("smollm2", Conversation(HELLO), '{\n  "text": "a",\n  "sure": true\n}', SHAPE)
    assert not allows("smollm2", Conversation(HELLO), '{\n\n\n"text": "a", "sure": true}', SHAPE)


@every_family
def test_the_prompt_holds_the_tools_and_every_earlier_call_and_result(name):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": tool, "arguments": arguments}}
        for n, (tool, arguments) in enumerate([PARIS, ("get_weather", {"city": "Rome"})])
    ]
    messages = [
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "Sunny", "tool_call_id": "call_0"},
        {"role": "tool", "content": "Rainy", "tool_call_id": "call_1"},
    ]
    template = model(name).template
    prompt = template.render(Conversation(messages, TOOLS))
    for text in ("The forecast", "Hello", "Paris", "Rome", "Sunny", "Rainy"):
        assert prompt.count(text) == 1
    assert prompt.index("Paris") < prompt.index("Sunny") < prompt.index("Rainy")
    assert '\\"' not in prompt
    assert prompt.startswith(template.render(Conversation(HELLO, TOOLS, ending="nothing")))
    if name == "kimi":
        assert prompt.count("functions.get_weather:1") == 2
    if name == "smollm2":
        assert "(tool" not in prompt and prompt.count("(user") == 2


def test_an_open_turn_goes_on_where_it_stopped():
    for so_far, expected in [("<think>So", ("far", "Yes")), ("So", ("", " far</think>Yes"))]:
        chat = Conversation([*HELLO, {"role": "assistant", "content": so_far}], ending="open turn")
        assert model("qwen3").template.render(chat).endswith(so_far)
        assert read("qwen3", " far</think>Yes", chat)[:2] == expected


def test_variables_reach_the_template_but_cannot_replace_it():
    template = model("qwen3").template
    assert template.render(Conversation(HELLO, template_kwargs={"mood": "calm"})).endswith(
        "(assistant calm)"
    )
    for key in ("chat_template", "tokenize", "messages", "conversations", "self"):
        with pytest.raises(RequestError, match=f"chat_template_kwargs: {key} cannot"):
            template.render(Conversation(HELLO, template_kwargs={key: "{{ 1 }}"}))

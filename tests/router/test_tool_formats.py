"""Each family's tool format: rendering prompts, parsing answers, and constraining by grammar."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvspan.core.errors import RequestError
from kvspan.core.grammar import GrammarError
from kvspan.core.options import StructuredOutput
from kvspan.router.intake.grammar_writer import write_grammar
from kvspan.router.text.conversation import Conversation, Tool
from kvspan.router.text.detokenizer import IncrementalDetokenizer
from kvspan.router.text.scanner import Scanner
from kvspan.router.text.tool_parser import ResponseParser
from support.chat_families import CALLS, END, FAMILIES, TOOLS, build_model
from support.grammars import allows_tokens

HELLO = [{"role": "user", "content": "Hello"}]
AUTO = Conversation(HELLO, TOOLS)
FORCED = Conversation(HELLO, TOOLS, forced_tools=TOOLS)
STRICT = Conversation(HELLO, tuple(replace(tool, strict=True) for tool in TOOLS))
SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string", "maxLength": 60}, "sure": {"type": "boolean"}},
    "required": ["text", "sure"],
    "additionalProperties": False,
}
JSON_OUTPUT = StructuredOutput("json_schema", json.dumps(SCHEMA))
FINAL_HEADER = "<|channel|>final<|message|>"

every_family = pytest.mark.parametrize("name", FAMILIES)


def syntax_of(name, chat, structured=False):
    template = build_model(name).template
    return template.response_syntax(chat, template.render(chat), has_structured_output=structured)


def parse_chunks(syntax, chunks, was_cut=False):
    """Return the reasoning, the content, the calls, and whether the calls are complete."""
    parser = ResponseParser(syntax)
    reasoning = ""
    content = ""
    calls = []
    for count, chunk in enumerate(chunks, 1):
        is_last = count == len(chunks)
        delta = parser.feed(chunk, is_last, was_cut=was_cut and is_last)
        reasoning += delta.reasoning
        content += delta.content
        for call in delta.calls:
            if call.name is not None:
                calls.append([call.name, ""])
            assert call.index == len(calls) - 1
            calls[-1][1] += call.arguments
    return reasoning, content, calls, parser.has_complete_calls


def parse_answer(name, answer, chat=AUTO, structured=False):
    """Detokenise and parse a text or a list of ids token by token, as the router does."""
    family_model = build_model(name)
    syntax = syntax_of(name, chat, structured)
    tokens = family_model.ids(answer) if isinstance(answer, str) else answer
    detokenizer = IncrementalDetokenizer(
        family_model.tokenizer,
        stop=(),
        starts_text=True,
        shown_special_ids=family_model.template.marker_ids(syntax),
    )
    chunks = [detokenizer.add(token, may_stop=False) for token in tokens]
    chunks.append(detokenizer.flush())
    result = parse_chunks(syntax, chunks)
    assert result == parse_chunks(syntax, ["".join(chunks)])
    reasoning, content, calls, complete = result
    return (
        reasoning,
        content,
        [(tool, json.loads(text) if complete else text) for tool, text in calls],
    )


def start_constraint(name, chat, output=None):
    family_model = build_model(name)
    syntax = syntax_of(name, chat, structured=output is not None)
    grammar = write_grammar(output, syntax, family_model.tokenizer.added_tokens)
    return family_model.compiler.start(grammar, family_model.ids(END))


def allows(name, chat, text, output=None):
    return allows_tokens(start_constraint(name, chat, output), build_model(name).ids(text + END))


def sample_answer(name, chat, seed, output=None):
    """Sample an answer that the grammar allows, with a bias to markers and closing brackets."""
    family_model = build_model(name)
    vocab_size = family_model.vocab_size
    constraint = start_constraint(name, chat, output)
    rng = random.Random(seed)
    weights = np.ones(vocab_size)
    weights[[*family_model.tokenizer.added_tokens.values(), *family_model.ids('"]},<')]] = 30
    markers = [family_model.ids(text) for text in ("</parameter>", "<tool_call>", "</think>")]
    tokens = []
    while family_model.ids(END)[0] not in tokens[-1:]:
        bits = np.unpackbits(np.frombuffer(constraint.allowed_mask(), np.uint8), bitorder="little")
        next_tokens = rng.choices(range(vocab_size), weights * bits[:vocab_size])
        marker = rng.choice(markers)
        if rng.random() < 0.2 and allows_tokens(constraint, marker):
            next_tokens = marker
        for token in next_tokens:
            constraint.accept(token)
        tokens += next_tokens
        assert len(tokens) < 5000
    return tokens[:-1]


def check_calls(calls):
    for name, arguments in calls:
        jsonschema.validate(arguments, {tool.name: tool for tool in TOOLS}[name].parameters)


@every_family
def test_a_familys_answer_is_parsed_and_its_grammar_allows_it(name):
    family = FAMILIES[name]
    text = family.reasoning + family.answer
    calls = CALLS[:1] if name in ("llama", "gpt-oss") else CALLS
    assert build_model(name).template.tool_format.write(calls) == family.answer
    for chat in (AUTO, FORCED, STRICT):
        assert parse_answer(name, text, chat) == ("Hm" if family.reasoning else "", "", calls)
        assert chat is AUTO or allows(name, chat, text)
    assert not allows(name, STRICT, text.replace("[1, 2]", "[1, 2, 3]"))
    assert not allows(name, Conversation(HELLO, TOOLS, forced_tools=TOOLS[1:]), text)
    assert allows(name, replace(FORCED, parallel_tool_calls=False), text) == (len(calls) == 1)
    assert parse_answer(name, text, replace(AUTO, parallel_tool_calls=False))[2] == calls[:1]


@every_family
def test_plain_text_stays_as_it_is(name):
    family = FAMILIES[name]
    text = "So [1] <b>{x}</b>\n\n is all. \n"
    answer = family.reasoning + (FINAL_HEADER if name == "gpt-oss" else "") + text
    for chat in (Conversation(HELLO), AUTO):
        assert parse_answer(name, answer, chat) == ("Hm" if family.reasoning else "", text, [])
    assert allows(name, STRICT, answer) and not allows(name, FORCED, answer)


@every_family
@settings(max_examples=60)
@given(data=st.data())
def test_any_text_parses_the_same_however_it_is_chunked(name, data):
    family = FAMILIES[name]
    text = family.reasoning + family.answer
    markers = [*family.special_tokens.split(), *family.added_tokens.split()]
    tags = ["\n<parameter=code>", "<function=get>", "</function>", family.answer]
    scraps = st.sampled_from([*markers, *tags, *' \n"\\{}[<a', text])
    for _ in range(data.draw(st.integers(0, 4))):
        start = data.draw(st.integers(0, len(text)))
        num_cut = data.draw(st.sampled_from([0, 1, 9, 999]))
        text = text[:start] + data.draw(scraps) + text[start + num_cut :]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    chat = data.draw(st.sampled_from([AUTO, FORCED, Conversation(HELLO)]))
    structured = data.draw(st.booleans())
    syntax = syntax_of(name, chat, structured)
    whole = parse_chunks(syntax, [text])
    assert parse_chunks(syntax, [*text, ""]) == whole
    assert (
        parse_chunks(syntax, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
        == whole
    )


@every_family
def test_whatever_a_grammar_allows_parses_as_what_was_asked_for(name):
    for seed in range(8):
        _, content, calls = parse_answer(name, sample_answer(name, FORCED, seed), FORCED)
        assert calls and not content
        check_calls(calls)
        check_calls(parse_answer(name, sample_answer(name, STRICT, seed), STRICT)[2])
        for chat in (Conversation(HELLO), AUTO):
            _, content, calls = parse_answer(
                name, sample_answer(name, chat, seed, JSON_OUTPUT), chat, structured=True
            )
            assert bool(calls) != bool(content) and (chat.tools or content)
            check_calls(calls)
            if content:
                jsonschema.validate(json.loads(content), SCHEMA)


@every_family
def test_structured_output_may_quote_a_call(name):
    text = json.dumps({"text": "<tool_call>get</tool_call><|end|>", "sure": True})
    before = FAMILIES[name].reasoning + (FINAL_HEADER if name == "gpt-oss" else "")
    assert parse_chunks(syntax_of(name, AUTO, structured=True), [before + text])[1:3] == (text, [])


@every_family
def test_arguments_stream_and_a_call_that_is_cut_short_is_not_complete(name):
    family = FAMILIES[name]
    text = family.reasoning + family.answer.partition("🦜")[0]
    (call,) = ResponseParser(syntax_of(name, AUTO)).feed(text, is_last=False).calls
    assert (call.name, call.arguments) == ("get_weather", '{"city": "Où \\"}\\\\ ')
    assert parse_chunks(syntax_of(name, AUTO), [text])[2:] == ([[call.name, call.arguments]], False)


GET = ("get", {})
PARIS = ("get_weather", {"city": "Paris"})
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
        ("gpt-oss", f"{FINAL_HEADER}Yes<|end|><|start|>assistant<|channel|>fin", "Yes", []),
    ],
)  # fmt: skip
def test_irregular_calls_and_text_that_resembles_a_call(name, text, content, calls):
    assert parse_answer(name, text) == ("", text if content is None else content, calls)


_QWEN = "<function=get_weather>\n<parameter=city>\nParis\n"
_QWEN_CALL = f"<tool_call>\n{_QWEN}</parameter>\n</function>\n</tool_call>"
_GET = '<tool_call>{"name": "get", "arguments": {}}</tool_call>'
_GLM = "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Paris"
_QUOTED_TAGS = "a\n<parameter=city>\n<parameter=other>\n</function>\n</tool_call>\nb"
_XML = '<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>'
_WITH_DAYS = ("get_weather", {"city": "Paris", "days": [1]})
_ANALYSIS = "<|channel|>analysis<|message|>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        # A call in the reasoning counts only if it is the last thing that the model writes.
        ("qwen3.5", f"Hm\n{_QWEN_CALL}", ("Hm", "", [PARIS])),
        ("qwen3.5", f"Hm\n{_QWEN_CALL}\n{_QWEN_CALL}\n</think>\n\n", ("Hm", "", [PARIS, PARIS])),
        ("qwen3.5", f"{_QWEN_CALL}</think>No", (_QWEN_CALL, "No", [])),
        ("qwen3.5", f"{_QWEN_CALL}</think>{_QWEN_CALL}", (_QWEN_CALL, "", [PARIS])),
        ("qwen3.5", f"{_QWEN_CALL} No.", (f"{_QWEN_CALL} No.", "", [])),
        ("qwen3", f"<think>{_GET} Yes. {_GET}", (f"{_GET} Yes.", "", [GET])),
        ("qwen3", "<think>A <tool_call> tag</think>Yes", ("A <tool_call> tag", "Yes", [])),
        ("mistral", "[THINK]Hm[TOOL_CALLS]get[ARGS]{}", ("Hm", "", [GET])),
        ("qwen3.5", "<think>\nHm</think>Yes", ("Hm", "Yes", [])),
        # An opening tag is missing.
        ("qwen3.5", f"</think>So.\n{_QWEN_CALL[12:]}", ("", "So.", [PARIS])),
        ("qwen3.5", "</think><function=f></function>", ("", "<function=f></function>", [])),
        ("qwen3", _GET[11:], ("", "", [GET])),
        ("qwen3", '{"name": "Ada", "arguments": {}}', ("", '{"name": "Ada", "arguments": {}}', [])),
        ("glm-5", f"</think>{_GLM[11:]}</arg_value></tool_call>", ("", "", [PARIS])),
        ("deepseek-v3.1", "So<｜tool▁call▁begin｜>get<｜tool▁sep｜>{}", ("", "So", [GET])),
        # A closing tag is missing.
        ("qwen3.5", f"</think>{_QWEN}<parameter=days>\n[1]\n</parameter>", ("", "", [_WITH_DAYS])),
        ("qwen3.5", f"</think>{_QWEN}</function>\n</tool_call>\n", ("", "", [PARIS])),
        ("qwen3.5", f"</think>{_QWEN}</tool_call>\n{_QWEN_CALL}", ("", "", [PARIS, PARIS])),
        ("qwen3.5", f"</think>{_QWEN}</parameter>\n{_QWEN_CALL}", ("", "", [PARIS, PARIS])),
        ("glm-5", f"</think>{_GLM}</tool_call>", ("", "", [PARIS])),
        ("glm-5", f"</think>{_GLM}<arg_key>days</arg_key>[1]</arg_value>", ("", "", [_WITH_DAYS])),
        ("gpt-oss", f"{_ANALYSIS}Hm{FINAL_HEADER}Yes", ("Hm", "Yes", [])),
        ("qwen3.5", f"</think>{_QWEN}</parameter>\nDone.", ("", "\nDone.", [PARIS])),
        # One is written twice.
        ("qwen3.5", f"</think>{_QWEN}</parameter>\n</parameter>\n</function>", ("", "", [PARIS])),
        # None is missing: the value quotes them.
        (
            "qwen3.5",
            f"</think>{_QWEN_CALL.replace('Paris', _XML)}",
            ("", "", [("get_weather", {"city": _XML})]),
        ),
        (
            "glm-5",
            f"</think>{_GLM} ends at </arg_value>.</arg_value></tool_call>",
            ("", "", [("get_weather", {"city": "Paris ends at </arg_value>."})]),
        ),
        (
            "qwen3.5",
            f"</think>{_QWEN_CALL.replace('Paris', _QUOTED_TAGS)}",
            ("", "", [("get_weather", {"city": _QUOTED_TAGS})]),
        ),
    ],
)  # fmt: skip
def test_what_models_write_without_a_grammar(name, text, expected):
    assert parse_answer(name, text) == expected


def test_nothing_is_supplied_under_a_grammar_or_after_a_cut():
    value = "a\n<parameter=days>\n[1]"
    answer = f"</think>{_QWEN_CALL.replace('Paris', value)}"
    assert parse_answer("qwen3.5", answer, STRICT)[2] == [("get_weather", {"city": value})]
    assert parse_answer("qwen3.5", f"</think>{_QWEN_CALL[12:]}", STRICT)[2] == []
    syntax = syntax_of("qwen3.5", AUTO)
    assert parse_chunks(syntax, [_QWEN_CALL], was_cut=True) == (_QWEN_CALL, "", [], False)
    for ending in ("</parameter>\n", "</function>"):
        assert not parse_chunks(syntax, [f"</think>{_QWEN}{ending}"], was_cut=True)[3]


@pytest.mark.parametrize("piece", ['<tool_call>{\\"', "<function=", f"{_GET}.", "<tool_call>{"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_the_parser_reads_each_character_a_few_times_at_most(monkeypatch, name, piece):
    taken = []
    take = Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda *args: taken.append(take(*args)) or taken[-1])
    for start in ("<think>", "<think></think>"):
        parse_chunks(syntax_of(name, AUTO), [start + piece * 300])
    assert sum(map(len, taken)) < 10 * len(piece) * 300


@every_family
def test_a_stop_string_applies_only_after_the_reasoning(name):
    family_model = build_model(name)
    syntax = syntax_of(name, Conversation(HELLO))
    before = FAMILIES[name].reasoning + (FINAL_HEADER if name == "gpt-oss" else "")
    detokenizer = IncrementalDetokenizer(
        family_model.tokenizer,
        stop=("Hm", "\n\n", "<"),
        starts_text=True,
        shown_special_ids=family_model.template.marker_ids(syntax),
        syntax=syntax,
    )
    text = ""
    for token in family_model.ids(f"{before}Yes. Hm, no."):
        if not detokenizer.stopped:
            text += detokenizer.add(token, may_stop=True)
    assert (text, detokenizer.matched_stop) == (f"{before}Yes. ", "Hm")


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
    assert parse_answer("qwen3.5", answer, chat)[2] == [("f", {"x": value})]


def test_a_forced_tagged_argument_may_quote_its_closing_tag():
    tools = (Tool("f", "", {"properties": {"x": {"type": "array"}}, "required": ["x"]}),)
    answer = '</think><tool_call>\n<function=f>\n<parameter=x>\n["</parameter>"]\n</parameter>\n'
    answer += "</function>\n</tool_call>"
    chat = Conversation(HELLO, tools, forced_tools=tools)
    assert allows("qwen3.5", chat, answer)
    assert parse_answer("qwen3.5", answer, chat)[2] == [("f", {"x": ["</parameter>"]})]
    tools = (Tool("f", "", {"minProperties": 1}),)
    with pytest.raises(RequestError, match=r"tools: f: .* cannot enforce minProperties"):
        start_constraint("qwen3.5", Conversation(HELLO, tools, forced_tools=tools))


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
        answer = "</think>" + build_model("glm-5").template.tool_format.write([("f", arguments)])
        assert allows("glm-5", Conversation(HELLO, tools, forced_tools=tools), answer) == valid


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_a_pattern_that_cannot_be_enforced_is_ignored_unless_its_tool_is_strict(name):
    price = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!\.$)[0-9.]+$"}]}
    properties = {"pattern": price, "code": {"type": "integer"}}
    tool = Tool("f", "", {"type": "object", "properties": properties})
    chat = Conversation(HELLO, (tool,), forced_tools=(tool,))
    write = build_model(name).template.tool_format.write
    assert allows(name, chat, FAMILIES[name].reasoning + write([("f", {"pattern": 1, "code": 2})]))
    assert not allows(name, chat, FAMILIES[name].reasoning + write([("f", {"pattern": []})]))
    with pytest.raises(GrammarError, match="look-around"):
        start_constraint(name, Conversation(HELLO, (replace(tool, strict=True),)))


def test_space_between_json_tokens_is_bounded():
    assert allows(
        "smollm2", Conversation(HELLO), '{\n  "text": "a",\n  "sure": true\n}', JSON_OUTPUT
    )
    assert not allows(
        "smollm2", Conversation(HELLO), '{\n\n\n"text": "a", "sure": true}', JSON_OUTPUT
    )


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
    template = build_model(name).template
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


def test_an_open_turn_continues_where_it_stopped():
    for so_far, expected in [("<think>So", ("far", "Yes")), ("So", ("", " far</think>Yes"))]:
        chat = Conversation([*HELLO, {"role": "assistant", "content": so_far}], ending="open turn")
        assert build_model("qwen3").template.render(chat).endswith(so_far)
        assert parse_answer("qwen3", " far</think>Yes", chat)[:2] == expected


def test_template_kwargs_reach_the_template_but_cannot_replace_it():
    template = build_model("qwen3").template
    prompt = template.render(Conversation(HELLO, template_kwargs={"mood": "calm"}))
    assert prompt.endswith("(assistant calm)")
    for key in ("chat_template", "tokenize", "messages", "conversations", "self"):
        with pytest.raises(RequestError, match=f"chat_template_kwargs: {key} cannot"):
            template.render(Conversation(HELLO, template_kwargs={key: "{{ 1 }}"}))

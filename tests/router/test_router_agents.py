"""Tools, reasoning and structured output, through the openai package to a scripted worker."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pydantic
import pytest

from kvspan.core.errors import RequestError
from kvspan.core.grammar import GrammarCompiler
from kvspan.router.intake import grammar_check
from support import chat_families, scripted
from support.grammars import allows_tokens
from support.scripted import EOS, MODEL, VOCAB_SIZE, deploy, ids, smollm2

HELLO = [{"role": "user", "content": "Hello"}]
CALL = '<tool_call>\n{"name": "Weather", "arguments": {"city": "%s"}}\n</tool_call>'

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Weather(pydantic.BaseModel):
    """The forecast"""

    city: str


STRICT = openai.pydantic_function_tool(Weather)
OLD_TAG = {
    "structures": [{"begin": "<n>", "schema": {"type": "integer"}, "end": "</n>"}],
    "triggers": ["<n"],
}
LOOSE = {"type": "function", "function": {**STRICT["function"], "strict": False}}


@pytest.fixture(scope="module")
def deployment():
    with deploy() as deployment:
        yield deployment


@pytest.fixture
def served(deployment):
    deployment.decode.reset()
    deployment.decode.script = [EOS]
    return deployment


@pytest.fixture(scope="module")
def allows():
    compiler = GrammarCompiler(smollm2(), VOCAB_SIZE)

    def allows(submit, text):
        constraint = compiler.start(submit.sampling.grammar, submit.sampling.stop_token_ids)
        return allows_tokens(constraint, [*ids(text), EOS])

    return allows


def post(served, **body):
    return served.call("/v1/chat/completions", {"messages": HELLO} | body)


def schema_format(schema, **extra):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema} | extra}


def test_an_agents_loop_whole_and_streamed(served):
    served.decode.script = [*ids(f"Wait.\n{CALL % 'Oslo'}\n{CALL % 'Rome'}"), EOS]
    completions = served.openai.chat.completions
    options = dict(model=MODEL, tools=[STRICT], n=2)
    whole = completions.parse(messages=HELLO, **options)
    with completions.stream(messages=HELLO, **options) as stream:
        streamed = stream.get_final_completion()
    choices = [*whole.choices, *streamed.choices]
    for choice in choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
        cities = [call.function.parsed_arguments.city for call in choice.message.tool_calls]
        assert cities == ["Oslo", "Rome"]
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 8

    served.decode.reset()
    served.decode.script = [*ids("Cold."), EOS]
    for turn in (choices[0].message, choices[-1].message):
        results = [{"role": "tool", "tool_call_id": c.id, "content": "-3"} for c in turn.tool_calls]
        messages = [*HELLO, turn, *results]
        (last,) = completions.create(model=MODEL, messages=messages, tools=[STRICT]).choices
        assert (last.finish_reason, last.message.tool_calls) == ("stop", None)
        prompt = served.call("/detokenize", {"tokens": served.decode.submitted().prompt.tokens})[1]
        assert f"Wait.\n{CALL % 'Oslo'}\n{CALL % 'Rome'}<|im_end|>" in prompt["prompt"]


def test_a_call_that_is_cut_short_is_not_finished_as_one(served):
    served.decode.script = [*ids(CALL % "Oslo"), EOS]
    for cut, reason in [({"max_tokens": 22}, "length"), ({"stop": "lo"}, "stop")]:
        (choice,) = post(served, tools=[LOOSE], **cut)[1]["choices"]
        assert choice["finish_reason"] == reason and choice["message"]["content"] is None
        assert choice["message"]["tool_calls"][0]["function"]["arguments"].startswith('{"city"')


def test_tool_choice_decides_the_prompt_and_the_grammar(served, allows):
    served.decode.script = [*ids(CALL % "Oslo"), EOS]
    other = {"type": "function", "function": {"name": "other"}}
    reply = post(served, tools=[LOOSE], tool_choice="none")[1]
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": CALL % "Oslo"}
    post(served)
    post(served, tools=[LOOSE])
    post(served, tools=[LOOSE, other], tool_choice="required")
    post(served, tools=[LOOSE, other], tool_choice=other)
    none, plain, auto, required, named = (served.decode.submitted() for _ in range(5))
    assert none.prompt == plain.prompt != auto.prompt and auto.sampling.grammar is None
    assert allows(required, CALL % "Oslo") and not allows(required, "No")
    assert not allows(named, CALL % "Oslo")
    call = '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>'
    assert allows(named, call) and not allows(named, f"{call}\n{call}")
    assert allows(required, f"{call}\n{call}")


@pytest.mark.parametrize(
    ("key", "value", "good", "bad"),
    [
        ("response_format", {"type": "json_object"}, '{"a": [1]}', "[1]"),
        ("response_format", schema_format(Weather.model_json_schema()), '{"city": "é"}', "{}"),
        ("response_format", schema_format({"uniqueItems": True}, strict=False), "[1]", "[1"),
        ("structured_outputs", {"json": '{"maximum": 3, "type": "integer"}'}, "3", "4"),
        ("response_format", {"type": "structural_tag"} | OLD_TAG, "So <n>1</n>.", "So <n>x</n>."),
        ("structured_outputs", {"structural_tag": json.dumps(OLD_TAG)}, "<n>1</n>", "<n>1"),
        ("structured_outputs", {"regex": r"\d+/\d"}, "12/3", "12/"),
        ("structured_outputs", {"choice": ["a", 'a"b', "🦜"]}, 'a"b', "b"),
        ("structured_outputs", {"grammar": 'root ::= "a" [0-9]+'}, "a12", "a"),
        ("structured_outputs", {"grammar": 'start: "(" start? ")"'}, "(())", "(()"),
    ],
)
def test_a_format_becomes_the_workers_grammar(served, allows, key, value, good, bad):
    assert post(served, **{key: value})[0] == 200
    assert served.call("/v1/completions", {"prompt": "Hi", key: value})[0] == 200
    for submit in (served.decode.submitted(), served.decode.submitted()):
        assert allows(submit, good) and not allows(submit, bad)


def test_reasoning_is_a_field_of_its_own(monkeypatch):
    model = chat_families.build_model("mistral")
    (model.folder / "config.json").write_text("{}")
    monkeypatch.setattr(scripted, "smollm2", lambda: model.folder)
    with deploy() as served:
        served.decode.script = model.ids(f"[THINK] Hm, so. [/THINK]Yes{chat_families.END}")
        message = post(served)[1]["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm, so.", "Yes")
        stream = served.openai.chat.completions.create(model=MODEL, messages=HELLO, stream=True)
        deltas = [chunk.choices[0].delta for chunk in stream]
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "Hm, so."
        assert "".join(delta.content or "" for delta in deltas) == "Yes"
        assert post(served, messages=[*HELLO, message, *HELLO])[0] == 200


def function(**fields):
    return [{"type": "function", "function": {"name": "f"} | fields}]


JSON = {"response_format": {"type": "json_object"}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = [
    ("messages[0].content[0]", "no images", {"messages": IMAGE}),
    ("tools", "at most 512", {"tools": function() * 513}),
    ("tools[0].type", "only function", {"tools": [{"type": "web_search"}]}),
    ("tools[0].function.name", "letters", {"tools": function(name='a"b')}),
    ("tools[1].function.name", "two tools", {"tools": function() * 2}),
    ("tools[0].function.parameters.type", "object", {"tools": function(parameters={"type": 1})}),
    ("tools", "Unimplemented", {"tools": function(parameters={"not": {}}, strict=True)}),
    ("tool_choice", "needs tools", {"tool_choice": "required"}),
    ("tool_choice", "must be none", {"tools": function(), "tool_choice": "any"}),
    ("tool_choice.function.name", "not among", {"tools": [LOOSE], "tool_choice": function()[0]}),
    ("response_format.type", "xml", {"response_format": {"type": "xml"}}),
    ("response_format.json_schema", "required", {"response_format": {"type": "json_schema"}}),
    ("min_tokens", "constrained", JSON | {"min_tokens": 1}),
    ("ignore_eos", "constrained", JSON | {"ignore_eos": True}),
    ("structured_outputs.regex", "combined", JSON | {"structured_outputs": {"regex": "a"}}),
    ("structured_outputs.regex", "cannot be enforced", {"structured_outputs": {"regex": "("}}),
    ("structured_outputs.choice", "not empty", {"structured_outputs": {"choice": []}}),
    ("structured_outputs.grammar", "cannot be", {"structured_outputs": {"grammar": "root ::= x"}}),
    ("chat_template_kwargs", "cannot be set", {"chat_template_kwargs": {"chat_template": "x"}}),
    *(
        ("response_format", cause, {"response_format": schema_format(schema)})
        for cause, schema in [
            ("text", {"type": "text"}),
            ("uniqueItems", {"type": "array", "uniqueItems": True}),
            ("Unsatisfiable", {"type": "integer", "minimum": 2, "maximum": 1}),
            ("no further token", {"$ref": "#"}),
            ("does not fetch", {"$ref": "other.json"}),
            ("cannot be", {"maximum": float("nan")}),
            ("at most 1048576 characters", {"enum": [*range(200_000)]}),
        ]
    ),
]  # fmt: skip


def test_bad_tools_and_schemas_name_their_cause_and_reach_no_worker(served):
    for field, cause, body in REFUSED:
        status, reply = post(served, **body)
        assert (status, reply["error"]["param"]) == (400, field), reply
        assert cause in reply["error"]["message"]
    assert served.decode.submits.empty()


def checker_processes():
    children = psutil.Process().children()
    alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "kvspan.router.intake.grammar_check" in child.cmdline()]


def test_a_schema_that_crashes_its_compiler_harms_nobody_else(served):
    links = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}, {}]} for n in range(5000)}
    chain = {"$defs": links | {"d5000": {}}, "$ref": "#/$defs/d0"}
    status, reply = post(served, response_format=schema_format(chain))
    assert status == 400 and "nest too deeply" in reply["error"]["message"]
    assert post(served, response_format=schema_format({"const": "after"}))[0] == 200


def test_a_grammar_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(grammar_check, "MAX_CPU_SECONDS", 0.01)
    model = chat_families.build_model("mistral")
    checker = grammar_check.GrammarChecker(model.tokenizer.as_json, model.vocab_size)
    with pytest.raises(RequestError, match=r"grammar: .* takes too long"):
        asyncio.run(checker.to_lark("grammar", "root ::= " + '"a" | ' * 100_000 + '"b"'))


def test_a_grammar_that_many_send_at_once_is_compiled_once():
    queries = []

    def query_process(query):
        time.sleep(0.01)
        queries.append(query)
        return "lark", None

    checker = grammar_check.GrammarChecker(tokenizer_json=str, vocab_size=0)
    checker._query_process = query_process

    async def convert_at_once():
        return await asyncio.gather(*(checker.to_lark("grammar", "same") for _ in range(8)))

    assert asyncio.run(convert_at_once()) == ["lark"] * 8 and len(queries) == 1


def test_other_requests_continue_while_a_schema_compiles(served):
    known = schema_format({"const": "known"})
    post(served, response_format=known)
    with ThreadPoolExecutor() as pool:
        stopped = checker_processes()
        for checker in stopped:
            checker.suspend()
        try:
            slow = pool.submit(post, served, response_format=schema_format({"const": "new"}))
            time.sleep(0.1)
            assert post(served)[0] == post(served, response_format=known)[0] == 200
            assert not slow.done()
        finally:
            for checker in stopped:
                checker.resume()
        assert slow.result()[0] == 200

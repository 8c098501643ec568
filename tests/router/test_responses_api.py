"""/v1/responses, through the openai package to a scripted worker."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from kvspan.core.messages import Failure, Token, Update
from support import agent_fixture
from support.agent_fixture import (
    ANSWER,
    CALL,
    CHAT_TOOL,
    REASONING,
    SCHEMA,
    answer_with,
    chat_call,
    chat_prompt,
    read_events,
    submitted_prompt,
)
from support.scripted import EOS, MAX_MODEL_LEN, MODEL, ids

deployment = agent_fixture.deployment
served = agent_fixture.served

PATH = "/v1/responses"
TOOL = {"type": "function", **CHAT_TOOL["function"]}
ASK = {"role": "user", "content": "How warm is it?"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def without_ids(value):
    if isinstance(value, list):
        return [without_ids(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = ("id", "call_id", "created_at")
    return {key: without_ids(item) for key, item in value.items() if key not in varying}


def test_a_tool_loop_makes_the_prompt_that_a_chat_would(served):
    served.decode.cached_tokens = 3
    given = dict(model=MODEL, instructions="Be brief.", tools=[TOOL])
    with served.openai.responses.stream(input=[ASK], **given) as stream:
        first = stream.get_final_response()
    reasoning, message, *calls = first.output
    assert (reasoning.content[0].text, message.content[0].text) == (REASONING, "Wait 🦜.")
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Rome"]
    usage = first.usage
    assert usage.input_tokens == len(served.decode.submitted().prompt.tokens)
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens) == (
        3,
        len(ids(ANSWER)) + 1,
    )
    assert usage.output_tokens_details.reasoning_tokens == len(ids(f"<think>{REASONING}"))

    answer_with(served, "Cold.")
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "-3"} for c in calls
    ]
    second = served.openai.responses.create(input=[ASK, *first.output, *results], **given)
    assert (second.output_text, second.status) == ("Cold.", "completed")
    answer = {"role": "assistant", "content": "Wait 🦜.", "reasoning": REASONING}
    messages = [
        {"role": "system", "content": "Be brief."},
        ASK,
        answer | {"tool_calls": [chat_call(call.call_id, call.arguments) for call in calls]},
        *({"role": "tool", "tool_call_id": call.call_id, "content": "-3"} for call in calls),
    ]
    assert submitted_prompt(served) == chat_prompt(served, messages, tools=[CHAT_TOOL])


@pytest.mark.parametrize("at_once", [False, True])
def test_the_stream_and_the_whole_reply_agree_wherever_the_answer_is_cut(served, at_once):
    tokens = [*ids(f"{ANSWER}\nDone."), EOS]
    for limit in [*range(1, len(tokens), 3), len(tokens)]:
        served.decode.reset()
        served.decode.script = tokens
        body = {"input": "Hi", "tools": [TOOL], "max_output_tokens": limit, "stop": "Waiter"}
        whole = served.call(PATH, body)[1]
        Response.model_validate(whole)
        assert whole["status"] == ("completed" if limit == len(tokens) else "incomplete")
        served.decode.submitted()

        if at_once:
            served.decode.script = []
        connection = served.send(PATH, body | {"stream": True})
        if at_once:
            request = served.decode.submitted().id
            finish = "stop" if limit == len(tokens) else "length"
            sent = [Token(request, token) for token in tokens[: limit - 1]]
            last = Token(request, tokens[limit - 1], finish=finish)
            served.tell(served.decode, Update([*sent, last]))
        events = read_events(connection)
        assert [EVENT.validate_python(e).sequence_number for e in events] == [*range(len(events))]
        assert without_ids(events[-1]["response"]) == without_ids(whole)
        ended = [event["item"] for event in events if event["type"].endswith("item.done")]
        assert ended == events[-1]["response"]["output"]
        for item in ended:
            own = [event for event in events if event.get("item_id") == item["id"]]
            text = item["arguments"] if "arguments" in item else item["content"][0]["text"]
            assert "".join(event.get("delta", "") for event in own) == text
    kinds = ["reasoning", "message", "function_call", "function_call", "message"]
    assert [item["type"] for item in whole["output"]] == kinds


def test_a_call_that_is_cut_short_says_so_and_can_be_sent_back(served):
    answer_with(served, CALL % "Oslo")
    given = dict(model=MODEL, tools=[TOOL])
    first = served.openai.responses.create(input=[ASK], max_output_tokens=22, **given)
    (call,) = first.output
    assert (first.incomplete_details.reason, call.status) == ("max_output_tokens", "incomplete")
    served.decode.submitted()
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "bad arguments"}
    served.openai.responses.create(input=[ASK, call, result], **given)
    assert json.dumps({"invalid_json": call.arguments}) in submitted_prompt(served)


def test_options_reach_the_worker(served):
    class City(pydantic.BaseModel):
        name: str

    answer_with(served, '{"name": "Oslo"}')
    reply = served.openai.responses.parse(
        model=MODEL,
        input="Hi",
        text_format=City,
        reasoning={"effort": "none", "summary": "auto"},
        temperature=0.5,
        max_output_tokens=10**6,
        include=["reasoning.encrypted_content"],
        prompt_cache_retention="24h",
        metadata={"session": "1"},
        extra_body={"top_k": 7, "client_metadata": {"turn": "1"}},
    )
    assert (reply.output_parsed, reply.metadata) == (City(name="Oslo"), {"session": "1"})
    submit = served.decode.submitted()
    assert (submit.sampling.temperature, submit.sampling.top_k) == (0.5, 7)
    assert submit.sampling.max_tokens == MAX_MODEL_LEN - len(submit.prompt.tokens)
    assert '"name"' in submit.sampling.grammar
    prompt = served.call("/detokenize", {"tokens": submit.prompt.tokens})[1]["prompt"]
    assert prompt.endswith("<think></think>")


def test_a_namespace_is_part_of_the_name_that_the_model_sees(served):
    answer_with(served, (CALL % "Oslo").replace("weather", "maps.weather"))
    namespace = {"type": "namespace", "name": "maps", "description": "Places", "tools": [TOOL]}
    (call,) = served.call(PATH, {"input": "Hi", "tools": [namespace]})[1]["output"]
    assert (call["namespace"], call["name"]) == ("maps", "weather")
    assert "Places" in submitted_prompt(served)
    served.call(PATH, {"input": [ASK, call], "tools": [namespace]})
    assert '{"name": "maps.weather", "arguments": {"city": "Oslo"}}' in submitted_prompt(served)


IMAGE = [{"type": "input_image", "image_url": "data:,"}]
REFUSED = [
    ("input", "required", {"input": None}),
    ("input", "empty", {"input": []}),
    ("input", "maximum context length is 2048", {"input": " a" * MAX_MODEL_LEN}),
    ("input[0].type", "stores nothing", {"input": [{"id": "msg_1"}]}),
    ("input[0].type", "web_search_call", {"input": [{"type": "web_search_call"}]}),
    ("input[0].call_id", "required", {"input": [{"type": "function_call_output"}]}),
    ("input[0].content[0]", "no images", {"input": [{"role": "user", "content": IMAGE}]}),
    (
        "input[0].output[0]",
        "no images",
        {"input": [{"type": "function_call_output", "call_id": "1", "output": IMAGE}]},
    ),
    ("previous_response_id", "stores no responses", {"previous_response_id": "resp_1"}),
    ("background", "not supported", {"background": True}),
    ("truncation", "not supported", {"truncation": "auto"}),
    ("n", "not supported", {"n": 2}),
    ("include", "logprobs", {"include": ["message.output_text.logprobs"]}),
    ("max_output_tokens", "from 1", {"max_output_tokens": 0}),
    ("tools[0].type", "web_search", {"tools": [{"type": "web_search"}]}),
    (
        "tools[0].parameters.type",
        "object",
        {"tools": [TOOL | {"parameters": SCHEMA["properties"]["city"]}]},
    ),
    (
        "tool_choice.name",
        "not among",
        {"tools": [TOOL], "tool_choice": {"type": "function", "name": "f"}},
    ),
    ("text.verbosity", "'low'", {"text": {"verbosity": "low"}}),
    ("text.format.schema", "required", {"text": {"format": {"type": "json_schema"}}}),
    ("reasoning.budget", "not supported", {"reasoning": {"budget": 5}}),
]


def test_refusals_name_their_field_and_reach_no_worker(served):
    for field, cause, wrong in REFUSED:
        body = {key: value for key, value in ({"input": "Hi"} | wrong).items() if value is not None}
        status, reply = served.call(PATH, body | {"stream": True})
        assert (status, reply["error"]["param"]) == (400, field), reply
        assert reply["error"]["message"].startswith(field) and cause in reply["error"]["message"]
    assert served.decode.submits.empty()


def test_a_failure_is_never_a_short_answer(served):
    served.decode.script = ids("one")

    def fail():
        served.tell(served.decode, Update(failures=[Failure(served.decode.submitted().id, "oops")]))

    stream = served.openai.responses.create(model=MODEL, input="Hi", stream=True)
    fail()
    with pytest.raises(openai.APIError, match="oops"):
        list(stream)
    connection = served.send(PATH, {"input": "Hi", "stream": True})
    fail()
    last = read_events(connection)[-1]
    assert last["type"] == "response.failed" and "oops" in last["response"]["error"]["message"]
    served.decode.reset()

"""/v1/messages, through the anthropic package to a scripted worker."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from kvspan.core.messages import Failure, Update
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
from support.scripted import MAX_MODEL_LEN, MODEL, WAIT, deploy, ids

deployment = agent_fixture.deployment
served = agent_fixture.served

PATH = "/v1/messages"
TOOL = {"name": "weather", "description": "The forecast", "input_schema": SCHEMA}
ASK = {"role": "user", "content": "How warm is it?"}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def connect(served, api_key="unused"):
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{served.http_port}",
        api_key=api_key,
        max_retries=0,
        timeout=WAIT,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


@pytest.fixture
def api(served):
    with connect(served) as client:
        yield client.messages


def create(api, messages=(ASK,), max_tokens=200, **options):
    return api.create(model=MODEL, messages=messages, max_tokens=max_tokens, **options)


def comparable(message):
    varying = {"id", "signature", "parsed_output"}
    blocks = [block.model_dump(exclude=varying, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage


def test_a_tool_loop_makes_the_prompt_that_a_chat_would(served, api):
    served.decode.cached_tokens = 3
    label = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}
    system = [label, {"type": "text", "text": "Be brief."} | CACHED]
    given = dict(model=MODEL, system=system, tools=[TOOL | CACHED])
    with api.stream(messages=[ASK], max_tokens=200, **given) as stream:
        first = stream.get_final_message()
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == (REASONING, "Wait 🦜.", "tool_use")
    assert thinking.signature and [call.input["city"] for call in calls] == ["Oslo", "Rome"]
    num_tokens = len(served.decode.submitted().prompt.tokens)
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (num_tokens - 3, 3)
    assert first.usage.output_tokens == len(ids(ANSWER)) + 1
    assert api.count_tokens(messages=[ASK], **given).input_tokens == num_tokens

    answer_with(served, "Cold.")
    results = [
        {
            "type": "tool_result",
            "tool_use_id": calls[0].id,
            "content": [{"type": "text", "text": "-3"}],
        },
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "down", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    history = [
        ASK,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = api.create(messages=history, max_tokens=200, metadata={"user_id": "1"}, **given)
    assert (second.content[0].text, second.stop_reason) == ("Cold.", "end_turn")
    answer = {"role": "assistant", "content": "Wait 🦜.", "reasoning": REASONING}
    messages = [
        {"role": "system", "content": "Be brief."},
        ASK,
        answer | {"tool_calls": [chat_call(call.id, call.input) for call in calls]},
        {"role": "tool", "tool_call_id": calls[0].id, "content": "-3"},
        {"role": "tool", "tool_call_id": calls[1].id, "content": "Error: down"},
        {"role": "user", "content": "Go on."},
    ]
    assert submitted_prompt(served) == chat_prompt(served, messages, tools=[CHAT_TOOL])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "tool_use"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"stop_sequences": ["🦜"]}, "stop_sequence"),
    ],
)
def test_the_stream_and_the_whole_reply_agree(served, api, options, reason):
    body = dict(model=MODEL, messages=[ASK], tools=[TOOL], max_tokens=200) | options
    whole = Message.model_validate(served.call(PATH, body)[1])
    assert whole.stop_reason == reason
    assert whole.stop_sequence == ("🦜" if reason == "stop_sequence" else None)
    with api.stream(**body) as stream:
        assert comparable(stream.get_final_message()) == comparable(whole)
    events = read_events(served.send(PATH, body | {"stream": True}))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    edges = [event["index"] for event in events if event["type"].endswith(("k_start", "k_stop"))]
    assert edges == sorted([*range(len(whole.content))] * 2)


def test_a_call_that_is_cut_short_is_not_completed(served, api):
    answer_with(served, CALL % "Oslo")
    reply = create(api, tools=[TOOL], max_tokens=22)
    assert reply.stop_reason == "max_tokens"
    assert reply.content[0].input["invalid_json"].startswith('{"city"')


def test_an_answer_that_fills_the_context_says_so(served, api):
    served.decode.script = ids(" a") * 100
    reply = create(api, [{"role": "user", "content": " a" * (MAX_MODEL_LEN - 50)}])
    assert reply.stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2047"):
        create(api, [{"role": "user", "content": " a" * MAX_MODEL_LEN}])


def test_a_last_message_of_the_assistant_is_continued(served, api):
    answer_with(served, " cold.")
    assert create(api, [ASK, {"role": "assistant", "content": "It is"}]).content[0].text == " cold."
    assert submitted_prompt(served).endswith("assistant\nIt is")


def test_options_reach_the_worker(served, api):
    create(api, thinking={"type": "disabled"})
    assert submitted_prompt(served).endswith("<think></think>")
    thinking = {"type": "enabled", "budget_tokens": 1024}
    create(api, thinking=thinking, extra_body={"temperature": 0.5, "min_tokens": 2})
    sampling = served.decode.submitted().sampling
    assert (sampling.temperature, sampling.min_tokens, sampling.grammar) == (0.5, 2, None)
    create(api, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert "city" in served.decode.submitted().sampling.grammar
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        create(api, tools=[TOOL], tool_choice=choice)
        assert "weather" in served.decode.submitted().sampling.grammar
    create(api, tools=[TOOL], tool_choice={"type": "none"})
    assert "weather" not in submitted_prompt(served)
    one_call = {"type": "auto", "disable_parallel_tool_use": True}
    blocks = create(api, tools=[TOOL], tool_choice=one_call).content
    assert [block.type for block in blocks] == ["thinking", "text", "tool_use"]


def user(*blocks):
    return {"messages": [{"role": "user", "content": blocks}]}


def test_a_tool_that_a_search_found_is_named(served):
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    body = user({"type": "tool_result", "tool_use_id": "1", "content": found})
    served.call(PATH, body | {"tools": [TOOL | {"defer_loading": True}]})
    prompt = submitted_prompt(served)
    assert "The forecast" in prompt and "The tool weather is available." in prompt


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
REFUSED = [
    ("messages: must not be empty", {"messages": []}),
    ("messages[0].role: 'tool' is not", {"messages": [{"role": "tool", "content": ""}]}),
    ("messages[0].content[0]: this model takes no images", user(IMAGE)),
    (
        "messages[0].content[0].content[0]: this model takes no images",
        user({"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}),
    ),
    ("messages[0].content[0].tool_use_id: is required", user({"type": "tool_result"})),
    ("tools[0].type: 'web_search_20250305'", {"tools": [{"type": "web_search_20250305"}]}),
    ("tools[0].input_schema.type", {"tools": [TOOL | {"input_schema": {"type": "array"}}]}),
    ("tool_choice: needs tools", {"tool_choice": {"type": "any"}}),
    ("mcp_servers: is not supported", {"mcp_servers": [{}]}),
    ("context_management: is not supported", {"context_management": {"edits": [{}]}}),
]


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
def test_refusals_are_in_anthropics_format(served, path):
    for start, wrong in REFUSED:
        status, reply = served.call(path, {"messages": [ASK]} | wrong)
        assert (status, reply["type"]) == (400, "error")
        assert reply["error"]["type"] == "invalid_request_error"
        assert reply["error"]["message"].startswith(start)
    for status, reply in (
        served.call(path, {"model": "other"}),
        served.call(f"{path}/batches", {}),
    ):
        assert (status, reply["error"]["type"]) == (404, "not_found_error")
    assert served.decode.submits.empty()


def test_a_failure_or_an_abort_is_never_a_short_answer(served, api):
    served.decode.script = ids("one")
    stream = create(api, stream=True)
    request_id = next(stream).message.id
    served.loop.call_soon_threadsafe(served.dispatcher.abort, request_id)
    with pytest.raises(anthropic.APIStatusError, match="aborted"):
        list(stream)
    assert served.decode.submitted().id == served.decode.aborted()

    stream = create(api, stream=True)
    served.tell(served.decode, Update(failures=[Failure(served.decode.submitted().id, "oops")]))
    with pytest.raises(anthropic.APIStatusError, match="oops"):
        list(stream)
    served.decode.reset()


def test_the_key_may_come_in_anthropics_header():
    with deploy(api_key="secret") as served:
        answer_with(served, "Cold.")
        with connect(served, "secret") as client:
            assert create(client.messages).content[0].text == "Cold."
        with (
            connect(served, "wrong") as client,
            pytest.raises(anthropic.AuthenticationError) as caught,
        ):
            create(client.messages)
        assert json.loads(caught.value.response.text)["error"]["type"] == "authentication_error"

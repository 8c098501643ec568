"""Requests as tools really send them give the same prompt as clean ones."""

import json

import jsonschema
import openai
import pytest

from kvspan.router.http.json_input import JsonParser
from support import openai_fixture
from support.agent_fixture import CHAT_TOOL, chat_call, submitted_prompt
from support.openai_fixture import HELLO, chat, complete
from support.scripted import MAX_MODEL_LEN

deployment = openai_fixture.deployment
served = openai_fixture.served


def prompt_of(served, messages, **body):
    status, reply = served.call("/v1/chat/completions", {"messages": messages} | body)
    assert status == 200, reply
    return submitted_prompt(served)


def tool_turns(arguments="{}", result="ok", **labels):
    call = {"role": "assistant", "tool_calls": [chat_call("1", arguments) | labels]}
    return [
        *HELLO,
        call | labels,
        {"role": "tool", "tool_call_id": "1", "content": result} | labels,
    ]


def test_labels_are_passed_over_known_or_not(served):
    labels = {
        "provider_specific_fields": {"reasoning": "A list."},
        "cache_control": {"type": "ephemeral"},
        "x_sent_at": 17.5,
    }
    request_labels = {
        "metadata": {"session": "1"},
        "store": True,
        "user": 5,
        "service_tier": "flex",
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
        "stream_options": {"include_obfuscation": True},
        "litellm_session_id": "1",
        "request_id": "1",
        "speed": "fast",
    }
    part = {"type": "text", "text": "ok"} | labels
    labelled = prompt_of(
        served, tool_turns(result=[part], **labels), tools=[CHAT_TOOL | labels], **request_labels
    )
    assert labelled == prompt_of(served, tool_turns(), tools=[CHAT_TOOL])


ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HELLO},
}
OTHER_SERVERS_OPTIONS = {
    "input_ids": [5],
    "session_params": {"id": "1"},
    "custom_params": {"thinking_budget": 5},
    "extra_key": "tenant",
    "separate_reasoning": False,
    "max_dynamic_patch": 4,
    "watermarking": True,
    "media_io_kwargs": {"image": {}},
    "ec_transfer_params": {},
    "resumption": {"type": "enabled"},
    "preserve_thinking": True,
    "options": {"temperature": 0},
    "format": "json",
    "typ_p": 0.5,
    "do_sample": False,
    "no_repeat_ngram_size": 3,
    "maxOutputTokens": 5,
    "stopSequences": ["a"],
    "bestOf": 2,
}


def test_other_servers_options_are_not_taken_for_labels(served):
    for path, body in ROUTES.items():
        for key, value in OTHER_SERVERS_OPTIONS.items():
            status, reply = served.call(path, body | {key: value})
            assert status == 400 and reply["error"]["message"].startswith(f"{key}: "), (path, key)
        neutral = {"bestOf": 1, "options": {}, "repeat_penalty": 1.0, "separate_reasoning": True}
        assert served.call(path, body | neutral)[0] == 200


def test_a_part_in_another_apis_form_is_refused_and_not_lost(served):
    chat_api, responses_api, messages_api = ROUTES
    schema = CHAT_TOOL["function"]["parameters"]
    turns = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [chat_call("1", "{}")]}]
    system = {"role": "system", "content": "Hi", "tools": [CHAT_TOOL]}
    mcp_tool = {"name": "f", "inputSchema": schema}
    any_object = {"type": "json_object", "schema": schema}
    for path, field, wrong in [
        (chat_api, "messages[0].tools", {"messages": [system]}),
        (chat_api, "tools[0].strict", {"tools": [CHAT_TOOL | {"strict": True}]}),
        (chat_api, "tools[0].function.inputSchema", {"tools": [{"function": mcp_tool}]}),
        (responses_api, "input[1].tool_calls", {"input": turns}),
        (responses_api, "tools[0].inputSchema", {"tools": [mcp_tool]}),
        (responses_api, "text.format.schema", {"text": {"format": any_object}}),
        (messages_api, "messages[1].tool_calls", {"messages": turns}),
        (messages_api, "tools[0].parameters", {"tools": [CHAT_TOOL["function"]]}),
        (messages_api, "output_format.schema", {"output_format": any_object}),
    ]:
        status, reply = served.call(path, ROUTES[path] | wrong)
        assert status == 400 and reply["error"]["message"].startswith(f"{field}: "), reply


CACHED_TEXT = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
TOOL_USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
CACHED_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": CACHED_TEXT}
CACHED_TOOL_LOOP = [
    *HELLO,
    {"role": "assistant", "content": [TOOL_USE]},
    {"role": "user", "content": [CACHED_RESULT]},
]


@pytest.mark.parametrize(
    ("path", "body", "is_kept"),
    [
        ("chat/completions", {"messages": HELLO, "prompt_cache_retention": "24h"}, True),
        ("chat/completions", {"messages": HELLO, "prompt_cache_retention": "in_memory"}, False),
        ("completions", {"prompt": "Hi", "prompt_cache_retention": "24h"}, True),
        ("responses", {"input": "Hi", "prompt_cache_retention": "24h"}, True),
        ("messages", {"messages": HELLO, "system": CACHED_TEXT}, True),
        ("messages", {"messages": [{"role": "user", "content": CACHED_TEXT}]}, True),
        ("messages", {"messages": CACHED_TOOL_LOOP}, True),
        ("messages", {"messages": HELLO}, False),
    ],
)
def test_a_hint_to_keep_the_prompt_reaches_the_worker(served, path, body, is_kept):
    status, reply = served.call(f"/v1/{path}", body | {"max_tokens": 1})
    assert status == 200, reply
    assert (served.decode.submitted().hints.retention_priority > 1) == is_kept


@pytest.mark.parametrize(
    "arguments", ['{"city": "Os', "1", "{'a': 1}", pytest.param("[" * 100, id="deep")]
)
def test_arguments_that_are_no_object_reach_the_model_whole(served, arguments):
    assert json.dumps({"invalid_json": arguments}) in prompt_of(served, tool_turns(arguments))


def test_half_an_emoji_becomes_a_replacement_character(served):
    def prompt_with(text):
        tool = {"function": {"name": "f", "parameters": {"description": text}}}
        turns = tool_turns(json.dumps({text: text}), text, **{text: 1})
        return prompt_of(served, turns, tools=[tool], **{text: 1})

    assert prompt_with("🦜\ud83d… \udc00") == prompt_with("🦜\ufffd… \ufffd")
    status, reply = served.call("/v1/completions", {"prompt": "\ud83d", "echo": True})
    assert status == 200 and reply["choices"][0]["text"].startswith("\ufffd")


@pytest.mark.parametrize("num_before", range(65530, 65537))
def test_half_an_emoji_is_found_at_the_edge_of_a_slice(num_before):
    text = "a" * num_before
    assert JsonParser().parse("body", f'"{text}\\uD83D"') == f"{text}\ufffd"


def test_max_tokens_is_a_cap(served):
    complete(served, [5] * 48, max_tokens=32000)
    list(served.client.generate([5] * 48, max_tokens=32000))
    for _ in range(2):
        assert served.decode.submitted().sampling.max_tokens == MAX_MODEL_LEN - 48


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": " a" * MAX_MODEL_LEN}],
        [{"role": "user", "content": "a" * 10**6}],
        HELLO * (MAX_MODEL_LEN + 1),
    ],
)
def test_a_full_context_has_the_code_and_the_words_that_clients_act_on(served, messages):
    wording = f"This model's maximum context length is {MAX_MODEL_LEN} tokens"
    with pytest.raises(openai.BadRequestError) as caught:
        chat(served, messages)
    assert (
        caught.value.code == "context_length_exceeded" and wording in caught.value.body["message"]
    )


def test_the_openapi_schema_describes_every_body(served):
    document = served.call("/openapi.json")[1]
    bodies = {
        "/v1/completions": {"prompt": [[1], "a"]},
        "/v1/chat/completions": {"messages": tool_turns(), "tools": [CHAT_TOOL]},
        "/v1/responses": {"input": [{"type": "message", **HELLO[0]}]},
        "/v1/messages": {"messages": HELLO, "system": "Be brief."},
        "/v1/messages/count_tokens": {"messages": HELLO},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [1]},
    }
    posts = {path: item["post"] for path, item in document["paths"].items() if "post" in item}
    assert posts.keys() == bodies.keys()
    for path, body in bodies.items():
        schema = posts[path]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        validator.validate(body)
        assert not validator.is_valid(dict.fromkeys(body, 5))

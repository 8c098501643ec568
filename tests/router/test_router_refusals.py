"""Bad requests and limits, over HTTP."""

import http.client
import socket

import openai
import pytest

from kvspan.router.http.json_input import MAX_DEPTH
from kvspan.router.intake.processor import MAX_REQUEST_BYTES
from support import openai_fixture
from support.openai_fixture import HELLO, TEXT, chat, complete
from support.scripted import MAX_MODEL_LEN, MODEL, VOCAB_SIZE, WAIT, deploy, read

deployment = openai_fixture.deployment
served = openai_fixture.served

NAN = float("nan")
INFINITY = float("inf")
WRONG_ANYWHERE = {
    "max_tokens": [0, -1, True, 1.5, "3", 10**30],
    "max_completion_tokens": [0],
    "min_tokens": [-1, MAX_MODEL_LEN],
    "temperature": [-1, NAN, INFINITY, 1e39, 1e-46, 10**400, True, "\ud800"],
    "top_p": [0, 1e-46, 2, NAN],
    "top_k": [-2, 2**31, 0.5, False],
    "seed": [2**64, -(2**63) - 1, True],
    "presence_penalty": [2.5, NAN],
    "frequency_penalty": [-INFINITY],
    "repetition_penalty": [0, 1e-46, 1e39],
    "n": [0, 10**9, True],
    "stop": [[""], [1], ["x"] * 65, "x" * 1025, 5],
    "stop_token_ids": [[-1], [VOCAB_SIZE], [True], 5, [2**70]],
    "ignore_eos": [1],
    "stream": ["yes"],
    "stream_options": [5],
    "model": [5],
    "tools": [5],
    "tool_choice": ["required"],
    "response_format": [5],
    "structured_outputs": [5],
    "echo": [1],
    "logit_bias": [
        {"x": 1}, {"-1": 1}, {str(VOCAB_SIZE): 1}, {"5": 101}, {"5": NAN}, {"5": 1, "05": 1},
        {"5": True}, [5], dict.fromkeys(map(str, range(1025)), 1),
    ],
    "min_p": [-0.1, 1.5, NAN],
    "cache_salt": [5, "s" * 1025],
    "best_of": [2, True],
    "suffix": ["end"],
    "temprature": [0],
    "topP": [0.5],
    "typical_p": [0.5],
    "guided_regex": ["a"],
    "max_new_tokens": [5],
    "web_search_options": [{}],
}  # fmt: skip
WRONG_PROMPTS = [
    None, "", [], [[]], ["a", ""], [-1], [VOCAB_SIZE], [2**70], [True], [1.0], [5, "a"], 5, {},
    [5] * MAX_MODEL_LEN, " a" * MAX_MODEL_LEN, "a" * 10**6, ["a"] * 1025,
]  # fmt: skip
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
WRONG_MESSAGES = [
    ("messages", []),
    ("messages", "Hi"),
    ("messages", [{"role": "user", "content": " a" * MAX_MODEL_LEN}]),
    ("messages[0]", ["Hi"]),
    ("messages[0].role", [{"content": "Hi"}]),
    ("messages[0].role", [{"role": "robot", "content": "Hi"}]),
    ("messages[0].tool_call_id", [{"role": "tool", "content": "Hi"}]),
    ("messages[0].content", [{"role": "user"}]),
    ("messages[0].content", [{"role": "user", "content": 5}]),
    ("messages[0].content[0]", [{"role": "user", "content": [IMAGE]}]),
    ("messages[0].images", [{"role": "user", "content": "Hi", "images": ["AAAA"]}]),
    ("messages[1].prefix", [*HELLO, {"role": "assistant", "content": "A", "prefix": True}]),
    ("messages[1].function_call", [*HELLO, {"role": "assistant", "function_call": {"name": "f"}}]),
    ("messages[1].tool_calls[0].id", [*HELLO, {"role": "assistant", "tool_calls": [{}]}]),
]


def test_bad_requests_name_their_field_and_reach_no_worker(served):
    completion_api = ("/v1/completions", {"prompt": "Hi"})
    chat_api = ("/v1/chat/completions", {"messages": HELLO})
    cases = [
        (api, field, {field: value})
        for api in (completion_api, chat_api)
        for field, values in WRONG_ANYWHERE.items()
        for value in values
    ]
    cases += [(completion_api, "prompt", {"prompt": prompt}) for prompt in WRONG_PROMPTS]
    cases += [(chat_api, field, {"messages": messages}) for field, messages in WRONG_MESSAGES]
    cases += [(completion_api, "logprobs", {"logprobs": count}) for count in (True, -1, 21)]
    cases += [
        (chat_api, "logprobs", {"logprobs": 1}),
        (chat_api, "top_logprobs", {"top_logprobs": 1}),
        (chat_api, "top_logprobs", {"logprobs": True, "top_logprobs": 21}),
        (chat_api, "max_completion_tokens", {"max_tokens": 1, "max_completion_tokens": 2}),
        (completion_api, "min_tokens", {"max_tokens": 1, "min_tokens": 2}),
        (completion_api, "stop_token_ids", {"stop_token_ids": [*range(257)]}),
        (completion_api, "stream_options.other", {"stream_options": {"other": True}}),
    ]
    for (path, good), field, wrong in cases:
        status, reply = served.call(path, good | {"stream": True} | wrong)
        error = reply["error"]
        assert (status, error["param"]) == (400, field), ascii(wrong)[:200]
        assert error["message"].startswith(field) and error["type"] == "invalid_request_error"
    assert served.decode.submits.empty()
    assert complete(served).choices[0].text == TEXT


def test_bad_bodies_models_and_paths(served):
    for body in [b"{no", b"", b"[]", b"\xff\xfe\xfd", b"[" * 10**5, b"1" * 5000, b"{}" * 2**21]:
        status, reply = served.call("/v1/completions", body)
        assert (status, reply["error"]["param"]) == (400, "body")
    assert served.call("/v1/completions", b" " * (MAX_REQUEST_BYTES + 1))[0] == 413
    with pytest.raises(openai.NotFoundError) as caught:
        served.openai.completions.create(model="other", prompt="Hi")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    status, reply = served.call("/v1/embeddings", {})
    assert status == 404 and "/v1/embeddings" in reply["error"]["message"]
    assert [model.id for model in served.openai.models.list()] == [MODEL]
    assert served.openai.models.retrieve(MODEL).max_model_len == MAX_MODEL_LEN


def test_neutral_values_are_accepted(served):
    neutral = dict(
        tools=[], tool_choice="none", response_format={"type": "text"}, echo=False, logit_bias={},
        best_of=1, suffix="", stop=[], logprobs=False, temperature=None, unheard_of=None,
    )  # fmt: skip
    earlier = chat(served, extra=neutral).choices[0].message.model_dump()
    assert chat(served, [*HELLO, earlier, *HELLO]).choices[0].message.content == TEXT
    assert complete(served, extra=neutral).choices[0].text == TEXT


def test_json_may_nest_only_so_deep(served):
    for depth, field in [(MAX_DEPTH, "prompt"), (MAX_DEPTH + 1, "body"), (10**5, "body")]:
        body = b'{"prompt": %b}' % (b"[" * (depth - 1) + b"]" * (depth - 1))
        status, reply = served.call("/v1/completions", body)
        assert (status, reply["error"]["param"]) == (400, field)
    assert f"more than {MAX_DEPTH} deep" in reply["error"]["message"]


def test_a_body_that_is_announced_too_large_is_not_waited_for(served):
    connection = http.client.HTTPConnection("127.0.0.1", served.http_port, timeout=WAIT)
    connection.request("POST", "/v1/completions", headers={"content-length": str(2**40)})
    assert read(connection)[0] == 413
    chunks = (b" " * (1 << 20) for _ in range((MAX_REQUEST_BYTES >> 20) + 1))
    connection.request("POST", "/v1/completions", chunks)
    assert read(connection)[0] == 413


def test_a_full_queue_is_a_429():
    with deploy(max_queue=1) as full:
        waiting = full.send("/v1/completions", {"prompt": "Hi"})
        full.decode.submitted()
        with pytest.raises(openai.RateLimitError) as caught:
            complete(full, stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        waiting.close()


def test_endless_headers_are_cut_off(served):
    with socket.create_connection(("127.0.0.1", served.http_port), WAIT) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\nX-Long: ")
        with pytest.raises(ConnectionError):
            for _ in range(32):
                connection.sendall(b"a" * (1 << 20))
    assert complete(served, extra_headers={"x-long": "a" * 60_000}).choices[0].text == TEXT


def test_an_offer_of_http2_is_ignored(served, caplog):
    """Java's client and `curl --http2` offer an upgrade with every request that is not over TLS."""
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    assert complete(served, extra_headers=offer).choices[0].text == TEXT
    served.decode.reset()
    connection = http.client.HTTPConnection("127.0.0.1", served.http_port, timeout=WAIT)
    connection.request("POST", "/v1/completions", b'{"prompt": "Hi"}', offer)
    running = served.decode.submitted().id
    connection.close()
    assert served.decode.aborted() == running and not caplog.records

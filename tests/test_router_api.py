"""Both APIs over real sockets, against one router and a scripted worker."""

import asyncio
import http.client
import json
import subprocess
import sys

import grpc
import openai
import pytest
from scripted import (
    EOS,
    MAX_MODEL_LEN,
    MODEL,
    TOKENIZER_SIZE,
    VOCAB_SIZE,
    WAIT,
    deploy,
    ids,
    logprob,
    read,
    smollm2,
    wait_until,
)
from transformers import AutoTokenizer

from kvspan.core.messages import Failure, Sampling, Token, Update
from kvspan.router.client import AsyncClient
from kvspan.router.intake import MAX_REQUEST_BYTES
from kvspan.router.openai_fields import MAX_DEPTH

TEXT = " Ça va 🦜, 你好 𓀀!"
HELLO = [{"role": "user", "content": "Hello"}]
NAN, INFINITY = float("nan"), float("inf")

# The openai package says so of every call to /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def deployment():
    with deploy() as deployment:
        yield deployment


@pytest.fixture
def served(deployment):
    deployment.decode.reset()
    deployment.decode.script = [*ids(TEXT), EOS]
    yield deployment
    wait_until(lambda: deployment.metric("kvspan_requests_in_flight") == 0)
    wait_until(lambda: not deployment.decode.running)


def complete(served, prompt="Hi", max_tokens=100, extra=None, **options):
    return served.openai.completions.create(
        model=MODEL, prompt=prompt, max_tokens=max_tokens, extra_body=extra, **options
    )


def chat(served, messages=HELLO, extra=None, **options):
    return served.openai.chat.completions.create(
        model=MODEL, messages=messages, extra_body=extra, **options
    )


def test_a_completion_is_the_same_whole_and_streamed(served):
    script, options = served.decode.script, dict(logprobs=2, extra={"return_token_ids": True})
    reply = complete(served, **options)
    (whole,) = reply.choices
    assert (whole.text, whole.finish_reason) == (TEXT, "stop")
    assert (whole.token_ids, whole.prompt_token_ids) == (script, ids("Hi"))
    assert whole.logprobs.token_logprobs == [logprob(token) for token in script]
    assert whole.logprobs.tokens[-1] == "<|im_end|>"
    assert whole.logprobs.text_offset[-2:] == [len(TEXT) - 1, len(TEXT)]
    for name, top, token in zip(
        whole.logprobs.tokens, whole.logprobs.top_logprobs, script, strict=True
    ):
        assert len(top) == 2 and top[name] == logprob(token)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, len(script))
    assert reply.usage.prompt_tokens_details.cached_tokens == 0

    *chunks, last = complete(served, stream=True, stream_options={"include_usage": True}, **options)
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.text for part in parts) == TEXT
    assert [token for part in parts for token in part.token_ids] == script
    assert [at for part in parts for at in part.logprobs.text_offset] == whole.logprobs.text_offset
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], reply.usage)


def test_a_chat_is_the_same_whole_and_streamed(served):
    options = dict(logprobs=True, top_logprobs=3, extra={"return_token_ids": True})
    reply = chat(served, **options)
    prompt = AutoTokenizer.from_pretrained(smollm2()).apply_chat_template(
        HELLO, add_generation_prompt=True
    )["input_ids"]
    submit = served.decode.submitted()
    assert submit.prompt == reply.prompt_token_ids == prompt
    assert submit.sampling.max_tokens == MAX_MODEL_LEN - len(prompt)
    (whole,) = reply.choices
    assert (whole.message.role, whole.message.content) == ("assistant", TEXT)
    entries = whole.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == TEXT + "<|im_end|>"
    assert any(entry.token.startswith("bytes:\\x") for entry in entries)
    assert [top.logprob for top in entries[-1].top_logprobs] == [logprob(t) for t in (2, 3, 4)]

    parts = [chunk.choices[0] for chunk in chat(served, stream=True, **options)]
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert "".join(part.delta.content for part in parts) == TEXT
    assert [entry for part in parts for entry in part.logprobs.content] == entries


def test_text_parts_and_the_developer_role(served):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    chat(served, [{"role": "developer", "content": "Hm"}, {"role": "user", "content": parts}])
    chat(served, [{"role": "system", "content": "Hm"}, {"role": "user", "content": "one\ntwo"}])
    assert served.decode.submitted().prompt == served.decode.submitted().prompt


def test_every_option_reaches_the_worker(served):
    options = dict(
        max_tokens=9, min_tokens=2, temperature=0.5, top_p=0.25, top_k=7, seed=-5,
        presence_penalty=-1.0, frequency_penalty=2.0, repetition_penalty=1.5, logprobs=0,
    )  # fmt: skip
    extras = dict(stop_token_ids=[9, 8, 9], ignore_eos=True, cache_salt="s")
    complete(served, [5, 6], extra=options | extras, user="someone")
    list(served.client.generate([5, 6], **options, **extras))
    for submit in (served.decode.submitted(), served.decode.submitted()):
        assert (submit.prompt, submit.prefill) == ([5, 6], served.prefills[0].peer)
        assert submit.sampling == Sampling(**options, stop_token_ids=(8, 9))


def test_biases_min_p_and_the_salt_reach_the_worker(served):
    chat(served, logit_bias={"7": -100, "9": 2.5}, extra={"min_p": 0.125, "cache_salt": "mine"})
    submit = served.decode.submitted()
    assert (submit.sampling.logit_bias, submit.sampling.min_p) == (((7, -100), (9, 2.5)), 0.125)
    assert submit.salt == "mine"


def test_a_reply_says_what_was_cached_and_where_it_went(served):
    served.decode.cached_tokens = 3
    reply = complete(served, [[5] * 8, [6] * 8], n=2, extra={"return_trace": True})
    assert reply.usage.prompt_tokens_details.cached_tokens == 6
    trace = reply.choices[0].trace
    assert (trace["prefill_worker"], trace["decode_worker"]) == ("prefill-0", "decode-0")
    assert "decode-0" in trace["reason"] and trace["group_bytes"] == {"full": 4096}
    *earlier, last = chat(served, stream=True, extra={"return_trace": True})
    assert last.choices[0].trace["cached_tokens"] == 3
    assert not any(hasattr(chunk.choices[0], "trace") for chunk in earlier)


def test_continuous_usage_counts_what_has_been_sent(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    sent = 0
    for chunk in chat(
        served, stream=True, stream_options=options, extra={"return_token_ids": True}
    ):
        sent += sum(len(choice.token_ids) for choice in chunk.choices)
        assert chunk.usage.completion_tokens == sent
    assert sent == len(served.decode.script)


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt(served, as_ids):
    text = "<|im_start|>Où est 🦜?"
    prompt, script = ids(text), served.decode.script
    options = dict(prompt=prompt if as_ids else text, echo=True, logprobs=1)
    (whole,) = complete(served, **options).choices
    assert served.decode.submitted().sampling.prompt_logprobs
    scores = whole.logprobs
    assert whole.text == text + TEXT
    assert scores.token_logprobs == [None, *map(logprob, prompt[1:] + script)]
    assert [top is None for top in scores.top_logprobs] == [
        s is None for s in scores.token_logprobs
    ]
    for label, offset in zip(scores.tokens[:-1], scores.text_offset, strict=False):
        assert label.startswith("bytes:") or whole.text.startswith(label, offset)

    parts = [chunk.choices[0] for chunk in complete(served, stream=True, **options)]
    assert "".join(part.text for part in parts) == whole.text
    assert [at for part in parts for at in part.logprobs.text_offset] == scores.text_offset

    reply = complete(served, max_tokens=0, **options)
    (only,) = reply.choices
    assert (only.text, only.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
    assert only.logprobs.token_logprobs == scores.token_logprobs[: len(prompt)]


def test_echo_without_logprobs_leaves_the_cache_in_use(served):
    reply = complete(served, ["a", "b"], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == [start + TEXT for start in "aabb"]
    assert not served.decode.submitted().sampling.prompt_logprobs


def test_special_tokens_can_be_kept(served):
    served.decode.script = [*ids("a<|im_start|>b"), EOS]
    assert complete(served).choices[0].text == "ab"
    kept = complete(served, extra={"skip_special_tokens": False})
    assert kept.choices[0].text == "a<|im_start|>b"


def test_tokenize_agrees_with_what_workers_get(served):
    tool = {"type": "function", "function": {"name": "f"}}
    for path, body in [
        ("/v1/completions", {"prompt": TEXT}),
        ("/v1/chat/completions", {"messages": HELLO, "tools": [tool]}),
    ]:
        served.call(path, body)
        prompt, reply = served.decode.submitted().prompt, served.call("/tokenize", body)[1]
        assert (reply["tokens"], reply["count"]) == (prompt, len(prompt))
    body = {"prompt": " a" * 5000 + "<|im_end|>" + TEXT, "return_token_strs": True}
    reply = served.call("/tokenize", body)[1]
    assert (reply["token_strs"][0], reply["max_model_len"]) == (" a", MAX_MODEL_LEN)
    assert served.call("/detokenize", {"tokens": reply["tokens"]})[1] == {"prompt": body["prompt"]}
    assert served.call("/tokenizer_info")[1]["eos_token"] == "<|im_end|>"
    for path, field, body in [
        ("/tokenize", "prompt", {"prompt": "\ud800"}),
        ("/tokenize", "prompt", {"prompt": "a" * (2**22 + 1)}),
        ("/tokenize", "messages", {}),
        ("/detokenize", "tokens", {"tokens": [-1]}),
        ("/detokenize", "tokens", {"tokens": "a"}),
    ]:
        status, reply = served.call(path, body)
        assert (status, reply["error"]["param"]) == (400, field)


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


def test_options_left_open(served):
    served.call("/v1/completions", {"prompt": "Hi", "top_k": -1})
    served.call("/v1/completions", {"prompt": [5] * (MAX_MODEL_LEN - 3), "top_k": 2**31 - 1})
    list(served.client.generate("Hi"))
    first, second, third = (served.decode.submitted().sampling for _ in range(3))
    assert first == Sampling(16, temperature=1.0, seed=first.seed, stop_token_ids=(EOS,))
    assert (second.max_tokens, second.top_k, third.max_tokens) == (3, 0, MAX_MODEL_LEN - 1)
    assert len({first.seed, second.seed, third.seed}) == 3


@pytest.mark.parametrize("prompts", [["a", "b"], [ids("a"), ids("b")]])
def test_prompts_times_n(served, prompts):
    served.decode.script = lambda s: [*s.prompt, *ids(str(s.sampling.choice)), EOS]
    expected = ["a0", "a1", "a2", "b0", "b1", "b2"]
    reply = complete(served, prompts, n=3)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 18)
    texts = [""] * 6
    for chunk in complete(served, prompts, n=3, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_a_stop_string_is_held_back_and_aborts_at_the_worker(served):
    served.decode.script = []
    stream = complete(served, stop="two three", stream=True)
    submit = served.decode.submitted()
    for word, released in [(" two", " "), (" four", "two four"), (" two", " "), (" three", "")]:
        served.tell(served.decode, Update([Token(submit.id, *ids(word))]))
        (part,) = next(stream).choices
        assert part.text == released
    assert part.finish_reason == "stop" and list(stream) == []
    assert served.decode.aborted() == submit.id


def test_stop_strings_wait_for_min_tokens(served):
    served.decode.script = ids("a, b, c, d")
    reply = complete(served, stop=[","], extra={"min_tokens": 2})
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("a, b", 4)


def test_held_text_is_released_at_the_end(served):
    served.decode.script = ids("one two three")
    (choice,) = complete(served, max_tokens=2, stop="two three").choices
    assert (choice.text, choice.finish_reason) == ("one two", "length")
    (choice,) = complete(served, stop="two four", extra={"stop_token_ids": ids(" three")}).choices
    assert (choice.text, choice.finish_reason) == ("one two", "stop")


def test_ids_that_the_tokenizer_lacks(served):
    served.decode.script = [*ids("a"), TOKENIZER_SIZE + 1, *ids("b"), EOS]
    (choice,) = complete(served, [VOCAB_SIZE - 1], logprobs=2).choices
    assert choice.text == "ab"
    assert list(choice.logprobs.top_logprobs[1]) == ["token_id:49153", "token_id:49154"]


def test_tokens_that_wait_go_out_together_and_infinity_stays_json(served):
    served.decode.script = []
    stream = complete(served, logprobs=0, stream=True)
    request = served.decode.submitted().id
    tokens = [Token(request, 50, -1.0, []), Token(request, 51, -INFINITY, [], "length")]
    served.tell(served.decode, Update(tokens))
    (chunk,) = stream
    assert chunk.choices[0].logprobs.token_logprobs == [-1.0, -9999.0]


@pytest.mark.parametrize("queued", [True, False])
@pytest.mark.parametrize("how", ["whole", "streamed", "grpc", "async grpc"])
def test_a_hang_up_aborts_every_choice(served, how, queued):
    served.decode.script = [] if queued else ids("one two")

    def submitted():
        return {served.decode.submitted().id for _ in range(2)}

    async def hang_up():
        async with AsyncClient(served.address) as client:
            async with client.generate("Hi", n=2) as stream:
                running = await asyncio.to_thread(submitted)
            assert [reply async for reply in stream] == []
            assert {await asyncio.to_thread(served.decode.aborted) for _ in running} == running

    if how == "async grpc":
        return asyncio.run(hang_up())
    if how == "grpc":
        connection = served.client.generate("Hi", n=2)
    else:
        body = {"prompt": "Hi", "n": 2, "stream": how == "streamed"}
        connection = served.send("/v1/completions", body)
    running = submitted()
    connection.close()
    assert {served.decode.aborted() for _ in running} == running


def test_a_failure_is_never_a_short_answer(served):
    served.decode.script = ids("one")

    def fail():
        served.tell(served.decode, Update(failures=[Failure(served.decode.submitted().id, "oops")]))

    connection = served.send("/v1/completions", {"prompt": "Hi", "n": 2})
    fail()
    status, text = read(connection)
    assert (status, json.loads(text)["error"]["message"]) == (503, "decode-0: oops")
    assert served.decode.submitted().id in {served.decode.aborted(), served.decode.aborted()}

    stream = complete(served, stream=True)
    fail()
    assert next(stream).choices[0].text == "one"
    with pytest.raises(openai.APIError, match="oops"):
        next(stream)

    stream = served.client.generate("Hi")
    fail()
    assert next(stream).text == "one"
    with pytest.raises(grpc.RpcError, match="oops") as caught:
        next(stream)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


WRONG_ANYWHERE = {
    "max_tokens": [0, -1, True, 1.5, "3", MAX_MODEL_LEN, 10**30],
    "max_completion_tokens": [0, MAX_MODEL_LEN],
    "min_tokens": [-1, MAX_MODEL_LEN],
    "temperature": [-1, NAN, INFINITY, 1e39, 1e-46, 10**400, True, "\ud800"],
    "top_p": [0, 1e-46, 2, NAN],
    "top_k": [-2, 2**31, 0.5, False],
    "seed": [2**64, -(2**63) - 1, True],
    "presence_penalty": [2.5, NAN],
    "frequency_penalty": [-INFINITY],
    "repetition_penalty": [0, 1e-46, 1e39],
    "n": [0, 10**9, True],
    "stop": [[""], [1], "\ud800", ["x"] * 65, "x" * 1025, 5],
    "stop_token_ids": [[-1], [VOCAB_SIZE], [True], 5, [2**70]],
    "ignore_eos": [1],
    "stream": ["yes"],
    "stream_options": [5],
    "model": [5],
    "user": [5],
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
    "cache_salt": [5, "\ud800", "s" * 1025],
    "best_of": [2, True],
    "suffix": ["end"],
    "temprature": [0],
    "\ud800": [1],
}  # fmt: skip
WRONG_PROMPTS = [
    None, "", [], [[]], ["a", ""], [-1], [VOCAB_SIZE], [2**70], [True], [1.0], [5, "a"], 5, {},
    "\ud800", [5] * MAX_MODEL_LEN, " a" * MAX_MODEL_LEN, "a" * 10**6, ["a"] * 1025,
]  # fmt: skip
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
WRONG_MESSAGES = [
    ("messages", []),
    ("messages", "Hi"),
    ("messages", [{"role": "user", "content": "\ud800"}]),
    ("messages", [{"role": "user", "content": " a" * MAX_MODEL_LEN}]),
    ("messages[0]", ["Hi"]),
    ("messages[0].role", [{"content": "Hi"}]),
    ("messages[0].role", [{"role": "robot", "content": "Hi"}]),
    ("messages[0].tool_call_id", [{"role": "tool", "content": "Hi"}]),
    ("messages[0].content", [{"role": "user"}]),
    ("messages[0].content", [{"role": "user", "content": 5}]),
    ("messages[0].content[0].type", [{"role": "user", "content": [IMAGE]}]),
    ("messages[1].tool_calls[0].id", [*HELLO, {"role": "assistant", "tool_calls": [{}]}]),
]


def test_bad_requests_name_their_field_and_reach_no_worker(served):
    plain, talk = (
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": HELLO}),
    )
    cases = [
        (api, field, {field: value})
        for api in (plain, talk)
        for field, values in WRONG_ANYWHERE.items()
        for value in values
    ]
    cases += [(plain, "prompt", {"prompt": prompt}) for prompt in WRONG_PROMPTS]
    cases += [(talk, field, {"messages": messages}) for field, messages in WRONG_MESSAGES]
    cases += [(plain, "logprobs", {"logprobs": count}) for count in (True, -1, 21)]
    cases += [
        (talk, "logprobs", {"logprobs": 1}),
        (talk, "top_logprobs", {"top_logprobs": 1}),
        (talk, "top_logprobs", {"logprobs": True, "top_logprobs": 21}),
        (talk, "max_completion_tokens", {"max_tokens": 1, "max_completion_tokens": 2}),
        (plain, "min_tokens", {"max_tokens": 1, "min_tokens": 2}),
        (plain, "stop_token_ids", {"stop_token_ids": [*range(257)]}),
        (plain, "stream_options.other", {"stream_options": {"other": True}}),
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


def test_the_client_and_placement_are_light_to_import():
    program = """
import sys
import kvspan.router.placement
assert not {"grpc", "ray", "torch"} & set(sys.modules)
import kvspan.router.client
assert not {"fastapi", "ray", "torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)

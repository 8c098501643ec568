"""No request may stall the router, fill its memory, or hold it for good."""

import contextlib
import http.client
import json
import socket
import threading

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvspan.core.errors import RequestError
from kvspan.core.messages import Token, Update
from kvspan.proto import router_pb2 as pb
from kvspan.router import memory
from kvspan.router.dispatch import dispatcher
from kvspan.router.http import json_input
from kvspan.router.http.json_input import MAX_VALUES, JsonParser
from kvspan.router.http.json_output import LazyList, encode, encode_pieces
from kvspan.router.intake.processor import MAX_REQUEST_BYTES
from kvspan.router.rpc.receive import MAX_FIELDS
from support import openai_fixture
from support.openai_fixture import HELLO, TEXT, complete
from support.scripted import EOS, WAIT, deploy, logprob, read, wait_until
from support.wire_format import field

deployment = openai_fixture.deployment
served = openai_fixture.served

KVSPAN = "/kvspan.v1.Router/Generate"
VLLM = "/vllm.grpc.engine.VllmEngine/Generate"
TRICKY_TEXT = st.text('\\"[]{},é', max_size=6)
JSON_VALUES = st.recursive(
    st.none() | st.integers(-99, 99) | TRICKY_TEXT,
    lambda items: st.lists(items, min_size=1) | st.dictionaries(TRICKY_TEXT, items, min_size=1),
    max_leaves=12,
)


def count_values(value):
    if not isinstance(value, dict | list):
        return 0
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return len(items) + sum(map(count_values, items))


def used_memory(served):
    return served.router._service.memory.num_bytes


@settings(derandomize=True, deadline=None)
@given(JSON_VALUES, st.integers(1, 9), st.sampled_from(["utf-8", "utf-16"]))
def test_json_is_counted_exactly_however_it_is_sliced(value, slice_length, encoding):
    data = json.dumps(value, ensure_ascii=False).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "_SLICE_LENGTH", slice_length)
        patch.setattr(json_input, "MAX_VALUES", count_values(value))
        assert JsonParser().parse("body", data) == value
        patch.setattr(json_input, "MAX_VALUES", count_values(value) - 1)
        with pytest.raises(RequestError, match="JSON values"):
            JsonParser().parse("body", data)


def test_too_many_values_are_refused_but_text_and_token_ids_are_not(served):
    status, reply = served.call("/v1/completions", {"prompt": [[]] * MAX_VALUES})
    assert status == 400 and f"at most {MAX_VALUES} JSON values" in reply["error"]["message"]
    call = {"id": "1", "function": {"name": "f", "arguments": str([0] * (MAX_VALUES // 2))}}
    call["function"]["arguments"] = f'{{"a": {call["function"]["arguments"]}}}'
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call, call]}]
    error = served.call("/v1/chat/completions", {"messages": messages})[1]["error"]
    assert error["param"] == "messages[1].tool_calls[1].function.arguments"
    assert complete(served, user="[{," * MAX_VALUES).choices[0].text == TEXT
    reply = served.call("/detokenize", {"tokens": [260] * (MAX_VALUES + 1)})[1]
    assert reply["prompt"] == " the" * (MAX_VALUES + 1)


@pytest.mark.parametrize(
    ("method", "data", "cause"),
    [
        (KVSPAN, lambda: field(3, field(1, b"") * MAX_FIELDS), "messages: .* fields in all"),
        (KVSPAN, lambda: field(2, field(1, b"\5" * (1 << 20))), "ids: has more ids"),
        (KVSPAN, lambda: field(3, field(1, b"") * 50_000)[:-1], "not a valid GenerateRequest"),
        (VLLM, lambda: field(11, b"") * (MAX_FIELDS + 1), "extra_mm_inputs: .* fields in all"),
    ],
)
def test_grpc_fields_are_counted_before_they_are_parsed(served, method, data, cause):
    with grpc.insecure_channel(served.address) as channel:
        with pytest.raises(grpc.RpcError, match=cause) as caught:
            list(channel.unary_stream(method)(data(), timeout=WAIT))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(("path", "status"), [("/v1/completions", 413), ("/nowhere", 404)])
def test_a_client_that_sends_everything_before_reading_gets_its_error(served, path, status):
    connection = http.client.HTTPConnection("127.0.0.1", served.http_port, timeout=WAIT)
    connection.request("POST", path, b" " * (MAX_REQUEST_BYTES + 1), {"connection": "close"})
    assert read(connection)[0] == status


def test_a_body_in_tiny_chunks_arrives_whole(served):
    body = json.dumps({"prompt": "Hi", "user": "u" * 20_000, "max_tokens": 100}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    connection = http.client.HTTPConnection("127.0.0.1", served.http_port, timeout=WAIT)
    connection.request("POST", "/v1/completions", chunks, {"transfer-encoding": "chunked"})
    assert json.loads(read(connection)[1])["choices"][0]["text"] == TEXT


def test_prompts_that_start_in_several_turns_all_get_their_answers(served, monkeypatch):
    monkeypatch.setattr(dispatcher, "_TOKENS_PER_TURN", 3)
    served.decode.script = lambda submit: [submit.prompt.tokens[0], EOS]
    prompts = [[token, 5] for token in range(100, 107)]
    choices = complete(served, prompts, n=2, extra={"return_token_ids": True}).choices
    assert [choice.token_ids[0] for choice in choices] == sorted([*range(100, 107)] * 2)


def test_pieces_join_to_the_whole():
    def build():
        choices = ({"a": LazyList(range(size)), "b": {}} for size in (0, 1, 64, 65, 200))
        return {"choices": LazyList(choices, has_large_items=True), "é": None}

    assert b"".join(encode_pieces(build())) == encode(build())


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_complete(served, stream):
    prompt = [*range(100, 1100)]
    reply = complete(served, prompt, echo=True, logprobs=20, n=2, stream=stream)
    choices = [c for chunk in reply for c in chunk.choices] if stream else reply.choices
    scored = [c.logprobs.token_logprobs for c in choices if len(c.logprobs.tokens) >= 1000]
    assert [values[:1000] for values in scored] == [[None, *map(logprob, prompt[1:])]] * 2


def test_a_reply_is_refused_once_it_is_certain_to_be_too_large(served, monkeypatch):
    monkeypatch.setattr(memory, "MAX_REQUEST_MEMORY", 1 << 20)
    body = {"prompt": "Hi", "max_tokens": 2000, "logprobs": 20}
    status, reply = served.call("/v1/completions", body | {"ignore_eos": True})
    assert status == 400 and "would take 5 MiB" in reply["error"]["message"]
    assert served.decode.submits.empty()
    assert served.call("/v1/completions", body)[0] == 200  # it may stop early, and does

    served.decode.script = [260] * 500
    status, reply = served.call("/v1/completions", body)
    assert status == 400 and "has grown to 1 MiB" in reply["error"]["message"]
    served.decode.script = [260] * 300 + [EOS]
    assert served.call("/v1/completions", body)[0] == 200
    wait_until(lambda: used_memory(served) == 0)


def test_all_requests_share_one_limit_and_the_largest_gives_way():
    with deploy(request_memory="1MiB") as served:
        small = served.send("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
        small_id = served.decode.submitted().id
        assert served.call("/v1/completions", {"prompt": "Hi", "user": "u" * 200_000})[0] == 429
        served.decode.script = [260] * 500
        body = {"prompt": "Hi", "max_tokens": 2000, "logprobs": 20}
        status, reply = served.call("/v1/completions", body)
        assert status == 429 and "router.request_memory" in reply["error"]["message"]
        served.tell(served.decode, Update([Token(small_id, 260, finish="length")]))
        assert read(small)[0] == 200
        wait_until(lambda: used_memory(served) == 0)


@pytest.fixture
def impatient(served, monkeypatch):
    monkeypatch.setattr(memory, "STALL_SECONDS", 0.2)
    return served


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST /v1/compl", b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"],
)
def test_an_unfinished_http_request_is_dropped(impatient, sent):
    with socket.create_connection(("127.0.0.1", impatient.http_port), WAIT) as connection:
        connection.sendall(sent)
        with contextlib.suppress(ConnectionResetError):
            assert connection.recv(1) == b""
    wait_until(lambda: used_memory(impatient) == 0)


def test_an_unfinished_grpc_request_is_dropped(impatient):
    done = threading.Event()
    nothing = iter(done.wait, True)
    with grpc.insecure_channel(impatient.address) as channel:
        with pytest.raises(grpc.RpcError, match="did not arrive"):
            list(channel.stream_stream(KVSPAN)(nothing, timeout=WAIT))
        done.set()


def test_a_client_that_waits_for_a_slow_answer_is_kept(impatient):
    impatient.decode.script = [260]
    whole = impatient.send("/v1/completions", {"prompt": "Hi"})
    stream = impatient.client.generate("Hi")
    running = [impatient.decode.submitted().id for _ in range(2)]
    threading.Event().wait(1)
    impatient.tell(impatient.decode, Update([Token(id, EOS, finish="stop") for id in running]))
    assert read(whole)[0] == 200 and list(stream)[-1].finish_reason == "stop"


def test_an_http_client_that_never_reads_loses_its_place(impatient):
    impatient.decode.script = [260]
    body = {"prompt": [260] * 2000, "echo": True, "logprobs": 20, "n": 8, "stream": True}
    with contextlib.closing(impatient.send("/v1/completions", body)):
        running = {impatient.decode.submitted().id for _ in range(8)}
        assert {impatient.decode.aborted() for _ in running} == running
        wait_until(lambda: used_memory(impatient) == 0)


def test_a_grpc_client_that_never_reads_loses_its_place(impatient):
    impatient.decode.script = [260]
    sampling = pb.SamplingOptions(logprobs=20, prompt_logprobs=True, n=2)
    request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=[260] * 2000), sampling=sampling)
    with grpc.insecure_channel(impatient.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = channel.unary_stream(KVSPAN)(request.SerializeToString())
        running = {impatient.decode.submitted().id for _ in range(2)}
        assert {impatient.decode.aborted() for _ in running} == running
        call.cancel()

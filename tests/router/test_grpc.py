"""Both gRPC services over real sockets, against one router and scripted workers."""

import asyncio
import hashlib
import io
import json
import zipfile

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub
from tokenizers import Tokenizer

from kvspan.cache.keys import TokenChain
from kvspan.core.channels import open_channel
from kvspan.core.grammar import GrammarCompiler
from kvspan.core.messages import BlockStored, Failure, SamplingParams, Update
from kvspan.core.prompt import Prompt
from kvspan.proto import router_pb2, router_pb2_grpc
from kvspan.router.client import AsyncClient
from support import openai_fixture
from support.grammars import allows_tokens
from support.openai_fixture import HELLO, TEXT
from support.scripted import (
    EOS,
    MAX_MODEL_LEN,
    MODEL,
    VOCAB_SIZE,
    deploy,
    ids,
    logprob,
    smollm2,
    wait_until,
)

NAN = float("nan")

deployment = openai_fixture.deployment
served = openai_fixture.served


@pytest.fixture
def engine(served):
    with open_channel(served.address) as channel:
        yield VllmEngineStub(channel)


def refusal(stream):
    with pytest.raises(grpc.RpcError) as caught:
        list(stream)
    return caught.value.code().name, caught.value.details().partition(":")[0]


# kvspan.v1.Router


def test_grpc_generate_tells_what_happened(served):
    script = served.decode.script
    replies = list(served.client.generate(messages=HELLO, logprobs=1, request_id="mine"))
    *earlier, last = replies
    assert "".join(reply.text for reply in replies) == TEXT
    assert [token for reply in replies for token in reply.token_ids] == script
    entries = [entry for reply in replies for entry in reply.logprobs]
    assert [(e.logprob, e.top[0].token_id) for e in entries] == [(logprob(t), t) for t in script]
    assert b"".join(entry.token_bytes for entry in entries[:-1]) == TEXT.encode()
    assert not any(reply.finish_reason or reply.HasField("trace") for reply in earlier)
    assert (last.request_id, last.finish_reason) == ("mine", "stop")
    assert last.usage.prompt_tokens == len(served.decode.submitted().prompt.tokens)
    assert last.usage.completion_tokens == len(script)
    assert last.trace.decode_seconds > 0 and "decode-0" in last.trace.reason
    assert last.trace == router_pb2.Trace(
        prefill_worker="prefill-0",
        decode_worker="decode-0",
        transport="nixl",
        group_bytes={"full": 4096},
        queue_seconds=0.25,
        prefill_seconds=0.5,
        transfer_seconds=0.125,
        decode_seconds=last.trace.decode_seconds,
        reason=last.trace.reason,
    )


def test_the_async_client(served):
    async def use():
        async with AsyncClient(served.address) as client:
            texts = ["", ""]
            async for reply in client.generate("Hi", n=2, stop="你好"):
                texts[reply.choice] += reply.text
            assert texts == [TEXT.partition("你好")[0]] * 2
            assert not await client.abort("nobody")
            assert (await client.place("Hi")).decode_worker == "decode-0"
            assert [w.name for w in (await client.status()).workers] == ["prefill-0", "decode-0"]

    asyncio.run(use())


def test_grpc_abort_by_id(served):
    served.decode.script = ids("one")
    stream = served.client.generate("Hi")
    assert next(stream).text == "one"
    with pytest.raises(grpc.RpcError, match="request_id: a running request"):
        next(served.client.generate("Hi", request_id=stream.request_id))
    assert served.client.abort(stream.request_id)
    (last,) = stream
    assert (last.finish_reason, last.usage.completion_tokens) == ("abort", 1)
    assert served.decode.aborted() == served.decode.submitted().id
    assert not served.client.abort(stream.request_id)


def test_bad_grpc_requests(served):
    newer = router_pb2.GenerateRequest(text="Hi")
    newer.sampling.MergeFromString(b"\xf8\x07\x01")  # field 127
    with grpc.insecure_channel(served.address) as channel:
        generate = router_pb2_grpc.RouterStub(channel).Generate
        for field, stream in [
            ("prompt", generate(router_pb2.GenerateRequest())),
            ("sampling", generate(newer)),
            ("prompt", served.client.generate([])),
            ("prompt", served.client.generate([VOCAB_SIZE])),
            ("messages", served.client.generate(messages=[])),
            ("temperature", served.client.generate("Hi", temperature=NAN)),
            ("max_tokens", served.client.generate("Hi", max_tokens=0)),
            ("n", served.client.generate("Hi", n=0)),
            ("min_p", served.client.generate("Hi", min_p=2)),
            ("logit_bias", served.client.generate("Hi", logit_bias={-1: 1})),
            ("json_schema", served.client.generate("Hi", json_schema="{")),
        ]:
            with pytest.raises(grpc.RpcError) as caught:
                next(stream)
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert caught.value.details().startswith(f"{field}: ")
    assert served.decode.submits.empty()


def test_a_client_with_no_stubs_works_by_reflection(served):
    with grpc.insecure_channel(served.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"kvspan.v1.Router", "grpc.health.v1.Health"} <= set(database.get_services())
        pool = descriptor_pool.DescriptorPool(database)
        assert "GetLoads" in pool.FindServiceByName("vllm.grpc.engine.VllmEngine").methods_by_name
        service = pool.FindServiceByName("kvspan.v1.Router")
        assert service.file.name == "kvspan/proto/router.proto"
        method = service.methods_by_name["Generate"]
        request = message_factory.GetMessageClass(method.input_type)
        reply = message_factory.GetMessageClass(method.output_type)
        call = channel.unary_stream(
            "/kvspan.v1.Router/Generate", request.SerializeToString, reply.FromString
        )
        assert "".join(part.text for part in call(request(text="Hi"))) == TEXT


def test_salts_biases_and_prompt_logprobs(served):
    served.decode.cached_tokens = 2
    options = {"min_p": 0.25, "logit_bias": {9: -3, 4: 1}, "prompt_logprobs": True, "logprobs": 1}
    replies = list(served.client.generate([5, 6, 7], cache_salt="tenant", **options))
    submit = served.decode.submitted()
    assert (submit.prompt.salt, submit.sampling.min_p) == ("tenant", 0.25)
    assert submit.sampling.logit_bias == ((4, 1), (9, -3))
    scores = [(e.token_id, e.logprob) for reply in replies for e in reply.prompt_logprobs]
    assert scores == [(6, logprob(6)), (7, logprob(7))]
    assert replies[-1].usage.cached_tokens == 2


@pytest.mark.parametrize(
    ("router_options", "vllm_options"),
    [
        ({"json_schema": {"const": "kiwi"}}, {"json_schema": '{"const": "kiwi"}'}),
        ({"json_schema": {"type": "object"}}, {"json_object": True}),
        ({"regex": "kiwi+"}, {"regex": "kiwi+"}),
        ({"choice": ["kiwi", "fig"]}, {"choice": {"choices": ["kiwi", "fig"]}}),
        ({"grammar": 'start: "kiwi"'}, {"grammar": 'start: "kiwi"'}),
    ],
)
def test_both_services_constrain_alike(served, engine, router_options, vllm_options):
    list(served.client.generate("Hi", **router_options))
    list(engine.Generate(vllm_request(**vllm_options)))
    first, second = (served.decode.submitted().sampling.grammar for _ in range(2))
    assert first == second
    assert ("object" if "json_object" in vllm_options else "kiwi") in first


def test_the_client_refuses_two_constraints(served):
    with pytest.raises(TypeError, match="json_schema and regex"):
        served.client.generate("Hi", json_schema={}, regex="a")


def test_place_says_where_generate_goes_and_starts_nothing():
    prompt = list(range(100, 165))
    with deploy(prefill=0, decode=2) as served:
        holder = served.decodes[1]
        keys = TokenChain("", Prompt(prompt, "mine")).keys
        stored = BlockStored(
            parent=keys[0], start=0, stop=64, keys=keys[1:], groups=(0,), tier="device"
        )
        served.tell(holder, Update(events=[stored]))
        wait_until(lambda: served.client.place(prompt, cache_salt="mine").cached_tokens == 64)
        assert served.client.place(prompt).cached_tokens == 0
        placed = served.client.place(prompt, cache_salt="mine")
        assert (placed.decode_worker, placed.prefill_worker) == ("decode-1", "")
        assert all(worker.submits.empty() for worker in served.decodes)
        holder.script = [EOS]
        (reply,) = served.client.generate(prompt, cache_salt="mine")
        assert (reply.trace.decode_worker, reply.trace.reason) == ("decode-1", placed.reason)


def test_calls_that_cannot_be_served_now():
    with deploy(attach=False, max_queue=1) as served, open_channel(served.address) as channel:
        engine = VllmEngineStub(channel)
        assert not engine.HealthCheck(vllm.HealthCheckRequest()).healthy
        assert engine.GetLoads(vllm.GetLoadsRequest()).loads[0].token_usage == 0
        assert refusal(engine.Generate(vllm_request()))[0] == "UNAVAILABLE"
        with pytest.raises(grpc.RpcError, match="still starting"):
            served.client.place("Hi")
        served.attach()
        with served.client.generate("Hi"):
            served.decode.submitted()
            assert refusal(served.client.generate("Hi"))[0] == "RESOURCE_EXHAUSTED"
            assert refusal(engine.Generate(vllm_request()))[0] == "RESOURCE_EXHAUSTED"


# vllm.grpc.engine.VllmEngine


def vllm_request(prompt=(5, 6, 7), stream=False, request_id="", **sampling):
    return vllm.GenerateRequest(
        request_id=request_id,
        tokenized={"input_ids": prompt},
        sampling_params=sampling,
        stream=stream,
    )


def test_a_stream_adds_up_to_the_whole_answer(served, engine):
    script = served.decode.script
    served.decode.cached_tokens = 2
    options = {"n": 2, "logprobs": 2, "prompt_logprobs": 1}
    wholes = [reply.complete for reply in engine.Generate(vllm_request(**options))]
    streamed = list(engine.Generate(vllm_request(stream=True, **options)))
    assert [reply.complete for reply in streamed if reply.HasField("complete")] == wholes
    for index, whole in enumerate(wholes):
        assert (whole.index, whole.output_ids, whole.finish_reason) == (index, script, "stop")
        assert (whole.prompt_tokens, whole.cached_tokens) == (3, 2)
        assert whole.output_logprobs.token_logprobs == [logprob(token) for token in script]
        assert whole.output_logprobs.top_logprobs[-1].token_ids == [EOS, EOS + 1]
        scores = whole.input_logprobs
        values = [
            score.value if score.HasField("value") else None for score in scores.token_logprobs
        ]
        assert values == [None, logprob(6), logprob(7)]
        assert [top.token_ids for top in scores.top_logprobs] == [[], [6], [7]]

        chunks = [r.chunk for r in streamed if r.HasField("chunk") and r.chunk.index == index]
        assert [token for chunk in chunks for token in chunk.token_ids] == script
        assert [t for chunk in chunks for t in chunk.output_logprobs.token_ids] == script
        assert sum(chunk.completion_tokens for chunk in chunks) == whole.completion_tokens
        assert chunks[0].input_logprobs == scores
        assert not any(chunk.HasField("input_logprobs") for chunk in chunks[1:])


def test_unset_fields_are_neutral_and_set_ones_reach_the_worker(served, engine):
    list(engine.Generate(vllm.GenerateRequest(text="Hi", sampling_params={"seed": 0})))
    submit = served.decode.submitted()
    assert submit.prompt.tokens == ids("Hi")
    assert submit.sampling == SamplingParams(
        MAX_MODEL_LEN - 1, temperature=1, stop_token_ids=(EOS,)
    )

    options = {
        "max_tokens": 3,
        "min_tokens": 2,
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 7,
        "min_p": 0.25,
        "seed": -4,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 1.5,
    }
    (reply,) = engine.Generate(vllm_request(logit_bias={9: 2}, ignore_eos=True, **options))
    assert served.decode.submitted().sampling == SamplingParams(logit_bias=((9, 2),), **options)
    assert reply.complete.finish_reason == "length"

    list(engine.Generate(vllm_request(max_tokens=2**32 - 1)))
    assert served.decode.submitted().sampling.max_tokens == MAX_MODEL_LEN - 3


def test_the_stop_that_matched_is_named(served, engine):
    (reply,) = engine.Generate(vllm_request(stop=["never", "va"]))
    assert reply.complete.matched_stop_str == "va"
    (reply,) = engine.Generate(vllm_request(stop_token_ids=served.decode.script[1:2]))
    assert reply.complete.matched_token_id == served.decode.script[1]
    (reply,) = engine.Generate(vllm_request())
    assert reply.complete.WhichOneof("matched_stop") is None


def test_loads_aborts_and_failures(served, engine):
    served.decode.script = [7]
    aborted, failed = (engine.Generate(vllm_request(stream=True, request_id=name)) for name in "ab")
    assert next(aborted).chunk.token_ids == next(failed).chunk.token_ids == [7]
    (load,) = engine.GetLoads(vllm.GetLoadsRequest()).loads
    assert (load.num_running_reqs, load.num_waiting_reqs, load.token_usage) == (2, 0, 0.25)
    assert engine.GetServerInfo(vllm.GetServerInfoRequest()).active_requests == 2

    engine.Abort(vllm.AbortRequest(request_ids=["nobody", "a"]))
    (last,) = aborted
    assert (last.complete.finish_reason, last.complete.output_ids) == ("abort", [7])
    (left,) = {served.decode.submitted().id for _ in range(2)} - {served.decode.aborted()}
    served.tell(served.decode, Update(failures=[Failure(left, "oops")]))
    assert refusal(failed)[0] == "UNAVAILABLE"


def test_what_a_gateway_asks_at_registration(engine):
    assert engine.HealthCheck(vllm.HealthCheckRequest()).healthy
    model = engine.GetModelInfo(vllm.GetModelInfoRequest())
    assert (model.served_model_name, model.model_type) == (MODEL, "llama")
    assert (model.max_context_length, model.eos_token_ids) == (MAX_MODEL_LEN, [EOS])
    defaults = json.loads(model.default_sampling_params_json)
    assert (defaults["temperature"], defaults["min_p"]) == (1, 0)

    chunks = list(engine.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert "".join(chunk.sha256 for chunk in chunks) == hashlib.sha256(data).hexdigest()
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert Tokenizer.from_buffer(archive.read("tokenizer.json")).encode(TEXT).ids == ids(TEXT)
    assert "chat_template" in json.loads(archive.read("tokenizer_config.json"))
    events = engine.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest())
    assert refusal(events)[0] == "UNIMPLEMENTED"


def test_a_gateway_gets_the_template_that_replaces_the_models():
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    with deploy(chat_template=template) as served, open_channel(served.address) as channel:
        assert served.call("/tokenize", {"messages": HELLO})[1]["tokens"] == ids("[Hello]")
        assert served.call("/tokenizer_info")[1]["chat_template"] == template
        chunks = VllmEngineStub(channel).GetTokenizer(common_pb2.GetTokenizerRequest())
        archive = zipfile.ZipFile(io.BytesIO(b"".join(chunk.data for chunk in chunks)))
    assert archive.read("chat_template.jinja").decode() == template
    config = json.loads(archive.read("tokenizer_config.json"))
    assert (config["chat_template"], config["eos_token"]) == (template, "<|im_end|>")


def test_a_gateways_structural_tag_becomes_the_workers_grammar(served, engine):
    tag = {"begin": "<n>", "content": {"type": "json_schema", "json_schema": {}}, "end": ""}
    form = {"type": "triggered_tags", "triggers": ["<n"], "tags": [tag], "at_least_one": True}
    list(engine.Generate(vllm_request(structural_tag=json.dumps({"format": form}))))
    sampling = served.decode.submitted().sampling
    compiler = GrammarCompiler(smollm2(), VOCAB_SIZE)
    constraint = compiler.start(sampling.grammar, sampling.stop_token_ids)
    assert allows_tokens(constraint, [*ids("<n>[1]"), EOS])
    assert not allows_tokens(constraint, ids("[1]"))


def test_what_would_change_the_answer_is_refused_and_never_ignored(served, engine):
    newer = vllm_request()
    newer.sampling_params.MergeFromString(b"\xf8\x07\x01")  # field 127
    for field, request in [
        ("input", vllm.GenerateRequest()),
        ("prompt", vllm_request([2**32 - 1])),
        ("max_tokens", vllm_request(max_tokens=0)),
        ("min_tokens", vllm_request(max_tokens=1, min_tokens=2)),
        ("logprobs", vllm_request(logprobs=-1, prompt_logprobs=1)),
        ("structural_tag", vllm_request(structural_tag="{}")),
        ("truncate_prompt_tokens", vllm_request(truncate_prompt_tokens=2)),
        ("sampling_params", newer),
        ("mm_inputs", vllm.GenerateRequest(text="Hi", mm_inputs={"mm_hashes": ["a"]})),
        ("kv_transfer_params_json", vllm.GenerateRequest(text="Hi", kv_transfer_params_json="{}")),
        ("data_parallel_rank", vllm.GenerateRequest(text="Hi", data_parallel_rank=1)),
    ]:
        assert refusal(engine.Generate(request)) == ("INVALID_ARGUMENT", field)
    assert served.decode.submits.empty()

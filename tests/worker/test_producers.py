"""Other engines that prefill for a deployment, and clients that fetch spans from one."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import torch
from msgspec.structs import replace

import kvspan
from kvspan.core.aio import cancel_and_wait
from kvspan.core.channels import bearer_metadata
from kvspan.core.errors import RequestError
from kvspan.core.messages import Peer, SamplingParams, Submit
from kvspan.core.prompt import Image, Prompt
from kvspan.prefill.producer_check import find_difference
from kvspan.proto import admin_pb2, producer_pb2
from kvspan.proto.producer_pb2_grpc import SpanSourceStub, add_SpanSourceServicer_to_server
from kvspan.router.producers import _check_address
from kvspan.transfer.dense.forms import GivenCache
from kvspan.transfer.dense.server import ExportArena, SpanServer
from kvspan.transfer.protocol import Deadlines
from kvspan.transfer.span.dense import DensePlan
from kvspan.transfer.span.span import Span, cache_dtypes
from kvspan.transfer.staging.commands import ScatterTiles
from support import zoo
from support.producers import TOKEN, deployment, transformers_cache
from support.workers import in_loop, node, tokens, until

ROOT = Path(__file__).parents[2]
NAME = "prefill-1000"


def dense_cache(folder, token_ids):
    given = GivenCache(transformers_cache(folder, token_ids), zoo.read_spec(folder))
    return given.to_dense(len(token_ids), stop=len(token_ids))


async def fetch(served, token_ids, token=TOKEN):
    return await asyncio.to_thread(kvspan.fetch_span, served.address, token_ids, token=token)


@pytest.mark.parametrize(
    ("family", "layout", "transport"),
    [
        ("gemma3_text", {"tp": 4, "dcp": 2, "staging": "128KiB"}, "nixl"),
        ("llama4_text", {"block_size": 32}, "grpc"),
        ("deepseek_v3", {"tp": 2, "dcp": 2}, "grpc"),
        ("granitemoehybrid", {"tp": 2}, "nixl"),
        ("kimi_linear", {"pp": 2}, "nixl"),
    ],
)
@in_loop
async def test_spans_of_every_layer_kind_go_in_and_out(family, layout, transport):
    async with (
        deployment(family, check_producers=True, **layout) as served,
        served.producer(use_transport=transport == "nixl"),
    ):
        counters = served.decode.counters
        counters.prefill_tokens = 0
        prompts = [tokens(length) for length in (2, 41, 150)]
        replies = await asyncio.gather(*map(served.check, prompts))
        assert {reply.trace.transport for reply in replies} == {transport}
        assert (counters.transfers, counters.transfer_failures) == (3, 0)
        assert counters.prefill_tokens <= len(prompts)

        prompt = tokens(70)
        expected = dense_cache(served.folder, prompt).by_layer()
        for layer, expected_layer in zip(await fetch(served, prompt), expected, strict=True):
            assert set(layer) == set(expected_layer)
            for name, tensor in layer.items():
                wanted = expected_layer[name][:, -tensor.shape[1] :]
                torch.testing.assert_close(tensor, wanted, atol=1e-3, rtol=1e-3)
        await served.decode.idle()


@in_loop
async def test_a_fetched_span_resumes_a_sparse_model_in_another_engine():
    async with deployment("glm5_next", transport=False) as served:
        prompt = tokens(51)
        layers = await fetch(served, prompt[:-1])
        for token_ids, token, code in [
            (prompt, "another", grpc.StatusCode.UNAUTHENTICATED),
            ([], TOKEN, grpc.StatusCode.INVALID_ARGUMENT),
            ([512], TOKEN, grpc.StatusCode.INVALID_ARGUMENT),
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                await fetch(served, token_ids, token)
            assert refusal.value.code() == code
    with kvspan.Engine(served.folder, cache_size="8MiB", max_model_len=256) as engine:
        answer = kvspan.import_dense(engine, prompt, layers)
    assert len(answer.imported_bytes) == 4
    zoo.judge(served.folder, prompt, answer.token_ids, answer.logprobs)


@in_loop
async def test_the_largest_chunk_fits_a_slot_of_the_producers_memory():
    async with node(zoo.tiny("llama")) as decode:
        span = Span(decode.worker.config.groups, "", "", stop=1_000_000)
    plan = DensePlan(span.entries(cache_dtypes(span.groups)), span, chunk_bytes=1 << 30)
    first, second, *_ = sorted(ExportArena(lambda memory: None).free_offsets)
    assert 32 << 20 < max(map(plan.num_bytes, plan.chunks)) <= second - first


@pytest.mark.parametrize("takes_replies", [False, True])
@in_loop
async def test_a_frozen_or_slow_client_cannot_keep_a_span(takes_replies):
    deadlines = Deadlines(download=0.3) if takes_replies else Deadlines(lease=0.3)
    async with deployment("llama", transport=False, deadlines=deadlines) as served:
        # Without a growing window, gRPC buffers few replies for a client that takes none.
        options = [("grpc.http2.bdp_probe", 0)]
        channel = grpc.aio.insecure_channel(served.decode.peer.address, options)
        read = producer_pb2.ExportRequest(read={"slices": [{"stop": 100}] * 50})

        async def dawdle(call):
            while True:
                await call.write(read)
                if takes_replies:
                    await call.read()
                await asyncio.sleep(0.05)

        clients = []
        async with channel:
            for _ in range(2):  # A worker holds no more spans than this.
                call = SpanSourceStub(channel).Export(metadata=bearer_metadata(TOKEN))
                await call.write(producer_pb2.ExportRequest(prompt={"token_ids": tokens(100)}))
                assert (await call.read()).HasField("manifest")
                clients.append(asyncio.create_task(dawdle(call)))
            assert len(await asyncio.wait_for(fetch(served, tokens(9)), 20)) == 3
            await cancel_and_wait(clients)


@in_loop
async def test_a_span_does_not_wait_for_good_for_staging(caplog):
    async with deployment("llama", transport=False) as served, served.producer():
        served.decode.service.peers.deadlines = Deadlines(lease=0.1)
        allocator = served.decode.worker.staging_allocator
        await allocator.acquire(allocator.quota, NAME)
        assert not (await served.check(tokens(20))).trace.transport
        assert "no staging came free" in caplog.text


class TamperingProvider:
    """A DenseProvider that skips the producer library's own checks."""

    def __init__(self, folder):
        self.folder = folder
        self.tamper = lambda cache: None

    @contextlib.asynccontextmanager
    async def compute(self, prompt):
        cache = dense_cache(self.folder, list(prompt.token_ids))
        self.tamper(cache)
        yield cache

    def load(self):
        return producer_pb2.Load()


def change_entry(index, **fields):
    def tamper(cache):
        cache.entries[index] = replace(cache.entries[index], **fields)

    return tamper


def set_value(index, value):
    def tamper(cache):
        cache.tensors[index][-1, -1, -1] = value

    return tamper


def shorten(cache):
    cache.tensors[4] = cache.tensors[4][..., 1:]


def drop_last_layer(cache):
    del cache.entries[6:]


# Layers 0 and 2 have a state and three tails, and layer 1 has keys and values.
FAULTS = [
    (drop_last_layer, "layer 2: missing"),
    (change_entry(9, layer=3), "layer 3: extra"),
    (change_entry(5, name="key"), "layer 1 key: appears twice"),
    (change_entry(4, dtype="int32"), "layer 1 key: dtype is int32"),
    (change_entry(6, dtype="float16"), "layer 2 state: dtype is float16, but float32"),
    (change_entry(4, shape=(1, 39, 32)), "layer 1 key: 1 heads of size 32"),
    (change_entry(4, first_row=1), "layer 1 key: has rows [1, 40)"),
    (change_entry(0, axes=("head", "token", "value", "key")), "layer 0 state: has axes"),
    (shorten, "a read gave"),
    (set_value(5, torch.nan), "layer 1 value: not all of its values are finite"),
    (set_value(6, -torch.inf), "layer 2 state: not all of its values are finite"),
    (set_value(4, 1e6), "layer 1 key: not all of its values are finite in float16"),
]


@in_loop
async def test_a_bad_span_is_counted_and_named_and_changes_no_page(caplog, monkeypatch):
    async with deployment("qwen3_5_text", kv_dtype="float16") as served:
        decode = served.decode
        provider = TamperingProvider(served.folder)
        restart = decode.worker.restart
        pools = []

        def copy_pool_and_restart(*arguments):
            pools.append(decode.rank.device_queue.submit(torch.clone, decode.rank.storage.pool))
            restart(*arguments)

        monkeypatch.setattr(decode.worker, "restart", copy_pool_and_restart)
        monkeypatch.setattr(zoo.judge, "__defaults__", (2e-2,))  # for the float16 cache
        async with served.producer(provider=provider, use_transport=False):
            for seed, (provider.tamper, message) in enumerate(FAULTS):
                before = await decode.pages()
                reply = await served.check(tokens(40, seed))
                assert not reply.trace.transport
                assert message in caplog.text
                assert torch.equal(pools.pop().result(), before)
                await decode.idle()
        assert decode.counters.transfer_failures == len(FAULTS)
        assert decode.counters.transfer_bytes == 0


@in_loop
async def test_a_fault_in_a_late_chunk_changes_no_cached_page_and_nothing_is_reused():
    async with deployment("llama", transport=False, staging="64KiB") as served:
        decode = served.decode
        provider = TamperingProvider(served.folder)
        shared = tokens(40)
        await decode.check([shared])
        cached = (await fetch(served, shared))[0]["key"]

        def spoil(cache):
            for tensor in cache.tensors:
                tensor += 1
            cache.tensors[-1][-1, -1, -1] = torch.nan

        provider.tamper = spoil
        scatters = []
        execute_transfer = decode.worker.execute_transfer

        def count_scatters(commands):
            scatters.extend(each for each in commands if isinstance(each, ScatterTiles))
            return execute_transfer(commands)

        decode.worker.execute_transfer = count_scatters
        prompt = shared + tokens(300, seed=1)
        async with served.producer(provider=provider):
            await decode.check([prompt], via=served.joined)
        assert scatters and decode.counters.transfer_failures == 1
        assert torch.equal((await fetch(served, shared))[0]["key"], cached)
        await decode.check([prompt[:200], prompt])


@in_loop
async def test_an_fp8_cache_refuses_what_float16_activations_cannot_hold(caplog, monkeypatch):
    async with deployment("llama", transport=False, kv_dtype="fp8") as served:
        provider = TamperingProvider(served.folder)
        provider.tamper = set_value(3, 1e6)
        # Only a GPU computes in float16, and only the check is to believe that this rank does.
        ops = SimpleNamespace(activation_dtype=torch.float16, device=torch.device("cpu"))
        monkeypatch.setattr(served.decode.rank.staging._dense, "_ops", ops)
        async with served.producer(provider=provider):
            await served.decode.ask(tokens(20), via=served.joined)
        assert "layer 1 value: not all of its values are finite in float16" in caplog.text


def lose_last_token(cache):
    for tensor in cache.tensors:
        tensor[:, -1] = 0


def transpose_state(cache):
    cache.tensors[0] = cache.tensors[0].transpose(2, 3)


def uninterleave_shared_key(cache):
    latent, shared_key = cache.tensors[0].split([32, 16], -1)
    cache.tensors[0] = torch.cat([latent, shared_key[..., 0::2], shared_key[..., 1::2]], -1)


@pytest.mark.parametrize(
    ("family", "tamper", "message"),
    [
        ("kimi_linear", transpose_state, "layer 0 state: differs"),
        ("deepseek_v3", uninterleave_shared_key, "layer 0 latent: differs"),
        ("llama", lose_last_token, "layer 0 key: row 98 differs"),
    ],
)
@in_loop
async def test_the_check_refuses_another_convention_but_not_rounding(family, tamper, message):
    async with deployment(family, check_producers=True, transport=False) as served:
        provider = TamperingProvider(served.folder)
        provider.tamper = tamper
        with pytest.raises(kvspan.ConfigError, match=message):
            async with served.producer(provider=provider):
                pass
        assert not served.producers
    exact = dense_cache(served.folder, tokens(99))
    rounded = dense_cache(served.folder, tokens(99))
    rounded.tensors = [tensor.to(torch.float8_e4m3fn).float() for tensor in rounded.tensors]
    assert find_difference(rounded, exact) is None


@in_loop
async def test_a_producer_is_admitted_drained_and_stopped_like_a_worker(tmp_path):
    async with deployment("gemma3_text") as served:
        edited = shutil.copytree(served.folder, tmp_path / "edited")
        config = edited / "config.json"
        config.write_text(config.read_text().replace('"sliding_window": 24', '"sliding_window": 8'))
        for options, message in [
            ({"token": "another"}, "wrong or missing producer token"),
            ({"folder": zoo.tiny("gemma3_text", seed=1)}, "other weights"),
            ({"folder": edited}, "another config.json"),
        ]:
            with pytest.raises(kvspan.ConfigError, match=message):
                async with served.producer(**options):
                    pass
        with pytest.raises(grpc.RpcError, match="admin token"):
            await served.admin("Drain", admin_pb2.DrainRequest(worker="decode-0"), TOKEN)

        async with served.producer() as task:
            assert (await served.check(tokens(100))).trace.transport == "nixl"
            reply = await served.check(tokens(100) + tokens(5))
            assert reply.usage.cached_tokens >= 96
            (status, _) = (await served.router._service.status())["workers"]
            assert (status["role"], status["producer"]) == ("prefill", True)
            assert status["counters"]["prefill_tokens"] == 99

            with pytest.raises(grpc.RpcError, match="last worker in rotation"):
                await served.admin("Drain", admin_pb2.DrainRequest(worker="decode-0"))
            await served.admin("Drain", admin_pb2.DrainRequest(worker=NAME))
            assert not (await served.check(tokens(30))).trace.transport
            await served.admin("Restore", admin_pb2.RestoreRequest(worker=NAME))

            await served.router.stop()
            await served.start_router()
            await until(lambda: served.producers == {NAME: "ready"})
            assert (await served.check(tokens(31))).trace.transport == "nixl"

            await served.router.detach("decode-0")
            assert served.router._dispatcher.problem == "no worker is available"
            await served.router.attach([Peer("decode", 0, served.decode.peer.address)])
            await served.admin("Drain", admin_pb2.DrainRequest(worker=NAME, stop=True))
            await task
            assert not served.producers

        producer = Peer("prefill", 1000, "127.0.0.1:1", is_producer=True)
        prompt = Prompt(tokens(9), images=(Image.of(1, 1, 1, b"rgb"),))
        submit = Submit(0, prompt, SamplingParams(1), prefill=producer)
        assert served.decode.service.peers.sources_for(submit) == []


@in_loop
async def test_another_program_at_a_producers_address_is_not_taken_for_it(caplog):
    async with deployment("llama", transport=False) as served:
        async with served.producer():
            joined = served.joined
        # A request may still name the producer as its fallback, or ask again after a preemption.
        provider = TamperingProvider(zoo.tiny("llama", vocab_size=512, seed=1))
        server = grpc.aio.server()
        span_server = SpanServer(provider, TOKEN, Deadlines(), instance="another")
        add_SpanSourceServicer_to_server(span_server, server)
        server.add_insecure_port(joined.peer.address)
        await server.start()
        try:
            await served.decode.check([tokens(40)], via=joined)
        finally:
            await server.stop(None)
        assert "not that of the producer that joined" in caplog.text


@pytest.mark.parametrize(
    "address",
    ["0.0.0.0:1", "[::]:1", "169.254.0.1:1", "[::ffff:224.0.0.1]:1", "a:0", "a:65536", "unix:/a"],
)
def test_an_address_must_name_one_machine_and_a_port(address):
    _check_address("node-1.example:50052")
    _check_address("[::1]:50052")
    with pytest.raises(RequestError, match="address"):
        _check_address(address)


@in_loop
async def test_a_function_may_fail_or_reuse_its_tensors():
    async with deployment("llama", staging="64KiB") as served:
        buffer = torch.empty(3, 2, 2, 200, 16)

        def prefill(token_ids):
            if len(token_ids) != 200:
                raise MemoryError
            for index, layer in enumerate(transformers_cache(served.folder, token_ids).layers):
                buffer[index] = torch.cat([layer.keys, layer.values])
            return buffer

        async with served.producer(prefill):
            await asyncio.gather(*(served.check(tokens(201, seed)) for seed in range(4)))
            await served.check(tokens(9))
        counters = served.decode.counters
        assert (counters.transfers, counters.transfer_failures) == (4, 1)


@in_loop
async def test_serve_producer_calls_the_function_on_its_own_thread_until_it_is_stopped():
    async with deployment("llama", transport=False) as served:
        threads = set()

        def prefill(token_ids):
            threads.add(threading.current_thread())
            cache = transformers_cache(served.folder, token_ids)
            return [(layer.keys[0], layer.values[0]) for layer in cache.layers]

        def serve(token):
            threads.add(threading.current_thread())
            kvspan.serve_producer(served.address, prefill, model=served.folder, token=token)

        with pytest.raises(kvspan.ConfigError, match="refused"):
            await asyncio.to_thread(serve, "another")
        threads.clear()
        serving = asyncio.ensure_future(asyncio.to_thread(serve, TOKEN))
        await until(lambda: served.producers)
        assert (await served.check(tokens(20))).trace.transport == "grpc"
        await served.admin("Drain", admin_pb2.DrainRequest(worker=NAME, stop=True))
        await serving
        assert len(threads) == 1


@in_loop
async def test_the_standalone_example_is_frozen_and_killed_in_mid_span(tmp_path, monkeypatch):
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
    subprocess.run([*protoc, *outputs, "producer.proto"], check=True)
    (tmp_path / "kvspan.py").write_text("raise ImportError('the example must do without kvspan')")
    async with deployment("gemma3_text", staging="64KiB") as served:
        worker = served.decode.worker
        script = ROOT / "examples" / "standalone_producer.py"
        process = subprocess.Popen(
            [sys.executable, script, served.folder, served.address],
            env=os.environ | {"PYTHONPATH": str(tmp_path), "PRODUCER_TOKEN": TOKEN},
        )
        signals = []
        execute_transfer = worker.execute_transfer

        def signal_at_first_scatter(commands):
            if signals and isinstance(commands[0], ScatterTiles):
                process.send_signal(signals.pop())
            return execute_transfer(commands)

        monkeypatch.setattr(worker, "execute_transfer", signal_at_first_scatter)
        try:
            for seed, fault in enumerate([signal.SIGSTOP, signal.SIGKILL]):
                await until(lambda: served.producers or process.poll() is not None)
                assert (await served.check(tokens(100, seed))).trace.transport == "grpc"
                signals.append(fault)
                assert not (await served.check(tokens(400, seed))).trace.transport
                await until(lambda: not served.producers)
                await served.decode.idle()
                process.send_signal(signal.SIGCONT)
            assert served.router._dispatcher.recoveries["worker_lost"] == 2
        finally:
            process.kill()
            process.wait()

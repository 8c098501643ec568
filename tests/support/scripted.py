"""A real router in front of workers whose tokens the test dictates."""

import asyncio
import contextlib
import functools
import http.client
import json
import queue
import threading
import time
from pathlib import Path

import grpc
import openai
import pytest
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc
from huggingface_hub import snapshot_download
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from kvspan.core import wire
from kvspan.core.messages import (
    Abort,
    AllBlocksCleared,
    Counters,
    GroupReport,
    LibraryCheck,
    Pause,
    Peer,
    PromptLogprob,
    Report,
    Resync,
    SaveResult,
    TierReport,
    Token,
    Trace,
    Update,
    WorkerLayout,
)
from kvspan.core.settings import RouterSettings
from kvspan.router.client import Client
from kvspan.router.dispatch import connection
from kvspan.router.server import RouterServer, ServedModel

MODEL = "smol"
SECRET = "between router and workers"
EOS = 2
TOKENIZER_SIZE = 49152
VOCAB_SIZE = TOKENIZER_SIZE + 64  # as in models whose embedding is padded
MAX_MODEL_LEN = 2048
WAIT = 20  # seconds; reached only by a failing test


@functools.cache
def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Path(
        snapshot_download(name, allow_patterns=["*.json", "merges.txt"], ignore_patterns="*/*")
    )


@functools.cache
def _tokenizer():
    return Tokenizer.from_file(str(smollm2() / "tokenizer.json"))


def ids(text):
    return _tokenizer().encode(text).ids


def logprob(token):
    return -token / 65536


def _top(token, count):
    return [(t, logprob(t)) for t in range(token, token + count)]


def wait_until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class ScriptedWorker:
    """A fake worker that answers each Submit with `script`, one token in each update.

    It skips the tokens of the script that were already generated elsewhere. After the script it
    sends only heartbeats, so a script with no stop token leaves its request running.
    """

    def __init__(self, role, replica):
        self.role = role
        self.replica = replica
        self.counters = Counters()
        self.reset()

    def reset(self):
        self.script = []  # token ids, or a function from the Submit to them
        self.submits = queue.Queue()
        self.aborts = queue.Queue()
        self.running = set()
        self.refuses_reports = False
        self.frozen = False  # it sends nothing, though it still answers Report
        self.deaf_to_pauses = False
        self.fatal = lambda submit: False  # whether a Submit breaks its stream
        self.cached_tokens = 0
        self.cache = []  # the events that it repeats after AllBlocksCleared
        self.saved = SaveResult([f"{self.role}-{self.replica}.safetensors"], 32, 4096)

    def submitted(self):
        return self.submits.get(timeout=WAIT)

    def aborted(self):
        return self.aborts.get(timeout=WAIT)

    async def start(self):
        methods = {
            "Exchange": grpc.stream_stream_rpc_method_handler(
                self._exchange, wire.decoder(wire.Commands), wire.encode
            ),
            "Report": grpc.unary_unary_rpc_method_handler(self._report, None, wire.encode),
            "Save": grpc.unary_unary_rpc_method_handler(self._save, None, wire.encode),
        }
        handler = grpc.method_handlers_generic_handler(wire.SERVICE, methods)
        self.server = grpc.aio.server(handlers=[handler], options=wire.OPTIONS)
        port = self.server.add_insecure_port("127.0.0.1:0")
        self.peer = Peer(self.role, self.replica, f"127.0.0.1:{port}")
        self.updates = None  # until a router connects
        await self.server.start()

    async def _exchange(self, batches, context):
        await wire.require_secret(context, SECRET)
        updates = asyncio.Queue()
        self.updates = updates
        self.running = set()
        self._resync()
        tasks = [asyncio.create_task(self._read(batches)), asyncio.create_task(self._beat(updates))]
        num_sent = 0
        try:
            while update := await updates.get():
                # A test stages a gap in the events by setting num_earlier_events itself.
                update = replace(update, num_earlier_events=num_sent + update.num_earlier_events)
                num_sent = update.num_earlier_events + len(update.events)
                if not self.frozen:
                    await context.write(update)
        finally:
            for task in tasks:
                task.cancel()

    async def _beat(self, updates):
        while True:
            await asyncio.sleep(connection.HEARTBEAT_SECONDS / 2)
            updates.put_nowait(Update())

    def _resync(self):
        self.updates.put_nowait(Update(events=[AllBlocksCleared(), *self.cache]))

    async def _read(self, batches):
        async for batch in batches:
            for command in batch:
                if isinstance(command, Abort):
                    self.running.discard(command.id)
                    self.aborts.put(command.id)
                elif isinstance(command, Resync):
                    self._resync()
                elif isinstance(command, Pause):
                    if command.id in self.running and not self.deaf_to_pauses:
                        self.running.remove(command.id)
                        self.updates.put_nowait(Update(paused=[command.id]))
                elif self.fatal(command):
                    self.updates.put_nowait(None)
                    return
                else:
                    self.answer(command)
                    self.submits.put(command)

    def answer(self, submit):
        self.running.add(submit.id)
        sampling = submit.sampling
        trace = self._trace(submit)
        prompt_logprobs = None
        if sampling.prompt_logprobs:
            prompt_logprobs = [
                PromptLogprob(logprob(token), _top(token, sampling.logprobs))
                for token in submit.prompt.tokens[1:]
            ]
        script = self.script(submit) if callable(self.script) else self.script
        num_skipped = len(submit.output_tokens)
        for length, token in enumerate(script[num_skipped:], num_skipped + 1):
            finish = None
            if token in sampling.stop_token_ids:
                finish = "stop"
            elif length == sampling.max_tokens:
                finish = "length"
            sampled = Token(submit.id, token, finish=finish)
            if length == num_skipped + 1:
                sampled = replace(sampled, trace=trace, prompt=prompt_logprobs)
            if sampling.logprobs is not None:
                top = _top(token, sampling.logprobs)
                sampled = replace(sampled, logprob=logprob(token), top=top)
            self.updates.put_nowait(Update([sampled]))
            if finish:
                self.running.discard(submit.id)
                break

    def _trace(self, submit):
        local = Trace(
            queue_seconds=0.25,
            prefill_seconds=0.5,
            transfer_seconds=0.0,
            cached_tokens=self.cached_tokens,
        )
        if not submit.prefill:
            return local
        return replace(
            local,
            transfer_seconds=0.125,
            transport="nixl",
            group_bytes={"full": 4096},
            prefill=submit.prefill.name,
        )

    async def _save(self, _, context):
        await wire.require_secret(context, SECRET)
        return self.saved

    async def _report(self, _, context):
        await wire.require_secret(context, SECRET)
        if self.refuses_reports:
            await context.abort(grpc.StatusCode.INTERNAL, "scripted")
        num_running = len(self.running)
        num_pages = 3 * num_running
        group = GroupReport(
            name="full", layers=30, block_size=16, page_bytes=4096, pages_in_use=num_pages
        )
        return Report(
            pids=[100 + self.replica],
            device="cpu",
            kernels="c",
            transport="nixl",
            running=num_running,
            waiting=0,
            pages_in_use=num_pages,
            cache_usage=num_running / 8,
            bytes_per_token=[256],
            groups=[group],
            counters=self.counters,
            libraries=[
                LibraryCheck("cublas", "matmul 64 x 64", "used", "takes 1 us, and our kernel 2"),
                LibraryCheck("cublas", "matmul 8 x 64", "raises", "<b>Error</b>"),
            ],
            nodes=(f"node-{self.replica}",),
            tiers=[
                TierReport("store", 48, used_bytes=1024, capacity_bytes=4096, evicted_bytes=512)
            ],
            layout=WorkerLayout(1, 1, 1, expert_parallel=False, block_size=16, kv_dtype="fp8"),
        )


class ScriptedDeployment:
    """A router and its scripted workers, on a loop in another thread so that clients may block."""

    def __init__(self, prefill, decode, cluster, settings):
        about = {key: settings.pop(key) for key in ("aliases", "chat_template") if key in settings}
        self.model = ServedModel(MODEL, smollm2(), VOCAB_SIZE, MAX_MODEL_LEN, **about)
        defaults = {"http_port": 0, "grpc_port": 0, "disaggregate": "always"}
        self.router = RouterServer(
            self.model, RouterSettings(**defaults | settings), SECRET, cluster
        )
        self.dispatcher = self.router._dispatcher
        self.prefills = [ScriptedWorker("prefill", replica) for replica in range(prefill)]
        self.decodes = [ScriptedWorker("decode", replica) for replica in range(decode)]
        self.workers = self.prefills + self.decodes
        self.decode = self.decodes[0]
        self.loop = uvloop.new_event_loop()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(WAIT)

    def start(self):
        self.http_port, self.grpc_port = self.run(self.router.start())
        self.address = f"127.0.0.1:{self.grpc_port}"
        self.client = Client(self.address)
        self.client.generate = functools.partial(self.client.generate, timeout=WAIT)
        self.openai = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.http_port}/v1",
            api_key="unused",
            max_retries=0,
            timeout=WAIT,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def attach(self):
        self.run(self.router.attach([worker.peer for worker in self.workers]))
        wait_until(lambda: all(worker.updates for worker in self.workers))

    def add(self, role, replica):
        """A new worker, not attached yet."""
        worker = ScriptedWorker(role, replica)
        self.workers.append(worker)
        self.run(worker.start())
        return worker

    def states(self):
        return {worker.name: worker.state for worker in self.client.status().workers}

    def kill(self, worker):
        self.run(worker.server.stop(None))

    def tell(self, worker, update):
        worker.running -= {token.id for token in update.tokens if token.finish}
        self.loop.call_soon_threadsafe(lambda: worker.updates.put_nowait(update))

    def send(self, path, body=None):
        """A connection whose reply has not been read yet."""
        client = http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=WAIT)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        client.request("GET" if body is None else "POST", path, data)
        return client

    def call(self, path, body=None):
        status, text = read(self.send(path, body))
        return status, json.loads(text)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(read(self.send("/metrics"))[1])
        samples = [sample for family in families for sample in family.samples]
        (value,) = [s.value for s in samples if s.name == name and s.labels == labels]
        return value


def healthy(served):
    """Whether the router is healthy. HTTP and both gRPC health names must agree."""
    with grpc.insecure_channel(served.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        replies = [
            check(health_pb2.HealthCheckRequest(service=s)) for s in ("", "kvspan.v1.Router")
        ]
    (answer,) = {reply.status == reply.SERVING for reply in replies}
    assert served.call("/health")[0] == (200 if answer else 503)
    return answer


def assert_unavailable(stream, cause):
    with pytest.raises(grpc.RpcError, match=cause) as caught:
        list(stream)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def read(client):
    """The status and the body of the reply on a connection from `send`."""
    with contextlib.closing(client):
        reply = client.getresponse()
        return reply.status, reply.read().decode()


@contextlib.contextmanager
def deploy(prefill=1, decode=1, attach=True, cluster=None, **settings):
    deployment = ScriptedDeployment(prefill, decode, cluster, settings)
    thread = threading.Thread(target=deployment.loop.run_forever, daemon=True)
    thread.start()
    try:
        for worker in deployment.workers:
            deployment.run(worker.start())
        deployment.start()
        if attach:
            deployment.attach()
        with deployment.client, deployment.openai:
            yield deployment
    finally:
        deployment.run(deployment.router.stop())
        for worker in deployment.workers:
            deployment.kill(worker)
        deployment.loop.call_soon_threadsafe(deployment.loop.stop)
        thread.join()

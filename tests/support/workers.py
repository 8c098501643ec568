"""Workers in the test's own process, joined by real gRPC and real NIXL."""

import asyncio
import contextlib
import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch
import uvloop
from torch.distributed import HashStore

from kvspan.core.messages import Failure, Peer, SamplingParams, Submit
from kvspan.core.prompt import Prompt
from kvspan.core.settings import RoleSettings, parse_settings
from kvspan.decode.admit import submit
from kvspan.engine.config import build_worker_configs
from kvspan.engine.executor.rank import Rank
from kvspan.kernels.select import select_ops
from kvspan.models.loading.source import open_model
from kvspan.transfer.transport.nixl import NixlTransport
from kvspan.worker.bootstrap import start_driver, start_follower
from kvspan.worker.server import WorkerService
from support import zoo

SECRET = "secret"
_ids = itertools.count()
_open_model = functools.cache(open_model)


def in_loop(test):
    """Run an async test. The limit only turns a hang into a failure."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        uvloop.run(asyncio.wait_for(test(*args, **kwargs), 300))

    return run


def tokens(length, seed=0):
    """Return a random prompt. Prompts of different lengths or seeds share no prefix."""
    rng = random.Random(f"{length} {seed}")
    return [rng.randrange(3, 500) for _ in range(length)]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def make_config(folder, dtype="float32", staging="4MiB", layerwise=False, **options):
    """Build a decode worker's config. `options` mixes role settings and top-level settings.

    With `layerwise`, its small steps send spans in the way that a GPU's large ones do.
    """
    role = {"cache_size": "8MiB"}
    role |= {key: options.pop(key) for key in RoleSettings.model_fields if key in options}
    settings = parse_settings(
        {"model": str(folder), "max_model_len": 512, "max_batch_tokens": 64}
        | {"prefill": {"replicas": 0}, "decode": role, "transfer": {"staging_size": staging}}
        | options
    )
    config = build_worker_configs(settings, _open_model(str(folder), dtype))["decode"]
    if layerwise:
        return replace(config, options=replace(config.options, min_layerwise_tokens=17))
    return config


@dataclass
class Call:
    """A request in progress, with the messages it has emitted. Await it to wait for its end."""

    prompt: list
    messages: list = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    request: object = None

    def emit(self, message):
        self.messages.append(message)
        if isinstance(message, Failure) or message.finish:
            self.ended.set()

    def __await__(self):
        yield from self.ended.wait().__await__()
        return self

    @property
    def tokens(self):
        assert not isinstance(self.messages[-1], Failure), self.messages[-1]
        return [message.token for message in self.messages]

    @property
    def logprobs(self):
        return [message.logprob for message in self.messages]

    @property
    def trace(self):
        return self.messages[0].trace


class Node:
    """A running worker, with its service and its ranks."""

    def __init__(self, service, address, folder, ranks, followers):
        self.service = service
        self.worker = service.worker
        self.folder = folder
        self.peer = Peer("prefill", 0, address)
        self.counters = self.worker.counters
        self.rank = ranks[0]
        self.ranks = ranks
        self.followers = followers

    def ask(self, prompt, max_tokens=8, via=None, source=None, request=None, **sampling):
        """Submit a prompt, and return its Call.

        `via` is the node that prefills it, or `source` is the KVSource to import from. `request`
        holds further fields of the Submit message and of its Prompt.
        """
        call = Call(prompt)
        fields = dict(request or {})
        message = Submit(
            id=next(_ids),
            prompt=Prompt(prompt, fields.pop("salt", ""), fields.pop("images", ())),
            sampling=SamplingParams(max_tokens, **({"logprobs": 0} | sampling)),
            prefill=via.peer if via else None,
            **fields,
        )
        sources = [source] if source else self.service.peers.sources_for(message)
        call.request = submit(self.worker, message, call.emit, sources)
        return call

    async def check(self, prompts, max_tokens=8, **options):
        """Answer the prompts together, and judge each answer by transformers."""
        calls = [self.ask(prompt, max_tokens, **options) for prompt in prompts]
        for call in calls:
            await call
        for call in calls:
            assert len(call.tokens) == max_tokens
            zoo.judge(self.folder, call.prompt, call.tokens, call.logprobs)
        return calls

    async def idle(self):
        """Wait until no page is in use, and check that no request is left."""
        await until(lambda: not self.service.report().pages_in_use)
        report = self.service.report()
        assert (report.running, report.waiting) == (0, 0)

    async def pages(self):
        """Return a copy of the whole cache, once all the queued work has run."""
        job = self.rank.device_queue.submit(torch.clone, self.rank.storage.pool)
        return await asyncio.wrap_future(job)


@contextlib.asynccontextmanager
async def node(folder, transport=False, kernels=None, deadlines=None, **options):
    """Start one worker. Its ranks share this process, but use gloo and sockets as usual."""
    config = make_config(folder, **options)
    store = HashStore()
    transport_factory = NixlTransport if transport else None

    def load_rank(index):
        ops = select_ops(config.source.dtype, kernels)
        rank = Rank(config, ops, transport_factory, index=index, store=store)
        rank.storage.pool.fill_(0xFF)  # NaN in every float type
        return rank

    select_ops(config.source.dtype, kernels)  # any import happens here, on one thread
    with ThreadPoolExecutor(config.parallel.world_size) as threads:
        ranks = list(threads.map(load_rank, range(config.parallel.world_size)))
    followers = [asyncio.create_task(start_follower(rank, store, SECRET)) for rank in ranks[1:]]
    worker = await start_driver(config, ranks[0], store, SECRET)
    service = WorkerService(f"node-{next(_ids)}", worker, SECRET, deadlines)
    try:
        address = await service.start("127.0.0.1")
        yield Node(service, address, folder, ranks, followers)
    finally:
        await service.stop()
        await asyncio.gather(*followers, return_exceptions=True)
        for rank in ranks:
            await asyncio.to_thread(rank.close)


@contextlib.asynccontextmanager
async def pair(folder, prefill=None, decode=None, **both):
    """Start two workers that can transfer KV. `prefill` and `decode` override `both`."""
    async with (
        node(folder, transport=True, **both | (prefill or {})) as sender,
        node(folder, transport=True, **both | (decode or {})) as receiver,
    ):
        yield sender, receiver

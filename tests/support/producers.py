"""A router with real workers, and producers on transformers, all in the test's own process."""

import asyncio
import contextlib
import threading

import torch

from kvspan.core.channels import bearer_metadata, open_channel
from kvspan.core.messages import Peer
from kvspan.core.settings import RouterSettings
from kvspan.prefill.producer import FunctionProvider
from kvspan.prefill.producer_service import ProducerOptions, ProducerService, describe_model
from kvspan.proto.admin_pb2_grpc import AdminStub
from kvspan.router.client import AsyncClient
from kvspan.router.server import RouterServer, ServedModel
from support import zoo
from support.workers import SECRET, node, until

TOKEN = "for-producers"
ADMIN_TOKEN = "for-operators"


@torch.no_grad()
def transformers_cache(folder, token_ids):
    return zoo._reference(str(folder))(torch.tensor([token_ids]), use_cache=True).cache


class Deployment:
    """A router in front of one decode worker."""

    def __init__(self, folder, decode, settings):
        self.folder = folder
        self.decode = decode
        self.settings = settings
        self.router = None
        self.address = None

    async def start_router(self):
        """Start a router, on the port of the previous one if there was one."""
        source = self.decode.worker.config.source
        digests = {"digest": source.digest, "weight_digests": source.weight_digests}
        model = ServedModel("tiny", self.folder, 512, 512, **digests)
        self.router = RouterServer(model, self.settings, SECRET)
        _, port = await self.router.start()
        self.settings = self.settings.model_copy(update={"grpc_port": port})
        self.address = f"127.0.0.1:{port}"
        await self.router.attach([Peer("decode", 0, self.decode.peer.address)])

    @property
    def producers(self):
        """The state of each producer, by name."""
        connections = self.router._dispatcher.connections
        return {peer.name: each.state for peer, each in connections.items() if peer.is_producer}

    @property
    def joined(self):
        """The connection to the only producer."""
        connections = self.router._dispatcher.connections
        (connection,) = [each for peer, each in connections.items() if peer.is_producer]
        return connection

    async def check(self, prompt):
        """Judge an answer by transformers, and return its last reply that has a trace."""
        options = dict(max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
        async with AsyncClient(self.address) as client:
            replies = [reply async for reply in client.generate(prompt, **options)]
        entries = [(entry.token_id, entry.logprob) for r in replies for entry in r.logprobs]
        assert len(entries) == 6
        zoo.judge(self.folder, prompt, *zip(*entries, strict=True))
        return next(reply for reply in reversed(replies) if reply.HasField("trace"))

    async def admin(self, method, request, token=ADMIN_TOKEN):
        def call():
            with open_channel(self.address) as channel:
                return getattr(AdminStub(channel), method)(request, metadata=bearer_metadata(token))

        return await asyncio.to_thread(call)

    @contextlib.asynccontextmanager
    async def producer(self, prefill=None, provider=None, folder=None, token=TOKEN, **options):
        """Run a producer, and yield its task once it has joined. A refusal is raised."""
        prefill = prefill or (lambda token_ids: transformers_cache(self.folder, token_ids))
        functions = FunctionProvider(prefill, self.decode.worker.config.source.spec)
        model = describe_model(folder or self.folder)
        options = ProducerOptions(self.address, token, **options)
        service = ProducerService(provider or functions, model, options)
        thread = threading.Thread(target=functions.run)
        thread.start()
        await until(lambda: not self.producers)
        task = asyncio.create_task(service.run())
        try:
            await until(lambda: task.done() or self.producers)
            if task.done():
                task.result()
            yield task
        finally:
            task.cancel()
            await asyncio.wait([task])
            functions.stop()
            await asyncio.to_thread(thread.join)


@contextlib.asynccontextmanager
async def deployment(family, check_producers=False, transport=True, **options):
    folder = zoo.tiny(family, tokenizer=True, vocab_size=512)
    settings = RouterSettings(
        http_port=0,
        grpc_port=0,
        disaggregate="always",
        admin_token=ADMIN_TOKEN,
        producer_token=TOKEN,
        check_producers=check_producers,
    )
    async with node(folder, transport, router={"producer_token": TOKEN}, **options) as decode:
        served = Deployment(folder, decode, settings)
        await served.start_router()
        try:
            yield served
        finally:
            await served.router.stop()

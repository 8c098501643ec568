"""Two routers in front of the same real workers must act as one."""

import contextlib
import threading

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvspan.cache.keys import TokenChain
from kvspan.core.errors import ConfigError
from kvspan.core.messages import Peer
from kvspan.core.prompt import Prompt
from kvspan.core.settings import RouterSettings
from kvspan.router.admin_token import find_token
from kvspan.router.client import AsyncClient
from kvspan.router.server import RouterServer, ServedModel
from kvspan.router.service import RouterIdentity
from support import producers, zoo
from support.workers import SECRET, in_loop, node, tokens, until


class Group:
    """Two routers. Each has ports of its own, so that a test can choose which one it calls."""

    def __init__(self, stack, workers, settings):
        self.workers = workers
        self.routers = {}
        self.clients = {}
        self.grpc_addresses = {}
        self._stack = stack
        self._settings = settings
        self._addresses = {}

    def build_router(self, replica):
        source = self.workers[0].worker.config.source
        digests = {"digest": source.digest, "weight_digests": source.weight_digests}
        model = ServedModel("tiny", self.workers[0].folder, 512, 512, **digests)
        router = RouterServer(model, self._settings, SECRET, identity=RouterIdentity(replica))
        self._stack.push_async_callback(router.stop)
        return router

    async def start_router(self, replica, ports=None, drained_producers=()):
        router = self.build_router(replica)
        self.routers[replica] = router
        self._addresses[replica] = await router.open_to_siblings("127.0.0.1")
        addresses = [worker.peer.address for worker in self.workers]
        await router.attach([Peer("decode", index, each) for index, each in enumerate(addresses)])
        for each in self.routers.values():
            await each.set_siblings(self._addresses)
        await router.set_drained_producers(set(drained_producers))
        _, port = await router.start(ports)
        self.grpc_addresses[replica] = f"127.0.0.1:{port}"
        client = AsyncClient(self.grpc_addresses[replica])
        self.clients[replica] = await self._stack.enter_async_context(client)

    def load(self, replica):
        return self.routers[replica]._service.placement._load

    async def counters(self, replica):
        text = (await self.routers[replica]._service.render_metrics()).decode()
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if family.type != "gauge"
        }

    @contextlib.contextmanager
    def stalled(self):
        """Hold up the workers' steps, so that requests stay where they are."""
        gate = threading.Event()
        for worker in self.workers:
            worker.rank.device_queue.submit(gate.wait, 60)
        try:
            yield
        finally:
            gate.set()


@contextlib.asynccontextmanager
async def group(**settings):
    folder = zoo.tiny("llama", tokenizer=True, vocab_size=512)
    async with contextlib.AsyncExitStack() as stack:
        options = {"router": {"producer_token": producers.TOKEN}}
        workers = [await stack.enter_async_context(node(folder, False, **options)) for _ in "ab"]
        settings = RouterSettings(replicas=2, http_port=0, grpc_port=0, **settings)
        served = Group(stack, workers, settings)
        for replica in range(2):
            await served.start_router(replica)
        yield served


async def last_reply(stream):
    return [reply async for reply in stream][-1]


@in_loop
async def test_load_limits_aborts_and_status_span_the_routers():
    async with group(max_queue=2) as served:
        first, second = served.clients.values()
        with served.stalled():
            stream = first.generate(tokens(200), request_id="held")
            await until(lambda: served.load(1).queued_tokens.sum() == 200)
            held = (await first.place(tokens(200))).decode_worker
            # The other router expects the pending prefix, and sends other prompts elsewhere.
            same = await second.place([*tokens(200), 7])
            assert same.decode_worker == held and same.cached_tokens >= 192
            assert (await second.place(tokens(90))).decode_worker != held
            with pytest.raises(grpc.RpcError, match="the queue is full: 1 answers wait"):
                await anext(second.generate(tokens(20), n=2))

            status = await second.status()
            assert [router.waiting for router in status.routers] == [1, 0]
            assert (status.totals["waiting"], status.requests[0].id) == (1, "held")
            assert await second.abort("held") and not await second.abort("held")
            assert (await last_reply(stream)).finish_reason == "abort"
            await until(lambda: not served.load(1).num_running.any())

            # A router that starts later learns of the routes, and a lost one's are released.
            placement = served.routers[0]._service.placement
            placement.place(TokenChain("", Prompt(tokens(50))))
            await served.routers.pop(1).stop()
            await served.start_router(1)
            await until(lambda: served.load(1).queued_tokens.sum() == 50)
            await served.routers[0].stop()
            await until(lambda: not served.load(1).queued_tokens.any())


@in_loop
async def test_counters_are_the_deployments_and_outlive_their_router():
    async with group() as served:
        for replica, client in served.clients.items():
            await last_reply(client.generate(tokens(40, replica), max_tokens=5, ignore_eos=True))
        counters = await served.counters(0)
        assert counters["vllm:generation_tokens_total", "0", "tiny"] == 10
        assert counters["vllm:time_to_first_token_seconds_count", "0", "tiny"] == 2
        assert counters["kvspan_prefill_tokens_total", "decode"] == 80
        for replica in range(2):
            await served.routers.pop(replica).stop()
            assert await served.counters(1 - replica) == counters
            await served.start_router(replica)
            assert await served.counters(replica) == counters
        assert len({find_token(address) for address in served.grpc_addresses.values()}) == 1


@in_loop
async def test_routers_share_ports_only_with_their_own_deployment():
    async with group() as served:
        ports = await served.build_router(0).start()
        with pytest.raises(ConfigError, match=r"router\.http_port: cannot listen"):
            await served.build_router(0).start(ports)
        assert await served.build_router(1).start(ports, joins_others=True) == ports


@in_loop
async def test_a_producer_that_joins_through_one_router_serves_both():
    async with group(producer_token=producers.TOKEN, disaggregate="always") as served:
        views = []
        for replica in range(2):
            view = producers.Deployment(served.workers[0].folder, served.workers[0], None)
            view.router = served.routers[replica]
            view.address = served.grpc_addresses[replica]
            views.append(view)
        async with views[1].producer():
            await until(lambda: views[0].producers)
            assert views[0].producers == views[1].producers == {"prefill-1001": "ready"}
            assert (await views[0].check(tokens(70))).trace.prefill_worker == "prefill-1001"
            for router in served.routers.values():
                await router.drain("prefill-1001")
            drained = await served.routers[0].list_drained_producers()
            # As the supervisor does, so that the producer is still drained when it joins again.
            ports = (0, int(views[1].address.rpartition(":")[2]))
            await served.routers.pop(1).stop()
            await until(lambda: not views[0].producers)
            await served.start_router(1, ports, drained)
            await until(lambda: views[0].producers)
            assert views[0].producers == {"prefill-1001": "drained"}
        await until(lambda: not views[0].producers)

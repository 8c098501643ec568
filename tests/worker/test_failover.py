"""Answers that move between real workers must be the answers that they would have been."""

import asyncio
import contextlib
import time

import pytest

from kvspan.core.messages import Peer
from kvspan.core.settings import RouterSettings
from kvspan.router.client import AsyncClient
from kvspan.router.server import RouterServer, ServedModel
from support import zoo
from support.workers import SECRET, in_loop, node, tokens, until

NUM_TOKENS = 150
GREEDY = dict(max_tokens=NUM_TOKENS, temperature=0, logprobs=0, ignore_eos=True)
SAMPLED = GREEDY | dict(
    temperature=0.9,
    seed=7,
    frequency_penalty=0.5,
    repetition_penalty=1.2,
    min_tokens=NUM_TOKENS,
    n=2,
)


class Cluster:
    """A router with its client, and the workers that can be attached to it."""

    def __init__(self, folder, router, client, nodes):
        self.folder = folder
        self.router = router
        self.client = client
        self.nodes = nodes

    async def attach(self, *names):
        peers = []
        for name in names:
            role, index = name.split("-")
            peers.append(Peer(role, int(index), self.nodes[name].peer.address))
        await self.router.attach(peers)

    def ask(self, prompt, options):
        """Start a request. Return its task, and each choice's (token, logprob) pairs so far."""
        choices = [[] for _ in range(options.get("n", 1))]

        async def collect():
            async for reply in self.client.generate(prompt, **options):
                choices[reply.choice] += [(e.token_id, e.logprob) for e in reply.logprobs]

        return asyncio.create_task(collect()), choices

    async def _slow_down(self):
        """Slow the first decode worker down, so that no answer ends before it is disturbed."""
        while not self.nodes["decode-0"].worker.stop_reason:
            self.nodes["decode-0"].rank.device_queue.submit(time.sleep, 0.02)
            await asyncio.sleep(0.02)

    async def disturbed(self, successor, disturbance):
        """Begin answers on the one decode worker, and have them end on its successor."""
        task, undisturbed = self.ask(tokens(90), SAMPLED)
        await task
        slowing = asyncio.create_task(self._slow_down())
        greedy_task, (greedy,) = self.ask(tokens(100), GREEDY)
        sampled_task, sampled = self.ask(tokens(90), SAMPLED)
        await until(lambda: all(len(choice) >= 5 for choice in [greedy, *sampled]))
        await self.attach(successor)
        await disturbance()
        slowing.cancel()
        await asyncio.gather(greedy_task, sampled_task)
        assert len(greedy) == NUM_TOKENS
        zoo.judge(self.folder, tokens(100), *zip(*greedy, strict=True))
        assert sampled[0] != sampled[1]
        for moved, expected in zip(sampled, undisturbed, strict=True):
            assert [token for token, _ in moved] == [token for token, _ in expected]
            assert [p for _, p in moved] == pytest.approx([p for _, p in expected], abs=2e-3)
        await self.nodes[successor].idle()
        return self.router._dispatcher.recoveries


@contextlib.asynccontextmanager
async def cluster(family, options_by_name):
    folder = zoo.tiny(family, tokenizer=True, vocab_size=512)
    settings = RouterSettings(http_port=0, grpc_port=0, disaggregate="always")
    router = RouterServer(ServedModel("tiny", folder, 512, 512), settings, SECRET)
    async with contextlib.AsyncExitStack() as stack:
        nodes = {
            name: await stack.enter_async_context(node(folder, transport=True, **options))
            for name, options in options_by_name.items()
        }
        stack.push_async_callback(router.stop)
        _, port = await router.start()
        client = await stack.enter_async_context(AsyncClient(f"127.0.0.1:{port}"))
        yield Cluster(folder, router, client, nodes)


@in_loop
async def test_answers_outlive_a_worker_whose_step_fails():
    async with cluster("qwen3_5_text", {"prefill-0": {}, "decode-0": {}, "decode-1": {}}) as served:
        await served.attach("prefill-0", "decode-0")

        async def crash():
            served.nodes["decode-0"].rank.device_queue.submit(lambda: 1 / 0)

        recoveries = await served.disturbed("decode-1", crash)
        assert (recoveries["worker_lost"], recoveries["answer_resumed"]) == (1, 3)
        await served.nodes["prefill-0"].idle()


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@in_loop
async def test_a_drain_moves_spans_into_another_layout(family):
    async with cluster(family, {"decode-0": {}, "decode-1": {"tp": 2, "block_size": 32}}) as served:
        await served.attach("decode-0")

        async def drain():
            assert await served.router.drain("decode-0") == 3
            await served.nodes["decode-0"].idle()
            await served.router.detach("decode-0")

        recoveries = await served.disturbed("decode-1", drain)
        assert (recoveries["answer_drained"], recoveries["answer_resumed"]) == (3, 0)
        counters = served.nodes["decode-1"].counters
        assert (counters.prefix_pulls, counters.transfer_failures) == (3, 0)
        assert counters.prefill_tokens <= 3, "only each answer's last token is computed again"

"""Spans that leave layer by layer while their step runs, over real NIXL, judged by transformers."""

import asyncio
import contextlib
import threading
import time

import pytest

from kvspan.engine.step import MAX_CAPTURED_TOKENS
from kvspan.prefill.policy import LayerwisePolicy
from kvspan.transfer.protocol import Deadlines
from kvspan.transfer.remote import RemoteReader
from support import zoo
from support.workers import in_loop, pair, tokens, until

# One layer of a step takes most of a chunk, and a peer's quota holds two or three chunks.
SMALL = {"layerwise": True, "staging": "128KiB"}


class Chunks:
    """The cuts that a receiver has been offered, and those that it has read and had confirmed."""

    def __init__(self):
        self.offered = []
        self.fetched = []

    async def arrive_before(self, layer):
        """Check that some chunks end before a layer, and that those arrive, but no others."""
        await until(lambda: self.offered)
        early = {cut for cut in self.offered if cut.stop_layer <= layer}
        assert early, self.offered
        await until(lambda: len(self.fetched) >= len(early))
        assert set(self.fetched) == early

    def count_tokens(self, layer):
        cuts = [cut for cut in self.fetched if cut.first_layer <= layer < cut.stop_layer]
        return sum(cut.stop - cut.start for cut in cuts)


@pytest.fixture
def chunks(monkeypatch):
    chunks = Chunks()
    offer = RemoteReader.offer
    fetch = RemoteReader.fetch

    async def record_offer(reader):
        manifest, num_senders = await offer(reader)
        chunks.offered += [chunk.cut for chunk in manifest.chunks]
        return manifest, num_senders

    async def record_fetch(reader, chunk, rank_chunks, *arguments):
        await fetch(reader, chunk, rank_chunks, *arguments)
        chunks.fetched.append(rank_chunks[0].cut)

    monkeypatch.setattr(RemoteReader, "offer", record_offer)
    monkeypatch.setattr(RemoteReader, "fetch", record_fetch)
    return chunks


@contextlib.contextmanager
def stopped_before(node, layer, then=lambda: None):
    """Make a worker's steps wait before a layer, until the block ends or the event is set."""
    resume = threading.Event()

    def delay(method):
        def run(*arguments, **options):
            resume.wait()
            then()
            return method(*arguments, **options)

        return run

    for rank in node.ranks:
        for branch in rank.runner._model.branches:
            if branch.cached_layer == layer:
                branch.run_block = delay(branch.run_block)
                branch.add_and_normalise = delay(branch.add_and_normalise)
    try:
        yield resume
    finally:
        resume.set()


async def judge(node, call):
    await call
    zoo.judge(node.folder, call.prompt, call.tokens, call.logprobs)


@in_loop
async def test_early_layers_arrive_before_a_large_step_ends(chunks):
    """With the real threshold. Staging holds less than the span, so it is reused in the step."""
    length = MAX_CAPTURED_TOKENS + 52
    sizes = {"max_model_len": 2200, "max_batch_tokens": 4096, "staging": "1MiB"}
    async with pair(zoo.tiny("llama"), **sizes) as (prefill, decode):
        with stopped_before(prefill, layer=2):
            call = decode.ask(tokens(length + 1), 2, via=prefill)
            await chunks.arrive_before(layer=2)
            assert [chunks.count_tokens(layer) for layer in range(3)] == [length, length, 0]
            assert (prefill.rank.staging.progress.latest_step, call.messages) == (1, [])
        await judge(decode, call)
        assert prefill.rank.staging.progress.latest_step == 1
        assert (decode.counters.transfers, decode.counters.prefill_tokens) == (1, 1)


@pytest.mark.parametrize(
    ("family", "sender", "receiver"),
    [
        ("gemma3_text", {"tp": 2}, {"block_size": 32}),
        ("qwen3", {"tp": 4, "dcp": 2}, {}),
        ("qwen3_5_moe_text", {"pp": 2}, {"tp": 2}),
        ("kimi_linear", {"tp": 2, "pp": 3}, {"tp": 2, "dcp": 2}),
        ("glm5_next", {}, {"tp": 2, "pp": 2, "dcp": 2}),
        ("granitemoehybrid", {"tp": 2}, {}),
    ],
)
@in_loop
async def test_any_layout_sends_layer_by_layer(family, sender, receiver, chunks):
    options = {"layerwise": True, "staging": "64KiB", "max_batch_tokens": 128}
    async with pair(zoo.tiny(family), sender, receiver, **options) as (prefill, decode):
        with stopped_before(prefill, layer=2):
            call = decode.ask(tokens(129), via=prefill)
            await chunks.arrive_before(layer=2)
        await judge(decode, call)
        prompts = [tokens(2), tokens(33), tokens(260), tokens(129) + tokens(70)]
        await decode.check(prompts, via=prefill)
        assert (decode.counters.transfers, decode.counters.transfer_failures) == (5, 0)
        await prefill.idle()
        await decode.idle()


@in_loop
async def test_a_drafters_layers_follow_the_models(chunks):
    folder = zoo.tiny("qwen3")
    speculation = {"method": "draft_model", "model": str(folder)}
    async with pair(folder, speculation=speculation, **SMALL) as (prefill, decode):
        speculator = decode.worker.scheduler.speculator
        speculator.count_useful_drafts = lambda *_: speculator.max_drafts
        with stopped_before(prefill, layer=2):
            call = decode.ask(tokens(60), 20, via=prefill)
            await chunks.arrive_before(layer=2)
        await judge(decode, call)
        # The drafter is the model itself, so only a wrong cache would make it miss.
        assert decode.counters.accepted_tokens == decode.counters.draft_tokens > 0


@in_loop
async def test_no_later_step_overwrites_the_pages_of_a_slow_gather(monkeypatch):
    """The sender has room for one prompt, whose pages it frees once the gathers are queued."""
    sender = {"cache_size": "160KiB", "max_model_len": 72, "layerwise": True, "staging": "1MiB"}
    async with pair(zoo.tiny("qwen3"), sender, {"staging": "160KiB"}) as (
        prefill,
        decode,
    ):
        gather = prefill.rank.staging._gather

        def gather_slowly(*arguments):
            if "staging" in threading.current_thread().name:
                time.sleep(0.05)
            gather(*arguments)

        monkeypatch.setattr(prefill.rank.staging, "_gather", gather_slowly)
        await decode.check([tokens(65, seed) for seed in range(4)], 2, via=prefill)
        assert decode.counters.transfers == 4


@pytest.mark.parametrize("fault", ["fails", "freezes", "is cut off"])
@in_loop
async def test_a_sender_that_is_lost_in_the_middle_of_a_step(fault, chunks):
    sender = {"deadlines": Deadlines(heartbeat=99)}
    receiver = {"deadlines": Deadlines(silence=2)}
    async with pair(zoo.tiny("qwen3"), sender, receiver, **SMALL) as (prefill, decode):
        then = (lambda: 1 / 0) if fault == "fails" else (lambda: None)
        with stopped_before(prefill, layer=2, then=then) as resume:
            call = decode.ask(tokens(60), via=prefill)
            await chunks.arrive_before(layer=2)
            if fault == "fails":
                resume.set()
            elif fault == "is cut off":
                await prefill.service._server.stop(None)
            await judge(decode, call)
        assert chunks.count_tokens(layer=2) == 0
        assert (decode.counters.transfers, decode.counters.transfer_failures) == (0, 1)
        await decode.idle()
        await prefill.idle()


@in_loop
async def test_a_hang_up_in_the_middle_of_a_step_frees_both_workers(chunks):
    async with pair(zoo.tiny("qwen3"), **SMALL) as (prefill, decode):
        with stopped_before(prefill, layer=1):
            call = decode.ask(tokens(60), via=prefill)
            await chunks.arrive_before(layer=1)
            decode.worker.remove(call.request)
            await until(lambda: not prefill.worker.scheduler.running)
        await asyncio.gather(prefill.idle(), decode.idle())
        await decode.check([tokens(60), tokens(200)], via=prefill)
        assert decode.counters.transfer_failures == 0


@pytest.mark.parametrize(
    ("num_cached", "stop", "chunk_ends"),
    [
        (0, 8191, [0]),
        (0, 8300, [0, 6240]),  # a last step of 108 tokens would be one graph
        (0, 20_000, [0, 8192, 16_384]),
        (30_005, 31_000, [30_000]),  # what is cached need not wait for any layer
    ],
)
def test_chunks_end_with_steps_and_the_last_step_is_large(num_cached, stop, chunk_ends):
    policy = LayerwisePolicy(num_cached, stop, min_step_tokens=2049, max_step_tokens=8192)
    assert policy.chunk_ends == chunk_ends

"""Prefix reuse on real models and between real workers. Every hit is judged by transformers."""

import asyncio

import pytest

from kvspan.cache.keys import TokenChain
from kvspan.core import wire
from kvspan.core.messages import (
    AllBlocksCleared,
    BlockStored,
    Pause,
    PrefixSource,
    Resync,
    RoutingHints,
    SamplingParams,
    Submit,
)
from kvspan.core.prompt import Prompt
from kvspan.prefill.exporter import CachedExport
from kvspan.transfer.protocol import Deadlines
from support import zoo
from support.workers import SECRET, in_loop, node, pair, tokens, until

HYBRIDS = ["gemma3_text", "qwen3_5_text"]
KINDS = [*HYBRIDS, "llama", "mistral", "glm5_next", "granitemoehybrid", "llama4_text"]


async def count_cached(worker, prompt, count=8, **options):
    """Check the answer to a prompt, and return how many of its tokens were cached."""
    (call,) = await worker.check([prompt], count, **options)
    return call.trace.cached_tokens


def from_cache_of(worker, position):
    """Return the Submit fields that tell a worker to pull a prefix from this one."""
    return {"hints": RoutingHints(PrefixSource(worker.peer, position))}


def missing_bytes(group, start, stop):
    """Count the bytes of a group that a worker at `start` needs in order to resume at `stop`."""
    first_row = start // group.spec.stride
    rows = [row for row in group.spec.rows_needed(stop) if row >= first_row]
    return len(rows) * len(group.layers) * group.spec.row_bytes


@pytest.mark.parametrize("family", KINDS)
@in_loop
async def test_replays_turns_and_forks(family):
    async with node(zoo.tiny(family), block_size=48) as worker:
        for length in (95, 96, 97):
            prompt = tokens(length)
            assert await count_cached(worker, prompt) == 0
            assert await count_cached(worker, prompt) == length - 1
            assert await count_cached(worker, prompt + tokens(9)) >= length - 1

        history = tokens(53)
        for turn in range(3):
            (call,) = await worker.check([history], 21)
            assert call.trace.cached_tokens == (len(history) - 10 - 1 if turn else 0)
            history = history + call.tokens + tokens(10, turn)

        hits = [await count_cached(worker, tokens(150) + tokens(30, seed)) for seed in range(3)]
        assert (hits[0], hits[2]) == (0, 144)
        await worker.idle()


@pytest.mark.parametrize("family", HYBRIDS)
@in_loop
async def test_a_stop_token_does_not_enter_the_saved_state_of_its_reply(family):
    async with node(zoo.tiny(family)) as worker:
        rehearsed = (await worker.ask(tokens(30), 12, request={"salt": "other"})).tokens
        reply = (await worker.ask(tokens(30), 99, stop_token_ids=(rehearsed[-1],))).tokens
        assert 1 < len(reply) <= 12
        for continuation in ([*reply, 7, 8], [*reply[:-1], 7, 8]):
            assert await count_cached(worker, tokens(30) + continuation) == 30 + len(reply) - 1


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", {}),
        ("qwen3_5_text", {"pp": 2}),
        ("kimi_linear", {"tp": 2, "dcp": 2}),
        ("glm5_next", {"kv_dtype": "float32", "block_size": 32}),
    ],
)
@in_loop
async def test_evicted_prefixes_return_from_the_host(family, options):
    sizes = {"cache_size": "400KiB", "host_cache_size": "16MiB", "max_model_len": 200}
    async with node(zoo.tiny(family), **sizes, **options) as worker:
        for seed in range(22):
            await worker.ask(tokens(150, seed), 2)
        for seed in range(2):
            assert await count_cached(worker, tokens(150, seed) + tokens(5)) == 149
        assert worker.counters.host_hit_tokens == 2 * 149
        report = worker.service.report()
        assert 0 < report.host_usage <= 1
        assert report.counters.offloaded_bytes > 0


@pytest.mark.parametrize("family", [*HYBRIDS, "glm5_next", "llama"])
@in_loop
async def test_a_turn_moves_only_what_each_side_lacks(family):
    other = {"block_size": 32, "tp": 2}
    async with pair(zoo.tiny(family), {}, other) as (prefill, decode):
        (first,) = await decode.check([tokens(100)], 21, via=prefill)
        history = tokens(100) + first.tokens + tokens(10)
        computed = prefill.counters.prefill_tokens
        (second,) = await decode.check([history], via=prefill, request=from_cache_of(decode, 120))
        assert second.trace.cached_tokens == 120
        assert prefill.counters.prefill_tokens - computed == 10
        assert (prefill.counters.prefix_pulls, decode.counters.transfer_failures) == (1, 0)

        pulled = 0
        for group in decode.worker.pool.groups:
            assert second.trace.group_bytes[group.name] == missing_bytes(group, 120, 130)
            pulled += missing_bytes(group, 99, 120)
        assert prefill.counters.transfer_bytes == pulled

        assert await count_cached(decode, history, via=prefill) == len(history) - 1
        assert decode.counters.transfers == 2
        await prefill.idle()
        await decode.idle()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("moves", [False, True])
@in_loop
async def test_a_prefix_that_has_moved_is_evicted_before_an_older_one(family, moves):
    async with pair(zoo.tiny(family)) as (new, old):
        prompts = [tokens(161, seed) for seed in range(2)]
        for prompt in prompts:
            await old.ask(prompt, 1)
        request = {"hints": RoutingHints(PrefixSource(old.peer, 160, moves))}
        assert await count_cached(new, prompts[1] + tokens(9), request=request) == 160
        await old.idle()

        cache = old.worker.cache
        chains = [TokenChain(old.worker.config.identity, Prompt(prompt)) for prompt in prompts]
        while all(hits := [cache.match(chain, 160).position == 160 for chain in chains]):
            cache.device.evict()
        assert hits == [moves, not moves]


@in_loop
async def test_a_wrong_hint_costs_only_time(caplog):
    async with pair(zoo.tiny("qwen3_5_text")) as (prefill, decode):
        await decode.ask(tokens(100), 1)
        for prompt, extra in [(tokens(120), {}), (tokens(100) + tokens(20), {"salt": "other"})]:
            request = from_cache_of(decode, 99) | extra
            assert await count_cached(decode, prompt, via=prefill, request=request) == 0
        assert "these 99 tokens are not cached here" in caplog.text
        assert (prefill.counters.prefix_pulls, decode.counters.transfers) == (0, 2)


@in_loop
async def test_two_full_workers_can_pull_from_one_another():
    async with pair(zoo.tiny("gemma3_text"), max_batch_tokens=1) as (one, two):
        await asyncio.gather(one.check([tokens(40)], 1), two.check([tokens(40, 1)], 1))
        assert await asyncio.gather(
            count_cached(one, tokens(40, 1), request=from_cache_of(two, 39)),
            count_cached(two, tokens(40), request=from_cache_of(one, 39)),
        ) == [39, 39]


@in_loop
async def test_spans_that_cross_do_not_wait_for_each_others_staging():
    """Each span is larger than its sender's staging, and is staged before either side reads."""
    options = {"staging": "64KiB", "deadlines": Deadlines(lease=20)}
    async with pair(zoo.tiny("llama"), **options) as (one, two):
        await asyncio.gather(one.check([tokens(200)], 1), two.check([tokens(200, 1)], 1))
        for worker in (one, two):  # as in a cluster, where a worker has one name in both roles
            worker.service.peers.name = worker.peer.name
        assert await asyncio.gather(
            count_cached(one, tokens(200, 1), request=from_cache_of(two, 199)),
            count_cached(two, tokens(200), request=from_cache_of(one, 199)),
        ) == [199, 199]


@in_loop
async def test_an_export_that_leaves_no_room_is_waited_for():
    async with node(zoo.tiny("llama"), cache_size="144KiB", max_model_len=190) as worker:
        await worker.check([tokens(97)], 1)
        chain = TokenChain(worker.worker.config.identity, Prompt(tokens(97)[:96]))
        export = CachedExport.of(worker.worker, chain, 0)
        call = worker.ask(tokens(20), 150)
        await until(lambda: len(call.messages) > 96 - 20)
        export.release()
        await call
        zoo.judge(worker.folder, call.prompt, call.tokens, call.logprobs)
        assert worker.counters.preemptions == 0
        assert await count_cached(worker, call.prompt + call.tokens) == 169


@in_loop
async def test_a_fallback_steps_in_for_a_prefill_worker_that_is_gone():
    folder = zoo.tiny("gemma3_text")
    async with pair(folder) as (fallback, decode):
        async with node(folder, transport=True) as gone:
            pass
        await decode.check([tokens(90)], via=gone, request={"fallback_prefills": (fallback.peer,)})
        assert (decode.counters.transfer_failures, decode.counters.prefill_tokens) == (1, 1)
        assert fallback.counters.prefill_tokens == 89


@pytest.mark.parametrize("family", HYBRIDS)
@in_loop
async def test_a_paused_answer_goes_on_elsewhere_with_nothing_recomputed(family):
    sampled = {"temperature": 1.0, "seed": 3, "frequency_penalty": 0.4}
    async with pair(zoo.tiny(family), kernels="c") as (old, new):
        whole = await old.ask(tokens(50), 200, request={"salt": "other"}, **sampled)
        begun = old.ask(tokens(50), 200, **sampled)
        paused = asyncio.Event()
        await until(lambda: len(begun.messages) > 5)
        old.worker.pause(begun.request, paused.set)
        await paused.wait()
        request = from_cache_of(old, 49 + len(begun.tokens)) | {"output_tokens": begun.tokens}
        rest = await new.ask(tokens(50), 200, request=request, **sampled)
        assert begun.logprobs + rest.logprobs == whole.logprobs
        assert (new.counters.prefill_tokens, new.counters.prefix_pulls) == (0, 1)


@in_loop
async def test_a_router_hears_events_in_sequence_with_heartbeats_and_can_start_over():
    async with node(zoo.tiny("qwen3_5_text"), tp=2) as worker:
        channel = wire.WorkerChannel(worker.peer.address, SECRET)
        stream = channel.exchange()
        events = []

        async def listen(condition):
            while True:
                update = await stream.read()
                assert update.num_earlier_events == len(events)
                events.extend(update.events)
                if condition(update):
                    return

        await stream.write([Submit(1, Prompt(tokens(70)), SamplingParams(5))])
        await listen(lambda update: any(token.finish for token in update.tokens))
        assert isinstance(events[0], AllBlocksCleared)
        saved_states = [e.stop for e in events if isinstance(e, BlockStored) and e.groups == (0,)]
        assert saved_states == [64, 69, 74]
        before = len(events)
        keys = {key for event in events[1:] for key in event.keys}

        await stream.write([Resync()])
        await listen(lambda update: update.events)
        assert isinstance(events[before], AllBlocksCleared)
        assert {key for event in events[before + 1 :] for key in event.keys} == keys
        await listen(lambda update: update.rates and update.rates.prompt_tokens_per_second)

        await stream.write([Submit(2, Prompt(tokens(9)), SamplingParams(400))])
        await listen(lambda update: update.tokens)
        await stream.write([Pause(2)])
        await listen(lambda update: update.paused == [2])
        await worker.idle()
        await channel.close()

"""The prefix cache under the scheduler, on a rank that checks every row that is read."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvspan.cache.groups import build_groups
from kvspan.cache.keys import TokenChain
from kvspan.cache.pool import max_sequence_length
from kvspan.core.messages import RoutingHints, SamplingParams
from kvspan.engine.scheduler.request import PrefixState, Request, RequestStatus
from support.fake_rank import STOP, Bench, believe, scheduler_for, successor
from support.spans import attention, models, recurrent

KINDS = {
    "full": ((attention(1, 8),),),
    "sliding": ((attention(1, 8),), (attention(1, 8, reach="sliding", extent=24),)),
    "recurrent": ((attention(1, 8),), (recurrent(2, 8),)),
    "no growing group": ((recurrent(2, 8),),),
}
kinds = pytest.mark.parametrize("kind", KINDS)
hybrids = pytest.mark.parametrize("kind", list(KINDS)[1:])


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 9), k=length)


def ask(prompt, count=1, stops=(), **reuse):
    sampling = SamplingParams(count, stop_token_ids=stops)
    return Request(0, list(prompt), sampling, print, prefix=PrefixState(**reuse))


def bench_for(kind, block=16, size=1 << 20, budget=64, **options):
    return Bench(scheduler_for(build_groups(KINDS[kind], block), size, 4, budget, **options))


def account_for_every_page(bench):
    cache = bench.cache
    bench.flush()
    cache.announce(cache.take_unannounced())
    assert believe(bench.heard, cache.take_events()) == believe(set(), cache.resync_events())
    for tree in cache.trees:
        nodes = tree.nodes.values()
        kept = {page for node in nodes for page in node.pages}
        kept |= {p for node in nodes for pages in (node.checkpoint or {}).values() for p in pages}
        assert not any(tree.pool.in_use) and sum(tree.pool.allocated) == len(kept)
        assert not any(node.pins for node in nodes)
        while tree.evict():
            pass
        assert not tree.nodes and len(tree.pool._free_slabs) == tree.pool.slabs
    assert not believe(bench.heard, cache.take_events())


@settings(max_examples=150)
@given(
    models(),
    st.sampled_from([16, 16, 48]),
    st.integers(4, 70),
    st.integers(1, 3),
    st.floats(1, 4),
    st.sampled_from([0, 0, 0.5, 3]),
    st.integers(),
)
def test_any_traffic_reads_right_rows_and_loses_no_page(
    caches, block, budget, stages, room, host, seed
):
    rng, groups = random.Random(seed), build_groups(caches, block)
    size = max(group.page_bytes for group in groups)
    while min(max_sequence_length(groups, int(size * r), budget, 200) for r in (1, room)) < 200:
        size += size // 8
    tier = {"host_size": int(size * host), "watermark": rng.choice([0, 0.7, 1])}
    scheduler = scheduler_for(groups, int(size * room), 4, budget, stages, 64, **tier)
    bench, sequences, aborted = Bench(scheduler), [], set()

    for _ in range(20_000):
        if len(sequences) < 20 and rng.random() < 0.1:
            earlier = rng.choice(sequences).tokens if sequences else []
            prompt = earlier[: rng.choice([0, rng.randrange(200), 999, 999])]
            prompt = (prompt + text(rng.choice([0, 1, 30, 90]), rng.random()))[:160] or [3]
            hints = RoutingHints(fork=rng.randrange(len(prompt)))
            salt = rng.choice("aaab")
            sequences.append(ask(prompt, rng.randint(1, 40), (STOP,), salt=salt, hints=hints))
            sequences[-1].import_length = min(rng.choice([0, 0, 37, 999]), len(prompt) - 1)
            scheduler.add(sequences[-1])
        if sequences and rng.random() < 0.005:
            aborted.add(victim := rng.choice(sequences))
            scheduler.remove(victim)
        for sequence in list(scheduler.running):
            if sequence.status is RequestStatus.IMPORTING and rng.random() < 0.5:
                bench.complete_import(sequence)
        if len(bench.flight) <= stages:
            step = bench.advance().step
            assert sum(step.counts) == len(step.ids) <= budget
            assert stages == 1 or not step.fed
        if rng.random() < 0.7:
            bench.apply()
        slots = [
            n for n, g in zip(scheduler.pool.num_in_use, groups, strict=True) if g.is_recurrent
        ]
        assert all(count == len(scheduler.running) for count in slots)
        if len(sequences) == 20 and all(s.stage is RequestStatus.FINISHED for s in sequences):
            break

    for sequence in set(sequences) - aborted:
        assert sequence.finish
        for position in range(sequence.prompt_length, len(sequence.tokens)):
            assert sequence.tokens[position] == successor(sequence.tokens[:position])
    bench.finish()
    account_for_every_page(bench)


@kinds
@pytest.mark.parametrize("block", [16, 128])
@pytest.mark.parametrize("length", [127, 128, 129])
def test_a_replay_and_a_sequel_hit_wherever_chunks_were_cut(kind, block, length):
    for budget in (5, 16, 50, 512):
        bench, prompt = bench_for(kind, block, budget=budget), text(length)
        assert bench.finish(ask(prompt)).cached_tokens == 0
        assert bench.finish(ask(prompt)).cached_tokens == length - 1
        assert bench.finish(ask(prompt + text(9, 1))).cached_tokens == length
        altered = bench.finish(ask(prompt[:-1] + [1] * 9)).cached_tokens
        assert altered == length - 1
        boundary = (length - 1) // 16 * 16
        assert bench.finish(ask(prompt[:boundary] + [2] * 9)).cached_tokens == boundary
        assert bench.finish(ask(prompt, salt="other")).cached_tokens == 0
        account_for_every_page(bench)


@kinds
def test_the_next_turn_resumes_at_the_end_of_the_reply(kind):
    bench, history, endings = bench_for(kind), text(70), set()
    for turn in range(8):
        reply = bench.finish(ask(history, 25, (STOP,)))
        assert reply.cached_tokens == (len(history) - 11 - 1 if turn else 0)
        history = reply.tokens + text(11, turn)
        endings.add(reply.finish)
    assert endings == {"stop", "length"}


@hybrids
def test_a_fork_gets_a_checkpoint_from_a_hint_or_from_the_second_prompt(kind):
    shared = text(200)
    prompts = [shared + text(50, seed) for seed in (1, 2, 3)]
    hinted = bench_for(kind)
    assert hinted.finish(ask(prompts[0], hints=RoutingHints(fork=200))).cached_tokens == 0
    assert hinted.finish(ask(prompts[1])).cached_tokens == 192
    alone = bench_for(kind)
    assert [alone.finish(ask(prompt)).cached_tokens for prompt in prompts] == [0, 0, 192]


@hybrids
def test_the_interval_bounds_what_an_edit_costs(kind):
    bench = bench_for(kind, interval=64)
    whole = bench.finish(ask(text(150), 150)).tokens
    for edit in (63, 100, 149, 200, 290):
        cached = bench.finish(ask([*whole[:edit], 8, 8, 8, 1])).cached_tokens
        assert edit // 64 * 64 <= cached <= edit + 3


@kinds
def test_prompts_that_arrive_together_compute_their_prefix_once(kind):
    bench = bench_for(kind)
    bench.finish(*[ask(text(320) + text(20, seed)) for seed in (1, 2, 3)], ask(text(5, 4)))
    assert bench.scheduler.counters.prefill_tokens == 320 + 3 * 20 + 5


@kinds
def test_requests_that_share_a_prefix_need_room_for_it_once(kind):
    bench, shared = bench_for(kind, size=64 << 10), text(600)
    bench.finish(ask(shared, hints=RoutingHints(fork=600)))
    for seed in (1, 2, 3):
        bench.scheduler.add(ask(shared + text(5, seed), 9))
    bench.advance()
    assert len(bench.scheduler.running) == 3


@kinds
@pytest.mark.parametrize("watermark", [0, 1])
def test_evicted_prefixes_return_from_the_host(kind, watermark):
    size = 24 << 10
    bench = bench_for(kind, size=size, host_size=1 << 20, watermark=watermark)
    prompts = [text(150, seed) for seed in range(20)]
    bench.finish(ask(prompts[0]))
    assert bool(bench.cache.host.offloaded_bytes) == (watermark == 0)
    for prompt in prompts[1:]:
        bench.finish(ask(prompt))
    assert all(bench.finish(ask(prompt)).cached_tokens == 149 for prompt in prompts[:5])
    assert bench.scheduler.counters.host_hit_tokens == 5 * 149
    account_for_every_page(bench)


@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
def test_a_hit_may_be_part_device_and_part_host(kind):
    bench, short = bench_for(kind, host_size=1 << 20, watermark=0), text(100)
    bench.finish(ask(long := short + text(100, 1)))
    bench.cache.clear()
    bench.finish(ask(short))
    match = bench.cache.match(TokenChain("model", "", long), 199)
    assert (match.position, match.on_host, match.device.stop) == (199, True, 100)
    assert bench.finish(ask(long, 5)).cached_tokens == 199


def test_a_prefix_is_announced_only_when_its_step_has_ended():
    bench = bench_for("recurrent", budget=512)
    bench.scheduler.add(ask(text(100), 5))
    bench.advance()
    assert bench.cache.device.nodes and not bench.cache.take_events()
    bench.apply()
    assert {groups for _, groups, _ in bench.heard} == {(0,), (1,)}


def test_keys_depend_on_model_salt_and_every_token_and_never_change():
    tokens = list(range(40))
    chains = [("m", "", tokens), ("n", "", tokens), ("m", "s", tokens), ("", "m", tokens)]
    chains.append(("m", "", [1, *tokens[1:]]))
    keys = [TokenChain(*chain).key(stop) for chain in chains for stop in (16, 32, 39, 40)]
    assert len(set(keys)) == len(keys)
    assert keys[3].hex()[:16] == "75c3f72f5595c19a"

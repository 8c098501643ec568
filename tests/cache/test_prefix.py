"""The prefix cache under the scheduler, on a fake rank that checks every row that is read."""

import random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvspan.cache.groups import build_groups
from kvspan.cache.keys import TokenChain
from kvspan.cache.pool import max_sequence_length
from kvspan.cache.retention import state_cost_in_tokens
from kvspan.cache.save_points import MAX_STEP_SAVES
from kvspan.cache.tree import PrefixNode
from kvspan.core.messages import RoutingHints, SamplingParams
from kvspan.core.prompt import Prompt
from kvspan.decode.policy import DecodePolicy
from kvspan.engine.scheduler.request import PrefixState, Request, RequestStatus
from kvspan.engine.scheduler.scheduler import Scheduler
from kvspan.engine.step import PENDING_TOKEN
from support.fake_rank import STOP, Bench, believe, scheduler_for, successor
from support.spans import attention, models, recurrent

KINDS = {
    "full": ((attention(1, 8),),),
    "sliding": ((attention(1, 8),), (attention(1, 8, reach="sliding", extent=24),)),
    "recurrent": ((attention(1, 8),), (recurrent(2, 8),)),
    "no full group": ((recurrent(2, 8),),),
}
kinds = pytest.mark.parametrize("kind", KINDS)
hybrids = pytest.mark.parametrize("kind", list(KINDS)[1:])


def random_tokens(length, seed=0):
    return random.Random(seed).choices(range(3, 9), k=length)


def make_request(prompt, max_tokens=1, stop_ids=(), **prefix_state):
    sampling = SamplingParams(max_tokens, stop_token_ids=stop_ids)
    return Request(
        0, list(prompt), sampling, DecodePolicy(), print, prefix=PrefixState(**prefix_state)
    )


def bench_for(kind, block_size=16, size=1 << 20, token_budget=64, **options):
    return Bench(
        scheduler_for(build_groups(KINDS[kind], block_size), size, 4, token_budget, **options)
    )


def account_for_every_page(bench):
    cache = bench.cache
    bench.flush()
    cache.announce(cache.take_unannounced())
    assert believe(bench.heard, cache.take_events()) == believe(set(), cache.resync_events())
    for tree in cache.trees:
        nodes = tree.nodes.values()
        kept = {page for node in nodes for page in node.pages}
        for node in nodes:
            kept.update(*(node.saved_state or {}).values())
        assert not any(tree.pool.num_in_use) and sum(tree.pool.num_allocated) == len(kept)
        assert not any(node.num_pins for node in nodes)
        while tree.evict():
            pass
        assert not tree.nodes and len(tree.pool._free_slabs) == tree.pool.num_slabs
    assert not believe(bench.heard, cache.take_events())


TRAFFIC = st.fixed_dictionaries(
    {
        "caches": models(),
        "block_size": st.sampled_from([16, 16, 48]),
        "token_budget": st.integers(4, 70),
        "num_stages": st.integers(1, 3),
        "room": st.floats(1, 4),
        "interval": st.sampled_from([16, 64]),
        "host": st.sampled_from([0, 0, 0.5, 3]),
        "seed": st.integers(),
    }
)


@settings(max_examples=80)
@given(TRAFFIC)
def test_any_traffic_reads_right_rows_and_loses_no_page(traffic):
    run_traffic(**traffic)


@settings(max_examples=30)
@given(TRAFFIC)
def test_the_fast_path_for_decode_schedules_the_same_steps_as_the_general_one(traffic):
    with mock.patch.object(Scheduler, "_find_fast_path_end", return_value=0):
        general = run_traffic(**traffic)
    assert run_traffic(**traffic) == general


def run_traffic(caches, block_size, token_budget, num_stages, room, interval, host, seed):
    """Check every answer and every page. Return each step, with what was cached after it."""
    history = []
    rng = random.Random(seed)
    groups = build_groups(caches, block_size)
    size = max(group.page_bytes for group in groups)
    while (
        min(max_sequence_length(groups, int(size * r), token_budget, 200) for r in (1, room)) < 200
    ):
        size += size // 8
    tier = {"host_size": int(size * host), "watermark": rng.choice([0, 0.7, 1])}
    scheduler = scheduler_for(
        groups, int(size * room), 4, token_budget, num_stages, interval, **tier
    )
    bench = Bench(scheduler)
    requests = []
    aborted = set()

    for _ in range(20_000):
        if len(requests) < 20 and rng.random() < 0.1:
            earlier = rng.choice(requests).tokens if requests else []
            prompt = earlier[: rng.choice([0, rng.randrange(200), 999, 999])]
            prompt = (prompt + random_tokens(rng.choice([0, 1, 30, 90]), rng.random()))[:160] or [3]
            hints = RoutingHints(fork=rng.randrange(len(prompt)))
            salt = rng.choice("aaab")
            requests.append(
                make_request(prompt, rng.randint(1, 40), (STOP,), salt=salt, hints=hints)
            )
            requests[-1].import_length = min(rng.choice([0, 0, 37, 999]), len(prompt) - 1)
            scheduler.add(requests[-1])
        if requests and rng.random() < 0.005:
            victim = rng.choice(requests)
            aborted.add(victim)
            scheduler.remove(victim)
        for request in list(scheduler.running):
            if request.status is RequestStatus.IMPORTING and rng.random() < 0.5:
                bench.complete_import(request)
        if len(bench.flight) <= num_stages:
            step = bench.advance().step
            history.append((step, set(bench.cache.device.nodes)))
            assert sum(step.num_scheduled) == len(step.token_ids) <= token_budget
            assert num_stages == 1 or PENDING_TOKEN not in step.token_ids
        if rng.random() < 0.7:
            bench.apply()
        state_pages = [
            n for n, g in zip(scheduler.pool.num_in_use, groups, strict=True) if g.is_recurrent
        ]
        assert all(count == len(scheduler.running) for count in state_pages)
        if len(requests) == 20 and all(r.status is RequestStatus.FINISHED for r in requests):
            break

    for request in set(requests) - aborted:
        assert request.finish_reason
        for position in range(request.prompt_length, len(request.tokens)):
            assert request.tokens[position] == successor(request.tokens[:position])
    bench.finish()
    account_for_every_page(bench)
    return history


@kinds
@pytest.mark.parametrize("block_size", [16, 128])
@pytest.mark.parametrize("length", [127, 128, 129])
def test_a_repeated_or_extended_prompt_hits_wherever_chunks_were_cut(kind, block_size, length):
    for token_budget in (5, 16, 50, 512):
        bench = bench_for(kind, block_size, token_budget=token_budget)
        prompt = random_tokens(length)
        assert bench.finish(make_request(prompt)).cached_tokens == 0
        assert bench.finish(make_request(prompt)).cached_tokens == length - 1
        assert bench.finish(make_request(prompt + random_tokens(9, 1))).cached_tokens == length
        altered = bench.finish(make_request(prompt[:-1] + [1] * 9)).cached_tokens
        assert altered == length - 1
        boundary = (length - 1) // 16 * 16
        assert bench.finish(make_request(prompt[:boundary] + [2] * 9)).cached_tokens == boundary
        assert bench.finish(make_request(prompt, salt="other")).cached_tokens == 0
        account_for_every_page(bench)


@kinds
def test_the_next_turn_resumes_at_the_end_of_the_reply(kind):
    bench = bench_for(kind)
    history = random_tokens(70)
    endings = set()
    for turn in range(8):
        reply = bench.finish(make_request(history, 25, (STOP,)))
        assert reply.cached_tokens == (len(history) - 11 - 1 if turn else 0)
        history = reply.tokens + random_tokens(11, turn)
        endings.add(reply.finish_reason)
    assert endings == {"stop", "length"}


@hybrids
def test_a_fork_gets_a_saved_state_from_a_hint_or_from_the_second_prompt(kind):
    shared = random_tokens(200)
    prompts = [shared + random_tokens(50, seed) for seed in (1, 2, 3)]
    hinted = bench_for(kind)
    assert hinted.finish(make_request(prompts[0], hints=RoutingHints(fork=200))).cached_tokens == 0
    assert hinted.finish(make_request(prompts[1])).cached_tokens == 192
    alone = bench_for(kind)
    assert [alone.finish(make_request(prompt)).cached_tokens for prompt in prompts] == [0, 0, 192]


@hybrids
def test_the_interval_bounds_what_an_edit_costs(kind):
    bench = bench_for(kind, interval=64)
    whole = bench.finish(make_request(random_tokens(150), 150)).tokens
    for edit in (63, 100, 149, 200, 290):
        cached = bench.finish(make_request([*whole[:edit], 8, 8, 8, 1])).cached_tokens
        assert edit // 64 * 64 <= cached <= edit + 3


@kinds
def test_prompts_that_arrive_together_compute_their_prefix_once(kind):
    bench = bench_for(kind)
    bench.finish(
        *[make_request(random_tokens(320) + random_tokens(20, seed)) for seed in (1, 2, 3)],
        make_request(random_tokens(5, 4)),
    )
    assert bench.scheduler.counters.prefill_tokens == 320 + 3 * 20 + 5


@kinds
def test_requests_that_share_a_prefix_need_room_for_it_once(kind):
    bench = bench_for(kind, size=64 << 10)
    shared = random_tokens(600)
    bench.finish(make_request(shared, hints=RoutingHints(fork=600)))
    for seed in (1, 2, 3):
        bench.scheduler.add(make_request(shared + random_tokens(5, seed), 9))
    bench.advance()
    assert len(bench.scheduler.running) == 3


@kinds
@pytest.mark.parametrize("watermark", [0, 1])
def test_evicted_prefixes_return_from_the_host(kind, watermark):
    size = 4 << 10 if kind == "no full group" else 24 << 10
    bench = bench_for(kind, size=size, host_size=1 << 20, watermark=watermark)
    prompts = [random_tokens(150, seed) for seed in range(20)]
    bench.finish(make_request(prompts[0]))
    assert bool(bench.cache.host.offloaded_bytes) == (watermark == 0)
    for prompt in prompts[1:]:
        bench.finish(make_request(prompt))
    assert all(bench.finish(make_request(prompt)).cached_tokens == 149 for prompt in prompts[:5])
    assert bench.scheduler.counters.host_hit_tokens == 5 * 149
    account_for_every_page(bench)


@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
def test_a_hit_may_be_part_device_and_part_host(kind):
    bench = bench_for(kind, host_size=1 << 20, watermark=0)
    short = random_tokens(100)
    long = short + random_tokens(100, 1)
    bench.finish(make_request(long))
    bench.cache.clear()
    bench.finish(make_request(short))
    match = bench.cache.match(TokenChain("model", Prompt(long)), 199)
    assert (match.position, match.on_host, match.device_node.stop) == (199, True, 100)
    assert bench.finish(make_request(long, 5)).cached_tokens == 199


@hybrids
def test_a_hit_is_divided_among_the_tiers_by_the_bytes_that_each_supplies(kind):
    bench = bench_for(kind, host_size=1 << 20, watermark=0)
    shared = random_tokens(320)
    prompts = [shared + random_tokens(40, seed) for seed in (1, 2, 3)]
    bench.finish(make_request(prompts[0], hints=RoutingHints(fork=320)))
    bench.cache.clear()
    bench.finish(make_request(prompts[1]))  # Now only the host has the fork's saved state.
    counters = bench.scheduler.counters
    counters.host_hit_tokens = 0
    assert bench.finish(make_request(prompts[2])).cached_tokens == 320
    assert counters.device_hit_tokens + counters.host_hit_tokens == 320
    if kind == "no full group":
        bench.finish(make_request(prompts[0]))
        assert counters.device_hit_tokens == 0
    else:
        state_tokens = state_cost_in_tokens(bench.cache.pool.groups)
        assert counters.host_hit_tokens == round(320 * state_tokens / (320 + state_tokens)) > 0


def test_a_prefix_that_the_host_cannot_hold_is_evicted_in_linear_time():
    (group,) = build_groups(KINDS["full"], 16)
    num_units = 128
    bench = bench_for(
        "full",
        size=(num_units + 1) * group.page_bytes,
        token_budget=4096,
        host_size=8 * group.page_bytes,
    )
    prompt = random_tokens(16 * num_units)
    bench.finish(make_request(prompt))
    path_to_root = PrefixNode.path_to_root
    visited = []

    def record_visits(node, above=0):
        for ancestor in path_to_root(node, above):
            visited.append(ancestor)
            yield ancestor

    with mock.patch.object(PrefixNode, "path_to_root", record_visits):
        bench.cache.clear()
    assert len(visited) <= num_units
    assert bench.finish(make_request(prompt)).cached_tokens == 8 * 16


def test_the_host_evicts_nothing_for_a_prefix_that_it_cannot_hold():
    attention_group, _ = build_groups(KINDS["recurrent"], 16)
    bench = bench_for("recurrent", host_size=32 * attention_group.page_bytes)
    short = random_tokens(16 * 16 + 1)
    other = random_tokens(33, 1)
    for prompt in (short, other, short + random_tokens(20 * 16, 2)):
        bench.finish(make_request(prompt))
        bench.cache.clear()
    assert bench.finish(make_request(other)).cached_tokens == 32
    account_for_every_page(bench)


def saved_positions(bench):
    return sorted(node.stop for node in bench.cache.device.nodes.values() if node.saved_state)


@hybrids
def test_a_prompt_is_one_step_and_leaves_every_state(kind):
    bench = bench_for(kind, token_budget=512, interval=128)
    bench.scheduler.add(make_request(random_tokens(256), 5, hints=RoutingHints(fork=40)))
    assert bench.advance().step.num_scheduled == [256]
    assert saved_positions(bench) == [32, 128, 240, 255, 256]


def test_a_chunk_is_cut_only_where_a_step_can_save_no_more_states():
    bench = bench_for("recurrent", token_budget=512, interval=16)
    bench.scheduler.add(make_request(random_tokens(200), 5))
    first = 16 * (MAX_STEP_SAVES + 1)
    assert [bench.advance().step.num_scheduled for _ in "12"] == [[first], [200 - first]]
    assert saved_positions(bench) == [*range(16, 200, 16), 199]


def test_a_fork_is_saved_in_a_step_that_is_already_planned():
    bench = bench_for("recurrent", token_budget=512)
    bench.finish(*[make_request(random_tokens(320) + random_tokens(20, n)) for n in (1, 2, 3)])
    assert bench.scheduler.counters.prefill_tokens == 320 + 3 * 20


@pytest.mark.parametrize(("num_spare", "expected"), [(0, []), (1, [32]), (2, [32, 39])])
def test_a_full_pool_saves_the_best_states_that_fit_and_delays_no_prompt(num_spare, expected):
    (group,) = build_groups(KINDS["no full group"], 16)
    bench = bench_for("no full group", size=(1 + num_spare) * group.page_bytes)
    prompt = random_tokens(40)
    bench.scheduler.add(make_request(prompt, 5))
    assert bench.advance().step.num_scheduled == [40]
    assert saved_positions(bench) == expected
    bench.finish()
    assert bench.scheduler.counters.preemptions == 0
    bench.finish(make_request(prompt, 5))  # The rank checks whatever this resumes from.
    account_for_every_page(bench)


def test_a_step_that_is_never_queued_leaves_no_state_and_loses_no_page():
    bench = bench_for("recurrent")
    request = make_request(random_tokens(40))
    bench.scheduler.add(request)
    assert bench.scheduler.schedule().step.save_offsets == {0: [32, 39]}
    request.prefix.enabled = False
    bench.scheduler.remove(request)
    assert not saved_positions(bench)
    account_for_every_page(bench)


def test_a_prefix_is_announced_only_when_its_step_has_ended():
    bench = bench_for("recurrent", token_budget=512)
    bench.scheduler.add(make_request(random_tokens(100), 5))
    bench.advance()
    assert bench.cache.device.nodes and not bench.cache.take_events()
    bench.apply()
    assert {groups for _, groups, _ in bench.heard} == {(0,), (1,)}


def test_keys_depend_on_model_salt_and_every_token_and_never_change():
    tokens = list(range(40))
    chains = [("m", "", tokens), ("n", "", tokens), ("m", "s", tokens), ("", "m", tokens)]
    chains.append(("m", "", [1, *tokens[1:]]))
    keys = [
        TokenChain(model, Prompt(ids, salt)).key(stop)
        for model, salt, ids in chains
        for stop in (16, 32, 39, 40)
    ]
    assert len(set(keys)) == len(keys)
    assert keys[3].hex()[:16] == "75c3f72f5595c19a"

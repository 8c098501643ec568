"""Which saved states a full cache keeps, on a fake rank that checks every row that is read."""

import random

import pytest

from kvspan.cache.groups import build_groups
from kvspan.cache.retention import default_state_interval, state_cost_in_tokens
from kvspan.core.messages import RoutingHints, SamplingParams
from kvspan.decode.policy import DecodePolicy
from kvspan.engine.scheduler.request import PrefixState, Request
from support.fake_rank import Bench, scheduler_for
from support.spans import attention, recurrent

GROUPS = build_groups(((attention(1, 8),), (recurrent(32, 16),)), 16)
STATE_TOKENS = state_cost_in_tokens(GROUPS)
LENGTH = 16 * int(STATE_TOKENS / 8) + 7  # twice a state's size


def text(length, seed):
    return random.Random(seed).choices(range(3, 9), k=length)


def bench_with_room_for(num_prompts, interval=0):
    """Each prompt has room for one state, and the running one for two more."""
    token_bytes = GROUPS[0].page_bytes / 16
    size = token_bytes * (num_prompts * (LENGTH + STATE_TOKENS) + 3 * STATE_TOKENS)
    return Bench(scheduler_for(GROUPS, int(size), 4, 4096, interval=interval))


def ask(bench, prompt, **hints):
    prefix = PrefixState(hints=RoutingHints(**hints))
    request = Request(0, list(prompt), SamplingParams(3), DecodePolicy(), print, prefix=prefix)
    return bench.finish(request)


def kept_positions(bench):
    nodes = bench.cache.device.nodes.values()
    return sorted(node.stop for node in nodes if node.saved_state and not node.is_spare)


@pytest.mark.parametrize("interval", [0, 256])
def test_every_prompt_keeps_one_state_before_any_keeps_two(interval):
    bench = bench_with_room_for(4, interval)
    prompts = [text(LENGTH, seed) for seed in range(4)]
    for prompt in prompts:
        ask(bench, prompt)
    for prompt in prompts:
        assert ask(bench, prompt + text(5, 9)).cached_tokens >= LENGTH - 16


@pytest.mark.parametrize("repeats_the_answer", [True, False])
def test_a_later_turn_outdates_the_states_before_it(repeats_the_answer):
    bench = bench_with_room_for(9)
    history = text(LENGTH, 0)
    for turn in range(3):
        prompt = history
        reply = ask(bench, prompt)
        history = (reply.tokens if repeats_the_answer else prompt[:-2]) + text(200, turn)
    nodes = bench.cache.device.nodes.values()
    valued = [node for node in nodes if node.saved_state and not node.is_spare and node.worth > 0.1]
    assert [node.stop for node in valued] == [(len(prompt) - 1) // 16 * 16]


def test_a_fork_outlasts_the_turns_that_pass_it():
    bench = bench_with_room_for(9)
    shared = text(LENGTH - 7, 0)
    ask(bench, shared + text(100, 1), fork=len(shared))
    second = ask(bench, shared + text(100, 2))
    ask(bench, second.tokens + text(100, 3))
    assert len(shared) in kept_positions(bench)


def test_an_outdated_state_that_is_used_again_is_kept():
    bench = bench_with_room_for(9)
    first = text(LENGTH - 7, 0)
    ask(bench, [*first, 1])
    ask(bench, first + text(200, 1))
    assert len(first) not in kept_positions(bench)
    assert ask(bench, first + text(200, 2)).cached_tokens >= len(first)
    assert len(first) in kept_positions(bench)


def test_a_retention_priority_outlasts_as_many_turnovers_and_no_more():
    hits = []
    for priority, num_others in ((0, 8), (3, 8), (3, 30)):
        bench = bench_with_room_for(4)
        for seed in range(100, 104):
            ask(bench, text(LENGTH, seed))
        ask(bench, text(LENGTH, 0), retention_priority=priority)
        for seed in range(num_others):
            ask(bench, text(LENGTH, seed + 1))
        hits.append(ask(bench, text(LENGTH, 0)).cached_tokens > 0)
    assert hits == [False, True, False]


def test_a_retention_priority_counts_in_full_on_a_cache_that_is_still_empty():
    bench = bench_with_room_for(8)
    ask(bench, text(LENGTH, 0), retention_priority=3)
    for seed in range(1, 13):
        ask(bench, text(LENGTH, seed))
    assert ask(bench, text(LENGTH, 0)).cached_tokens >= LENGTH - 16


def test_a_retention_priority_counts_for_a_prompt_that_is_sent_again():
    bench = bench_with_room_for(8)
    ask(bench, text(LENGTH, 0))
    assert ask(bench, text(LENGTH, 0), retention_priority=3).cached_tokens == LENGTH - 1
    for seed in range(1, 13):
        ask(bench, text(LENGTH, seed))
    assert ask(bench, text(LENGTH, 0)).cached_tokens >= LENGTH - 16


def test_two_choices_of_one_turn_make_no_fork():
    bench = bench_with_room_for(9)
    turn = ask(bench, text(LENGTH, 0)).tokens + text(30, 1)
    bench.finish(*[Request(0, list(turn), SamplingParams(3), DecodePolicy(), print) for _ in "ab"])
    assert not any(node.is_fork for node in bench.cache.device.nodes.values())


def test_the_default_interval_follows_the_size_of_a_state():
    assert 4 * STATE_TOKENS <= default_state_interval(GROUPS) < 8 * STATE_TOKENS
    small_window = ((attention(1, 8),), (attention(1, 8, reach="sliding", extent=24),))
    assert default_state_interval(build_groups(small_window, 16)) == 1024

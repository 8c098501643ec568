"""Short prompts pass long ones, and the long ones do not starve."""

from kvspan.cache.groups import build_groups
from kvspan.core.messages import SamplingParams
from kvspan.decode.policy import DecodePolicy
from kvspan.engine.scheduler.request import PrefixState, Request, RequestStatus
from support.fake_rank import Bench, scheduler_for
from support.spans import attention

GROUPS = build_groups(((attention(1, 8),),), 16)


def make_bench(num_pages=1000):
    return Bench(scheduler_for(GROUPS, num_pages * GROUPS[0].page_bytes, max_running=8, budget=64))


def add(bench, length, salt, max_tokens=1):
    sampling = SamplingParams(max_tokens)
    request = Request(0, [3] * length, sampling, DecodePolicy(), print, prefix=PrefixState(salt))
    bench.scheduler.add(request)
    return request


def step(bench):
    """Run one step, and return the tokens that it gave each request."""
    batch = bench.advance()
    bench.apply()
    return dict(zip(batch.requests, batch.step.num_scheduled, strict=True))


def test_a_short_prompt_passes_running_and_waiting_long_ones():
    bench = make_bench()
    long = [add(bench, 900, salt=str(n)) for n in range(30)]
    assert step(bench) == {long[0]: 64}
    medium = add(bench, 300, "medium")
    assert step(bench) == {long[0]: 33, medium: 31}
    short = add(bench, 20, "short")
    assert step(bench) == {long[0]: 32, medium: 12, short: 20}
    assert short.finish_reason


def test_prompts_of_like_length_keep_their_order():
    bench = make_bench()
    first = add(bench, 300, "a")
    add(bench, 200, "b")
    assert [step(bench) for _ in range(4)] == [{first: 64}] * 4


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    bench = make_bench()
    add(bench, 640, "chat")
    bench.finish()
    long = add(bench, 600, "other")
    step(bench)
    next_turn = add(bench, 650, "chat")
    assert step(bench) == {long: 54, next_turn: 10}


def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_each_step():
    bench = make_bench()
    long = add(bench, 960, "long")
    for index in range(32):
        for n in range(4):
            add(bench, 20, salt=f"{index} {n}")
        step(bench)
    assert long.finish_reason


def test_short_prompts_take_the_pages_that_a_long_one_waits_for_only_up_to_its_length():
    bench = make_bench(num_pages=40)
    stream = add(bench, 300, "stream", max_tokens=60)
    while len(stream.tokens) == 300:
        step(bench)
    long = add(bench, 400, "long")
    short = [add(bench, 40, salt=str(n)) for n in range(20)]
    for _ in range(40):
        step(bench)
    assert long.status is RequestStatus.WAITING
    assert sum(request.finish_reason is not None for request in short) == 10
    bench.finish()
    assert all(request.finish_reason for request in [long, *short])
    assert bench.scheduler.counters.preemptions == 0

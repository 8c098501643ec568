"""The autoscaling policy, on samples of a load whose needs are known."""

import itertools
import random
from dataclasses import replace

import pytest

from kvspan.cluster.autoscale.policy import (
    HISTORY_SAMPLES,
    SAMPLES_PER_WINDOW,
    RoleState,
    decide,
    measure_cache_worth,
)
from kvspan.core.errors import ConfigError
from kvspan.core.messages import Peer
from kvspan.core.settings import AutoscaleSettings, parse_settings
from kvspan.router.placement.meter import LoadSample, WorkerLoad

BOTH = AutoscaleSettings(prefill={"min": 1, "max": 20}, decode={"min": 1, "max": 20})
MAX_RUNNING = 100
SPEED = 10_000


def sample(counts, prompt_load=0.0, answers=0, token_ms=10, cache_per_answer=0.0):
    """Describe a second in which `prompt_load` workers' worth of short prompts came."""
    streaming = min(answers, counts["decode"] * MAX_RUNNING)
    workers = []
    for role, count in counts.items():
        for replica in range(count):
            own = answers // count if role == "decode" else 0
            load = WorkerLoad(
                peer=Peer(role, replica, ""),
                answers=own,
                waiting=max(0, own - MAX_RUNNING),
                queued_tokens=0,
                cache_usage=own * cache_per_answer,
                prompt_tokens_per_second=SPEED,
                hit_tokens=replica,
            )
            workers.append(load)
    num_tokens = int(prompt_load * SPEED)
    completion_tokens = int(1000 * streaming / token_ms)
    return LoadSample(1.0, workers, streaming, num_tokens // 100, num_tokens, completion_tokens)


def run(loads, settings=BOTH, counts=(1, 1), max_gpus=None, prefill_gpus=1):
    """Follow the policy through these loads, and return its (prefill, decode) after each."""
    counts = dict(zip(("prefill", "decode"), counts, strict=True))
    history = []
    results = []
    for load in loads:
        history = [*history, sample(counts, **load)][-HISTORY_SAMPLES:]
        roles = {
            "prefill": RoleState(counts["prefill"], prefill_gpus, MAX_RUNNING),
            "decode": RoleState(counts["decode"], 1, MAX_RUNNING),
        }
        counts = decide(settings, roles, history, max_gpus).counts
        results.append((counts["prefill"], counts["decode"]))
    return results


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        (dict(prompt_load=3.5), (5, 1)),
        (dict(answers=450), (1, 6)),  # for want of request slots
        (dict(answers=60, cache_per_answer=0.03), (1, 3)),  # for want of pages
        (dict(answers=3, token_ms=200), (1, 3)),  # too slow, however few share a worker
        (dict(prompt_load=99, answers=9999), (20, 20)),
    ],
)
def test_the_role_that_is_short_grows_and_later_shrinks(load, expected):
    results = run([load] * 200 + [{}] * HISTORY_SAMPLES)
    assert results[199] == expected and results[-1] == (1, 1)
    assert results[200 + 2 * SAMPLES_PER_WINDOW] == expected, "a lull is no reason to shrink"


def test_a_noisy_load_at_a_threshold_does_not_flap():
    rng = random.Random(0)
    loads = [
        dict(prompt_load=rng.gauss(3.2, 0.5), answers=rng.randint(270, 370)) for _ in range(900)
    ]
    assert len(list(itertools.groupby(run(loads, counts=(4, 4))))) <= 3


def test_a_role_that_is_left_out_keeps_its_count():
    settings = AutoscaleSettings(decode={"min": 2, "max": 3})
    assert run([dict(prompt_load=9)] * 50, settings, counts=(2, 3))[-1] == (2, 2)


def test_a_fixed_set_of_gpus_goes_to_the_role_under_most_pressure():
    prompts = dict(prompt_load=9, answers=200)
    answers = dict(prompt_load=2, answers=900)
    results = run([prompts] * 100 + [answers] * 200, counts=(2, 6), max_gpus=10, prefill_gpus=2)
    # The needs end at 2.5 and 11.25, so a lone prefill worker would be worse off than decode is.
    assert (results[99], results[-1]) == ((4, 2), (2, 6))
    assert all(2 * prefill + decode <= 10 for prefill, decode in results)
    assert len(set(results[-100:])) == 1


def test_gpus_that_are_too_few_for_one_role_go_to_the_other():
    load = dict(prompt_load=20, answers=400)
    assert run([load] * 50, counts=(1, 1), max_gpus=7, prefill_gpus=4)[-1] == (1, 3)


@pytest.mark.parametrize(("num_serving", "answers"), [(2, 600), (0, 0)])
def test_workers_that_are_restarting_are_not_taken_for_a_fall_in_load(num_serving, answers):
    history = [sample({"prefill": 1, "decode": num_serving}, answers=answers)] * HISTORY_SAMPLES
    history = [replace(each, streaming=answers) for each in history]
    roles = {"prefill": RoleState(1, 1, MAX_RUNNING), "decode": RoleState(8, 1, MAX_RUNNING)}
    assert decide(BOTH, roles, history).counts["decode"] == 8


@pytest.mark.parametrize(("waiting", "expected"), [(0, 2), (9, 5)])
def test_prompts_that_wait_for_room_on_decode_are_no_backlog_of_prefill(waiting, expected):
    calm = sample({"prefill": 2, "decode": 1}, prompt_load=1)
    workers = [replace(w, queued_tokens=20 * SPEED, waiting=waiting) for w in calm.workers[:2]]
    history = [replace(calm, workers=[*workers, calm.workers[2]])] * SAMPLES_PER_WINDOW
    roles = {"prefill": RoleState(2, 1, MAX_RUNNING), "decode": RoleState(1, 1, MAX_RUNNING)}
    assert decide(BOTH, roles, history).counts["prefill"] == expected


def test_a_caches_worth_is_its_recent_hits():
    worth = measure_cache_worth([sample({"decode": 3})] * 4)
    assert worth == {"decode-0": 0, "decode-1": 4, "decode-2": 8}


def test_the_first_counts_are_brought_into_range():
    autoscale = {"prefill": {"min": 0, "max": 2}, "decode": {"min": 3}}
    settings = parse_settings({"model": "m", "prefill": {"replicas": 5}, "autoscale": autoscale})
    assert (settings.prefill.replicas, settings.decode.replicas) == (2, 3)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"autoscale": {"per_token_ms": 20}}, "name a role to scale"),
        ({"autoscale": {"decode": {"min": 0}}}, "decode.min must be at least 1"),
        ({"autoscale": {"decode": {"min": 3, "max": 2}}}, "more than the max of 2"),
        ({"autoscale": {"prefill": {}}, "router": {"disaggregate": "never"}}, "is never"),
        ({"router": {"replicas": 0}}, "router.replicas"),
    ],
)
def test_settings_that_cannot_work_are_refused(values, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_settings({"model": "m"} | values)

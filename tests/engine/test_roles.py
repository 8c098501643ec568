"""Each role's scheduling policy and batch limits."""

import pytest

from kvspan.cache.groups import build_groups
from kvspan.core.errors import ConfigError
from kvspan.core.messages import SamplingParams
from kvspan.core.settings import parse_settings
from kvspan.decode.policy import DecodePolicy
from kvspan.engine.config import build_worker_configs
from kvspan.engine.scheduler.request import Request
from kvspan.models.loading.source import open_model
from kvspan.prefill.policy import PrefillPolicy
from support import zoo
from support.fake_rank import Bench, scheduler_for
from support.spans import attention
from support.workers import in_loop, node, tokens, until

GROUPS = build_groups(((attention(1, 8),),), 16)


def add_decode(scheduler, length, prompt_seconds=None):
    policy = DecodePolicy(prompt_seconds)
    request = Request(0, [length % 7] * length, SamplingParams(50), policy, print)
    scheduler.add(request)
    return request


def add_prefill(scheduler, length):
    policy = PrefillPolicy(0, length)
    request = Request(0, [length % 7] * length, SamplingParams(0), policy, print)
    scheduler.add(request)
    return request


def build_configs(on_gpu, values, **model):
    settings = parse_settings({"model": "m"} | values)
    source = open_model(str(zoo.tiny("llama", **model)))
    return build_worker_configs(settings, source, on_gpu).values()


def limits(on_gpu=False, **values):
    configs = build_configs(on_gpu, values | {"max_model_len": 64})
    return [(config.max_batch_tokens, config.max_running) for config in configs]


def test_a_roles_limits_win_over_the_top_level():
    assert limits() == [(512, 256), (512, 256)]
    assert limits(max_batch_tokens=64, prefill={"max_batch_tokens": 8192}) == [
        (8192, 256),
        (64, 64),
    ]
    assert limits(prefill={"max_running": 4}, decode={"max_running": 400}) == [(512, 4), (512, 400)]


def test_the_default_limits_suit_the_device_and_the_role():
    assert limits(on_gpu=True) == [(8192, 128), (2048, 512)]
    assert limits(on_gpu=True, prefill={"replicas": 0}) == [(8192, 512)]
    assert limits(on_gpu=True, max_batch_tokens=512) == [(512, 128), (512, 512)]
    assert limits(decode={"max_running": 600}) == [(512, 256), (600, 600)]


@pytest.mark.parametrize(
    ("on_gpu", "values", "mebibytes"),
    [
        (False, {}, 256),
        (True, {}, 512),  # 8,192 tokens of 32 KiB, twice
        (True, {"prefill": {"tp": 2, "max_batch_tokens": 1 << 14}}, 512),
        (True, {"max_batch_tokens": 1 << 16}, 2048),
        (True, {"prefill": {"replicas": 0}}, 256),
        (True, {"transfer": {"staging_size": "8MiB"}}, 8),
    ],
)
def test_on_a_gpu_a_peers_half_of_staging_holds_a_prefill_step(on_gpu, values, mebibytes):
    model = {"num_hidden_layers": 8, "num_key_value_heads": 2, "head_dim": 256}
    configs = build_configs(on_gpu, values, max_position_embeddings=1 << 16, **model)
    assert {config.staging_size for config in configs} == {mebibytes << 20}


def test_more_running_requests_than_tokens_in_a_step_are_refused():
    with pytest.raises(ConfigError, match=r"decode\.max_running: 600 .* max_batch_tokens is 512"):
        limits(max_batch_tokens=512, decode={"max_running": 600})


@in_loop
async def test_more_than_256_requests_run_at_once():
    async with node(zoo.tiny("llama"), max_batch_tokens=1024, max_running=300) as worker:
        calls = [worker.ask(tokens(2, seed), 12) for seed in range(310)]
        await until(lambda: worker.service.report().running == 300)
        assert worker.service.report().waiting == 10
        for call in calls:
            await call
        for call in calls[250:]:
            zoo.judge(worker.folder, call.prompt, call.tokens, call.logprobs)


def test_a_prefill_request_samples_nothing_and_a_long_one_ends_with_a_short_step():
    scheduler = scheduler_for(GROUPS, 1 << 22, budget=1024)
    request = add_prefill(scheduler, 2000)
    steps = [scheduler.schedule().step for _ in range(4)]
    assert [step.num_scheduled for step in steps] == [[1024], [880], [96], []]
    assert not any(step.sampling_indices for step in steps)
    assert scheduler.running == [request], "it holds its pages until its export removes it"


@pytest.mark.parametrize(("prompt_seconds", "chunk"), [(None, 255), (0.05, 50), (0.001, 16)])
def test_a_stream_limits_the_prompt_work_of_its_steps(prompt_seconds, chunk):
    scheduler = scheduler_for(GROUPS, 1 << 22, budget=256)
    bench = Bench(scheduler)
    add_decode(scheduler, 5, prompt_seconds)
    bench.advance()
    bench.apply()
    add_prefill(scheduler, 1000)
    assert scheduler.schedule(prompt_tokens_per_second=1000).step.num_scheduled == [1, chunk]


@pytest.mark.parametrize(("add", "num_admitted"), [(add_prefill, 4), (add_decode, 2)])
def test_only_answers_reserve_a_page_to_grow_into(add, num_admitted):
    scheduler = scheduler_for(GROUPS, 4 * GROUPS[0].page_bytes, budget=64)
    for length in (9, 10, 11, 12):
        add(scheduler, length)
    scheduler.schedule()
    assert len(scheduler.running) == num_admitted

"""One worker: batching, paging, preemption and sampling, judged by transformers."""

import asyncio
import collections
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvspan.core.errors import ConfigError
from kvspan.core.messages import Failure
from support import zoo
from support.workers import in_loop, make_config, node, tokens, until

pytestmark = pytest.mark.usefixtures("either_device")

SAMPLED = {"temperature": 1.0, "top_p": 0.95, "seed": 7, "frequency_penalty": 0.3}


@pytest.mark.parametrize("kernels", ["c", "torch"])
@in_loop
async def test_prompts_of_many_chunks_beside_running_streams(kernels):
    async with node(zoo.tiny("gemma3_text"), kernels=kernels, max_batch_tokens=20) as worker:
        await worker.check([tokens(length) for length in (1, 150, 19, 20, 21, 70)], 20)
        await worker.idle()


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_moe_text"])
@in_loop
async def test_no_bit_depends_on_neighbours_history_or_preemption(family):
    folder = zoo.tiny(family)
    prompt = tokens(90)
    async with node(folder, kernels="c") as worker:
        alone = await worker.ask(prompt, 100, logprobs=3, **SAMPLED)
    tight = {"cache_size": "300KiB", "max_model_len": 200, "max_batch_tokens": 37}
    async with node(folder, kernels="c", **tight) as worker:
        await worker.ask(tokens(150), 10, repetition_penalty=2.0)
        others = [worker.ask(tokens(5 + n), 170, logprobs=20) for n in range(3)]
        crowded = [worker.ask(prompt, 100, logprobs=3, **SAMPLED) for _ in range(3)]
        for call in others + crowded:
            await call
        assert worker.counters.preemptions > 0
    for call in crowded:
        assert [(m.token, m.logprob, m.top) for m in call.messages] == [
            (m.token, m.logprob, m.top) for m in alone.messages
        ]


@in_loop
async def test_a_sliding_model_runs_in_less_cache_than_its_tokens_would_take():
    page_bytes = 3 * 2 * 2 * 16 * 4 * 16
    async with node(zoo.tiny("mistral"), cache_size=8 * page_bytes, max_batch_tokens=32) as worker:
        await worker.check([tokens(400)], 100)
        assert worker.counters.preemptions == 0


@in_loop
async def test_the_next_step_is_queued_while_one_runs():
    async with node(zoo.tiny("llama")) as worker:
        gate = threading.Event()
        worker.rank.device_queue.submit(gate.wait)
        call = worker.ask(tokens(10), 5)
        await until(lambda: call.request.num_pending_tokens == 2)
        assert (call.request.num_scheduled, len(call.request.tokens)) == (11, 10)
        gate.set()
        await call
        zoo.judge(worker.folder, call.prompt, call.tokens, call.logprobs)


@in_loop
async def test_stop_tokens_and_min_tokens():
    async with node(zoo.tiny("llama")) as worker:
        unstopped = (await worker.ask(tokens(20), 12)).tokens
        stop = (unstopped[4],)
        stopped = await worker.ask(tokens(20), 12, stop_token_ids=stop)
        assert stopped.tokens == unstopped[: unstopped.index(stop[0]) + 1]
        assert [m.finish for m in stopped.messages][-1] == "stop"
        last = await worker.ask(tokens(20), len(stopped.tokens), stop_token_ids=stop)
        assert last.messages[-1].finish == "stop"
        extended = await worker.ask(tokens(20), 12, stop_token_ids=stop, min_tokens=10)
        assert len(extended.tokens) > 10
        assert stop[0] not in extended.tokens[:10]
        await worker.idle()


@in_loop
async def test_penalties_follow_their_definitions_and_logprobs_stay_raw():
    folder = zoo.tiny("llama")
    prompt = tokens(60)
    async with node(folder) as worker:
        plain = await worker.ask(prompt, 60)
        call = await worker.ask(
            prompt,
            60,
            repetition_penalty=1.3,
            presence_penalty=-0.9,
            frequency_penalty=0.4,
            logprobs=2,
        )
    assert call.tokens != plain.tokens
    model = zoo._reference(str(folder))
    with torch.no_grad():
        logits = model(torch.tensor([prompt + call.tokens[:-1]])).logits[0, len(prompt) - 1 :]
    for index, (row, message) in enumerate(zip(logits, call.messages, strict=True)):
        raw = row.log_softmax(-1)
        scores = row.clone()
        for token in set(prompt + call.tokens[:index]):
            scores[token] = row[token] / 1.3 if row[token] > 0 else row[token] * 1.3
        for token, count in collections.Counter(call.tokens[:index]).items():
            scores[token] -= -0.9 + 0.4 * count
        assert scores.max() - scores[message.token] < 1e-4
        assert message.logprob == pytest.approx(float(raw[message.token]), abs=1e-4)
        assert [value for _, value in message.top] == pytest.approx(raw.topk(2).values, abs=1e-4)


@in_loop
async def test_samples_follow_the_models_distribution():
    folder = zoo.tiny("llama")
    prompt = tokens(3)
    count = 2000
    async with node(folder) as worker:
        calls = [
            worker.ask(prompt, 1, temperature=0.5, top_k=6, seed=n // 4 - 9, choice=n % 4)
            for n in range(count)
        ]
        sampled = collections.Counter([(await call).tokens[0] for call in calls])
    top = zoo.reference_logprobs(folder, prompt)[-1].topk(6)
    expected = (top.values / 0.5).softmax(-1) * count
    assert set(sampled) == set(top.indices.tolist())
    observed = torch.tensor([sampled[token] for token in top.indices.tolist()])
    assert ((observed - expected) ** 2 / expected).sum() < 20.5  # chi-squared, 5 degrees, 0.1%


@in_loop
async def test_torch_samples_what_c_samples_whichever_shortcut_it_takes(monkeypatch):
    monkeypatch.setattr("kvspan.kernels.sampling._LOGITS_AT_ONCE", 2 * 512)
    variants = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_k": 5}, SAMPLED]
    answers = []
    for kernels in ("c", "torch"):
        async with node(zoo.tiny("llama"), kernels=kernels) as worker:
            alone = [(await worker.ask(tokens(9), **variant)).tokens for variant in variants]
            calls = [worker.ask(tokens(9), **variant) for variant in variants]
            together = [(await call).tokens for call in calls]
            answers += [alone, together]
    assert answers == answers[:1] * 4
    assert len(set(map(tuple, answers[0]))) == 4


@in_loop
async def test_warming_up_counts_nothing_and_finds_what_cannot_run():
    async with node(zoo.tiny("llama")) as worker:
        await worker.service.warm_up()
        assert worker.counters.prefill_tokens == 0
        await worker.idle()
    async with node(zoo.tiny("llama", head_dim=12), kernels="c") as worker:
        with pytest.raises(ConfigError, match="12"):
            await worker.service.warm_up()


@in_loop
async def test_logits_that_are_not_numbers_fail_that_request_alone(tmp_path):
    folder = zoo.write("llama", tmp_path)
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    async with node(folder) as worker:
        poisoned = worker.ask([*tokens(30), 0, 5])
        await worker.check([tokens(30), tokens(31)])
        assert [type(m) for m in (await poisoned).messages] == [Failure]
        await worker.check([tokens(20)])


@in_loop
async def test_a_failed_step_ends_every_request_with_its_cause(monkeypatch):
    async with node(zoo.tiny("llama"), max_batch_tokens=2) as worker:
        monkeypatch.setattr(worker.rank.runner, "run", lambda step: 1 / 0)
        calls = [worker.ask(tokens(9, seed)) for seed in range(4)]
        for call in calls:
            await call
        calls.append(await worker.ask(tokens(9)))
        assert all("ZeroDivisionError" in call.messages[0].message for call in calls)
        await asyncio.wait([worker.service.run_task])
        assert isinstance(worker.service.run_task.exception(), ZeroDivisionError)


def test_a_request_that_could_never_fit_is_refused_at_start():
    folder = zoo.tiny("llama")
    assert make_config(folder, max_model_len=None).max_model_len == 4096
    assert make_config(folder, max_model_len=None, cache_size="120KiB").max_model_len == 160
    with pytest.raises(ConfigError, match=r"decode\.cache_size: .* at most 160 tokens, not 512"):
        make_config(folder, cache_size="120KiB")
    with pytest.raises(ConfigError, match="max_model_len: 5000 is above the 4096"):
        make_config(folder, max_model_len=5000)
    with pytest.raises(ConfigError, match=r"transfer\.staging_size: layer 0 needs"):
        make_config(zoo.tiny("qwen3_5_text", linear_key_head_dim=128), staging="64KiB")

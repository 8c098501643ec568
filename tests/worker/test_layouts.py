"""Whole workers of several ranks, in this process: real gloo, sockets and NIXL."""

import asyncio

import pytest

from kvspan.core.errors import ConfigError
from kvspan.core.messages import Failure
from support import zoo
from support.workers import in_loop, make_config, node, pair, tokens, until

LENGTHS = [1, 2, 17, 33, 150]
CASES = [
    ("gemma3_text", {"tp": 2}, {"pp": 2, "block_size": 32}),
    ("gemma3_text", {"pp": 3, "block_size": 48}, {"tp": 4, "dcp": 2}),
    ("gpt_oss", {"tp": 4, "dcp": 2}, {"tp": 2}),
    ("qwen3_5_moe_text", {"pp": 3}, {"tp": 2, "pp": 2}),
    ("qwen3_next", {"tp": 4, "expert_parallel": True}, {"tp": 2}),
    ("deepseek_v3", {}, {"tp": 2, "pp": 2, "dcp": 2, "expert_parallel": True}),
    ("granitemoehybrid", {"tp": 2}, {}),
    ("kimi_linear", {"tp": 2, "pp": 2}, {"tp": 2, "dcp": 2, "block_size": 32}),
    ("glm5_next", {"tp": 2, "dcp": 2}, {"tp": 2, "pp": 2, "dcp": 2}),
]


@pytest.mark.parametrize(("family", "sender", "receiver"), CASES)
@in_loop
async def test_any_layout_feeds_any_other(family, sender, receiver):
    async with pair(zoo.tiny(family), sender, receiver) as (prefill, decode):
        await decode.check([tokens(length) for length in LENGTHS], 18, via=prefill)
        assert (decode.counters.transfers, decode.counters.prefill_tokens) == (4, 5)
        await prefill.idle()
        await decode.idle()


@in_loop
async def test_a_pipeline_samples_and_preempts_like_one_rank():
    folder = zoo.tiny("llama")
    options = {"temperature": 1.0, "frequency_penalty": 0.5}
    answers = []
    for parallel in ({}, {"pp": 3, "cache_size": "64KiB"}):
        async with node(folder, kernels="c", max_model_len=128, **parallel) as worker:
            calls = [worker.ask(tokens(20, seed), 80, seed=seed, **options) for seed in range(6)]
            answers.append([((await call).tokens, call.logprobs) for call in calls])
            assert bool(worker.counters.preemptions) == bool(parallel)
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("prefill_dtype", "decode_dtype", "head_bytes", "tolerance"),
    [
        ("float32", "bfloat16", 2 * 32, 0.05),
        ("float16", "float32", 4 * 32, 0.01),
        ("float32", "fp8", 32 + 4, 0.3),
        ("fp8", "fp8", 32 + 4, 0.3),
    ],
)
@in_loop
async def test_each_side_has_its_own_kv_dtype(prefill_dtype, decode_dtype, head_bytes, tolerance):
    """Tolerances follow the mantissas. test_spans.py checks the conversion bit for bit."""
    folder = zoo.tiny("qwen3_5_text")
    async with pair(folder, {"kv_dtype": prefill_dtype}, {"kv_dtype": decode_dtype, "tp": 2}) as (
        prefill,
        decode,
    ):
        call = await decode.ask(tokens(120), 12, via=prefill)
        zoo.judge(folder, call.prompt, call.tokens, call.logprobs, tolerance)
        assert call.trace.transport == "nixl"
        assert decode.service.report().bytes_per_token == [2 * head_bytes] * 2


@in_loop
async def test_if_one_rank_fails_a_chunk_no_rank_runs_the_span(caplog, monkeypatch):
    async with pair(zoo.tiny("llama"), {"tp": 2}, {"tp": 2}) as (prefill, decode):
        transport = decode.ranks[1].staging.transport
        read = transport.read
        scattered = []

        def read_damaged(peer, reads):
            prefill.ranks[1].staging.memory[reads[0].remote_offset] ^= 1
            return read(peer, reads)

        monkeypatch.setattr(transport, "read", read_damaged)
        for rank in decode.ranks:
            monkeypatch.setattr(rank.staging, "_scatter", scattered.append)
        (call,) = await decode.check([tokens(50)], via=prefill)
        assert (call.trace.transport, scattered) == (None, [])
        assert "wrong checksum" in caplog.text
        assert "on rank 1" in caplog.text


@pytest.mark.parametrize(
    ("family", "parallel"),
    [("llama", {"pp": 2}), ("qwen3_moe", {"tp": 2, "expert_parallel": True})],
)
@in_loop
async def test_a_lost_rank_ends_its_worker_and_its_requests(family, parallel):
    async with node(zoo.tiny(family), **parallel) as worker:
        call = worker.ask(tokens(10), 400)
        await until(lambda: len(call.messages) > 3)
        worker.followers[0].cancel()
        failure = (await call).messages[-1]
        assert isinstance(failure, Failure)
        assert "rank 1 is gone" in failure.message
        await asyncio.wait([worker.service.run_task])
        assert isinstance(worker.service.run_task.exception(), ConnectionError)


@pytest.mark.parametrize("parallel", [{"tp": 3}, {"pp": 4}, {"tp": 2, "dcp": 2}, {"dcp": 2}])
def test_a_layout_that_cannot_work_is_refused_before_start(parallel):
    with pytest.raises(ConfigError, match=r"^decode: .*\b(tp|pp|dcp)\b"):
        make_config(zoo.tiny("llama"), **parallel)

"""Real workers save their caches and start warm. Every hit is judged by transformers."""

import asyncio
import contextlib
import struct
from pathlib import Path

import pytest

from kvspan.core import wire
from kvspan.core.messages import BlockStored
from kvspan.worker.snapshots import SnapshotManager
from support import zoo
from support.workers import SECRET, in_loop, node, tokens, until


@contextlib.asynccontextmanager
async def start_worker(model, folder, name="decode-0", **options):
    """Start a worker that keeps its snapshots in `folder`, and let it restore them."""
    snapshot_dir = str(folder) if folder else None
    async with node(model, checkpoint_dir=snapshot_dir, **options) as worker:
        worker.service.snapshots = SnapshotManager(name, worker.worker)
        await worker.service.warm_up()
        yield worker


async def save(worker):
    channel = wire.WorkerChannel(worker.peer.address, SECRET)
    try:
        return await channel.save(60)
    finally:
        await channel.close()


async def count_cached(worker, prompt, **options):
    """Check the answer to a prompt, and return how many of its tokens were cached."""
    (call,) = await worker.check([prompt], 4, **options)
    return call.trace.cached_tokens


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("qwen3_5_text", {"tp": 2}, {"pp": 2, "block_size": 32}),
        ("gemma3_text", {"pp": 2, "block_size": 48}, {"tp": 2}),
        ("kimi_linear", {}, {"tp": 2, "dcp": 2}),
        ("glm5_next", {"tp": 2}, {"block_size": 32}),
        ("llama", {"block_size": 32}, {}),
    ],
)
@in_loop
async def test_a_restart_in_another_layout_is_warm(tmp_path, family, before, after):
    model = zoo.tiny(family)
    salted = {"request": {"salt": "mine"}}
    async with start_worker(model, tmp_path, **before) as worker:
        reply = (await worker.ask(tokens(150), 21)).tokens
        await worker.ask(tokens(70), 1, **salted)
        saved = await save(worker)
        await worker.idle()
    assert saved.problem is None
    assert sorted(saved.files) == sorted(map(str, tmp_path.iterdir()))
    prompt_bytes = struct.pack("<4I", *tokens(150)[:4])
    assert not any(prompt_bytes in Path(file).read_bytes() for file in saved.files)

    async with start_worker(model, tmp_path, **after) as worker:
        events = worker.worker.cache.resync_events()
        assert 170 in [event.stop for event in events if isinstance(event, BlockStored)]
        assert await count_cached(worker, tokens(150) + reply + tokens(5)) == 170
        assert await count_cached(worker, tokens(150)) == 149
        assert await count_cached(worker, tokens(70), **salted) == 69
        assert await count_cached(worker, tokens(70)) == 0
        await worker.idle()


@in_loop
async def test_a_drafters_layers_return_too_and_only_with_that_drafter(tmp_path):
    model = zoo.tiny("llama")
    drafter = str(zoo.tiny("qwen3_5_text"))
    drafting = {"speculation": {"method": "draft_model", "model": drafter}}
    async with start_worker(model, tmp_path, pp=2, **drafting) as worker:
        await worker.ask(tokens(100), 1)
        await save(worker)
    for options, hit in [(drafting, 99), ({}, 0)]:
        async with start_worker(model, tmp_path, **options) as worker:
            assert await count_cached(worker, tokens(100)) == hit


@in_loop
async def test_rows_are_converted_only_to_a_dtype_that_is_no_finer(tmp_path, caplog):
    model = zoo.tiny("gemma3_text")
    prompt = tokens(100)
    async with start_worker(model, tmp_path) as worker:
        await worker.ask(prompt, 1)
        await save(worker)
    async with start_worker(model, tmp_path, kv_dtype="float16") as worker:
        call = await worker.ask(prompt, 4)
        assert call.trace.cached_tokens == 99
        cold = await worker.ask(prompt, 4, request={"salt": "cold"})
        assert call.logprobs == pytest.approx(cold.logprobs, abs=1e-2)
    async with start_worker(model, tmp_path, kv_dtype="fp8") as worker:
        rounded = await worker.ask(prompt, 4)
        assert rounded.trace.cached_tokens == 99
        zoo.judge(model, prompt, rounded.tokens, rounded.logprobs, tolerance=0.3)
        await save(worker)
    async with start_worker(model, tmp_path, kv_dtype="fp8", block_size=32) as worker:
        call = await worker.ask(prompt, 4)
        assert call.trace.cached_tokens == 99
        assert call.logprobs == pytest.approx(rounded.logprobs, abs=1e-4)
    async with start_worker(model, tmp_path) as worker:
        assert await count_cached(worker, prompt) == 0
    assert "rounded to fp8, which this deployment would not do" in caplog.text


@in_loop
async def test_each_role_knows_what_the_other_has_saved_and_rounded(tmp_path, caplog):
    model = zoo.tiny("llama")
    async with start_worker(model, tmp_path, "prefill-0", prefill={"replicas": 1}) as worker:
        await worker.ask(tokens(40), 1)
        await save(worker)
    async with start_worker(model, tmp_path, prefill={"kv_dtype": "fp8"}) as worker:
        assert await count_cached(worker, tokens(40)) == 39  # decode has saved nothing yet
        await worker.ask(tokens(50), 1)
        await save(worker)
    async with start_worker(model, tmp_path, prefill={"replicas": 1}) as worker:
        assert [await count_cached(worker, tokens(length)) for length in (40, 50)] == [0, 0]
    assert "rounded to fp8" in caplog.text  # its rows may have come from prefill


@in_loop
async def test_a_missing_workers_snapshot_is_removed_once_its_heir_has_saved_it(tmp_path):
    model = zoo.tiny("llama")
    for name, kv_dtype, length in [("decode-1", "auto", 40), ("decode-2", "fp8", 50)]:
        async with start_worker(model, tmp_path, name, kv_dtype=kv_dtype) as worker:
            await worker.ask(tokens(length), 1)
            last_files = (await save(worker)).files
    async with start_worker(model, tmp_path) as worker:  # it cannot restore what fp8 has rounded
        assert len(list(tmp_path.iterdir())) == 2
        files = (await save(worker)).files
    assert sorted(map(str, tmp_path.iterdir())) == files + last_files
    async with start_worker(model, tmp_path) as worker:
        assert await count_cached(worker, tokens(40)) == 39


@in_loop
async def test_damage_and_another_models_files_cost_a_recompute(tmp_path, caplog):
    model = zoo.tiny("qwen3_5_text")
    async with start_worker(model, tmp_path) as worker:
        await worker.ask(tokens(100, 1), 1)
        await worker.ask(tokens(100), 1)
        (file,) = map(Path, (await save(worker)).files)
    async with start_worker(zoo.tiny("qwen3_5_text", seed=1), tmp_path) as worker:
        assert await count_cached(worker, tokens(100)) == 0
        await save(worker)
    assert not caplog.text

    data = bytearray(file.read_bytes())
    data[2000] ^= 4
    file.write_bytes(data)
    async with start_worker(model, tmp_path, tp=2) as worker:
        assert "wrong checksum" in caplog.text
        assert [await count_cached(worker, tokens(100, seed)) for seed in (0, 1)] == [0, 99]
        await worker.idle()


@in_loop
async def test_answers_stream_on_while_saves_take_turns(tmp_path):
    model = zoo.tiny("gemma3_text")
    sizes = {"cache_size": "400KiB", "host_cache_size": "16MiB", "max_model_len": 400}
    async with start_worker(model, tmp_path, **sizes) as worker:
        for seed in range(14):
            await worker.ask(tokens(150, seed), 2)
        call = worker.ask(tokens(20), 300)
        await until(lambda: call.messages)
        saves = asyncio.gather(save(worker), save(worker))
        await until(lambda: worker.worker.staging_allocator.num_buffers)
        streamed = len(call.messages)
        assert [saved.problem for saved in await saves] == [None, None]
        assert len(call.messages) > streamed
        zoo.judge(model, call.prompt, (await call).tokens, call.logprobs)
        await worker.idle()
    assert [file.name[-15:] for file in tmp_path.iterdir()] == ["-g2.safetensors"]
    async with start_worker(model, tmp_path, **sizes) as worker:
        assert [await count_cached(worker, tokens(150, seed)) for seed in (13, 0)] == [149, 149]


@in_loop
async def test_a_folder_that_cannot_be_used_is_reported_and_the_worker_goes_on(tmp_path, caplog):
    taken = tmp_path / "file"
    taken.touch()
    for folder, problem in [(taken, f"{taken}: Not a directory"), (None, "no checkpoint_dir")]:
        async with start_worker(zoo.tiny("llama"), folder) as worker:
            await worker.ask(tokens(40), 1)
            assert problem in (await save(worker)).problem
            assert await count_cached(worker, tokens(40)) == 39
    assert f"decode-0: not restored: {taken}: Not a directory" in caplog.text

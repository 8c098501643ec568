"""Real workers write prefixes to a store and read them back. Transformers judges every hit."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from kvspan.engine.scheduler.speculator import Speculator
from kvspan.transfer.staging import disk
from kvspan.transfer.store import folder as store_folder
from kvspan.transfer.store import reader as store_reader
from support import vision, zoo
from support.vision import Example, picture
from support.workers import in_loop, node, pair, tokens, until

FP8_TOLERANCE = 0.3  # As in test_layouts.py.

# This worker stores a prompt's attention rows, and is killed halfway through its saved state.
DYING_WRITER = """
import os, signal, sys
from pathlib import Path
from kvspan.transfer.staging import disk
from support.workers import in_loop, node, tokens

write_segment = disk.write_segment

def write_or_die(path, position, data):
    is_state = Path(path).name.split(".")[1].isdigit()
    write_segment(path, position, data[: len(data) // 2] if is_state else data)
    if is_state:
        os.kill(os.getpid(), signal.SIGKILL)

@in_loop
async def serve(model, folder):
    async with node(Path(model), store={"dir": folder, "size": "64MiB"}) as worker:
        await worker.ask(tokens(100), 4)
        await worker.worker.store.writer.idle.wait()

disk.write_segment = write_or_die
serve(*sys.argv[1:])
"""


def store_at(folder, size="64MiB"):
    return {"dir": str(folder), "size": size}


def files_in(folder):
    return sorted(path for path in folder.glob("v1/*/*"))


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


async def count_cached(worker, prompt, **options):
    """Check the answer to a prompt, wait for its writes, and return how much was cached."""
    (call,) = await worker.check([prompt], 4, **options)
    await worker.worker.store.writer.idle.wait()
    return call.trace.cached_tokens


async def count_stored(worker, prompt, **options):
    """Like `count_cached`, but only the store can have the prompt."""
    worker.worker.cache.clear()
    return await count_cached(worker, prompt, **options)


@contextlib.contextmanager
def stall_first_call(monkeypatch, owner, name):
    """Hold a blocking function's next call until the block ends. Yield an event for its start."""
    real = getattr(owner, name)
    stalled = threading.Event()
    released = threading.Event()

    def stall(*arguments):
        if not stalled.is_set():
            stalled.set()
            released.wait()
        return real(*arguments)

    monkeypatch.setattr(owner, name, stall)
    try:
        yield stalled
    finally:
        released.set()


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """Make prompts of a few hundred tokens take several files, and a slow machine read them."""
    monkeypatch.setattr(store_folder, "MAX_RUN_TOKENS", 64)
    monkeypatch.setattr("kvspan.transfer.store.writer.MAX_RUN_TOKENS", 64)
    monkeypatch.setattr("kvspan.engine.imports.store._ALLOWED_DELAY_SECONDS", 100)
    monkeypatch.setattr(store_reader, "LOOKUP_SECONDS", 100)


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("qwen3_5_text", {"tp": 2}, {"pp": 2, "block_size": 32}),
        ("gemma3_text", {"block_size": 48}, {"tp": 2}),
        ("kimi_linear", {}, {"tp": 2, "dcp": 2}),
        ("glm5_next", {}, {"block_size": 32}),
        ("llama", {"block_size": 32}, {}),
        ("mistral", {}, {"block_size": 32}),  # It has no full group, so its runs have no rows.
        ("llama4_text", {}, {"block_size": 32}),
    ],
)
@in_loop
async def test_another_layout_resumes_a_conversation(tmp_path, family, before, after):
    model = zoo.tiny(family)
    salted = {"request": {"salt": "mine"}}
    async with node(model, store=store_at(tmp_path), **before) as worker:
        reply = (await worker.ask(tokens(150), 61)).tokens
        await worker.ask(tokens(70), 1, **salted)
    async with node(model, store=store_at(tmp_path), **after) as worker:
        assert await count_cached(worker, tokens(150) + tokens(5)) == 144
        # The rest of the conversation is read on top of what the worker now has.
        assert await count_cached(worker, tokens(150) + reply + tokens(5)) >= 208
        assert 200 <= worker.counters.store_hit_tokens <= 210
        assert await count_stored(worker, tokens(150) + reply + tokens(6)) >= 208
        assert await count_cached(worker, tokens(70), **salted) == 64
        assert await count_cached(worker, tokens(70)) == 0
        await worker.idle()
        assert worker.counters.store_failures == worker.counters.transfers == 0


@in_loop
async def test_a_prefix_is_stored_once_by_both_roles_and_a_longer_one_adds_its_own_part(tmp_path):
    async with pair(zoo.tiny("llama"), store=store_at(tmp_path)) as (prefill, decode):
        for prompt in (tokens(161), tokens(161) + tokens(48), tokens(161)[:96] + tokens(33)):
            await count_cached(decode, prompt, via=prefill)
            await prefill.worker.store.writer.idle.wait()
        folder = decode.worker.store.folder
        records = [folder._open(path).record for path in files_in(tmp_path)]
        assert sum(record.stop - record.start for record in records) == 160 + 48 + 32
        assert folder.budget.used_bytes <= size_of(tmp_path)

        # The prefill worker reads the store, computes the rest, and sends it all.
        prefill.worker.cache.clear()
        prompt = tokens(161)[:96] + tokens(33) + tokens(40)
        assert await count_stored(decode, prompt, via=prefill) == 128
        assert (prefill.counters.store_hit_tokens, decode.counters.store_hit_tokens) == (128, 0)


@in_loop
async def test_a_hybrid_saves_a_state_where_it_leaves_a_stored_prompt(tmp_path):
    async with node(zoo.tiny("qwen3_5_text"), store=store_at(tmp_path)) as worker:
        hits = [await count_stored(worker, tokens(100) + tokens(90, seed)) for seed in range(3)]
    assert hits == [0, 0, 96]


@in_loop
async def test_only_the_same_weights_and_precision_share_prefixes(tmp_path):
    model = zoo.tiny("llama")
    tuned = Path(shutil.copytree(model, tmp_path / "tuned"))
    weights = load_file(tuned / "model.safetensors")
    weights["model.embed_tokens.weight"][40:60] *= -1  # The fingerprint samples none of these.
    save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    store = store_at(tmp_path / "store")
    for options in ({"kv_dtype": "fp8"}, {"router": {"producer_token": "a" * 32}}):
        async with node(model, store=store, **options) as worker:
            assert (await worker.ask(tokens(100), 1)).trace.cached_tokens == 0
    identities = []
    for folder, hit in [(model, 0), (tuned, 0), (model, 96)]:
        async with node(folder, store=store) as worker:
            assert await count_cached(worker, tokens(100)) == hit
            identities.append(worker.worker.config.identity.partition("+")[0])
    assert len(set(identities)) == 1


@in_loop
async def test_roles_with_different_kv_dtypes_read_each_others_rows(tmp_path):
    model = zoo.tiny("llama")
    exact = {"kv_dtype": "auto"}
    rounded = {"kv_dtype": "fp8"}
    options = {"store": store_at(tmp_path), "kernels": "c"}
    fp8_prefill = {"prefill": {"replicas": 1, **rounded}}
    async with (
        node(model, **exact, **fp8_prefill, **options) as first,
        node(model, **rounded, **options) as second,
    ):
        for seed, (writer, reader) in enumerate([(first, second), (second, first)]):
            cold = await writer.ask(tokens(97, seed), 4)
            await writer.worker.store.writer.idle.wait()
            call = await reader.ask(tokens(97, seed), 4)
            assert call.trace.cached_tokens == 96
            zoo.judge(model, call.prompt, call.tokens, call.logprobs, tolerance=FP8_TOLERANCE)
        # Rows that are read in the dtype in which they were written change no bit.
        second.worker.cache.clear()
        call = await second.ask(cold.prompt, 4)
        assert (call.trace.cached_tokens, call.logprobs) == (96, cold.logprobs)


@in_loop
async def test_a_drafters_rows_are_stored_too_and_only_for_that_drafter(tmp_path, monkeypatch):
    """The target drafts for itself, so one rejection would show a wrong row in that cache."""
    monkeypatch.setattr(Speculator, "count_useful_drafts", lambda *_: 3)
    model = zoo.tiny("qwen3_5_text")
    drafting = {"speculation": {"method": "draft_model", "model": str(model)}}
    async with node(model, store=store_at(tmp_path), **drafting) as worker:
        prompt = tokens(50) + (await worker.ask(tokens(50), 32)).tokens + tokens(3)
        await worker.worker.store.writer.idle.wait()
        worker.worker.cache.clear()
        (call,) = await worker.check([prompt], 12)
        assert call.trace.cached_tokens == 81
        assert worker.counters.accepted_tokens == worker.counters.draft_tokens > 24
    async with node(model, store=store_at(tmp_path)) as worker:
        assert await count_cached(worker, prompt) == 0


@in_loop
async def test_a_stored_picture_serves_only_the_same_picture(tmp_path):
    folder = vision.tiny("gemma3")
    async with node(folder, store=store_at(tmp_path)) as worker:
        hits = []
        for seed in (0, 1, 0):
            worker.worker.cache.clear()
            example = Example.of(folder, tokens(35), picture(seed), tokens(20))
            hits.append((await example.check(worker, 3)).trace.cached_tokens)
            await worker.worker.store.writer.idle.wait()
    assert hits == [0, 0, (len(example.tokens) - 1) // 16 * 16]


@pytest.mark.parametrize("host_cache_size", [0, "8MiB"])
@in_loop
async def test_pages_that_change_owner_in_mid_write_are_not_written(
    tmp_path, monkeypatch, host_cache_size
):
    options = {"staging": "64KiB", "host_cache_size": host_cache_size}
    async with node(zoo.tiny("llama"), store=store_at(tmp_path), **options) as worker:
        with stall_first_call(monkeypatch, disk, "write_segment") as stalled:
            await worker.ask(tokens(100), 1)
            await until(stalled.is_set)
            worker.worker.cache.clear()
            await worker.ask(tokens(100, 1), 1)
        await worker.worker.store.writer.idle.wait()
        # The rest of the first prompt is written from the host tier, if there is one.
        assert worker.counters.store_skipped == (0 if host_cache_size else 1)
        assert worker.worker.store.folder.budget.used_bytes == size_of(tmp_path)
        await worker.idle()
    async with node(zoo.tiny("llama"), store=store_at(tmp_path)) as worker:
        assert await count_cached(worker, tokens(100)) == (96 if host_cache_size else 0)
        assert await count_cached(worker, tokens(100, 1)) == 96


@in_loop
async def test_a_writer_that_was_taken_for_dead_spoils_no_file(tmp_path, monkeypatch):
    options = {"store": store_at(tmp_path), "staging": "64KiB"}
    async with (
        node(zoo.tiny("llama"), **options) as slow,
        node(zoo.tiny("llama"), **options) as quick,
    ):
        with stall_first_call(monkeypatch, quick.worker.store.folder, "finish") as written:
            with stall_first_call(monkeypatch, disk, "write_segment") as stalled:
                await slow.ask(tokens(65), 1)
                await until(stalled.is_set)
                (unfinished,) = files_in(tmp_path)
                os.utime(unfinished, (0, 0))
                await quick.ask(tokens(65)[:49], 1)
                await until(written.is_set)
            await slow.worker.store.writer.idle.wait()
        await quick.worker.store.writer.idle.wait()
        assert quick.worker.store.folder.budget.used_bytes == size_of(tmp_path)
        assert await count_stored(slow, tokens(65)) == 48


@pytest.mark.parametrize("event", ["evicted", "replaced", "aborted"])
@in_loop
async def test_a_read_that_loses_its_file_or_its_request_leaves_nothing_behind(
    tmp_path, monkeypatch, event
):
    store = store_at(tmp_path)
    async with node(zoo.tiny("llama"), store=store) as worker:
        await count_cached(worker, tokens(65))
        worker.worker.cache.clear()
        with stall_first_call(monkeypatch, disk, "read_segments") as stalled:
            call = worker.ask(tokens(65), 4)
            await until(stalled.is_set)
            if event == "aborted":
                worker.worker.remove(call.request)
                call = worker.ask(tokens(65, 1), 4)  # This takes the same pages.
                await until(lambda: call.messages)
            else:
                shutil.rmtree(tmp_path / "v1")
            if event == "replaced":
                async with node(zoo.tiny("llama"), store=store) as other:
                    await other.ask(tokens(65)[:49], 1)
        await call
        zoo.judge(worker.folder, call.prompt, call.tokens, call.logprobs)
        assert call.trace.cached_tokens == 0
        await worker.worker.store.writer.idle.wait()
        await worker.idle()
        assert worker.worker.store.folder.num_damaged == 0
        assert await count_stored(worker, tokens(65)) == 64


@in_loop
async def test_damage_costs_one_recompute_and_is_repaired(tmp_path, caplog):
    def flip(offset):
        def damage(path):
            data = bytearray(path.read_bytes())
            data[offset] ^= 1
            path.write_bytes(data)

        return damage

    def swap(path):
        shutil.copy(next(other for other in files_in(tmp_path) if other != path), path)

    async with node(zoo.tiny("qwen3_5_text"), store=store_at(tmp_path)) as worker:
        await count_cached(worker, tokens(100))
        run = next(path for path in files_in(tmp_path) if "." not in path.name)
        (state,) = [path for path in files_in(tmp_path) if "." in path.name]
        for path in (run, state):
            for damage in (flip(200), flip(2000), lambda path: os.truncate(path, 3000), swap):
                damage(path)
                caplog.clear()
                assert await count_stored(worker, tokens(100)) == 0
                assert f"dropped from the store: {path}" in caplog.text
                assert await count_stored(worker, tokens(100)) == 96
        await worker.idle()


@in_loop
async def test_workers_share_one_budget_and_evict_the_least_recently_used(tmp_path):
    model = zoo.tiny("llama")
    async with node(model, store=store_at(tmp_path)) as worker:
        await count_cached(worker, tokens(100))
    size = int(3.2 * size_of(tmp_path))
    (tmp_path / "v1" / "notes.txt").write_text("not the store's")
    store = store_at(tmp_path, size)
    async with node(model, store=store) as first, node(model, store=store) as second:
        for seed in range(1, 6):
            worker = (first, second)[seed % 2]
            await count_cached(worker, tokens(100, seed))
            assert await count_stored(worker, tokens(100)) == 96
            assert size_of(tmp_path) <= size
        assert await count_stored(first, tokens(100, 4)) == 96
        assert await count_stored(first, tokens(100, 1)) == 0
        device, stored = first.service.report().tiers
    assert (stored.used_bytes, stored.capacity_bytes) == (size_of(tmp_path), size)
    assert stored.evicted_bytes and stored.hit_tokens and device.evicted_bytes
    assert (tmp_path / "v1" / "notes.txt").exists()


@in_loop
async def test_a_full_disk_loses_nothing_for_good(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    async with node(zoo.tiny("llama"), store=store_at(tmp_path)) as worker:
        folder = worker.worker.store.folder
        with monkeypatch.context() as patch:
            patch.setattr(disk, "write_segment", full)
            await count_cached(worker, tokens(100))
            assert "No space left" in caplog.text
            assert (files_in(tmp_path), folder.budget.used_bytes) == ([], 0)
            patch.setattr(folder, "discard", lambda path: None)  # It cannot clean up either.
            await count_cached(worker, tokens(100))
        (unfinished,) = files_in(tmp_path)
        os.utime(unfinished, (0, 0))
        assert await count_stored(worker, tokens(100)) == 0
        assert await count_stored(worker, tokens(100)) == 96
        assert folder.budget.used_bytes == size_of(tmp_path)


@in_loop
async def test_a_writer_that_is_killed_costs_one_recompute(tmp_path, caplog):
    model = zoo.tiny("qwen3_5_text")
    command = [sys.executable, "-c", DYING_WRITER, model, tmp_path]
    writer = subprocess.run(command, cwd=Path(__file__).parents[1])
    assert writer.returncode == -signal.SIGKILL
    run, unfinished = files_in(tmp_path)
    assert (run.suffix, unfinished.suffix) == ("", ".tmp")

    os.utime(unfinished, (0, 0))  # Otherwise the next writer would wait ten seconds for it.
    async with node(model, store=store_at(tmp_path)) as worker:
        assert await count_stored(worker, tokens(100)) == 0
        assert str(unfinished) in caplog.text
        assert await count_stored(worker, tokens(100)) == 96
        assert not unfinished.exists()
        assert worker.worker.store.folder.budget.used_bytes == size_of(tmp_path)


@pytest.mark.parametrize("call", ["match", "read_segments", "write_segment"])
@in_loop
async def test_a_hung_disk_holds_up_neither_answers_nor_shutdown(tmp_path, monkeypatch, call):
    monkeypatch.setattr("kvspan.engine.store._FLUSH_SECONDS", 0.05)
    answers = threading.Event()
    num_hung = 0
    with contextlib.ExitStack() as stack:
        stack.callback(answers.set)
        async with node(zoo.tiny("llama"), store=store_at(tmp_path)) as worker:
            await count_cached(worker, tokens(100))
            store = worker.worker.store
            owner = store.folder if call == "match" else disk
            real = getattr(owner, call)

            def hang(*arguments):
                nonlocal num_hung
                num_hung += 1
                answers.wait()
                return real(*arguments)

            monkeypatch.setattr(owner, call, hang)
            deadline = "LOOKUP_SECONDS" if call == "match" else "READ_SECONDS"
            with monkeypatch.context() as patch:
                patch.setattr(store_reader, deadline, 0.1)
                for seed in range(3):
                    worker.worker.cache.clear()
                    await worker.check([tokens(100) + tokens(40, seed)], 4)
                    await until(lambda: num_hung)
            assert 1 <= num_hung <= 2
            assert not any(worker.worker.pool.num_in_use)
            if call == "read_segments":
                answers.set()
                await until(lambda: not store.reader.is_hung)
                assert await count_stored(worker, tokens(100)) == 96
        await asyncio.get_running_loop().shutdown_default_executor()


@in_loop
async def test_a_hit_that_is_part_device_and_part_host_counts_as_both():
    options = {"host_cache_size": "8MiB", "host_watermark": 0}
    async with node(zoo.tiny("llama"), **options) as worker:
        await worker.check([tokens(161)], 1)
        for _ in range(4):
            worker.worker.cache.device.evict()
        await worker.check([tokens(161)], 4)
        device, host = worker.service.report().tiers
    assert (device.hit_tokens, host.hit_tokens) == (112, 48)

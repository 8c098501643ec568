"""Building the C kernels, capturing them, and their threads."""

import contextlib
import gc
import os
import shlex
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kvspan.kernels.c import build
from kvspan.kernels.c.ops import COps
from kvspan.kernels.interface import AttentionMask
from kvspan.kernels.select import select_ops
from support import op_checks as checks
from support.op_checks import AttentionShape, ints, make_batch, noise


@pytest.fixture
def ops():
    ops = COps(torch.float32)
    ops.num_threads = 4
    return ops


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A one-line source in place of the kernels, with an empty cache."""
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("KVSPAN_KERNELS", raising=False)
    (tmp_path / "one.c").write_text("int answer(void) { return 1; }")
    return tmp_path / "one.c"


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """A function that returns how many times the source has been compiled."""
    log = tmp_path / "log"
    wrapper = tmp_path / "logged cc"
    compiler = os.environ.get("CC") or "cc"
    wrapper.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec {compiler} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", shlex.quote(str(wrapper)))
    return lambda: log.read_text().count("one.c")


def load_afresh():
    build._load.cache_clear()
    return build.load_library()


def test_a_library_is_built_once_for_each_source_and_set_of_flags(source, builds, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: load_afresh().answer(), range(4))) == [1] * 4
    assert (load_afresh().answer(), builds()) == (1, 1)
    source.write_text("int answer(void) { return 2; }")
    assert (load_afresh().answer(), builds()) == (2, 2)
    monkeypatch.setattr(build, "cpu_flags", lambda: ("-DOTHER",))
    assert (load_afresh().answer(), builds()) == (2, 3)


def test_a_damaged_library_is_built_again(source, builds, monkeypatch, tmp_path):
    damaged = tmp_path / "other" / "kvspan" / Path(load_afresh()._name).name
    damaged.parent.mkdir(parents=True)
    damaged.write_text("no library")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert (load_afresh().answer(), builds()) == (1, 2)


def test_a_cache_that_cannot_be_written_is_not_needed(source, monkeypatch):
    # Nobody can make a folder inside a file, whereas root could ignore a folder's mode.
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    assert load_afresh().answer() == 1


@pytest.mark.parametrize("cause", ["no-such-compiler", "planted fault"])
def test_without_a_build_torch_takes_over_and_says_why(source, monkeypatch, caplog, cause):
    source.write_text("#error planted fault")
    if cause == "no-such-compiler":
        monkeypatch.setenv("CC", cause)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_ops("float32").name == "torch"
    assert "Using torch kernels" in caplog.text and cause in caplog.text
    with pytest.raises(build.BuildError, match=cause):
        select_ops("float32", "c")


def test_a_replay_is_one_call_between_eager_ops_and_owns_its_tensors(ops, monkeypatch):
    x = noise(3, 2**14)
    out = torch.zeros(3, 8)
    thread_counts = []

    def step():
        normed = torch.empty_like(x)
        ops.rms_norm(normed, x, noise(2**14, seed=1), 1e-5)
        ops.matmul(out, normed, ops.pack(noise(8, 2**14)))
        ops.eager(lambda: out.neg_())
        ops.act_and_mul(out, out, out, "silu")

    replay = ops.capture(step)
    assert not out.any()
    gc.collect()
    # These would overwrite any memory that the replay failed to keep alive.
    litter = [torch.full((2**14,), torch.nan) for _ in range(8)]
    x.copy_(noise(3, 2**14, seed=2))
    run = ops._commands._run

    def logged_run(commands, size, num_threads):
        thread_counts.append(num_threads)
        return run(commands, size, num_threads)

    monkeypatch.setattr(ops._commands, "_run", logged_run)
    ops.num_threads = 2
    ops.capture(replay)()
    assert thread_counts == [2, 2] and litter
    replayed = out.clone()
    step()
    assert torch.equal(out, replayed) and out.any()


def test_a_replay_follows_a_growing_context(ops):
    caches = AttentionShape(2).caches(ops, [range(600)])
    batch = make_batch([(0, 0, 1)])
    inputs = noise(600, 2, 16)
    x = torch.empty(1, 2, 16)
    out = torch.empty(1, 2, 16)

    def step():
        for cache in caches:
            ops.store(cache, x, batch)
        ops.attend(out, x, *caches, batch, 0.1, AttentionMask())

    replay = ops.capture(step)
    replayed = []
    whole = torch.empty_like(inputs)
    for position, token in enumerate(inputs):
        batch.positions[0] = position
        x[0] = token
        replay()
        replayed.append(out.clone())
    ops.attend(whole, inputs, *caches, make_batch([(0, 0, 600)]), 0.1, AttentionMask())
    assert torch.equal(torch.cat(replayed), whole)


def test_a_capture_records_only_its_own_thread_and_ends_on_an_error(ops):
    x = noise(2, 4)
    out = torch.zeros(2, 4)

    def step():
        thread = threading.Thread(target=ops.index_select, args=(out[:1], x, ints([0])))
        thread.start()
        thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        ops.capture(step)
    ops.index_select(out[1:], x, ints([1]))
    assert torch.equal(out, x)


def test_transfers_run_beside_steps_and_then_the_threads_sleep(ops):
    x = noise(5, 256)
    weight = ops.pack(noise(4096, 256))
    expected = torch.empty(5, 4096)
    out = torch.empty(5, 4096)
    ops.matmul(expected, x, weight)
    replay = ops.capture(lambda: ops.matmul(out, x, weight))
    with ThreadPoolExecutor(1) as pool:
        transfers = [
            pool.submit(
                checks.check_transfer, ops, "key", torch.bfloat16, range(300), layers=4, width=64
            )
            for _ in range(5)
        ]
        steps = 0
        while steps < 300 or not transfers[-1].done():
            ops.num_threads = 2 + steps % 7
            steps += 1
            out.zero_()
            replay()
            assert torch.equal(out, expected)
    assert [transfer.result() for transfer in transfers] == [None] * 5

    if sys.platform == "linux":
        deadline = time.monotonic() + 30
        while set(helper_states()) != {"S"} and time.monotonic() < deadline:
            time.sleep(0.01)
        assert helper_states().count("S") >= 7 and "R" not in helper_states()


def helper_states():
    """Return the scheduler state (R, S, ...) of each of the kernels' helper threads."""
    stats = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # some other thread has just ended
            stats.append(Path("/proc/self/task", task, "stat").read_text().split())
    return [stat[2] for stat in stats if stat[1] == "(kvspan-kernels)"]

"""Snapshot files restore exactly what was saved, in any layout, or else less, with a warning."""

import asyncio
import contextlib
import hashlib
import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from kvspan.core.parallel import ParallelConfig
from kvspan.transfer.snapshot.directory import WorkerName, assign_snapshots
from kvspan.transfer.span import file_format
from kvspan.transfer.span.manifest import SpanError
from kvspan.transfer.staging import disk
from support import SUPPORT, TESTS
from support.spans import attention, latent, layouts, models, pooled, recurrent
from support.stores import NAME, Store, text

FULL = ((attention(2, 8),),) * 2
HYBRID = (
    (attention(2, 2, reach="sliding", extent=24),),
    (recurrent(2, 2),),
    (attention(1, 4, "fp8"),),
    (latent(2, "bfloat16"), pooled(2)),
)
SPLIT = ParallelConfig(4, tp=2, pp=2, dcp=2)
TEXTS = [text((32, 1)), text((32, 1), (13, 2)), text((16, 1), (20, 3))]
NEWER = text((50, 4))
VERSION_1 = SUPPORT / "checkpoint-v1"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@st.composite
def forests(draw):
    """Texts that continue, cut short and fork from one another."""
    texts = [[]]
    for seed in range(draw(st.integers(1, 6))):
        stem = draw(st.sampled_from(texts))
        cut = draw(st.just(len(stem)) | st.integers(0, len(stem)))
        tokens = stem[:cut] + text((draw(st.integers(1, 70)), seed))
        if draw(st.booleans()) and len(tokens) >= 16:
            tokens = tokens[: len(tokens) // 16 * 16]
        texts.append(tokens)
    return draw(st.permutations(texts[1:]))


@settings(max_examples=25)
@given(st.data(), models(), forests())
def test_every_prefix_returns_exactly_in_any_other_layout(tmp_path_factory, data, caches, texts):
    folder = tmp_path_factory.mktemp("saved")
    blocks = st.sampled_from([16, 32, 48])
    before = Store(caches, data.draw(layouts(caches)), data.draw(blocks))
    after = Store(caches, data.draw(layouts(caches)), data.draw(blocks))
    for store in (before, after):
        store.staging_allocator.chunk_bytes = data.draw(st.sampled_from([6_000, 100_000]))
    before.compute(*texts).save(folder)
    after.compute(*data.draw(st.lists(st.sampled_from(texts), max_size=1))).restore(folder)
    assert all(after.has(tokens) for tokens in texts)


def test_files_of_version_1_still_open():
    """Never write these again: they stand for the files on people's disks."""
    digest = hashlib.sha256(b"".join(data for _, data in sorted(contents(VERSION_1).items())))
    assert digest.hexdigest() == "c0e672e987bfa6c530cd4ceec4fd798e9871de697e4bad40f177123e7762e861"
    for parallel in (None, SPLIT):
        store = Store(HYBRID, parallel, block=32).restore(VERSION_1)
        assert all(store.has(tokens) for tokens in TEXTS)


def test_files_are_safetensors_that_only_their_owner_can_read(tmp_path):
    saved = Store(HYBRID, SPLIT).compute(*TEXTS).save(tmp_path)
    assert Path(saved.files[3]).name == "cache-decode-dp0-pp1of2-tp1of2-dcp1of2-g1.safetensors"
    assert (saved.tokens, saved.bytes) == (32 + 13 + 20, sum(map(os.path.getsize, saved.files)))
    for path in saved.files:
        assert os.stat(path).st_mode & 0o077 == 0
        with safe_open(path, "numpy") as file:
            assert file.metadata().items() >= {("format", "kvspan-cache"), ("version", "1")}
            assert len(json.loads(file.get_tensor("index").tobytes())["records"]) == 3


def test_shared_rows_and_shared_heads_are_saved_once(tmp_path):
    caches = ((attention(1, 8),), (attention(1, 8, reach="sliding", extent=200),)) * 2
    texts = [text((160, 1)), *(text((160, 1), (16, seed)) for seed in range(2, 6))]
    saved = Store(caches, ParallelConfig(4, tp=2)).compute(*texts).save(tmp_path)
    rows = sum(file_format.read_header(Path(file)).rows_bytes for file in saved.files)
    assert rows == (160 + 4 * 16) * 4 * 2 * (8 * 4 + 4)


def test_each_rank_reads_only_its_own_layers_and_heads(tmp_path, monkeypatch):
    (file,) = Store(FULL).compute(text((64, 1))).save(tmp_path).files
    read = []

    class Counted(io.FileIO):
        def readinto(self, buffer):
            read.append(super().readinto(buffer))
            return read[-1]

    monkeypatch.setattr(disk.io, "FileIO", Counted)
    assert Store(FULL, ParallelConfig(2, tp=2, pp=2)).restore(tmp_path).has(text((64, 1)))
    assert sum(read) == file_format.read_header(Path(file)).rows_bytes


@pytest.mark.parametrize("kernels", ["c", "torch"])
@pytest.mark.parametrize(
    ("caches", "length"), [(FULL * 2, 96), (HYBRID, 100)], ids=["full", "hybrid"]
)
def test_both_tiers_are_saved_and_both_are_filled(tmp_path, caches, length, kernels):
    texts = [text((length, seed)) for seed in range(8)]
    sizes = {"pages": 30, "host_size": 1 << 20, "kernels": kernels}
    before = Store(caches, SPLIT if caches is HYBRID else None, **sizes).compute(*texts)
    tiers = [before.match(tokens).on_host for tokens in texts]
    assert tiers[0] and not tiers[-1]
    before.save(tmp_path)
    assert [before.match(tokens).on_host for tokens in texts] == tiers
    after = Store(caches, **sizes).restore(tmp_path)
    assert after.match(texts[0]).on_host and not after.match(texts[-1]).on_host
    assert all(after.has(tokens) for tokens in texts)


@pytest.mark.parametrize("caches", [FULL, HYBRID], ids=["full", "hybrid"])
def test_a_small_budget_or_a_small_cache_keeps_the_best(tmp_path, caches):
    texts = [text((96, seed)) for seed in range(8)]
    store = Store(caches).compute(*texts, texts[0])
    ranked = [texts[0], *texts[:0:-1]]
    whole = store.save(tmp_path).bytes
    smaller = Store(caches, pages=30).restore(tmp_path)
    assert store.save(tmp_path, whole // 2).bytes <= whole // 2
    for restored in (smaller, Store(caches).restore(tmp_path)):
        kept = [restored.has(tokens) for tokens in ranked]
        assert kept[0] and not kept[-1] and kept == sorted(kept, reverse=True)
    with pytest.raises(SpanError, match="no prefix fits in a checkpoint_size of 1,500 bytes"):
        store.save(tmp_path, 1500)
    assert Store(caches).restore(tmp_path).has(texts[0])


def store_turns(caches, num_turns):
    """Return a store and its texts, which end as a prompt and then as its long answer do."""
    store = Store(caches, pages=400)
    texts = []
    for seed in range(num_turns):
        prompt = text((48, seed))
        answered = text((200, seed))
        store.compute(answered, prompt)
        assert store.has(answered)  # This ranks it above the prompt, and outdates nothing.
        texts += [prompt, answered]
    return store, texts


def test_the_host_gets_every_restored_state_that_the_device_has_no_room_for(tmp_path):
    store, texts = store_turns(HYBRID, num_turns=8)
    store.save(tmp_path)
    restored = Store(HYBRID, pages=60, host_size=1 << 22).restore(tmp_path)
    assert all(restored.has(tokens) for tokens in texts)


def test_restored_states_are_evicted_in_the_same_order_as_before(tmp_path):
    caches = ((attention(1, 4),), (recurrent(2, 2),))
    store, _ = store_turns(caches, num_turns=3)
    store.save(tmp_path)
    restored = Store(caches).restore(tmp_path)
    saved_order = list(store.cache.device.eviction_queue.most_valuable_first())
    assert list(restored.cache.device.eviction_queue.most_valuable_first()) == saved_order


def test_the_start_of_a_prefix_that_is_too_long_is_kept(tmp_path):
    store = Store(FULL).compute(text((320, 1)))
    whole = store.save(tmp_path).bytes
    assert Store(FULL, pages=8).restore(tmp_path, max_model_len=100).has(text((96, 1)))
    assert store.save(tmp_path, whole - 1).tokens == 160
    assert Store(FULL).restore(tmp_path).has(text((160, 1)))


def test_what_is_evicted_during_a_save_is_saved_rightly_or_not_at_all(tmp_path):
    texts = [text((100, seed)) for seed in range(3)]
    store = Store(HYBRID, pages=80)
    store.compute(*texts).staging_allocator.chunk_bytes = 2000

    async def save_beside_requests():
        saving = asyncio.create_task(store.save_async(tmp_path))
        while not store.staging_allocator.num_buffers:
            await asyncio.sleep(0)
        store.cache.clear()
        store.compute(*(text((100, seed)) for seed in range(10, 20)))
        await saving

    asyncio.run(save_beside_requests())
    assert not any(store.has(tokens) for tokens in texts)
    after = Store(HYBRID).restore(tmp_path)
    assert [after.has(tokens) for tokens in texts] == [False, False, True]


def test_a_save_replaces_only_its_own_earlier_files(tmp_path):
    Store(HYBRID, model="other").compute(NEWER).save(tmp_path)
    Store(HYBRID).compute(NEWER).save(tmp_path, name=WorkerName("decode", 1))
    (tmp_path / "notes.txt").write_text("mine")
    others = contents(tmp_path)
    Store(HYBRID, SPLIT).compute(NEWER).save(tmp_path)  # of an old layout
    store = Store(HYBRID).compute(*TEXTS)
    store.save(tmp_path)
    (file,) = store.save(tmp_path).files
    assert Store(HYBRID).save(tmp_path).files == []
    assert contents(tmp_path) == others | {Path(file).name: Path(file).read_bytes()}

    same = Store(HYBRID, SPLIT).restore(tmp_path, workers=[NAME, WorkerName("decode", 1)])
    other = Store(HYBRID, model="other").restore(tmp_path)
    assert (same.has(TEXTS[0]), same.has(NEWER)) == (True, False)
    assert (other.restored, other.has(NEWER)) == (len(NEWER), True)


def test_a_snapshot_with_no_digest_is_restored_and_replaced_by_one_that_has(tmp_path):
    Store(HYBRID, SPLIT, model="sampled").compute(NEWER).save(tmp_path)
    store = Store(HYBRID, model="sampled+base").restore(tmp_path)
    assert store.has(NEWER)
    assert store.save(tmp_path).files == [str(file) for file in tmp_path.iterdir()]
    assert Store(HYBRID, model="sampled+base").restore(tmp_path).has(NEWER)
    assert not Store(HYBRID, model="sampled+tuned").restore(tmp_path).restored


def test_a_name_that_another_deployment_takes_first_is_left_to_it(tmp_path, monkeypatch):
    Store(HYBRID, model="other").compute(NEWER).save(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr("support.stores.next_generation", lambda *_: 1)
    with pytest.raises(SpanError, match="another deployment"):
        Store(HYBRID).compute(NEWER).save(tmp_path)
    assert contents(tmp_path) == before


def names(prefill, decode):
    counts = {"prefill": prefill, "decode": decode}
    return [WorkerName(role, replica) for role, count in counts.items() for replica in range(count)]


@given(*[st.builds(names, st.integers(0, 5), st.integers(1, 5))] * 2)
def test_each_snapshot_is_restored_once_whatever_the_roles_and_replicas(saved, workers):
    assigned = {name: assign_snapshots(name, workers, saved) for name in workers}
    assert all(assigned[name][0] == name for name in workers if name in saved)
    if saved[0].role == "decode" and workers[0].role == "prefill":  # a new role shares them
        shared = [
            owner for name in workers if name.role == "prefill" for owner in assigned.pop(name)
        ]
        assert sorted(shared) == sorted(saved)
    assert sorted(owner for owners in assigned.values() for owner in owners) == sorted(saved)
    assert assign_snapshots(WorkerName("decode", 7), workers, saved) == []


def test_two_replicas_merge_into_one(tmp_path):
    Store(HYBRID, SPLIT).compute(*TEXTS[:2]).save(tmp_path, name=WorkerName("prefill", 0))
    Store(HYBRID).compute(*TEXTS[::2]).save(tmp_path, name=WorkerName("decode", 1))
    store = Store(HYBRID).restore(tmp_path)
    assert all(store.has(tokens) for tokens in TEXTS) and store.restored == 32 + 13 + 20


@pytest.fixture
def saved(tmp_path):
    """The files of a good snapshot of TEXTS."""
    return [Path(file) for file in Store(HYBRID, SPLIT).compute(*TEXTS).save(tmp_path).files]


def assert_warned_and_right(folder, caplog):
    caplog.clear()
    store = Store(HYBRID).restore(folder)
    assert not all([store.has(tokens) for tokens in TEXTS])
    assert "not restored" in caplog.text and str(folder) in caplog.text
    return store


def test_a_flipped_bit_in_any_byte_of_a_header_or_an_index_is_noticed(saved):
    file = saved[1]
    good = file.read_bytes()
    rows = range(file_format.HEADER_BYTES, len(good) - file_format.read_header(file).index_bytes)
    with file.open("r+b", buffering=0) as stream:
        for at in (at for at in range(len(good)) if at not in rows):
            os.pwrite(stream.fileno(), bytes([good[at] ^ 1 << at % 8]), at)
            with pytest.raises(SpanError, match=r"damaged|format version"):
                file_format.read_index(file, file_format.read_header(file))
            os.pwrite(stream.fileno(), good[at : at + 1], at)


def test_damage_anywhere_costs_a_warning_and_never_a_wrong_row(saved, tmp_path, caplog):
    partly_restored = False
    for file in saved:
        good = file.read_bytes()
        flips = [
            0,
            100,
            *range(file_format.HEADER_BYTES, len(good), len(good) // 12),
            len(good) - 1,
        ]
        flipped = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in flips]
        for data in [*flipped, *(good[:size] for size in (0, 500, 1100, -1)), good + b"\0"]:
            file.write_bytes(data)
            if assert_warned_and_right(tmp_path, caplog).restored > 0:
                partly_restored = True
        file.write_bytes(good)
    assert partly_restored, "damage to one record's rows should leave the others"


def test_a_generation_counts_only_with_all_its_own_files(saved, tmp_path, tmp_path_factory, caplog):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    stranger = Store(HYBRID, SPLIT).compute(*TEXTS).save(elsewhere).files[2]
    for source in (stranger, saved[3], None):
        if source:
            shutil.copy(source, saved[2])
        else:
            saved[2].unlink()
        assert assert_warned_and_right(tmp_path, caplog).restored == 0


def test_a_later_version_is_neither_read_nor_pruned(saved, tmp_path, caplog):
    for file in saved:
        file.write_bytes(file.read_bytes().replace(b'"version":"1"', b'"version":"2"'))
    before = contents(tmp_path)
    assert_warned_and_right(tmp_path, caplog)
    assert "has format version 2; this kvspan reads 1" in caplog.text
    Store(HYBRID, SPLIT).compute(NEWER).save(tmp_path)
    assert contents(tmp_path).items() > before.items()


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_leaves_the_folder_as_it_was(saved, tmp_path):
    before = contents(tmp_path)
    store = Store(HYBRID, SPLIT).compute(*TEXTS)
    # In the header, in the rows, and in the last byte of the largest file, when others are whole.
    for size in (100, 1100, max(map(len, before.values())) - 1):
        with pytest.raises(SpanError, match="File too large"), files_of_at_most(size):
            store.save(tmp_path)
        assert contents(tmp_path) == before
    assert len(store.save(tmp_path).files) == len(contents(tmp_path)) == 4


def die_while_saving(folder):
    """For each step of a save, fork a child that is killed at its third call of that step."""
    for module, step in [(disk, "write_segment"), (file_format, "finish"), (file_format, "prune")]:
        child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            continue
        real = getattr(module, step)
        calls = []
        lock = threading.Lock()

        def dying(*arguments, real=real, calls=calls, lock=lock):
            with lock:
                if len(calls) == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                calls.append(real(*arguments))

        setattr(module, step, dying)
        Store(HYBRID, SPLIT).compute(NEWER).save(Path(folder, step))
        os._exit(1)


def test_a_kill_at_any_step_leaves_a_whole_snapshot(tmp_path, caplog):
    for step in ("write_segment", "finish", "prune"):
        Store(HYBRID, SPLIT).compute(*TEXTS).save(tmp_path / step)
    module = f"transfer.{Path(__file__).stem}"
    program = f"import {module}; {module}.die_while_saving({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", program], cwd=TESTS, check=True)
    for step, count, new in [("write_segment", 8, False), ("finish", 8, False), ("prune", 4, True)]:
        caplog.clear()
        assert len(contents(tmp_path / step)) == count
        store = Store(HYBRID, SPLIT).restore(tmp_path / step)
        assert [store.has(tokens) for tokens in (NEWER, *TEXTS)] == [new, *[not new] * 3]
        assert ("never finished" in caplog.text) == (not new)
        store.save(tmp_path / step)
        assert len(contents(tmp_path / step)) == 4

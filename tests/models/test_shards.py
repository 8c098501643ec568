"""Tests that weight shards equal the original, are written safely, and are refused if wrong."""

import errno
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kvspan.core.errors import ConfigError
from kvspan.core.parallel import ParallelConfig
from kvspan.kernels.quantised import Quantised
from kvspan.models.loading import shard_writer
from kvspan.models.loading.shard_writer import write_shards
from kvspan.models.loading.source import open_model
from kvspan.models.loading.weights import rank_reader
from kvspan.models.spec.parallel import rank_spec
from kvspan.models.spec.weight_map import WeightSlice, iter_weight_slices
from support import zoo
from support.driver import Driver, Ranks, largest_error
from support.model_cases import SHORT_SCHEDULE, SINGLE, edit_config
from support.quantising import EXPERTS, quantised

MANIFEST = "kvspan-shards.json"
ONE = ParallelConfig(3)
TP = ParallelConfig(3, tp=2)
PP = ParallelConfig(3, pp=2)
BOTH = ParallelConfig(3, tp=2, pp=2)


def split(model, folder, *parallel_configs):
    write_shards(open_model(str(model)), parallel_configs, folder)
    return open_model(str(folder))


def shard_files(folder):
    return sorted(folder.glob("weights-*"))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_same_weights(shards, original, parallel):
    assert (shards.spec, shards.dtype) == (original.spec, original.dtype)
    assert (shards.fingerprint, shards.digest) == (original.fingerprint, original.digest)
    shards.check_weights(parallel)
    for rank_info in parallel.rank_infos():
        readers = rank_reader(shards, rank_info), rank_reader(original, rank_info)
        for part in iter_weight_slices(rank_spec(original.spec, rank_info)):
            actual, expected = (read(part) for read in readers)
            assert type(actual) is type(expected)
            if isinstance(actual, Quantised):
                actual = actual.dequantise()
                expected = expected.dequantise()
            assert torch.equal(actual, expected), part


# Digests of the slices that each rank's file holds. If one changes, then models/spec/parallel.py
# or a family asks for other slices, and shards that people have stored may no longer have them.
SLICES = {
    "llama": "65848451243e",
    "mistral": "65848451243e",
    "qwen2": "a6682bce8055",
    "qwen3": "8f0ea24ac0c4",
    "gemma3_text": "0d27fe028bb5",
    "qwen3_moe": "af8d2c9d7823",
    "qwen3_5_text": "16e1116f8c2a",
    "qwen3_5_moe_text": "2a1e2aa345f5",
    "qwen3_next": "4aba4a9a90cf",
    "deepseek_v3": "47c950897b0c",
    "kimi_linear": "a481351d786f",
    "glm5_next": "07bc6089848d",
    "granitemoehybrid": "3808cada41e1",
    "gpt_oss": "8189ce5c0e85",
    "llama4_text": "a3de5ac7221b",
}


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_every_family(family, tmp_path):
    original = open_model(str(zoo.tiny(family)))
    parallel_configs = (BOTH, ParallelConfig(3, tp=4))
    shards = split(original.folder, tmp_path, *parallel_configs)
    for parallel in parallel_configs:
        assert_same_weights(shards, original, parallel)
    keys = [sorted(load_file(file)) for file in shard_files(tmp_path)]
    assert hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:12] == SLICES.get(family)


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("deepseek_v3", "fp8 ragged", {}),
        ("gpt_oss", "gpt-oss", {"matrices": EXPERTS}),
        ("gpt_oss", "modelopt nvfp4", {}),
        ("llama", "modelopt file", {}),
        ("llama", "compressed nvfp4", {"matrices": r".*(proj|lm_head)\.weight"}),
    ],
)
def test_quantised_weights_stay_so(family, scheme, options, tmp_path):
    original = open_model(str(quantised(family, scheme, **options)[0]))
    assert_same_weights(split(original.folder, tmp_path, TP), original, TP)
    for file in shard_files(tmp_path):
        assert file.stat().st_size < 0.66 * (original.folder / SINGLE).stat().st_size


def test_each_rank_needs_only_its_own_file(tmp_path):
    original, dequantised = quantised("qwen3_next", "fp8 ragged")
    copy = shutil.copytree(original, tmp_path / "original")
    source = split(copy, tmp_path / "shards", BOTH)
    shutil.rmtree(copy)
    files = {file: file.read_bytes() for file in shard_files(source.folder)}
    with Ranks(source, tp=2, pp=2) as ranks:
        for file in files:
            file.unlink()
        ranks.drivers = []
        for mesh, (file, data) in zip(ranks.meshes, files.items(), strict=True):
            file.write_bytes(data)
            ranks.drivers.append(Driver(open_model(str(source.folder)), mesh=mesh))
            file.unlink()
        assert largest_error(ranks, dequantised, SHORT_SCHEDULE) < 1e-4


def test_the_head_is_tied_as_in_the_original(tmp_path):
    untied = shutil.copytree(zoo.tiny("llama"), tmp_path / "untied")
    edit_config(untied, tie_word_embeddings=True)
    for index, model in enumerate((untied, zoo.tiny("llama", tie_word_embeddings=True))):
        shards = split(model, tmp_path / str(index), BOTH)
        assert_same_weights(shards, open_model(str(model)), BOTH)


def test_memory_does_not_grow_with_a_tensor(tmp_path, monkeypatch):
    original = open_model(str(zoo.tiny("llama", vocab_size=20000)))  # two tensors of 5 MB
    monkeypatch.setattr(shard_writer, "_CHUNK_BYTES", 100_000)
    tracemalloc.start()
    try:
        write_shards(original, [ONE], tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert_same_weights(open_model(str(tmp_path)), original, ONE)


def test_the_command(tmp_path):
    model = shutil.copytree(zoo.tiny("llama"), tmp_path / "model")
    for name in ("tokenizer.json", "chat_template.jinja"):
        (model / name).write_text("{}")
    (tmp_path / "both.yaml").write_text("model: model\nprefill: {pp: 2}\ndecode: {tp: 4, dcp: 2}")
    code = """
import pytest, sys, typer
from kvspan.cli.shard import ConfigError, shard
app = typer.Typer()
app.command()(shard)
for line in ("model out --tp 2", "both.yaml out"):
    app(line.split(), standalone_mode=False)
for line, cause in (("both.yaml out --pp 2", "no use"), ("model out --tp 3", "can take tp 1")):
    with pytest.raises(ConfigError, match=cause):
        app(line.split(), standalone_mode=False)
assert not sys.modules["torch"]
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    small = {name: data for name, data in contents(model).items() if name != SINGLE}
    assert small.items() <= contents(tmp_path / "out").items()
    assert len(shard_files(tmp_path / "out")) == 8
    for parallel in (TP, PP, ParallelConfig(3, tp=4, dcp=2)):
        assert_same_weights(open_model(str(tmp_path / "out")), open_model(str(model)), parallel)


# The format. Never change this test: add another for a new version.


def write_version_1(model, folder):
    """The tiny Llama for tp 2, as docs/shards.md has it, with none of the product's code."""
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    tensors = {name.removeprefix("model."): t for name, t in load_file(model / SINGLE).items()}
    headers = []
    for rank in range(2):
        held = {}
        for name, tensor in tensors.items():
            cut = [slice(0, size) for size in tensor.shape]
            if tensor.ndim == 2:
                axis = int("o_proj" in name or "down_proj" in name)
                middle = {32: 16, 64: 32, 96: 64, 512: 256}[tensor.shape[axis]]
                cut[axis] = slice(middle, tensor.shape[axis]) if rank else slice(0, middle)
            key = f"{name}[{','.join(f'{axis.start}:{axis.stop}' for axis in cut)}]"
            held[key] = tensor[tuple(cut)].contiguous()
        file = folder / f"weights-pp0of1-tp{rank}of2-g1.safetensors"
        label = {"format": "kvspan-shards", "version": "1", "layout": "tp 2, pp 1"}
        save_file(held, file, label | {"fingerprint": "original", "rank": str(rank)})
        data = file.read_bytes()
        headers.append(hashlib.sha256(data[8:][: int.from_bytes(data[:8], "little")]).hexdigest())
    manifest = {
        "format": "kvspan-shards",
        "version": 1,
        "fingerprint": "original",
        "tied": False,
        "sets": [{"tp": 2, "pp": 1, "generation": 1, "headers": headers}],
        "settings": json.loads((model / "config.json").read_text()),
        "tensors": {name: ["F32", list(tensor.shape)] for name, tensor in tensors.items()},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest))


def test_version_1_opens(tmp_path):
    write_version_1(zoo.tiny("llama"), tmp_path / "old")
    source = open_model(str(tmp_path / "old"))
    assert source.fingerprint == "original"
    source.check_weights(TP)
    with Ranks(source, tp=2) as ranks:
        assert largest_error(ranks, zoo.tiny("llama"), SHORT_SCHEDULE) < 1e-4


def test_version_2_is_what_is_written(tmp_path):
    """It is version 1, with digests in the manifest."""
    old = tmp_path / "old"
    new = tmp_path / "new"
    write_version_1(zoo.tiny("llama"), old)
    source = split(zoo.tiny("llama"), new, TP)
    fingerprint = {"fingerprint": source.fingerprint}
    expected, actual = (json.loads((folder / MANIFEST).read_text()) for folder in (old, new))
    expected["sets"][0]["headers"] = actual["sets"][0]["headers"]  # the order of keys is free
    digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in shard_files(new)]
    expected["sets"][0]["digests"] = digests
    assert actual == expected | fingerprint | {"version": 2, "digest": source.digest}
    for file in shard_files(old):
        torch.testing.assert_close(load_file(new / file.name), load_file(file), rtol=0, atol=0)
        with safe_open(file, "pt") as old_file, safe_open(new / file.name, "pt") as new_file:
            assert new_file.metadata() == old_file.metadata() | fingerprint


def test_a_shard_serves_any_slice_that_it_holds_and_no_other(tmp_path):
    original = open_model(str(zoo.tiny("qwen3_5_text")))
    shards = split(original.folder, tmp_path, TP)
    rank_info = TP.rank_info(1)
    name = "layers.0.linear_attn.in_proj_qkv.weight"
    assert f"{name}[16:32+48:64+128:192,0:64]" in load_file(shard_files(tmp_path)[1])
    whole = WeightSlice.whole(name, 192, 64)
    read = rank_reader(shards, rank_info)
    part = whole.rows(131, 180, 3).transpose().rows(5, 9)
    assert torch.equal(read(part), rank_reader(original, rank_info)(part))
    with pytest.raises(ConfigError, match=r"tp1of2.*does not hold .*\[16:64,0:64\]"):
        read(whole.rows(16, 64))


# Writing


def test_only_stale_shards_are_pruned(tmp_path):
    split(zoo.tiny("llama"), tmp_path, TP, PP)
    kept = ["notes.tmp", "cache-decode-dp0-pp0of1-tp0of1-dcp0of1-g1.safetensors.tmp"]
    for name in (*kept, "weights-pp0of3-g9.safetensors", "weights-pp0of1-g1.safetensors.tmp"):
        (tmp_path / name).write_text("left here")
    split(zoo.tiny("llama"), tmp_path, TP, TP)
    assert contents(tmp_path).keys() == {
        *(*kept, MANIFEST, "config.json", "generation_config.json"),
        *(f"weights-pp0of1-tp{rank}of2-g3.safetensors" for rank in range(2)),
        *(f"weights-pp{stage}of2-g2.safetensors" for stage in range(2)),
    }


def test_a_kill_at_any_moment(tmp_path, monkeypatch):
    """A copy of the folder stands for a kill, at every step of a first and a second write."""
    original = open_model(str(zoo.tiny("llama")))
    folder = tmp_path / "out"
    copies = []
    calls = []

    def watch(name):
        real = getattr(os, name)

        def call(*arguments):
            calls.append(name)
            if not copies or contents(copies[-1]) != contents(folder):
                copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return real(*arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, watch(name))
        for _ in range(2):
            write_shards(original, [TP], folder)
    assert "".join(call[0] for call in calls).count("frf") == calls.count("replace") > 6

    good = []
    for copy in copies:
        try:
            assert_same_weights(open_model(str(copy)), original, TP)
            good.append(True)
        except ConfigError:
            good.append(False)
        write_shards(original, [TP], copy)
        assert len(contents(copy)) == len(contents(folder))
    assert good == sorted(good) and min(good.count(True), good.count(False)) > 6


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    split(zoo.tiny("llama"), tmp_path, TP)
    before = contents(tmp_path)
    real = os.fsync

    def sync(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("tp1of2-g2.safetensors.tmp"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(ConfigError, match="No space left"):
        split(zoo.tiny("llama"), tmp_path, TP)
    assert contents(tmp_path) == before


def test_nothing_is_clobbered(tmp_path):
    model = shutil.copytree(zoo.tiny("llama"), tmp_path / "model")
    other, newer, loose = (tmp_path / name for name in ("other", "newer", "loose"))
    split(zoo.tiny("mistral"), other, ONE)
    split(model, newer, ONE)
    edit_manifest(newer, version=4)
    (shutil.copytree(other, loose) / MANIFEST).unlink()
    for source, folder, cause in (
        (model, model, "already holds a model's config.json"),
        (model, other, "shards of another model"),
        (model, newer, "version 4"),
        (model, loose, "already holds"),
        (other, other, "already split"),
    ):
        before = contents(folder)
        with pytest.raises(ConfigError, match=cause):
            split(source, folder, TP)
        assert contents(folder) == before
    with pytest.raises(ConfigError, match=r"config\.json: File exists"):
        split(model, model / "config.json", TP)


def test_one_writer_at_a_time(tmp_path):
    source = open_model(str(zoo.tiny("llama")))
    refused = []

    def try_second_writer(file):
        with pytest.raises(ConfigError, match="is writing to it"):
            write_shards(source, [TP], tmp_path)
        refused.append(file)

    write_shards(source, [ONE], tmp_path, on_written=try_second_writer)
    assert refused == shard_files(tmp_path)


# Refusals


def edit_manifest(folder, **changes):
    file = folder / MANIFEST
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_wrong_shard_is_refused_by_name(tmp_path):
    source = split(zoo.tiny("llama"), tmp_path / "shards", TP, PP)
    split(zoo.tiny("llama", seed=1), tmp_path / "other", TP)
    first, file, _, stage = shard_files(source.folder)
    whole = file.read_bytes()
    for data, cause in (
        (None, "No such file"),
        (b"", "truncated"),
        (whole[:100], "truncated"),
        (whole[:-1], "truncated"),
        (whole.replace(b'"shape"', b'"shap?"', 1), "not a safetensors file"),
        (whole.replace(b"[256:512,", b"[255:511,", 1), "header is damaged"),
        (whole.replace(b'"version":"1"', b'"version":"2"'), "version is 2"),
        (first.read_bytes(), "rank is 0 and not 1"),
        (stage.read_bytes(), "layout is tp 1, pp 2"),
        ((tmp_path / "other" / file.name).read_bytes(), "fingerprint"),
        ((zoo.tiny("llama") / SINGLE).read_bytes(), "format is pt"),
    ):
        if data is None:
            file.unlink()
        else:
            file.write_bytes(data)
        message = f"{re.escape(file.name)}: .*{cause}"
        with pytest.raises(ConfigError, match=message):
            source.check_weights(TP)
        with pytest.raises(ConfigError, match=message):
            rank_reader(source, TP.rank_info(1))
        source.check_weights(PP)


def test_a_missing_layout_names_those_present(tmp_path):
    with pytest.raises(ConfigError, match=r"for tp 2, pp 2.*present: tp 2, pp 1; tp 1, pp 2\."):
        split(zoo.tiny("llama"), tmp_path, TP, PP).check_weights(BOTH)
    assert open_model(str(zoo.tiny("llama"))).check_weights(BOTH) is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 4}, "version 4"),
        ({"version": 3}, "its drafter does not fit version 3"),
        ({"digest": ""}, "damaged.*digest"),
        ({"tensors": []}, "damaged.*tensors"),
        ({"sets": [{"tp": 2, "pp": 1, "generation": 1, "headers": []}]}, "damaged"),
    ],
)
def test_a_wrong_manifest_is_refused(changes, cause, tmp_path):
    split(zoo.tiny("llama"), tmp_path, ONE)
    edit_manifest(tmp_path, **changes)
    with pytest.raises(ConfigError, match=f"{MANIFEST}: .*{cause}"):
        open_model(str(tmp_path))


def test_an_edited_config_cannot_keep_the_fingerprint(tmp_path):
    split(zoo.tiny("mistral"), tmp_path, ONE)
    edit_config(tmp_path, sliding_window=25)
    with pytest.raises(ConfigError, match=r"config\.json .* has changed"):
        open_model(str(tmp_path))

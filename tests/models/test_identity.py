"""Tests that a model's identity covers every byte, and that no other bytes are ever loaded."""

import hashlib
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvspan.core import file_digests
from kvspan.core.errors import ConfigError
from kvspan.core.parallel import ParallelConfig
from kvspan.core.settings import parse_settings
from kvspan.engine.config import build_worker_configs
from kvspan.engine.executor.rank import Rank
from kvspan.kernels.reference import TorchOps
from kvspan.models.loading.checkpoint import read_checkpoint
from kvspan.models.loading.mtp import open_mtp
from kvspan.models.loading.shard_writer import write_shards
from kvspan.models.loading.source import find_local_copy, open_model
from kvspan.models.loading.weights import WeightLoader, drafter_reader, rank_reader
from kvspan.models.spec.weight_map import iter_weight_slices
from kvspan.router.intake.defaults import ServedModel
from kvspan.router.intake.processor import InputProcessor
from support import zoo
from support.driver import Driver
from support.model_cases import SINGLE, edit_config

ONE = ParallelConfig(3)
TP = ParallelConfig(3, tp=2)
CHANGED = "has changed since kvspan opened the model"
MANIFEST = "kvspan-shards.json"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(zoo.tiny("llama"), tmp_path / "model")


def fine_tune(folder):
    """Change one weight in place, where the fingerprint does not look, and keep the file's time."""
    tensor = read_checkpoint(folder)["embed_tokens.weight"]
    flip_byte(tensor.file, tensor.start + 5000)
    return folder


def flip_byte(file, offset):
    before = file.stat()
    with file.open("r+b") as stream:
        os.pwrite(stream.fileno(), bytes([os.pread(stream.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def configure(folder, **settings):
    settings = parse_settings({"model": str(folder), "max_model_len": 64, **settings})
    return build_worker_configs(settings, open_model(str(folder)))["decode"]


def test_one_bit_makes_another_model_and_a_copy_does_not(model):
    original = open_model(str(zoo.tiny("llama")))
    edit_config(model, transformers_version="4.0.0")
    assert open_model(str(model)).digest == original.digest
    tuned = open_model(str(fine_tune(model)))
    assert tuned.fingerprint == original.fingerprint and tuned.digest != original.digest


@pytest.mark.parametrize("as_drafter", [False, True])
def test_a_rank_refuses_weights_that_changed_until_they_are_back(model, as_drafter):
    def open_config():
        if not as_drafter:
            return configure(model)
        speculation = {"method": "draft_model", "model": str(model)}
        return configure(zoo.tiny("mistral"), speculation=speculation)

    config = open_config()
    fine_tune(model)
    assert open_config().identity != config.identity
    with pytest.raises(ConfigError, match=f"{SINGLE}: {CHANGED}"):
        Rank(config, TorchOps(torch.float32))
    fine_tune(model)
    Rank(config, TorchOps(torch.float32)).close()


def test_an_mtp_head_in_its_own_file_is_covered(tmp_path):
    folder = shutil.copytree(zoo.tiny("qwen3_5_text"), tmp_path / "model")
    parts = iter_weight_slices(open_mtp(open_model(str(folder), weights="random")))
    head = {part.name: torch.ones(part.shape) for part in parts if part.name.startswith("mtp.")}
    save_file(head, folder / "mtp.safetensors")
    files = dict.fromkeys(load_file(folder / SINGLE), "text.safetensors")
    (folder / SINGLE).rename(folder / "text.safetensors")
    index = {"weight_map": files | dict.fromkeys(head, "mtp.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = configure(folder, speculation={"method": "mtp"})
    flip_byte(folder / "mtp.safetensors", 8000)
    assert configure(folder, speculation={"method": "mtp"}).identity != config.identity
    with pytest.raises(ConfigError, match=f"mtp.safetensors: {CHANGED}"):
        drafter_reader(config.attached.weights, config.source, config.parallel.target.rank_info(0))


@pytest.mark.parametrize("moment", ["between two tensors", "while a tensor is copied"])
def test_a_file_that_changes_during_the_load_fails_it(model, moment):
    class Interrupted(TorchOps):
        def pack(self, *arguments):
            if moment == "while a tensor is copied":
                fine_tune(model)
            return super().pack(*arguments)

    source = open_model(str(model))
    loader = WeightLoader(rank_reader(source, ONE.rank_info(0)), Interrupted(torch.float32))
    if moment == "between two tensors":
        loader.linear(source.spec.embedding)
        os.replace(shutil.copy(zoo.tiny("llama", seed=1) / SINGLE, model / "new"), model / SINGLE)
    with pytest.raises(ConfigError, match="changed while it was being read"):
        loader.linear(source.spec.head)


def test_no_file_stays_mapped(model):
    driver = Driver(model)
    before = driver.step((0, 0, [5, 6, 7]))
    assert str(model) not in Path("/proc/self/maps").read_text()
    (model / SINGLE).write_bytes(b"")
    torch.testing.assert_close(driver.step((0, 0, [5, 6, 7])), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "chat_template.jinja"])
def test_a_router_refuses_text_files_that_changed(tmp_path, name):
    folder = shutil.copytree(zoo.tiny("llama", tokenizer=True), tmp_path / "model")
    served = ServedModel("tiny", folder, 512, 64, files=open_model(str(folder)).small_files)
    InputProcessor(served)
    with (folder / name).open("a") as stream:
        stream.write(" ")
    with pytest.raises(ConfigError, match=f"{name}: {CHANGED}"):
        InputProcessor(served)


# Where digests come from


@pytest.fixture
def hashed(tmp_path, monkeypatch):
    """The weight files that are read to be hashed, as if every call were in a new process."""
    files = []
    real = file_digests._hash

    def record(file, *arguments):
        if file.suffix == ".safetensors":
            files.append(file)
        return real(file, *arguments)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digests, "_MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(file_digests, "_digest_file", file_digests._digest_file.__wrapped__)
    monkeypatch.setattr(file_digests, "_hash", record)
    return files


def test_each_version_of_a_file_is_hashed_once_by_all_ranks(model, hashed):
    source = open_model(str(model))
    shutil.rmtree(model.parent / "cache")
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(lambda _: rank_reader(source, ONE.rank_info(0)), range(4)))
    assert len(hashed) == 2
    assert open_model(str(fine_tune(model))).digest != source.digest and len(hashed) == 3


def test_a_damaged_or_unwritable_record_only_costs_time(model, hashed):
    digest = open_model(str(model)).digest
    for record in (model.parent / "cache").glob("kvspan/digests/*"):
        record.write_bytes(record.read_bytes()[:-9] + b"\xff")
    assert open_model(str(model)).digest == digest
    shutil.rmtree(model.parent / "cache")
    (model.parent / "cache").touch()
    assert open_model(str(model)).digest == digest and len(hashed) == 3


@pytest.mark.parametrize("place", ["hub cache", "local dir"])
def test_the_hubs_digest_is_used_until_the_file_is_touched(model, tmp_path, hashed, place):
    expected = open_model(str(model)).digest
    sha256 = hashlib.sha256((model / SINGLE).read_bytes()).hexdigest()
    folder = shutil.copytree(model, tmp_path / "snapshots" / "commit")
    if place == "hub cache":
        (tmp_path / "blobs").mkdir()
        (folder / SINGLE).rename(tmp_path / "blobs" / sha256)
        (folder / SINGLE).symlink_to(f"../../blobs/{sha256}")
    else:
        huggingface_hub._local_folder.write_download_metadata(folder, SINGLE, "commit", sha256)
    assert open_model(str(folder)).digest == expected and hashed == [model / SINGLE]
    time.sleep(0.02)  # one tick of the file system's clock
    assert open_model(str(fine_tune(folder))).digest != expected


def test_another_node_fetches_the_commit_that_the_deployment_has(model, tmp_path, monkeypatch):
    revisions = []

    def download(name, revision, **_):
        revisions.append(revision)
        return str(shutil.copytree(model, tmp_path / f"node{len(revisions)}" / "commit"))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    source = open_model("owner/tiny")
    shutil.rmtree(source.folder)
    assert find_local_copy(source).folder == tmp_path / "node2" / "commit"
    assert revisions == [None, "commit"]
    fine_tune(model)
    with pytest.raises(ConfigError, match="holds other weights"):
        find_local_copy(source)


# Shards


def split(model, folder, parallel, version=2):
    write_shards(open_model(str(model)), [parallel], folder)
    if version == 1:
        manifest = json.loads((folder / MANIFEST).read_text()) | {"version": 1}
        del manifest["digest"], manifest["sets"][0]["digests"]
        (folder / MANIFEST).write_text(json.dumps(manifest))
    return open_model(str(folder))


@pytest.mark.parametrize("version", [1, 2])
def test_a_fine_tune_is_not_added_to_its_bases_shards(model, tmp_path, version):
    folder = tmp_path / "shards"
    running = split(model, folder, TP, version)
    with pytest.raises(ConfigError, match="holds shards of another model"):
        split(fine_tune(model), folder, ONE)
    upgraded = split(fine_tune(model), folder, ONE)
    assert upgraded.digest == open_model(str(model)).digest
    for source in (running, upgraded):
        rank_reader(source, TP.rank_info(1))


@pytest.mark.parametrize("version", [1, 2])
def test_a_rank_refuses_a_shard_that_changed(model, tmp_path, version):
    folder = tmp_path / "shards"
    source = split(model, folder, ONE, version)
    (file,) = folder.glob("weights-*")
    flip_byte(file, file.stat().st_size - 1)
    with pytest.raises(ConfigError, match=f"{file.name}: (damaged|{CHANGED})"):
        rank_reader(source, ONE.rank_info(0))
    shutil.rmtree(folder)
    assert split(fine_tune(model), folder, ONE, version).digest != source.digest
    with pytest.raises(ConfigError, match=CHANGED):
        rank_reader(source, ONE.rank_info(0))


@pytest.mark.parametrize("version", [1, 2])
def test_another_node_needs_only_its_own_shard(model, tmp_path, version):
    source = split(model, tmp_path / "shards", TP, version)
    next(source.folder.glob("*tp0of2*")).unlink()
    rank_reader(find_local_copy(source), TP.rank_info(1))


def test_a_model_that_changes_while_it_is_split_leaves_no_set(model, tmp_path):
    folder = tmp_path / "shards"
    with pytest.raises(ConfigError, match="changed while it was being read"):
        write_shards(open_model(str(model)), [TP], folder, on_written=lambda _: fine_tune(model))
    assert not list(folder.glob("weights-*"))

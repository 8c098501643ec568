"""Tests that checkpoints load in the forms that users have, and that bad ones are refused."""

import json
import pickle
import re
import shutil
import subprocess
import sys

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file
from tqdm import tqdm

from kvspan.core.errors import ConfigError
from kvspan.models.loading.source import open_model
from support import zoo
from support.driver import Driver, largest_error, token_ids
from support.model_cases import SHORT_SCHEDULE, SINGLE, edit_config, edit_tensors

INDEX = "model.safetensors.index.json"


def copy_model(family, folder, **options):
    return shutil.copytree(zoo.tiny(family, **options), folder / "model")


def rename_tensors(folder, pattern, replacement):
    def change(tensors):
        renamed = {re.sub(pattern, replacement, name): t for name, t in tensors.items()}
        assert renamed.keys() != tensors.keys()
        return renamed

    edit_tensors(folder, change)


def save_in_several_files(folder, family="mistral", dtype=torch.float32):
    zoo.build(family).to(dtype).save_pretrained(folder, max_shard_size="100KB")
    return sorted(folder.glob("model-*.safetensors"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_shards_of_any_dtype_beside_stray_files(dtype, tmp_path):
    assert len(save_in_several_files(tmp_path, dtype=getattr(torch, dtype))) > 2
    (tmp_path / "consolidated.safetensors").write_bytes(b"not for us")
    assert open_model(str(tmp_path)).dtype == dtype
    assert largest_error(Driver(tmp_path, "float32"), tmp_path, SHORT_SCHEDULE) < 1e-4
    edit_config(tmp_path, dtype=None)
    assert open_model(str(tmp_path)).dtype == dtype


@pytest.mark.parametrize(
    "family",
    sorted({*zoo.FAMILIES, *zoo.WRAPPERS} - {"llama", "mistral", "qwen2", "qwen3", "gemma3_text"}),
)
def test_the_names_that_transformers_uses_in_memory(family, tmp_path):
    zoo.build(family).save_pretrained(tmp_path, save_original_format=False)
    assert largest_error(Driver(tmp_path), zoo.tiny(family), SHORT_SCHEDULE) < 1e-4


def test_published_kimi_calls_its_dense_layers_mlp(tmp_path):
    folder = copy_model("kimi_linear", tmp_path)
    rename_tensors(folder, r"layers\.0\.block_sparse_moe", "layers.0.mlp")
    assert largest_error(Driver(folder), zoo.tiny("kimi_linear"), SHORT_SCHEDULE) < 1e-4


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "llama4"])
def test_the_tiny_wrappers_have_the_published_prefix(family):
    assert "language_model.model.norm.weight" in load_file(zoo.tiny(family) / SINGLE)


def test_mtp_heads_and_rope_buffers_are_ignored(tmp_path):
    folder = copy_model("llama", tmp_path)
    names = "model.layers.3.eh_proj.weight", "mtp.fc.weight", "model.layers.0.rotary_emb.inv_freq"
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(2) for name in names})
    assert largest_error(Driver(folder), zoo.tiny("llama"), SHORT_SCHEDULE) < 1e-4


def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path):
    folder = copy_model("llama", tmp_path)
    edit_config(folder, tie_word_embeddings=True)
    assert largest_error(Driver(folder), folder, SHORT_SCHEDULE) < 1e-4
    edit_tensors(folder, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    spec = open_model(str(folder)).spec
    assert spec.head == spec.embedding


def test_no_file_stays_mapped(tmp_path):
    folder = copy_model("qwen3_5_text", tmp_path)
    driver = Driver(folder)
    (before,) = driver.step((0, 0, token_ids(5)))
    with (folder / SINGLE).open("r+b") as stream:
        stream.write(bytes((folder / SINGLE).stat().st_size))
    assert torch.equal(driver.step((0, 0, token_ids(5)))[0], before)


def test_yarn_stretches_the_context(tmp_path):
    folder = copy_model("qwen2", tmp_path)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    edit_config(folder, rope_scaling=yarn)
    assert zoo.read_spec(folder).max_positions == 16384


def test_fingerprint(tmp_path):
    original = open_model(str(zoo.tiny("mistral"))).fingerprint
    folder = copy_model("mistral", tmp_path)
    edit_config(folder, transformers_version="4.0.0", _name_or_path="elsewhere")
    assert open_model(str(folder), "bfloat16").fingerprint == original
    save_in_several_files(tmp_path / "shards")
    assert open_model(str(tmp_path / "shards")).fingerprint == original
    assert open_model(str(zoo.tiny("mistral", seed=1))).fingerprint != original
    edit_config(folder, sliding_window=25)
    assert open_model(str(folder)).fingerprint != original


def test_what_workers_and_the_scheduler_import():
    code = """
import pickle, sys
source = pickle.load(sys.stdin.buffer)
assert source.caches and not {"torch", "ray"} & sys.modules.keys()
import kvspan.models.decoder
assert not {"transformers", "ray"} & sys.modules.keys()
"""
    source = pickle.dumps(open_model(str(zoo.tiny("glm5_next"))))
    subprocess.run([sys.executable, "-c", code], input=source, check=True)


# The hub


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """The folder of owner/tiny in an otherwise empty hub cache, with the hub offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--owner--tiny"
    commit = "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    return repository / "snapshots" / commit


def test_offline_from_the_hub_cache(hub_cache):
    save_in_several_files(hub_cache)
    source = open_model("owner/tiny")
    assert (source.name, source.folder) == ("owner/tiny", hub_cache)
    with pytest.raises(ConfigError, match="owner/other: not a folder, and not available"):
        open_model("owner/other")


def test_only_what_is_needed_is_downloaded(hub_cache, tmp_path, monkeypatch):
    remote = tmp_path / "remote"
    shards = save_in_several_files(remote)
    for name in ("consolidated.safetensors", "pytorch_model.bin", "vision.safetensors"):
        (remote / name).write_bytes(b"not for us")
    index = json.loads((remote / INDEX).read_text())
    index["weight_map"]["vision_tower.weight"] = "vision.safetensors"
    (remote / INDEX).write_text(json.dumps(index))

    def download(name, revision, tqdm_class, **patterns):
        files = [file.name for file in remote.iterdir()]
        for file in huggingface_hub.utils.filter_repo_objects(files, **patterns):
            shutil.copy(remote / file, hub_cache)
        return str(hub_cache)

    def downloaded_weights():
        return sorted(file.name for file in hub_cache.iterdir() if file.suffix != ".json")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    edit_config(remote, hidden_act="relu")
    with pytest.raises(ConfigError, match="relu"):
        open_model("owner/tiny")
    assert downloaded_weights() == []
    edit_config(remote, hidden_act="silu")
    open_model("owner/tiny")
    assert downloaded_weights() == [shard.name for shard in shards]

    for shard in shards:
        shard.unlink()
        (hub_cache / shard.name).unlink()
    shutil.copy(zoo.tiny("mistral") / SINGLE, remote)
    open_model("owner/tiny")
    assert downloaded_weights() == [SINGLE]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_shown_only_for_missing_weights(
    hub_cache, monkeypatch, capsys, caplog, terminal
):
    def download(name, allow_patterns, tqdm_class, **_):
        for file in zoo.tiny("llama").iterdir():
            if file.name in allow_patterns:
                shutil.copy(file, hub_cache)
        (tqdm_class or tqdm)(total=8e6, initial=3e6, unit="B", desc="Fetching").close()
        return str(hub_cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    caplog.set_level("INFO")
    for missing in (True, False):
        caplog.clear()
        open_model("owner/tiny")
        assert ("Fetching" in capsys.readouterr().err) == (missing and terminal)
        assert ("owner/tiny: 3 of 8 MB" in caplog.text) == (missing and not terminal)


# Refusals

ROPE = {"rope_type": "default", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "gpt2"}, "model_type 'gpt2'"),
        ("llama", {"model_type": None}, "model_type None"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClass"),
        ("llama", {"architectures": "LlamaModel"}, "LlamaModel"),
        ("llama", {"hidden_act": "relu"}, "hidden_act.*relu"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ("llama", {"rope_parameters": ROPE | {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_parameters": ROPE | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling"),
        ("llama", {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": "big"}}, "factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"dtype": "float64"}, "dtype float64"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised.*awq"),
        ("llama", {"num_hidden_layers": 4}, r"layers\.3\..* is missing"),
        ("llama", {"intermediate_size": 64}, r"gate_proj.weight has shape \(96, 64\)"),
        ("qwen2", {"layer_types": [zoo.SLIDING] * 3}, "sliding_window"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral3", {"model_type": "ministral3"}, "model_type 'ministral3'"),
        ("qwen3_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"hidden_act": "situ"}, "activation_situ_linear_beta"),
        ("kimi_linear", {"attn_res_block_size": 0}, "attn_res_block_size"),
        ("glm5_next", {"indexer_types": ["full", "shared", "full"]}, "indexer_types"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "always_select_tail"),
        ("granitemoehybrid", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
    ],
)
def test_a_config_is_refused_by_name(family, changes, cause, tmp_path):
    folder = copy_model(family, tmp_path)
    edit_config(folder, **changes)
    with pytest.raises(ConfigError) as refusal:
        open_model(str(folder))
    assert re.search(cause, str(refusal.value).replace(str(folder), ""))


def test_a_quantised_config_can_still_be_described(tmp_path):
    folder = copy_model("llama", tmp_path)
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    assert zoo.read_spec(folder / "config.json") == open_model(str(zoo.tiny("llama"))).spec


def test_a_row_must_be_whole_words():
    folder = str(zoo.tiny("qwen3_5_text", linear_value_head_dim=5))
    with pytest.raises(ConfigError, match="value_tail has an odd size"):
        open_model(folder, "bfloat16")


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "norm.weight has dtype I8"),
        ("model.layers.1.mlp.up_proj.bias", torch.ones(96), "no use for .*up_proj.bias"),
        ("language_model.model.norm.weight", torch.ones(64), "two different tensors"),
    ],
)
def test_a_tensor_is_refused_by_name(name, tensor, cause, tmp_path):
    folder = copy_model("llama", tmp_path)
    edit_tensors(folder, lambda tensors: tensors | {name: tensor})
    with pytest.raises(ConfigError, match=cause):
        open_model(str(folder))


def test_damaged_files_are_refused_by_name(tmp_path):
    shard = save_in_several_files(tmp_path)[1]
    whole = shard.read_bytes()
    for damaged in (
        whole[:-1],
        whole[:20],
        b"",
        b"version https://git-lfs",
        b"\2" + bytes(7) + b"[]",
    ):
        shard.write_bytes(damaged)
        with pytest.raises(ConfigError, match=f"{shard.name}: truncated"):
            open_model(str(tmp_path))
    shard.unlink()
    with pytest.raises(ConfigError, match=f"{shard.name}: No such file"):
        open_model(str(tmp_path))
    (tmp_path / INDEX).write_text("{}")
    with pytest.raises(ConfigError, match="expected a weight_map"):
        open_model(str(tmp_path))
    (tmp_path / INDEX).rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigError, match=r"other formats \(\.bin"):
        open_model(str(tmp_path))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ConfigError, match=r"config\.json: not valid JSON"):
        open_model(str(tmp_path))


def test_a_missing_folder_or_an_unknown_dtype_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="absent: no such folder"):
        open_model(str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"config\.json: No such file"):
        open_model(str(tmp_path))
    with pytest.raises(ConfigError, match="dtype int8"):
        open_model(str(zoo.tiny("llama")), "int8")

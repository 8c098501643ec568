"""Tests that random weights need no file, have the config's format, and agree in every layout."""

import json
import shutil

import huggingface_hub
import pytest
import torch

from kvspan.core.errors import ConfigError
from kvspan.core.parallel import ParallelConfig
from kvspan.kernels.quantised import Quantised
from kvspan.models.loading.mtp import open_mtp
from kvspan.models.loading.shard_writer import write_shards
from kvspan.models.loading.source import open_model
from kvspan.models.loading.weights import drafter_reader, rank_reader
from kvspan.models.spec.weight_map import iter_weight_slices
from support import zoo
from support.driver import Driver, Ranks

FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["re:.*linear_attn.*"]}
PROMPT = (0, 0, list(range(5, 45)))


def open_random(folder, family, quantisation=None):
    file = folder / "bare.json"
    config = json.loads(zoo.configure(family).to_json_string())
    file.write_text(json.dumps(config | {"quantization_config": quantisation}))
    return open_model(str(file), "float32", weights="random")


def read_all(source, device="cpu"):
    rank_info = ParallelConfig(len(source.spec.layers)).rank_info(0)
    read = rank_reader(source, rank_info, torch.device(device))
    return {part.name: read(part) for part in iter_weight_slices(source.spec)}


@pytest.mark.parametrize(
    ("family", "quantisation"),
    [
        ("gemma3_text", None),
        ("granitemoehybrid", FP8),
        ("glm5_next", FP8),
        ("kimi_linear", None),
        ("gpt_oss", MXFP4),
        ("qwen3_5_moe_text", NVFP4),
    ],
)
def test_every_layout_computes_the_same_finite_logprobs(tmp_path, family, quantisation):
    source = open_random(tmp_path, family, quantisation)
    (expected,) = Driver(source).step(PROMPT)
    assert expected.isfinite().all() and expected.std(0).mean() > 0.02
    with Ranks(source, tp=2, pp=2) as ranks:
        torch.testing.assert_close(ranks.step(PROMPT)[0], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("family", "quantisation", "format", "modules"),
    [
        ("llama", None, None, set()),
        ("llama", FP8, "fp8", {"self_attn", "mlp"}),
        ("llama", FP8 | {"modules_to_not_convert": ["mlp"]}, "fp8", {"self_attn"}),
        ("gpt_oss", MXFP4, "mxfp4", {"mlp"}),
        ("qwen3_5_moe_text", NVFP4, "nvfp4", {"self_attn", "mlp"}),
    ],
)
def test_matrices_have_the_configs_format(tmp_path, device, family, quantisation, format, modules):
    weights = read_all(open_random(tmp_path, family, quantisation), device)
    packed = {name: values for name, values in weights.items() if isinstance(values, Quantised)}
    assert {name.split(".")[2] for name in packed} == modules
    assert not any(name.endswith((".gate.weight", "router.weight")) for name in packed)
    for name, matrix in packed.items():
        assert (matrix.format, matrix.codes.device.type) == (format, device)
        if device == "cpu" and "mlp" in name:
            assert 0.5 < matrix.dequantise().std() * matrix.shape[1] ** 0.5 < 2


def test_matrices_have_full_rank_and_are_unrelated(tmp_path):
    weights = read_all(open_random(tmp_path, "llama"))
    matrices = [weights[f"layers.{index}.mlp.up_proj.weight"].float() for index in range(3)]
    assert torch.linalg.matrix_rank(matrices[0]) == min(matrices[0].shape)
    correlations = torch.corrcoef(torch.stack(matrices).flatten(1))
    assert (correlations - torch.eye(3)).abs().max() < 0.06


def test_an_mtp_head_is_random_too(tmp_path):
    source = open_random(tmp_path, "qwen3_5_text")
    mtp = open_mtp(source)
    (part,) = mtp.spec.fc.parts
    assert drafter_reader(mtp.weights, source, ParallelConfig(3).rank_info(0))(part).std() > 0


def test_they_are_not_taken_for_the_real_model(tmp_path):
    folder = str(zoo.tiny("llama"))
    source = open_model(folder, weights="random")
    assert source.fingerprint != open_model(folder).fingerprint
    assert source.digest != open_model(folder).digest
    with pytest.raises(ConfigError, match="need no shards"):
        write_shards(source, [ParallelConfig(3)], tmp_path)


def test_no_weight_file_is_downloaded(tmp_path, monkeypatch):
    def download(name, allow_patterns, **_):
        assert not any(pattern.endswith(".safetensors") for pattern in allow_patterns)
        shutil.copy(zoo.tiny("llama") / "config.json", tmp_path)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert read_all(open_model("owner/tiny", weights="random"))

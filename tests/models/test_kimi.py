"""Kimi-K3 against an outside reference's recorded logprobs, and Kimi-K2 as DeepSeek-V3."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from kvspan.cache.groups import build_groups
from kvspan.cache.storage import KVStorage
from kvspan.core.errors import ConfigError
from kvspan.kernels.c.ops import COps
from kvspan.kernels.reference import TorchOps
from kvspan.models.decoder import Decoder
from kvspan.models.loading.checkpoint import TensorForm
from kvspan.models.loading.quant_config import read_quant_formats
from kvspan.models.loading.quant_layout import TensorCatalogue
from kvspan.models.loading.source import open_model
from kvspan.models.spec.weight_map import iter_weight_slices
from support import kimi_k3, zoo
from support.driver import Driver, Ranks, largest_error, make_batch, run_schedule, scattered_storage
from support.model_cases import OnlyViews, edit_config, edit_tensors, recording_ops
from support.workers import in_loop, pair


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kimi_k3.write(tmp_path_factory.mktemp("kimi_k3"))


def error_from_recording(driver):
    actual = run_schedule(driver)[:, :: kimi_k3.TOKEN_STRIDE]
    return float((actual - load_file(kimi_k3.RECORDING)["scheduled"]).abs().max())


@pytest.mark.parametrize("ops", [TorchOps, COps])
def test_k3_equals_the_reference(folder, ops):
    assert error_from_recording(Driver(folder, ops=ops(torch.float32))) < 1e-4


@pytest.mark.parametrize(
    "sizes",
    [{"tp": 2, "pp": 2}, {"tp": 4, "dcp": 2}, {"pp": 5}, {"tp": 4, "expert_parallel": True}],
    ids=str,
)
def test_k3_equals_the_reference_on_several_ranks(folder, sizes):
    with Ranks(folder, COps, **sizes) as ranks:
        assert error_from_recording(ranks) < 1e-4


@in_loop
async def test_k3_equals_the_reference_across_the_split(folder):
    recording = {name: values.tolist() for name, values in load_file(kimi_k3.RECORDING).items()}
    prompt = recording["prompt"]
    async with pair(folder, {"tp": 2, "pp": 2}, {"tp": 4, "dcp": 2}) as (prefill, decode):
        call = await decode.ask(prompt, len(recording["answer"]), via=prefill)
    assert call.trace.transport == "nixl"
    assert call.tokens == recording["answer"]
    assert call.logprobs == pytest.approx(recording["answer_logprobs"], abs=1e-4)


def test_a_pass_of_k3_only_calls_ops(folder):
    source = open_model(str(folder))
    real_ops = TorchOps(torch.float32)
    ops = recording_ops(real_ops)
    storage = scattered_storage(build_groups(source.caches, 16), real_ops)
    decoder = Decoder(source, ops, storage, max_batch_tokens=8, max_model_len=160)
    batch = make_batch([(0, 0, 3), (1, 5, 1)])
    with OnlyViews():
        decoder.forward(batch.positions, batch)
    assert ops.attend_residuals.call_count == 11 and not ops.eager.called


def test_k3_needs_the_tensors_outside_its_layers(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    name = "language_model.model.output_attn_res_proj.weight"
    edit_tensors(tmp_path, lambda tensors: {key: tensors[key] for key in tensors.keys() - {name}})
    with pytest.raises(ConfigError, match=r"output_attn_res_proj\.weight is missing"):
        open_model(str(tmp_path))


def test_k3_builds_at_its_published_sizes_and_uses_every_tensor(tmp_path):
    """Set K3_EXPERTS=896 for the published number of experts, which takes most of a minute."""
    config = kimi_k3.PUBLISHED | {"num_experts": int(os.environ.get("K3_EXPERTS", "16"))}
    (tmp_path / "config.json").write_text(json.dumps(kimi_k3.wrap(config)))
    spec = zoo.read_spec(tmp_path)
    forms = {}
    for name, shape in kimi_k3.list_tensors(config).items():
        short_name = name.removeprefix("language_model.").removeprefix("model.")
        forms[short_name] = TensorForm("U8" if ".experts." in name else "BF16", shape)
    catalogue = TensorCatalogue(forms, read_quant_formats(config, "K3"))
    parts = iter_weight_slices(spec)
    assert {stored.name for part in parts for stored in catalogue.stored_slices(part)} == set(forms)

    ops = TorchOps(torch.bfloat16, "meta")
    groups = build_groups(spec.caches("bfloat16"), 16)
    storage = KVStorage(groups, 1 << 33, 8, 4096, ops)
    decoder = Decoder(spec, ops, storage, max_batch_tokens=512, max_model_len=4096)
    assert decoder.streams.outputs.shape == (512, 9, 7168)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    """Its config has one group of experts, YaRN with no blend, and transformers' old keys."""
    yarn = {"factor": 32.0, "original_max_position_embeddings": 128, "beta_fast": 1.0}
    yarn |= {"beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    rope = yarn | {"rope_type": "yarn", "rope_theta": 50000.0}
    original = zoo.tiny("deepseek_v3", n_group=1, topk_group=1, rope_parameters=rope)
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["rope_interleave"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    edit_config(
        tmp_path,
        model_type="kimi_k2",
        auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        rope_theta=50000.0,
        rope_scaling=yarn | {"type": "yarn"},
    )
    assert largest_error(Driver(tmp_path), original) < 1e-4

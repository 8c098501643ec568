"""Tests that quantised checkpoints give right logprobs and stay packed, or are refused by name."""

import functools
import json
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from kvspan.core.errors import ConfigError
from kvspan.core.parallel import ParallelConfig
from kvspan.kernels.quantised import Quantised
from kvspan.kernels.reference import TorchOps
from kvspan.models.loading.source import open_model
from kvspan.models.loading.weights import rank_reader
from kvspan.models.spec.parallel import rank_spec
from kvspan.models.spec.weight_map import WeightSlice, iter_weight_slices
from support import zoo
from support.driver import Driver, largest_error, token_ids
from support.model_cases import SHORT_SCHEDULE, SINGLE, edit_config, edit_tensors
from support.quantising import (
    EXPERTS,
    MATRICES,
    compressed,
    fine_grained,
    fp8,
    modelopt,
    quantised,
)

CASES = [
    ("qwen3", "fp8", {}),
    ("qwen2", "fp8 ragged", {}),
    ("qwen2", "fp8", {"matrices": r".*k_proj\.weight"}),
    ("llama", "fp8 exponents", {}),
    ("deepseek_v3", "fp8 ragged", {}),
    ("glm5_next", "fp8", {}),
    ("qwen3_next", "fp8 ragged", {}),
    ("qwen3_5_moe", "fp8", {"fused": True}),
    ("llama4_text", "fp8 square", {}),
    ("gpt_oss", "gpt-oss", {"matrices": EXPERTS}),
    ("gpt_oss", "modelopt nvfp4", {}),
    ("deepseek_v3", "modelopt nvfp4", {}),
    ("qwen3_moe", "modelopt nvfp4", {"fused": True}),
    ("llama", "modelopt file", {}),
    ("qwen3_moe", "modelopt mixed", {}),
    ("llama", "modelopt mxfp4", {}),
    ("llama", "modelopt blocks", {}),
    ("llama", "modelopt rows", {}),
    ("glm5_next", "compressed nvfp4", {}),
    ("llama", "compressed nvfp4", {"matrices": r".*(proj|lm_head)\.weight"}),
    ("kimi_linear", "compressed mxfp4", {}),
    ("granitemoehybrid", "compressed blocks", {}),
    ("llama", "compressed rows", {}),
    ("qwen2", "awq", {"matrices": r".*([qvo]_proj|mlp.*|lm_head)\.weight"}),
    ("deepseek_v3", "awq", {}),
    ("qwen3_moe", "gptq", {}),
    ("qwen3_next", "gptq desc_act", {}),
    ("deepseek_v3", "compressed int4", {}),
]
SCALE_DTYPES = {"fp8": torch.float32, "int4": torch.float16}


class CountingOps(TorchOps):
    """Checks the quantised matrices that reach the back end, and counts their elements."""

    num_packed = 0

    def pack_quantised(self, parts, bias):
        for part in parts:
            if isinstance(part, Quantised):
                rows, columns = part.shape
                assert part.codes.dtype == torch.uint8
                num_stored = columns if part.column_order is None else len(part.column_order)
                assert part.scales.shape == (rows, -(-num_stored // part.group_size))
                assert part.scales.dtype == SCALE_DTYPES.get(part.format, torch.uint8)
                assert (part.row_scales is not None) == (part.format == "nvfp4")
                assert part.group_size % 16 == 0 or part.group_size == columns
                self.num_packed += rows * columns
        return super().pack_quantised(parts, bias)


@functools.cache
def folder_reader(folder):
    return rank_reader(open_model(str(folder)), ParallelConfig(3).rank_info(0))


@pytest.mark.parametrize(("family", "scheme", "options"), CASES)
def test_equal_to_transformers_and_still_packed(family, scheme, options):
    folder, dequantised = quantised(family, scheme, **options)
    ops = CountingOps(torch.float32)
    assert largest_error(Driver(folder, ops=ops), dequantised, SHORT_SCHEDULE) < 1e-4
    sizes = {
        # The third of MLA's kv_b_proj that gives keys is transposed, and so dequantised.
        name: tensor.numel() * 2 // 3 if "kv_b_proj" in name else tensor.numel()
        for name, tensor in load_file(dequantised / SINGLE).items()
        if re.fullmatch(options.get("matrices", MATRICES), name)
    }
    assert ops.num_packed == sum(sizes.values()) > 0


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("qwen3_moe", "fp8", {}),
        ("llama", "fp8 exponents", {}),
        ("gpt_oss", "gpt-oss", {"matrices": EXPERTS}),
    ],
)
def test_equal_to_the_dequantising_loaders_of_transformers(family, scheme, options):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder, _ = quantised(family, scheme, **options)
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    ids = token_ids(30)
    with torch.no_grad():
        expected = model.float()(torch.tensor([ids])).logits[0].log_softmax(-1)
    (actual,) = Driver(folder).step((0, 0, ids))
    assert (actual - expected).abs().max() < 1e-4


def test_llama4_with_a_matrix_for_each_expert(tmp_path):
    folder, dequantised = (shutil.copytree(zoo.tiny("llama4"), tmp_path / name) for name in "ab")
    stored = {}
    plain = {name: t.clone() for name, t in load_file(dequantised / SINGLE).items()}
    for name, tensor in plain.items():
        if not re.fullmatch(EXPERTS, name):
            stored[name] = tensor
            continue
        prefix, fused = name.rsplit(".", 1)
        kinds = fused.split("_")[:-1]
        for number, expert in enumerate(tensor):
            for kind, matrix in zip(kinds, expert.T.chunk(len(kinds)), strict=True):
                codes, scales, values = fp8(matrix.contiguous(), 1, 0)
                weight = f"{prefix}.{number}.{kind}_proj.weight"
                stored |= {weight: codes, f"{weight}_scale": scales}
                matrix.copy_(values)
    edit_tensors(folder, lambda _: stored)
    edit_tensors(dequantised, lambda _: plain)
    edit_config(folder, quantization_config=compressed("float-quantized", 8, "channel"))
    ops = CountingOps(torch.float32)
    assert largest_error(Driver(folder, ops=ops), dequantised, SHORT_SCHEDULE) < 1e-4
    assert ops.num_packed > 0


def test_a_quantised_embedding_is_dequantised():
    options = {"matrices": r".*embed_tokens\.weight", "tie_word_embeddings": True}
    folder, dequantised = quantised("llama", "compressed nvfp4", **options)
    ops = CountingOps(torch.float32)
    assert largest_error(Driver(folder, ops=ops), dequantised, SHORT_SCHEDULE) < 1e-4
    assert ops.num_packed == 0


def index_ranges(size):
    ends = st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)
    aligned = ends.map(lambda pair: [pair[0] // 16 * 16, -(-pair[1] // 16) * 16])
    return st.builds(lambda pair, step: range(*pair, step), ends | aligned, st.sampled_from([1, 2]))


@pytest.mark.parametrize(
    "scheme", ["fp8 ragged", "modelopt rows", "modelopt mxfp4", "compressed nvfp4"]
)
@given(rows=index_ranges(64), columns=index_ranges(96), transposed=st.booleans())
def test_any_slice(scheme, rows, columns, transposed):
    part = WeightSlice("layers.1.mlp.down_proj.weight", (64, 96), (rows, columns), transposed)
    actual, expected = (folder_reader(folder)(part) for folder in quantised("llama", scheme))
    if isinstance(actual, Quantised):
        actual = actual.dequantise()
    else:
        unit = 32 if "mxfp4" in scheme else 16
        assert transposed or columns.step > 1 or columns.start % unit or columns.stop % unit
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("family", "scheme", "options"), [CASES[i] for i in (4, 7, 8, 9, 10)])
def test_the_shares_of_two_ranks_stay_packed(family, scheme, options):
    folder, dequantised = quantised(family, scheme, **options)
    spec = open_model(str(folder)).spec
    read = folder_reader(folder)
    read_dequantised = folder_reader(dequantised)
    for rank_info in ParallelConfig(3, tp=2).rank_infos():
        for part in iter_weight_slices(rank_spec(spec, rank_info)):
            actual = read(part)
            if re.fullmatch(options.get("matrices", MATRICES), part.name):
                assert isinstance(actual, Quantised) or "kv_b_proj" in part.name
            actual = actual.dequantise() if isinstance(actual, Quantised) else actual
            torch.testing.assert_close(actual, read_dequantised(part), rtol=1e-6, atol=0)


def test_no_part_is_a_view_of_its_file(tmp_path):
    folder = shutil.copytree(quantised("llama", "compressed nvfp4")[0], tmp_path / "model")
    part = folder_reader(folder)(WeightSlice.whole("layers.0.mlp.up_proj.weight", 96, 64))
    before = part.dequantise()
    with (folder / SINGLE).open("r+b") as stream:
        stream.write(bytes((folder / SINGLE).stat().st_size))
    assert torch.equal(part.dequantise(), before)


# Refusals

NVFP4 = compressed("nvfp4-pack-quantized", 4, "tensor_group", group_size=16)
HADAMARD = {"config_groups": {"v": {"type": "hadamard"}}}
AWQ = {"quant_method": "awq", "bits": 4}
GPTQ = {"quant_method": "gptq", "bits": 4}
AWQ_LAYER = {"mlp": {"quant_algo": "W4A8_AWQ"}}


@pytest.mark.parametrize(
    ("quant_config", "cause"),
    [
        *(({"quant_method": m}, m) for m in ("gptq", "awq", "bitsandbytes", "fp_quant", "quark")),
        ({"bits": 4}, "no quant_method"),
        ("fp8", "malformed"),
        (fine_grained(128, 128) | {"fmt": "e5m2"}, "fmt: e5m2"),
        (fine_grained(128, 128) | {"expert_dtype": "fp4"}, "expert_dtype: fp4"),
        (fine_grained(128, 0), r"blocks of \[128, 0\]"),
        (modelopt("NVFP4_AWQ"), "NVFP4_AWQ"),
        (modelopt("NVFP4", group_size=32), "group_size: 32"),
        (modelopt("MIXED_PRECISION", quantized_layers=AWQ_LAYER), "W4A8_AWQ"),
        (compressed("int-quantized", 8, "channel", type="int"), "int8"),
        (compressed("pack-quantized", 8, "group", type="int", group_size=32), "int8"),
        (compressed("pack-quantized", 4, "tensor", type="int"), "int4 by tensor"),
        (compressed("marlin-24", 4, "group", type="int", group_size=128), "marlin-24"),
        (AWQ | {"version": "gemv"}, "version: gemv"),
        (AWQ | {"zero_point": False}, "zero_point"),
        (AWQ | {"group_size": 24}, "group_size: 24"),
        (GPTQ | {"bits": 8}, "gptq with bits: 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        (compressed("mxfp8-quantized", 8, "group", group_size=32), "mxfp8"),
        (compressed("float-quantized", 8, "channel", symmetric=False), "symmetric"),
        (compressed("nvfp4-pack-quantized", 4, "group", group_size=16, actorder="group"), "actord"),
        (NVFP4 | {"transform_config": HADAMARD}, "hadamard"),
        (NVFP4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_other_formats_are_refused_before_any_weight_is_read(quant_config, cause, tmp_path):
    shutil.copy(zoo.tiny("llama") / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=quant_config)
    with pytest.raises(ConfigError) as refusal:
        open_model(str(tmp_path))
    assert re.search(cause, str(refusal.value).replace(str(tmp_path), ""))


def test_formats_that_are_described_elsewhere(tmp_path):
    shutil.copy(zoo.tiny("llama") / "config.json", tmp_path)
    quant_config = {"quantization": {"quant_algo": "W4A16_AWQ"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(quant_config))
    with pytest.raises(ConfigError, match="W4A16_AWQ"):
        open_model(str(tmp_path))
    edit_config(tmp_path, quantization={"group_size": 64, "bits": 4})
    with pytest.raises(ConfigError, match="MLX"):
        open_model(str(tmp_path))


@pytest.mark.parametrize(
    ("scheme", "suffix", "tensor", "cause"),
    [
        ("fp8", "weight_scale_inv", None, "weight_scale_inv or .* is missing"),
        ("fp8", "weight_scale_inv", torch.ones(2, 6), r"scale_inv has shape \(2, 6\).*\(6, 2\)"),
        ("fp8", "weight_scale_inv", torch.ones(6, 2).int(), "scale_inv has dtype I32"),
        ("fp8", "weight_scale", torch.ones(6, 2), "no use for .*weight_scale$"),
        ("fp8", "weight", torch.ones(96, 64), "no use for .*weight_scale_inv"),
        ("fp8", "weight", torch.ones(96, 64).to(torch.float8_e5m2), "dtype F8_E5M2"),
        ("modelopt file", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt file", "weight_scale_2", torch.ones(2), "weight_scale_2 has shape"),
        ("modelopt file", "weight", torch.ones(96, 64).byte(), r"has shape \(96, 64\)"),
        ("modelopt file", "pre_quant_scale", torch.ones(64), "no use for .*pre_quant_scale"),
        ("compressed nvfp4", "weight_global_scale", None, "weight_global_scale is missing"),
        ("compressed nvfp4", "weight_scale", torch.ones(96, 4).byte(), "dtype U8"),
        ("compressed nvfp4", "weight_zero_point", torch.ones(96, 4), "no use for .*zero_point"),
    ],
)
def test_a_bad_scale_is_refused_by_name(scheme, suffix, tensor, cause, tmp_path):
    folder = shutil.copytree(quantised("llama", scheme)[0], tmp_path / "model")
    change = {f"model.layers.1.mlp.up_proj.{suffix}": tensor}
    edit_tensors(folder, lambda ts: {name: t for name, t in (ts | change).items() if t is not None})
    with pytest.raises(ConfigError, match=cause) as refusal:
        open_model(str(folder))
    assert "layers.1.mlp.up_proj" in str(refusal.value)


def test_codes_that_the_config_does_not_announce_are_refused(tmp_path):
    folder, dequantised = quantised("llama", "fp8")
    shutil.copy(dequantised / "config.json", tmp_path)
    save_file(load_file(folder / SINGLE), tmp_path / SINGLE)
    with pytest.raises(ConfigError, match="has dtype F8_E4M3"):
        open_model(str(tmp_path))

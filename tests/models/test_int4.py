"""Four-bit integer checkpoints: their makers' layouts, any slice, TP, shards and contradictions."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from kvspan.core.errors import ConfigError
from kvspan.core.parallel import ParallelConfig
from kvspan.kernels.quantised import Quantised
from kvspan.models.loading.checkpoint import TensorForm
from kvspan.models.loading.quant_config import read_quant_formats
from kvspan.models.loading.quant_layout import TensorCatalogue
from kvspan.models.loading.quant_read import read_quantised
from kvspan.models.loading.random_weights import RandomReader
from kvspan.models.loading.shard_writer import write_shards
from kvspan.models.loading.source import open_model
from kvspan.models.spec.weight_map import WeightSlice
from support import TESTS
from support.driver import Driver, Ranks, largest_error
from support.model_cases import SHORT_SCHEDULE, edit_config, edit_tensors
from support.quantising import SCHEMES, quantised

INT4_SCHEMES = [scheme for scheme in SCHEMES if any(s in scheme for s in ("awq", "gptq", "int4"))]
DTYPE_NAMES = {torch.int32: "I32", torch.int64: "I64", torch.float16: "F16"}
NAME = "layers.0.mlp.up_proj.weight"


def read_slice(tensors, quant_config, part):
    forms = {name: TensorForm(DTYPE_NAMES[t.dtype], tuple(t.shape)) for name, t in tensors.items()}
    formats = read_quant_formats({"quantization_config": quant_config}, "test")

    def read(stored):
        return tensors[stored.name][tuple(slice(r.start, r.stop) for r in stored.selection)]

    return read_quantised(part, TensorCatalogue(forms, formats).find_layout(part), read)


@pytest.mark.parametrize("case", ["awq", "gptq", "gptq desc_act", "compressed", "compressed zeros"])
def test_what_the_makers_packed_is_read_back(case):
    """tests/record_int4.py made the file, with each quantiser's own packing code."""
    recording = load_file(TESTS / "support" / "int4_packed.safetensors")
    tensors = {
        key.partition("/")[2]: tensor
        for key, tensor in recording.items()
        if key.startswith(f"{case}/")
    }
    config = json.loads(bytes(tensors.pop("config").tolist()))
    expected = tensors.pop("values")
    actual = read_slice(tensors, config, WeightSlice.whole(NAME, *expected.shape))
    assert torch.equal(actual.dequantise(), expected)


def index_ranges(size):
    ends = st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)
    aligned = ends.map(lambda pair: [pair[0] // 16 * 16, min(size, -(-pair[1] // 16) * 16)])
    return st.builds(lambda pair, step: range(*pair, step), ends | aligned, st.sampled_from([1, 2]))


@pytest.mark.parametrize("scheme", INT4_SCHEMES)
def test_any_slice_is_exact_and_stays_packed(scheme):
    quantise, config = SCHEMES[scheme]
    weight = torch.randn(24, 160, generator=torch.Generator().manual_seed(0))
    weight[0] = weight[0].abs()  # whose zero points are 0, which GPTQ version 1 stores as 15
    tensors, values = quantise(NAME, weight)

    @given(rows=index_ranges(24), columns=index_ranges(160), transposed=st.booleans())
    def check(rows, columns, transposed):
        part = WeightSlice(NAME, (24, 160), (rows, columns), transposed)
        actual = read_slice(tensors, config, part)
        assert isinstance(actual, Quantised) != transposed
        expected = values[list(rows)][:, list(columns)]
        assert torch.equal(actual.T if transposed else actual.dequantise(), expected)

    check()


def test_symmetric_gptq_may_store_its_zero_points_as_either_version():
    """Qwen3.5's checkpoints are of version 1 by their config, but store 8 as version 2 does."""
    quantise, config = SCHEMES["gptq"]
    tensors, values = quantise(
        NAME, torch.randn(24, 64, generator=torch.Generator().manual_seed(0))
    )
    tensors[NAME.replace("weight", "qzeros")] += 0x11111111
    actual = read_slice(tensors, config, WeightSlice.whole(NAME, 24, 64))
    assert torch.equal(actual.dequantise(), values)


@pytest.mark.parametrize("scheme", ["gptq static", "gptq rows"])
def test_inputs_that_desc_act_left_in_order_are_neither_gathered_nor_padded(scheme):
    quantise, config = SCHEMES[scheme]
    tensors, values = quantise(
        NAME, torch.randn(24, 128, generator=torch.Generator().manual_seed(0))
    )
    second_rank = WeightSlice.whole(NAME, 24, 128).columns(64, 128)
    actual = read_slice(tensors, config | {"desc_act": True}, second_rank)
    assert actual.column_order is None and actual.codes.shape == (24, 32)
    assert torch.equal(actual.dequantise(), values[:, 64:])


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("deepseek_v3", "awq"), ("qwen3_next", "gptq desc_act"), ("deepseek_v3", "compressed int4")],
)
def test_shards_under_tp_equal_transformers(family, scheme, tmp_path):
    folder, dequantised = quantised(family, scheme)
    write_shards(open_model(str(folder)), [ParallelConfig(3, tp=2)], tmp_path / "shards")
    with Ranks(tmp_path / "shards", tp=2) as ranks:
        assert largest_error(ranks, dequantised, SHORT_SCHEDULE) < 1e-4


def test_the_biases_that_autogptq_adds_must_be_zeros(tmp_path):
    original, dequantised = quantised("qwen3_moe", "gptq")
    folder = shutil.copytree(original, tmp_path / "model")
    name = "model.layers.1.mlp.up_proj.bias"
    edit_tensors(folder, lambda tensors: tensors | {name: torch.zeros(96).half()})
    assert largest_error(Driver(folder), dequantised, SHORT_SCHEDULE) < 1e-4
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(96).half()})
    with pytest.raises(ConfigError, match=r"no use for .*up_proj\.bias"):
        open_model(str(folder))


@pytest.mark.parametrize(
    ("family", "scheme", "changes", "cause"),
    [
        ("qwen3_moe", "gptq", {"group_size": 64}, "scales has shape"),
        ("qwen3_moe", "gptq", {"quant_method": "awq"}, "qweight has shape"),
        ("qwen3_moe", "gptq", {"quant_method": "fp8"}, "qweight needs AWQ or GPTQ"),
        ("qwen3_next", "gptq desc_act", {"sym": True}, "qzeros contradicts"),
        ("qwen3_next", "gptq desc_act", {"desc_act": False}, "g_idx reorders inputs"),
    ],
)
def test_a_config_that_contradicts_its_tensors_is_refused(family, scheme, changes, cause, tmp_path):
    folder = shutil.copytree(quantised(family, scheme)[0], tmp_path / "model")
    edit_config(folder, quantization_config=SCHEMES[scheme][1] | changes)
    with pytest.raises(ConfigError, match=cause):
        Driver(folder)


@pytest.mark.parametrize("scheme", ["awq", "gptq desc_act", "compressed int4"])
def test_random_weights_are_packed_and_of_the_usual_size(scheme):
    config = {"quantization_config": SCHEMES[scheme][1] | {"dynamic": {"-:.*attn.*": {}}}}
    read = RandomReader("seed", config, torch.device("cpu"))
    part = WeightSlice.whole(NAME, 64, 256)
    values = read(part).dequantise()
    assert 0.8 < values.std() * 256**0.5 < 1.2
    assert torch.equal(read(part.rows(8, 20).columns(48, 96)).dequantise(), values[8:20, 48:96])
    assert torch.is_tensor(read(WeightSlice.whole("layers.0.self_attn.q_proj.weight", 64, 256)))
    assert RandomReader("seed", config, torch.device("meta"))(part).codes.is_meta

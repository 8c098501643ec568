"""Record small matrices as AutoAWQ, AutoGPTQ and compressed-tensors pack them, for test_int4.py.

    pip install --no-deps --target /tmp/makers autoawq==0.2.7.post3 auto-gptq==0.7.1 \\
        compressed-tensors==0.21.0
    python tests/record_int4.py /tmp/makers

Their packages do not import beside this project's transformers, so only the packing code is loaded.
"""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from support import TESTS
from support.quantising import compressed, int4

GROUP_SIZE = 32
WEIGHT = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))


def as_linear(values):
    linear = torch.nn.Linear(values.shape[1], len(values), bias=False)
    linear.weight.data = values
    return linear


def pack_awq(makers):
    _, scales, zeros, _, values = int4(WEIGHT, GROUP_SIZE, symmetric=False, reordered=False)
    utilities = mock.Mock(get_best_device=lambda: "cpu", try_import=lambda name: (None, ""))
    names = (
        "awq.utils.module",
        "awq.utils.utils",
        "awq.utils.packing_utils",
        "awq.modules.triton.gemm",
    )
    sys.modules.update(dict.fromkeys(names, utilities))
    module_class = runpy.run_path(makers / "awq/modules/linear/gemm.py")["WQLinear_GEMM"]
    module = module_class.from_linear(
        as_linear(values), 4, GROUP_SIZE, scales=scales.T.float(), zeros=zeros.T
    )
    return module.state_dict(), {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE}, values


def pack_gptq(makers, sym, desc_act):
    _, scales, zeros, groups, values = int4(WEIGHT, GROUP_SIZE, sym, desc_act)
    file = makers / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py"
    module = runpy.run_path(file)["QuantLinear"](4, GROUP_SIZE, 64, 32, bias=False)
    module.pack(as_linear(values), scales.float(), zeros.float(), groups)
    tensors = module.state_dict() | {"scales": module.scales.half()}
    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE}
    return tensors, config | {"sym": sym, "desc_act": desc_act}, values


def pack_compressed(makers, symmetric):
    codes, scales, zeros, _, values = int4(WEIGHT, GROUP_SIZE, symmetric, reordered=False)
    file = makers / "compressed_tensors/compressors/pack_quantized/helpers.py"
    pack = runpy.run_path(file)["pack_to_int32"]  # which takes signed integers
    tensors = {"weight_packed": pack((codes - 8).char(), 4), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = pack((zeros - 8).char(), 4, packed_dim=0)
    options = {"type": "int", "group_size": GROUP_SIZE, "symmetric": symmetric}
    return tensors, compressed("pack-quantized", 4, "group", **options), values


def main(makers):
    cases = {
        "awq": pack_awq(makers),
        "gptq": pack_gptq(makers, sym=True, desc_act=False),
        "gptq desc_act": pack_gptq(makers, sym=False, desc_act=True),
        "compressed": pack_compressed(makers, symmetric=True),
        "compressed zeros": pack_compressed(makers, symmetric=False),
    }
    recording = {}
    for case, (tensors, config, values) in cases.items():
        for name, tensor in tensors.items():
            recording[f"{case}/layers.0.mlp.up_proj.{name}"] = tensor.contiguous()
        recording[f"{case}/values"] = values
        recording[f"{case}/config"] = torch.tensor(list(json.dumps(config).encode())).byte()
    save_file(recording, TESTS / "support" / "int4_packed.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

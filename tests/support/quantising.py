"""Tiny quantised checkpoints, written as each producer writes them, and their dequantised twins."""

import atexit
import functools
import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from support import zoo

SINGLE = "model.safetensors"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Like published checkpoints, these leave routers, narrow gates and the vocabulary alone.
MATRICES = (
    r".*layers.*([qkvo]_proj|_proj_(qkvz?|z|with_mqa)|(q|kv)_[ab]_proj|(gate|up|down|out)_proj"
    r"|\.w[123]|\.wk|wq_b|put_linear)(\.weight)?"
)
EXPERTS = r".*experts\.(gate_up|down)_proj"


def fp8(weight, rows, columns):
    """Codes, a scale for each block, and what they stand for. The last blocks may be ragged."""
    height, width = weight.shape[-2:]
    rows, columns = rows or height, columns or width
    padded = F.pad(weight, (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scales = blocks.abs().amax((-3, -1)) / 448
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :height, :width]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def _fp4(weight, scales):
    spread = scales.repeat_interleave(weight.shape[-1] // scales.shape[-1], -1)
    codes = ((weight / spread)[..., None] - E2M1).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), E2M1[codes] * spread


def mxfp4(weight):
    exponents = (weight.unflatten(-1, (-1, 32)).abs().amax(-1) / 6).log2().round()
    codes, values = _fp4(weight, exponents.exp2())
    return codes, (exponents + 127).to(torch.uint8), values


def nvfp4(weight, overall):
    largest = weight.unflatten(-1, (-1, 16)).abs().amax(-1)
    scales = (largest / 6 / overall).clamp(max=448).to(torch.float8_e4m3fn)
    codes, values = _fp4(weight, scales.float() * overall)
    return codes, scales, values


# Each spelling takes a name and a [..., outputs, inputs] matrix. It gives the tensors, and the
# values that they stand for.


def _modelopt_name(name):
    return name if name.endswith(".weight") else f"{name}_weight"


def _calibration(name, suffix):
    prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    return {prefix + suffix: torch.tensor(3.0)}


def _fine_grained(block):
    def spell(name, weight):
        codes, scales, values = fp8(weight, *block)
        return {name: codes, f"{name}_scale_inv": scales}, values

    return spell


def _exponent_scales(name, weight):
    _, scales, _ = fp8(weight, 32, 32)
    scales = scales.log2().ceil().exp2()
    spread = scales.repeat_interleave(32, -2).repeat_interleave(32, -1)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    tensors = {name: codes, f"{name}_scale_inv": scales.to(torch.float8_e8m0fnu)}
    return tensors, codes.float() * spread


def _plain_fp8(block, reshape=lambda scales: scales):
    def spell(name, weight):
        codes, scales, values = fp8(weight, *block)
        tensors = {name: codes, f"{_modelopt_name(name)}_scale": reshape(scales)}
        return tensors | _calibration(name, "input_scale"), values

    return spell


def _gpt_oss(name, weight):
    codes, scales, values = mxfp4(weight)
    return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}, values


def _plain_mxfp4(suffix):
    def spell(name, weight):
        codes, scales, values = mxfp4(weight)
        return {name + suffix: codes, f"{_modelopt_name(name)}_scale": scales}, values

    return spell


def _modelopt_nvfp4(name, weight):
    overall = weight.abs().amax((-2, -1), keepdim=True) / (6 * 448)
    codes, scales, values = nvfp4(weight, overall)
    scale = f"{_modelopt_name(name)}_scale"
    tensors = {name: codes, scale: scales, f"{scale}_2": overall.squeeze()}
    if name.endswith("k_proj.weight"):
        tensors |= _calibration(name, "k_scale")
    return tensors | _calibration(name, "input_scale"), values


def _modelopt_mixed(name, weight):
    spell = _modelopt_nvfp4 if "mlp" in name else _plain_fp8((0, 0), torch.squeeze)
    return spell(name, weight)


def _compressed_nvfp4(name, weight):
    inverse = (6 * 448 / weight.abs().max()).reshape(1)
    codes, scales, values = nvfp4(weight, 1 / inverse)
    tensors = {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_global_scale": inverse}
    return tensors | _calibration(name, "input_global_scale"), values


def compressed(format, bits, strategy, **weights):
    weights = {"num_bits": bits, "type": "float", "symmetric": True, "strategy": strategy} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "sparsity_config": {},
        "transform_config": {},
    }


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def fine_grained(*block):
    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}


_MIXED = {"attention": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "NVFP4", "group_size": 16}}
SPELLINGS = {
    "fp8": (_fine_grained((16, 32)), fine_grained(16, 32)),
    "fp8 square": (_fine_grained((32, 32)), fine_grained(32, 32)),
    "fp8 ragged": (_fine_grained((48, 48)), fine_grained(48, 48)),
    "fp8 exponents": (_exponent_scales, fine_grained(32, 32) | {"scale_fmt": "ue8m0"}),
    "gpt-oss": (_gpt_oss, {"quant_method": "mxfp4"}),
    "modelopt nvfp4": (_modelopt_nvfp4, modelopt("NVFP4", group_size=16)),
    "modelopt file": (_modelopt_nvfp4, {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
    "modelopt mixed": (_modelopt_mixed, modelopt("MIXED_PRECISION", quantized_layers=_MIXED)),
    "modelopt mxfp4": (_plain_mxfp4(""), modelopt("MXFP4", group_size=32)),
    "modelopt blocks": (
        _plain_fp8((32, 32), lambda scales: scales[:, None, :, None]),
        modelopt("FP8_PB_WO", group_size=32),
    ),
    "modelopt rows": (_plain_fp8((1, 0), torch.flatten), modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "compressed nvfp4": (
        _compressed_nvfp4,
        compressed("nvfp4-pack-quantized", 4, "tensor_group", group_size=16),
    ),
    "compressed mxfp4": (
        _plain_mxfp4("_packed"),
        compressed("mxfp4-pack-quantized", 4, "group", group_size=32),
    ),
    "compressed blocks": (
        _plain_fp8((32, 32)),
        compressed("float-quantized", 8, "block", block_structure=[32, 32]),
    ),
    "compressed rows": (_plain_fp8((1, 0)), compressed("float-quantized", 8, "channel")),
}


@functools.cache
def quantised(family, spelling, matrices=MATRICES, fused=False, **options):
    """A quantised checkpoint, and one of the floats that it stands for. Both folders are shared."""
    root = Path(tempfile.mkdtemp(prefix=f"kvspan-{family}-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder, twin = root / "quantised", root / "twin"
    zoo.build(family, **options).save_pretrained(twin, save_original_format=not fused)
    shutil.copytree(twin, folder)
    spell, described = SPELLINGS[spelling]
    stored, plain = {}, {name: t.clone() for name, t in load_file(twin / SINGLE).items()}
    for name, tensor in plain.items():
        tensors = {name: tensor}
        if re.fullmatch(matrices, name):
            # These two have [experts, inputs, outputs], and only gpt-oss's own format turns that.
            turned = tensor.ndim == 3 and family in ("gpt_oss", "llama4_text")
            tensors, values = spell(name, tensor.mT if turned else tensor)
            tensor.copy_(values.mT if turned else values)
            if turned and spelling != "gpt-oss":
                tensors = {key: t.mT if t.ndim == 3 else t for key, t in tensors.items()}
        stored |= {key: t.contiguous() for key, t in tensors.items()}
    save_file(plain, twin / SINGLE, metadata={"format": "pt"})
    save_file(stored, folder / SINGLE, metadata={"format": "pt"})
    if "quantization" in described:
        (folder / "hf_quant_config.json").write_text(json.dumps(described))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    return folder, twin

"""Tiny quantised checkpoints, written as each quantiser does, and their dequantised copies."""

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
from support.model_cases import SINGLE

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# As in published checkpoints, routers, narrow gates, the embedding and the head stay unquantised.
MATRICES = (
    r".*layers.*([qkvo]_proj|_proj_(qkvz?|z|with_mqa)|(q|kv)_[ab]_proj|(gate|up|down|out)_proj"
    r"|\.w[123]|\.wk|wq_b|put_linear)(\.weight)?"
)
EXPERTS = r".*experts\.(gate_up|down)_proj"


def fp8(weight, rows, columns):
    """Return codes, block scales and the dequantised values. The last blocks may be partial."""
    height, width = weight.shape[-2:]
    rows = rows or height
    columns = columns or width
    padded = F.pad(weight, (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scales = blocks.abs().amax((-3, -1)) / 448
    element_scales = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[
        ..., :height, :width
    ]
    codes = (weight / element_scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * element_scales


def _fp4(weight, scales):
    element_scales = scales.repeat_interleave(weight.shape[-1] // scales.shape[-1], -1)
    codes = ((weight / element_scales)[..., None] - E2M1).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), E2M1[codes] * element_scales


def mxfp4(weight):
    exponents = (weight.unflatten(-1, (-1, 32)).abs().amax(-1) / 6).log2().round()
    codes, values = _fp4(weight, exponents.exp2())
    return codes, (exponents + 127).to(torch.uint8), values


def nvfp4(weight, global_scale):
    largest = weight.unflatten(-1, (-1, 16)).abs().amax(-1)
    scales = (largest / 6 / global_scale).clamp(max=448).to(torch.float8_e4m3fn)
    codes, values = _fp4(weight, scales.float() * global_scale)
    return codes, scales, values


# Each scheme's function takes a name and a [..., outputs, inputs] matrix. It returns the tensors to
# store, and their dequantised values.


def _modelopt_name(name):
    return name if name.endswith(".weight") else f"{name}_weight"


def _calibration(name, suffix):
    prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    return {prefix + suffix: torch.tensor(3.0)}


def _fine_grained(block):
    def quantise(name, weight):
        codes, scales, values = fp8(weight, *block)
        return {name: codes, f"{name}_scale_inv": scales}, values

    return quantise


def _exponent_scales(name, weight):
    _, scales, _ = fp8(weight, 32, 32)
    scales = scales.log2().ceil().exp2()
    element_scales = scales.repeat_interleave(32, -2).repeat_interleave(32, -1)
    codes = (weight / element_scales).to(torch.float8_e4m3fn)
    tensors = {name: codes, f"{name}_scale_inv": scales.to(torch.float8_e8m0fnu)}
    return tensors, codes.float() * element_scales


def _plain_fp8(block, reshape=lambda scales: scales):
    def quantise(name, weight):
        codes, scales, values = fp8(weight, *block)
        tensors = {name: codes, f"{_modelopt_name(name)}_scale": reshape(scales)}
        return tensors | _calibration(name, "input_scale"), values

    return quantise


def _gpt_oss(name, weight):
    codes, scales, values = mxfp4(weight)
    return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}, values


def _plain_mxfp4(suffix):
    def quantise(name, weight):
        codes, scales, values = mxfp4(weight)
        return {name + suffix: codes, f"{_modelopt_name(name)}_scale": scales}, values

    return quantise


def _modelopt_nvfp4(name, weight):
    global_scale = weight.abs().amax((-2, -1), keepdim=True) / (6 * 448)
    codes, scales, values = nvfp4(weight, global_scale)
    scale = f"{_modelopt_name(name)}_scale"
    tensors = {name: codes, scale: scales, f"{scale}_2": global_scale.squeeze()}
    if name.endswith("k_proj.weight"):
        tensors |= _calibration(name, "k_scale")
    return tensors | _calibration(name, "input_scale"), values


def _modelopt_mixed(name, weight):
    quantise = _modelopt_nvfp4 if "mlp" in name else _plain_fp8((0, 0), torch.squeeze)
    return quantise(name, weight)


def _compressed_nvfp4(name, weight):
    inverse = (6 * 448 / weight.abs().max()).reshape(1)
    codes, scales, values = nvfp4(weight, 1 / inverse)
    tensors = {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_global_scale": inverse}
    return tensors | _calibration(name, "input_global_scale"), values


def int4(weight, group_size, symmetric, reordered):
    """Return codes, each group's scales and zero points, each input's group, and the values."""
    num_inputs = weight.shape[1]
    groups = torch.arange(num_inputs) // (num_inputs if group_size == -1 else group_size)
    if reordered:  # With "each", matrices of different heights get different orders.
        seed = torch.Generator().manual_seed(num_inputs + len(weight) * (reordered == "each"))
        groups = groups[torch.randperm(num_inputs, generator=seed)]
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    lows = torch.stack([member.amin(1).clamp(max=0) for member in members], 1)
    highs = torch.stack([member.amax(1).clamp(min=0) for member in members], 1)
    scales = (torch.maximum(highs, -lows) / 7.5 if symmetric else (highs - lows) / 15).half()
    zeros = torch.full_like(lows, 8) if symmetric else (-lows / scales).round().clamp(0, 15)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    values = (codes - zeros[:, groups]) * scales[:, groups]
    return codes.int(), scales, zeros.int(), groups.int(), values


def pack_words(codes, order=range(8)):
    """Pack [n, m] into int32 [n, m / 8]. `order` says which of eight codes each nibble gets."""
    padded = F.pad(codes, (0, -codes.shape[1] % 8))
    return sum(padded[:, column::8] << 4 * nibble for nibble, column in enumerate(order))


def _awq(group_size):
    def quantise(name, weight):
        codes, scales, zeros, _, values = int4(weight, group_size, False, False)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {
            "qweight": pack_words(codes.T, order),
            "qzeros": pack_words(zeros.T, order),
            "scales": scales.T,
        }
        return {name.removesuffix("weight") + key: t for key, t in tensors.items()}, values

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size}
    return quantise, config | {"zero_point": True, "version": "gemm"}


def _gptq(group_size, sym, desc_act, version="gptq", quantiser=None):
    """With a `desc_act` of "static", the config has it, but the inputs stay in order."""

    def quantise(name, weight):
        reordered = desc_act != "static" and desc_act
        codes, scales, zeros, groups, values = int4(weight, group_size, sym, reordered)
        if quantiser:  # as its convert_gptq_v2_to_v1_format does
            stored_zeros = pack_words(zeros.T) - 0x11111111
        else:
            stored_zeros = pack_words((zeros.T - int(version == "gptq")) % 16)
        tensors = {
            "qweight": pack_words(codes).T,
            "qzeros": stored_zeros,
            "scales": scales.T,
            "g_idx": groups,
        }
        return {name.removesuffix("weight") + key: t for key, t in tensors.items()}, values

    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": sym}
    config["desc_act"] = bool(desc_act)
    if quantiser:
        config["meta"] = {"quantizer": [quantiser]}
    return quantise, config if version == "gptq" else config | {"checkpoint_format": version}


def _compressed_int4(group_size, symmetric, actorder=None):
    def quantise(name, weight):
        codes, scales, zeros, groups, values = int4(weight, group_size, symmetric, actorder)
        tensors = {"packed": pack_words(codes), "scale": scales, "shape": torch.tensor(codes.shape)}
        if not symmetric:
            tensors["zero_point"] = pack_words(zeros.T).T
        if actorder:
            tensors["g_idx"] = groups
        return {f"{name}_{key}": t for key, t in tensors.items()}, values

    strategy = "channel" if group_size == -1 else "group"
    options = {
        "type": "int",
        "group_size": group_size,
        "symmetric": symmetric,
        "actorder": actorder,
    }
    return quantise, compressed("pack-quantized", 4, strategy, **options)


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
SCHEMES = {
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
    "awq": _awq(32),
    "gptq": _gptq(32, sym=True, desc_act=False),
    "gptq rows": _gptq(-1, sym=False, desc_act=False),
    "gptq desc_act": _gptq(32, sym=False, desc_act="each"),
    "gptq static": _gptq(32, sym=False, desc_act="static", quantiser="gptqmodel:5.6.12"),
    "gptq v2": _gptq(64, sym=False, desc_act=False, version="gptq_v2"),
    "compressed int4": _compressed_int4(32, symmetric=True),
    "compressed int4 rows": _compressed_int4(-1, symmetric=False),
    "compressed int4 actorder": _compressed_int4(16, symmetric=False, actorder="group"),
}


@functools.cache
def quantised(family, scheme, matrices=MATRICES, fused=False, **options):
    """Return the folders of a quantised checkpoint and its dequantised copy. Both are shared."""
    root = Path(tempfile.mkdtemp(prefix=f"kvspan-{family}-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder = root / "quantised"
    dequantised = root / "dequantised"
    zoo.build(family, **options).save_pretrained(dequantised, save_original_format=not fused)
    shutil.copytree(dequantised, folder)
    quantise, quant_config = SCHEMES[scheme]
    stored = {}
    plain = {name: t.clone() for name, t in load_file(dequantised / SINGLE).items()}
    for name, tensor in plain.items():
        tensors = {name: tensor}
        if re.fullmatch(matrices, name):
            # These two store [experts, inputs, outputs]. Only gpt-oss's own format transposes that.
            transposed = tensor.ndim == 3 and family in ("gpt_oss", "llama4_text")
            tensors, values = quantise(name, tensor.mT if transposed else tensor)
            tensor.copy_(values.mT if transposed else values)
            if transposed and scheme != "gpt-oss":
                tensors = {key: t.mT if t.ndim == 3 else t for key, t in tensors.items()}
        stored |= {key: t.contiguous() for key, t in tensors.items()}
    save_file(plain, dequantised / SINGLE, metadata={"format": "pt"})
    save_file(stored, folder / SINGLE, metadata={"format": "pt"})
    if "quantization" in quant_config:
        (folder / "hf_quant_config.json").write_text(json.dumps(quant_config))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": quant_config})
        )
    return folder, dequantised

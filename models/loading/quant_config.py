"""Read which quantised formats a model's config declares, and refuse unsupported ones by name."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ...core.errors import ConfigError

# ModelOpt may describe a checkpoint only in this file. `read_raw_config` adds it under this key.
MODELOPT_FILE = "hf_quant_config.json"

Int4Packing = Literal["awq", "gptq", "gptq_v2", "compressed-tensors"]


@dataclass(frozen=True)
class QuantFormat:
    """A format for quantised matrices."""

    kind: Literal["fp8", "mxfp4", "nvfp4", "int4"]
    block: tuple[int, int]  # how many rows and columns share a scale; 0 means all of them
    # The rest is for int4.
    packing: Int4Packing | None = None
    symmetric: bool = False  # whether every zero point is 8
    reordered: bool = False  # whether a tensor assigns the columns to groups in any order
    zeros_borrow: bool = False  # whether GPTQ version 1 took the one from whole words of zeros


MXFP4 = QuantFormat("mxfp4", (1, 32))
NVFP4 = QuantFormat("nvfp4", (1, 16))
FP8_PER_TENSOR = QuantFormat("fp8", (0, 0))
FP8_PER_ROW = QuantFormat("fp8", (1, 0))
FP8_PER_BLOCK = QuantFormat("fp8", (128, 128))

# By ModelOpt's quant_algo. Algorithms with the same format differ only in their activations.
_MODELOPT_FORMATS = {
    "FP8": FP8_PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_PER_ROW,
    "FP8_PB_WO": FP8_PER_BLOCK,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
}
# In `meta.quantizer`, the releases of GPTQModel whose zero points borrow from their neighbours.
_BORROWING_QUANTISER = re.compile(r"gptqmodel:[0-6]\.")
_COMPRESSED_TENSORS_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)


def read_quant_formats(raw_config: Mapping[str, Any], origin: str) -> tuple[QuantFormat, ...]:
    """Return the formats that matrices may have. A matrix's tensors tell which it has, if any."""
    try:
        return tuple(dict.fromkeys(_declared_formats(raw_config)))
    except ConfigError as error:  # the functions below raise only the unsupported option's name
        raise ConfigError(
            f"{origin}: quantised weights ({error}) are not supported; FP8, MXFP4, NVFP4, and "
            "4-bit integers from AWQ, GPTQ or compressed-tensors are"
        ) from None
    except (AttributeError, TypeError) as error:
        raise ConfigError(f"{origin}: the quantisation config is malformed: {error}") from None


def _declared_formats(raw_config: Mapping[str, Any]) -> Iterator[QuantFormat]:
    configs = [raw_config]
    if isinstance(raw_config.get("text_config"), Mapping):
        configs.append(raw_config["text_config"])
    for config in configs:
        if config.get("quantization"):
            raise ConfigError(f"MLX, quantization: {config['quantization']!s:.80}")
        quant_config = config.get("quantization_config") or config.get("compression_config")
        if quant_config:
            yield from _formats_by_method(quant_config)
            return
    if MODELOPT_FILE in raw_config:
        yield from _modelopt_formats(raw_config[MODELOPT_FILE])


def _formats_by_method(config: Mapping[str, Any]) -> Iterator[QuantFormat]:
    method = config.get("quant_method")
    if method == "fp8":
        _require(config, "fmt", "e4m3")
        _require(config, "expert_dtype", "fp8")
        if config.get("weight_block_size") is not None:
            yield _fp8_block_format(config["weight_block_size"])
        else:  # without this key, transformers assumes its default block and vLLM a single scale
            yield FP8_PER_BLOCK
            yield FP8_PER_TENSOR
    elif method == "mxfp4":
        yield MXFP4
    elif method == "awq":
        yield _awq_format(config)
    elif method == "gptq":
        yield _gptq_format(config)
    elif method == "compressed-tensors":
        yield from _compressed_tensors_formats(config)
    elif str(method).startswith("modelopt") or (method is None and "quant_algo" in config):
        yield from _modelopt_formats(config)
    else:
        raise ConfigError(method or "no quant_method")


def _modelopt_formats(config: Mapping[str, Any]) -> Iterator[QuantFormat]:
    config = config.get("quantization", config)
    is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
    layers = config.get("quantized_layers", {}).values() if is_mixed else [config]
    for layer in layers:
        algorithm = layer.get("quant_algo")
        if algorithm is None:  # only the KV cache is quantised
            continue
        format = _MODELOPT_FORMATS.get(algorithm.upper())
        if format is None:
            raise ConfigError(f"ModelOpt {algorithm}")
        if format == FP8_PER_BLOCK and layer.get("group_size"):
            format = _fp8_block_format([layer["group_size"]] * 2)
        elif format.kind != "fp8":
            _require(layer, "group_size", format.block[1])
        yield format


def _compressed_tensors_formats(config: Mapping[str, Any]) -> Iterator[QuantFormat]:
    transforms = (config.get("transform_config") or {}).get("config_groups") or {}
    for transform in transforms.values():
        raise ConfigError(f"transform_config: {transform.get('type')}")
    _require(config.get("sparsity_config") or {}, "format", "dense")
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights")
        if not weights:
            continue
        number_type = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        strategy = weights.get("strategy")
        group_size = weights.get("group_size")
        packing = group.get("format") or config.get("format")
        is_by_row = strategy in ("group", "channel")
        if number_type == "int4" and is_by_row and packing in ("pack-quantized", "mixed-precision"):
            _require(weights, "actorder", False, True, "weight", "static", "group", "dynamic")
            yield QuantFormat(
                "int4",
                _int4_block(group_size if strategy == "group" else -1),
                packing="compressed-tensors",
                symmetric=bool(weights.get("symmetric", True)),
                reordered=weights.get("actorder") in (True, "group", "dynamic"),
            )
            continue
        if number_type == "float8" and strategy == "block":
            yield _fp8_block_format(weights.get("block_structure"))
        elif number_type == "float8" and strategy in ("tensor", "channel"):
            yield FP8_PER_TENSOR if strategy == "tensor" else FP8_PER_ROW
        elif number_type == "float4" and group_size in (16, 32):
            yield NVFP4 if group_size == 16 else MXFP4
        else:
            raise ConfigError(f"compressed-tensors {packing}: {number_type} by {strategy}")
        _require(weights, "symmetric", True)
        _require(weights, "actorder", False, "weight", "static")
        _require(group if group.get("format") else config, "format", *_COMPRESSED_TENSORS_FORMATS)


def _awq_format(config: Mapping[str, Any]) -> QuantFormat:
    _require_four_bits(config)
    _require(config, "zero_point", True)
    for key in ("version", "format", "checkpoint_format"):
        _require(config, key, "gemm", "GEMM")
    if config.get("backend") == "llm-awq":
        raise ConfigError("backend: llm-awq")
    return QuantFormat("int4", _int4_block(config.get("group_size", 128)), packing="awq")


def _gptq_format(config: Mapping[str, Any]) -> QuantFormat:
    _require_four_bits(config)
    _require(config, "is_marlin_format", False)
    for key in ("checkpoint_format", "format"):
        _require(config, key, "gptq", "gptq_v2")
    packing = config.get("checkpoint_format") or config.get("format") or "gptq"
    quantisers = str((config.get("meta") or {}).get("quantizer"))
    return QuantFormat(
        "int4",
        _int4_block(config.get("group_size", 128)),
        packing=packing,
        symmetric=bool(config.get("sym")),
        reordered=bool(config.get("desc_act")),
        zeros_borrow=packing == "gptq" and bool(_BORROWING_QUANTISER.search(quantisers)),
    )


def _require_four_bits(config: Mapping[str, Any]) -> None:
    """Check the options that AWQ and GPTQ share."""
    if config.get("bits") != 4:
        raise ConfigError(f"{config['quant_method']} with bits: {config.get('bits')}")
    _require(config, "pack_dtype", "int32", "torch.int32")
    _require(config, "rotation")
    for modules, overrides in (config.get("dynamic") or {}).items():
        leaves_unquantised = modules.startswith("-:")
        if not leaves_unquantised and any(config.get(key) != overrides[key] for key in overrides):
            raise ConfigError(f"dynamic: {overrides} for {modules}")


def _int4_block(group_size: Any) -> tuple[int, int]:
    if group_size == -1:
        return 1, 0
    if not isinstance(group_size, int) or group_size <= 0 or group_size % 16:
        raise ConfigError(f"4-bit integers with group_size: {group_size}")
    return 1, group_size


def _fp8_block_format(block_size: Any) -> QuantFormat:
    match block_size:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return QuantFormat("fp8", (rows, columns))
    raise ConfigError(f"FP8 in blocks of {block_size!r}")


def _require(config: Mapping[str, Any], key: str, *allowed: Any) -> None:
    if config.get(key) is not None and config[key] not in allowed:
        raise ConfigError(f"{key}: {config[key]}")

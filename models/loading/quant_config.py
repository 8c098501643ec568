"""The quantised formats that a model's config announces. All others are refused here, by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ...core.errors import ConfigError

# ModelOpt may describe a checkpoint in this file alone. `read_settings` gives it under this key.
MODELOPT_FILE = "hf_quant_config.json"


@dataclass(frozen=True)
class Format:
    kind: Literal["fp8", "mxfp4", "nvfp4"]
    block: tuple[int, int]  # the rows and columns that share a scale; 0 stands for all


MXFP4, NVFP4 = Format("mxfp4", (1, 32)), Format("nvfp4", (1, 16))
_FP8_TENSOR, _FP8_ROW, _FP8_BLOCK = (Format("fp8", block) for block in ((0, 0), (1, 0), (128, 128)))

# By ModelOpt's quant_algo. Those with one format differ only in how they treat activations.
_MODELOPT = {
    "FP8": _FP8_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_ROW,
    "FP8_PB_WO": _FP8_BLOCK,
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
}
_COMPRESSED_TENSORS = (
    *("float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


def read_formats(settings: Mapping[str, Any], origin: str) -> tuple[Format, ...]:
    """The formats that matrices may have. Which one each has, if any, its tensors tell."""
    try:
        return tuple(dict.fromkeys(_announced(settings)))
    except ConfigError as error:
        raise ConfigError(
            f"{origin}: quantised weights ({error}) are not supported; FP8, MXFP4 and NVFP4 are"
        ) from None
    except (AttributeError, TypeError) as error:
        raise ConfigError(f"{origin}: the quantisation config is malformed: {error}") from None


def _announced(settings: Mapping[str, Any]) -> Iterator[Format]:
    text = settings.get("text_config")
    for config in (settings, text) if isinstance(text, Mapping) else (settings,):
        if mlx := config.get("quantization"):
            raise ConfigError(f"MLX, quantization: {mlx!s:.80}")
        if described := config.get("quantization_config") or config.get("compression_config"):
            return _by_method(described)
    return _modelopt(settings[MODELOPT_FILE]) if MODELOPT_FILE in settings else iter(())


def _by_method(config: Mapping[str, Any]) -> Iterator[Format]:
    method = config.get("quant_method")
    if method == "fp8":
        _require(config, "fmt", "e4m3")
        _require(config, "expert_dtype", "fp8")
        if config.get("weight_block_size") is not None:
            yield _blocks(config["weight_block_size"])
        else:  # without the key, transformers means its default and vLLM means one scale
            yield from (_FP8_BLOCK, _FP8_TENSOR)
    elif method == "mxfp4":
        yield MXFP4
    elif method == "compressed-tensors":
        yield from _compressed_tensors(config)
    elif str(method).startswith("modelopt") or (method is None and "quant_algo" in config):
        yield from _modelopt(config)
    else:
        raise ConfigError(method or "no quant_method")


def _modelopt(config: Mapping[str, Any]) -> Iterator[Format]:
    config = config.get("quantization", config)
    mixed = config.get("quant_algo") == "MIXED_PRECISION"
    for layer in config.get("quantized_layers", {}).values() if mixed else [config]:
        if (algorithm := layer.get("quant_algo")) is None:  # only the KV cache is quantised
            continue
        if (format := _MODELOPT.get(algorithm.upper())) is None:
            raise ConfigError(f"ModelOpt {algorithm}")
        if format == _FP8_BLOCK and layer.get("group_size"):
            format = _blocks([layer["group_size"]] * 2)
        elif format.kind != "fp8":
            _require(layer, "group_size", format.block[1])
        yield format


def _compressed_tensors(config: Mapping[str, Any]) -> Iterator[Format]:
    for transform in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        raise ConfigError(f"transform_config: {transform.get('type')}")
    _require(config.get("sparsity_config") or {}, "format", "dense")
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        number = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        strategy, size = weights.get("strategy"), weights.get("group_size")
        if number == "float8" and strategy == "block":
            yield _blocks(weights.get("block_structure"))
        elif number == "float8" and strategy in ("tensor", "channel"):
            yield _FP8_TENSOR if strategy == "tensor" else _FP8_ROW
        elif number == "float4" and size in (16, 32):
            yield NVFP4 if size == 16 else MXFP4
        else:
            packing = group.get("format") or config.get("format")
            raise ConfigError(f"compressed-tensors {packing}: {number} by {strategy}")
        _require(weights, "symmetric", True)
        _require(weights, "actorder", False, "weight", "static")
        _require(group if group.get("format") else config, "format", *_COMPRESSED_TENSORS)


def _blocks(size: Any) -> Format:
    match size:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Format("fp8", (rows, columns))
    raise ConfigError(f"FP8 in blocks of {size!r}")


def _require(config: Mapping[str, Any], key: str, *allowed: Any) -> None:
    if config.get(key) is not None and config[key] not in allowed:
        raise ConfigError(f"{key}: {config[key]}")

"""Predict from a config alone which matrices its checkpoint has quantised, and how."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...core.errors import ConfigError
from ..spec.weight_map import WeightSlice
from .checkpoint import TensorForm
from .quant_config import MODELOPT_FILE, QuantFormat, read_quant_formats
from .quant_layout import QuantLayout, TensorCatalogue

# Quantisers convert the projections inside layers. They leave routers, embeddings and the LM head.
_PROJECTION = re.compile(r".*layers\.\d+\..*(proj[a-z_]*|_linear|\.w[123k]|wq_b)(\.weight)?")
# Kimi-K3's checkpoint has these in bfloat16, although its config does not exclude them.
_LEFT_PLAIN = re.compile(r".*(_res_proj|routed_expert_(up|down)_proj)\.weight")
_WRAPPER_PREFIX = re.compile(r"^(model\.|language_model\.)+")
_QUANT_SECTIONS = (
    "text_config",
    "quantization_config",
    "compression_config",
    "quantization",
    MODELOPT_FILE,
)
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class QuantPlan:
    """A config's first quantised format, and the modules that the config excludes from it."""

    def __init__(self, raw_config: Mapping[str, Any]) -> None:
        formats = read_quant_formats(raw_config, "config")[:1]
        # All of int4's packings load alike, so take the simplest, with its inputs in order.
        self._formats = tuple(
            replace(format, packing="compressed-tensors", reordered=False)
            if format.packing
            else format
            for format in formats
        )
        self._excluded_modules: set[str] = set()
        self._excluded_patterns: list[re.Pattern[str]] = []
        for entry in _list_exclusions(raw_config):
            module = _WRAPPER_PREFIX.sub("", entry)
            if entry.startswith("re:"):
                self._excluded_patterns.append(_compile_exclusion(entry))
            elif "*" in entry:
                self._excluded_patterns.append(re.compile(fnmatch.translate(f"*.{module}*")))
            else:
                self._excluded_modules.add(module)

    def find_layout(self, part: WeightSlice) -> QuantLayout | None:
        """Return how a slice's tensor would be quantised, or None if it would hold plain floats."""
        if not self._formats or not self._is_converted(part.name):
            return None
        forms = _stored_forms(part, self._formats[0])
        return TensorCatalogue(forms, self._formats).find_layout(part) if forms else None

    def _is_converted(self, name: str) -> bool:
        if not _PROJECTION.fullmatch(name) or name.endswith("bias") or _LEFT_PLAIN.fullmatch(name):
            return False
        module = name.removesuffix(".weight")
        if any(pattern.match(f"model.{module}") for pattern in self._excluded_patterns):
            return False
        words = module.split(".")
        runs = itertools.combinations(range(len(words) + 1), 2)
        return self._excluded_modules.isdisjoint(".".join(words[i:j]) for i, j in runs)


def _list_exclusions(section: Mapping[str, Any]) -> Iterator[str]:
    for key in _EXCLUSION_KEYS:
        if isinstance(section.get(key), list):
            yield from map(str, section[key])
    if isinstance(section.get("dynamic"), Mapping):  # GPTQ's
        yield from (f"re:{rule[2:]}" for rule in section["dynamic"] if rule.startswith("-:"))
    for key in _QUANT_SECTIONS:
        if isinstance(section.get(key), Mapping):
            yield from _list_exclusions(section[key])


def _compile_exclusion(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry.removeprefix("re:"))
    except re.error as error:
        raise ConfigError(f"the quantisation config is malformed: {entry}: {error}") from None


def _stored_forms(part: WeightSlice, format: QuantFormat) -> dict[str, TensorForm]:
    """Describe a matrix's codes and scales as ModelOpt stores them, or nothing if it could not."""
    if format.kind == "int4":
        return _int4_forms(part, format)
    name = part.name
    scale_name = f"{name}_scale" if name.endswith(".weight") else f"{name}_weight_scale"
    scales_shape = list(part.shape)
    if format.kind == "fp8":
        for axis, block_size in zip((-2, -1), format.block, strict=True):
            scales_shape[axis] = -(-part.shape[axis] // block_size) if block_size else 1
        return {
            name: TensorForm("F8_E4M3", part.shape),
            scale_name: TensorForm("F32", tuple(scales_shape)),
        }
    input_axis = -2 if len(part.shape) == 3 and part.transposed else -1
    if part.shape[input_axis] % format.block[1]:
        return {}
    codes_shape = list(part.shape)
    codes_shape[input_axis] //= 2
    scales_shape[input_axis] //= format.block[1]
    return {
        name: TensorForm("U8", tuple(codes_shape)),
        scale_name: TensorForm("U8" if format.kind == "mxfp4" else "F8_E4M3", tuple(scales_shape)),
        f"{scale_name}_2": TensorForm("F32", ()),  # only nvfp4 reads it
    }


def _int4_forms(part: WeightSlice, format: QuantFormat) -> dict[str, TensorForm]:
    """Describe a matrix's tensors as compressed-tensors stores them. Fused experts have none."""
    if len(part.shape) != 2:
        return {}
    num_rows, num_columns = part.shape
    num_groups = -(-num_columns // (format.block[1] or num_columns))
    forms = {
        f"{part.name}_packed": TensorForm("I32", (num_rows, -(-num_columns // 8))),
        f"{part.name}_scale": TensorForm("BF16", (num_rows, num_groups)),
    }
    if not format.symmetric:
        forms[f"{part.name}_zero_point"] = TensorForm("I32", (-(-num_rows // 8), num_groups))
    return forms

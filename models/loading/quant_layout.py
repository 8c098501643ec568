"""Find the checkpoint tensors that hold a quantised matrix, and their parts that hold a slice.

A ModelSpec names a matrix W as if it were not quantised. Its codes and scales are stored as:

    fp8    W                 W_scale_inv or W_scale, which both multiply
    mxfp4  W_blocks          W_scales                               gpt-oss
           W or W_packed     W_scale                                ModelOpt, compressed-tensors
    nvfp4  W                 W_scale, times W_scale_2               ModelOpt
           W_packed          W_scale, divided by W_global_scale     compressed-tensors
    int4   M.qweight         M.scales, M.qzeros, and perhaps M.g_idx              AWQ, GPTQ
           W_packed          W_scale, and perhaps W_zero_point and W_g_idx        compressed-tensors

M is the module, which is W without `.weight`. Where W does not end in `.weight` (fused experts),
ModelOpt's scales begin with W_weight_scale.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...core.errors import ConfigError
from ..spec.weight_map import Selection, WeightSlice
from .checkpoint import FLOAT_DTYPES, TensorForm
from .quant_config import FP8_PER_ROW, FP8_PER_TENSOR, QuantFormat

_LAYER_PREFIX = re.compile(r"layers\.\d+\.")
_EXPONENT_DTYPES = ("U8", "F8_E8M0")
_SCALE_DTYPES = {
    "fp8": (*FLOAT_DTYPES, *_EXPONENT_DTYPES),
    "mxfp4": _EXPONENT_DTYPES,
    "nvfp4": ("F8_E4M3",),
}
_CODES_PER_WORD = 8
# Calibration tensors are ignored: activations stay unquantised, and KV caches compute their scales.
_CALIBRATION = re.compile(
    r".*(?:[._](?:input|input_global|output|activation)_scale|\.(?:[qkv]|kv|prob)_scale|\.[kv]_bias)"
)


class AxisMap(NamedTuple):
    """How an axis of a tensor of codes or scales corresponds to an axis of W."""

    weight_axis: int
    block_size: int  # how many of W's indices one index of the tensor covers


Shape = tuple[int, ...]
# One entry for each axis of a tensor. It is None if the axis corresponds to no axis of W.
Axes = tuple[AxisMap | None, ...]


@dataclass(frozen=True)
class QuantTensor:
    """One of the tensors that hold a quantised matrix."""

    name: str
    shape: Shape
    axes: Axes

    def slice_for(self, selection: Selection) -> WeightSlice:
        """Return the slice of this tensor that covers a selection of W. It keeps every axis."""
        kept = []
        for size, axis in zip(self.shape, self.axes, strict=True):
            if axis is None:
                kept.append(range(size))
            else:
                kept.append(_blocks_covering(selection[axis.weight_axis], axis.block_size))
        return WeightSlice(self.name, self.shape, tuple(kept))


@dataclass(frozen=True)
class QuantLayout:
    """How one quantised matrix W is stored."""

    format: QuantFormat
    output_axis: int  # the axis of W that is the matrix's rows
    input_axis: int  # the axis of W that 4-bit codes are packed along
    block_sizes: Shape  # how many indices of each axis of W share a scale
    codes: QuantTensor
    scales: QuantTensor
    global_scale: QuantTensor | None = None  # nvfp4's second scale
    global_scale_divides: bool = False
    zero_points: QuantTensor | None = None  # int4's, packed along the outputs
    group_index: QuantTensor | None = None  # the group of each of int4's inputs

    def widen(self, part: WeightSlice) -> Selection:
        """Widen a slice's inputs so that they have no gaps and, in 4 bits, are whole groups."""
        group_size = 1 if self.format.kind == "fp8" else self.block_sizes[self.input_axis]
        groups = _blocks_covering(part.selection[self.input_axis], group_size)
        selection = list(part.selection)
        selection[self.input_axis] = range(groups.start * group_size, groups.stop * group_size)
        return tuple(selection)

    def stored_slices(self, part: WeightSlice) -> list[WeightSlice]:
        selection = part.selection if self.format.kind == "int4" else self.widen(part)
        extras = (self.global_scale, self.zero_points, self.group_index)
        tensors = (self.codes, self.scales, *extras)
        return [tensor.slice_for(selection) for tensor in tensors if tensor]


@dataclass(frozen=True)
class TensorCatalogue:
    """The dtype and shape of every tensor in a checkpoint, and the formats its config declares."""

    forms: Mapping[str, TensorForm]
    formats: tuple[QuantFormat, ...]

    def logical_names(self) -> set[str]:
        """Return the tensors' names as a ModelSpec has them, without the suffixes of codes."""
        names = (name.removesuffix("_packed").removesuffix("_blocks") for name in self.forms)
        return {name.replace(".qweight", ".weight") for name in names}

    def stored_slices(self, part: WeightSlice) -> list[WeightSlice]:
        """Return what must be read for a slice: the slice itself, or its codes and scales."""
        layout = self.find_layout(part)
        return layout.stored_slices(part) if layout else [part]

    def find_layout(self, part: WeightSlice) -> QuantLayout | None:
        """Return how a slice's tensor is quantised, or None if it holds plain floats.

        A tensor that is missing, or has the wrong dtype or shape, raises a ConfigError.
        """
        kept_axes = [i for i, indices in enumerate(part.selection) if isinstance(indices, range)]
        is_matrix = kept_axes == [len(part.shape) - 2, len(part.shape) - 1]
        formats = self.formats if is_matrix else ()
        errors = []
        for format in formats:
            try:
                match = self._match_int4 if format.kind == "int4" else self._match_format
                layout = match(format, part)
            except ConfigError as error:
                errors.append(error)
                continue
            if layout:
                return layout
        if errors:
            raise errors[0]
        if (codes_name := part.name.removesuffix("weight") + "qweight") in self.forms:
            raise ConfigError(f"the tensor {codes_name} needs AWQ or GPTQ in quantization_config")
        self._require_tensor([part.name], tuple(FLOAT_DTYPES), {part.shape: ()})
        return None

    def check(self, needed: Iterable[WeightSlice], origin: str) -> list[str]:
        """Refuse a checkpoint that lacks a needed tensor, or has one that the model would ignore.

        Otherwise a bias or a scale that the config does not declare would be dropped unnoticed.
        Extra layers are allowed, because MTP heads are stored that way.

        AutoGPTQ gives every matrix a bias. Those that the model lacks are returned, for the caller
        to check that they are zeros.
        """
        parts = {part.name: part for part in needed}
        try:
            used = {stored.name for part in parts.values() for stored in self.stored_slices(part)}
        except ConfigError as error:
            raise ConfigError(f"{origin}: {error}") from None
        used_layers = {match[0] for match in map(_LAYER_PREFIX.match, parts) if match}
        spare_biases = []
        for name in sorted(self.forms.keys() - used):
            layer = _LAYER_PREFIX.match(name)
            in_model = layer[0] in used_layers if layer else name != "lm_head.weight"
            is_empty = 0 in self.forms[name].shape
            is_redundant = name.endswith(("rotary_emb.inv_freq", ".weight_shape"))
            if not in_model or is_empty or is_redundant or _CALIBRATION.fullmatch(name):
                continue
            if not name.endswith(".bias") or name.removesuffix("bias") + "qweight" not in used:
                raise ConfigError(f"{origin}: the config has no use for the tensor {name}")
            spare_biases.append(name)
        return spare_biases

    def _match_int4(self, format: QuantFormat, part: WeightSlice) -> QuantLayout | None:
        """Return a matrix's layout as 4-bit integers, or None if it has no such codes."""
        names, axes = _describe_int4(format, part)
        codes_name, scales_name, zeros_name, index_name = names
        codes_form = self.forms.get(codes_name)
        if codes_form is None or (codes_name.endswith("_packed") and codes_form.dtype != "I32"):
            return None
        if len(part.shape) != 2:
            raise ConfigError(f"the tensor {codes_name} fuses experts, which int4 does not support")
        has_zero_points = format.packing != "compressed-tensors" or not format.symmetric
        if not has_zero_points and zeros_name in self.forms:
            raise ConfigError(f"the tensor {zeros_name} contradicts a symmetric format")

        def require(name: str, dtypes: tuple[str, ...], axes: Axes) -> QuantTensor:
            return self._require_tensor([name], dtypes, _by_stored_shape(part.shape, [axes]))

        def require_per_group(name: str, dtypes: tuple[str, ...], axes: Axes) -> QuantTensor:
            tensor = require(name, dtypes, axes)
            if not format.reordered:
                return tensor
            # Any of the inputs may be in any group, so every slice needs all the groups.
            by_output = tuple(axis if axis and axis.weight_axis == 0 else None for axis in axes)
            return replace(tensor, axes=by_output)

        codes_axes, scale_axes, zero_axes = axes
        has_index = format.reordered or index_name in self.forms
        return QuantLayout(
            format=format,
            output_axis=0,
            input_axis=1,
            block_sizes=(1, format.block[1] or part.shape[1]),
            codes=require(codes_name, ("I32",), codes_axes),
            scales=require_per_group(scales_name, tuple(FLOAT_DTYPES), scale_axes),
            zero_points=require_per_group(zeros_name, ("I32",), zero_axes)
            if has_zero_points
            else None,
            group_index=require(index_name, ("I32",), (AxisMap(1, 1),)) if has_index else None,
        )

    def _match_format(self, format: QuantFormat, part: WeightSlice) -> QuantLayout | None:
        """Return a matrix's layout in one format, or None if it has no codes of that format."""
        name = part.name
        shape = part.shape
        is_fp8 = format.kind == "fp8"
        codes_name = self._find_codes(name, is_fp8)
        if codes_name is None:
            return None
        if len(shape) == 3 and part.transposed:  # fused experts, as [experts, inputs, outputs]
            output_axis = 2
            input_axis = 1
        else:
            output_axis = len(shape) - 2
            input_axis = len(shape) - 1

        block_sizes = [1] * len(shape)
        codes_per_byte = [1] * len(shape)
        if is_fp8:  # FP8 blocks refer to the tensor as it is stored, even if it is transposed
            block_sizes[-2] = format.block[0] or shape[-2]
            block_sizes[-1] = format.block[1] or shape[-1]
        else:
            block_sizes[input_axis] = format.block[1]
            codes_per_byte[input_axis] = 2
            if shape[input_axis] % format.block[1]:
                raise ConfigError(f"the tensor {name} is not whole groups of {format.kind}")

        scale_axes = _map_axes(block_sizes)
        scale_name = f"{name}_scale" if name.endswith(".weight") else f"{name}_weight_scale"
        if codes_name.endswith("_blocks"):  # [..., outputs, groups, the bytes of a group]
            scale_axes = (*scale_axes[:-2], scale_axes[output_axis], scale_axes[input_axis])
            scale_names = [f"{name}_scales"]
            codes_shape = (*_stored_shape(shape, scale_axes), format.block[1] // 2)
            codes_shapes = {codes_shape: (*scale_axes, None)}
        else:
            scale_names = [f"{name}_scale_inv", scale_name] if is_fp8 else [scale_name]
            codes_shapes = _by_stored_shape(shape, [_map_axes(codes_per_byte)])
        codes = self._require_tensor([codes_name], (self.forms[codes_name].dtype,), codes_shapes)
        scale_shapes = _by_stored_shape(shape, _scale_variants(format, shape, scale_axes))
        scales = self._require_tensor(scale_names, _SCALE_DTYPES[format.kind], scale_shapes)

        divides = codes_name.endswith("_packed")
        global_scale = None
        if format.kind == "nvfp4":
            global_name = f"{name}_global_scale" if divides else f"{scale_name}_2"
            global_shapes = _by_stored_shape(shape, _single_scale_variants(shape))
            global_scale = self._require_tensor([global_name], tuple(FLOAT_DTYPES), global_shapes)
        return QuantLayout(
            format=format,
            output_axis=output_axis,
            input_axis=input_axis,
            block_sizes=tuple(block_sizes),
            codes=codes,
            scales=scales,
            global_scale=global_scale,
            global_scale_divides=divides,
        )

    def _find_codes(self, name: str, is_fp8: bool) -> str | None:
        """Name the tensor that holds a matrix's FP8 or 4-bit codes, if there is one."""
        dtype = "F8_E4M3" if is_fp8 else "U8"
        candidates = [name] if is_fp8 else [name, f"{name}_packed", f"{name}_blocks"]
        for candidate in candidates:
            if candidate in self.forms and self.forms[candidate].dtype == dtype:
                return candidate
        return None

    def _require_tensor(
        self, names: list[str], dtypes: tuple[str, ...], shapes: Mapping[Shape, Axes]
    ) -> QuantTensor:
        """Return the first of `names` that exists. It must have one of these dtypes and shapes."""
        name = next((name for name in names if name in self.forms), None)
        if name is None:
            raise ConfigError(f"the tensor {' or '.join(names)} is missing")
        form = self.forms[name]
        if form.dtype not in dtypes:
            supported = ", ".join(dtypes)
            raise ConfigError(f"the tensor {name} has dtype {form.dtype}; supported: {supported}")
        if form.shape not in shapes:
            expected = next(iter(shapes))
            raise ConfigError(
                f"the tensor {name} has shape {form.shape}, but the config implies {expected}"
            )
        return QuantTensor(name, form.shape, shapes[form.shape])


def bounding_range(indices: int | range) -> range:
    """Return the range from the first index to the last, without gaps."""
    if isinstance(indices, int):
        return range(indices, indices + 1)
    return range(indices[0], indices[-1] + 1) if indices else range(0)


def _describe_int4(format: QuantFormat, part: WeightSlice) -> tuple[list[str], list[Axes]]:
    """Name a matrix's codes, scales, zero points and group index, with the first three's axes."""
    outputs = AxisMap(0, 1)
    packed_outputs = AxisMap(0, _CODES_PER_WORD)
    packed_inputs = AxisMap(1, _CODES_PER_WORD)
    groups = AxisMap(1, format.block[1] or part.shape[-1])
    if format.packing == "compressed-tensors":
        names = [f"{part.name}_{suffix}" for suffix in ("packed", "scale", "zero_point", "g_idx")]
        return names, [(outputs, packed_inputs), (outputs, groups), (packed_outputs, groups)]
    module = part.name.removesuffix(".weight")
    names = [f"{module}.{suffix}" for suffix in ("qweight", "scales", "qzeros", "g_idx")]
    codes = (AxisMap(1, 1), packed_outputs) if format.packing == "awq" else (packed_inputs, outputs)
    return names, [codes, (groups, outputs), (groups, packed_outputs)]


def _blocks_covering(indices: int | range, block_size: int) -> range:
    bounds = bounding_range(indices)
    return range(bounds.start // block_size, -(-bounds.stop // block_size))


def _map_axes(block_sizes: Iterable[int]) -> Axes:
    """Describe a tensor whose axes are W's first axes, in order."""
    return tuple(AxisMap(axis, block_size) for axis, block_size in enumerate(block_sizes))


def _stored_shape(weight_shape: Shape, axes: Axes) -> Shape:
    return tuple(
        -(-weight_shape[axis.weight_axis] // axis.block_size) if axis else 1 for axis in axes
    )


def _by_stored_shape(weight_shape: Shape, variants: list[Axes]) -> dict[Shape, Axes]:
    return {_stored_shape(weight_shape, axes): axes for axes in variants}


def _scale_variants(format: QuantFormat, weight_shape: Shape, axes: Axes) -> list[Axes]:
    """List the ways in which quantisers store a grid of scales, the usual one first."""
    if format == FP8_PER_TENSOR:
        return [axes, *_single_scale_variants(weight_shape)]
    if format.kind == "fp8" and len(weight_shape) == 2:
        rows, columns = axes
        modelopt_axes = (rows,) if format == FP8_PER_ROW else (rows, None, columns, None)
        return [axes, modelopt_axes]
    return [axes]


def _single_scale_variants(weight_shape: Shape) -> list[Axes]:
    """List the ways to store one scale for a whole tensor, or one for each of its experts."""
    per_expert = _map_axes([1] * (len(weight_shape) - 2))
    return [(), (None,), per_expert]

"""Which tensors of a checkpoint hold a matrix, and which parts of them hold a cut of it.

A description names a matrix W as if it were not quantised. Its codes and scales are then:

    fp8    W                 W_scale_inv or W_scale, which both multiply
    mxfp4  W_blocks          W_scales                               gpt-oss
           W or W_packed     W_scale                                ModelOpt, compressed-tensors
    nvfp4  W                 W_scale, times W_scale_2               ModelOpt
           W_packed          W_scale, divided by W_global_scale     compressed-tensors

Where W does not end in `.weight` (fused experts), ModelOpt's scales begin with W_weight_scale.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...core.errors import ConfigError
from ..spec.weight_map import WeightSlice
from .checkpoint import DTYPES, TensorForm
from .quant_config import Format

_LAYER = re.compile(r"layers\.\d+\.")
_EXPONENTS = ("U8", "F8_E8M0")
_SCALE_DTYPES = {"fp8": (*DTYPES, *_EXPONENTS), "mxfp4": _EXPONENTS, "nvfp4": ("F8_E4M3",)}
# Calibration for activations and KV caches, which stay unquantised or find their own scales here.
_CALIBRATION = re.compile(
    r".*(?:[._](?:input|input_global|output|activation)_scale|\.(?:[qkv]|kv|prob)_scale|\.[kv]_bias)"
)

# For each axis of a tensor: the axis of W that it follows, and how many of W's indices one of its
# own covers. None for an axis that follows none.
Axes = tuple[tuple[int, int] | None, ...]


@dataclass(frozen=True)
class Plane:
    """One of the tensors that hold a quantised matrix."""

    name: str
    shape: tuple[int, ...]
    axes: Axes

    def piece(self, cut: Sequence[int | range]) -> WeightSlice:
        """The part of this tensor that covers a cut of the matrix. It keeps every axis."""
        kept = []
        for size, axis in zip(self.shape, self.axes, strict=True):
            indices = hull(cut[axis[0]]) if axis else range(size)
            span = axis[1] if axis else 1
            kept.append(range(indices.start // span, -(-indices.stop // span)))
        return WeightSlice(self.name, self.shape, tuple(kept))


@dataclass(frozen=True)
class Encoding:
    format: Format
    outputs: int  # the axis of W that is the matrix's rows,
    inputs: int  # and the one that 4-bit codes are packed along
    spans: tuple[int, ...]  # how many indices of each axis of W share a scale
    codes: Plane
    scales: Plane
    overall: Plane | None = None  # nvfp4's second scale
    divides: bool = False  # whether that one does

    def cover(self, part: WeightSlice) -> tuple[int | range, ...]:
        """A part's cut, but with inputs that have no gaps and, in 4 bits, are whole groups."""
        unit = 1 if self.format.kind == "fp8" else self.spans[self.inputs]
        cut, inputs = list(part.cut), hull(part.cut[self.inputs])
        cut[self.inputs] = range(inputs.start // unit * unit, -(-inputs.stop // unit) * unit)
        return tuple(cut)

    def pieces(self, part: WeightSlice) -> list[WeightSlice]:
        cut = self.cover(part)
        return [plane.piece(cut) for plane in (self.codes, self.scales, self.overall) if plane]


@dataclass(frozen=True)
class Catalogue:
    """The form of every tensor in a checkpoint, and the formats that its config announces."""

    forms: Mapping[str, TensorForm]
    formats: tuple[Format, ...]

    def names(self) -> set[str]:
        """As a description knows them."""
        return {name.removesuffix("_packed").removesuffix("_blocks") for name in self.forms}

    def pieces(self, part: WeightSlice) -> list[WeightSlice]:
        """What must be read for a part: itself, or its codes and scales."""
        encoding = self.encoding(part)
        return encoding.pieces(part) if encoding else [part]

    def encoding(self, part: WeightSlice) -> Encoding | None:
        """None for a tensor of plain floats. Refuses one that is neither."""
        kept = [axis for axis, indices in enumerate(part.cut) if isinstance(indices, range)]
        is_matrix = kept == [len(part.shape) - 2, len(part.shape) - 1]
        problems = []
        for format in self.formats if is_matrix else ():
            try:
                if encoding := self._encoding_as(format, part):
                    return encoding
            except ConfigError as problem:
                problems.append(problem)
        if problems:
            raise problems[0]
        self._plane([part.name], tuple(DTYPES), {part.shape: ()})
        return None

    def check(self, needed: Iterable[WeightSlice], origin: str) -> None:
        tensors = {tensor.name: tensor for tensor in needed}
        try:
            used = {piece.name for tensor in tensors.values() for piece in self.pieces(tensor)}
        except ConfigError as error:
            raise ConfigError(f"{origin}: {error}") from None
        # A bias or a scale that the config does not announce would otherwise be dropped unnoticed.
        # Further layers are no such sign: that is where multi-token predictors are kept.
        layers = {match[0] for name in tensors if (match := _LAYER.match(name))}
        for name in sorted(self.forms.keys() - used):
            match = _LAYER.match(name)
            in_model = match[0] in layers if match else name != "lm_head.weight"
            idle = name.endswith("rotary_emb.inv_freq") or _CALIBRATION.fullmatch(name)
            if in_model and all(self.forms[name].shape) and not idle:
                raise ConfigError(f"{origin}: the config has no use for the tensor {name}")

    def _encoding_as(self, format: Format, part: WeightSlice) -> Encoding | None:
        name, shape, fp8 = part.name, part.shape, format.kind == "fp8"
        dtype = "F8_E4M3" if fp8 else "U8"
        names = [name] if fp8 else [name, f"{name}_packed", f"{name}_blocks"]
        codes = next((n for n in names if n in self.forms and self.forms[n].dtype == dtype), None)
        if codes is None:
            return None
        # Some families' fused experts are [experts, inputs, outputs].
        outputs, inputs = (2, 1) if len(shape) == 3 and part.transposed else range(len(shape))[-2:]
        spans, packing = [1] * len(shape), [1] * len(shape)
        if fp8:  # its blocks lie on the tensor as it is stored
            spans[-2:] = (n or size for n, size in zip(format.block, shape[-2:], strict=True))
        else:
            spans[inputs], packing[inputs] = format.block[1], 2
            if shape[inputs] % spans[inputs]:
                raise ConfigError(f"the tensor {name} is not whole groups of {format.kind}")
        grid, packed = tuple(enumerate(spans)), tuple(enumerate(packing))
        scale = f"{name}_scale" if name.endswith(".weight") else f"{name}_weight_scale"
        scales = [f"{name}_scale_inv", scale] if fp8 else [scale]
        code_forms = {_shape(shape, packed): packed}
        if codes.endswith("_blocks"):  # [..., outputs, groups, the bytes of a group]
            grid, scales = (*grid[:-2], grid[outputs], grid[inputs]), [f"{name}_scales"]
            code_forms = {(*_shape(shape, grid), spans[inputs] // 2): (*grid, None)}
        planes = [
            self._plane([codes], (dtype,), code_forms),
            self._plane(scales, _SCALE_DTYPES[format.kind], dict(_spellings(format, shape, grid))),
        ]
        divides = codes.endswith("_packed")
        if format.kind == "nvfp4":
            overall = f"{name}_global_scale" if divides else f"{scale}_2"
            planes.append(self._plane([overall], tuple(DTYPES), dict(_single(shape))))
        return Encoding(format, outputs, inputs, tuple(spans), *planes, divides=divides)

    def _plane(
        self, names: list[str], dtypes: tuple[str, ...], shapes: Mapping[tuple[int, ...], Axes]
    ) -> Plane:
        """The first of `names` that there is, if it has one of these dtypes and shapes."""
        name = next((name for name in names if name in self.forms), None)
        if name is None:
            raise ConfigError(f"the tensor {' or '.join(names)} is missing")
        form, where = self.forms[name], f"the tensor {name}"
        if form.dtype not in dtypes:
            raise ConfigError(f"{where} has dtype {form.dtype}; supported: {', '.join(dtypes)}")
        if form.shape not in shapes:
            implied = next(iter(shapes))
            raise ConfigError(f"{where} has shape {form.shape}, but the config implies {implied}")
        return Plane(name, form.shape, shapes[form.shape])


def hull(indices: int | range) -> range:
    """From the first index to the last, without gaps."""
    if isinstance(indices, int):
        return range(indices, indices + 1)
    return range(indices[0], indices[-1] + 1) if indices else range(0)


def _shape(whole: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    return tuple(-(-whole[axis[0]] // axis[1]) if axis else 1 for axis in axes)


def _spellings(
    format: Format, whole: tuple[int, ...], grid: Axes
) -> Iterator[tuple[tuple[int, ...], Axes]]:
    """The shapes in which a grid of scales is stored."""
    yield _shape(whole, grid), grid
    if format.block == (0, 0):
        yield from _single(whole)
    elif format.kind == "fp8" and len(whole) == 2:  # as ModelOpt has rows and blocks
        axes = grid[:1] if format.block == (1, 0) else (grid[0], None, grid[1], None)
        yield _shape(whole, axes), axes


def _single(whole: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Axes]]:
    """The shapes of one scale for the whole tensor, or one for each of its experts."""
    each = tuple((axis, 1) for axis in range(len(whole) - 2))
    for axes in ((), (None,), each):
        yield _shape(whole, axes), axes

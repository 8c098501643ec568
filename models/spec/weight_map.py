"""A weight map as data: where in a checkpoint each matrix and vector of a model comes from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class WeightSlice:
    """A tensor of the checkpoint, or a part of one. Only that part is ever read."""

    name: str  # without the prefixes that wrappers add: "layers.0.mlp.up_proj.weight"
    shape: tuple[int, ...]  # of the whole tensor
    cut: tuple[int | range, ...]  # what is kept of each axis; an integer drops the axis
    transposed: bool = False  # applied after the cut

    @classmethod
    def whole(cls, name: str, *shape: int) -> WeightSlice:
        return cls(name, shape, tuple(range(size) for size in shape))

    @property
    def height(self) -> int:
        """How many rows are kept."""
        return len(self._axes[0][1])

    def rows(self, start: int, stop: int, step: int = 1) -> WeightSlice:
        return self._narrow(0, slice(start, stop, step))

    def columns(self, start: int, stop: int) -> WeightSlice:
        return self._narrow(1, slice(start, stop))

    def split(self, *sizes: int) -> tuple[WeightSlice, ...]:
        return tuple(self.rows(*ends) for ends in pairwise(accumulate(sizes, initial=0)))

    def at(self, index: int) -> WeightSlice:
        return self._narrow(0, index)

    def transpose(self) -> WeightSlice:
        return replace(self, transposed=not self.transposed)

    @property
    def _axes(self) -> list[tuple[int, range]]:
        """The axes that are left, each with its index in `cut`."""
        kept = [(index, part) for index, part in enumerate(self.cut) if isinstance(part, range)]
        return kept[::-1] if self.transposed else kept

    def _narrow(self, axis: int, key: int | slice) -> WeightSlice:
        index, part = self._axes[axis]
        return replace(self, cut=(*self.cut[:index], part[key], *self.cut[index + 1 :]))


@dataclass(frozen=True)
class Linear:
    """One matmul: the rows of its parts, one part after the other."""

    parts: tuple[WeightSlice, ...]
    biases: tuple[WeightSlice | None, ...]  # one for each part

    @classmethod
    def of(cls, matrix: WeightSlice, bias: WeightSlice | None = None) -> Linear:
        return cls((matrix,), (bias,))

    @classmethod
    def named(cls, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        matrix = WeightSlice.whole(f"{name}.weight", outputs, inputs)
        return cls.of(matrix, WeightSlice.whole(f"{name}.bias", outputs) if bias else None)

    def rows(self, start: int, stop: int, step: int = 1) -> Linear:
        """Some outputs of a matmul that has one part."""
        (part,), (bias,) = self.parts, self.biases
        return Linear.of(part.rows(start, stop, step), bias and bias.rows(start, stop, step))

    def regroup(self, groups: int, *sizes: int) -> list[Linear]:
        """Each group of outputs has pieces of these sizes. Give each piece, from all groups."""
        period = sum(sizes)
        return [
            sum((self.rows(at, at + size) for at in range(start, groups * period, period)), _EMPTY)
            for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
        ]

    def __add__(self, other: Linear) -> Linear:
        return Linear(self.parts + other.parts, self.biases + other.biases)


_EMPTY = Linear((), ())


@dataclass(frozen=True)
class Norm:
    """An RMS norm whose gain is (the stored one + offset) * scale."""

    gain: WeightSlice | int  # or how many values it spans, if the gain is 1
    epsilon: float
    offset: float = 0.0
    scale: float = 1.0


def iter_weight_slices(description: object) -> Iterator[WeightSlice]:
    """Every stored tensor that a description refers to, however deep."""
    if isinstance(description, WeightSlice):
        yield description
    elif isinstance(description, tuple):
        for item in description:
            yield from iter_weight_slices(item)
    elif is_dataclass(description):
        for field in fields(description):
            yield from iter_weight_slices(getattr(description, field.name))

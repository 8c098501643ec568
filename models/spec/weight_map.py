"""The weight map: descriptions of where each matrix and vector of a model is in its checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate, pairwise

# What is kept of each axis of a tensor. An integer selects one index and drops the axis.
Selection = tuple[int | range, ...]


@dataclass(frozen=True)
class WeightSlice:
    """A checkpoint tensor, or a slice of one. Only that slice is ever read from disk."""

    name: str  # without the prefixes that wrappers add: "layers.0.mlp.up_proj.weight"
    shape: tuple[int, ...]  # of the whole tensor
    selection: Selection
    transposed: bool = False  # applied after the selection

    @classmethod
    def whole(cls, name: str, *shape: int) -> WeightSlice:
        return cls(name, shape, tuple(range(size) for size in shape))

    @property
    def num_rows(self) -> int:
        _, rows = self._kept_axes[0]
        return len(rows)

    def rows(self, start: int, stop: int, step: int = 1) -> WeightSlice:
        return self._narrow(0, slice(start, stop, step))

    def columns(self, start: int, stop: int) -> WeightSlice:
        return self._narrow(1, slice(start, stop))

    def split(self, *sizes: int) -> tuple[WeightSlice, ...]:
        """Split the rows into consecutive slices of the given sizes."""
        return tuple(self.rows(*ends) for ends in pairwise(accumulate(sizes, initial=0)))

    def select(self, index: int) -> WeightSlice:
        """Keep one index of the first axis, and drop that axis."""
        return self._narrow(0, index)

    def transpose(self) -> WeightSlice:
        return replace(self, transposed=not self.transposed)

    @property
    def _kept_axes(self) -> list[tuple[int, range]]:
        """The axes that were not dropped, each as its position in `selection` and its indices."""
        kept = [(i, axis) for i, axis in enumerate(self.selection) if isinstance(axis, range)]
        return kept[::-1] if self.transposed else kept

    def _narrow(self, axis: int, key: int | slice) -> WeightSlice:
        position, indices = self._kept_axes[axis]
        selection = list(self.selection)
        selection[position] = indices[key]
        return replace(self, selection=tuple(selection))


@dataclass(frozen=True)
class Linear:
    """A linear layer whose matrix is the rows of its parts, concatenated.

    Adding two layers fuses them into one matmul, as in `q + k + v`.
    """

    parts: tuple[WeightSlice, ...]
    biases: tuple[WeightSlice | None, ...]  # one for each part

    @classmethod
    def of(cls, matrix: WeightSlice, bias: WeightSlice | None = None) -> Linear:
        return cls((matrix,), (bias,))

    @classmethod
    def named(cls, name: str, out_features: int, in_features: int, bias: bool = False) -> Linear:
        """Describe a `torch.nn.Linear` that was saved under `name`."""
        matrix = WeightSlice.whole(f"{name}.weight", out_features, in_features)
        return cls.of(matrix, WeightSlice.whole(f"{name}.bias", out_features) if bias else None)

    def rows(self, start: int, stop: int, step: int = 1) -> Linear:
        """Keep some outputs of a layer that has a single part."""
        (part,) = self.parts
        (bias,) = self.biases
        kept_bias = bias.rows(start, stop, step) if bias else None
        return Linear.of(part.rows(start, stop, step), kept_bias)

    def deinterleave(self, num_groups: int, *sizes: int) -> list[Linear]:
        """Separate outputs that are stored in groups, each made of pieces of the given sizes.

        For example, [q0, gate0, q1, gate1] becomes [q0, q1] and [gate0, gate1].
        """
        group_size = sum(sizes)
        layers = []
        for offset, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
            layer = EMPTY_LINEAR
            for start in range(offset, num_groups * group_size, group_size):
                layer += self.rows(start, start + size)
            layers.append(layer)
        return layers

    def __add__(self, other: Linear) -> Linear:
        return Linear(self.parts + other.parts, self.biases + other.biases)


EMPTY_LINEAR = Linear((), ())


@dataclass(frozen=True)
class Norm:
    """An RMS norm whose gain is (the stored gain + offset) * scale."""

    gain: WeightSlice | int  # for a norm with no stored gain, the number of values that it spans
    epsilon: float
    offset: float = 0.0
    scale: float = 1.0


def iter_weight_slices(description: object) -> Iterator[WeightSlice]:
    """Yield every weight slice in a description, searching nested dataclasses and tuples."""
    if isinstance(description, WeightSlice):
        yield description
    elif isinstance(description, tuple):
        for item in description:
            yield from iter_weight_slices(item)
    elif is_dataclass(description):
        for field in fields(description):
            yield from iter_weight_slices(getattr(description, field.name))

"""What the modules of a decoder share: the back end, the weights, the mesh and scratch buffers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ...kernels.interface import ForwardBatch, Ops
from ...kernels.mesh import Mesh
from ..loading.weights import WeightLoader
from ..spec.blocks import Rope, Temperature
from ..spec.weight_map import Norm
from .rope import build_cos_sin

_ROW_ALIGNMENT = 16  # GPU kernels use wide loads only on rows of a multiple of this many values.


class ForwardPass(dict[Tensor, Tensor]):
    """The state of one step's forward pass.

    Workspace buffers have room for the largest step. `step[buffer]` is the rows of a buffer that
    this step's tokens use. Each buffer is sliced only once in a pass.
    """

    def __init__(
        self, ops: Ops, batch: ForwardBatch, on_layer_cached: Callable[[int], None] | None = None
    ) -> None:
        self.ops = ops
        self.batch = batch
        self.on_layer_cached = on_layer_cached
        self.num_tokens = len(batch.positions)

    def __missing__(self, buffer: Tensor) -> Tensor:
        rows = buffer[: self.num_tokens]
        self[buffer] = rows
        return rows


class Module(Protocol):
    """A block with its weights loaded."""

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        """Compute `out = block(x)`, or `out += block(x)` with `add`, by calling only ops."""
        ...


class SummedModule(ABC):
    """A `Module` that ends in a weighted sum, which its caller may fuse with the next norm."""

    @abstractmethod
    def compute_terms(self, step: ForwardPass, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return terms[T, B, D] and float32 weights[T, B], whose weighted sum is `block(x)`."""

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        terms, weights = self.compute_terms(step, x)
        step.ops.weighted_sum(out[:, None], terms, weights[:, None], add)


@dataclass(eq=False)
class Workspace:
    """Everything that modules are built from, including their preallocated buffers.

    Calls with equal arguments return the same tensor object. So all layers share their scratch
    memory, and a `ForwardPass` slices each buffer only once.
    """

    ops: Ops
    weights: WeightLoader
    mesh: Mesh | None
    hidden_size: int
    max_batch_tokens: int
    max_model_len: int
    _tensors: dict[object, Tensor] = field(default_factory=dict, init=False, repr=False)

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return a [max_batch_tokens, *shape] buffer, by default of the activation dtype."""
        dtype = dtype or self.ops.activation_dtype
        key = (name, shape, dtype)
        if key not in self._tensors:
            size = (self.max_batch_tokens, *shape)
            self._tensors[key] = torch.zeros(size, dtype=dtype, device=self.ops.device)
        return self._tensors[key]

    def aligned_buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return a [max_batch_tokens, width] buffer whose rows are aligned, whatever the width."""
        padded = self.buffer(name, width + -width % _ROW_ALIGNMENT, dtype=dtype)
        return self.split(padded, width)[0]

    def constant(self, value: float, shape: tuple[int, ...]) -> Tensor:
        """Return a float32 buffer that is filled with `value`."""
        return self.buffer(f"constant {value}", *shape, dtype=torch.float32).fill_(value)

    def split(self, buffer: Tensor, *shapes: int | tuple[int, ...]) -> list[Tensor]:
        """View consecutive pieces of a buffer's last axis, from its start, in the given shapes."""
        pieces = []
        start = 0
        for shape in shapes:
            if not isinstance(shape, tuple):
                shape = (shape,)
            size = math.prod(shape)
            piece = buffer.narrow(-1, start, size).unflatten(-1, shape)
            pieces.append(self._tensors.setdefault((id(buffer), start, shape), piece))
            start += size
        return pieces

    def view_heads(self, buffer: Tensor, num_heads: int, head_size: int) -> Tensor:
        """View the start of a buffer's last axis as [num_heads, head_size]."""
        (heads,) = self.split(buffer, (num_heads, head_size))
        return heads

    def cos_sin(self, rope: Rope | Temperature) -> Tensor:
        if rope not in self._tensors:
            self._tensors[rope] = build_cos_sin(rope, self.max_model_len).to(self.ops.device)
        return self._tensors[rope]

    @property
    def rope_tables(self) -> list[Tensor]:
        """The tables of cosines and sines that modules have asked for so far."""
        return [table for key, table in self._tensors.items() if isinstance(key, Rope)]


class RmsNorm:
    """An RMS norm with its gain loaded."""

    def __init__(self, spec: Norm, workspace: Workspace) -> None:
        self.ops = workspace.ops
        self.epsilon = spec.epsilon
        if isinstance(spec.gain, int):
            gain = torch.ones(spec.gain, device=workspace.ops.device)
        else:
            gain = workspace.weights.floats(spec.gain)
        self.gain = (gain + spec.offset) * spec.scale

    def __call__(self, out: Tensor, x: Tensor, add: bool = False) -> None:
        self.ops.rms_norm(out, x, self.gain, self.epsilon, add)


class RotaryEmbedding:
    """Applies RoPE to [tokens, heads, head size], in place."""

    def __init__(self, spec: Rope | Temperature, workspace: Workspace) -> None:
        self.cos_sin = workspace.cos_sin(spec)
        self.interleaved = isinstance(spec, Rope) and spec.interleaved

    def __call__(self, step: ForwardPass, x: Tensor) -> None:
        step.ops.rope(x, self.cos_sin, step.batch.rope_rows, self.interleaved)

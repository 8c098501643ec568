"""What the blocks of a decoder share: the back end, the weights, the mesh and scratch buffers."""

from __future__ import annotations

import math
from typing import Protocol

import torch
from torch import Tensor

from ...kernels.interface import ForwardBatch, Ops
from ...kernels.mesh import Mesh
from ..loading.weights import Weights
from ..spec.blocks import Rope, Temperature
from ..spec.weight_map import Norm
from .rope import angle_table


class ForwardPass(dict[Tensor, Tensor]):
    """One forward pass. `step[buffer]` is the buffer's rows for this step's tokens."""

    def __init__(self, ops: Ops, batch: ForwardBatch) -> None:
        self.ops, self.batch, self.tokens = ops, batch, len(batch.positions)

    def __missing__(self, buffer: Tensor) -> Tensor:
        rows = self[buffer] = buffer[: self.tokens]
        return rows


class Module(Protocol):
    """A block with its weights loaded. A call does nothing but call ops."""

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None: ...


class Workspace:
    """Equal requests get the very same tensor, so layers share memory and a step slices it once."""

    def __init__(
        self,
        ops: Ops,
        weights: Weights,
        mesh: Mesh | None,
        hidden_size: int,
        max_tokens: int,
        max_length: int,
    ) -> None:
        self.ops, self.weights, self.mesh, self.hidden_size = ops, weights, mesh, hidden_size
        self.max_tokens, self.max_length = max_tokens, max_length
        self._tensors: dict[object, Tensor] = {}

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """[max_tokens, *shape], for activations unless `dtype` says otherwise."""
        key = (name, shape, dtype or self.ops.activation_dtype)
        if key not in self._tensors:
            size = (self.max_tokens, *shape)
            self._tensors[key] = torch.zeros(size, dtype=key[2], device=self.ops.device)
        return self._tensors[key]

    def constant(self, value: float, *shape: int) -> Tensor:
        return self.buffer(f"constant {value}", *shape, dtype=torch.float32).fill_(value)

    def split(self, buffer: Tensor, *shapes: int | tuple[int, ...]) -> list[Tensor]:
        """Consecutive pieces of the buffer's last axis, from its start, each in a given shape."""
        pieces, start = [], 0
        for shape in (shape if isinstance(shape, tuple) else (shape,) for shape in shapes):
            piece = buffer.narrow(-1, start, math.prod(shape)).unflatten(-1, shape)
            pieces.append(self._tensors.setdefault((id(buffer), start, shape), piece))
            start += math.prod(shape)
        return pieces

    def angles(self, rope: Rope | Temperature) -> Tensor:
        if rope not in self._tensors:
            self._tensors[rope] = angle_table(rope, self.max_length).to(self.ops.device)
        return self._tensors[rope]


class RmsNorm:
    def __init__(self, spec: Norm, space: Workspace) -> None:
        self.ops, self.epsilon = space.ops, spec.epsilon
        if isinstance(spec.gain, int):
            gain = torch.ones(spec.gain, device=space.ops.device)
        else:
            gain = space.weights.floats(spec.gain)
        self.gain = (gain + spec.offset) * spec.scale

    def __call__(self, out: Tensor, x: Tensor, add: bool = False) -> None:
        self.ops.rms_norm(out, x, self.gain, self.epsilon, add)


class Rotation:
    def __init__(self, spec: Rope | Temperature, space: Workspace) -> None:
        self.angles = space.angles(spec)
        self.interleaved = isinstance(spec, Rope) and spec.interleaved

    def __call__(self, step: ForwardPass, x: Tensor) -> None:
        step.ops.rope(x, self.angles, step.batch.positions, self.interleaved)

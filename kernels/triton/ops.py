"""The op interface on a CUDA device. Each kernel lies beside the function that launches it."""

from __future__ import annotations

import math
from typing import cast

import torch
from torch import Tensor

from .. import sampling
from ..interface import Activation, Batch, Draws, Ops, Paged, Rows, Sight, Weight
from . import attention, rowwise, spans
from .device import find_device
from .matmul import Dense, matmul


class TritonOps(Ops):
    """Activations have the model's dtype, and so have the factors of every matrix product.

    A float32 model is multiplied in IEEE float32, never TF32. An op's first call compiles all
    that it needs for that layer's shape, whatever the size of later batches.
    """

    name = "triton"

    def __init__(self, dtype: torch.dtype) -> None:
        self._device = find_device()
        self._device.check(dtype)
        self.device = self._device.where
        self.dtype = self.activation = dtype

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        def held(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=self.dtype, device=self.device).copy_(tensor)

        return Weight(Dense(held(matrix), None if bias is None else held(bias)))

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float) -> None:
        rowwise.pick(self._device, out, cast(Dense, weight).matrix, ids, float(scale))

    def matmul(self, out: Tensor, x: Tensor, weight: Weight, add: bool = False) -> None:
        matmul(self._device, out, x, cast(Dense, weight), add)

    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        rowwise.rms_norm(self._device, out, x, gain, epsilon, add)

    def rope(self, x: Tensor, angles: Tensor, positions: Tensor, interleaved: bool = False) -> None:
        rowwise.rope(self._device, x, angles, positions, interleaved)

    def gate(
        self,
        out: Tensor,
        gate: Tensor,
        up: Tensor,
        activation: Activation,
        limit: float = math.inf,
        slope: float = 1.0,
        shift: float = 0.0,
    ) -> None:
        rowwise.gate(self._device, out, gate, up, activation, limit, slope, shift)

    def take(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        rowwise.pick(self._device, out, x, index, None)

    def store(self, cache: Paged, x: Tensor, batch: Batch) -> None:
        attention.store(self._device, cache, x, batch)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Paged,
        values: Paged,
        batch: Batch,
        scale: float,
        sight: Sight,
        sinks: Tensor | None = None,
    ) -> None:
        attention.attend(
            self._device, self.dtype, out, queries, keys, values, batch, scale, sight, sinks
        )

    def draw(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        sampling.draw(out, logits, draws)

    def gather(self, staging: Tensor, rows: Rows) -> None:
        spans.visit(self._device, "gather", staging, rows)

    def verify(self, damaged: Tensor, staging: Tensor, rows: Rows) -> None:
        spans.visit(self._device, "verify", staging, rows, damaged)

    def scatter(self, staging: Tensor, rows: Rows) -> None:
        spans.visit(self._device, "scatter", staging, rows)

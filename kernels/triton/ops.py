"""The op interface on a CUDA device. Each kernel lies beside the function that launches it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..interface import Activation, Batch, Draws, Ops, Paged, Rows, Sight, Stack, Weight
from ..parameters import Balance, Decay, HeadNorms, Pooling, Routing, Selection, Turn
from ..quantised import Quantised
from . import (
    attention,
    convolution,
    heads,
    latent,
    mixing,
    pages,
    pools,
    recurrence,
    replay,
    rowwise,
    spans,
)
from . import sample as draw
from .device import find_device
from .matmul import matmul, matmul_stack
from .weights import Packed, pack, stack


class TritonOps(Ops):
    """Activations have the model's dtype, and so have the factors of every matrix product.

    Recurrences are the exception: they keep nearly float32's precision in any model. An op's
    first call compiles all that it needs for that layer's shape, whatever later batches hold.
    """

    name = "triton"

    def __init__(self, dtype: torch.dtype, meta: bool = False) -> None:
        """With `meta` it needs no GPU, and can pack a model's shapes but run nothing."""
        self._device = find_device(meta)
        self._device.check(dtype)
        self.device = self._device.where
        self.dtype = self.activation = dtype
        self.weight_bytes = 0  # on the device, of all that it has packed

    def bucket(self, rows: int) -> int:
        return replay.bucket(rows)

    def capture(self, ops: Callable[[], Any]) -> Callable[[], Any]:
        return replay.Replay(self._device, ops)

    def eager(self, code: Callable[[], Any]) -> None:
        self._device.eager(code)

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        return self.pack_quantised([matrix], bias)

    def pack_quantised(self, parts: Sequence[Tensor | Quantised], bias: Tensor | None) -> Weight:
        packed = pack(parts, bias, self.dtype, self.device)
        self.weight_bytes += sum(tensor.nbytes for part in packed for tensor in part.tensors)
        return Weight(packed)

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float) -> None:
        (part,) = cast(Packed, weight)
        assert part.format == "plain"
        rowwise.pick(self._device, out, part.codes[0], ids, float(scale))

    def matmul(self, out: Tensor, x: Tensor, weight: Weight, add: bool = False) -> None:
        matmul(self._device, out, x, cast(Packed, weight), add)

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
        pages.store(self._device, cache, x, batch)

    def enter_heads(
        self,
        x: Tensor,
        keys: Paged,
        values: Paged,
        batch: Batch,
        norms: HeadNorms | None,
        turn: Turn | None,
    ) -> None:
        heads.enter_heads(self._device, x, keys, values, batch, norms, turn)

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
        totals: Tensor | None = None,
    ) -> None:
        arguments = out, queries, keys, values, batch, scale, sight, sinks, totals
        attention.attend(self._device, self.dtype, *arguments)

    def convolve(
        self, out: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, tail: Paged, batch: Batch
    ) -> None:
        convolution.convolve(self._device, out, x, taps, bias, tail, batch)

    def gated_delta(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        forget: Tensor,
        write: Tensor,
        decay: Decay,
        state: Paged,
        batch: Batch,
    ) -> None:
        inputs = queries, keys, values, forget
        recurrence.scan(self._device, out, inputs, write, None, decay, state, batch)

    def selective_scan(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        forget: Tensor,
        skip: Tensor,
        decay: Decay,
        state: Paged,
        batch: Batch,
    ) -> None:
        inputs = queries, keys, values, forget
        recurrence.scan(self._device, out, inputs, None, skip, decay, state, batch)

    def stack(self, weights: Sequence[Weight]) -> Stack:
        return Stack(stack(cast(Sequence[Packed], weights)))

    def matmul_stack(self, out: Tensor, x: Tensor, stack: Stack, choices: Tensor | None) -> None:
        matmul_stack(self._device, out, x, cast(tuple[Packed, ...], stack), choices)

    def route(self, choices: Tensor, shares: Tensor, logits: Tensor, routing: Routing) -> None:
        mixing.route(self._device, choices, shares, logits, routing)

    def mix(self, out: Tensor, x: Tensor, shares: Tensor, add: bool = False) -> None:
        mixing.mix(self._device, out, x, shares, add)

    def weigh_streams(self, read: Tensor, carry: Tensor, logits: Tensor, balance: Balance) -> None:
        mixing.weigh_streams(self._device, read, carry, logits, balance)

    def attend_latent(
        self,
        out: Tensor,
        queries: Tensor,
        extra: Tensor | None,
        latents: Paged,
        batch: Batch,
        scale: float,
        selection: Selection | None = None,
        totals: Tensor | None = None,
    ) -> None:
        arguments = out, queries, extra, latents, batch, scale, selection, totals
        latent.attend_latent(self._device, self.dtype, *arguments)

    def pool_keys(
        self, pooled: Paged, keys: Paged, gates: Paged, pooling: Pooling, batch: Batch
    ) -> None:
        pools.pool_keys(self._device, pooled, keys, gates, pooling, batch)

    def select_pools(
        self, out: Tensor, queries: Tensor, weights: Tensor, pooled: Paged, size: int, batch: Batch
    ) -> None:
        pools.select_pools(self._device, self.dtype, out, queries, weights, pooled, size, batch)

    def draw(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        draw.draw(self._device, out, logits, draws)

    def gather(self, staging: Tensor, rows: Rows) -> None:
        spans.visit(self._device, "gather", staging, rows)

    def verify(self, damaged: Tensor, staging: Tensor, rows: Rows) -> None:
        spans.visit(self._device, "verify", staging, rows, damaged)

    def scatter(self, staging: Tensor, rows: Rows) -> None:
        spans.visit(self._device, "scatter", staging, rows)

"""Several residual streams, which every branch reads, mixes and adds to in its own proportions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.parameters import HyperConnectionArgs
from ..spec.model import HyperConnection, ModelSpec
from .workspace import ForwardPass, Module, RmsNorm, Workspace


class Streams:
    def __init__(self, spec: ModelSpec, space: Workspace) -> None:
        count, width = spec.streams, spec.hidden_size
        self.connections = [
            _Connection(branch.connection, space, count)
            for layer in spec.layers
            for branch in (layer.mixer, layer.feed_forward)
            if branch.connection
        ]

        def buffer(name: str, *shape: int) -> Tensor:
            return space.buffer(f"streams {name}", *shape, dtype=torch.float32)

        # A branch's result lies behind the streams that it read, so one mix makes the next ones.
        self.sides = [buffer(side, count + 1, width) for side in ("even", "odd")]
        self.between_layers = self.sides[0][:, :-1]  # since each layer has two branches
        self.normed = buffer("normed", count * width)
        self.logits = buffer("logits", (2 + count) * count)
        self.read, self.carry = buffer("read", count), buffer("carry", count, count + 1)
        self.copies, self.mean = space.constant(1, count, 1), space.constant(1 / count, 1, count)

    def spread(self, step: ForwardPass, hidden: Tensor) -> None:
        step.ops.weighted_sum(step[self.between_layers], hidden[:, None], step[self.copies])

    def average(self, step: ForwardPass, hidden: Tensor) -> None:
        step.ops.weighted_sum(hidden[:, None], step[self.between_layers], step[self.mean])

    def __call__(self, step: ForwardPass, hidden: Tensor, branches: Sequence[Module]) -> None:
        """Take the streams through the branches, each of which finds its input in `hidden`."""
        ops, single = step.ops, hidden[:, None]
        normed, logits, read, carry = (
            step[buffer] for buffer in (self.normed, self.logits, self.read, self.carry)
        )
        now, then = (step[side] for side in self.sides)
        for branch, connection in zip(branches, self.connections, strict=True):
            streams = now[:, :-1]
            connection.norm(normed, streams.flatten(1))
            ops.matmul(logits, normed, connection.logits)
            ops.hyper_connection_weights(read, carry, logits, connection.balance)
            ops.weighted_sum(single, streams, read[:, None])
            branch(step, now[:, -1], hidden, add=False)
            ops.weighted_sum(then[:, :-1], now, carry)
            now, then = then, now


class _Connection:
    def __init__(self, spec: HyperConnection, space: Workspace, count: int) -> None:
        weights = space.weights
        self.norm, self.logits = RmsNorm(spec.norm, space), weights.linear(spec.logits)
        sizes = (count, count, count * count)
        scales = weights.floats(spec.scales)
        scale = torch.cat([scale.expand(size) for scale, size in zip(scales, sizes, strict=True)])
        self.balance = HyperConnectionArgs(
            scale, weights.floats(spec.bias), spec.iterations, spec.epsilon
        )

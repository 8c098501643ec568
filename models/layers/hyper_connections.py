"""Hyper-connections: several residual streams, which each branch reads, mixes and adds to."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.parameters import HyperConnectionArgs
from ..spec.model import HyperConnection, ModelSpec
from .taps import HiddenTaps
from .workspace import ForwardPass, Module, RmsNorm, Workspace


class ResidualStreams:
    """The residual streams of a model with hyper-connections, and the loop over its branches."""

    def __init__(self, spec: ModelSpec, workspace: Workspace) -> None:
        num_streams = spec.num_streams
        self.connections = [
            _LoadedConnection(branch.connection, workspace, num_streams)
            for layer in spec.layers
            for branch in (layer.mixer, layer.feed_forward)
            if branch.connection
        ]

        def buffer(name: str, *shape: int) -> Tensor:
            return workspace.buffer(f"streams {name}", *shape, dtype=torch.float32)

        # Branches alternate between two buffers. Each holds the streams and then the output of the
        # branch that read them, so that a single weighted sum gives the next streams.
        self.even = buffer("even", num_streams + 1, spec.hidden_size)
        self.odd = buffer("odd", num_streams + 1, spec.hidden_size)
        # A layer has two branches, so it ends where it began.
        self.inputs = self.outputs = self.even[:, :-1]
        self.normed = buffer("normed", num_streams * spec.hidden_size)
        self.logits = buffer("logits", (2 + num_streams) * num_streams)
        self.read_weights = buffer("read", num_streams)
        self.carry_weights = buffer("carry", num_streams, num_streams + 1)
        self.copy_weights = workspace.constant(1, shape=(num_streams, 1))
        self.mean_weights = workspace.constant(1 / num_streams, shape=(1, num_streams))

    def copy_from(self, step: ForwardPass, hidden: Tensor) -> None:
        """Start every stream as a copy of `hidden`."""
        step.ops.weighted_sum(step[self.inputs], hidden[:, None], step[self.copy_weights])

    def merge_into(self, step: ForwardPass, hidden: Tensor) -> None:
        step.ops.weighted_sum(hidden[:, None], step[self.outputs], step[self.mean_weights])

    def __call__(
        self, step: ForwardPass, hidden: Tensor, branches: Sequence[Module], taps: HiddenTaps | None
    ) -> None:
        """Run the streams through the branches. `hidden` is scratch for each branch's input."""
        ops = step.ops
        branch_input = hidden[:, None]
        normed = step[self.normed]
        logits = step[self.logits]
        read_weights = step[self.read_weights]
        carry_weights = step[self.carry_weights]
        current = step[self.even]
        following = step[self.odd]
        for index, (branch, connection) in enumerate(zip(branches, self.connections, strict=True)):
            streams = current[:, :-1]
            connection.norm(normed, streams.flatten(1))
            ops.matmul(logits, normed, connection.logits_proj)
            ops.hyper_connection_weights(read_weights, carry_weights, logits, connection.args)
            ops.weighted_sum(branch_input, streams, read_weights[:, None])
            branch(step, current[:, -1], hidden, add=False)
            ops.weighted_sum(following[:, :-1], current, carry_weights)
            current, following = following, current
            if taps:
                taps.record(step, index)


class _LoadedConnection:
    def __init__(self, spec: HyperConnection, workspace: Workspace, num_streams: int) -> None:
        weights = workspace.weights
        self.norm = RmsNorm(spec.norm, workspace)
        self.logits_proj = weights.linear(spec.logits)
        part_sizes = (num_streams, num_streams, num_streams * num_streams)
        parts = zip(weights.floats(spec.scales), part_sizes, strict=True)
        self.args = HyperConnectionArgs(
            scale=torch.cat([scale.expand(size) for scale, size in parts]),
            bias=weights.floats(spec.bias),
            iterations=spec.sinkhorn_iterations,
            epsilon=spec.epsilon,
        )

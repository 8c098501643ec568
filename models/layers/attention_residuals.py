"""Attention residuals: each branch reads a learned mix of the outputs of earlier layers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..spec.model import ModelSpec, ResidualAttention
from .taps import HiddenTaps
from .workspace import ForwardPass, Module, Workspace


class ResidualSums:
    """The sums of a model with attention residuals, and the loop over its branches.

    A pipeline stage may begin and end inside a block. It receives `inputs`, the sums so far, and
    sends `outputs`, which may be more.
    """

    def __init__(self, spec: ModelSpec, workspace: Workspace) -> None:
        self.readers = [
            _LoadedAttention(branch.residual_attention, workspace)
            for layer in spec.layers
            for branch in (layer.mixer, layer.feed_forward)
            if branch.residual_attention
        ]
        final = spec.final_attention
        self.final_reader = _LoadedAttention(final, workspace) if final else None
        num_outputs = self.readers[-1].spec.num_sums  # a feed-forward branch opens no block
        self.outputs = workspace.buffer(
            "residual sums", num_outputs, spec.hidden_size, dtype=torch.float32
        )
        self.inputs = self.outputs[:, : self.readers[0].spec.num_sums]
        self.ones = workspace.constant(1, shape=(1, 1))

    def copy_from(self, step: ForwardPass, hidden: Tensor) -> None:
        """Make `hidden`, the embedding, the first sum."""
        step.ops.weighted_sum(step[self.inputs], hidden[:, None], step[self.ones])

    def merge_into(self, step: ForwardPass, hidden: Tensor) -> None:
        assert self.final_reader
        self.final_reader(step, hidden, step[self.outputs])

    def __call__(
        self, step: ForwardPass, hidden: Tensor, branches: Sequence[Module], taps: HiddenTaps | None
    ) -> None:
        """Run the sums through the branches. `hidden` is scratch for each branch's input."""
        assert not taps, "no single residual follows a layer"
        sums = step[self.outputs]
        for branch, reader in zip(branches, self.readers, strict=True):
            reader(step, hidden, sums)
            if reader.spec.opens_block:
                branch(step, sums[:, reader.spec.num_sums], hidden, add=False)
            else:
                branch(step, sums[:, reader.spec.num_sums - 1], hidden, add=True)


class _LoadedAttention:
    def __init__(self, spec: ResidualAttention, workspace: Workspace) -> None:
        self.spec = spec
        self.query = workspace.weights.floats(spec.gain) * workspace.weights.floats(spec.query)[0]

    def __call__(self, step: ForwardPass, out: Tensor, sums: Tensor) -> None:
        step.ops.attend_residuals(out, sums[:, : self.spec.num_sums], self.query, self.spec.epsilon)

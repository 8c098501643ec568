"""Keeps the outputs of some of a model's layers, for a drafter that reads them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ...kernels.mesh import PipelineLink
from .parallel import StageBoundary
from .workspace import ForwardPass, Workspace


class HiddenTaps:
    """The residual after each of `layers`, which ascend. Several streams are averaged into one.

    Each pipeline stage passes on the taps so far, so the last stage has all of them in `values`.
    """

    def __init__(
        self, layers: Sequence[int], stage_layers: range, residual: Tensor, workspace: Workspace
    ) -> None:
        self.values = workspace.buffer("taps", len(layers), workspace.hidden_size)
        self._streams = residual if residual.ndim == 3 else residual[:, None]
        num_streams = self._streams.shape[1]
        self._mean_weights = workspace.constant(1 / num_streams, shape=(1, num_streams))
        # A layer's second branch is its last.
        self._values_by_branch = {
            2 * stage_layers.index(layer) + 1: self.values[:, index : index + 1]
            for index, layer in enumerate(layers)
            if layer in stage_layers
        }

        def boundary_before(layer: int, link: PipelineLink | None) -> StageBoundary | None:
            num_taps = sum(tapped < layer for tapped in layers)
            return (
                StageBoundary(self.values[:, :num_taps], workspace) if link and num_taps else None
            )

        mesh = workspace.mesh
        self._incoming = boundary_before(stage_layers.start, mesh.previous_stage if mesh else None)
        self._outgoing = boundary_before(stage_layers.stop, mesh.next_stage if mesh else None)

    def record(self, step: ForwardPass, branch: int) -> None:
        """Keep the residual if it is tapped after this branch, counted from the stage's first."""
        values = self._values_by_branch.get(branch)
        if values is not None:
            step.ops.weighted_sum(step[values], step[self._streams], step[self._mean_weights])

    def receive(self, step: ForwardPass, link: PipelineLink) -> None:
        if self._incoming:
            self._incoming.receive(step, link)

    def send(self, step: ForwardPass, link: PipelineLink) -> None:
        if self._outgoing:
            self._outgoing.send(step, link)

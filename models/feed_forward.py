"""The blocks that treat each token alone."""

from __future__ import annotations

from torch import Tensor

from .spec import Mlp
from .workspace import Step, Workspace


class MlpModule:
    def __init__(self, spec: Mlp, space: Workspace) -> None:
        self.spec = spec
        self.gate_up, self.down = (space.weights.linear(w) for w in (spec.gate_up, spec.down))
        self.widened = space.buffer("widened", 2 * spec.width)
        self.gates, self.ups = space.split(self.widened, spec.width, spec.width)

    def __call__(self, step: Step, out: Tensor, x: Tensor, add: bool) -> None:
        ops, gates = step.ops, step[self.gates]
        ops.matmul(step[self.widened], x, self.gate_up)
        ops.gate(gates, gates, step[self.ups], self.spec.activation)
        ops.matmul(out, gates, self.down, add)

"""The blocks that treat each token alone."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.parameters import RoutingArgs
from ..spec.blocks import Experts, Mlp, MoeRouter
from ..spec.weight_map import Linear
from .workspace import ForwardPass, Workspace


class MlpModule:
    def __init__(self, spec: Mlp, space: Workspace) -> None:
        self.spec = spec
        self.gate_up, self.down = (space.weights.linear(w) for w in (spec.gate_up, spec.down))
        self.widened = space.buffer("widened", 2 * spec.width)
        self.gates, self.ups = space.split(self.widened, spec.width, spec.width)

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops, gates = step.ops, step[self.gates]
        ops.matmul(step[self.widened], x, self.gate_up)
        ops.act_and_mul(gates, gates, step[self.ups], self.spec.activation, *self.spec.clamp)
        ops.matmul(out, gates, self.down, add)


class ExpertsModule:
    def __init__(self, spec: Experts, space: Workspace) -> None:
        self.expert, chosen = spec.experts[0], spec.router.chosen
        self.route = _RouterModule(spec.router, space, len(spec.experts))
        self.gate_up = space.weights.stack(expert.gate_up for expert in spec.experts)
        self.down = space.weights.stack(expert.down for expert in spec.experts)
        self.shared = spec.shared and MlpModule(spec.shared, space)
        width, hidden = self.expert.width, space.hidden_size
        if self.shared and spec.shared_gate:
            self.shared = _GatedModule(self.shared, spec.shared_gate, space)
        self.widened = space.buffer("widened", chosen, 2 * width)
        self.gates, self.ups = space.split(self.widened, width, width)
        self.results = space.buffer("expert results", chosen, hidden)
        self.ones = space.constant(1, chosen) if spec.scale_inputs else None

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops, results = step.ops, step[self.results]
        choices, shares = self.route(step, x)
        if self.ones is None:
            inputs = x[:, None].expand_as(results)
        else:
            ops.weighted_sum(results, x[:, None], shares[..., None])
            inputs, shares = results, step[self.ones]
        ops.grouped_matmul(step[self.widened], inputs, self.gate_up, choices)
        gates, ups = step[self.gates].flatten(0, 1), step[self.ups].flatten(0, 1)
        ops.act_and_mul(gates, gates, ups, self.expert.activation, *self.expert.clamp)
        ops.grouped_matmul(results, step[self.gates], self.down, choices)
        ops.weighted_sum(out[:, None], results, shares[:, None], add)
        if self.shared:
            self.shared(step, out, x, add=True)


class _RouterModule:
    def __init__(self, spec: MoeRouter, space: Workspace, experts: int) -> None:
        self.weight = space.weights.linear(spec.logits)
        bias = space.weights.floats(spec.bias) if spec.bias else None
        self.routing = RoutingArgs(
            spec.score, bias, spec.groups, spec.kept_groups, spec.normalise, spec.scale
        )
        self.logits = space.buffer("router logits", experts, dtype=torch.float32)
        self.choices = space.buffer("choices", spec.chosen, dtype=torch.int32)
        self.shares = space.buffer("shares", spec.chosen, dtype=torch.float32)

    def __call__(self, step: ForwardPass, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, choices, shares = step[self.logits], step[self.choices], step[self.shares]
        step.ops.matmul(logits, x, self.weight)
        step.ops.route(choices, shares, logits, self.routing)
        return choices, shares


class _GatedModule:
    """An MLP whose result is scaled by one sigmoid for each token."""

    def __init__(self, mlp: MlpModule, gate: Linear, space: Workspace) -> None:
        self.mlp, self.gate, self.one = mlp, space.weights.linear(gate), space.constant(1, 1)
        self.share = space.buffer("shared share", 1, dtype=torch.float32)
        self.result = space.buffer("shared result", space.hidden_size)

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops, share, result = step.ops, step[self.share], step[self.result]
        ops.matmul(share, x, self.gate)
        ops.act_and_mul(share, share, step[self.one], "sigmoid")
        self.mlp(step, result, x, add=False)
        ops.weighted_sum(out[:, None], result[:, None], share[:, None], add)

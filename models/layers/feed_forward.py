"""The feed-forward blocks: a dense MLP, and a mixture of experts."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.parameters import RoutingArgs
from ..spec.blocks import Experts, Mlp
from ..spec.weight_map import Linear
from .workspace import ForwardPass, Workspace


class MlpModule:
    """Runs an `Mlp` block."""

    def __init__(self, spec: Mlp, workspace: Workspace) -> None:
        size = spec.intermediate_size
        self.spec = spec
        self.gate_up_proj = workspace.weights.linear(spec.gate_up_proj)
        self.down_proj = workspace.weights.linear(spec.down_proj)
        self.gate_up = workspace.buffer("gate and up", 2 * size)
        self.gate, self.up = workspace.split(self.gate_up, size, size)

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops = step.ops
        gate = step[self.gate]
        ops.matmul(step[self.gate_up], x, self.gate_up_proj)
        ops.act_and_mul(gate, gate, step[self.up], self.spec.activation, *self.spec.clamp)
        ops.matmul(out, gate, self.down_proj, add)


class MoeModule:
    """Runs an `Experts` block."""

    def __init__(self, spec: Experts, workspace: Workspace) -> None:
        weights = workspace.weights
        self.expert_spec = spec.experts[0]
        self.router = _RouterModule(spec, workspace)
        self.local_share = len(spec.experts) / spec.num_experts
        self.gate_up_proj = weights.stack(expert.gate_up_proj for expert in spec.experts)
        self.down_proj = weights.stack(expert.down_proj for expert in spec.experts)
        self.shared = MlpModule(spec.shared, workspace) if spec.shared else None
        if self.shared and spec.shared_gate:
            self.shared = _GatedSharedExpert(self.shared, spec.shared_gate, workspace)

        top_k = spec.router.top_k
        size = self.expert_spec.intermediate_size
        self.gate_up = workspace.buffer("gate and up", top_k, 2 * size)
        self.gate, self.up = workspace.split(self.gate_up, size, size)
        self.expert_outputs = workspace.buffer("expert outputs", top_k, workspace.hidden_size)
        # If the routing weights scale the experts' inputs, their outputs are summed with these.
        self.unit_weights = workspace.constant(1, shape=(top_k,)) if spec.scale_inputs else None

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops = step.ops
        expert_outputs = step[self.expert_outputs]
        topk_ids, topk_weights = self.router(step, x)
        if self.unit_weights is None:
            expert_inputs = x[:, None].expand_as(expert_outputs)
            output_weights = topk_weights
        else:
            # The buffer is free until the down projection. The rows of other ranks' experts get
            # zeros here, and keep them.
            expert_inputs = expert_outputs
            ops.weighted_sum(expert_inputs, x[:, None], topk_weights[..., None])
            output_weights = step[self.unit_weights]
        ops.grouped_matmul(
            step[self.gate_up], expert_inputs, self.gate_up_proj, topk_ids, self.local_share
        )
        gate = step[self.gate].flatten(0, 1)
        up = step[self.up].flatten(0, 1)
        ops.act_and_mul(gate, gate, up, self.expert_spec.activation, *self.expert_spec.clamp)
        ops.grouped_matmul(
            expert_outputs, step[self.gate], self.down_proj, topk_ids, self.local_share
        )
        ops.weighted_sum(out[:, None], expert_outputs, output_weights[:, None], add)
        if self.shared:
            self.shared(step, out, x, add=True)


class _RouterModule:
    """Chooses each token's experts, and returns their ids and weights."""

    def __init__(self, block: Experts, workspace: Workspace) -> None:
        spec = block.router
        num_experts = block.num_experts
        self.weight = workspace.weights.linear(spec.logits)
        self.routing = RoutingArgs(
            score=spec.score,
            bias=workspace.weights.floats(spec.bias) if spec.bias else None,
            num_groups=spec.num_groups,
            topk_groups=spec.topk_groups,
            renormalise=spec.renormalise,
            scale=spec.scale,
            local_experts=range(block.first_expert, block.first_expert + len(block.experts)),
        )
        self.logits = workspace.buffer("router logits", num_experts, dtype=torch.float32)
        self.topk_ids = workspace.buffer("topk ids", spec.top_k, dtype=torch.int32)
        self.topk_weights = workspace.buffer("topk weights", spec.top_k, dtype=torch.float32)

    def __call__(self, step: ForwardPass, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = step[self.logits]
        topk_ids = step[self.topk_ids]
        topk_weights = step[self.topk_weights]
        step.ops.matmul(logits, x, self.weight)
        step.ops.route(topk_ids, topk_weights, logits, self.routing)
        return topk_ids, topk_weights


class _GatedSharedExpert:
    """A shared expert whose output is scaled by one sigmoid gate for each token."""

    def __init__(self, mlp: MlpModule, gate_proj: Linear, workspace: Workspace) -> None:
        self.mlp = mlp
        self.gate_proj = workspace.weights.linear(gate_proj)
        self.ones = workspace.constant(1, shape=(1,))
        self.gate = workspace.buffer("shared gate", 1, dtype=torch.float32)
        self.output = workspace.buffer("shared output", workspace.hidden_size)

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops = step.ops
        gate = step[self.gate]
        output = step[self.output]
        ops.matmul(gate, x, self.gate_proj)
        ops.act_and_mul(gate, gate, step[self.ones], "sigmoid")
        self.mlp(step, output, x, add=False)
        ops.weighted_sum(out[:, None], output[:, None], gate[:, None], add)

"""The feed-forward blocks: a dense MLP, and a mixture of experts."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.parameters import RoutingArgs
from ..spec.blocks import Experts, Mlp
from .workspace import ForwardPass, RmsNorm, SummedModule, Workspace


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


class MoeModule(SummedModule):
    """Runs an `Experts` block. A shared expert's output is the last term of the weighted sum."""

    def __init__(self, spec: Experts, workspace: Workspace) -> None:
        weights = workspace.weights
        self.expert_spec = spec.experts[0]
        self.shared = None
        stacked = spec.experts
        num_stacked_choices = spec.router.top_k
        num_local_choices = spec.router.top_k * len(spec.experts) / spec.num_experts
        if spec.shared:
            if workspace.ops.stacks_shared_expert and _are_alike(spec.shared, self.expert_spec):
                stacked += (spec.shared,)
                num_stacked_choices += 1
                num_local_choices += 1
            else:
                self.shared = MlpModule(spec.shared, workspace)
        self.router = _RouterModule(spec, workspace, num_stacked_choices)
        self.num_stacked = len(stacked)
        self.local_share = num_local_choices / num_stacked_choices
        self.gate_up_proj = weights.stack(expert.gate_up_proj for expert in stacked)
        self.down_proj = weights.stack(expert.down_proj for expert in stacked)

        size = self.expert_spec.intermediate_size
        num_terms = self.router.topk_weights.shape[1]
        self.gate_up = workspace.buffer("gate and up", num_stacked_choices, 2 * size)
        self.gate, self.up = workspace.split(self.gate_up, size, size)
        width = spec.latent.size if spec.latent else workspace.hidden_size
        self.expert_outputs = workspace.buffer("expert outputs", num_terms, width)
        # If the routing weights scale the experts' inputs, their outputs are summed with these.
        self.unit_weights = workspace.constant(1, shape=(num_terms,)) if spec.scale_inputs else None
        assert not (spec.scale_inputs and spec.shared_gate)

    def compute_terms(self, step: ForwardPass, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.run_experts(step, x, *self.router(step, x))

    def run_experts(
        self, step: ForwardPass, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = step[self.expert_outputs]
        stacked = slice(topk_ids.shape[1])
        if self.unit_weights is None:
            inputs = x[:, None].expand_as(outputs[:, stacked])
            output_weights = topk_weights
        else:
            # The buffer is free until the down projection. The rows of other ranks' experts get
            # zeros here, and keep them.
            inputs = outputs[:, stacked]
            step.ops.weighted_sum(inputs, x[:, None], topk_weights[:, stacked, None])
            output_weights = step[self.unit_weights]
        self._run_stack(step, outputs[:, stacked], inputs, topk_ids)
        if self.shared:
            self.shared(step, outputs[:, -1], x, add=False)
        return outputs, output_weights

    def _run_stack(self, step: ForwardPass, out: Tensor, x: Tensor, topk_ids: Tensor) -> None:
        ops = step.ops
        multiply = functools.partial(
            ops.grouped_matmul,
            topk_ids=topk_ids,
            local_share=self.local_share,
            sorted_tokens=ops.sort_tokens(topk_ids, self.num_stacked),
        )
        multiply(step[self.gate_up], x, self.gate_up_proj)
        gate = step[self.gate].flatten(0, 1)
        up = step[self.up].flatten(0, 1)
        ops.act_and_mul(gate, gate, up, self.expert_spec.activation, *self.expert_spec.clamp)
        multiply(out, step[self.gate], self.down_proj)


class LatentMoeModule:
    """Runs an `Experts` block that has a latent space.

    The norm needs the experts' whole sum, so under TP that sum has an all-reduce of its own.
    """

    def __init__(self, spec: Experts, workspace: Workspace) -> None:
        latent = spec.latent
        assert latent and not spec.shared_gate
        self.routed = MoeModule(replace(spec, shared=None), workspace)
        self.shared = MlpModule(spec.shared, workspace) if spec.shared else None
        self.down_proj = workspace.weights.linear(latent.down_proj)
        self.up_proj = workspace.weights.linear(latent.up_proj)
        self.norm = RmsNorm(latent.norm, workspace) if latent.norm else None
        self.tp_group = workspace.mesh.tp if workspace.mesh else None
        self.latent = workspace.buffer("expert latent", latent.size)
        _, self.up_inputs = workspace.split(
            self.latent, latent.up_inputs.start, len(latent.up_inputs)
        )

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops = step.ops
        latent = step[self.latent]
        ops.matmul(latent, x, self.down_proj)
        terms, weights = self.routed.run_experts(step, latent, *self.routed.router(step, x))
        ops.weighted_sum(latent[:, None], terms, weights[:, None])
        if tp_group := self.tp_group:
            ops.call("all_reduce_latent", lambda: tp_group.all_reduce(latent))
        if self.norm:
            self.norm(latent, latent)
        ops.matmul(out, step[self.up_inputs], self.up_proj, add)
        if self.shared:
            self.shared(step, out, x, add=True)


def _are_alike(first: Mlp, second: Mlp) -> bool:
    """Return whether two MLPs differ only in their weights, so that they can share a stack."""

    def describe(mlp: Mlp) -> tuple[object, ...]:
        has_biases = (any(mlp.gate_up_proj.biases), any(mlp.down_proj.biases))
        return mlp.intermediate_size, mlp.activation, mlp.clamp, has_biases

    return describe(first) == describe(second)


class _RouterModule:
    """Chooses each token's experts, and returns their ids and weights.

    The shared expert's gate is one more row of the router's matrix.
    """

    def __init__(self, block: Experts, workspace: Workspace, num_ids: int) -> None:
        spec = block.router
        logits_proj = spec.logits
        num_logits = block.num_experts
        shared_expert = "ungated" if block.shared else None
        if block.shared_gate:
            logits_proj += block.shared_gate
            num_logits += 1
            shared_expert = "gated"
        self.weight = workspace.weights.linear(logits_proj)
        self.routing = RoutingArgs(
            score=spec.score,
            bias=workspace.weights.floats(spec.bias) if spec.bias else None,
            num_groups=spec.num_groups,
            topk_groups=spec.topk_groups,
            renormalise=spec.renormalise,
            scale=spec.scale,
            local_experts=range(block.first_expert, block.first_expert + len(block.experts)),
            shared_expert=shared_expert,
        )
        num_weights = spec.top_k + bool(block.shared)
        self.logits = workspace.aligned_buffer("router logits", num_logits, dtype=torch.float32)
        self.topk_ids = workspace.buffer("topk ids", num_ids, dtype=torch.int32)
        self.topk_weights = workspace.buffer("topk weights", num_weights, dtype=torch.float32)

    def __call__(self, step: ForwardPass, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = step[self.logits]
        topk_ids = step[self.topk_ids]
        topk_weights = step[self.topk_weights]
        step.ops.matmul(logits, x, self.weight)
        step.ops.route(topk_ids, topk_weights, logits, self.routing)
        return topk_ids, topk_weights

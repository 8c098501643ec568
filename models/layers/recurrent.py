"""The mixers that keep a state of fixed size: gated delta net, KDA and Mamba2."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import Activation, Convolution, PackedWeight, PagedCache
from ...kernels.parameters import DecayArgs
from ..spec.blocks import GatedDelta, Kda, Mamba2, Recurrence
from .parallel import TensorParallelNorm
from .workspace import ForwardPass, RmsNorm, Workspace


class _Convolution(NamedTuple):
    """The causal convolution of the queries, the keys or the values."""

    out: Tensor
    taps: Tensor  # [conv size, heads, head size]
    bias: Tensor | None
    state: PagedCache


class _RecurrentCore:
    """What every recurrent mixer has: convolutions, a decay, a state and an output buffer."""

    def __init__(
        self, spec: Recurrence, workspace: Workspace, cache: dict[str, PagedCache]
    ) -> None:
        weights = workspace.weights
        num_heads = spec.shape.num_heads
        self.convolutions: list[_Convolution] = []
        for index, (name, shape) in enumerate(spec.shape.conv_inputs.items()):
            conv_weight = weights.floats(spec.conv_weights[index])
            taps = conv_weight.view(*shape, -1).permute(2, 0, 1).contiguous()
            bias = weights.floats(spec.conv_biases[index]).view(shape) if spec.conv_biases else None
            out = workspace.buffer(name, *shape)
            self.convolutions.append(_Convolution(out, taps, bias, cache[name]))
        self.decay = DecayArgs(
            rate=weights.floats(spec.a_log).flatten().exp(),
            bias=weights.floats(spec.dt_bias).view(num_heads, -1),
            floor=spec.decay_floor,
        )
        self.state = cache["state"]
        self.output = workspace.buffer("mixer output", num_heads * spec.shape.value_size)
        self.output_heads = workspace.view_heads(self.output, num_heads, spec.shape.value_size)

    def convolve(self, step: ForwardPass, qkv: list[Tensor]) -> list[Tensor]:
        """Convolve the buffers of queries, keys and values, and return this step's results."""
        convolutions = [
            Convolution(step[conv.out], step[x], conv.taps, conv.bias, conv.state)
            for x, conv in zip(qkv, self.convolutions, strict=True)
        ]
        step.ops.causal_conv1d_many(convolutions, step.batch)
        return [conv.out for conv in convolutions]


class DeltaModule:
    """Runs a `GatedDelta` or a `Kda` block. They differ in their projections and output gate."""

    def __init__(
        self, spec: GatedDelta | Kda, workspace: Workspace, cache: dict[str, PagedCache]
    ) -> None:
        weights = workspace.weights
        self.core = _RecurrentCore(spec.recurrence, workspace, cache)
        self.norm = RmsNorm(spec.norm, workspace)
        self.out_proj = weights.linear(spec.out_proj)
        self.gate_activation: Activation = "sigmoid" if isinstance(spec, Kda) else "silu"
        # The second halves of KDA's low-rank projections, each as (output, input, weight).
        self.up_projections: list[tuple[Tensor, Tensor, PackedWeight]] = []

        shape = spec.recurrence.shape
        num_heads = shape.num_heads
        key_size = shape.key_size
        value_dim = num_heads * shape.value_size
        qkv_dim = 2 * shape.num_key_heads * key_size + value_dim
        qkv_shapes = shape.conv_inputs.values()
        # One matmul gives the outputs of both `in_proj` and `control_proj`.
        self.in_proj = weights.linear(spec.in_proj + spec.control_proj)
        if isinstance(spec, Kda):
            gate_shape = (num_heads, shape.value_size)
            if spec.gate_proj:
                width = qkv_dim + num_heads + 2 * key_size
                self.projected = workspace.aligned_buffer("projected", width)
                *self.qkv, self.beta, forget_input, gate_input = workspace.split(
                    self.projected, *qkv_shapes, num_heads, key_size, key_size
                )
                gates = workspace.buffer("gates", value_dim)
                self.gates = workspace.view_heads(gates, *gate_shape)
                self.up_projections.append((gates, gate_input, weights.linear(spec.gate_proj)))
            else:
                width = qkv_dim + value_dim + num_heads + key_size
                self.projected = workspace.aligned_buffer("projected", width)
                *self.qkv, self.gates, self.beta, forget_input = workspace.split(
                    self.projected, *qkv_shapes, gate_shape, num_heads, key_size
                )
            forget = workspace.buffer("forget", num_heads * key_size, dtype=torch.float32)
            self.forget = workspace.view_heads(forget, num_heads, key_size)
            self.up_projections.append((forget, forget_input, weights.linear(spec.forget_proj)))
        else:
            width = qkv_dim + value_dim + 2 * num_heads
            self.projected = workspace.aligned_buffer("projected", width)
            *self.qkv, self.gates, self.beta, self.forget = workspace.split(
                self.projected,
                *qkv_shapes,
                (num_heads, shape.value_size),
                num_heads,
                (num_heads, 1),
            )

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops = step.ops
        core = self.core
        ops.matmul(step[self.projected], x, self.in_proj)
        for result, low_rank, weight in self.up_projections:
            ops.matmul(step[result], step[low_rank], weight)
        queries, keys, values = core.convolve(step, self.qkv)
        output_heads = step[core.output_heads]
        ops.gated_delta(
            output_heads,
            queries=queries,
            keys=keys,
            values=values,
            forget=step[self.forget],
            beta=step[self.beta],
            decay=core.decay,
            state=core.state,
            batch=step.batch,
        )
        ops.gated_rms_norm(
            output_heads,
            gates=step[self.gates],
            gain=self.norm.gain,
            epsilon=self.norm.epsilon,
            activation=self.gate_activation,
        )
        ops.matmul(out, step[core.output], self.out_proj, add)


class Mamba2Module:
    """Runs a `Mamba2` block."""

    def __init__(self, spec: Mamba2, workspace: Workspace, cache: dict[str, PagedCache]) -> None:
        weights = workspace.weights
        self.core = _RecurrentCore(spec.recurrence, workspace, cache)
        self.skip = weights.floats(spec.skip)
        self.in_proj = weights.linear(spec.in_proj)
        self.out_proj = weights.linear(spec.out_proj)

        shape = spec.recurrence.shape
        num_groups = shape.num_key_heads
        value_dim = shape.num_heads * shape.value_size
        projected_dim = 2 * value_dim + 2 * num_groups * shape.key_size + shape.num_heads
        query_shape, key_shape, value_shape = shape.conv_inputs.values()
        self.projected = workspace.buffer("projected", projected_dim)
        self.gates, values, keys, queries, self.forget = workspace.split(
            self.projected, value_dim, value_shape, key_shape, query_shape, (shape.num_heads, 1)
        )
        self.qkv = [queries, keys, values]

        group_sizes = [value_dim // num_groups] * num_groups
        self.output_groups = workspace.split(self.core.output, *group_sizes)
        if spec.ranks_per_norm > 1:
            self.norms = [TensorParallelNorm(n, workspace, spec.ranks_per_norm) for n in spec.norms]
        else:
            self.norms = [RmsNorm(norm, workspace) for norm in spec.norms]

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops = step.ops
        core = self.core
        ops.matmul(step[self.projected], x, self.in_proj)
        queries, keys, values = core.convolve(step, self.qkv)
        ops.selective_scan(
            step[core.output_heads],
            queries=queries,
            keys=keys,
            values=values,
            forget=step[self.forget],
            skip=self.skip,
            decay=core.decay,
            state=core.state,
            batch=step.batch,
        )
        output = step[core.output]
        ops.act_and_mul(output, step[self.gates], output, "silu")
        for norm, group in zip(self.norms, self.output_groups, strict=True):
            norm(step[group], step[group])
        ops.matmul(out, output, self.out_proj, add)

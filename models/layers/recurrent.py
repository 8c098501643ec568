"""The mixers that keep a state of fixed size: gated delta net, KDA and Mamba2."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.interface import PagedCache
from ...kernels.parameters import DecayArgs
from ..spec.blocks import GatedDelta, Kda, Mamba2, Recurrence
from .parallel import TensorParallelNorm
from .workspace import ForwardPass, RmsNorm, Workspace


class _Recurrence:
    """What both recurrences have: convolved inputs, a decay, a state, and room for the result."""

    def __init__(self, spec: Recurrence, space: Workspace, cache: dict[str, PagedCache]) -> None:
        floats, heads, size = space.weights.floats, spec.state.num_heads, spec.state.value_size
        self.convolutions = []
        for index, (name, shape) in enumerate(spec.state.inputs.items()):
            taps = floats(spec.taps[index]).view(*shape, -1).permute(2, 0, 1).contiguous()
            bias = floats(spec.tap_biases[index]).view(shape) if spec.tap_biases else None
            self.convolutions.append((space.buffer(name, *shape), taps, bias, cache[name]))
        rate, bias = floats(spec.log_rate).flatten().exp(), floats(spec.forget_bias).view(heads, -1)
        self.decay, self.state = DecayArgs(rate, bias, spec.floor), cache["state"]
        self.mixed = space.buffer("mixed", heads * size)
        (self.mixed_heads,) = space.split(self.mixed, (heads, size))

    def causal_conv1d(
        self, step: ForwardPass, inputs: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        for x, (out, taps, bias, tail) in zip(inputs, self.convolutions, strict=True):
            step.ops.causal_conv1d(step[out], step[x], taps, bias, tail, step.batch)
        queries, keys, values = (step[out] for out, *_ in self.convolutions)
        return queries, keys, values


class DeltaModule:
    def __init__(
        self, spec: GatedDelta | Kda, space: Workspace, cache: dict[str, PagedCache]
    ) -> None:
        linear, state = space.weights.linear, spec.recurrence.state
        self.core, self.norm = _Recurrence(spec.recurrence, space, cache), RmsNorm(spec.norm, space)
        self.out = linear(spec.out)

        heads, key_size, width = state.num_heads, state.key_size, state.num_heads * state.value_size
        inputs, shapes = 2 * state.num_key_heads * key_size + width, state.inputs.values()
        if isinstance(spec, Kda):
            projected = space.buffer("projected", inputs)
            controls = space.buffer("controls", heads + 2 * key_size)
            self.inputs = space.split(projected, *shapes)
            self.write, *narrow = space.split(controls, heads, key_size, key_size)
            forget = space.buffer("forget", heads * key_size, dtype=torch.float32)
            (self.forget,) = space.split(forget, (heads, key_size))
            self.gates = space.buffer("gates", width)
            self.widenings = [
                (forget, narrow[0], linear(spec.forget)),
                (self.gates, narrow[1], linear(spec.gate)),
            ]
        else:
            projected = space.buffer("projected", inputs + width)
            controls = space.buffer("controls", 2 * heads, dtype=torch.float32)
            *self.inputs, self.gates = space.split(projected, *shapes, width)
            self.write, self.forget = space.split(controls, heads, (heads, 1))
            self.widenings = []
        self.projections = [(projected, linear(spec.project)), (controls, linear(spec.controls))]

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops, core = step.ops, self.core
        for result, weight in self.projections:
            ops.matmul(step[result], x, weight)
        for result, narrow, weight in self.widenings:
            ops.matmul(step[result], step[narrow], weight)
        inputs = *core.causal_conv1d(step, self.inputs), step[self.forget], step[self.write]
        mixed, heads = step[core.mixed], step[core.mixed_heads]
        ops.gated_delta(heads, *inputs, core.decay, core.state, step.batch)
        self.norm(heads, heads)
        ops.act_and_mul(mixed, step[self.gates], mixed, "sigmoid" if self.widenings else "silu")
        ops.matmul(out, mixed, self.out, add)


class Mamba2Module:
    def __init__(self, spec: Mamba2, space: Workspace, cache: dict[str, PagedCache]) -> None:
        weights, state = space.weights, spec.recurrence.state
        self.core, self.skip = _Recurrence(spec.recurrence, space, cache), weights.floats(spec.skip)
        self.project, self.out = weights.linear(spec.project), weights.linear(spec.out)

        width, (queries, keys, values) = state.num_heads * state.value_size, state.inputs.values()
        outputs = 2 * width + 2 * state.num_key_heads * state.key_size + state.num_heads
        self.projected = space.buffer("projected", outputs)
        parts = space.split(self.projected, width, values, keys, queries, (state.num_heads, 1))
        self.gates, self.inputs, self.forget = parts[0], parts[3:0:-1], parts[4]
        groups = space.split(self.core.mixed, *[width // state.num_key_heads] * state.num_key_heads)
        norms = [
            TensorParallelNorm(norm, space, spec.norm_ranks)
            if spec.norm_ranks > 1
            else RmsNorm(norm, space)
            for norm in spec.norms
        ]
        self.norms = list(zip(norms, groups, strict=True))

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops, core, mixed = step.ops, self.core, step[self.core.mixed]
        ops.matmul(step[self.projected], x, self.project)
        inputs = *core.causal_conv1d(step, self.inputs), step[self.forget], self.skip
        ops.selective_scan(step[core.mixed_heads], *inputs, core.decay, core.state, step.batch)
        ops.act_and_mul(mixed, step[self.gates], mixed, "silu")
        for norm, group in self.norms:
            norm(step[group], step[group])
        ops.matmul(out, mixed, self.out, add)

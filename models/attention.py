"""Attention over cached keys and values."""

from __future__ import annotations

from torch import Tensor

from ..kernels.interface import Paged, Sight
from .blocks import Attention, Rope
from .joint import SplitTokens
from .workspace import RmsNorm, Rotation, Step, Workspace


class AttentionModule:
    def __init__(self, spec: Attention, space: Workspace, cache: dict[str, Paged]) -> None:
        self.spec, self.cache, self.sight = spec, cache, Sight(spec.window, spec.chunk)
        self.qkv, self.out = space.weights.linear(spec.qkv), space.weights.linear(spec.out)
        self.rotate = spec.rope and Rotation(spec.rope, space)
        self.norms = [RmsNorm(norm, space) for norm in spec.head_norms or ()]
        self.sinks = space.weights.floats(spec.sinks) if spec.sinks else None

        heads, kv_heads, size = spec.heads, spec.kv_heads, spec.head_size
        keys, gates = (kv_heads, size), heads * size if spec.gated else 0
        self.projected = space.buffer("projected", (heads + 2 * kv_heads) * size + gates)
        self.parts = space.split(self.projected, (heads, size), keys, keys, gates)
        # RoPE turns queries and keys in one call. A temperature is for the queries alone.
        turned = heads + kv_heads if isinstance(spec.rope, Rope) else heads
        (self.turned,) = space.split(self.projected, (turned, size))
        self.mixed = space.buffer("mixed", heads * size)
        (self.mixed_heads,) = space.split(self.mixed, (heads, size))
        self.split = SplitTokens(space, heads, size, size) if cache["key"].hands > 1 else None

    def __call__(self, step: Step, out: Tensor, x: Tensor, add: bool) -> None:
        ops, batch, mixed = step.ops, step.batch, step[self.mixed]
        queries, keys, values, gates = (step[part] for part in self.parts)
        ops.matmul(step[self.projected], x, self.qkv)
        for norm, heads in zip(self.norms, (queries, keys), strict=False):
            norm(heads, heads)
        if self.rotate:
            self.rotate(step, step[self.turned])
        cached = self.cache["key"], self.cache["value"]
        ops.store(cached[0], keys, batch)
        ops.store(cached[1], values, batch)
        attended, scale = step[self.mixed_heads], self.spec.scale
        if self.split:
            results, queries, totals = self.split.gather(step, queries)
            ops.attend(results, queries, *cached, batch, scale, self.sight, None, totals)
            self.split.merge(step, attended, self.sinks)
        else:
            ops.attend(attended, queries, *cached, batch, scale, self.sight, self.sinks)
        if self.spec.gated:
            ops.gate(mixed, gates, mixed, "sigmoid")
        ops.matmul(out, mixed, self.out, add)

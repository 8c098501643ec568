"""Attention over cached keys and values."""

from __future__ import annotations

from torch import Tensor

from ..kernels.interface import Paged, Sight
from .spec import Attention
from .workspace import RmsNorm, Rotation, Step, Workspace


class AttentionModule:
    def __init__(self, spec: Attention, space: Workspace, cache: dict[str, Paged]) -> None:
        self.spec, self.cache, self.sight = spec, cache, Sight(spec.window)
        self.qkv, self.out = space.weights.linear(spec.qkv), space.weights.linear(spec.out)
        self.rotate = spec.rope and Rotation(spec.rope, space)
        self.norms = [RmsNorm(norm, space) for norm in spec.head_norms or ()]

        heads, kv_heads, size = spec.heads, spec.kv_heads, spec.head_size
        self.projected = space.buffer("projected", (heads + 2 * kv_heads) * size)
        self.parts = space.split(self.projected, (heads, size), (kv_heads, size), (kv_heads, size))
        (self.queries_and_keys,) = space.split(self.projected, (heads + kv_heads, size))
        self.mixed = space.buffer("mixed", heads * size)
        (self.mixed_heads,) = space.split(self.mixed, (heads, size))

    def __call__(self, step: Step, out: Tensor, x: Tensor, add: bool) -> None:
        ops, batch = step.ops, step.batch
        queries, keys, values = (step[part] for part in self.parts)
        ops.matmul(step[self.projected], x, self.qkv)
        for norm, heads in zip(self.norms, (queries, keys), strict=False):
            norm(heads, heads)
        if self.rotate:
            self.rotate(step, step[self.queries_and_keys])
        cached = self.cache["key"], self.cache["value"]
        ops.store(cached[0], keys, batch)
        ops.store(cached[1], values, batch)
        ops.attend(step[self.mixed_heads], queries, *cached, batch, self.spec.scale, self.sight)
        ops.matmul(out, step[self.mixed], self.out, add)

"""Attention over cached keys and values."""

from __future__ import annotations

from torch import Tensor

from ...kernels.interface import AttentionMask, PagedCache
from ...kernels.parameters import QKNorms, RopeArgs
from ..spec.blocks import Attention, Rope
from .parallel import DcpAttention
from .workspace import ForwardPass, RmsNorm, Rotation, Workspace


class AttentionModule:
    def __init__(self, spec: Attention, space: Workspace, cache: dict[str, PagedCache]) -> None:
        self.spec, self.cache, self.sight = spec, cache, AttentionMask(spec.window, spec.chunk)
        self.qkv, self.out = space.weights.linear(spec.qkv), space.weights.linear(spec.out)
        self.norms, self.turn = _head_norms(spec, space), _turn(spec, space)
        self.sinks = space.weights.floats(spec.sinks) if spec.sinks else None

        heads, kv_heads, size = spec.heads, spec.kv_heads, spec.head_size
        count, gates = heads + 2 * kv_heads, heads * size if spec.gated else 0
        self.projected = space.buffer("projected", count * size + gates)
        self.heads, self.gates = space.split(self.projected, (count, size), gates)
        (self.queries,) = space.split(self.projected, (heads, size))
        self.mixed = space.buffer("mixed", heads * size)
        (self.mixed_heads,) = space.split(self.mixed, (heads, size))
        self.split = DcpAttention(space, heads, size, size) if cache["key"].dcp_size > 1 else None

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops, batch, mixed = step.ops, step.batch, step[self.mixed]
        queries, cached = step[self.queries], (self.cache["key"], self.cache["value"])
        ops.matmul(step[self.projected], x, self.qkv)
        ops.qk_norm_rope_store(step[self.heads], *cached, batch, self.norms, self.turn)
        attended, scale = step[self.mixed_heads], self.spec.scale
        if self.split:
            results, queries, totals = self.split.gather(step, queries)
            ops.attend(results, queries, *cached, batch, scale, self.sight, None, totals)
            self.split.merge(step, attended, self.sinks)
        else:
            ops.attend(attended, queries, *cached, batch, scale, self.sight, self.sinks)
        if self.spec.gated:
            ops.act_and_mul(mixed, step[self.gates], mixed, "sigmoid")
        ops.matmul(out, mixed, self.out, add)


def _head_norms(spec: Attention, space: Workspace) -> QKNorms | None:
    if not spec.head_norms:
        return None
    queries, keys = (RmsNorm(norm, space) for norm in spec.head_norms)
    assert queries.epsilon == keys.epsilon
    return QKNorms(queries.gain, keys.gain, queries.epsilon)


def _turn(spec: Attention, space: Workspace) -> RopeArgs | None:
    if not spec.rope:
        return None
    rotation = Rotation(spec.rope, space)
    # A temperature is for the queries alone.
    return RopeArgs(rotation.angles, rotation.interleaved, rotate_keys=isinstance(spec.rope, Rope))
